"""Information criteria. Each is -2 (log L - penalty), and ICL also takes off the entropy of the labels."""

import math
from typing import Any

from torchgmm.core.models import ModelSpec

OVERWHELMING = 10.0  # nats, or 20 in BIC: twice the usual mark for very strong evidence


def penalty(criterion: str, n_parameters: Any, n: float) -> Any:
    """In nats."""
    return n_parameters * (1.0 if criterion == "aic" else math.log(n) / 2)


def too_many_parameters(spec: ModelSpec, n: float, d: int) -> bool:
    """Whether a mixture has fewer than three numbers of data for each parameter, too few for BIC to judge it."""
    return spec.k > 1 and spec.n_parameters(d) > n * d / 3
