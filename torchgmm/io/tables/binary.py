"""Workbooks as grids; Parquet and .npy files as columns."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from .cells import Body, Column, Grid, transpose
from .frames import as_text, from_frame

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_sheets(path: Path, sheet: str | None) -> dict[str, Grid]:
    """The named sheet, or all of them."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [meta.name for meta in book.sheets_metadata if meta.typ == SheetTypeEnum.WorkSheet]
            if sheet is not None:
                names = [_find_sheet(sheet, names)]
            return {name: _grid(book.get_sheet_by_name(name, load_merged_cells=False)) for name in names}
    except CalamineError as error:
        raise ValueError(f"This workbook cannot be opened ({error}). Save it again, without a password.") from error


def _find_sheet(sheet: str, names: list[str]) -> str:
    for name in names:
        if name.strip().casefold() == str(sheet).strip().casefold():
            return name
    raise ValueError(f"There is no sheet {sheet!r}. Use one of {', '.join(map(repr, names))}.")


def _grid(sheet: CalamineSheet) -> Grid:
    rows = [[_spell(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    return Grid(transpose(rows), np.array([len(row) for row in rows]), None)


def _spell(cell: object) -> str:
    text = str(cell)
    if not isinstance(cell, float):
        return text
    # A fourth decimal keeps the number 1.234 apart from the text "1.234", which may mean 1234.
    return text + "0" if text[-4:-3] == "." and "e" not in text else text.removesuffix(".0")


def read_parquet(path: Path) -> Body:
    try:
        with path.open("rb") as file:  # given a path, Arrow would add a column for a folder such as year=2024
            frame = _as_frame(parquet.read_table(file))
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:  # pandas' note may be damaged too
        raise ValueError(f"This is not a whole Parquet file ({error}). Export it again.") from error
    return from_frame(frame)


def _as_frame(table: pa.Table) -> pd.DataFrame:
    frame = table.to_pandas()
    # Parquet itself keeps only text as categories; pandas leaves a note of the others.
    noted = (table.schema.pandas_metadata or {}).get("columns", ())
    categories = {column["name"] for column in noted if column["pandas_type"] == "categorical"}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in frame and name in categories:
            frame[name] = frame[name].astype("category")
        elif name in frame and column.null_count and pa.types.is_integer(column.type):
            frame[name] = pd.arrays.ArrowExtensionArray(column)  # not floats, which would round long ids
    return frame


def read_npy(path: Path) -> Body:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, SyntaxError, TokenError) as error:  # its header is parsed as Python
        raise ValueError(f"This is not a whole array of numbers ({error}). Save one with numpy.save.") from error
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"The array has shape {array.shape}. Save it as (rows, columns), with at least one of each.")
    if array.dtype.names:
        return from_frame(pd.DataFrame(array))
    columns = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(len(array), -1).T
    cells = [column if array.dtype.kind in "iuf" else as_text(pd.Series(column)) for column in columns]
    return Body([Column("", own) for own in cells], np.arange(1, len(array) + 1))
