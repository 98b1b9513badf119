"""The best fit so far in each (data set, model, K) cell, for models that share a family and a mixing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.criteria import penalty
from torchgmm.core.layout import Layout, Segments
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each, take
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch, concatenate
from torchgmm.em.e_step import e_step
from torchgmm.families.base import Family
from torchgmm.families.discrete.product import table_family
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.many.bins import Binned
from torchgmm.many.data_sets import DataSets
from torchgmm.many.e_step import OwnNoise
from torchgmm.many.family import OverDataSets
from torchgmm.many.partitions import members
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.options import Options
from torchgmm.search.standings import Standings, impatience
from torchgmm.search.trust import size_handicap
from torchgmm.search.variants import family_of

# Nobody reads the whole table of each of many data sets, so trailing cells are left rougher than in `fit_select`.
_TOLERANCE_PER_NAT_BEHIND, _LOOSEST = 0.03, 2.0
_FIRST_NOISE_ODDS = 0.05
_LOST_IN_BINS = 0.008  # nats a row, at most. Of fits to 500 rows, half lose 0.2 nats, and one in a hundred 1.5
_LEFT_BY_BINS = 0.25  # share of that loss which EM on the rows may yet add


class SetStandings(Standings):
    """Cells are numbered data set by data set, and compete only within their own."""

    def __init__(self, sets: DataSets, specs: Sequence[ModelSpec], options: Options) -> None:
        super().__init__(sets.source, specs, options, sets.source.n)
        d, self.shape = sets.like.d, (len(sets), len(specs))
        sizes = np.array([spec.n_parameters(d, options.equal_weights) for spec in specs])
        (ns, which), cost = np.unique(sets.n, return_inverse=True), np.zeros(self.shape)
        for place, n in enumerate(ns.tolist()):
            cost[place] = penalty(options.criterion, sizes, n)
            for s in np.flatnonzero(sizes > n * d / 4).tolist():  # the others have none
                cost[place, s] += size_handicap(specs[s], n, d)
        self.penalty = (cost[which] - np.reshape(sets.log_offset, (-1, 1))).ravel()
        self.best, self.entropy = np.full(cost.size, -np.inf), np.zeros(cost.size)
        self.slope = _TOLERANCE_PER_NAT_BEHIND
        self.bar = np.full(len(sets), -np.inf)  # the score of each one's best fit outside these cells

    def cells(self, layout: Layout) -> np.ndarray:
        assert layout.data_sets is not None
        return layout.data_sets * self.shape[1] + super().cells(layout)

    @np.errstate(invalid="ignore")
    def behind(self, best: np.ndarray) -> np.ndarray:
        """(B, S) nats by which each cell trails its data set's best."""
        scores = self.scores(best).reshape(self.shape)
        return np.maximum(scores.T.copy().max(0), self.bar)[:, None] - scores

    def _slack(self, best: np.ndarray, cells: np.ndarray, records: np.ndarray) -> np.ndarray:
        return np.minimum(self.slope * self.behind(best).ravel()[cells], _LOOSEST) * impatience(records)


