"""The command's assignments.csv: each input row's cluster, probabilities and log density."""

from typing import Any

import numpy as np
import pandas as pd

from torchgmm.io.tables import Table


def assignments(mixture: Any, x: Any, table: Table, covariates: Any, merged: np.ndarray | None = None) -> pd.DataFrame:
    """The table's ids and labels, then what `mixture` makes of its rows `x`, and any `merged` cluster of each."""
    posterior = mixture.predict_proba(x, covariates)
    clusters = posterior.argmax(axis=1)
    found = {"cluster": clusters}
    if mixture.classes is not None:
        found["class"] = np.asarray(mixture.classes)[clusters]
    if merged is not None:
        found["merged_cluster"] = merged
    found["uncertainty"] = 1 - posterior[np.arange(len(clusters)), clusters]
    found["log_density"] = mixture.log_prob(x, covariates)
    if mixture.fit_spec.model.noise:
        found["noise_probability"] = mixture.noise_probability(x, covariates)
    found |= {f"probability_{k}": column for k, column in enumerate(posterior.T)}
    found["file_row"] = table.rows
    carried = pd.concat([table.ids, table.labels], axis=1)
    carried = carried.rename(columns={name: f"{name} (input)" for name in found})
    return pd.concat([carried, pd.DataFrame(found, copy=False)], axis=1)
