"""Time torchgmm.sklearn.GaussianMixture beside scikit-learn's: python -m benchmarks.stand_in [WORD ...]

Both sides get the same arguments, so they run the same k-means and the same iterations, which is checked.
"""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn import mixture

from benchmarks.races import Race, run
from benchmarks.workloads import simulate
from torchgmm.sklearn import GaussianMixture

KINDS = "full", "tied", "diag", "spherical"
SIZES = (200_000, 2, 5), (50_000, 16, 8), (20_000, 32, 32), (10_000, 128, 10)  # rows, columns and K


def _pairs() -> Iterator[tuple[str, np.ndarray, GaussianMixture, mixture.GaussianMixture]]:
    for n, d, k in SIZES:
        x = simulate(n, d, k, "overlapping")[0]
        for kind in KINDS:
            options = {"covariance_type": kind, "max_iter": 10, "tol": 0, "random_state": 0}
            ours, peer = GaussianMixture(k, **options).fit(x), mixture.GaussianMixture(k, **options).fit(x)
            assert np.allclose(ours.covariances_, peer.covariances_, 0, 1e-6)
            yield f"{kind} {n:,} x {d}, K = {k}", x, ours, peer


def fit() -> Iterator[Race]:
    """k-means and then ten iterations."""
    return (Race(name, partial(ours.fit, x), partial(peer.fit, x)) for name, x, ours, peer in _pairs())


def predict_proba() -> Iterator[Race]:
    for name, x, ours, peer in _pairs():
        yield Race(name, partial(ours.predict_proba, x), partial(peer.predict_proba, x))


if __name__ == "__main__":
    sys.exit(run(dict.fromkeys((fit, predict_proba), "scikit-learn"), sys.argv[1:]))
