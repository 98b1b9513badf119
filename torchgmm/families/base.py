"""What EM and the search need to know about a mixture's components. docs/architecture.md shows how to add a family."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.models import Model, ModelSpec
from torchgmm.core.tensors import along_components, each
from torchgmm.data.source import Source
from torchgmm.em.accumulator import Accumulator, EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.tiles import Tile, tile_cells

NEW_COMPONENT_ROWS = 4.0  # the weight with which a component starts at a seed row


class Share(NamedTuple):
    """An accumulator, and the places of its fits in their batch; None for all of them."""

    accumulator: Accumulator
    fits: np.ndarray | None = None


class SubBatch(NamedTuple):
    """Fits that take their steps together."""

    places: np.ndarray  # in the whole batch
    fits: FitBatch
    shortcut: Any = None  # a cheaper E-step, whose statistics are of no use for starting other fits
    steady: bool = True  # whether statistics mean the same from step to step, so that momentum can extend them


class Step(NamedTuple):
    """The outcome of an M-step."""

    parameters: Any
    degenerate: np.ndarray  # (F,) fits whose parameters must not be used
    floored: np.ndarray  # (F,) fits that this step regularised, so that their likelihood may fall
    tentative: np.ndarray | bool = False  # (F,) fits whose step may have gone too far, and is then taken back
    postponed: np.ndarray | bool = False  # (F,) degenerate fits that have been given floors for their next step


class Flooring(NamedTuple):
    """What an M-step may do about degenerate components."""

    fits: np.ndarray  # (F,) those that may be given floors
    share: float = 1.0  # of the usual floor
    postpone: bool = False  # whether a fit may lose this step, so that the whole batch need not repeat it


class Family(ABC):
    """A distribution for the components of a mixture.

    Parameters and statistics are named tuples of float64 tensors, whose first axis runs over the C components of a
    whole batch of fits. Parameters have a field `weight` (C,), and statistics a field `n_k` (C,), the summed
    responsibilities. Nothing outside the family reads their other fields.

    A new family needs only the abstract methods. The others have defaults that work for additive statistics.
    """

    takes_missing_cells = False  # whether `log_prob` and `accumulate` leave NaN cells out

    @property
    def name(self) -> str:
        """As in `result.table`."""
        return type(self).__name__

    def describe(self) -> str:
        """A few words for the summary."""
        return f"{self.name} components"

    # The distribution

    @abstractmethod
    def n_parameters(self, spec: ModelSpec, d: int) -> int:
        """The free parameters of all `spec.k` components on d columns, without the mixing weights."""

    @abstractmethod
    def log_prob(self, parameters: Any, x: Tensor) -> Tensor:
        """(m, C) each component's log density at the rows x (m, d), without its weight."""

    @abstractmethod
    def accumulate(self, x: Tensor, responsibilities: Tensor) -> Any:
        """The statistics of the rows x (m, d), under responsibilities (C, m) that include the rows' weights."""

    @abstractmethod
    def m_step(self, layout: Layout, statistics: Any, weight: Tensor, previous: Any) -> Any:
        """Parameters with these mixing weights, no less likely than the `previous` ones, which are None at first."""

    @abstractmethod
    def split(self, source: Source, statistics: Any, direction: Tensor) -> tuple[Any, Any]:
        """Each component's two halves. `direction` (C,) picks among the ways to cut it: 0 is the most promising."""

    @abstractmethod
    def sample(self, parameters: Any, components: Tensor, seed: int | None) -> Tensor:
        """(m, d) a row from each of the listed components."""

    def merge(self, first: Any, second: Any) -> Any:
        """The statistics of both sets of rows together."""
        return each(torch.add, first, second)

    # The E-step

    def accumulators(self, source: Source, request: EStepInput) -> list[Share]:
        """Share out a batch's fits among ways to do their E-step."""
        return [Share(_PlainAccumulator(self, source, request))]

    def chunks(self, source: Source, accumulators: Sequence[Any]) -> Iterator[Any]:
        """All rows, in the form that those accumulators take."""
        components = max(len(accumulator.request.layout.owner) for accumulator in accumulators)
        return (Tile(*chunk) for chunk in source.chunks(_chunk_rows(source, components), torch.float64))

    def likeliest_density(self, source: Source, parameters: Any) -> Iterator[tuple[Tile, Tensor]]:
        """Each chunk of rows, and their largest log joint density under one fit."""
        for chunk in source.chunks(_chunk_rows(source, len(parameters.weight)), torch.float64):
            yield Tile(*chunk), (self.log_prob(parameters, chunk.x) + parameters.weight.log()).amax(1)

    # The EM loop

    def batches(self, specs: Sequence[ModelSpec]) -> list[list[ModelSpec]]:
        """The specs in groups whose statistics have one shape."""
        return [list(specs)]

    def sub_batches(self, source: Source, fits: FitBatch) -> list[SubBatch]:
        """Each is sorted by K, which makes the softmax quickest."""
        places = fits.layout.sizes.argsort(kind="stable")
        return [SubBatch(places, fits.select(places))]

    def restored(self, part: FitBatch, whole: FitBatch) -> FitBatch:
        """The fits of a sub-batch, in the shapes of the batch that they came from."""
        return part

    def step(self, source: Source, fits: FitBatch, statistics: Any, weight: Tensor, flooring: Flooring) -> Step:
        """`m_step`, and what became of each fit. A family that floors keeps its floors in `fits.floors`."""
        none = np.zeros(len(fits), bool)
        return Step(self.m_step(fits.layout, statistics, weight, fits.parameters), none, none)

    def shortened(self, fits: FitBatch, overshot: np.ndarray) -> Any:
        """The statistics of `fits`, such that those whose tentative step `overshot` (F,) next take a shorter one."""
        return fits.statistics

    def finished(self, layout: Layout, parameters: Any) -> Any:
        """The same distributions, in the form that users see."""
        return parameters

    def floor_reason(self, source: Source, floors: Any) -> str:
        """Why one fit is regularised, as a clause for the summary; empty if it is not. `floors` may be None."""
        return ""

    # The search

    def canonical(self, spec: ModelSpec) -> ModelSpec:
        """The one name under which to fit specs that are the same model."""
        return spec

    def group_statistics(self, source: Source, specs: Sequence[ModelSpec], labels: Tensor, ks: list[int]) -> Any:
        """The statistics from which `specs` can start, of the groups of each partition in `labels` (len(ks), rows)."""
        first = labels.new_tensor(np.cumsum([0, *ks[:-1]]))[:, None]
        total: Any = None
        for x, weight, start in source.chunks(_chunk_rows(source, sum(ks)), torch.float64):
            own = (labels[:, start : start + len(x)] + first).to(x.device)
            members = x.new_zeros(sum(ks), len(x)).scatter_(0, own, 1.0)
            part = self.accumulate(x, members if weight is None else members * weight)
            total = part if total is None else self.merge(total, part)
        return each(source.total, total)

    def new_components(self, like: Any, seeds: Tensor) -> Any:
        """The statistics of a few rows around each of the `seeds` (C, d), spread like the components in `like`."""
        share = 1 / like.n_k  # one ordinary row keeps a new component from being a spike
        ordinary = each(lambda field: field * along_components(share, field), like)
        return self.merge(ordinary, self.accumulate(seeds, (NEW_COMPONENT_ROWS - 1) * torch.ones_like(share).diag()))

    def distances(self, fits: FitBatch, partners: Tensor) -> Tensor:
        """(C, P) how unlike each component is to its listed `partners` (C, P). The nearest are merged first."""
        statistics = fits.statistics
        means = torch.cat([field.reshape(len(field), -1) for field in statistics], 1) / statistics.n_k[:, None]
        return (means[partners] - means[:, None]).square().sum(2)

    def widths(self, source: Source, statistics: Any) -> Tensor:
        """(C,) how much each component would gain from a split, to choose the one that refills an empty component."""
        return statistics.n_k

    def handicaps(self, source: Source, fits: FitBatch, final: bool = True) -> np.ndarray:
        """(F,) nats that degenerate components cost each fit beside others. Unless `final`, a quick estimate."""
        return np.zeros(len(fits))


