"""A mixture of any model from the user's own weights, means and covariances."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.counts import is_count
from torchgmm.core.layout import Layout
from torchgmm.core.linalg import spectrum
from torchgmm.core.models import (
    FactorModel,
    Model,
    ModelSpec,
    SubspaceModel,
    check_combination,
    for_width,
    subspace_dims,
)
from torchgmm.data.arrays import as_numbers, as_tensor
from torchgmm.data.devices import workable
from torchgmm.data.transform import Transform
from torchgmm.families.factor import structured
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.m_step import m_step, orthonormalise
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.starts import subspace_width

_ROUNDING = 1e-3  # by which weights may miss a sum of 1, as those copied from a printout do
_CONSTRAINT = 1e-2  # and by which covariances with three digits may miss their model's constraints
_ASYMMETRY = 1e-5  # allowed between a correlation and its transpose; more than float32's rounding
_FLOOR_DEVIATIONS = 4  # below the lowest component, at which a value with no log is placed


class Suffixes(NamedTuple):
    dof: Any
    log_columns: Sequence[int] | None
    noise_weight: Any
    noise_box: Any

    def check(self, model: Model) -> None:
        wanted = {"dof": model.student, "log_columns": model.log, "noise_weight": model.noise, "noise_box": model.noise}
        for name, value in self._asdict().items():
            if value is not None and not wanted[name]:
                raise ValueError(f"{model.name} has no {name}. Leave it out, or add its suffix to the model's name.")
            if value is None and wanted[name] and name != "log_columns":
                raise ValueError(f"{model.name} needs {name}=. Give it, or drop that suffix.")


def from_arrays(
    weights: Any, means: Any, covariances: Any, model: Model, dims: Any, suffixes: Suffixes
) -> tuple[ModelSpec, Parameters, Transform, Background | None]:
    """Checked parameters, centred and in one overall unit as a fit's are."""
    weight, mean, covariance = _checked_arrays(weights, means, covariances)
    k, d = mean.shape
    model, dof, log_floor = for_width(model, d), None, None
    check_combination(model, k, d, reduced=False)
    suffixes.check(model)
    logged = _logged(suffixes.log_columns, mean) if model.log else None
    if model.student:
        dof = _scalar("dof", suffixes.dof, 2, torch.inf).to(mean.device)
        covariance = covariance * (dof - 2) / dof
    elif logged is not None:
        mean, covariance = _of_logs(mean, covariance, logged)
    variance = _diagonals(covariance)
    if logged is not None:
        log_floor = (mean - _FLOOR_DEVIATIONS * variance.sqrt()).amin(0).exp().clamp_min(1e-300).where(logged, 0.0)
    centre, unit = weight @ mean, (weight @ variance).mean().sqrt()
    transform = Transform(d, None, torch.arange(d, device=mean.device), centre, unit.repeat(d), log_floor=log_floor)
    spec, p = _constrained(model, dims, weight, (mean - centre) / unit, covariance / unit**2)
    p = p._replace(dof=None if dof is None else dof.expand(k))
    return spec, p, transform, _background(suffixes, transform) if model.noise else None


def numbers(name: str, values: Any) -> Tensor:
    """As a float64 tensor."""
    tensor = workable(as_tensor(as_numbers(values, name)).detach())
    if not tensor.isfinite().all():
        raise ValueError(f"{name} has NaN or infinity. Give finite numbers.")
    return tensor.to(torch.float64, copy=True)


def _scalar(name: str, value: Any, above: float, below: float) -> Tensor:
    if (tensor := numbers(name, [value])).numel() != 1 or not above < tensor < below:
        raise ValueError(f"{name}={value!r} is impossible. Give one number above {above} and below {below}.")
    return tensor.reshape(())


