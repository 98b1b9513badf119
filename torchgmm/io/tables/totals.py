"""Rows that sum up other rows, and so are no observations."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import Grid
from .header import Start
from .numbers import MISSING, NumberReader
from .strings import matches

_TOTAL = r"(grand |sub-?)?totals?|sum|summe|gesamt"
_PLAIN = rf"{_TOTAL}|mean|average|avg|median|sd|std|std?\.? ?dev\.?"
_SUMMARY = re.compile(rf"({_PLAIN}):?", re.IGNORECASE)
# These can also name an observation, such as Max or Mean Girls.
_DOUBTFUL = re.compile(rf"\b({_PLAIN}|min(imum)?|max(imum)?|overall|all|count|standard deviation)\b|^n$", re.IGNORECASE)


def is_summary(grid: Grid, start: Start, row: int) -> bool:
    """Whether the last row so far holds totals, means or the like."""
    cells, label = grid.row(row), _label(grid, start, row)
    if _SUMMARY.fullmatch(label):
        return True
    above = grid.row(row - 1)
    if label and (not any(above) or _label(grid, start, row - 1)):
        return True
    columns = [grid.columns[index][start.data : row + 1] for index in start.numeric if cells[index]]
    if not columns or row - start.data < (2 if label else 5):
        return False
    if label:
        return all(_is_statistic(_values(grid, text)) for text in columns)
    if len(columns) < 2:
        return False
    unnamed = any(above[index] and not cells[index] for index in range(start.numeric[0]))
    # The look at the last rows spares a long file the whole sum.
    if not unnamed and not all(_tops(_values(grid, text[-50:])) for text in columns):
        return False
    return all(
        np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-6)
        or (unnamed and np.ptp(values) > 0 and np.isclose(values[-1], np.nanmean(values[:-1]), rtol=1e-3))
        for values in (_values(grid, text) for text in columns)
    )


def subtotals(grid: Grid, start: Start, rows: np.ndarray) -> np.ndarray:
    """Which of these rows are called a total, and do sum the rows just above, just below, or all the others."""
    called = np.zeros(len(rows), bool)
    for index in np.delete(np.arange(start.width), start.numeric)[:3]:
        called |= matches(grid.columns[index], rf"(?i)\b({_TOTAL})\b")[rows]
    if not called.any():
        return called
    values = np.nan_to_num(np.stack([_values(grid, grid.columns[index].take(rows)) for index in start.numeric[:50]], 1))
    running = np.cumsum(values * ~called[:, None], axis=0)
    blocks = np.diff(running[called], axis=0, prepend=0, append=running[-1:])
    claimed = values[called]
    agreeing = [
        (np.isclose(claimed, sums, rtol=1e-4) & (claimed != 0)).sum(1)
        for sums in (blocks[:-1], blocks[1:], running[-1])
    ]
    called[called] = np.max(agreeing, axis=0) >= np.maximum((claimed != 0).sum(1) / 2, 1)
    return called


def _label(grid: Grid, start: Start, row: int) -> str:
    """The row's first or last cell, if that speaks of a summary. A class called "Average" comes more than once."""
    cells = grid.row(row)
    filled = np.flatnonzero(cells != "")
    for index in (*filled[:1], *filled[-1:]):
        if row >= start.data and _DOUBTFUL.search(cells[index]):
            same = pc.sum(pc.equal(grid.columns[index][start.data :], cells[index])).as_py()
            if same == 1:
                return str(cells[index])
    return ""


def _values(grid: Grid, text: pa.ChunkedArray) -> np.ndarray:
    shown = NumberReader.marks_in([text[:200]])
    mark = "," if shown == {","} or (not shown and grid.separator == ";") else "."
    return NumberReader(grid.separator, shown, mark, MISSING).read(text).values


def _tops(values: np.ndarray) -> bool:
    return bool(abs(values[-1]) > np.fmax.reduce(np.abs(values[:-1])))


def _is_statistic(values: np.ndarray) -> bool:
    """Whether the last value is a usual statistic of the others, give or take its rounding."""
    last, rest = values[-1], values[:-1][np.isfinite(values[:-1])]
    if len(rest) < 2:
        return False
    usual = [rest.sum(), rest.mean(), np.median(rest), rest.min(), rest.max(), rest.std(ddof=1), len(rest)]
    return any(abs(round(value, digits) - last) <= 1e-6 * abs(last) for value in usual for digits in range(10))
