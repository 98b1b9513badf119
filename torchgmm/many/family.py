"""Any family over many data sets: its fits are cut into blocks for the E-step, and its M-step stays its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import join
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.softmax import Softmax
from torchgmm.em.tiles import tile_cells
from torchgmm.families.base import Family, Flooring, Share, Step
from torchgmm.families.discrete.family import Counts, LatentClasses
from torchgmm.families.discrete.product import MixedStatistics, Product, parts_of
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.routes.densities import LOG2_E
from torchgmm.families.gaussian.routes.moments import FeatureMoments
from torchgmm.families.student.density import FIRST_DOF
from torchgmm.many.data_sets import DataSets, feature_count, source_by_component
from torchgmm.many.e_step import Block, GaussianBlock, ItemsFactor, OwnFamilyBlock, StudentBlock
from torchgmm.mixing.base import Mixing, Rows

_SMOOTHING = 0.1  # share of a group's counts that is spread as in its data set, since EM cannot leave a zero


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

    def _block(self, request: EStepInput, single: bool) -> Block:
        source, weights = self.sets.source, self.sets.weight if self.sets.weighted else None
        request = request._replace(dtype=torch.float32 if single else torch.float64, weights=weights)
        block: Block
        if not (self.gaussian or isinstance(self.inner, LatentClasses)):
            block = OwnFamilyBlock(source, request)
            block.family = self.inner
            return block
        p, log_probability = parts_of(request.parameters)
        if not self.gaussian:
            block = Block(source, request)
        else:
            arguments = self.sets.measured, request._replace(parameters=p), choice.Route.FEATURES
            block = GaussianBlock(*arguments) if p.dof is None else StudentBlock(*arguments, gradient=False)
        if log_probability is not None:
            block.factor = ItemsFactor(log_probability, p.weight.log() * (not self.gaussian), request.dtype)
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
