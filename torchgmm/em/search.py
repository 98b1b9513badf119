"""From no start to a fitted table: partitions of a sample, waves of restarts, then ever more of the rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import WIDE, Fit
from torchgmm.data.source import Source
from torchgmm.em import hierarchical, partitions
from torchgmm.em.degeneracy import too_many_parameters
from torchgmm.em.fits import Fits, Status
from torchgmm.em.moves import Move, apply_moves
from torchgmm.em.outliers import wild_rows
from torchgmm.em.starts import from_partitions, refreshed
from torchgmm.em.table import Options, Table
from torchgmm.em.waves import Effort, Explorer

INITS = ("search", "hierarchical", "kmeans++", "random")

_FIRST_SAMPLE = 2000
_GROWTH = 8
_WILD_ROWS = 3
_CHEAP_PASS = 1e5  # densities; a sample saves nothing on so small a pass
_AFFORDABLE_ROWS = 20_000  # up to which the last wave for every cell runs on all rows, not on the sample
_FIRST_HASTE = 0.02  # a partition is far from any optimum, so its first steps say little
_MODEL_BASED_UP_TO = 600  # rows up to which the search can afford the very start that mclust uses
_WARD_UP_TO = 100  # components; with more, a 2,000-row tree has too few rows for each
_SAMPLE_LOOSENESS = 0.1

EVERY_CELL = Effort()
_WIDE_CELLS = Effort(scout_splits=4, scout_thin_splits=0, scout_merges=2, scout_births=1)
_LAST_WAVE = Effort(waves=1, strangers=0, splits=1, merges=1, scout_splits=3, scout_merges=1)
LEADERS = Effort(waves=12, strangers=0, scout_thin_splits=0, leaders=2, news=2.0)


def _first_rows(cells: Sequence[Fit], d: int) -> int:
    return max(_FIRST_SAMPLE, 20 * max(cell.n_parameters(d) for cell in cells) // d)


def _ladder(source: Source, rows: int) -> list[Source]:
    """Samples of growing size, and then all rows: each leaves the next little to do."""
    rungs = [] if source.resident and source.n_rows <= 2 * rows else [source.sample(rows)]
    while 3 * (rows := _GROWTH * rows) <= source.n_rows and rungs[-1].n_rows < source.sample_limit:
        rungs.append(source.sample(rows))
    return [*rungs, source]


def _climb(
    table: Table, source: Source, cells: Sequence[Fit], options: Options, population: float, searching: bool = False
) -> Table:
    """Carry a sample's fits over to more rows."""
    larger = Table(source, cells, options, population)
    fits = table.fits
    if source.ranks.size > 1:  # each rank searched the sample alone, and machines round differently
        fits = source.ranks.agree(fits and fits.to(torch.device("cpu")))
    if fits is None:
        return larger
    fits = fits.to(source.device).restarted()
    wanted = larger.standings.cells(fits.layout) >= 0
    larger.adopt(fits.select(np.flatnonzero(wanted & ~fits.usable)))
    larger.offer(fits.select(np.flatnonzero(wanted & fits.usable)), _SAMPLE_LOOSENESS)
    singular = np.flatnonzero(wanted & (fits.records["status"] == Status.SINGULAR))
    if len(singular) and fits.statistics.trace is None:
        larger.offer(refreshed(source, fits.select(singular)), _SAMPLE_LOOSENESS, _FIRST_HASTE)
    if searching and fits.usable.any():
        _make_room(larger, fits, wild_rows(source, table.source, table.leader(), _WILD_ROWS))
    return larger


def _make_room(table: Table, fits: Fits, wild: Tensor) -> None:
    """Give rows unlike any in the sample components of their own, or they would drag the sample's fits apart."""
    cells = {cell[:2]: cell for cell in table.cells}
    moves = [
        Move(cells[fit.model, fit.k + count], donor, births=tuple(range(count)))
        for donor, (fit, usable) in enumerate(zip(fits.layout.fits, fits.usable, strict=True))
        for count in range(1, len(wild) + 1)
        if usable and (fit.model, fit.k + count) in cells
    ]
    if moves:
        table.offer(apply_moves(fits, moves, table.source.variance.sqrt(), wild), _SAMPLE_LOOSENESS, LEADERS.haste)


