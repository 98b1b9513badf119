"""The E-step where each fit has rows of its own. Fits with one K take their features in one `bmm` each way."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
from torchgmm.em.batch import FitBatch
from torchgmm.em.softmax import Softmax
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.base import Family, Flooring, Share, Step
from torchgmm.families.discrete.censoring import with_tail_moments
from torchgmm.families.discrete.e_step import ItemFactor
from torchgmm.families.discrete.family import Counts, LatentClasses
from torchgmm.families.discrete.product import MixedStatistics, Product, parts_of
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.missing.elimination import inverse_root
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.routes.accumulators import GaussianAccumulator
from torchgmm.families.gaussian.routes.densities import LOG2_E, FeatureDensity
from torchgmm.families.gaussian.routes.features import feature_index
from torchgmm.families.gaussian.routes.moments import FeatureMoments
from torchgmm.families.student.accumulators import HeavyTails
from torchgmm.families.student.density import FIRST_DOF
from torchgmm.many.data_sets import DataSets, Piece, feature_count, source_by_component
from torchgmm.mixing.base import Mixing, Rows
from torchgmm.mixing.noise import WithNoise

_SMOOTHING = 0.1  # share of a group's counts that is spread as in its data set, since EM cannot leave a zero


def _by_fit(values: Tensor, fits: Tensor) -> Tensor:
    """(C, ...) as (F, K, ...), for `fits` (F, ...)."""
    return values.unflatten(0, (len(fits), -1))


class _Items(ItemFactor):
    """Set `indicators` (F, L + 1, m) before each piece."""

    def add_densities(self, tile: Tile, joint: Tensor, beta: float = 1.0) -> None:
        joint += product(_by_fit(self.coefficients, self.indicators), self.indicators).flatten(0, 1)

    def add(self, responsibilities: Tensor) -> None:
        self.sums += product(_by_fit(responsibilities, self.indicators), self.indicators.mT).flatten(0, 1)


class _Block(Accumulator):
    """Fits with one K, whose rows come a `Piece` at a time. This one is for items alone."""

    def _densities(self, piece: Piece, own: Tensor, joint: Tensor) -> None:
        """Fill `joint` (F, K, m) from the data sets `own` (F,)."""
        joint.zero_()

    def _add_statistics(self, r: Tensor) -> None:
        """Of those same rows, under responsibilities (F, K, m)."""

    def add(self, sets: DataSets) -> None:
        request, self.sets = self.request, sets
        own, dtype = sets.tensor(request.layout.data_sets), request.dtype
        for piece in sets.pieces:
            tile, q = Tile(piece.x.x[0].to(dtype)), piece.gaps.shape[2]
            softmax = self.workspace.softmax(request.layout, tile.x)
            if isinstance(self.factor, _Items) and piece.indicators is not None:
                self.factor.indicators = piece.indicators.index_select(0, own).to(dtype)
            self._densities(piece, own, _by_fit(softmax.joint, own))
            # It matters only how many cells are missing.
            missing = torch.arange(tile.x.shape[1], device=own.device).expand_as(tile.x) < q if q else None
            self._assign(softmax, tile, partial(piece.of, own), missing)
            if request.statistics:
                self._add_statistics(_by_fit(softmax.joint, own))

    def finish(self, source: Source) -> tuple[Tensor, Any]:
        assert isinstance(self.factor, _Items)
        return self.logs, Counts(*self.factor.finish(source, self.request.layout, self.logs))


class _OwnFamily(_Block):
    """A caller's family knows one table at a time."""

    family: Family

    def add(self, sets: DataSets) -> None:
        p, layout = self.request.parameters, self.request.layout
        assert layout.data_sets is not None
        firsts = np.flatnonzero(np.diff(layout.data_sets, prepend=-1))  # of each stretch with one data set
        self.sizes, self.tables = np.diff(layout.bounds[[*firsts, -1]]).tolist(), sets.x[layout.data_sets[firsts]]
        parts = zip(*([None] * len(firsts) if own is None else own.split(self.sizes) for own in p), strict=True)
        densities = [self.family.log_prob(type(p)(*own), x).T for own, x in zip(parts, self.tables, strict=True)]
        softmax = self.workspace.softmax(layout, sets.x[0])
        torch.mul(torch.cat(densities) + p.weight.log()[:, None], LOG2_E, out=softmax.joint)
        self._assign(softmax, Tile(sets.x[0]), lambda values: values[layout.data_sets])
        if self.request.statistics:
            self.statistics = join(list(map(self.family.accumulate, self.tables, softmax.joint.split(self.sizes))))

    def finish(self, source: Source) -> tuple[Tensor, Any]:
        return self.logs, self.statistics if self.request.statistics else None


