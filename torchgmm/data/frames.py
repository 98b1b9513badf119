"""Data frames: those of other libraries as pandas', and what their columns go by."""

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

Names = tuple[str | int, ...] | None  # of columns; those of pandas may be whole numbers


def is_pandas(x: Any, kind: str) -> bool:
    """Without importing pandas: if nobody has, x is none of its objects."""
    return "pandas" in sys.modules and isinstance(x, getattr(sys.modules["pandas"], kind))


def foreign(x: Any) -> Any:
    """A frame or series of polars, pyarrow or the like, wrapped by narwhals; None for anything else."""
    if isinstance(x, Tensor | np.ndarray | Sequence) or is_pandas(x, "DataFrame") or is_pandas(x, "Series"):
        return None
    import narwhals

    if (arrow := sys.modules.get("pyarrow")) and isinstance(x, arrow.RecordBatch):
        x = arrow.Table.from_batches([x])
    wrapped = narwhals.from_native(x, pass_through=True, allow_series=True)
    if isinstance(wrapped, narwhals.LazyFrame):
        raise ValueError("x is a lazy frame, whose rows have not been computed. Pass x.collect().")
    return wrapped if isinstance(wrapped, narwhals.DataFrame | narwhals.Series) else None


def as_pandas(x: Any) -> Any:
    """Any frame or series as pandas', so that one set of rules reads names, types and nulls; anything else as it is."""
    if (wrapped := foreign(x)) is None:
        return x
    converted = wrapped.to_pandas()
    return converted.rename(wrapped.name or None) if is_pandas(converted, "Series") else converted


def column_keys(x: Any) -> Names:
    """What the columns of a pandas DataFrame or of a named Series go by."""
    keys = x.columns if is_pandas(x, "DataFrame") else [x.name] if is_pandas(x, "Series") else [None]
    if list(keys) == [None]:
        return None
    return tuple(int(key) if isinstance(key, Integral) and not isinstance(key, bool) else str(key) for key in keys)


def is_numbering(names: Names) -> bool:
    """Whether columns have no names, or only pandas' default 0, 1, 2, ..."""
    return names is None or names == tuple(range(len(names)))
