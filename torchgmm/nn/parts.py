"""The modules that a mixture is made of.

Each holds a float64 `base` and a trainable `step` away from it. Every value of the step meets the part's
constraints, and a step of zero gives the base, so casting a fitted module to float32 or half loses nothing.
A part's `rule` is its letter in the model's name: V holds K values, E one shared value, and I nothing.
"""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from torchgmm.core import rotations
from torchgmm.core.background import Background
from torchgmm.data.devices import returned, workable, working_device


class ExactBuffers(nn.Module):
    """A module whose buffers follow it to another device, but never to another dtype.

    On a device without float64 its parameters become float32, and its buffers stay on the CPU, where it computes.
    """

    def keep(self, name: str, value: Tensor | None) -> None:
        """Register a detached, contiguous copy of a tensor as a buffer.

        Args:
            name: The buffer's name.
            value: The tensor, or None for a buffer that this module lacks.
        """
        copy = None if value is None else value.detach().clone(memory_format=torch.contiguous_format)
        self.register_buffer(name, copy)

    @torch.inference_mode(False)  # what is moved under inference mode could never be trained
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def converted(tensor: Tensor) -> Tensor:
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            target = fn(tensor.new_empty(0, dtype=torch.float32)).device
            if working_device(target) != target:
                return tensor.to(working_device(target)) if is_buffer else fn(returned(tensor, target))
            new = fn(tensor)
            return tensor.to(target) if is_buffer and new.dtype != tensor.dtype else new

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(converted, recurse=False)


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

    def exact_step(self) -> Tensor:
        """In float64, beside the base. Autograd keeps this copy, so an optimiser may step before a backward pass."""
        return workable(self.step).to(torch.float64, copy=True)

    def extra_repr(self) -> str:
        return {"V": "per component", "E": "shared", "I": "identity"}[self.rule]


class Weights(Part):
    """Positive, with sum 1. Equal weights are the rule I."""

    def forward(self) -> Tensor:
        return (self.base.log() + self.exact_step()).softmax(0)


class Means(Part):
    def forward(self) -> Tensor:
        return self.base + self.exact_step()


class Volume(Part):
    """λ, which is positive. In a subspace model, the noise variance."""

    def forward(self) -> Tensor:
        return self.base * self.exact_step().exp()


class Shape(Part):
    """A, which is positive with product 1."""

    def forward(self) -> Tensor:
        step = self.exact_step()
        return self.base * (step - step.mean(1, keepdim=True)).exp()


class Orientation(Part):
    """D, which is orthonormal."""

    def __init__(self, rule: str, axes: Tensor | None) -> None:
        super().__init__(rule, axes, None if axes is None else rotations.n_angles(axes.shape[1]))

    def forward(self) -> Tensor:
        return rotations.rotate(self.base, self.exact_step())


class DegreesOfFreedom(Part):
    """ν, which is above 2 so that covariances exist."""

    def forward(self) -> Tensor:
        return self.base + (self.base - 2) * self.exact_step().expm1()


class Noise(Part):
    """The background's share, which is between 0 and 1, and its box, which no gradient moves."""

    low: Tensor
    high: Tensor

    def __init__(self, background: Background) -> None:
        super().__init__("E", background.share[None])
        self.keep("low", background.low)
        self.keep("high", background.high)

    def forward(self) -> Background:
        return Background((self.base.logit() + self.exact_step()).sigmoid()[0], self.low, self.high)


class SubspaceShape(Part):
    """The variances inside the subspaces: one for each axis, or one for all of them."""

    inside: Tensor

    def __init__(self, rule: str, variance: Tensor, dims: tuple[int, ...], per_axis: bool) -> None:
        super().__init__(rule, variance[:, : max(dims) if per_axis else 1])
        sizes = torch.tensor(dims, device=variance.device)
        self.keep("inside", torch.arange(max(dims), device=variance.device) < sizes[:, None])

    def forward(self, noise: Tensor) -> Tensor:
        return torch.where(self.inside, self.base * self.exact_step().exp(), noise[:, None])


class SubspaceOrientation(Part):
    """Orthonormal (d, q) axes."""

    def forward(self) -> Tensor:
        return rotations.tilt(self.base, self.exact_step())
