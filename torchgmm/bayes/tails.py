"""The coordinate for the ν of t components: the log odds of where 1/ν lies in its range.

In 1/ν the likelihood is nearly quadratic and the Gaussian is at one end, so the prior is uniform there.
"""

import torch
from torch import Tensor

from torchgmm.families.student.density import LEAST_DOF, MOST_DOF, dof_information

_LOW, _RANGE = 1 / MOST_DOF, 1 / LEAST_DOF - 1 / MOST_DOF


def dof_at(log_odds: Tensor) -> Tensor:
    return 1 / (_LOW + _RANGE * log_odds.sigmoid())


def log_odds_of(dof: Tensor, margin: float = 1e-15) -> Tensor:
    """ν is first moved in from the ends of its range, by at least that share of it."""
    return torch.logit((1 / dof - _LOW) / _RANGE, margin)


def information(dof: Tensor, d: int) -> Tensor:
    """One row's Fisher information about the log odds."""
    place = log_odds_of(dof).sigmoid()
    return dof_information(dof, d) * (dof.square() * _RANGE * place * (1 - place)).square()
