"""The modules that a mixture is made of.

Each has one parameter, `coordinates`, and every value of it meets the part's constraints. The coordinates alone say
what the part is, so they can be copied or averaged between mixtures. Two float64 buffers only make up for rounding:
`base` is the value that the part was last given, and `origin` has that value's coordinates. So casting a fitted module
to float32 or half loses nothing.

A part's `rule` is its letter in the model's name: V holds K values, E one shared value, and I nothing.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchgmm.core.background import Background
from torchgmm.core.linalg import identity, spectrum
from torchgmm.data.devices import returned, workable, working_device
from torchgmm.nn.portable import orthonormal

_REPEATED = 1e-9  # the relative gap below which two eigenvalues are one, and their axes have no gradient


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


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return values if dtype == values.dtype else values.clamp(-largest, largest).to(dtype)


class Part(ExactBuffers):
    base: Tensor
    origin: Tensor
    coordinates: nn.Parameter

    def __init__(self, rule: str, values: Tensor | None) -> None:
        super().__init__()
        self.rule = rule
        if rule != "I" and values is not None:
            self.assign(values)

    def _coordinates_of(self, values: Tensor) -> Tensor:
        return values

    @torch.inference_mode(False)  # what is made under inference mode could never be trained
    @torch.no_grad()
    def assign(self, values: Tensor) -> None:
        """Take on new float64 values, of which a shared part needs only the first, in the same parameter."""
        self.keep("base", values if self.rule == "V" else values[:1])
        self.keep("origin", self._coordinates_of(self.base))
        if "coordinates" in self._parameters:
            self.coordinates.copy_(_rounded(self.origin, self.coordinates.dtype))
        else:
            self.coordinates = nn.Parameter(self.origin.clone())

    def step(self) -> Tensor:
        """How far the coordinates have moved since `assign`, in float64. An optimiser may step before its backward."""
        return _step(self.coordinates, self.origin)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if "coordinates" not in self._parameters:
            return super()._apply(fn, recurse)
        before = self.coordinates.detach()
        super()._apply(fn, recurse)
        if (now := self.coordinates).dtype != before.dtype and not before.is_meta:
            with torch.inference_mode(False):
                now.data.copy_(_recast(before, self.origin, now.dtype))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved, origin = state_dict.get(prefix + "coordinates"), state_dict.get(prefix + "origin")
        copied = "coordinates" in self._parameters and not args[0].get("assign_to_params_buffers")
        if copied and saved is not None and origin is not None and saved.dtype != self.coordinates.dtype:
            state_dict[prefix + "coordinates"] = _recast(saved, origin, self.coordinates.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return {"V": "per component", "E": "shared", "I": "identity"}[self.rule]


def _step(coordinates: Tensor, origin: Tensor) -> Tensor:
    return workable(coordinates).to(origin.device).double() - _rounded(origin, coordinates.dtype).double()


def _recast(coordinates: Tensor, origin: Tensor, dtype: torch.dtype) -> Tensor:
    """The coordinates in another precision, as far from the origin as they were."""
    return _rounded(_rounded(origin, dtype).double() + _step(coordinates, origin), dtype)


class Weights(Part):
    """Positive, with sum 1; the coordinates are logits. Equal weights are the rule I."""

    def _coordinates_of(self, values: Tensor) -> Tensor:
        return values.log()

    def forward(self) -> Tensor:
        step = self.step()
        weight = self.base * (step - step.detach().max()).exp()
        return weight * (self.base.sum() / weight.sum())


class Means(Part):
    """The coordinates are `centre` + `unit` × the working means."""

    centre: Tensor
    unit: Tensor

    def __init__(self, means: Tensor, centre: Tensor, unit: Tensor) -> None:
        super().__init__("V", None)
        self.keep("centre", centre)
        self.keep("unit", unit)
        self.assign(means)

    def _coordinates_of(self, values: Tensor) -> Tensor:
        return self.centre + self.unit * values

    def forward(self) -> Tensor:
        return self.base + self.step() / self.unit


class Volume(Part):
    """λ, or a subspace model's noise variance. The coordinates are the logs of `unit`² times those."""

    unit: Tensor

    def __init__(self, rule: str, variances: Tensor, unit: Tensor) -> None:
        super().__init__(rule, None)
        self.keep("unit", unit)
        self.assign(variances)

    def _coordinates_of(self, values: Tensor) -> Tensor:
        return values.log() + 2 * self.unit.log()

    def forward(self) -> Tensor:
        return self.base * self.step().exp()


