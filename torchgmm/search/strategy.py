"""From no start to a fitted table: partitions of a sample, waves of restarts, then ever more of the rows."""

from collections.abc import Sequence

import numpy as np
import torch

from torchgmm.core.models import WIDE, ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, concatenate
from torchgmm.families.gaussian.handicaps import too_many_parameters
from torchgmm.families.gaussian.starts import from_partitions
from torchgmm.search import hierarchical, partitions
from torchgmm.search.candidates import Candidates, Options
from torchgmm.search.split_merge import Effort, Explorer
from torchgmm.search.subsamples import SAMPLE_LOOSENESS, climb, first_rows, ladder, sample_options

INITS = ("search", "hierarchical", "kmeans++", "random")

_FIRST_HASTE = 0.002  # a partition is far from any optimum, so its first steps say little
_CHEAP_PASS = 1e5  # densities; a sample saves nothing on so small a pass
_AFFORDABLE_ROWS = 20_000  # up to which the last wave for every cell runs on all rows, not on the sample
_MODEL_BASED_UP_TO = 600  # rows up to which the search can afford the very start that mclust uses
_WARD_UP_TO = 100  # components; with more, a 2,000-row tree has too few rows for each

EVERY_CELL = Effort()
_WIDE_CELLS = Effort(scout_splits=4, scout_thin_splits=0, scout_merges=2, scout_births=1)
_LAST_WAVE = Effort(waves=1, strangers=0, splits=1, merges=1, scout_splits=3, scout_merges=1)
LEADERS = Effort(waves=12, strangers=0, scout_thin_splits=0, leaders=2, stragglers=0.0, news=2.0)


def single_starts(source: Source, cells: Sequence[ModelSpec], init: str, seed: int) -> FitBatch:
    """One partition for each K, shared by all models."""
    sample = source.sample(hierarchical.MAX_ROWS if init == "hierarchical" else first_rows(cells, source.d))
    x, weight = partitions.filled_rows(sample)
    ks, rng = sorted({cell.k for cell in cells}), np.random.default_rng(seed)
    if init == "hierarchical":
        labels = partitions.model_based(partitions.as_given(sample), weight, ks)
    else:
        labels = (partitions.kmeans if init == "kmeans++" else partitions.random_rows)(x, weight, ks, rng)
    return from_partitions(sample, cells, labels, ks)


def plain_starts(source: Source, cells: Sequence[ModelSpec], seed: int) -> FitBatch:
    """The very starts of the other `init` methods, as far as they are cheap."""
    small = source.n_rows <= _MODEL_BASED_UP_TO and source.d <= WIDE
    inits = ["kmeans++", *["random"] * (source.n_rows <= 2 * first_rows(cells, source.d)), *["hierarchical"] * small]
    return concatenate([single_starts(source, cells, init, seed) for init in inits])


def from_single_starts(source: Source, cells: Sequence[ModelSpec], starts: FitBatch, options: Options) -> Candidates:
    cheap = source.resident and source.n_rows * sum(cell.k for cell in cells) <= _CHEAP_PASS
    rungs = [source] if cheap else ladder(source, first_rows(cells, source.d))
    table = Candidates(rungs[0], cells, sample_options(options, rungs[0], source), source.n)
    table.run_starts(starts, SAMPLE_LOOSENESS if len(rungs) > 1 else 0.0)
    for rung in rungs[1:]:
        table = climb(table, rung, cells, sample_options(options, rung, source), source.n)
    return table


def _with_neighbours(cells: Sequence[ModelSpec], source: Source) -> list[ModelSpec]:
    """A cell is found by splits and merges, so its neighbours in K are searched too, whether asked for or not."""
    grid = {(cell.model, cell.k): cell for cell in cells}
    ks = {cell.k for cell in cells}
    if len(ks) == max(ks) >= 9:  # a whole range has neighbours enough
        return list(cells)
    for cell in cells:
        for k in (cell.k - 1, cell.k + 1) if cell.k > 1 else ():
            beside = ModelSpec(cell.model, k, (max(cell.dims),) * k if cell.dims else ())
            if k > 1 and not too_many_parameters(beside, source.n, source.d):
                grid.setdefault((cell.model, k), beside)
    return list(grid.values())


def _first_wave(sample: Source, cells: Sequence[ModelSpec], rng: np.random.Generator) -> FitBatch:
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
    if sample.d == 1:
        second = partitions.quantiles
    labels = [method(view, weight, ks) for method, view in zip((partitions.ward, second), views, strict=False)]
    if repeats:
        labels.append(partitions.kmeans(x if wide or not views else views[0], weight, ks * repeats, rng))
    return from_partitions(sample, cells, torch.cat(labels), ks * (len(views) + repeats))


def search(source: Source, cells: Sequence[ModelSpec], options: Options) -> Candidates:
    rng = np.random.default_rng(options.seed)
    grid = _with_neighbours(cells, source)
    rungs = ladder(source, first_rows(grid, source.d))
    table = Candidates(rungs[0], grid, sample_options(options, rungs[0], source), source.n)
    table.run_starts(_first_wave(rungs[0], grid, rng), EVERY_CELL.looseness, _FIRST_HASTE, EVERY_CELL.stragglers)
    explorer = Explorer(table, rng)
    affordable = len(rungs) > 1 and source.n_rows <= _AFFORDABLE_ROWS
    effort = _WIDE_CELLS if source.d > WIDE else EVERY_CELL
    explorer.explore(effort._replace(waves=effort.waves - affordable))
    if len(rungs) == 1 and source.d <= WIDE and table.doubtful().any():
        explorer.explore(effort._replace(waves=1))  # where rows are scarce, many starts are lost to small components
    explorer.explore(LEADERS)
    for rung in rungs[1:]:
        wanted = cells if rung is source else grid
        table = climb(table, rung, wanted, sample_options(options, rung, source), source.n, searching=True)
        explorer = Explorer(table, np.random.default_rng([options.seed, rung.n_rows]))
        if rung is source and affordable:
            explorer.explore(_LAST_WAVE)
        explorer.explore(LEADERS)
    return table.restricted(cells)
