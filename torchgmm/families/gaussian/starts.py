"""Statistics to start from: of partitions, or of a given mixture."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout, Segments
from torchgmm.core.linalg import finite, random_probes
from torchgmm.core.models import MODELS, ModelSpec
from torchgmm.core.tensors import all_alike, take
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.em.e_step import e_step
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.gaussian.groups import group_means, group_statistics
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes.accumulator import EStepInput
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.gaussian.routes.moments import ListedMoments
from torchgmm.families.gaussian.sub_batches import shortcuts
from torchgmm.families.gaussian.subspace_step import SPARE_AXES

_POWER_STEPS = 3


def subspace_width(cells: Sequence[ModelSpec], d: int) -> int:
    """The axes that the statistics of these cells carry; 0 unless they are subspace models."""
    largest = max(max(cell.dims, default=0) for cell in cells)
    return min(largest + SPARE_AXES, d) if largest else 0


def partition_statistics(source: Source, labels: Tensor, ks: list[int], full: bool, width: int = 0) -> Statistics:
    """The groups of each partition in `labels` (len(ks), rows), end to end, with missing cells at the column's mean."""
    groups = Segments(np.array(ks), source.device)
    if not width and (len(ks) == 1 or not full):  # a search's many small groups would not repay a product each
        return group_statistics(source, labels, groups, full)
    c, d = len(groups.owner), source.d

    def one_pass(moments: ListedMoments) -> Statistics:
        for x, weight, start in source.chunks(max(4 * tile_cells(source.device) // max(c, d), 256), torch.float64):
            own = labels[:, start : start + len(x)].to(x.device) + groups.offsets[:-1, None]
            r = x.new_zeros(c, len(x)).scatter_(0, own, 1.0)
            moments.add(Tile(x.nan_to_num() if source.has_missing else x), r if weight is None else r * weight, weight)
        moments.sums = source.total(moments.sums)
        return moments.statistics()

    mean = group_means(source, labels, groups)[1]
    if not width:
        return one_pass(ListedMoments(mean, full))
    factor = random_probes(mean, width)
    for _ in range(1 if width == d else _POWER_STEPS):
        statistics = one_pass(ListedMoments(mean, full, torch.linalg.qr(finite(factor))[0]))
        mean, factor = statistics.mean, statistics.scatter
    return statistics


def _shared_by(cells: Sequence[ModelSpec], statistics: Statistics, ks: list[int], device: torch.device) -> FitBatch:
    """Every cell from every start with its K."""
    groups = Segments(np.array(ks), device)
    pairs = [(cell, start) for start, k in enumerate(ks) for cell in cells if cell.k == k]
    components = groups.members(np.array([start for _, start in pairs], dtype=int))
    return FitBatch.start(Layout([cell for cell, _ in pairs], device), take(statistics, groups.tensor(components)))


def from_partitions(source: Source, cells: Sequence[ModelSpec], labels: Tensor, ks: list[int]) -> FitBatch:
    full = any(cell.model.kind == "full" for cell in cells)
    statistics = partition_statistics(source, labels, ks, full, subspace_width(cells, source.d))
    return _shared_by(cells, statistics, ks, source.device)


def _without_axes(p: Parameters) -> Parameters:
    """The same Gaussians as diagonal ones, if that is what they are."""
    if p.axes is None or p.axes.count_nonzero() > p.variance.numel():
        return p
    return p._replace(variance=(p.axes.square() / p.variance[:, None]).sum(2).reciprocal_(), axes=None)


def _shortcut(source: Source, cells: Sequence[ModelSpec], p: Parameters) -> Route | None:
    """One that suits all the cells, and `p` too."""
    [(_, route), *others] = shortcuts(
        source, Layout(cells, source.device), np.ones(len(cells), bool), p.axes is not None
    )
    if route is None or others:
        return None
    alike = [p.variance.T] if route == Route.SPHERICAL else [p.variance, p.axes]
    return route if all(map(all_alike, alike)) else None


def from_mixture(source: Source, cells: Sequence[ModelSpec], p: Parameters, hard: bool) -> FitBatch:
    """One E-step with `p`, which is in the source's coordinates and holds the kind of axes that the cells need."""
    k, dtype = len(p.weight), torch.float64 if hard else source.dtype
    if all(cell.model.kind == "diagonal" for cell in cells):
        p = _without_axes(p)
    layout = Layout([ModelSpec(MODELS["VVV"], k)], source.device)
    [totals] = e_step(source, [EStepInput(layout, p, dtype, hard=hard, shortcut=_shortcut(source, cells, p))])
    assert totals.statistics is not None
    return _shared_by(cells, totals.statistics, [k], source.device)
