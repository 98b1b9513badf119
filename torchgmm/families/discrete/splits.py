"""Cutting a class in two. Counts do not show how its items vary together, so a sample of rows is asked."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.source import Source
from torchgmm.data.typed import items_of
from torchgmm.families.discrete.m_step import nominal

_ROWS = 2048
_POWER_STEPS = 6  # towards the principal axis; other directions stop after 2, and so differ from each other
_PROBES = 16
_MOST_SHIFT = 0.9  # of a count; EM is slow to revive a level that a class has lost


class Probe(NamedTuple):
    measured: Tensor  # (m, d) the continuous columns, with missing cells at their mean
    indicators: Tensor  # (L, m)
    points: Tensor  # (m, F)
    weight: Tensor  # (m,) with sum 1
    shares: Tensor  # (L,) of each item's answers
    axes: Tensor  # (_PROBES, F) random


def probe_of(source: Source) -> Probe:
    """The same on all ranks."""
    if Probe not in source.cache:
        items, (x, weight, _) = items_of(source), source.sample(_ROWS).rows()
        weight = x.new_ones(len(x)) if weight is None else weight
        indicators, points = items.indicators(x[:, -len(items) :]), source.transform.points(x)
        shares = items.normalised(indicators @ weight + weight.mean() / 2)
        axes = items.tensor(np.random.default_rng(0).normal(size=(_PROBES, points.shape[1])))
        measured = x[:, : -len(items)].nan_to_num()
        source.cache[Probe] = Probe(measured, indicators, points, weight / weight.sum(), shares, axes)
    return source.cache[Probe]


def sides(source: Source, n_k: Tensor, counts: Tensor, direction: Tensor, affinity: Tensor | float = 0.0) -> Tensor:
    """(C, m) for each class, + or - the weight of each probe row that is typical of it, and 0 for the others.

    `affinity` (C, m) is how much likelier the continuous columns are under the class than in the whole table, in nats.
    """
    probe = probe_of(source)
    own = nominal(items_of(source), counts.clamp_min(0) + probe.shares)
    order = ((own - probe.shares.log()) @ probe.indicators + affinity).argsort(dim=1, descending=True, stable=True)
    ranked = probe.weight[order]
    taken = (n_k[:, None] / source.n - ranked.cumsum(1) + ranked).clamp_(min=0).minimum(ranked)
    weight = torch.zeros_like(taken).scatter_(1, order, taken / taken.sum(1, keepdim=True))

    def projected(axes: Tensor) -> Tensor:
        scores = axes @ probe.points.T
        return scores - (scores * weight).sum(1, keepdim=True)

    axes = probe.axes[direction % _PROBES]
    for step in range(_POWER_STEPS):
        turned = torch.nn.functional.normalize((projected(axes) * weight) @ probe.points, dim=1)
        axes = turned if step < 2 else turned.where(direction[:, None] == 0, axes)
    return projected(axes).sign_().mul_(weight)


def halved_counts(source: Source, counts: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
    """Each level's count goes to the two halves as its rows do."""
    indicators = probe_of(source).indicators.T
    shift = _MOST_SHIFT * (side @ indicators) / (side.abs() @ indicators).clamp_min_(1e-300)
    return counts * (1 + shift) / 2, counts * (1 - shift) / 2
