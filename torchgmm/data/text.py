"""The columns of a data frame that are not plain numbers: what their types declare, and text turned into numbers."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchgmm.data.arrays import column_places
from torchgmm.data.frames import Names, as_pandas, column_keys, is_pandas
from torchgmm.data.items import Level, level_values

MOST_LEVELS = 1000  # even if the caller names the column
_TIMES = ("date", "datetime", "datetime64", "period", "time")
_LEADING_NUMBER = re.compile(r"\s*(-?\d+(\.\d+)?)(?![\d.,])")


@dataclass
class Declared:
    """What a column's dtype and cells say. `kind` is "text", "category", "ordered", "boolean" or "dates"."""

    kind: str
    levels: dict[Level, None] = field(default_factory=dict)  # in use; learning stops once there are too many
    categories: tuple[Level, ...] = ()  # in their declared order
    rows: int = 0

    @property
    def is_text(self) -> bool:
        return any(isinstance(level, str) for level in self.levels)

    def update(self, other: "Declared") -> None:
        self.rows += other.rows
        self.categories = max(self.categories, other.categories, key=len)
        if len(self.levels) <= MOST_LEVELS:
            self.levels |= other.levels

    def sorted_levels(self) -> tuple[Level, ...]:
        """As declared; or else by the numbers that all begin with, as in "1 Never"; or else alphabetically."""
        if self.levels.keys() <= set(self.categories):
            return tuple(level for level in self.categories if level in self.levels)
        return tuple(sorted(self.levels, key=lambda level: (leading_number(level) or 0.0, str(level))))


def leading_number(level: Level) -> float | None:
    if not isinstance(level, str):
        return level
    return float(found[1]) if (found := _LEADING_NUMBER.match(level)) else None


def as_number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _plain(values: Any, text: bool) -> list[Level]:
    return [own for value in values if (own := str(value)).strip()] if text else values.tolist()


def _declared(column: Any) -> Declared | None:
    import pandas as pd

    if column.dtype.kind in "iufc" or column.dtype.kind == "m":
        return None
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    content = pd.api.types.infer_dtype(column.cat.categories if categorical else column, skipna=True)
    if content == "boolean":
        return Declared("boolean")
    if not categorical and (content in _TIMES or column.dtype.kind == "M"):
        return Declared("dates")
    if not categorical and content not in ("string", "mixed", "mixed-integer"):
        return None
    if not categorical and not any(isinstance(value, str) for value in column):
        return None
    text = content not in ("integer", "floating", "mixed-integer-float")
    levels = dict.fromkeys(_plain(pd.Index(column.dropna().unique()[: MOST_LEVELS + 2]), text))
    if not categorical:
        return Declared("text", levels, rows=int(column.count()))
    categories = tuple(_plain(column.cat.categories, text))
    return Declared("ordered" if column.cat.ordered else "category", levels, categories, int(column.count()))


def declared_columns(frame: Any) -> dict[int, Declared]:
    """By position."""
    found = ((place, _declared(frame.iloc[:, place])) for place, dtype in enumerate(frame.dtypes) if dtype.kind != "f")
    return {place: own for place, own in found if own is not None}


def replaced(frame: Any, columns: Mapping[int, np.ndarray]) -> Any:
    if not columns:
        return frame
    frame = frame.copy(deep=False)
    for place, values in columns.items():
        frame.isetitem(place, values)
    return frame


def spelling(value: Any) -> str:
    """2.0 and 2 are both "2": a column of whole numbers turns into floats when one cell is missing."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _numbers(column: Any, levels: tuple[Level, ...]) -> np.ndarray:
    """A cell that is none of the levels becomes infinity."""
    known = dict(zip(map(str, levels), level_values(levels), strict=True))
    places, found = column.factorize()

    def number(value: Any) -> float:
        if not (text := spelling(value)).strip():
            return np.nan
        other = None if isinstance(levels[0], str) else as_number(text)
        return known.get(text, known.get(str(value), np.inf if other is None else other))

    return np.array([*map(number, found), np.nan])[places]


def encoded(x: Any, names: Names, levels: Mapping[int, tuple[Level, ...]]) -> Any:
    """A frame with numbers for the text in the columns that have `levels`, by their position among `names`."""
    if not is_pandas(x := as_pandas(x), "DataFrame"):
        return x
    places = column_places(x, names) or range(len(column_keys(x) or ()))
    wanted = {places[column]: own for column, own in levels.items() if column < len(places)}
    columns = {place: x.iloc[:, place] for place in wanted}
    unread = (p for p, column in columns.items() if isinstance(wanted[p][0], str) or column.dtype.kind not in "biuf")
    return replaced(x, {place: _numbers(columns[place], wanted[place]) for place in unread})
