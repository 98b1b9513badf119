"""Delimited text as a grid."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from charset_normalizer import from_bytes
from pyarrow import csv as arrow_csv

from .cells import TEXT, Grid, NoTableError, transpose
from .numbers import looks_numeric

_SEPARATORS = "\t;|, "  # on equal evidence, the earlier one
_GLUED = re.compile(r"\d[\t;|, ]+[+-]?\d")


def read_text(path: Path, separator: str | None) -> Grid:
    with pa.input_stream(path) as stream:  # unpacks .gz, .bz2 and .zst
        decoded = from_bytes(stream.read()).best()
    if decoded is None:
        raise ValueError("This is not a text file. Save it as CSV, or name it .xlsx, .parquet or .npy if it is one.")
    text = str(decoded).lstrip("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise NoTableError("The file is empty. Save or export it again.")
    lines = _first_lines(text)
    split = _Split.of(lines, separator) if separator else _choose_split(lines)
    if split.separator == " ":
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    grid = _parse(text, split.separator, split.width)
    if '"' in text and len(grid) < text.count("\n") + (text[-1] != "\n"):
        _check_quotes(grid, split.width)
    return grid


def _first_lines(text: str) -> list[str]:
    """Enough to see past a long preamble, and at least a few rows of a very wide table."""
    end = 0
    for count in range(1000):
        end = text.find("\n", end) + 1 or len(text)
        if end == len(text) or (end > 100_000 and count > 10):
            break
    return text[:end].split("\n")


def _fields(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = " ".join(line.split())
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


@dataclass
class _Split:
    """How well one separator explains the first lines."""

    separator: str
    width: int  # the usual number of fields
    regular: bool  # every line with a number has that many
    headed: bool  # so does some line without one
    rows: int  # lines with a number
    score: float

    @classmethod
    def of(cls, lines: list[str], separator: str) -> "_Split":
        rows = [row for line in lines if (row := _fields(line, separator))]
        cells = np.array([cell for row in rows for cell in row], dtype=object)
        widths = np.array([len(row) for row in rows])
        numeric = looks_numeric(cells)
        with_number = np.add.reduceat(numeric, np.cumsum(widths) - widths) > 0
        width = Counter(widths[with_number] if with_number.any() else widths).most_common(1)[0][0]
        # Numbers that still have a separator between them speak against this one. Prose is full of spaces.
        glued = sum(bool(_GLUED.search(cell)) for cell in cells[~numeric])
        score = numeric.sum() * (0.6 if separator == " " else 1) - glued
        regular, headed = (widths[with_number] == width).all(), (widths[~with_number] == width).any()
        return cls(separator, int(width), bool(regular), bool(headed), int(with_number.sum()), score)


def _choose_split(lines: list[str]) -> _Split:
    sample = "".join(lines)
    splits = {mark: _Split.of(lines, mark) for mark in _SEPARATORS if mark in sample or mark in "\t "}
    most = max(split.rows for split in splits.values())
    usable = {mark: split for mark, split in splits.items() if split.width > 1 and split.rows > most / 2}
    if "\t" in usable and " " in usable:
        # Tabs that only line the columns up come in runs, and then count as spaces.
        del usable["\t" if usable[" "].regular and not usable["\t"].regular else " "]
    best = max(usable.values(), key=lambda split: (split.headed, split.score), default=None)
    whole = splits["\t"]
    if best is None:
        return whole
    # One column with decimal commas splits in two as well, but its name does not, nor do its whole numbers.
    one_column = best.separator == "," and whole.width == 1 and whole.rows >= best.rows
    return whole if one_column and not best.headed and (whole.headed or not best.regular) else best


def _parse(text: str, separator: str, width: int) -> Grid:
    """Arrow reads the rows of the usual width, and hands the others over to be slotted back in."""
    odd: dict[int, list[str]] = {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        odd[row.number - 1] = next(csv.reader(row.text.splitlines(keepends=True), delimiter=separator), [])
        return "skip"

    # Arrow would take a blank line for a row of empty cells, and a quote after a space for text.
    text = re.sub("\n(?=\n)", "\n ", text)
    if '"' in text:
        text = text.replace(f'{separator} "', f'{separator}"')
    names = [str(index) for index in range(width)]
    table = arrow_csv.read_csv(
        pa.BufferReader(text.encode()),
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
        arrow_csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False),
    )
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
