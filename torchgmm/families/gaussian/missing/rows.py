"""Rows sorted by how many cells they lack, with zeros in those cells, and cut into pieces that fit the cache."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.source import Chunk, Source
from torchgmm.data.wild import Bulk
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.gaussian.missing.patterns import Patterns

_KEPT_TILES = 16  # what is derived from the rows is kept between E-steps if it fits in this many


class Piece:
    """Some sorted rows. The first `whole` are complete, and `missing` is the mask of the rest."""

    def __init__(self, rows: "SortedRows", start: int, stop: int) -> None:
        self._tile, self._span = rows.tile, slice(start, stop)
        self.size, self.whole = stop - start, int((rows.counts[start:stop] == 0).sum())
        self._places = rows.places[start:stop]
        self.missing, self._counts = rows.missing[start + self.whole : stop], rows.counts[start + self.whole : stop]

    def tile(self, dtype: torch.dtype) -> Tile:
        rows, span = self._tile.to(dtype), self._span
        return Tile(rows.x[span], None if rows.weight is None else rows.weight[span], span.start, rows)

    def of(self, values: Tensor) -> Tensor:
        """These rows' share of `values` (F, the source's rows)."""
        return values[:, self._places.to(values.device)].to(self._places.device)

    @cached_property
    def patterns(self) -> Patterns:
        return Patterns(self.missing, self._counts)


class SortedRows:
    """With `bulk`, the rows outside it come last, and are sorted among themselves."""

    def __init__(self, chunk: Chunk, empty_rows_count: bool = False, bulk: Bulk | None = None) -> None:
        missing, d = chunk.x.isnan(), chunk.x.shape[1]
        counts = missing.sum(1).cpu().numpy()
        # A row with nothing observed then weighs 0, so any values will do.
        if not empty_rows_count and (empty := counts == d).any():
            missing[torch.from_numpy(empty).to(missing.device)], counts[empty] = False, 0
        wild = np.zeros(len(counts), bool) if bulk is None else bulk.excludes(chunk.x).cpu().numpy()
        keys = (counts + (d + 1) * wild).astype(np.min_scalar_type(2 * d + 1))  # short integers get a radix sort
        places = keys.argsort(kind="stable")
        order = torch.from_numpy(places).to(missing.device)
        self.counts, self.ordinary = counts[places], int((~wild).sum())
        self.missing, self.places = missing.index_select(0, order), order + chunk.start
        weight = None if chunk.weight is None else chunk.weight[order]
        self.tile = Tile(chunk.x.index_select(0, order).nan_to_num_(), weight)
        self.squares = np.concatenate([[0], np.square(self.counts).cumsum()])
        self._pieces: dict[tuple[int, int], Piece] = {}
        self._indices = 0  # about how many the kept pieces' patterns hold

    def pieces(self, rows: int, squares: float, wild: bool = False) -> Iterator[Piece]:
        """Pieces of at most `rows` rows, whose counts of missing cells have squares that add up to at most `squares`.

        Halving gives few distinct pieces, so their patterns and buffers serve again as a batch of fits shrinks.
        """
        spans = [(self.ordinary, len(self.counts)) if wild else (0, self.ordinary)]
        while spans:
            start, stop = span = spans.pop()
            if stop - start > (1 if self.squares[stop] - self.squares[start] > squares else rows):
                spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
            elif stop > start:
                yield self._pieces.get(span) or self._new_piece(start, stop)

    def _new_piece(self, start: int, stop: int) -> Piece:
        if self._indices > _KEPT_TILES // 2 * tile_cells(self.missing.device):
            self._pieces, self._indices = {}, 0
        self._indices += self.squares[stop] - self.squares[start] + 3 * (stop - start)
        return self._pieces.setdefault((start, stop), Piece(self, start, stop))


def sorted_chunks(source: Source, width: int, dtype: torch.dtype, bulk: Bulk | None) -> Iterator[SortedRows]:
    """One pass, for routes that make up to `width` numbers of each row."""
    rows = max(_KEPT_TILES * tile_cells(source.device) // width, 256)
    if not (source.resident and source.local_rows <= rows):
        for chunk in source.chunks(max(rows // 8, 256), dtype):  # sorting holds several copies
            yield SortedRows(chunk, bulk=bulk)
        return
    if (SortedRows, dtype) not in source.cache:
        source.cache[SortedRows, dtype] = SortedRows(next(source.chunks(rows, dtype)), bulk=bulk)
    yield source.cache[SortedRows, dtype]
