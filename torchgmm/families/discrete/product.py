"""Items beside continuous columns. The two are independent within a cluster, so each keeps its own M-step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import along_components
from torchgmm.data.devices import block_rows
from torchgmm.data.source import Chunk, Source
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform, continuous_part, typed
from torchgmm.em.accumulator import Accumulator, EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.tiles import Tile
from torchgmm.families.base import Family, Flooring, Share, Step, SubBatch
from torchgmm.families.discrete import censoring, splits
from torchgmm.families.discrete.e_step import ItemChunk, ItemFactor, item_chunks
from torchgmm.families.discrete.family import Counts, LatentClasses, Profiles
from torchgmm.families.discrete.models import ItemModel, plain_layout, plain_spec
from torchgmm.families.gaussian import scoring
from torchgmm.families.gaussian.degeneracy import column_variance
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.missing.accumulators import beside_wild_rows
from torchgmm.families.gaussian.missing.rows import SortedRows
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes.accumulators import row_dtype
from torchgmm.families.student.accumulators import GradientSums


class MixedParameters(NamedTuple):
    """The fields of the Gaussian `Parameters`, and the items'."""

    weight: Tensor
    mean: Tensor
    variance: Tensor
    axes: Tensor | None
    noise: Tensor | None
    dof: Tensor | None
    log_probability: Tensor

    @classmethod
    def of(cls, p: Parameters, log_probability: Tensor) -> "MixedParameters":
        return cls(**p._asdict(), log_probability=log_probability)

    @property
    def continuous(self) -> Parameters:
        return Parameters(*self[:-1])

    @property
    def discrete(self) -> Profiles:
        return Profiles(self.weight, self.log_probability)


class MixedStatistics(NamedTuple):
    """The fields of the Gaussian `Statistics`, and the items'."""

    n_k: Tensor
    mean: Tensor
    scatter: Tensor
    trace: Tensor | None
    inverse_dof: Tensor | None
    counts: Tensor

    @classmethod
    def of(cls, s: Statistics, counts: Tensor) -> "MixedStatistics":
        return cls(**s._asdict(), counts=counts)

    @property
    def continuous(self) -> Statistics:
        return Statistics(*self[:-1])

    @property
    def discrete(self) -> Counts:
        return Counts(self.n_k, self.counts)


class MixedGradientSums(NamedTuple):
    """The fields of the t family's `GradientSums`, and the items'."""

    n_k: Tensor
    mean: Tensor
    scatter: Tensor
    weighted_n: Tensor
    dof_slope: Tensor
    counts: Tensor


AnyParameters = Parameters | Profiles | MixedParameters


def parts_of(p: AnyParameters) -> tuple[Parameters, Tensor | None]:
    """The continuous columns' parameters, on no columns if there are none, and any items' log probabilities."""
    if isinstance(p, Profiles):
        nothing = p.weight.new_zeros(len(p.weight), 0)
        return Parameters(p.weight, nothing, nothing), p.log_probability
    return (p.continuous, p.log_probability) if isinstance(p, MixedParameters) else (p, None)


def from_parts(p: Parameters, log_probability: Tensor | None) -> AnyParameters:
    """The inverse of `parts_of`: as the table's family holds them."""
    if log_probability is None:
        return p
    return MixedParameters.of(p, log_probability) if p.mean.shape[1] else Profiles(p.weight, log_probability)


def table_family(continuous: Gaussian, transform: Transform) -> Family:
    """The family of a table whose continuous columns, if it has any, follow `continuous`."""
    if not isinstance(transform, TypedTransform):
        return continuous
    classes = LatentClasses(transform.items)
    return Product(continuous, classes) if len(transform.columns) else classes


def _continuous(fits: FitBatch) -> FitBatch:
    p, layout = fits.parameters and fits.parameters.continuous, fits.layout.derived(plain_layout)
    return replace(fits, layout=layout, statistics=fits.statistics.continuous, parameters=p)


def _discrete(fits: FitBatch) -> FitBatch:
    return replace(fits, statistics=fits.statistics.discrete, parameters=fits.parameters and fits.parameters.discrete)


def _with_continuous(fits: FitBatch, part: FitBatch) -> FitBatch:
    """`fits`, with the continuous columns' statistics and parameters in the shapes that `part` has."""
    p = fits.parameters and MixedParameters.of(part.parameters, fits.parameters.log_probability)
    return replace(fits, statistics=MixedStatistics.of(part.statistics, fits.statistics.counts), parameters=p)


