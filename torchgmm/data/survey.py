"""The first pass: checks every cell, and finds n, each column's moments and the sample."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import cell_label
from torchgmm.data.codes import ORDINARY
from torchgmm.data.devices import Block
from torchgmm.data.frames import Names
from torchgmm.data.ranks import Ranks
from torchgmm.data.reader import Reader, Stream
from torchgmm.data.sampling import Pool, Reservoir
from torchgmm.data.suspects import refuse_codes
from torchgmm.data.weights import WeightSums, check_weights

_STREAM_ROWS = 2**40  # the positions set aside for a shard whose length is not yet known


class Moments(NamedTuple):
    """Per column, over observed cells: their weight, mean and sum of squares."""

    mass: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    def merged(self, other: "Moments") -> "Moments":
        mass = self.mass + other.mass
        share = other.mass / np.where(mass > 0, mass, 1)
        step = other.mean - self.mean
        with np.errstate(over="ignore", invalid="ignore"):  # overflow is reported once the pass is over
            squares = self.squares + other.squares + step * (share * self.mass) * step
        return Moments(mass, self.mean + step * share, squares)

    @property
    def variance(self) -> np.ndarray:
        return self.squares / np.where(self.mass > 0, self.mass, 1)


@dataclass
class Tally:
    """What one rank saw, or all of them together."""

    weights: WeightSums = field(default_factory=WeightSums)  # of the rows that count, as they were given
    rows: int = 0
    counted_rows: int = 0  # those with a positive weight and something observed
    empty_rows: int = 0  # those with nothing observed
    has_nan: bool = False
    moments: Moments | None = None
    extremes: np.ndarray | None = None  # (2, d) least and greatest, of those blocks that could hold a no-data code

    def add(self, other: "Tally") -> "Tally":
        for name in ("weights", "rows", "counted_rows", "empty_rows"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.has_nan |= other.has_nan
        if other.moments is not None:
            self.moments = other.moments if self.moments is None else self.moments.merged(other.moments)
        if other.extremes is not None:
            both = other.extremes if self.extremes is None else np.r_[self.extremes, other.extremes]
            self.extremes = np.stack([both.min(0), both.max(0)])
        return self


@dataclass
class Survey:
    """The input over all ranks, and the means to read it again."""

    reader: Reader
    ranks: Ranks
    device: torch.device
    width: int
    names: Names
    dtype: torch.dtype
    streamed: bool  # on any rank
    tally: Tally
    moments: Moments
    pool: Pool

    @property
    def n(self) -> float:
        """The total of the weights as they are read."""
        return self.tally.weights.total * self.reader.weight_scale

    @cached_property
    def glance(self) -> np.ndarray:
        """A few rows that count, in float64. They clear most columns of suspicion, and convict none."""
        return self.pool.spaced(max(192, 2 * self.width))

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


def _sums(rows: Tensor, weight: Tensor | None) -> np.ndarray:
    return (rows.sum(0) if weight is None else weight @ rows).cpu().numpy()


def _extremes(rows: Tensor) -> np.ndarray | None:
    """(2, d), or None if all cells are too small to be codes, which is much quicker to find."""
    low, high = torch.stack(rows.aminmax()).tolist()
    if ORDINARY[0] < low and high < ORDINARY[1]:
        return None
    return torch.stack([rows.amin(0), rows.amax(0)]).double().cpu().numpy()


@np.errstate(over="ignore", invalid="ignore")  # `survey` reports infinity and overflow
def _tally(x: Tensor, weight: Tensor | None, weighted: bool, doubt_codes: bool) -> tuple[Tally, np.ndarray | None]:
    """A block's tally, and which of its rows count (None for all)."""
    rows, observed, tally = x.double(), None, Tally(rows=len(x))  # `rows` may be the input itself
    first = _sums(rows, weight)
    # A product may skip the rows of weight 0.
    if not np.isfinite(first).all() or (weight is not None and not rows.sum().isfinite()):
        observed = rows.isnan().logical_not_().double()
        cells = observed.sum(1)
        tally.has_nan, tally.empty_rows = bool((cells < x.shape[1]).any()), int((cells == 0).sum())
        if tally.empty_rows:
            weight = (cells > 0).double() if weight is None else weight * (cells > 0)
        rows = rows.nan_to_num(0.0, torch.inf, -torch.inf)
        first = _sums(rows, weight)
    counted = None if weight is None or weight.all() else weight > 0
    if counted is not None:
        rows = rows * counted[:, None]  # their squares could overflow; infinity still shows, as NaN
    if doubt_codes:
        tally.extremes = _extremes(rows)
    tally.weights = WeightSums.of_ones(len(x)) if weight is None else WeightSums.of(weight, weighted)
    tally.counted_rows = len(x) if counted is None else int(counted.sum())
    mass = np.full(x.shape[1], tally.weights.total) if observed is None else _sums(observed, weight)
    divisor = np.where(mass > 0, mass, 1.0)
    mean = first / divisor
    centre = torch.from_numpy(mean).to(x.device)
    rows = rows - centre if rows is x else rows.sub_(centre)
    if observed is not None:
        rows.mul_(observed)
    error = _sums(rows, weight) / divisor  # what the deviations sum to is the rounding error of the mean
    tally.moments = Moments(mass, mean + error, np.maximum(_sums(rows.square_(), weight) - mass * error**2, 0))
    return tally, None if counted is None else counted.cpu().numpy()