class Cells(Candidates):
    """`options` are the caller's. The specs are sorted by K, and have one suffix. `finish` leaves any bins."""

    standings: SetStandings

    def __init__(self, sets: DataSets, specs: Sequence[ModelSpec], options: Options) -> None:
        family, model = options.family, specs[0].model
        if isinstance(family, Gaussian):
            family = table_family(family_of(model, family.reg_covar), sets.like.transform)
        self.sets, self.family = sets, OverDataSets(family, sets)
        self.kinds = {spec: family.canonical(spec) for spec in specs}
        distinct = list({self.kinds[spec]: spec for spec in reversed(specs)}.values())
        specs = [spec for spec in specs if spec in distinct]
        mixing = OwnNoise.of(sets, options.equal_weights) if model.noise else options.mixing
        super().__init__(sets.source, specs, replace(options, family=cast(Family, self.family), mixing=mixing))
        self.standings, self.ks = SetStandings(sets, specs, options), np.array([spec.k for spec in specs])
        self.place = np.full(len(sets) * len(specs), -1)
        self.dtype = torch.float64 if options.hard or isinstance(sets, Binned) else torch.float32
        self.pending: list[FitBatch] = []

    def table(self) -> np.ndarray:
        """(B, S) the criterion in nats; higher is better, and a cell without a fit has -inf."""
        return self.scores().reshape(self.standings.shape)

    def leaders(self, among: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """(B,) each data set's best spec `among` those that a mask allows, and its score."""
        table = np.where(among, self.table(), -np.inf)
        return table.argmax(1), table.max(1)

    def fits_of(self, data_sets: np.ndarray, specs: np.ndarray) -> FitBatch:
        return self.fits.select(self.place[data_sets * len(self.specs) + specs])

    def log_joints(self, data_sets: np.ndarray, specs: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Of those cells, as `OverDataSets.log_joints`."""
        return self.family.log_joints(self.fits_of(data_sets, specs), self.dtype) if len(specs) else iter(())

    def add(self, data_sets: np.ndarray, labels: Tensor, wanted: np.ndarray) -> None:
        """Starts from the partitions `labels` (F, n) of these data sets, for the specs of one K that a mask wants."""
        partitions, specs = np.broadcast_to(wanted, (len(data_sets), len(self.specs))).nonzero()
        if not len(specs):
            return
        k, own, model = self.ks[specs[0]], self.sets.tensor(data_sets), self.specs[0].model
        r, full = members(labels, k, self.sets.weight[own]), any(spec.model.kind == "full" for spec in self.specs)
        statistics: Any = self.family.statistics(own, r, full, model.student)
        components = self.sets.tensor(Segments(np.full(len(own), k), own.device).members(partitions))
        layout = Layout([self.specs[s] for s in specs.tolist()], own.device, data_sets[partitions])
        self.pending.append(FitBatch.start(layout, take(statistics, components)))

    def run(self, run: config.ShortRun) -> None:
        """Race the starts that have been added, and keep the best in each cell."""
        if self.pending:
            starts, self.pending = concatenate(self.pending), []
            if self.sets.x.shape[2] == 1:  # on a line, one share of noise finds what several would
                starts.records["noise_odds"] = _FIRST_NOISE_ODDS
            self.run_starts(self.options.mixing.variations(starts), run._replace(abandoned_share=0.0))

    def _rescore(self, places: np.ndarray, statistics: bool = False) -> None:
        """Record the likelihood itself of these fits, in float64."""
        fits, options, (layout, components) = self.fits, self.options, self.fits.layout.select(places)
        request = EStepInput(layout, take(fits.parameters, components), statistics=statistics, mixing=options.mixing)
        [result] = e_step(self.source, options.family, [request])
        if statistics:
            fits.statistics = each(
                lambda old, new: old.index_copy(0, components, new), fits.statistics, result.statistics
            )
        records, (classification, reached) = fits.records, result.logs.cpu().numpy()
        left = abs(reached - records["log_likelihood"][places]) * _LEFT_BY_BINS * statistics
        records["remaining"][places] = np.fmax(records["remaining"][places], left)
        records["log_likelihood"][places], records["entropy"][places] = reached, reached - classification
        records["float32"][places] = False
        self.keep_best(fits)

    def _leave_bins(self, sets: DataSets) -> None:
        """Cells that cannot win keep their bound, until `Found.results` scores them."""
        self.run_to_convergence()
        self.sets = self.family.sets = sets
        self.source = sets.source
        if self.options.mixing.leaves_rows:
            self.options = replace(self.options, mixing=OwnNoise.of(sets, self.options.equal_weights))
        close = self.standings.behind(self.standings.best) < _LOST_IN_BINS * sets.n[:, None]
        if close.any():
            self._rescore(self.place[close.ravel()], statistics=True)

    def finish(self, searched: bool = True) -> None:
        """Converge as `fit_grid` does, and record the likelihood of each fit's last parameters, in float64."""
        if isinstance(self.sets, Binned):
            self._leave_bins(self.sets.whole)
        options = self.options
        if options.tol is None:
            self.run_to_convergence()
        else:
            self.fits = self.fits.restarted() if searched else self.fits
            self.run_to_tolerance(options.tol, momentum=searched)
        self.lift_floors()
        rough = (self.fits.records["float32"] | options.hard) & self.fits.usable
        if len(places := np.flatnonzero(rough)):
            self._rescore(places)
