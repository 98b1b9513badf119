"""One Ward tree on a sample, whose cuts start fits at any K. With many clusters it misses fewer than k-means++."""

from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.linalg import add_by_label
from torchgmm.data.source import Source
from torchgmm.em.tiles import tile_cells
from torchgmm.search import config, hierarchical, partitions

View = Literal["given", "z-scores", "sphered"]
_POWER_STEPS = 3


def ward_merges(x: Tensor, weight: Tensor) -> np.ndarray:
    """The merges of distinct, weighted rows as (kept row, absorbed row), cheapest first, in memory linear in the rows.

    Groups that are each other's nearest can all merge at once, and only those that were nearest to one must look again.
    """
    mean, size, names = x.clone(), weight.clone(), np.arange(len(x))
    nearest, cost, stale = np.zeros(len(x), int), np.zeros(len(x)), np.arange(len(x))
    merges, costs = [np.empty((0, 2), int)], [np.empty(0)]
    while (m := len(names)) > 1:
        squares, inverse = mean.square().sum(1, keepdim=True), size.reciprocal()
        ones = torch.ones_like(squares)
        left, right = torch.cat([mean * -2, squares, ones], 1), torch.cat([mean, ones, squares], 1).T
        for rows in np.array_split(stale, -(-len(stale) * m * 4 // tile_cells(x.device))):
            rises = (left[rows] @ right).div_(inverse[rows, None] + inverse).numpy()
            rises[np.arange(len(rows)), rows] = np.inf
            nearest[rows] = rises.argmin(1)
            cost[rows] = rises[np.arange(len(rows)), nearest[rows]]
        kept = np.flatnonzero((nearest[nearest] == np.arange(m)) & (nearest > np.arange(m)))
        kept = kept if len(kept) else cost.argmin(0, keepdims=True)  # rounding can leave only longer cycles
        absorbed = nearest[kept]
        merges.append(np.stack([names[kept], names[absorbed]], 1))
        costs.append(cost[kept])
        size[kept] += size[absorbed]
        mean[kept] = mean[kept].lerp(mean[absorbed], (size[absorbed] / size[kept])[:, None])
        alive = np.delete(np.arange(m), absorbed)
        stale = np.flatnonzero(np.isin(nearest[alive], np.r_[kept, absorbed]))
        nearest = np.searchsorted(alive, nearest[alive])
        mean, size, names, cost = mean[alive], size[alive], names[alive], cost[alive]
    return np.concatenate(merges)[np.concatenate(costs).argsort(kind="stable")]


def group_centres(x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's weight and mean. An empty group's mean is 0."""
    k = int(labels.max()) + 1
    n_k = add_by_label(weight.new_zeros(k), labels, weight)
    return n_k, add_by_label(x.new_zeros(k, x.shape[1]), labels, x * weight[:, None]) / n_k.where(n_k > 0, 1.0)[:, None]


class Tree:
    """Works on the host. `x` has the rows, `weight` their weights, and `z` their leading principal components."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self.x, self.weight = x, weight

    @cached_property
    def z(self) -> Tensor:
        x = self.x - self.weight @ self.x / self.weight.sum()
        if x.shape[1] <= config.TREE_COLUMNS:
            return x
        probes = np.random.default_rng(0).standard_normal((x.shape[1], config.TREE_COLUMNS))
        axes = x.new_tensor(probes)
        for _ in range(_POWER_STEPS):
            axes = torch.linalg.qr(x.T @ (x @ axes * self.weight[:, None]))[0]
        return x @ axes

    @cached_property
    def _merges(self) -> tuple[np.ndarray, np.ndarray]:
        """Those of the distinct rows, and each row's place among these. Equal rows would merge one pair at a time."""
        distinct, places = np.unique(self.z.numpy(), axis=0, return_inverse=True)
        weight = np.bincount(places, self.weight.numpy()) + 1e-12 * float(self.weight.mean())
        return ward_merges(torch.from_numpy(distinct), torch.from_numpy(weight)), places

    def cut(self, k: int) -> Tensor:
        """Labels for k groups, or for as many as there are distinct rows."""
        merges, places = self._merges
        return torch.from_numpy(hierarchical.cut(merges, [min(k, len(merges) + 1)])[0][places])

    @cached_property
    def _squares(self) -> float:
        return float(self.weight @ self.x.square().sum(1))

    def within(self, labels: Tensor) -> float:
        """The sum of squares about the groups' means, in all columns."""
        n_k, means = group_centres(self.x, self.weight, labels)
        return max(self._squares - float(n_k @ means.square().sum(1)), 0.0)

    def profile(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """For the cuts at K = 1 to `most`: the mean square within groups, and the entropy of their shares."""
        from scipy.special import entr

        (merges, places), labels = self._merges, self.cut(most)
        n_k, means = (part.numpy() for part in group_centres(self.x, self.weight / self.weight.sum(), labels))
        group = np.empty(len(merges) + 1, int)
        group[places] = labels.numpy()
        steps = [(self.within(labels) / float(self.weight.sum()), entr(n_k).sum())]
        for i, j in group[merges[len(merges) + 1 - len(n_k) :]]:
            gap, share = means[j] - means[i], n_k[j] / (n_k[i] + n_k[j] + 1e-300)
            steps.append((gap @ gap * n_k[i] * share, entr(n_k[i] + n_k[j]) - entr(n_k[i]) - entr(n_k[j])))
            means[i], n_k[i] = means[i] + share * gap, n_k[i] + n_k[j]
        within, entropy = np.cumsum(steps, 0)[::-1].T
        return within, entropy

    def partition(self, k: int, x: Tensor, weight: Tensor) -> Tensor:
        """Labels for any rows in the tree's coordinates, on their own device: Lloyd's steps from the cut at k."""
        centres = group_centres(self.x, self.weight, self.cut(k))[1].to(x.device)
        return partitions.lloyd(x, weight, centres[None], [len(centres)], config.TREE_LLOYD_STEPS)[0]


def viewed(source: Source, rows: int, view: View) -> tuple[Tensor, Tensor]:
    """A sample's rows and weights. All samples of a source are mapped alike."""
    x, weight = partitions.filled_rows(source.sample(rows))
    if view == "given":
        return x, weight
    first = partitions.filled_rows(source.sample(config.FIRST_SAMPLE))[0]
    scale = (first - first[0]).std(0, correction=0).reciprocal().nan_to_num(posinf=0.0)
    if view == "z-scores":
        return x * scale, weight
    return x * scale @ partitions.sphering(partitions.z_scores(first), 0.5), weight


def tree_rows(k: int) -> int:
    """Enough for a tree to show k clusters. Nearby K get the same number, and so share a tree."""
    rows = config.FIRST_SAMPLE
    while rows < config.TREE_ROWS_PER_CLUSTER * k:
        rows *= 2
    return rows


def tree_sample(source: Source, k: int) -> Source:
    return source.sample(tree_rows(k))


def tree_of(source: Source, k: int, view: View = "given") -> Tree:
    """A tree that can be cut at k, which is grown once for each source."""
    rows = min(tree_rows(k), source.n_rows)
    if (Tree, rows, view) not in source.cache:
        source.cache[Tree, rows, view] = Tree(*(part.cpu() for part in viewed(source, rows, view)))
    return source.cache[Tree, rows, view]
