"""What the caller asked of EM and the search."""

from collections.abc import Callable
from dataclasses import dataclass

from torchgmm.em.stopping import MAX_ITER
from torchgmm.families.base import Family


@dataclass(frozen=True)
class Options:
    family: Family
    criterion: str = "bic"
    hard: bool = False  # classification EM
    equal_weights: bool = False
    tol: float | None = None
    max_iter: int = MAX_ITER
    seed: int = 0
    floor_share: float = 1.0  # of the family's usual floors; with 0, a fit that needs one fails
    compared: bool = True  # a fit that has no rival needs no handicap
    tick: Callable[[int], None] | None = None  # told how many fits are running
