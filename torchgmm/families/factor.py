"""One Gaussian whose columns are correlated through a few factors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import FactorModel, ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.base import Flooring, Step
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.parameters import Statistics

_LEAST_UNIQUENESS = 0.005  # of a column's variance; the likelihood can rise all the way to 0


def _loadings(covariance: np.ndarray, uniqueness: np.ndarray, factors: int) -> np.ndarray:
    """(d, factors) the likeliest Λ for this diagonal of Ψ."""
    sd = np.sqrt(uniqueness)
    values, vectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    return sd[:, None] * vectors[:, -factors:] * np.sqrt(np.maximum(values[-factors:] - 1, 0))


def _factor_analysis(correlation: np.ndarray, factors: int) -> np.ndarray:
    """The likeliest ΛΛ' + Ψ, by searching over log Ψ with Λ profiled out."""
    from scipy.optimize import minimize

    def implied(log_uniqueness: np.ndarray) -> np.ndarray:
        loadings = _loadings(correlation, np.exp(log_uniqueness), factors)
        return loadings @ loadings.T + np.diag(np.exp(log_uniqueness))

    def deviance(log_uniqueness: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = implied(log_uniqueness)
        gradient = (fitted - correlation).diagonal() / np.exp(log_uniqueness)
        return np.linalg.slogdet(fitted)[1] + np.linalg.solve(fitted, correlation).trace(), gradient

    d = len(correlation)
    bounds, options = [(np.log(_LEAST_UNIQUENESS), 0.0)] * d, {"ftol": 1e-13}
    return implied(minimize(deviance, np.full(d, np.log(0.5)), jac=True, bounds=bounds, options=options).x)


def structured(scatter: np.ndarray, model: FactorModel) -> np.ndarray:
    """The likeliest multiple of a covariance that the factors can give, for the same multiple of the rows' own."""
    if not (np.isfinite(scatter).all() and (variance := scatter.diagonal()).min() > 0):
        return scatter
    if model.isotropic:
        rest = np.full(len(scatter), np.linalg.eigvalsh(scatter)[: -model.factors].mean())
        if not rest[0] > 0:
            return scatter
        loadings = _loadings(scatter, rest, model.factors)
        return loadings @ loadings.T + np.diag(rest)
    units = np.sqrt(np.outer(variance, variance))
    return _factor_analysis(scatter / units, model.factors) * units


@dataclass(frozen=True)
class Factor(Gaussian):
    """The M-step of a full covariance, given the scatter that the factors can explain."""

    def canonical(self, spec: ModelSpec) -> ModelSpec:
        return spec

    def step(self, source: Source, fits: FitBatch, statistics: Statistics, weight: Tensor, flooring: Flooring) -> Step:
        pairs = zip(statistics.scatter.cpu().numpy(), fits.layout.specs, strict=True)
        scatter = np.stack([structured(own, model) for own, (model, *_) in pairs if isinstance(model, FactorModel)])
        statistics = statistics._replace(scatter=torch.from_numpy(scatter).to(weight.device))
        return super().step(source, fits, statistics, weight, flooring)
