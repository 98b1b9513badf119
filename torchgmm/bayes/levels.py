"""The items' part of MAP and VI: unconstrained coordinates for the levels' probabilities, and their prior.

The base measure is uniform in each item's log ratios. An ordinal item has one set of those, for the normalised
geometric mean of its classes, and the differences of its slopes.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.data.items import Items
from torchgmm.data.typed import TypedTransform
from torchgmm.families.discrete.m_step import score_moments


def _kinds(items: Items) -> tuple[np.ndarray, np.ndarray]:
    """(L,) each: the levels of nominal items and of ordinal ones. A censored tail is neither."""
    ordinal = items.ordinal[items.owner]
    return items.free & ~ordinal, ordinal


def level_index(items: Items, k: int, used: int) -> np.ndarray:
    """(k, L + J) the coordinates of each class's levels and then of its slopes, from `used` on; -1 for none."""
    n_levels, index = len(items.owner), np.full((k, len(items.owner) + len(items)), -1)
    own, shared = (np.setdiff1d(np.flatnonzero(kind), items.bounds) for kind in _kinds(items))
    slopes = n_levels + np.flatnonzero(items.ordinal)
    for first, copies, columns in (0, k, own), (0, 1, shared), (1, k - 1, slopes):
        index[first:, columns] = used + np.arange(copies * len(columns)).reshape(copies, len(columns))
        used += copies * len(columns)
    return index


class Levels:
    """The map from steps (C, L + J) to the log probabilities (C, L), about those of the `origin`."""

    def __init__(self, table: TypedTransform, layout: Layout, weight: Tensor, origin: Tensor) -> None:
        self.table, self.layout = table.to(layout.device), layout
        self.items = items = Items(table.items.listed, layout.device)  # autograd cannot use the tensors that EM made
        nominal, self.ordinal = map(items.tensor, _kinds(items))
        self.origin = self._normalised(origin * (nominal | self.ordinal))
        self.probability = self.origin.exp()
        # (C, L) the probabilities that the coordinates are whitened for, and each class's share of those coordinates
        self.root = layout.pool(weight[:, None] * self.probability).where(self.ordinal, self.probability).sqrt()
        self.share = nominal + self.ordinal / layout.spread(layout.offsets.diff()).double()[:, None]

    def _normalised(self, logits: Tensor) -> Tensor:
        return logits - self.items.item_sums(logits.exp()).log()

    def information(self, rows: Tensor) -> Tensor:
        """(C, L + J) about the steps, in that many `rows` (C, 1) and a pseudo-row for each level."""
        counts = self.probability * (rows + self.items.item_sums(torch.ones_like(self.probability)))
        return torch.cat([self.items.item_sums(counts), score_moments(self.items, counts, self.probability)[1] + 1], 1)

    @cached_property
    def log_jacobian(self) -> Tensor:
        """(F,) a multinomial's information about its log ratios has the product of its probabilities as determinant."""
        return -self.layout.total((self.share * self.root.log()).sum(1))

    def __call__(self, steps: Tensor) -> Tensor:
        items, root = self.items, self.root
        own, slopes = steps.split([len(items.owner), len(items)], 1)
        # The first level has no step of its own. This reflection gives it the one that makes the information uniform.
        own = own - (items.position == 0) * items.item_sums(own * root) / (1 + root)
        return self._normalised(self.origin + own / root + slopes[:, items.index] * items.position)

    def log_prior(self, concentration: float, log_probability: Tensor) -> Tensor:
        """(F,) Dirichlet for the levels. A slope is as uncertain as the Dirichlet's log odds between two levels."""
        items, layout, k = self.items, self.layout, self.layout.offsets.diff().double()
        sizes = items.item_sums(torch.ones_like(items.position))
        constant = (concentration * sizes).lgamma() / sizes - math.lgamma(concentration)
        if not items.ordinal.any():
            return layout.total((self.share * (concentration * log_probability + constant)).sum(1))
        common = layout.spread(layout.total(log_probability) / k[:, None])
        drawn = self._normalised(common).where(self.ordinal, log_probability)
        firsts = items.tensor(items.bounds[:-1][items.ordinal])
        slopes = (log_probability - common).diff(dim=1)[:, firsts]
        variance = 2 * torch.special.polygamma(1, k.new_tensor(concentration))
        by_class = (self.share * (concentration * drawn + constant)).sum(1) - slopes.square().sum(1) / (2 * variance)
        return layout.total(by_class) - len(firsts) / 2 * ((k - 1) * (2 * math.pi * variance).log() + k.log())
