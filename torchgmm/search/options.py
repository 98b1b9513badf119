"""What the caller asked of EM and the search."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torchgmm.core.fit_result import FitResult
from torchgmm.data.source import Source
from torchgmm.em.stopping import MAX_ITER
from torchgmm.families.base import Family
from torchgmm.mixing.base import Mixing


@dataclass(frozen=True)
class Options:
    family: Family
    criterion: str = "bic"
    hard: bool = False  # classification EM
    mixing: Mixing = field(default_factory=Mixing)
    tol: float | None = None
    max_iter: int = MAX_ITER
    seed: int = 0
    floor_share: float = 1.0  # of the family's usual floors; with 0, a fit that needs one fails
    compared: bool = True  # a fit that has no rival needs no handicap
    tick: Callable[[int], None] | None = None  # told how many fits are running
    rough: bool = False  # stop well short of the optimum, which is only one of very many
    to_beat: float = -math.inf  # the `score` of a fit from elsewhere; cells that trail it far need not converge

    @property
    def equal_weights(self) -> bool:
        return self.mixing.equal

    def score(self, source: Source, result: FitResult) -> float:
        """The criterion in nats; higher is better, and a cell without a fit has -inf."""
        if result.parameters is None:
            return -math.inf
        return result.score(self.criterion, source.n, source.d, self.equal_weights)
