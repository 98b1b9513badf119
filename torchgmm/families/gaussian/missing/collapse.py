"""Seeing a collapse coming.

With missing cells, each M-step adds a share of the last covariance to the scatter. So a component that has too few
complete rows takes hundreds of steps to become singular, where without missing cells it would take one.
"""

from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.data.holes import complete_share
from torchgmm.data.source import Source
from torchgmm.data.wild import bulk_of
from torchgmm.families.gaussian.floors import rows_needed

_THIN = 1e-5  # share of the usual variance
_LEAST_COMPLETE = 1 / 8  # with a smaller share of complete rows, it is still only small components that collapse


def _doomed_below(layout: Layout, source: Source) -> Tensor:
    """(C,) the rows among which too few may be complete to span a covariance; 0 unless a component has its own."""
    complete = max(complete_share(source), _LEAST_COMPLETE)
    own = layout.where(lambda model: model.varies) & (layout.sizes > 1)
    return layout.tensor(2 * rows_needed(layout, source.d) / complete * own[layout.owner])


def collapsing(source: Source, layout: Layout, n_k: Tensor, weight: Tensor, precision: Tensor) -> Tensor:
    """(C,) small components that have become far thinner than their fit's others, and than the data.

    `precision` (C, d) is each column's given the others.
    """
    usual = layout.pool(weight[:, None] / precision)
    usual = usual.minimum(bulk.mean_square if (bulk := bulk_of(source)) else source.variance)
    return (usual.mul_(precision).amax(1) > 1 / _THIN) & (n_k < layout.derived(_doomed_below, source))
