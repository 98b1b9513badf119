"""The batched EM loop: every fit advances in the same few tensor operations, with one pass per iteration."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.linalg import is_ill_scaled
from torchgmm.core.memory import working_budget
from torchgmm.core.tensors import each
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, Status, concatenate
from torchgmm.em.e_step import EStepResult, e_step
from torchgmm.em.stopping import MAX_ITER, Standings, remaining_gain
from torchgmm.families.gaussian.floored_step import StepRules, floored_step
from torchgmm.families.gaussian.handicaps import component_handicaps
from torchgmm.families.gaussian.routes.accumulator import EStepInput
from torchgmm.families.gaussian.sub_batches import Kind, kinds
from torchgmm.search.moves import reseeded

_NARROW = 1e4  # cancellation from which a racing start is checked for spikes
_EMPTY = 0.01  # rows; a component that is fading away has about a tenth of this when EM converges
_RESEEDINGS = 5  # for one fit; with fewer distinct rows than components, some component empties every time
_REGROUPING = 4e5  # dropping finished fits costs about as much as this many densities
_COPIES = 16  # of a batch's statistics that an iteration holds


@dataclass(frozen=True)
class Settings:
    tolerance: float | Standings  # nats; 0 runs to max_iter
    max_iter: int = MAX_ITER
    dtype: torch.dtype = torch.float64
    momentum: bool = True
    hard: bool = False
    step: StepRules = field(default_factory=StepRules)
    racing: bool = False  # keep the handicaps current, so that a spike does not seem to lead
    tick: Callable[[int], None] | None = None  # told how many fits are running, once a pass
    stragglers: float = 0.0  # the share of a batch that is not waited for
    exact_steps: int = 0  # in float64, before `dtype` takes over


def float32_resolution(source: Source) -> float:
    """The least gain, in nats, that a pass in float32 can tell."""
    return 2e-5 * (source.n * max(source.d / 4, 1)) ** 0.5


class _Run:
    """Fits of one kind on their way to convergence.

    With momentum, the M-step sees statistics carried on along their last change (Nesterov). A step that lowers the
    likelihood is taken back, and plain EM follows, so the likelihood never falls and the fixed points are EM's.
    Under a floor, a plain step stands even if it lowers the likelihood.
    """

    def __init__(self, source: Source, kind: Kind, ids: np.ndarray, settings: Settings) -> None:
        self.source, self.ids, self.settings = source, ids[kind.places], settings
        self.fits = fits = kind.fits
        self.shortcut, fits.records["pooled"] = kind.shortcut, kind.shortcut is not None
        subspace = fits.statistics.trace is not None  # its factors turn from pass to pass, so they have no trend
        self.momentum = settings.momentum and not (settings.hard or subspace or fits.labels is not None)
        self.ill_scaled = is_ill_scaled(source.variance)
        self.resolution = 0.0  # of the last pass, in nats
        self.previous = fits.statistics
        self.streak, self.reseedings = np.zeros(len(fits)), np.zeros(len(fits), int)
        self.floored = fits.floored | bool(settings.step.reg_covar)
        self.running = np.ones(len(fits), bool)
        self.history = np.empty((32, len(fits)))
        self.step, self.waste = 0, 0.0
        densities = (source.n_rows + 60 * source.d) * (1 + fits.statistics.scatter[0].numel() / 64)
        self.cost = densities / (1 if source.device.type == "cpu" else 50)  # of a component in a pass
        self.finished: list[tuple[np.ndarray, FitBatch]] = []

    def _emptied(self) -> np.ndarray:
        """(C,) the empty components of running fits. A known group is never empty, however little it weighs."""
        layout, n_k = self.fits.layout, self.fits.statistics.n_k.cpu().numpy()
        return ~(n_k > _EMPTY) & self.running[layout.owner] & (self.fits.labels is None)

    def _reseed(self) -> None:
        fits, layout = self.fits, self.fits.layout
        emptied = layout.any(self.empty)
        if fits.weights is not None:  # a resample that has lost a cluster says nothing about that cluster
            self._stop(emptied, Status.EMPTY)
            return
        self.reseedings += emptied
        fits.statistics = reseeded(layout, fits.statistics, self.empty, self.source.variance.sqrt())
        fits.records["log_likelihood"][emptied], self.streak[emptied] = -np.inf, 0

    def propose(self) -> EStepInput:
        if self.step == 0:
            self.empty = self._emptied()
        self.empty &= self.running[self.fits.layout.owner]
        if self.empty.any():
            self._reseed()
        fits, layout, settings = self.fits, self.fits.layout, self.settings
        statistics = fits.statistics
        self.boosted = (self.streak > 1) & self.running & self.momentum
        if self.boosted.any():
            reach = 1 + self.boosted * (self.streak - 1) / (self.streak + 1)
            statistics = each(_by_component(torch.lerp, layout.tensor(reach[layout.owner])), self.previous, statistics)
        mend = self.running & ~self.boosted
        self.trial = floored_step(self.source, fits, statistics, settings.step, self.ill_scaled, mend)
        self.floored |= self.trial.floored
        dtype = torch.float64 if self.step < settings.exact_steps else settings.dtype
        self.resolution = float32_resolution(self.source) if dtype == torch.float32 else 0.0
        return EStepInput(
            layout, self.trial.parameters, dtype, True, settings.hard, fits.labels, fits.weights, self.shortcut
        )

    def advance(self, totals: EStepResult) -> None:
        fits, layout, records = self.fits, self.fits.layout, self.fits.records
        statistics, parameters = totals.statistics, self.trial.parameters
        assert statistics is not None
        classification, reached = totals.logs.cpu().numpy()
        broken = ~np.isfinite(reached) | self.trial.degenerate
        fell = (reached < records["log_likelihood"]) & (self.step > 0)
        # An exact, plain step falls only by rounding, so the fit has converged.
        stalled = fell & ~self.boosted & ~self.floored & (self.settings.tolerance != 0)
        accepted = self.running & ~broken & ~(fell & self.boosted) & ~stalled

        self.previous = fits.statistics
        if not accepted.all():
            choose = _by_component(_keep_where, layout.tensor(accepted[layout.owner]))
            statistics = each(choose, statistics, fits.statistics)
            parameters = parameters if fits.parameters is None else each(choose, parameters, fits.parameters)
        fits.statistics, fits.parameters = statistics, parameters
        np.copyto(records["log_likelihood"], reached, where=accepted)
        np.copyto(records["entropy"], reached - classification, where=accepted)
        records["n_iter"] += self.running
        self.streak = (self.streak + 1) * (accepted & ~fell)

        self._stop(broken & ~self.boosted, Status.SINGULAR)
        if (self.settings.racing and self.step % 2) or self.trial.floored.any():
            spikes = self.step % 4 == 3 and bool(((totals.cancellation > _NARROW) & self.running).any())
            records["handicap"] = component_handicaps(self.source, fits, spikes)
        self.empty = self._emptied()
        emptied = layout.any(self.empty)
        self._stop(emptied & (self.reseedings >= _RESEEDINGS), Status.OK)
        records["remaining"][emptied & ~self.running] = 0
        self._stop_converged((accepted | (stalled & self.running)) & ~emptied, stalled)
        self._stop(records["n_iter"] >= self.settings.max_iter, Status.MAX_ITER)
        self._regroup()

    def _stop(self, flags: np.ndarray, status: Status) -> None:
        [stopped] = (flags & self.running).nonzero()
        if len(stopped):
            self.running[stopped] = False
            self.fits.records["status"][stopped] = int(status)

    def interrupt(self) -> None:
        """Each fit's record says what it still has to gain."""
        if len(self.ids):
            self._stop(self.running, Status.OK)
            self._regroup()

    def _stop_converged(self, judged: np.ndarray, stalled: np.ndarray) -> None:
        records, tolerance = self.fits.records, self.settings.tolerance
        if self.step == len(self.history):
            self.history = np.concatenate([self.history, np.empty_like(self.history)])
        self.history[self.step] = records["log_likelihood"]
        self.step += 1
        if tolerance == 0:
            return
        remaining = remaining_gain(self.history[: self.step])
        remaining[stalled] = 0
        np.copyto(records["remaining"], np.maximum(remaining, self.resolution), where=judged)
        wanted = tolerance.tolerance(self.fits) if isinstance(tolerance, Standings) else np.array(tolerance)
        self._stop(judged & (remaining <= np.maximum(wanted, self.resolution)), Status.OK)

    def _regroup(self) -> None:
        """Drop finished fits once carrying them has cost as much as dropping them will."""
        fits = self.fits
        self.waste += self.cost * int(fits.layout.sizes @ ~self.running)
        if self.waste < _REGROUPING and self.running.any():
            return
        done, keep = np.flatnonzero(~self.running), np.flatnonzero(self.running)
        finished = fits.select(done)
        histories, rounded = finished.records["history"], finished.records["rounded"]
        for place, (fit, n_iter) in enumerate(zip(done.tolist(), finished.records["n_iter"].tolist(), strict=True)):
            earlier = histories[place]
            steps = self.history[: n_iter - len(earlier), fit]
            if len(earlier):
                # float32 may have overstated what the earlier steps reached.
                steps = np.concatenate([np.minimum(earlier, steps[0]) if rounded[place] else earlier, steps])
            histories[place] = steps
        finished.records["rounded"] = self.resolution > 0
        if isinstance(self.settings.tolerance, Standings):
            self.settings.tolerance.record(finished.layout, finished.standing)
        self.finished.append((self.ids[done], finished))
        if len(keep):
            components = fits.layout.tensor(fits.layout.members(keep))
            self.previous = each(lambda values: values.index_select(0, components), self.previous)
            self.fits = fits.select(keep)
        self.ids, self.streak, self.running = self.ids[keep], self.streak[keep], self.running[keep]
        self.reseedings, self.floored = self.reseedings[keep], self.floored[keep]
        self.empty = self.empty[fits.layout.members(keep)]
        self.history, self.waste = self.history[:, keep], 0.0


