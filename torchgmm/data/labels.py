"""Labels for rows, as places among the sorted classes; and samples that keep them."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.devices import CPU, block_rows
from torchgmm.data.frames import is_pandas
from torchgmm.data.loaders import in_dataset_order
from torchgmm.data.ranks import Ranks
from torchgmm.data.reader import joined
from torchgmm.data.sampling import Pool
from torchgmm.data.source import Source
from torchgmm.data.streams import batch_items, is_stream

UNKNOWN = -1
_MOST_FRACTIONS = 20  # that may be classes, such as doses


def _factorized(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's place among the sorted distinct values, or -1 if it is missing; and those values."""
    if values.dtype.kind in "iu" and len(values) and values.min() >= 0 and values.max() < len(values):
        numbers = values.astype(np.intp, copy=False)
        present = np.bincount(numbers) > 0
        return (present.cumsum() - 1)[numbers], present.nonzero()[0].astype(values.dtype)
    import pandas as pd

    return pd.factorize(values, sort=True)


def label_array(labels: Any) -> np.ndarray:
    if isinstance(labels, Tensor):
        return labels.numpy(force=True)
    if isinstance(labels, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(labels), np.array(None), labels.data)
    if str(getattr(labels, "dtype", "")).startswith(("Int", "UInt", "int")) and getattr(labels, "hasnans", False):
        labels = labels.astype(object)  # pandas would turn whole numbers with gaps into floats
    values = np.asarray(labels)
    mixed = isinstance(labels, list | tuple) and values.dtype.kind == "U" and set(map(type, labels)) != {str}
    return np.array(labels, object) if mixed else values  # NumPy would turn NaN among text into "nan"


def _codes(labels: Any, n_rows: int, ranks: Ranks, complete: bool) -> tuple[np.ndarray, np.ndarray]:
    with ranks.together():
        if (values := label_array(labels)).shape != (n_rows,):
            raise ValueError(
                f"The labels have shape {values.shape}, and the data has {n_rows} rows. Give one label for each row."
            )
        codes, classes = _factorized(values)
        if complete and codes.min(initial=0) < 0:
            raise ValueError(
                f"{int((codes < 0).sum())} labels are missing (first in row {int(codes.argmin())}). "
                "Label every row, or leave those rows out."
            )
    if ranks.size > 1 and any(map(len, parts := ranks.collect(classes))):
        own = slice(first := sum(map(len, parts[: ranks.rank])), first + len(classes))
        places, classes = _factorized(np.concatenate([part for part in parts if len(part)]))
        codes = np.append(places[own], UNKNOWN)[codes]
    return codes, classes


def label_codes(labels: Any, n_rows: int, ranks: Ranks | None = None) -> tuple[Tensor, np.ndarray]:
    """Each row's place among the sorted distinct labels of all ranks, and those labels. None may be missing."""
    codes, classes = _codes(labels, n_rows, ranks or Ranks(), complete=True)
    return torch.from_numpy(codes).long(), classes


def _marks_unknown(names: list[Any]) -> bool:
    """Whether -1 is among whole numbers from 0, or text. With only +1 beside it, they are the usual two classes."""
    others = [name for name in names if name != -1]
    countable = all(
        isinstance(name, str) or (isinstance(name, Real) and float(name) % 1 == 0 <= float(name)) for name in others
    )
    return len(others) < len(names) and countable and others != [1]


def partial_codes(labels: Any, n_rows: int, ranks: Ranks | None = None) -> tuple[np.ndarray, np.ndarray]:
    """As `label_codes`, with `UNKNOWN` for rows whose class is not known."""
    codes, classes = _codes(labels, n_rows, ranks or Ranks(), complete=False)
    if _marks_unknown(classes.tolist()):
        real = classes != -1
        codes, classes = np.append(np.where(real, real.cumsum() - 1, UNKNOWN), UNKNOWN)[codes], classes[real]
    if not len(classes):
        raise ValueError("No row has a label. Label some rows, or leave the labels out to cluster without them.")
    if classes.dtype.kind == "f" and (classes != classes.round()).any() and len(classes) > _MOST_FRACTIONS:
        raise ValueError(
            f"Unknown label type: the labels are {len(classes):,} different fractions, and seem to be measurements. "
            "Give each row a class, as a whole number or a name."
        )
    if classes.dtype == object and all(isinstance(name, Real) for name in classes):
        classes = np.array(classes.tolist())
    return codes, classes


