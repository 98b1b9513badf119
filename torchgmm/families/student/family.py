"""Student's t components as a `Family`. They have the Gaussian's 14 M-steps, and one ν for each fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.accumulator import Accumulator, EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.families.base import Flooring, Step
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.student import accumulators
from torchgmm.families.student.density import FIRST_DOF, LEAST_DOF, MOST_DOF, log_kernel

_NO_STEP = 1e-6  # in 1/ν; too short to lower a likelihood by more than its rounding


def _with_first_dof(s: Statistics) -> Statistics:
    return s._replace(inverse_dof=torch.full_like(s.n_k, 1 / FIRST_DOF))


def _next_dof(s: Statistics) -> Tensor:
    assert s.inverse_dof is not None
    return s.inverse_dof.clamp(1 / MOST_DOF, 1 / LEAST_DOF).reciprocal_()


@dataclass(frozen=True)
class StudentT(Gaussian):
    """Each iteration moves the locations and scale matrices by EM, and ν by a step on the likelihood itself."""

    gradient: bool = False  # whether an E-step gives `GradientSums`, from which EM cannot step

    def log_prob(self, parameters: Parameters, x: Tensor) -> Tensor:
        assert parameters.dof is not None
        peak = reference.log_normaliser(parameters._replace(weight=torch.ones_like(parameters.weight)))
        return peak + log_kernel(parameters.dof, x.shape[1], reference.squared_distances(parameters, x))

    def accumulate(self, x: Tensor, responsibilities: Tensor) -> Statistics:
        """For a start: with no parameters yet, every row has weight 1."""
        return _with_first_dof(super().accumulate(x, responsibilities))

    def m_step(self, layout: Layout, statistics: Statistics, weight: Tensor, previous: Parameters | None) -> Parameters:
        return super().m_step(layout, statistics, weight, previous)._replace(dof=_next_dof(statistics))

    def split(self, source: Source, statistics: Statistics, direction: Tensor) -> tuple[Statistics, Statistics]:
        first, second = super().split(source, statistics, direction)
        return first._replace(inverse_dof=statistics.inverse_dof), second._replace(inverse_dof=statistics.inverse_dof)

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        return super().merge(first, second)._replace(inverse_dof=first.inverse_dof)

    def new_components(self, like: Statistics, seeds: Tensor) -> Statistics:
        return super().new_components(like, seeds)._replace(inverse_dof=like.inverse_dof)

    def group_statistics(self, source: Source, specs: Sequence[ModelSpec], labels: Tensor, ks: list[int]) -> Statistics:
        return _with_first_dof(super().group_statistics(source, specs, labels, ks))

    def _accumulator(self, source: Source, request: EStepInput, route: Route) -> Accumulator:
        return accumulators.accumulator(source, request, route, self.gradient)

    def step(self, source: Source, fits: FitBatch, statistics: Statistics, weight: Tensor, flooring: Flooring) -> Step:
        step, dof = super().step(source, fits, statistics, weight, flooring), _next_dof(statistics)
        step = step._replace(parameters=step.parameters._replace(dof=dof))
        if fits.parameters is None:
            return step
        moved = (1 / dof - 1 / fits.parameters.dof).abs() > _NO_STEP
        return step._replace(tentative=fits.layout.any(moved.cpu().numpy()))

    def shortened(self, fits: FitBatch, overshot: np.ndarray) -> Statistics:
        s, kept = fits.statistics, fits.layout.tensor(np.where(overshot, 0.25, 1.0)[fits.layout.owner])
        return s._replace(inverse_dof=fits.parameters.dof.reciprocal().lerp(s.inverse_dof, kept))
