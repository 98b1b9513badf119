"""One mixture's scores of rows x (m, d) in which NaN is a missing cell. All are differentiable."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgmm.core.tensors import each
from torchgmm.em.tiles import tile_cells
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.missing.conditional import Completion, cells_per_row, complete
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.student.density import log_kernel

Score = Callable[[Tensor], Tensor]


def _by_row(
    p: Parameters, x: Tensor, whole: Score, partial: Callable[..., Tensor], nothing: Tensor, *per_row: Tensor
) -> Tensor:
    """`whole` of the complete rows, `nothing` for the rows with nothing observed, and `partial` of the others.

    `partial` takes their `Completion`, the parameters, and those rows of each tensor in `per_row`.
    """
    p, missing = each(Tensor.double, p), x.isnan()
    some, every = missing.any(1), missing.all(1)
    whole_rows, incomplete = (~some).nonzero()[:, 0], (some & ~every).nonzero()[:, 0]
    values = nothing.to(x.dtype).expand(len(x), -1).index_copy(0, whole_rows, whole(x[whole_rows]))
    if not len(incomplete):
        return values
    size = max(4 * tile_cells(x.device) // cells_per_row(p, int(missing[incomplete].sum(1).max())), 16)
    found = [
        partial(complete(p, x[rows].double(), missing[rows]), p, *(other[rows] for other in per_row))
        for rows in incomplete.split(size)
    ]
    return values.index_copy(0, incomplete, torch.cat(found).to(x.dtype))


def log_joint(p: Parameters, x: Tensor, whole: Score) -> Tensor:
    """(m, K) log weight + log density of the observed cells; `whole` gives it for complete rows."""
    return _by_row(p, x, whole, Completion.log_joint, p.weight.log())


def _student_log_joint(rows: Completion, p: Parameters, observed: Tensor) -> Tensor:
    assert p.dof is not None
    return reference.log_normaliser(p) + rows.log_volume.T + log_kernel(p.dof, observed, rows.squared_distances(p))


def student_log_joint(p: Parameters, x: Tensor, whole: Score) -> Tensor:
    """`log_joint` for t components, whose marginals are t with the same ν."""
    return _by_row(p, x, whole, _student_log_joint, p.weight.log(), (~x.isnan()).sum(1, keepdim=True).double())


def squared_distances(p: Parameters, x: Tensor, whole: Score) -> Tensor:
    """(m, K) over the observed cells; `whole` gives them for complete rows. An empty row is near no mean."""
    return _by_row(p, x, whole, Completion.squared_distances, torch.full_like(p.weight, torch.inf))


def _posterior_mean(rows: Completion, p: Parameters, posterior: Tensor) -> Tensor:
    return (posterior.T[:, :, None] * (rows.offset + p.mean[:, None])).sum(0)


def conditional_means(p: Parameters, x: Tensor, posterior: Tensor) -> Tensor:
    """(m, d) in float64, averaged over the components by each row's `posterior` (m, K)."""
    means = _by_row(p, x.double(), lambda rows: rows, _posterior_mean, p.weight @ p.mean, posterior)
    # Where other columns inform the posterior, that of a row with nothing in x is not the weights.
    return torch.where(x.isnan().all(1, keepdim=True), posterior.double() @ p.mean, means)
