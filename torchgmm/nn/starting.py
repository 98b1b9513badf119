"""The parameters that a module starts from: untrained ones, or the user's own arrays."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.linalg import spectrum
from torchgmm.core.models import Model, ModelSpec
from torchgmm.core.rotations import positive_qr
from torchgmm.data.arrays import as_numbers, as_tensor
from torchgmm.data.devices import workable
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters

_ROUNDING = 1e-3  # by which weights may miss a sum of 1, as those copied from a printout do
_ASYMMETRY = 1e-5  # allowed between a correlation and its transpose; more than float32's rounding
# Of an untrained mixture, whose components have unit variance and lie near the origin
_DOF, _NOISE_SHARE, _NOISE_REACH, _LOG_FLOOR = 10.0, 0.05, 5.0, 1e-4


def untrained(fit: ModelSpec, d: int, seed: int = 0) -> Parameters:
    """Spherical components about one unit from the origin. Equal means would get equal gradients, and stay equal."""
    generator = torch.Generator("cpu").manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float64, device="cpu")

    mean = normal(fit.k, d) / d**0.5
    weight, ones = mean.new_full((fit.k,), 1 / fit.k), torch.ones_like(mean)
    dof = torch.full_like(weight, _DOF) if fit.model.student else None
    if fit.model.kind == "diagonal":
        return Parameters(weight, mean, ones, dof=dof)
    if fit.model.kind == "full":
        return Parameters(weight, mean, ones, ones[0].diag().expand(fit.k, d, d), dof=dof)
    q = max(fit.dims)
    return Parameters(weight, mean, 2 * ones[:, :q], positive_qr(normal(fit.k, d, q))[0], noise=ones[:, 0])


def untrained_background(model: Model, d: int) -> Background | None:
    reach = torch.full((d,), _NOISE_REACH, dtype=torch.float64, device="cpu")
    return Background(reach.new_tensor(_NOISE_SHARE), -reach, reach) if model.noise else None


def untrained_transform(model: Model, d: int) -> Transform:
    """With no rows to choose from, +log takes logs of every column."""
    identity = Transform.identity(d)
    return replace(identity, log_floor=identity.scale * _LOG_FLOOR) if model.log else identity


def from_arrays(weights: Any, means: Any, covariances: Any) -> tuple[Parameters, Transform]:
    """Checked parameters, centred and in one overall unit as a fit's are."""
    mean = _numbers("means", means)
    weight = _numbers("weights", weights).to(mean.device)
    covariance = _numbers("covariances", covariances).to(mean.device)
    if mean.ndim == 1 and covariance.ndim == 1:
        mean, covariance = mean[:, None], covariance[:, None, None]
    expected = mean.shape[:1], mean.shape + mean.shape[1:]
    if mean.ndim != 2 or not mean.numel() or (weight.shape, covariance.shape) != expected:
        raise ValueError(
            f"weights, means and covariances have shapes {tuple(weight.shape)}, {tuple(mean.shape)} and "
            f"{tuple(covariance.shape)}. Give (K,), (K, d) and (K, d, d)."
        )
    if (weight <= 0).any():
        raise ValueError("weights has a value that is zero or negative. Leave that component out.")
    if abs(weight.sum() - 1) > _ROUNDING:
        raise ValueError(f"weights sum to {weight.sum():.6g}, not 1. Divide them by their sum.")
    weight, d = weight / weight.sum(), mean.shape[1]
    variance, axes = _checked_spectrum(covariance)
    centre, unit = weight @ mean, (weight @ variance).mean().sqrt()
    transform = Transform(d, None, torch.arange(d, device=mean.device), centre, unit.repeat(d))
    return Parameters(weight, (mean - centre) / unit, variance / unit**2, axes if d > 1 else None), transform


def _numbers(name: str, values: Any) -> Tensor:
    tensor = workable(as_tensor(as_numbers(values, name)).detach())
    if not tensor.isfinite().all():
        raise ValueError(f"{name} has NaN or infinity. Give finite numbers.")
    return tensor.double()


def _checked_spectrum(covariance: Tensor) -> tuple[Tensor, Tensor]:
    sd = covariance.diagonal(dim1=1, dim2=2).abs().sqrt()
    lopsided = ((covariance - covariance.mT).abs() > _ASYMMETRY * sd[:, :, None] * sd[:, None]).flatten(1).any(1)
    if lopsided.any():
        raise ValueError(
            f"covariances[{int(lopsided.nonzero()[0])}] is not symmetric. Give covariance matrices, not their factors."
        )
    covariance = (covariance + covariance.mT) / 2
    variance, axes = spectrum(covariance)
    singular = torch.linalg.cholesky_ex(covariance)[1].bool() | (variance <= 0).any(1)
    if singular.any():
        raise ValueError(
            f"covariances[{int(singular.nonzero()[0])}] is not positive definite, so it has no density. "
            "Add a small amount to its diagonal, or leave out the columns that depend on others."
        )
    return variance, axes
