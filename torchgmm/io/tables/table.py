"""`read_table`: from a file to features, labels and ids."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchgmm.data.codes import missing_codes, spelt
from torchgmm.data.levels import checked_column_types, has_few_levels
from torchgmm.data.names import is_class_name, is_id_name

from . import roles
from .cells import SIDE_NOTES, Column, place
from .formats import read_body
from .roles import NoColumnError, find_columns
from .values import Values, as_written

Names = str | int | Iterable[str | int] | None


@dataclass
class Table:
    """A file's table. Every member with a row per observation has them in the file's order."""

    features: pd.DataFrame  # NaN where a cell is missing
    labels: pd.Series | None
    weights: pd.Series | None
    left_out: dict[str, str]  # column to reason
    ids: pd.DataFrame  # the left-out columns as written, but for empty ones and side notes
    rows: np.ndarray  # each row's number in the file or sheet, from 1
    notes: list[str]  # what else was skipped or assumed
    missing: tuple[float, ...] = ()  # the numbers read as missing cells, to pass on as fit_select's missing=
    column_types: str | dict[str, str] | None = None  # likewise, with the names as the file spells them
    unused_categories: list[str] = field(default_factory=list)  # left out only because most columns are measurements


def read_table(
    path: str | os.PathLike[str],
    columns: Names = None,
    exclude: Names = None,
    labels: str | int | None = None,
    sheet: str | None = None,
    *,
    weights: str | int | None = None,
    column_types: str | Mapping[str | int, str] | None = None,
    header: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    missing: str | float | Iterable[str | float] | None = None,
    encoding: str | None = None,
) -> Table:
    r"""Read a table for clustering: CSV or other text, Excel, Parquet, .npy, ARFF, SPSS, Stata, .h5ad or .fcs.

    The options from `sheet` on are rarely needed: where a file leaves something open, an error names the one to give.

    Args:
        path: The file. Its extension gives the format; any unknown one is text.
        columns: The features. By default, every column of numbers that is not in `exclude`; and every column of
            categories too, unless at least half of all these are measurements.
        exclude: Columns to leave out.
        labels: The column with known classes.
        sheet: The sheet of a workbook, or the layer or embedding of an .h5ad file.
        weights: The column with the rows' weights.
        column_types: As in `fit_select`. A column that a dict names is a feature, and if nominal or ordinal it may hold
            text. "continuous" takes only numbers.
        header: The number of the row with the names, from 1, or 0 if there is none.
        separator: What parts the fields of a text file: a character, "tab" or "space".
        decimal: The decimal mark in cells such as 1,234.
        missing: More spellings or codes of a missing cell. Without it, a far-off code such as -999 is an error;
            `()` says that there are none.
        encoding: Of a text file that is neither Unicode nor Windows-1252, such as "cp1251" or "shift_jis", or of an
            SPSS or Stata file that does not state its own.

    Returns:
        The features, labels and weights, and what was left out and why.

    Example:
        >>> import torchgmm
        >>> with open("plants.csv", "w") as file:
        ...     print("plot;height;kind", "A;1,5;oak", "B;2,25;ash", sep="\n", file=file)
        >>> table = torchgmm.read_table("plants.csv", labels="kind")
        >>> table.features["height"].tolist(), table.labels.tolist(), table.left_out
        ([1.5, 2.25], ['oak', 'ash'], {'plot': 'text'})
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal={decimal!r} is not a decimal mark. Use '.' or ','.")
    listed = [missing] if isinstance(missing, str | int | float | np.number) else missing
    codes = None if listed is None else list(listed)
    try:
        body = read_body(Path(path).expanduser(), sheet, header, separator, encoding)
        chooser = _Chooser(Values(body, decimal, codes or []), column_types)
        return chooser.table(columns, exclude, labels, weights, detect_codes=codes is None)
    except (ValueError, OSError) as error:
        kind = NoColumnError if isinstance(error, NoColumnError) else ValueError
        raise kind(f"{path}: {error}") from error.__cause__


