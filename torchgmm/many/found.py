"""What is kept of a batch's fits once its rows are let go."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.criteria import penalty
from torchgmm.core.fit_result import REGULARIZED, FitResult
from torchgmm.core.layout import Layout
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, Status
from torchgmm.em.softmax import first_largest
from torchgmm.families.discrete.product import parts_of
from torchgmm.many.cells import Cells
from torchgmm.many.data_sets import DataSets
from torchgmm.many.family import OverDataSets
from torchgmm.many.reading import in_coordinates
from torchgmm.search.grid import results_of
from torchgmm.search.items import fit_table_variants
from torchgmm.search.options import Options
from torchgmm.search.rivals import box_flattery, stray_handicap, with_rival_handicap


def _rival_handicaps(sets: DataSets, fits: FitBatch) -> np.ndarray:
    """(F,) what `with_rival_handicap` adds."""
    layout, weight, own = fits.layout, fits.parameters.weight.cpu().numpy(), fits.layout.data_sets
    total, n = np.add.reduceat(weight, layout.bounds[:-1]), sets.n[own]
    found = stray_handicap(np.minimum.reduceat(weight, layout.bounds[:-1]) / total, n)
    if layout.models[0].noise:
        places, (low, high) = sets.tensor(own), sets.box
        found += box_flattery(n * (1 - total), sets.ties.finest[places] if sets.ties else None, (high - low)[places, 0])
    return found


class Found:
    """The finished `Cells` of one suffix.

    Attributes:
        shown: (B, S) the cells that are in their data set's table.
        scores: (B, S) as `Cells.table`, less what a rival forfeits.
    """

    def __init__(self, cells: Cells, options: Options, rival: bool = False) -> None:
        sets, model, self.options = cells.sets, cells.specs[0].model, replace(options, tick=None)
        self.specs, self.kinds, self.ks = cells.specs, cells.kinds, cells.ks
        self.fits = replace(cells.fits, layout=Layout.joined([cells.fits.layout]))  # the old one's cache holds the rows
        self.like, self.transform, self.family = sets.like, sets.transform, cells.family.inner
        self.n, self.log_offset = sets.n, np.broadcast_to(sets.log_offset, len(sets))
        self.box, self.rival = sets.box if model.noise else None, rival
        self.place, self.scores = cells.place.reshape(len(sets), -1), cells.table()
        self.shown = self.scores > -np.inf if rival else self.place >= 0
        if rival and not sets.items:
            self.scores = self.scores - _rival_handicaps(sets, cells.fits)[self.place]

    def best(self, among: np.ndarray | bool = True) -> np.ndarray:
        """(B,) the highest score that is shown."""
        return np.where(self.shown & among & (self.scores > -np.inf), self.scores, -np.inf).max(1)

    def leaders(self, data_sets: np.ndarray) -> FitBatch:
        """Their best fits."""
        specs = np.where(self.shown & (self.scores > -np.inf), self.scores, -np.inf).argmax(1)
        return self.fits.select(self.place[data_sets, specs[data_sets]])

    def rows(self, fits: FitBatch) -> dict[str, Any]:
        """Those of `Result.table` for these fits, by column."""
        specs, records, own = fits.layout.specs, fits.records, fits.layout.data_sets
        count = {spec: spec.n_parameters(self.like.d, self.options.equal_weights) for spec in self.specs}
        size, fit = np.array([count[spec] for spec in specs]), records["log_likelihood"] + self.log_offset[own]
        bic = 2 * (size * np.array([penalty("bic", 1, n) for n in self.n[own].tolist()]) - fit)
        floored = fits.floored | bool(self.family.floor_reason(self.like, None))
        return {
            "model": [spec.model.name for spec in specs],
            "n_components": fits.layout.sizes,
            "log_likelihood": fit,
            "n_parameters": size,
            "bic": bic,
            "icl": bic + 2 * records["entropy"],
            "aic": 2 * (size - fit),
            "n_iter": records["n_iter"],
            "status": np.where(floored, REGULARIZED, np.array([own.text for own in Status])[records["status"]]),
        }

    def labels(self, sets: DataSets, fits: FitBatch) -> Iterator[tuple[np.ndarray, Tensor]]:
        """In blocks: some data sets, and their rows' clusters (F, n), numbered as `Parameters.order` does."""
        family, layout, p = OverDataSets(self.family, sets), fits.layout, fits.parameters
        first = parts_of(p)[0].mean[:, 0] if family.gaussian else torch.zeros_like(p.weight)
        order = np.lexsort((first.cpu().numpy(), -p.weight.cpu().numpy().round(12), layout.owner))
        numbers = sets.tensor(order.argsort() - layout.bounds[layout.owner])
        for places, joint in family.log_joints(fits):
            assert layout.data_sets is not None
            own = numbers[sets.tensor(layout.members(places))].view(len(places), -1)
            yield layout.data_sets[places], own.gather(1, first_largest(joint))

    def log_prob(self, rows: Tensor, fits: FitBatch) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Likewise, the log densities (F, m) of new `used_cells` (B, m, D)."""
        lengths, layout = np.full(len(rows), rows.shape[1]), fits.layout
        sets = in_coordinates(self.like, rows, rows.new_ones(rows.shape[:2]), lengths, self.transform)
        offset = rows.new_zeros(rows.shape[:2])
        if self.transform is not None:
            offset = self.transform.log_offset(rows[:, :, : self.transform.width])
        for places, joint in OverDataSets(self.family, sets).log_joints(fits):
            assert layout.data_sets is not None
            own, density = sets.tensor(layout.data_sets[places]), joint.logsumexp(1)
            if self.box is not None:
                share = 1 - layout.total(fits.parameters.weight)[sets.tensor(places), None]
                noise = Background(share, self.box[0][own], self.box[1][own])
                density = density.logaddexp(share.log() + noise.log_density(sets.x[own]))
            yield layout.data_sets[places], density + offset[own]

    def logs(self, b: int) -> Tensor | None:
        """(d,) the columns that data set `b` has logs of."""
        return None if self.transform is None or self.transform.log_floor is None else self.transform.log_columns[b, 0]

    @torch.inference_mode()
    def results(self, b: int, source: Source, among: np.ndarray | bool = True) -> list[FitResult]:
        """The cells of data set `b`, scored on its `source`, whose coordinates are the same but for rounding."""
        if not len(chosen := np.flatnonzero(self.shown[b] & among)):
            return []
        fits = self.fits.select(self.place[b, chosen])

        def scored(rows: Source, specs: Any, options: Options) -> list[FitResult]:
            return results_of(rows, options, fits)

        # With tol=0 the columns for logs are not chosen again.
        found = fit_table_variants(source, fits.layout.specs, replace(self.options, tol=0), scored, self.logs(b))
        if self.rival and source.d == source.transform.continuous.d:
            found = [with_rival_handicap(source, result) for result in found if result.parameters is not None]
        by_kind = {self.kinds[result.spec]: result for result in found}
        return [replace(by_kind[kind], spec=spec) for spec, kind in self.kinds.items() if kind in by_kind]
