"""Partitions of many data sets at once, from which their fits start.

Points are (F, p, n), weights (F, n) and labels (F, n). All data sets get the same random numbers, so that none
depends on which others are in its batch.
"""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.linalg import principal_axes, variances_along
from torchgmm.em.softmax import first_largest

_LLOYD_STEPS = 3


def members(labels: Tensor, k: int, weight: Tensor) -> Tensor:
    """(F, k, n) each row's weight in its own group, and 0 in the others."""
    return weight.new_zeros(len(weight), k, weight.shape[1]).scatter_(1, labels[:, None], weight[:, None])


def _drawn(odds: Tensor, rng: np.random.Generator, count: int = 1) -> Tensor:
    """(F, count) rows."""
    total = odds.cumsum(1)
    return torch.searchsorted(total, total[:, -1:] * total.new_tensor(rng.random(count))).clamp_(max=odds.shape[1] - 1)


def _at(z: Tensor, rows: Tensor) -> Tensor:
    """(F, count, p) the points of `rows` (F, count)."""
    return z.take_along_dim(rows[:, None], 2).mT


def _nearness(z: Tensor, centres: Tensor) -> Tensor:
    """(F, k, n) |z|² less the squared distance to each of the `centres` (F, k, p)."""
    return torch.baddbmm(centres.square().sum(2, True), centres, z, beta=-1, alpha=2)


def kmeans(z: Tensor, weight: Tensor, k: int, rng: np.random.Generator, tries: int = 1) -> Tensor:
    """k-means++ seeds, each the best of `tries` draws, and a few of Lloyd's steps."""
    lengths, centres = z.square().sum(1, True), _at(z, _drawn(weight, rng))
    nearest = lengths - _nearness(z, centres)
    for _ in range(k - 1):
        seeds = _at(z, _drawn(nearest[:, 0].clamp_min(0) * weight, rng, tries))
        outcomes = torch.minimum(lengths - _nearness(z, seeds), nearest)
        best = (outcomes @ weight[:, :, None]).argmin(1, True)
        nearest, centres = outcomes.take_along_dim(best, 1), torch.cat([centres, seeds.take_along_dim(best, 1)], 1)
    for _ in range(_LLOYD_STEPS):
        r = members(first_largest(_nearness(z, centres)), k, weight)
        centres = (r @ z.mT / r.sum(2, True)).nan_to_num_()
    return first_largest(_nearness(z, centres))


def sphered(z: Tensor, weight: Tensor) -> Tensor:
    """Principal components, longest first, scaled to one variance. Long clusters side by side show in these."""
    centred = z - z @ (weight / weight.sum(1, True))[:, :, None]
    if z.shape[1] == 1:
        return centred
    scatter = (centred * weight[:, None]) @ centred.mT
    axes = principal_axes(scatter, False)
    variance = variances_along(axes, scatter)
    return (axes / variance.maximum(1e-9 * variance[:, :1]).sqrt()[:, None]).mT @ centred


def split(z: Tensor, weight: Tensor, labels: Tensor, group: int, new: int, rank: int = 0) -> Tensor:
    """Half of a `group` becomes the group `new`: it is cut across its principal axis of that `rank`."""
    inside = labels == group
    return labels.masked_fill(inside & (sphered(z, weight * inside)[:, rank % z.shape[1]] > 0), new)


def with_stray_rows(weight: Tensor, labels: Tensor, density: Tensor, new: int) -> Tensor:
    """The rows of low log `density` become the group `new`, from which a wide or a rare cluster can grow."""
    share = weight / weight.sum(1, True)
    shortfall = (density * share).sum(1, True) - density
    return labels.masked_fill(shortfall > (shortfall.square() * share).sum(1, True).sqrt(), new)


def around_worst_row(z: Tensor, weight: Tensor, labels: Tensor, density: Tensor, new: int) -> Tensor:
    """The least likely row and its nearest few become the group `new`."""
    worst = _at(z, density.masked_fill(weight == 0, torch.inf).argmin(1, True))
    nearness = (_nearness(z, worst)[:, 0] - z.square().sum(1)).masked_fill_(weight == 0, -torch.inf)
    return labels.scatter(1, nearness.topk(min(z.shape[1] + 3, z.shape[2])).indices, new)


def shuffled(labels: Tensor, k: int, share: float, rng: np.random.Generator) -> Tensor:
    """A `share` of the rows is dealt out afresh. In many columns, rows cling to where they started."""
    draws = torch.as_tensor(rng.spawn(1)[0].random(labels.shape[1]) / share, device=labels.device)
    return torch.where(draws < 1, (draws * k).long(), labels)
