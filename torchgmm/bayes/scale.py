"""The scales that the prior takes from the data: one for the means, and the matrix S for the covariances."""

import torch
from torch import Tensor

from torchgmm.data.devices import block_rows
from torchgmm.data.source import Source

_ROWS = 4000
_WIDEST_GAPS = 20  # at most, and no more than a quarter of a column's gaps
_ALLOWANCE = 2.0  # S is at most this many times the variance with the gaps closed
_ROUNDING = 1e-12  # a gap below this share of the range is a tie
_LEAST_EIGENVALUE = 1e-8  # of the correlation matrix
_FARTHEST = 6.0  # standard deviations


def _variance(source: Source) -> Tensor:
    """(d,) all positive. Round models keep a constant column, and give it the mean variance, so the prior does too."""
    return source.variance.where(source.variance > 0, source.variance.nanmean())


def scale_of_means(source: Source) -> Tensor:
    """(d,) the columns' variances, widened where a value lies further out than six standard deviations.

    One outlier in n rows can lie √n standard deviations out. Otherwise, the default prior would charge the mean of its
    component n / 8 nats, or widen that component until it reached the centre.
    """
    farthest = torch.zeros_like(source.variance)
    for x, weight, _ in source.chunks(block_rows(source.d, source.device), torch.float64):
        sizes = x.abs().nan_to_num_()
        farthest = farthest.maximum((sizes if weight is None else sizes * (weight > 0)[:, None]).amax(0))
    return _variance(source).maximum((source.gather(farthest[None]).amax(0) / _FARTHEST).square())


def covariance_scale(source: Source) -> Tensor:
    """(d,) the columns' variances, but at most twice what is left of them once huge gaps are closed.

    One distant cluster or outlier can make a variance so large that even a weak prior would widen every cluster.
    A gap between sorted values is huge if it is longer than all the ordinary gaps together.
    """
    x, weight, _ = source.sample(_ROWS).rows()
    weight = x.new_ones(len(x)) if weight is None else weight
    values, order = x.masked_fill(weight[:, None] == 0, torch.nan).sort(0)
    gaps = values.diff(dim=0, prepend=values[:1]).nan_to_num()
    widest = ((gaps > _ROUNDING * gaps.sum(0)).sum(0) // 4).clamp(max=_WIDEST_GAPS)
    ranks = torch.arange(len(x), device=x.device)[:, None]
    ordinary = (gaps.sort(0, descending=True)[0] * (ranks >= widest)).sum(0)
    closed, share = gaps.minimum(ordinary).cumsum(0), weight[order] * values.isfinite()
    share = share / share.sum(0)
    closed_variance = (share * (closed - (share * closed).sum(0)).square()).sum(0)
    variance = _variance(source)
    return variance.minimum(_ALLOWANCE * closed_variance).where(closed_variance > 0, variance)


def correlated_shape(source: Source, scale: Tensor) -> Tensor:
    """(d, d) S with the columns' correlations, scaled to determinant 1. With few rows they are shrunk towards 0."""
    x, weight, _ = source.sample(_ROWS).rows()
    moments = torch.cov(x.nan_to_num().T, correction=0, aweights=weight).view(source.d, source.d)
    sd = moments.diagonal().sqrt().clamp_min(1e-150)
    values, vectors = torch.linalg.eigh(moments / sd / sd[:, None])
    logs = values.clamp_min(_LEAST_EIGENVALUE).log() * max(1 - 2 * source.d / source.n, 0)
    root = vectors * ((logs - logs.mean())[None] + (scale.log() - scale.log().mean())[:, None]).div(2).exp()
    return root @ root.T
