"""The components' true means and covariances in the data's units, which under +t and +log are not their parameters."""

import torch
from torch import Tensor

from torchgmm.core.linalg import triangular_axes
from torchgmm.data.arrays import listed
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import units


def overall(p: Parameters) -> Parameters:
    """The one Gaussian with the mean and covariance of the whole mixture, in working coordinates."""
    mean = p.weight @ p.mean
    offsets = p.mean - mean
    covariance = offsets.T @ (offsets * p.weight[:, None])
    if p.axes is None:
        covariance = covariance + (p.weight @ p.variance).diag()
    else:
        variance = p.variance if p.noise is None else p.variance - p.noise[:, None]
        covariance = covariance + torch.einsum("kiq,kjq->ij", p.axes * (variance * p.weight[:, None])[:, None], p.axes)
        if p.noise is not None:
            covariance = covariance + (p.weight @ p.noise).expand_as(mean).diag()
    axes, variance = triangular_axes(covariance[None])
    return Parameters(torch.ones_like(p.weight[:1]), mean[None], variance, axes)


def means(p: Parameters, transform: Transform) -> Tensor:
    """(K, d). The exponential of a t variable has no mean, so that is inf."""
    location, logged = units.means(p, transform), transform.log_columns
    if transform.log_floor is None:
        return location
    if p.dof is not None:
        return location.masked_fill(logged, torch.inf)
    return units.unlogged(location + logged * p.column_variance() * transform.scale.square() / 2, transform)


def column_means(p: Parameters, transform: Transform, column: str | int) -> Tensor:
    """(K,) values that rise with the means on one input column, given by its name or its position."""
    keys, positions = list(units.column_keys(transform)), transform.columns.tolist()
    if column not in keys and column not in positions:
        raise ValueError(
            f"The mixture has no column {column!r}. Give one of its columns: {listed([*map(repr, keys)], 8)}."
        )
    place = keys.index(column) if column in keys else positions.index(column)
    if transform.projection is not None:
        return p.mean @ transform.projection[place]
    return (means(p, transform) if p.dof is None else p.mean)[:, place]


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
