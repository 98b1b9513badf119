"""Free coordinates for a batch of fits, around an anchor and scaled by the complete-data Fisher information."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout, Segments
from torchgmm.core.models import Model, ModelSpec
from torchgmm.core.rotations import n_angles, positive_qr, unit_lower
from torchgmm.core.tensors import take
from torchgmm.families.gaussian.parameters import Parameters

_PSEUDO_ROWS = 2  # stand for the prior's curvature, where a component has no rows


def family(model: Model) -> str:
    """The fits of one chart are of one family. Where shape and orientation go together, no axes need be found."""
    return "diagonal" if model.orientation == "I" else "triangular" if model.shape == model.orientation else "rotated"


class Point(NamedTuple):
    """`Parameters` in logs, and each fit's log Jacobian against the invariant measure."""

    log_weight: Tensor
    mean: Tensor
    log_variance: Tensor
    axes: Tensor | None
    log_jacobian: Tensor

    @property
    def log_shape(self) -> Tensor:
        return self.log_variance - self.log_variance.mean(1, keepdim=True)

    def parameters(self) -> Parameters:
        return Parameters(self.log_weight.exp(), self.mean, self.log_variance.exp(), self.axes)


def _places(fit: ModelSpec, d: int, equal_weights: bool) -> np.ndarray:
    """Where each component reads its logit, mean, volume, shape and angles; -1 for a coordinate held at zero."""
    model, k = fit.model, fit.k
    blocks, used = (
        [np.full((k, 1), -1) if equal_weights else np.arange(-1, k - 1)[:, None]],
        0 if equal_weights else k - 1,
    )
    angles = 0 if model.orientation == "I" else n_angles(d)
    for rule, size in zip(("V", model.volume, model.shape, model.orientation), (d, 1, d - 1, angles), strict=True):
        copies = {"I": 0, "E": 1, "V": k}[rule]
        block = used + np.arange(copies * size).reshape(copies, size) if copies else np.array(-1)
        blocks.append(np.broadcast_to(block, (k, size)))
        used += copies * size
    return np.concatenate(blocks, 1)


def _summing_to_zero(b: Tensor) -> Tensor:
    """(C, d - 1) to (C, d), keeping lengths: a reflection, so that no d × d basis is needed."""
    d, total = b.shape[1] + 1, b.sum(1, keepdim=True)
    return total if d == 1 else torch.cat([total / d**0.5, b - total / (d - d**0.5)], 1)


class Chart:
    """Row f of z (F, width) holds the coordinates of fit f, then padding. Zero is the `anchor`, with orthonormal axes.

    Several draws of one fit are so many fits: see `repeat`.
    """

    def __init__(self, layout: Layout, anchor: Parameters, n: float, spread: Tensor, equal_weights: bool) -> None:
        """`n` is the rows' total weight, and `spread` (d,) scales the prior on means."""
        self.layout, self.anchor, self.n, self.spread, self.equal_weights = layout, anchor, n, spread, equal_weights
        self.d, self.family = len(spread), family(layout.specs[0].model)
        distinct = {fit: _places(fit, self.d, equal_weights) for fit in set(layout.specs)}
        places = np.concatenate([distinct[fit] for fit in layout.specs])
        self.sizes = np.maximum.reduceat(places.max(1), layout.bounds[:-1]) + 1
        self.width = int(self.sizes.max())
        # Each row gets one more column, which stays zero.
        self.index = layout.tensor(places % (self.width + 1) + (self.width + 1) * layout.owner[:, None])
        own = layout.where(lambda model: model.orientation == "V")
        self.frames = Segments(np.repeat(np.where(own, 1, layout.sizes), np.where(own, layout.sizes, 1)), layout.device)

    def repeat(self, copies: int | np.ndarray) -> "Chart":
        """Each fit `copies` times in a row."""
        layout, components = self.layout.select(np.arange(len(self.layout)).repeat(copies))
        return Chart(layout, take(self.anchor, components), self.n, self.spread, self.equal_weights)

    @cached_property
    def free(self) -> Tensor:
        return self.layout.tensor(np.arange(self.width) < self.sizes[:, None])

    @cached_property
    def k(self) -> Tensor:
        return self.layout.tensor(self.layout.sizes.astype(float))

    @cached_property
    def shares(self) -> tuple[Tensor, ...]:
        """(C,) each: a component's share of a volume, a shape and an orientation, so that shared ones count once."""
        layout = self.layout

        def share(part: str) -> Tensor:
            own, shared = (layout.where(lambda model: getattr(model, part) == rule) for rule in "VE")  # noqa: B023
            return layout.tensor((own + shared / layout.sizes)[layout.owner])

        return share("volume"), share("shape"), share("orientation")

    @cached_property
    def unit(self) -> Tensor:
        """(F, width) the length of one coordinate: about a posterior standard deviation, if the labels were known."""
        p, d = self.anchor, self.d
        n = p.weight[:, None] * self.n + _PSEUDO_ROWS
        vague = 1 / (4 * self.spread)
        mean = n / p.variance + (vague if p.axes is None else vague @ p.axes.square())
        parts = [n, mean, n * d / 2, n.expand(-1, d - 1) / 2]
        if p.axes is not None:
            rows, columns = torch.tril_indices(d, d, -1, device=n.device)
            ratio = p.variance[:, rows] / p.variance[:, columns]
            parts.append((n + d) * ratio if self.family == "triangular" else n * (ratio + 1 / ratio - 2) + 2)
        total = n.new_zeros(len(self.layout) * (self.width + 1))
        total.index_put_((self.index,), torch.cat(parts, 1), accumulate=True)
        return total.view(len(self.layout), -1)[:, :-1].rsqrt().where(self.free, 1.0)

    @cached_property
    def _logs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.anchor.weight.log(), self.anchor.variance.log(), self.unit.log().sum(1)

    def __call__(self, z: Tensor) -> Point:
        layout, anchor, d = self.layout, self.anchor, self.d
        log_weight, log_variance, log_jacobian = self._logs
        steps = torch.nn.functional.pad(z * self.unit, (0, 1)).flatten()[self.index]
        logit, shift, volume, shape, angles = steps.split([1, d, 1, d - 1, steps.shape[1] - 2 * d - 1], 1)
        log_weight = log_weight + logit[:, 0]
        log_weight = log_weight - layout.pool(log_weight.exp()).log()
        log_variance = log_variance + volume + _summing_to_zero(shape)
        if anchor.axes is None:
            return Point(log_weight, anchor.mean + shift, log_variance, None, log_jacobian)

        leaders, powers = self.frames.offsets[:-1], torch.arange(d - 1, -1, -1, dtype=z.dtype, device=z.device)
        frame = unit_lower(angles[leaders], d)
        if self.family == "triangular":
            stretch = log_variance @ (powers.mean() - powers)
        else:
            frame, pivots = positive_qr(frame)
            all_axes = sum(j / 2 * math.log(math.pi) - math.lgamma(j / 2) for j in range(1, d + 1))
            stretch = self.frames.spread(-2 * pivots.log() @ powers - all_axes)
        axes = self.frames.spread(anchor.axes[leaders] @ frame)
        mean = anchor.mean + (anchor.axes * shift[:, None]).sum(2)
        return Point(log_weight, mean, log_variance, axes, log_jacobian + layout.total(self.shares[2] * stretch))
