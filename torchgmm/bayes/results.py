"""Reading and updating the `FitResult`s that MAP and VI work on, a batch at a time."""

from collections.abc import Sequence

import numpy as np
import torch

from torchgmm.bayes.parameterisation import Parameterisation
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each, join
from torchgmm.em.batch import Status
from torchgmm.families.discrete.product import AnyParameters, from_parts, parts_of


def fitted(results: Sequence[FitResult]) -> list[FitResult]:
    return [result for result in results if result.parameters is not None]


def in_batches(target: Target, results: Sequence[FitResult], draws: int = 1) -> list[list[FitResult]]:
    """The results that have parameters, in the batches of `Target.batches`."""
    results = fitted(results)
    return [[results[i] for i in batch] for batch in target.batches([result.spec for result in results], draws)]


def _hold(target: Target, result: FitResult, p: AnyParameters) -> None:
    """From parameters whose weights leave any noise its share."""
    p, result.background = target.mixing.separated(p)
    result.parameters, result.log_probability = parts_of(p)


def at_start(target: Target, spec: ModelSpec, p: AnyParameters) -> FitResult:
    """A result that is yet to be scored."""
    _hold(target, result := FitResult(spec, Status.OK.text), p)
    return result


def for_e_step(result: FitResult) -> AnyParameters:
    """Its parameters with any items', and with weights that leave any noise its share."""
    p = result.parameters
    assert p is not None
    p = p if result.background is None else p._replace(weight=p.weight * (1 - result.background.share))
    return from_parts(p._replace(axes=None) if result.spec.model.kind == "diagonal" else p, result.log_probability)


def joined(target: Target, batch: Sequence[FitResult]) -> tuple[Layout, AnyParameters]:
    """The components of a batch on one axis."""
    parameters = [for_e_step(result) for result in batch]
    return Layout([result.spec for result in batch], target.source.device), join(parameters)


def split(layout: Layout, p: AnyParameters) -> list[AnyParameters]:
    """Each fit's own parameters."""
    return [each(lambda field: field[a:b], p) for a, b in zip(layout.bounds, layout.bounds[1:], strict=False)]  # noqa: B023


def fail(result: FitResult, status: str) -> None:
    """Clear everything but the count of steps."""
    vars(result).update(vars(FitResult(result.spec, status, n_iter=result.n_iter)))


def set_parameters(target: Target, batch: Sequence[FitResult], layout: Layout, p: AnyParameters) -> None:
    """Give each result its share of `p`, and the log-likelihood and entropy there."""
    scores = target.e_step(layout, p, statistics=False)
    figures = zip(scores.log_likelihood.tolist(), scores.classification.tolist(), strict=True)
    for result, own, (log_likelihood, classification) in zip(batch, split(layout, p), figures, strict=True):
        _hold(target, result, own)
        result.entropy = log_likelihood - classification
        result.log_likelihood = log_likelihood + target.source.log_offset
        if not np.isfinite(log_likelihood):
            fail(result, Status.SINGULAR.text)


def move(target: Target, batch: Sequence[FitResult], parameterisation: Parameterisation, z: torch.Tensor) -> None:
    """`set_parameters` from the coordinates z, with principal axes."""
    layout = parameterisation.layout
    set_parameters(target, batch, layout, target.family().finished(layout, parameterisation(z).parameters()))
