"""Unconstrained coordinates for the parameters of a batch of mixtures, for gradient methods to work in.

The coordinates are zero at a given mixture, the origin. They are scaled by the complete-data Fisher information there,
so that a step of 1 is about one posterior standard deviation.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchgmm.bayes import tails
from torchgmm.bayes.levels import Levels, level_index
from torchgmm.core.layout import Layout, Segments
from torchgmm.core.models import Model, ModelSpec
from torchgmm.core.rotations import n_angles, positive_qr, unit_lower
from torchgmm.core.tensors import each, take
from torchgmm.families.discrete.censoring import with_tails
from torchgmm.families.discrete.models import ItemModel
from torchgmm.families.discrete.product import AnyParameters, from_parts, parts_of
from torchgmm.families.gaussian.parameters import Parameters

_PSEUDO_ROWS = 2  # stand for the prior's curvature, where a component has no rows


def axes_form(model: Model) -> str:
    """How a model's axes are parameterised. All fits in one `Parameterisation` have the same form.

    Where shape and orientation are both shared or both free, a triangular factor describes the two at once. Only EVE,
    VVE, EEV and VEV need a rotation.
    """
    return "diagonal" if model.orientation == "I" else "triangular" if model.shape == model.orientation else "rotated"


class Point(NamedTuple):
    """`Parameters` with weights and variances in logs.

    `log_jacobian` (F,) is that of the coordinates against the prior's base measure: log-ratios of weights, log
    variances, uniform rotations, and the two log odds. As in EM, the weights leave out the noise's share.
    """

    log_weight: Tensor
    mean: Tensor
    log_variance: Tensor
    axes: Tensor | None
    log_jacobian: Tensor
    tail_log_odds: Tensor | None  # (F,) of a +t model; see tails.py
    noise_log_odds: Tensor | None  # (F,) of a +noise model
    dof: Tensor | None  # (C,)
    log_probability: Tensor | None = None  # (C, L) of any items' levels; see levels.py

    @property
    def log_shape(self) -> Tensor:
        return self.log_variance - self.log_variance.mean(1, keepdim=True)

    @property
    def continuous(self) -> Parameters:
        return Parameters(self.log_weight.exp(), self.mean, self.log_variance.exp(), self.axes, dof=self.dof)

    def parameters(self) -> AnyParameters:
        return from_parts(self.continuous, self.log_probability)


def n_coordinates(spec: ModelSpec, d: int, equal_weights: bool) -> int:
    """BIC also counts the choice of logs and the noise's box, which are held fixed here."""
    return spec.n_parameters(d, equal_weights) - spec.model.log - spec.model.noise


def _widths(d: int) -> tuple[int, int, int]:
    """Of a mean, a volume and a shape. Latent classes have d = 0."""
    return d, min(d, 1), max(d - 1, 0)


def _coordinate_index(spec: ModelSpec, d: int, equal_weights: bool) -> np.ndarray:
    """Row k lists the coordinates of component k's logit, mean, volume, shape and angles; -1 for one held at zero.

    Then come those of ν, of the noise's share and of any items, where the model has them.
    """
    model, k = spec.model, spec.k
    blocks = [np.full((k, 1), -1) if equal_weights else np.arange(-1, k - 1)[:, None]]
    used = 0 if equal_weights else k - 1
    angles = 0 if model.orientation == "I" else n_angles(d)
    for rule, size in zip(("V", model.volume, model.shape, model.orientation), (*_widths(d), angles), strict=True):
        copies = {"I": 0, "E": 1, "V": k}[rule]
        block = used + np.arange(copies * size).reshape(copies, size) if copies else np.array(-1)
        blocks.append(np.broadcast_to(block, (k, size)))
        used += copies * size
    blocks.append(np.tile(used + np.arange(model.student + model.noise), (k, 1)))
    if isinstance(model, ItemModel):
        blocks.append(level_index(model.table.items, k, used + model.student))
    return np.concatenate(blocks, 1)


def _summing_to_zero(b: Tensor) -> Tensor:
    """An isometry from (C, d - 1) to the (C, d) vectors that sum to zero. As a reflection, it needs no d × d basis."""
    d, total = b.shape[1] + 1, b.sum(1, keepdim=True)
    return total if d == 1 else torch.cat([total / d**0.5, b - total / (d - d**0.5)], 1)


