"""Delimited UTF-8 as a grid."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from .cells import TEXT, Grid, transpose
from .numbers import looks_numeric

_PIECE = 1 << 18  # bytes that stay in the cache


def parse(data: bytes, separator: str, width: int) -> Grid:
    """`width` is the usual number of fields in a row."""
    if width == 1:  # pandas writes a lone missing cell so, to tell it from a blank line
        data = re.sub(b'\n""(?=\r?\n|\r?$)', b"\nNA", data)
    if separator == " ":
        data = b"".join(_single_spaced(data))
    elif b" " in data and b'"' in data:  # Arrow would take a quote after a space for text
        data = data.replace(f'{separator} "'.encode(), f'{separator}"'.encode())
    with suppress(pa.ArrowInvalid):
        table = _read(data, separator, width, None)
        if len(table) == _count_lines(data):
            return Grid(table.columns, np.full(len(table), width), separator)
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    grid = _parse_ragged(data, separator, width)
    if b'"' in data and len(grid) < _count_lines(data):
        _check_quotes(grid, width)
    return grid


def _single_spaced(data: bytes) -> Iterator[bytes]:
    """Runs of spaces and tabs as one space, and none at either end of a line."""
    stream = io.BytesIO(data)
    while piece := stream.read(_PIECE) + stream.readline():
        letters = np.frombuffer(b"\n" + piece.replace(b"\t", b" ") + b"\n", np.uint8)
        blank, line_end = letters == ord(" "), (letters == ord("\n")) | (letters == ord("\r"))
        spare = blank[1:] & (blank | line_end)[:-1]
        kept = letters[1:][~spare] if spare.any() else letters[1:]
        if (blank[:-1] & line_end[1:]).any():
            yield kept.tobytes().replace(b" \n", b"\n").replace(b" \r", b"\r")[:-1]
        else:
            yield kept[:-1].tobytes()


def _count_lines(data: bytes) -> int:
    letters = np.frombuffer(data, np.uint8)
    pieces = (letters[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    return sum(int(np.count_nonzero(piece == ord("\n"))) for piece in pieces) + (not data.endswith(b"\n"))


def _read(data: bytes, separator: str, width: int, set_aside: Callable[[arrow_csv.InvalidRow], str] | None) -> pa.Table:
    """On all cores if every line is a row of `width` fields. Arrow numbers the rows only on one."""
    names, regular = [str(index) for index in range(width)], set_aside is None
    return arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(column_names=names, use_threads=regular, block_size=1 << (22 if width < 50 else 24)),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=not regular,
            ignore_empty_lines=regular,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False),
    )


def _parse_ragged(data: bytes, separator: str, width: int) -> Grid:
    """Arrow reads the rows of the usual width, and hands the others over to be slotted back in."""
    odd: dict[int, list[str]] = {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        odd[row.number - 1] = next(csv.reader(row.text.splitlines(keepends=True), delimiter=separator), [])
        return "skip"

    # Arrow would take a blank line for a row of empty cells.
    table = _read(re.sub(b"\n(?=\n)", b"\n ", data), separator, width, set_aside)
    widths = np.full(len(table) + len(odd), width)
    if not odd:
        return Grid(table.columns, widths, separator)
    widths[list(odd)] = [len(row) for row in odd.values()]
    order = np.argsort(np.concatenate([np.delete(np.arange(len(widths)), list(odd)), list(odd)]), kind="stable")
    extra = transpose([row + [""] * (width - len(row)) for row in odd.values()])
    usual = table.columns + [pa.chunked_array([pa.repeat(pa.scalar("", TEXT), len(table))])] * (len(extra) - width)
    columns = [pa.chunked_array(a.chunks + b.chunks, TEXT).take(order) for a, b in zip(usual, extra, strict=True)]
    return Grid(columns, widths, separator)


def _check_quotes(grid: Grid, width: int) -> None:
    """A quote that is never closed swallows the rows after it."""
    field = f"[^\n{grid.separator}]*"
    row_like = rf"\n{field}([{grid.separator}]{field}){{{min(width - 1, 50)}}}"
    for column in grid.columns:
        for index in np.flatnonzero(pc.match_substring_regex(column, row_like).to_numpy()):
            lines = column[index].as_py().split("\n")
            rows = [np.array(line.split(grid.separator), dtype=object) for line in lines[1:]]
            if any(len(row) == width and looks_numeric(row).any() for row in rows):
                raise ValueError(
                    f"Row {index + 1} opens a quote at {lines[0][:40]!r} that runs on over the next rows. "
                    "Close the quote, or remove it."
                )
