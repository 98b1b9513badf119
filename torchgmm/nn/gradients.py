"""Log joint densities of complete rows with their gradients written out, as matrix products and without autograd.

The gradients are sums over rows, weighted by the upstream gradient g (m, K).
Each form holds nothing but tensors, which lets autograd keep and free them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgmm.core.tensors import Parameters
from torchgmm.passes.products import product

# A mean's squared distance from the origin, per column, that an expansion in float64 may cancel.
_CANCELLATION = {torch.float32: 1e8, torch.float64: 1e4}


class Sums(NamedTuple):
    mass: Tensor  # (K, 1) Σ g
    of_mean: Tensor  # (K, d) the gradient of the means
    squares: Tensor  # (K, d) Σ g y², for the whitened offsets y from the mean
    torque: Any  # (G, d, d) M' - M, where M is the axes, transposed, times their gradient; None without axes


class Expanded(NamedTuple):
    """For no axes or shared ones: along them, a log density is linear in the rows and their squares."""

    constant: Tensor
    slope: Tensor
    precision: Tensor
    mean: Tensor
    axes: Tensor | None

    @classmethod
    def of(cls, p: Parameters, peak: Tensor, dtype: torch.dtype) -> "Expanded | None":
        """None if the terms would cancel too much for results in `dtype`."""
        axes = None if p.axes is None else p.axes[0]
        mean, precision = p.mean if axes is None else p.mean @ axes, p.variance.reciprocal()
        slope = precision * mean
        reach = (slope * mean).sum(1)
        if not reach.max().item() < _CANCELLATION[dtype] * mean.shape[1]:
            return None
        return cls(peak.sub_(reach, alpha=0.5).unsqueeze(1), slope, precision, mean, axes)

    def prepare(self, rows: Tensor) -> Tensor:
        return rows if self.axes is None else rows @ self.axes

    def joint(self, z: Tensor) -> Tensor:
        return torch.addmm(self.constant, self.slope, z.T).addmm_(self.precision, (z * z).T, alpha=-0.5).T

    def gradients(self, z: Tensor, g: Tensor, of_rows: bool) -> tuple[Any, Sums]:
        across = g.T
        mass, first = across.sum(1, keepdim=True), across @ z
        centred = first.addcmul(mass, self.mean, value=-1)
        squares = (across @ (z * z)).addcmul_(first.add_(centred), self.mean, value=-1).mul_(self.precision)
        of_mean = centred.mul_(self.precision)
        of_z = (g @ self.slope).addcmul_(g @ self.precision, z, value=-1) if of_rows or self.axes is not None else None
        if self.axes is None or of_z is None:
            return of_z, Sums(mass, of_mean, squares, None)
        moment, back = (of_z.T @ z).addmm_(of_mean.T, self.mean), self.axes.T
        return of_z @ back if of_rows else None, Sums(mass, of_mean @ back, squares, (moment - moment.T)[None])


class Whitened(NamedTuple):
    """For own axes: one product whitens for all. Subtracting the mean last loses no more than rounding the rows did."""

    peak: Tensor
    scale: Tensor  # (K, d, 1)
    root: Tensor  # (K, d, d) the scaled axes, as rows
    shift: Tensor

    @classmethod
    def of(cls, p: Parameters, peak: Tensor, dtype: torch.dtype) -> "Whitened":
        assert p.axes is not None
        scale = p.variance.rsqrt().to(dtype).unsqueeze(2)
        root = p.axes.mT * scale
        return cls(peak.to(dtype), scale, root, (root * p.mean.to(dtype).unsqueeze(1)).sum(2))

    def prepare(self, rows: Tensor) -> Tensor:
        return product(rows, self.root.flatten(0, 1).T).unflatten(1, self.shift.shape).sub_(self.shift)

    def joint(self, white: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(white, dim=2)
        return torch.addcmul(self.peak, length, length, value=-0.5)

    def gradients(self, white: Tensor, g: Tensor, of_rows: bool) -> tuple[Any, Sums]:
        weighted = white * g.unsqueeze(2)
        scatter = torch.bmm(weighted.permute(1, 2, 0), white.transpose(0, 1))
        of_mean = torch.bmm(weighted.sum(0).unsqueeze(1), self.root).squeeze(1)
        across = self.scale.mT
        torque = (across / self.scale).addcdiv_(self.scale, across, value=-1).mul_(scatter)
        sums = Sums(g.sum(0).unsqueeze(1), of_mean, scatter.diagonal(dim1=1, dim2=2), torque)
        return product(weighted.flatten(1), self.root.flatten(0, 1)).neg_() if of_rows else None, sums
