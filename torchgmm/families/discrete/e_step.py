"""The items' part of the E-step: one matrix product for the log probabilities, and one for the counts."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgmm.core import hardware
from torchgmm.core.layout import Layout
from torchgmm.core.products import product
from torchgmm.data.source import Chunk, Source
from torchgmm.data.typed import items_of
from torchgmm.em.accumulator import Factor
from torchgmm.em.tiles import Tile, over_slabs, tile_cells
from torchgmm.families.gaussian.missing.rows import SortedRows

_KEPT_TILES = 16  # indicators that fit in this many are kept between E-steps


class ItemChunk(NamedTuple):
    rows: Any  # in the form that the accumulators take
    indicators: Tensor  # (L + 1, m); the last row is all ones
    start: int  # of the tile that holds those rows


def item_chunks(
    source: Source, dtype: torch.dtype, width: int, prepared: Callable[[Chunk], Any]
) -> Iterator[ItemChunk]:
    """One pass. `prepared` makes up to `width` numbers of each row."""
    items = items_of(source)

    def made(chunk: Chunk) -> ItemChunk:
        rows, codes, start = prepared(chunk), chunk.x[:, -len(items) :], chunk.start
        if isinstance(rows, SortedRows):
            codes, start = codes[rows.places - start], 0
        indicators = items.indicators(codes)
        return ItemChunk(rows, torch.cat([indicators, torch.ones_like(indicators[:1])]), start)

    rows = max(_KEPT_TILES * tile_cells(source.device) // (len(items.owner) + width), 256)
    if not (source.resident and source.local_rows <= rows):
        yield from map(made, source.chunks(max(rows // 8, 256), dtype))
        return
    if (ItemChunk, dtype) not in source.cache:
        source.cache[ItemChunk, dtype] = made(next(source.chunks(rows, dtype)))
    yield source.cache[ItemChunk, dtype]


class ItemFactor(Factor):
    """Set `chunk` before each chunk's tiles."""

    chunk: ItemChunk

    def __init__(self, log_probability: Tensor, log_weight: Tensor, dtype: torch.dtype) -> None:
        self.exact = torch.cat([log_probability, log_weight[:, None]], 1) / math.log(2)
        self.coefficients, self.sums = self.exact.to(dtype), torch.zeros_like(self.exact)

    def add_densities(self, tile: Tile, joint: Tensor, beta: float = 1.0) -> None:
        """With `beta` 0, `joint` is overwritten."""
        self.indicators = tile.columns(self.chunk.indicators, self.chunk.start).to(joint.dtype)
        if beta:
            joint += product(self.coefficients.to(joint.dtype), self.indicators)
        else:
            product(self.coefficients, self.indicators, out=joint)

    def add(self, responsibilities: Tensor) -> None:
        parts = (side.split(hardware.LONGEST_SUM, -1) for side in (responsibilities, self.indicators))
        for own, indicators in zip(*parts, strict=True):
            self.sums += over_slabs(product(own, indicators.mT))

    def finish(self, source: Source, layout: Layout, logs: Tensor) -> tuple[Tensor, Tensor]:
        """n_k and the counts, over all ranks. It takes the coefficients' rounding back out of `logs` (2, F)."""
        sums = source.total(self.sums)
        if self.coefficients.dtype != torch.float64:
            logs[0] += layout.total(((self.exact - self.coefficients) * sums).sum(1))
        return sums[:, -1], sums[:, :-1]
