"""The search: partitions of a sample, then rounds of splits and merges, then ever more of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from torchgmm.core import hardware
from torchgmm.core.criteria import too_many_parameters
from torchgmm.core.models import WIDE, ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, concatenate
from torchgmm.families.base import Family
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.confirm import confirm_leader
from torchgmm.search.options import Options
from torchgmm.search.split_merge import SplitAndMerge
from torchgmm.search.starts import cheap_single_starts, search_starts
from torchgmm.search.subsamples import candidates_on, subsample_schedule, warm_start

FirstStarts = Callable[[Source, Family, Sequence[ModelSpec], np.random.Generator], FitBatch]


def from_starts(source: Source, specs: Sequence[ModelSpec], starts: FitBatch, options: Options) -> Candidates:
    """EM from just these starts, by way of subsamples where that saves time."""
    cheap = source.resident and source.n_rows * sum(spec.k for spec in specs) <= hardware.CHEAP_E_STEP
    candidates = None
    for sample in [source] if cheap else subsample_schedule(source, specs):
        smaller, candidates = candidates, candidates_on(sample, source, specs, options)
        run = config.TO_CONVERGENCE if sample is source else config.ON_A_SAMPLE
        if smaller is None:
            candidates.run_starts(starts, run)
        else:
            warm_start(candidates, smaller, run)
    assert candidates is not None
    return candidates


def _with_neighbours(specs: Sequence[ModelSpec], source: Source) -> list[ModelSpec]:
    """A cell is found by splits and merges, so its neighbours in K are searched too, whether asked for or not."""
    grid = {(spec.model, spec.k): spec for spec in specs}
    ks = {spec.k for spec in specs}
    if len(ks) == max(ks) >= config.FULL_RANGE:
        return list(specs)
    for spec in specs:
        for k in (spec.k - 1, spec.k + 1) if spec.k > 1 else ():
            beside = ModelSpec(spec.model, k, (max(spec.dims),) * k if spec.dims else ())
            if k > 1 and not too_many_parameters(beside, source.n, source.d):
                grid.setdefault((spec.model, k), beside)
    return list(grid.values())


def _split_and_merged(
    source: Source, specs: Sequence[ModelSpec], options: Options, first_starts: FirstStarts
) -> Candidates:
    rng, grid = np.random.default_rng(options.seed), _with_neighbours(specs, source)
    first, *larger = subsample_schedule(source, grid)
    candidates = candidates_on(first, source, grid, options)
    starts = options.mixing.variations(first_starts(first, options.family, grid, rng))
    candidates.run_starts(starts, config.FIRST_STARTS)

    last_round_in_full = bool(larger) and source.n_rows <= config.SEARCHED_IN_FULL
    effort = config.EVERY_WIDE_CELL if source.d > WIDE else config.EVERY_CELL
    rounds = SplitAndMerge(candidates, rng)
    rounds.run(effort._replace(rounds=effort.rounds - last_round_in_full))
    if not larger and source.d <= WIDE and candidates.doubtful().any():
        rounds.run(effort._replace(rounds=1))  # where rows are scarce, many starts are lost to small components
    rounds.run(config.LEADERS)

    for sample in larger:
        smaller, candidates = candidates, candidates_on(sample, source, specs if sample is source else grid, options)
        warm_start(candidates, smaller, config.ON_A_SAMPLE, searching=True)
        rounds = SplitAndMerge(candidates, np.random.default_rng([options.seed, sample.n_rows]))
        if sample is source and last_round_in_full:
            rounds.run(config.ON_ALL_ROWS)
        rounds.run(config.AFTER_A_LARGE_SAMPLE if sample is source and len(larger) > 1 else config.ON_MORE_ROWS)
    return candidates.restricted(specs)


def search(
    source: Source, specs: Sequence[ModelSpec], options: Options, first_starts: FirstStarts = search_starts
) -> Candidates:
    """The best fit that can be found for each of `specs`, converged."""
    candidates = _split_and_merged(source, specs, options, first_starts)
    candidates.run_to_convergence()
    small = source.resident and source.n_rows <= 2 * config.FIRST_SAMPLE
    if len({spec.k for spec in specs}) == 1 and specs[0].k > 1:
        # One K has few neighbours to learn from, and a race can drop the start that would have ended best.
        starts = cheap_single_starts(source, options.family, specs, options.seed)
        if not small:
            options = replace(options, to_beat=candidates.scores().max() + source.log_offset)
        plain = from_starts(source, specs, starts, options)
        plain.run_to_convergence()
        candidates.keep_best(concatenate([candidates.fits, plain.fits]))
        candidates.run_to_convergence()
    if small and source.d <= WIDE:
        confirm_leader(candidates)
    return candidates
