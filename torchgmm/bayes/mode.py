"""MAP: SVI with a point guide, in rounds. Each round moves the charts to the new points and drops finished cells."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.bayes.chart import Chart
from torchgmm.bayes.optimisers import RowLBFGS
from torchgmm.bayes.program import Program
from torchgmm.bayes.starts import split
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.tensors import join
from torchgmm.em.batch import Status
from torchgmm.em.stopping import LEADER_TOLERANCE
from torchgmm.families.gaussian.m_step import orthonormalise
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.search.candidates import Options

_FIRST_ROUND, _LONGEST_ROUND = 12, 100  # steps
_PER_NAT_BEHIND = 3e-3


def fitted(cells: Sequence[FitResult]) -> list[FitResult]:
    return [cell for cell in cells if cell.parameters is not None]


def parameters_of(cells: Sequence[FitResult]) -> list[Parameters]:
    return [cell.parameters for cell in cells if cell.parameters is not None]


def fail(cell: FitResult, status: str) -> None:
    vars(cell).update(vars(FitResult(cell.spec, status, n_iter=cell.n_iter)))


def _adopt(target: Target, cells: Sequence[FitResult], layout: Layout, p: Parameters) -> None:
    totals = target.totals(layout, p, statistics=False)
    figures = zip(totals.log_likelihood.tolist(), totals.classification.tolist(), strict=True)
    for cell, own, (log_likelihood, classification) in zip(cells, split(layout, p), figures, strict=True):
        cell.parameters, cell.entropy = own, log_likelihood - classification
        cell.log_likelihood = log_likelihood + target.source.log_offset
        if not np.isfinite(log_likelihood):
            fail(cell, Status.SINGULAR.text)


def score(target: Target, cells: Sequence[FitResult]) -> None:
    """Give each cell the log-likelihood and entropy of its parameters."""
    for batch in target.batches([cell.spec for cell in cells]):
        part = [cells[c] for c in batch]
        _adopt(target, part, Layout([cell.spec for cell in part], target.source.device), join(parameters_of(part)))


def move(target: Target, cells: Sequence[FitResult], chart: Chart, z: Tensor) -> None:
    """Put the cells at the coordinates z, with principal axes, and score them there."""
    _adopt(target, cells, chart.layout, orthonormalise(chart.layout, chart(z).parameters()))


def _tolerances(target: Target, cells: Sequence[FitResult], options: Options) -> np.ndarray:
    """As under EM: the caller's own, or else one that loosens as a cell trails."""
    if options.tol is not None:
        return np.full(len(cells), float(options.tol))
    source = target.source
    scores = np.array([cell.score(options.criterion, source.n, source.d, target.equal_weights) for cell in cells])
    return LEADER_TOLERANCE + _PER_NAT_BEHIND * (scores.max() - scores)


def _climb(
    target: Target, cells: Sequence[FitResult], tolerance: np.ndarray, steps: int, options: Options
) -> np.ndarray:
    """One round for one batch. Says which cells have converged."""
    chart = target.chart([cell.spec for cell in cells], parameters_of(cells))
    program = Program(target, chart)
    optimiser = RowLBFGS(lambda: program.total()[:, 0], chart.layout.tensor(tolerance), chart.unit.shape)
    history, counts = [np.full(len(cells), np.nan)], np.zeros(len(cells), int)
    allowed = chart.layout.tensor(options.max_iter - np.array([cell.n_iter for cell in cells]))[:, None]
    cut_short = torch.zeros_like(optimiser.running)
    with program.svi(program.point_guide, optimiser) as svi:
        svi.step()  # only finds the slope at the anchor
        history[0] = program.terms["likelihood"][:, 0].cpu().numpy()
        for step in range(steps):
            cut_short |= optimiser.running & (allowed <= step)
            optimiser.running = optimiser.running & ~cut_short
            running = optimiser.running[:, 0].cpu().numpy()
            if not running.any():
                break
            svi.step()
            counts += running
            accepted, reached = (t[:, 0].cpu().numpy() for t in (optimiser.accepted, program.terms["likelihood"]))
            history.append(np.where(accepted, reached, history[-1]))
    for cell, own, count in zip(cells, np.array(history).T + target.source.log_offset, counts.tolist(), strict=True):
        cell.history = np.concatenate([cell.history, own[1 : count + 1] if count or cell.n_iter else own[:1]])
        cell.n_iter = len(cell.history)
    move(target, cells, chart, optimiser.best)
    return ~(optimiser.running | cut_short)[:, 0].cpu().numpy()


def find_modes(target: Target, cells: Sequence[FitResult], options: Options) -> None:
    """Run scored cells on until each has met the tolerance that its standing calls for."""
    met, steps = dict.fromkeys((cell.spec for cell in cells), np.inf), _FIRST_ROUND
    while cells := fitted(cells):
        wanted = _tolerances(target, cells, options)
        # A cell that has moved up in the standings runs again.
        short = [c for c, cell in enumerate(cells) if met[cell.spec] > 2 * wanted[c]]
        for c in short:
            cells[c].status = Status.MAX_ITER.text
        if not (short := [c for c in short if cells[c].n_iter < options.max_iter]):
            return
        if options.tick is not None:
            options.tick(len(short))
        for batch in target.batches([cells[c].spec for c in short]):
            places = [short[b] for b in batch]
            converged = _climb(target, [cells[c] for c in places], wanted[places], steps, options)
            for c in np.array(places)[converged]:
                if cells[c].parameters is not None:
                    met[cells[c].spec], cells[c].status = wanted[c], Status.OK.text
        steps = min(2 * steps, _LONGEST_ROUND)
