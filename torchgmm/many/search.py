"""The search for many data sets: one start for every cell, then rounds of new starts around each one's leaders.

A cell is one data set's fit of one model with one K. Masks and scores are (B, S): data sets by (model, K) pairs. A
start is a partition of the rows. New ones come from a good fit, by splitting or dissolving one of its clusters. A
`joint` is log π_k + log f_k(x) for F such fits, (F, K, n).
"""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.criteria import OVERWHELMING
from torchgmm.em.softmax import first_largest
from torchgmm.many import partitions
from torchgmm.many.cells import Cells
from torchgmm.many.family import blocks
from torchgmm.search import config

RACE = config.ShortRun(tolerance=0.1, gap_share=0.3)  # short runs of EM, shorter still for starts that trail
_CONTENDERS = 4  # cells of a data set that get new starts in a round
_ROUNDS = 10
_PROGRESS = 0.5  # nats that a round must gain to count
_AXES = 3  # across which a cluster is cut, one in each round


def _is_thorough(cells: Cells) -> bool:
    """Whether all kinds of start are needed: with several columns, or if some K below the largest is not fitted.

    In one column ("on a line") clusters can be parted in few ways, and splits from each smaller K find most.
    """
    return cells.sets.points.shape[1] > 1 or len(set(cells.ks)) < cells.ks[-1]


def _add_kmeans(
    cells: Cells, wanted: np.ndarray, rng: np.random.Generator, tries: int = 1, sphere: bool = False
) -> None:
    """A k-means start for each `wanted` cell, on whitened rows if `sphere`."""
    sets = cells.sets
    for k in np.unique(cells.ks).tolist():
        here, [seed] = wanted & (cells.ks == k), rng.spawn(1)[0].integers(2**62, size=1)
        chosen = np.flatnonzero(here.any(1))
        for block in blocks(chosen * 0, 4 * sets.points[0].numel() + 4 * k * sets.x.shape[1], sets.x.device):
            own = sets.tensor(chosen[block])
            z, weight = sets.points[own], sets.weight[own]
            labels = torch.zeros_like(weight, dtype=torch.long)
            if k > 1:
                z = partitions.sphered(z, weight) if sphere else z
                labels = partitions.kmeans(z, weight, k, np.random.default_rng(seed), tries)
            cells.add(chosen[block], labels, here[chosen[block]])


def _without(joint: Tensor, component: int) -> Tensor:
    """Labels once a component's rows have gone to their next best."""
    return first_largest(torch.cat([joint[:, :component], joint[:, component + 1 :]], 1))


def _add_moves(cells: Cells, data_sets: np.ndarray, joint: Tensor, wanted: np.ndarray, seed: list[int]) -> None:
    """Starts for the `wanted` cells (F, S) with about as many components as the fits with this `joint` (F, K, n)."""
    sets, k, own = cells.sets, joint.shape[1], cells.sets.tensor(data_sets)
    z, weight, density = sets.points[own], sets.weight[own], joint.amax(1).double()
    labels = first_largest(joint.clone())
    fewer, same, more = (wanted & (cells.ks == k + change) for change in (-1, 0, 1))
    if more.any():
        for j in range(k):
            cells.add(data_sets, partitions.split(z, weight, labels, j, k, seed[-1] % _AXES), more)
        cells.add(data_sets, partitions.with_stray_rows(weight, labels, density, k), more)
        cells.add(data_sets, partitions.around_worst_row(z, weight, labels, density, k), more)
    if k > 2 and fewer.any():
        for j in range(k):
            cells.add(data_sets, _without(joint, j), fewer)
    if k > 1 and same.any() and _is_thorough(cells):
        rng = np.random.default_rng([*seed, k])
        cells.add(data_sets, partitions.shuffled(labels, k, rng.uniform(*config.SHUFFLED_SHARES), rng), same)
        if k - 1 not in cells.ks:  # no parent will offer stray rows, so the smallest cluster makes way for them
            smallest = partitions.members(labels, k, weight).sum(2).argmin(1, True)
            others = joint.scatter(1, smallest[:, :, None].expand(-1, 1, joint.shape[2]), -torch.inf)
            fewer_labels = first_largest(others)
            fewer_labels -= (fewer_labels > smallest).long()
            cells.add(data_sets, partitions.with_stray_rows(weight, fewer_labels, density, k - 1), same)
            cells.add(data_sets, partitions.around_worst_row(z, weight, fewer_labels, density, k - 1), same)
        for j in range(k if k > 2 else 0):  # dissolve one cluster, and split another
            halved = int(rng.integers(k - 1))
            cells.add(data_sets, partitions.split(z, weight, _without(joint, j), halved, k - 1, seed[-1] % _AXES), same)


