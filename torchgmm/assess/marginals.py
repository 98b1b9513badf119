"""Marginal variances and covariances of a mixture's C components, without forming d × d matrices."""

import torch
from torch import Tensor

from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import moments, units


def _low_rank(p: Parameters) -> tuple[Tensor, Tensor, Tensor]:
    """Each covariance as diag(base) + axes diag(excess) axes'."""
    if p.axes is None:
        return p.variance, p.mean.new_zeros(*p.mean.shape, 0), p.variance[:, :0]
    if p.noise is None:
        return torch.zeros_like(p.mean), p.axes, p.variance
    return p.noise[:, None].expand_as(p.mean), p.axes[..., : p.variance.shape[1]], p.variance - p.noise[:, None]


def column_variances(p: Parameters) -> Tensor:
    """(C, d) the covariances' diagonals."""
    base, axes, excess = _low_rank(p)
    scales = base + (axes.square() @ excess[:, :, None])[:, :, 0]
    return scales if p.dof is None else scales * (p.dof / (p.dof - 2))[:, None]


def variances_in_units(p: Parameters, transform: Transform) -> Tensor:
    """The same in the data's units, with any logs undone."""
    if transform.log_floor is not None:
        return moments.variances(p, transform)
    return column_variances(p) * units.column_units(transform).square()


def covariances_along(p: Parameters, directions: Tensor) -> Tensor:
    """(C, q, q) the covariances of rows @ directions (d, q); for t components, their scale matrices."""
    base, axes, excess = _low_rank(p)
    loadings = directions.T @ axes
    return (directions.T * base[:, None]) @ directions + (loadings * excess[:, None]) @ loadings.mT


def mixture_mean_and_sd(p: Parameters) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation (d,) of one mixture as a whole."""
    mean = p.weight @ p.mean
    return mean, (p.weight @ (column_variances(p) + (p.mean - mean).square())).sqrt()
