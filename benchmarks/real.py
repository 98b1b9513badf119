"""Fixed fits to real pixels, embeddings and genes, beside scikit-learn's: python -m benchmarks.real [WORD ...]

Both fit three quarters of the rows at their defaults. Held-out whole numbers are spread evenly over their step before
they are scored, since a density can be made as high as one likes on the ties themselves.
"""

import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits, load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from benchmarks.fits import KINDS
from benchmarks.workloads import shared_folder
from torchgmm import fit_select

ROWS = 20_000


class Case(NamedTuple):
    name: str
    x: np.ndarray
    model: str
    k: int
    groups: np.ndarray | None = None


def _genes() -> Iterator[Case]:
    """Markers of B cells, T cells and monocytes in 10x Genomics' 700 blood cells, which ship with Scanpy."""
    import anndata

    cells = anndata.read_h5ad(Path(find_spec("scanpy").origin).parent / "datasets" / "10x_pbmc68k_reduced.h5ad")
    for gene, kinds in ("CD79A", "CD19"), ("CD3D", "CD4|CD8"), ("CST3", "Monocyte|Dendritic"):
        values = cells.raw[:, gene].X.toarray().astype(float)
        yield Case(f"gene {gene}", values, "VVI", 2, cells.obs["bulk_labels"].str.contains(kinds).to_numpy())


def cases() -> Iterator[Case]:
    x, digits = load_digits(return_X_y=True)
    yield from (Case("digits", x[:, x.std(0) > 0.1], model, 10, digits) for model in KINDS)
    for name, model, k in ("china", "VVV", 16), ("flower", "VVI", 64):
        pixels = load_sample_image(f"{name}.jpg").reshape(-1, 3)
        yield Case(f"{name} pixels", np.random.default_rng(0).permutation(pixels)[:ROWS].astype(float), model, k)
    grey = load_sample_image("china.jpg").mean(2).round()
    patches = extract_patches_2d(grey, (6, 6), max_patches=ROWS, random_state=0).reshape(ROWS, -1)
    yield Case("patches", patches, "VVI", 256)
    intents = np.load(shared_folder() / "data" / "intents.npz")
    x, groups = intents["x"].astype(float), np.unique(intents["y"], return_inverse=True)[1]
    x = x[:, x.std(0) > 1e-4]
    yield Case("intents", x[groups < 20], "VVV", 20, groups[groups < 20])
    yield Case("intents", x, "VVI", 150, groups)
    yield from _genes()


def _figures(case: Case, log_prob, predict, held_out: np.ndarray, seconds: float) -> str:
    agreement = np.nan if case.groups is None else adjusted_rand_score(case.groups, predict(case.x))
    return f"ARI {agreement:4.2f}, held out {log_prob(held_out).mean():9.2f}, {seconds:5.1f} s"


def main(words: list[str]) -> None:
    for case in (case for case in cases() if all(word in case.name for word in words)):
        rng = np.random.default_rng(0)
        held_out, train = np.split(rng.permutation(case.x), [len(case.x) // 4])
        if (case.x == case.x.round()).all():
            held_out = held_out + rng.uniform(-0.5, 0.5, held_out.shape)
        started = time.perf_counter()
        result = fit_select(train, case.k, case.model)
        ours = _figures(case, result.best.log_prob, result.best.predict, held_out, time.perf_counter() - started)
        started = time.perf_counter()
        peer = GaussianMixture(case.k, covariance_type=KINDS[case.model], random_state=0).fit(train)
        theirs = _figures(case, peer.score_samples, peer.predict, held_out, time.perf_counter() - started)
        cell = f"{case.name} {case.model},{case.k}"
        used = len(set(result.labels))
        print(f"{cell:22} {result.rows[0]['status']:11} {used:3} in use, {ours} | scikit-learn {theirs}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
