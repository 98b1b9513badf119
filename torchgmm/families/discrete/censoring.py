"""Piles: their part in the clusters' moments, and readings clipped at a limit in a table's one continuous column.

A cell on a pile is missing to the Gaussian. If clipped, its item has the probability of the tail beyond the limit.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchgmm.data.items import PILE
from torchgmm.data.typed import TypedTransform
from torchgmm.families.gaussian.parameters import Parameters, Statistics


def _tails(transform: TypedTransform, p: Parameters) -> Iterator[tuple[int, int, Tensor]]:
    """For each limit: its level, its side, and how many standard deviations (C,) it lies beyond each mean."""
    for level, item in transform.items.censored.items():
        limit = (float(item.levels[0]) - transform.centre[0]) / transform.scale[0]
        yield level, item.side, item.side * (limit - p.mean[:, 0]) / p.variance[:, 0].sqrt()


def _density(z: Tensor) -> Tensor:
    return (-z.square() / 2).exp() / math.sqrt(2 * math.pi)


def with_tails(transform: TypedTransform, p: Parameters, log_probability: Tensor) -> Tensor:
    """Writes the tails into `log_probability`. Short of a limit, the density itself says all."""
    for level, _, z in _tails(transform, p):
        log_probability[:, level - 1], log_probability[:, level] = 0.0, torch.special.log_ndtr(-z)
    return log_probability


def with_tail_moments(transform: TypedTransform, p: Parameters, s: Statistics, counts: Tensor) -> Statistics:
    """The E-step filled the censored cells with each component's own moments. They have those of its tail."""
    for level, side, z in _tails(transform, p):
        hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(z / math.sqrt(2))
        rows, n_k = counts[:, level, None], s.n_k[:, None]
        before = s.mean - p.mean
        after = before + rows / n_k * side * hazard[:, None] * p.variance.sqrt()
        scatter = s.scatter + rows * p.variance * (z * hazard)[:, None] + n_k * (before.square() - after.square())
        s = s._replace(mean=p.mean + after, scatter=scatter)
    return s


def clipped_moments(transform: TypedTransform, p: Parameters) -> tuple[Tensor, Tensor]:
    """(K, 1) the mean and the variance of the readings as they are recorded, in the data's units."""
    first, second = torch.zeros_like(p.weight), torch.ones_like(p.weight)  # of the standardised reading
    for _, side, z in _tails(transform, p):
        beyond = torch.special.ndtr(-z)
        first = first + side * (z * beyond - _density(z))
        second = second + (z.square() - 1) * beyond - z * _density(z)
    mean = transform.centre + transform.scale * (p.mean + first[:, None] * p.variance.sqrt())
    return mean, transform.scale.square() * p.variance * (second - first.square()).clamp_min(0)[:, None]


def pile_shares(transform: TypedTransform, log_probability: Tensor) -> tuple[Tensor, Tensor]:
    """For each continuous column: each cluster's share (K, d) on its pile, and the pile's value (d,)."""
    columns, items = transform.columns.tolist(), transform.items
    share = log_probability.new_zeros(len(log_probability), len(columns))
    value = log_probability.new_zeros(len(columns))
    for item, first in zip(items.listed, items.bounds.tolist(), strict=False):
        if item.type == PILE:
            place = columns.index(item.column)
            share[:, place], value[place] = log_probability[:, first + 1].exp(), float(item.levels[0])
    return share, value


def with_piles(
    transform: TypedTransform, p: Parameters, log_probability: Tensor, means: Tensor, covariances: Tensor
) -> tuple[Tensor, Tensor]:
    """The moments of the columns as they are recorded, from those off the piles. `covariances` may be diagonals."""
    if transform.items.censored:
        means, variances = clipped_moments(transform, p)
        return means, variances.view_as(covariances)
    share, value = pile_shares(transform, log_probability)
    rest, variances = 1 - share, covariances if covariances.ndim == 2 else covariances.diagonal(0, 1, 2)
    added = (share * rest * (variances + (means - value).square())).where(share > 0, 0.0)
    means = means * rest + value * share
    if covariances.ndim == 2:
        return means, covariances * rest.square() + added
    return means, covariances * rest[:, None] * rest[..., None] + added.diag_embed()
