"""The table inside a grid: its names and data rows, without titles, gaps, totals and side notes."""

import re

import numpy as np
import pyarrow.compute as pc

from .cells import SIDE_NOTES, Body, Column, Grid, NoTableError
from .header import Start, find_start
from .numbers import MISSING, looks_numeric
from .roles import is_numbering
from .strings import matches
from .totals import is_summary, subtotals


def find_body(grid: Grid, header: int | None) -> Body:
    start = find_start(grid, header)
    used = np.asarray(grid.filled.any(axis=0))
    stop = _find_stop(grid, start, used)
    if (comment := grid.widths != start.width).any():
        comment &= matches(grid.columns[0], r"^#+(\s|$)")
        grid.filled[:, start.data : stop] &= ~comment[start.data : stop]
    rows = start.data + np.flatnonzero((used & ~comment)[start.data : stop])
    if not len(rows):
        raise NoTableError("It has column names and no data rows. Export it again with its rows.")
    counts = np.array([np.count_nonzero(column) for column in grid.filled[:, start.data : stop]])
    names = _names(grid, start, rows, counts)
    aside = _side_notes(names, counts, len(rows))
    if aside:
        rows = rows[np.delete(grid.filled[:, rows], list(aside), axis=0).any(axis=0)]
    _check_widths(grid, start, rows, names, aside)
    rows = _with_empty_rows(grid, start, rows, counts)

    used[rows] = False
    skipped = np.flatnonzero(used)
    skipped = skipped[skipped != start.header]
    if len(skipped) > 50 + 10 * len(rows):
        raise NoTableError("Hardly any of its lines are rows of numbers. Save the table by itself, as CSV.")
    above, below = skipped[skipped < start.data], skipped[skipped >= stop]
    notes = [_skipped(grid, part, where) for part, where in ((above, "above"), (below, "below")) if len(part)]
    if gaps := rows[-1] - rows[0] + 1 - len(rows):
        first = rows[(np.diff(rows) > 1).argmax()] + 2
        notes.append(f"Skipped blank or comment rows inside the table: {gaps}, from row {first}.")
    if (totals := subtotals(grid, start, rows)).any():
        notes.append(f"Skipped rows of totals inside the table: {totals.sum()}, from row {rows[totals][0] + 1}.")
        rows = rows[~totals]
    if start.header is None:
        notes.append("No row of names was found, so the columns are numbered from 1.")

    unbroken = rows[-1] - rows[0] + 1 == len(rows)  # a slice needs no copy
    columns = {
        index: Column(name, cells[rows[0] : rows[-1] + 1] if unbroken else cells.take(rows))
        for index, (name, cells) in enumerate(zip(names, grid.columns, strict=True))
        if name or counts[index] or index < start.width
    }
    for index in aside:
        columns[index].unmeasured = SIDE_NOTES
    body = Body(list(columns.values()), rows + 1, grid.separator, notes, is_list=not len(start.numeric))
    first, *others = np.flatnonzero(counts).tolist()
    if others and start.numeric.tolist() == [first] and is_numbering(columns[first].cells):
        body.is_list, columns[first].unmeasured = True, "a counter"
    return body


def _skipped(grid: Grid, rows: np.ndarray, where: str) -> str:
    text = " ".join(" ".join(grid.row(rows[0])).split())
    span = f"row {rows[0] + 1}" if len(rows) == 1 else f"rows {rows[0] + 1} to {rows[-1] + 1}"
    return f"Skipped {span}, {where} the data: {text[:40]!r}{'...' * (len(text) > 40 or len(rows) > 1)}"


def _find_stop(grid: Grid, start: Start, in_use: np.ndarray) -> int:
    """The row after the last of the data, which footnotes and totals may follow."""
    used = start.data + np.flatnonzero(in_use[start.data :])
    while len(used) > 1:
        row = used[-1]
        if not _is_footnote(grid, start, row) and not is_summary(grid, start, row):
            break
        used = used[:-1]
    return int(used[-1]) + 1 if len(used) else start.data


