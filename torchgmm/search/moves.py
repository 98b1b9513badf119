"""New starts from fitted neighbours. Splits and merges work on statistics, without touching the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import finite, principal_axes
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each, join, take
from torchgmm.em.batch import FitBatch
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.degeneracy import column_scatter
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.subspace_step import factor_spectrum

_HALF_MEAN = 0.8  # where the mean of half a Gaussian lies, in standard deviations
_SEED_ROWS = 4.0


class Move(NamedTuple):
    """A start for `target`: the components of fit `donor`, changed in any of three ways."""

    target: ModelSpec
    donor: int
    merge: tuple[int, int] | None = None
    split: tuple[int, int] | None = None  # a component, and the rank of the principal axis to cut across
    births: tuple[int, ...] = ()  # the seed rows of more components


def merge_order(fits: FitBatch) -> list[list[tuple[int, int]]]:
    """Each fit's pairs of components, each with its nearest neighbour, cheapest to merge first."""
    layout, p = fits.layout, fits.parameters
    assert p is not None
    slots = np.arange(layout.sizes.max())
    first, sizes = layout.bounds[layout.owner][:, None], layout.sizes[layout.owner][:, None]
    partners = layout.tensor(first + np.minimum(slots, sizes - 1))
    distance = reference.squared_distances(p, p.mean[partners]).T
    own, other = p.weight[:, None], p.weight[partners]
    cost = finite(distance.log1p() * own * other / (own + other)).cpu().numpy()
    cost[(slots >= sizes) | (first + slots == np.arange(len(cost))[:, None])] = np.inf
    nearest, order = cost.argmin(1).tolist(), np.lexsort((cost.min(1), layout.owner)).tolist()
    return [
        list(dict.fromkeys((min(c - first, nearest[c]), max(c - first, nearest[c])) for c in order[first:last]))
        for first, last in zip(layout.bounds.tolist(), layout.bounds[1:].tolist(), strict=False)
    ]


def _merged(a: Statistics, b: Statistics) -> Statistics:
    n_k = a.n_k + b.n_k
    gap = (b.mean - a.mean) * (a.n_k * b.n_k / n_k).sqrt()[:, None]
    mean = torch.lerp(a.mean, b.mean, (b.n_k / n_k)[:, None])
    if a.trace is not None and b.trace is not None:
        factor = factor_spectrum(torch.cat([a.scatter, b.scatter, gap[:, :, None]], 2))[1]
        return Statistics(n_k, mean, factor[..., : a.scatter.shape[2]], a.trace + b.trace + gap.square().sum(1))
    between = gap.square() if a.scatter.ndim == 2 else gap[:, :, None] * gap[:, None]
    return Statistics(n_k, mean, a.scatter + b.scatter + between)


def _halves(s: Statistics, ranks: Tensor, scale: Tensor) -> tuple[Statistics, Statistics]:
    """Cut each component across a principal axis of its scatter, taken in units of the columns' `scale`."""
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


def _newborn(like: Statistics, seeds: Tensor) -> Statistics:
    """A few rows at each seed, spread like the components in `like`."""
    n_k = torch.full_like(like.n_k, _SEED_ROWS + (like.scatter.shape[2] if like.scatter.ndim == 3 else 0))
    share = n_k / like.n_k
    if like.trace is not None:
        return Statistics(n_k, seeds, like.scatter * share.sqrt()[:, None, None], like.trace * share)
    return Statistics(n_k, seeds, like.scatter * share.view(-1, *[1] * (like.scatter.ndim - 1)))


def reseeded(layout: Layout, s: Statistics, empty: np.ndarray, scale: Tensor) -> Statistics:
    """Each `empty` component (C,) takes half of another in its fit, those with the largest scatter first."""
    spread = finite(column_scatter(s) / scale.square()).sum(1).cpu().numpy()
    donors, taken = [], []
    for fit in np.flatnonzero(layout.any(empty)):
        own = np.arange(layout.bounds[fit], layout.bounds[fit + 1])
        full = own[~empty[own]]
        count = min(len(full), len(own) - len(full))
        donors += full[(-spread[full]).argsort(kind="stable")[:count]].tolist()
        taken += own[empty[own]][:count].tolist()
    if not donors:
        return s
    places = layout.tensor(np.array(donors + taken))
    halves = join(_halves(take(s, places[: len(donors)]), places.new_zeros(len(donors)), scale))
    s, empty = each(lambda old, new: old.index_copy(0, places, new), s, halves), empty.copy()
    empty[taken] = False
    return reseeded(layout, s, empty, scale)


def apply_moves(fits: FitBatch, moves: Sequence[Move], scale: Tensor, seeds: Tensor) -> FitBatch:
    layout, s = fits.layout, fits.statistics
    bounds, n_k = layout.bounds.tolist(), s.n_k.tolist()
    # Moves share the components that they make: each is numbered within its kind.
    merges: dict[tuple[int, int], int] = {}
    splits: dict[tuple[int, int], int] = {}
    births: dict[tuple[int, int], int] = {}
    picks: list[tuple[int, int]] = []
    for move in moves:
        first, last = bounds[move.donor], bounds[move.donor + 1]
        changed = (*(move.merge or ()), *(move.split or ())[:1])
        picks += [(0, c) for c in range(first, last) if c - first not in changed]
        if move.merge:
            picks.append((1, merges.setdefault((first + move.merge[0], first + move.merge[1]), len(merges))))
        if move.split:
            number = splits.setdefault((first + move.split[0], move.split[1]), len(splits))
            picks += [(2, number), (3, number)]
        for seed in move.births:
            heaviest = max(range(first, last), key=n_k.__getitem__)
            picks.append((4, births.setdefault((heaviest, seed), len(births))))

    def columns(pairs: dict[tuple[int, int], int]) -> Tensor:
        return layout.tensor(np.array(list(pairs)).T)

    made = [s]
    if merges:
        made.append(_merged(*(take(s, components) for components in columns(merges))))
    if splits:
        components, ranks = columns(splits)
        made += _halves(take(s, components), ranks, scale)
    if births:
        components, rows = columns(births)
        made.append(_newborn(take(s, components), seeds[rows]))
    kind, number = np.array(picks).T
    starts = np.cumsum([0, len(n_k), len(merges), len(splits), len(splits)])
    targets = Layout([move.target for move in moves], layout.device)
    return FitBatch.start(targets, take(join(made), layout.tensor(starts[kind] + number)))
