"""Densities, posteriors, distances and imputations for one chunk of rows, with autograd or by the fast routes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.data.transform import Transform
from torchgmm.em.softmax import first_largest
from torchgmm.families.gaussian import far_rows, reference
from torchgmm.families.gaussian.missing import marginals
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.scoring import Scorer
from torchgmm.families.student.density import log_kernel
from torchgmm.nn import conditional, portable

# Working rows of this length could overflow once whitened and squared, as no-data codes such as -3.4e38 do.
_LARGEST = {torch.float32: 1e7, torch.float64: 1e140}
_NO_LABEL = -1
_MISSING = "a missing cell (NaN)"
_UNSCORED = "so that row cannot be scored. Replace it, or drop its row."
_NO_PROJECTION = (
    "and under reduce= such a row has no projection. Fill it, drop its row, "
    "or fit without reduce (the subspace models suit wide data and take missing cells)."
)
NO_THRESHOLD = (
    "and densities over different sets of columns cannot be compared with one threshold. "
    "Give complete rows, and apply the threshold to complete rows only."
)


def constant_offset(transform: Transform) -> Tensor | None:
    """The log Jacobian from working coordinates to the data's units, if it is the same for all complete rows."""
    if transform.residual_variance is not None or transform.log_floor is not None:
        return None
    if transform.projection is None:
        return -transform.scale.log().sum()
    # The data fill only the subspace, so the density is per unit of its volume.
    frame = transform.projection * transform.scale[:, None]
    if portable.exporting():
        return -(portable.orthonormal(frame) * frame).sum(0).log().sum()
    return transform.projected_offset(transform.scale.new_zeros(()))


