"""What users pass as data, turned into 2-D tensors; and results turned back."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Names = tuple[str, ...] | None


def is_pandas(x: Any, kind: str) -> bool:
    """Without importing pandas: if nobody has, x is none of its objects."""
    return "pandas" in sys.modules and isinstance(x, getattr(sys.modules["pandas"], kind))


def column_names(x: Any) -> Names:
    """A DataFrame's or Series' names; pandas' default numbering counts as none."""
    if is_pandas(x, "Series"):
        return None if x.name is None else (str(x.name),)
    if not is_pandas(x, "DataFrame") or list(x.columns) == list(range(x.shape[1])):
        return None
    return tuple(map(str, x.columns))


def column_label(names: Names, column: int) -> str:
    return f"column {column}" if names is None else names[column]


def cell_label(names: Names, row: int, column: int) -> str:
    return f"row {row}, column {column if names is None else names[column]}"


def listed(items: Sequence[str], most: int = 8) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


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


def _by_name(frame: Any, names: Names) -> Any:
    present = column_names(frame)
    if names is None or present is None or present == names:
        return frame
    if absent := [repr(name) for name in names if name not in present]:
        raise ValueError(
            f"x lacks the columns {listed(absent)}. Supply them under those names, "
            "or pass an array whose columns are in the original order."
        )
    if repeated := [repr(name) for name in dict.fromkeys(names) if present.count(name) + names.count(name) > 2]:
        raise ValueError(f"Several columns are named {listed(repeated)}, so they cannot be matched. Rename them.")
    return frame.iloc[:, [present.index(name) for name in names]]


def _frame_values(frame: Any) -> np.ndarray:
    dtypes = list(frame.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        return frame.to_numpy()
    single = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    values = np.empty(frame.shape, np.float32 if single else np.float64, order="F")
    for index, (name, column) in enumerate(frame.items()):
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
        return x
    if is_pandas(x, "Series"):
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
    """`as_rows` short of its last step, so that an array that torch cannot view can be converted piece by piece."""
    table = as_numbers(_by_name(x, names) if is_pandas(x, "DataFrame") else x)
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
        return values.to(x.device)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
