"""Each class's probabilities of the levels (C, L), from its expected counts of them."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.data.items import Items

LEAST_PROBABILITY = 1e-12  # of a level that a class has never shown, so that a new row with it still has a class
FIRST_ROUNDS, ROUNDS = 6, 2  # of conditional maximisation for ordinal items, from nothing and from the last fit
_TINY = 1e-100


def nominal(items: Items, counts: Tensor) -> Tensor:
    """Log shares of the counts. A class with no answer to an item gets equal ones."""
    return items.normalised(counts.clamp_min(_TINY)).clamp_min_(LEAST_PROBABILITY).log_()


def score_moments(items: Items, counts: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """(C, J) the gradient of the log-likelihood in a slope on the levels' positions, and its curvature."""
    n, position = counts @ items.membership, items.position
    mean, square = (p * position) @ items.membership, (p * position.square()) @ items.membership
    return (counts * position) @ items.membership - n * mean, n * (square - mean.square()).clamp_min_(1e-9)


def damped_step(gradient: Tensor, curvature: Tensor, reach: Tensor) -> Tensor:
    """Newton's step, shortened so that it cannot overshoot.

    Tilting a distribution by t changes the variance of a score whose range is `reach` by at most exp(reach |t|).
    """
    return (gradient.abs() * reach / curvature.clamp_min(_TINY)).log1p_().div_(reach).copysign_(gradient)


def tilted(items: Items, p: Tensor, slopes: Tensor) -> Tensor:
    """p times exp(slope × position), for `slopes` (C, J)."""
    return items.normalised(slopes.index_select(1, items.index).mul_(items.position).exp_().mul_(p))


def rescaled(items: Items, layout: Layout, counts: Tensor, p: Tensor) -> Tensor:
    """One step of proportional fitting in the intercepts, which a fit's classes share."""
    observed, expected = layout.pool(torch.stack([counts, p * items.item_sums(counts)], 1)).unbind(1)
    return items.normalised(p * (observed / expected).clamp_min_(_TINY)).clamp_min_(_TINY)


def _ordinal(items: Items, layout: Layout, counts: Tensor, previous: Tensor | None) -> Tensor:
    """P(position c | class k) ∝ exp(α_c + β_k c). No round lowers the likelihood."""
    counts = counts.clamp_min(_TINY)
    p = items.normalised(layout.pool(counts)) if previous is None else previous.exp()
    reach = items.tensor(np.maximum(items.sizes - 1.0, 1))
    for _ in range(FIRST_ROUNDS if previous is None else ROUNDS):
        p = tilted(items, p, damped_step(*score_moments(items, counts, p), reach))
        p = rescaled(items, layout, counts, p)
    return p.log_()


def log_probabilities(items: Items, layout: Layout, counts: Tensor, previous: Tensor | None) -> Tensor:
    if not items.ordinal.any():
        return nominal(items, counts)
    ordinal = _ordinal(items, layout, counts, previous)
    if items.ordinal.all():
        return ordinal
    return ordinal.where(items.tensor(items.ordinal[items.owner]), nominal(items, counts))
