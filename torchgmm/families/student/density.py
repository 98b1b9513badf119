"""The multivariate t density, in plain, differentiable torch."""

from collections.abc import Callable

import torch
from torch import Tensor

LEAST_DOF = 2.1  # so that covariances exist
MOST_DOF = 200.0  # as good as Gaussian
FIRST_DOF = 50.0  # at which fits start: near the Gaussian, whose statistics they start from


LogGamma = Callable[[Tensor], Tensor]  # ONNX has none, so an export brings its own


def log_peak_ratio(dof: Tensor, observed: Tensor | int, lgamma: LogGamma = torch.lgamma) -> Tensor:
    """The log of the density at the centre over that of the Gaussian with the same matrix, on `observed` columns."""
    return lgamma((dof + observed) / 2) - lgamma(dof / 2) - observed / 2 * (dof / 2).log()


def log_kernel(
    dof: Tensor, observed: Tensor | int, squared_distances: Tensor, lgamma: LogGamma = torch.lgamma
) -> Tensor:
    """What takes the place of a Gaussian's -½ squared distance. The arguments broadcast."""
    return log_peak_ratio(dof, observed, lgamma) - (dof + observed) / 2 * (squared_distances / dof).log1p()


def dof_information(dof: Tensor, d: int) -> Tensor:
    """One row's Fisher information about ν (Lange, Little and Taylor, 1989)."""
    trigammas = torch.special.zeta(2.0, dof / 2) - torch.special.zeta(2.0, (dof + d) / 2)
    return trigammas / 4 - d * (dof + d + 4) / (2 * dof * (dof + d) * (dof + d + 2))
