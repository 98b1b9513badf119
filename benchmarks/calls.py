"""Time the calls on a fitted mixture beside their peers: python -m benchmarks.calls [WORD ...]

With words, only the groups whose names hold one of them run.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sklearn import mixture
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from torch import Tensor, distributions

from benchmarks.races import Race, blobs, run
from torchgmm import GaussianMixture, load

K = 8
SUBSPACE = "AkjBkQkD"
COVARIANCE_TYPES = {"VVV": "full", "VVI": "diag", "EEE": "tied", SUBSPACE: "full"}
FOLDER = TemporaryDirectory()


def _pair(model: str, d: int) -> tuple[GaussianMixture, Any]:
    """The same mixture here and in scikit-learn."""
    ours = GaussianMixture.from_labels(*blobs(K * (d + 50), d), model)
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
                x = blobs(n, d)[0]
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
        x, roots = torch.tensor(blobs(1, d)[0]), torch.tensor(peer.precisions_cholesky_).view(K, -1, d)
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
        x = torch.tensor(blobs(n, d)[0], dtype=torch.float32, requires_grad=True)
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
        x, labels = blobs(n, d)
        for model, peer in peers.items():
            ours = partial(GaussianMixture.from_labels, x, labels, model)
            yield Race(f"{model} {n:,} x {d}", ours, partial(peer.fit, x, labels))


def reduce() -> Iterator[Race]:
    for n, d in (10_000, 256), (1_000, 2_048):
        x, labels = blobs(n, d)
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
    imports: "importing torch",
}


if __name__ == "__main__":
    with FOLDER:
        sys.exit(run(GROUPS, sys.argv[1:]))
