"""Three ways to the marginal densities and the expected moments of sorted rows."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.gaussian.missing.completed import CompletedMoments, SubspaceMarginals
from torchgmm.families.gaussian.missing.conditional import cells_per_row, complete
from torchgmm.families.gaussian.missing.corrections import Correction, DiagonalCorrection, FullCorrection, corrected
from torchgmm.families.gaussian.missing.rows import Piece
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.gaussian.routes.densities import LOG2_E
from torchgmm.families.gaussian.routes.moments import FeatureMoments, ListedMoments, Moments


class Method(ABC):
    """`densities` sees each piece first, and the other methods then refer to that piece."""

    moments: Moments

    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        self.request, self.dtype = request, request.dtype
        self.density = choice.density(route, request.layout, request.parameters, request.dtype, source.local_rows)
        # The limits of a piece, as `SortedRows.pieces` takes them
        self.rows, self.squares = max(2 * tile_cells(source.device) // len(request.layout.owner), 256), np.inf

    @abstractmethod
    def densities(self, piece: Piece, tile: Tile, joint: Tensor) -> None:
        """Fill `joint` (C, m) with base-2 logs."""

    @abstractmethod
    def add(self, piece: Piece, tile: Tile, r: Tensor, covariance_weight: Tensor | None) -> None:
        """`covariance_weight` weighs the incomplete rows' conditional covariances, if r does not."""

    def log_volumes(self, piece: Piece) -> Tensor:
        """(C, incomplete rows) the base-2 log volume of the missing cells' conditional Gaussian."""
        raise NotImplementedError("Only t components ask for it, and they have no subspace models.")

    def finished(self, source: Source, s: Statistics, logs: Tensor) -> Statistics:
        """The statistics, from those of `moments`. Also corrects the summed `logs` (F,) in place."""
        return s


class Corrected(Method):
    """An ordinary route on all rows, corrected for the incomplete ones."""

    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        p, full = request.parameters, request.parameters.axes is not None
        listed = route != Route.FEATURES
        self.moments = ListedMoments(p.mean, full, dtype=self.dtype) if listed else FeatureMoments(p.mean, full)
        self.correction: Correction | None = None
        if source.has_missing:
            self.correction = (FullCorrection if full else DiagonalCorrection)(p, self.dtype)
        if full:
            self.squares = 4 * self.rows

    def densities(self, piece: Piece, tile: Tile, joint: Tensor) -> None:
        self.density(tile, joint)
        if self.correction and len(piece.missing):
            self.correction.density(piece, tile.x[piece.whole :], joint[:, piece.whole :])

    def add(self, piece: Piece, tile: Tile, r: Tensor, covariance_weight: Tensor | None) -> None:
        self.moments.add(tile, r, tile.weight)
        if self.correction and len(piece.missing):
            r = r[:, piece.whole :]
            self.correction.add(piece, r, r if covariance_weight is None else covariance_weight)

    def log_volumes(self, piece: Piece) -> Tensor:
        assert self.correction
        return self.correction.log_volumes(piece)

    def finished(self, source: Source, s: Statistics, logs: Tensor) -> Statistics:
        if not self.correction:
            return s
        rounding, first, second = self.correction.finish(source)
        if self.dtype == torch.float32:
            logs += self.request.layout.total(rounding)
        return corrected(s, first, second)


class _Completed(Method):
    """An ordinary route on the complete rows, and one of its own on the others."""

    moments: CompletedMoments

    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        self.moments = CompletedMoments(request.parameters, self.dtype)

    @abstractmethod
    def _marginals(self, x: Tensor, missing: Tensor, joint: Tensor) -> None: ...

    @abstractmethod
    def _add_incomplete(self, piece: Piece, rest: Tile, r: Tensor, covariance_weight: Tensor | None) -> None: ...

    def densities(self, piece: Piece, tile: Tile, joint: Tensor) -> None:
        if piece.whole:
            self.density(Tile(tile.x[: piece.whole]), joint[:, : piece.whole])
        if len(piece.missing):
            self._marginals(tile.x[piece.whole :], piece.missing, joint[:, piece.whole :])

    def add(self, piece: Piece, tile: Tile, r: Tensor, covariance_weight: Tensor | None) -> None:
        sizes = [piece.whole, len(piece.missing)]
        (x, rest), (own, share) = tile.x.split(sizes), r.split(sizes, 1)
        weights = (None, None) if tile.weight is None else tile.weight.split(sizes)
        if len(x):
            self.moments.add(Tile(x), own.contiguous(), weights[0])
        if len(rest):
            self._add_incomplete(piece, Tile(rest, weights[1]), share.contiguous(), covariance_weight)


class Subspace(_Completed):
    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        self.marginals = SubspaceMarginals(request.parameters, self.dtype) if source.has_missing else None

    def _marginals(self, x: Tensor, missing: Tensor, joint: Tensor) -> None:
        assert self.marginals
        self.marginals(x, missing, joint)

    def _add_incomplete(self, piece: Piece, rest: Tile, r: Tensor, covariance_weight: Tensor | None) -> None:
        self.moments.add_listed(rest.x, piece.missing, r, rest.weight)


class Centred(_Completed):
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

    def _add_incomplete(self, piece: Piece, rest: Tile, r: Tensor, covariance_weight: Tensor | None) -> None:
        self.moments.add_completed(self.completion, r, r if covariance_weight is None else covariance_weight)

    def log_volumes(self, piece: Piece) -> Tensor:
        return self.completion.log_volume * LOG2_E
