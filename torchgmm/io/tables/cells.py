"""What the readers hand on: a grid of text, and the named columns found in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .strings import TEXT

_PADDING = " \t\n\r\0\u00a0\u200b\u202f\u3000\ufeff"
SIDE_NOTES = "notes beside the table"


class NoTableError(ValueError):
    """The file or sheet holds no rows of numbers."""


@dataclass
class Grid:
    """Every cell of a text file or a sheet, as trimmed text."""

    columns: list[pa.ChunkedArray]
    widths: np.ndarray  # the fields that each row really has; the rest of it is padding
    separator: str | None  # None for a sheet

    def __post_init__(self) -> None:
        self.columns = [pc.utf8_trim(column, _PADDING) for column in self.columns]
        lengths = [pc.binary_length(column).to_numpy() for column in self.columns]
        self.filled = np.array(lengths, bool).reshape(len(self.columns), len(self))
        self._rows: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.widths)

    def row(self, index: int) -> np.ndarray:
        """An array of str."""
        if index not in self._rows:
            self._rows[index] = np.array([column[index].as_py() for column in self.columns], dtype=object)
        return self._rows[index]


@dataclass(eq=False)
class Column:
    """One column's data rows, and what the file declares about it."""

    header: str  # "" where the file gives none
    cells: Any  # an Arrow column of text, or a NumPy array where the format stores numbers
    unmeasured: str | None = None  # why the file shows it to be no feature
    value_labels: dict[float, str] = field(default_factory=dict)  # what its codes stand for
    levels: list[str] | None = None  # its declared categories
    ordered: bool = False
    name: str = field(init=False)  # distinct and never empty; given once the table is whole

    def label_of(self, code: float) -> str:
        return self.value_labels.get(code, f"{code:.15g}")


@dataclass
class Body:
    """A table's data rows, before any column is judged."""

    columns: list[Column]
    rows: np.ndarray  # each row's number in the file, from 1
    separator: str | None = None
    notes: list[str] = field(default_factory=list)
    is_list: bool = False  # perhaps only notes: it has no numbers, or they count its rows


def place(rows: np.ndarray, index: int) -> str:
    """A data row's position in the file, for messages."""
    return f"row {rows[index]}" + f" (data row {index + 1})" * bool(rows[index] != index + 1)


def transpose(rows: Sequence[Sequence[str]]) -> list[pa.ChunkedArray]:
    return [pa.chunked_array([column], TEXT) for column in zip_longest(*rows, fillvalue="")]