@dataclass(frozen=True, eq=False)
class OwnModel(Model):
    """The one model of a family that is not in the table of covariance models."""

    family: Family

    @classmethod
    def of(cls, family: Family) -> "OwnModel":
        return cls(family.name, "V", "V", "I", family)  # like VVI: a few numbers for each column and component

    def n_parameters(self, spec: ModelSpec, d: int) -> int:
        return self.family.n_parameters(spec, d)

    def describe(self) -> str:
        return self.family.describe()

    def __eq__(self, other: object) -> bool:
        """By name, since ranks send each other copies."""
        return isinstance(other, OwnModel) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, tuple[Any]]:
        return OwnModel.of, (self.family,)


def _chunk_rows(source: Source, components: int) -> int:
    return max(tile_cells(source.device) // max(components, source.d), 256)


class _PlainAccumulator(Accumulator):
    """The E-step as it is defined, in float64."""

    def __init__(self, family: Family, source: Source, request: EStepInput) -> None:
        super().__init__(source, request)
        self.family, self.statistics, self.has_missing = family, None, source.has_missing

    def add(self, chunk: Tile) -> None:
        family, parameters = self.family, self.request.parameters
        softmax = self.workspace.softmax(self.request.layout, chunk.x)
        torch.div((family.log_prob(parameters, chunk.x) + parameters.weight.log()).T, math.log(2), out=softmax.joint)
        self._assign(softmax, chunk, chunk.columns, chunk.x.isnan() if self.has_missing else None)
        if self.request.statistics:
            part = family.accumulate(chunk.x, softmax.joint)
            self.statistics = part if self.statistics is None else family.merge(self.statistics, part)

    def finish(self, source: Source) -> tuple[Tensor, Any]:
        if self.request.statistics and self.statistics is None:  # this rank has no rows
            nothing = source.variance.new_zeros(0, source.d)
            self.statistics = self.family.accumulate(nothing, nothing.new_zeros(len(self.request.layout.owner), 0))
        return source.total(self.logs), None if self.statistics is None else each(source.total, self.statistics)