def _check_shards(shapes: list[tuple[int | None, Names]]) -> None:
    if len({width for width, _ in shapes}) > 1:
        widths = sorted({width or 0 for width, _ in shapes})
        raise ValueError(f"The ranks' shards have {widths} columns. Give every rank the same columns.")
    if len({names for _, names in shapes} - {None}) > 1:
        raise ValueError("The ranks' shards have different column names. Give all the same columns, in one order.")


def survey(
    reader: Reader,
    ranks: Ranks,
    device: torch.device,
    seed: int,
    view: Callable[[Tensor], Tensor] | None = None,
    doubt_codes: bool = False,
) -> Survey:
    """Read every row once. The moments, and what counts as an empty row, are those of `view(rows)`.

    With `doubt_codes`, a value that seems to be a no-data code is an error.
    """
    lengths = ranks.collect(reader.length)
    reservoir = Reservoir(reader, seed, sum(_STREAM_ROWS if n is None else n for n in lengths[: ranks.rank]))
    local = Tally()
    with ranks.together():
        for x, weight in reader.blocks(device):
            if not x.shape[1]:
                raise ValueError("x is empty: it has no columns. Pass at least one numeric column.")
            if weight is not None:
                check_weights(weight, local.rows)
            tally, counted = _tally(x if view is None else view(x), weight, reader.weighted, doubt_codes)
            assert tally.moments is not None
            if view is not None or not np.isfinite(tally.moments.squares).all():
                _check_finite(x, local.rows, reader.names)
            reservoir.add(x, weight, counted, local.rows)
            local.add(tally)
    shards = [shard for shard in ranks.collect((local, reader.width, reader.names, reader.dtype)) if shard[0].rows]
    if not shards:
        raise ValueError("x is empty: it has no rows. Check the file or the filter that it came from.")
    _check_shards([shard[1:3] for shard in shards])
    total = reduce(Tally.add, [shard[0] for shard in shards], Tally())
    if not total.counted_rows:
        cause = (
            "Every cell of x is missing" if total.empty_rows == total.rows else "Every row with values has zero weight"
        )
        raise ValueError(f"{cause}, so there is nothing to fit. Pass rows with values and positive weights.")
    width, names = shards[0][1], next((shard[2] for shard in shards if shard[2]), None)
    assert total.moments is not None and width is not None
    dtype = reduce(torch.promote_types, [shard[3] for shard in shards if shard[3]])
    streamed = any(ranks.collect(isinstance(reader, Stream)))
    pool = reservoir.pool(ranks, width)
    found = Survey(reader, ranks, device, width, names, dtype, streamed, total, total.moments, pool)
    refuse_codes(found)
    if not np.isfinite(total.moments.squares.sum()):
        raise ValueError("x has values too large to square in float64. Correct them, or divide x by a constant.")
    return found
