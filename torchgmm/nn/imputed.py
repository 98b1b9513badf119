"""Imputed rows, put back in the form in which they came."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchgmm.data.arrays import as_rows, column_places
from torchgmm.data.codes import Codes, blanked
from torchgmm.data.frames import as_pandas, foreign, is_pandas
from torchgmm.data.streams import is_stream
from torchgmm.data.transform import Transform


def _column(values: np.ndarray, column: Any, codes: Codes) -> Any:
    """Floats keep their dtype; any other column becomes float64 if it had a cell to fill."""
    if not (blanked(as_rows(column), codes).isnan().any() if codes else column.hasnans):
        return column
    filled = type(column)(values, index=column.index, name=column.name)
    return filled.astype(column.dtype if column.dtype.kind == "f" else np.float64)


def shaped_like(values: Any, x: Any, transform: Transform) -> Any:
    """`values` (n, width) are x with its missing cells filled, in the mixture's order of columns."""
    if (wrapped := foreign(x)) is not None:
        return _like_foreign(values, wrapped, x, transform)
    if is_pandas(x, "Series"):
        return _column(values[:, 0], x.copy(), transform.missing)
    if not is_pandas(x, "DataFrame"):
        return values[:, 0] if transform.width == 1 and not is_stream(x) and np.ndim(x) == 1 else values
    frame = x.copy()
    for place, filled in _filled_columns(values, x, transform):
        frame.isetitem(place, filled.array)
    return frame


def _filled_columns(values: np.ndarray, frame: Any, transform: Transform) -> Iterator[tuple[int, Any]]:
    """The place and the new cells of each column that had something to fill."""
    places = column_places(frame, transform.names) or range(transform.width)
    for column in transform.columns.tolist():
        cells = frame.iloc[:, places[column]]
        if (filled := _column(values[:, column], cells, transform.missing)) is not cells:
            yield places[column], filled


def _like_foreign(values: np.ndarray, wrapped: Any, x: Any, transform: Transform) -> Any:
    """Only the columns that were filled are replaced, so the others keep types that pandas lacks."""
    import narwhals

    series = isinstance(wrapped, narwhals.Series)
    frame, cells = (wrapped.to_frame(), as_pandas(x).to_frame()) if series else (wrapped, as_pandas(x))
    for place, filled in _filled_columns(values, cells, transform):
        name = frame.columns[0] if series else str(cells.columns[place])
        frame = frame.with_columns(narwhals.new_series(name, filled.to_numpy(), backend=frame.implementation))
    return (frame[:, 0] if series else frame).to_native()
