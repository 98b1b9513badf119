"""Simulated rows and public tables."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.workers import Failure

MODELS = ("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
LAYOUTS = ("separated", "overlapping")


def simulate(
    n: int, d: int, k: int, layout: str = "separated", dtype: str = "float64", diagonal: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Rows from k Gaussians with random means, axis lengths and orientations, and each row's component.

    Overlapping clusters are also alike in shape: in many columns, shape alone would tell them apart.
    """
    rng = np.random.default_rng(0)
    spread, variety = (4 if d <= 16 else 8 if d <= 64 else 16, 0.25) if layout == "separated" else (2, 0.5 / d**0.5)
    truth = rng.permutation(n) % k
    x = rng.standard_normal((n, d), np.dtype(dtype))
    for rows in _groups(truth):
        part = x[rows] * np.exp(variety * rng.standard_normal(d))
        if not diagonal:
            part = part @ np.linalg.qr(rng.standard_normal((d, d)))[0]
        x[rows] = part + rng.normal(0, spread / d**0.5, d)
    return x, truth


def with_holes(x: np.ndarray, share: float) -> np.ndarray:
    return np.where(np.random.default_rng(1).random(x.shape) < share, np.nan, x)


def _groups(labels: np.ndarray) -> list[np.ndarray]:
    return np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])


class Problem(NamedTuple):
    """Rows and one start, both as labels and as those labels' MLE."""

    x: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray  # (k, d) for a diagonal model

    @classmethod
    def of(cls, x: np.ndarray, truth: np.ndarray, diagonal: bool = False) -> "Problem":
        """A tenth of the labels are shuffled, so that EM has work to do."""
        labels = truth.copy()
        np.random.default_rng(1).shuffle(labels[::10])
        parts = (x[rows].astype(np.float64) for rows in _groups(labels))
        moments = [(len(p) / len(x), p.mean(0), p.var(0) if diagonal else np.cov(p.T, bias=True)) for p in parts]
        return cls(x, labels, *(np.array(field, x.dtype) for field in zip(*moments, strict=True)))

    def save(self, folder: Path) -> Path:
        np.savez(folder / "problem.npz", **self._asdict())
        return folder / "problem.npz"

    @classmethod
    def load(cls, path: Path) -> "Problem":
        return cls(**np.load(path))


def shared_folder() -> Path:
    if not (root := os.environ.get("TORCHGMM_SHARED")):
        raise Failure("missing (set TORCHGMM_SHARED to the folder of reference tables)")
    return Path(root)


def shared_table(name: str) -> np.ndarray:
    frame = pd.read_csv(shared_folder() / "data" / f"{'ukm_train' if name == 'ukm' else name}.csv")
    return frame.drop(columns=["label", "UNS"], errors="ignore").to_numpy(float)
