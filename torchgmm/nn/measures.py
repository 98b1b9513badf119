"""Densities, posteriors, distances and imputations for one chunk of rows, with autograd or by the fast routes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchgmm.data.transform import Transform
from torchgmm.em.softmax import first_largest
from torchgmm.families.gaussian import far_rows, reference
from torchgmm.families.gaussian.missing import marginals
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.scoring import Scorer

# Working rows of this length could overflow once whitened and squared, as no-data codes such as -3.4e38 do.
_LARGEST = {torch.float32: 1e7, torch.float64: 1e140}
_NO_LABEL = -1
_MISSING = "a missing cell (NaN)"
_UNSCORED = "so that row cannot be scored. Replace it, or drop its row."
_NO_PROJECTION = (
    "and under reduce= such a row has no projection. Fill it, drop its row, "
    "or fit without reduce (the subspace models suit wide data and take missing cells)."
)
_NO_THRESHOLD = (
    "and densities over different sets of columns cannot be compared with one threshold. "
    "Give complete rows, and apply the threshold to complete rows only."
)


def constant_offset(transform: Transform) -> Tensor | None:
    """The log Jacobian from working coordinates to the data's units, if it is the same for all complete rows."""
    if transform.residual_variance is not None:
        return None
    if transform.projection is None:
        return -transform.scale.log().sum()
    return transform.projected_offset(transform.scale.new_zeros(()))


class Measures(NamedTuple):
    """One mixture's scores. The methods take rows x (m, width) in the data's units, with NaN for a missing cell."""

    parameters: Parameters
    transform: Transform
    dtype: torch.dtype
    offset: Tensor | None  # from `constant_offset`
    scorer: Callable[[torch.dtype], Scorer] | None = None  # the fast routes for each precision; they have no autograd
    traced: bool = False  # compiled code cannot branch on values, so there NaN or infinity gives NaN, and no label

    def logits(self, x: Tensor) -> Tensor:
        """(m, K) log weight + log density."""
        return self._logits(x, *self._rows(x))

    def log_odds(self, x: Tensor, k: int | None = None) -> Tensor:
        """(m, K) `logits` up to a constant for each row, or for each row and each `k` components in turn."""
        p, (rows, incomplete) = self.parameters, self._rows(x)
        k = k or len(p.weight)
        if self.traced:
            return far_rows.log_odds_of_complete(p, rows, k)
        joint = self._joint(rows, incomplete, normalised=False)
        # Far from every component, rounding would swallow the differences between the log densities.
        if not len(far := far_rows.are_far(joint, rows.shape[1]).nonzero()[:, 0]):
            return joint
        exact = far_rows.log_odds(p, self.transform.apply(x[far], torch.float64), k)
        return joint.index_put((far,), exact.to(joint.dtype))

    def log_prob(self, x: Tensor) -> Tensor:
        rows, incomplete = self._rows(x)
        density = self._logits(x, rows, incomplete).logsumexp(1)
        # With nothing observed the marginal density is 1, which would pass for the likeliest row of all.
        return density.masked_fill(rows.isnan().all(1), -torch.inf) if incomplete else density

    def complete_log_prob(self, x: Tensor) -> Tensor:
        self._refuse(x, torch.isnan, _MISSING, _NO_THRESHOLD)
        return self.log_prob(x)

    def labels(self, x: Tensor) -> Tensor:
        odds = self.log_odds(x)
        return odds.argmax(1).masked_fill(odds.isnan().any(1), _NO_LABEL) if self.traced else first_largest(odds.T)

    def posterior(self, x: Tensor) -> Tensor:
        return self.log_odds(x).T.softmax(0).T  # the components are the slow axis in memory

    def uncertainty(self, x: Tensor) -> Tensor:
        return 1 - self.posterior(x).amax(1)

    def distances(self, x: Tensor) -> Tensor:
        rows, incomplete = self._rows(x)
        p = self.parameters
        squared = marginals.squared_distances(p, rows, self._squares) if incomplete else self._squares(rows)
        if not (squared.requires_grad or self.traced):
            return squared.sqrt_()
        at_mean = squared == 0  # where sqrt has no gradient
        return squared.masked_fill(at_mean, 1.0).sqrt().masked_fill(at_mean, 0.0)

    def imputed(self, x: Tensor) -> Tensor:
        """x with conditional means in the missing cells of the columns that the mixture describes."""
        x = x.double() if self.transform.missing and not x.is_floating_point() else x  # a mean is no whole number
        rows, incomplete = self._rows(x)
        if self.traced:
            raise ValueError("impute cannot be traced: its work depends on which cells are missing. Call it eagerly.")
        if not incomplete:
            return x.clone()
        transform, cells = self.transform, self.transform.select(x)
        means = marginals.conditional_means(self.parameters, rows, self.posterior(x))
        means = means * transform.scale + transform.centre
        return x.index_copy(1, transform.columns, torch.where(cells.isnan(), means.to(x.dtype), cells))

    def _logits(self, x: Tensor, rows: Tensor, incomplete: bool) -> Tensor:
        offset = self.transform.log_offset(x)[:, None] if incomplete or self.offset is None else self.offset
        return self._joint(rows, incomplete, normalised=True) + offset

    def _joint(self, rows: Tensor, incomplete: bool, normalised: bool) -> Tensor:
        if incomplete:
            return marginals.log_joint(self.parameters, rows, lambda whole: self._joint(whole, False, normalised))
        if self.scorer is None:
            return reference.log_joint(self.parameters, rows)
        return self.scorer(rows.dtype).complete(rows, normalised)

    def _squares(self, rows: Tensor) -> Tensor:
        """(m, K) squared Mahalanobis distances of complete rows."""
        p = self.parameters
        if self.scorer is None:
            return reference.squared_distances(p, rows)
        squared = self.scorer(rows.dtype).complete(rows).sub_(reference.log_normaliser(p)).mul_(-2)
        near = (squared.amin(1) >= 0.1).logical_not_().nonzero()[:, 0]  # these have lost digits to the subtraction
        squared[near] = reference.squared_distances(p, rows[near].double()).to(squared.dtype)
        return squared

    def _rows(self, x: Tensor) -> tuple[Tensor, bool]:
        """x in working coordinates, in float64 if its values are huge, and whether it has missing cells."""
        rows = self.transform.apply(x, self.dtype)
        if self.traced or torch.linalg.vector_norm(rows.detach()).item() < _LARGEST[self.dtype]:
            return rows, False
        self._refuse(x, torch.isinf, "infinity", _UNSCORED)
        if self.transform.projection is not None:
            self._refuse(x, torch.isnan, _MISSING, _NO_PROJECTION)
        # Under a projection, a value that has overflowed may show as NaN.
        if (rows.abs() > _LARGEST[self.dtype]).any() or self.transform.projection is not None:
            rows, limit = self.transform.apply(x, torch.float64), _LARGEST[torch.float64] * self.transform.scale
            self._refuse(x, lambda cells: cells.double().abs() > limit, "a value too large to square", _UNSCORED)
        return rows, bool(rows.isnan().any())

    def _refuse(self, x: Tensor, test: Callable[[Tensor], Tensor], cause: str, consequence: str) -> None:
        if (bad := test(self.transform.select(x)).any(0)).any():
            column = int(self.transform.columns[bad][0])
            name = column if self.transform.names is None else repr(self.transform.names[column])
            raise ValueError(f"x has {cause} in column {name}, {consequence}")
