"""The best fit so far in each (model, K) cell of a grid, on one source of rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchgmm.core import hardware
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each, take
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch, Status, concatenate
from torchgmm.em.e_step import e_step
from torchgmm.em.loop import Settings, run_em
from torchgmm.em.stopping import float32_resolution
from torchgmm.search import config
from torchgmm.search.config import TO_CONVERGENCE, ShortRun
from torchgmm.search.options import Options
from torchgmm.search.standings import Standings


def _best_of_each(cells: np.ndarray, merit: np.ndarray) -> np.ndarray:
    order = np.lexsort((-merit, cells))
    return order[np.diff(cells[order], prepend=-1) > 0]


class Candidates:
    """`fits` holds one fit for each cell that has been tried: its best, or else a failure that says why."""

    fits: FitBatch  # once any start has been kept

    def __init__(
        self, source: Source, specs: Sequence[ModelSpec], options: Options, population: float | None = None
    ) -> None:
        """`population` is the n on which the cells will be compared in the end, if `source` is a sample."""
        self.source, self.specs, self.options = source, list(specs), options
        self.standings = Standings(source, specs, options, population or source.n)
        self.place = np.full(len(specs), -1)  # of each cell in `fits`
        self.fallbacks: list[FitBatch] = []  # settled runners-up, for cells whose best fit may yet degenerate
        rows = source.n_rows * self.standings.slowdown  # the complete ones that would take as long
        work = rows * sum(spec.k for spec in specs) * (source.d + 4)
        large = rows >= hardware.FLOAT32_ROWS and work >= hardware.FLOAT32_WORK
        self.dtype = torch.float32 if large and not options.hard else torch.float64  # of all but the last iterations

    def scores(self) -> np.ndarray:
        return self.standings.scores(self.standings.best)

    def doubtful(self) -> np.ndarray:
        """Which cells have a handicap, for their size or for their fit."""
        degenerate = (self.fits.records["handicap"][self.place] > 0) & (self.place >= 0)
        return degenerate | (self.standings.size_handicap > 0)

    def leader(self) -> Any:
        """The parameters of the best cell."""
        layout = self.fits.layout
        return take(self.fits.parameters, layout.tensor(layout.members(self.place[[self.scores().argmax()]])))

    def remaining(self) -> np.ndarray:
        """What each cell's fit would still gain by running on."""
        return np.where(np.isfinite(self.standings.best), self.fits.records["remaining"][self.place], 0.0)

    def restricted(self, specs: Sequence[ModelSpec]) -> "Candidates":
        if list(specs) == self.specs:
            return self
        fewer = Candidates(self.source, specs, self.options)
        fewer.keep_best(self.fits.select(np.flatnonzero(fewer.standings.cells(self.fits.layout) >= 0)))
        fewer.fallbacks, fewer.standings.to_beat = self.fallbacks, self.standings.to_beat
        return fewer

    def keep_best(self, fits: FitBatch) -> None:
        """Make the best of `fits` in each cell that cell's fit, and credit it with the starts that matched it."""
        cells, merit = self.standings.cells(fits.layout), fits.merit
        kept = _best_of_each(cells, merit)
        self.fits = fits.select(kept)
        self.place[cells[kept]] = np.arange(len(kept))
        self.standings.best[cells[kept]] = merit[kept]
        heading_for = merit + np.fmin(fits.records["remaining"], config.STEADY)
        matched = heading_for >= self.standings.best[cells] - config.SAME_OPTIMUM
        for count, counted in ("n_best_starts", matched), ("n_starts", True):
            self.fits.records[count] = np.bincount(cells, counted * fits.records[count])[cells[kept]]
        if self.standings.with_entropy:
            self.standings.entropy[cells[kept]] = self.fits.records["entropy"]

    def run_starts(self, starts: FitBatch, run: ShortRun) -> None:
        """Run these starts, and keep those that beat their cell's fit."""
        fits = self._run(starts, run, dtype=self.dtype)
        self.keep_best(rivals := concatenate([self.fits, fits]) if (self.place >= 0).any() else fits)
        if run.abandoned_share:
            cells = self.standings.cells(rivals.layout)
            steady = rivals.usable & (rivals.records["remaining"] < config.STEADY)
            if len(needed := np.flatnonzero(steady & (self.remaining() >= config.STEADY)[cells])):
                self.fallbacks.append(rivals.select(needed[_best_of_each(cells[needed], rivals.merit[needed])]))

    @np.errstate(invalid="ignore")
    def run_to_convergence(self) -> None:
        """Run each cell on until it is as converged as its standing calls for, the last of it in float64."""
        dtype = self.dtype
        for _ in range(config.CONVERGENCE_ROUNDS):
            records, wanted = self.fits.records, self.standings.tolerance(self.fits)
            if not (chosen := (records["status"] == Status.OK) & ~(records["remaining"] <= wanted)).any():
                return
            if (records["remaining"][chosen] <= float32_resolution(self.source)).all():
                dtype = torch.float64
            self._run_on(chosen, dtype=dtype)
            if self.fallbacks:
                self._use_fallbacks()
            dtype = torch.float64

    def run_to_tolerance(self, tol: float, momentum: bool) -> None:
        """Run every cell to the caller's own tolerance, in the rows' own precision for as long as that can tell."""
        dtype = torch.float64 if self.options.hard else self.source.dtype  # rounding would move rows near a border
        self._run_on(self.fits.usable, dtype=dtype, tolerance=float(tol), momentum=momentum and tol > 0)
        unsure = (self.fits.records["status"] == Status.OK) & (self.fits.records["remaining"] > tol)
        self._run_on(unsure, tolerance=float(tol), momentum=momentum and tol > 0)

    def lift_floors(self) -> None:
        """A floor may have been needed only on the way. Where EM then converges without it, keep the exact fit."""
        fits, records, tol = self.fits, self.fits.records, self.options.tol
        chosen = fits.floored & (records["status"] == Status.OK) & (records["n_iter"] < self.options.max_iter)
        if tol == 0 or not len(places := np.flatnonzero(chosen)):
            return
        own_tolerance = {} if tol is None else {"tolerance": float(tol)}
        exact = self._run(replace(fits.select(places), floors=None), TO_CONVERGENCE, floor_share=0.0, **own_tolerance)
        lifted = np.flatnonzero(exact.records["status"] == Status.OK)
        kept = np.delete(np.arange(len(fits)), places[lifted])
        self.keep_best(concatenate([fits, exact]).select(np.concatenate([kept, len(fits) + lifted])))

    def complete_statistics(self, places: np.ndarray) -> None:
        """Redo these fits' E-step without any shortcut, so that other fits can start from their statistics."""
        if not len(places := places[self.fits.records["shortcut"][places]]):
            return
        fits, (layout, components) = self.fits, self.fits.layout.select(places)
        request = EStepInput(layout, take(fits.parameters, components), self.dtype, hard=self.options.hard)
        [result] = e_step(self.source, self.options.family, [request._replace(mixing=self.options.mixing)])
        fits.statistics = each(lambda old, new: old.index_copy(0, components, new), fits.statistics, result.statistics)
        fits.records["shortcut"][places] = False

    def _run(self, fits: FitBatch, run: ShortRun, **changes: Any) -> FitBatch:
        """EM under the caller's options, but for these `changes` to its settings."""
        options = self.options
        settings = Settings(
            options.family,
            self.standings.for_run(run),
            options.mixing,
            options.max_iter,
            float64_steps=config.FLOAT64_STEPS if len(self.specs) == 1 and options.tol is None else 0,
            hard=options.hard,
            floor_share=options.floor_share,
            racing=run.gap_share > 0,
            abandoned_share=run.abandoned_share,
            tick=options.tick,
        )
        fits = run_em(self.source, fits, replace(settings, **changes))
        if options.compared:
            fits.records["handicap"] = options.family.handicaps(self.source, fits)
        return fits

    def _run_on(self, chosen: np.ndarray, **changes: Any) -> None:
        spent = chosen & (self.fits.records["n_iter"] >= self.options.max_iter)
        self.fits.records["status"][spent] = Status.MAX_ITER
        if (chosen := chosen & ~spent).any():
            fits = self._run(self.fits.select(np.flatnonzero(chosen)), TO_CONVERGENCE, **changes)
            self.keep_best(fits if chosen.all() else concatenate([self.fits.select(np.flatnonzero(~chosen)), fits]))

    def _use_fallbacks(self) -> None:
        """In cells whose fit has degenerated."""
        fallbacks = concatenate(self.fallbacks)
        cells = self.standings.cells(fallbacks.layout)
        needed = (cells >= 0) & (self.standings.best[cells] < fallbacks.merit)
        if needed.any():
            self.keep_best(concatenate([self.fits, fallbacks.select(np.flatnonzero(needed))]))
            self.fallbacks = [] if needed.all() else [fallbacks.select(np.flatnonzero(~needed))]