class _Gaussians(_Block, GaussianAccumulator):
    density: FeatureDensity
    moments: FeatureMoments

    def __init__(self, source: Source, request: EStepInput, route: choice.Route) -> None:
        super().__init__(source, request, route)
        self.measured = source
        self.density = FeatureDensity(request.parameters, request.dtype)
        self.moments = FeatureMoments(request.parameters.mean, self.density.full)

    def _densities(self, piece: Piece, own: Tensor, joint: Tensor) -> None:
        self.gaps = piece.gaps[own] if piece.gaps.shape[2] else None
        if self.gaps is None:
            self.phi = piece.features(self.density.full, joint.dtype).index_select(0, own)
            product(_by_fit(self.density.coefficients, own), self.phi, joint)
            return
        # A marginal density is the full one at the conditional mean, times the volume of the conditional Gaussian.
        p, gaps = self.request.parameters, self.gaps[:, None].expand(-1, joint.shape[1], -1, -1)
        root = _by_fit((identity(p.mean) if p.axes is None else p.axes) * p.variance.rsqrt()[:, None], own)
        precision, mean, d = root @ root.mT, _by_fit(p.mean, own)[:, :, None], p.mean.shape[1]
        offset = (piece.x.x[own, None] - mean).scatter_(3, gaps, 0.0)
        # The places (q, q, F, K, m) of those cells' block in the flat precision matrices.
        columns, firsts = gaps.movedim(3, 0), torch.arange(len(p.mean), device=own.device).view(len(own), -1, 1) * d * d
        self.cells = columns[:, None] * d + (columns + firsts)
        spread, log_determinant = inverse_root(precision.flatten()[self.cells.contiguous()])
        self.covariance = torch.zeros_like(spread)
        for j, line in enumerate(spread):
            self.covariance[: j + 1, : j + 1].addcmul_(line[: j + 1, None], line[: j + 1])
        slope = (offset @ precision).gather(3, gaps).movedim(3, 0)
        offset.scatter_(3, gaps, -(self.covariance * slope).sum(1).movedim(0, 3))
        volumes = log_determinant / LOG2_E + gaps.shape[3] * math.log(2 * math.pi) / 2
        peak = _by_fit(reference.log_normaliser(p), own)[:, :, None] + volumes
        torch.mul(peak - (offset @ root).square_().sum(3) / 2, LOG2_E, out=joint)
        self.completed, self.log_volumes = offset + mean, volumes.flatten(0, 1) * LOG2_E

    def _add_statistics(self, r: Tensor) -> None:
        if self.gaps is None:
            self.moments.sums += product(r, self.phi.mT).flatten(0, 1).T
            return
        d = self.completed.shape[3]
        rows = torch.cat([torch.ones_like(r)[..., None], self.completed], 3)
        second = (rows * r[..., None]).mT @ rows
        weighted = self.covariance * (_by_fit(self.responsibilities, r) if isinstance(self, HeavyTails) else r)
        hidden = add_by_label(r.new_zeros(r.shape[:2].numel() * d * d), self.cells.flatten(), weighted.flatten())
        second[:, :, 1:, 1:] += hidden.view(*r.shape[:2], d, d)
        places = feature_index(d, r.device)[0][: len(self.moments.sums)]  # the squares come before the other products
        self.moments.sums += second.flatten(2)[:, :, places].flatten(0, 1).T

    def finish(self, source: Source) -> tuple[Tensor, Any]:
        logs, s = GaussianAccumulator.finish(self, self.measured)
        if s is None or not isinstance(self.factor, _Items):
            return logs, s
        layout, counts = self.request.layout, self.factor.finish(source, self.request.layout, logs)[1]
        if typed(source).items.censored:
            s = with_tail_moments(typed(source_by_component(layout, self.sets)), self.request.parameters, s, counts)
        return logs, MixedStatistics.of(s, counts)


class _Students(HeavyTails, _Gaussians):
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


@dataclass(frozen=True, eq=False)
class _Recording(Mixing):
    """Keeps the log joint densities, and assigns nothing."""

    joints: list[Tensor] = field(default_factory=list)

    def assign(
        self, softmax: Softmax, layout: Layout, weight: Tensor, rows: Rows, hard: bool, normalise: bool
    ) -> tuple[Tensor, None]:
        self.joints.append(softmax.joint / LOG2_E)
        return weight.new_zeros(()), None


