"""MAP or VI for a whole grid of models and K: EM first, then the posterior modes, then under VI the posteriors."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torchgmm.bayes import mode, starts
from torchgmm.bayes.prior import Prior
from torchgmm.bayes.results import fitted, in_batches, joined, set_parameters
from torchgmm.bayes.target import Target
from torchgmm.bayes.variational import find_posteriors
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import Status
from torchgmm.families.gaussian.degeneracy import column_precision, missing_floor
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.floors import Floors, floor_reasons
from torchgmm.families.gaussian.handicaps import charges, too_few_rows
from torchgmm.search.grid import Start, fit_grid
from torchgmm.search.options import Options
from torchgmm.search.trust import size_handicap


def _set_handicaps(target: Target, results: list[FitResult], criterion: str) -> None:
    """Penalise components with few rows. A prior keeps them from collapsing, but their likelihood still fits noise."""
    source = target.source
    for part in in_batches(target, results):
        layout, p = joined(target, part)
        n_k = p.weight * source.n
        found = charges(layout, p, n_k, too_few_rows(layout, n_k, source.d))
        for result, charge in zip(part, found.tolist(), strict=True):
            result.handicap = 0.0 if criterion == "elbo" else charge + size_handicap(result.spec, source.n, source.d)


def _floor_ties(target: Target, results: list[FitResult]) -> list[FitResult]:
    """The results with a component newly collapsed onto tied values. `target` gets a variance floor for them."""
    source, found = target.source, []
    for part in in_batches(target, [result for result in results if result.spec not in target.tied]):
        layout, p = joined(target, part)
        floor = missing_floor(source, layout, p, column_precision(p), p.column_variance())
        if target.reg_covar is None and floor is not None:
            for result, own in zip(part, floor.split(layout.sizes.tolist()), strict=True):
                if own.any():
                    target.tied[result.spec] = floor_reasons(source, Floors(own, own.new_zeros(len(own))))
                    found.append(result)
    return found


def _find_modes(
    target: Target, optima: list[FitResult], start: Start, options: Options, last: Options
) -> list[FitResult]:
    """From EM's optima under `options`, to the posterior modes under `last`."""
    results = {result.spec: FitResult(result.spec, Status.SINGULAR.text) for result in optima}
    while optima:
        best = starts.best_starts(target, optima, start, options)
        results |= {spec: FitResult(spec, Status.OK.text, p) for spec, p in best.items()}
        tied = {result.spec for result in _floor_ties(target, [results[spec] for spec in best])}
        optima = [result for result in optima if result.spec in tied]
    pending = list(results.values())
    while pending:
        for batch in in_batches(target, pending):
            set_parameters(target, batch, *joined(target, batch))
        _set_handicaps(target, pending, last.criterion)
        mode.find_modes(target, pending, last)
        pending = _floor_ties(target, pending)
    return list(results.values())


def fit_bayes_cells(
    source: Source, grid: Sequence[ModelSpec], start: Start, options: Options, prior: Prior, variational: bool
) -> tuple[list[FitResult], list[FitResult]]:
    """A result for each of `grid`, in order, and EM's results. `options.tol` and `max_iter` govern the last SVI."""
    if prior.is_flat:  # the mode is the MLE
        optima = fit_grid(source, grid, start, options)
        return optima, optima
    family = options.family
    assert isinstance(family, Gaussian)
    specs = list(dict.fromkeys(map(family.canonical, grid)))
    criterion = "bic" if options.criterion == "elbo" else options.criterion
    earlier = replace(options, criterion=criterion, tol=None, max_iter=Options.max_iter)
    optima = fit_grid(source, specs, start, earlier)
    with torch.inference_mode(False), torch.enable_grad():
        target = replace(Target.of(source, prior, specs, options.equal_weights), reg_covar=family.reg_covar)
        found = _find_modes(target, optima, start, earlier, earlier if variational else options)
        if variational:
            find_posteriors(target, found, options)
        _set_handicaps(target, found, options.criterion)
    for result in fitted(found):
        result.floor = family.floor_reason(source, None) or target.tied.get(result.spec, "")
    places = [(spec, specs.index(family.canonical(spec))) for spec in grid]
    return [replace(found[f], spec=spec) for spec, f in places], [replace(optima[f], spec=spec) for spec, f in places]
