"""What `models="auto"` does with its grid on wide data.

The criterion compares models on the assumption that one of them is right, and it decides wherever the winner's clusters
pass for Gaussian. Those of real embeddings and pixels do not. There subspaces gain by spanning several groups, round
clusters by slicing one, and diagonal ones by fitting idle columns, so the silhouette chooses K between those extremes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from torchgmm.core.fit_result import PASSED_OVER, FitResult
from torchgmm.core.models import MODELS, WIDE_MODEL, ModelSpec
from torchgmm.data.source import Source
from torchgmm.families.gaussian.scoring import log_joint
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.grid import Strategy
from torchgmm.search.growth import Table, fill, rung_above
from torchgmm.search.options import Options
from torchgmm.search.starts import from_partitions
from torchgmm.search.strategy import from_starts
from torchgmm.search.tree import tree_of, tree_sample
from torchgmm.search.wide.lumps import has_lumps
from torchgmm.search.wide.shared_axes import shared_partition
from torchgmm.search.wide.silhouettes import most_distinct
from torchgmm.search.wide.units import constant_columns, standardized, units_differ

_SUBSPACE = [MODELS[WIDE_MODEL]]
_EQUAL_SPHERES = MODELS["EII"]
_ROUND = [_EQUAL_SPHERES, MODELS["VII"]]
_DIAGONAL = [MODELS["EEI"], MODELS["VVI"]]
_FIRST_SUBSPACES = 18  # they are dear, so more are fitted only where they are the right model


def _labels(sample: Source, cell: FitResult) -> Tensor:
    assert cell.parameters is not None
    return log_joint(cell.parameters, sample.rows().x.to(sample.dtype)).argmax(1).cpu()


def _is_gaussian(source: Source, cell: FitResult) -> bool:
    k = cell.spec.k
    return source.ranks.agree(not has_lumps(tree_of(source, k).z, _labels(tree_sample(source, k), cell)))


def _add_shared_axes(table: Table, allowed: Sequence[int] | None) -> None:
    """The shared subspace competes only with Gaussian clusters: on others it would win by its many axes alone."""
    source, sliced = table.source, table.best(_ROUND + _DIAGONAL)
    if sliced.parameters is None:
        return
    k = sliced.spec.k
    tree, sample = tree_of(source, k), tree_sample(source, k)
    most = max(allowed or [rung_above(k), config.FULL_RANGE])
    starts = [_labels(sample, sliced), tree.cut(most)]
    found = shared_partition(tree, starts if k <= config.MANY else starts[:1], most, allowed)
    spec, labels = source.ranks.agree((found.spec, found.labels))
    if (
        spec.k not in (allowed or [spec.k])
        or not math.isfinite(found.merit)
        or source.ranks.agree(has_lumps(tree.z, labels))
    ):
        return

    def run(source: Source, specs: Sequence[ModelSpec], options: Options) -> Candidates:
        starts = from_partitions(sample, options.family, specs, labels[None], [spec.k])
        return from_starts(source, specs, starts, replace(options, rough=True))

    [cell] = table.fit(source, [spec], Strategy(run), table.options)
    # A shared covariance cannot collapse onto a component, however few rows that has.
    cell.handicap = 0.0
    table.cells.append(cell)


def _prefer(table: Table, chosen: FitResult, reason: str) -> list[str]:
    """Keep the cells that lead `chosen` from winning, and say why."""
    if (winner := table.best()) is chosen or chosen.parameters is None:
        return []
    for cell in [cell for cell in table.cells if table.score(cell) > table.score(chosen)]:
        cell.handicap = math.inf
    name = f"{winner.spec.model.name} with K = {winner.spec.k}"
    criterion = table.options.criterion.upper()
    return [f"{PASSED_OVER} {name}, {reason}. For {criterion} alone to choose, name the models in models=."]


def _choose_by_distinctness(table: Table, allowed: Sequence[int] | None) -> list[str]:
    source = table.source
    low, high = sorted(table.best(own).spec.k for own in (_SUBSPACE, _ROUND))
    k = source.ranks.agree(most_distinct(tree_of(source, high), low, high, allowed))
    # Unequal volumes would gain by gathering the stray rows of all groups.
    models = [_EQUAL_SPHERES, *_SUBSPACE]
    table.add(models if k <= config.MANY else models[:1], [k])
    at_k = [cell for cell in table.cells if cell.spec.k == k and cell.spec.model in models]
    widest = f", and took K = {k} for its silhouette" * (allowed is None or len(allowed) > 1)
    return _prefer(table, max(at_k, key=table.score), f"whose clusters are far from Gaussian{widest}") if at_k else []


def _scout(table: Table) -> None:
    """Find roughly the best K for each kind of model."""
    table.add_peaks([_EQUAL_SPHERES])
    table.climb([_EQUAL_SPHERES], fine=False)
    table.climb(_SUBSPACE, fine=False, limit=_FIRST_SUBSPACES)
    if (spec := table.best().spec).model in _SUBSPACE and spec.k <= config.FULL_RANGE:
        table.add(_SUBSPACE, [spec.k], searched=True)  # a tree cannot part subspaces that cross


def wide_grid(source: Source, grid: list[ModelSpec], labelled: bool = False) -> list[ModelSpec]:
    """Without the diagonal models if a column is constant, and for known classes unless the columns' units differ.

    There no test of the clusters would stop them from winning by idle columns alone.
    """
    if constant_columns(source).any() or (labelled and not units_differ(source)):
        return [spec for spec in grid if spec.model not in _DIAGONAL]
    return grid


def fill_wide(table: Table, grid: list[ModelSpec], growing: bool, checked: bool) -> list[str]:
    """Fit the grid, and return notes. Unless `growing`, no K is added; unless `checked`, the criterion decides."""
    notes = [
        f"With {table.source.d} columns, round, diagonal and subspace models were fitted in place of the 14 usual "
        "ones. To use those, pass reduce= or name them in models=."
    ]
    if isinstance(table.start, str) and not table.source.transform.standardized and units_differ(table.source):
        table.source = standardized(table.source)
        notes.append("The columns differ so much in scale that the models were fitted to their z-scores.")
    grid = wide_grid(table.source, grid)
    if not checked:
        fill(table, grid, growing)
        return notes
    table.cells = table.fit(table.source, grid, table.quick_start if growing else table.start, table.options)
    if table.best().parameters is None:
        return notes
    models, allowed = table.models, None if growing else sorted({spec.k for spec in grid})
    if growing:
        _scout(table)
    if allowed is None or len(allowed) > 1:
        _add_shared_axes(table, allowed)
    if not _is_gaussian(table.source, winner := table.best()):
        return notes + _choose_by_distinctness(table, allowed)
    if growing and winner.spec.model in models:
        dear = [] if winner.spec.k <= config.MANY or winner.spec.dims else _SUBSPACE
        table.polish([model for model in models if model not in dear])
    return notes
