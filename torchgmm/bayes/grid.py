"""MAP or VI for a whole grid of cells."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from torchgmm.bayes import mode, starts
from torchgmm.bayes.prior import Prior
from torchgmm.bayes.target import Target
from torchgmm.bayes.variational import find_posteriors
from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import join
from torchgmm.data.source import Source
from torchgmm.em.batch import Status
from torchgmm.families.gaussian.degeneracy import column_precision, missing_floor
from torchgmm.families.gaussian.floors import Floors, floor_reasons, ridge_reason
from torchgmm.families.gaussian.handicaps import charges, size_handicap, too_few_rows
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.search.candidates import Options
from torchgmm.search.grid import Start, canonical, fit_cells


def _batches(target: Target, cells: list[FitResult]) -> Iterator[tuple[list[FitResult], Layout, Parameters]]:
    cells = mode.fitted(cells)
    for batch in target.batches([cell.spec for cell in cells]):
        part = [cells[c] for c in batch]
        yield part, Layout([cell.spec for cell in part], target.source.device), join(mode.parameters_of(part))


def _set_handicaps(target: Target, cells: list[FitResult], criterion: str) -> None:
    """A prior keeps a component with few rows from collapsing, but its likelihood still rewards noise."""
    source = target.source
    for part, layout, p in _batches(target, cells):
        n_k = p.weight * source.n
        found = charges(layout, p, n_k, too_few_rows(layout, n_k, source.d))
        for cell, charge in zip(part, found.tolist(), strict=True):
            cell.handicap = 0.0 if criterion == "elbo" else charge + size_handicap(cell.spec, source.n, source.d)


def _floor_ties(target: Target, cells: list[FitResult]) -> list[FitResult]:
    """The cells that newly sit on tied values. From now on, `target` has a floor for them."""
    source, found = target.source, []
    for part, layout, p in _batches(target, [cell for cell in cells if cell.spec not in target.tied]):
        floor = missing_floor(source, layout, p, column_precision(p), p.column_variance())
        if target.reg_covar is None and floor is not None:
            for cell, own in zip(part, floor.split(layout.sizes.tolist()), strict=True):
                if own.any():
                    target.tied[cell.spec] = floor_reasons(source, Floors(own, own.new_zeros(len(own))))
                    found.append(cell)
    return found


def _find_modes(
    target: Target, optima: list[FitResult], start: Start, options: Options, last: Options
) -> list[FitResult]:
    """From EM's optima under `options`, to the posterior modes under `last`."""
    cells = {cell.spec: FitResult(cell.spec, Status.SINGULAR.text) for cell in optima}
    while optima:
        best = starts.best_starts(target, optima, start, options)
        cells |= {fit: FitResult(fit, Status.OK.text, p) for fit, p in best.items()}
        tied = {cell.spec for cell in _floor_ties(target, [cells[fit] for fit in best])}
        optima = [cell for cell in optima if cell.spec in tied]
    pending = list(cells.values())
    while pending:
        mode.score(target, mode.fitted(pending))
        _set_handicaps(target, pending, last.criterion)
        mode.find_modes(target, pending, last)
        pending = _floor_ties(target, pending)
    return list(cells.values())


def fit_bayes_cells(
    source: Source, cells: Sequence[ModelSpec], start: Start, options: Options, prior: Prior, variational: bool
) -> tuple[list[FitResult], list[FitResult]]:
    """A fit for each of `cells`, in order, and the EM fits. `options.tol` and `max_iter` govern the last SVI."""
    if prior.is_flat:  # the mode is the MLE
        optima = fit_cells(source, cells, start, options)
        return optima, optima
    fits = list(dict.fromkeys(map(canonical, cells)))
    criterion = "bic" if options.criterion == "elbo" else options.criterion
    earlier = replace(options, criterion=criterion, tol=None, max_iter=Options.max_iter)
    optima = fit_cells(source, fits, start, earlier)
    with torch.inference_mode(False), torch.enable_grad():
        target = replace(Target.of(source, prior, fits, options.equal_weights), reg_covar=options.reg_covar)
        found = _find_modes(target, optima, start, earlier, earlier if variational else options)
        if variational:
            find_posteriors(target, found, options)
        _set_handicaps(target, found, options.criterion)
    for cell in mode.fitted(found):
        cell.floor = ridge_reason(options.reg_covar) or target.tied.get(cell.spec, "")
    places = [(cell, fits.index(canonical(cell))) for cell in cells]
    return [replace(found[f], spec=cell) for cell, f in places], [replace(optima[f], spec=cell) for cell, f in places]
