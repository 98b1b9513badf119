"""The E-step of Gaussians on rows with missing cells, and which fits take which accumulator."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.gaussian.missing.completed import CompletedMoments, SubspaceMarginals
from torchgmm.families.gaussian.missing.conditional import cells_per_row, complete
from torchgmm.families.gaussian.missing.corrections import Correction, DiagonalCorrection, FullCorrection, corrected
from torchgmm.families.gaussian.missing.rows import Piece, SortedRows, sorted_chunks
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.routes.accumulators import GaussianAccumulator, row_dtype
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.gaussian.routes.densities import LOG2_E
from torchgmm.families.gaussian.routes.moments import FeatureMoments, ListedMoments

_DOUBLE_AS_SINGLE = 1e11  # up to here, float64 is left with more digits than a float32 request asks for


def choose(
    layout: Layout, p: Parameters, dtype: torch.dtype, loss: np.ndarray, allowed: float, statistics: bool
) -> choice.Shares:
    """As `choice.choose`, but a zero in a missing cell is as far from a component on one route as on another."""
    fastest = choice.fastest(layout, p, statistics)
    # With missing cells a doomed component collapses slowly, and would hold its fit on the slow route all the while.
    allowed = _DOUBLE_AS_SINGLE if dtype == torch.float32 else allowed
    # Only the features route can take back the rounding of its coefficients.
    in_single = loss * np.where(fastest == Route.WHITENED, choice.FLOAT32_UP_TO**0.5, 1)
    unsafe = choice.exceeds(layout, p, loss, allowed)
    return choice.share_out(np.where(unsafe, Route.CENTRED, fastest), dtype, in_single)


class IncompleteRows(GaussianAccumulator):
    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        self.density = choice.density(route, request.layout, request.parameters, request.dtype, source.local_rows)
        self.rows, self.squares = max(2 * tile_cells(source.device) // len(request.layout.owner), 256), np.inf

    @abstractmethod
    def _densities(self, piece: Piece, tile: Tile, joint: Tensor) -> None: ...

    @abstractmethod
    def _add_moments(self, piece: Piece, tile: Tile, r: Tensor) -> None: ...

    def _unscaled(self, r: Tensor) -> Tensor:
        """What weighs the missing cells' conditional covariances, for the last rows of the tile, whose means have r."""
        return r

    def add(self, rows: SortedRows) -> None:
        request = self.request
        for piece in rows.pieces(self.rows, self.squares):
            tile = piece.tile(request.dtype)
            softmax = self.workspace.softmax(request.layout, tile.x)
            self._densities(piece, tile, softmax.joint)
            self._assign(softmax, tile, piece.of, piece.missing if len(piece.missing) else None)
            if request.statistics:
                self._add_moments(piece, tile, softmax.joint)


class CorrectedRows(IncompleteRows):
    """An ordinary route on all rows, corrected for the incomplete ones."""

    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        p, full = request.parameters, request.parameters.axes is not None
        listed = route != Route.FEATURES
        self.moments = ListedMoments(p.mean, full, dtype=request.dtype) if listed else FeatureMoments(p.mean, full)
        self.correction: Correction = (FullCorrection if full else DiagonalCorrection)(p, request.dtype)
        if full:
            self.squares = 4 * self.rows

    def _densities(self, piece: Piece, tile: Tile, joint: Tensor) -> None:
        self.density(tile, joint)
        if len(piece.missing):
            self.correction.density(piece, tile.x[piece.whole :], joint[:, piece.whole :])

    def _add_moments(self, piece: Piece, tile: Tile, r: Tensor) -> None:
        self.moments.add(tile, r, tile.weight)
        if len(piece.missing):
            r = r[:, piece.whole :]
            self.correction.add(piece, r, self._unscaled(r))

    def _statistics(self, source: Source, logs: Tensor) -> Statistics:
        rounding, first, second = self.correction.finish(source)
        if self.request.dtype == torch.float32:
            logs += self.request.layout.total(rounding)
        return corrected(super()._statistics(source, logs), first, second)


class _CompletedRows(IncompleteRows):
    """An ordinary route on the complete rows, and one of its own on the others."""

    moments: CompletedMoments

    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        self.moments = CompletedMoments(request.parameters, request.dtype)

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


class _SubspaceRows(_CompletedRows):
    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        self.marginals = SubspaceMarginals(request.parameters, request.dtype)

    def _marginals(self, x: Tensor, missing: Tensor, joint: Tensor) -> None:
        self.marginals(x, missing, joint)

    def _add_incomplete(self, x: Tensor, missing: Tensor, r: Tensor, weight: Tensor | None) -> None:
        self.moments.add_listed(x, missing, r, weight)


class CentredRows(_CompletedRows):
    """The reference formula: nothing cancels, however tight and distant a component is."""

    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        p = request.parameters
        self.rows = max(tile_cells(source.device) // cells_per_row(p, 1), 16)
        if p.axes is not None and p.noise is None:
            self.squares = 16 * self.rows

    def _marginals(self, x: Tensor, missing: Tensor, joint: Tensor) -> None:
        self.completion = complete(self.request.parameters, x, missing)
        torch.mul(self.completion.log_joint(self.request.parameters).T, LOG2_E, out=joint)

    def _add_incomplete(self, x: Tensor, missing: Tensor, r: Tensor, weight: Tensor | None) -> None:
        self.moments.add_completed(self.completion, r, self._unscaled(r))


_BY_ROUTE: dict[Route, type[IncompleteRows]] = {Route.SUBSPACE: _SubspaceRows, Route.CENTRED: CentredRows}


def chunks_for(source: Source, accumulators: Sequence[IncompleteRows]) -> Iterator[SortedRows]:
    return sorted_chunks(source, max(accumulator.width for accumulator in accumulators), row_dtype(accumulators))


def accumulator(source: Source, request: EStepInput, route: Route) -> IncompleteRows:
    return _BY_ROUTE.get(route, CorrectedRows)(source, request, route)
