"""The trainer's E-step, M-step and scores, on parameters in the shapes that scikit-learn keeps them in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import get_config
from torch import Tensor

from torchgmm.core.hardware import density_cost
from torchgmm.core.layout import Layout
from torchgmm.core.linalg import identity, triangular_axes
from torchgmm.core.models import ModelSpec, for_width, get_model
from torchgmm.core.tensors import each
from torchgmm.data.arrays import as_tensor
from torchgmm.data.devices import CPU, best_device
from torchgmm.data.prepare import source_for
from torchgmm.data.transform import Transform
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.e_step import e_step
from torchgmm.families.base import Flooring
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.m_step import orthonormalise
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.scoring import Scorer
from torchgmm.families.gaussian.sub_batches import shortcuts
from torchgmm.nn import GaussianMixture

MODELS = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
_EMPTY = 1e-6  # rows; below this, the constant that scikit-learn adds to each n_k shows in its parameters
LEAST_DENSITIES = 5e4  # timed on a CPU; it changes no answer
_PROBE_ROWS = 256


class Arrays(NamedTuple):
    """scikit-learn's fitted attributes, in the data's units. `roots` is `precisions_cholesky_`."""

    weights: np.ndarray
    means: np.ndarray
    covariances: Any  # or None: scoring does without them, so a start or parameters set by hand may too
    roots: np.ndarray

    @classmethod
    def of(cls, estimator: Any) -> "Arrays":
        covariances = getattr(estimator, "covariances_", None)
        return cls(estimator.weights_, estimator.means_, covariances, estimator.precisions_cholesky_)

    def assign_to(self, estimator: Any) -> None:
        estimator.weights_, estimator.means_, estimator.covariances_, estimator.precisions_cholesky_ = self
        dense, roots = estimator.covariance_type in ("full", "tied"), self.roots
        estimator.precisions_ = roots @ roots.swapaxes(-1, -2) if dense else np.square(roots)


def repays(x: Any, k: int, kind: str) -> bool:
    """Whether a step on x is long enough to repay the millisecond that the trainer takes to set it up."""
    shape: Any = getattr(x, "shape", ())
    if len(shape) != 2 or get_config()["array_api_dispatch"]:
        return False
    columns_per_density = 4 if kind in ("full", "tied") else 30  # that cost as much as its exponential
    return shape[0] * k * (1 + shape[1] / columns_per_density) >= LEAST_DENSITIES


def _transform(centre: np.ndarray, unit: float) -> Transform:
    plain = Transform.identity(len(centre))
    return replace(plain, centre=torch.from_numpy(centre.astype(float)), scale=plain.scale * unit)


def _working(arrays: Arrays, kind: str, transform: Transform) -> Parameters:
    parts = arrays.weights, arrays.means, arrays.roots
    weight, mean, root = (torch.from_numpy(np.array(part, float)).to(transform.centre.device) for part in parts)
    (k, d), root, mean = mean.shape, root * transform.scale[0], (mean - transform.centre) / transform.scale
    if kind in ("diag", "spherical") or d == 1:
        return Parameters(weight, mean, root.reshape(len(root), -1).pow(-2).expand(k, d).contiguous())
    root = root.expand(k, d, d)
    pivots = root.diagonal(dim1=1, dim2=2)
    return Parameters(weight, mean, pivots.pow(-2), root / pivots[:, None])


def _attributes(p: Parameters, kind: str, transform: Transform, dtype: np.dtype) -> Arrays:
    """The inverse of `_working`. Any axes are unit upper triangular."""
    k, d = p.mean.shape
    own = slice(1 if kind == "tied" else k)
    covariance = (p.variance * transform.scale.square())[own, : 1 if kind == "spherical" else d]
    root = covariance.rsqrt()
    if p.axes is not None:
        inverse = torch.linalg.solve_triangular(p.axes[own], identity(p.axes), upper=True)
        covariance, root = inverse.mT @ (inverse * covariance[:, :, None]), p.axes[own] * root[:, None]
        covariance = (covariance + covariance.mT) / 2
    shape = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}[kind]
    parts = p.weight, p.mean * transform.scale + transform.centre, covariance.reshape(shape), root.reshape(shape)
    return Arrays(*(part.numpy(force=True).astype(dtype, order="C") for part in parts))


def _layout(kind: str, k: int, d: int, device: torch.device) -> Layout:
    return Layout([ModelSpec(for_width(get_model(MODELS[kind]), d), k)], device)


def as_module(arrays: Arrays, kind: str) -> GaussianMixture:
    k, d = arrays.means.shape
    transform, layout = _transform(np.mean(arrays.means, 0), 1.0), _layout(kind, k, d, CPU)
    p = orthonormalise(layout, _working(arrays, kind, transform))
    return GaussianMixture.from_fit(layout.specs[0], p._replace(weight=p.weight / p.weight.sum()), transform)


def of_module(module: GaussianMixture, kind: str, dtype: np.dtype) -> Arrays:
    p = each(Tensor.detach, module.working_parameters())
    if p.axes is not None:
        axes, variance = triangular_axes(p.covariance())
        p = p._replace(variance=variance, axes=axes)
    return _attributes(p, kind, module.transform, dtype)


def scores(x: np.ndarray, arrays: Arrays, kind: str, reduce: Callable[[Tensor], Tensor]) -> np.ndarray:
    """`reduce` of the log joint densities (m, K), for each chunk of the rows."""
    device = best_device(len(x), len(arrays.weights) * density_cost(x.shape[1], kind in ("full", "tied")))
    transform = _transform(np.mean(arrays.means, 0), 1.0).to(device)
    dtype = torch.float32 if x.dtype == np.asarray(arrays.means).dtype == np.float32 else torch.float64
    scorer = Scorer(_working(arrays, kind, transform), dtype, len(x))
    chunks = (transform.apply(rows.to(device), dtype) for rows in as_tensor(x).split(scorer.rows))
    return torch.cat([reduce(scorer.complete(rows)).to(CPU) for rows in chunks]).numpy()


class Steps:
    """EM on one table. A step gives None where a component has emptied or collapsed."""

    def __init__(self, x: np.ndarray, kind: str, k: int, reg_covar: float) -> None:
        probe = x[:: max(len(x) // _PROBE_ROWS, 1)].astype(float)
        self.source = source = source_for(x, _transform(probe.mean(0), float(probe.var(0).mean() ** 0.5) or 1.0))
        self.kind, self.family, self.dtype = kind, Gaussian(float(reg_covar)), x.dtype
        self.layout = _layout(kind, k, source.d, source.device)
        [(_, self.shortcut)] = shortcuts(source, self.layout, np.ones(1, bool), self.layout.models[0].kind == "full")

    def of_groups(self, labels: np.ndarray) -> Arrays | None:
        """The parameters that fit a partition."""
        codes, layout = torch.from_numpy(labels).long()[None], self.layout
        return self._maximise(self.family.group_statistics(self.source, layout.specs, codes, layout.sizes.tolist()))

    def iterate(self, arrays: Arrays) -> tuple[float, Arrays] | None:
        """The mean log density under these parameters, and the next ones."""
        source, p = self.source, _working(arrays, self.kind, self.source.transform)
        [result] = e_step(source, self.family, [EStepInput(self.layout, p, source.dtype, shortcut=self.shortcut)])
        mean = (float(result.log_likelihood) + source.log_offset) / source.n
        found = self._maximise(result.statistics) if np.isfinite(mean) else None
        return found and (mean, found)

    def _maximise(self, s: Statistics) -> Arrays | None:
        if not s.n_k.min() > _EMPTY:
            return None
        source, never = self.source, Flooring(np.zeros(1, bool))
        step = self.family.step(source, FitBatch.start(self.layout, s), s, s.n_k / s.n_k.sum(), never)
        return None if step.degenerate[0] else _attributes(step.parameters, self.kind, source.transform, self.dtype)
