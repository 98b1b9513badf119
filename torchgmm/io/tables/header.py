"""Where the table starts in a grid, and which row names its columns."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from torchgmm.data.levels import has_few_levels

from .cells import Grid, NoTableError
from .numbers import MISSING, looks_numeric
from .strings import is_one_of, joined

_UNIT = (
    r"([kcdmµμunp]?(m|g|l|s|mol|hz|pa|v|a|w|j|n)|h|min|sec|days?|years?|yrs?|in|ft|lbs?|oz|deg|°[cf]?|[ck]|pp[mb]|bpm"
    r"|mmhg|usd|eur|units?|counts?|[%$€£])[23²³]?"
)
_UNITS = re.compile(rf"\(.*\)|\[.*\]|{_UNIT}([/ ·]{_UNIT})*|:?[-=]{{3,}}:?", re.IGNORECASE)
_IMPORT_ID = re.compile(r"""\{["']ImportId["']""")
_REMARK = re.compile(r"#\s|```")


@dataclass
class Start:
    header: int | None  # rows count from 0
    data: int
    numeric: np.ndarray  # the columns that mostly hold numbers
    width: int  # the usual number of fields in a data row


def find_start(grid: Grid, header: int | None) -> Start:
    """`header` is the user's word on the row of names: its number from 1, or 0 for none."""
    if header and header >= len(grid):
        raise ValueError(f"There are no rows below row {header}. Give header= the number of the row with the names.")
    if not grid.columns:
        raise NoTableError("It is empty. Name another file or sheet.")
    top = header or 0
    widths = grid.widths[top : top + max(50, min(1000, 200_000 // len(grid.columns)))]
    text = joined(column[top : top + len(widths)] for column in grid.columns)
    number = looks_numeric(text)
    word = ~number
    word[word] = ~is_one_of(text.filter(word), MISSING)
    number, word = (part.reshape(len(grid.columns), -1).T for part in (number, word))
    with_number = number.any(axis=1)
    width = int(np.bincount(widths[with_number], minlength=1).argmax())
    usual = with_number & (widths == width)
    numeric = np.flatnonzero(number[usual].sum(axis=0) > np.maximum(word[usual].sum(axis=0), usual.sum() / 20))
    if not len(numeric) and (start := _start_of_answers(grid, header)):
        return start
    if not len(numeric):
        raise NoTableError(
            "It has no column of numbers. Check that the data rows are there, and name an unusual separator with "
            "separator=':'."
        )
    # A row of names can be short: R leaves out the row names' column, and unquoted decimal commas widen the data.
    short = ~with_number & (widths >= max(2, width / 2)) & word.any(axis=1)
    beyond = short[:, None] & (numeric >= widths[:, None])
    head = _Head(text, numeric, np.setdiff1d(np.arange(width), numeric), number[:, numeric], word[:, numeric], beyond)
    if header:
        below = 0
        while head.is_units(below) or (len(numeric) > 1 and head.is_names(below)):
            below += 1
        below = max([below, *(row + 1 for row in range(min(2, len(widths))) if head.is_import_ids(row))])
        return Start(header - 1, header + below, numeric, width)
    if header is None and (rows := head.header_rows(np.isin(widths, (width - 1, width)))):
        return Start(rows[0], rows[-1] + 1 + head.is_units(rows[-1] + 1), numeric, width)
    first = head.first_data_row()
    if header is None and head.is_numbered_header(first):
        return Start(first, first + 1, numeric, width)
    return Start(None, first, numeric, width)


def _start_of_answers(grid: Grid, header: int | None) -> Start | None:
    """Of a table without numbers: a row of names above columns that mostly have a few levels."""
    top, width = 1 if header is None else header, int(grid.widths[-1] or grid.widths[0])
    levels = [len(column[top:].unique()) for column in grid.columns]
    if width < 2 or len(grid) <= top or 2 * sum(has_few_levels(count, len(grid) - top) for count in levels) <= width:
        return None
    if header is None and len(set(grid.row(0)) - {""}) < width - 1:
        raise ValueError("Row 1 does not name every column. Give header= the number of the row that does, or 0.")
    return Start(top - 1 if top else None, top, np.zeros(0, int), width)


@dataclass
class _Head:
    """The first rows of the numeric columns."""

    text: pa.ChunkedArray  # those of all columns, one column after the other
    columns: np.ndarray
    text_columns: np.ndarray
    number: np.ndarray
    word: np.ndarray
    beyond: np.ndarray  # past the end of a short row of words

    def cells(self, rows: int | slice, columns: np.ndarray | None = None) -> np.ndarray:
        columns = self.columns if columns is None else columns
        places = np.add.outer(np.arange(len(self.number))[rows], len(self.number) * columns)
        return self.text.take(places.ravel()).to_numpy().reshape(places.shape)

    def is_names(self, row: int) -> bool:
        filled = self.cells(row) != ""
        named = ~self.number[row] & filled | self.beyond[row]
        named[0] |= ~filled[0]  # the corner above row names
        return bool((self.word[row] | self.beyond[row]).any() and named.mean() > 0.5 and not self.is_answers(row))

    def is_answers(self, row: int) -> bool:
        """Whether most of the row is text that comes again down its column, as categories do and names do not."""
        if len(self.text_columns) <= len(self.columns):
            return False
        own, below = (self.cells(rows, self.text_columns) for rows in (row, slice(row + 1, None)))
        return bool(2 * (((below == own).sum(0) > 1) & (own != "")).sum() > len(own) + len(self.columns))

    def is_units(self, row: int) -> bool:
        cells = self.cells(row)
        if set(cells) - {""} == {"-"}:  # "no unit", unless it is this file's missing cell
            return not (self.cells(slice(row + 1, None)) == "-").any()
        words = cells[self.word[row]]
        return bool(len(words) and not self.number[row].any() and all(map(_UNITS.fullmatch, words)))

    def is_import_ids(self, row: int) -> bool:
        """Whether this is the last of the three header rows of a Qualtrics export: names, questions and ids."""
        return any(map(_IMPORT_ID.match, self.cells(row)))

    def header_rows(self, right_width: np.ndarray) -> list[int]:
        """The row of names, if there is one, and any rows below it that only describe the columns."""
        counts = self.number.sum(axis=1)
        first_full = int((counts >= np.median(counts[counts > 0])).argmax())
        # A line "sep=;" is for Excel, and splits like a short row of names.
        rows = [row for row in range(first_full) if self.is_names(row) and self.text[row].as_py() != "sep="]
        if rows and self.is_import_ids(rows[-1]):
            return rows[-3:]
        if len(rows) < 2 or rows[-2] + 1 < rows[-1]:
            return rows[-1:]
        upper, lower = rows[-2:]
        if self.is_units(lower):
            return [upper]
        # Group names repeat or leave gaps, and a title has its own width.
        merit = {
            row: (right_width[row], len(set(self.cells(row)) - {""}), not _REMARK.match(self.cells(row)[0]))
            for row in rows[-3:]
        }
        # A survey's questions stand below their short names, and repeat those that need no explaining.
        if merit[upper] >= merit[lower] and (self.word[lower] & (self.cells(upper) == self.cells(lower))).any():
            return [upper, lower]
        if merit[upper] == merit[lower]:
            gaps = [(self.cells(row, self.text_columns) == "").sum() for row in (upper, lower)]
            if gaps[0] > gaps[1] + 1:  # one gap may be the corner above row names
                return [lower]
            alike = [row for row in merit if merit[row] == merit[lower]]
            raise ValueError(
                f"Row {' and row '.join(f'{row + 1} ({self._show(row)})' for row in alike)} "
                f"{'both' if len(alike) == 2 else 'all'} look like column names. "
                f"Choose with {' or '.join(f'header={row + 1}' for row in alike)}."
            )
        if merit[lower] > merit[upper]:
            return [lower]
        # The lower row describes the columns, with types or answers, unless it is data full of a word such as "ND".
        words = set(self.cells(lower)[self.word[lower]])
        if words & set(self.cells(slice(lower + 1, None)).ravel()):
            return [upper]
        if upper - 1 in merit and merit[upper - 1] >= merit[upper]:  # questions stand between it and the names
            return rows[-3:]
        return [upper, lower] if len(words) > 1 else [upper]

    def first_data_row(self) -> int:
        filled = self.cells(slice(None)) != ""
        return int((filled.any(axis=1) & (self.number.sum(axis=1) >= self.word.sum(axis=1))).argmax())

    def is_numbered_header(self, row: int) -> bool:
        """Whether the first row's numbers name the columns, as years, wavelengths or 0, 1, 2 do."""
        chosen = self.number[row]
        spelled = pd.Series(self.cells(slice(row, None))[:, chosen].ravel()).str.replace(",", ".")
        if not chosen.any() or len(spelled) < 4 * chosen.sum():
            return False
        values = pd.to_numeric(spelled, errors="coerce").to_numpy(float).reshape(-1, chosen.sum())
        first, rest = values[0], values[1:]
        steps = np.diff(first)
        counts_from_zero = (first == np.arange(len(first))).all()
        if not ((steps > 0).all() or (steps < 0).all()) or (len(first) == 1 and spelled[0] != "0"):
            return False
        low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
        far = (np.maximum(first - high, low - first) > high - low).all()
        lone_integers = spelled[: len(first)].str.isdigit().all() and (rest > np.floor(rest)).mean() > 0.5
        years = np.isin(first, np.arange(1900, 2101)).all() and np.isin(rest, np.arange(1900, 2101)).mean() < 0.5
        even = len(first) > 2 and np.allclose(steps, steps[0])
        if years or (even and (far or lone_integers)) or (counts_from_zero and len(first) > 3):
            return True
        if counts_from_zero and lone_integers and len(first) == 2:
            return True
        if (
            (far and len(first) > 2)
            or (even and len(first) > 4)
            or (lone_integers and (counts_from_zero or len(first) > 3))
        ):
            raise ValueError(
                f"Row {row + 1} ({self._show(row)}) could be column names or data. Use header={row + 1} "
                f"for names, or header=0 for data."
            )
        return False

    def _show(self, row: int) -> str:
        return ", ".join(map(repr, self.cells(row)[:3])) + (", ..." if len(self.columns) > 3 else "")
