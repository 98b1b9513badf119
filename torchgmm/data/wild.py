"""Wild cells: a column's usual spread in spite of them, and the rows that cannot be fitted beside the others."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import cell_label
from torchgmm.data.survey import Survey, survey

_ROWS = 64
_ROOM = 1e3  # usual spreads that a standard deviation may well span, as that of far-apart clusters does
_DROWNING = 1e11  # usual spreads in a standard deviation, beside which the other values are lost in rounding
_LARGE = 1e6  # and no nearer value is wild: among probabilities of 1e-20, the few near 1 are what matters
_FEW_ROWS, _FEW_SHARE = 3, 0.01  # more such rows than either are part of the distribution, and no accident


def _median(values: np.ndarray) -> np.ndarray:
    """Per column, of the cells that are not NaN; NaN where there are fewer than two."""
    count = (values == values).sum(0)
    middle = np.take_along_axis(np.sort(values, 0), (np.maximum(count - 1, 0) // 2)[None], 0)[0]  # NaN sorts last
    return np.where(count > 1, middle, np.nan)


def usual_spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and the median distance from it of the values that differ.

    A column in which hardly any differ borrows the widest of the others' spreads; infinity if there is none.
    """
    centre = np.nan_to_num(_median(rows))
    distance = np.abs(rows - centre)
    spread = _median(np.where(distance > 0, distance, np.nan))
    return centre, np.nan_to_num(np.where(np.isnan(spread), np.fmax.reduce(spread), spread), nan=np.inf)


def tame_deviation(variance: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Standard deviations, held to what the usual spreads could explain."""
    return np.minimum(np.sqrt(variance), _ROOM * spread)


def _wild_rows(found: Survey, centre: Tensor, reach: Tensor) -> tuple[int, str]:
    """One pass: how many rows of positive weight have a cell out of reach, and the first such cell in words."""
    count, first, start = 0, "", 0
    with found.ranks.together():
        for x, weight in found.reader.blocks(found.device):
            wild = (x - centre).abs() > reach
            wild = wild if weight is None else wild & (weight[:, None] > 0)
            if not first and wild.any():
                row, column = wild.nonzero()[0].tolist()
                first = f"{float(x[row, column]):.3g} at {cell_label(found.names, start + row, column)}"
                first += f" of rank {found.ranks.rank}" if found.ranks.size > 1 else ""
            count, start = count + int(wild.any(1).sum()), start + len(x)
    counts, firsts = zip(*found.ranks.collect((count, first)), strict=True)
    return sum(counts), next(filter(None, firsts), "")


def without_wild_rows(found: Survey, seed: int) -> Survey:
    """`found`, unless a few cells would drown their columns. Then their rows weigh nothing, and a note says so."""
    centre, spread = usual_spread(found.pool.spaced(_ROWS))
    if not (drowned := np.sqrt(found.moments.variance) > _DROWNING * spread).any():
        return found
    limit = np.where(drowned, np.maximum(_DROWNING * spread, _LARGE), np.inf)
    middle, reach = (torch.from_numpy(part).to(found.device) for part in (centre, limit))
    count, first = _wild_rows(found, middle, reach)
    rows = found.tally.counted_rows
    if not 0 < count <= min(max(_FEW_ROWS, _FEW_SHARE * rows), rows / 4):
        return found
    found.reader.bounds = middle, reach
    found.reader.notes = [
        *found.reader.notes,
        f"The fit leaves out {f'{count:,} rows' if count > 1 else 'a row'} with a value so large that the rest of its "
        f"column would be lost in rounding: {first}{', for one' if count > 1 else ''}. Correct it, or if it marks a "
        "missing cell, pass it as missing=.",
    ]
    return survey(found.reader, found.ranks, found.device, seed)
