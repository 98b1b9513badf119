"""How many cells the rows lack, and what that costs."""

import numpy as np
import torch

from torchgmm.core import hardware
from torchgmm.data.devices import CPU
from torchgmm.data.source import Source

_PROBE_ROWS = 500


def _missing_counts(source: Source) -> np.ndarray:
    """How many continuous cells each of a sample of rows lacks. It is the same on all ranks."""
    if _missing_counts not in source.cache:
        rows = source.transform.continuous.to(CPU).select(torch.from_numpy(source.pool.probe(_PROBE_ROWS)))
        source.cache[_missing_counts] = rows.isnan().sum(1).numpy()
    return source.cache[_missing_counts]


def complete_share(source: Source) -> float:
    """Of the rows, roughly."""
    return float((_missing_counts(source) == 0).mean()) if source.has_missing else 1.0


def slowdown(source: Source) -> float:
    """About how many times longer the missing cells make an E-step of full covariances."""
    if not source.has_missing:
        return 1.0
    m = _missing_counts(source)
    return 1 + hardware.MISSING_PAIR * float((m * (m + 1)).mean()) / hardware.density_cost(source.d, full=True)
