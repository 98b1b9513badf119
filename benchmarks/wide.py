"""The default call on wide data: pixels, an encoder's features, and a hyperspectral cube."""

from typing import Any

import numpy as np

from benchmarks import libraries
from benchmarks.bench import Bench, duration
from benchmarks.workers import OURS, Failure, timed


def _fit(x: np.ndarray, options: dict[str, Any]) -> tuple[float, int, np.ndarray]:
    from torchgmm import fit_select

    seconds, result = timed(lambda: fit_select(x, device="cpu", **options), budget=0)
    return seconds, result.best.n_components, result.labels


def _dinov2_features(n: int) -> np.ndarray:
    from examples.encoder import digit_images, features

    return features(digit_images()[0][:n]).numpy()


def _cube(n: int, bands: int = 256, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
    """Each material has a smooth spectrum, varies along four smooth curves of its own, and has sensor noise."""
    rng = np.random.default_rng(0)
    waves = np.cos(np.outer(np.arange(24), np.linspace(0, np.pi, bands))) / np.arange(1, 25)[:, None]
    truth = rng.choice(k, n, p=rng.dirichlet(np.full(k, 5)))
    x = 0.05 * rng.standard_normal((n, bands))
    for material in range(k):
        mean, *curves = rng.standard_normal((5, 24)) @ waves
        x[truth == material] += mean + 0.3 * rng.standard_normal(((truth == material).sum(), 4)) @ curves
    return x.astype(np.float32), truth


def _answer(bench: Bench, x: np.ndarray, truth: np.ndarray, limit: float, **options: Any) -> tuple[int, float, float]:
    """Our K and ARI, and the ARI of k-means when it is told the true K."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_rand_score

    seconds, k, labels = bench.worker().run(_fit, x, options)
    bench.say(f"{duration(seconds)}; target {limit} s", seconds < limit)
    kmeans = KMeans(len(set(truth)), n_init=10, random_state=0).fit_predict(x)
    return k, adjusted_rand_score(truth, labels), adjusted_rand_score(truth, kmeans)


def default_answers(bench: Bench, row: str) -> None:
    from sklearn.datasets import load_digits

    bench.worker().run(libraries.warm, OURS, "cpu")
    x, truth = (part[: bench.rows(1797, least=200)] for part in load_digits(return_X_y=True))
    bench.title(f"raw pixels of {len(x):,} digits: the bare call")
    k, ari, kmeans = _answer(bench, x, truth, 15)
    bench.say(f"K = {k}, ARI {ari:.3f}, k-means {kmeans:.3f}; target K of 9 to 20, ARI 0.70", k >= 9 and ari >= 0.7)

    bench.title("their DINOv2 features: the bare call")
    try:
        k, ari, kmeans = _answer(bench, bench.worker("transformers").run(_dinov2_features, len(x)), truth, 15)
        text = f"K = {k}, ARI {ari:.3f}, k-means {kmeans:.3f}; target K of 8 to 20, no worse than k-means"
        bench.say(text, k >= 8 and ari >= kmeans)
    except Failure as failure:
        bench.say(f"not measured: {failure}")

    x, truth = _cube(bench.rows(38_400))
    bench.title(f"a simulated cube of {len(x):,} pixels and 256 bands: AkjBkQkD with K = 5")
    _, ari, kmeans = _answer(bench, x, truth, 5, n_components=5, models="AkjBkQkD")
    bench.say(f"ARI {ari:.3f}, k-means {kmeans:.3f}; target no worse than k-means", ari >= kmeans)
