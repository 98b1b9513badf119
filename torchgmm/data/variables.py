"""Variables that are not clustered, as numbers: a column for each measurement or level of a category."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchgmm.data.arrays import as_numbers, column_label, like_input, listed
from torchgmm.data.codes import Codes, is_code, missing_codes, spelt
from torchgmm.data.frames import as_pandas, column_keys, is_pandas
from torchgmm.data.reader import TableReader

_MOST_LEVELS = 50


class Variable(NamedTuple):
    name: str
    levels: list[Any]  # empty for a measurement

    @classmethod
    def of(cls, name: str, column: Any) -> "Variable":
        """Text, categories and booleans have levels."""
        if not column.notna().any():
            raise ValueError(f"{name!r} has no values. Leave it out.")
        levels = [] if column.dtype.kind in "iuf" else list(column.factorize(sort=True)[1])
        if len(levels) > _MOST_LEVELS:
            raise ValueError(
                f"{name!r} is not numeric, and has {len(levels):,} different values, too many for categories. "
                "Convert it to numbers, or group its values."
            )
        return cls(name, levels)

    def values(self, column: Any) -> np.ndarray:
        """(n, 1), or (n, levels) of 0 and 1; NaN throughout where a row has none."""
        if not self.levels:
            if np.isinf(values := np.asarray(as_numbers(column.rename(self.name)), float)).any():
                raise ValueError(f"{self.name!r} holds infinity. Replace it, or make those cells missing.")
            return values[:, None]
        (codes, found), known = column.factorize(), [_text(level) for level in self.levels]
        if unseen := [repr(text) for text in map(_text, found) if text not in known]:
            raise ValueError(
                f"{self.name!r} has {listed(unseen)}, and its levels in the fit were {listed(known)}. "
                "Recode those cells, or make them missing."
            )
        indicators = [[text == level for level in known] for text in map(_text, found)]
        return np.array([*indicators, [np.nan] * len(known)], float)[codes]


def _text(level: Any) -> str:
    """A missing cell turns whole numbers into floats, which are still the same levels."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def _is_a_few_words(table: Any, n_rows: int) -> bool:
    return isinstance(table, list) and 0 < len(table) < min(n_rows, 20) and all(isinstance(own, str) for own in table)


def _blanked(column: Any, codes: Codes) -> Any:
    if not codes:
        return column
    if column.dtype.kind == "f":  # in which a code may have been rounded
        return column.mask(is_code(column.to_numpy(float, na_value=np.nan), codes))
    return column.mask(column.isin(codes)).infer_objects()


def named_columns(table: Any, n_rows: int, argument: str, codes: Codes = ()) -> dict[str, Any]:
    """The columns of a table, or one vector, as pandas Series. Those `codes` are missing cells."""
    import pandas as pd

    if isinstance(table, str) or (n_rows > 1 and _is_a_few_words(table, n_rows)):
        raise ValueError(f"{argument}={table!r} holds names. Pass those columns themselves, and leave them out of x.")
    table = like_input(table, None) if isinstance(table, Tensor) else as_pandas(table)
    frame = pd.DataFrame(table) if isinstance(table, dict) or np.ndim(table) in (1, 2) else pd.DataFrame()
    if len(frame) != n_rows or not frame.shape[1]:
        raise ValueError(
            f"{argument} has {len(frame)} rows and {frame.shape[1]} columns, and x has {n_rows} rows. "
            "Give a table or a vector with a row for each, in the same order."
        )
    names, columns = column_keys(frame), frame.infer_objects().items()
    found = {column_label(names, place): _blanked(column, codes) for place, (_, column) in enumerate(columns)}
    if len(found) < frame.shape[1]:
        raise ValueError(f"{argument} has several columns of one name. Rename them, or give each once.")
    return found


def refuse_codes_in(columns: dict[str, Any]) -> None:
    """For `named_columns` of which nobody has said whether they hold no-data codes. One -9999 would ruin a slope."""
    for name, column in columns.items():
        if column.dtype.kind in "iuf" and (codes := missing_codes(column.to_numpy(float, na_value=np.nan))):
            raise ValueError(
                f"{name!r} has {spelt(codes)}, far from its other values. If that marks a missing cell, pass "
                f"missing={spelt(codes)}; if it is a measurement, pass missing=()."
            )


def check_same_order(x: Any, table: Any, argument: str) -> None:
    """Rows are matched by position. Refuse pandas tables whose indexes say that one is the other, reordered."""
    if not all(is_pandas(own, "DataFrame") or is_pandas(own, "Series") for own in (x, table)):
        return
    ours, theirs = x.index, table.index
    if len(ours) == len(theirs) and not ours.equals(theirs) and ours.is_unique and ours.isin(theirs).all():
        raise ValueError(
            f"{argument} has the index of x in another order, and rows are matched by position. Pass "
            f"{argument}.loc[x.index], or {argument}.set_axis(x.index) if the rows already match."
        )


def complete_weights(matrix: np.ndarray, sample_weight: Any) -> Any:
    """The rows' weights, but 0 for those with NaN in a design matrix."""
    if (complete := ~np.isnan(matrix).any(1)).all():
        return sample_weight
    if not complete.any():
        raise ValueError("No row has every covariate. Leave out those that are mostly missing.")
    weight = TableReader(matrix, sample_weight).weights
    return complete * (1.0 if weight is None else weight.cpu().numpy())


class Design(NamedTuple):
    """The predictors of a regression. A category's first level is what its others are compared with."""

    variables: tuple[Variable, ...]

    @classmethod
    def of(cls, covariates: Any, n_rows: int, codes: Codes = ()) -> "Design":
        found = [Variable.of(*own) for own in named_columns(covariates, n_rows, "covariates", codes).items()]
        if constant := [own.name for own in found if len(own.levels) == 1]:
            raise ValueError(f"{constant[0]!r} has one value, so it predicts nothing. Leave it out.")
        return cls(tuple(Variable(name, list(map(_text, levels))) for name, levels in found))

    @property
    def names(self) -> list[str]:
        return [own.name for own in self.variables]

    @property
    def terms(self) -> list[str]:
        """The names of the columns of `matrix`."""
        return [f"{name} = {own}" if levels else name for name, levels in self.variables for own in levels[1:] or [0]]

    def matrix(self, covariates: Any, n_rows: int, codes: Codes = ()) -> np.ndarray:
        """(n, terms), with NaN for a missing cell. Columns go by name, or by position if either side has none."""
        columns, names = named_columns(covariates, n_rows, "covariates", codes), self.names
        if absent := [repr(name) for name in names if name not in columns]:
            unnamed = [column_label(None, place) for place in range(len(columns))]
            if len(columns) != len(names) or unnamed not in (names, list(columns)):
                raise ValueError(f"covariates lacks {listed(absent)}. Give the columns that the fit had.")
            columns = dict(zip(names, columns.values(), strict=True))
        return np.concatenate([own.values(columns[own.name])[:, bool(own.levels) :] for own in self.variables], 1)