class SubspaceShape(Volume):
    """The variances inside the subspaces: one for each axis, or one for all of them."""

    inside: Tensor

    def __init__(self, rule: str, variances: Tensor, unit: Tensor, dims: tuple[int, ...]) -> None:
        super().__init__(rule, variances, unit)
        sizes = torch.tensor(dims, device=unit.device)
        self.keep("inside", torch.arange(max(dims), device=unit.device) < sizes[:, None])


def _centred_exp(logs: Tensor) -> Tensor:
    return (logs - logs.mean(1, keepdim=True)).exp()


class Shape(Part):
    """A, which is positive with product 1. The coordinates are its logs, up to a constant."""

    def _coordinates_of(self, values: Tensor) -> Tensor:
        return values.log()

    def forward(self) -> Tensor:
        return self.base * _centred_exp(self.step())


class Orientation(Part):
    """D, as (d, d) or (d, q) orthonormal axes. The coordinates are a matrix that is orthonormalised to give them."""

    def forward(self) -> Tensor:
        base, step = self.base, self.step()
        if base.shape[1] == base.shape[2]:
            return base @ orthonormal(identity(base) + base.transpose(1, 2) @ step)
        # Taking the difference cancels QR's rounding, which would swamp the entries of very small columns.
        return base + (orthonormal(base + step) - orthonormal(base))


class ShapeAndOrientation(Part):
    """D A D', where the two follow one rule. Scoring and training then need no decomposition.

    Its inverse is U diag(1 / a) U' for a unit upper triangular U. The coordinates (G, d, d) have U above their diagonal
    and log a on it, and are unused below it. `base` (G, 1 + d, d) is A, and under it D.
    """

    def _coordinates_of(self, values: Tensor) -> Tensor:
        root = torch.linalg.qr(values[:, 1:].mT * values[:, 0, :, None].sqrt(), "r")[1]
        pivots = root.diagonal(dim1=1, dim2=2)
        upper = torch.linalg.solve_triangular(root, pivots.diag_embed(), upper=True)
        return upper.triu(1) + (2 * pivots.abs().log()).diag_embed()

    def forward(self) -> tuple[Tensor, Tensor]:
        """a (G, d) and U (G, d, d)."""
        exact = self.origin + self.step()
        eye = identity(exact)
        return _centred_exp((exact * eye).sum(1)), exact.triu(1) + eye

    def principal(self, shape: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """A and D, from the outcome of `forward`. They have first derivatives only."""
        moved = torch.compiler.is_compiling() or bool(self.step().any())
        if not (moved or shape.requires_grad):
            return self.base[:, 0], self.base[:, 1:]
        root = torch.linalg.solve_triangular(upper, identity(upper), upper=True, unitriangular=True)
        matrices = root.mT @ (root * shape[:, :, None])
        values, axes = _unit_spectrum(matrices.detach()) if moved else (self.base[:, 0], self.base[:, 1:])
        if not shape.requires_grad:
            return values, axes
        change = axes.mT @ (matrices - matrices.detach()) @ axes  # zero, but for its gradient
        gaps = values[:, None] - values[:, :, None]
        turn = change / gaps.where(gaps.abs() > _REPEATED * values[:, None], torch.inf)
        return values + change.diagonal(dim1=1, dim2=2), axes + axes @ turn


def _unit_spectrum(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Of matrices with determinant 1, which their eigenvalues would miss by rounding."""
    values, axes = spectrum(matrices)
    return _centred_exp(values.log()), axes


class DegreesOfFreedom(Part):
    """ν, which is above 2 so that covariances exist. Its coordinate is log(ν - 2)."""

    def _coordinates_of(self, values: Tensor) -> Tensor:
        return (values - 2).log()

    def forward(self) -> Tensor:
        return self.base + (self.base - 2) * (self.step().exp() - 1)


class Noise(Part):
    """The background's share, whose coordinate is its log odds, and its box, which no gradient moves."""

    low: Tensor
    high: Tensor

    def __init__(self, background: Background) -> None:
        super().__init__("E", background.share[None])
        self.keep("low", background.low)
        self.keep("high", background.high)

    def _coordinates_of(self, values: Tensor) -> Tensor:
        return values.logit()

    def forward(self) -> Background:
        growth = self.step().exp()
        return Background((self.base * growth / (1 + self.base * (growth - 1)))[0], self.low, self.high)