def with_new_classes(classes: np.ndarray, count: int) -> np.ndarray:
    """`classes` and then `count` more: the next whole numbers, or "new 1", "new 2" and so on."""
    if not count:
        return classes
    if classes.dtype.kind in "iuf":
        return np.concatenate([classes, int(classes.max()) + 1 + np.arange(count)])
    names, taken = (f"new {number + 1}" for number in range(len(classes) + count)), set(classes.tolist())
    return np.array([*classes.tolist(), *[name for name in names if name not in taken][:count]], object)


class Labelled(NamedTuple):
    """A source, with what is known of its rows' classes."""

    source: Source
    codes: Tensor  # (this rank's rows,) places in `classes`, or UNKNOWN
    classes: np.ndarray
    counted: Tensor  # (this rank's rows,) whether each has a positive weight
    counts: np.ndarray  # (classes + 1,) of counted rows on all ranks; the last is of those without a label

    @classmethod
    def of(cls, labels: Any, x: Any, source: Source) -> "Labelled":
        """`labels` is as in `fit_select`, and `x` is the input behind `source`."""
        with source.ranks.together():
            if isinstance(labels, Integral | str):
                labels = _from_batches(x, labels, source.transform.width)
        codes, classes = partial_codes(labels, source.local_rows, source.ranks)
        counted = torch.ones(len(codes), dtype=torch.bool, device=CPU)
        for rows, weight, start in source.chunks(block_rows(source.d, source.device), source.dtype):
            if weight is not None:
                counted[start : start + len(rows)] = (weight > 0).cpu()
        source.check_order()
        own = torch.from_numpy(codes).long()
        counts = source.total((own[counted] % (len(classes) + 1)).bincount(minlength=len(classes) + 1)).numpy()
        if not counts[:-1].all():
            raise ValueError(
                f"The class {classes.tolist()[counts[:-1].argmin()]!r} has no row with values and a positive weight. "
                "Give its rows weight, or mark their labels as unknown."
            )
        return cls(source, own, classes, counted, counts)

    @property
    def complete(self) -> bool:
        return not self.counts[-1]

    def sample(self, rows: int) -> "Labelled":
        """About that many rows, the same on all ranks. A uniform sample could miss a class, so each gets a share."""
        source, counts = self.source, self.counts
        if source.resident and source.n_rows <= rows:
            return self
        quotas = np.maximum(counts / counts.sum(), 0.25 / len(counts))
        chance = quotas / quotas.sum() * min(rows, 0.9 * source.sample_limit) / np.maximum(counts, 1)
        draws = np.random.default_rng(source.ranks.rank).random(len(self.codes), np.float32)
        chosen = torch.from_numpy(draws < chance.astype(np.float32)[self.codes.numpy()]) & self.counted
        blocks, start = [], 0
        with source.ranks.together():
            for x, weight in source.reader.blocks(CPU):
                own, start = chosen[start : start + len(x)], start + len(x)
                blocks.append((x[own].to(source.dtype), None if weight is None else weight[own]))
        block = joined([block for part in source.ranks.collect(blocks) for block in part])
        keys = np.random.default_rng(0).permutation(len(block[0]))
        sample = replace(source, pool=Pool.of(block, keys), keeps_copy=False).sample(len(keys))
        codes = source.gather(self.codes[chosen])[torch.from_numpy(keys < sample.n_rows)]
        counts = np.bincount(codes.numpy() % len(counts), minlength=len(counts))
        return Labelled(sample, codes, self.classes, torch.ones_like(codes, dtype=torch.bool), counts)


def _from_batches(x: Any, key: Any, width: int) -> np.ndarray:
    if isinstance(x, list | tuple) and not x:
        return np.empty(0)  # a shard without rows
    if not is_stream(x):
        raise ValueError(
            f"labels={key!r} would name an item of a stream's batches, but x is a table. Pass a label for each row, "
            "and keep them out of x, as in fit_select(frame.drop(columns=name), labels=frame[name])."
        )
    parts = []
    for rows, item in batch_items(in_dataset_order(x), key, "labels"):
        if is_pandas(rows, "DataFrame") and rows.shape[1] < width:
            raise ValueError(f"The column {key!r} would be fitted too. Yield (rows, labels), and pass labels=1.")
        parts.append(label_array(item).flatten())  # a copy, because a stream may fill the same buffer again
    return np.concatenate(parts) if parts else np.empty(0)