class _Both(Accumulator):
    """A Gaussian accumulator, to whose tiles the items add their log probabilities."""

    def __init__(self, source: Source, inner: Any, log_probability: Tensor) -> None:
        super().__init__(source, inner.request)
        self.inner = inner
        self.items = inner.factor = ItemFactor(
            log_probability, torch.zeros_like(log_probability[:, 0]), inner.request.dtype
        )

    def add(self, chunk: ItemChunk) -> None:
        self.items.chunk = chunk
        self.inner.add(chunk.rows)

    def finish(self, source: Source) -> tuple[Tensor, Any]:
        logs, s = self.inner.finish(continuous_part(source))
        if s is None:
            return logs, None
        counts = self.items.finish(source, self.request.layout, logs)[1]
        if isinstance(s, GradientSums):
            return logs, MixedGradientSums(*s, counts)
        s = censoring.with_tail_moments(typed(source), self.request.parameters, s, counts)
        return logs, MixedStatistics.of(s, counts)


@dataclass(frozen=True)
class Product(Family):
    continuous: Gaussian
    discrete: LatentClasses
    takes_missing_cells = True

    def _measured(self, x: Tensor) -> Tensor:
        return x[:, : -len(self.discrete.items)]

    def n_parameters(self, spec: ModelSpec, d: int) -> int:
        return spec.model.n_parameters(spec, d)

    def log_prob(self, parameters: MixedParameters, x: Tensor) -> Tensor:
        measured = self.continuous.log_prob(parameters.continuous, self._measured(x))
        return measured + self.discrete.log_prob(parameters.discrete, x)

    def accumulate(self, x: Tensor, responsibilities: Tensor) -> MixedStatistics:
        measured = self.continuous.accumulate(self._measured(x), responsibilities)
        return MixedStatistics.of(measured, self.discrete.accumulate(x, responsibilities).counts)

    def m_step(self, layout: Layout, statistics: MixedStatistics, weight: Tensor, previous: Any) -> MixedParameters:
        plain = layout.derived(plain_layout)
        p = self.continuous.m_step(plain, statistics.continuous, weight, previous and previous.continuous)
        profiles = self.discrete.m_step(layout, statistics.discrete, weight, previous and previous.discrete)
        return MixedParameters.of(p, profiles.log_probability)

    def split(self, source: Source, statistics: MixedStatistics, direction: Tensor) -> tuple[Any, Any]:
        """The items are cut along the leading axis of all columns, and the Gaussian's halves are matched to that."""
        part, s, x = continuous_part(source), statistics.continuous, splits.probe_of(source).measured
        precision = 1 / (column_variance(s) + 1e-3 * part.variance)
        affinity = (s.mean * precision) @ x.T - (precision - 1 / part.variance) @ x.square().T / 2
        side = splits.sides(source, s.n_k, statistics.counts, direction, affinity)
        first, second = self.continuous.split(part, s, direction)
        offset = side @ x - side.sum(1, keepdim=True) * s.mean
        agree = (offset * (first.mean - second.mean) * precision).sum(1) >= 0
        counts = splits.halved_counts(source, statistics.counts, side.where(along_components(agree, side), -side))
        return MixedStatistics.of(first, counts[0]), MixedStatistics.of(second, counts[1])

    def sample(self, parameters: MixedParameters, components: Tensor, seed: int | None) -> Tensor:
        measured = self.continuous.sample(parameters.continuous, components, seed)
        codes = self.discrete.sample(parameters.discrete, components, None if seed is None else seed + 1)
        return torch.cat([measured, codes], 1)

    def merge(self, first: MixedStatistics, second: MixedStatistics) -> MixedStatistics:
        merged = self.continuous.merge(first.continuous, second.continuous)
        return MixedStatistics.of(merged, first.counts + second.counts)

    def accumulators(self, source: Source, request: EStepInput) -> list[Share]:
        layout, p = request.layout, request.parameters
        plain = request._replace(layout=layout.derived(plain_layout), parameters=p.continuous)

        def own(fits: np.ndarray | None) -> Tensor:
            return p.log_probability if fits is None else p.log_probability[layout.tensor(layout.members(fits))]

        shares = self.continuous.accumulators(continuous_part(source), plain)
        return [Share(_Both(source, inner, own(fits)), fits) for inner, fits in shares]

    def chunks(self, source: Source, accumulators: Sequence[Any]) -> Iterator[ItemChunk]:
        inner, part = [accumulator.inner for accumulator in accumulators], continuous_part(source)
        bulk = beside_wild_rows(part)

        def prepared(chunk: Chunk) -> Tile | SortedRows:
            chunk = chunk._replace(x=self._measured(chunk.x).contiguous())
            if part.has_missing or bulk:
                return SortedRows(chunk, empty_rows_count=True, bulk=bulk)
            tile = Tile(*chunk)
            tile.kept = tile.size == source.local_rows
            return tile

        dtype = torch.float64 if bulk else row_dtype(inner)
        return item_chunks(source, dtype, max(accumulator.width for accumulator in inner), prepared)

    def likeliest_density(self, source: Source, parameters: MixedParameters) -> Iterator[tuple[Tile, Tensor]]:
        for chunk in source.chunks(block_rows(parameters.log_probability.shape[1], source.device), torch.float64):
            measured = scoring.log_joint(parameters.continuous, self._measured(chunk.x).contiguous())
            yield Tile(*chunk), (measured + self.discrete.log_prob(parameters.discrete, chunk.x)).amax(1)

    def batches(self, specs: Sequence[ModelSpec]) -> list[list[ModelSpec]]:
        return self.continuous.batches(specs)

    def sub_batches(self, source: Source, fits: FitBatch) -> list[SubBatch]:
        parts = self.continuous.sub_batches(continuous_part(source), _continuous(fits))
        return [part._replace(fits=_with_continuous(fits.select(part.places), part.fits)) for part in parts]

    def restored(self, part: FitBatch, whole: FitBatch) -> FitBatch:
        return _with_continuous(part, self.continuous.restored(_continuous(part), _continuous(whole)))

    def step(self, source: Source, fits: FitBatch, statistics: Any, weight: Tensor, flooring: Flooring) -> Step:
        measured = _continuous(fits)
        step = self.continuous.step(continuous_part(source), measured, statistics.continuous, weight, flooring)
        fits.floors = measured.floors
        profiles = self.discrete.step(source, _discrete(fits), statistics.discrete, weight, flooring).parameters
        log_probability = censoring.with_tails(typed(source), step.parameters, profiles.log_probability)
        return step._replace(parameters=MixedParameters.of(step.parameters, log_probability))

    def shortened(self, fits: FitBatch, overshot: np.ndarray) -> MixedStatistics:
        return MixedStatistics.of(self.continuous.shortened(_continuous(fits), overshot), fits.statistics.counts)

    def finished(self, layout: Layout, parameters: MixedParameters) -> MixedParameters:
        p = self.continuous.finished(layout.derived(plain_layout), parameters.continuous)
        return MixedParameters.of(p, parameters.log_probability)

    def floor_reason(self, source: Source, floors: Any) -> str:
        return self.continuous.floor_reason(continuous_part(source), floors)

    def canonical(self, spec: ModelSpec) -> ModelSpec:
        assert isinstance(spec.model, ItemModel)
        return spec._replace(model=ItemModel.of(spec.model.table, self.continuous.canonical(plain_spec(spec)).model))

    def group_statistics(self, source: Source, specs: Sequence[ModelSpec], labels: Tensor, ks: list[int]) -> Any:
        s = self.continuous.group_statistics(continuous_part(source), list(map(plain_spec, specs)), labels, ks)
        return MixedStatistics.of(s, self.discrete.group_statistics(source, specs, labels, ks).counts)

    def new_components(self, like: MixedStatistics, seeds: Tensor) -> MixedStatistics:
        s = self.continuous.new_components(like.continuous, self._measured(seeds))
        n_k, counts = self.discrete.new_components(like.discrete, seeds)
        return MixedStatistics.of(s, counts * (s.n_k / n_k)[:, None])

    def distances(self, fits: FitBatch, partners: Tensor) -> Tensor:
        return self.continuous.distances(_continuous(fits), partners) + self.discrete.distances(fits, partners)

    def widths(self, source: Source, statistics: MixedStatistics) -> Tensor:
        return self.continuous.widths(continuous_part(source), statistics.continuous) + statistics.n_k

    def handicaps(self, source: Source, fits: FitBatch, final: bool = True) -> np.ndarray:
        return self.continuous.handicaps(continuous_part(source), _continuous(fits), final)
