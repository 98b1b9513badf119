"""One rank's input rows and weights, in their own units, in blocks of a chosen size."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import as_numbers, as_rows, as_table, as_tensor
from torchgmm.data.codes import Codes, blanked
from torchgmm.data.devices import CPU, Block, block_rows, copy_budget, moved
from torchgmm.data.frames import Names, as_pandas, column_keys
from torchgmm.data.loaders import has_fixed_length, in_dataset_order
from torchgmm.data.streams import batch_items, is_stream

Encode = Callable[[Any], Any]  # turns the text of a table or of a batch into numbers

_PRIME = 2**31 - 1
_CERTAINTY = 1e5  # the odds against a shuffle of batches going unnoticed


def _weights(values: Any, rows: int) -> Tensor:
    weight = as_tensor(as_numbers(values, "sample_weight")).detach().double()
    if weight.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"sample_weight has shape {tuple(weight.shape)} for {rows} rows. Give one weight to each row.")
    return weight.reshape(rows)


def _checksum(x: Tensor, start: int) -> Tensor:
    """A number that depends on the rows and their places, and adds up to the same however they are batched."""
    keys = x.double().nan_to_num().view(torch.int64).sum(1) % _PRIME
    return (keys * torch.arange(start + 1, start + 1 + len(x), device=x.device)).sum()


def _within(x: Tensor, weight: Tensor | None, centre: Tensor, radius: Tensor) -> Block:
    """Give weight 0 to rows with a cell beyond `radius`, and replace that cell, whose square could overflow."""
    centre = centre.to(x.device)
    wild = (x - centre).abs() > radius.to(x.device)
    kept = wild.any(1).logical_not_().double()
    return torch.where(wild, centre.to(x.dtype), x), kept if weight is None else weight * kept


class Reader(ABC):
    """The input, to be read any number of times. A stream's attributes are known only after its first pass."""

    names: Names
    width: int | None
    length: int | None = None
    dtype: torch.dtype | None = None
    device = CPU  # where the rows are
    reordered = False  # whether two passes have given the rows in different orders
    codes: Codes = ()  # read as NaN
    weighted = False  # whether weights were given
    bounds: tuple[Tensor, Tensor] | None = None  # each column's centre and radius; `blocks` gives a row beyond weight 0

    @property
    @abstractmethod
    def indexed(self) -> "TableReader | None":
        """The rows as a table, unless they are a stream too large to hold."""

    @abstractmethod
    def _blocks(self, rows: int | None, device: torch.device) -> Iterator[Block]: ...

    def confirm_order(self) -> None:  # noqa: B027
        """Read on until `reordered` can be trusted: a few shuffled batches often come in the same order twice."""

    def blocks(self, device: torch.device, rows: int | None = None) -> Iterator[Block]:
        """One pass: non-empty blocks of at most `rows` rows in the input's dtype, with float64 weights. Read only."""
        for x, weight in moved(self._blocks(rows, device), device):
            yield (x, weight) if self.bounds is None else _within(x, weight, *self.bounds)


class TableReader(Reader):
    """Rows that can be indexed: in memory, or mapped from a file."""

    length: int
    width: int

    def __init__(
        self, x: Any, weight: Any = None, names: Names = None, width: int | None = None, codes: Codes = ()
    ) -> None:
        x = as_pandas(x)
        table, self.codes = as_table(x, names, width), codes
        self.table = table.detach() if isinstance(table, Tensor) else table
        self.names = names or column_keys(x)
        self.length, self.width = table.shape
        head = self._rows(self.table[:1])
        self.dtype, self.device = head.dtype, head.device
        self.weights = None if weight is None else _weights(weight, self.length)
        self.weighted = weight is not None

    @property
    def indexed(self) -> "TableReader":
        return self

    def _rows(self, part: Tensor | np.ndarray) -> Tensor:
        return blanked(as_tensor(part), self.codes)

    def _blocks(self, rows: int | None, device: torch.device) -> Iterator[Block]:
        rows = rows or block_rows(self.width, device)
        for start in range(0, self.length, rows):
            part = slice(start, start + rows)
            yield self._rows(self.table[part]), None if self.weights is None else self.weights[part]

    def take(self, positions: np.ndarray) -> Block:
        """The rows at `positions`, and their weights."""
        index = torch.from_numpy(positions)
        table = self.table
        x = self._rows(table.index_select(0, index.to(self.device)) if isinstance(table, Tensor) else table[positions])
        return x, None if self.weights is None else self.weights[index]

    def upload(self, device: torch.device) -> None:
        """Copy the rows to `device` once, so that no later pass has to."""
        table = torch.empty(self.length, self.width, dtype=self.dtype, device=device)
        rows = block_rows(self.width, device)
        for part, (x, _) in zip(table.split(rows), self.blocks(device, rows), strict=False):
            part.copy_(x)
        self.table, self.device, self.codes = table, device, ()