class _Chooser:
    """Gives each column of a body its role."""

    def __init__(self, values: Values, column_types: Any) -> None:
        self.values, self.body = values, values.body
        self.names = roles.unique_names([column.header for column in self.body.columns])
        self.columns = dict(zip(self.names, self.body.columns, strict=True))
        self.named = any(column.header for column in self.body.columns)
        metadata = roles.survey_metadata(self.names)
        for name, column in self.columns.items():
            column.name = name
            column.unmeasured = column.unmeasured or ("survey metadata" if name in metadata else None)
        self.types = checked_column_types(column_types)
        if isinstance(self.types, dict):
            self.types = {find_columns(name, self.names)[0]: kind for name, kind in self.types.items()}

    def table(self, columns: Names, exclude: Names, labels: Names, weights: Names, detect_codes: bool) -> Table:
        chosen, excluded, label, weight = self._asked(columns, exclude, labels, weights)
        left_out = {}
        discrete = {name: own for name in chosen if (own := self._chosen_categories(self.columns[name])) is not None}
        measured = [name for name in chosen if name not in discrete]
        if coded := [f"{name!r} ({own})" for name in measured if (own := self.values.value_label(self.columns[name]))]:
            self.body.notes.append(f"Read as measurements in spite of value labels: {', '.join(coded)}.")
        taken = {*chosen, *label, *weight}
        for name, column in self.columns.items():
            if name in taken:
                continue
            if not (reason := "excluded" if name in excluded else self._why_left_out(column, columns is None)):
                measured.append(name)
            elif reason != "empty" or column.header or not self.named:  # otherwise it is a stray separator
                left_out[name] = reason
        features = {name: self.values.measurements(self.columns[name]) for name in measured}
        offered = {} if columns is not None or self.types == "continuous" else self._offered_categories(left_out)
        count = len(offered) + len(discrete)
        if offered and (isinstance(self.types, str) or not roles.is_mostly_measured(features.values(), count)):
            left_out = {name: reason for name, reason in left_out.items() if name not in offered}
            discrete, offered = discrete | offered, {}
        if not features and not discrete:
            reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(left_out.items())[:10])
            raise ValueError(f"No column is left to cluster ({reasons}). Name some with columns=.")
        row_weights = self.values.weights(self.columns[weight[0]]) if weight else None
        if detect_codes:
            refuse_codes(features | {name: np.asarray(row_weights) for name in weight}, self.body.rows)
        ids = [name for name, reason in left_out.items() if reason not in ("empty", SIDE_NOTES)]
        return Table(
            features=self._frame(features, discrete, self.names if columns is None else chosen),
            labels=self.values.labels(self.columns[label[0]]) if label else None,
            weights=row_weights,
            left_out=left_out,
            ids=pd.DataFrame({name: as_written(self.columns[name]) for name in ids}, range(len(self.body.rows))),
            rows=self.body.rows,
            notes=self.body.notes,
            missing=self.values.codes,
            column_types=self.types,
            unused_categories=list(offered),
        )

    def _asked(self, columns: Names, exclude: Names, labels: Names, weights: Names) -> list[list[str]]:
        """The columns that each option names, which must not clash."""
        chosen, excluded, label, weight = (find_columns(own, self.names) for own in (columns, exclude, labels, weights))
        if label and label == weight:
            raise ValueError(f"Column {label[0]!r} is both labels= and weights=. Name two columns, or drop one.")
        if len(label) > 1 or len(weight) > 1:
            raise ValueError("labels= and weights= each name one column. Give a single name.")
        others, typed = label + weight + excluded, list(self.types) if isinstance(self.types, dict) else []
        if clash := [name for name in others if name in chosen]:
            raise ValueError(f"Column {clash[0]!r} is in columns= and also in labels=, weights= or exclude=. Keep one.")
        if unused := [name for name in typed if name in others or (chosen and name not in chosen)]:
            raise ValueError(f"Column {unused[0]!r} is in column_types= but is no feature. Drop it from there.")
        return [chosen or typed, excluded, label, weight]

    def _frame(self, features: dict[str, np.ndarray], discrete: dict[str, pd.Series], order: list[str]) -> pd.DataFrame:
        """The features, with notes on their missing cells and spellings."""
        cells = features | discrete
        cells = {name: cells[name] for name in order if name in cells}
        block = None if discrete else np.stack(list(cells.values())).T  # which takes the widest of their dtypes
        frame = pd.DataFrame(cells) if block is None else pd.DataFrame(block, columns=list(cells), copy=False)
        if holes := [f"{count} in {name!r}" for name, own in cells.items() if (count := pd.isna(own).sum())]:
            self.body.notes.append(f"Missing cells: {', '.join(holes[:8])}{', ...' if len(holes) > 8 else '.'}")
        for name, words in discrete.items():
            self.values.note_spellings(name, words)
        return frame

    def _type(self, column: Column) -> str | None:
        return self.types.get(column.name) if isinstance(self.types, dict) else self.types

    def _categories(self, column: Column) -> pd.Series:
        return self.values.categories(column, self._type(column) == "ordinal")

    def _chosen_categories(self, column: Column) -> pd.Series | None:
        """For a column that the user named: None if it is to be read as numbers."""
        if (kind := self._type(column)) == "continuous":
            return None
        values, words, _ = self.values.numbers[column]
        if kind:
            declared = self.values.value_label(column) or column.levels is not None
            return self._categories(column) if words.any() or declared else None
        if not words.any() or roles.mostly_numbers(column.cells, ~np.isnan(values), words):
            return None
        return own if has_few_levels((own := self._categories(column)).nunique(), own.count()) else None

    def _offered_categories(self, left_out: dict[str, str]) -> dict[str, pd.Series]:
        """Those that have a few levels, and are not likely to be the answer."""
        names = (name for name, reason in left_out.items() if reason.startswith(("text", "categories", "value labels")))
        found = {name: self._categories(self.columns[name]) for name in names if not is_class_name(name)}
        return {name: own for name, own in found.items() if (n := own.nunique()) > 1 and has_few_levels(n, own.count())}

    def _why_left_out(self, column: Column, wanted: bool) -> str | None:
        """None for a feature. Unless any more are `wanted`, every column gets a reason."""
        values, words, unclear = self.values.numbers[column]
        if column.unmeasured != SIDE_NOTES and np.isnan(values).all() and not words.any():
            return "empty"
        if column.unmeasured:
            return column.unmeasured
        if shown := self.values.value_label(column):
            return f"value labels such as {shown}"
        corner = column is self.body.columns[0] and not column.header and self.named
        if words.any():
            if corner or is_id_name(column.name):
                return "row names" if corner else "an id"
            if not wanted or not roles.mostly_numbers(column.cells, ~np.isnan(values), words):
                return "text"
        elif unclear is None and (reason := roles.why_not_measured(column.name, values, column.cells, corner)):
            return reason
        return None if wanted else "not in columns"


def refuse_codes(columns: dict[str, np.ndarray], rows: np.ndarray) -> None:
    """The remedy lists the codes of all columns, since any missing= ends the search for them."""
    found = [(name, code) for name, values in columns.items() for code in missing_codes(values)]
    if found:
        name, code = found[0]
        raise ValueError(
            f"Column {name!r} has {spelt([code])} in {place(rows, int((columns[name] == code).argmax()))}, "
            "far from its other values. If that marks a missing cell, use "
            f"missing={spelt(sorted(code for _, code in found))}; if it is a measurement, use missing=()."
        )
