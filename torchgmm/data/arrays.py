"""What users pass as data, turned into 2-D tensors; and results turned back."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.devices import returned, workable
from torchgmm.data.frames import Names, as_pandas, column_keys, is_numbering, is_pandas


def column_label(names: Names, column: int) -> str:
    key = column if names is None else names[column]
    return key if isinstance(key, str) else f"column {key}"


def cell_label(names: Names, row: int, column: int) -> str:
    return f"row {row}, column {column if names is None else names[column]}"


def listed(items: Sequence[str], most: int = 8) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def column_places(frame: Any, names: Names) -> list[int] | None:
    """Where each of `names` is among the frame's columns; None if the columns are to be taken as they come."""
    keys = column_keys(frame)
    if names is None or keys is None or keys == names:
        return None
    wanted, present = [str(name) for name in names], [str(key) for key in keys]  # Arrow and CSV turn 0 into "0"
    places = {name: place for place, name in enumerate(present)}
    if absent := [repr(name) for name in names if str(name) not in places]:
        # A default numbering on one side says nothing about the names on the other.
        if is_numbering(keys) or (is_numbering(names) and len(absent) == len(names) and isinstance(keys[0], str)):
            return None
        raise ValueError(
            f"x lacks the columns {listed(absent)}. Supply them under those names, "
            "or pass an array whose columns are in the original order."
        )
    counts = Counter(wanted + present)
    if repeated := [repr(name) for name in dict.fromkeys(wanted) if counts[name] > 2]:
        raise ValueError(f"Several columns are named {listed(repeated)}, so they cannot be matched. Rename them.")
    return [places[name] for name in wanted]


def _numeric(array: np.ndarray, what: str) -> np.ndarray:
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), np.nan, _numeric(array.data, what))
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "c":
        raise ValueError(f"{what} holds complex numbers. Pass the real and imaginary parts as separate columns.")
    if array.dtype.kind not in "OUST":
        raise ValueError(f"{what} holds {array.dtype} values, not numbers. Convert them to numbers, or leave them out.")
    for value in array.flat:
        if isinstance(value, str | bytes):
            raise ValueError(
                f"{what} holds text, such as {str(value)!r}, and only numbers can be clustered. "
                "Leave the text columns out or convert them, and write missing cells as NaN."
            )
    import pandas as pd

    try:
        return np.where(pd.isna(array), np.nan, array).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} holds values that are not real numbers ({error}). Convert or remove them.") from None


def _frame_values(frame: Any) -> np.ndarray:
    dtypes = list(frame.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        return frame.to_numpy()
    float32 = all(dtype.kind == "f" and getattr(dtype, "subtype", dtype).itemsize <= 4 for dtype in dtypes)
    values = np.empty(frame.shape, np.float32 if float32 else np.float64, order="F")
    for index, (name, column) in enumerate(frame.items()):
        column = column.sparse.to_dense() if hasattr(column.dtype, "fill_value") else column
        if column.dtype.kind in "biuf":
            values[:, index] = column.to_numpy(values.dtype, na_value=np.nan)
        else:
            values[:, index] = _numeric(column.to_numpy(), f"Column {name!r}")
    return values


def as_numbers(x: Any, what: str = "x") -> Tensor | np.ndarray:
    """A dense, real tensor or array of any shape, without a copy where x is one already."""
    if isinstance(x, Tensor):
        if x.layout != torch.strided:
            raise ValueError(f"{what} is sparse. Pass {what}.to_dense().")
        if x.is_complex():
            raise ValueError(f"{what} holds complex numbers. Pass the real and imaginary parts as separate columns.")
        return workable(x)
    if is_pandas(x := as_pandas(x), "Series"):
        return _frame_values(x.to_frame(what if x.name is None else x.name))[:, 0]
    if is_pandas(x, "DataFrame"):
        return _frame_values(x)
    if hasattr(x, "toarray"):
        raise ValueError(f"{what} is sparse. Pass {what}.toarray().")
    if not hasattr(x, "__array__") and (isinstance(x, str | bytes) or not isinstance(x, Sequence)):
        raise ValueError(
            f"{what} is a {type(x).__name__}, not a table of numbers. Pass a tensor, an array or a DataFrame; "
            "read a file with torchgmm.read_table, and wrap a Dataset in a DataLoader."
        )
    try:
        if isinstance(x, Sequence) and len(x) and all(isinstance(row, Tensor) for row in x):
            return as_numbers(torch.stack(tuple(x)), what)
        array = x if isinstance(x, np.ma.MaskedArray) else np.asarray(x)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{what} is not a rectangular table ({error}). Give every row the same length.") from None
    return _numeric(array, what)


def as_table(x: Any, names: Names = None, width: int | None = None) -> Tensor | np.ndarray:
    """`as_rows`, except that an array stays an array: one that torch cannot view is then converted block by block."""
    if is_pandas(x := as_pandas(x), "DataFrame") and (places := column_places(x, names)) is not None:
        x = x.iloc[:, places]
    table = as_numbers(x)
    if table.ndim not in (1, 2):
        raise ValueError(
            f"x has shape {tuple(table.shape)}, but it must be (rows, columns), or (rows,) for one column. "
            "Flatten each observation with x.reshape(len(x), -1)."
        )
    flat = table.ndim == 1
    table = table.reshape(len(table), 1 if len(table) else width or 1) if flat else table
    if width is not None and table.shape[1] != width:
        one_row = "x.to_frame().T" if is_pandas(x, "Series") else "x[None]"
        remedy = f"For a single row, pass {one_row}." if flat else "Pass the same columns, in the same order."
        raise ValueError(f"x has {table.shape[1]} columns where {width} are expected. {remedy}")
    return table


def as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """A view where torch allows one. It may be of read-only memory: never write to it."""
    if isinstance(values, Tensor):
        return values
    if values.itemsize > (1 if values.dtype.kind == "u" else 8):  # types that torch supports in part or not at all
        values = values.astype(np.float64)
    elif not values.dtype.isnative or any(step < 0 or step % values.itemsize for step in values.strides):
        values = np.array(values, values.dtype.newbyteorder("="), order="C")
    if values.flags.writeable:
        return torch.from_numpy(values)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(values)


def as_rows(x: Any, names: Names = None, width: int | None = None) -> Tensor:
    """x as a 2-D tensor of its own real dtype, keeping autograd. A DataFrame is matched to `names`."""
    return as_tensor(as_table(x, names, width))


def like_input(values: Tensor, x: Any) -> Tensor | np.ndarray:
    """Tensor in, tensor out on the same device; anything else in, NumPy out."""
    if isinstance(x, Tensor):
        return returned(values, x.device)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
