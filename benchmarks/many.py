"""Many components and many columns: fixed fits beside scikit-learn's, and the time and memory of whole searches."""

import resource
import sys
from functools import partial
from typing import Any

import numpy as np

from benchmarks import libraries
from benchmarks.bench import Bench, duration
from benchmarks.workers import OURS, Worker, timed
from benchmarks.workloads import shared_folder, simulate

FIXED = {"K1": (5, "EII", "spherical", (500, 1000)), "K2": (32, "VVI", "diag", (256, 1024))}


def _ours(x: np.ndarray, options: dict[str, Any]) -> tuple[float, dict[str, Any], np.ndarray, float]:
    """The seconds, the winner's row, the labels, and the process's peak memory in GB."""
    from torchgmm import fit_select

    seconds, result = timed(partial(fit_select, x, device="cpu", **options), budget=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, result.rows[0], result.labels, peak / 2**30


def _scikit_learn(x: np.ndarray, k: int, kind: str) -> tuple[float, float]:
    from sklearn.mixture import GaussianMixture

    seconds, peer = timed(partial(GaussianMixture(k, covariance_type=kind, random_state=0).fit, x), budget=0)
    return seconds, peer.score(x)


def fixed_fits(bench: Bench, row: str) -> None:
    d, model, kind, ks = FIXED[row]
    bench.worker().run(libraries.warm, OURS, "cpu")
    for k in (max(round(k * bench.scale), 2) for k in ks):
        x, _ = simulate(bench.rows(20_000), d, k, diagonal=True)
        bench.title(f"{len(x):,} × {d}, {model}, K = {k:,}, from the default start")
        ours, best, _, _ = bench.worker().run(_ours, x, {"n_components": k, "models": model})
        theirs, density = bench.worker("scikit-learn").run(_scikit_learn, x, k, kind)
        bench.say(
            f"{duration(ours)}, scikit-learn {duration(theirs)}: {theirs / ours:.1f}×; target 2×", theirs >= 2 * ours
        )
        if kind == "diag":  # scikit-learn's spheres are VII, which is another model
            own = best["log_likelihood"] / len(x)
            bench.say(f"log-likelihood {own:.3f} a row, scikit-learn {density:.3f}; target no lower", own >= density)


def _search(bench: Bench, x: np.ndarray, truth: np.ndarray, **options: Any) -> tuple[float, float]:
    """The ARI and the peak memory, in a fresh process."""
    from sklearn.metrics import adjusted_rand_score

    worker = Worker(OURS)
    try:
        worker.run(libraries.warm, OURS, "cpu")
        seconds, best, labels, peak = worker.run(_ours, x, options)
    finally:
        worker.close()
    ari = adjusted_rand_score(truth, labels)
    bench.say(f"{duration(seconds)}: {best['model']} with K = {best['n_components']}, ARI {ari:.2f}")
    return ari, peak


def intents(bench: Bench, row: str) -> None:
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_rand_score

    table = np.load(shared_folder() / "data" / "intents.npz")
    groups = np.unique(table["y"], return_inverse=True)[1]
    for k in (k for k in (10, 20, 50, 150) if k <= max(150 * bench.scale, 10)):
        x, truth = table["x"][groups < k].astype(np.float32), groups[groups < k]
        bench.title(f"MiniLM embeddings of {k} intents, {len(x):,} × {x.shape[1]}: the bare call")
        ari = _search(bench, x, truth)[0]
        kmeans = adjusted_rand_score(truth, KMeans(k, n_init=10, random_state=0).fit_predict(x))
        bench.say(f"k-means, told K, has {kmeans:.2f}; target 0.85 of that", ari >= 0.85 * kmeans)


def memory(bench: Bench, row: str) -> None:
    n, d, k = (300, bench.rows(5000, least=60), 3) if row == "W2" else (400, 384, 40)
    options = {} if row == "W2" else {"n_components": range(1, bench.rows(80, least=5) + 1), "models": "spherical"}
    rng, truth = np.random.default_rng(0), np.arange(n) % k
    bench.title(f"{n} × {d:,}, {k} round clusters: {'spherical, K = 1 to 80' if options else 'the bare call'}")
    peak = _search(bench, rng.standard_normal((n, d)) + rng.standard_normal((k, d))[truth], truth, **options)[1]
    bench.say(f"{peak:.2f} GB at the peak, with Python and torch; target 1 GB", peak <= 1)
