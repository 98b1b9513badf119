"""Tied values: the spike that they invite, and a word of warning."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import column_label, listed
from torchgmm.data.source import Source
from torchgmm.data.survey import Survey


def _reach(values: np.ndarray, weight: np.ndarray | None) -> float:
    """With m of n rows at the commonest of the sorted `values`: how far off the ⌈min(m, n - m)/4⌉-th other row is."""
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    rows = starts[1:] - starts[:-1]
    mass = rows if weight is None else np.add.reduceat(weight, starts[:-1])
    mode = int(mass.argmax())
    if len(mass) == 1 or (rows[mode] == 1 and mass[mode] < 2):
        return 0.0
    others = mass.sum() - mass[mode]
    wanted = min(np.ceil(min(mass[mode], others) / 4), others)
    # Without weights each value holds a row or more, so the answer is among the nearest `wanted` on either side.
    span = int(wanted) if weight is None else len(mass)
    near = slice(max(0, mode - span), min(len(mass), mode + span + 1))
    distance = np.abs(values[starts[near]] - values[starts[mode]])
    order = distance.argsort(kind="stable")[1:]
    reached = np.searchsorted(mass[near][order].cumsum(), wanted * (1 - 1e-12))
    return float(distance[order[min(reached, len(order) - 1)]])


def tie_floor(source: Source) -> Tensor:
    """(d,) h²/4 in working coordinates: a component narrower than this along a column may sit on its tied values."""
    sample = source.sample(source.sample_limit)
    if "tie_floor" not in sample.cache:
        x, weights, _ = sample.rows()
        weight = None if weights is None else weights.cpu().numpy()
        reach = np.zeros(source.d)
        for index, column in enumerate(x.mT.contiguous().cpu().numpy()):
            if weight is None:
                values = np.sort(column[~np.isnan(column)] if sample.has_missing else column)
                if (values[1:] == values[:-1]).any():
                    reach[index] = _reach(values, None)
            elif len(counted := np.flatnonzero((weight > 0) & ~np.isnan(column))):
                order = counted[column[counted].argsort()]
                reach[index] = _reach(column[order], weight[order])
        sample.cache["tie_floor"] = torch.from_numpy(reach**2 / 4).to(source.device)
    return sample.cache["tie_floor"]


def tie_notes(found: Survey, columns: np.ndarray) -> list[str]:
    """Name the columns in which a quarter of the rows share one value, or that take only a handful of values."""
    rows = found.pool.draw(512)[0].cpu().double().numpy()
    if len(rows) < 20:
        return []
    values = np.sort(rows.T[columns], axis=1)  # NaN sorts last, and equals nothing
    quarter = len(rows) // 4
    piled = (values[:, quarter:] == values[:, :-quarter]).any(1)
    distinct = 1 + (values[:, 1:] > values[:, :-1]).sum(1)
    coarse = distinct <= np.minimum(10, (values == values).sum(1) // 5)
    tied = [column_label(found.names, column) for column in columns[(piled | coarse) & (distinct > 1)]]
    if not tied:
        return []
    return [
        f"Many rows share the same values in {listed(tied)}, so clusters may follow those ties and not real groups."
    ]
