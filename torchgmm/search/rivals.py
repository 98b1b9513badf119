"""Rivals to the best Gaussian mixture, whose extra components may only be standing in for skew, tails or outliers.

They are there to explain the rows with fewer clusters. So they compete at the winner's own K only if no smaller K was
asked for, or if one wins below it and is then overwhelmingly worse than one at that K.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.criteria import OVERWHELMING, penalty
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import FACTOR_MODELS, FAMILIES, ModelSpec, for_width, get_model
from torchgmm.data.logs import positive_columns
from torchgmm.data.source import Source
from torchgmm.data.ties import ties_of
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.grid import Strategy, fit_grid
from torchgmm.search.log_columns import best_at_each_k, gaussian_joint, likeliest_log_columns
from torchgmm.search.options import Options
from torchgmm.search.split_merge import SplitAndMerge
from torchgmm.search.starts import from_partitions, search_starts
from torchgmm.search.subsamples import candidates_on, subsample_schedule, warm_start
from torchgmm.search.variants import fit_variants


def _score_on(candidates: Candidates, plain: Source, winner: FitResult, lead: float) -> float:
    """The Gaussian winner's score with that `lead`, on the candidates' sample and in its coordinates."""
    sample, options = candidates.source, candidates.options
    raw, weight = sample.input_rows(), sample.rows().weight
    joint = gaussian_joint(plain, winner, raw)
    density = joint.amax(1) if options.criterion == "icl" else joint.logsumexp(1)
    density += plain.transform.log_offset(raw) - sample.transform.log_offset(raw)
    size = winner.spec.n_parameters(plain.d, options.equal_weights)
    charge = (penalty(options.criterion, size, plain.n) + winner.handicap - lead) * sample.n / plain.n
    return float(density.sum() if weight is None else density @ weight) - charge


def _chance(sample: Source) -> float:
    """Nats by which a better model may trail on these rows, by chance or for want of a better start."""
    return OVERWHELMING + sample.n**0.5


def _contenders(candidates: Candidates, top: int, ahead: bool = False) -> list[ModelSpec]:
    """The few cells that trail only by chance, or are `ahead`, if one of them has under `top` components."""
    specs, scores = candidates.specs, candidates.scores()
    bar = candidates.standings.to_beat - (0 if ahead else _chance(candidates.source))
    close = [specs[cell] for cell in (-scores).argsort(kind="stable") if scores[cell] > bar]
    fewer = [spec for spec in close if spec.k < top]
    if not fewer and any(spec.k < top for spec in specs):
        return []
    # The best at each K stays: on more rows, an extra component pays a smaller share of its price.
    best = {spec.k: spec for spec in reversed(close)}
    return list(dict.fromkeys([*close[: config.RIVALS_KEPT], *fewer[: config.RIVALS_KEPT], *best.values()]))


def from_gaussians(
    plain: Source,
    parents: Sequence[FitResult],
    source: Source,
    specs: Sequence[ModelSpec],
    options: Options,
    lead: float = 0.0,
) -> Candidates | None:
    """A short search from the clusters of the `parents`, the last of which is the winner.

    `lead` is by how many nats a rival with fewer components has already beaten it.
    """
    first, *larger = subsample_schedule(source, specs)
    raw, top = first.input_rows(), parents[-1].spec.k + (lead > 0)
    labels = torch.stack([gaussian_joint(plain, parent, raw).argmax(1) for parent in parents])
    starts = from_partitions(first, options.family, specs, labels, [parent.spec.k for parent in parents])

    def beside_winner(sample: Source, specs: Sequence[ModelSpec]) -> Candidates:
        candidates = candidates_on(sample, source, specs, options)
        if sample is first or sample is not source:  # a pass over all rows would cost more than it saves
            candidates.standings.to_beat = _score_on(candidates, plain, parents[-1], lead)
        return candidates

    candidates, rng = beside_winner(first, specs), np.random.default_rng(options.seed)
    candidates.run_starts(options.mixing.variations(starts), config.RIVALS.run)
    rounds = SplitAndMerge(candidates, rng)
    rounds.run(config.RIVALS)
    if _contenders(candidates, top):
        rounds.run(config.LEADERS)
    if _contenders(candidates, top, ahead=True):  # a likely answer deserves starts of its own
        fresh, close = search_starts(first, options.family, specs, rng), _contenders(candidates, top)
        fresh = fresh.select(np.flatnonzero([spec in close for spec in fresh.layout.specs]))
        candidates.run_starts(options.mixing.variations(fresh), config.FIRST_STARTS)
        rounds.run(config.RIVALS)
        rounds.run(config.LEADERS)
    if not larger and not _contenders(candidates, top):
        return candidates.restricted([spec for spec in specs if spec.k < top] or specs)
    for sample in larger:
        if not (specs := source.ranks.agree(_contenders(candidates, top))):
            return None
        smaller, candidates = candidates, beside_winner(sample, specs)
        warm_start(candidates, smaller, config.ON_A_SAMPLE)
    return candidates


def stray_handicap(smallest: Any, n: Any) -> Any:
    """In nats. A rival is there to do without components for stray rows, so one whose `smallest` weight says that it
    has any needs overwhelming evidence. The arguments may be arrays."""
    return OVERWHELMING * ((smallest < config.STRAY_SHARE) & (smallest * n < config.STRAY_ROWS))


def box_flattery(noise_rows: Any, finest: Tensor | None, width: Tensor) -> Any:
    """In nats. Noise counts as two parameters, so it could pass for a cheap cluster. But its box is fitted too.

    Each of the box's faces flatters it by about a nat. On values rounded to steps of `finest` (..., d), its `width`
    lacks half a step at each end.
    """
    rounding = 0.0 if finest is None else (finest.nan_to_num(posinf=0.0) / width).log1p().sum(-1).cpu().numpy()
    return 2.0 * width.shape[-1] + noise_rows * rounding


def with_rival_handicap(source: Source, result: FitResult) -> FitResult:
    assert result.parameters is not None
    handicap = stray_handicap(float(result.parameters.weight.min()), source.n)
    if (box := result.background) is not None:
        ties = ties_of(source)
        handicap += box_flattery(source.n * float(box.share), ties.finest if ties else None, box.high - box.low)
    return replace(result, handicap=result.handicap + float(handicap))


def may_take_logs(source: Source, options: Options) -> bool:
    assert isinstance(options.family, Gaussian)
    # A reg_covar in the data's units means nothing on the log scale.
    return source.transform.projection is None and not options.family.reg_covar and bool(positive_columns(source).any())


def other_shapes(source: Source, leaders: dict[int, FitResult], winner: FitResult, options: Options) -> list[FitResult]:
    """Fits with a suffix, from the `leaders`: the best plain fit at each K."""
    top = winner.spec.k
    parents = [leaders[k] for k in sorted(leaders) if k <= top][-config.RIVAL_KS :]
    fewer = parents[:-1] or parents
    models = FAMILIES["all"] if top <= config.RIVAL_MODELS_UP_TO else [winner.spec.model]
    names = list(dict.fromkeys(for_width(model, source.d).name for model in models))
    suffixes, columns = ["+t", "+noise"], None
    if may_take_logs(source, options):
        suffixes.insert(0, "+log")
        columns = likeliest_log_columns(source, fewer, options, torch.zeros_like(positive_columns(source)))
    specs = [ModelSpec(get_model(name + suffix), p.spec.k) for suffix in suffixes for p in parents for name in names]
    score, scores = partial(options.score, source), [options.score(source, winner)]

    def fit(rows: Source, own: Sequence[ModelSpec], how: Options) -> list[FitResult]:
        start = Strategy(partial(from_gaussians, source, parents, lead=max(scores) - scores[0]))
        found = fit_grid(rows, own, start, how)
        found = [result if result.parameters is None else with_rival_handicap(source, result) for result in found]
        scores.extend(score(result) for result in found if result.spec.k < top)
        return found

    results = [result for result in fit_variants(source, specs, options, fit, columns) if result.parameters is not None]
    return admitted(results, winner, len(parents) == 1, score)


def admitted(
    rivals: list[FitResult], winner: FitResult, fewest: bool, score: Callable[[FitResult], float]
) -> list[FitResult]:
    """The `rivals` that may compete with the plain `winner`. `fewest` says that no smaller K was asked for."""
    below = [rival for rival in rivals if rival.spec.k < winner.spec.k]
    best_below, best = (max(map(score, some), default=-np.inf) for some in (below, rivals))
    return rivals if fewest or score(winner) < best_below < best - OVERWHELMING else below


def _single_groups(source: Source, results: Sequence[FitResult], best: float, options: Options) -> list[FitResult]:
    """Factor models, if one could score above `best`. On few rows, two spheres are cheaper than one full covariance."""
    full = [result for result in results if result.spec.k == 1 and result.spec.model.kind == "full"]
    if not full:
        return []
    bound = np.inf if full[0].floor or full[0].parameters is None else full[0].log_likelihood
    specs = [
        spec
        for spec in (ModelSpec(model, 1) for model in FACTOR_MODELS)
        if (size := spec.n_parameters(source.d)) < full[0].spec.n_parameters(source.d)
        and bound - penalty(options.criterion, size, source.n) > best
    ]
    found = fit_variants(source, specs, options, lambda rows, own, how: fit_grid(rows, own, "random", how))
    return [result for result in found if result.parameters is not None]


def rival_results(source: Source, results: Sequence[FitResult], options: Options) -> list[FitResult]:
    """More cells for the table, given the `results` of the plain Gaussian models."""
    score = partial(options.score, source)
    classic = [result for result in results if result.spec.model.kind != "subspace"]
    leaders = best_at_each_k(source, classic, options)
    if not leaders or (winner := max(leaders.values(), key=score)).spec.k > config.RIVALS_UP_TO:
        return []
    rivals = other_shapes(source, leaders, winner, options)
    best = max([*results, *rivals], key=score)
    return rivals + (_single_groups(source, classic, score(best), options) if best.spec.k > 1 else [])
