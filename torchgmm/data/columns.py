"""Columns that no Gaussian can describe, which are left out with a reason; and heavily tied ones, which get a note."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import column_label, listed
from torchgmm.data.dependence import dependent_columns
from torchgmm.data.names import is_id_name, is_serial_name
from torchgmm.data.rounding import is_constant
from torchgmm.data.summary import DataSummary
from torchgmm.data.wild import capped_deviation, robust_spread

_UNDERFLOW = 1e-36  # of the largest variance; float32 ends at 1e-38
_UNDERFLOW_REASON = "its spread is under 1e-18 of another column's; standardize=True keeps it"


def _three_values(x: Tensor) -> Tensor:
    """(3, d): each column's least value, its greatest, and one between them; NaN where there is none."""
    low, high = x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)
    between = x.where((x > low) & (x < high), torch.inf).amin(0)
    return torch.stack([low, high, between]).nan_to_num_(torch.nan, torch.nan, torch.nan)


def _two_valued(summary: DataSummary, usable: np.ndarray) -> np.ndarray:
    """Of the columns that the mask `usable` marks, those that take only two values on all rows."""
    rows = summary.probe_rows
    varied = ((rows > np.fmin.reduce(rows)) & (rows < np.fmax.reduce(rows))).any(0)
    candidates = np.flatnonzero(usable & ~varied)
    if not len(candidates):
        return candidates
    columns = torch.from_numpy(candidates).to(summary.device)
    seen = _three_values(torch.from_numpy(rows[:, candidates])).to(summary.device)
    with summary.ranks.together():
        for x, _ in summary.counted_blocks():
            seen = _three_values(torch.cat([seen, x[:, columns].double()]))
            if not seen[2].isnan().any():
                break
    return candidates[_three_values(summary.ranks.gather(seen))[2].isnan().cpu().numpy()]


def _underflowing(summary: DataSummary, usable: np.ndarray) -> np.ndarray:
    """Columns whose variance underflows in the scale that all share. Some encoders have dead outputs of 1e-33."""
    variance = summary.moments.variance
    tiny = usable & (variance < _UNDERFLOW * variance[usable].max(initial=0))
    if tiny.any():  # one wild cell in another column is no reason to drop this one
        spread = robust_spread(summary.probe_rows)[1]
        tiny &= variance < _UNDERFLOW * capped_deviation(variance, spread)[usable].max() ** 2
    return tiny.nonzero()[0]


def _ids(summary: DataSummary) -> list[int]:
    """Columns of distinct whole numbers under a name such as "id" or "Unnamed: 0"."""
    named = [
        column for column, name in enumerate(summary.names or ()) if is_id_name(str(name)) or is_serial_name(str(name))
    ]
    if not named or len(named) == summary.width:
        return []
    sample = summary.pool.draw(4096)[0][:, named].cpu().double()
    return [
        column
        for column, values in zip(named, sample.T, strict=True)
        if torch.equal(values, values.round()) and len(values.unique()) == len(values)
    ]


def unusable_columns(
    summary: DataSummary, keep: bool, standardize: bool, items: Sequence[int] = (), given: dict[int, str] | None = None
) -> dict[int, str]:
    """Reasons by input column, with any that are `given`. The columns that are `items` are not judged.

    With `keep`, only ids and columns that cannot be centred and scaled go.
    """
    mean, variance, reasons = summary.moments.mean, summary.moments.variance, {}
    constant, ids = is_constant(mean, variance, summary.dtype), _ids(summary)
    if standardize or not keep or np.delete(constant, [*items, *(given or ())]).all():
        reasons = dict.fromkeys(constant.nonzero()[0].tolist(), "constant")
    reasons |= dict.fromkeys((summary.moments.weight == 0).nonzero()[0].tolist(), "every cell is missing")
    reasons |= dict.fromkeys(ids, "an id; rename it if it is a measurement")
    reasons |= given or {}
    if not keep:
        usable = ~constant
        usable[[*items, *reasons]] = False
        if not standardize:
            reasons |= dict.fromkeys(_underflowing(summary, usable).tolist(), _UNDERFLOW_REASON)
        usable[list(reasons)] = False
        two_valued = _two_valued(summary, usable)
        reasons |= dict.fromkeys(two_valued.tolist(), "only two distinct values")
        usable[two_valued] = False
        for column, others in dependent_columns(summary, usable.nonzero()[0]).items():
            labels = [column_label(summary.names, other) for other in others]
            reasons[column] = f"a linear combination of {listed(labels, 4) or 'other columns'}"
    reasons = {column: reasons[column] for column in sorted(reasons) if column not in items}
    if len(reasons) == summary.width:
        causes = [f"{column_label(summary.names, column)} ({reason})" for column, reason in reasons.items()]
        raise ValueError(
            f"No column of x can be described by a Gaussian: {listed(causes)}. "
            'Pass more rows, or columns of measurements that vary; for yes/no data, use models="LCA".'
        )
    return reasons


def tie_notes(summary: DataSummary, columns: np.ndarray) -> list[str]:
    """A note on those `columns` in which a quarter of the rows share one value, or that take only a few values."""
    rows = summary.pool.probe(512)
    if len(rows) < 20:
        return []
    values = np.sort(rows.T[columns], axis=1)  # NaN sorts last, and equals nothing
    quarter = len(rows) // 4
    piled = (values[:, quarter:] == values[:, :-quarter]).any(1)
    distinct = 1 + (values[:, 1:] > values[:, :-1]).sum(1)
    coarse = distinct <= np.minimum(10, (values == values).sum(1) // 5)
    if not (names := listed([column_label(summary.names, c) for c in columns[(piled | coarse) & (distinct > 1)]])):
        return []
    return [f"Many rows share the same values in {names}, so clusters may follow those ties and not real groups."]
