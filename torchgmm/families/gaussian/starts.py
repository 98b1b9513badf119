"""The Gaussian statistics of the groups of a partition, from which fits start."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Segments
from torchgmm.core.linalg import orthonormal, random_probes
from torchgmm.core.models import ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.gaussian.groups import group_means, group_statistics
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.routes.moments import ListedMoments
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
        statistics = one_pass(ListedMoments(mean, full, orthonormal(factor)))
        mean, factor = statistics.mean, statistics.scatter
    return statistics
