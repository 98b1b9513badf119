"""Time the calls on a fitted mixture, and single fits, beside their peers: python -m benchmarks.calls [WORD ...]

With words, only the groups whose names hold one of them run.
"""

import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import mixture
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from torch import Tensor, distributions
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.bench import duration
from torchgmm import GaussianMixture, fit_select, load
from torchgmm.sklearn import ModelBasedClustering

K = 8
SUBSPACE = "AkjBkQkD"
COVARIANCE_TYPES = {"VVV": "full", "VVI": "diag", "EEE": "tied", SUBSPACE: "full"}
FOLDER = TemporaryDirectory()
SECONDS = 0.03  # each side is repeated for about this long


class Race(NamedTuple):
    name: str
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    least: float = 1.0  # the target for the peer's time over ours


def _blobs(n: int, d: int, k: int = K) -> tuple[np.ndarray, np.ndarray]:
    rng, labels = np.random.default_rng(0), np.arange(n) % k
    return rng.normal(size=(n, d)) + 3 * rng.normal(size=(k, d))[labels], labels


def _pair(model: str, d: int) -> tuple[GaussianMixture, Any]:
    """The same mixture here and in scikit-learn."""
    ours = GaussianMixture.from_labels(*_blobs(K * (d + 50), d), model)
    peer = mixture.GaussianMixture(K, covariance_type=COVARIANCE_TYPES[model], random_state=0)
    peer.weights_, peer.means_, dense = ours.weights.numpy(), ours.means.numpy(), ours.covariances.numpy()
    if model == "VVI":
        peer.covariances_ = dense.diagonal(axis1=1, axis2=2).copy()
        peer.precisions_cholesky_ = peer.covariances_**-0.5
    else:
        peer.covariances_ = dense[0] if model == "EEE" else dense
        peer.precisions_cholesky_ = np.linalg.inv(np.linalg.cholesky(peer.covariances_)).swapaxes(-1, -2).copy()
    return ours, peer


def scoring() -> Iterator[Race]:
    for d, sizes in (8, (200, 100_000)), (256, (200, 4_000)):
        for model in COVARIANCE_TYPES:
            ours, peer = _pair(model, d)
            for n in sizes:
                x = _blobs(n, d)[0]
                np.testing.assert_allclose(ours.log_prob(x[:20]), peer.score_samples(x[:20]), rtol=1e-8)
                for name, theirs in ("predict",) * 2, ("predict_proba",) * 2, ("log_prob", "score_samples"):
                    calls = partial(getattr(ours, name), x), partial(getattr(peer, theirs), x)
                    yield Race(f"{name} {model} {n:,} x {d}", *calls)


def _formula(x: Tensor, means: Tensor, roots: Tensor, peaks: Tensor) -> Tensor:
    offsets = x - means
    white = offsets * roots if roots.shape[1] == 1 else offsets @ roots
    return (peaks - 0.5 * white.square().sum(2)).logsumexp(0)


def one_row() -> Iterator[Race]:
    for model, d in ("VVV", 8), ("VVI", 8), ("VVV", 256), ("VVI", 256):
        ours, peer = _pair(model, d)
        x, roots = torch.tensor(_blobs(1, d)[0]), torch.tensor(peer.precisions_cholesky_).view(K, -1, d)
        peaks = (ours.weights.log() - d / 2 * (2 * torch.pi * ours.volume).log())[:, None]
        formula = partial(_formula, x, ours.means[:, None], roots, peaks)
        torch.testing.assert_close(ours.log_prob(x), formula())
        yield Race(
            f"log_prob {model} 1 x {d}", torch.no_grad()(partial(ours.log_prob, x)), torch.no_grad()(formula), 0.5
        )


def _backward(log_prob: Callable[[Tensor], Tensor], x: Tensor) -> None:
    log_prob(x).sum().backward()


