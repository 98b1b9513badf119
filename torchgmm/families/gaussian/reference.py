"""Densities and statistics in plain, differentiable torch: the definition that every fast route is held to."""

import math

import torch
from torch import Tensor

from torchgmm.families.gaussian.parameters import Parameters, Statistics


def log_normaliser(p: Parameters) -> Tensor:
    """(C,) log weight + log density at the mean."""
    return p.weight.log() - 0.5 * (p.log_determinant() + p.mean.shape[1] * math.log(2 * math.pi))


def squared_distances(p: Parameters, x: Tensor) -> Tensor:
    """(m, C) squared Mahalanobis distances of the rows x (m, d), in x's dtype."""
    return squared_lengths(p, x - p.mean.to(x.dtype)[:, None])


def squared_lengths(p: Parameters, offset: Tensor) -> Tensor:
    """The same, from each component's own offsets (C, m, d) from its mean."""
    return whitened(p, offset).square().sum(2).T


def whitened(p: Parameters, offset: Tensor) -> Tensor:
    """Offsets (C, m, d) in coordinates where each component's covariance is the identity."""
    scale = p.variance.rsqrt()[:, None]
    if p.axes is None:
        return offset * scale.to(offset.dtype)
    if p.noise is None:
        return offset @ (p.axes * scale).to(offset.dtype)
    axes, outside = p.axes[..., : p.variance.shape[1]].to(offset.dtype), p.noise.rsqrt()[:, None, None]
    inside = (offset @ axes) * (scale - outside).to(offset.dtype)
    return torch.baddbmm(offset * outside.to(offset.dtype), inside, axes.transpose(1, 2))


def log_joint(p: Parameters, x: Tensor) -> Tensor:
    """(m, C) log weight + log density."""
    return log_normaliser(p).to(x.dtype) - 0.5 * squared_distances(p, x)


def statistics(x: Tensor, responsibilities: Tensor) -> Statistics:
    """Of the rows x (m, d) under responsibilities (C, m), with full scatter matrices."""
    n_k = responsibilities.sum(1)
    mean = responsibilities @ x / n_k.clamp_min(1e-300)[:, None]
    offset = x - mean[:, None]
    return Statistics(n_k, mean, (offset * responsibilities[:, :, None]).mT @ offset)
