"""Any input as repeatable passes over chunks in working coordinates."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.memory import buffer
from torchgmm.data.arrays import as_tensor
from torchgmm.data.devices import CPU, Block, block_rows
from torchgmm.data.ranks import Ranks
from torchgmm.data.reader import Reader
from torchgmm.data.sampling import Pool, sample_limit
from torchgmm.data.transform import Transform


class Chunk(NamedTuple):
    """Contiguous working rows (m, d), their weights, and the first one's place among this rank's rows. Read only."""

    x: Tensor
    weight: Tensor | None
    start: int


@dataclass(eq=False, repr=False)
class Source:
    """The rows to fit. A rank is one process of a distributed fit; counts are over all ranks, except `local_rows`."""

    reader: Reader
    ranks: Ranks
    pool: Pool
    transform: Transform
    device: torch.device
    dtype: torch.dtype  # float32 where the input has no more precision than that
    n: float  # total weight; a row with nothing observed weighs 0
    weight_type: str | None  # "frequency", "sampling" (scaled to sum to Kish's effective n), or None without weights
    weight_scale: float  # from the weights as they were given to those of the chunks, which sum to n
    whole_weights: bool  # whether those given are whole numbers
    n_rows: int
    variance: Tensor  # (d,) float64, in working coordinates; a sample keeps that of all rows
    log_offset: float  # weighted sum of transform.log_offset
    has_missing: bool
    empty_rows: int  # those with nothing observed
    keeps_copy: bool  # of this rank's working rows, on the device
    streamed: bool  # on any rank
    may_be_wild: bool = False  # whether a few rows may have huge cells; `wild.bulk_of` then finds out
    left_out: dict[str, str] = field(default_factory=dict)  # the reason for each column that is not used
    notes: list[str] = field(default_factory=list)  # what a summary should say about the rows
    cache: dict[Any, Any] = field(default_factory=dict, init=False)  # for anything derived from the rows
    _copies: dict[torch.dtype, Block] = field(default_factory=dict, init=False)
    _samples: dict[int, "Source"] = field(default_factory=dict, init=False)

    @property
    def d(self) -> int:
        return self.transform.d

    @property
    def local_rows(self) -> int:
        return self.reader.length or 0

    @property
    def resident(self) -> bool:
        """Whether all rows are on this rank, and chunks are slices of a working copy."""
        return self.keeps_copy and self.ranks.size == 1

    @property
    def sample_limit(self) -> int:
        return sample_limit(self.transform.width)

    def total(self, t: Tensor) -> Tensor:
        """The sum over ranks."""
        return self.ranks.total(t)

    def gather(self, t: Tensor) -> Tensor:
        """Small tensors from all ranks, joined along their first axis."""
        return self.ranks.gather(t)

    def reordered(self) -> bool:
        """Whether, on some rank, the passes so far have differed in their order."""
        return self.streamed and any(self.ranks.collect(self.reader.reordered))

    def check_order(self) -> None:
        """Refuse a stream that shuffles its rows. Call it after a pass that has matched labels to rows by position."""
        with self.ranks.together() if self.streamed else nullcontext():
            self.reader.confirm_order()
        if self.reordered():
            raise ValueError(
                "The stream changes its order from pass to pass, so labels cannot be matched to its rows. "
                "Turn its shuffling off."
            )

    def home(self, x: Any) -> torch.device:
        """The device that the input `x` came from, to which results return."""
        if isinstance(x, Tensor):
            return x.device
        return CPU if self.reader.indexed is self.reader else self.reader.device

    def labelled(self, x: Any, predict: Callable[[Any], Any], k: int) -> tuple[Any, list[float]]:
        """This rank's labels for the input `x`, and each cluster's weight on all ranks: an int where it is a count."""
        table = self.reader.indexed
        if table is not None:
            labels, weight = predict(x if table is self.reader else [table.table]), table.weights
            if self.empty_rows:
                weight = torch.cat([self._counted(*block) for block in table.blocks(CPU)])
            codes = as_tensor(labels)
            sizes = codes.bincount(minlength=k) if weight is None else codes.cpu().bincount(weight.cpu(), k)
        else:
            # Labels and weights come from one pass, since the next may have another order.
            labels, sizes, start = (
                np.empty(self.local_rows, np.int64),
                torch.zeros(k, dtype=torch.float64, device=CPU),
                0,
            )
            for rows, weight in self.reader.blocks(CPU):
                labels[start : start + len(rows)] = own = predict([rows])
                weight = self._counted(rows, weight) if self.empty_rows else weight
                sizes, start = sizes + torch.from_numpy(own).bincount(weight, k), start + len(rows)
        total = self.total(sizes.cpu().double() * self.weight_scale).tolist()
        return labels, [
            round(size) for size in total
        ] if self.whole_weights and self.weight_type != "sampling" else total

    def _counted(self, rows: Tensor, weight: Tensor | None) -> Tensor:
        """The weights of input rows on the CPU, with 0 for a row that has nothing observed."""
        observed = ~self.transform.to(CPU).select(rows).isnan().all(1)
        return observed.double() if weight is None else weight * observed

    def chunks(self, rows: int, dtype: torch.dtype) -> Iterator[Chunk]:
        """One pass, at most `rows` rows at a time. With streamed shards, every rank must finish the pass."""
        # Only a stream can fail after its first pass.
        with self.ranks.together() if self.streamed else nullcontext():
            start = 0
            for x, weight in [self._copy(dtype)] if self.keeps_copy else self._working(dtype, rows):
                for first in range(0, len(x), rows):
                    part = slice(first, first + rows)
                    yield Chunk(x[part], None if weight is None else weight[part], start + first)
                start += len(x)

    def rows(self) -> Chunk:
        """All rows of a resident source, in float64."""
        assert self.resident
        return Chunk(*self._copy(torch.float64), 0)

    def row_weights(self) -> Tensor:
        """(local_rows,) in float64."""
        chunks = self.chunks(2**16, torch.float64)
        return torch.cat([x.new_ones(len(x)) if weight is None else weight for x, weight, _ in chunks])

    def input_rows(self) -> Tensor:
        """All rows of a resident source as they were given, with every input column."""
        return torch.cat([rows for rows, _ in self.reader.blocks(self.device)])

    def sample(self, rows: int) -> "Source":
        """A seeded, uniform sample of rows of positive weight: the same on all ranks, and within any larger one."""
        if self.resident and self.n_rows <= rows:
            return self
        rows = min(rows, self.sample_limit, len(self.pool.keys))
        if rows not in self._samples:
            pool = self.pool.narrowed(rows)
            x, weight = pool.table.table, pool.table.weights
            assert isinstance(x, Tensor)
            self._samples[rows] = replace(
                self,
                reader=pool.table,
                ranks=Ranks(),
                pool=pool,
                n=float(rows if weight is None else weight.sum()) * self.weight_scale,
                n_rows=rows,
                log_offset=0.0,
                has_missing=self.has_missing and bool(self.transform.to(x.device).select(x).isnan().any()),
                empty_rows=0,
                keeps_copy=True,
                streamed=False,
            )
        return self._samples[rows]

    def _working(self, dtype: torch.dtype, multiple: int = 1) -> Iterator[Block]:
        """One pass over the input, in working coordinates. Blocks but the last have a multiple of `multiple` rows."""
        rows = multiple * max(1, block_rows(self.transform.width, self.device) // multiple)
        for raw, weight in self.reader.blocks(self.device, rows):
            x = self.transform.apply(raw, dtype)
            if self.weight_scale != 1:  # a shard without weights may lie beside shards that have them
                weight = self.weight_scale * (x.new_ones(len(x), dtype=torch.float64) if weight is None else weight)
            if self.empty_rows:
                observed = ~x.isnan().all(1)
                weight = observed if weight is None else weight * observed
            yield x, None if weight is None else weight.to(dtype).contiguous()

    def _copy(self, dtype: torch.dtype) -> Block:
        """All of this rank's working rows, made once for each dtype."""
        if dtype in self._copies:
            return self._copies[dtype]
        if self.streamed and dtype != torch.float64:
            # A stream is copied once, so that a shuffled one has the same order in both precisions.
            x, weight = self._copy(torch.float64)
            x, weight = x.to(dtype), None if weight is None else weight.to(dtype)
        else:
            x, weight, start = buffer((self.local_rows, self.d), dtype, self.device), None, 0
            for block, block_weight in self._working(dtype):
                x[start : start + len(block)] = block
                if block_weight is not None:
                    weight = x.new_empty(len(x)) if weight is None else weight
                    weight[start : start + len(block)] = block_weight
                start += len(block)
        self._copies[dtype] = x, weight
        return x, weight