def single_starts(source: Source, cells: Sequence[Fit], init: str, seed: int) -> Fits:
    """One partition for each K, shared by all models."""
    sample = source.sample(hierarchical.MAX_ROWS if init == "hierarchical" else _first_rows(cells, source.d))
    x, weight = partitions.filled_rows(sample)
    ks, rng = sorted({cell.k for cell in cells}), np.random.default_rng(seed)
    if init == "hierarchical":
        labels = partitions.model_based(partitions.as_given(sample), weight, ks)
    else:
        labels = (partitions.kmeans if init == "kmeans++" else partitions.random_rows)(x, weight, ks, rng)
    return from_partitions(sample, cells, labels, ks)


def from_single_starts(source: Source, cells: Sequence[Fit], starts: Fits, options: Options) -> Table:
    cheap = source.resident and source.n_rows * sum(cell.k for cell in cells) <= _CHEAP_PASS
    rungs = [source] if cheap else _ladder(source, _first_rows(cells, source.d))
    table = Table(rungs[0], cells, replace(options, rules=options.rules and len(rungs) == 1), source.n)
    table.offer(starts, _SAMPLE_LOOSENESS if len(rungs) > 1 else 0.0)
    for rung in rungs[1:]:
        table = _climb(table, rung, cells, replace(options, rules=options.rules and rung is source), source.n)
    if len(rungs) > 1:  # what collapsed on a sample may not on all rows
        lost = table.standings.best[table.standings.cells(starts.layout)] == -np.inf
        table.offer(starts.select(np.flatnonzero(lost)), 0.0)
    return table


def _with_neighbours(cells: Sequence[Fit], source: Source) -> list[Fit]:
    """A cell is found by splits and merges, so its neighbours in K are searched too, whether asked for or not."""
    grid = {(cell.model, cell.k): cell for cell in cells}
    largest = max(cell.k for cell in cells)
    if min(cell.k for cell in cells) == 1 and largest >= 9:
        return list(cells)
    for cell in cells:
        for k in (cell.k - 1, cell.k + 1) if cell.k > 1 else ():
            beside = Fit(cell.model, k, (max(cell.dims),) * k if cell.dims else ())
            if k > 1 and not too_many_parameters(beside, source):
                grid.setdefault((cell.model, k), beside)
    return list(grid.values())


def _first_wave(sample: Source, cells: Sequence[Fit], rng: np.random.Generator) -> Fits:
    ks = sorted({cell.k for cell in cells})
    if ks[-1] <= _WARD_UP_TO:
        sample = sample.sample(hierarchical.MAX_ROWS)
    x, weight = partitions.filled_rows(sample)
    # A small grid costs little more with many starts, and has fewer neighbours to learn from.
    work = sum(cell.k for cell in cells) * (len(x) + 200) * max(sample.d / 8, 1)
    repeats = int(np.clip(2e5 // work, 0, 8))
    wide = cells[0].model.kind == "subspace" or sample.d > WIDE
    if ks[-1] > _WARD_UP_TO:
        views, repeats = [], 1
    elif wide:  # z-scores and sphering would blow up the directions that hold only noise
        views, repeats = [x], max(repeats, 1)
    else:
        views = [partitions.z_scores(x), partitions.sphered(x, 0.5)]
    second = partitions.model_based if len(x) <= _MODEL_BASED_UP_TO else partitions.ward
    labels = [method(view, weight, ks) for method, view in zip((partitions.ward, second), views, strict=False)]
    if repeats:
        labels.append(partitions.kmeans(x if wide or not views else views[0], weight, ks * repeats, rng))
    return from_partitions(sample, cells, torch.cat(labels), ks * (len(views) + repeats))


def search(source: Source, cells: Sequence[Fit], options: Options) -> Table:
    rng = np.random.default_rng(options.seed)
    grid = _with_neighbours(cells, source)
    rungs = _ladder(source, _first_rows(grid, source.d))
    table = Table(rungs[0], grid, options, source.n)
    table.offer(_first_wave(rungs[0], grid, rng), EVERY_CELL.looseness, _FIRST_HASTE)
    explorer = Explorer(table, rng)
    affordable = len(rungs) > 1 and source.n_rows <= _AFFORDABLE_ROWS
    effort = _WIDE_CELLS if source.d > WIDE else EVERY_CELL
    explorer.explore(effort._replace(waves=effort.waves - affordable))
    explorer.explore(LEADERS)
    for rung in rungs[1:]:
        table = _climb(table, rung, cells if rung is source else grid, options, source.n, searching=True)
        explorer = Explorer(table, np.random.default_rng([options.seed, rung.n_rows]))
        if rung is source and affordable:
            explorer.explore(_LAST_WAVE)
        explorer.explore(LEADERS)
    return table.restricted(cells)
