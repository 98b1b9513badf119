"""Parameters and statistics of many Gaussians on one flat axis C, in float64 and working coordinates."""

from typing import NamedTuple

import torch
from torch import Tensor


class Parameters(NamedTuple):
    """Gaussians with precision `axes` diag(1 / `variance`) `axes`'.

    diagonal  `variance` (C, d); no `axes`.
    full      `variance` (C, d); `axes` (C, d, d) with determinant ±1. Finished fits have orthonormal axes;
              while EM iterates, some models hold unit upper triangular ones.
    subspace  `variance` (C, q) along the first q of the orthonormal `axes` (C, d, r), and `noise` (C) in every
              other direction. A subspace smaller than q is padded with variances equal to its noise.

    With `dof` (C,) they are the locations and scale matrices of Student's t components.
    """

    weight: Tensor
    mean: Tensor
    variance: Tensor
    axes: Tensor | None = None
    noise: Tensor | None = None
    dof: Tensor | None = None

    def log_determinant(self) -> Tensor:
        total = self.variance.log().sum(1)
        if self.noise is None:
            return total
        return total + (self.mean.shape[1] - self.variance.shape[1]) * self.noise.log()

    def order(self) -> Tensor:
        """One fit's components by falling weight. Equal weights go by the means, not by rounding or by the start."""
        by_mean = self.mean[:, :1].sum(1).argsort(stable=True)
        return by_mean[self.weight[by_mean].round(decimals=12).argsort(descending=True, stable=True)]

    def column_variance(self) -> Tensor:
        """(C, d) the diagonal of `covariance`, for diagonal and full models."""
        return self.variance if self.axes is None else torch.bmm(self.axes.square(), self.variance[:, :, None])[:, :, 0]

    def covariance(self) -> Tensor:
        """Dense (C, d, d) matrices, for orthonormal axes."""
        if self.axes is None:
            return torch.diag_embed(self.variance)
        if self.noise is None:
            return (self.axes * self.variance[:, None]) @ self.axes.mT
        axes, excess = self.axes[..., : self.variance.shape[1]], self.variance - self.noise[:, None]
        return (axes * excess[:, None]) @ axes.mT + torch.diag_embed(self.noise[:, None].expand_as(self.mean))


class Statistics(NamedTuple):
    """Each component's Σr, its mean, and its scatter W = Σ r (x - mean)(x - mean)'.

    diagonal  `scatter` (C, d) is the diagonal of W.
    full      `scatter` (C, d, d) is W.
    subspace  `scatter` (C, d, r) is a factor F with FF' ≤ W, exact along the current axes, and `trace` (C) is tr W.

    For t components, `mean` and `scatter` give far rows less weight, and `inverse_dof` (C,) is the next 1/ν to try.
    """

    n_k: Tensor
    mean: Tensor
    scatter: Tensor
    trace: Tensor | None = None
    inverse_dof: Tensor | None = None
