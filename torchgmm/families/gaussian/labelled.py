"""The fit when the groups are known: the exact MLE wherever it exists."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import Model, ModelSpec, for_width
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, shared_starts
from torchgmm.em.loop import Settings, run_em
from torchgmm.families.base import Flooring
from torchgmm.families.gaussian.dims import Dims, dims_of_partition
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.m_step import orthonormalise
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.mixing.base import Mixing


def labelled_fit(source: Source, codes: Tensor, model: Model, dims: Dims) -> ModelSpec:
    model, k = for_width(model, source.d), int(codes.max()) + 1
    return ModelSpec(model, k, dims_of_partition(source, codes, model, k, dims))


def labelled_start(source: Source, codes: Tensor, fit: ModelSpec) -> FitBatch:
    fits = shared_starts([fit], Gaussian().group_statistics(source, [fit], codes[None], [fit.k]), [fit.k])
    source.check_order()
    if not (fits.statistics.n_k > 0).all():
        raise ValueError("A group has no rows with positive weight. Drop its label, or give its rows weight.")
    return fits


@torch.inference_mode()
def fit_labelled(
    source: Source, codes: Tensor, fit: ModelSpec, equal_weights: bool = False, reg_covar: float | None = None
) -> Parameters:
    fits = labelled_start(source, codes, fit)
    fits.labels = codes[None]
    # These have no closed form, and rounds of the M-step are cheaper than E-steps.
    iterative = fit.model.covariance in ("VEI", "VEE", "EVE", "VVE", "VEV")
    family, mixing = Gaussian(reg_covar, rounds=10 if iterative else 1), Mixing(equal_weights)
    if iterative or fit.model.kind == "subspace" or source.has_missing:
        fits = run_em(source, fits, Settings(family, 1e-11, mixing, floor_share=float(reg_covar != 0)))
        usable = fits.usable[0]
    else:
        weight = mixing.m_step(fits.layout, fits.statistics.n_k, fits)
        step = family.step(source, fits, fits.statistics, weight, Flooring(np.array([reg_covar != 0])))
        fits.parameters, usable = step.parameters, not step.degenerate[0]
    if not usable or fits.parameters is None:
        raise ValueError(
            f"Model {fit.model.name} has a singular covariance for these labels: the smallest group has "
            f"{int(codes.bincount().min())} rows for {source.d} columns, or a column is constant within a group. "
            'Use a model with fewer parameters (EEE, VVI, a subspace model), reduce=, or reg_covar="auto".'
        )
    return orthonormalise(fits.layout, fits.parameters)
