"""A fitted mixture in the form that EM takes, whether or not it has discrete columns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.fitted import as_mixture, parameters_of
from torchgmm.core.layout import Layout
from torchgmm.core.tensors import each
from torchgmm.data.devices import block_rows
from torchgmm.data.source import Source
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform, items_of
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.e_step import e_step
from torchgmm.em.loop import Settings, run_em
from torchgmm.families.base import Family
from torchgmm.families.discrete.family import LatentClasses, Profiles
from torchgmm.families.discrete.models import TRAIT
from torchgmm.families.discrete.product import AnyParameters, MixedParameters, table_family
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.scoring import Scorer
from torchgmm.mixing.base import Mixing
from torchgmm.mixing.covariates import WithCovariates
from torchgmm.mixing.noise import WithNoise
from torchgmm.nn import GaussianMixture
from torchgmm.nn.measures import Measures
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.nn.online import with_extra_axes
from torchgmm.search.variants import family_of

Mixture = GaussianMixture | MixedTypeMixture


def as_trainable(gmm: Any) -> Mixture:
    """A mixture itself, or the best one of a result."""
    if not isinstance(mixture := getattr(gmm, "best", gmm), MixedTypeMixture):
        return as_mixture(gmm)
    if mixture.model == TRAIT:
        raise ValueError(
            'The one-trait model has no clusters to resample. Use a fit with classes, such as result["LCA"].'
        )
    return mixture


def continuous_of(gmm: Mixture) -> GaussianMixture | None:
    return gmm.continuous if isinstance(gmm, MixedTypeMixture) else gmm


def joint_parameters(gmm: Mixture) -> AnyParameters:
    """As EM holds them, and so like a refit's: the weights leave out any share of noise."""
    if isinstance(gmm, MixedTypeMixture):
        if gmm.continuous is None:
            return Profiles(gmm.weight, gmm.log_probability)
        p = with_extra_axes(parameters_of(gmm.continuous), gmm.continuous.fit_spec)
        return MixedParameters.of(p, gmm.log_probability)
    p, noise = with_extra_axes(parameters_of(gmm), gmm.fit_spec), gmm.working_background()
    return p if noise is None else p._replace(weight=p.weight * (1 - noise.share.detach()))


def transform_of(gmm: Mixture) -> Transform:
    """To the coordinates of `joint_parameters`. Beside discrete columns, only the continuous part knows of logs."""
    if isinstance(gmm, MixedTypeMixture) and gmm.continuous is not None:
        return TypedTransform.of(gmm.continuous.transform, gmm.transform.items)
    return gmm.transform


def family_for(gmm: Mixture, reg_covar: float | None) -> Family:
    return table_family(family_of(gmm.fit_spec.model, reg_covar), gmm.transform)


def mixing_for(gmm: Mixture) -> Mixing:
    if isinstance(gmm, MixedTypeMixture) or (noise := gmm.working_background()) is None:
        return Mixing(gmm.equal_weights)
    return WithNoise(gmm.equal_weights, low=noise.low, high=noise.high)


def copies(gmm: Mixture, source: Source, mixing: Mixing, count: int) -> FitBatch:
    """A batch of fits that all have the mixture's parameters, and no statistics yet."""
    p = each(lambda field: field.to(source.device), joint_parameters(gmm))
    fit = FitBatch.start(Layout([gmm.fit_spec], source.device), None, p)
    if isinstance(mixing, WithCovariates) and gmm._regression:
        fit.mixing = mixing.slopes(p.weight, gmm._regression)
    return fit.select(np.zeros(count, int))


def refitted(source: Source, fits: FitBatch, settings: Settings) -> FitBatch:
    """EM from the parameters of `fits`."""
    layout, mixing = fits.layout, settings.mixing.at(source, fits)
    request = EStepInput(
        layout, fits.parameters, settings.dtype, hard=settings.hard, weights=fits.weights, mixing=mixing
    )
    [result] = e_step(source, settings.family, [request])
    fits = replace(fits, statistics=result.statistics).restarted()
    if result.unassigned is not None:
        fits.records["noise_odds"] = (result.unassigned / layout.total(result.statistics.n_k)).cpu().numpy()
    return run_em(source, fits, settings)


def scorer_of(source: Source, p: AnyParameters) -> tuple[Callable[[Tensor], Tensor], int]:
    """A function from rows (m, d) to their log joint densities (m, C) under `p`, and the m that suits it."""
    if isinstance(p, Parameters):
        scorer, identity = Scorer(p, torch.float64, source.n_rows), Transform.identity(p.mean.shape[1])
        own = Measures(p, None, identity.to(source.device), torch.float64, p.weight.new_zeros(()), lambda _: scorer)
        return own.logits, scorer.rows
    classes = LatentClasses(items_of(source))
    if isinstance(p, Profiles):
        size = block_rows(max(p.log_probability.shape), source.device)
        return lambda x: classes.log_prob(p, x) + p.weight.log(), size
    (measured, size), d = scorer_of(source, p.continuous), p.mean.shape[1]
    return lambda x: measured(x[:, :d]) + classes.log_prob(p.discrete, x), size