def _contenders(cells: Cells, wanted: np.ndarray) -> np.ndarray:
    """(B, S) the cells worth new starts: those that trail little, and the best at each K beside the leader's."""
    ks, every = cells.ks, np.arange(len(wanted))
    behind = np.where(wanted & (ks > 1), cells.standings.behind(cells.standings.best), np.inf)
    close = behind < OVERWHELMING + np.sqrt(cells.sets.n)[:, None]
    best, models = cells.leaders()[0][:, None], np.array([spec.model.name for spec in cells.specs])
    near = abs(ks - ks[best]) <= 1
    if not _is_thorough(cells):  # of equal and unequal variances, only the latter: it includes the former
        return close & near & (np.diff(ks, append=0) != 0)
    chosen = close & ((behind.argsort(1, kind="stable").argsort(1) < _CONTENDERS) | (near & (models == models[best])))
    for k in np.unique(ks).tolist():
        leader = cells.leaders(ks == k)[0]
        chosen[every, leader] |= close.any(1) & (near & (behind < np.inf))[every, leader]
    return chosen


def _split_and_merge(cells: Cells, chosen: np.ndarray, seed: list[int]) -> None:
    """New starts for the `chosen` cells (B, S), from the best fit at their K and at each beside it."""
    ks, top, rng = cells.ks, cells.ks[cells.leaders()[0], None], np.random.default_rng(seed)
    for k in np.unique(ks).tolist():
        leader, score = cells.leaders(ks == k)
        # On a line, merging pays only where the smaller K has lost.
        near = chosen & (abs(ks - k) <= 1) & ((ks >= k) | (top >= k) | _is_thorough(cells))
        parents = np.flatnonzero(near.any(1) & (score > -np.inf))
        for places, joint in cells.log_joints(parents, leader[parents]):
            _add_moves(cells, parents[places], joint, near[parents[places]], seed)
    for _ in range(_is_thorough(cells) * max(_CONTENDERS // max((ks > 1).sum(), 1), 1)):  # few cells can afford more
        _add_kmeans(cells, chosen, rng)
        _add_kmeans(cells, chosen, rng, sphere=True)
    cells.run(RACE)


def _pass_on(cells: Cells, new: np.ndarray, wanted: np.ndarray) -> None:
    """Other models may suit the clusters of a `new` fit (B, S) better. The best at each K starts those `wanted`."""
    ks = cells.ks
    for k in np.unique(ks[ks > 1]).tolist():
        leader, score = cells.leaders(new & (ks == k))
        others = wanted & (ks == k) & (np.arange(len(ks)) != leader[:, None])
        parents = np.flatnonzero(others.any(1) & (score > -np.inf))
        for places, joint in cells.log_joints(parents, leader[parents]):
            cells.add(parents[places], first_largest(joint), others[parents[places]])
    cells.run(RACE)


def improve(cells: Cells, wanted: np.ndarray) -> None:
    """Rounds of new starts, for each data set until they bring it no progress."""
    idle, patience = np.zeros(len(wanted), int), 1 + _is_thorough(cells)
    for number in range(_ROUNDS):
        if not (chosen := _contenders(cells, wanted) & (idle < patience)[:, None]).any():
            return
        before = cells.table()
        _split_and_merge(cells, chosen, [cells.options.seed, number])
        first = number == 0 and _is_thorough(cells)
        _pass_on(cells, chosen & ((cells.table() > before + _PROGRESS) | first), wanted)
        idle = np.where(cells.leaders()[1] > before.max(1) + _PROGRESS, 0, idle + 1)


def search(cells: Cells, wanted: np.ndarray) -> None:
    """Fit the `wanted` cells (B, S)."""
    _add_kmeans(cells, wanted, np.random.default_rng(cells.options.seed), tries=3)
    cells.run(RACE)
    improve(cells, wanted)
    cells.finish()
