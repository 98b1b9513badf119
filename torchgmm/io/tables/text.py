"""A text file's encoding and separator."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path

import chardet
import numpy as np
import pyarrow as pa

from .cells import Grid, NoTableError
from .fields import parse
from .numbers import looks_numeric

_SEPARATORS = "\t;|, "  # on equal evidence, the earlier one
# A table has too few words to tell code pages apart: with any further one, Größe comes out as Chinese or Thai.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "ascii", "cp1252")
_GLUED = re.compile(r"\d[\t;|, ]+[+-]?\d")


def read_utf8(path: Path, encoding: str | None) -> tuple[bytes, str]:
    """The file's text as UTF-8, and the encoding that it was read in."""
    with pa.input_stream(path) as stream:  # unpacks .gz, .bz2 and .zst
        try:
            data = stream.read()
        except OSError as error:
            raise ValueError(f"It is cut short or damaged ({error}). Copy or export it again.") from error
    encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("This is not a text file. Save it as CSV, or give it its format's extension, such as .xlsx.")
    try:
        return data.decode(encoding).removeprefix("\ufeff").encode(), encoding
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"It does not read as {encoding} ({error}). Save it as UTF-8, or name its encoding, as in encoding='cp932'."
        ) from error


def read_text(data: bytes, separator: str | None) -> Grid:
    if not data or data.isspace():
        raise NoTableError("The file is empty. Save or export it again.")
    lines = _first_lines(data)
    split = _Split.of(lines, separator) if separator else _choose_split(lines)
    return parse(data, split.separator, split.width)


def _first_lines(data: bytes) -> list[str]:
    """Enough to see past a long preamble, and at least a few rows of a very wide table."""
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8")
    lines = text.readlines(100_000)[:1000]
    return [line.rstrip("\n") for line in lines + list(islice(text, max(12 - len(lines), 0)))]


def _fields(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = re.sub("[ \t]+", " ", line).strip(" ")
    if '"' in line:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return line.split(separator) if line else []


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
        cells = list(chain.from_iterable(rows))
        widths = np.array([len(row) for row in rows])
        numeric = looks_numeric(cells)
        with_number = np.add.reduceat(numeric, np.cumsum(widths) - widths) > 0
        width = Counter((widths[with_number] if with_number.any() else widths).tolist()).most_common(1)[0][0]
        # Numbers that still have a separator between them speak against this one. Prose is full of spaces.
        glued = sum(bool(_GLUED.search(cell)) for cell in compress(cells, (~numeric).tolist()))
        score = numeric.sum() * (0.6 if separator == " " else 1) - glued
        regular, headed = (widths[with_number] == width).all(), (widths[~with_number] == width).any()
        return cls(separator, int(width), bool(regular), bool(headed), int(with_number.sum()), score)


def _choose_split(lines: list[str]) -> _Split:
    sample = "".join(lines)
    splits = {
        mark: _Split.of(lines, mark) for mark in _SEPARATORS if mark in sample or (mark == " " and "\t" in sample)
    }
    for mark, split in splits.items():  # with no number to go by, one that gives every line the same fields
        if (
            not split.rows
            and mark != " "
            and split.width > 1
            and {len(_fields(line, mark)) for line in lines if line} == {split.width}
        ):
            return split
    most = max((split.rows for split in splits.values()), default=0)
    usable = {mark: split for mark, split in splits.items() if split.width > 1 and split.rows > most / 2}
    if "\t" in usable and " " in usable:
        # Tabs that only line the columns up come in runs, and then count as spaces.
        del usable["\t" if usable[" "].regular and not usable["\t"].regular else " "]
    best = max(usable.values(), key=lambda split: (split.headed, split.score), default=None)
    if best and (best.separator != "," or best.headed):
        return best
    # One column with decimal commas splits in two as well, but its name does not, nor do its whole numbers.
    whole = splits.get("\t") or _Split.of(lines, "\t")
    one_column = best is None or (whole.width == 1 and whole.rows >= best.rows and (whole.headed or not best.regular))
    return best if best and not one_column else whole
