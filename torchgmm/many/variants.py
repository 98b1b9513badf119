"""Every cell of a batch: the models asked for, suffix by suffix, and under models="auto" their rivals."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.criteria import OVERWHELMING
from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec, get_model
from torchgmm.data.distinct import distinct_rows
from torchgmm.data.typed import continuous_part
from torchgmm.em.batch import concatenate
from torchgmm.em.softmax import first_largest
from torchgmm.families.discrete.models import beside_items
from torchgmm.many.bins import Binned
from torchgmm.many.cells import Cells
from torchgmm.many.data_sets import DataSets
from torchgmm.many.family import OverDataSets
from torchgmm.many.found import Found
from torchgmm.many.reading import Batch, padded
from torchgmm.many.search import RACE, improve, search
from torchgmm.search import config
from torchgmm.search.log_columns import likeliest_log_columns
from torchgmm.search.options import Options
from torchgmm.search.rivals import box_flattery
from torchgmm.search.starts import single_starts

_RIVAL_TOLERANCE = 0.1  # for each nat behind; most rivals only creep towards the plain fit that they hold

Fitted = tuple[Found, DataSets]
Fitter = Callable[[DataSets, np.ndarray], Found]  # of the data sets that a mask (B,) wants


def positive_columns(batch: Batch, sets: DataSets) -> Tensor:
    """(B, d)."""
    rows, sets = padded(batch.rows).to(sets.x.device)[:, :, : sets.measured.d], sets.whole
    return ~((rows <= 0) & (sets.weight > 0)[:, :, None]).any(1) & (sets.variance > 0)


def _log_columns(batch: Batch, found: Found, among: np.ndarray, columns: Tensor) -> Tensor:
    """`columns` (B, d), chosen again for each data set from its best fits `among` (B, S) these."""
    columns, scores = columns.clone(), np.where(among & found.shown, found.scores, -np.inf)
    best = np.stack([np.where(found.ks == k, scores, -np.inf).max(1) for k in found.ks], 1)
    for b in np.flatnonzero((scores > -np.inf).any(1)).tolist():
        source, logged = batch.call.source(batch.places[b]), found.logs(b)
        results = found.results(b, source, (scores[b] == best[b]) & (scores[b] > -np.inf))
        logged = torch.zeros_like(columns[b]) if logged is None else logged
        columns[b] = likeliest_log_columns(continuous_part(source), results, found.options, logged)
    return columns


def _on_logs(batch: Batch, sets: DataSets, choice: np.ndarray, fit: Fitter, bar: np.ndarray | float) -> list[Fitted]:
    """On the logs that `sets` have; and again where there is a `choice` (B,), and the clusters call for others."""
    assert sets.transform is not None
    first = sets.transform.log_columns[:, 0]
    found = fit(sets, first.any(1).cpu().numpy())
    choice = choice & (found.best() > bar - OVERWHELMING - np.sqrt(sets.n)) & (found.options.tol != 0)
    second = _log_columns(batch, found, choice[:, None], first)
    if not (changed := (first != second).any(1).cpu().numpy()).any():
        return [(found, sets)]
    other = fit(others := batch.data_sets(second), changed)
    better = (other.best() > found.best())[:, None]
    found.shown, other.shown = found.shown & ~better, other.shown & better
    return [(found, sets), (other, others)]


def _from_own_starts(batch: Batch, cells: Cells) -> None:
    """Each data set starts exactly as it would alone."""
    options, parts = batch.call.plan.options, []
    for place in batch.places:
        start = batch.call.start(place, source := batch.call.source(place))
        if isinstance(start, str):
            source = source if start == "hierarchical" else distinct_rows(source)
            parts.append(single_starts(source, cells.family.inner, cells.specs, start, options.seed))
        else:
            parts.append(start(source, cells.specs, Options(cells.family.inner)))
    starts, owners = concatenate(parts), np.arange(len(parts)).repeat(list(map(len, parts)))
    starts.layout = Layout(starts.layout.specs, starts.layout.device, owners)
    starts, cells.dtype = cells.options.mixing.variations(starts), torch.promote_types(cells.dtype, batch.like.dtype)
    if len(starts) > len(owners) and options.tol != 0:
        cells.run_starts(starts, config.ON_A_SAMPLE._replace(abandoned_share=0.0))
    else:
        cells.keep_best(starts)
    cells.finish(searched=False)


def _named(batch: Batch, specs: list[ModelSpec], options: Options, sets: DataSets, wanted: np.ndarray) -> Found:
    cells = Cells(sets, specs, options)
    if batch.call.searched:
        search(cells, wanted[:, None].repeat(len(cells.specs), 1))
    else:
        _from_own_starts(batch, cells)
    return Found(cells, options)


def _rival(
    plain: Found, plain_sets: DataSets, suffix: str, ks: np.ndarray, sets: DataSets, wanted: np.ndarray
) -> Found:
    """Fits from the clusters of the best `plain` fit at each K, for those that the mask `ks` (B, S) has."""
    specs = [ModelSpec(get_model(spec.model.name + suffix), spec.k) for spec in plain.kinds]
    cells = Cells(sets, [beside_items(sets.like.transform, spec) for spec in specs], plain.options)
    if isinstance(sets, Binned) and sets is not plain_sets:
        plain_sets = Binned(plain_sets.whole, sets)
    family, chosen, cells.standings.bar = OverDataSets(plain.family, plain_sets), ks & wanted[:, None], plain.best()
    cells.standings.slope = _RIVAL_TOLERANCE
    if specs[0].model.noise:
        cells.standings.bar += box_flattery(0, None, sets.box[1])  # the least that it can be
    for k in np.unique(cells.ks).tolist():
        here, scores = chosen & (cells.ks == k), np.where(plain.ks == k, plain.scores, -np.inf)
        if len(own := np.flatnonzero(here.any(1))):
            parents = plain.fits.select(plain.place[own, scores[own].argmax(1)])
            for places, joint in family.log_joints(parents, cells.dtype):
                cells.add(own[places], first_largest(joint), here[own[places]])
    cells.run(RACE)
    improve(cells, chosen)
    cells.finish()
    return Found(cells, plain.options, rival=True)


def _rivals(batch: Batch, plain: Found, sets: DataSets) -> list[Fitted]:
    """As `other_shapes`: with fewer components than the winner, and with as many only where one of those wins."""
    best, top = plain.best(), plain.ks[plain.scores.argmax(1), None]
    fitted = np.stack([plain.best(plain.ks == k) > -np.inf for k in plain.ks], 1)
    fewer = ((plain.ks < top) | (plain.ks == plain.ks[0])) & fitted
    positive = positive_columns(batch, sets) & (not batch.call.plan.reg_covar)
    choice = positive.sum(1).cpu().numpy() > 1
    first = _log_columns(batch, plain, fewer & choice[:, None], positive)
    logs = batch.data_sets(first) if first.any() else None

    def fit(ks: np.ndarray) -> list[Fitted]:
        wanted, suffixes = np.any(ks, axis=1), ["+t"] if sets.items else ["+t", "+noise"]
        found = [(_rival(plain, sets, suffix, ks, sets, wanted), sets) for suffix in suffixes if wanted.any()]
        if logs is None or not (first.any(1).cpu().numpy() & wanted).any():
            return found
        return _on_logs(batch, logs, choice, partial(_rival, plain, sets, "+log", ks), best) + found

    below = fit(fewer)
    best_below = np.max([np.full(len(sets), -np.inf), *(own.best() for own, _ in below)], 0)
    level = fit((plain.ks == top) & ~fewer & (best_below > best)[:, None])
    admitted = np.any([own.best() > best_below + OVERWHELMING for own, _ in level], 0)
    for own, _ in level:
        own.shown &= admitted[:, None]
    return below + level


def fit_batch(batch: Batch, specs: list[ModelSpec], options: Options) -> list[Fitted]:
    """A data set that a model cannot be fitted to shows none of its cells."""
    plan, sets, found = batch.call.plan, batch.data_sets(), []
    for suffix in dict.fromkeys(spec.model.suffix for spec in specs):
        own = [spec for spec in specs if spec.model.suffix == suffix]
        fit = partial(_named, batch, own, options)
        if not own[0].model.log:
            found.append((fit(sets, np.ones(len(sets), bool)), sets))
        elif (positive := positive_columns(batch, sets)).any():
            found += _on_logs(batch, batch.data_sets(positive), positive.sum(1).cpu().numpy() > 1, fit, -np.inf)
    if plan.models is None and batch.call.searched and sets.measured.d and not (sets.items and sets.items.censored):
        found += _rivals(batch, *found[0])
    return found
