"""Floors under the covariances of components that would otherwise collapse, or sit on tied values.

Both kinds change only the scatter that the M-step is given, so every model keeps its own constraints.
"""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.data.arrays import column_label, listed
from torchgmm.data.source import Source
from torchgmm.families.gaussian import degeneracy
from torchgmm.families.gaussian.parameters import Statistics

_FLAT = 1e-3  # share of its floor below which a column's variance is as good as zero


class Floors(NamedTuple):
    """What has been put under each component. Zeros leave it exact."""

    added: Tensor  # (C, d) variance added to each column on whose tied values it sits
    pseudo_rows: Tensor  # (C,) the weight of the pooled variances, towards which a singular covariance is shrunk

    @classmethod
    def none(cls, s: Statistics) -> "Floors":
        return cls(torch.zeros_like(s.mean), torch.zeros_like(s.n_k))

    def in_use(self) -> Tensor:
        """(C,) which components have a floor."""
        return (self.added.amax(1) > 0) | (self.pseudo_rows > 0)


def rows_needed(layout: Layout, d: int) -> np.ndarray:
    """(C,) the rows that each component must spend on a covariance, beyond one for its mean."""
    if layout.specs[0].model.kind == "subspace":
        return np.array([q + 1.5 for fit in layout.specs for q in fit.dims])
    own_axes = layout.where(lambda model: model.orientation == "V" or (model.orientation, model.shape) == ("E", "V"))
    shared_axes = layout.where(lambda model: model.orientation == "E")
    return np.where(own_axes, d, np.where(shared_axes, np.maximum(d / layout.sizes, 1), 1.0))[layout.owner]


def handful(layout: Layout, d: int) -> Tensor:
    """(C,) the rows below which a degenerate component may be chance, and not a real pile of rows."""
    return layout.tensor(2 * rows_needed(layout, d) + 8)


def checked_reg_covar(reg_covar: Any) -> float | None:
    """None stands for "auto"."""
    if isinstance(reg_covar, str) and reg_covar == "auto":
        return None
    if isinstance(reg_covar, bool) or not isinstance(reg_covar, Real) or not 0 <= float(reg_covar) < math.inf:
        raise ValueError(
            f'reg_covar={reg_covar!r} is not a floor. Give "auto", a number to add to every variance, or 0 for none.'
        )
    return float(reg_covar)


def working_ridge(source: Source, reg_covar: float) -> Tensor:
    """(d,) a variance in the data's units, in working coordinates."""
    transform = source.transform.to(source.device)
    ridge = reg_covar / transform.scale.square()
    return ridge if transform.projection is None else ridge @ transform.projection.square()


def with_floors(source: Source, layout: Layout, s: Statistics, floors: Floors) -> tuple[Statistics, Tensor]:
    """The statistics and the (C, d) added variances for which the M-step gives the floored fit."""
    if not floors.pseudo_rows.any():
        return s, floors.added
    n = layout.pool(s.n_k)[:, None]
    pooled = layout.pool(degeneracy.column_scatter(s) + s.n_k[:, None] * floors.added) / n
    # Where every cluster is a single point, only the data as a whole has a scale.
    whole = source.variance if s.trace is None else source.variance.mean()
    spare_rows = layout.pool(s.n_k - 1)[:, None].abs() > 1e-6
    pooled = pooled.where(spare_rows & (pooled > layout.pool(degeneracy.rounding_variance(source, s))), whole / n)
    share = floors.pseudo_rows / (floors.pseudo_rows + s.n_k)
    kept = 1 - share
    if s.trace is None:
        s = s._replace(scatter=s.scatter * kept.view(-1, *[1] * (s.scatter.ndim - 1)))
    else:
        s = s._replace(scatter=s.scatter * kept.sqrt()[:, None, None], trace=s.trace * kept)
    return s, torch.addcmul(floors.added, pooled, share[:, None])


def raised(
    source: Source,
    layout: Layout,
    s: Statistics,
    floors: Floors,
    singular: Tensor,
    tied: Tensor | None,
    labelled: bool,
) -> Floors:
    """`floors` with one more remedy for the `singular` components, and at least the `tied` variances.

    The mildest remedy comes first, since in most models one collapsed component makes its whole fit singular.
    """
    added = floors.added if tied is None else torch.where(tied > 2 * floors.added, tied, floors.added)
    if not singular.any():
        return floors._replace(added=added)
    constant = torch.zeros_like(singular)
    if s.trace is None and (floor := degeneracy.tie_floor(source, s.mean)) is not None:
        # A singular matrix has no conditional variances, but its own diagonal shows the constant columns.
        flat = degeneracy.column_variance(s) < _FLAT * floor
        columns = flat & singular[:, None] & (floors.added == 0) & (floor > 0)
        added, constant = floor.where(columns, added), columns.any(1)

    def anywhere_in_fit(flags: Tensor) -> Tensor:
        return layout.pool(flags.double()) > 0

    d, exact = s.mean.shape[1], floors.pseudo_rows == 0
    # A class with barely enough rows would never be predicted beside classes that are shrunk.
    few = (anywhere_in_fit(singular) if labelled else singular) & exact & (s.n_k < layout.derived(handful, d))
    helped = anywhere_in_fit(few | constant)
    shrunk = few | (singular & exact & ~helped)
    return Floors(added, layout.tensor(layout.derived(rows_needed, d)).where(shrunk, floors.pseudo_rows))


def floor_reasons(source: Source, floors: Floors) -> str:
    """Why one fit has these floors, as a clause for the summary."""
    reasons, transform = [], source.transform
    if tied := int((floors.added.amax(1) > 0).sum()):
        names = "the principal components"
        if transform.projection is None:
            columns = transform.columns.cpu()[floors.added.amax(0).cpu() > 0].tolist()
            names = listed([column_label(transform.names, column) for column in columns], 4)
        reasons.append(f"{'a cluster sits' if tied == 1 else f'{tied} clusters sit'} on tied values in {names}")
    if shrunk := int((floors.pseudo_rows > 0).sum()):
        reasons.append(f"{'a cluster has' if shrunk == 1 else f'{shrunk} clusters have'} a singular covariance")
    return ", and ".join(reasons)
