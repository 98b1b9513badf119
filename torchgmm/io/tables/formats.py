"""From a path to the body of its table, whatever the format."""

import csv
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .arff import is_arff, read_arff
from .binary import WORKBOOKS, read_npy, read_parquet, read_sheets
from .body import find_body
from .cells import Body, NoTableError
from .single_cell import read_fcs, read_h5ad
from .statistical import read_statistical
from .text import read_text, read_utf8

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# Formats that store their columns: the reader, and the options that it takes after the path.
_STORED: dict[str, tuple[Callable[..., Body], tuple[str, ...]]] = {
    ".parquet": (read_parquet, ()),
    ".pq": (read_parquet, ()),
    ".npy": (read_npy, ()),
    ".sav": (read_statistical, ("encoding",)),
    ".zsav": (read_statistical, ("encoding",)),
    ".por": (read_statistical, ()),
    ".dta": (read_statistical, ("encoding",)),
    ".h5ad": (read_h5ad, ("sheet",)),
    ".fcs": (read_fcs, ()),
}


def read_body(path: Path, sheet: str | None, header: int | None, separator: str | None, encoding: str | None) -> Body:
    if not path.is_file():
        problem = "This is a folder" if path.is_dir() else "There is no such file"
        raise ValueError(f"{problem}. Give the path of a table, such as a CSV, Excel or Parquet file.")
    if header is not None and (type(header) is not int or header < 0):
        raise ValueError(f"header={header!r} is not a row number. Count from 1, or use 0 for a file without names.")
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        _refuse("a workbook", separator=separator, encoding=encoding)
        return _read_workbook(path, sheet, header)
    if suffix in _STORED:
        read, takes = _STORED[suffix]
        options = {"sheet": sheet, "header": header, "separator": separator, "encoding": encoding}
        taken = [options.pop(name) for name in takes]
        _refuse(f"a {suffix} file", **options)
        return read(path, *taken)
    _refuse("a text file", sheet=sheet)
    data, read_as = read_utf8(path, encoding)
    if suffix == ".arff" or is_arff(data):
        _refuse("an ARFF file", header=header, separator=separator)
        body = read_arff(data)
    else:
        body = _read_delimited(data, header, separator)
    if encoding is None and read_as.endswith("1252") and not data.isascii():
        body.notes.append("Read as Windows-1252. If letters look wrong, name the encoding, as in encoding='cp1251'.")
    return body


def _read_delimited(data: bytes, header: int | None, separator: str | None) -> Body:
    if separator is not None:
        separator = _SEPARATOR_NAMES.get(separator, separator)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
            raise ValueError(f"separator={separator!r} cannot part fields. Give one character, 'tab' or 'space'.")
    try:
        return find_body(read_text(data, separator), header)
    except csv.Error as error:
        raise ValueError(f"This does not read as a table ({error}). Check its quotes, or save it as CSV.") from error


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name}={value!r} does not apply to {kind}. Leave it out.")


def _read_workbook(path: Path, sheet: str | None, header: int | None) -> Body:
    grids = read_sheets(path, sheet)
    if len(grids) == 1:
        return find_body(next(iter(grids.values())), header)
    found: dict[str, Body | ValueError] = {}
    for name, grid in grids.items():
        try:
            with suppress(NoTableError):
                found[name] = find_body(grid, header)
        except ValueError as error:
            found[name] = error  # a table with a fault is a candidate all the same
    found = {name: body for name, body in found.items() if isinstance(body, ValueError) or not body.is_list}
    # A cover sheet may have a number or two on it.
    found = {name: body for name, body in found.items() if isinstance(body, ValueError) or len(body.rows) > 2} or found
    if not found:
        raise ValueError(
            f"None of its sheets ({', '.join(map(repr, grids))}) has a table of numbers. Name another file."
        )
    name, body = next(iter(found.items()))
    if len(found) > 1:
        raise ValueError(
            f"It has tables on the sheets {', '.join(map(repr, found))}. Choose one, as in sheet={name!r}."
        )
    if isinstance(body, ValueError):
        raise ValueError(f"Sheet {name!r}: {body}")
    body.notes.insert(0, f"Read sheet {name!r}, the only one with a table.")
    return body
