"""Fitting many rows by way of ever larger samples, each of which starts from the last one's fits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import ModelSpec
from torchgmm.data.source import Source
from torchgmm.data.wild import bulk_of
from torchgmm.em.batch import FitBatch, concatenate
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.moves import Move, apply_moves
from torchgmm.search.options import Options
from torchgmm.search.outliers import wild_rows


def first_sample_rows(specs: Sequence[ModelSpec], d: int) -> int:
    return max(config.FIRST_SAMPLE, config.NUMBERS_PER_PARAMETER * max(spec.n_parameters(d) for spec in specs) // d)


def subsample_schedule(source: Source, specs: Sequence[ModelSpec]) -> list[Source]:
    """Samples of growing size, and then `source` itself."""
    rows = first_sample_rows(specs, source.d)
    samples = [] if source.resident and source.n_rows <= 2 * rows else [source.sample(rows)]
    while 3 * (rows := config.GROWTH * rows) <= source.n_rows and samples[-1].n_rows < source.sample_limit:
        samples.append(source.sample(rows))
    return [*samples, source]


def candidates_on(sample: Source, source: Source, specs: Sequence[ModelSpec], options: Options) -> Candidates:
    """With no fits yet. On a mere sample a collapse is no reason to give up, even if the caller wants no floors."""
    if sample is not source:
        to_beat = options.to_beat - source.log_offset  # which a sample does not have
        options = replace(options, floor_share=options.floor_share or 1.0, to_beat=to_beat)
    return Candidates(sample, specs, options, source.n)


def warm_start(larger: Candidates, smaller: Candidates, run: config.ShortRun, searching: bool = False) -> None:
    """Carry a sample's fits over to more rows."""
    source, fits = larger.source, smaller.fits
    if source.ranks.size > 1:  # each rank searched the sample alone, and machines round differently
        fits = source.ranks.agree(fits.to(torch.device("cpu")))
    fits = replace(fits.to(source.device).restarted(), floors=None)  # what collapsed on a sample may not here
    wanted = larger.standings.cells(fits.layout) >= 0
    if len(failed := np.flatnonzero(wanted & ~fits.usable)):
        larger.keep_best(fits.select(failed))
    if not len(usable := np.flatnonzero(wanted & fits.usable)):
        return
    starts, family = fits.select(usable), larger.options.family
    if not searching:
        larger.run_starts(starts, run)
    elif not len(wild := wild_rows(source, smaller.source, family, smaller.leader(), config.WILD_ROWS)):
        _run_or_carry_over(larger, smaller, starts, run)
    elif (bulk := bulk_of(source)) and bulk.wild_rows:
        # A typo drags a fit apart for a hundred steps. Raced against these starts, it is given up after a few.
        _start_at_wild_rows(larger, fits, wild)
        larger.run_starts(starts, config.AT_WILD_ROWS)
    else:
        larger.run_starts(starts, run)
        _start_at_wild_rows(larger, fits, wild)


@np.errstate(invalid="ignore")
def _run_or_carry_over(larger: Candidates, smaller: Candidates, starts: FitBatch, run: config.ShortRun) -> None:
    """Run the sample's fits on more rows, except those that trail so far that they are within their tolerance there."""
    source, standings, growth = larger.source, smaller.standings, larger.source.n / smaller.source.n
    cells = standings.cells(starts.layout)
    fits, scores = smaller.fits.select(smaller.place[cells]), smaller.scores()[cells]
    # On its sample's scale, a regular fit falls short of the optimum on many rows by half a nat for each parameter.
    regular = (fits.layout.sizes > 1) & (fits.records["handicap"] == 0) & ~fits.floored
    gain = np.where(regular, growth * fits.records["remaining"] + (growth - 1) * standings.sizes[cells] / 2, np.inf)
    behind = growth * (scores.max() - scores)
    settled = (behind > 0) & (gain <= growth * standings.tolerance(fits))
    gain, behind, settled, entropy = source.ranks.agree((gain, behind, settled, growth * fits.records["entropy"]))
    starts.records["remaining"] = gain
    larger.run_starts(starts.select(np.flatnonzero(~settled)), run)
    if settled.any():
        # They keep their distance from the leader, row for row, until the last E-step gives their own likelihood.
        price = larger.standings.penalty[larger.standings.cells(starts.layout)] + entropy * standings.with_entropy
        starts.records["log_likelihood"], starts.records["entropy"] = larger.scores().max() - behind + price, entropy
        larger.keep_best(concatenate([larger.fits, starts.select(np.flatnonzero(settled))]))


def _start_at_wild_rows(larger: Candidates, fits: FitBatch, wild: Tensor) -> None:
    """Give rows unlike any in the sample components of their own, or they would drag the sample's fits apart."""
    source, family = larger.source, larger.options.family
    specs = {(spec.model, spec.k): spec for spec in larger.specs}
    moves = [
        Move(specs[spec.model, spec.k + count], parent, new=tuple(range(count)))
        for parent, (spec, usable) in enumerate(zip(fits.layout.specs, fits.usable, strict=True))
        for count in range(1, len(wild) + 1)
        if usable and (spec.model, spec.k + count) in specs
    ]
    if moves:
        larger.run_starts(apply_moves(source, family, fits, moves, wild), config.AT_WILD_ROWS)
