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
        self.columns = [_trimmed(column) for column in self.columns]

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
    return np.concatenate([ends[1:] > ends[:-1] for ends, _ in map(letters_of, column.chunks)])


def letters_of(chunk: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Views of where the cells of a chunk start and end, and of the bytes that those offsets point into."""
    _, offsets, letters = chunk.buffers()
    ends = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
    return ends, np.frombuffer(letters, np.int8, ends[-1])


def _trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    # As signed bytes, whatever is not ASCII lies below the space.
    bare = all(letters_of(chunk)[1].min(initial=127) > ord(" ") for chunk in column.chunks)
    return column if bare else pc.utf8_trim(column, _PADDING)
