"""Fitting a whole grid of (model, K) cells from any kind of start, and scoring each on all rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple, Protocol

import numpy as np
import torch

from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each
from torchgmm.data.distinct import distinct_rows
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch, Status
from torchgmm.em.e_step import e_step
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.options import Options
from torchgmm.search.starts import INITS, TREE, single_starts
from torchgmm.search.strategy import from_starts, search
from torchgmm.search.trust import size_handicap


class Given(Protocol):
    def __call__(self, source: Source, specs: Sequence[ModelSpec], options: Options) -> FitBatch:
        """The caller's own start for these specs."""


class Strategy(NamedTuple):
    """A search other than the usual one. Cells that it gives up have no fit."""

    run: Callable[[Source, Sequence[ModelSpec], Options], Candidates | None]
    distinct: bool = True  # whether it may be given the distinct rows with their counts, in another order


Start = str | Given | Strategy  # a str is one of `starts.INITS`
_Begun = str | Given | Candidates  # the last is what a strategy found
Refine = Callable[[Candidates], Candidates]  # changes the specs of converged fits, such as their subspace sizes


def _started(source: Source, specs: Sequence[ModelSpec], start: _Begun, options: Options) -> Candidates:
    if start == "search":
        return search(source, specs, replace(options, compared=True))
    if isinstance(start, Candidates):
        return start
    if isinstance(start, str):
        starts = options.mixing.variations(single_starts(source, options.family, specs, start, options.seed))
        if options.tol is None:
            return from_starts(source, specs, starts, options)
    else:
        starts = options.mixing.variations(start(source, specs, options))
    # These are run on all rows, in no less than the rows' own precision, so that each step is the textbook one.
    candidates = Candidates(source, specs, options)
    candidates.dtype = torch.promote_types(candidates.dtype, source.dtype)
    if len(starts) > len(specs) and options.tol != 0:
        candidates.run_starts(starts, config.ON_A_SAMPLE)
    else:
        candidates.keep_best(starts)
    return candidates


def _converged(
    source: Source, specs: Sequence[ModelSpec], start: _Begun, options: Options, refine: Refine | None
) -> Candidates:
    candidates = _started(source, specs, start, options)
    if refine is not None:
        candidates.run_to_convergence()
        candidates = refine(candidates)
    if options.tol is None:
        candidates.run_to_convergence()
    else:
        if start == "search" or isinstance(start, Candidates) or refine is not None:
            candidates.fits = candidates.fits.restarted()
        candidates.run_to_tolerance(options.tol, momentum=start == "search")
    return candidates


def _unused_clusters(lone: Candidates) -> int:
    """The components of its one fit that are no row's likeliest."""
    fits, options = lone.fits, lone.options
    if not options.hard and fits.records["entropy"][0] < 0.9 * fits.statistics.n_k.min():
        return 0  # each row of such a component adds at least its share to the entropy
    request = EStepInput(fits.layout, fits.parameters, hard=True, mixing=options.mixing.at(lone.source, fits))
    [result] = e_step(lone.source, options.family, [request])
    return int((result.statistics.n_k == 0).sum())


def _with_every_cluster(lone: Candidates, start: _Begun, refine: Refine | None) -> Candidates:
    """Floors can blur clusters into one. A lone cell has no rival to be fair to, so it turns to hard assignments."""
    source, specs, options, floored = lone.source, lone.specs, lone.options, bool(lone.fits.floored[0])
    if not (floored or start in INITS) or not (unused := _unused_clusters(lone)):
        return lone
    hard = replace(options, hard=True)
    for attempt in [options] * (floored and start == "search") + [hard, replace(hard, floor_share=config.SHARP_FLOOR)]:
        other = _converged(source, specs, "kmeans++" if start == "search" else start, attempt, refine)
        if not (floored or other.fits.floored[0]):
            break  # an MLE that has nothing to do with floors stands, even if one component hides under another
        if (count := _unused_clusters(other)) < unused:
            lone, unused = other, count
        if not unused:
            break
    return lone


