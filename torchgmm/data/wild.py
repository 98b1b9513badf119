"""Wild cells, such as typos. A few huge ones are fitted apart from the bulk of the rows, and absurd ones left out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import cell_label
from torchgmm.data.devices import block_rows
from torchgmm.data.source import Source
from torchgmm.data.summary import DataSummary, Moments, summarise

_PROBE_ROWS = 64
# A robust spread is the unit of the next three.
_DRAGGED = 10  # how far from the median wild cells may drag the mean, if it is to serve as the origin
_PLAUSIBLE = 1e3  # the largest distance that real structure, such as far-apart clusters, would explain
_ABSURD = 1e11  # the distance from the median at which the rest of a column would be lost in rounding
_LARGE = 1e6  # but never at a smaller distance than this: among probabilities of 1e-20, those near 1 are real
_FEW_ROWS, _FEW_SHARE = 3, 0.01  # with more wild rows than both of these, they are part of the distribution


def _median(values: np.ndarray) -> np.ndarray:
    """Per column, of the cells that are not NaN; NaN where there are fewer than two."""
    count = (values == values).sum(0)
    middle = np.take_along_axis(np.sort(values, 0), (np.maximum(count - 1, 0) // 2)[None], 0)[0]  # NaN sorts last
    return np.where(count > 1, middle, np.nan)


def robust_spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and the median absolute deviation of the values that differ from it.

    A column in which hardly any differ borrows the widest of the others' spreads; infinity if there is none.
    """
    centre = np.nan_to_num(_median(rows))
    distance = np.abs(rows - centre)
    spread = _median(np.where(distance > 0, distance, np.nan))
    return centre, np.nan_to_num(np.where(np.isnan(spread), np.fmax.reduce(spread), spread), nan=np.inf)


def capped_deviation(variance: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Standard deviations, capped so that a wild cell cannot take them far beyond the robust spreads."""
    return np.minimum(np.sqrt(variance), _PLAUSIBLE * spread)


def _few(rows: int) -> float:
    return min(max(_FEW_ROWS, _FEW_SHARE * rows), rows / 4)


def _wild_rows(summary: DataSummary, centre: Tensor, radius: Tensor) -> tuple[int, str]:
    """One pass: how many rows of positive weight have a cell beyond `radius`, and the first such cell in words."""
    count, first, start = 0, "", 0
    with summary.ranks.together():
        for x, weight in summary.reader.blocks(summary.device):
            wild = (x - centre).abs() > radius
            wild = wild if weight is None else wild & (weight[:, None] > 0)
            if not first and wild.any():
                row, column = wild.nonzero()[0].tolist()
                first = f"{float(x[row, column]):.3g} at {cell_label(summary.names, start + row, column)}"
                first += f" of rank {summary.ranks.rank}" if summary.ranks.size > 1 else ""
            count, start = count + int(wild.any(1).sum()), start + len(x)
    counts, firsts = zip(*summary.ranks.collect((count, first)), strict=True)
    return sum(counts), next(filter(None, firsts), "")


def without_wild_rows(summary: DataSummary, seed: int) -> tuple[DataSummary, list[str]]:
    """If a few rows have absurd cells, give them weight 0 in all later passes. Returns the new summary, and notes."""
    centre, spread = robust_spread(summary.pool.probe(_PROBE_ROWS))
    if not (affected := np.sqrt(summary.moments.variance) > _ABSURD * spread).any():
        return summary, []
    limit = np.where(affected, np.maximum(_ABSURD * spread, _LARGE), np.inf)
    middle, radius = (torch.from_numpy(part).to(summary.device) for part in (centre, limit))
    count, first = _wild_rows(summary, middle, radius)
    if not 0 < count <= _few(summary.counts.counted_rows):
        return summary, []
    summary.reader.bounds = middle, radius
    note = (
        f"The fit leaves out {f'{count:,} rows' if count > 1 else 'a row'} with a value so large that the rest of its "
        f"column would be lost in rounding: {first}{', for one' if count > 1 else ''}. Correct it, or if it marks a "
        "missing cell, pass it as missing=."
    )
    return summarise(summary.reader, summary.ranks, summary.device, seed), [note]


def bulk_centre(summary: DataSummary, columns: np.ndarray) -> np.ndarray | None:
    """An origin among the ordinary rows, if a few others may have wild cells in these columns; otherwise None."""
    if not len(columns):
        return None
    probe, moments = summary.pool.probe(_PROBE_ROWS)[:, columns], Moments(*(own[columns] for own in summary.moments))
    centre, spread = robust_spread(probe)
    farthest = np.minimum(np.abs(summary.extremes[:, columns] - centre).max(0), np.sqrt(2 * moments.squares))
    if not (farthest > _PLAUSIBLE * spread).any():
        return None
    if (np.abs(probe - centre) > _PLAUSIBLE * spread).any(1).sum() > _few(len(probe)):
        return None
    return np.where(np.abs(moments.mean - centre) > _DRAGGED * spread, centre, moments.mean)


class Bulk(NamedTuple):
    """All rows but the few with a wild cell, by column and in working coordinates."""

    radius: Tensor  # the size beyond which a cell is wild
    reach: Tensor  # the largest size of an ordinary cell
    mean_square: Tensor
    wild_rows: int

    def excludes(self, x: Tensor) -> Tensor:
        """(m,) which of the rows x are wild."""
        return (x.abs() > self.radius).sum(1) > 0  # several times quicker than `any`


def bulk_of(source: Source) -> Bulk | None:
    """None if the input had no sign of wild cells, or these rows have too many. It takes one pass, once."""
    if source.may_be_wild and Bulk not in source.cache:
        centre, spread = robust_spread(source.sample(_PROBE_ROWS).rows().x.cpu().numpy())
        radius = source.variance.new_tensor(np.abs(centre) + _PLAUSIBLE * spread)
        reach, sums = torch.zeros_like(radius), radius.new_zeros(source.d + 1)
        for x, _, _ in source.chunks(block_rows(source.d, source.device), torch.float64):
            sizes = x.abs().nan_to_num_()
            wild = (sizes > radius).any(1, keepdim=True)
            reach = reach.maximum(sizes.masked_fill_(wild, 0.0).amax(0))
            sums += torch.cat([sizes.square_().sum(0), wild.sum(0)])
        sums, reach = source.total(sums), source.gather(reach[None]).amax(0)
        bulk = Bulk(radius, reach, sums[:-1] / source.n_rows, int(sums[-1]))
        source.cache[Bulk] = bulk if bulk.wild_rows <= _few(source.n_rows) else None
    return source.cache.get(Bulk)
