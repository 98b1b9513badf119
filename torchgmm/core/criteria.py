"""Information criteria. Each is -2 (log L - penalty), and ICL also takes off the entropy of the labels."""

import math
from typing import Any


def penalty(criterion: str, n_parameters: Any, n: float) -> Any:
    """In nats."""
    return n_parameters * (1.0 if criterion == "aic" else math.log(n) / 2)
