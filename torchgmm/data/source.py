"""Any input as repeatable passes over chunks in working coordinates."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.memory import buffer
from torchgmm.data.arrays import as_tensor, column_label, listed
from torchgmm.data.columns import tied_columns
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
    """The rows to fit. Counts and moments are over all ranks, except `local_rows`."""

    reader: Reader
    ranks: Ranks
    pool: Pool
    transform: Transform
    device: torch.device
    dtype: torch.dtype  # float32 where the input has no more precision than that
    n: float  # total weight; a row with nothing observed weighs 0
    weight_type: str | None  # "frequency", "sampling" (scaled to sum to Kish's effective n), or None without weights
    whole_weights: bool  # as they were given
    n_rows: int
    variance: Tensor  # (d,) float64, in working coordinates; a sample keeps that of all rows
    log_offset: float  # weighted sum of transform.log_offset
    has_missing: bool
    empty_rows: int  # those with nothing observed
    keeps_copy: bool  # of this rank's working rows, on the device
    streamed: bool  # on any rank
    raw: bool = False  # the rows are as they came, for a family that is not Gaussian
    left_out: dict[str, str] = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict, init=False)  # for what readers derive from the rows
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

    @property
    def notes(self) -> list[str]:
        """What a summary should say about the rows."""
        notes, transform = [*self.reader.notes], self.transform
        if self.weight_type == "frequency":
            notes.append(
                f"The weights of the {self.n_rows:,} rows are frequencies, so n is their sum, {self.n:,.10g}. "
                'For survey weights, pass weight_type="sampling".'
            )
        elif self.weight_type == "sampling":
            notes.append(
                f"The weights of the {self.n_rows:,} rows are sampling weights, whose total does not matter, so n is "
                f"Kish's effective sample size, {self.n:,.1f}, and the cluster sizes are shares of it. "
                'For counts, pass weight_type="frequency".'
            )
        ties_matter = not self.raw and transform.projection is None
        if ties_matter and len(tied := tied_columns(self.pool, transform.columns.cpu().numpy())):
            names = listed([column_label(transform.names, column) for column in tied])
            notes.append(
                f"Many rows share the same values in {names}, so clusters may follow those ties and not real groups."
            )
        if self.empty_rows:
            notes.append(f"Rows with nothing observed do not count in n: {self.empty_rows:,} of {self.n_rows:,}.")
        return notes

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
        """Call it after a pass that has matched labels to rows."""
        with self.ranks.together() if self.streamed else nullcontext():
            self.reader.confirm_order()
        if self.reordered():
            raise ValueError(
                "The stream changes its order from pass to pass, so labels cannot be matched to its rows. "
                "Turn its shuffling off."
            )

    def home(self, x: Any) -> torch.device:
        """Where the input `x` was, and so where results go. An array that was copied to a GPU is still the CPU's."""
        if isinstance(x, Tensor):
            return x.device
        return CPU if self.reader.indexed is self.reader else self.reader.device

    def labelled(self, x: Any, predict: Callable[[Any], Any], k: int) -> tuple[Any, list[float]]:
        """This rank's labels for the input `x`, and each cluster's weight on all ranks: an int where it is a count."""
        table = self.reader.indexed
        if table is not None:
            labels, weight = predict(x if table is self.reader else [table.table]), table.weights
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
                sizes, start = sizes + torch.from_numpy(own).bincount(weight, k), start + len(rows)
        total = self.total(sizes.cpu().double()).tolist()
        return labels, [
            round(size) for size in total
        ] if self.whole_weights and self.weight_type != "sampling" else total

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

    def sample(self, rows: int) -> "Source":
        """A resident, seeded, uniform sample of the rows that count. It lies within every larger one, on every rank."""
        if self.resident and self.n_rows <= rows:
            return self
        rows = min(rows, self.sample_limit, len(self.pool.keys))
        if rows not in self._samples:
            pool = self.pool.narrowed(rows)
            x, weight = pool.table.table, pool.table.weight
            assert isinstance(x, Tensor)
            self._samples[rows] = replace(
                self,
                reader=pool.table,
                ranks=Ranks(),
                pool=pool,
                n=float(rows if weight is None else weight.sum()),
                n_rows=rows,
                log_offset=0.0,
                has_missing=self.has_missing and bool(x.isnan().any(0)[self.transform.columns.to(x.device)].any()),
                empty_rows=0,
                keeps_copy=True,
                streamed=False,
            )
        return self._samples[rows]

    def _working(self, dtype: torch.dtype, multiple: int = 1) -> Iterator[Block]:
        rows = multiple * max(1, block_rows(self.transform.width, self.device) // multiple)
        for raw, weight in self.reader.blocks(self.device, rows):
            x = self.transform.apply(raw, dtype)
            if self.empty_rows:
                observed = ~x.isnan().all(1)
                weight = observed if weight is None else weight * observed
            yield x, None if weight is None else weight.to(dtype).contiguous()

    def _copy(self, dtype: torch.dtype) -> Block:
        if dtype in self._copies:
            return self._copies[dtype]
        if self.streamed and dtype != torch.float64:
            # A stream is copied once, so that a shuffled one has the same order in both precisions.
            x, weight = self._copy(torch.float64)
            x, weight = x.to(dtype), None if weight is None else weight.to(dtype)
        elif self.reader.indexed is not None and 0 < self.local_rows <= block_rows(self.transform.width, self.device):
            [(x, weight)] = self._working(dtype)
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
