"""What the readers hand on: a grid of text, and the named columns found in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
_PADDING = " \t\n\r\0\u00a0\u200b\u202f\u3000\ufeff"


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

    def __len__(self) -> int:
        return len(self.widths)

    def block(self, start: int, stop: int) -> np.ndarray:
        """These rows as a (rows, columns) array of str."""
        return np.column_stack([column[start:stop].to_numpy() for column in self.columns])


@dataclass
class Body:
    """A table's data rows, before any column is judged."""

    names: list[str]  # "" where the file gives none
    columns: list[pa.ChunkedArray | np.ndarray]  # text, or numbers where the format stores numbers
    rows: np.ndarray  # each row's number in the file, from 1
    separator: str | None = None
    aside: set[int] = field(default_factory=set)  # columns of notes beside the table
    notes: list[str] = field(default_factory=list)

    def place(self, index: int) -> str:
        row = self.rows[index]
        return f"row {row}" if row == index + 1 else f"row {row} (data row {index + 1})"


def transpose(rows: Sequence[Sequence[str]]) -> list[pa.ChunkedArray]:
    return [pa.chunked_array([column], TEXT) for column in zip_longest(*rows, fillvalue="")]


def is_filled(column: pa.ChunkedArray) -> np.ndarray:
    return pc.binary_length(column).to_numpy() > 0


def option(name: str, value: object) -> str:
    """An option as a Python caller and a user of the command would write it."""
    plain = str(value).replace("_", "").replace(".", "").lstrip("-").isalnum()
    return f"{name}={value!r} (--{name} {value if plain else repr(value)})"
