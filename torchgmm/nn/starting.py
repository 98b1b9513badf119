"""The parameters of a module that has not been trained."""

from dataclasses import replace

import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.models import Model, ModelSpec
from torchgmm.core.rotations import positive_qr
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters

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
