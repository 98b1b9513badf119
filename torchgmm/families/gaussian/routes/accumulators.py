"""The E-step of Gaussians along one route: a density and a way to add up moments, on tiles of rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchgmm.core import hardware
from torchgmm.data.source import Source
from torchgmm.em.accumulator import Accumulator, EStepInput
from torchgmm.em.tiles import Tile, slab_count, tile_cells
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.gaussian.routes.densities import Density, FeatureDensity
from torchgmm.families.gaussian.routes.features import n_features
from torchgmm.families.gaussian.routes.linear import FirstMoments, LinearDensity
from torchgmm.families.gaussian.routes.moments import Moments
from torchgmm.mixing.base import Mixing


class GaussianAccumulator(Accumulator):
    """The fits that take one route at one precision."""

    density: Density
    moments: Moments

    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        p = request.parameters
        super().__init__(source, request, choice.softmax(source.device))
        self.width = n_features(source.d, p.axes is not None) if route == Route.FEATURES else source.d

    def _statistics(self, source: Source, logs: Tensor) -> Statistics:
        """Also corrects the summed `logs` (F,) in place."""
        self.moments.sums = source.total(self.moments.sums)
        if isinstance(self.density, FeatureDensity | LinearDensity) and self.request.dtype == torch.float32:
            # Rounded coefficients err the same way on every row, which the sums let us take back.
            rounding = self.density.exact - self.density.coefficients
            logs += self.request.layout.total((rounding * self.moments.sums.T).sum(1))
        return self.moments.statistics()

    def finish(self, source: Source) -> tuple[Tensor, Statistics | None]:
        """(2, F) base-2 logs of the own components and of what the others add, and the statistics."""
        logs = source.total(self.logs)
        if isinstance(self.density, LinearDensity):
            logs[0] += self.density.left_out(self.request.layout, source)
        return logs, self._statistics(source, logs[0]) if self.request.statistics else None


class CompleteRows(GaussianAccumulator):
    """For a source without missing cells."""

    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        p, layout = request.parameters, request.layout
        c, d = p.mean.shape
        self.density = choice.density(route, layout, p, request.dtype, source.local_rows)
        if request.statistics:
            self.moments = choice.moments(route, layout, p, request.dtype, source)
        plain = request.statistics and request.labels is None and request.weights is None
        plain = plain and p.dof is None and type(request.mixing) is Mixing
        self.by_label = request.hard and plain and c >= hardware.BY_LABEL_FROM * len(layout) and p.mean.is_cpu
        self.folded = route in (Route.FEATURES, Route.LINEAR, Route.SPHERICAL)
        per_row = max(c + 2 * len(layout), 2 * self.width if self.folded else d) * request.dtype.itemsize
        self.rows = max(32 * tile_cells(source.device) // per_row, 256)
        if self.folded and min(self.rows, hardware.LONGEST_SUM) < source.local_rows:
            slabs = slab_count(self.rows, c, self.width, self.logs.new_empty(0, dtype=request.dtype))
            # Whole vectors, but no power of two, whose strides would collide in the cache.
            self.rows = slabs * ((min(self.rows // slabs, hardware.LONGEST_SUM) - 16) // 32 * 32 + 16)

    def add(self, chunk: Tile) -> None:
        request = self.request
        chunk, rows = chunk.to(request.dtype), min(self.rows, chunk.size)
        slabs = slab_count(rows, len(request.layout.owner), self.width, chunk.x) if self.folded else 1
        for tile in chunk.split(rows, slabs):
            softmax = self.workspace.softmax(request.layout, tile.x)
            self.density(tile, softmax.joint)
            if self.by_label and self.factor is None and isinstance(self.moments, FirstMoments):
                logs, labels = softmax.likeliest(None if tile.weight is None else tile.weight.unsqueeze(-2))
                self.logs += logs
                self.moments.add_members(tile, labels.add_(request.layout.offsets[:-1, None]))
                continue
            self._assign(softmax, tile, tile.columns)
            if request.statistics:
                self.moments.add(tile, softmax.joint, tile.weight)


def row_dtype(accumulators: Sequence[GaussianAccumulator]) -> torch.dtype:
    """In which to read the rows."""
    return (
        torch.float32
        if all(accumulator.request.dtype == torch.float32 for accumulator in accumulators)
        else torch.float64
    )


def tiles_for(source: Source, accumulators: Sequence[CompleteRows]) -> Iterator[Tile]:
    dtype = row_dtype(accumulators)
    cells, width = tile_cells(source.device), max(accumulator.width for accumulator in accumulators)
    if source.resident and source.local_rows * width <= 16 * cells:
        if (Tile, dtype) not in source.cache:
            source.cache[Tile, dtype] = Tile(*next(source.chunks(source.local_rows, dtype)))
            source.cache[Tile, dtype].kept = True
        yield source.cache[Tile, dtype]
        return
    for chunk in source.chunks(
        min(max(accumulator.rows for accumulator in accumulators), max(8 * cells // source.d, 256)), dtype
    ):
        yield Tile(*chunk)