class StreamReader(Reader):
    """A re-iterable of batches. If it is small, its first pass is kept as a table.

    `key` is the index or name of the item of a batch that holds the weights.
    """

    def __init__(
        self,
        x: Any,
        key: Any = None,
        names: Names = None,
        width: int | None = None,
        codes: Codes = (),
        encode: Encode = as_pandas,
    ) -> None:
        if isinstance(x, Iterator):
            raise ValueError(
                "x is a one-shot iterator, but fitting reads the rows many times. "
                "Pass a DataLoader, a list of batches, or an object whose __iter__ starts again."
            )
        if key is not None and (isinstance(key, bool) or not isinstance(key, Integral | str) or key == 0):
            raise ValueError(
                "A stream's weights must travel with its rows, which are the first item of each batch. "
                "Yield (rows, weights) and pass sample_weight=1, the index or key of the weights."
            )
        self.stream, self.names, self.width, self.codes = in_dataset_order(x), names, width, codes
        self.key: Any = key
        self.encode = encode
        self.weighted = key is not None
        self._checksums: dict[str, int] = {}  # of earlier passes
        self._n_batches = 0
        self._may_shuffle = not (isinstance(x, list | tuple) or has_fixed_length(self.stream))
        self._held: TableReader | None = None

    @property
    def indexed(self) -> TableReader | None:
        return self._held

    def _batches(self) -> Iterator[Block]:
        """One pass over the stream's own batches, checking that its length and order are those of earlier passes."""
        seen = count = 0
        checksum: Tensor | int = 0
        for rows, weight in batch_items(self.stream, self.key):
            if hasattr(rows, "shape") and rows.shape[:1] == (0,):
                continue
            if self.width is None:
                self.names = column_keys(rows)
            x = blanked(as_rows(self.encode(rows), self.names, self.width).detach(), self.codes)
            self.width, self.device = x.shape[1], x.device
            dtype = x.dtype if x.is_floating_point() else torch.float64
            self.dtype = torch.promote_types(self.dtype or dtype, dtype)
            if not seen:
                self._compare("first row", int(_checksum(x[:1], 0)))
            if self._may_shuffle and not self.reordered:
                checksum = checksum + _checksum(x, seen)
            seen, count = seen + len(x), count + 1
            if self.length is not None and seen > self.length:
                break
            yield x, None if self.key is None else _weights(weight, len(x))
        if self.length not in (None, seen):
            raise ValueError(
                f"The stream gave {self.length} rows on its first pass and {'more' if seen > self.length else seen} "  # type: ignore[operator]
                "on a later one. It must give the same rows each time it is iterated; or collect them in a tensor."
            )
        self.length, self._n_batches = seen, count
        self._compare("all rows", int(checksum))

    def _compare(self, part: str, checksum: int) -> None:
        self.reordered |= self._checksums.setdefault(part, checksum) != checksum

    def confirm_order(self) -> None:
        orders = math.factorial(min(self._n_batches, 12))
        for _ in range(int(math.log(_CERTAINTY, orders)) if self._may_shuffle and orders > 1 else 0):
            if self.reordered:
                break
            deque(self._batches(), 0)

    def _blocks(self, rows: int | None, device: torch.device) -> Iterator[Block]:
        if self._held is not None:
            return self._held._blocks(rows, device)
        blocks = self._regrouped(rows, device)
        return self._holding(blocks) if self.length is None else blocks

    def _holding(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """The first pass, which keeps the blocks unless they outgrow the memory allowed."""
        kept, size = [], 0
        for block in blocks:
            kept.append(block)
            size += block[0].nbytes
            yield block
            if 2 * size > copy_budget(self.device):
                kept.clear()
                yield from blocks
        if kept:
            self._held = TableReader(*joined(kept), self.names)
            # Only a second reading shows whether the stream keeps its order and its length.
            deque(islice(self._batches(), 1 if has_fixed_length(self.stream) else None), 0)

    def _regrouped(self, rows: int | None, device: torch.device) -> Iterator[Block]:
        """The batches, cut and joined into blocks of `rows` rows."""
        pieces: list[Block] = []
        held = 0
        for x, weight in self._batches():
            rows = rows or block_rows(x.shape[1], device)
            start = 0
            while start < len(x):
                part = slice(start, start + rows - held)
                # Copies, because a stream may fill the same buffer again.
                own = None if weight is None else weight[part].clone()
                pieces.append((x[part].to(self.dtype, copy=True), own))
                start, held = part.stop, held + len(pieces[-1][0])
                if held == rows:
                    yield joined(pieces)
                    pieces, held = [], 0
        if pieces:
            yield joined(pieces)


def joined(blocks: list[Block]) -> Block:
    """Blocks end to end; where only some have weights, the others' rows weigh 1."""
    if len(blocks) == 1:
        return blocks[0]
    rows = torch.cat([x for x, _ in blocks])
    if all(weight is None for _, weight in blocks):
        return rows, None
    return rows, torch.cat([x.new_ones(len(x), dtype=torch.float64) if w is None else w for x, w in blocks])


def open_reader(
    x: Any,
    sample_weight: Any = None,
    names: Names = None,
    width: int | None = None,
    codes: Codes = (),
    encode: Encode = as_pandas,
) -> Reader:
    """The reader for x. A frame's columns are matched to `names`, and the input must have `width` columns."""
    if is_stream(x):
        return StreamReader(x, sample_weight, names, width, codes, encode)
    if isinstance(x, list | tuple) and not x:
        return StreamReader(x, None, names, width)  # no rows, and so no width: it fits beside any other shard
    if isinstance(sample_weight, Integral | str):
        raise ValueError(
            f"sample_weight={sample_weight!r} would name an item of a stream's batches, but x is a table. "
            "Pass an array with one weight for each row."
        )
    return TableReader(encode(x), sample_weight, names, width, codes)