def _is_footnote(grid: Grid, start: Start, row: int) -> bool:
    cells = grid.row(row)
    words = [cell for cell in cells if cell.lower() not in MISSING]
    if not words:
        return False
    if grid.separator == " " and grid.widths[row] != start.width:
        return not looks_numeric(cells).any() or cells[0].startswith("#")
    if (cells != "").sum() > max(1, start.width // 2) or looks_numeric(cells[start.numeric]).any():
        return False
    # A lone id with empty measurements is a data row, unless something sets it apart.
    in_numbers = len(start.numeric) > 1 and grid.filled[start.numeric, row].any()
    gap_above = not grid.filled[:, row - 1].any()
    return bool(gap_above or in_numbers or grid.widths[row] < start.width or re.search(r": |^[#*]|^```", words[0]))


def _names(grid: Grid, start: Start, rows: np.ndarray, counts: np.ndarray) -> list[str]:
    names = []
    if start.header is not None:
        names = grid.row(start.header)[: grid.widths[start.header]].tolist()
        if names[0] == "#" and len(names) > start.width:
            del names[0]
        names[0] = names[0].removeprefix("# ")
        unnamed = counts[len(names) : start.width] > len(rows) / 2
        last_named = max((index for index, name in enumerate(names) if name), default=0)
        one_short = len(names) == start.width - 1 and counts[last_named + 1] > len(rows) / 2
        if one_short and _are_row_names(grid, rows):
            names.insert(0, "")  # R writes no name above the row names
        elif unnamed.any() or (grid.separator == " " and len(names) > start.width):
            raise ValueError(
                f"Row {start.header + 1} has {len(names)} names, and the rows below have {start.width} fields. "
                f"Give each column one name, and quote any name or number that has {grid.separator!r} in it; "
                f"if that row holds no names, use header=0."
            )
    return names + [""] * (len(grid.columns) - len(names))


def _are_row_names(grid: Grid, rows: np.ndarray) -> bool:
    first = grid.columns[0].take(rows)
    return pc.count_distinct(first).as_py() == len(rows) and not matches(first, r"^-?\d*[.,]\d*[1-9]\d*$").all()


def _side_notes(names: list[str], counts: np.ndarray, n_rows: int) -> set[int]:
    """Mostly empty columns that a gap parts from the table, or that lack a name where the others have one."""
    aside, started, past_gap, named = set(), False, False, any(names)
    for index, (name, count) in enumerate(zip(names, counts, strict=True)):
        if not count:
            past_gap |= started and not name
        elif count < n_rows / 2 and (past_gap or (named and not name)):
            aside.add(index)
        else:
            started, past_gap = True, False
    return aside


def _check_widths(grid: Grid, start: Start, rows: np.ndarray, names: list[str], aside: set[int]) -> None:
    """A field too few or too many moves values into the wrong columns."""
    widths = grid.widths[rows]
    wrong = widths <= max((index for index in start.numeric if index not in aside), default=0)
    width = max([start.width, *(index + 1 for index, name in enumerate(names) if name)])
    if width < len(grid.columns):
        wrong |= grid.filled[width, rows]
    if grid.separator == " ":
        wrong |= widths != start.width
    if wrong.any():
        row = rows[wrong.argmax()]
        text = (grid.separator or " ").join(grid.row(row)[: grid.widths[row]])
        raise ValueError(
            f"Row {row + 1} ({text[:60]!r}) has {grid.widths[row]} fields, and the table has {start.width}. "
            f"Write NA for a missing cell, quote a value that has {grid.separator!r} in it, or delete the row."
        )


def _with_empty_rows(grid: Grid, start: Start, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """In a table of nothing but numbers and holes, a row of empty cells is data with nothing observed."""
    if np.delete(counts, start.numeric).any() or (counts[start.numeric] == len(rows)).all():
        return rows
    kept = grid.widths[: rows[-1] + 1] == start.width
    kept[rows] = True
    return start.data + np.flatnonzero(kept[start.data :])
