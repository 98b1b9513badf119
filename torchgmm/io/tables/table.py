"""`read_table`: from a file to features, labels and ids."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchgmm.data.codes import missing_codes, spelt
from torchgmm.data.levels import has_few_levels
from torchgmm.data.names import is_id_name

from .cells import Body, place
from .discrete import in_order, is_mostly_measured, is_usable, resolved_types
from .formats import read_body
from .numbers import MISSING, NO_LABEL, NumberReader
from .roles import NoColumnError, find_columns, loose, survey_metadata, unique_names, why_not_measured
from .strings import is_one_of, joined

Names = str | int | Iterable[str | int] | None
_RUN = 1 << 16  # cells that are turned into numbers in one call, so that a wide file needs no call per column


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
        return _Columns(body, decimal, codes, column_types).table(columns, exclude, labels, weights)
    except (ValueError, OSError) as error:
        kind = NoColumnError if isinstance(error, NoColumnError) else ValueError
        raise kind(f"{path}: {error}") from error.__cause__


class _Columns:
    """Gives each column of a body its role."""

    def __init__(self, body: Body, decimal: str | None, codes: list[Any] | None, column_types: Any) -> None:
        self.body = body
        self.names = unique_names(body.names)
        self.types = resolved_types(column_types, self.names)
        self.cells = dict(zip(self.names, body.columns, strict=True))
        self.unmeasured = survey_metadata(self.names) | body.unmeasured
        self.value_labels = {self.names[index]: labels for index, labels in body.value_labels.items()}
        self.detect_codes = codes is None
        self.codes = {str(code).strip().lower() for code in codes or ()}
        first_rows = (cells[:200] for cells in body.columns[:500] if isinstance(cells, pa.ChunkedArray))
        shown = NumberReader.marks_in(first_rows)
        self.reader = NumberReader(body.separator, shown, decimal, MISSING | self.codes, body.place)
        # A row for each column that is plain numbers, in the precision that the file stores, if it stores any.
        stored = {cells.dtype for cells in body.columns if isinstance(cells, np.ndarray) and cells.dtype.kind == "f"}
        self.block = np.empty((len(self.names), len(body.rows)), np.result_type(*stored or [float]))
        step = _RUN // len(body.rows) + 1
        runs = [slice(start, start + step) for start in range(0, len(self.names), step)]
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            plain = chain.from_iterable((pool.map if len(runs) > 1 else map)(self._read_plain, runs))
        self.plain = {name: values for name, values, read in zip(self.names, self.block, plain, strict=True) if read}

    def _read_plain(self, run: slice) -> list[bool]:
        """Fill these rows of the block, in one go if every column is plain. Say which are."""
        columns, out = self.body.columns[run], self.block[run]
        together = len(columns) > 1 and all(
            isinstance(cells, pa.ChunkedArray) and self.reader.starts_plain(cells) for cells in columns
        )
        if together and self.reader.read_plain(joined(columns), out.ravel()):
            return [True] * len(columns)
        return list(map(self.reader.read_plain, columns, out))

    def _read(self, name: str, guess: bool = False) -> tuple[np.ndarray, np.ndarray]:
        if name in self.plain:
            return self.plain[name], np.zeros(len(self.body.rows), bool)
        return self.reader.read(name, self.cells[name], guess)

    def _frame(self, features: dict[str, np.ndarray]) -> pd.DataFrame:
        names, start = list(features), self.names.index(next(iter(features)))
        in_place = names == self.names[start : start + len(names)] and features.keys() <= self.plain.keys()
        block = self.block[start : start + len(names)] if in_place else np.stack(list(features.values()))
        return pd.DataFrame(block.T, columns=names, copy=False)

    def table(self, columns: Names, exclude: Names, labels: Names, weights: Names) -> Table:
        chosen, excluded, label, weight = (
            find_columns(part, self.names) for part in (columns, exclude, labels, weights)
        )
        if label and label == weight:
            raise ValueError(f"Column {label[0]!r} is both labels= and weights=. Name two columns, or drop one.")
        if len(label) > 1 or len(weight) > 1:
            raise ValueError("labels= and weights= each name one column. Give a single name.")
        if clash := [name for name in label + weight + excluded if name in chosen]:
            raise ValueError(f"Column {clash[0]!r} is in columns= and also in labels=, weights= or exclude=. Keep one.")

        if isinstance(self.types, dict):
            if unused := [
                name for name in self.types if name in label + weight + excluded or (chosen and name not in chosen)
            ]:
                raise ValueError(f"Column {unused[0]!r} is in column_types= but is no feature. Drop it from there.")
            chosen = chosen or list(self.types)
        discrete = {name: own for name in chosen if (own := self._chosen_categories(name)) is not None}
        features = {name: self._measurements(name, *self._read(name)) for name in chosen if name not in discrete}
        if coded := [f"{name!r} ({shown})" for name in features if (shown := self._labelled(name, features[name]))]:
            self.body.notes.append(f"Read as measurements in spite of value labels: {', '.join(coded)}.")
        left_out, ids = {}, {}
        for index, name in enumerate(self.names):
            if name in chosen or name in label or name in weight:
                continue
            reason = "excluded" if name in excluded else self._judge(index, features if columns is None else None)
            if reason == "empty" and not self.body.names[index] and any(self.body.names):
                continue  # a stray separator
            if reason:
                left_out[name] = reason
                if reason not in ("empty", "notes beside the table"):
                    ids[name] = self._as_written(name)
        offered = {} if columns is not None or self.types == "continuous" else self._offered_categories(left_out)
        if offered and (
            isinstance(self.types, str) or not is_mostly_measured(features.values(), len(offered) + len(discrete))
        ):
            for name in offered:
                del left_out[name], ids[name]
            discrete, offered = discrete | offered, {}
        if not features and not discrete:
            reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(left_out.items())[:10])
            raise ValueError(f"No column is left to cluster ({reasons}). Name some with columns=.")
        row_weights = self._weights(weight[0]) if weight else None
        if self.detect_codes:
            refuse_codes(features | {name: np.asarray(row_weights) for name in weight}, self.body.rows)
        holes = {name: int(count) for name, values in features.items() if (count := np.count_nonzero(np.isnan(values)))}
        holes |= {name: int(column.isna().sum()) for name, column in discrete.items() if column.hasnans}
        if holes:
            listed = ", ".join(f"{count} in {name!r}" for name, count in list(holes.items())[:8])
            self.body.notes.append(f"Missing cells: {listed}{', ...' if len(holes) > 8 else '.'}")
        return Table(
            features=self._joined(features, discrete, self.names if columns is None else chosen),
            labels=self._labels(label[0]) if label else None,
            weights=row_weights,
            left_out=left_out,
            ids=pd.DataFrame(ids, index=pd.RangeIndex(len(self.body.rows))),
            rows=self.body.rows,
            notes=self.body.notes,
            missing=tuple(sorted(filter(np.isfinite, self.reader.codes))),
            column_types=self.types,
            unused_categories=list(offered),
        )

    def _joined(
        self, features: dict[str, np.ndarray], discrete: dict[str, pd.Series], order: list[str]
    ) -> pd.DataFrame:
        columns = features | discrete
        columns = {name: columns[name] for name in order if name in columns}
        return pd.DataFrame(columns) if discrete else self._frame(columns)

    def _type(self, name: str) -> str | None:
        return self.types.get(name) if isinstance(self.types, dict) else self.types

    def _categories(self, name: str) -> pd.Series:
        """As text, or as a Categorical where the file declares them. Their order is that of any codes."""
        index, cells, ordinal = self.names.index(name), self.cells[name], self._type(name) == "ordinal"
        if isinstance(cells, np.ndarray):
            codes = pd.Series(self._read(name)[0])
            if not self._labelled(name, codes.to_numpy()):
                return codes.astype(pd.CategoricalDtype(ordered=ordinal))
            labels = {code: self.value_labels[name].get(code, f"{code:.15g}") for code in np.unique(codes.dropna())}
            return in_order(codes.map(labels), labels.values(), ordinal)
        column = self._words(cells)
        if index not in self.body.categories:
            return column
        levels, ordered = self.body.categories[index]
        return in_order(column, levels, ordered or ordinal)

    def _chosen_categories(self, name: str) -> pd.Series | None:
        """For a column that the user named: None if it is to be read as numbers."""
        if (kind := self._type(name)) == "continuous":
            return None
        values, words = self._read(name, guess=True)
        if kind:
            declared = self._labelled(name, values) or self.names.index(name) in self.body.categories
            return self._categories(name) if words.any() or declared else None
        if not words.any() or _mostly_numbers(self.cells[name], ~np.isnan(values), words):
            return None
        return column if has_few_levels((column := self._categories(name)).nunique(), column.count()) else None

    def _offered_categories(self, left_out: dict[str, str]) -> dict[str, pd.Series]:
        names = (name for name, reason in left_out.items() if reason.startswith(("text", "categories", "value labels")))
        return {name: column for name in names if is_usable(name, column := self._categories(name))}

    def _judge(self, index: int, features: dict[str, np.ndarray] | None) -> str | None:
        """Say why a column is left out, or else add it to `features`, which is None where the user chose them."""
        name = self.names[index]
        if index in self.body.aside:
            return "notes beside the table"
        cells = self.cells[name]
        values, words = self._read(name, guess=features is None or index in self.unmeasured)
        if np.isnan(values[0]) and np.isnan(values).all() and not words.any():
            return "empty"
        if index in self.unmeasured:
            return self.unmeasured[index]
        if shown := self._labelled(name, values):
            return f"value labels such as {shown}"
        corner = index == 0 and not self.body.names[0] and any(self.body.names)
        if words.any():
            if corner or is_id_name(name):
                return "row names" if corner else "an id"
            if features is None or not _mostly_numbers(cells, ~np.isnan(values), words):
                return "text"
        elif reason := why_not_measured(name, values, cells, corner):
            return reason
        if features is None:
            return "not in columns"
        features[name] = self._measurements(name, values, words)
        return None

    def _labelled(self, name: str, values: np.ndarray) -> str | None:
        """The last value label in use, as "don't know" usually is. A label on a missing cell's code is not in use."""
        labels = self.value_labels.get(name, {})
        used = [code for code in labels if (values == code).any()]
        return f"{max(used):g} = {labels[max(used)]!r}" if used else None

    def _measurements(self, name: str, values: np.ndarray, words: np.ndarray) -> np.ndarray:
        if words.any():
            first = int(words.argmax())
            cell = self.cells[name][first].as_py()[:60]
            more = f", and {words.sum() - 1} more such cells" if words.sum() > 1 else ""
            names = f" If that row holds the names, use header={self.body.rows[0]}."
            raise ValueError(
                f"Column {name!r} should hold numbers, but has {cell!r} in {self.body.place(first)}{more}. "
                f"Correct it, read it as a missing cell with missing={cell!r}, or leave the column out with "
                f"exclude={name!r}.{names if first == 0 and not any(self.body.names) else ''}"
            )
        if np.isinf(values).any():
            raise ValueError(
                f"Column {name!r} has an infinite value in {self.body.place(int(np.isinf(values).argmax()))}. "
                f"Correct it, or read it as a missing cell with missing='inf'."
            )
        return values

    def _as_written(self, name: str) -> pd.Series:
        cells = self.cells[name]
        if not isinstance(cells, np.ndarray):
            return cells.to_pandas().rename(name)
        values, labels = pd.Series(cells, name=name), self.value_labels.get(name, {})
        if not values.isin(labels).any():
            return values
        return values.map(lambda code: labels.get(code, f"{code:.15g}"), na_action="ignore")

    def _distinct_words(self, cells: pa.ChunkedArray) -> tuple[pd.Series, np.ndarray]:
        """With NaN for those that stand for a missing cell; and each cell's place among them."""
        coded = cells.dictionary_encode().combine_chunks()
        written = pa.chunked_array([coded.dictionary])
        words = written.to_pandas().str.normalize("NFC").mask(is_one_of(written, NO_LABEL | self.codes))
        return words, coded.indices.to_numpy()

    def _words(self, cells: pa.ChunkedArray) -> pd.Series:
        words, places = self._distinct_words(cells)
        return words.take(places).reset_index(drop=True)

    def _labels(self, name: str) -> pd.Series:
        cells = self.cells[name]
        if isinstance(cells, np.ndarray):
            return self._as_written(name).mask(np.isnan(self._read(name)[0]))
        labels, places = self._distinct_words(cells)
        classes = pd.Series(labels.dropna().unique())
        if classes.empty:
            raise ValueError(f"Column {name!r} is empty. Name another column as the labels.")
        if classes.str.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.0+)?").all():
            labels = labels.astype(float) if labels.hasnans else labels.astype(float).astype(int)
        elif len(alike := classes[classes.map(loose).duplicated(keep=False)]):
            self.body.notes.append(f"These labels are spelled alike but count as different classes: {list(alike[:6])}.")
        return pd.Series(labels.array.take(places), name=name, dtype=labels.dtype, copy=False)

    def _weights(self, name: str) -> pd.Series:
        values = self._measurements(name, *self._read(name))
        if (bad := ~(values >= 0)).any():
            raise ValueError(
                f"Column {name!r} has a missing or negative weight in {self.body.place(int(bad.argmax()))}. "
                "Give every row a weight; 0 leaves it out of the fit."
            )
        return pd.Series(values, name=name)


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


def _mostly_numbers(cells: pa.ChunkedArray, numbers: np.ndarray, words: np.ndarray) -> bool:
    """By cells, or by distinct values: one word such as "ND" may fill most of a column of measurements."""
    if numbers.sum() >= words.sum() or not numbers.any():
        return bool(numbers.any())
    distinct_numbers, distinct_words = (pc.count_distinct(cells.filter(part)).as_py() for part in (numbers, words))
    return bool(distinct_numbers > 2 * distinct_words)