def _stock_log_prob(logits: Tensor, means: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    components: distributions.Distribution = (
        distributions.Independent(distributions.Normal(means, scale.exp()), 1)
        if scale.ndim == 2
        else distributions.MultivariateNormal(means, scale_tril=scale.tril())
    )
    return distributions.MixtureSameFamily(distributions.Categorical(logits=logits), components).log_prob(x)


def backward() -> Iterator[Race]:
    for n, d in (256, 16), (50_000, 16), (256, 128):
        x = torch.tensor(_blobs(n, d)[0], dtype=torch.float32, requires_grad=True)
        for model in "VVV", "VVI":
            ours = GaussianMixture(K, d, model)
            scale = torch.zeros(K, d) if model == "VVI" else torch.eye(d).repeat(K, 1, 1)
            leaves = (tensor.detach().requires_grad_() for tensor in (torch.zeros(K), ours.means, scale))
            stock = partial(_stock_log_prob, *leaves)
            yield Race(f"{model} {n:,} x {d}", partial(_backward, ours.log_prob, x), partial(_backward, stock, x))


def sample() -> Iterator[Race]:
    for d, sizes in (8, (200, 200_000)), (256, (4_000,)):
        for model in "VVV", "VVI":
            ours, peer = _pair(model, d)
            for n in sizes:
                yield Race(f"{model} {n:,} x {d}", partial(ours.sample, n, 0), partial(peer.sample, n))


def from_labels() -> Iterator[Race]:
    peers = {"VVV": QuadraticDiscriminantAnalysis(), "EEE": LinearDiscriminantAnalysis("lsqr"), "VVI": GaussianNB()}
    for n, d in (300, 4), (100_000, 16), (4_000, 128):
        x, labels = _blobs(n, d)
        for model, peer in peers.items():
            ours = partial(GaussianMixture.from_labels, x, labels, model)
            yield Race(f"{model} {n:,} x {d}", ours, partial(peer.fit, x, labels))


def reduce() -> Iterator[Race]:
    for n, d in (10_000, 256), (1_000, 2_048):
        x, labels = _blobs(n, d)
        fit = partial(GaussianMixture.from_labels, x, labels, reduce=16)
        peer = make_pipeline(PCA(16, random_state=0), QuadraticDiscriminantAnalysis())
        yield Race(f"from_labels {n:,} x {d}", fit, partial(peer.fit, x, labels))
        yield Race(f"predict {n:,} x {d}", partial(fit().predict, x), partial(peer.predict, x))


def _pickle(peer: Any, path: Path) -> None:
    path.write_bytes(pickle.dumps(peer))


def _unpickle(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def files() -> Iterator[Race]:
    for d in 8, 256:
        ours, peer = _pair("VVV", d)
        path, pickled = Path(FOLDER.name, f"ours{d}"), Path(FOLDER.name, f"theirs{d}")
        yield Race(f"save VVV, {d} columns", partial(ours.save, path), partial(_pickle, peer, pickled), 0)
        yield Race(f"load VVV, {d} columns", partial(load, path), partial(_unpickle, pickled), 0)


def small_fits() -> Iterator[Race]:
    options: dict[str, Any] = {"n_components": 3, "models": "VVV", "init": "kmeans++"}
    for n, d in (300, 2), (5_000, 10):
        x = _blobs(n, d, 3)[0]
        peer = partial(mixture.GaussianMixture(3, random_state=0).fit_predict, x)
        loader = DataLoader(TensorDataset(torch.tensor(x)), batch_size=1024)
        yield Race(f"fit_select {n:,} x {d}", partial(fit_select, x, **options), peer)
        yield Race(f"estimator {n:,} x {d}", partial(ModelBasedClustering(**options).fit, x), peer)
        yield Race(f"DataLoader {n:,} x {d}", partial(fit_select, loader, **options), partial(_collected, loader))


def larger_fits() -> Iterator[Race]:
    """Ten iterations from one start, on overlapping clusters."""
    for model, n, d in ("V", 300_000, 1), ("VII", 70_000, 24), ("EEE", 70_000, 24), ("EEE", 20_000, 100):
        x = np.random.default_rng(0).normal(size=(n, d))
        start = GaussianMixture.from_parameters(np.full(K, 1 / K), x[:K], np.tile(np.eye(d), (K, 1, 1)))
        ours = partial(fit_select, x, K, model, init=start, tol=0, max_iter=10)
        kind = "tied" if model == "EEE" else "spherical"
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


def imports() -> Iterator[Race]:
    statements = "from torchgmm import fit_select", "import torch"
    ours, peer = (partial(subprocess.run, [sys.executable, "-c", statement], check=True) for statement in statements)
    yield Race("fit_select", ours, peer, 0.8)


GROUPS = {
    scoring: "scikit-learn",
    one_row: "the bare formula in torch",
    backward: "torch.distributions",
    sample: "scikit-learn",
    from_labels: "scikit-learn's discriminant analysis and naive Bayes",
    reduce: "scikit-learn's PCA and discriminant analysis",
    files: "pickle, which neither checks the file nor waits for the disk",
    small_fits: "scikit-learn",
    larger_fits: "scikit-learn",
    imports: "importing torch",
}


def _best_time(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while sum(times) < SECONDS or len(times) < (3 if sum(times) < 1 else 2):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return min(times)


def _best_times(calls: list[Callable[[], Any]]) -> list[float]:
    sleep(0.2)  # the other side's idle threads spin for a while, and would take a core
    return [_best_time(call) for call in calls]


def main(words: list[str]) -> int:
    missed = 0
    warnings.filterwarnings("ignore", "Best performing initialization did not converge")
    for group, peer_name in GROUPS.items():
        if words and not any(word in group.__name__ for word in words):
            continue
        print(f"\n{group.__name__}, beside {peer_name}")
        races = list(group())
        sides = _best_times([race.ours for race in races]), _best_times([race.peer for race in races])
        for race, ours, theirs in zip(races, *sides, strict=True):
            slow = theirs / ours < race.least
            missed += slow
            figures = f"{duration(ours):>10}  peer {duration(theirs):>10}  {theirs / ours:6.2f}x"
            print(f"  {race.name:38}{figures}{'  [MISSED]' * slow}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    with FOLDER:
        sys.exit(main(sys.argv[1:]))