def _keep_where(new: Tensor, old: Tensor, accepted: Tensor) -> Tensor:
    return torch.where(accepted, new, old)


def _by_component(function: Callable[[Tensor, Tensor, Tensor], Tensor], values: Tensor) -> Callable[..., Tensor]:
    """`function` of two fields and of `values` (C,), shaped to match them."""
    shaped = (values, values[:, None], values[:, None, None])
    return lambda first, second: function(first, second, shaped[first.ndim - 1])


def _slices(source: Source, fits: FitBatch) -> list[np.ndarray]:
    per_component = 8 * (_COPIES * fits.statistics.scatter[0].numel() + 1024)
    slices = fits.layout.bounds[:-1] * per_component // working_budget(source.device)
    return np.split(np.arange(len(fits)), np.flatnonzero(np.diff(slices)) + 1)


@np.errstate(invalid="ignore")
def run_em(source: Source, fits: FitBatch, settings: Settings) -> FitBatch:
    """Run every fit until it stops. A fit that collapses and may not be floored gets a status, and spoils no other."""
    finished = []
    for ids in _slices(source, fits):
        runs = [_Run(source, kind, ids, settings) for kind in kinds(source, fits.select(ids))]
        while running := [run for run in runs if len(run.ids)]:
            for run, totals in zip(running, e_step(source, [run.propose() for run in running]), strict=True):
                run.advance(totals)
            left = sum(int(run.running.sum()) for run in running)
            if settings.tick is not None:
                settings.tick(left)
            if left < settings.stragglers * len(ids):
                for run in running:
                    run.interrupt()
        finished += [part for run in runs for part in run.finished]
    trained = concatenate([part for _, part in finished]).select(np.concatenate([ids for ids, _ in finished]).argsort())
    return replace(trained.dense() if fits.statistics.scatter.ndim == 3 else trained, layout=fits.layout)