class Measures(NamedTuple):
    """One mixture's scores. The methods take rows x (m, width) in the data's units, with NaN for a missing cell."""

    parameters: Parameters
    background: Background | None
    transform: Transform
    dtype: torch.dtype
    offset: Tensor | None  # from `constant_offset`
    scorer: Callable[[torch.dtype], Scorer] | None = None  # the fast routes for each precision; they have no autograd
    formula: Callable[[Tensor], Tensor] | None = None  # squared distances under autograd; by default the reference
    traced: bool = False  # compiled code cannot branch on values, so there NaN or infinity gives NaN, and no label

    def logits(self, x: Tensor) -> Tensor:
        """(m, K) log weight + log density. A row with no log where one is taken has them up to a constant."""
        rows, incomplete = self.working_rows(x)
        joint, offset = self._joint(rows, incomplete, normalised=True), self._offset(x, incomplete)
        return joint + offset.masked_fill(offset == -torch.inf, 0.0)[..., None]

    def log_odds(self, x: Tensor, k: int | None = None) -> Tensor:
        """(m, K) `logits` up to a constant for each row, or for each row and each `k` components in turn."""
        p, (rows, incomplete) = self.parameters, self.working_rows(x)
        k = k or len(p.weight)
        if p.dof is not None:  # t log densities grow too slowly for rounding to swallow their differences
            return self._joint(rows, incomplete, normalised=True)
        if self.traced:
            return far_rows.log_odds_of_complete(p, rows, k)
        joint = self._joint(rows, incomplete, normalised=False)
        # Far from every component, rounding would swallow the differences between the log densities.
        if not len(far := far_rows.are_far(joint, rows.shape[1]).nonzero()[:, 0]):
            return joint
        exact = far_rows.log_odds(p, self.transform.apply(x[far], torch.float64), k)
        return joint.index_put((far,), exact.to(joint.dtype))

    def log_prob(self, x: Tensor) -> Tensor:
        rows, incomplete = self.working_rows(x)
        density = self._joint(rows, incomplete, normalised=True).logsumexp(1)
        if (noise := self.background) is not None:
            density = torch.stack([density + (-noise.share).log1p(), self._noise_joint(noise, rows)]).logsumexp(0)
        density = density + self._offset(x, incomplete)
        # With nothing observed the marginal density is 1, which would pass for the likeliest row of all.
        return density.masked_fill(rows.isnan().all(1), -torch.inf) if incomplete else density

    def noise_probability(self, x: Tensor) -> Tensor:
        rows, incomplete = self.working_rows(x)
        if (noise := self.background) is None:
            return rows.new_zeros(rows.shape[0])
        clusters = self._joint(rows, incomplete, normalised=True).logsumexp(1) + (-noise.share).log1p()
        return self._without_log((self._noise_joint(noise, rows) - clusters).sigmoid()[:, None], x, 1.0)[:, 0]

    def complete_log_prob(self, x: Tensor) -> Tensor:
        self._refuse(x, torch.isnan, _MISSING, NO_THRESHOLD)
        return self.log_prob(x)

    def labels(self, x: Tensor) -> Tensor:
        odds = self.log_odds(x)
        return odds.argmax(1).masked_fill(odds.isnan().any(1), _NO_LABEL) if self.traced else first_largest(odds.T)

    def posterior(self, x: Tensor) -> Tensor:
        return self.log_odds(x).T.softmax(0).T  # the components are the slow axis in memory

    def uncertainty(self, x: Tensor) -> Tensor:
        return 1 - self.posterior(x).amax(1)

    def squared_distances(self, x: Tensor) -> Tensor:
        rows, incomplete = self.working_rows(x)
        p = self.parameters
        squared = marginals.squared_distances(p, rows, self._squares) if incomplete else self._squares(rows)
        return self._without_log(squared, x, torch.inf)

    def relative_distances(self, x: Tensor, overall: Parameters) -> Tensor:
        """Squared, and less that under the one Gaussian `overall`. A row that is near no mean stays at inf."""
        whole = self._replace(parameters=overall, dtype=torch.float64, scorer=None, formula=None)
        return self.squared_distances(x) - whole.squared_distances(x).nan_to_num(torch.nan, posinf=0.0)

    def distances(self, x: Tensor) -> Tensor:
        squared = self.squared_distances(x)
        if not (squared.requires_grad or self.traced):
            return squared.sqrt_()
        at_mean = squared == 0  # where sqrt has no gradient
        return squared.masked_fill(at_mean, 1.0).sqrt().masked_fill(at_mean, 0.0)

    def imputed(self, x: Tensor) -> Tensor:
        """x with conditional means in the missing cells of the columns that the mixture describes."""
        x = x.double() if self.transform.missing and not x.is_floating_point() else x  # a mean is no whole number
        rows, incomplete = self.working_rows(x)
        if self.traced:
            raise ValueError("impute cannot be traced: its work depends on which cells are missing. Call it eagerly.")
        if not incomplete:
            return x.clone()
        transform, cells = self.transform, self.transform.select(x)
        means = conditional.cluster_means(self.parameters, transform, rows, self.posterior(x))
        if self.background is not None:
            share = self.noise_probability(x)[:, None]
            means = means.masked_fill(share == 1, 0.0) * (1 - share)  # a far row's cluster means may have overflowed
            means = means + share * conditional.noise_means(self.background, transform)
        return x.index_copy(1, transform.columns, torch.where(cells.isnan(), means.to(x.dtype), cells))

    def _offset(self, x: Tensor, incomplete: bool) -> Tensor:
        return self.transform.log_offset(x) if incomplete or self.offset is None else self.offset

    def _without_log(self, values: Tensor, x: Tensor, fill: float) -> Tensor:
        """`values` (m, k), with `fill` for the rows that are at or below zero where a log is taken."""
        if self.transform.log_floor is None:
            return values
        return values.masked_fill(self.transform.log_offset(x)[:, None] == -torch.inf, fill)

    @staticmethod
    def _noise_joint(noise: Background, rows: Tensor) -> Tensor:
        return noise.share.log() + noise.log_density(rows.double())

    def _joint(self, rows: Tensor, incomplete: bool, normalised: bool) -> Tensor:
        p = self.parameters
        if incomplete:
            marginal = marginals.log_joint if p.dof is None else marginals.student_log_joint
            return marginal(p, rows, lambda whole: self._joint(whole, False, normalised))
        if p.dof is None and self.scorer is not None:
            return self.scorer(rows.dtype).complete(rows, normalised)
        squared = self._squares(rows) if self.formula is None else self.formula(rows)
        peak = reference.log_normaliser(p)
        if p.dof is None:
            return torch.add(peak.to(rows.dtype), squared, alpha=-0.5)
        return (peak + log_kernel(p.dof, rows.shape[1], squared, portable.log_gamma)).to(rows.dtype)

    def _squares(self, rows: Tensor) -> Tensor:
        """(m, K) squared Mahalanobis distances of complete rows."""
        p = self.parameters
        if self.scorer is not None:
            squared = self.scorer(rows.dtype).complete(rows).sub_(reference.log_normaliser(p)).mul_(-2)
        elif self.formula is None or self.traced:
            return reference.squared_distances(p, rows)
        else:
            squared = self.formula(rows)
        near = (squared.amin(1) >= 0.1).logical_not_().nonzero()[:, 0]  # these have lost digits to the subtraction
        squared[near] = reference.squared_distances(p, rows[near].double()).to(squared.dtype)
        return squared

    def working_rows(self, x: Tensor) -> tuple[Tensor, bool]:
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
