"""Data that comes in batches: DataLoaders and other re-iterables."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from torchgmm.data.arrays import as_rows, listed
from torchgmm.data.frames import Names, as_pandas, is_pandas
from torchgmm.data.loaders import in_dataset_order, unsplit
from torchgmm.data.names import is_annotation_name, is_rows_name


def is_stream(x: Any) -> bool:
    """Whether x gives batches of rows. A list of rows is a table; a list of 2-D batches is a stream."""
    if isinstance(x, list | tuple):
        first = x[0] if x else None
        first = first[0] if isinstance(first, list | tuple) and first else first
        return isinstance(first, Mapping) or len(getattr(first, "shape", ())) >= 2
    is_table = hasattr(x, "__array__") or hasattr(x, "toarray")
    return isinstance(x, Iterable) and not is_table and not isinstance(x, str | bytes | Mapping | range)


def _shape(item: Any) -> tuple[int, ...]:
    """The shape of a batch's item of numbers; () for text and other things."""
    if not isinstance(item, list | tuple):
        is_text = isinstance(item, np.ndarray) and item.dtype.kind in "SUT"
        return () if is_text else tuple(getattr(item, "shape", ()))
    inner = _shape(item[0]) if item else ()
    return (len(item), *inner) if inner or (item and isinstance(item[0], Real)) else ()


def _rows_key(batch: Mapping[Any, Any], weights: int | str | None) -> Any:
    """The item that holds the rows: told by its name or its shape, and never by its place, which is an accident."""
    others = [name for name in batch if name != weights and not is_annotation_name(str(name))]
    numbers = [name for name in others if _shape(batch[name])]
    tables = [name for name in numbers if math.prod(_shape(batch[name])[1:]) > 1]
    named = [name for name in numbers if is_rows_name(str(name))]
    if len(found := [name for name in named if name in tables] or named or tables or numbers) == 1:
        return found[0]
    raise ValueError(
        f"A batch has the items {listed([repr(name) for name in batch])}, and it is not clear which holds the rows. "
        'Name that one "x", or yield tuples with the rows first.'
    )


def _is_label(item: Any) -> bool:
    whole = not item.is_floating_point() if isinstance(item, Tensor) else np.asarray(item).dtype.kind != "f"
    return whole and math.prod(_shape(item)[1:]) == 1


def _unpack(batch: Any, key: int | str | None, option: str) -> tuple[Any, Any]:
    """A batch's rows, and the item that `key` names."""
    batch = as_pandas(batch)
    if isinstance(batch, Mapping):
        rows = batch[_rows_key(batch, key)]
    elif isinstance(batch, tuple | list) and batch and (hasattr(batch[0], "shape") or np.ndim(batch[0]) == 2):
        rows = batch[0]
        if any(math.prod(_shape(item)[1:]) > 1 for item in batch[1:]) and _is_label(rows):
            raise ValueError(
                "A batch starts with one whole number for each row, and has a table after it, so the first item "
                "seems to be the label. Yield tuples with the rows first, or a dict that names them 'x'."
            )
    elif key is None:
        return batch, None
    elif is_pandas(batch, "DataFrame") and key in batch:
        rows = batch.drop(columns=key)
    else:
        raise ValueError(f"{option}={key!r} names an item, but a batch holds only rows. Yield (rows, {option}).")
    if key is None:
        return rows, None
    try:
        return rows, getattr(batch, key) if isinstance(batch, tuple) and isinstance(key, str) else batch[key]
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"A batch has no item {key!r}. Set {option} to the index or key of that item.") from None


def batch_items(x: Any, key: int | str | None = None, option: str = "sample_weight") -> Iterator[tuple[Any, Any]]:
    """One pass over a stream: each batch's rows as they came, and its item `key`, which `option` gave."""
    unbatched = isinstance(x, Dataset) or (isinstance(x, DataLoader) and x.batch_sampler is None)
    collated = isinstance(x, DataLoader) and x.collate_fn is default_collate
    # A DataLoader draws its seeds from the global generator as it starts.
    with torch.random.fork_rng(devices=[]):
        iterator = iter(unsplit(x))
        first = list(islice(iterator, 1))
    for batch in chain(first, iterator):
        rows, item = _unpack(batch, key, option)
        if collated and isinstance(rows, list) and all(getattr(column, "ndim", 0) == 1 for column in rows):
            rows = torch.stack(rows, 1)  # rows that were lists come as one tensor for each column
        rows = as_pandas(rows)
        if unbatched and np.ndim(rows) < 2:
            raise ValueError("x gives single rows, not batches. Wrap it in DataLoader(x, batch_size=4096).")
        yield rows, item


def batches(x: Any, names: Names = None, width: int | None = None) -> Iterator[Tensor]:
    """The rows of each batch of a stream, as `as_rows` gives them."""
    return (as_rows(rows, names, width) for rows, _ in batch_items(in_dataset_order(x)))
