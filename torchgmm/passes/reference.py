"""Densities in plain, differentiable torch: the definition that every fast route is held to."""

import math

from torch import Tensor

from torchgmm.core.tensors import Parameters


def log_peak(p: Parameters) -> Tensor:
    """(C,) log weight + log density at the mean."""
    return p.weight.log() - 0.5 * (p.log_determinant() + p.mean.shape[1] * math.log(2 * math.pi))


def squared_distances(p: Parameters, x: Tensor) -> Tensor:
    """(m, C) squared Mahalanobis distances of the rows x (m, d), in x's dtype."""
    return squared_lengths(p, x - p.mean.to(x.dtype)[:, None])


def squared_lengths(p: Parameters, offset: Tensor) -> Tensor:
    """The same, from each component's own offsets (C, m, d) from its mean."""
    scale = p.variance.rsqrt()[:, None]
    if p.axes is None:
        return (offset * scale.to(offset.dtype)).square().sum(2).T
    if p.noise is None:
        return (offset @ (p.axes * scale).to(offset.dtype)).square().sum(2).T
    axes = p.axes[..., : p.variance.shape[1]].to(offset.dtype)
    inside = offset @ axes
    outside = (offset - inside @ axes.mT).square().sum(2) / p.noise.to(offset.dtype)[:, None]
    return ((inside * scale.to(offset.dtype)).square().sum(2) + outside).T


def log_joint(p: Parameters, x: Tensor) -> Tensor:
    """(m, C) log weight + log density."""
    return log_peak(p).to(x.dtype) - 0.5 * squared_distances(p, x)
