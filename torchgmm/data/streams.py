"""Data that comes in batches: DataLoaders and other re-iterables."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler, SequentialSampler, TensorDataset, default_collate

from torchgmm.data.arrays import Names, as_rows, is_pandas

_LOADER_OPTIONS = (
    "batch_size",
    "collate_fn",
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)


def is_stream(x: Any) -> bool:
    """Whether x gives batches of rows. A list of rows is a table; a list of 2-D batches is a stream."""
    if isinstance(x, list | tuple):
        first = x[0] if x else None
        first = first[0] if isinstance(first, list | tuple) and first else first
        return isinstance(first, Mapping) or getattr(first, "ndim", 0) >= 2
    is_table = hasattr(x, "__array__") or hasattr(x, "toarray")
    return isinstance(x, Iterable) and not is_table and not isinstance(x, str | bytes | Mapping | range)


def _unpack(batch: Any, key: int | str | None) -> tuple[Any, Any]:
    """A batch's rows, and the item that `key` names."""
    if isinstance(batch, Mapping):
        rows = next((item for name, item in batch.items() if name != key), None)
    elif isinstance(batch, tuple | list) and batch and (hasattr(batch[0], "shape") or np.ndim(batch[0]) == 2):
        rows = batch[0]
    elif key is None:
        return batch, None
    elif is_pandas(batch, "DataFrame") and key in batch:
        rows = batch.drop(columns=key)
    else:
        raise ValueError(f"sample_weight={key!r} names an item, but a batch holds only rows. Yield (rows, weights).")
    if key is None:
        return rows, None
    try:
        return rows, getattr(batch, key) if isinstance(batch, tuple) and isinstance(key, str) else batch[key]
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"A batch has no item {key!r}. Set sample_weight to its weights' index or key.") from None


def unshuffled(x: Any) -> Any:
    """A DataLoader with shuffle=True, as one that gives all its rows in the dataset's order; anything else as it is.

    EM has no use for a shuffle, and labels, given or returned, could not be matched to the rows of one.
    """
    if type(x) is not DataLoader or type(x.sampler) is not RandomSampler or x.batch_size is None:
        return x
    if x.sampler.replacement or len(x.sampler) != len(x.dataset):  # type: ignore[arg-type]
        return x
    return DataLoader(x.dataset, **{option: getattr(x, option) for option in _LOADER_OPTIONS})


def has_fixed_length(x: Any) -> bool:
    """Whether x is a DataLoader that just stacks its dataset's items, in their order."""
    plain = type(x) is DataLoader and x.batch_size is not None and x.collate_fn is default_collate
    return plain and type(x.sampler) is SequentialSampler


def _unsplit(x: Any) -> Any:
    """Such a loader over tensors, as one batch: fetching and stacking them row by row costs more than a fit."""
    if not has_fixed_length(x) or type(x.dataset) not in (TensorDataset, Tensor):
        return x
    rows = len(x.dataset) - (len(x.dataset) % x.batch_size if x.drop_last else 0)
    return [x.dataset[:rows]] if rows else []


def batch_items(x: Any, key: int | str | None = None) -> Iterator[tuple[Any, Any]]:
    """One pass over a stream: each batch's rows as they came, and its item `key`."""
    unbatched = isinstance(x, Dataset) or (isinstance(x, DataLoader) and x.batch_sampler is None)
    # A DataLoader draws its seeds from the global generator as it starts.
    with torch.random.fork_rng(devices=[]):
        iterator = iter(_unsplit(x))
        first = list(islice(iterator, 1))
    for batch in chain(first, iterator):
        rows, item = _unpack(batch, key)
        if unbatched and np.ndim(rows) < 2:
            raise ValueError("x gives single rows, not batches. Wrap it in DataLoader(x, batch_size=4096).")
        yield rows, item


def batches(x: Any, names: Names = None, width: int | None = None) -> Iterator[Tensor]:
    """The rows of each batch of a stream, as `as_rows` gives them."""
    return (as_rows(rows, names, width) for rows, _ in batch_items(unshuffled(x)))
