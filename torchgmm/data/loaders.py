"""DataLoaders, read in their dataset's order whatever their sampler.

A sampler is for training by steps. EM has no use for a shuffle or for a row drawn twice, and labels, given or returned,
could not be matched to such rows.
"""

from collections.abc import Iterable, Sized
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler, default_collate

_OPTIONS = (
    "collate_fn",
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)
_MOST_DRAWS = 100  # for each row, beyond which a sampler is taken to have no end
_GATHERED_ROWS = 4096


class _SortedIndices(list):
    """Indices into a dataset, each once and in order."""


def _shard(sampler: DistributedSampler, n: int) -> list[int]:
    """This rank's indices, without the repeats that pad the shards, and with those that `drop_last` would drop."""
    if type(sampler) is DistributedSampler and sampler.drop_last:
        epoch = sampler.epoch
        sampler = DistributedSampler(sampler.dataset, sampler.num_replicas, sampler.rank, sampler.shuffle, sampler.seed)
        sampler.set_epoch(epoch)
    # The ranks take turns along one list of all rows, which has the repeats at its end.
    return list(islice(sampler, len(range(sampler.rank, n, sampler.num_replicas))))


def _one_pass(sampler: Iterable[Any], n: int) -> tuple[set[Any], int]:
    """The indices that any other sampler gives, singly or in batches, and the size of its largest batch."""
    most = len(sampler) if isinstance(sampler, Sized) else _MOST_DRAWS * n
    drawn = [index.tolist() if hasattr(index, "tolist") else index for index in islice(sampler, most)]
    if drawn and isinstance(drawn[0], list):
        return set(chain.from_iterable(drawn)), max(map(len, drawn))
    return set(drawn), 0


def _drawable(sampler: Any, n: int) -> tuple[Iterable[Any], int]:
    """The indices that a sampler can give for a dataset of n items, and its batch size, or 0 if it has no batches."""
    kind = type(sampler)
    if kind is data.BatchSampler:
        return _drawable(sampler.sampler, n)[0], sampler.batch_size
    if kind in (SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source)), 0
    if kind is data.WeightedRandomSampler:
        return sampler.weights.nonzero()[:, 0].tolist(), 0
    if isinstance(sampler, DistributedSampler) and kind.__iter__ is DistributedSampler.__iter__:
        return _shard(sampler, n), 0
    with torch.random.fork_rng(devices=[]):
        (first, size), (second, _) = _one_pass(sampler, n), _one_pass(sampler, n)
    if first != second:
        raise ValueError(
            f"The DataLoader's {kind.__name__} draws other rows on each pass, so it does not say which rows to use. "
            "Pass a DataLoader over the dataset, or over a Subset of it, without that sampler."
        )
    return first, size


def in_dataset_order(x: Any) -> Any:
    """A DataLoader, as one that gives each row that its sampler can draw, once and in order; anything else as it is."""
    if not isinstance(x, DataLoader) or type(x).__iter__ is not DataLoader.__iter__:
        return x
    if isinstance(x.dataset, data.IterableDataset) or not isinstance(x.dataset, Sized) or _is_ordered(x):
        return x
    drawable, size = _drawable(x.sampler if x.batch_sampler is None else x.batch_sampler, n := len(x.dataset))
    indices = SequentialSampler(x.dataset) if drawable == range(n) else _SortedIndices(sorted(drawable))
    options = {option: getattr(x, option) for option in _OPTIONS}
    if x.batch_sampler is not None:
        return DataLoader(x.dataset, max(size, 1), sampler=indices, **options)
    # Without batching of its own, a loader hands its dataset whole lists of indices, or fetches ready-made batches.
    return DataLoader(x.dataset, None, sampler=data.BatchSampler(indices, size, False) if size else indices, **options)


def _is_ordered(x: Any) -> bool:
    plain = type(x) is DataLoader and x.batch_size is not None and getattr(x, "in_order", True)
    return plain and type(x.sampler) in (SequentialSampler, _SortedIndices)


def has_fixed_length(x: Any) -> bool:
    """Whether x is a DataLoader that just stacks its dataset's items, in their order."""
    return _is_ordered(x) and x.collate_fn is default_collate


def unsplit(x: Any) -> Iterable[Any]:
    """An ordered loader over tensors as a few long batches, since stacking them row by row costs more than a fit."""
    if not has_fixed_length(x) or type(x.dataset) not in (data.TensorDataset, Tensor):
        return x
    if isinstance(x.sampler, _SortedIndices):
        return (x.dataset[part] for part in data.BatchSampler(x.sampler, _GATHERED_ROWS, False))
    rows = len(x.sampler) - (len(x.sampler) % x.batch_size if x.drop_last else 0)
    return [x.dataset[:rows]] if rows else []


def sampler_notes(x: Any) -> list[str]:
    """What a summary should say about a sampler that is not followed."""
    sampler = getattr(getattr(x, "batch_sampler", None), "sampler", None) if isinstance(x, DataLoader) else None
    if type(sampler) is not data.WeightedRandomSampler:
        return []
    return [
        "Each row that the WeightedRandomSampler can draw counts once, whatever its weight there. "
        "To weigh the rows, put their weights in the batches, and name them with sample_weight."
    ]
