"""The K at which round clusters stand furthest apart, for rows that no model describes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgmm.search import config
from torchgmm.search.growth import best_k, rung_above
from torchgmm.search.tree import Tree, group_centres
from torchgmm.search.wide.lumps import with_rotations

_ABOVE_SLICES = 1.5  # ratio of silhouettes; slices of a flat or skewed group stay near 1


def cosine_widths(directions: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Each row's silhouette width, for rows of length 1. A mean cosine is one with a mean, so no pairs are needed."""
    n_k, means = group_centres(directions, weight, labels)
    distances, own, own_n = 1 - directions @ means.T, labels[:, None], n_k[labels]
    alone = labels.bincount()[labels] == 1
    near = distances.gather(1, own)[:, 0] * own_n / (own_n - weight)
    far = distances.masked_fill_(n_k == 0, torch.inf).scatter_(1, own, torch.inf).amin(1)
    return ((far - near) / torch.maximum(near, far)).nan_to_num_(0.0, 0.0, 0.0).masked_fill_(alone, 0.0)


class _Silhouettes:
    """The mean width of a tree's partition at any K. `errors` has the standard error of each so far."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.share = tree, tree.weight / tree.weight.sum()
        self.directions = normalize(tree.x - self.share @ tree.x)
        self.means: dict[int, float] = {}
        self.errors: dict[int, float] = {}

    def __call__(self, k: int) -> float:
        if k not in self.means:
            tree = self.tree
            widths = cosine_widths(self.directions, tree.weight, tree.partition(k, tree.x, tree.weight))
            self.means[k] = float(self.share @ widths)
            self.errors[k] = float((self.share * (widths - self.means[k])).norm())
        return self.means[k]


def _beats_one_group(tree: Tree, k: int) -> bool:
    """One group has no silhouette. But its slices have, so the rows must do clearly better than a Gaussian's."""
    rows, smeared = (_Silhouettes(Tree(x, tree.weight)) for x in with_rotations(tree.z, 1, np.random.default_rng(0)))
    return rows(k) > _ABOVE_SLICES * smeared(k)


def most_distinct(tree: Tree, low: int, high: int, allowed: Sequence[int] | None) -> int:
    """The K with the widest silhouette, among any `allowed`, from `low` to about `high`, which round clusters chose."""
    width = _Silhouettes(tree)
    k = best_k(width, low, high, allowed)
    # The likelihood of round clusters rises up to `high`, so it breaks a tie.
    k = max(other for other, mean in width.means.items() if mean >= width(k) - width.errors[k])
    if rung_above(k) > high:  # BIC stops short where each group has few rows
        for other in allowed or range(k, len(tree.x) // config.LEAST_ROWS):
            if other >= rung_above(k):
                if width(other) <= width(k) + width.errors[k]:
                    break
                k = other
    return 1 if low == 1 < k and not _beats_one_group(tree, k) else k
