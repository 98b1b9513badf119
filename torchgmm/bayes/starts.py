"""Where SVI starts: EM's optima, and for cells that EM leaves without one, partitions."""

from dataclasses import replace

import numpy as np
import torch

from torchgmm.bayes.target import Target
from torchgmm.core.layout import Layout
from torchgmm.core.models import Fit
from torchgmm.core.tensors import Parameters, Statistics, each, join
from torchgmm.em.fits import Fits
from torchgmm.em.grid import Start
from torchgmm.em.m_step import m_step, orthonormalise
from torchgmm.em.search import single_starts
from torchgmm.em.starts import from_partitions

Candidate = tuple[Fit, Parameters]

_SAMPLE = 4000  # rows on which a partition is improved
_PARTITION_STEPS = 20
_OPTIMUM_STEPS = 3
_PARTITIONS = 3  # for a cell with no optimum


def split(layout: Layout, p: Parameters) -> list[Parameters]:
    """Each fit's own parameters."""
    return [each(lambda field: field[a:b], p) for a, b in zip(layout.bounds, layout.bounds[1:], strict=False)]  # noqa: B023


def _ridge_step(target: Target, layout: Layout, s: Statistics, old: Parameters | None) -> Parameters:
    """An M-step with one small pseudo-row in each component, so that nothing is singular."""
    ridge = 2 * target.prior.rate * (target.scale if s.scatter.ndim == 2 else target.scale.diag())
    return m_step(layout, s._replace(mass=s.mass + 1, scatter=s.scatter + ridge), old, target.equal_weights)


def _ridge_em(target: Target, layout: Layout, p: Parameters, steps: int) -> list[Candidate]:
    for _ in range(steps):
        statistics = target.totals(layout, p, True).statistics
        assert statistics is not None
        p = _ridge_step(target, layout, statistics, p)
    return list(zip(layout.fits, split(layout, orthonormalise(layout, p)), strict=True))


def from_statistics(target: Target, starts: Fits, steps: int = _PARTITION_STEPS) -> list[Candidate]:
    found = []
    for batch in target.batches(starts.layout.fits):
        part = starts.select(np.array(batch))
        if part.layout.fits[0].model.kind == "diagonal" and part.statistics.scatter.ndim == 3:
            part = part.diagonal()
        found += _ridge_em(target, part.layout, _ridge_step(target, part.layout, part.statistics, None), steps)
    return found


def _partitions(target: Target, fits: list[Fit], optima: list[Candidate], start: Start, seed: int) -> list[Candidate]:
    source, fitted = target.source, {fit for fit, _ in optima}
    lacking, sample = [fit for fit in fits if fit not in fitted], source.sample(_SAMPLE)
    on_sample, found = replace(target, source=sample), []
    if start == "search":
        # On few rows the prior matters, and the best mode need not lie near the best likelihood.
        wanted = [fits if sample is source else lacking, *[lacking] * (_PARTITIONS - 1)]
        for attempt, cells in enumerate(filter(None, wanted)):
            found += from_statistics(on_sample, single_starts(sample, cells, "kmeans++", seed + attempt))
    elif lacking and isinstance(start, str):
        found = from_statistics(on_sample, single_starts(source, lacking, start, seed))
    elif lacking and callable(start):
        return from_statistics(target, start(lacking))
    fitted |= {fit for fit, _ in found}
    if lacking := [fit for fit in lacking if fit not in fitted]:  # more components than distinct rows
        ks = sorted({fit.k for fit in lacking})
        dealt = torch.arange(sample.n_rows) % torch.tensor(ks)[:, None]
        found += from_statistics(on_sample, from_partitions(sample, lacking, dealt, ks))
    return found


def best_starts(
    target: Target, fits: list[Fit], optima: list[Candidate], start: Start, seed: int
) -> dict[Fit, Parameters]:
    """For each of `fits` that has any, the candidate with the highest posterior density."""
    candidates = optima + _partitions(target, fits, optima, start, seed)
    best: dict[Fit, tuple[float, Parameters]] = {}
    for batch in target.batches([fit for fit, _ in candidates]):
        layout = Layout([candidates[c][0] for c in batch], target.source.device)
        improved = _ridge_em(target, layout, join([candidates[c][1] for c in batch]), _OPTIMUM_STEPS)
        chart = target.chart(layout.fits, [p for _, p in improved])
        heights = target.at_anchor(chart, integrate=False)
        for (fit, p), height in zip(improved, heights.tolist(), strict=True):
            if height > best.get(fit, (-np.inf,))[0]:
                best[fit] = height, p
    return {fit: p for fit, (_, p) in best.items()}
