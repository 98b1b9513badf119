"""Finding piles: point masses in continuous columns, such as the zeros of a zero-inflated amount.

A Gaussian would collapse on one. So "is at the pile" becomes a discrete column (an `Item`), and only the other values
are modelled as continuous.
"""

import numpy as np

from torchgmm.data.items import PILE, Item
from torchgmm.data.levels import FEW_VALUES
from torchgmm.data.summary import DataSummary

_ROWS, _ROWS_OF_ONE_COLUMN = 4096, 2**17  # in the sample that is examined
_LEAST_ROWS = 15  # a smaller pile seldom pays for a cluster of its own
_LEAST_SHARES = 0.02, 0.05  # of the rows: at an end of the range, and inside it
_OVER_HEAPS = 3  # times the rows at any other value, for a pile inside the range: round numbers heap up too
_NEIGHBOURS = 3  # distinct values on each side
_TOWER = 8  # a pile has this many times the rows of any neighbour; counts and rounded values rise more gently
_WHOLE_ROWS = 0.9  # share of the rows on any pile that are on all, from which the piles are one
_MOST_PILES = 10  # more are the zeros of pixels or of a network's activations, which stay plain numbers
_RUN_UP = 10  # values beside a limit
_GAP = 6  # times their spacing, which the gap to a limit exceeds by chance about once in a hundred times


def _towers(counts: np.ndarray, place: int, least: float = 0.0) -> bool:
    beside = np.r_[counts[:place][-_NEIGHBOURS:], counts[place + 1 :][:_NEIGHBOURS]]
    high = counts[place] >= max(least, _TOWER * beside.max())
    return bool(high and counts.sum() - counts[place] >= _LEAST_ROWS)


def _is_limit(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the first value is a pile that the others run up to, in fine steps."""
    gap, run = abs(values[1] - values[0]), abs(values[_RUN_UP] - values[1])
    spread = float(np.cov(values[1:], aweights=counts[1:], ddof=0)) ** 0.5
    return _towers(counts, 0) and gap <= _GAP * run / (_RUN_UP - 1) and run < spread / 2


def _piles(column: int, values: np.ndarray, weight: np.ndarray, only_continuous: bool, alone: bool) -> list[Item]:
    observed = ~np.isnan(values)
    distinct, places = np.unique(values[observed], return_inverse=True)
    if len(distinct) <= FEW_VALUES:
        return []
    counts = np.bincount(places, weight[observed])
    ends = [(side, distinct[::-side], counts[::-side]) for side in (-1, 1)] if only_continuous else []
    if limits := [Item(column, PILE, (float(own[0]),), side) for side, own, rows in ends if _is_limit(own, rows)]:
        return limits
    # With no other column, nothing could say which cluster a row on the pile is in.
    top = int(counts.argmax())
    inside = 0 < top < len(counts) - 1
    least = max(_LEAST_ROWS, _LEAST_SHARES[inside] * counts.sum(), inside * _OVER_HEAPS * np.delete(counts, top).max())
    return [Item(column, PILE, (float(distinct[top]),))] if not alone and _towers(counts, top, least) else []


def find_piles(summary: DataSummary, columns: np.ndarray, d: int, n_items: int, weight_type: str) -> list[Item]:
    """In these `columns`, of d continuous ones. The sample that decides is the same on all ranks."""
    x, given = summary.pool.draw(_ROWS_OF_ONE_COLUMN if d == 1 else _ROWS)
    rows = x.cpu().double().numpy()[:, columns]
    counted = given is not None and summary.counts.weights.type(weight_type) == "frequency"
    weight = given.cpu().numpy() if given is not None and counted else np.ones(len(rows))
    tied = np.flatnonzero((np.diff(np.sort(rows, axis=0), axis=0) == 0).any(0) | counted)
    piles = [pile for c in tied for pile in _piles(int(columns[c]), rows[:, c], weight, d == 1, d + n_items == 1)]
    if len(piles) > _MOST_PILES:
        return []
    if len(piles) == d > 1:
        on_pile = rows == [pile.levels[0] for pile in piles]
        if weight @ on_pile.all(1) >= _WHOLE_ROWS * weight @ on_pile.any(1):
            return []  # one row that repeats is a cluster of its own, under a floor
    return piles
