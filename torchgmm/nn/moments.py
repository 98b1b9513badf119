"""The means and covariances of a mixture and of its components, which under +t and +log are not their parameters.

Functions that take a `Transform` give them in the data's units, and the others in working coordinates.
"""

import torch
from torch import Tensor

from torchgmm.core.linalg import triangular_axes
from torchgmm.data.arrays import listed
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import units


def _low_rank(p: Parameters) -> tuple[Tensor, Tensor, Tensor]:
    """Each covariance as diag(base) + axes diag(excess) axes'."""
    if p.axes is None:
        return p.variance, p.mean.new_zeros(*p.mean.shape, 0), p.variance[:, :0]
    if p.noise is None:
        return torch.zeros_like(p.mean), p.axes, p.variance
    return p.noise[:, None].expand_as(p.mean), p.axes[..., : p.variance.shape[1]], p.variance - p.noise[:, None]


def _column_variances(p: Parameters) -> Tensor:
    """(C, d) the covariances' diagonals."""
    base, axes, excess = _low_rank(p)
    scales = base + (axes.square() @ excess[:, :, None])[:, :, 0]
    return scales if p.dof is None else scales * (p.dof / (p.dof - 2))[:, None]


def covariances_along(p: Parameters, directions: Tensor) -> Tensor:
    """(C, q, q) the covariances of rows @ directions (d, q); for t components, their scale matrices."""
    base, axes, excess = _low_rank(p)
    loadings = directions.T @ axes
    return (directions.T * base[:, None]) @ directions + (loadings * excess[:, None]) @ loadings.mT


def mixture_mean_and_sd(p: Parameters) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation (d,) of one mixture as a whole."""
    mean = p.weight @ p.mean
    return mean, (p.weight @ (_column_variances(p) + (p.mean - mean).square())).sqrt()


def overall(p: Parameters) -> Parameters:
    """The one Gaussian with the mean and covariance of the whole mixture."""
    mean = p.weight @ p.mean
    offsets = p.mean - mean
    base, axes, excess = _low_rank(p)
    within = (p.weight @ base).diag() + torch.einsum("kiq,kjq->ij", axes * (excess * p.weight[:, None])[:, None], axes)
    covariance = within + offsets.T @ (offsets * p.weight[:, None])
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
    """(K, d) the diagonal of `covariances`, without the matrices."""
    scales = _column_variances(p) * units.column_units(transform).square()
    if transform.log_floor is None:
        return scales
    return torch.where(transform.log_columns, scales.expm1() * means(p, transform).square(), scales)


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
