"""MAP or VI for a whole grid of models and K: EM first, then the posterior modes, then under VI the posteriors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from torchgmm.bayes import mode, rivals, starts
from torchgmm.bayes.prior import Prior
from torchgmm.bayes.results import at_start, fitted, in_batches, joined, set_parameters
from torchgmm.bayes.target import Target
from torchgmm.bayes.variational import find_posteriors
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import ModelSpec
from torchgmm.data.logs import with_logs
from torchgmm.data.source import Source
from torchgmm.data.typed import continuous_part, rejoined
from torchgmm.em.batch import Status
from torchgmm.families.discrete.product import parts_of, table_family
from torchgmm.families.gaussian.degeneracy import column_precision, missing_floor
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.floors import Floors, floor_reasons
from torchgmm.families.gaussian.handicaps import charges, too_few_rows
from torchgmm.search.grid import Start
from torchgmm.search.items import fit_table_grid, fit_table_variants
from torchgmm.search.options import Options
from torchgmm.search.rivals import admitted, with_rival_handicap
from torchgmm.search.trust import size_handicap
from torchgmm.search.variants import options_for


def _set_handicaps(target: Target, results: list[FitResult], criterion: str) -> None:
    """Penalise components with few rows. A prior keeps them from collapsing, but their likelihood still fits noise."""
    source = target.source
    for part in in_batches(target, results):
        layout, whole = joined(target, part)
        p, found = parts_of(whole)[0], np.zeros(len(part))
        if d := target.measured.d:
            n_k = p.weight * source.n
            found = charges(target.measured, layout, p, n_k, too_few_rows(layout, n_k, d))
        for result, charge in zip(part, found.tolist(), strict=True):
            result.handicap = 0.0 if criterion == "elbo" else charge + size_handicap(result.spec, source.n, source.d)


def _floor_ties(target: Target, results: list[FitResult]) -> list[FitResult]:
    """The results with a component newly collapsed onto tied values. `target` gets a variance floor for them."""
    if not (source := target.measured).d:
        return []
    found = []
    for part in in_batches(target, [result for result in results if result.spec not in target.tied]):
        layout, whole = joined(target, part)
        p = parts_of(whole)[0]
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
        results |= {spec: at_start(target, spec, p) for spec, p in best.items()}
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


def _for_em(options: Options) -> Options:
    """`tol` and `max_iter` govern only the last SVI, and only that has an ELBO."""
    criterion = "bic" if options.criterion == "elbo" else options.criterion
    return replace(options, criterion=criterion, tol=None, max_iter=Options.max_iter)


def _refit_alike(
    source: Source, optima: list[FitResult], start: Start, options: Options, prior: Prior, variational: bool
) -> list[FitResult]:
    """From EM's results for models with the same suffixes, on the logs that EM chose."""
    if (transform := optima[0].transform) is not None:
        source = rejoined(source, with_logs(continuous_part(source), transform.log_columns))
    options = options_for(optima[0].spec.model, source, options)
    gaussian = options.family
    assert isinstance(gaussian, Gaussian)
    family = table_family(gaussian, source.transform)
    options = replace(options, family=family)
    earlier = _for_em(options)
    distinct = {family.canonical(result.spec): result for result in optima}
    specs, canonical = list(distinct), [replace(result, spec=spec) for spec, result in distinct.items()]
    with torch.inference_mode(False), torch.enable_grad():
        target = replace(Target.of(source, prior, specs, options.mixing), reg_covar=gaussian.reg_covar)
        found = _find_modes(target, canonical, start, earlier, earlier if variational else options)
        if variational:
            find_posteriors(target, found, options)
        _set_handicaps(target, found, options.criterion)
    for result in fitted(found):
        result.floor = family.floor_reason(source, None) or target.tied.get(result.spec, "")
    places = [specs.index(family.canonical(result.spec)) for result in optima]
    return [replace(found[f], spec=own.spec, transform=transform) for f, own in zip(places, optima, strict=True)]


def _refit(
    source: Source, optima: list[FitResult], start: Start, options: Options, prior: Prior, variational: bool
) -> list[FitResult]:
    """Each of EM's results, in order, under the prior."""
    kinds: dict[tuple[object, ...], list[FitResult]] = {}
    for result in optima:
        logs = [] if result.transform is None else result.transform.log_columns.tolist()
        kinds.setdefault((result.spec.model.suffix, *logs), []).append(result)
    refits = (_refit_alike(source, alike, start, options, prior, variational) for alike in kinds.values())
    found = {result.spec: result for results in refits for result in results}
    return [found[result.spec] for result in optima]


def fit_bayes_cells(
    source: Source,
    grid: Sequence[ModelSpec],
    start: Start,
    options: Options,
    prior: Prior,
    variational: bool,
    with_rivals: bool,
) -> tuple[list[FitResult], list[FitResult]]:
    """A result for each of `grid`, in order, and then for any rivals; and EM's results for the same cells."""
    optima = fit_table_variants(
        source, grid, _for_em(options), lambda rows, specs, own: fit_table_grid(rows, specs, start, own)
    )
    cells, score = _refit(source, optima, start, options, prior, variational), partial(options.score, source)
    if with_rivals:
        winner = max(cells, key=score)
        proposed = rivals.proposals(source, optima, winner.spec.k, _for_em(options))
        refitted = fitted(_refit(source, proposed, start, options, prior, variational))
        fewest = winner.spec.k == min(spec.k for spec in grid)
        cells += admitted([with_rival_handicap(source, rival) for rival in refitted], winner, fewest, score)
        optima += proposed
    return cells, optima
