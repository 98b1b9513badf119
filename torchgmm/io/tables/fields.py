"""Delimited UTF-8 as a grid."""

import csv
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from .cells import Grid, transpose
from .numbers import looks_numeric
from .strings import TEXT, joined, matches


def parse(data: bytes, separator: str, width: int) -> Grid:
    """`width` is the usual number of fields in a row."""
    if width == 1:  # pandas writes a lone missing cell so, to tell it from a blank line
        data = re.sub(b'\n""(?=\r?\n|\r?$)', b"\nNA", data)
    if separator == " ":
        data = _single_spaced(_with_newlines(data))
    elif b" " in data and b'"' in data:  # Arrow would take a quote after a space for text
        data = data.replace(f'{separator} "'.encode(), f'{separator}"'.encode())
    with suppress(pa.ArrowInvalid):  # most files have nothing but rows of `width` fields
        table = _read(data, separator, width, None)
        if len(table) == _count_lines(data):
            return Grid(table.columns, np.full(len(table), width), separator)
    data = _with_newlines(data)
    grid = Grid(*_read_ragged(data, separator, width), separator)
    if b'"' in data and len(grid) < _count_lines(data):
        _check_quotes(grid, width)
    return grid


def _single_spaced(data: bytes) -> bytes:
    """Runs of spaces and tabs as one space, and none at either end of a line."""
    data = data.replace(b"\t", b" ")
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    return data.replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")


def _with_newlines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (not data.endswith(b"\n"))


def _read(data: bytes, separator: str, width: int, set_aside: Callable[[arrow_csv.InvalidRow], str] | None) -> pa.Table:
    """On all cores if every line is a row of `width` fields. Arrow numbers the rows only on one."""
    names, regular = [str(index) for index in range(width)], set_aside is None
    # Each block costs some time for every column, so a wide file gets as few as keep the cores busy.
    block = max(1 << 22, width << 6, min(width << 16, len(data) // pa.cpu_count() + (width << 6), 1 << 28))
    return arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(column_names=names, use_threads=regular and len(data) > block, block_size=block),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=not regular,
            ignore_empty_lines=regular,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False),
    )


def _read_ragged(data: bytes, separator: str, width: int) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Arrow reads the rows of the usual width, and hands the others over to be slotted back in."""
    odd: dict[int, list[str]] = {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        odd[row.number - 1] = next(csv.reader(row.text.splitlines(keepends=True), delimiter=separator), [])
        return "skip"

    # Arrow would take a blank line for a row of empty cells.
    table = _read(re.sub(b"\n(?=\n)", b"\n ", data), separator, width, set_aside)
    widths = np.full(len(table) + len(odd), width)
    if not odd:
        return table.columns, widths
    widths[list(odd)] = [len(row) for row in odd.values()]
    order = np.argsort(np.concatenate([np.delete(np.arange(len(widths)), list(odd)), list(odd)]), kind="stable")
    extra = transpose([row + [""] * (width - len(row)) for row in odd.values()])
    blank = pa.chunked_array([pa.repeat(pa.scalar("", TEXT), len(table))])
    return [joined(parts).take(order) for parts in zip_longest(table.columns, extra, fillvalue=blank)], widths


def _check_quotes(grid: Grid, width: int) -> None:
    """A quote that is never closed swallows the rows after it."""
    field = f"[^\n{grid.separator}]*"
    row_like = rf"\n{field}([{grid.separator}]{field}){{{min(width - 1, 50)}}}"
    for column in grid.columns:
        for index in np.flatnonzero(matches(column, row_like)):
            lines = column[index].as_py().split("\n")
            rows = [line.split(grid.separator) for line in lines[1:]]
            if any(len(row) == width and looks_numeric(row).any() for row in rows):
                raise ValueError(
                    f"Row {index + 1} opens a quote at {lines[0][:40]!r} that runs on over the next rows. "
                    "Close the quote, or remove it."
                )
