"""The posterior mode when the groups are known."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchgmm.bayes import mode, starts
from torchgmm.bayes.prior import Prior
from torchgmm.bayes.results import at_start, joined, set_parameters
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.discrete.product import AnyParameters
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.labelled import labelled_start
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.mixing.base import Mixing
from torchgmm.search.options import Options
from torchgmm.search.variants import fit_variants

_TOLERANCE = 1e-9  # nats
_ALTERNATIONS = 50
_ROBUST_STEPS = 20  # of EM, in which far rows lose their hold on a start


def _mode(target: Target, spec: ModelSpec, start: AnyParameters) -> FitResult:
    result = at_start(target, spec, start)
    mode.find_modes(target, [result], Options(Gaussian(), tol=_TOLERANCE))
    if result.parameters is None:
        raise ValueError(f"Model {spec.model.name} has a singular covariance under {target.prior}. Raise its rate.")
    return result


def _means(target: Target, s: Statistics, covariance: Tensor) -> Tensor:
    """The groups' means at their mode, given one covariance (d, d)."""
    sd = target.prior.mean_sd * target.mean_scale.sqrt()
    values, vectors = torch.linalg.eigh(covariance / sd / sd[:, None])
    return ((s.mean / sd) @ vectors / (1 + values / s.n_k[:, None])) @ vectors.T * sd


def _shared_mode(target: Target, spec: ModelSpec, s: Statistics) -> Parameters:
    """The mode of EEE, alternating between the means and the covariance.

    Given the means, the covariance is that of a one-component fit, so one d × d matrix does the work of K.
    """
    single, within, mean = ModelSpec(spec.model, 1), s.scatter.sum(0), s.mean
    p: Any = None
    for _ in range(_ALTERNATIONS):
        gap = (s.mean - mean) * s.n_k.sqrt()[:, None]
        pooled = Statistics(s.n_k.sum()[None], torch.zeros_like(mean[:1]), (within + gap.T @ gap)[None])
        given = replace(target, statistics=pooled)
        if p is None:
            [(_, p)] = starts.from_statistics(given, FitBatch.start(Layout([single], mean.device), pooled), steps=1)
        p = _mode(given, single, p).parameters
        before, mean = mean, _means(target, s, p.covariance()[0])
        if s.n_k @ ((mean - before) @ p.axes[0]).square().div_(p.variance).sum(1) / 2 < _TOLERANCE:
            break
    weight = torch.ones_like(s.n_k) if target.equal_weights else s.n_k + target.prior.concentration
    return Parameters(weight / weight.sum(), mean, p.variance.expand(spec.k, -1), p.axes.expand(spec.k, -1, -1))


def _labelled_mode(target: Target, codes: Tensor, spec: ModelSpec) -> FitResult:
    source, model = target.source, spec.model
    start = labelled_start(source, codes, spec)
    if (robust := model.student or model.noise) or source.has_missing:  # the statistics change with the parameters
        target = replace(target, labels=codes.to(source.device))
    else:
        target = replace(target, statistics=start.statistics)
    if model.covariance != "EEE" or target.statistics is None:
        [(_, p)] = starts.from_statistics(target, start, _ROBUST_STEPS if robust else 1)
        return _mode(target, spec, p)
    result = at_start(target, spec, _shared_mode(target, spec, start.statistics))
    if model.log:  # whose columns are chosen by the likelihood
        set_parameters(target, [result], *joined(target, [result]))
    return result


def fit_labelled_mode(
    source: Source, codes: Tensor, spec: ModelSpec, prior: Prior, equal_weights: bool, reg_covar: float | None = None
) -> FitResult:
    """`codes` has each row's group, from 0 to K - 1. Under +noise a row is in that group or else noise."""

    def fit(rows: Source, specs: Sequence[ModelSpec], options: Options) -> list[FitResult]:
        target = replace(Target.of(rows, prior, specs, options.mixing), reg_covar=reg_covar)
        return [_labelled_mode(target, codes, own) for own in specs]

    options = Options(Gaussian(reg_covar), mixing=Mixing(equal_weights))
    with torch.inference_mode(False), torch.enable_grad():
        return fit_variants(source, [Gaussian().canonical(spec)], options, fit)[0]
