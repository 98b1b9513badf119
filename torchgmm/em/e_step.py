"""One pass over a source, for any number of batches of fits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.tensors import join, take
from torchgmm.data.source import Source
from torchgmm.families.gaussian.missing import lanes as missing
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.routes import choice as routes
from torchgmm.families.gaussian.routes.accumulator import EStepInput, Lane, tiles_for


class EStepResult(NamedTuple):
    """Per fit, in working coordinates. With hard or given labels, both likelihoods are the classification one."""

    logs: Tensor  # (2, F): the two likelihoods
    statistics: Statistics | None
    cancellation: np.ndarray  # see routes.cancellation

    @property
    def classification(self) -> Tensor:
        """Σ log of each row's largest joint density."""
        return self.logs[0]

    @property
    def log_likelihood(self) -> Tensor:
        return self.logs[1]


def _allowed(source: Source, job: EStepInput) -> float:
    """The cancellation that float64 may bear."""
    if not job.statistics:  # the figure will be reported, so its error is bounded for the whole sum
        return min(1e6, max(1e3, 1e8 / source.n))
    return 1e8 if job.dtype == torch.float32 else 1e6


class _Plan:
    """A job shared out among lanes."""

    def __init__(self, source: Source, job: EStepInput) -> None:
        layout, p = job.layout, job.parameters
        self.layout, self.cancellation = layout, routes.cancellation(layout, p, source.variance)
        choice = layout, p, job.dtype, self.cancellation, _allowed(source, job), job.statistics
        shares = missing.choose(*choice) if source.has_missing else routes.choose(*choice, job.shortcut)
        lane = missing.lane if source.has_missing else Lane
        self.shares = [fits for _, _, fits in shares if fits is not None]
        self.lanes: list[Any] = [
            lane(source, (job if fits is None else job.select(fits))._replace(dtype=dtype), route)
            for route, dtype, fits in shares
        ]

    def finish(self, source: Source) -> EStepResult:
        parts = [lane.finish(source) for lane in self.lanes]
        logs, statistics = parts[0]
        if self.shares:
            layout, fits = self.layout, np.concatenate(self.shares)
            logs = torch.cat([part for part, _ in parts], 1)[:, layout.tensor(fits.argsort())]
            if statistics is not None:
                statistics = join([part for _, part in parts if part is not None])
                statistics = take(statistics, layout.tensor(layout.members(fits).argsort()))
        return EStepResult(logs.cumsum(0).mul_(math.log(2)), statistics, self.cancellation)


def e_step(source: Source, jobs: Sequence[EStepInput]) -> list[EStepResult]:
    """Read the rows once. A fit with NaN parameters gets NaN totals, and leaves the others alone.

    With missing cells, likelihoods are of the observed cells, and statistics are the expected complete-data ones.
    """
    plans = [_Plan(source, job) for job in jobs]
    lanes = [lane for plan in plans for lane in plan.lanes]
    for chunk in (missing.chunks_for if source.has_missing else tiles_for)(source, lanes):
        for lane in lanes:
            lane.add(chunk)
    return [plan.finish(source) for plan in plans]
