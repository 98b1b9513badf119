"""Latent classes as a `Family`: nominal and ordinal items that are independent within each class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec
from torchgmm.data.items import Items
from torchgmm.data.source import Chunk, Source
from torchgmm.em.accumulator import Accumulator, EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.base import NEW_COMPONENT_ROWS, Family, Flooring, Share, Step
from torchgmm.families.discrete import splits
from torchgmm.families.discrete.e_step import ItemChunk, ItemFactor, item_chunks
from torchgmm.families.discrete.m_step import log_probabilities
from torchgmm.families.gaussian.sampling import uniform_source

_START_SMOOTHING = 0.1  # share of a group's counts that is spread as in the whole table, since EM cannot leave a zero


class Profiles(NamedTuple):
    weight: Tensor  # (C,)
    log_probability: Tensor  # (C, L) of each level


class Counts(NamedTuple):
    n_k: Tensor  # (C,)
    counts: Tensor  # (C, L) of each level. A missing cell counts for none


class _ItemsAlone(Accumulator):
    def __init__(self, source: Source, request: EStepInput) -> None:
        super().__init__(source, request)
        p = request.parameters
        self.items = ItemFactor(p.log_probability, p.weight.log(), request.dtype)
        self.rows = max(4 * tile_cells(source.device) // len(p.weight), 256)

    def add(self, chunk: ItemChunk) -> None:
        request, self.items.chunk = self.request, chunk
        for tile in chunk.rows.to(request.dtype).split(self.rows):
            softmax = self.workspace.softmax(request.layout, tile.x)
            self.items.add_densities(tile, softmax.joint, beta=0.0)
            self._assign(softmax, tile, tile.columns)
            if request.statistics:
                self.items.add(softmax.joint)

    def finish(self, source: Source) -> tuple[Tensor, Counts | None]:
        logs, request = source.total(self.logs), self.request
        return logs, Counts(*self.items.finish(source, request.layout, logs)) if request.statistics else None


def _as_tile(chunk: Chunk) -> Tile:
    return Tile(*chunk)


@dataclass(frozen=True)
class LatentClasses(Family):
    """It reads the last J columns of its rows, which hold the items' codes."""

    items: Items
    takes_missing_cells = True

    def n_parameters(self, spec: ModelSpec, d: int) -> int:
        return self.items.n_parameters(spec.k)

    def _indicators(self, x: Tensor) -> Tensor:
        return self.items.indicators(x[:, -len(self.items) :])

    def log_prob(self, parameters: Profiles, x: Tensor) -> Tensor:
        return (parameters.log_probability @ self._indicators(x)).T

    def accumulate(self, x: Tensor, responsibilities: Tensor) -> Counts:
        return Counts(responsibilities.sum(1), responsibilities @ self._indicators(x).T)

    def m_step(self, layout: Layout, statistics: Counts, weight: Tensor, previous: Profiles | None) -> Profiles:
        before = None if previous is None else previous.log_probability
        return Profiles(weight, log_probabilities(self.items, layout, statistics.counts, before))

    def split(self, source: Source, statistics: Counts, direction: Tensor) -> tuple[Counts, Counts]:
        first, second = splits.halved_counts(source, statistics.counts, splits.sides(source, *statistics, direction))
        return Counts(statistics.n_k / 2, first), Counts(statistics.n_k / 2, second)

    def sample(self, parameters: Profiles, components: Tensor, seed: int | None) -> Tensor:
        items, probability = self.items, parameters.log_probability.exp()
        # Each item's levels share out one unit of a running total.
        edges = items.normalised(probability).cumsum(1)
        draws = uniform_source(components.device, seed)(len(components), len(items)).clamp_(1e-9, 1 - 1e-9)
        draws += torch.arange(len(items), device=draws.device)
        levels = torch.zeros_like(draws, dtype=torch.long)
        for component, own in enumerate(edges):
            chosen = components == component
            levels[chosen] = torch.searchsorted(own, draws[chosen])
        return items.position[levels]

    def accumulators(self, source: Source, request: EStepInput) -> list[Share]:
        return [Share(_ItemsAlone(source, request))]

    def chunks(self, source: Source, accumulators: Sequence[Any]) -> Iterator[ItemChunk]:
        exact = any(accumulator.request.dtype == torch.float64 for accumulator in accumulators)
        return item_chunks(source, torch.float64 if exact else torch.float32, 0, _as_tile)

    def step(self, source: Source, fits: FitBatch, statistics: Counts, weight: Tensor, flooring: Flooring) -> Step:
        if statistics.counts is not fits.statistics.counts:  # momentum must not carry a count to zero
            statistics = statistics._replace(counts=statistics.counts.maximum(fits.statistics.counts / 10))
        return super().step(source, fits, statistics, weight, flooring)

    def group_statistics(self, source: Source, specs: Sequence[ModelSpec], labels: Tensor, ks: list[int]) -> Counts:
        n_k, counts = super().group_statistics(source, specs, labels, ks)
        return Counts(n_k, counts.lerp(n_k[:, None] * splits.probe_of(source).shares, _START_SMOOTHING))

    def new_components(self, like: Counts, seeds: Tensor) -> Counts:
        shares = (like.counts / like.n_k[:, None]).lerp(self._indicators(seeds).T, 0.5)
        return Counts(torch.full_like(like.n_k, NEW_COMPONENT_ROWS), shares * NEW_COMPONENT_ROWS)

    def distances(self, fits: FitBatch, partners: Tensor) -> Tensor:
        """Hellinger's, on the scale of a squared Mahalanobis distance."""
        roots = (fits.parameters.log_probability / 2).exp()
        return 4 * (roots[partners] - roots[:, None]).square().sum(2)
