"""`torchgmm demo`."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_wine

from torchgmm.io.tables import Table

from .fit import fit_and_show
from .options import Settings


def run(settings: Settings) -> None:
    features, cultivar = load_wine(return_X_y=True, as_frame=True)
    table = Table(
        features=features,
        labels=cultivar.rename("cultivar"),
        weights=None,
        left_out={},
        ids=pd.DataFrame(index=features.index),
        rows=np.arange(1, len(features) + 1),
        notes=[
            "Chemical analyses of wines from three cultivars (Forina and others). The fit does not see the cultivar."
        ],
    )
    fit_and_show(table, "wine", settings, {})
