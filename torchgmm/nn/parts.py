"""The modules that a mixture is made of.

Each holds a float64 `base` and a trainable `step` away from it. Every value of the step meets the part's
constraints, and a step of zero gives the base, so casting a fitted module to float32 or half loses nothing.
A part's leading axis is K for the rule V and 1 for the rule E; under the rule I it holds nothing.
"""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from torchgmm.core import chart


class ExactBuffers(nn.Module):
    """A module whose buffers follow it to another device, but never to another dtype."""

    def keep(self, name: str, value: Tensor | None) -> None:
        copy = None if value is None else value.detach().clone(memory_format=torch.contiguous_format)
        self.register_buffer(name, copy)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            if (new := self.get_buffer(name)).dtype != old.dtype:
                setattr(self, name, old.to(new.device))
        return self


class Part(ExactBuffers):
    base: Tensor
    step: nn.Parameter

    def __init__(self, rule: str, values: Tensor | None, n_coordinates: int | None = None) -> None:
        super().__init__()
        self.rule = rule
        if rule == "I" or values is None:
            return
        self.keep("base", values if rule == "V" else values[:1])
        size = self.base.shape if n_coordinates is None else (len(self.base), n_coordinates)
        self.step = nn.Parameter(self.base.new_zeros(size))

    def extra_repr(self) -> str:
        return {"V": "per component", "E": "shared", "I": "identity"}[self.rule]


class Weights(Part):
    """Positive, with sum 1. Equal weights are the rule I."""

    def forward(self) -> Tensor:
        return (self.base.log() + self.step).softmax(0)


class Means(Part):
    def forward(self) -> Tensor:
        return self.base + self.step


class Volume(Part):
    """λ, which is positive. In a subspace model, the noise variance."""

    def forward(self) -> Tensor:
        return self.base * self.step.double().exp()


class Shape(Part):
    """A, which is positive with product 1."""

    def forward(self) -> Tensor:
        step = self.step.double()
        return self.base * (step - step.mean(1, keepdim=True)).exp()


class Orientation(Part):
    """D, which is orthonormal."""

    def __init__(self, rule: str, axes: Tensor | None) -> None:
        super().__init__(rule, axes, None if axes is None else chart.n_angles(axes.shape[1]))

    def forward(self) -> Tensor:
        # Autograd keeps a copy, so an optimiser may move the step before a later backward pass.
        return chart.rotate(self.base, self.step.to(torch.float64, copy=True))


class SubspaceShape(Part):
    """The variances inside the subspaces: one for each axis, or one for all of them."""

    inside: Tensor

    def __init__(self, rule: str, variance: Tensor, dims: tuple[int, ...], per_axis: bool) -> None:
        super().__init__(rule, variance[:, : max(dims) if per_axis else 1])
        sizes = torch.tensor(dims, device=variance.device)
        self.keep("inside", torch.arange(max(dims), device=variance.device) < sizes[:, None])

    def forward(self, noise: Tensor) -> Tensor:
        return torch.where(self.inside, self.base * self.step.double().exp(), noise[:, None])


class SubspaceOrientation(Part):
    """Orthonormal (d, q) axes."""

    def forward(self) -> Tensor:
        return chart.tilt(self.base, self.step.double())
