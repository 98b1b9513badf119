"""One latent trait: the ordinal model on fixed nodes of a standard normal, with each class's slope tied to its node.

It is the generalised partial credit model, and for yes/no items the two-parameter logistic one.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.discrete import m_step
from torchgmm.families.discrete.family import Counts, LatentClasses, Profiles
from torchgmm.families.discrete.splits import probe_of
from torchgmm.mixing.base import Mixing

NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
NODE_WEIGHTS = _HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum()


class NodeWeights(Mixing):
    can_empty = False  # the outer nodes weigh 1e-9

    def m_step(self, layout: Layout, n_k: Tensor, fits: FitBatch | None = None) -> Tensor:
        return layout.tensor(NODE_WEIGHTS)


@dataclass(frozen=True)
class Trait(LatentClasses):
    """For one fit, whose components are the nodes."""

    def m_step(self, layout: Layout, statistics: Counts, weight: Tensor, previous: Profiles | None) -> Profiles:
        items, counts, nodes = self.items, statistics.counts.clamp_min(1e-100), layout.tensor(NODES)[:, None]
        p = items.normalised(layout.pool(counts)) if previous is None else previous.log_probability.exp()
        # The few rows at the outer nodes could hardly make a step overshoot, but they would shorten every step.
        reach = items.tensor(3.0 * (items.sizes - 1))
        for _ in range(m_step.FIRST_ROUNDS if previous is None else m_step.ROUNDS):
            gradient, curvature = m_step.score_moments(items, counts, p)
            step = m_step.damped_step((nodes * gradient).sum(0), (nodes.square() * curvature).sum(0), reach)
            p = m_step.rescaled(items, layout, counts, m_step.tilted(items, p, nodes * step))
        return Profiles(weight, p.log())

    def start(self, source: Source, spec: ModelSpec) -> FitBatch:
        """Rows are placed on the trait by their first principal component."""
        probe, layout = probe_of(source), Layout([spec], source.device)
        answered = self.items.membership.T @ probe.indicators
        scores = self.items.membership.T @ (probe.indicators * self.items.position[:, None])
        centred = scores - answered * ((scores @ probe.weight) / (answered @ probe.weight).clamp_min(1e-300))[:, None]
        z = centred / (centred.square() @ probe.weight).sqrt().clamp_min(1e-300)[:, None]
        values, axes = torch.linalg.eigh((z * probe.weight) @ z.T)
        axis = axes[:, -1] * torch.where(axes[:, -1].sum() < 0, -1.0, 1.0)  # most items rise with the trait
        trait, nodes = axis @ z / values[-1].sqrt(), layout.tensor(NODES)[:, None]
        r = (layout.tensor(np.log(NODE_WEIGHTS))[:, None] - (trait - nodes).square()).softmax(0)
        r = r * probe.weight * source.n
        return FitBatch.start(
            layout, Counts(r.sum(1), r @ probe.indicators.T + 1e-3 * r.sum(1)[:, None] * probe.shares)
        )
