from functools import cache

import numpy as np
import pandas as pd
import pytest

from torchgmm import fit_select

NAMES = ["$x^$ <script>", "a rather long name for a column (mg/dL)", "income", "dose of the drug per kilogram", "age"]


@cache
def _fitted(d, k):
    rng = np.random.default_rng(d + k)
    groups = np.arange(60 * k + 200) % k
    x = rng.normal(size=(len(groups), d)) + rng.normal(size=(k, d))[groups] * (20 / d if d < 50 else 1)
    x = pd.DataFrame(x * np.resize([1, 1, 2e4, 1e-3, 1], d) + 50 if d < 50 else x)
    x.columns = [*NAMES, *(f"f{column}" for column in range(5, d))][:d]
    return fit_select(x, models=["EEI", "VVV"] if d < 50 else "auto", init=groups), x, groups


@pytest.fixture(scope="session")
def fitted():
    """(result, table, groups) for d columns and K clusters."""
    return _fitted
