"""Looking among a table's partitions for clusters that are plainly apart, whatever noise they share.

A subspace of its own can span a neighbouring cluster for less than the neighbour's own subspace costs. With one shared
subspace of the size that BIC asks for, an axis and a cluster cost the same, so the rows decide which it is.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import SHARED_MODEL
from torchgmm.data.source import Source
from torchgmm.families.gaussian.dims import LARGEST_CHOSEN, size_merits
from torchgmm.families.gaussian.starts import partition_statistics
from torchgmm.search.partitions import filled_rows, ward

# Standard deviations between two means that make a plain gap. Neighbouring slices of one Gaussian are under 4 apart.
_GAP = 8.0
_GAP_IN_RICH_NOISE = 12.0  # two ways to write one digit can be 10 apart
_COMPONENTS = LARGEST_CHOSEN + 20  # principal ones: room for the largest subspace, and for the clusters' means
_REASSIGNMENTS = 3
_RESTARTS = 4
_LEAST_NOISE = 1e-24  # for rows that have none


class Partition(NamedTuple):
    """Clusters of a sample's rows, as the shared model sees them."""

    labels: np.ndarray  # from 0 to k - 1, all in use
    k: int
    size: int  # of the shared subspace
    rich: bool  # BIC took the largest size on offer, so more clusters may only stand in for more axes
    merit: float  # -BIC, less a constant
    whitening: np.ndarray  # (r, r) takes the principal components to units of the shared covariance
    means: np.ndarray  # (k, r) in those units
    n_k: np.ndarray

    def gaps(self) -> np.ndarray:
        """(k, k) standard deviations between the means, and infinity on the diagonal."""
        return np.linalg.norm(self.means[:, None] - self.means, axis=2) + np.diag(np.full(self.k, np.inf))


class Projection:
    """A sample on its leading principal components, where a partition is scored at next to no cost."""

    def __init__(self, sample: Source) -> None:
        x, weight = filled_rows(sample)
        width = min(_COMPONENTS, sample.d, max(sample.n_rows // 3, 2))
        whole = partition_statistics(sample, x.new_zeros(1, len(x), dtype=torch.long), [1], False, width)
        axes, x = torch.linalg.qr(whole.scatter[0])[0], x - whole.mean
        z = x @ axes
        self.outside = float(weight @ x.addmm_(z, axes.T, alpha=-1).square_().sum(1))
        self.z, self.weight, self.d = z.cpu().numpy(), weight.cpu().numpy(), sample.d

    def _scored(self, labels: np.ndarray) -> Partition:
        used = np.bincount(labels, self.weight) > 0
        labels, k = np.maximum(used.cumsum() - 1, 0)[labels], int(used.sum())
        members = (labels == np.arange(k)[:, None]) * self.weight
        n_k, n = members.sum(1), self.weight.sum()
        means = members @ self.z / n_k[:, None]
        offsets = (self.z - means[labels]) * np.sqrt(self.weight)[:, None]
        values, axes = (part[..., ::-1] for part in np.linalg.eigh(offsets.T @ offsets))
        trace = values.sum() + self.outside
        merits = size_merits(SHARED_MODEL, "bic", values[None], np.array([[trace]]), np.array([[n]]), self.d)[0]
        size = int(merits.argmax()) + 1
        merit = merits.max() + 2 * n_k @ np.log(n_k / n) - k * (self.d + 1) * math.log(n)
        # No direction counts as narrower than the model's noise: a column that is nearly constant parts nothing.
        noise = max((trace - values[:size].sum()) / (self.d - size), _LEAST_NOISE * n)
        whitening = axes * np.sqrt(n / np.maximum(values, noise))
        return Partition(labels, k, size, size == len(merits), merit, whitening, means @ whitening, n_k)

    def _refined(self, labels: np.ndarray) -> Partition:
        """After a few rounds in which each row moves to its likeliest cluster."""
        p = self._scored(labels)
        for _ in range(_REASSIGNMENTS):
            labels = (self.z @ (p.whitening @ p.means.T) + np.log(p.n_k) - (p.means**2).sum(1) / 2).argmax(1)
            if np.array_equal(labels, p.labels):
                break
            p = self._scored(labels)
        return p

    def _linked(self, partition: Partition, links: np.ndarray) -> Partition:
        from scipy.sparse.csgraph import connected_components

        k, groups = connected_components(links)
        return partition if k == partition.k else self._scored(groups[partition.labels])

    def _joined(self, partition: Partition) -> Partition:
        """With every two clusters made one, unless there is a plain gap between them."""
        return self._linked(partition, partition.gaps() < (_GAP_IN_RICH_NOISE if partition.rich else _GAP))

    def coarser(self, partition: Partition) -> Partition:
        """With the two nearest clusters made one."""
        gaps = partition.gaps()
        return self._linked(partition, gaps == gaps.min())

    def best(self, starts: Iterable[Tensor]) -> Partition:
        """The partition that BIC likes best, of those that these labels lead to."""
        refined = [self._refined(labels.cpu().numpy()) for labels in starts]
        return max([*refined, *map(self._joined, refined)], key=lambda partition: partition.merit)

    def credible(self, partition: Partition) -> list[Partition]:
        """Its plainly separate groups, and then the partition itself, unless the noise is rich."""
        return [self._joined(partition), *([] if partition.rich else [partition])]

    def improved(self, partition: Partition, ks: list[int]) -> Partition:
        """Cluster afresh in units of the shared covariance, where the noise no longer hides the remaining gaps."""
        for _ in range(_RESTARTS):
            whitened = torch.from_numpy(self.z @ partition.whitening)
            if (found := self.best(ward(whitened, torch.from_numpy(self.weight), ks))).merit <= partition.merit:
                break
            partition = found
        return partition
