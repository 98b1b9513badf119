"""A DataFrame that a format's library has read, as a body."""

import numpy as np
import pandas as pd
import pyarrow as pa

from .cells import Body, Column
from .strings import TEXT


def from_frame(frame: pd.DataFrame) -> Body:
    if frame.empty:
        raise ValueError("The table has no rows or no columns. Export it again.")
    if frame.index.names != [None] or not frame.index.equals(pd.RangeIndex(len(frame))):
        frame = frame.reset_index(names=[name or "" for name in frame.index.names], allow_duplicates=True)
    columns = [column for name, series in frame.items() for column in _columns(str(name), series)]
    return Body(columns, np.arange(1, len(frame) + 1))


def _columns(name: str, series: pd.Series) -> list[Column]:
    first = series.iloc[series.notna().argmax()] if series.dtype == object else None
    if isinstance(first, np.ndarray) and first.dtype.kind == "f":
        return [Column(f"{name}[{index}]", entry) for index, entry in enumerate(_stack(name, series, first))]
    if isinstance(series.dtype, pd.CategoricalDtype):
        levels = as_text(pd.Series(series.cat.categories)).to_pylist()
        return [Column(name, as_text(series), "categories", levels=levels, ordered=series.cat.ordered)]
    if isinstance(first, bytes):  # such as images or hashes
        return [Column(name, as_text(series.str.decode("utf-8", "backslashreplace")), "bytes")]
    long_ids = series.dtype.kind in "iu" and series.hasnans and (series.abs() > 2**53).any()  # floats would round them
    if long_ids or series.dtype.kind not in "iuf":
        return [Column(name, as_text(series))]
    return [Column(name, series.to_numpy(float, na_value=np.nan) if series.hasnans else series.to_numpy())]


def _stack(name: str, series: pd.Series, first: np.ndarray) -> np.ndarray:
    """A column of vectors, such as embeddings, as one column per entry. A null is a vector of missing cells."""
    vectors = [vector if isinstance(vector, np.ndarray) else np.full_like(first, np.nan) for vector in series]
    if len({vector.shape for vector in vectors}) > 1:
        raise ValueError(
            f"Column {name!r} holds lists of different lengths. Give every row the same number, or drop it."
        )
    return np.stack(vectors, axis=1)


def as_text(series: pd.Series) -> pa.ChunkedArray:
    return pa.table([series.astype("string").fillna("").str.strip()], ["text"])[0].cast(TEXT)
