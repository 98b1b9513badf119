"""Nested random samples: each row gets a key from its position and the seed, and a sample is the smallest keys."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.devices import CPU, Block
from torchgmm.data.ranks import Ranks
from torchgmm.data.reader import Reader, TableReader, joined

_STEP, _MIX_1, _MIX_2 = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def sample_limit(width: int) -> int:
    """131,072 rows or 64 MB, but at least 4,096 rows."""
    return max(4096, min(2**17, 2**23 // max(width, 1)))


def _keys(first: int, rows: int) -> np.ndarray:
    """Pseudo-random keys for `rows` consecutive integers, by SplitMix64's rounds. They are one-to-one, so none tie."""
    keys = np.arange(first, first + rows, dtype=np.uint64)
    keys *= _STEP
    for shift, factor in ((30, _MIX_1), (27, _MIX_2)):
        keys ^= keys >> shift
        keys *= factor
    return keys.view(np.int64)


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """Rising indices of the `count` smallest keys."""
    if count >= len(keys):
        return np.arange(len(keys))
    return np.flatnonzero(keys < np.partition(keys, count)[count])


class Pool(NamedTuple):
    """The rows from which samples are drawn: their positions in `table`, and their keys."""

    table: TableReader
    positions: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, block: Block, keys: np.ndarray) -> "Pool":
        return cls(TableReader(*block), np.arange(len(keys)), keys)

    def draw(self, rows: int) -> Block:
        """At most `rows` input rows, in the input's order."""
        return self.table.take(self.positions[_smallest(self.keys, rows)])

    def probe(self, rows: int) -> np.ndarray:
        """The same rows as a float64 array, without their weights."""
        return self.draw(rows)[0].cpu().double().numpy()

    def narrowed(self, rows: int) -> "Pool":
        """The pool that holds just that draw."""
        chosen = _smallest(self.keys, rows)
        return Pool.of(self.table.take(self.positions[chosen]), self.keys[chosen])


class Reservoir:
    """Collects a pool during a pass. Of a table it keeps only positions; of a stream, the rows."""

    def __init__(self, reader: Reader, seed: int, offset: int) -> None:
        """`offset` is the position of this rank's first row among all ranks' rows."""
        self.reader = reader
        self.salt = (int(np.random.SeedSequence(seed % 2**64).generate_state(1, np.uint64)[0]) >> 2) + offset
        self.bound: int | None = None  # keys above it can no longer be among the smallest
        self.keys: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []
        self.blocks: list[Block] = []
        self.held = 0

    def add(self, x: Tensor, weight: Tensor | None, counted: np.ndarray | None, start: int) -> None:
        """Consider the rows of x, which begin at position `start`; or only those that `counted` marks."""
        keys = _keys(self.salt + start, len(x))
        if self.bound is not None:
            counted = keys < self.bound if counted is None else counted & (keys < self.bound)
        index = np.arange(len(x)) if counted is None else np.flatnonzero(counted)
        self.keys.append(keys[index])
        self.positions.append(index + start)
        if not isinstance(self.reader, TableReader):
            x, weight = TableReader(x, weight).take(index)
            self.blocks.append((x.cpu(), None if weight is None else weight.cpu()))
        self.held += len(index)
        if self.held > 2 * sample_limit(x.shape[1]):
            self._prune(sample_limit(x.shape[1]))

    def _prune(self, limit: int) -> None:
        keys = np.concatenate(self.keys)
        chosen = _smallest(keys, limit)
        self.keys, self.positions = [keys[chosen]], [np.concatenate(self.positions)[chosen]]
        self.bound, self.held = int(self.keys[0].max()), limit
        if self.blocks:
            self.blocks = [TableReader(*joined(self.blocks)).take(chosen)]

    def _local(self) -> Pool | None:
        if not self.held:
            return None
        if self.reader.indexed is not None:
            return Pool(self.reader.indexed, np.concatenate(self.positions), np.concatenate(self.keys))
        return Pool.of(joined(self.blocks), np.concatenate(self.keys))

    def pool(self, ranks: Ranks, width: int) -> Pool:
        """The same pool on every rank. Some rank must have a row that counts."""
        local = self._local()
        if ranks.size == 1:
            assert local is not None
            return local
        # Keys go first, so that only the rows that make the sample are sent.
        limit = sample_limit(width)
        own = np.empty(0, np.int64) if local is None else local.keys[_smallest(local.keys, limit)]
        keys = np.concatenate(ranks.collect(own))
        keys = keys[_smallest(keys, limit)]
        share = None
        if local is not None and (count := int((own <= keys.max()).sum())):
            x, weight = local.draw(count)
            x = x.to(CPU, None if x.is_floating_point() else torch.float64)
            share = x, None if weight is None else weight.cpu()
        return Pool.of(joined([block for block in ranks.collect(share) if block is not None]), keys)
