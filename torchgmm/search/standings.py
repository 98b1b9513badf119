"""How the cells of a grid compare so far, and from that how precisely each fit must converge."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from torchgmm.core.criteria import penalty
from torchgmm.core.layout import Layout
from torchgmm.core.models import WIDE, ModelSpec
from torchgmm.data.holes import complete_share, slowdown
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.em.stopping import HARD_TOLERANCE, LEADER_TOLERANCE
from torchgmm.search import config
from torchgmm.search.options import Options
from torchgmm.search.trust import HOPELESS, size_handicap


def impatience(records: np.ndarray, may_crawl: np.ndarray | bool = False) -> np.ndarray:
    """A factor on the slack of degenerate fits, which grows as they run."""
    return np.maximum((may_crawl | (records["handicap"] > 0)) * records["n_iter"] / config.PATIENCE, 1) ** 2


class Standings:
    """The best merit so far in each cell. A fit that cannot change the choice needs no precise likelihood."""

    def __init__(self, source: Source, specs: Sequence[ModelSpec], options: Options, population: float) -> None:
        """`population` is the n on which the cells will be compared in the end, if `source` is a sample."""
        d, share = source.d, source.n / population
        self.sizes = sizes = np.array(
            [spec.n_parameters(d, options.equal_weights) + options.mixing.n_slopes(spec.k) for spec in specs]
        )
        self.size_handicap = np.array([size_handicap(spec, population, d) for spec in specs])
        # On a sample, a fit flatters itself by about a nat per parameter.
        self.penalty = (
            share * (penalty(options.criterion, sizes, population) + self.size_handicap) + (1 - share) * sizes
        )
        self.best, self.entropy = np.full(len(specs), -np.inf), np.zeros(len(specs))
        self.to_beat = share * options.to_beat - source.log_offset  # among the `scores`
        self.with_entropy = options.criterion == "icl"

        full = np.array([spec.model.kind == "full" for spec in specs])
        self.slowdown = slowdown(source) if full.any() else 1.0
        # Multiplications for one component's densities. Where those on all rows are dear, trailing cells run less.
        self.work = source.n_rows * d * (max((d + 3) / 2, 4) if full.any() else 4) * self.slowdown
        self.dearness = dearness = float(np.clip(self.work / share / config.LARGE_DATA, 1, config.DEAREST))

        # The parts of a tolerance, in nats
        self.tightest, self.gap_share = HARD_TOLERANCE if options.hard else LEADER_TOLERANCE, 0.0
        self.slope = config.TOLERANCE_PER_NAT_BEHIND * dearness**0.75
        self.loosest = config.LOOSEST + config.LOOSEST_PER_NUMBER * source.n_rows * d * dearness
        self.loosest += config.LOOSEST_PER_PARAMETER * sizes * share * (dearness - 1)
        self.sampling_error = config.ROUGH_PER_PARAMETER * sizes * (1 - share) * (1 - 1 / dearness)  # more rows undo it
        rough = np.minimum(config.ROUGH_PER_ROW * source.n, config.ROUGH_PER_PARAMETER * sizes)
        self.rough = rough * (options.rough and not options.hard)
        self.hopeless = config.HOPELESS_PER_ROW * source.n_rows if d > WIDE else HOPELESS / 2
        # Too large a model may crawl towards a collapse, and so may a full covariance with few complete rows.
        self.may_crawl = self.size_handicap > 0
        if source.has_missing:
            wanted = config.COMPLETE_ROWS * d * full * [spec.k for spec in specs]
            self.may_crawl |= wanted > source.n_rows * complete_share(source)

        grid = Layout(specs, source.device)
        self._models, self._rows = grid.model_index, {model: row for row, model in enumerate(grid.models)}
        self._places = np.full((len(grid.models) + 1, grid.sizes.max() + 2), -1)  # model by K, with a margin of -1
        self._places[grid.model_index, grid.sizes] = np.arange(len(specs))

    def cells(self, layout: Layout) -> np.ndarray:
        """Each fit's place among the specs, or -1."""
        rows = np.array([self._rows.get(model, -1) for model in layout.models])
        return self._places[rows[layout.model_index], np.minimum(layout.sizes, self._places.shape[1] - 1)]

    def for_run(self, run: config.ShortRun) -> "Standings":
        """A copy with that run's tolerances, in which it can record its provisional figures."""
        own = copy(self)
        own.best, own.entropy = self.best.copy(), self.entropy.copy()
        own.tightest, own.gap_share = max(self.tightest, run.tolerance), run.gap_share
        return own

    def record(self, fits: FitBatch) -> None:
        np.fmax.at(self.best, self.cells(fits.layout), fits.merit)

    def scores(self, best: np.ndarray) -> np.ndarray:
        """Each cell's criterion in nats; higher is better."""
        return best - self.penalty - self.entropy

    def tolerance(self, fits: FitBatch) -> np.ndarray:
        """For running fits, which count towards the standings without being recorded in them."""
        best, cells, merit, records = self.best.copy(), self.cells(fits.layout), fits.merit, fits.records
        np.fmax.at(best, cells, merit)
        gap = best[cells] - merit
        if self.with_entropy:
            self.entropy[cells[gap == 0]] = records["entropy"][gap == 0]
        return self.tightest + self._slack(best, cells, records) + self.gap_share * gap

    def _slack(self, best: np.ndarray, cells: np.ndarray, records: np.ndarray) -> np.ndarray:
        """The further nats that fits in these `cells` may leave ungained, mostly because they trail."""
        scores = self.scores(best)
        model_best = np.full(len(scores), -np.inf)
        np.fmax.at(model_best, self._models, scores)
        behind, in_model = model_best.max() - scores, model_best[self._models] - scores
        counted = np.minimum(behind, 10 * in_model + config.MODEL_LEADER_SHARE * self.dearness * behind)
        slack = np.where(behind > self.hopeless, self.slope * behind, np.minimum(self.slope * counted, self.loosest))
        slack = np.maximum(slack, np.minimum(self.sampling_error, behind / 2))
        slack = np.fmax(slack, config.TOLERANCE_OF_A_RIVAL * (self.to_beat - scores))
        return self.rough[cells] + slack[cells] * impatience(records, self.may_crawl[cells])
