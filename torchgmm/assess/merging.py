"""Merging components into clusters by the entropy criterion of Baudry, Raftery, Celeux, Lo and Gottardo (2010)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.fitted import Fitted
from torchgmm.assess.rows import Scores
from torchgmm.core.counts import is_count
from torchgmm.data.arrays import as_tensor, like_input
from torchgmm.nn import GaussianMixture

_ROUNDING = 1e-14  # nats a row; a smaller fall in entropy is rounding error
# Two clusters overlap if merging them lowers the entropy by more nats than this for each row of the smaller one.
# Merging two equal Gaussians whose means are 6 standard deviations apart lowers it by about this much.
_OVERLAP = 0.01
# Two clusters are apart if on every way between them the density falls this many nats below that in the fainter one.
# Between two equal Gaussians it does so once they are about 5 standard deviations apart.
_VALLEY = math.log(5)


@dataclass(frozen=True, eq=False, repr=False)
class Hierarchy:
    """Every level of merging, from one cluster to a cluster for each component.

    Attributes:
        mixture: The mixture whose components were merged.
        groups: Entry i lists the components in each of i + 1 clusters. Clusters are ordered by their first component.
        entropy: (K,) entry i is -Σ p log p over the rows and i + 1 clusters, in nats.
        suggested: The number of clusters at the elbow of `entropy`.
    """

    mixture: GaussianMixture
    groups: list[list[list[int]]]
    entropy: np.ndarray
    suggested: int

    def components(self, n_clusters: int | None = None) -> list[list[int]]:
        """The components in each cluster.

        Args:
            n_clusters: The level, from 1 to K. The default is `suggested`.

        Returns:
            A list of component numbers for each cluster.
        """
        count = self.suggested if n_clusters is None else n_clusters
        if not is_count(count, 1) or count > len(self.groups):
            raise ValueError(
                f"n_clusters={n_clusters!r} is not a level of this hierarchy. "
                f"Give a whole number from 1 to {len(self.groups)}."
            )
        return self.groups[int(count) - 1]

    def predict_proba(self, x: Any, n_clusters: int | None = None) -> Any:
        """The posterior probabilities of the clusters, which are the sums of their components'.

        Args:
            x: Rows (n, n_features), in any form that the mixture scores.
            n_clusters: The level, from 1 to K. The default is `suggested`.

        Returns:
            (n, n_clusters) a tensor for a tensor, and otherwise an array.
        """
        groups = self.components(n_clusters)
        posterior = as_tensor(self.mixture.predict_proba(x))
        return like_input(torch.stack([posterior[:, group].sum(1) for group in groups], 1), x)

    def predict(self, x: Any, n_clusters: int | None = None) -> Any:
        """Each row's most probable cluster.

        Args:
            x: Rows (n, n_features), in any form that the mixture scores.
            n_clusters: The level, from 1 to K. The default is `suggested`.

        Returns:
            (n,) whole numbers from 0 to n_clusters - 1: a tensor for a tensor, and otherwise an array.
        """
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
    """The clusters at one level of merging.

    `blocks` holds the posterior probabilities (K, m) and weights (m,) of the uncertain rows, since the others add no
    entropy. A merge adds one cluster's probabilities to the other's, and moves the last cluster into the gap.
    """

    def __init__(self, scores: Scores) -> None:
        gmm, k = scores.gmm, scores.gmm.n_components
        self.groups = [[component] for component in range(k)]
        self.blocks: list[tuple[Tensor, Tensor]] = []
        sums = gmm.transform.centre.new_zeros(3, k, k, dtype=torch.float64)
        for block in scores:
            posterior, weight, comparable = block.log_posterior.exp_(), block.clustered, block.height.isfinite()
            factors = weight, weight * comparable, weight * block.height.where(comparable, 0.0)
            sums += (posterior * torch.stack(factors)[:, None]) @ posterior.T
            if len(uncertain := (posterior.amax(0) < 1).nonzero()[:, 0]):
                self.blocks.append((posterior[:, uncertain].contiguous(), weight[uncertain]))
        self.blocks = [(posterior, weight * scores.scale) for posterior, weight in self.blocks]
        overlap, shared, log_densities = scores.scale * sums.cpu().numpy()
        self.overlap = overlap  # (K, K) Σ p_i p_j over the rows
        self.union_entropy = np.zeros((k, k))  # of each pair of clusters; on the diagonal, of each cluster alone
        for cluster in range(k):
            self._measure(cluster, cluster + 1)
        # Of the components, which stay as they are: the mean log density of the rows that each pair shares.
        self.heights = np.divide(log_densities, shared, out=np.full((k, k), np.nan), where=shared > 0)
        self.neighbours = self._overlapping()

    def _gains(self) -> np.ndarray:
        """The entropy that merging each pair of clusters would remove."""
        own = self.union_entropy.diagonal()
        return own[:, None] + own - self.union_entropy

    def _overlapping(self) -> np.ndarray:
        n_k = self.overlap.sum(1)
        return self._gains() > _OVERLAP * np.minimum.outer(n_k, n_k)

    def _valley_between(self, first: list[int], second: list[int]) -> bool:
        """Whether no chain of these components leads from one group's densest to the other's without a deep dip.

        A thin, wide component of outliers overlaps every cluster, and yet does not make them one.
        """
        from scipy.sparse.csgraph import connected_components

        both = np.ix_(first + second, first + second)
        heights = self.heights[both]
        own = np.nan_to_num(heights.diagonal(), nan=-np.inf)  # with no complete rows, only the overlap decides
        ends = [own[: len(first)].argmax(), len(first) + own[len(first) :].argmax()]
        low = heights < own[ends].min() - _VALLEY
        linked = self.neighbours[both] & ~(low | low.diagonal() | low.diagonal()[:, None])
        start, end = connected_components(linked, directed=False)[1][ends]
        return bool(start != end)

    def _measure(self, cluster: int, others: int) -> None:
        """Fill `union_entropy` for `cluster` with itself and with each of the first `others`."""
        parts = []
        for posterior, weight in self.blocks:
            union = posterior[:others] + posterior[cluster]
            union[cluster] = posterior[cluster]
            parts.append(union.log().mul_(union) @ weight)
        entropy = -torch.stack(parts).sum(0).cpu().numpy() if parts else 0.0
        self.union_entropy[cluster, :others] = self.union_entropy[:others, cluster] = entropy

    @property
    def entropy(self) -> float:
        return max(float(self.union_entropy.trace()), 0.0) if len(self.groups) > 1 else 0.0

    def are_apart(self, first: int, second: int) -> bool:
        return not self._overlapping()[first, second] or self._valley_between(self.groups[first], self.groups[second])

    def best_pair(self) -> tuple[int, int]:
        """The two clusters whose union lowers the entropy most."""
        first, second = np.triu_indices(len(self.groups), 1)
        gain = self._gains()[first, second]
        # Where the gains are lost in rounding, the products of the posteriors still tell the nearest pair.
        best = (gain if gain.max() > _ROUNDING * self.overlap.sum() else self.overlap[first, second]).argmax()
        return int(first[best]), int(second[best])

    def merge(self, kept: int, gone: int) -> None:
        last = len(self.groups) - 1
        self.groups[kept] = sorted(self.groups[kept] + self.groups[gone])
        self.overlap[kept] += self.overlap[gone]
        self.overlap[:, kept] += self.overlap[:, gone]
        for posterior, _ in self.blocks:
            posterior[kept] += posterior[gone]
            posterior[gone] = posterior[last]
        live = [last if place == gone else place for place in range(last)]
        self.groups = [self.groups[place] for place in live]
        self.overlap, self.union_entropy = (pairs[np.ix_(live, live)] for pairs in (self.overlap, self.union_entropy))
        self._measure(kept, last)


def _elbow(entropy: np.ndarray) -> int:
    """The number of clusters at which the curve's slope changes, from merges that remove little to those that do much.

    The slopes are fitted, and not the entropies, which are running sums: any later bend would draw the break to itself.
    A merge removes about as many nats as its two clusters share rows, and square roots give such counts one variance.
    """
    roots = np.sqrt(np.diff(entropy).clip(min=0))

    def misfit(clusters: int) -> float:
        return sum(float(piece.var()) * len(piece) for piece in np.split(roots, [clusters - 1]))

    return min(range(2, len(entropy)), key=misfit, default=len(entropy))


@torch.no_grad()
def merge_components(gmm: Fitted, x: Any, *, sample_weight: Any = None, weight_type: str | None = None) -> Hierarchy:
    """Join components two at a time, always the pair whose union lowers the entropy of the posteriors most.

    `suggested` is where the slope of the entropies changes most clearly. There is such a place even when nothing
    overlaps, so the suggestion stops before the first merge of clusters that hardly overlap, or that have a deep
    valley in the density between them. Rows count as far as they are no noise.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: Rows (n, n_features), in any form that the mixture scores.
        sample_weight: (n,) row weights, as in `fit_select`.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".

    Returns:
        A `Hierarchy`, with each level's `entropy`, `components` and `predict`, and a `suggested` number of clusters.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> result = torchgmm.fit_select(x, 3, "VEV")
        >>> torchgmm.merge_components(result, x).components(2)
        [[0, 2], [1]]
    """
    scores = Scores(gmm, x, sample_weight, weight_type)
    gmm, clusters = scores.gmm, _Clusters(scores)
    groups, entropy, fewest = [sorted(clusters.groups)], [clusters.entropy], 1
    while len(clusters.groups) > 1:
        pair = clusters.best_pair()
        if fewest == 1 and clusters.are_apart(*pair):
            fewest = len(clusters.groups)
        clusters.merge(*pair)
        groups.insert(0, sorted(clusters.groups))
        entropy.insert(0, clusters.entropy)
    return Hierarchy(gmm, groups, np.array(entropy), max(_elbow(np.array(entropy)), fewest))
