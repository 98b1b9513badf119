"""Gaussian components as a `Family`. The methods only say where each job is done."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec, get_model
from torchgmm.data.source import Source
from torchgmm.data.wild import bulk_of
from torchgmm.em.accumulator import Accumulator, EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.tiles import Tile
from torchgmm.families.base import Family, Flooring, Share, Step, SubBatch
from torchgmm.families.gaussian import floors, handicaps, moves, reference, sampling, starts, sub_batches
from torchgmm.families.gaussian.floored_step import floored_step
from torchgmm.families.gaussian.m_step import m_step, orthonormalise
from torchgmm.families.gaussian.missing import accumulators as missing
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes import accumulators as complete
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.scoring import Scorer


@dataclass(frozen=True)
class Gaussian(Family):
    """Each fit's covariance model is in its `ModelSpec`, so one batch holds all 14."""

    reg_covar: float | None = None  # added to every variance, in the data's units; None floors tied values instead
    rounds: int = 1  # of conditional maximisation in each M-step
    takes_missing_cells = True

    def n_parameters(self, spec: ModelSpec, d: int) -> int:
        return spec.model.n_parameters(spec, d)

    def log_prob(self, parameters: Parameters, x: Tensor) -> Tensor:
        return reference.log_joint(parameters._replace(weight=torch.ones_like(parameters.weight)), x)

    def accumulate(self, x: Tensor, responsibilities: Tensor) -> Statistics:
        return reference.statistics(x, responsibilities)

    def m_step(self, layout: Layout, statistics: Statistics, weight: Tensor, previous: Parameters | None) -> Parameters:
        return m_step(layout, statistics, weight, previous)

    def split(self, source: Source, statistics: Statistics, direction: Tensor) -> tuple[Statistics, Statistics]:
        return moves.halves(statistics, direction, source.variance.sqrt())

    def sample(self, parameters: Parameters, components: Tensor, seed: int | None) -> Tensor:
        return sampling.draw_rows(parameters, components, sampling.uniform_source(components.device, seed))

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        return moves.merged(first, second)

    def accumulators(self, source: Source, request: EStepInput) -> list[Share]:
        layout, p, bulk = request.layout, request.parameters, bulk_of(source)
        spread = source.variance if bulk is None else bulk.mean_square
        if missing.is_irregular(source):
            routes = missing.choose(source, request, spread)
        else:
            loss, allowed = choice.cancellation(layout, p, spread), choice.allowed_cancellation(source, request)
            routes = choice.choose(layout, p, request.dtype, loss, allowed, request.statistics, request.shortcut)
        make = self._accumulator
        return [
            Share(make(source, (request if fits is None else request.select(fits))._replace(dtype=dtype), route), fits)
            for route, dtype, fits in routes
        ]

    def _accumulator(self, source: Source, request: EStepInput, route: choice.Route) -> Accumulator:
        return (missing.IrregularRows if missing.is_irregular(source) else complete.CompleteRows)(
            source, request, route
        )

    def chunks(self, source: Source, accumulators: Sequence[Any]) -> Iterator[Any]:
        return (missing.chunks_for if missing.is_irregular(source) else complete.tiles_for)(source, accumulators)

    def likeliest_density(self, source: Source, parameters: Parameters) -> Iterator[tuple[Tile, Tensor]]:
        scorer = Scorer(parameters, source.dtype, source.local_rows)
        return ((Tile(*chunk), scorer(chunk.x).amax(1)) for chunk in source.chunks(scorer.rows, source.dtype))

    def batches(self, specs: Sequence[ModelSpec]) -> list[list[ModelSpec]]:
        groups = ([spec for spec in specs if (spec.model.kind == "subspace") == subspace] for subspace in (False, True))
        return [group for group in groups if group]

    def sub_batches(self, source: Source, fits: FitBatch) -> list[SubBatch]:
        return sub_batches.sub_batches(source, fits)

    def restored(self, part: FitBatch, whole: FitBatch) -> FitBatch:
        return sub_batches.with_matrices(part) if whole.statistics.scatter.ndim == 3 else part

    def step(self, source: Source, fits: FitBatch, statistics: Statistics, weight: Tensor, flooring: Flooring) -> Step:
        return floored_step(source, fits, statistics, weight, flooring, self.reg_covar, self.rounds)

    def finished(self, layout: Layout, parameters: Parameters) -> Parameters:
        return orthonormalise(layout, parameters)

    def floor_reason(self, source: Source, floors_of_fit: floors.Floors | None) -> str:
        if floors_of_fit is not None:
            return floors.floor_reasons(source, floors_of_fit)
        return f"reg_covar adds {self.reg_covar:g} to every variance" if self.reg_covar else ""

    def canonical(self, spec: ModelSpec) -> ModelSpec:
        """With one component nothing can vary, so most models are the same one."""
        if spec.k > 1 or spec.model.kind == "subspace":
            return spec
        return ModelSpec(get_model(spec.model.name.replace("V", "E")), 1)

    def group_statistics(self, source: Source, specs: Sequence[ModelSpec], labels: Tensor, ks: list[int]) -> Statistics:
        full = any(spec.model.kind == "full" for spec in specs)
        return starts.partition_statistics(source, labels, ks, full, starts.subspace_width(specs, source.d))

    def new_components(self, like: Statistics, seeds: Tensor) -> Statistics:
        return moves.new_components(like, seeds)

    def distances(self, fits: FitBatch, partners: Tensor) -> Tensor:
        return reference.squared_distances(fits.parameters, fits.parameters.mean[partners]).T

    def widths(self, source: Source, statistics: Statistics) -> Tensor:
        return moves.widths(statistics, source.variance)

    def handicaps(self, source: Source, fits: FitBatch, final: bool = True) -> np.ndarray:
        found = handicaps.component_handicaps(source, fits, spikes=final)
        return found + handicaps.tie_handicaps(source, fits) if final and self.reg_covar is not None else found
