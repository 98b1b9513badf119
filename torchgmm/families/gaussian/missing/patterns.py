"""Index tensors that turn the work on missing cells into a few large operations, whatever the number of patterns.

A group is the rows with the same number m of missing cells. Its cells lie as (m, rows), and the groups end to end.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchgmm.core.layout import Segments
from torchgmm.families.gaussian.missing.conditional import distinct_rows


class Bins:
    """Sums of the rows of a matrix by key. Unlike index_add_ with repeated keys, this is deterministic on CUDA."""

    def __init__(self, keys: Tensor, rows: Tensor | None = None) -> None:
        ordered, order = keys.sort(stable=True)
        self.keys, counts = ordered.unique_consecutive(return_counts=True)
        self.rows, self.starts = order if rows is None else rows[order], counts.cumsum(0) - counts

    def sums(self, values: Tensor) -> Tensor:
        return embedding_bag(self.rows, values, self.starts, mode="sum")

    def add(self, total: Tensor, values: Tensor) -> None:
        total.index_add_(0, self.keys, self.sums(values).to(total.dtype))


class Group(NamedTuple):
    m: int
    rows: int
    patterns: int
    columns: Tensor  # (m · patterns,) each pattern's missing columns
    block: Tensor  # (m · m · patterns,) each pattern's places in a flat d × d matrix
    pattern: Tensor | None  # (rows,); None where patterns are too varied to share, and each row has its own
    by_pattern: Bins | None


def _pairs(columns: Tensor, d: int) -> Tensor:
    return (columns.T[:, None] * d + columns.T).flatten()


def _group(columns: Tensor, d: int) -> Group:
    rows, m = columns.shape
    patterns, pattern = distinct_rows(columns)
    if 3 * len(patterns) > 2 * rows:
        return Group(m, rows, rows, columns.T.flatten(), _pairs(columns, d), None, None)
    return Group(m, rows, len(patterns), patterns.T.flatten(), _pairs(patterns, d), pattern, Bins(pattern))


class Patterns:
    """For a mask (n, d) whose rows have the rising, positive `counts` of missing cells."""

    def __init__(self, missing: Tensor, counts: np.ndarray) -> None:
        n, d = missing.shape
        ms, sizes = np.unique(counts, return_counts=True)
        parts = missing.nonzero().split((ms * sizes).tolist())
        cells = [part.view(-1, m, 2) for part, m in zip(parts, ms.tolist(), strict=True)]
        self.groups = [_group(part[..., 1], d) for part in cells]
        row, column = torch.cat([part.transpose(0, 1).flatten(0, 1) for part in cells]).T

        # Second moments come as (m, m, rows) products, and then (m, m, patterns) covariances if patterns are shared.
        places = [
            [group.block] if group.pattern is None else [_pairs(part[..., 1], d), group.block]
            for group, part in zip(self.groups, cells, strict=True)
        ]
        self.pair_sizes = [len(part) for parts in places for part in parts]
        pairs = torch.cat([part for parts in places for part in parts])
        upper = (pairs // d <= pairs % d).nonzero()[:, 0]
        self.by_pair = Bins(pairs[upper], upper)

        # The same cells in slots: equal, padded blocks of one column each, for batched products with the rows.
        per_column = missing.sum(0).cpu().numpy()
        size = min(int(per_column.max()), 5 * len(row) // (4 * int(np.count_nonzero(per_column))))
        blocks = Segments(-(-per_column // size), missing.device)
        shift = blocks.tensor(blocks.bounds[:-1] * size - (per_column.cumsum() - per_column))
        cell = torch.arange(len(row), device=row.device)
        self.slot = torch.empty_like(cell).index_copy_(0, column.argsort(stable=True), cell) + shift[column]
        self.slot_row = row.new_full((len(blocks.owner) * size,), n).index_copy_(0, self.slot, row)  # n is padding
        self.slot_cell = torch.zeros_like(self.slot_row).index_copy_(0, self.slot, cell)
        self.column, self.by_column = blocks.index, Bins(blocks.index)
