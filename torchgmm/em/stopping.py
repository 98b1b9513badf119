"""When a fit has run long enough: its estimated remaining gain, against what its standing calls for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from torchgmm.core.layout import Layout
from torchgmm.core.models import MODELS, WIDE, ModelSpec
from torchgmm.em.batch import FitBatch
from torchgmm.families.gaussian.handicaps import HOPELESS

LEADER_TOLERANCE = 3e-4  # nats
HARD_TOLERANCE = 1e-9  # CEM runs until no row moves
MAX_ITER = 2000
_PER_NAT_BEHIND = 3e-3  # how the tolerance grows with a cell's distance from the best
_LARGE = 4e4  # numbers in the data, from which passes are dear and it grows up to ten times as fast
_MODEL_LEADER = 0.02  # each model's best K is quoted too, so its distance counts for this share only
_LOOSEST, _LOOSEST_PER_NUMBER = 0.3, 8e-6  # however far behind it is
_HOPELESS_PER_ROW = 2.0  # nats behind, on wide data, from which neither bound holds and a model gets no waves
_PATIENCE = 10  # steps, after which the tolerance of a degenerate fit that trails grows
_LONGEST_LAG = 10
_LARGEST_FACTOR = 20.0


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


class Standings:
    """The best log-likelihood so far in each cell of a table, and from that each fit's tolerance."""

    def __init__(
        self,
        cells: Sequence[ModelSpec],
        penalty: np.ndarray,
        oversized: np.ndarray,
        with_entropy: bool,
        tightest: float,
        n_rows: int,
        d: int,
    ) -> None:
        """Per cell and in nats, `penalty` is the criterion's, and `oversized` the handicap for too many parameters."""
        size = n_rows * d
        self.hopeless = _HOPELESS_PER_ROW * n_rows if d > WIDE else HOPELESS / 2
        self.penalty, self.with_entropy, self.tightest = penalty + oversized, with_entropy, tightest
        self.oversized = oversized > 0
        self.best = np.full(len(cells), -np.inf)
        self.slope = _PER_NAT_BEHIND * min(max(size / _LARGE, 1) ** 0.5, 10)
        self.loosest, self.haste = _LOOSEST + _LOOSEST_PER_NUMBER * size, 0.0
        self.entropy = np.zeros(len(cells))
        self.models = np.array([cell.model.code for cell in cells])
        self._ids = np.full((len(MODELS), max(cell.k for cell in cells) + 2), -1)
        self._ids[self.models, [cell.k for cell in cells]] = np.arange(len(cells))

    def cells(self, layout: Layout) -> np.ndarray:
        """Each fit's cell, or -1."""
        return self._ids[layout.codes, np.minimum(layout.sizes, self._ids.shape[1] - 1)]

    @contextmanager
    def loosened(self, tolerance: float, haste: float = 0.0) -> Iterator[None]:
        """Hold even the leaders to no less than `tolerance`. What runs record meanwhile is provisional.

        A start that trails another in its cell stops once it has less than `haste` times the gap left to gain.
        """
        kept = self.tightest, self.best.copy()
        self.tightest, self.haste = max(self.tightest, tolerance), haste
        yield
        self.tightest, self.best = kept

    def record(self, layout: Layout, log_likelihood: np.ndarray) -> None:
        np.fmax.at(self.best, self.cells(layout), log_likelihood)

    def scores(self, best: np.ndarray) -> np.ndarray:
        """Each cell's criterion in nats; higher is better."""
        return best - self.penalty - self.entropy

    def tolerance(self, fits: FitBatch) -> np.ndarray:
        """For running fits, which count towards the standings without being recorded in them."""
        best, cells, standing = self.best.copy(), self.cells(fits.layout), fits.standing
        np.fmax.at(best, cells, standing)
        gap = best[cells] - standing
        if self.with_entropy:
            self.entropy[cells[gap == 0]] = fits.records["entropy"][gap == 0]
        scores = self.scores(best)
        leaders = np.full(len(MODELS), -np.inf)
        np.fmax.at(leaders, self.models, scores)
        behind = leaders.max() - scores
        counted = np.minimum(behind, 10 * (leaders[self.models] - scores) + _MODEL_LEADER * behind)
        slack = np.where(behind > self.hopeless, self.slope * behind, np.minimum(self.slope * counted, self.loosest))
        # A degenerate fit can crawl for a thousand steps, and its figures are not to be trusted anyway.
        doubtful = (fits.records["handicap"] > 0) | self.oversized[cells]
        impatience = np.maximum(doubtful * fits.records["n_iter"] / _PATIENCE, 1) ** 2
        return self.tightest + slack[cells] * impatience + self.haste * gap
