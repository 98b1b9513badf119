"""Working coordinates for a table with items: its continuous columns as usual, and then each item's code."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchgmm.data.codes import blanked
from torchgmm.data.devices import block_rows
from torchgmm.data.items import CONTINUOUS, PILE, Items
from torchgmm.data.source import Source
from torchgmm.data.text import encoded
from torchgmm.data.transform import Transform


def plain_fields(transform: Transform) -> dict:
    return {field.name: getattr(transform, field.name) for field in fields(Transform)}


@dataclass(frozen=True, eq=False, kw_only=True)
class _WithItems(Transform):
    """The inherited fields are about the continuous columns alone, of which there may be none."""

    items: Items

    @classmethod
    def of(cls, transform: Transform, items: Items) -> Self:
        return cls(**plain_fields(transform), items=items.to(transform.centre.device))

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        return self if moved is self else self.of(moved, self.items)

    def cells(self, x: Tensor) -> Tensor:
        """The items' columns of x (m, width), with NaN in place of no-data codes."""
        return self.blanked(x.index_select(1, self.items.columns))

    def blanked(self, x: Tensor) -> Tensor:
        return blanked(x, self.missing)

    def codes(self, x: Tensor) -> Tensor:
        return self.items.codes(self.cells(x))

    def without_piles(self, x: Tensor) -> Tensor:
        """x (m, width) with a missing cell for each value on a pile, which the pile's item accounts for."""
        if not self.items.piles:
            return x
        on_pile, x = self.codes(x) == 1, x.clone() if x.is_floating_point() else x.double()
        for place, item in enumerate(self.items.listed):
            if item.type == PILE:
                x[:, item.column].masked_fill_(on_pile[:, place], torch.nan)
        return x


class ContinuousPart(_WithItems):
    def select(self, x: Tensor) -> Tensor:
        return super().select(self.without_piles(x))


class TypedTransform(_WithItems):
    @cached_property
    def continuous(self) -> ContinuousPart:
        return ContinuousPart.of(self, self.items)

    @property
    def d(self) -> int:
        return super().d + len(self.items)

    @property
    def types(self) -> dict[int, str]:
        """Of the input columns that are used, in their order."""
        discrete = {item.column: item.type for item in self.items.listed}
        return dict(sorted((discrete | dict.fromkeys(self.columns.tolist(), CONTINUOUS)).items()))

    def key(self, column: int) -> str | int:
        return column if self.names is None else self.names[column]

    def encoded(self, x: Any) -> Any:
        """A frame with numbers in place of its items' text; anything else as it is."""
        return encoded(x, self.names, {item.column: item.levels for item in self.items.listed if item.type != PILE})

    def select(self, x: Tensor) -> Tensor:
        return torch.cat([self.continuous.select(x), self.cells(x)], 1)

    def apply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.cat([self.continuous.apply(x, dtype), self.codes(x).to(dtype)], 1)

    def log_offset(self, x: Tensor) -> Tensor:
        return self.continuous.log_offset(x)

    def points(self, working: Tensor) -> Tensor:
        """Z-scores, then an indicator for each nominal level and a z-score for each ordinal item."""
        items, (measured, codes) = self.items, working.tensor_split([self.continuous.d], 1)
        ordinal = items.tensor(items.ordinal)
        levels = items.indicators(codes).masked_fill_(codes.T.isnan()[items.index], torch.nan)[~ordinal[items.index]]
        scores = torch.cat([measured, codes[:, ordinal]], 1)
        scores, levels = ((part - part.nanmean(0)) for part in (scores, levels.T))
        return torch.cat([scores / scores.square().nanmean(0).sqrt(), levels * 2**0.5], 1).nan_to_num_(0.0, 0.0, 0.0)


def typed(source: Source) -> TypedTransform:
    assert isinstance(source.transform, TypedTransform)
    return source.transform


def items_of(source: Source) -> Items:
    return typed(source).items


def with_items(source: Source, items: Items) -> Source:
    """`source` describes the continuous columns, and counts the rows that have any cell in those or in `items`."""
    variance = torch.cat([source.variance, source.variance.new_ones(len(items))])
    transform, has_missing = TypedTransform.of(source.transform, items), source.has_missing or bool(items.piles)
    return replace(source, transform=transform, variance=variance, has_missing=has_missing)


def continuous_part(source: Source) -> Source:
    """The same rows without their items. Rows with nothing else observed keep their weight."""
    if not isinstance(source.transform, TypedTransform):
        return source
    if ContinuousPart not in source.cache:
        transform, gaps = typed(source).continuous, source.variance.new_zeros(1)
        if source.has_missing:
            for x, _, _ in source.chunks(block_rows(source.d, source.device), source.dtype):
                gaps += x[:, : transform.d].isnan().sum()
        source.cache[ContinuousPart] = replace(
            source,
            transform=transform,
            variance=source.variance[: transform.d],
            has_missing=source.has_missing and bool(source.total(gaps)),
            empty_rows=0,
        )
    return source.cache[ContinuousPart]


def rejoined(source: Source, part: Source) -> Source:
    """`source` with the coordinates of `part`, which is its `continuous_part` or that with logs."""
    if part is continuous_part(source):
        return source
    if not isinstance(source.transform, TypedTransform):
        return part
    return with_items(replace(part, has_missing=source.has_missing, empty_rows=source.empty_rows), items_of(source))
