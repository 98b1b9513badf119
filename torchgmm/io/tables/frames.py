"""A DataFrame that a format's library has read, as a body."""

import numpy as np
import pandas as pd
import pyarrow as pa

from .cells import Body
from .strings import TEXT


def from_frame(frame: pd.DataFrame) -> Body:
    if frame.empty:
        raise ValueError("The table has no rows or no columns. Export it again.")
    body = Body([], [], np.arange(1, len(frame) + 1))
    if frame.index.names != [None] or not frame.index.equals(pd.RangeIndex(len(frame))):
        frame = frame.reset_index(names=[name or "" for name in frame.index.names], allow_duplicates=True)
    for name, series in frame.items():
        if series.dtype == object and isinstance(series.iloc[0], np.ndarray) and series.iloc[0].dtype.kind == "f":
            vectors = _stack(str(name), series)
            body.names += [f"{name}[{index}]" for index in range(len(vectors))]
            body.columns += list(vectors)
            continue
        body.names.append(str(name))
        if series.dtype.kind in "iuf":
            body.columns.append(series.to_numpy(float, na_value=np.nan) if series.hasnans else series.to_numpy())
        else:
            body.columns.append(as_text(series))
    return body


def _stack(name: str, series: pd.Series) -> np.ndarray:
    """A column of vectors, such as embeddings, as one column per entry."""
    if len({np.shape(vector) for vector in series}) > 1:
        raise ValueError(
            f"Column {name!r} holds lists of different lengths. Give every row the same number, or drop it."
        )
    return np.stack(series.tolist(), axis=1)


def as_text(series: pd.Series) -> pa.ChunkedArray:
    return pa.table([series.astype("string").fillna("").str.strip()], ["text"])[0].cast(TEXT)
