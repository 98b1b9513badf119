"""Rows of numbers put back into tables, with each discrete column's own levels."""

from typing import Any

import numpy as np
from torch import Tensor

from torchgmm.data.arrays import as_numbers, column_places
from torchgmm.data.frames import as_pandas, foreign, is_pandas
from torchgmm.data.items import ORDINAL, PILE, Item
from torchgmm.data.streams import is_stream
from torchgmm.data.typed import TypedTransform


def _levels(item: Item, values: np.ndarray) -> np.ndarray:
    order = item.values.argsort()
    return np.array(item.levels, object)[order[item.values[order].searchsorted(values)]]


def as_sample(rows: Tensor, transform: TypedTransform) -> Any:
    """The used columns of `rows` (n, width): as a DataFrame if any holds text."""
    if not any(item.is_text for item in transform.items.listed):
        return rows[:, list(transform.types)]
    import pandas as pd

    values = rows.cpu().numpy()
    columns: dict[int, Any] = {column: values[:, column] for column in transform.types}
    for item in transform.items.listed:
        if item.type != PILE:
            cells = _levels(item, values[:, item.column]).tolist()
            columns[item.column] = pd.Categorical(cells, item.levels, ordered=item.type == ORDINAL)
    return pd.DataFrame({transform.key(column): cells for column, cells in columns.items()})


def _filled(column: Any, missing: np.ndarray, values: np.ndarray, item: Item | None) -> Any:
    """The column keeps its dtype if that can hold the new cells."""
    import pandas as pd

    if item is None:
        return pd.Series(values, column.index).astype(column.dtype if column.dtype.kind == "f" else float)
    cells = column.to_numpy(object, copy=True)
    levels, dtype = _levels(item, values[missing]), column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        spelt = {str(category): category for category in dtype.categories}  # intervals and the like are held as text
        levels[:] = [spelt.get(level, level) for level in levels]
        new = [level for level in dict.fromkeys(levels) if level not in dtype.categories]
        dtype = column.cat.add_categories(new).dtype
    elif item.is_text and dtype.kind in "biuf":  # as when every cell was missing
        dtype = object
    cells[missing] = levels
    return pd.Series(cells, column.index).astype(dtype)


def filled_like(values: Any, x: Any, transform: TypedTransform) -> Any:
    """`values` (n, width) are x as numbers, with its missing cells filled."""
    if is_pandas(x, "Series"):
        return filled_like(values, x.to_frame(), transform).iloc[:, 0].rename(x.name)
    if not is_pandas(frame := as_pandas(x), "DataFrame"):
        return values[:, 0] if transform.width == 1 and not is_stream(x) and np.ndim(x) == 1 else values
    places = column_places(frame, transform.names) or range(transform.width)
    items = {item.column: item for item in transform.items.listed if item.type != PILE}
    numbers, changed = transform.encoded(frame), {}
    for column in transform.types:
        place = places[column]
        missing = ~(np.asarray(as_numbers(numbers.iloc[:, place])) == values[:, column])
        if missing.any():
            changed[place] = _filled(frame.iloc[:, place], missing, values[:, column], items.get(column))
    if (wrapped := foreign(x)) is None:
        frame = frame.copy()
        for place, cells in changed.items():
            frame.isetitem(place, cells.array)
        return frame
    import narwhals

    for place, cells in changed.items():
        name = str(frame.columns[place])
        series = narwhals.new_series(name, cells.tolist(), backend=wrapped.implementation)
        dtype = wrapped.schema[name]
        keeps_dtype = dtype != narwhals.Unknown and (dtype.is_float() or cells.dtype.kind != "f")
        wrapped = wrapped.with_columns(series.cast(dtype) if keeps_dtype else series)
    return wrapped.to_native()
