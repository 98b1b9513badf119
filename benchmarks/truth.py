"""Does the default call find a known truth, and converge? Run: python -m benchmarks.truth [CASE ...]"""

import sys
import time

import numpy as np
from sklearn.metrics import adjusted_rand_score

from torchgmm import fit_select


def overlapping(n=100_000, seed=0):
    """VVV, K = 4, in 4 columns: neighbours' means are 2.5 standard deviations apart."""
    rng = np.random.default_rng(seed)
    truth, x = rng.choice(4, n, p=[0.4, 0.3, 0.2, 0.1]), rng.standard_normal((n, 4))
    for c in range(4):
        axes = np.linalg.qr(rng.standard_normal((4, 4)))[0]
        x[truth == c] = x[truth == c] * np.exp(0.3 * rng.standard_normal(4)) @ axes + 2.5 / 2**0.5 * np.eye(4)[c]
    return x, truth, None


def rare(n=100_000, seed=0):
    """Three round clusters, and a fourth with 0.05% of the rows."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.where(np.arange(n) < n // 2000, 3, np.arange(n) % 3))
    means = np.array([[0, 0, 0], [6, 0, 0], [0, 6, 0], [6, 6, 6]])
    return means[truth] + rng.standard_normal((n, 3)), truth, None


def many(n=3000, seed=0):
    """15 round clusters on a grid, with K up to 20."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(15, size=n)
    return 7.0 * np.stack([truth % 5, truth // 5], 1) + rng.standard_normal((n, 2)), truth, range(1, 21)


def bands(n=1500, seed=0):
    """Five parallel bands, 100 times as long as they are thick."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(5, size=n)
    x = rng.standard_normal((n, 2)) * [10, 0.1] + np.outer(truth, [0, 1])
    return x @ [[0.8, 0.6], [-0.6, 0.8]], truth, None


CASES = {
    "overlapping": overlapping,
    "rare": rare,
    "many": many,
    "bands": bands,
    "small": lambda: overlapping(200),
    "million": lambda: overlapping(1_000_000),
}


def main(names):
    for name in names or CASES:
        x, truth, ks = CASES[name]()
        started = time.perf_counter()
        result = fit_select(x, ks)
        seconds, best = time.perf_counter() - started, result.best
        further = fit_select(x, models=best.model, init=best, tol=1e-9)
        gain = further.table.log_likelihood[0] - result.table.log_likelihood[0]
        print(
            f"{name:12} {len(x):>9,} rows: {best.model}, K = {best.n_components} (true {truth.max() + 1}), "
            f"ARI {adjusted_rand_score(truth, result.labels):.3f}, {seconds:.1f} s; running on gains {gain:.1e} nats"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
