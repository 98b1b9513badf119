"""The K at which round clusters stand furthest apart, for rows that no model describes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgmm.search.growth import ladder, next_ks
from torchgmm.search.tree import Tree, group_centres


def cosine_silhouette(directions: Tensor, weight: Tensor, labels: Tensor) -> float:
    """The mean width, for rows of length 1. A mean cosine is one with a mean, so no pair of rows is compared."""
    n_k, means = group_centres(directions, weight, labels)
    distances, own, own_n = 1 - directions @ means.T, labels[:, None], n_k[labels]
    alone = labels.bincount()[labels] == 1
    near = distances.gather(1, own)[:, 0] * own_n / (own_n - weight)
    far = distances.masked_fill_(n_k == 0, torch.inf).scatter_(1, own, torch.inf).amin(1)
    widths = ((far - near) / torch.maximum(near, far)).nan_to_num_(0.0, 0.0, 0.0).masked_fill_(alone, 0.0)
    return float(weight @ widths / weight.sum())


def most_distinct(tree: Tree, low: int, high: int, allowed: Sequence[int] | None) -> int:
    """The K from `low` to `high`, and among any `allowed`, with the widest silhouette."""
    directions, widths = normalize(tree.x - tree.weight @ tree.x / tree.weight.sum()), {}
    ks = ladder(low, high) if allowed is None else [k for k in allowed if low <= k <= high]
    while ks:
        for k in ks:
            widths[k] = cosine_silhouette(directions, tree.weight, tree.partition(k, tree.x, tree.weight))
        ks = [k for k in next_ks(widths, high, fine=True) if k >= low and allowed is None]
    return max(widths, key=widths.__getitem__)
