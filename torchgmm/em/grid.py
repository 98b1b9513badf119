"""Fitting a whole grid of cells from any start, and scoring each on all rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from torchgmm.core.cell import Cell
from torchgmm.core.models import MODELS, Fit
from torchgmm.core.tensors import each
from torchgmm.data.source import Source
from torchgmm.em.degeneracy import too_many_parameters
from torchgmm.em.fits import Fits, Status
from torchgmm.em.kinds import kinds
from torchgmm.em.m_step import orthonormalise
from torchgmm.em.resize import resized
from torchgmm.em.search import from_single_starts, search, single_starts
from torchgmm.em.table import Options, Table
from torchgmm.passes.lane import Job
from torchgmm.passes.run import run_pass


class Given(Protocol):
    def __call__(self, cells: Sequence[Fit], hard: bool = False) -> Fits:
        """The caller's own start for these cells; with `hard`, each row wholly in one component."""


Start = str | Given  # a str names a method


def canonical(cell: Fit) -> Fit:
    """With one component nothing can vary, so most models are the same one."""
    if cell.k > 1 or cell.model.kind == "subspace":
        return cell
    return Fit(MODELS[cell.model.name.replace("V", "E")], 1)


def _fit_table(source: Source, cells: Sequence[Fit], start: Start, options: Options, dims_rule: str | None) -> Table:
    """`cells` are all subspace models, or none is."""
    if start == "search":
        table = search(source, cells, replace(options, rules=True))
        table.settle()
        if not options.rules and not np.isfinite(table.standings.best).all():
            table = search(source, cells, options)
    else:
        starts = (
            single_starts(source, cells, start, options.seed) if isinstance(start, str) else start(cells, options.hard)
        )
        if options.tol is None and isinstance(start, str):
            table = from_single_starts(source, cells, starts, options)
        else:
            table = Table(source, cells, options)
            table.fastest = source.dtype if table.fastest == torch.float32 else table.fastest
            table.adopt(starts)
    if dims_rule is not None:
        table.settle()
        table = resized(table, dims_rule)
    if options.tol is None:
        table.settle()
    else:
        if (start == "search" or dims_rule) and table.fits is not None:
            table.fits = table.fits.restarted()
        table.converge(options.tol, momentum=start == "search")
    return table


def _scored_cells(source: Source, fits: Fits) -> list[Cell]:
    """Each fit with principal axes, and the log-likelihood of exactly those parameters in float64."""
    cells = [
        Cell(fit, Status(status).text, n_iter=n_iter)
        for fit, (status, n_iter) in zip(fits.layout.fits, fits.records[["status", "n_iter"]].tolist(), strict=True)
    ]
    usable = np.flatnonzero(fits.usable)
    if not len(usable):
        return cells
    parts = kinds(source, fits.select(usable))
    jobs = [
        Job(part.layout, orthonormalise(part.layout, part.parameters), statistics=False, shortcut=shortcut)
        for _, part, shortcut in parts
        if part.parameters is not None
    ]
    for (ids, part, _), job, totals in zip(parts, jobs, run_pass(source, jobs), strict=True):
        bounds = job.layout.bounds.tolist()
        figures = zip(usable[ids].tolist(), totals.log_likelihood.tolist(), totals.classification.tolist(), strict=True)
        for f, (place, log_likelihood, classification) in enumerate(figures):
            if not np.isfinite(log_likelihood):
                cells[place].status = Status.SINGULAR.text
                continue
            cell, own = cells[place], slice(bounds[f], bounds[f + 1])
            cell.parameters = each(lambda field: field[own], job.parameters)  # noqa: B023
            cell.log_likelihood = log_likelihood + source.log_offset
            cell.entropy = log_likelihood - classification
            cell.history = part.records["history"][f] + source.log_offset
    return cells


@torch.inference_mode()
def fit_cells(
    source: Source, cells: Sequence[Fit], start: Start, options: Options, dims_rule: str | None = None
) -> list[Cell]:
    """One `Cell` for each of `cells`, in order."""
    found = {}
    wanted = dict.fromkeys(canonical(cell) for cell in cells)
    for subspace in (False, True):
        group = []
        for cell in (cell for cell in wanted if (cell.model.kind == "subspace") == subspace):
            if options.rules and too_many_parameters(cell, source):
                found[cell.model, cell.k] = Cell(cell, Status.TOO_MANY_PARAMETERS.text)
            else:
                found[cell.model, cell.k] = Cell(
                    cell, (Status.NO_START if isinstance(start, str) else Status.EMPTY).text
                )
                group.append(cell)
        if group:
            table = _fit_table(source, group, start, options, dims_rule if subspace else None)
            ended = [Cell(fit, status.text) for fit, status in table.refused.items()]
            ended += [] if table.fits is None else _scored_cells(source, table.fits)
            found.update({(cell.fit.model, cell.fit.k): cell for cell in ended})
    fitted = (found[canonical(cell)[:2]] for cell in cells)
    return [replace(fit, fit=fit.fit._replace(model=cell.model)) for cell, fit in zip(cells, fitted, strict=True)]
