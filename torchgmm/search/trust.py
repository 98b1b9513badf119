"""Which cells may win. With too few rows for its parameters, a fit's likelihood rewards noise."""

from collections.abc import Sequence

from torchgmm.core.criteria import OVERWHELMING, penalty, too_many_parameters
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import ModelSpec

HOPELESS = 1e9  # nats, for a model with as many parameters as the data has numbers


def size_handicap(spec: ModelSpec, n: float, d: int) -> float:
    """In nats. As in the corrected AIC, it grows without bound as the parameters use up the data."""
    if not too_many_parameters(spec, n, d):
        return 0.0
    size = spec.n_parameters(d)
    return OVERWHELMING + penalty("bic", size, n) * size / (n * d - size) if size < n * d else HOPELESS


def grant_trust(results: Sequence[FitResult], criterion: str, n: float, d: int, equal_weights: bool) -> None:
    """Trust the fits that have no handicap, and the best of all if it wins in spite of one."""
    fitted = [result for result in results if result.parameters is not None]
    scores = [result.score(criterion, n, d, equal_weights) for result in fitted]
    for result, score in zip(fitted, scores, strict=True):
        result.trusted = not result.handicap or score == max(scores)
