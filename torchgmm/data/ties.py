"""Tied values, and how narrow a component can be before it sits on them."""

import math

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.source import Source


def _commonest(values: np.ndarray, weight: np.ndarray | None) -> float | None:
    """The commonest of the sorted `values`, or None if none occurs twice."""
    if weight is None:
        values = values[1:][values[1:] == values[:-1]]
    if not len(values):
        return None
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    rows = np.diff(starts, append=len(values))
    if weight is None:
        return values[starts[rows.argmax()]]
    mass = np.add.reduceat(weight, starts)
    mode = mass.argmax()
    return values[starts[mode]] if rows[mode] > 1 or mass[mode] >= 2 else None


def _reach(values: np.ndarray, weight: np.ndarray | None) -> float:
    """With m of n rows at the commonest of the sorted `values`: how far off the ⌈min(m, n - m)/4⌉-th other row is."""
    mode = _commonest(values, weight)
    if mode is None or values[0] == values[-1]:
        return 0.0
    first, last = int(values.searchsorted(mode, "left")), int(values.searchsorted(mode, "right"))
    m, n = (last - first, len(values)) if weight is None else (weight[first:last].sum(), weight.sum())
    wanted = math.ceil(min(m, n - m) / 4)
    span = wanted if weight is None else len(values)
    near = np.r_[max(0, first - span) : first, last : min(len(values), last + span)]
    distance = np.abs(values[near].astype(np.float64) - mode)
    order = distance.argsort(kind="stable")
    reached = wanted - 1 if weight is None else weight[near][order].cumsum().searchsorted(wanted)
    return float(distance[order[min(reached, len(order) - 1)]])


def _columns(x: Tensor) -> np.ndarray:
    """x (m, d) as a new (d, m) array. Transposing in blocks keeps to the cache."""
    single = x.is_floating_point() and x.itemsize <= 4
    columns = torch.empty(x.shape[::-1], dtype=torch.float32 if single else torch.float64, device="cpu")
    rows = max(64, 2**16 // x.shape[1])
    for target, block in zip(columns.split(rows, dim=1), x.cpu().split(rows), strict=True):
        target.copy_(block.mT)
    return columns.numpy()


def tie_floor(source: Source) -> Tensor:
    """(d,) h²/4 in working coordinates: a component narrower than this along a column may sit on its tied values."""
    if "tie_floor" in source.cache:
        return source.cache["tie_floor"]
    x, weights = source.pool.draw(source.sample_limit)
    transform, weight = source.transform.to(x.device), None if weights is None else weights.cpu().numpy()
    projected = transform.projection is not None
    reach = np.zeros(source.d)
    for index, column in enumerate(_columns(transform.apply(x, torch.float64) if projected else transform.select(x))):
        observed = ~np.isnan(column) if source.has_missing else slice(None)
        values = column[observed]
        if weight is None:
            values.sort()
            reach[index] = _reach(values, None)
        else:
            order = values.argsort()
            reach[index] = _reach(values[order], weight[observed][order])
    working = torch.from_numpy(reach).to(source.device) / (1.0 if projected else source.transform.scale)
    source.cache["tie_floor"] = working.square() / 4
    return source.cache["tie_floor"]
