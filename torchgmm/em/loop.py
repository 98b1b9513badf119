"""The EM loop. All fits of a batch advance in the same few tensor operations, with one E-step per iteration."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from torchgmm.core import hardware
from torchgmm.core.memory import working_budget
from torchgmm.core.tensors import along_components, each, take
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch, Status, concatenate
from torchgmm.em.e_step import EStepResult, e_step
from torchgmm.em.reseeding import EMPTY, MOST_RESEEDINGS, reseeded
from torchgmm.em.stopping import MAX_ITER, Tolerances, float32_resolution, remaining_gain
from torchgmm.families.base import Family, Flooring, SubBatch
from torchgmm.mixing.base import Mixing

_COPIES = 16  # of a batch's statistics that an iteration holds
_MOST_LOST_STEPS = 5  # in a row, while a fit is being given floors


@dataclass(frozen=True)
class Settings:
    family: Family
    tolerance: float | Tolerances  # nats; 0 runs to max_iter
    mixing: Mixing = field(default_factory=Mixing)
    max_iter: int = MAX_ITER
    dtype: torch.dtype = torch.float64
    float64_steps: int = 0  # before `dtype` takes over
    momentum: bool = True
    hard: bool = False  # classification EM
    floor_share: float = 1.0  # of the family's usual floors; with 0, a fit that needs one fails
    racing: bool = False  # keep the handicaps current, so that a degenerate fit does not seem to lead
    abandoned_share: float = 0.0  # the run ends when less than this share of the fits is still going
    tick: Callable[[int], None] | None = None  # told how many fits are running, once an iteration


class _Run:
    """One sub-batch on its way to convergence.

    With momentum, the M-step sees statistics extended along their last change (Nesterov). If that lowers the
    likelihood it is taken back, and a plain step follows. So the fixed points are EM's, and the likelihood falls only
    under a floor.
    """

    def __init__(self, source: Source, part: SubBatch, ids: np.ndarray, settings: Settings) -> None:
        self.source, self.settings, self.shortcut = source, settings, part.shortcut
        self.fits = fits = part.fits
        fits.records["shortcut"] = part.shortcut is not None
        self.momentum = settings.momentum and part.steady and not settings.hard and fits.labels is None
        self.previous = fits.statistics
        self.iteration, self.resolution = 0, 0.0  # the latter of the last E-step, in nats
        self.finished: list[tuple[np.ndarray, FitBatch]] = []

        # One entry for each fit that is still in the batch
        self.ids = ids[part.places]
        self.running, self.floored = np.ones(len(fits), bool), fits.floored
        self.rising_steps, self.reseedings, self.lost_steps = np.zeros((3, len(fits)))
        self.history = np.empty((32, len(fits)))
        self.expected_gain = np.where(fits.records["n_iter"] == 0, fits.records["remaining"], np.inf)
        self.empty = self._empty_components(fits.statistics.n_k.cpu().numpy())

        densities = (source.n_rows + 60 * source.d) * (1 + fits.component_size / 64)
        self.component_cost = densities / (1 if source.device.type == "cpu" else hardware.GPU_SPEEDUP)
        self.wasted_cost = 0.0

    def m_step(self) -> EStepInput:
        """Propose parameters, which `accept` judges once they have had their E-step."""
        self._reseed()
        fits, layout, settings = self.fits, self.fits.layout, self.settings
        statistics, reach = fits.statistics, None
        self.extended = (self.rising_steps > 1) & self.running & self.momentum
        if self.extended.any():
            reach = layout.tensor((1 + self.extended * (self.rising_steps - 1) / (self.rising_steps + 1))[layout.owner])
            statistics = each(lambda old, new: old.lerp(new, along_components(reach, old)), self.previous, statistics)
        weight = settings.mixing.m_step(layout, statistics.n_k, fits)
        may_floor = self.running & ~self.extended & (settings.floor_share > 0) & (self.lost_steps < _MOST_LOST_STEPS)
        postpone = settings.racing and fits.records["n_iter"].max() + _MOST_LOST_STEPS < settings.max_iter
        flooring = Flooring(may_floor, settings.floor_share or 1.0, postpone)
        self.step = settings.family.step(self.source, fits, statistics, weight, flooring)
        dtype = torch.float64 if self.iteration < settings.float64_steps else settings.dtype
        self.resolution = float32_resolution(self.source) if dtype == torch.float32 else 0.0
        self.mixing = settings.mixing.stepped(self.source, fits, reach)
        given = fits.labels, fits.weights, self.shortcut, self.mixing
        return EStepInput(layout, self.step.parameters, dtype, True, settings.hard, *given)

    def accept(self, result: EStepResult) -> None:
        """Keep the proposals that are sound, and stop the fits that are done."""
        fits, records, settings = self.fits, self.fits.records, self.settings
        newly_floored = self.step.floored & ~self.floored
        self.floored |= newly_floored
        unassigned = [] if result.unassigned is None else [result.unassigned]
        figures = torch.cat([*result.logs, *unassigned, result.statistics.n_k]).cpu().numpy()  # the host waits once
        n_k = figures[-len(fits.layout.owner) :]
        classification, reached, *left_over = figures[: -len(n_k)].reshape(-1, len(fits))
        broken = ~np.isfinite(reached) | self.step.degenerate
        fell = (reached < records["log_likelihood"]) & (self.iteration > 0)
        tentative = self.step.tentative & ~self.floored & ~self.extended
        # An exact, plain step falls only by rounding, so the fit has converged.
        stalled = fell & ~self.extended & ~tentative & ~self.floored & (settings.tolerance != 0)
        accepted = self.running & ~broken & ~(fell & (self.extended | tentative)) & ~stalled

        self._keep(accepted, result)
        if (overshot := fell & tentative).any():
            fits.statistics = settings.family.shortened(fits, overshot)
        if left_over:
            odds = left_over[0] / np.add.reduceat(n_k, fits.layout.bounds[:-1])
            np.copyto(records["noise_odds"], odds, where=accepted)
        np.copyto(records["log_likelihood"], reached, where=accepted)
        np.copyto(records["entropy"], reached - classification, where=accepted)
        records["n_iter"] += self.running
        self.rising_steps = (self.rising_steps + 1) * (accepted & ~fell)
        self.lost_steps = (self.lost_steps + 1) * self.step.postponed
        handicaps_due = self.iteration % 3 == 1 if settings.racing else newly_floored.any()
        if handicaps_due:
            records["handicap"] = settings.family.handicaps(self.source, fits, final=False)

        self._stop(broken & ~self.extended & (self.lost_steps == 0), Status.SINGULAR)
        self.empty = np.where(accepted[fits.layout.owner], self._empty_components(n_k), False)
        emptied = fits.layout.any(self.empty)
        self._stop(emptied & (self.reseedings >= MOST_RESEEDINGS), Status.OK)
        records["remaining"][emptied & ~self.running] = 0
        self._stop_converged((accepted | (stalled & self.running)) & ~emptied, stalled)
        self._stop(records["n_iter"] >= settings.max_iter, Status.MAX_ITER)
        self._drop_finished()

    def abandon(self) -> None:
        """Each fit's record says what it still has to gain."""
        if len(self.ids):
            self._stop(self.running, Status.OK)
            self._drop_finished()

    def _keep(self, accepted: np.ndarray, result: EStepResult) -> None:
        fits, statistics, parameters = self.fits, result.statistics, self.step.parameters
        if not accepted.all():
            flags = fits.layout.tensor(accepted[fits.layout.owner])

            def choose(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
                return torch.where(along_components(flags, new), new, old)

            statistics = each(choose, statistics, fits.statistics)
            parameters = parameters if fits.parameters is None else each(choose, parameters, fits.parameters)
        self.previous, fits.statistics, fits.parameters = fits.statistics, statistics, parameters
        fits.mixing = self.mixing.kept(fits, accepted)

    def _empty_components(self, n_k: np.ndarray) -> np.ndarray:
        """(C,). A known group is never empty, however little it weighs."""
        can_empty = self.settings.mixing.can_empty and self.fits.labels is None
        return ~(n_k > EMPTY) & self.running[self.fits.layout.owner] & can_empty

    def _reseed(self) -> None:
        fits = self.fits
        if not (empty := self.empty & self.running[fits.layout.owner]).any():
            return
        emptied = fits.layout.any(empty)
        if fits.weights is not None:  # a bootstrap resample that has lost a cluster says nothing about that cluster
            self._stop(emptied, Status.EMPTY)
            return
        self.reseedings += emptied
        fits.statistics = reseeded(self.source, self.settings.family, fits.layout, fits.statistics, empty)
        fits.records["log_likelihood"][emptied], self.rising_steps[emptied] = -np.inf, 0

    def _stop(self, flags: np.ndarray, status: Status) -> None:
        [stopped] = (flags & self.running).nonzero()
        if len(stopped):
            self.running[stopped] = False
            self.fits.records["status"][stopped] = int(status)

    def _stop_converged(self, judged: np.ndarray, stalled: np.ndarray) -> None:
        records, tolerance = self.fits.records, self.settings.tolerance
        if self.iteration == len(self.history):
            self.history = np.concatenate([self.history, np.empty_like(self.history)])
        self.history[self.iteration] = records["log_likelihood"]
        self.iteration += 1
        if tolerance == 0:
            return
        remaining = remaining_gain(self.history[: self.iteration])
        if self.iteration <= 2:  # too soon to tell, unless the start came with an estimate
            gained, expected = records["log_likelihood"] - self.history[0], self.expected_gain
            remaining = np.fmin(remaining, np.fmax(np.abs(expected - gained), expected / 10))
        remaining[stalled] = 0
        np.copyto(records["remaining"], np.maximum(remaining, self.resolution), where=judged)
        wanted = np.array(tolerance) if isinstance(tolerance, int | float) else tolerance.tolerance(self.fits)
        self._stop(judged & (remaining <= np.maximum(wanted, self.resolution)), Status.OK)

    def _drop_finished(self) -> None:
        """Take finished fits out of the batch, once carrying them has cost as much as doing so will."""
        fits = self.fits
        self.wasted_cost += self.component_cost * int(fits.layout.sizes @ ~self.running)
        if self.wasted_cost < hardware.DROPPING_COST and self.running.any():
            return
        done, keep = np.flatnonzero(~self.running), np.flatnonzero(self.running)
        self.finished.append((self.ids[done], finished := self._with_histories(done)))
        if not isinstance(self.settings.tolerance, int | float):
            self.settings.tolerance.record(finished)
        components = fits.layout.members(keep)
        if len(keep):
            self.previous, self.fits = take(self.previous, fits.layout.tensor(components)), fits.select(keep)
        self.ids, self.running, self.floored = self.ids[keep], self.running[keep], self.floored[keep]
        self.rising_steps, self.reseedings = self.rising_steps[keep], self.reseedings[keep]
        self.lost_steps, self.expected_gain = self.lost_steps[keep], self.expected_gain[keep]
        if not self.floored.any():
            self.fits.floors = None
        self.history, self.empty, self.wasted_cost = self.history[:, keep], self.empty[components], 0.0

    def _with_histories(self, places: np.ndarray) -> FitBatch:
        """Those fits, with this run's log-likelihoods after any from earlier runs."""
        fits = self.fits.select(places)
        histories, rounded = fits.records["history"], fits.records["float32"]
        for f, (place, n_iter) in enumerate(zip(places.tolist(), fits.records["n_iter"].tolist(), strict=True)):
            earlier = histories[f]
            steps = self.history[: n_iter - len(earlier), place]
            if len(earlier):
                # float32 may have overstated what the earlier steps reached.
                steps = np.concatenate([np.minimum(earlier, steps[0]) if rounded[f] else earlier, steps])
            histories[f] = steps
        fits.records["float32"] = self.resolution > 0
        return fits


def _within_memory(source: Source, fits: FitBatch) -> list[np.ndarray]:
    """The places of the fits, in slices that each fit the working budget."""
    per_component = 8 * (_COPIES * fits.component_size + 1024)
    slices = fits.layout.bounds[:-1] * per_component // working_budget(source.device)
    return np.split(np.arange(len(fits)), np.flatnonzero(np.diff(slices)) + 1)


@np.errstate(invalid="ignore", divide="ignore")
def run_em(source: Source, fits: FitBatch, settings: Settings) -> FitBatch:
    """Run every fit until it stops. One that fails gets a status, and spoils no other."""
    family, finished = settings.family, []
    for ids in _within_memory(source, fits):
        runs = [_Run(source, part, ids, settings) for part in family.sub_batches(source, fits.select(ids))]
        while active := [run for run in runs if len(run.ids)]:
            proposals = [run.m_step() for run in active]
            for run, result in zip(active, e_step(source, family, proposals), strict=True):
                run.accept(result)
            running = sum(int(run.running.sum()) for run in active)
            if settings.tick is not None:
                settings.tick(running)
            if running < settings.abandoned_share * len(ids):
                for run in active:
                    run.abandon()
        finished += [part for run in runs for part in run.finished]
    order = np.concatenate([ids for ids, _ in finished]).argsort()
    return replace(concatenate([family.restored(part, fits) for _, part in finished]).select(order), layout=fits.layout)
