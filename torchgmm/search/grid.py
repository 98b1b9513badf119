"""Fitting a whole grid of cells from any start, and scoring each on all rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import MODELS, Model, ModelSpec
from torchgmm.core.tensors import each
from torchgmm.data.distinct import distinct_rows
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, Status, concatenate
from torchgmm.em.e_step import e_step
from torchgmm.families.gaussian.floors import floor_reasons, ridge_reason
from torchgmm.families.gaussian.handicaps import size_handicap
from torchgmm.families.gaussian.m_step import orthonormalise
from torchgmm.families.gaussian.routes.accumulator import EStepInput
from torchgmm.families.gaussian.sub_batches import kinds
from torchgmm.search.candidates import Candidates, Options
from torchgmm.search.strategy import from_single_starts, plain_starts, search, single_starts
from torchgmm.search.wide.sizes import resized


class Given(Protocol):
    def __call__(self, cells: Sequence[ModelSpec], hard: bool = False) -> FitBatch:
        """The caller's own start for these cells; with `hard`, each row wholly in one component."""


Start = str | Given  # a str names a method
_SHARP_FLOOR = 1 / 16  # neighbouring values are then eight standard deviations apart


def canonical(cell: ModelSpec) -> ModelSpec:
    """With one component nothing can vary, so most models are the same one."""
    if cell.k > 1 or cell.model.kind == "subspace":
        return cell
    return ModelSpec(MODELS[cell.model.name.replace("V", "E")], 1)


def _started(source: Source, cells: Sequence[ModelSpec], start: Start, options: Options) -> Candidates:
    if start == "search":
        table = search(source, cells, replace(options, rules=True))
        if len({cell.k for cell in cells}) == 1 and cells[0].k > 1:
            # One K has few neighbours to learn from, and a race can drop the start that would have ended best.
            plain = from_single_starts(source, cells, plain_starts(source, cells, options.seed), table.options)
            table.run_to_convergence()
            plain.run_to_convergence()
            table.keep_best(concatenate([fits for fits in (table.fits, plain.fits) if fits is not None]))
        table.run_to_convergence()
        return table
    starts = single_starts(source, cells, start, options.seed) if isinstance(start, str) else start(cells, options.hard)
    if options.tol is None and isinstance(start, str):
        return from_single_starts(source, cells, starts, options)
    table = Candidates(source, cells, options)
    table.fastest = source.dtype if table.fastest == torch.float32 else table.fastest
    table.keep_best(starts)
    return table


def _converged(
    source: Source, cells: Sequence[ModelSpec], start: Start, options: Options, dims_rule: str | None
) -> Candidates:
    table = _started(source, cells, start, options)
    if dims_rule is not None:
        table.run_to_convergence()
        table = resized(table, dims_rule)
    if options.tol is None:
        table.run_to_convergence()
    else:
        if (start == "search" or dims_rule) and table.fits is not None:
            table.fits = table.fits.restarted()
        table.converge(options.tol, momentum=start == "search")
    return table


def _unused_clusters(table: Candidates) -> int:
    """Of a table with one cell: the components that are no row's likeliest."""
    fits = table.fits
    assert fits is not None and fits.parameters is not None
    if not table.options.hard and fits.records["entropy"][0] < 0.9 * fits.statistics.n_k.min():
        return 0  # each row of such a component adds at least its share to the entropy
    members = e_step(table.source, [EStepInput(fits.layout, fits.parameters, hard=True)])[0].statistics
    assert members is not None
    return int((members.n_k == 0).sum())


def _with_every_cluster(table: Candidates, start: Start, dims_rule: str | None) -> Candidates:
    """Floors can blur clusters into one. A lone cell has no rival to be fair to, so it turns to hard assignments."""
    source, cells, options = table.source, table.cells, table.options
    floored = table.fits is not None and table.fits.floored[0]
    if not (floored or isinstance(start, str)) or not (unused := _unused_clusters(table)):
        return table
    hard = replace(options, hard=True)
    for attempt in [options] * bool(floored and start == "search") + [hard, replace(hard, tie_share=_SHARP_FLOOR)]:
        other = _converged(source, cells, "kmeans++" if start == "search" else start, attempt, dims_rule)
        assert other.fits is not None
        # An MLE that no floor has to do with stands, even if one component lies hidden under another.
        if (floored or other.fits.floored[0]) and (count := _unused_clusters(other)) < unused:
            table, unused = other, count
        if not unused or not (floored or other.fits.floored[0]):
            break
    return table


def _fit_table(
    source: Source, cells: Sequence[ModelSpec], start: Start, options: Options, dims_rule: str | None
) -> FitBatch:
    """`cells` are all subspace models, or none is."""
    table = _converged(source, cells, start, options, dims_rule)
    if len(cells) == 1 and cells[0].k > 1 and options.reg_covar is None:
        table = _with_every_cluster(table, start, dims_rule)
    if table.options.hard == options.hard:
        table.lift_floors()
    assert table.fits is not None
    return table.fits


def _scored_cells(source: Source, fits: FitBatch, options: Options) -> list[FitResult]:
    """Each fit with principal axes, and the log-likelihood of exactly those parameters in float64."""
    cells = [
        FitResult(fit, Status(status).text, n_iter=n_iter)
        for fit, (status, n_iter) in zip(fits.layout.specs, fits.records[["status", "n_iter"]].tolist(), strict=True)
    ]
    usable = np.flatnonzero(fits.usable)
    if not len(usable):
        return cells
    parts = kinds(source, fits.select(usable))
    jobs = [
        EStepInput(part.layout, orthonormalise(part.layout, part.parameters), statistics=False, shortcut=shortcut)
        for _, part, shortcut in parts
        if part.parameters is not None
    ]
    for (ids, part, _), job, totals in zip(parts, jobs, e_step(source, jobs), strict=True):
        bounds, floored = job.layout.bounds.tolist(), part.floored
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
            cell.handicap = float(part.records["handicap"][f]) + size_handicap(cell.spec, source.n, source.d)
            cell.trusted = not cell.handicap
            cell.floor = ridge_reason(options.reg_covar)
            if floored[f] and part.floors is not None:
                cell.floor = floor_reasons(source, each(lambda field: field[own], part.floors))  # noqa: B023
    return cells


@torch.inference_mode()
def fit_cells(
    source: Source, cells: Sequence[ModelSpec], start: Start, options: Options, dims_rule: str | None = None
) -> list[FitResult]:
    """One `FitResult` for each of `cells`, in order."""
    if start in ("search", "kmeans++", "random"):  # the hierarchy breaks ties by the rows' order, as mclust's does
        source = distinct_rows(source)
    found: dict[tuple[Model, int], FitResult] = {}
    wanted = dict.fromkeys(canonical(cell) for cell in cells)
    for subspace in (False, True):
        if group := [cell for cell in wanted if (cell.model.kind == "subspace") == subspace]:
            found |= {cell[:2]: FitResult(cell, Status.SINGULAR.text) for cell in group}
            fits = _fit_table(source, group, start, options, dims_rule if subspace else None)
            found |= {cell.spec[:2]: cell for cell in _scored_cells(source, fits, options)}
    fitted = (found[canonical(cell)[:2]] for cell in cells)
    return [replace(fit, spec=fit.spec._replace(model=cell.model)) for cell, fit in zip(cells, fitted, strict=True)]
