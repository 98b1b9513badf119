"""The scores of a mixture with discrete columns."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import column_label
from torchgmm.data.items import UNSEEN
from torchgmm.data.typed import TypedTransform
from torchgmm.families.discrete.censoring import clipped_moments, pile_shares
from torchgmm.families.discrete.dependence import class_tables
from torchgmm.families.discrete.m_step import LEAST_PROBABILITY
from torchgmm.nn import conditional
from torchgmm.nn.measures import NO_THRESHOLD, Measures


class MixedMeasures(NamedTuple):
    """The methods take float64 rows (m, width) in the data's units, with NaN for a missing cell."""

    transform: TypedTransform
    weight: Tensor
    log_probability: Tensor  # (K, L), or for a trait (1, nodes, L)
    continuous: Any  # the module of the continuous columns, or None

    def class_joint(self, rows: Tensor) -> Tensor:
        """(m, K or nodes) the log joint probabilities, over the continuous cells' density."""
        transform, (weight, log_probability) = self.transform, class_tables(self.weight, self.log_probability)
        codes, joint = transform.codes(rows), weight.log()
        if self.continuous is not None:
            joint = self.continuous._evaluate(Measures.log_odds, transform.without_piles(rows), None).log_softmax(1)
        unseen = (codes == UNSEEN).sum(1, keepdim=True).double() * math.log(LEAST_PROBABILITY)
        return joint + unseen + (log_probability @ transform.items.indicators(codes)).T

    def log_odds(self, rows: Tensor) -> Tensor:
        """(m, K) with a trait's nodes summed out."""
        joint = self.class_joint(rows)
        return joint.logsumexp(1, keepdim=True) if self.log_probability.ndim == 3 else joint

    def logits(self, rows: Tensor) -> Tensor:
        if self.continuous is None:
            return self.log_odds(rows)
        measured = self.transform.without_piles(rows)
        nothing = self.continuous.transform.select(measured).isnan().all(1)
        density = self.continuous._evaluate(Measures.log_prob, measured, None)
        return self.log_odds(rows) + density.masked_fill(nothing, 0.0)[:, None]

    def log_prob(self, rows: Tensor) -> Tensor:
        return (
            self.logits(rows)
            .logsumexp(1)
            .masked_fill(self._missing(rows).sum(1) == len(self.transform.types), -torch.inf)
        )

    def complete_log_prob(self, rows: Tensor) -> Tensor:
        if len(columns := self._missing(rows).any(0).nonzero()):
            name = column_label(self.transform.names, int(columns[0]))
            raise ValueError(f"x has a missing cell in {name}, {NO_THRESHOLD}")
        return self.log_prob(rows)

    def labels(self, rows: Tensor) -> Tensor:
        return self.log_odds(rows).argmax(1)

    def posterior(self, rows: Tensor) -> Tensor:
        return self.log_odds(rows).softmax(1)

    def uncertainty(self, rows: Tensor) -> Tensor:
        return 1 - self.posterior(rows).amax(1)

    def imputed(self, rows: Tensor) -> Tensor:
        transform, posterior = self.transform, self.class_joint(rows).softmax(1)
        items, filled = transform.items, rows.clone()
        chances = posterior @ class_tables(self.weight, self.log_probability)[1].exp()
        codes = torch.stack([own.argmax(1) for own in chances.split(items.sizes.tolist(), 1)], 1)
        filled[:, items.columns] = items.values(codes)
        if self.continuous is not None:
            filled[:, transform.columns] = self._conditional_means(rows, posterior)
        return filled.where(self._missing(rows), rows)

    def _missing(self, rows: Tensor) -> Tensor:
        """(m, width) the missing cells of the columns that are used."""
        used = self.transform.items.tensor(np.isin(np.arange(self.transform.width), list(self.transform.types)))
        return self.transform.blanked(rows).isnan() & used

    def _conditional_means(self, rows: Tensor, posterior: Tensor) -> Tensor:
        own, p = self.continuous.transform, self.continuous.working_parameters()
        working = own.apply(self.transform.without_piles(rows), torch.float64)
        if own.projection is not None or not working.isnan().any():
            return own.select(rows)
        if self.transform.items.censored:
            return posterior @ clipped_moments(self.transform, p)[0]
        means = conditional.cluster_means(p, own, working, posterior)
        share, value = pile_shares(self.transform, self.log_probability)
        for place in share.any(0).nonzero()[:, 0].tolist():
            off_pile = (posterior * (1 - share[:, place])).clamp_min(1e-300)
            total = off_pile.sum(1, keepdim=True)
            given_off = conditional.cluster_means(p, own, working, off_pile / total)[:, place]
            means[:, place] = value[place].lerp(given_off, total[:, 0])
        return means
