"""The E-step of Gaussians on irregular rows: those with missing cells, and a few with wild ones.

A typo soon has a tight component of its own, so far out that every fast route would lose its digits. But of the other
rows, that component can take only those that lack the typo's column, and their densities do not depend on its mean
there. So the fast route sees that mean at zero, and the wild rows alone take the centred formula.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.products import product
from torchgmm.data.source import Source
from torchgmm.data.wild import Bulk, bulk_of
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.tiles import Tile
from torchgmm.families.gaussian.missing.methods import Centred, Corrected, Method, Subspace
from torchgmm.families.gaussian.missing.rows import Piece, SortedRows, sorted_chunks
from torchgmm.families.gaussian.moves import merged
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.routes.accumulators import GaussianAccumulator, row_dtype
from torchgmm.families.gaussian.routes.choice import Route

_DOUBLE_AS_SINGLE = 1e11  # up to here, float64 is left with more digits than a float32 request asks for
_FAR = 300  # of a component's own standard deviations, beyond the last ordinary row
_IMPOSSIBLE = -1e30  # a log density
_METHODS: dict[Route, type[Method]] = {Route.SUBSPACE: Subspace, Route.CENTRED: Centred}


def is_irregular(source: Source) -> bool:
    return source.has_missing or beside_wild_rows(source) is not None


def beside_wild_rows(source: Source) -> Bulk | None:
    """The ordinary rows, if there are others."""
    return bulk if (bulk := bulk_of(source)) and bulk.wild_rows else None


def _far_means(p: Parameters, bulk: Bulk) -> Tensor:
    """(C, d) the means that no ordinary row comes near, and 0 for the rest."""
    gap = p.mean.abs().sub_(bulk.reach).clamp_min_(0)
    variance = p.variance
    if p.noise is not None:
        variance = torch.maximum(p.noise, variance.amax(1))[:, None]
    elif p.axes is not None:
        outside = gap.amax(1).nonzero()[:, 0]
        factor = torch.linalg.inv_ex(p.axes[outside])[0]
        variance = variance.index_copy(0, outside, torch.bmm(variance[outside, None], factor.square_())[:, 0])
    return p.mean.where(gap.square_() > _FAR**2 * variance, 0.0)


def choose(source: Source, request: EStepInput, spread: Tensor) -> choice.Shares:
    """As `choice.choose`, but a zero in a missing cell is as far from a component on one route as on another."""
    layout, p, dtype = request.layout, request.parameters, request.dtype
    if bulk := beside_wild_rows(source):
        far = _far_means(p, bulk)
        p, spread = p._replace(mean=p.mean - far), spread * (far == 0)
    loss, fastest = choice.cancellation(layout, p, spread), choice.fastest(layout, p, request.statistics)
    # With missing cells a doomed component collapses slowly, and would hold its fit on the slow route all the while.
    allowed = _DOUBLE_AS_SINGLE if dtype == torch.float32 else choice.allowed_cancellation(source, request)
    # Only the features route can take back the rounding of its coefficients.
    in_single = loss * np.where(fastest == Route.WHITENED, choice.FLOAT32_UP_TO**0.5, 1)
    unsafe = choice.exceeds(layout, p, loss, allowed)
    return choice.share_out(np.where(unsafe, Route.CENTRED, fastest), dtype, in_single)


class IrregularRows(GaussianAccumulator):
    def __init__(self, source: Source, request: EStepInput, route: Route) -> None:
        super().__init__(source, request, route)
        p, self.for_wild_rows = request.parameters, None
        if bulk := beside_wild_rows(source):
            self.for_wild_rows = Centred(source, request._replace(dtype=torch.float64), Route.CENTRED)
            self.far = _far_means(p, bulk)
            request = request._replace(parameters=p._replace(mean=p.mean - self.far))
        self.method = _METHODS.get(route, Corrected)(source, request, route)
        self.density, self.moments = self.method.density, self.method.moments

    def _densities(self, method: Method, piece: Piece, tile: Tile, joint: Tensor) -> None:
        method.densities(piece, tile, joint)
        if self.for_wild_rows and method is self.method:
            far = (self.far != 0).to(joint.dtype)
            joint[:, : piece.whole].add_(far.sum(1, keepdim=True), alpha=_IMPOSSIBLE)
            joint[:, piece.whole :].add_(product(far, (~piece.missing).to(joint.dtype).T), alpha=_IMPOSSIBLE)

    def _covariance_weight(self, piece: Piece) -> Tensor | None:
        """What weighs the conditional covariances of the piece's incomplete rows, if not their means' weights."""
        return None

    def add(self, rows: SortedRows) -> None:
        request = self.request
        for method in filter(None, [self.method, self.for_wild_rows]):
            for piece in rows.pieces(method.rows, method.squares, wild=method is self.for_wild_rows):
                tile = piece.tile(method.dtype)
                softmax = self.workspace.softmax(request.layout, tile.x)
                self._densities(method, piece, tile, softmax.joint)
                self._assign(softmax, tile, piece.of, piece.missing if len(piece.missing) else None)
                if request.statistics:
                    method.add(piece, tile, softmax.joint, self._covariance_weight(piece))

    def _statistics(self, source: Source, logs: Tensor) -> Statistics:
        s = self.method.finished(source, super()._statistics(source, logs), logs)
        if self.for_wild_rows is None:
            return s
        wild = self.for_wild_rows.moments
        wild.sums = source.total(wild.sums)
        # The mean of no rows at all must stay finite.
        return merged(s._replace(n_k=s.n_k.clamp_min(1e-300), mean=s.mean + self.far), wild.statistics())


def chunks_for(source: Source, accumulators: Sequence[IrregularRows]) -> Iterator[SortedRows]:
    bulk = beside_wild_rows(source)
    dtype = torch.float64 if bulk else row_dtype(accumulators)  # float32 would move a wild row off its component
    return sorted_chunks(source, max(accumulator.width for accumulator in accumulators), dtype, bulk)