def _fitted(
    source: Source, specs: Sequence[ModelSpec], start: _Begun, options: Options, refine: Refine | None
) -> FitBatch:
    candidates = _converged(source, specs, start, options, refine)
    if len(specs) == 1 and specs[0].k > 1 and options.floor_share and not isinstance(start, Candidates):
        candidates = _with_every_cluster(candidates, start, refine)
    if candidates.options.hard == options.hard:
        candidates.lift_floors()
    return candidates.fits


def results_of(source: Source, options: Options, fits: FitBatch) -> list[FitResult]:
    """Each fit's final parameters, and the log-likelihood of exactly those, in float64."""
    outcomes = zip(fits.layout.specs, fits.records[["status", "n_iter"]].tolist(), strict=True)
    results = [FitResult(spec, Status(status).text, n_iter=n_iter) for spec, (status, n_iter) in outcomes]
    if not len(usable := np.flatnonzero(fits.usable)):
        return results
    family, mixing, scoring = options.family, options.mixing, partial(EStepInput, statistics=False)
    parts = family.sub_batches(source, fits.select(usable))
    requests = [
        scoring(
            own.layout, family.finished(own.layout, own.parameters), shortcut=shortcut, mixing=mixing.at(source, own)
        )
        for _, own, shortcut, _ in parts
    ]
    for part, request, scored in zip(parts, requests, e_step(source, family, requests), strict=True):
        bounds, records, floored = request.layout.bounds.tolist(), part.fits.records, part.fits.floored
        figures = zip(usable[part.places].tolist(), *scored.logs.tolist(), strict=True)
        for f, (place, classification, log_likelihood) in enumerate(figures):
            result, own = results[place], itemgetter(slice(bounds[f], bounds[f + 1]))
            if not np.isfinite(log_likelihood):
                result.status = Status.SINGULAR.text
                continue
            result.parameters, result.background = mixing.separated(each(own, request.parameters))
            result.regression = mixing.regression(
                result.parameters.weight, part.fits.mixing and each(own, part.fits.mixing)
            )
            result.log_likelihood = log_likelihood + source.log_offset
            result.entropy = log_likelihood - classification
            # A fit that has only been run on a sample has had this one E-step on all rows.
            history = records["history"][f] if result.n_iter else np.array([log_likelihood])
            result.history, result.n_iter = history + source.log_offset, len(history)
            result.handicap = float(records["handicap"][f]) + size_handicap(result.spec, source.n, source.d)
            result.n_starts, result.n_best_starts = records[["n_starts", "n_best_starts"]][f].tolist()
            result.trusted = not result.handicap
            result.floor = family.floor_reason(source, each(own, part.fits.floors) if floored[f] else None)
    return results


def _by_start(specs: Sequence[ModelSpec], start: Start) -> list[tuple[list[ModelSpec], Start]]:
    many = [spec for spec in specs if start == "search" and spec.k > config.MANY]
    return [(own, how) for own, how in [([s for s in specs if s not in many], start), (many, TREE)] if own]


@torch.inference_mode()
def fit_grid(
    source: Source, specs: Sequence[ModelSpec], start: Start, options: Options, refine: Refine | None = None
) -> list[FitResult]:
    """One `FitResult` for each of `specs`, in order. `refine` is applied to those that have subspace sizes."""
    # The hierarchy breaks ties by the rows' order, as mclust's does.
    if start in ("search", "kmeans++", "random", TREE) or (isinstance(start, Strategy) and start.distinct):
        source = source if options.mixing.by_row else distinct_rows(source)
    family = options.family
    found: dict[tuple[object, int], FitResult] = {}
    for batch in family.batches(list(dict.fromkeys(map(family.canonical, specs)))):
        found |= {spec[:2]: FitResult(spec, Status.SINGULAR.text) for spec in batch}  # unless `refine` keeps it
        for own, how in _by_start(batch, start):
            if (begun := how.run(source, own, options) if isinstance(how, Strategy) else how) is None:
                continue
            fits = _fitted(source, own, begun, replace(options, rough=how == TREE), refine if batch[0].dims else None)
            found |= {result.spec[:2]: result for result in results_of(source, options, fits)}
    results = (found[family.canonical(spec)[:2]] for spec in specs)
    return [replace(own, spec=own.spec._replace(model=spec.model)) for spec, own in zip(specs, results, strict=True)]
