"""From what the user passed to a `Source`: open the input, summarise it, then choose its columns and coordinates.

Working coordinates are the columns as EM sees them: centred and scaled, or principal components. The log offset is the
log Jacobian of that map, which takes a likelihood back to the data's units. Ranks are a distributed fit's processes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import column_label
from torchgmm.data.codes import checked_codes
from torchgmm.data.column_types import ColumnTypes
from torchgmm.data.columns import tie_notes, unusable_columns
from torchgmm.data.devices import CPU, best_device, checked_device, copy_budget
from torchgmm.data.frames import as_pandas
from torchgmm.data.items import Items
from torchgmm.data.loaders import sampler_notes
from torchgmm.data.pca import check_reduce, reduced
from torchgmm.data.ranks import Ranks
from torchgmm.data.reader import Reader, TableReader, open_reader
from torchgmm.data.source import Source
from torchgmm.data.summary import DataSummary, summarise
from torchgmm.data.suspects import refuse_codes
from torchgmm.data.transform import Transform
from torchgmm.data.typed import ContinuousPart, TypedTransform, with_items
from torchgmm.data.weights import check_weight_type
from torchgmm.data.wild import bulk_centre, without_wild_rows

Device = torch.device | str | int | None
Work = Callable[[int], float] | None


def make_source(
    x: Any,
    *,
    sample_weight: Any = None,
    weight_type: str = "auto",
    missing: Any = None,
    standardize: bool = False,
    reduce: float | None = None,
    keep_columns: Callable[[int], bool] | bool = False,
    drop_wild_rows: bool = False,
    raw: bool = False,
    types: ColumnTypes | None = None,
    seed: int = 0,
    device: Device = None,
    process_group: Any = None,
    work: Work = None,
) -> Source:
    """Check x, choose its working coordinates, and give the source of its rows.

    Most options are those of `fit_select`. The others:

    `keep_columns` (a callable gets the input's width) keeps constant, binary and collinear columns, as `reduce` does.
    `drop_wild_rows` leaves out a few rows of absurd size. It is for callers that show the notes, which name them.
    `raw` gives every column as it is, neither centred nor scaled, for families that are not Gaussian.
    `types` finds the discrete columns, which follow the continuous ones as codes. Without it all are continuous.
    `work` gives the multiplications for each row of an E-step, from the width. They decide whether a GPU would gain.
    """
    ranks = Ranks(process_group)
    with ranks.together():
        check_reduce(reduce)
        check_weight_type(weight_type)
        codes = checked_codes(missing)
        reader = open_reader(x, sample_weight, codes=codes or (), encode=types.learn if types else as_pandas)
        place = _choose_device(x, reader, ranks, device, work)
    ranks.check_same(standardize=bool(standardize), reduce=reduce, seed=seed, weight_type=weight_type, missing=codes)

    summary = summarise(reader, ranks, place, seed)
    if types and (text := types.text_reading(summary)):
        with ranks.together():
            reader = open_reader(x, sample_weight, text.names, len(text.names), codes or (), text.encode)
            place = _choose_device(x, reader, ranks, device, work)
        summary = summarise(reader, ranks, place, seed)
    if codes is None:
        refuse_codes(summary)
    _check_overflow(summary)
    summary, wild_notes = without_wild_rows(summary, seed) if drop_wild_rows else (summary, [])
    _check_size(summary, weight_type)
    if not isinstance(reader, TableReader):  # only now are a stream's size and device known
        summary.device = _choose_device(x, reader, ranks, device, work)

    transform = replace(Transform.identity(summary.width), names=summary.names, missing=codes or ())
    items, reasons = types.items(summary, weight_type) if types else ([], {})
    if not raw:
        discrete = [item.column for item in items]
        width = summary.width - len(discrete)
        keep = reduce is not None or (keep_columns(width) if callable(keep_columns) else keep_columns)
        reasons = unusable_columns(summary, keep, standardize, discrete, reasons)
        used = np.setdiff1d(np.arange(summary.width), [*reasons, *discrete])
        if types and reduce is None:
            items += types.piles(summary, used, len(items), weight_type, wanted=not keep)
            summary = _without_piles(summary, transform, Items(items, CPU), seed)
        transform = _centred_and_scaled(transform, summary, used, bool(standardize))
    centre = bulk_centre(summary, transform.columns.numpy()) if drop_wild_rows and not raw and reduce is None else None
    if centre is not None:
        transform = replace(transform, centre=torch.from_numpy(centre))
    columns, transform = transform.columns.numpy(), transform.to(summary.device)
    if reasons and summary.counts.has_nan:
        # Without those columns there may be no missing cell left, or more rows with nothing observed.
        select = (TypedTransform.of(transform, Items(items, CPU)) if items else transform).select
        again = summarise(reader, ranks, summary.device, seed, select)
        summary = replace(summary, counts=again.counts, pool=again.pool)
        _check_size(summary, weight_type)

    if reduce is None:
        variance = torch.from_numpy(summary.moments.variance[columns]) / transform.scale.cpu().square()
        log_offset = _scale_offset(summary.moments.weight[columns], transform)
    else:
        _refuse_missing(summary)
        if not len(columns):
            raise ValueError("reduce= is for continuous columns, and every column of x is discrete. Leave it out.")
        transform, variance, log_offset = reduced(summary, transform, reduce)
    source = _source(summary, weight_type, transform, variance, log_offset)
    source.may_be_wild = centre is not None
    if items:
        source = with_items(source, Items(items, CPU))
        columns = np.setdiff1d(columns, [item.column for item in items])
    source.left_out = {column_label(summary.names, column): reason for column, reason in reasons.items()}
    source.left_out |= types.left_out if types else {}
    source.notes = [*sampler_notes(x), *wild_notes, *summary.counts.weights.notes(weight_type, source.n_rows)]
    if not raw and reduce is None:
        source.notes += tie_notes(summary, columns)
    if empty := source.empty_rows:
        source.notes.append(f"Rows with nothing observed do not count in n: {empty:,} of {source.n_rows:,}.")
    return source


def source_for(
    x: Any, transform: Transform, sample_weight: Any = None, device: Device = None, weight_type: str = "auto"
) -> Source:
    """New rows in a fitted model's working coordinates, where their mean need not be 0."""
    ranks = Ranks()
    reader = open_reader(x, sample_weight, transform.names, transform.width, transform.missing, transform.encoded)
    place = _choose_device(x, reader, ranks, device, work=None)
    transform = transform.to(place)
    summary = summarise(reader, ranks, place, 0, lambda rows: transform.apply(rows, torch.float64))
    _check_overflow(summary)
    if transform.projection is not None and not isinstance(transform, TypedTransform):
        _refuse_missing(summary)
    if transform.projection is None and transform.log_floor is None and not isinstance(transform, TypedTransform):
        log_offset = _scale_offset(summary.moments.weight, transform)
    else:
        log_offset = float(summary.weighted_sum(transform.log_offset))
    if transform.log_floor is not None and log_offset == -np.inf:
        raise ValueError("x has values at or below zero in a column that the mixture takes logs of. Drop those rows.")
    return _source(summary, weight_type, transform, torch.from_numpy(summary.moments.variance), log_offset)


def _choose_device(x: Any, reader: Reader, ranks: Ranks, device: Device, work: Work) -> torch.device:
    """The device to work on. A table is moved there, if it is a GPU with room for it."""
    if device is not None:
        chosen = checked_device(device)
    elif isinstance(x, Tensor) or reader.device != CPU:
        chosen = checked_device(reader.device)
    elif ranks.size > 1:
        # Under gloo, ranks may not have a GPU each.
        chosen = checked_device("cuda") if ranks.needs_gpu else CPU
    else:
        chosen = best_device(reader.length or 0, work(reader.width or 0)) if work else CPU
    upload = chosen.type == "cuda" and reader.device == CPU
    if upload and isinstance(reader, TableReader) and reader.table.nbytes <= copy_budget(chosen):
        reader.upload(chosen)
    return chosen


def _check_overflow(summary: DataSummary) -> None:
    if not np.isfinite(summary.moments.squares.sum()):
        column = column_label(summary.names, int(np.nan_to_num(summary.moments.squares, nan=np.inf).argmax()))
        raise ValueError(
            f"x has values too large to square in float64, in {column}. Correct them, or divide x by a constant."
        )


def _check_size(summary: DataSummary, weight_type: str) -> None:
    counts = summary.counts
    if counts.counted_rows < 2:
        which = "" if counts.rows == 1 else " with values and a positive weight"
        raise ValueError(
            f"x has only one row{which}, and a variance needs at least two. "
            "Pass one row for each observation; a single variable has shape (n,) or (n, 1)."
        )
    if (n := counts.weights.total * counts.weights.scale(weight_type)) >= 1.5:
        return
    if weight_type == "frequency":
        raise ValueError(
            f"sample_weight sums to {n:.3g}, and the sum of frequencies is the number of observations. "
            'If only the ratios of the weights count, pass weight_type="sampling".'
        )
    raise ValueError(
        f"One row has nearly all of sample_weight, so the rows are worth only {n:.3g} observations, and a variance "
        "needs at least two. Check the weights, or cap the largest."
    )


def _refuse_missing(summary: DataSummary) -> None:
    if summary.counts.has_nan:
        raise ValueError(
            "x has missing cells, and under reduce= a row with a missing cell has no projection. "
            "Fit without reduce (the subspace models suit wide data and take missing cells), or impute them first."
        )


def _without_piles(summary: DataSummary, identity: Transform, items: Items, seed: int) -> DataSummary:
    """With moments that leave out each column's point mass (its pile, such as exact zeros)."""
    if not items.piles:
        return summary
    select = ContinuousPart.of(identity, items).to(summary.device).select
    return replace(summary, moments=summarise(summary.reader, summary.ranks, summary.device, seed, select).moments)


def _centred_and_scaled(identity: Transform, summary: DataSummary, used: np.ndarray, standardize: bool) -> Transform:
    """Unless `standardize`, all columns share one scale, which changes no model's fit."""
    variance = summary.moments.variance[used]
    deviation = np.sqrt(variance if standardize or not len(used) else np.full_like(variance, variance.mean()))
    columns, centre, scale = map(torch.from_numpy, (used, summary.moments.mean[used], deviation))
    return replace(identity, columns=columns, centre=centre, scale=scale, standardized=standardize)


def _scale_offset(observed_weight: np.ndarray, transform: Transform) -> float:
    """The log Jacobian of the scaling, summed over the observed cells."""
    return -float(observed_weight @ transform.scale.log().cpu().numpy())


def _source(summary: DataSummary, weight_type: str, transform: Transform, variance: Tensor, offset: float) -> Source:
    """`offset` is the sum of the rows' log offsets, under the weights as they were given."""
    counts, weight_scale = summary.counts, summary.counts.weights.scale(weight_type)
    low_precision = summary.dtype.is_floating_point and summary.dtype.itemsize <= 4
    return Source(
        reader=summary.reader,
        ranks=summary.ranks,
        pool=summary.pool,
        transform=transform,
        device=summary.device,
        dtype=torch.float32 if low_precision else torch.float64,
        n=counts.weights.total * weight_scale,
        weight_type=counts.weights.type(weight_type),
        weight_scale=weight_scale,
        whole_weights=counts.weights.whole,
        n_rows=counts.rows,
        variance=variance.to(summary.device),
        log_offset=offset * weight_scale,
        has_missing=counts.has_nan,
        empty_rows=counts.empty_rows,
        keeps_copy=8 * (summary.reader.length or 0) * transform.d <= copy_budget(summary.device),
        streamed=summary.streamed,
    )
