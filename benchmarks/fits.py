"""Time single fits beside scikit-learn's: python -m benchmarks.fits [WORD ...]"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn import mixture
from sklearn.cluster import KMeans
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.races import Race, blobs, run
from torchgmm import GaussianMixture, fit_select
from torchgmm.sklearn import ModelBasedClustering

K = 8
KINDS = {"VVV": "full", "EEE": "tied", "VVI": "diag", "VII": "spherical"}


def small_fits() -> Iterator[Race]:
    options: dict[str, Any] = {"n_components": 3, "models": "VVV", "init": "kmeans++"}
    for n, d in (300, 2), (5_000, 10):
        x = blobs(n, d, 3)[0]
        peer = partial(mixture.GaussianMixture(3, random_state=0).fit_predict, x)
        loader = DataLoader(TensorDataset(torch.tensor(x)), batch_size=1024)
        yield Race(f"fit_select {n:,} x {d}", partial(fit_select, x, **options), peer)
        yield Race(f"estimator {n:,} x {d}", partial(ModelBasedClustering(**options).fit, x), peer)
        yield Race(f"DataLoader {n:,} x {d}", partial(fit_select, loader, **options), partial(_collected, loader))


def ten_iterations() -> Iterator[Race]:
    """From one start, on overlapping clusters."""
    for model, n, d in ("V", 300_000, 1), ("VII", 70_000, 24), ("EEE", 70_000, 24), ("EEE", 20_000, 100):
        x = np.random.default_rng(0).normal(size=(n, d))
        start = GaussianMixture.from_parameters(np.full(K, 1 / K), x[:K], np.tile(np.eye(d), (K, 1, 1)))
        ours = partial(fit_select, x, K, model, init=start, tol=0, max_iter=10)
        kind = KINDS.get(model, "spherical")
        peer = mixture.GaussianMixture(K, covariance_type=kind, init_params="random_from_data", tol=0, max_iter=10)
        yield Race(f"{model} {n:,} x {d}", ours, partial(peer.fit_predict, x))
        if model == "VII":
            yield Race(
                f"{model} {n:,} x {d}, weights",
                partial(ours, sample_weight=1 + np.arange(n) % 3),
                partial(peer.fit_predict, x),
            )
            kmeans = KMeans(K, init=x[:K], n_init=1, tol=0, max_iter=10)
            yield Race(
                f"CEM as k-means {n:,} x {d}",
                partial(fit_select, x, K, "EII", "cem", init=start, equal_weights=True, tol=0, max_iter=10),
                partial(kmeans.fit, x),
            )


def _collected(loader: Any) -> Any:
    return mixture.GaussianMixture(3, random_state=0).fit_predict(torch.cat([x for (x,) in loader]).numpy())


def converged() -> Iterator[Race]:
    """From k-means++ to each library's own tolerance, on separated clusters. Our fit must be at least as good."""
    for n, d, k in (1_000, 5, 4), (30_000, 12, 5), (20_000, 32, 64), (10_000, 768, 10):
        x = blobs(n, d, k)[0]
        for model, kind in KINDS.items():
            if model == "VVV" and n < 2 * d * k:
                continue
            ours = partial(fit_select, x, k, model, init="kmeans++")
            peer = mixture.GaussianMixture(k, covariance_type=kind, random_state=0)
            assert ours().rows[0]["log_likelihood"] > n * peer.fit(x).score(x) - 0.01
            yield Race(f"{model} {n:,} x {d}, K = {k}", ours, partial(peer.fit_predict, x))


def kmeans() -> Iterator[Race]:
    """Likewise for CEM as k-means."""
    for n, d, k in (1_000, 5, 4), (30_000, 12, 5), (20_000, 32, 64), (10_000, 768, 10), (50_000, 16, 1000):
        x, peer = blobs(n, d, k)[0], KMeans(k, n_init=1, random_state=0)
        ours = partial(fit_select, x, k, "EII", "cem", init="kmeans++", equal_weights=True)
        result = ours()
        assert np.square(x - result.best.means.numpy()[result.labels]).sum() < peer.fit(x).inertia_ * (1 + 1e-9)
        yield Race(f"{n:,} x {d}, K = {k}", ours, partial(peer.fit, x))


if __name__ == "__main__":
    sys.exit(run(dict.fromkeys((small_fits, ten_iterations, converged, kmeans), "scikit-learn"), sys.argv[1:]))
