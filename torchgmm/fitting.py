"""Which search fits a plan's cells: that for a prior, for known labels, or the usual one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torchgmm import request
from torchgmm.bayes import checks
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import FAMILIES, WIDE, ModelSpec
from torchgmm.data.source import Source
from torchgmm.data.typed import continuous_part
from torchgmm.families.discrete.models import plain_model
from torchgmm.families.gaussian.dims import Dims, rule_of
from torchgmm.given import GivenStart
from torchgmm.known import KnownLabels
from torchgmm.mixed import item_notes, table_grid
from torchgmm.plan import Plan
from torchgmm.search.grid import Refine, Start
from torchgmm.search.growth import Table, fill
from torchgmm.search.items import fit_table_grid, fit_table_variants, table_rivals
from torchgmm.search.options import Options
from torchgmm.search.wide.default import fill_wide, wide_grid
from torchgmm.search.wide.sizes import resized


class Fitted(NamedTuple):
    source: Source  # as it was fitted: wide columns in mixed units have become z-scores
    cells: list[FitResult]
    notes: list[str]
    labeller: Callable[[Any], Any] = attrgetter("predict")  # from the winning module, what labels the rows
    optima: Sequence[FitResult] = ()  # under a prior, EM's fits


def first_grid(
    source: Source, plan: Plan, start: str | GivenStart, known: KnownLabels | None
) -> tuple[list[ModelSpec], Dims | None]:
    """The first cells to fit, and their subspace sizes. A grid that is too large is refused."""
    ks, dims = plan.ks, plan.dims
    with source.ranks.together():
        ks = start.components(ks) if isinstance(start, GivenStart) else ks
        own = plan.models if plan.own_family else None
        models = own or plan.columns.models_on(source, plan.models, ks, dims)
        dims = start.dims(dims, models) if isinstance(start, GivenStart) else dims
        grid = table_grid(source, models, known.components(ks, dims) if known else ks, dims)
        if plan.bayesian:
            checks.check_models([plain_model(cell.model) for cell in grid])
            if plan.method == "vi":
                checks.check_width(grid, source.d, plan.options.equal_weights)
            checks.check_memory(grid, continuous_part(source))
        request.check_memory(continuous_part(source), grid)
    source.ranks.check_same(dims=[cell.dims for cell in grid])
    return grid, dims


def _fit_specs(
    refine: Refine | None, source: Source, specs: list[ModelSpec], start: Start, options: Options
) -> list[FitResult]:
    logs = start.log_columns(source) if isinstance(start, GivenStart) else None
    return fit_table_variants(
        source, specs, options, lambda rows, some, own: fit_table_grid(rows, some, start, own, refine), logs
    )


def fit_cells(x: Any, source: Source, plan: Plan, options: Options) -> Fitted:
    """Every cell of the table. `x` is the input from which `source` was made."""
    if source.has_missing and not options.family.takes_missing_cells:
        name = options.family.name
        raise ValueError(f"x has missing cells, which {name} does not take. Drop those rows, or fill them in.")
    start = plan.init if isinstance(plan.init, str) else GivenStart(plan.init, x, source)
    known = None if plan.labels is None else KnownLabels(plan.labels, x, source, start)
    grid, dims = first_grid(source, plan, start, known)
    options, notes = replace(options, compared=len(grid) > 1), list(source.notes)
    refine = partial(resized, rule=rule) if (rule := rule_of(plan.dims)) else None
    part = continuous_part(source)
    wide_default = plan.models is None and part.d > WIDE and part is source
    with_rivals = plan.models is None and start == "search" and part.d <= WIDE

    if known:
        grid = wide_grid(source, grid, labelled=True) if wide_default else grid
        cells = known.cells(grid, options, refine, with_rivals)
        notes += item_notes(source, cells, options) + known.notes(max(spec.k for spec in grid))
        return Fitted(source, cells, notes, known.labeller)

    optima: list[FitResult] = []
    if plan.bayesian:
        from torchgmm.bayes.grid import fit_bayes_cells

        cells, optima = fit_bayes_cells(source, grid, start, options, plan.prior, plan.method == "vi", with_rivals)
    else:
        table = Table(source, options, start, partial(table_grid, source, dims=dims), partial(_fit_specs, refine))
        # K finds itself unless it was given in some way, or the search is mclust's.
        growing = plan.ks is None and grid[0].k < grid[-1].k and set(plan.models or ()) != set(FAMILIES["all"])
        growing &= not options.mixing.by_row  # each cluster would add to the coefficients, and to their cost
        if wide_default:
            notes += fill_wide(table, grid, growing, checked=dims is None)
        else:
            fill(table, grid, growing)
        source, cells = table.source, table.cells
        if with_rivals:
            cells += table_rivals(source, cells, options)
    if isinstance(start, GivenStart):
        cells = [replace(cell, classes=start.classes) for cell in cells]
    return Fitted(source, cells, notes + item_notes(source, cells, options), optima=optima)
