"""Finding piles: point masses in continuous columns, such as the zeros of a zero-inflated amount.

A Gaussian would collapse on one. So "is at the pile" becomes a discrete column (an `Item`), and only the other values
are modelled as continuous.
"""

import numpy as np

from torchgmm.data.items import PILE, Item
from torchgmm.data.levels import FEW_VALUES
from torchgmm.data.summary import DataSummary

_ROWS = 4096  # in the sample that is examined
_LEAST_ROWS, _LEAST_SHARE = 15, 0.02  # a smaller pile seldom pays for a cluster of its own
_NEIGHBOURS = 3  # distinct values on each side
_TOWER = 8  # a pile has this many times the rows of any neighbour; counts and rounded values rise more gently


def _pile(values: np.ndarray, weight: np.ndarray) -> float | None:
    """The commonest value, if it is a pile."""
    observed = ~np.isnan(values)
    distinct, places = np.unique(values[observed], return_inverse=True)
    if len(distinct) <= FEW_VALUES:
        return None
    counts = np.bincount(places, weight[observed])
    top = int(counts.argmax())
    beside = np.r_[counts[:top][-_NEIGHBOURS:], counts[top + 1 :][:_NEIGHBOURS]]
    high = counts[top] >= max(_LEAST_ROWS, _LEAST_SHARE * counts.sum(), _TOWER * beside.max())
    return float(distinct[top]) if high and counts.sum() - counts[top] >= _LEAST_ROWS else None


def find_piles(summary: DataSummary, columns: np.ndarray, weight_type: str) -> list[Item]:
    """At most one in each of the continuous `columns`. The sample that decides is the same on all ranks."""
    x, given = summary.pool.draw(_ROWS)
    rows = x.cpu().double().numpy()[:, columns]
    counted = given is not None and summary.counts.weights.type(weight_type) == "frequency"
    weight = given.cpu().numpy() if given is not None and counted else np.ones(len(rows))
    tied = (np.diff(np.sort(rows, axis=0), axis=0) == 0).any(0) | counted
    found = {int(columns[place]): _pile(rows[:, place], weight) for place in np.flatnonzero(tied)}
    return [Item(column, PILE, (value,)) for column, value in found.items() if value is not None]
