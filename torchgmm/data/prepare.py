"""From what the user passed to a `Source`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import column_label
from torchgmm.data.codes import Codes, checked_codes
from torchgmm.data.columns import unusable_columns
from torchgmm.data.devices import CPU, best_device, checked_device, spare_bytes
from torchgmm.data.pca import check_reduce, reduced
from torchgmm.data.ranks import Ranks
from torchgmm.data.reader import Reader, Table, open_reader
from torchgmm.data.source import Source
from torchgmm.data.survey import Moments, Survey, survey
from torchgmm.data.transform import Transform
from torchgmm.data.weights import check_weight_type
from torchgmm.data.wild import without_wild_rows

Device = torch.device | str | int | None


def _place(x: Any, reader: Reader, ranks: Ranks, device: Device, work: float) -> torch.device:
    """Choose the device, and move a table to a GPU that has room for it."""
    if device is not None:
        chosen = checked_device(device)
    elif isinstance(x, Tensor) or reader.device != CPU:
        chosen = checked_device(reader.device)
    elif ranks.size > 1:
        # Under gloo, ranks may not have a GPU each.
        chosen = checked_device("cuda") if ranks.needs_gpu else CPU
    else:
        chosen = best_device((reader.length or 0) * (reader.width or 0) * work)
    upload = chosen.type == "cuda" and reader.device == CPU
    if upload and isinstance(reader, Table) and reader.table.nbytes <= spare_bytes(chosen):
        reader.upload(chosen)
    return chosen


def _check_size(found: Survey, weight_type: str) -> None:
    tally = found.tally
    if tally.counted_rows < 2:
        which = "" if tally.rows == 1 else " with values and a positive weight"
        raise ValueError(
            f"x has only one row{which}, and a variance needs at least two. "
            "Pass one row for each observation; a single variable has shape (n,) or (n, 1)."
        )
    if (n := tally.weights.total * tally.weights.scale(weight_type)) >= 1.5:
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


def _weighed(found: Survey, weight_type: str) -> Survey:
    """From here on, the weights that are read sum to n."""
    scale, (mass, mean, squares) = found.tally.weights.scale(weight_type), found.moments
    for reader in (found.reader, found.reader.indexed, found.pool.table):
        if reader is not None:
            reader.weight_scale = scale
    return found if scale == 1 else replace(found, moments=Moments(mass * scale, mean, squares * scale))


def _refuse_missing(found: Survey) -> None:
    if found.tally.has_nan:
        raise ValueError(
            "x has missing cells, and under reduce= a row with a missing cell has no projection. "
            "Fit without reduce (the subspace models suit wide data and take missing cells), or impute them first."
        )


def _scaling(found: Survey, columns: np.ndarray, standardize: bool, codes: Codes) -> Transform:
    variance = found.moments.variance[columns]
    scale = np.sqrt(variance if standardize else np.full_like(variance, variance.mean()))
    used, centre = torch.from_numpy(columns), torch.from_numpy(found.moments.mean[columns])
    return Transform(found.width, found.names, used, centre, torch.from_numpy(scale), standardize, missing=codes)


def _source(found: Survey, weight_type: str, transform: Transform, variance: Tensor, log_offset: float) -> Source:
    single = found.dtype.is_floating_point and found.dtype.itemsize <= 4
    return Source(
        reader=found.reader,
        ranks=found.ranks,
        pool=found.pool,
        transform=transform,
        device=found.device,
        dtype=torch.float32 if single else torch.float64,
        n=found.n,
        weight_type=found.tally.weights.type(weight_type),
        whole_weights=found.tally.weights.whole,
        n_rows=found.tally.rows,
        variance=variance.to(found.device),
        log_offset=log_offset,
        has_missing=found.tally.has_nan,
        empty_rows=found.tally.empty_rows,
        keeps_copy=8 * (found.reader.length or 0) * transform.d <= spare_bytes(found.device),
        streamed=found.streamed,
    )


def _scale_offset(mass: np.ndarray, transform: Transform) -> float:
    return -float(mass @ transform.scale.log().cpu().numpy())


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
    seed: int = 0,
    device: Device = None,
    process_group: Any = None,
    work: float = 1.0,
) -> Source:
    """Check x, choose its working coordinates, and give the source of its rows.

    `keep_columns` (a callable gets the input's width) waives the rules on unusable columns, as `reduce` does.
    `drop_wild_rows` is for callers that show the source's notes, which name those rows.
    `raw` gives every column as it is, neither centred nor scaled, for families that are not Gaussian.
    `work` is the rough number of components to be fitted, which decides whether a GPU would gain.
    """
    ranks = Ranks(process_group)
    with ranks.together():
        check_reduce(reduce)
        if raw and (standardize or reduce is not None):
            raise ValueError("This family needs the values as they are. Leave out standardize and reduce.")
        check_weight_type(weight_type)
        codes = checked_codes(missing)
        reader = open_reader(x, sample_weight, codes=codes or ())
        place = _place(x, reader, ranks, device, work)
    ranks.check_same(standardize=bool(standardize), reduce=reduce, seed=seed, weight_type=weight_type, missing=codes)
    found = survey(reader, ranks, place, seed, doubt_codes=codes is None)
    found = without_wild_rows(found, seed) if drop_wild_rows else found
    _check_size(found, weight_type)
    if not isinstance(reader, Table):  # only now are its size and device known
        found.device = _place(x, reader, ranks, device, work)

    if raw:
        transform = replace(Transform.identity(found.width), names=found.names, missing=codes or ()).to(found.device)
        found = _weighed(found, weight_type)
        return replace(_source(found, weight_type, transform, torch.from_numpy(found.moments.variance), 0.0), raw=True)

    keep = reduce is not None or (keep_columns(found.width) if callable(keep_columns) else keep_columns)
    reasons = unusable_columns(found, keep, standardize)
    columns = np.delete(np.arange(found.width), list(reasons)) if reasons else np.arange(found.width)
    transform = _scaling(found, columns, bool(standardize), codes or ()).to(found.device)
    if reasons and found.tally.has_nan:
        # Without those columns there may be no missing cell left, or more rows with nothing observed.
        again = survey(reader, ranks, found.device, seed, transform.select)
        found = replace(found, tally=again.tally, pool=again.pool)
        _check_size(found, weight_type)
    found = _weighed(found, weight_type)

    if reduce is None:
        variance = torch.from_numpy(found.moments.variance[columns]) / transform.scale.cpu().square()
        source = _source(found, weight_type, transform, variance, _scale_offset(found.moments.mass[columns], transform))
    else:
        _refuse_missing(found)
        source = _source(found, weight_type, *reduced(found, transform, reduce))
    source.left_out = {column_label(found.names, column): reason for column, reason in reasons.items()}
    return source


def source_for(
    x: Any, transform: Transform, sample_weight: Any = None, device: Device = None, weight_type: str = "auto"
) -> Source:
    """New rows in a fitted model's working coordinates, where their mean need not be 0."""
    ranks = Ranks()
    reader = open_reader(x, sample_weight, transform.names, transform.width, transform.missing)
    place = _place(x, reader, ranks, device, work=1.0)
    transform = transform.to(place)
    found = survey(reader, ranks, place, 0, lambda rows: transform.apply(rows, torch.float64))
    found = _weighed(found, weight_type)
    if transform.projection is None:
        log_offset = _scale_offset(found.moments.mass, transform)
    else:
        _refuse_missing(found)
        offsets = ((transform.log_offset(rows), weight) for rows, weight in found.counted_blocks())
        log_offset = sum(float(offset.sum() if weight is None else weight @ offset) for offset, weight in offsets)
    return _source(found, weight_type, transform, torch.from_numpy(found.moments.variance), log_offset)
