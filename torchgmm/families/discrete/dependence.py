"""Whether the classes make the items independent, pair by pair (bivariate residuals)."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.fit_result import FitResult
from torchgmm.data.arrays import column_label, listed
from torchgmm.data.items import Items
from torchgmm.data.source import Source
from torchgmm.data.typed import TypedTransform
from torchgmm.families.discrete.models import TRAIT
from torchgmm.families.discrete.trait import NODE_WEIGHTS
from torchgmm.families.gaussian import scoring

_ROWS = 20_000  # dependence that so many rows do not show is slight
_MOST_LEVELS = 2000  # in all; the tables of all pairs take their square
_LEVEL = 0.01  # the chance of naming any pair when all are independent
_LEAST_EXPECTED = 1.0  # rows, so that one odd row in a rare cell does not condemn its pair


class PairTables:
    """The observed and the expected two-way tables of all pairs of items, as blocks of two (L, L) matrices."""

    def __init__(self, items: Items, probability: Tensor) -> None:
        """`probability` (K, L) is that of each class, or of each node of a trait."""
        self.items, self.probability = items, probability
        self.observed = probability.new_zeros(len(items.owner), len(items.owner))
        self.both_answered = probability.new_zeros(len(probability), len(items), len(items))

    def add(self, codes: Tensor, posterior: Tensor, weight: Tensor) -> None:
        indicators = self.items.indicators(codes)
        answered = self.items.membership.T @ indicators
        self.observed += (indicators * weight) @ indicators.T
        for total, own in zip(self.both_answered, posterior.T * weight, strict=True):
            total += (answered * own) @ answered.T

    def residuals(self, scale: float = 1.0) -> tuple[np.ndarray, ...]:
        """For each pair: its two items, Pearson's X² over its degrees of freedom, those, and the p-value.

        `scale` turns the weights into numbers of rows.
        """
        items, expected = self.items, torch.zeros_like(self.observed)
        for n, p in zip(self.both_answered, self.probability, strict=True):
            expected += n[items.index][:, items.index] * p * p[:, None]
        cells = (scale * (self.observed - expected)).square() / (scale * expected).clamp_min(_LEAST_EXPECTED)
        columns = np.array([item.column for item in items.listed])
        first, second = np.triu(columns[:, None] != columns).nonzero()  # a column with two limits has two items
        statistic = (items.membership.T @ cells @ items.membership).cpu().numpy()[first, second]
        dof = (items.sizes[first] - 1) * (items.sizes[second] - 1)
        p_value = torch.special.gammaincc(torch.from_numpy(dof / 2), torch.from_numpy(statistic / 2)).numpy()
        return first, second, statistic / dof, dof, p_value


def class_tables(weight: Tensor, log_probability: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the log probabilities (K, L) of the classes, or of a trait's nodes."""
    if log_probability.ndim == 2:
        return weight, log_probability
    return weight.new_tensor(NODE_WEIGHTS), log_probability[0]


def correlated_pairs(source: Source, best: FitResult) -> tuple[list[tuple[int, int]], int]:
    """The pairs of columns that the fit leaves correlated, worst first, and the number of pairs that were tested."""
    transform, p = source.transform, best.parameters
    if p is None or best.log_probability is None or not isinstance(transform, TypedTransform):
        return [], 0
    if not 1 < len(items := transform.items) <= len(items.owner) <= _MOST_LEVELS:
        return [], 0
    sample = source.sample(_ROWS)
    raw, weight = sample.input_rows(), sample.rows().weight
    codes, (prior, log_probability) = transform.codes(raw), class_tables(p.weight, best.log_probability)
    joint = prior.log()
    if p.mean.shape[1]:
        joint = scoring.log_joint(
            p._replace(dof=None), (best.transform or transform.continuous).apply(raw, torch.float64)
        )
    tables = PairTables(items, items.probabilities(log_probability))
    posterior = (joint + (log_probability @ items.indicators(codes)).T).softmax(1)
    tables.add(codes, posterior, torch.ones_like(codes[:, 0]) if weight is None else weight)
    first, second, residual, _, p_value = tables.residuals()
    found = [pair for pair in (-residual).argsort() if p_value[pair] < _LEVEL / len(residual)]
    return [(items.listed[first[pair]].column, items.listed[second[pair]].column) for pair in found], len(residual)


def dependence_notes(source: Source, best: FitResult) -> list[str]:
    found, tested = correlated_pairs(source, best)
    if not found:
        return []
    pairs = listed([" with ".join(column_label(source.transform.names, c) for c in pair) for pair in found[:3]])
    subject = "The trait leaves" if best.spec.model.name == TRAIT else "The clusters leave"
    return [
        f"{subject} {len(found):,} of {tested:,} pairs of discrete columns correlated, most of all {pairs}. "
        "The model takes them to be independent, so some clusters may only stand for that correlation. "
        "Merge or drop columns that say the same."
    ]
