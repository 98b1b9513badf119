"""The columns that no Gaussian can describe, each with its reason."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.arrays import column_label, listed
from torchgmm.data.dependence import dependent_columns
from torchgmm.data.names import is_id_name, is_serial_name
from torchgmm.data.rounding import is_constant
from torchgmm.data.survey import Survey

_FAINT = 1e-36  # of the largest variance; float32 ends at 1e-38
_FAINT_REASON = "its spread is under 1e-18 of another column's; standardize=True keeps it"


def _three_values(x: Tensor) -> Tensor:
    """(3, d): each column's least value, its greatest, and one between them; NaN where there is none."""
    low, high = x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)
    between = x.where((x > low) & (x < high), torch.inf).amin(0)
    return torch.stack([low, high, between]).nan_to_num_(torch.nan, torch.nan, torch.nan)


def _two_valued(found: Survey, usable: np.ndarray) -> np.ndarray:
    """Those of the `usable` columns that take only two values on all rows."""
    sample = found.pool.draw(256)[0].cpu().double()
    suspects = usable[_three_values(sample)[2].isnan().numpy()[usable]]
    if not len(suspects):
        return suspects
    columns = torch.from_numpy(suspects).to(found.device)
    seen = _three_values(sample[:, suspects]).to(found.device)
    with found.ranks.together():
        for x, _ in found.counted_blocks():
            seen = _three_values(torch.cat([seen, x[:, columns].double()]))
            if not seen[2].isnan().any():
                break
    return suspects[_three_values(found.ranks.gather(seen))[2].isnan().cpu().numpy()]


def _ids(found: Survey) -> list[int]:
    """Columns of distinct whole numbers under a name such as "id" or "Unnamed: 0"."""
    named = [column for column, name in enumerate(found.names or ()) if is_id_name(name) or is_serial_name(name)]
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
    moments = found.moments
    constant = is_constant(moments.mean, moments.variance, found.dtype)
    reasons = (
        dict.fromkeys(np.flatnonzero(constant).tolist(), "constant")
        if standardize or not keep or constant.all()
        else {}
    )
    reasons |= dict.fromkeys(np.flatnonzero(moments.mass == 0).tolist(), "every cell is missing")
    ids = _ids(found)
    reasons |= dict.fromkeys(ids, "an id; rename it if it is a measurement")
    if not keep:
        # Columns share one scale, in which such a variance underflows. Some encoders have dead outputs of 1e-33.
        faint = ~constant & (moments.variance < _FAINT * moments.variance[~constant].max(initial=0)) & (not standardize)
        reasons |= dict.fromkeys(np.flatnonzero(faint).tolist(), _FAINT_REASON)
        usable = np.setdiff1d(np.flatnonzero(~constant & ~faint), ids)
        two_valued = _two_valued(found, usable)
        reasons |= dict.fromkeys(two_valued.tolist(), "only two distinct values")
        for column, others in dependent_columns(found, np.setdiff1d(usable, two_valued, assume_unique=True)).items():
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
