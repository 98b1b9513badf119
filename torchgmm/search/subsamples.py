"""Fitting many rows by way of ever larger samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.search.candidates import Candidates, Options
from torchgmm.search.moves import Move, apply_moves
from torchgmm.search.outliers import wild_rows
from torchgmm.search.split_merge import Effort

_FIRST_SAMPLE = 2000
_GROWTH = 8
_WILD_ROWS = 3
SAMPLE_LOOSENESS = 0.1


def first_rows(cells: Sequence[ModelSpec], d: int) -> int:
    return max(_FIRST_SAMPLE, 20 * max(cell.n_parameters(d) for cell in cells) // d)


def ladder(source: Source, rows: int) -> list[Source]:
    """Samples of growing size, and then all rows: each leaves the next little to do."""
    rungs = [] if source.resident and source.n_rows <= 2 * rows else [source.sample(rows)]
    while 3 * (rows := _GROWTH * rows) <= source.n_rows and rungs[-1].n_rows < source.sample_limit:
        rungs.append(source.sample(rows))
    return [*rungs, source]


def sample_options(options: Options, sample: Source, source: Source) -> Options:
    """On a mere sample, a collapse is no reason to give up a fit, even if the caller wants no floors."""
    return options if sample is source or options.reg_covar != 0 else replace(options, reg_covar=None)


def climb(
    table: Candidates,
    source: Source,
    cells: Sequence[ModelSpec],
    options: Options,
    population: float,
    searching: bool = False,
) -> Candidates:
    """Carry a sample's fits over to more rows."""
    larger = Candidates(source, cells, options, population)
    fits = table.fits
    if source.ranks.size > 1:  # each rank searched the sample alone, and machines round differently
        fits = source.ranks.agree(fits and fits.to(torch.device("cpu")))
    if fits is None:
        return larger
    fits = replace(fits.to(source.device).restarted(), floors=None)  # what collapsed on a sample may not here
    wanted = larger.standings.cells(fits.layout) >= 0
    larger.keep_best(fits.select(np.flatnonzero(wanted & ~fits.usable)))
    final = source.n == population and not searching
    larger.run_starts(fits.select(np.flatnonzero(wanted & fits.usable)), 0.0 if final else SAMPLE_LOOSENESS)
    if searching and fits.usable.any():
        _make_room(larger, fits, wild_rows(source, table.source, table.leader(), _WILD_ROWS))
    return larger


def _make_room(table: Candidates, fits: FitBatch, wild: Tensor) -> None:
    """Give rows unlike any in the sample components of their own, or they would drag the sample's fits apart."""
    cells = {cell[:2]: cell for cell in table.cells}
    moves = [
        Move(cells[fit.model, fit.k + count], donor, births=tuple(range(count)))
        for donor, (fit, usable) in enumerate(zip(fits.layout.specs, fits.usable, strict=True))
        for count in range(1, len(wild) + 1)
        if usable and (fit.model, fit.k + count) in cells
    ]
    if moves:
        table.run_starts(apply_moves(fits, moves, table.source.variance.sqrt(), wild), SAMPLE_LOOSENESS, Effort().haste)
