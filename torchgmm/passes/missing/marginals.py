"""One mixture's scores of rows x (m, d) in which NaN is a missing cell. All are differentiable."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgmm.core.tensors import Parameters, each
from torchgmm.passes.missing.conditional import Completion, by_parts

Score = Callable[[Tensor], Tensor]


def _by_row(
    p: Parameters, x: Tensor, whole: Score, partial: Callable[[Completion, Parameters], Tensor], nothing: Tensor
) -> Tensor:
    """`whole` of the complete rows, `nothing` for the rows with nothing observed, and `partial` of the others."""
    p, missing = each(Tensor.double, p), x.isnan()
    some, every = missing.any(1), missing.all(1)
    complete, incomplete = (~some).nonzero()[:, 0], (some & ~every).nonzero()[:, 0]
    values = nothing.to(x.dtype).expand(len(x), -1).index_copy(0, complete, whole(x[complete]))
    if not len(incomplete):
        return values
    found = by_parts(lambda rows: partial(rows, p), p, x[incomplete], missing[incomplete])
    return values.index_copy(0, incomplete, found.to(x.dtype))


def log_joint(p: Parameters, x: Tensor, whole: Score) -> Tensor:
    """(m, K) log weight + log density of the observed cells; `whole` gives it for complete rows."""
    return _by_row(p, x, whole, Completion.log_joint, p.weight.log())


def squared_distances(p: Parameters, x: Tensor, whole: Score) -> Tensor:
    """(m, K) over the observed cells; `whole` gives them for complete rows."""
    return _by_row(p, x, whole, Completion.squared_distances, torch.zeros_like(p.weight))


def _posterior_mean(rows: Completion, p: Parameters) -> Tensor:
    return (rows.log_joint(p).softmax(1).T[:, :, None] * (rows.offset + p.mean[:, None])).sum(0)


def conditional_means(p: Parameters, x: Tensor) -> Tensor:
    """(m, d) in float64."""
    return _by_row(p, x.double(), lambda rows: rows, _posterior_mean, p.weight @ p.mean)
