"""VI: a diagonal Normal guide in preconditioned coordinates, which starts as Laplace's approximation.

SVI runs in rounds. After each, the ELBO is estimated on the same fixed draws, so that its gain has little noise.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchgmm.bayes.effort import share_effort
from torchgmm.bayes.optimisers import NaturalSteps
from torchgmm.bayes.parameterisation import axes_form, n_coordinates
from torchgmm.bayes.preconditioner import Preconditioner, inverse_roots
from torchgmm.bayes.prior import SAVED_SETTINGS
from torchgmm.bayes.program import Program
from torchgmm.bayes.results import fail, fitted, for_e_step, in_batches, joined, move
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import ModelSpec
from torchgmm.em.batch import Status
from torchgmm.search.options import Options

# A fit stops once a round gains less than the tolerance, which grows with each nat that it trails the best.
_TOLERANCE, _PER_NAT_BEHIND = 0.03, 0.03
_CLOSE, _LEADER_STEPS = 3.0, 70  # a fit within this many nats of the best takes at least this many steps
_EXACT = 0.01  # the variance of the log importance weights below which a guide counts as exact
# The standard error wanted of a reported ELBO: for the best fit, its growth for each nat behind, and its limit.
_STANDARD_ERROR, _ERROR_PER_NAT_BEHIND, _LARGEST_ERROR = 0.04, 0.02, 0.8
_STEP_DRAWS, _CHECK_DRAWS = 4, 16  # for a gradient, and for the ELBO after a round
_WINNER_DRAWS, _MOST_DRAWS = 128, 1024  # for a reported ELBO: the least for the best fit, and the most for any
_FIRST_ROUND, _LONGEST_ROUND = 10, 160  # steps
_FIRST_RATE = 0.35
_FLOAT32_FROM = 1000  # rows from which gradients come from an E-step in float32
_CHECK, _STEP, _REPORT = range(3)  # independent streams of random numbers
_LOG_DETERMINANT = "log_determinant"  # the preconditioner's; a key of `FitResult.guide` only during fitting


class _Batch:
    """The guides of one batch of results. Each result's parameters are still its mode."""

    def __init__(self, target: Target, results: Sequence[FitResult]) -> None:
        self.target, self.results = target, results
        self.parameterisation, guides = target.around(*joined(target, results)), [result.guide for result in results]
        triangles = [guide.get("whitener") for guide in guides]
        self.preconditioner = Preconditioner(triangles, self.parameterisation.sizes, target.source.device)
        self.state = torch.stack([pad_sequence([g[name] for g in guides], True) for name in ("loc", "log_scale")])
        self.offset = np.array([[float(g.get(_LOG_DETERMINANT, 0))] for g in guides]) + target.source.log_offset

    def log_weights(self, state: Tensor, seed: list[int], draws: int) -> np.ndarray:
        """(F, draws) log p - log q, in the input's units."""
        room = 1 / sum(self.target.memory_share(result.spec) for result in self.results)
        # At least _CHECK_DRAWS at a time, so that the fixed draws are the same in any batch.
        size = min(draws, max(_CHECK_DRAWS, 2 ** int(math.log2(room))))
        program = Program(self.target, self.parameterisation, self.preconditioner, size)
        parts = [program.log_weights(state, [*seed, part]) for part in range(-(-draws // size))]
        return torch.cat(parts, 1).cpu().numpy() + self.offset

    def improve(self, steps: int, rate: float, seed: list[int]) -> Tensor:
        """Run SVI, and return the guides' new `state`."""
        dtype = torch.float32 if self.target.source.n_rows >= _FLOAT32_FROM else torch.float64
        program = Program(self.target, self.parameterisation, self.preconditioner, _STEP_DRAWS, dtype)
        optimiser, history = NaturalSteps(self.state, rate, _STEP_DRAWS, steps // 2), []
        with program.svi(program.normal_guide, optimiser) as svi:
            for step in range(steps):
                svi.step(self.state, [*seed, step])
                history.append(program.total().mean(1))
        for result, own in zip(self.results, torch.stack(history, 1).cpu().numpy() + self.offset, strict=True):
            result.history, result.n_iter = np.concatenate([result.history, own]), result.n_iter + steps
        return optimiser.average


def _batches(target: Target, results: Sequence[FitResult]) -> Iterator[_Batch]:
    return (_Batch(target, part) for part in in_batches(target, results, _CHECK_DRAWS))


def _mean_and_error(values: np.ndarray) -> tuple[float, float]:
    """The mean of log weights that come in antithetic pairs, and its standard error."""
    pairs = values.reshape(-1, 2).mean(1)
    return (pairs.mean(), pairs.std(ddof=1) / len(pairs) ** 0.5) if np.isfinite(pairs).all() else (-math.inf, math.inf)


def _round(
    batch: _Batch, round_number: int, steps: int, seed: int, checks: dict[ModelSpec, np.ndarray]
) -> dict[ModelSpec, float]:
    """Some steps of SVI, and each fit's gain in ELBO. A clearly worse guide is not kept.

    `checks` has each fit's log weights on the fixed draws, and is kept up to date.
    """
    specs = [result.spec for result in batch.results]
    if not round_number:
        checks |= zip(specs, batch.log_weights(batch.state, [seed, _CHECK], _CHECK_DRAWS), strict=True)
    state, gains = batch.improve(steps, _FIRST_RATE / (round_number + 1) ** 0.75, [seed, _STEP, round_number]), {}
    checked = batch.log_weights(state, [seed, _CHECK], _CHECK_DRAWS)
    for f, (result, after) in enumerate(zip(batch.results, checked, strict=True)):
        gain, error = _mean_and_error(after - checks[result.spec])
        if np.isfinite(after).all() and not gain + 3 * error < 0:
            checks[result.spec] = after
            result.guide["loc"], result.guide["log_scale"] = state[:, f, : batch.parameterisation.sizes[f]]
        if not np.isfinite(after).all():
            gain = 0.0
        # A loss in the first round, whose steps are the largest, is no sign of convergence.
        gains[result.spec] = gain if round_number and math.isfinite(gain) else abs(gain)
        result.elbo = _mean_and_error(checks[result.spec])[0]
    return gains


@np.errstate(invalid="ignore")
def _optimise(target: Target, results: Sequence[FitResult], options: Options) -> None:
    """Rounds of growing length, until each fit's ELBO gains less than its tolerance."""
    checks: dict[ModelSpec, np.ndarray] = {}
    active, done = list(results), 0
    for round_number in count():
        steps = min(_FIRST_ROUND * 2**round_number, _LONGEST_ROUND, options.max_iter - done)
        if not (active and steps):
            break
        if options.tick is not None:
            options.tick(len(active))
        gains: dict[ModelSpec, float] = {}
        done += steps
        for batch in _batches(target, active):
            gains |= _round(batch, round_number, steps, options.seed, checks)
        best, running = max(result.elbo for result in results), []
        for result in active:
            behind = best - result.elbo
            usual = _TOLERANCE + _PER_NAT_BEHIND * (steps / _FIRST_ROUND) ** 0.5 * behind
            # Intervals settle later than the ELBO does, unless the guide is exact, which makes the weights constant.
            unsettled = behind < _CLOSE and done < _LEADER_STEPS and checks[result.spec].var() > _EXACT
            gain, tol = gains[result.spec], options.tol
            if (unsettled or gain > usual) if tol is None else (tol == 0 or gain > tol):
                running.append(result)
        active = running
    for result in active:
        result.status = Status.MAX_ITER.text


def _report(target: Target, results: Sequence[FitResult], seed: int) -> None:
    """The ELBO on fresh draws, with more of them for the fits that are close to the best."""
    log_weights, active = {result.spec: np.empty(0) for result in results}, list(results)

    def imprecise(result: FitResult, behind: float) -> bool:
        draws, wanted = len(log_weights[result.spec]), _STANDARD_ERROR + _ERROR_PER_NAT_BEHIND * behind
        wanted = min(wanted, _LARGEST_ERROR) if result.n_iter else wanted
        return draws < _MOST_DRAWS and (wanted < result.elbo_se < math.inf or (behind == 0 and draws < _WINNER_DRAWS))

    for round_number in count():
        draws = max(_CHECK_DRAWS, min(len(log_weights[result.spec]) for result in active))
        for batch in _batches(target, active):
            fresh = batch.log_weights(batch.state, [seed, _REPORT, round_number], draws)
            for result, own in zip(batch.results, fresh, strict=True):
                log_weights[result.spec] = np.concatenate([log_weights[result.spec], own])
                result.elbo, result.elbo_se = map(float, _mean_and_error(log_weights[result.spec]))
        best = max(result.elbo for result in results)
        if not (active := [result for result in results if imprecise(result, best - result.elbo)]):
            break
    for result in results:
        weights = torch.as_tensor(log_weights[result.spec], device=target.source.device)
        result.guide["importance_gap"] = weights.logsumexp(0) - math.log(len(weights)) - result.elbo


def find_posteriors(target: Target, results: Sequence[FitResult], options: Options) -> None:
    """Fit a guide to each result, from its mode, and move it to the guide's centre. docs/format.md has the keys."""
    mean_scale, d = target.mean_scale, target.source.d
    if not (results := fitted(results)):
        return
    prior = [getattr(target.prior, name) for name in SAVED_SETTINGS]
    for result in results:
        zeros = mean_scale.new_zeros(n_coordinates(result.spec, d, target.equal_weights))
        result.guide = {"loc": zeros, "log_scale": zeros, "spread": mean_scale, "scale": target.scale}
        result.guide |= {"n": zeros.new_tensor(target.source.n), "prior": zeros.new_tensor(prior)}
        if result.log_probability is not None:
            result.guide["level_concentration"] = zeros.new_tensor(target.prior.level_concentration)
        if target.correlated is not None and axes_form(result.spec.model) == "triangular":
            result.guide["correlated"] = target.correlated
        result.guide |= {name: part for name, part in for_e_step(result)._asdict().items() if part is not None}
        result.status, result.n_iter, result.history = Status.OK.text, 0, np.empty(0)
    contenders, preconditioned = share_effort(target, results, refine_all=options.tol is not None)
    for result, (triangle, log_determinant) in zip(preconditioned, inverse_roots(target, preconditioned), strict=True):
        result.guide |= {"whitener": triangle, _LOG_DETERMINANT: mean_scale.new_tensor(log_determinant)}
    _optimise(target, contenders, options)
    _report(target, results, options.seed)
    for batch in _batches(target, results):
        move(target, batch.results, batch.parameterisation, batch.preconditioner(batch.state[0, :, None])[:, 0])
    for result in results:
        result.guide.pop(_LOG_DETERMINANT, None)
        if not math.isfinite(result.elbo):
            fail(result, "no finite ELBO")
