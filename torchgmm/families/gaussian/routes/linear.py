"""Two shortcuts that cost K·d a row and need no φ(x), for fits whose components all have the same shape.

Their statistics give the model's own M-step exactly, but they are not each component's own scatter.
"""

import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import add_by_label, variances_along
from torchgmm.core.products import product
from torchgmm.data.source import Source
from torchgmm.em.tiles import Tile, over_slabs, tile_cells
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes.densities import HALF, LOG2_E
from torchgmm.families.gaussian.routes.moments import WeightedSums, centred


def _second_moments(source: Source, full: bool) -> Tensor:
    """Σ w xx' over all rows, or its diagonal."""
    if (_second_moments, full) not in source.cache:
        sums = source.variance.new_zeros([source.d] * (1 + full))
        for x, weight, _ in source.chunks(max(tile_cells(source.device) // source.d, 256), torch.float64):
            left = x if weight is None else x * weight[:, None]
            sums += left.T @ x if full else (left * x).sum(0)
        source.cache[_second_moments, full] = source.total(sums)
    return source.cache[_second_moments, full]


def _repays_copy(components: int, d: int) -> bool:
    """Whether it is quicker to put 1 and |x|² beside the rows than to go over the densities again for each."""
    return components > d


class LinearDensity:
    """Base-2 log joint densities, less the term in xx', which is the same for components that share a covariance."""

    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        self.p = p
        self.exact = torch.cat(self._terms(), 1).mul_(LOG2_E)
        self.coefficients = self.exact.to(dtype)

    def _terms(self) -> list[Tensor]:
        p = self.p
        mean = p.mean if p.axes is None else torch.bmm(p.mean[:, None], p.axes)[:, 0]
        slope = mean / p.variance
        constant = (slope * mean).sum(1).mul_(-0.5).add_(reference.log_normaliser(p))
        return [constant[:, None], slope if p.axes is None else torch.bmm(slope[:, None], p.axes.mT)[:, 0]]

    def __call__(self, tile: Tile, out: Tensor) -> None:
        coefficients, d = self.coefficients, tile.x.shape[-1]
        if _repays_copy(len(coefficients), d):
            product(coefficients, tile.affine()[..., : coefficients.shape[1], :], out)
            return
        product(coefficients[:, 1 : 1 + d], tile.x.mT, out).add_(coefficients[:, :1])
        if coefficients.shape[1] > 1 + d:
            out.addcmul_(coefficients[:, -1:], tile.squared_lengths())

    def left_out(self, layout: Layout, source: Source) -> Tensor | float:
        """(F,) that term, summed over all rows."""
        first, axes = layout.offsets[:-1], self.p.axes
        spread = _second_moments(source, axes is not None)
        if axes is not None:
            spread = variances_along(axes.index_select(0, first), spread.expand(len(first), -1, -1))
        return (spread / self.p.variance.index_select(0, first)).sum(1).mul_(-HALF)


class SphericalDensity(LinearDensity):
    """For round components, that term is a multiple of |x|²."""

    def _terms(self) -> list[Tensor]:
        return [*super()._terms(), -0.5 / self.p.variance[:, :1]]

    def left_out(self, layout: Layout, source: Source) -> Tensor | float:
        return 0.0


class FirstMoments:
    """Σ r [1, x], and with `lengths` Σ r |x|²."""

    def __init__(self, origin: Tensor, lengths: bool) -> None:
        self.d, self.lengths = origin.shape[1], lengths
        self.sums = origin.new_zeros(1 + self.d + lengths, len(origin))
        self.weighted = WeightedSums(origin, may_list=True)

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        if _repays_copy(r.shape[-2], self.d):
            self.sums += self.weighted(tile.affine(), r, weight)[: len(self.sums)]
            return
        self.sums[:1] += over_slabs(r.sum(-1).unsqueeze(-2))
        self.sums[1 : 1 + self.d] += self.weighted(tile.x.mT, r, weight)
        if self.lengths:
            self.sums[-1:] += over_slabs(product(tile.squared_lengths(), r.mT))

    def add_members(self, tile: Tile, components: Tensor) -> None:
        """The same where each row lies wholly in its one of `components` (F, m)."""
        rows = tile.affine().mT if tile.weight is None else tile.affine().mT * tile.weight.unsqueeze(-1)
        rows, sums = rows.flatten(0, -2).double(), self.sums.new_zeros(self.sums.shape[1], self.d + 2)
        for own in components.unbind(-2):
            add_by_label(sums, own.flatten(), rows)
        self.sums += sums.T[: len(self.sums)]

    def _without_squares(self) -> Statistics:
        """Diagonal scatters that lack Σ r x²."""
        return centred(self.sums[0], self.sums[1 : 1 + self.d].T.contiguous(), self.sums.new_zeros(1, 1))


class PooledMoments(FirstMoments):
    """Each component is given its share, by weight, of its fit's pooled scatter."""

    def __init__(self, layout: Layout, p: Parameters, source: Source) -> None:
        super().__init__(p.mean, lengths=False)
        self.layout, self.whole = layout, _second_moments(source, p.axes is not None)

    def statistics(self) -> Statistics:
        layout, s = self.layout, self._without_squares()
        if self.whole.ndim == 1:
            pooled = layout.total(s.scatter).add_(self.whole)
        else:
            roots = (s.mean * s.n_k.sqrt()[:, None]).split([k * fits for k, fits in layout.groups])
            stacks = (root.view(fits, k, -1) for root, (k, fits) in zip(roots, layout.groups, strict=True))
            pooled = torch.cat([torch.baddbmm(self.whole, stack.mT, stack, alpha=-1) for stack in stacks])
        share = (s.n_k / layout.pool(s.n_k)).view(-1, *[1] * self.whole.ndim)
        return s._replace(scatter=layout.spread(pooled).mul_(share))


class SphericalMoments(FirstMoments):
    """Each column is given an equal share of the scatter's trace."""

    def __init__(self, origin: Tensor) -> None:
        super().__init__(origin, lengths=True)

    def statistics(self) -> Statistics:
        s = self._without_squares()
        return s._replace(scatter=s.scatter.copy_((s.scatter.sum(1) + self.sums[-1])[:, None] / self.d))
