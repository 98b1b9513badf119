"""The first pass over the input: it checks every cell, and finds n, each column's moments and a random sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import cell_label
from torchgmm.data.devices import Block
from torchgmm.data.frames import Names
from torchgmm.data.ranks import Ranks
from torchgmm.data.reader import Reader, StreamReader
from torchgmm.data.sampling import Pool, Reservoir
from torchgmm.data.weights import WeightSums, check_weights

_PROBE_ROWS = 256
_STREAM_ROWS = 2**40  # the positions set aside for a shard whose length is not yet known


class Moments(NamedTuple):
    """For each column's observed cells: their total weight, their mean, and their sum of squares about it."""

    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    def merged(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows, by the pairwise update that avoids cancellation."""
        weight = self.weight + other.weight
        share = other.weight / np.where(weight > 0, weight, 1)
        step = other.mean - self.mean
        with np.errstate(over="ignore", invalid="ignore"):  # overflow is reported once the pass is over
            squares = self.squares + other.squares + step * (share * self.weight) * step
        return Moments(weight, self.mean + step * share, squares)

    @property
    def variance(self) -> np.ndarray:
        return self.squares / np.where(self.weight > 0, self.weight, 1)


@dataclass(frozen=True)
class Counts:
    """How many rows there are. A row counts if it has a positive weight and something observed."""

    weights: WeightSums  # of the rows that count
    rows: int
    counted_rows: int
    empty_rows: int  # those with nothing observed
    has_nan: bool

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.weights + other.weights,
            self.rows + other.rows,
            self.counted_rows + other.counted_rows,
            self.empty_rows + other.empty_rows,
            self.has_nan or other.has_nan,
        )


class _Part(NamedTuple):
    """The summary of a block of rows, of one rank's blocks, or of all ranks."""

    counts: Counts
    moments: Moments
    extremes: np.ndarray

    def merged(self, other: "_Part") -> "_Part":
        both = np.r_[self.extremes, other.extremes]
        extremes = np.stack([np.fmin.reduce(both), np.fmax.reduce(both)])
        return _Part(self.counts + other.counts, self.moments.merged(other.moments), extremes)


@dataclass
class DataSummary:
    """What is known of the input on all ranks, and the means to read it again. Weights are as they were given."""

    reader: Reader
    ranks: Ranks
    device: torch.device
    width: int
    names: Names
    dtype: torch.dtype
    streamed: bool  # on any rank
    counts: Counts
    moments: Moments
    extremes: np.ndarray  # (2, width) least and greatest, with 0 for missing cells and for rows of no weight
    pool: Pool

    @cached_property
    def probe_rows(self) -> np.ndarray:
        """A small sample. A check on the columns tries it first, and reads all rows only for those that fail on it."""
        return self.pool.probe(_PROBE_ROWS)

    def weighted_sum(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """One pass: Σ weight · function(row) over all ranks, where `function` maps (m, width) to (m,)."""
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        with self.ranks.together():
            for x, weight in self.counted_blocks():
                total += _sums(function(x), weight)
        return self.ranks.total(total)

    def counted_blocks(self) -> Iterator[Block]:
        """A pass over this rank's rows of positive weight."""
        for x, weight in self.reader.blocks(self.device):
            if weight is None or weight.all():
                yield x, weight
            elif weight.any():
                yield x[weight > 0], weight[weight > 0]


def _check_finite(x: Tensor, start: int, names: Names) -> None:
    infinite = x.isinf()
    if infinite.any():
        row, column = infinite.nonzero()[0].tolist()
        raise ValueError(
            f"x has infinity at {cell_label(names, start + row, column)}, so the likelihood is undefined. "
            "Drop such rows, or write the cells as NaN to treat them as missing."
        )


def _sums(rows: Tensor, weight: Tensor | None) -> Tensor:
    return rows.sum(0) if weight is None else weight @ rows


def _extremes(rows: Tensor) -> np.ndarray:
    """(2, d) each column's range. With few columns, that is ten times quicker from rows laid side by side."""
    d, fold = rows.shape[1], 16 if rows.shape[1] < 16 else 1
    wide = torch.cat([rows, rows[:1].expand(-len(rows) % fold, d)]).reshape(-1, fold * d) if fold > 1 else rows
    low, high = torch.stack([wide.amin(0), wide.amax(0)]).cpu().numpy().reshape(2, fold, d)
    return np.stack([low.min(0), high.max(0)])


def _moments(rows: Tensor, weight: Tensor | None, observed: Tensor | None, total: float) -> Moments:
    """Overwrites the float64 `rows`, whose weights sum to `total`. Missing cells are 0 there and in `observed`."""
    cells = rows.new_full(rows.shape[1:], total) if observed is None else _sums(observed, weight)
    divisor = cells.where(cells > 0, 1.0)
    mean = _sums(rows, weight) / divisor
    deviations = rows.sub_(mean) if observed is None else rows.sub_(mean).mul_(observed)
    error = _sums(deviations, weight) / divisor  # what the deviations sum to is the rounding error of the mean
    squares = _sums(deviations.square_(), weight) - cells * error**2
    return Moments(*torch.stack([cells, mean + error, squares.clamp_min(0)]).cpu().numpy())


def _summarise_block(x: Tensor, weight: Tensor | None, weighted: bool) -> tuple[_Part, np.ndarray | None]:
    """A block's summary, and a mask of its rows that count (None for all)."""
    rows, observed, has_nan, empty_rows = x.to(torch.float64, copy=True), None, False, 0
    if not rows.sum().isfinite():
        observed = rows.isnan().logical_not_().double()
        cells = observed.sum(1)
        has_nan, empty_rows = bool((cells < x.shape[1]).any()), int((cells == 0).sum())
        if empty_rows:
            weight = (cells > 0).double() if weight is None else weight * (cells > 0)
        rows.nan_to_num_(0.0, torch.inf, -torch.inf)
    counted = None if weight is None or weight.all() else weight > 0
    if counted is not None:
        rows *= counted[:, None]  # squares could overflow even at weight 0; infinity still shows, as NaN
    weights = WeightSums.of_ones(len(x)) if weight is None else WeightSums.of(weight, weighted)
    counts = Counts(weights, len(x), len(x) if counted is None else int(counted.sum()), empty_rows, has_nan)
    extremes = _extremes(rows)
    part = _Part(counts, _moments(rows, weight, observed, weights.total), extremes)
    return part, None if counted is None else counted.cpu().numpy()


def _check_shards(widths: Sequence[int], names: Sequence[Names]) -> None:
    if len(distinct := sorted(set(widths))) > 1:
        raise ValueError(f"The ranks' shards have {distinct} columns. Give every rank the same columns.")
    if len(set(names) - {None}) > 1:
        raise ValueError("The ranks' shards have different column names. Give all the same columns, in one order.")


def summarise(
    reader: Reader, ranks: Ranks, device: torch.device, seed: int, view: Callable[[Tensor], Tensor] | None = None
) -> DataSummary:
    """Read every row once. The moments, and what counts as an empty row, are those of `view(rows)`."""
    lengths = ranks.collect(reader.length)
    reservoir = Reservoir(reader, seed, sum(_STREAM_ROWS if n is None else n for n in lengths[: ranks.rank]))
    local, start = None, 0
    with ranks.together():
        for x, weight in reader.blocks(device):
            if not x.shape[1]:
                raise ValueError("x is empty: it has no columns. Pass at least one numeric column.")
            if weight is not None:
                check_weights(weight, start)
            part, counted = _summarise_block(x if view is None else view(x), weight, reader.weighted)
            if view is not None or not np.isfinite(part.moments.squares).all():
                _check_finite(x, start, reader.names)
            reservoir.add(x, weight, counted, start)
            local, start = part if local is None else local.merged(part), start + len(x)
    shards = [shard for shard in ranks.collect((local, reader.width, reader.names, reader.dtype)) if shard[0]]
    if not shards:
        raise ValueError("x is empty: it has no rows. Check the file or the filter that it came from.")
    parts, widths, names, dtypes = zip(*shards, strict=True)
    _check_shards(widths, names)
    counts, moments, extremes = reduce(_Part.merged, parts)
    if not counts.counted_rows:
        all_empty = counts.empty_rows == counts.rows
        cause = "Every cell of x is missing" if all_empty else "Every row with values has zero weight"
        raise ValueError(f"{cause}, so there is nothing to fit. Pass rows with values and positive weights.")
    width, named, dtype = widths[0], next(filter(None, names), None), reduce(torch.promote_types, dtypes)
    streamed, pool = any(ranks.collect(isinstance(reader, StreamReader))), reservoir.pool(ranks, width)
    return DataSummary(reader, ranks, device, width, named, dtype, streamed, counts, moments, extremes, pool)
