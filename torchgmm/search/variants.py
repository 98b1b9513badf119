"""Fitting models with suffixes. Each suffix changes one thing: the family, the mixing, or the rows' coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import FactorModel, Model, ModelSpec
from torchgmm.data.logs import positive_columns, with_logs
from torchgmm.data.source import Source
from torchgmm.families.factor import Factor
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.student.family import StudentT
from torchgmm.mixing.noise import WithNoise
from torchgmm.search.log_columns import likeliest_log_columns
from torchgmm.search.options import Options

Fitter = Callable[[Source, Sequence[ModelSpec], Options], list[FitResult]]


def family_of(model: Model, reg_covar: float | None = None, rounds: int = 1) -> Gaussian:
    return (StudentT if model.student else Factor if isinstance(model, FactorModel) else Gaussian)(reg_covar, rounds)


def options_for(model: Model, source: Source, options: Options) -> Options:
    """The caller's options with that model's family and mixing. `source` already has any logs."""
    if isinstance(options.family, Gaussian):
        options = replace(options, family=family_of(model, options.family.reg_covar))
    if not model.noise:
        return options
    return replace(options, mixing=options.mixing.over(WithNoise.around(source, options.equal_weights)))


def _on_logs(
    source: Source, specs: Sequence[ModelSpec], options: Options, fit: Fitter, chosen: Tensor
) -> list[FitResult]:
    logged = with_logs(source, chosen)
    results = fit(logged, specs, options_for(specs[0].model, logged, options))
    return [replace(result, transform=logged.transform) for result in results]


def _with_chosen_logs(
    source: Source, specs: Sequence[ModelSpec], options: Options, fit: Fitter, first: Tensor | None
) -> list[FitResult]:
    """Fit on logs of the `first` columns, or of all that are positive; and again if the clusters call for others."""
    if not (positive := positive_columns(source)).any():
        raise ValueError(
            f"{specs[0].model.name} takes logs of columns that are positive throughout, and x has none. "
            "Add a constant to the skewed columns, or drop +log."
        )
    first = positive if first is None or not (first & positive).any() else first & positive
    results = _on_logs(source, specs, options, fit, first)
    if options.tol == 0 or torch.equal(second := likeliest_log_columns(source, results, options, first), first):
        return results
    others = _on_logs(source, specs, options, fit, second)
    return max(results, others, key=lambda own: max(options.score(source, result) for result in own))


def fit_variants(
    source: Source, specs: Sequence[ModelSpec], options: Options, fit: Fitter, log_columns: Tensor | None = None
) -> list[FitResult]:
    """A result for each of `specs`, in order, from one call of `fit` for each kind of model among them."""
    kinds: dict[tuple[str, bool], list[ModelSpec]] = {}
    for spec in specs:
        kinds.setdefault((spec.model.suffix, isinstance(spec.model, FactorModel)), []).append(spec)
    found: dict[ModelSpec, FitResult] = {}
    for own in kinds.values():
        if own[0].model.log:
            results = _with_chosen_logs(source, own, options, fit, log_columns)
        else:
            results = fit(source, own, options_for(own[0].model, source, options))
        found |= zip(own, results, strict=True)
    return [found[spec] for spec in specs]
