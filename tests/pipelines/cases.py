"""One data set and one start, for every way of feeding the rows."""

from functools import cache

import numpy as np
from numpy.testing import assert_allclose

from torchgmm import GaussianMixture, fit_select

RNG = np.random.default_rng(0)
TRUTH = np.repeat([0, 1, 2], [500, 300, 203])  # sorted, so that no batch or shard is typical of the whole
CENTRES = 100 + 2 * RNG.normal(size=(3, 4))
X = CENTRES[TRUTH] + np.einsum("nij,nj->ni", RNG.normal(size=(3, 4, 4))[TRUTH], RNG.normal(size=(1003, 4))) / 2
WEIGHTS = RNG.integers(0, 4, len(X))
HOLED = np.where(RNG.random(X.shape) < 0.1 * (TRUTH == 2)[:, None], np.nan, X)
LABELS = np.where(RNG.random(len(X)) < 0.3, 0, TRUTH)
START = GaussianMixture.from_parameters([0.3, 0.3, 0.4], CENTRES + 0.5, np.stack([np.eye(4)] * 3))
SEARCH = {"n_components": range(1, 5), "models": ["EEE", "VVV"]}
STEPS = {"tol": 0, "max_iter": 6}

# name -> rows, options. Options with a value for each row are cut like the rows.
CASES = {
    "14 models": (X, {"init": START, **STEPS}),
    "labels": (X, {"init": LABELS, "models": ["VVE", "EEI", "AkjBkQkD"], "dims": 2, **STEPS}),
    "converged": (X, {"init": START, "models": ["VVV", "VEI"], "tol": 1e-9}),
    "cem": (X, {"init": START, "models": "VEV", "method": "cem", "standardize": True, **STEPS}),
    "reduced": (X, {"init": LABELS, "models": "VVV", "reduce": 2, **STEPS}),
    "missing": (HOLED, {"init": START, "models": ["VVV", "VVI"], **STEPS}),
    "suffixes": (HOLED, {"init": LABELS, "models": ["VVV+t", "EEE+log", "VVI+noise"], **STEPS}),
    "one k-means start": (X, {"init": "kmeans++", "n_components": [2, 3], "models": "VVV", **STEPS}),
}


def digest(result):
    table = result.table.sort_values(["model", "n_components"])
    best = result.best
    return [
        table[["log_likelihood", "bic", "icl"]].to_numpy(),
        best.weights.numpy(),
        best.means.numpy(),
        best.covariances.numpy(),
    ]


@cache
def in_memory(name):
    x, options = (X, SEARCH) if name == "search" else CASES[name]
    return fit_select(x, **options)


def assert_same(got, want):
    for part, wanted in zip(got, want, strict=True):
        assert_allclose(part, wanted, rtol=1e-8, atol=1e-8 * abs(wanted).min(), equal_nan=False)
