"""Splitting, merging and seeding Gaussian components, from their statistics alone."""

import torch
from torch import Tensor

from torchgmm.core.linalg import finite, principal_axes
from torchgmm.core.tensors import along_components
from torchgmm.families.base import NEW_COMPONENT_ROWS
from torchgmm.families.gaussian.degeneracy import column_scatter
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.subspace_step import factor_spectrum

_HALF_MEAN = 0.8  # where the mean of half a Gaussian lies, in standard deviations


def merged(a: Statistics, b: Statistics) -> Statistics:
    """The statistics of both sets of rows together."""
    n_k = a.n_k + b.n_k
    gap = (b.mean - a.mean) * (a.n_k * b.n_k / n_k).sqrt()[:, None]
    mean = torch.lerp(a.mean, b.mean, (b.n_k / n_k)[:, None])
    if a.trace is not None and b.trace is not None:
        factor = factor_spectrum(torch.cat([a.scatter, b.scatter, gap[:, :, None]], 2))[1]
        return Statistics(n_k, mean, factor[..., : a.scatter.shape[2]], a.trace + b.trace + gap.square().sum(1))
    between = gap.square() if a.scatter.ndim == 2 else gap[:, :, None] * gap[:, None]
    return Statistics(n_k, mean, a.scatter + b.scatter + between)


def halves(s: Statistics, ranks: Tensor, scale: Tensor) -> tuple[Statistics, Statistics]:
    """Cut each component across the principal axis of that rank, taken in units of the columns' `scale`."""
    rows, trace = torch.arange(len(ranks), device=ranks.device), None
    if s.trace is not None:
        factor, ranks = factor_spectrum(s.scatter)[1], ranks % s.scatter.shape[2]
        reach = factor[rows, :, ranks] * _HALF_MEAN
        factor[rows, :, ranks] *= (1 - _HALF_MEAN**2) ** 0.5
        scatter, trace = factor * 0.5**0.5, (s.trace - reach.square().sum(1)) / 2
    elif s.scatter.ndim == 2:
        column = (s.scatter / scale.square()).argsort(1, descending=True)[rows, ranks % len(scale)]
        reach = s.scatter.clamp_min(0).sqrt() * torch.zeros_like(s.mean).scatter_(1, column[:, None], _HALF_MEAN)
        scatter = (s.scatter - reach.square()) / 2
    else:
        axis = principal_axes(s.scatter / scale / scale[:, None], False)[rows, :, ranks % len(scale)] / scale
        image = (s.scatter @ axis[:, :, None])[:, :, 0]
        reach = finite(image * _HALF_MEAN / (image * axis).sum(1, keepdim=True).sqrt())
        scatter = (s.scatter - reach[:, :, None] * reach[:, None]) / 2
    shift = reach / s.n_k.sqrt()[:, None]
    return Statistics(s.n_k / 2, s.mean + shift, scatter, trace), Statistics(s.n_k / 2, s.mean - shift, scatter, trace)


def new_components(like: Statistics, seeds: Tensor) -> Statistics:
    """A few rows at each seed, spread like the components in `like`."""
    n_k = torch.full_like(like.n_k, NEW_COMPONENT_ROWS + (like.scatter.shape[2] if like.scatter.ndim == 3 else 0))
    share = n_k / like.n_k
    if like.trace is not None:
        return Statistics(n_k, seeds, like.scatter * share.sqrt()[:, None, None], like.trace * share)
    return Statistics(n_k, seeds, like.scatter * along_components(share, like.scatter))


def widths(s: Statistics, variance: Tensor) -> Tensor:
    """(C,) each scatter's trace, in units of the columns' `variance`."""
    return finite(column_scatter(s) / variance).sum(1)
