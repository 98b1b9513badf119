"""A column's cells as what its role calls for: measurements, categories, labels or weights."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .cells import Body, Column, place
from .numbers import MISSING, NO_LABEL, NumberReader
from .roles import loose
from .strings import is_one_of

_LONG = 5000  # rows; on shorter columns, threads only wait for each other


class Values:
    """The columns of one body. `numbers` has each one's reading as numbers, which also says where its words are."""

    def __init__(self, body: Body, decimal: str | None, missing: list[Any]) -> None:
        self.body, self.missing = body, {str(code).strip().lower() for code in missing}
        cells = [column.cells for column in body.columns]
        shown = NumberReader.marks_in(own[:200] for own in cells[:500] if isinstance(own, pa.ChunkedArray))
        reader = NumberReader(body.separator, shown, decimal, MISSING | self.missing)
        self.codes = tuple(sorted(filter(np.isfinite, reader.codes)))
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            each = pool.map if len(body.rows) > _LONG else map
            self.numbers = dict(zip(body.columns, each(reader.read, cells), strict=True))

    def measurements(self, column: Column) -> np.ndarray:
        name, (values, words, unclear), rows = column.name, self.numbers[column], self.body.rows
        if unclear is not None:
            cell = column.cells[unclear].as_py()
            raise ValueError(
                f"Column {name!r} has {cell!r} in {place(rows, unclear)}, which could be {cell.replace(',', '.')} or "
                f"{cell.replace(',', '').replace('.', '')}. Name the decimal mark with decimal='.' or decimal=','."
            )
        if words.any():
            first = int(words.argmax())
            cell = column.cells[first].as_py()[:60]
            more = f", and {words.sum() - 1} more such cells" if words.sum() > 1 else ""
            unnamed = first == 0 and not any(other.header for other in self.body.columns)
            raise ValueError(
                f"Column {name!r} should hold numbers, but has {cell!r} in {place(rows, first)}{more}. "
                f"Correct it, read it as a missing cell with missing={cell!r}, or leave the column out with "
                f"exclude={name!r}.{f' If that row holds the names, use header={rows[0]}.' * unnamed}"
            )
        if np.isinf(values).any():
            raise ValueError(
                f"Column {name!r} has an infinite value in {place(rows, int(np.isinf(values).argmax()))}. "
                f"Correct it, or read it as a missing cell with missing='inf'."
            )
        return values

    def weights(self, column: Column) -> pd.Series:
        values = self.measurements(column)
        if (bad := ~(values >= 0)).any():
            row = place(self.body.rows, int(bad.argmax()))
            raise ValueError(
                f"Column {column.name!r} has a missing or negative weight in {row}. "
                "Give every row a weight; 0 leaves it out of the fit."
            )
        return pd.Series(values, name=column.name)

    def value_label(self, column: Column) -> str | None:
        """The last one in use, as "don't know" usually is. A label on a missing cell's code is not in use."""
        used = [code for code in column.value_labels if (self.numbers[column].values == code).any()]
        return f"{max(used):g} = {column.value_labels[max(used)]!r}" if used else None

    def categories(self, column: Column, ordinal: bool) -> pd.Series:
        """As text, or as a Categorical where the file declares them. Their order is that of any codes."""
        if isinstance(column.cells, np.ndarray):
            codes = pd.Series(self.numbers[column].values)
            if not self.value_label(column):
                return codes.astype(pd.CategoricalDtype(ordered=ordinal))
            labels = {code: column.label_of(code) for code in np.unique(codes.dropna())}
            return _in_order(codes.map(labels), list(labels.values()), ordinal)
        words = self._words(column)
        return words if column.levels is None else _in_order(words, column.levels, column.ordered or ordinal)

    def labels(self, column: Column) -> pd.Series:
        if isinstance(column.cells, np.ndarray):
            return as_written(column).mask(np.isnan(self.numbers[column].values))
        labels = self._words(column)
        if (classes := pd.Series(labels.dropna().unique())).empty:
            raise ValueError(f"Column {column.name!r} is empty. Name another column as the labels.")
        if classes.str.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.0+)?").all():
            return labels.astype(float) if labels.hasnans else labels.astype(float).astype(int)
        self.note_spellings(column.name, labels)
        return labels

    def note_spellings(self, name: str, words: pd.Series) -> None:
        """Case and punctuation may be slips, or may matter, as in the genotypes AA and Aa."""
        levels = pd.Series([word for word in words.unique() if isinstance(word, str)], dtype=object)
        if len(alike := levels[levels.map(loose).duplicated(keep=False)]):
            self.body.notes.append(f"In {name!r}, these are spelled alike but count as different: {list(alike[:6])}.")

    def _words(self, column: Column) -> pd.Series:
        """With NaN for a missing cell. Words that differ only in their kind of spaces take the commonest spelling."""
        coded = column.cells.dictionary_encode().combine_chunks()
        written, places = pa.chunked_array([coded.dictionary]), coded.indices.to_numpy()
        words = written.to_pandas().str.normalize("NFC").mask(is_one_of(written, NO_LABEL | self.missing))
        by_count = words.take(np.argsort(-np.bincount(places), kind="stable"))
        usual = by_count.groupby(by_count.str.replace("[\\s\u00a0\u202f]+", " ", regex=True), dropna=False)
        return usual.transform("first").sort_index().take(places).reset_index(drop=True).rename(column.name)


def as_written(column: Column) -> pd.Series:
    """With any value labels in place of their codes."""
    if not isinstance(column.cells, np.ndarray):
        return column.cells.to_pandas().rename(column.name)
    values = pd.Series(column.cells, name=column.name)
    return values.map(column.label_of, na_action="ignore") if values.isin(column.value_labels).any() else values


def _in_order(words: pd.Series, levels: list[Any], ordered: bool) -> pd.Series:
    """As a Categorical of the `levels` that are in use."""
    known = dict.fromkeys([*levels, *words.dropna().unique()])
    return words.astype(pd.CategoricalDtype(list(known), ordered)).cat.remove_unused_categories()