def blocks(sizes: np.ndarray, numbers: int, device: torch.device) -> Iterator[np.ndarray]:
    """The places of equal `sizes`, in blocks that suit the cache if each place takes that many `numbers`."""
    order = sizes.astype(np.int16).argsort(kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        yield from np.array_split(places, min(-(-len(places) * numbers // (4 * tile_cells(device))), len(places)) or 1)


class OverDataSets:
    """A `Family` whose fits each read their own data set. All that needs no rows is left to the `inner` one."""

    def __init__(self, inner: Family, sets: DataSets) -> None:
        self.inner, self.sets = inner, sets
        self.gaussian = isinstance(inner, Gaussian | Product)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def _source(self, fits: FitBatch) -> Source:
        return fits.layout.derived(source_by_component, self.sets) if self.gaussian else self.sets.source

    def step(self, source: Source, fits: FitBatch, statistics: Any, weight: Tensor, flooring: Flooring) -> Step:
        return self.inner.step(self._source(fits), fits, statistics, weight, flooring)

    def handicaps(self, source: Source, fits: FitBatch, final: bool = True) -> np.ndarray:
        return self.inner.handicaps(self._source(fits), fits, final)

    def cancellation(self, fits: FitBatch) -> np.ndarray:
        """(F,) as `choice.cancellation`."""
        if not self.gaussian:
            return np.zeros(len(fits))
        assert fits.layout.data_sets is not None
        variance = self.sets.variance[self.sets.tensor(fits.layout.data_sets[fits.layout.owner])]
        return choice.cancellation(fits.layout, parts_of(fits.parameters)[0], variance)

    def chunks(self, source: Source, accumulators: Sequence[Any]) -> Iterator[DataSets]:
        yield self.sets

    def accumulators(self, source: Source, request: EStepInput) -> list[Share]:
        layout, (_, n, d) = request.layout, self.sets.x.shape
        k, single = int(layout.sizes.max()), np.zeros(len(layout), bool)
        if request.dtype == torch.float32 and not self.sets.has_missing and (self.gaussian or self.sets.items):
            single = ~(self.cancellation(FitBatch(layout, None, request.parameters, single)) > choice.FLOAT32_UP_TO)
        width = feature_count(self.sets.like) + k * d * d * self.sets.has_missing
        return [
            Share(self._block(request.select(fits), bool(single[fits[0]])), fits)
            for fits in blocks(2 * layout.sizes + single, n * (k + width), layout.device)
        ]

    def _block(self, request: EStepInput, single: bool) -> _Block:
        source, weights = self.sets.source, self.sets.weight if self.sets.weighted else None
        request = request._replace(dtype=torch.float32 if single else torch.float64, weights=weights)
        block: _Block
        if not (self.gaussian or isinstance(self.inner, LatentClasses)):
            block = _OwnFamily(source, request)
            block.family = self.inner
            return block
        p, log_probability = parts_of(request.parameters)
        if not self.gaussian:
            block = _Block(source, request)
        else:
            arguments = self.sets.measured, request._replace(parameters=p), choice.Route.FEATURES
            block = _Gaussians(*arguments) if p.dof is None else _Students(*arguments, gradient=False)
        if log_probability is not None:
            block.factor = _Items(log_probability, p.weight.log() * (not self.gaussian), request.dtype)
        return block

    def log_joints(self, fits: FitBatch, dtype: torch.dtype = torch.float64) -> Iterator[tuple[np.ndarray, Tensor]]:
        """In blocks: the places of some fits with one K, and their rows' log joint densities (F, K, n)."""
        request = EStepInput(fits.layout, fits.parameters, dtype, statistics=False, mixing=(recording := _Recording()))
        for block, places in self.accumulators(self.sets.source, request):
            assert places is not None
            block.add(self.sets)
            joints = [joint.unflatten(0, (len(places), -1)) for joint in recording.joints]
            recording.joints.clear()
            if self.sets.has_missing and self.gaussian:
                own = self.sets.tensor(block.request.layout.data_sets)
                rows = torch.cat([piece.rows[own] for piece in self.sets.pieces if piece.rows is not None], 1)
                whole, joint = joints[0].new_zeros(*joints[0].shape[:2], self.sets.x.shape[1] + 1), torch.cat(joints, 2)
                joints = [whole.scatter_(2, rows[:, None].expand_as(joint), joint)[:, :, :-1]]
            yield places, joints[0]

    def statistics(self, own: Tensor, r: Tensor, full: bool, student: bool) -> Any:
        """A start for each of the data sets `own` (F,), from responsibilities (F, K, n) with the rows' weights."""
        piece, counts = self.sets.filled, None
        if piece.indicators is not None and (items := self.sets.items):
            sums = r @ piece.indicators[own].mT
            n_k, shares = sums[:, :, -1:], items.normalised(sums[:, :, :-1].sum(1, True) + 0.5)
            counts = Counts(n_k.flatten(), sums[:, :, :-1].lerp(n_k * shares, _SMOOTHING).flatten(0, 1))
        if not self.gaussian:
            return counts or join(list(map(self.inner.accumulate, self.sets.x[own], r)))
        found = FeatureMoments(r.new_empty(0, piece.x.x.shape[2]), full)
        found.sums = (r @ piece.features(full, r.dtype).index_select(0, own).mT).flatten(0, 1).T
        s = found.statistics()
        s = s._replace(inverse_dof=torch.full_like(s.n_k, 1 / FIRST_DOF) if student else None)
        return s if counts is None else MixedStatistics.of(s, counts.counts)
