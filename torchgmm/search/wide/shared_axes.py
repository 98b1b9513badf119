"""Looking for the clusters of one shared subspace, whose size BIC chooses, on a sample's principal components.

Round clusters slice what varies along shared factors, and a subspace of its own can span a neighbouring cluster for
less than that neighbour's subspace costs. Here an axis and a cluster cost the same, so the rows decide which it is.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import SHARED_MODEL, ModelSpec
from torchgmm.families.gaussian.dims import size_merits
from torchgmm.search.growth import best_k
from torchgmm.search.tree import Tree, group_centres

_REASSIGNMENTS = 3
_RESTARTS = 3
_LEAST_NOISE = 1e-24  # for rows that have none


class Partition(NamedTuple):
    """Clusters of a tree's rows, as the shared model sees them."""

    labels: Tensor  # from 0 to K - 1, all in use
    spec: ModelSpec
    merit: float  # -BIC, less a constant
    whitened: Tensor  # the principal components, in units of the shared covariance


def _scored(tree: Tree, labels: Tensor) -> Partition:
    labels, weight, d = labels.unique(return_inverse=True)[1], tree.weight, tree.x.shape[1]
    n_k, means = group_centres(tree.z, weight, labels)
    k, n = len(n_k), float(n_k.sum())
    offsets = (tree.z - means[labels]) * weight.sqrt()[:, None]
    values, axes = (part.flip(-1) for part in torch.linalg.eigh(offsets.T @ offsets))
    trace = tree.within(labels)
    merits = size_merits(SHARED_MODEL, "bic", values.numpy()[None], np.array([[trace]]), np.array([[n]]), d)[0]
    merits[max(int(n / 3) - k, 0) :] = -np.inf  # BIC cannot judge more axes and means than a third of the rows
    size = int(merits.argmax()) + 1
    merit = merits.max() + 2 * float(n_k @ (n_k / n + 1e-300).log()) - k * (d + 1) * math.log(n)
    values[size:] = max((trace - float(values[:size].sum())) / (d - size), _LEAST_NOISE * n)
    whitened = tree.z @ (axes * (n / values.clamp_min(values[-1])).sqrt())
    return Partition(labels, ModelSpec(SHARED_MODEL, k, (size,) * k), merit, whitened)


def _refined(tree: Tree, partition: Partition) -> Partition:
    """After a few rounds in which each row moves to its likeliest cluster."""
    for _ in range(_REASSIGNMENTS):
        n_k, means = group_centres(partition.whitened, tree.weight, partition.labels)
        labels = torch.addmm(n_k.log() - means.square().sum(1) / 2, partition.whitened, means.T).argmax(1)
        if torch.equal(labels, partition.labels):
            break
        partition = _scored(tree, labels)
    return partition


def _recut(tree: Tree, partition: Partition, most: int, allowed: Sequence[int] | None) -> Partition:
    """Clustered afresh in units of its shared covariance, where common factors no longer hide the gaps."""
    whitened = Tree(partition.whitened, tree.weight)
    k = best_k(lambda k: _scored(tree, whitened.cut(k)).merit, 1, most, allowed)
    return _refined(tree, _scored(tree, whitened.cut(k)))


def shared_partition(tree: Tree, starts: Iterable[Tensor], most: int, allowed: Sequence[int] | None) -> Partition:
    """The best partition that these labels lead to, with up to `most` clusters or an `allowed` number."""
    found = []
    for labels in starts:
        found.append(partition := _refined(tree, _scored(tree, labels)))
        for restart in range(_RESTARTS):
            other = _recut(tree, partition, most, allowed)
            found.append(other)
            if other.spec == partition.spec or (restart and other.merit <= partition.merit):
                break
            partition = other
    return max(found, key=lambda own: (allowed is None or own.spec.k in allowed, own.merit))
