"""Variables that were not clustered, as numbers: a column for each measurement or level of a category."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchgmm.data.arrays import column_label, like_input
from torchgmm.data.frames import as_pandas, column_keys

_MOST_LEVELS = 50


class Variable(NamedTuple):
    name: str
    levels: list[Any]  # empty for a measurement
    values: np.ndarray  # (n, 1), or (n, levels) of 0 and 1; NaN throughout where a row has none


def _variable(name: str, column: Any) -> Variable:
    import pandas as pd

    if not column.notna().any():
        raise ValueError(f"{name!r} has no values. Leave it out.")
    if column.dtype.kind in "iuf":
        if np.isinf(values := column.to_numpy(float, na_value=np.nan)).any():
            raise ValueError(f"{name!r} holds infinity. Replace it, or make those cells missing.")
        return Variable(name, [], values[:, None])
    codes, levels = pd.factorize(column, sort=True)
    if len(levels) > _MOST_LEVELS:
        raise ValueError(
            f"{name!r} is not numeric, and has {len(levels):,} different values, too many for categories. "
            "Convert it to numbers, or group its values."
        )
    indicators = np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.arange(len(levels)))
    return Variable(name, list(levels), indicators)


def variables(table: Any, n_rows: int, argument: str) -> list[Variable]:
    """The columns of a table, or of one vector. Text, categories and booleans have levels."""
    import pandas as pd

    table = like_input(table, None) if isinstance(table, Tensor) else as_pandas(table)
    frame = pd.DataFrame(table) if isinstance(table, dict) or np.ndim(table) in (1, 2) else pd.DataFrame()
    if len(frame) != n_rows or frame.empty:
        raise ValueError(
            f"{argument} has {len(frame)} rows and {frame.shape[1]} columns, and x has {n_rows} rows. "
            "Give a table or a vector with a row for each, in the same order."
        )
    names, columns = column_keys(frame), frame.infer_objects().items()
    return [_variable(column_label(names, place), column) for place, (_, column) in enumerate(columns)]
