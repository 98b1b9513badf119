"""The columns that no Gaussian can describe, each with its reason, and those that it describes badly."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import column_label, listed
from torchgmm.data.dependence import dependent_columns
from torchgmm.data.names import is_id_name, is_serial_name
from torchgmm.data.rounding import is_constant
from torchgmm.data.sampling import Pool
from torchgmm.data.survey import Survey
from torchgmm.data.wild import tame_deviation, usual_spread

_FAINT = 1e-36  # of the largest variance; float32 ends at 1e-38
_FAINT_REASON = "its spread is under 1e-18 of another column's; standardize=True keeps it"


def _three_values(x: Tensor) -> Tensor:
    """(3, d): each column's least value, its greatest, and one between them; NaN where there is none."""
    low, high = x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)
    between = x.where((x > low) & (x < high), torch.inf).amin(0)
    return torch.stack([low, high, between]).nan_to_num_(torch.nan, torch.nan, torch.nan)


def _two_valued(found: Survey, usable: np.ndarray) -> np.ndarray:
    """Of the columns that the mask `usable` marks, those that take only two values on all rows."""
    rows = found.glance
    varied = ((rows > np.fmin.reduce(rows)) & (rows < np.fmax.reduce(rows))).any(0)
    suspects = np.flatnonzero(usable & ~varied)
    if not len(suspects):
        return suspects
    columns = torch.from_numpy(suspects).to(found.device)
    seen = _three_values(torch.from_numpy(rows[:, suspects])).to(found.device)
    with found.ranks.together():
        for x, _ in found.counted_blocks():
            seen = _three_values(torch.cat([seen, x[:, columns].double()]))
            if not seen[2].isnan().any():
                break
    return suspects[_three_values(found.ranks.gather(seen))[2].isnan().cpu().numpy()]


def _faint(found: Survey, usable: np.ndarray) -> np.ndarray:
    """Columns whose variance underflows in the scale that all share. Some encoders have dead outputs of 1e-33."""
    variance = found.moments.variance
    faint = usable & (variance < _FAINT * variance[usable].max(initial=0))
    if faint.any():  # beside a wild cell, any column would be
        spread = usual_spread(found.pool.draw(256)[0].cpu().double().numpy())[1]
        faint &= variance < _FAINT * tame_deviation(variance, spread)[usable].max() ** 2
    return faint.nonzero()[0]


def _ids(found: Survey) -> list[int]:
    """Columns of distinct whole numbers under a name such as "id" or "Unnamed: 0"."""
    named = [
        column for column, name in enumerate(found.names or ()) if is_id_name(str(name)) or is_serial_name(str(name))
    ]
    if not named or len(named) == found.width:
        return []
    sample = found.pool.draw(4096)[0][:, named].cpu().double()
    return [
        column
        for column, values in zip(named, sample.T, strict=True)
        if torch.equal(values, values.round()) and len(values.unique()) == len(values)
    ]


def unusable_columns(found: Survey, keep: bool, standardize: bool) -> dict[int, str]:
    """Reasons by input column. With `keep`, only ids and columns that cannot be centred and scaled go."""
    mean, variance, reasons = found.moments.mean, found.moments.variance, {}
    constant, ids = is_constant(mean, variance, found.dtype), _ids(found)
    if standardize or not keep or constant.all():
        reasons = dict.fromkeys(constant.nonzero()[0].tolist(), "constant")
    reasons |= dict.fromkeys((found.moments.mass == 0).nonzero()[0].tolist(), "every cell is missing")
    reasons |= dict.fromkeys(ids, "an id; rename it if it is a measurement")
    if not keep:
        usable = ~constant
        if not standardize:
            reasons |= dict.fromkeys(_faint(found, usable).tolist(), _FAINT_REASON)
        usable[list(reasons)] = False
        two_valued = _two_valued(found, usable)
        reasons |= dict.fromkeys(two_valued.tolist(), "only two distinct values")
        usable[two_valued] = False
        for column, others in dependent_columns(found, usable.nonzero()[0]).items():
            labels = [column_label(found.names, other) for other in others]
            reasons[column] = f"a linear combination of {listed(labels, 4) or 'other columns'}"
    reasons = dict(sorted(reasons.items()))
    if len(reasons) == found.width:
        causes = [f"{column_label(found.names, column)} ({reason})" for column, reason in reasons.items()]
        raise ValueError(
            f"No column of x can be described by a Gaussian: {listed(causes)}. "
            "Pass more rows, or columns of measurements that vary; yes/no data need a latent class model."
        )
    return reasons


def tied_columns(pool: Pool, columns: np.ndarray) -> np.ndarray:
    """Those `columns` in which a quarter of the rows share one value, or that take only a handful of values."""
    rows = pool.draw(512)[0].cpu().double().numpy()
    if len(rows) < 20:
        return columns[:0]
    values = np.sort(rows.T[columns], axis=1)  # NaN sorts last, and equals nothing
    quarter = len(rows) // 4
    piled = (values[:, quarter:] == values[:, :-quarter]).any(1)
    distinct = 1 + (values[:, 1:] > values[:, :-1]).sum(1)
    coarse = distinct <= np.minimum(10, (values == values).sum(1) // 5)
    return columns[(piled | coarse) & (distinct > 1)]
