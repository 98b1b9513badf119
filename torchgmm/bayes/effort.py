"""How much work VI spends on each fit. One that cannot win gets less, so its ELBO is looser, but still a bound."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from torchgmm.bayes.parameterisation import n_coordinates
from torchgmm.bayes.results import joined
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult

_HESSIAN_UP_TO = 1500  # parameters; the Hessian costs their cube
_LARGE = 300  # parameters, from which a Hessian costs more than the SVI steps do
_CHEAP = 2e7  # evaluations of a density, weighted by their cost; below it, any fit may have its Hessian
_MARGIN = 50.0  # nats by which the rough evidence may be wrong


def _rough_evidence(target: Target, results: Sequence[FitResult]) -> np.ndarray:
    """Laplace's estimate of the log evidence, with the complete-data information in place of the Hessian."""
    rough = np.empty(len(results))
    for batch in target.batches([result.spec for result in results]):
        parameterisation = target.around(*joined(target, [results[i] for i in batch]))
        density = target.at_origin(parameterisation, integrate=True).cpu().numpy()
        rough[batch] = density + parameterisation.sizes / 2 * math.log(2 * math.pi)
    return np.nan_to_num(rough, nan=-1e300)


def share_effort(
    target: Target, results: Sequence[FitResult], refine_all: bool
) -> tuple[list[FitResult], list[FitResult]]:
    """Of results at their modes: those to refine by SVI, and those of them that get a preconditioner.

    A fit that is cheap, or has its model's best K, is always refined. For others it depends on how far they trail.
    """
    d, rows = target.source.d, target.source.n_rows
    models, ks = (
        np.array([result.spec.model.name for result in results]),
        np.array([result.spec.k for result in results]),
    )
    sizes = np.array([n_coordinates(result.spec, d, target.equal_weights) for result in results])
    rough = np.zeros(len(results)) if refine_all else _rough_evidence(target, results)
    leads = rough >= np.array([rough[models == model].max() for model in models])
    always = leads | (ks * sizes * (rows + 200.0 * d) * (1 + d**2 / 64) < _CHEAP)
    behind = (rough.max() - rough - _MARGIN) / sizes  # in nats per parameter
    refined = always | (behind < 1 / 2)
    preconditioned = refined & (sizes <= _HESSIAN_UP_TO) & (always | (sizes <= _LARGE) | (behind < 1 / 16))
    return list(compress(results, refined)), list(compress(results, preconditioned))
