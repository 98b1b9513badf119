"""Merging components into clusters by the entropy criterion of Baudry, Raftery, Celeux, Lo and Gottardo (2010)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.rows import Logits, as_mixture
from torchgmm.core.counts import is_count
from torchgmm.data.arrays import as_tensor, like_input
from torchgmm.nn import GaussianMixture

_FLOOR = -230.0  # on log odds; keeps logs finite, and products clear of denormal numbers, which are very slow
_ROUNDING = 1e-14  # nats a row
_APART = 0.01  # nats for each row of the smaller cluster; two like Gaussians 6 sd apart share about this much


@dataclass(frozen=True, eq=False, repr=False)
class Hierarchy:
    """Every level from one cluster to a cluster per component. Entry i of each list is for i + 1 clusters."""

    mixture: GaussianMixture
    groups: list[list[list[int]]]  # each cluster's components; clusters go by their first component
    entropy: np.ndarray  # -Σ p log p over rows and clusters, in nats
    suggested: int

    def components(self, n_clusters: int | None = None) -> list[list[int]]:
        """The components in each cluster. Here and below, `n_clusters` defaults to `suggested`."""
        count = self.suggested if n_clusters is None else n_clusters
        if not is_count(count, 1) or count > len(self.groups):
            raise ValueError(
                f"n_clusters={n_clusters!r} is not a level of this hierarchy. "
                f"Give a whole number from 1 to {len(self.groups)}."
            )
        return self.groups[int(count) - 1]

    def predict_proba(self, x: Any, n_clusters: int | None = None) -> Any:
        """(n, n_clusters) the sums of the components' posterior probabilities."""
        groups = self.components(n_clusters)
        posterior = as_tensor(self.mixture.predict_proba(x))
        return like_input(torch.stack([posterior[:, group].sum(1) for group in groups], 1), x)

    def predict(self, x: Any, n_clusters: int | None = None) -> Any:
        """(n,) the most probable cluster."""
        posterior = as_tensor(self.predict_proba(x, n_clusters))
        # Under torch.compile a row with missing cells scores NaN, and gets no cluster.
        return like_input(posterior.argmax(1).masked_fill(posterior[:, 0].isnan(), -1), x)

    def __repr__(self) -> str:
        lines = [f"{len(self.groups)} components, suggested clusters: {self.suggested}", "clusters     entropy"]
        for groups, entropy in zip(self.groups, self.entropy, strict=True):
            members = " ".join("+".join(map(str, group)) for group in groups)
            lines.append(f"{len(groups):8} {entropy:11,.2f}  {members}")
        return "\n".join(lines)


class _Clusters:
    """The posteriors of the rows that are in any doubt. Live clusters lie first in every block."""

    def __init__(self, logits: Logits) -> None:
        gmm, k = logits.gmm, logits.gmm.n_components
        self.groups = [[component] for component in range(k)]
        self.blocks: list[tuple[Tensor, Tensor]] = []
        overlap = gmm.transform.centre.new_zeros(k, k, dtype=torch.float64)
        for joint, weight in logits:
            posterior = (joint - joint.amax(0)).clamp_(min=_FLOOR).exp_()
            posterior /= posterior.sum(0)
            overlap += (posterior * weight) @ posterior.T
            if len(doubtful := (posterior.amax(0) < 1).nonzero()[:, 0]):
                self.blocks.append((posterior[:, doubtful].contiguous(), weight[doubtful]))
        self.blocks = [(posterior, weight * logits.scale) for posterior, weight in self.blocks]
        self.overlap = logits.scale * overlap.cpu().numpy()  # Σ p_i p_j
        self.united = np.zeros((k, k))  # the entropy of each pair's union; on the diagonal, of each cluster
        for cluster in range(k):
            self._measure(cluster, cluster + 1)

    def _measure(self, cluster: int, others: int) -> None:
        """Fill `united` for `cluster` with itself and with each of the first `others`."""
        parts = []
        for posterior, weight in self.blocks:
            union = posterior[:others] + posterior[cluster]
            union[cluster] = posterior[cluster]
            parts.append(union.log().mul_(union) @ weight)
        entropy = -torch.stack(parts).sum(0).cpu().numpy() if parts else 0.0
        self.united[cluster, :others] = self.united[:others, cluster] = entropy

    @property
    def entropy(self) -> float:
        return max(float(self.united.trace()), 0.0) if len(self.groups) > 1 else 0.0

    def merge_best(self) -> bool:
        """Merge the pair that lowers the entropy most, and say whether the two overlapped at all."""
        own, mass = self.united.diagonal(), self.overlap.sum(1)
        first, second = np.triu_indices(len(own), 1)
        gain = own[first] + own[second] - self.united[first, second]
        # Where the gains are lost in rounding, the products of the posteriors still tell the nearest pair.
        best = (gain if gain.max() > _ROUNDING * mass.sum() else self.overlap[first, second]).argmax()
        kept, gone, last = int(first[best]), int(second[best]), len(own) - 1

        self.groups[kept] = sorted(self.groups[kept] + self.groups[gone])
        self.overlap[kept] += self.overlap[gone]
        self.overlap[:, kept] += self.overlap[:, gone]
        for posterior, _ in self.blocks:
            posterior[kept] += posterior[gone]
            posterior[gone] = posterior[last]
        live = [last if place == gone else place for place in range(last)]
        self.groups = [self.groups[place] for place in live]
        self.overlap, self.united = self.overlap[np.ix_(live, live)], self.united[np.ix_(live, live)]
        self._measure(kept, last)
        return bool(gain[best] > _APART * min(mass[kept], mass[gone]))


def _elbow(entropy: np.ndarray) -> int:
    """The number of clusters at the break of the best two-piece linear fit; both pieces hold the break."""

    def misfit(values: np.ndarray) -> float:
        steps = np.arange(len(values))
        return float(np.square(values - np.polyval(np.polyfit(steps, values, 1), steps)).sum())

    breaks = range(2, len(entropy))
    return min(breaks, key=lambda at: misfit(entropy[:at]) + misfit(entropy[at - 1 :]), default=len(entropy))


@torch.no_grad()
def merge_components(
    gmm: GaussianMixture, x: Any, *, sample_weight: Any = None, weight_type: str | None = None
) -> Hierarchy:
    """Join components two at a time, always the pair whose union lowers the entropy of the posteriors most.

    `suggested` is the break of a two-piece linear fit to the entropies. Such a fit has a break even when nothing
    overlaps, so the suggestion never goes past the last merge of clusters that do.

    Args:
        gmm: A mixture, or a result for its winner.
        x: The rows.
        sample_weight: The rows' weights, by which their entropies count.
        weight_type: As in `metrics.fit_indices`.

    Returns:
        Every level of the merging, with its entropy.
    """
    gmm, clusters = as_mixture(gmm), _Clusters(Logits(gmm, x, sample_weight, weight_type))
    groups, entropy, apart = [sorted(clusters.groups)], [clusters.entropy], gmm.n_components
    while len(clusters.groups) > 1:
        if clusters.merge_best():
            apart = len(clusters.groups)
        groups.insert(0, sorted(clusters.groups))
        entropy.insert(0, clusters.entropy)
    return Hierarchy(gmm, groups, np.array(entropy), max(_elbow(np.array(entropy)), apart))
