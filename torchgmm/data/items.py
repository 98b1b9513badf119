"""Items: the columns that take a few levels. The levels of all items lie on one flat axis, of length L."""

from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Segments

CONTINUOUS, NOMINAL, ORDINAL, PILE = "continuous", "nominal", "ordinal", "pile"
UNSEEN = -1.0  # the code of a value that is none of its item's levels
_FLOAT32 = 2e-7  # a level such as 0.1 is the same in either precision

Level = str | bool | int | float


def level_values(levels: tuple[Level, ...]) -> np.ndarray:
    """The numbers that stand for the levels in a table of numbers.

    Text is hashed to between 0 and 1. So its number is no no-data code, and does not depend on the other levels.
    """
    if not isinstance(levels[0], str):
        return np.array(levels, float)
    digests = (blake2b(str(level).encode(errors="surrogatepass"), digest_size=6).digest() for level in levels)
    return np.array([int.from_bytes(digest) for digest in digests]) / 2**48


class Item(NamedTuple):
    """An input column and its levels, in their order.

    A pile is a continuous column's one very common value. Its item says whether a cell has it (code 1) or not (0).
    """

    column: int
    type: str
    levels: tuple[Level, ...]
    side: int = 0  # of a pile of clipped readings: -1 if they stand for all values below it, and 1 above

    @property
    def size(self) -> int:
        return 2 if self.type == PILE else len(self.levels)

    @property
    def is_text(self) -> bool:
        return isinstance(self.levels[0], str)

    @property
    def values(self) -> np.ndarray:
        return level_values(self.levels)


class Items(Segments):
    """J items, each a run of levels."""

    def __init__(self, listed: Sequence[Item], device: torch.device) -> None:
        super().__init__(np.array([item.size for item in listed], dtype=np.int64), device)
        self.listed = tuple(listed)
        self.piles = [item for item in listed if item.type == PILE]
        # By the level of a cell at the limit.
        self.censored = {int(first) + 1: item for first, item in zip(self.bounds, listed, strict=False) if item.side}
        self.free = np.array([not item.side for item in listed], bool)[self.owner]  # (L,) a tail follows the Gaussian
        # With two levels the ordinal model restricts nothing.
        self.ordinal = np.array([item.type == ORDINAL and item.size > 2 for item in listed], bool)

    def __reduce__(self) -> tuple[type, tuple[tuple[Item, ...], torch.device]]:
        return Items, (self.listed, self.device)

    def to(self, device: torch.device) -> "Items":
        return self if device == self.device else Items(self.listed, device)

    def n_parameters(self, k: int) -> int:
        """Of k classes. An ordinal item has one set of intercepts, and a slope for each class but the first."""
        return int(np.where(self.ordinal, self.sizes - 1 + k - 1, k * (self.sizes - 1)).sum()) - k * len(self.censored)

    @cached_property
    def columns(self) -> Tensor:
        return self.tensor(np.array([item.column for item in self.listed], dtype=np.int64))

    @cached_property
    def position(self) -> Tensor:
        """(L,) each level's place in its item, from 0."""
        return self.tensor((np.arange(len(self.owner)) - self.bounds[self.owner]).astype(float))

    @cached_property
    def membership(self) -> Tensor:
        """(L, J), so that `values @ membership` sums each item's levels."""
        return self.tensor(np.equal.outer(self.owner, np.arange(len(self))).astype(float))

    def item_sums(self, values: Tensor) -> Tensor:
        """(..., L) for each level, the sum of `values` (..., L) over its item."""
        return (values @ self.membership).index_select(-1, self.index)

    def normalised(self, values: Tensor) -> Tensor:
        return values / self.item_sums(values)

    def probabilities(self, log_probability: Tensor) -> Tensor:
        """(..., L) with sum 1 for each item. A reading short of a limit has no term of its own in the likelihood."""
        probability = log_probability.exp()
        for level in self.censored:
            probability[..., level - 1] = 1 - probability[..., level]
        return probability

    @cached_property
    def _lookup(self) -> tuple[Tensor, ...]:
        """Each item's rising values, their borders, codes and tolerances, and the code of any other value."""
        longest = max(len(item.levels) for item in self.listed)
        values, codes = np.full((len(self), longest), np.inf), np.zeros((len(self), longest))
        for row, item in enumerate(self.listed):
            order = item.values.argsort()
            values[row, : len(order)], codes[row, : len(order)] = item.values[order], order + (item.type == PILE)
        tolerance = np.where(values == values.round(), 0.0, _FLOAT32 * abs(values))
        others = np.array([[0.0 if item.type == PILE else UNSEEN] for item in self.listed])
        borders = np.c_[(values[:, 1:] + values[:, :-1]) / 2, np.full(len(self), np.inf)]
        return tuple(map(self.tensor, (values, borders, codes, tolerance, others)))

    def codes(self, cells: Tensor) -> Tensor:
        """(m, J) float64: the position of each of the `cells` (m, J) among its item's levels. NaN stays NaN."""
        values, borders, codes, tolerance, others = self._lookup
        cells = cells.T.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        nearest = torch.searchsorted(borders, cells.nan_to_num())
        found = (cells - values.gather(1, nearest)).abs_() <= tolerance.gather(1, nearest)
        return codes.gather(1, nearest).where(found, others).masked_fill_(cells.isnan(), torch.nan).T

    def values(self, codes: Tensor) -> Tensor:
        """The inverse of `codes`, for whole codes (m, J). A cell that is off its pile is NaN."""
        flat = [np.r_[np.nan, item.values] if item.type == PILE else item.values for item in self.listed]
        return self.tensor(np.concatenate(flat))[codes + self.offsets[:-1]]

    def indicators(self, codes: Tensor) -> Tensor:
        """(L, m) 1 where a row of `codes` (m, J) has that level. A missing or unseen cell has none."""
        return codes.T.contiguous().index_select(0, self.index).eq_(self.position[:, None].to(codes.dtype))
