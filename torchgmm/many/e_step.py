"""The E-step where each fit has rows of its own. Fits with one K take their features in one `bmm` each way."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import add_by_label, identity
from torchgmm.core.products import product
from torchgmm.core.tensors import join
from torchgmm.data.source import Source
from torchgmm.data.typed import typed
from torchgmm.em.accumulator import Accumulator, EStepInput
from torchgmm.em.softmax import Softmax
from torchgmm.em.tiles import Tile
from torchgmm.families.base import Family
from torchgmm.families.discrete.censoring import with_tail_moments
from torchgmm.families.discrete.e_step import ItemFactor
from torchgmm.families.discrete.family import Counts
from torchgmm.families.discrete.product import MixedStatistics
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.missing.elimination import inverse_root
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.routes.accumulators import GaussianAccumulator
from torchgmm.families.gaussian.routes.densities import LOG2_E, FeatureDensity
from torchgmm.families.gaussian.routes.features import feature_index
from torchgmm.families.gaussian.routes.moments import FeatureMoments
from torchgmm.families.student.accumulators import HeavyTails
from torchgmm.many.data_sets import DataSets, Piece, source_by_component
from torchgmm.mixing.base import Rows
from torchgmm.mixing.noise import WithNoise

AddStatistics = Callable[[Tensor], object]  # takes in a piece's rows, under responsibilities (F, K, m)


def _by_fit(values: Tensor, fits: Tensor) -> Tensor:
    """(C, ...) as (F, K, ...), for `fits` (F, ...)."""
    return values.unflatten(0, (len(fits), -1))


class ItemsFactor(ItemFactor):
    """Set `indicators` (F, L + 1, m) before each piece."""

    def add_densities(self, tile: Tile, joint: Tensor, beta: float = 1.0) -> None:
        joint += product(_by_fit(self.coefficients, self.indicators), self.indicators).flatten(0, 1)

    def add(self, responsibilities: Tensor) -> None:
        self.sums += product(_by_fit(responsibilities, self.indicators), self.indicators.mT).flatten(0, 1)


class Block(Accumulator):
    """Fits with one K, whose rows come a `Piece` at a time. This one is for items alone."""

    def _densities(self, piece: Piece, own: Tensor, joint: Tensor) -> AddStatistics:
        """Fill `joint` (F, K, m) from the data sets `own` (F,)."""
        joint.zero_()
        return lambda r: None

    def add(self, sets: DataSets) -> None:
        request, self.sets = self.request, sets
        own, dtype = sets.tensor(request.layout.data_sets), request.dtype
        for piece in sets.pieces:
            tile, q = Tile(piece.x.x[0].to(dtype)), piece.gaps.shape[2]
            softmax = self.workspace.softmax(request.layout, tile.x)
            if isinstance(self.factor, ItemsFactor) and piece.indicators is not None:
                self.factor.indicators = piece.indicators.index_select(0, own).to(dtype)
            add_statistics = self._densities(piece, own, _by_fit(softmax.joint, own))
            # It matters only how many cells are missing.
            missing = torch.arange(tile.x.shape[1], device=own.device).expand_as(tile.x) < q if q else None
            self._assign(softmax, tile, partial(piece.of, own), missing)
            if request.statistics:
                add_statistics(_by_fit(softmax.joint, own))
        if isinstance(self.factor, ItemsFactor):
            del self.factor.indicators  # all blocks live until the E-step ends, and their rows must not

    def finish(self, source: Source) -> tuple[Tensor, Any]:
        assert isinstance(self.factor, ItemsFactor)
        return self.logs, Counts(*self.factor.finish(source, self.request.layout, self.logs))


class OwnFamilyBlock(Block):
    """A caller's family knows one table at a time."""

    family: Family

    def add(self, sets: DataSets) -> None:
        p, layout = self.request.parameters, self.request.layout
        assert layout.data_sets is not None
        firsts = np.flatnonzero(np.diff(layout.data_sets, prepend=-1))  # of each stretch with one data set
        sizes, tables = np.diff(layout.bounds[[*firsts, -1]]).tolist(), sets.x[layout.data_sets[firsts]]
        parts = zip(*([None] * len(firsts) if own is None else own.split(sizes) for own in p), strict=True)
        densities = [self.family.log_prob(type(p)(*own), x).T for own, x in zip(parts, tables, strict=True)]
        softmax = self.workspace.softmax(layout, sets.x[0])
        torch.mul(torch.cat(densities) + p.weight.log()[:, None], LOG2_E, out=softmax.joint)
        self._assign(softmax, Tile(sets.x[0]), lambda values: values[layout.data_sets])
        if self.request.statistics:
            self.statistics = join(list(map(self.family.accumulate, tables, softmax.joint.split(sizes))))

    def finish(self, source: Source) -> tuple[Tensor, Any]:
        return self.logs, self.statistics if self.request.statistics else None


