"""MAP: SVI with a point guide, in rounds. Each round moves the origins to the latest points and drops finished fits."""

from collections.abc import Sequence

import numpy as np
import torch

from torchgmm.bayes.optimisers import RowLBFGS
from torchgmm.bayes.program import Program
from torchgmm.bayes.results import fitted, joined, move
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.em.batch import Status
from torchgmm.em.stopping import LEADER_TOLERANCE
from torchgmm.search.options import Options

_FIRST_ROUND, _LONGEST_ROUND = 12, 100  # steps
_PER_NAT_BEHIND = 3e-3  # what a tolerance grows by, for each nat that the fit trails the best


def _tolerances(target: Target, results: Sequence[FitResult], options: Options) -> np.ndarray:
    """As under EM: the caller's own, or else one that is looser for a fit far behind the best."""
    if options.tol is not None:
        return np.full(len(results), float(options.tol))
    scores = np.array([options.score(target.source, result) for result in results])
    return LEADER_TOLERANCE + _PER_NAT_BEHIND * (scores.max() - scores)


def _round(
    target: Target, results: Sequence[FitResult], tolerance: np.ndarray, steps: int, options: Options
) -> np.ndarray:
    """One round for one batch. Returns a mask of the fits that have converged."""
    layout, origin = joined(target, results)
    parameterisation = target.around(layout, origin)
    program = Program(target, parameterisation)
    optimiser = RowLBFGS(lambda: program.total()[:, 0], layout.tensor(tolerance), parameterisation.unit.shape)
    history, counts = [np.full(len(results), np.nan)], np.zeros(len(results), int)
    allowed = layout.tensor(options.max_iter - np.array([result.n_iter for result in results]))[:, None]
    cut_short = torch.zeros_like(optimiser.running)
    with program.svi(program.point_guide, optimiser) as svi:
        svi.step()  # only finds the gradient at the origin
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
    histories = np.array(history).T + target.source.log_offset
    for result, own, count in zip(results, histories, counts.tolist(), strict=True):
        result.history = np.concatenate([result.history, own[1 : count + 1] if count or result.n_iter else own[:1]])
        result.n_iter = len(result.history)
    move(target, results, parameterisation, optimiser.best)
    return ~(optimiser.running | cut_short)[:, 0].cpu().numpy()


def find_modes(target: Target, results: Sequence[FitResult], options: Options) -> None:
    """Move each result to its posterior mode, within the tolerance that its score calls for."""
    met, steps = dict.fromkeys((result.spec for result in results), np.inf), _FIRST_ROUND
    while results := fitted(results):
        wanted = _tolerances(target, results, options)
        # A fit that has gained on the best has a tighter tolerance now, and so runs again.
        unfinished = [c for c, result in enumerate(results) if met[result.spec] > 2 * wanted[c]]
        for c in unfinished:
            results[c].status = Status.MAX_ITER.text
        if not (unfinished := [c for c in unfinished if results[c].n_iter < options.max_iter]):
            return
        if options.tick is not None:
            options.tick(len(unfinished))
        for batch in target.batches([results[c].spec for c in unfinished]):
            places = [unfinished[b] for b in batch]
            converged = _round(target, [results[c] for c in places], wanted[places], steps, options)
            for c in np.array(places)[converged]:
                if results[c].parameters is not None:
                    met[results[c].spec], results[c].status = wanted[c], Status.OK.text
        steps = min(2 * steps, _LONGEST_ROUND)
