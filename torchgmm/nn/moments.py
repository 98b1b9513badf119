"""The components' true means and covariances in the data's units, which under +t and +log are not their parameters."""

import torch
from torch import Tensor

from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import units


def means(p: Parameters, transform: Transform) -> Tensor:
    """(K, d). The exponential of a t variable has no mean, so that is inf."""
    location, logged = units.means(p, transform), transform.log_columns
    if transform.log_floor is None:
        return location
    if p.dof is not None:
        return location.masked_fill(logged, torch.inf)
    return units.unlogged(location + logged * p.column_variance() * transform.scale.square() / 2, transform)


def variances(p: Parameters, transform: Transform) -> Tensor:
    """(K, d) the diagonal of `covariances`, without the matrices; for diagonal and full models."""
    scales, logged = p.column_variance() * units.column_units(transform).square(), transform.log_columns
    if p.dof is not None:
        scales = scales * (p.dof / (p.dof - 2))[:, None]
    if transform.log_floor is None:
        return scales
    return torch.where(logged, scales.expm1() * means(p, transform).square(), scales)


def covariances(p: Parameters, transform: Transform) -> Tensor:
    """(K, d, d), with inf for the columns that have no mean."""
    matrices, logged = units.covariances(p, transform), transform.log_columns
    if p.dof is not None:
        matrices = matrices * (p.dof / (p.dof - 2))[:, None, None]
        return matrices if transform.log_floor is None else matrices.masked_fill(logged[:, None] | logged, torch.inf)
    if transform.log_floor is None:
        return matrices
    # For jointly Gaussian x, y and z, Cov(x, e^z) = Σ_xz E e^z, and Cov(e^y, e^z) = (e^Σ_yz - 1) E e^y E e^z.
    both, stretch = logged[:, None] & logged, means(p, transform).where(logged, 1.0)
    return torch.where(both, (matrices * both).expm1(), matrices) * (stretch[:, :, None] * stretch[:, None])
