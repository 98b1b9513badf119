"""Imputed rows, put back in the form in which they came."""

from typing import Any

import numpy as np

from torchgmm.data.arrays import as_rows, column_names, is_pandas
from torchgmm.data.codes import Codes, blanked
from torchgmm.data.streams import is_stream
from torchgmm.data.transform import Transform


def _column(values: np.ndarray, column: Any, codes: Codes) -> Any:
    """Floats keep their dtype; any other column becomes float64 if it had a cell to fill."""
    if not blanked(as_rows(column), codes).isnan().any():
        return column
    filled = type(column)(values, index=column.index, name=column.name)
    return filled.astype(column.dtype if column.dtype.kind == "f" else np.float64)


def shaped_like(values: Any, x: Any, transform: Transform) -> Any:
    """`values` (n, width) are x with its missing cells filled, in the mixture's order of columns."""
    if is_pandas(x, "Series"):
        return _column(values[:, 0], x.copy(), transform.missing)
    if not is_pandas(x, "DataFrame"):
        return values[:, 0] if transform.width == 1 and not is_stream(x) and np.ndim(x) == 1 else values
    frame, names, present = x.copy(), transform.names, column_names(x)
    for column in transform.columns.tolist():
        place = column if names is None or present in (None, names) else present.index(names[column])  # type: ignore[union-attr]
        cells = x.iloc[:, place]
        if (transform.missing or cells.hasnans) and (
            filled := _column(values[:, column], cells, transform.missing)
        ) is not cells:
            frame.isetitem(place, filled.array)
    return frame
