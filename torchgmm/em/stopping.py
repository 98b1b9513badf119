"""When a fit has run long enough: its estimated remaining gain in log-likelihood is below a tolerance."""

from typing import Protocol

import numpy as np

from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch

LEADER_TOLERANCE = 3e-4  # nats, for a fit that may be the winner
HARD_TOLERANCE = 1e-9  # CEM runs until no row moves
MAX_ITER = 2000
_LONGEST_LAG = 10  # iterations
_LARGEST_FACTOR = 20.0  # how many times its last gain a fit is thought to have left, at most


class Tolerances(Protocol):
    """Tolerances that depend on how the fits compare."""

    def tolerance(self, fits: FitBatch) -> np.ndarray:
        """(F,) in nats."""

    def record(self, fits: FitBatch) -> None:
        """These have finished, and count in later comparisons."""


def remaining_gain(history: np.ndarray) -> np.ndarray:
    """Aitken's estimate from log-likelihoods (iterations, fits).

    It compares stretches that lengthen as the run does, since single steps are fooled by momentum and plateaus.
    """
    lag = min(max(len(history) // 5, 1), _LONGEST_LAG)
    if len(history) <= lag:
        return np.full(history.shape[1], np.inf)
    last = np.abs(history[-1] - history[-1 - lag])
    if len(history) <= 2 * lag:
        return last * _LARGEST_FACTOR
    shrinkage = np.abs(history[-1 - lag] - history[-1 - 2 * lag]) - last
    return last * np.maximum(last / np.maximum(shrinkage, last / _LARGEST_FACTOR + 1e-300), 1.0)


def float32_resolution(source: Source) -> float:
    """The least gain, in nats, that an E-step in float32 can tell from rounding."""
    return 2e-5 * (source.n * max(source.d / 4, 1)) ** 0.5
