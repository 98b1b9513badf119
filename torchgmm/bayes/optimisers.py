"""Optimisers for SVI that treat each row, which is one fit, on its own. Pyro's would share a step size or a line
search.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

_MEMORY = 10  # pairs of steps and gradient changes that L-BFGS keeps
_LAG = 4  # steps over which the recent gain is taken
_CAUTION = 10  # a safety factor: the recent gain and the next step's predicted gain understate what is left


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


class RowLBFGS(PyroOptim):
    """Maximises `objective()` (F,) with one evaluation a step. A step that fails is undone, and a shorter one follows.

    A row stops at `best` once it seems to have less than its `tolerance` left to gain.
    """

    def __init__(self, objective: Callable[[], Tensor], tolerance: Tensor, shape: torch.Size) -> None:
        self.objective, self.tolerance = objective, tolerance[:, None]
        self.best, self.ascent = tolerance.new_zeros(shape), tolerance.new_zeros(shape)
        self.radius = torch.full_like(self.tolerance, torch.inf)
        self.recent = deque([-self.radius], _LAG + 1)
        self.running = self.accepted = torch.ones_like(self.tolerance, dtype=torch.bool)
        self.pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_MEMORY)

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        [z] = params
        assert z.grad is not None
        value, ascent, step = self.objective()[:, None], -z.grad, z - self.best
        finite = (value + ascent.sum(1, keepdim=True)).isfinite()
        self.accepted = accepted = self.running & finite & (value >= self.recent[-1])
        change = (self.ascent - ascent).where(accepted, 0.0)
        curvature, length = _dot(step, change), step.norm(dim=1, keepdim=True)
        self.pairs.append((step, change, (1 / curvature).where(curvature > 1e-8 * length.square() + 1e-200, 0.0)))
        self.best, self.ascent = z.where(accepted, self.best), ascent.where(accepted, self.ascent)
        self.recent.append(value.where(accepted, self.recent[-1]))
        self.radius = torch.where(accepted, self.radius.maximum(4 * length), length / 4)

        direction = self._direction()
        predicted = _dot(direction, self.ascent) / 2
        left = torch.minimum(predicted + self.recent[-1] - self.recent[0], predicted * _CAUTION**3) * _CAUTION
        stuck = (self.radius < 1e-7) & (self.tolerance > 0)  # values differ by rounding alone
        self.running = self.running & (left >= self.tolerance.where(self.tolerance > 0, -torch.inf)) & ~stuck
        shrink = (self.radius / direction.norm(dim=1, keepdim=True).clamp_min(1e-200)).clamp_(max=1)
        z.copy_(self.best + (direction * shrink).where(self.running, 0.0))

    def _direction(self) -> Tensor:
        """The two-loop recursion. The coordinates are Fisher-scaled, so it starts from the identity, like EM."""
        direction, amounts = self.ascent.clone(), []
        for step, change, rho in reversed(self.pairs):
            amounts.append(rho * _dot(step, direction))
            direction.addcmul_(amounts[-1], change, value=-1)
        for (step, change, rho), amount in zip(self.pairs, reversed(amounts), strict=True):
            direction.addcmul_(amount - rho * _dot(change, direction), step)
        return direction


class NaturalSteps(PyroOptim):
    """Natural gradient steps for a diagonal Normal, whose `loc` and `log_scale` are stacked in one parameter.

    Each coordinate is damped by its own noise. Unlike Adam, it stays still where the guide is exact. `average` is the
    mean of the iterates after the first `skip`.
    """

    def __init__(self, start: Tensor, rate: float, draws: int, skip: int) -> None:
        self.rate, self.draws, self.count = rate, draws, -skip
        self.average, self.power = start.clone(), torch.zeros_like(start)
        self.memory = 0.0

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        [state] = params
        assert state.grad is not None
        units = torch.stack([state[1].exp(), torch.full_like(state[1], 0.5)])
        gradient = (state.grad * units / -self.draws).nan_to_num(0.0, 0.0, 0.0).clamp_(-1e100, 1e100)
        self.memory = 0.8 * self.memory + 1
        self.power.lerp_(gradient.square(), 1 / self.memory)
        units[1] = 1
        state.addcmul_(gradient * units, (1 + self.power).rsqrt_(), value=self.rate)
        self.count += 1
        self.average.lerp_(state, 1 / max(self.count, 1))
