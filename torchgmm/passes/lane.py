"""A job for the pass, and the lane that takes its fits along one route."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import Parameters, Statistics, take
from torchgmm.data.source import Source
from torchgmm.passes import routes
from torchgmm.passes.densities import FeatureDensity
from torchgmm.passes.moments import FeatureMoments, ListedMoments, Moments
from torchgmm.passes.posterior import Posterior
from torchgmm.passes.routes import Route
from torchgmm.passes.tiles import Tile, n_features, tile_cells


class Job(NamedTuple):
    """A batch of fits, and what to find for it."""

    layout: Layout
    parameters: Parameters
    dtype: torch.dtype = torch.float64  # float32 is used only for the fits that can bear it
    statistics: bool = True
    hard: bool = False  # give each row wholly to its likeliest component
    labels: Tensor | None = None  # (F, rows): or to this one
    weights: Tensor | None = None  # (F, rows): each fit's own row weights, on top of the source's

    def select(self, fits: np.ndarray) -> "Job":
        layout, components = self.layout.select(fits)
        index = self.layout.tensor(fits)
        return self._replace(
            layout=layout,
            parameters=take(self.parameters, components),
            labels=None if self.labels is None else self.labels[index],
            weights=None if self.weights is None else self.weights[index],
        )


class Lane:
    """The fits of a job that take one route at one precision."""

    def __init__(self, source: Source, job: Job, route: Route) -> None:
        p, layout = job.parameters, job.layout
        c, d = p.mean.shape
        self.job = job
        self.density = routes.density(route, layout, p, job.dtype, source.local_rows)
        self.logs = p.mean.new_zeros(2, len(layout))
        self.moments: Moments | None = None
        cells = tile_cells(source.device)
        if route == Route.FEATURES:
            self.width = n_features(d, p.axes is not None)
            self.rows = max(cells // c, 256)
            if job.statistics:
                self.moments = FeatureMoments(p.mean, p.axes is not None)
        else:
            self.width = d
            self.rows = max(4 * cells // c, 256)  # long lists of rows make for large products
            if job.statistics:
                self.moments = ListedMoments(p.mean, p.axes is not None, None if p.noise is None else p.axes)

    def add(self, chunk: Tile) -> None:
        job = self.job
        for tile in chunk.to(job.dtype).split(self.rows):
            posterior = job.layout.derived(Posterior, tile.size, job.dtype)
            self.density(tile, posterior.joint)
            weight, rows = tile.weight, slice(tile.start, tile.start + tile.size)
            if job.weights is not None:
                weight = job.weights[:, rows].to(job.dtype) * (1 if weight is None else weight)
            if job.hard or job.labels is not None:
                posterior.harden(weight, None if job.labels is None else job.labels[:, rows].to(self.logs.device))
            else:
                posterior.soften(weight, job.statistics)
            logs = posterior.logs if weight is None else posterior.logs.mul_(weight)
            self.logs += logs.sum(2, dtype=torch.float64)
            if self.moments is not None:
                self.moments.add(tile, posterior.joint, tile.weight)

    def finish(self, source: Source) -> tuple[Tensor, Statistics | None]:
        """(2, F) base-2 logs of the own components and of what the others add, and the statistics."""
        logs = source.total(self.logs)
        statistics = None
        if self.moments is not None:
            self.moments.sums = source.total(self.moments.sums)
            statistics = self.moments.statistics()
            if isinstance(self.density, FeatureDensity) and self.job.dtype == torch.float32:
                # Rounded coefficients err the same way on every row, which the sums let us take back.
                rounding = self.density.exact - self.density.coefficients
                logs[0] += self.job.layout.total((rounding * self.moments.sums.T).sum(1))
        return logs, statistics


def tiles_for(source: Source, lanes: Sequence[Lane]) -> Iterator[Tile]:
    single = all(lane.job.dtype == torch.float32 for lane in lanes)
    dtype = torch.float32 if single else torch.float64
    cells, width = tile_cells(source.device), max(lane.width for lane in lanes)
    if source.resident and source.local_rows * width <= 16 * cells:
        if (Tile, dtype) not in source.cache:
            source.cache[Tile, dtype] = Tile(*next(source.chunks(source.local_rows, dtype)))
        yield source.cache[Tile, dtype]
        return
    listed = any(isinstance(lane.moments, ListedMoments) for lane in lanes)
    for chunk in source.chunks(max((16 if listed else 2) * cells // width, 256), dtype):
        yield Tile(*chunk)
