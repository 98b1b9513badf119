"""The lanes of a pass over rows with missing cells, and which fits take which."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import Parameters, Statistics
from torchgmm.data.source import Source
from torchgmm.passes import routes
from torchgmm.passes.densities import LOG2_E, FeatureDensity
from torchgmm.passes.lane import Job
from torchgmm.passes.missing.completed import CompletedMoments, SubspaceMarginals
from torchgmm.passes.missing.conditional import cells_per_row, complete
from torchgmm.passes.missing.corrections import Correction, DiagonalCorrection, FullCorrection, corrected
from torchgmm.passes.missing.rows import Piece, SortedRows, sorted_chunks
from torchgmm.passes.moments import FeatureMoments, ListedMoments, Moments
from torchgmm.passes.posterior import Workspace
from torchgmm.passes.routes import Route
from torchgmm.passes.tiles import Tile, n_features, tile_cells

_SINGLE_UP_TO = 1000  # cancellation
_DOUBLE_AS_SINGLE = 1e11  # up to here, float64 is left with more digits than a float32 job asks for


def choose(
    layout: Layout, p: Parameters, dtype: torch.dtype, loss: np.ndarray, allowed: float, statistics: bool
) -> list[tuple[Route, torch.dtype, np.ndarray | None]]:
    """As `routes.choose`, but a zero in a missing cell is as far from a component on one route as on another."""
    plans = np.empty(len(loss), int)
    for route, _, fits in routes.choose(layout, p, dtype, np.zeros_like(loss), np.inf, statistics):
        plans[slice(None) if fits is None else fits] = route
    # Only the features route can take back the rounding of its coefficients.
    single = ~(loss > np.where(plans == Route.WHITENED, _SINGLE_UP_TO**0.5, _SINGLE_UP_TO)) & (dtype == torch.float32)
    # With missing cells a doomed component collapses slowly, and would hold its fit on the slow route all the while.
    allowed = _DOUBLE_AS_SINGLE if dtype == torch.float32 else allowed
    plans = np.where(loss > allowed, Route.CENTRED, plans) * 2 + single
    distinct = np.unique(plans).tolist()
    return [
        (
            Route(plan // 2),
            torch.float32 if plan % 2 else torch.float64,
            None if len(distinct) == 1 else np.flatnonzero(plans == plan),
        )
        for plan in distinct
    ]


class MissingLane(ABC):
    """The fits of a job that take one route at one precision."""

    def __init__(self, source: Source, job: Job, route: Route) -> None:
        p = job.parameters
        (c, d), cells = p.mean.shape, tile_cells(source.device)
        self.job, self.logs = job, p.mean.new_zeros(2, len(job.layout))
        self.density = routes.density(route, job.layout, p, job.dtype, source.local_rows)
        key = Workspace, torch.is_inference_mode_enabled()
        self.workspace = source.cache.get(key) or source.cache.setdefault(key, Workspace(source.device))
        self.width = n_features(d, p.axes is not None) if route == Route.FEATURES else d
        self.rows, self.squares = max(2 * cells // c, 256), np.inf

    @abstractmethod
    def _densities(self, piece: Piece, tile: Tile, joint: Tensor) -> None: ...

    @abstractmethod
    def _add_moments(self, piece: Piece, tile: Tile, r: Tensor) -> None: ...

    @abstractmethod
    def _statistics(self, source: Source, logs: Tensor) -> Statistics:
        """May correct the summed `logs` (F,) in place."""

    def add(self, rows: SortedRows) -> None:
        job = self.job
        for piece in rows.pieces(self.rows, self.squares):
            tile = piece.tile(job.dtype)
            posterior = self.workspace.posterior(job.layout, tile.x)
            self._densities(piece, tile, posterior.joint)
            weight = tile.weight
            if job.weights is not None:
                weight = piece.of(job.weights).to(job.dtype) * (1 if weight is None else weight)
            labels = None if job.labels is None else piece.of(job.labels)
            self.logs += posterior.assign(weight, job.hard, labels, job.statistics)
            if job.statistics:
                self._add_moments(piece, tile, posterior.joint)

    def finish(self, source: Source) -> tuple[Tensor, Statistics | None]:
        logs = source.total(self.logs)
        return logs, self._statistics(source, logs[0]) if self.job.statistics else None


class _CorrectedLane(MissingLane):
    """An ordinary route on all rows, corrected for the incomplete ones."""

    def __init__(self, source: Source, job: Job, route: Route) -> None:
        super().__init__(source, job, route)
        p, cross = job.parameters, job.parameters.axes is not None
        self.moments: Moments = (FeatureMoments if route == Route.FEATURES else ListedMoments)(p.mean, cross)
        self.correction: Correction = (FullCorrection if cross else DiagonalCorrection)(p, job.dtype)
        if cross:
            self.squares = 4 * self.rows

    def _densities(self, piece: Piece, tile: Tile, joint: Tensor) -> None:
        self.density(tile, joint)
        if len(piece.missing):
            self.correction.density(piece, tile.x[piece.whole :], joint[:, piece.whole :])

    def _add_moments(self, piece: Piece, tile: Tile, r: Tensor) -> None:
        self.moments.add(tile, r, tile.weight)
        if len(piece.missing):
            self.correction.add(piece, r[:, piece.whole :])

    def _statistics(self, source: Source, logs: Tensor) -> Statistics:
        self.moments.sums = source.total(self.moments.sums)
        rounding, first, second = self.correction.finish(source)
        if isinstance(self.density, FeatureDensity):
            rounding += ((self.density.exact - self.density.coefficients) * self.moments.sums.T).sum(1)
        if self.job.dtype == torch.float32:
            logs += self.job.layout.total(rounding)
        return corrected(self.moments.statistics(), first, second)


class _CompletedLane(MissingLane):
    """An ordinary route on the complete rows, and one of its own on the others."""

    def __init__(self, source: Source, job: Job, route: Route) -> None:
        super().__init__(source, job, route)
        p = job.parameters
        self.moments = CompletedMoments(p._replace(mean=p.mean.to(job.dtype).double()))

    @abstractmethod
    def _marginals(self, x: Tensor, missing: Tensor, joint: Tensor) -> None: ...

    @abstractmethod
    def _add_incomplete(self, x: Tensor, missing: Tensor, r: Tensor, weight: Tensor | None) -> None: ...

    def _densities(self, piece: Piece, tile: Tile, joint: Tensor) -> None:
        if piece.whole:
            self.density(Tile(tile.x[: piece.whole]), joint[:, : piece.whole])
        if len(piece.missing):
            self._marginals(tile.x[piece.whole :], piece.missing, joint[:, piece.whole :])

    def _add_moments(self, piece: Piece, tile: Tile, r: Tensor) -> None:
        sizes = [piece.whole, len(piece.missing)]
        (x, rest), (own, share) = tile.x.split(sizes), r.split(sizes, 1)
        weights = (None, None) if tile.weight is None else tile.weight.split(sizes)
        if len(x):
            self.moments.add(Tile(x), own.contiguous(), weights[0])
        if len(rest):
            self._add_incomplete(rest, piece.missing, share.contiguous(), weights[1])

    def _statistics(self, source: Source, logs: Tensor) -> Statistics:
        self.moments.sums = source.total(self.moments.sums)
        return self.moments.statistics()


class _SubspaceLane(_CompletedLane):
    def __init__(self, source: Source, job: Job, route: Route) -> None:
        super().__init__(source, job, route)
        self.marginals = SubspaceMarginals(job.parameters, job.dtype)

    def _marginals(self, x: Tensor, missing: Tensor, joint: Tensor) -> None:
        self.marginals(x, missing, joint)

    def _add_incomplete(self, x: Tensor, missing: Tensor, r: Tensor, weight: Tensor | None) -> None:
        self.moments.add_listed(x, missing, r, weight)


class _CentredLane(_CompletedLane):
    """The reference formula: nothing cancels, however tight and distant a component is."""

    def __init__(self, source: Source, job: Job, route: Route) -> None:
        super().__init__(source, job, route)
        p = job.parameters
        self.rows = max(tile_cells(source.device) // cells_per_row(p, 1), 16)
        if p.axes is not None and p.noise is None:
            self.squares = 16 * self.rows

    def _marginals(self, x: Tensor, missing: Tensor, joint: Tensor) -> None:
        self.completion = complete(self.job.parameters, x, missing)
        torch.mul(self.completion.log_joint(self.job.parameters).T, LOG2_E, out=joint)

    def _add_incomplete(self, x: Tensor, missing: Tensor, r: Tensor, weight: Tensor | None) -> None:
        self.moments.add_completed(self.completion, r)


_OWN_LANES: dict[Route, type[MissingLane]] = {Route.SUBSPACE: _SubspaceLane, Route.CENTRED: _CentredLane}


def chunks_for(source: Source, lanes: Sequence[MissingLane]) -> Iterator[SortedRows]:
    single = all(lane.job.dtype == torch.float32 for lane in lanes)
    return sorted_chunks(source, max(lane.width for lane in lanes), torch.float32 if single else torch.float64)


def lane(source: Source, job: Job, route: Route) -> MissingLane:
    return _OWN_LANES.get(route, _CorrectedLane)(source, job, route)
