"""New starts from fitted neighbours. Splits and merges work on statistics, without touching the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import finite
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import join, take
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.em.tiles import tile_cells
from torchgmm.families.base import Family


class Move(NamedTuple):
    """A start for `target`: the components of the fit at place `parent`, changed in any of three ways."""

    target: ModelSpec
    parent: int
    merge: tuple[int, int] | None = None
    split: tuple[int, int] | None = None  # a component, and the direction in which to cut it
    new: tuple[int, ...] = ()  # the seed rows of more components


def merge_order(family: Family, fits: FitBatch) -> list[list[tuple[int, int]]]:
    """Each fit's pairs of components, each with its nearest neighbour, cheapest to merge first."""
    layout, p = fits.layout, fits.parameters
    slots = np.arange(layout.sizes.max())
    first, sizes = layout.bounds[layout.owner][:, None], layout.sizes[layout.owner][:, None]
    partners = layout.tensor(first + np.minimum(slots, sizes - 1))
    at_once = max(8 * tile_cells(layout.device) // (len(partners) * fits.component_size), 1)
    distance = torch.cat([family.distances(fits, some) for some in partners.split(at_once, 1)], 1)
    own, other = p.weight[:, None], p.weight[partners]
    cost = finite(distance.log1p() * own * other / (own + other)).cpu().numpy()
    cost[(slots >= sizes) | (first + slots == np.arange(len(cost))[:, None])] = np.inf
    nearest, order = cost.argmin(1).tolist(), np.lexsort((cost.min(1), layout.owner)).tolist()
    return [
        list(dict.fromkeys((min(c - first, nearest[c]), max(c - first, nearest[c])) for c in order[first:last]))
        for first, last in zip(layout.bounds.tolist(), layout.bounds[1:].tolist(), strict=False)
    ]


def apply_moves(source: Source, family: Family, fits: FitBatch, moves: Sequence[Move], seeds: Tensor) -> FitBatch:
    """A start for each move."""
    layout, s = fits.layout, fits.statistics
    bounds, n_k = layout.bounds.tolist(), s.n_k.tolist()
    # Moves share the components that they make: each is numbered within its kind.
    merges: dict[tuple[int, int], int] = {}
    splits: dict[tuple[int, int], int] = {}
    seeded: dict[tuple[int, int], int] = {}
    picks: list[tuple[int, int]] = []  # kind (kept, merged, one half, the other half, new) and number
    for move in moves:
        first, last = bounds[move.parent], bounds[move.parent + 1]
        changed = (*(move.merge or ()), *(move.split or ())[:1])
        picks += [(0, c) for c in range(first, last) if c - first not in changed]
        if move.merge:
            picks.append((1, merges.setdefault((first + move.merge[0], first + move.merge[1]), len(merges))))
        if move.split:
            number = splits.setdefault((first + move.split[0], move.split[1]), len(splits))
            picks += [(2, number), (3, number)]
        for seed in move.new:
            heaviest = max(range(first, last), key=n_k.__getitem__)
            picks.append((4, seeded.setdefault((heaviest, seed), len(seeded))))

    def columns(pairs: dict[tuple[int, int], int]) -> Tensor:
        return layout.tensor(np.array(list(pairs)).T)

    made = [s]
    if merges:
        made.append(family.merge(*(take(s, components) for components in columns(merges))))
    if splits:
        components, directions = columns(splits)
        made += family.split(source, take(s, components), directions)
    if seeded:
        components, rows = columns(seeded)
        made.append(family.new_components(take(s, components), seeds[rows]))
    kind, number = np.array(picks).T
    starts = np.cumsum([0, len(n_k), len(merges), len(splits), len(splits)])
    targets = Layout([move.target for move in moves], layout.device)
    moved = FitBatch.start(targets, take(join(made), layout.tensor(starts[kind] + number)))
    if fits.mixing:  # each component keeps that of the one it came from
        origins = np.array([*range(len(n_k)), *(c for own in (merges, splits, splits, seeded) for c, _ in own)])
        moved.mixing = take(fits.mixing, layout.tensor(origins[starts[kind] + number]))
    moved.records["noise_odds"] = fits.records["noise_odds"][[move.parent for move in moves]]
    return moved
