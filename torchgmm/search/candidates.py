"""The best fit so far in each (model, K) cell, on one source of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from torchgmm.core.criteria import penalty
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each, take
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, Status, concatenate
from torchgmm.em.e_step import e_step
from torchgmm.em.loop import Settings, float32_resolution, run_em
from torchgmm.em.stopping import HARD_TOLERANCE, LEADER_TOLERANCE, MAX_ITER, Standings
from torchgmm.families.gaussian.floored_step import StepRules
from torchgmm.families.gaussian.handicaps import component_handicaps, size_handicap, tie_handicaps
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.accumulator import EStepInput

# Rows, and rows × components × columns, from which float32 repays the passes in float64 that must follow it.
_SINGLE_ROWS, _SINGLE_WORK = 1000, 5e5
_STEADY = 1.0  # nats left to gain, below which a fit is unlikely to collapse
_EASY_STEPS = 4  # a lone fit must end in float64, and if it is an easy one it never needs float32
_ROUNDS = 20  # of settling: each can change who leads, and so who must run on


@dataclass(frozen=True)
class Options:
    """What the caller asked of EM."""

    criterion: str = "bic"
    hard: bool = False
    equal_weights: bool = False
    tol: float | None = None
    max_iter: int = MAX_ITER
    rules: bool = True  # give degenerate fits their handicaps, since fits will be compared
    seed: int = 0
    tick: Callable[[int], None] | None = None
    reg_covar: float | None = None  # None floors a fit only where it must
    tie_share: float = 1.0  # of the usual floor for tied values


def _best_of_each(cells: np.ndarray, merit: np.ndarray) -> np.ndarray:
    order = np.lexsort((-merit, cells))
    return order[np.diff(cells[order], prepend=-1) > 0]


class Candidates:
    """`fits` holds one fit for each cell that has been tried: its best, or else a failure that says why."""

    def __init__(
        self, source: Source, cells: Sequence[ModelSpec], options: Options, population: float | None = None
    ) -> None:
        """`population` is the n that the cells will be compared on in the end, if the source is a sample."""
        self.source, self.cells, self.options = source, list(cells), options
        sizes = np.array([cell.n_parameters(source.d, options.equal_weights) for cell in cells])
        share = source.n / (population or source.n)
        # On a sample, a fit flatters itself by about a nat per parameter.
        penalties = share * penalty(options.criterion, sizes, population or source.n) + (1 - share) * sizes
        self.oversized = share * np.array([size_handicap(cell, population or source.n, source.d) for cell in cells])
        tightest = HARD_TOLERANCE if options.hard else LEADER_TOLERANCE
        self.standings = Standings(
            cells, penalties, self.oversized, options.criterion == "icl", tightest, source.n_rows, source.d
        )
        self.fits: FitBatch | None = None
        self.spares: list[FitBatch] = []
        self.place = np.full(len(cells), -1)  # of each cell in `fits`
        work = source.n_rows * sum(cell.k for cell in cells) * (source.d + 4)
        single = source.n_rows >= _SINGLE_ROWS and work >= _SINGLE_WORK and not options.hard
        self.fastest = torch.float32 if single else torch.float64

    def scores(self) -> np.ndarray:
        return self.standings.scores(self.standings.best)

    def doubtful(self) -> np.ndarray:
        """Which cells have a handicap, for their size or for their fit."""
        assert self.fits is not None
        return (self.oversized > 0) | ((self.fits.records["handicap"][self.place] > 0) & (self.place >= 0))

    def leader(self) -> Parameters:
        assert self.fits is not None and self.fits.parameters is not None
        layout = self.fits.layout
        return take(self.fits.parameters, layout.tensor(layout.members(self.place[[self.scores().argmax()]])))

    def uncertainty(self) -> np.ndarray:
        """What each cell's fit would still gain by running on."""
        assert self.fits is not None
        return np.where(np.isfinite(self.standings.best), self.fits.records["remaining"][self.place], 0.0)

    def unpool(self, places: np.ndarray) -> None:
        """Give these fits their components' own scatters, from which other fits can start."""
        assert self.fits is not None
        if not len(places := places[self.fits.records["pooled"][places]]):
            return
        fits, (layout, components) = self.fits, self.fits.layout.select(places)
        assert fits.parameters is not None
        job = EStepInput(layout, take(fits.parameters, components), self.fastest, hard=self.options.hard)
        own = e_step(self.source, [job])[0].statistics
        assert own is not None
        fits.statistics = each(lambda old, new: old.index_copy(0, components, new), fits.statistics, own)
        fits.records["pooled"][places] = False

    def restricted(self, cells: Sequence[ModelSpec]) -> "Candidates":
        if self.fits is None or list(cells) == self.cells:
            return self
        table = Candidates(self.source, cells, self.options)
        table.keep_best(self.fits.select(np.flatnonzero(table.standings.cells(self.fits.layout) >= 0)))
        table.spares = self.spares
        return table

    def _settings(self, dtype: torch.dtype, racing: bool = False) -> Settings:
        o = self.options
        step = StepRules(o.equal_weights, o.reg_covar, may_floor=o.reg_covar != 0, tie_share=o.tie_share)
        settings = Settings(self.standings, o.max_iter, dtype, True, o.hard, step, racing, tick=o.tick)
        return replace(settings, exact_steps=_EASY_STEPS) if len(self.cells) == 1 and o.tol is None else settings

    def _train(self, fits: FitBatch, settings: Settings, looseness: float, haste: float = 0.0) -> FitBatch:
        with self.standings.loosened(looseness, haste):
            fits = run_em(self.source, fits, settings)
        if self.options.rules:
            fits.records["handicap"] = component_handicaps(self.source, fits)
            if self.options.reg_covar is not None:
                fits.records["handicap"] += tie_handicaps(self.source, fits)
        return fits

    def keep_best(self, fits: FitBatch) -> None:
        """Keep the best of `fits` in each cell."""
        if not len(fits):
            return
        cells, merit = self.standings.cells(fits.layout), fits.standing
        kept = _best_of_each(cells, merit)
        self.fits = fits.select(kept)
        self.place[cells[kept]] = np.arange(len(kept))
        self.standings.best[cells[kept]] = merit[kept]
        if self.standings.with_entropy:
            self.standings.entropy[cells[kept]] = self.fits.records["entropy"]

    def run_starts(self, starts: FitBatch, looseness: float, haste: float = 0.0, stragglers: float = 0.0) -> None:
        """Run these starts to `looseness` nats or worse, and keep those that beat their cell."""
        if len(starts):
            settings = replace(self._settings(self.fastest, haste > 0 and self.options.rules), stragglers=stragglers)
            trained = self._train(starts, settings, looseness, haste)
            self.keep_best(rivals := trained if self.fits is None else concatenate([self.fits, trained]))
            if stragglers:
                self._keep_spares(rivals)

    def _keep_spares(self, rivals: FitBatch) -> None:
        """A fit that was still climbing when it won its cell may yet degenerate."""
        cells = self.standings.cells(rivals.layout)
        steady = rivals.usable & (rivals.records["remaining"] < _STEADY)
        if len(spares := np.flatnonzero(steady & (self.uncertainty() >= _STEADY)[cells])):
            self.spares.append(rivals.select(spares[_best_of_each(cells[spares], rivals.standing[spares])]))

    def _use_spares(self) -> None:
        """In cells whose fit has degenerated."""
        assert self.fits is not None
        spares = concatenate(self.spares)
        cells = self.standings.cells(spares.layout)
        needed = (cells >= 0) & (self.standings.best[cells] < spares.standing)
        if needed.any():
            self.keep_best(concatenate([self.fits, spares.select(np.flatnonzero(needed))]))
            self.spares = [] if needed.all() else [spares.select(np.flatnonzero(~needed))]

    def _rerun(self, chosen: np.ndarray, settings: Settings) -> None:
        assert self.fits is not None
        spent = chosen & (self.fits.records["n_iter"] >= settings.max_iter)
        self.fits.records["status"][spent] = Status.MAX_ITER
        if not (chosen := chosen & ~spent).any():
            return
        trained = self._train(self.fits.select(np.flatnonzero(chosen)), settings, 0.0)
        self.keep_best(trained if chosen.all() else concatenate([self.fits.select(np.flatnonzero(~chosen)), trained]))

    @np.errstate(invalid="ignore")
    def run_to_convergence(self) -> None:
        """Run each cell on until it is as converged as its standing calls for, the last of it in float64."""
        dtype = self.fastest
        for _ in range(_ROUNDS):
            if self.fits is None:
                return
            records, wanted = self.fits.records, self.standings.tolerance(self.fits)
            if not (chosen := (records["status"] == Status.OK) & ~(records["remaining"] <= wanted)).any():
                return
            if (records["remaining"][chosen] <= float32_resolution(self.source)).all():
                dtype = torch.float64
            self._rerun(chosen, self._settings(dtype))
            if self.spares:
                self._use_spares()
            dtype = torch.float64

    def lift_floors(self) -> None:
        """A floor may have been needed only on the way. Where EM then converges without it, keep the exact fit."""
        fits, tol = self.fits, self.options.tol
        if fits is None or tol == 0 or not (chosen := fits.floored & (fits.records["status"] == Status.OK)).any():
            return
        settings = self._settings(torch.float64)
        settings = replace(settings, step=settings.step._replace(may_floor=False), tolerance=tol or settings.tolerance)
        places = np.flatnonzero(chosen & (fits.records["n_iter"] < settings.max_iter))
        if len(places):
            exact = self._train(replace(fits.select(places), floors=None), settings, 0.0)
            sound = exact.records["status"] == Status.OK
            others = np.delete(np.arange(len(fits)), places[sound])
            if sound.any():
                self.keep_best(
                    concatenate([fits, exact]).select(np.concatenate([others, len(fits) + sound.nonzero()[0]]))
                )

    def converge(self, tol: float, momentum: bool) -> None:
        """Run every cell to the caller's own tolerance, in the rows' own precision for as long as that can tell."""
        if self.fits is None or not self.fits.usable.any():
            return
        dtype = torch.float64 if self.options.hard else self.source.dtype  # rounding would move rows near a border
        settings = replace(self._settings(dtype), tolerance=tol, momentum=momentum and tol > 0)
        self._rerun(self.fits.usable, settings)
        unsure = (self.fits.records["status"] == Status.OK) & (self.fits.records["remaining"] > tol)
        if unsure.any():
            self._rerun(unsure, replace(settings, dtype=torch.float64))