class Parameterisation:
    """The map from coordinates z (F, width) to the C components of F fits.

    Row f of z holds the `sizes[f]` coordinates of fit f, then padding. The `origin` must have orthonormal axes.
    All fits have the same suffixes.
    """

    def __init__(
        self, layout: Layout, origin: AnyParameters, n: float, mean_scale: Tensor, equal_weights: bool
    ) -> None:
        """`n` is the rows' total weight, and the variances `mean_scale` (d,) scale the prior on means."""
        self.layout, self._whole, self.n = layout, origin, n
        self.origin, log_probability = parts_of(origin)
        self.mean_scale, self.equal_weights = mean_scale, equal_weights
        model = layout.specs[0].model
        self.d, self.axes_form, self.noise = len(mean_scale), axes_form(model), model.noise
        self.levels = None
        if isinstance(model, ItemModel) and log_probability is not None:
            self.levels = Levels(model.table, layout, origin.weight, log_probability)
        angles = 0 if self.axes_form == "diagonal" else n_angles(self.d)
        self._widths = [1, *_widths(self.d), angles, model.student + model.noise]
        distinct = {spec: _coordinate_index(spec, self.d, equal_weights) for spec in set(layout.specs)}
        places = np.concatenate([distinct[spec] for spec in layout.specs])
        self.sizes = np.maximum.reduceat(places.max(1), layout.bounds[:-1]) + 1
        self.width = int(self.sizes.max())
        # Each row gets one more column, which stays zero.
        self.index = layout.tensor(places % (self.width + 1) + (self.width + 1) * layout.owner[:, None])
        # The runs of components that share one orientation.
        own = layout.where(lambda model: model.orientation == "V")
        self.orientations = Segments(
            np.repeat(np.where(own, 1, layout.sizes), np.where(own, layout.sizes, 1)), layout.device
        )

    def repeat(self, copies: int | np.ndarray) -> "Parameterisation":
        """Each fit `copies` times in a row: several draws for one fit are treated as so many fits."""
        if np.all(copies == 1):
            return self
        layout, components = self.layout.select(np.arange(len(self.layout)).repeat(copies))
        return Parameterisation(layout, take(self._whole, components), self.n, self.mean_scale, self.equal_weights)

    @cached_property
    def free(self) -> Tensor:
        """(F, width) False for padding."""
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
        p, d = self.origin, self.d
        n = p.weight[:, None] * self.n + _PSEUDO_ROWS
        prior_precision = 1 / (4 * self.mean_scale)
        mean = n / p.variance + (prior_precision if p.axes is None else prior_precision @ p.axes.square())
        parts = [n, mean, n * d / 2, n.expand(-1, d - 1) / 2] if d else [n]
        if p.axes is not None:
            rows, columns = torch.tril_indices(d, d, -1, device=n.device)
            ratio = p.variance[:, rows] / p.variance[:, columns]
            parts.append((n + d) * ratio if self.axes_form == "triangular" else n * (ratio + 1 / ratio - 2) + 2)
        if p.dof is not None:  # the prior's curvature in log odds is at most ½
            parts.append(p.weight[:, None] * (self.n * tails.information(p.dof, d)[:, None] + 0.5))
        if self.noise:
            kept = self.layout.pool(p.weight)[:, None]
            parts.append(p.weight[:, None] * (self.n * (1 - kept) + 0.5 / kept))
        if self.levels:
            parts.append(self.levels.information(p.weight[:, None] * self.n))
        total = n.new_zeros(len(self.layout) * (self.width + 1))
        total.index_put_((self.index,), torch.cat(parts, 1), accumulate=True)
        return total.view(len(self.layout), -1)[:, :-1].rsqrt().where(self.free, 1.0)

    @cached_property
    def _logs(self) -> tuple[Tensor, Tensor, Tensor]:
        log_jacobian = self.unit.log().sum(1) + (self.levels.log_jacobian if self.levels else 0)
        return self.origin.weight.log(), self.origin.variance.log(), log_jacobian

    @cached_property
    def _log_odds(self) -> tuple[Tensor | None, Tensor | None]:
        """(F,) each: the origin's, for ν and for the noise."""
        layout, p = self.layout, self.origin
        tail = None if p.dof is None else tails.log_odds_of(p.dof[layout.offsets[:-1]])
        return tail, -layout.total(p.weight).logit() if self.noise else None

    def __call__(self, z: Tensor) -> Point:
        steps = torch.nn.functional.pad(z * self.unit, (0, 1)).flatten()[self.index]
        *own, of_levels = steps.split([*self._widths, steps.shape[1] - sum(self._widths)], 1)
        point = self._continuous(*own)
        if self.levels is None:
            return point
        # The E-step's statistics already hold what a censored tail adds to the gradient.
        fixed = each(Tensor.detach, point.continuous)
        return point._replace(log_probability=with_tails(self.levels.table, fixed, self.levels(of_levels)))

    def _continuous(
        self, logit: Tensor, shift: Tensor, volume: Tensor, shape: Tensor, angles: Tensor, extras: Tensor
    ) -> Point:
        layout, origin, d = self.layout, self.origin, self.d
        log_weight, log_variance, log_jacobian = self._logs
        log_weight = log_weight + logit[:, 0]
        log_weight = log_weight - layout.pool(log_weight.exp()).log()
        log_variance = log_variance + volume + _summing_to_zero(shape)
        (tail, noise), dof = self._log_odds, None
        if tail is not None:
            tail = tail + extras[layout.offsets[:-1], 0]
            dof = layout.spread(tails.dof_at(tail))
        if noise is not None:
            noise = noise + extras[layout.offsets[:-1], -1]
            log_weight = log_weight + layout.spread(logsigmoid(-noise))
        if origin.axes is None:
            return Point(log_weight, origin.mean + shift, log_variance, None, log_jacobian, tail, noise, dof)

        firsts = self.orientations.offsets[:-1]
        powers = torch.arange(d - 1, -1, -1, dtype=logit.dtype, device=logit.device)
        frame = unit_lower(angles[firsts], d)
        if self.axes_form == "triangular":
            axes_jacobian = log_variance @ (powers.mean() - powers)
        else:
            frame, pivots = positive_qr(frame)
            log_total_volume = sum(j / 2 * math.log(math.pi) - math.lgamma(j / 2) for j in range(1, d + 1))
            axes_jacobian = self.orientations.spread(-2 * pivots.log() @ powers - log_total_volume)
        axes = self.orientations.spread(origin.axes[firsts] @ frame)
        mean = origin.mean + (origin.axes * shift[:, None]).sum(2)
        log_jacobian = log_jacobian + layout.total(self.shares[2] * axes_jacobian)
        return Point(log_weight, mean, log_variance, axes, log_jacobian, tail, noise, dof)
