"""VI: a diagonal Normal guide in whitened coordinates, which starts as Laplace's approximation. SVI runs in rounds."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchgmm.bayes.chart import Chart, family
from torchgmm.bayes.effort import share_effort
from torchgmm.bayes.mode import fail, fitted, move, parameters_of
from torchgmm.bayes.optimisers import NaturalSteps
from torchgmm.bayes.program import Program
from torchgmm.bayes.target import Target
from torchgmm.bayes.whitening import Colouring, whiteners
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import ModelSpec
from torchgmm.em.batch import Status
from torchgmm.search.candidates import Options

_TOLERANCE, _PER_NAT_BEHIND = 0.03, 0.03  # the gain in a round below which a cell stops
_CLOSE, _LEADER_STEPS = 3.0, 70  # a cell within this many nats of the best takes at least this many steps
_EXACT = 0.01  # variance of the log weights
_STANDARD_ERROR, _ERROR_PER_NAT_BEHIND, _LARGEST_ERROR = 0.04, 0.02, 0.8
_STEP_DRAWS, _CHECK_DRAWS, _WINNER_DRAWS, _MOST_DRAWS = 4, 16, 128, 1024
_FIRST_ROUND, _LONGEST_ROUND = 10, 160  # steps
_FIRST_RATE = 0.35
_SINGLE_FROM = 1000  # rows from which the steps' pass runs in float32
_CHECK, _STEP, _REPORT = range(3)  # streams of noise
_STRETCH = "log_determinant"  # of the whitener: in a cell's guide only while it is fitted


class _Batch:
    """Some cells whose parameters are their modes."""

    def __init__(self, target: Target, cells: Sequence[FitResult]) -> None:
        self.target, self.cells = target, cells
        self.chart: Chart = target.chart([cell.spec for cell in cells], parameters_of(cells))
        self.colouring = Colouring([c.guide.get("whitener") for c in cells], self.chart.sizes, target.source.device)
        self.state = torch.stack([pad_sequence([c.guide[name] for c in cells], True) for name in ("loc", "log_scale")])
        self.offset = np.array([[float(c.guide.get(_STRETCH, 0))] for c in cells]) + target.source.log_offset

    def log_weights(self, state: Tensor, seed: list[int], draws: int) -> np.ndarray:
        """(F, draws) log p - log q, in the input's units."""
        room = 1 / sum(self.target.load(cell.spec) for cell in self.cells)
        # Checks must draw alike in any batch, so only reports take more at a time.
        size = min(draws, max(_CHECK_DRAWS, 2 ** int(math.log2(room))))
        program = Program(self.target, self.chart, self.colouring, size)
        parts = [program.log_weights(state, [*seed, part]) for part in range(-(-draws // size))]
        return torch.cat(parts, 1).cpu().numpy() + self.offset

    def improve(self, steps: int, rate: float, seed: list[int]) -> Tensor:
        dtype = torch.float32 if self.target.source.n_rows >= _SINGLE_FROM else torch.float64
        program = Program(self.target, self.chart, self.colouring, _STEP_DRAWS, dtype)
        optimiser, history = NaturalSteps(self.state, rate, _STEP_DRAWS, steps // 2), []
        with program.svi(program.normal_guide, optimiser) as svi:
            for step in range(steps):
                svi.step(self.state, [*seed, step])
                history.append(program.total().mean(1))
        for cell, own in zip(self.cells, torch.stack(history, 1).cpu().numpy() + self.offset, strict=True):
            cell.history, cell.n_iter = np.concatenate([cell.history, own]), cell.n_iter + steps
        return optimiser.average


def _batches(target: Target, cells: Sequence[FitResult]) -> list[list[FitResult]]:
    return [[cells[c] for c in batch] for batch in target.batches([cell.spec for cell in cells], _CHECK_DRAWS)]


def _mean_and_error(values: np.ndarray) -> tuple[float, float]:
    pairs = values.reshape(-1, 2).mean(1)
    return (pairs.mean(), pairs.std(ddof=1) / len(pairs) ** 0.5) if np.isfinite(pairs).all() else (-math.inf, math.inf)


def _round(
    batch: _Batch, turn: int, steps: int, seed: int, checks: dict[ModelSpec, np.ndarray]
) -> dict[ModelSpec, float]:
    """Some steps of SVI, and each cell's gain on the draws of `checks`. A clearly worse guide is not kept."""
    fits = [cell.spec for cell in batch.cells]
    if not turn:
        checks |= zip(fits, batch.log_weights(batch.state, [seed, _CHECK], _CHECK_DRAWS), strict=True)
    state, gains = batch.improve(steps, _FIRST_RATE / (turn + 1) ** 0.75, [seed, _STEP, turn]), {}
    for f, (cell, after) in enumerate(
        zip(batch.cells, batch.log_weights(state, [seed, _CHECK], _CHECK_DRAWS), strict=True)
    ):
        gain, error = _mean_and_error(after - checks[cell.spec])
        if np.isfinite(after).all() and not gain + 3 * error < 0:
            checks[cell.spec] = after
            cell.guide["loc"], cell.guide["log_scale"] = state[:, f, : batch.chart.sizes[f]]
        gains[cell.spec] = 0.0 if not np.isfinite(after).all() else gain if turn and math.isfinite(gain) else abs(gain)
        cell.elbo = _mean_and_error(checks[cell.spec])[0]
    return gains


@np.errstate(invalid="ignore")
def _optimise(target: Target, cells: Sequence[FitResult], options: Options) -> None:
    """Rounds of growing length, until one changes a cell's ELBO by less than its standing calls for."""
    checks: dict[ModelSpec, np.ndarray] = {}
    active, done = list(cells), 0
    for turn in count():
        steps = min(_FIRST_ROUND * 2**turn, _LONGEST_ROUND, options.max_iter - done)
        if not (active and steps):
            break
        if options.tick is not None:
            options.tick(len(active))
        gains: dict[ModelSpec, float] = {}
        done += steps
        for part in _batches(target, active):
            gains |= _round(_Batch(target, part), turn, steps, options.seed, checks)
        best, running = max(cell.elbo for cell in cells), []
        for cell in active:
            behind = best - cell.elbo
            usual = _TOLERANCE + _PER_NAT_BEHIND * (steps / _FIRST_ROUND) ** 0.5 * behind
            # Intervals settle later than the ELBO does, unless the guide is exact, which makes the weights constant.
            unsettled = behind < _CLOSE and done < _LEADER_STEPS and checks[cell.spec].var() > _EXACT
            gain, tol = gains[cell.spec], options.tol
            if (unsettled or gain > usual) if tol is None else (tol == 0 or gain > tol):
                running.append(cell)
        active = running
    for cell in active:
        cell.status = Status.MAX_ITER.text


def _report(target: Target, cells: Sequence[FitResult], seed: int) -> None:
    """The ELBO on fresh draws, with more of them for the leaders."""
    found, active = {cell.spec: np.empty(0) for cell in cells}, list(cells)

    def imprecise(cell: FitResult, behind: float) -> bool:
        draws, wanted = len(found[cell.spec]), _STANDARD_ERROR + _ERROR_PER_NAT_BEHIND * behind
        wanted = min(wanted, _LARGEST_ERROR) if cell.n_iter else wanted
        return draws < _MOST_DRAWS and (wanted < cell.elbo_se < math.inf or (behind == 0 and draws < _WINNER_DRAWS))

    for turn in count():
        draws = max(_CHECK_DRAWS, min(len(found[cell.spec]) for cell in active))
        for batch in (_Batch(target, part) for part in _batches(target, active)):
            for cell, own in zip(
                batch.cells, batch.log_weights(batch.state, [seed, _REPORT, turn], draws), strict=True
            ):
                found[cell.spec] = np.concatenate([found[cell.spec], own])
                cell.elbo, cell.elbo_se = map(float, _mean_and_error(found[cell.spec]))
        best = max(cell.elbo for cell in cells)
        if not (active := [cell for cell in cells if imprecise(cell, best - cell.elbo)]):
            break
    for cell in cells:
        weights = torch.as_tensor(found[cell.spec], device=target.source.device)
        cell.guide["importance_gap"] = weights.logsumexp(0) - math.log(len(weights)) - cell.elbo


def find_posteriors(target: Target, cells: Sequence[FitResult], options: Options) -> None:
    """From cells at their modes, to cells at the centres of their guides."""
    spread, d = target.spread, target.source.d
    if not (cells := fitted(cells)):
        return
    for cell in cells:
        zeros = spread.new_zeros(cell.spec.n_parameters(d, target.equal_weights))
        cell.guide = {"loc": zeros, "log_scale": zeros, "spread": spread, "scale": target.scale}
        cell.guide |= {"n": spread.new_tensor(target.source.n), "prior": spread.new_tensor(astuple(target.prior))}
        if target.correlated is not None and family(cell.spec.model) == "triangular":
            cell.guide["correlated"] = target.correlated
        cell.status, cell.n_iter, cell.history = Status.OK.text, 0, np.empty(0)
    contenders, narrow = share_effort(target, cells, everyone=options.tol is not None)
    roots = whiteners(target, [cell.spec for cell in narrow], parameters_of(narrow))
    for cell, (whitener, stretch) in zip(narrow, roots, strict=True):
        cell.guide |= {"whitener": whitener, _STRETCH: spread.new_tensor(stretch)}
    _optimise(target, contenders, options)
    _report(target, cells, options.seed)
    for batch in (_Batch(target, part) for part in _batches(target, cells)):
        for cell, mode in zip(batch.cells, parameters_of(batch.cells), strict=True):
            cell.guide |= {name: field for name, field in mode._asdict().items() if field is not None}
        move(target, batch.cells, batch.chart, batch.colouring(batch.state[0, :, None])[:, 0])
    for cell in cells:
        cell.guide.pop(_STRETCH, None)
        if not math.isfinite(cell.elbo):
            fail(cell, "no finite ELBO")