class GaussianBlock(Block, GaussianAccumulator):
    density: FeatureDensity
    moments: FeatureMoments
    log_volumes: Tensor  # for t components

    def __init__(self, source: Source, request: EStepInput, route: choice.Route) -> None:
        super().__init__(source, request, route)
        self.measured = source
        self.density = FeatureDensity(request.parameters, request.dtype)
        self.moments = FeatureMoments(request.parameters.mean, self.density.full)

    def _densities(self, piece: Piece, own: Tensor, joint: Tensor) -> AddStatistics:
        if piece.gaps.shape[2]:
            return self._marginals(piece.x.x[own], piece.gaps[own], joint)
        phi = piece.features(self.density.full, joint.dtype).index_select(0, own)
        product(_by_fit(self.density.coefficients, own), phi, joint)
        return lambda r: self.moments.sums.add_(product(r, phi.mT).flatten(0, 1).T)

    def _marginals(self, x: Tensor, gaps: Tensor, joint: Tensor) -> AddStatistics:
        """A marginal density is the full one at the conditional mean, times the volume of the conditional Gaussian."""
        p, (f, k, _), d = self.request.parameters, joint.shape, x.shape[2]
        gaps = gaps[:, None].expand(-1, k, -1, -1)
        root = _by_fit((identity(x) if p.axes is None else p.axes) * p.variance.rsqrt()[:, None], x)
        precision, mean = root @ root.mT, _by_fit(p.mean, x)[:, :, None]
        offset, columns = (x[:, None] - mean).scatter_(3, gaps, 0.0), gaps.movedim(3, 0)
        # The places (q, q, F, K, m) of the missing cells' block in the flat precision matrices.
        firsts = torch.arange(f * k, device=x.device).view(f, k, 1) * d * d
        cells = (columns[:, None] * d + (columns + firsts)).contiguous()
        spread, log_determinant = inverse_root(precision.flatten()[cells])
        covariance = torch.zeros_like(spread)
        for j, line in enumerate(spread):
            covariance[: j + 1, : j + 1].addcmul_(line[: j + 1, None], line[: j + 1])
        slope = (offset @ precision).gather(3, gaps).movedim(3, 0)
        offset.scatter_(3, gaps, -(covariance * slope).sum(1).movedim(0, 3))
        volumes = log_determinant / LOG2_E + len(columns) * math.log(2 * math.pi) / 2
        peak = _by_fit(reference.log_normaliser(p), x)[:, :, None] + volumes
        torch.mul(peak - (offset @ root).square_().sum(3) / 2, LOG2_E, out=joint)
        if isinstance(self, HeavyTails):
            self.log_volumes = volumes.flatten(0, 1) * LOG2_E

        def add(r: Tensor) -> None:
            rows = torch.cat([torch.ones_like(r)[..., None], offset + mean], 3)
            second = (rows * r[..., None]).mT @ rows
            weighted = covariance * (_by_fit(self.responsibilities, r) if isinstance(self, HeavyTails) else r)
            hidden = add_by_label(r.new_zeros(f * k * d * d), cells.flatten(), weighted.flatten())
            second[:, :, 1:, 1:] += hidden.view(f, k, d, d)
            places = feature_index(d, r.device)[0][: len(self.moments.sums)]  # squares come before other products
            self.moments.sums += second.flatten(2)[:, :, places].flatten(0, 1).T

        return add

    def finish(self, source: Source) -> tuple[Tensor, Any]:
        logs, s = GaussianAccumulator.finish(self, self.measured)
        if s is None or not isinstance(self.factor, ItemsFactor):
            return logs, s
        layout, counts = self.request.layout, self.factor.finish(source, self.request.layout, logs)[1]
        if typed(source).items.censored:
            s = with_tail_moments(typed(source_by_component(layout, self.sets)), self.request.parameters, s, counts)
        return logs, MixedStatistics.of(s, counts)


class StudentBlock(HeavyTails, GaussianBlock):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnNoise(WithNoise):
    """Each data set has a box of its own, so densities are taken in the units that make it the unit cube."""

    log_volume: Tensor  # (B, n) base 2, of the box over each row's observed cells

    @classmethod
    def of(cls, sets: DataSets, equal: bool) -> "OwnNoise":
        (low, high), ones = sets.box, sets.measured.variance
        return cls(equal, low=0 * ones, high=ones, log_volume=((high - low).log2() * ~sets.continuous.isnan()).sum(2))

    def assign(
        self, softmax: Softmax, layout: Layout, weight: Tensor, rows: Rows, hard: bool, normalise: bool
    ) -> tuple[Tensor, Tensor | None]:
        volume = rows.columns(self.log_volume).to(softmax.joint.dtype)
        _by_fit(softmax.joint, volume).add_(volume[:, None])
        logs, unassigned = super().assign(softmax, layout, weight, rows, hard, normalise)
        logs[0] -= (volume if rows.weight is None else volume * rows.weight).sum(1, dtype=torch.float64)
        return logs, unassigned
