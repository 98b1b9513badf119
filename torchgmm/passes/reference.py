"""Densities in plain, differentiable torch: the definition that every fast route is held to."""

import math

from torch import Tensor

from torchgmm.core.tensors import Parameters


def log_peak(p: Parameters) -> Tensor:
    """(C,) log weight + log density at the mean."""
    return p.weight.log() - 0.5 * (p.log_determinant() + p.mean.shape[1] * math.log(2 * math.pi))


def squared_distances(p: Parameters, x: Tensor) -> Tensor:
    """(m, C) squared Mahalanobis distances of the rows x (m, d), in x's dtype."""
    offset = x - p.mean.to(x.dtype)[:, None]
    scale = p.variance.rsqrt()[:, None]
    if p.axes is None:
        return (offset * scale.to(x.dtype)).square().sum(2).T
    if p.noise is None:
        return (offset @ (p.axes * scale).to(x.dtype)).square().sum(2).T
    axes = p.axes[..., : p.variance.shape[1]].to(x.dtype)
    inside = offset @ axes
    outside = (offset - inside @ axes.mT).square().sum(2) / p.noise.to(x.dtype)[:, None]
    return ((inside * scale.to(x.dtype)).square().sum(2) + outside).T


def log_joint(p: Parameters, x: Tensor) -> Tensor:
    """(m, C) log weight + log density."""
    return log_peak(p).to(x.dtype) - 0.5 * squared_distances(p, x)
