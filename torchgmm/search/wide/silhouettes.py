"""The K at which round clusters stand furthest apart, for rows that no model describes."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgmm.search.growth import best_k
from torchgmm.search.tree import Tree, group_centres
from torchgmm.search.wide.lumps import with_rotations

_ABOVE_SLICES = 1.5  # ratio of silhouettes; slices of a flat or skewed group stay near 1


def cosine_silhouette(directions: Tensor, weight: Tensor, labels: Tensor) -> float:
    """The mean width, for rows of length 1. A mean cosine is one with a mean, so no pair of rows is compared."""
    n_k, means = group_centres(directions, weight, labels)
    distances, own, own_n = 1 - directions @ means.T, labels[:, None], n_k[labels]
    alone = labels.bincount()[labels] == 1
    near = distances.gather(1, own)[:, 0] * own_n / (own_n - weight)
    far = distances.masked_fill_(n_k == 0, torch.inf).scatter_(1, own, torch.inf).amin(1)
    widths = ((far - near) / torch.maximum(near, far)).nan_to_num_(0.0, 0.0, 0.0).masked_fill_(alone, 0.0)
    return float(weight @ widths / weight.sum())


def _width(tree: Tree, k: int) -> float:
    directions = normalize(tree.x - tree.weight @ tree.x / tree.weight.sum())
    return cosine_silhouette(directions, tree.weight, tree.partition(k, tree.x, tree.weight))


def _beats_one_group(tree: Tree, k: int) -> bool:
    """One group has no silhouette. But its slices have, so the rows must do clearly better than a Gaussian's."""
    rows, smeared = (Tree(x, tree.weight) for x in with_rotations(tree.z, 1, np.random.default_rng(0)))
    return _width(rows, k) > _ABOVE_SLICES * _width(smeared, k)


def most_distinct(tree: Tree, low: int, high: int, allowed: Sequence[int] | None) -> int:
    """The K from `low` to `high`, and among any `allowed`, with the widest silhouette."""
    best = best_k(partial(_width, tree), low, high, allowed)
    return 1 if low == 1 < best and not _beats_one_group(tree, best) else best
