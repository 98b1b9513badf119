"""One fitted (model, K) cell of a table."""

import math
from dataclasses import dataclass, field

import numpy as np

from torchgmm.core.models import Fit
from torchgmm.core.tensors import Parameters


@dataclass
class Cell:
    """Likelihoods are in the input's units. A cell with no fit has no parameters, and `status` says why."""

    fit: Fit
    status: str
    parameters: Parameters | None = None  # in working coordinates
    log_likelihood: float = math.nan
    entropy: float = math.nan  # -Σ log of each row's largest posterior probability
    n_iter: int = 0
    history: np.ndarray = field(default_factory=lambda: np.empty(0))
