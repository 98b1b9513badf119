"""MAP or VI for a whole grid of cells, and MAP for known groups."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchgmm.bayes import mode, starts
from torchgmm.bayes.prior import Prior
from torchgmm.bayes.target import Target
from torchgmm.bayes.variational import find_posteriors
from torchgmm.core.cell import Cell
from torchgmm.core.layout import Layout
from torchgmm.core.models import Fit
from torchgmm.core.tensors import Parameters, Statistics, join
from torchgmm.data.source import Source
from torchgmm.em.degeneracy import too_few_rows, too_many_parameters
from torchgmm.em.fits import Status
from torchgmm.em.grid import Start, canonical, fit_cells
from torchgmm.em.labelled import labelled_start
from torchgmm.em.table import Options


def _judge(source: Source, cells: list[Cell], criterion: str) -> None:
    """Where EM would refuse a cell for its few rows, a criterion that is built on the likelihood rewards noise."""
    if criterion == "elbo" or not (cells := mode.fitted(cells)):
        return
    p = join([p._replace(axes=None) for p in mode.parameters_of(cells)])
    expected = Statistics(p.weight * source.n, p.mean, p.variance)
    for cell, few in zip(cells, too_few_rows(Layout([c.fit for c in cells], source.device), expected), strict=True):
        cell.trusted = not (few or too_many_parameters(cell.fit, source))


def fit_bayes_cells(
    source: Source, cells: Sequence[Fit], start: Start, options: Options, prior: Prior, variational: bool
) -> tuple[list[Cell], list[Cell]]:
    """One `Cell` for each of `cells`, in order, and EM's. `options.tol` and `max_iter` govern the last stage of SVI."""
    if prior.is_flat:  # the mode is the MLE, and EM's refusals stand
        optima = fit_cells(source, cells, start, options)
        return optima, optima
    fits = list(dict.fromkeys(map(canonical, cells)))
    criterion = "bic" if options.criterion == "elbo" else options.criterion
    earlier = replace(options, criterion=criterion, tol=None, max_iter=Options.max_iter)
    optima = fit_cells(source, fits, start, earlier)
    with torch.inference_mode(False), torch.enable_grad():
        target = Target.of(source, prior, fits, options.equal_weights)
        best = starts.best_starts(target, optima, start, earlier)
        found = [Cell(fit, Status.OK.text, best[fit]) if fit in best else Cell(fit, Status.EMPTY.text) for fit in fits]
        mode.score(target, mode.fitted(found))
        _judge(source, found, options.criterion)
        mode.find_modes(target, found, earlier if variational else options)
        _judge(source, found, options.criterion)
        if variational:
            find_posteriors(target, found, options)
    places = [(cell, fits.index(canonical(cell))) for cell in cells]
    return [replace(found[f], fit=cell) for cell, f in places], [replace(optima[f], fit=cell) for cell, f in places]


def fit_labelled_mode(source: Source, codes: Tensor, fit: Fit, prior: Prior, equal_weights: bool) -> Parameters:
    with torch.inference_mode(False), torch.enable_grad():
        target = replace(Target.of(source, prior, [canonical(fit)], equal_weights), labels=codes.to(source.device))
        [(fit, p)] = starts.from_statistics(target, labelled_start(source, codes, canonical(fit)), steps=1)
        cell = Cell(fit, Status.OK.text, p)
        mode.find_modes(target, [cell], Options(tol=1e-9))
    if cell.parameters is None:
        raise ValueError(f"Model {fit.model.name} has a singular covariance under {prior}. Raise the prior's rate.")
    return cell.parameters