def _checked_arrays(weights: Any, means: Any, covariances: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The covariances come back as (K, d, d) matrices or (K, d) diagonals."""
    mean = numbers("means", means)
    weight = numbers("weights", weights).to(mean.device)
    covariance = numbers("covariances", covariances).to(mean.device)
    mean = mean[:, None] if mean.ndim == 1 else mean
    allowed = mean.shape[:1], mean.shape, mean.shape + mean.shape[1:]
    if mean.ndim != 2 or not mean.numel() or weight.shape != allowed[0] or covariance.shape not in allowed:
        raise ValueError(
            f"weights, means and covariances have shapes {tuple(weight.shape)}, {tuple(mean.shape)} and "
            f"{tuple(covariance.shape)}. Give (K,), (K, d), and (K, d, d), (K, d) or (K,)."
        )
    if (weight <= 0).any():
        raise ValueError("weights has a value that is zero or negative. Leave that component out.")
    if abs(weight.sum() - 1) > _ROUNDING:
        raise ValueError(f"weights sum to {weight.sum():.6g}, not 1. Divide them by their sum.")
    covariance = covariance[:, None].expand_as(mean) if covariance.ndim == 1 else covariance
    if covariance.ndim == 3:
        sd = _diagonals(covariance).abs().sqrt()
        lopsided = ((covariance - covariance.mT).abs() > _ASYMMETRY * sd[:, :, None] * sd[:, None]).flatten(1).any(1)
        _refuse(lopsided, "is not symmetric. Give covariance matrices, not their factors.")
        covariance = (covariance + covariance.mT) / 2
    _refuse(
        _singular(covariance),
        "is not positive definite, so it has no density. "
        "Add a small amount to its diagonal, or leave out the columns that depend on others.",
    )
    return weight / weight.sum(), mean, covariance


def _refuse(components: Tensor, cause: str) -> None:
    if components.any():
        raise ValueError(f"covariances[{int(components.nonzero()[0])}] {cause}")


def _diagonals(covariance: Tensor) -> Tensor:
    return covariance if covariance.ndim == 2 else covariance.diagonal(dim1=1, dim2=2)


def _singular(covariance: Tensor) -> Tensor:
    if covariance.ndim == 2:
        return ~(covariance > 0).all(1)
    return torch.linalg.cholesky_ex(covariance)[1].bool() | ~(spectrum(covariance)[0] > 0).all(1)


def _logged(log_columns: Sequence[int] | None, mean: Tensor) -> Tensor:
    d = mean.shape[1]
    chosen = list(range(d) if log_columns is None else log_columns)
    if not chosen or not all(is_count(column, 0) and column < d for column in chosen):
        raise ValueError(f"log_columns={log_columns!r} are not columns. Give some positions from 0 to {d - 1}.")
    return torch.tensor([column in chosen for column in range(d)], device=mean.device)


def _of_logs(mean: Tensor, covariance: Tensor, logged: Tensor) -> tuple[Tensor, Tensor]:
    """The Gaussians whose exponentials, in the `logged` columns, have these moments."""
    if not ((stretch := mean.where(logged, 1.0)) > 0).all():
        raise ValueError("means has a value at or below zero in a logged column. Give them in the data's own units.")
    if covariance.ndim == 2:
        relative, both = covariance / stretch.square(), logged
    else:
        relative, both = covariance / (stretch[:, :, None] * stretch[:, None]), logged[:, None] & logged
    covariance = torch.where(both, relative.log1p(), relative)
    _refuse(_singular(covariance), "is that of no log-normal distribution with those means. Weaken its correlations.")
    return torch.where(logged, stretch.log() - _diagonals(covariance) / 2, mean), covariance


def _background(suffixes: Suffixes, transform: Transform) -> Background:
    box = numbers("noise_box", suffixes.noise_box).to(transform.centre.device)
    if (box := box[:, None] if box.ndim == 1 else box).shape != (2, transform.d) or not (box[0] < box[1]).all():
        raise ValueError(f"noise_box must be (2, {transform.d}): each column's lowest value, and then a higher one.")
    share = _scalar("noise_weight", suffixes.noise_weight, 0, 1).to(box.device)
    return Background(share, *((box - transform.centre) / transform.scale))


def _constrained(
    model: Model, dims: Any, weight: Tensor, mean: Tensor, covariance: Tensor
) -> tuple[ModelSpec, Parameters]:
    """The M-step gives covariances that meet the model's constraints back unchanged, and in the model's own form."""
    k, d = mean.shape
    if model.kind != "diagonal" and covariance.ndim == 2:
        covariance = covariance.diag_embed()
    # Unequal counts, so that pooling two covariances with swapped variances does not hide their shared axes.
    n_k = torch.arange(2, k + 2, dtype=mean.dtype, device=mean.device).sqrt()
    spec = ModelSpec(model, k)
    if isinstance(model, SubspaceModel):
        variance, axes = spectrum(covariance)
        if dims is None:
            sizes = (variance > variance[:, -1:] * (1 + _ROUNDING)).sum(1).clamp_min(1).tolist()
            dims = sizes if model.own_dims else max(sizes)
        spec = ModelSpec(model, k, subspace_dims(model, k, d, dims))
        factor = (axes * (variance * n_k[:, None]).sqrt()[:, None])[..., : subspace_width([spec], d)]
        statistics = Statistics(n_k, mean, factor, variance.sum(1) * n_k)
    elif model.kind == "diagonal":
        statistics = Statistics(n_k, mean, _diagonals(covariance) * n_k[:, None])
    elif isinstance(model, FactorModel):
        statistics = Statistics(
            n_k, mean, covariance.new_tensor(structured(covariance[0].cpu().numpy(), model))[None] * n_k
        )
    else:
        statistics = Statistics(n_k, mean, covariance * n_k[:, None, None])
    layout = Layout([spec], mean.device)
    p = orthonormalise(layout, m_step(layout, statistics, weight))
    if covariance.ndim == 2:
        error = covariance / p.variance - 1
    else:
        error = reference.whitened(p, reference.whitened(p, covariance - p.covariance()).mT).flatten(1)
    _refuse(
        ~(error.abs().amax(1) <= _CONSTRAINT),
        f"breaks the constraints of {model.name} ({model.describe()}). Give some that meet them, or use model VVV.",
    )
    return spec, p
