"""The moments of rows whose groups are known, at a cost that does not grow with the number of groups."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchgmm.core import hardware
from torchgmm.core.layout import Segments
from torchgmm.core.linalg import add_by_label
from torchgmm.data.devices import block_rows
from torchgmm.data.source import Source
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.routes.moments import centred


def _members(
    source: Source, labels: Tensor, groups: Segments, least: int = 0
) -> Iterator[tuple[Tensor, Tensor | None, Tensor]]:
    """One pass of rows, weights and groups. A row comes once for each partition, with missing cells at 0."""
    copies = len(groups)
    for x, weight, start in source.chunks(max(block_rows(copies * source.d, source.device), least), torch.float64):
        own = (labels[:, start : start + len(x)].to(x.device) + groups.offsets[:-1, None]).flatten()
        rows = (x.nan_to_num() if source.has_missing else x).expand(copies, -1, -1).flatten(0, 1)
        yield rows, None if weight is None else weight.repeat(copies)[:, None], own


def group_means(source: Source, labels: Tensor, groups: Segments) -> tuple[Tensor, Tensor]:
    """Each group's weight, and its mean but for the rounding of a long sum. `labels` has a row for each partition."""
    c = len(groups.owner)
    n_k, first = source.variance.new_zeros(c), source.variance.new_zeros(c, source.d)
    for x, weight, own in _members(source, labels, groups):
        add_by_label(n_k, own, x.new_ones(len(x)) if weight is None else weight[:, 0])
        add_by_label(first, own, x if weight is None else x * weight)
    n_k = source.total(n_k)
    return n_k, source.total(first) / n_k.where(n_k > 0, 1.0)[:, None]


def group_statistics(source: Source, labels: Tensor, groups: Segments, full: bool) -> Statistics:
    """Moments about a group's own mean keep their digits however far away it lies."""
    n_k, mean = group_means(source, labels, groups)
    c, d = mean.shape
    first, second = torch.zeros_like(mean), mean.new_zeros((c, d, d) if full else (c, d))
    for x, weight, own in _members(source, labels, groups, hardware.GROUP_ROWS * c if full else 0):
        if full:
            own, order = own.sort(stable=True)
            z, weight = x.index_select(0, order), None if weight is None else weight[order]
            z -= mean.index_select(0, own)
        else:
            z = mean.index_select(0, own)
            torch.sub(x, z, out=z)
        weighted = z if weight is None else z * weight
        add_by_label(first, own, weighted)
        if full:
            sizes = own.bincount(minlength=c).tolist()
            for total, left, right in zip(second, weighted.mT.split(sizes, 1), z.split(sizes), strict=True):
                total.addmm_(left, right)
        else:
            add_by_label(second, own, z.mul_(weighted))
    about = centred(n_k, source.total(first), source.total(second))
    return about._replace(mean=mean + about.mean)
