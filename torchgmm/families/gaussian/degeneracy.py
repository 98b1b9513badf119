"""How a component can degenerate: a singular covariance, or one that is narrower than its data's tied values."""

import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import COLLINEAR, identity
from torchgmm.data.source import Source
from torchgmm.data.ties import TIE_ROWS, ties_of
from torchgmm.families.gaussian.parameters import Parameters, Statistics

_POINT = 1e-26  # a variance this small beside the squared coordinates is rounding error
_NARROW = 0.1  # share of the data's own variance, above which a component is not said to sit on ties


def column_scatter(s: Statistics) -> Tensor:
    """(C, d) the diagonal of each scatter. Subspace statistics know only its mean."""
    if s.trace is not None:
        return (s.trace / s.mean.shape[1])[:, None].expand_as(s.mean)
    return s.scatter if s.scatter.ndim == 2 else s.scatter.diagonal(dim1=1, dim2=2)


def column_variance(s: Statistics) -> Tensor:
    return column_scatter(s) / s.n_k[:, None]


def column_precision(p: Parameters) -> Tensor:
    """(C, d) the diagonal of Σ⁻¹: one over each column's variance given the others. Not finite if Σ is singular."""
    if p.noise is not None:
        return torch.minimum(p.noise, p.variance.amin(1)).clamp_min(0).reciprocal_()[:, None].expand_as(p.mean)
    precision = p.variance.clamp_min(0).reciprocal_()
    return precision if p.axes is None else torch.bmm(p.axes.square(), precision[:, :, None])[:, :, 0]


def rounding_variance(source: Source, s: Statistics) -> Tensor:
    """(C, d) the variances that rounding alone could give. They follow the columns' units."""
    coordinates = torch.addcmul(source.variance, s.mean, s.mean).mul_(_POINT)
    return coordinates.addcdiv_(column_scatter(s), s.n_k[:, None], value=COLLINEAR)


def singular(source: Source, precision: Tensor, s: Statistics) -> Tensor:
    """(C,) whether a variance is only rounding error."""
    return (rounding_variance(source, s).mul_(precision).amax(1) < 1).logical_not_()


def conditional_variance(source: Source) -> Tensor:
    """(d,) each column's variance given the others, over all rows."""
    if conditional_variance not in source.cache:
        x, weight, _ = source.sample(max(TIE_ROWS, 4 * source.d)).rows()
        z = (x / source.variance.sqrt()).nan_to_num(0.0, 0.0, 0.0)
        correlation = torch.cov(z.T, correction=0, aweights=weight).view(source.d, source.d)
        inflation = torch.linalg.inv_ex(correlation + 1e-14 * identity(z))[0].diagonal()
        source.cache[conditional_variance] = (source.variance / inflation).nan_to_num().clamp_min(0)
    return source.cache[conditional_variance]


class _Rules:
    def __init__(self, layout: Layout, source: Source) -> None:
        self.own = layout.mask(lambda model: model.varies)
        self.shaped = layout.mask(lambda model: model.shape != "I")
        whole = source.variance
        if layout.where(lambda model: model.kind == "full").any():
            whole = conditional_variance(source).where(layout.mask(lambda model: model.kind == "full"), whole)
        self.narrow = _NARROW * whole


def tie_floor(source: Source, mean: Tensor, variance: Tensor | None = None) -> Tensor | None:
    """(C, d) h²/4 for the step h at each mean, but no more than the data's own variance; None without ties.

    With that variance, a Gaussian's densities over a grid sum to at most 1.015/h, so ties cannot buy likelihood.
    """
    if (ties := ties_of(source)) is None:
        return None
    return torch.minimum(ties.step_at(mean, variance).square_().div_(4), source.variance)


def missing_floor(source: Source, layout: Layout, p: Parameters, precision: Tensor, variance: Tensor) -> Tensor | None:
    """(C, d) the `tie_floor` where a component sits on tied values, and 0 elsewhere; None if none does.

    `precision` is each column's given the others, and `variance` its own.
    """
    if p.noise is not None or (floor := tie_floor(source, p.mean, variance)) is None:
        return None
    rules = layout.derived(_Rules, source)
    tied = torch.minimum(floor, rules.narrow).mul_(precision) > 1
    if not tied.any():
        return None
    # A variance that components or columns share sits on ties only if most of them do.
    tied &= rules.own | (layout.pool(tied * p.weight[:, None]) > 0.5)
    tied &= rules.shaped | (tied.sum(1, keepdim=True) > tied.shape[1] // 2)
    return floor * tied
