"""From a path to the body of its table, whatever the format."""

import csv
from contextlib import suppress
from pathlib import Path

from .binary import PARQUET, WORKBOOKS, read_npy, read_parquet, read_sheets
from .body import find_body
from .cells import Body, NoTableError
from .text import read_text

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def read_body(path: Path, sheet: str | None, header: int | None, separator: str | None) -> Body:
    if not path.is_file():
        problem = "This is a folder" if path.is_dir() else "There is no such file"
        raise ValueError(f"{problem}. Give the path of a CSV, text, Excel, Parquet or .npy file.")
    if header is not None and (type(header) is not int or header < 0):
        raise ValueError(f"header={header!r} is not a row number. Count from 1, or use 0 for a file without names.")
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        _refuse("a workbook", separator=separator)
        return _read_workbook(path, sheet, header)
    if suffix in (*PARQUET, ".npy"):
        _refuse(f"a {suffix} file", sheet=sheet, header=header, separator=separator)
        return read_npy(path) if suffix == ".npy" else read_parquet(path)
    _refuse("a text file", sheet=sheet)
    if separator is not None:
        separator = _SEPARATOR_NAMES.get(separator, separator)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
            raise ValueError(f"separator={separator!r} cannot part fields. Give one character, 'tab' or 'space'.")
    try:
        return find_body(read_text(path, separator), header)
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
