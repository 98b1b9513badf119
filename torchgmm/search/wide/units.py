"""Columns in different units, which round and subspace models would weigh by the size of their numbers."""

from dataclasses import replace

import torch
from torch import Tensor

from torchgmm.data.devices import block_rows
from torchgmm.data.source import Source
from torchgmm.data.wild import bulk_of
from torchgmm.search.tree import tree_of

_PILE = 0.25  # share of the rows with one value, from which a column is a pixel or a count rather than a measurement
_IN_ORDER = 0.95  # rank correlation of the columns' variances with their places
_UNEQUAL = 3.0  # ratio of the variances' mean to their geometric mean


def constant_columns(source: Source) -> Tensor:
    """(d,) those whose spread is only the rounding of their mean."""
    transform = source.transform.to(source.device)
    level = (transform.centre / transform.scale).abs() if transform.projection is None else 0.0
    return source.variance.sqrt() <= 1e-12 * level


def units_differ(source: Source) -> bool:
    """Whether a few wide columns would dominate every distance.

    The measure is what one diagonal Gaussian gains over a round one. Columns below the median count as at it: blank
    pixels and an encoder's dead outputs distort nothing. Mostly tied columns, and principal components, whose variances
    fall from first to last, have one unit however unequal they are.
    """
    variance = (bulk.mean_square if (bulk := bulk_of(source)) else source.variance).cpu()  # a typo is no unit
    lifted = variance.clamp_min(variance.median())
    if source.transform.projection is not None or lifted.mean() <= _UNEQUAL * lifted.log().mean().exp():
        return False
    values = tree_of(source, 1).x.sort(0)[0]
    reach = max(int(_PILE * len(values)), 1)
    piled = (values[reach:] == values[:-reach]).any(0)
    order = variance.argsort(descending=True, stable=True)
    in_order = torch.stack([order, order.sort()[0]]).double().corrcoef()[0, 1] > _IN_ORDER
    return source.ranks.agree(bool(2 * piled.sum() < source.d and not in_order))


def standardized(source: Source) -> Source:
    """The same rows as z-scores, with the Jacobian in `log_offset`. A column that is constant stays as it is."""
    transform, observed = source.transform.to(source.device), torch.zeros_like(source.variance)
    for x, weight, _ in source.chunks(block_rows(source.d, source.device), torch.float64):
        observed += (~x.isnan() * (1.0 if weight is None else weight[:, None])).sum(0)
    deviation = source.variance.sqrt().masked_fill(constant_columns(source), 1.0)
    return replace(
        source,
        transform=replace(transform, scale=transform.scale * deviation, standardized=True),
        variance=source.variance / deviation.square(),
        log_offset=source.log_offset - float(source.total(observed) @ deviation.log()),
    )
