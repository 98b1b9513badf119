"""A job for the pass, and the lane that takes its fits along one route."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import take
from torchgmm.data.source import Source
from torchgmm.em.softmax import Posterior, Workspace
from torchgmm.em.tiles import LONGEST_SUM, Tile, n_features, slab_count, tile_cells
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes import choice as routes
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.gaussian.routes.densities import Density, FeatureDensity
from torchgmm.families.gaussian.routes.linear import FirstMoments, LinearDensity
from torchgmm.families.gaussian.routes.moments import Moments

_MANY = 12  # components to a fit, from which hard assignments add up faster by label than by a product


class EStepInput(NamedTuple):
    """A batch of fits, and what to find for it."""

    layout: Layout
    parameters: Parameters
    dtype: torch.dtype = torch.float64  # float32 is used only for the fits that can bear it
    statistics: bool = True
    hard: bool = False  # give each row wholly to its likeliest component
    labels: Tensor | None = None  # (F, rows): or to this one
    weights: Tensor | None = None  # (F, rows): each fit's own row weights, on top of the source's
    shortcut: Route | None = None  # a route of linear.py that suits every fit

    def select(self, fits: np.ndarray) -> "EStepInput":
        layout, components = self.layout.select(fits)
        return self._replace(
            layout=layout,
            parameters=take(self.parameters, components),
            labels=None if self.labels is None else self.labels[fits],
            weights=None if self.weights is None else self.weights[fits],
        )


def _workspace(source: Source) -> Workspace:
    # What is made in inference mode cannot be written to outside it.
    key = Workspace, torch.is_inference_mode_enabled()
    if key not in source.cache:
        source.cache[key] = Workspace(source.device, routes.posterior(source.device))
    return source.cache[key]


class BaseLane:
    """The fits of a job that take one route at one precision."""

    density: Density
    moments: Moments

    def __init__(self, source: Source, job: EStepInput, route: Route) -> None:
        p = job.parameters
        self.job, self.logs, self.workspace = job, p.mean.new_zeros(2, len(job.layout)), _workspace(source)
        self.width = n_features(source.d, p.axes is not None) if route == Route.FEATURES else source.d

    def _assign(self, posterior: Posterior, tile: Tile, columns: Callable[[Tensor], Tensor]) -> None:
        """Turn the tile's densities into responsibilities. `columns` picks its rows from the job's (F, rows)."""
        job = self.job
        weight = None if tile.weight is None else tile.weight.unsqueeze(-2)
        if job.weights is not None:
            weight = columns(job.weights).to(tile.x) * (1 if weight is None else weight)
        labels = None if job.labels is None else columns(job.labels).to(tile.x.device)
        self.logs += posterior.assign(weight, job.hard, labels, job.statistics)

    def _statistics(self, source: Source, logs: Tensor) -> Statistics:
        """Also corrects the summed `logs` (F,) in place."""
        self.moments.sums = source.total(self.moments.sums)
        if isinstance(self.density, FeatureDensity | LinearDensity) and self.job.dtype == torch.float32:
            # Rounded coefficients err the same way on every row, which the sums let us take back.
            rounding = self.density.exact - self.density.coefficients
            logs += self.job.layout.total((rounding * self.moments.sums.T).sum(1))
        return self.moments.statistics()

    def finish(self, source: Source) -> tuple[Tensor, Statistics | None]:
        """(2, F) base-2 logs of the own components and of what the others add, and the statistics."""
        logs = source.total(self.logs)
        if isinstance(self.density, LinearDensity):
            logs[0] += self.density.left_out(self.job.layout, source)
        return logs, self._statistics(source, logs[0]) if self.job.statistics else None


class Lane(BaseLane):
    """For complete rows."""

    def __init__(self, source: Source, job: EStepInput, route: Route) -> None:
        super().__init__(source, job, route)
        p, layout = job.parameters, job.layout
        c, d = p.mean.shape
        self.density = routes.density(route, layout, p, job.dtype, source.local_rows)
        if job.statistics:
            self.moments = routes.moments(route, layout, p, job.dtype, source)
        plain = job.statistics and job.labels is None and job.weights is None
        self.by_label = job.hard and plain and c >= _MANY * len(layout) and p.mean.is_cpu
        self.folded = route in (Route.FEATURES, Route.LINEAR, Route.SPHERICAL)
        per_row = max(c + 2 * len(layout), 2 * self.width if self.folded else d) * job.dtype.itemsize
        self.rows = max(32 * tile_cells(source.device) // per_row, 256)
        if self.folded and min(self.rows, LONGEST_SUM) < source.local_rows:
            slabs = slab_count(self.rows, c, self.width, self.logs.new_empty(0, dtype=job.dtype))
            # Whole vectors, but no power of two, whose strides would collide in the cache.
            self.rows = slabs * ((min(self.rows // slabs, LONGEST_SUM) - 16) // 32 * 32 + 16)

    def add(self, chunk: Tile) -> None:
        job = self.job
        chunk, rows = chunk.to(job.dtype), min(self.rows, chunk.size)
        slabs = slab_count(rows, len(job.layout.owner), self.width, chunk.x) if self.folded else 1
        for tile in chunk.split(rows, slabs):
            posterior = self.workspace.posterior(job.layout, tile.x)
            self.density(tile, posterior.joint)
            if self.by_label and isinstance(self.moments, FirstMoments):
                logs, labels = posterior.likeliest(None if tile.weight is None else tile.weight.unsqueeze(-2))
                self.logs += logs
                self.moments.add_members(tile, labels.add_(job.layout.offsets[:-1, None]))
                continue
            self._assign(posterior, tile, tile.columns)
            if job.statistics:
                self.moments.add(tile, posterior.joint, tile.weight)


def row_dtype(lanes: Sequence[BaseLane]) -> torch.dtype:
    """In which to read the rows."""
    return torch.float32 if all(lane.job.dtype == torch.float32 for lane in lanes) else torch.float64


def tiles_for(source: Source, lanes: Sequence[Lane]) -> Iterator[Tile]:
    dtype = row_dtype(lanes)
    cells, width = tile_cells(source.device), max(lane.width for lane in lanes)
    if source.resident and source.local_rows * width <= 16 * cells:
        if (Tile, dtype) not in source.cache:
            source.cache[Tile, dtype] = Tile(*next(source.chunks(source.local_rows, dtype)))
            source.cache[Tile, dtype].kept = True
        yield source.cache[Tile, dtype]
        return
    for chunk in source.chunks(min(max(lane.rows for lane in lanes), max(8 * cells // source.d, 256)), dtype):
        yield Tile(*chunk)
