"""Delimited UTF-8 as a grid."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from .cells import Grid, transpose
from .numbers import looks_numeric
from .strings import TEXT, joined, matches

_PIECE = 1 << 18  # bytes that stay in the cache
_MARGIN = 1 << 16  # bytes at either end of a file that hold any titles and footnotes


def parse(data: bytes, separator: str, width: int) -> Grid:
    """`width` is the usual number of fields in a row."""
    if width == 1:  # pandas writes a lone missing cell so, to tell it from a blank line
        data = re.sub(b'\n""(?=\r?\n|\r?$)', b"\nNA", data)
    if separator == " ":
        data = b"".join(_single_spaced(data))
    elif b" " in data and b'"' in data:  # Arrow would take a quote after a space for text
        data = data.replace(f'{separator} "'.encode(), f'{separator}"'.encode())
    if (table := _read_regular(data, 0, len(data), separator, width)) is not None:
        return Grid(table.columns, np.full(len(table), width), separator)
    return _parse_framed(data, separator, width) or _parse_ragged(_with_newlines(data), separator, width)


def _read_regular(data: bytes, start: int, stop: int, separator: str, width: int) -> pa.Table | None:
    """This stretch, if every line of it is a row of `width` fields."""
    stretch = memoryview(data)[start:stop]
    with suppress(pa.ArrowInvalid):
        table = _read(stretch, separator, width, None)
        if len(table) == _count_lines(stretch):
            return table
    return None


def _parse_framed(data: bytes, separator: str, width: int) -> Grid | None:
    """A long file whose odd lines all lie near its ends, if it is one: only those ends need the slow way."""
    start, stop = data.find(b"\n", _MARGIN) + 1, data.rfind(b"\n", 0, -_MARGIN) + 1
    head, tail = data[:start], data[stop:]
    if not 0 < start < stop or head.count(b'"') % 2 or tail.count(b'"') % 2:  # a quote may cross the cut
        return None
    columns, widths = _read_ragged(_with_newlines(head + tail), separator, width)
    if (
        len(widths) != _count_lines(head + tail)
        or (middle := _read_regular(data, start, stop, separator, width)) is None
    ):
        return None
    top = _count_lines(head)
    parts = zip(columns, _padded(middle, len(columns)), strict=True)
    columns = [joined([outer[:top], inner, outer[top:]]) for outer, inner in parts]
    return Grid(columns, np.concatenate([widths[:top], np.full(len(middle), width), widths[top:]]), separator)


def _parse_ragged(data: bytes, separator: str, width: int) -> Grid:
    grid = Grid(*_read_ragged(data, separator, width), separator)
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


def _with_newlines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _count_lines(data: bytes | memoryview) -> int:
    letters = np.frombuffer(data, np.uint8)
    pieces = (letters[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    return sum(int(np.count_nonzero(piece == ord("\n"))) for piece in pieces) + (data[-1:] != b"\n")


def _read(
    data: bytes | memoryview, separator: str, width: int, set_aside: Callable[[arrow_csv.InvalidRow], str] | None
) -> pa.Table:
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
    return [joined(parts).take(order) for parts in zip(_padded(table, len(extra)), extra, strict=True)], widths


def _padded(table: pa.Table, width: int) -> list[pa.ChunkedArray]:
    empty = (pa.chunked_array([pa.repeat(pa.scalar("", TEXT), len(table))]) for _ in range(table.num_columns, width))
    return [*table.columns, *empty]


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
