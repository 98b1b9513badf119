"""What a mixture says about each row of one chunk. The same code serves autograd and the fast routes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchgmm.core.tensors import Parameters
from torchgmm.data.transform import Transform
from torchgmm.passes import reference


def constant_offset(transform: Transform) -> Tensor | None:
    """`log_offset`, where it is the same for all complete rows."""
    if transform.residual_variance is not None:
        return None
    return transform.log_offset(transform.centre.new_zeros(1, transform.width))[0]


class Measures(NamedTuple):
    """Every method takes (m, width) input rows."""

    parameters: Parameters
    transform: Transform
    dtype: torch.dtype
    offset: Tensor | None  # from `constant_offset`
    scorer: Callable[[Tensor], Tensor] | None = None  # the fast routes, which have no autograd
    checked: bool = True  # a traced graph cannot branch on values: there, a bad row gives NaN

    def joint(self, x: Tensor, normalised: bool = False) -> Tensor:
        """(m, K) log weight + log density, up to a constant per row unless `normalised`.

        Every density and posterior comes from here.
        """
        rows = self._complete_rows(x)
        joint = reference.log_joint(self.parameters, rows) if self.scorer is None else self.scorer(rows)
        if not normalised:
            return joint
        return joint + (self.transform.log_offset(x)[:, None] if self.offset is None else self.offset)

    def logits(self, x: Tensor) -> Tensor:
        return self.joint(x, normalised=True)

    def log_prob(self, x: Tensor) -> Tensor:
        return self.logits(x).logsumexp(1)

    def labels(self, x: Tensor) -> Tensor:
        return self.joint(x).max(1).indices

    def posterior(self, x: Tensor) -> Tensor:
        return self.joint(x).T.softmax(0).T  # the components are the slow axis in memory

    def uncertainty(self, x: Tensor) -> Tensor:
        return 1 - self.posterior(x).amax(1)

    def distances(self, x: Tensor) -> Tensor:
        p, rows = self.parameters, self._complete_rows(x)
        if self.scorer is None:
            squared = reference.squared_distances(p, rows)
            at_mean = squared == 0  # where sqrt has no gradient
            return squared.masked_fill(at_mean, 1.0).sqrt().masked_fill(at_mean, 0.0)
        squared = self.scorer(rows).sub_(reference.log_peak(p)).mul_(-2)
        near = (squared.amin(1) >= 0.1).logical_not_().nonzero()[:, 0]  # these have lost digits to the subtraction
        squared[near] = reference.squared_distances(p, rows[near])
        return squared.sqrt_()

    def _complete_rows(self, x: Tensor) -> Tensor:
        rows = self.transform.apply(x, self.dtype)
        if self.checked and not math.isfinite(rows.detach().sum()):
            self._refuse_bad_cells(x)
        return rows

    def _refuse_bad_cells(self, x: Tensor) -> None:
        columns = self.transform.columns
        cells = x.detach()[:, columns]
        for bad, cause, remedy in (
            (cells.isinf(), "infinity", "Replace it, or drop its row."),
            (cells.isnan(), "a missing cell (NaN)", "Fill it, or drop its row."),
        ):
            if bad.any():
                column = int(columns[bad.any(0)][0])
                name = column if self.transform.names is None else repr(self.transform.names[column])
                raise ValueError(f"x has {cause} in column {name}, so that row cannot be scored. {remedy}")
