"""The E-step of t components: the Gaussian routes, with their densities turned back into distances."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.softmax import Softmax
from torchgmm.em.tiles import Tile
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.missing.accumulators import IrregularRows, is_irregular
from torchgmm.families.gaussian.missing.methods import Method
from torchgmm.families.gaussian.missing.rows import Piece
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.routes.accumulators import CompleteRows, GaussianAccumulator
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.gaussian.routes.densities import HALF, LOG2_E
from torchgmm.families.student.density import LEAST_DOF, MOST_DOF, dof_information, log_peak_ratio

_LONGEST_STEP = 0.15  # in 1/ν, which runs from about 0 to ½


class GradientSums(NamedTuple):
    """What the gradient of the log-likelihood is made of. `mean` and `scatter` weigh a row by r·u, as in EM."""

    n_k: Tensor  # Σ r
    mean: Tensor
    scatter: Tensor
    weighted_n: Tensor  # Σ r·u
    dof_slope: Tensor  # each component's part of the derivative in ν


class HeavyTails(GaussianAccumulator):
    """A row at squared distance δ has weight u = (ν + d) / (ν + δ) in the moments, and weight 1 in n_k."""

    log_volumes: Tensor  # (C, m') base 2, of the missing cells in the tile's last rows

    def __init__(self, source: Source, request: EStepInput, route: Route, gradient: bool) -> None:
        super().__init__(source, request, route)
        self.gradient = gradient
        p, dtype = request.parameters, request.dtype
        dof = p.dof[:, None]
        self.peak = (reference.log_normaliser(p)[:, None] * LOG2_E).to(dtype)
        self.slope = (-1 / (HALF * dof)).to(dtype)
        # Each of these has a column for every number of missing cells.
        observed = source.d - torch.arange(source.d + 1 if source.has_missing else 1, device=dof.device).double()
        self.tables = torch.stack(
            [log_peak_ratio(dof, observed) * LOG2_E, -HALF * (dof + observed), 1 + observed / dof]
        ).to(dtype)
        self.digammas = torch.digamma((dof + observed) / 2) - torch.digamma(dof / 2)
        self.sums = dof.new_zeros(2, len(dof))  # n_k, and twice the derivative in ν but for its terms in 1 - u

    def _assign(
        self, softmax: Softmax, tile: Tile, columns: Callable[[Tensor], Tensor], missing: Tensor | None = None
    ) -> None:
        joint, peak, gaps = softmax.joint, self.peak, None
        if missing is not None:
            complete = joint.shape[1] - len(missing), 0
            gaps = torch.nn.functional.pad(missing.sum(1), complete)
            peak = peak + torch.nn.functional.pad(self.log_volumes.to(peak.dtype), complete)
        ratio, power, most_weight = self.tables[:, :, :1] if gaps is None else self.tables[:, :, gaps]
        scaled = (joint - peak).mul_(self.slope).clamp_min_(0)  # δ / ν
        logs = scaled.log1p()
        torch.addcmul(peak + ratio, logs, power, out=joint)
        super()._assign(softmax, tile, columns, missing)
        if not self.request.statistics:
            return
        rows = [0, 2] if joint.ndim == 3 else [1]
        n_k = joint.sum(rows)
        self.sums[0] += n_k
        self.sums[1] -= logs.mul_(joint).sum(rows)
        self.sums[1] += n_k * self.digammas[:, 0] if gaps is None else (joint * self.digammas[:, gaps]).sum(1)
        if missing is not None:
            self.responsibilities = joint[:, -len(missing) :].clone()
        joint.mul_(most_weight).div_(scaled.add_(1))

    def _statistics(self, source: Source, logs: Tensor) -> Any:
        weighted, layout, dof = super()._statistics(source, logs), self.request.layout, self.request.parameters.dof
        n_k, partial = source.total(self.sums)
        slope = (partial + n_k - weighted.n_k) / 2
        if self.gradient:
            return GradientSums(n_k, weighted.mean, weighted.scatter, weighted.n_k, slope)
        n, total_weight, slope = layout.pool(torch.stack([n_k, weighted.n_k, slope], 1)).T
        # A step of Fisher scoring in 1/ν, in which the likelihood is nearly quadratic.
        step = -slope / (n * dof.square() * dof_information(dof, source.d))
        inverse_dof = (1 / dof + step.clamp(-_LONGEST_STEP, _LONGEST_STEP)).clamp(1 / MOST_DOF, 1 / LEAST_DOF)
        # The weights average 1 at the optimum, and EM is several times quicker if they are made to (PX-EM).
        expansion = (n / total_weight).view(-1, *[1] * (weighted.scatter.ndim - 1))
        return Statistics(n_k, weighted.mean, weighted.scatter * expansion, inverse_dof=inverse_dof)


class _Complete(HeavyTails, CompleteRows):
    pass


class _Irregular(HeavyTails, IrregularRows):
    def _densities(self, method: Method, piece: Piece, tile: Tile, joint: Tensor) -> None:
        super()._densities(method, piece, tile, joint)
        if len(piece.missing):
            self.log_volumes = method.log_volumes(piece)

    def _covariance_weight(self, piece: Piece) -> Tensor | None:
        return self.responsibilities if len(piece.missing) else None


def accumulator(source: Source, request: EStepInput, route: Route, gradient: bool) -> GaussianAccumulator:
    """With `gradient` it gives `GradientSums`, and otherwise the `Statistics` for EM's next step."""
    return (_Irregular if is_irregular(source) else _Complete)(source, request, route, gradient)
