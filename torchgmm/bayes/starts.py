"""Where SVI starts: EM's optima, and for cells that EM leaves without one, partitions and other models' optima."""

from dataclasses import replace

import numpy as np
import torch

from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.models import MODELS, ModelSpec, for_width
from torchgmm.core.tensors import each, join
from torchgmm.em.batch import FitBatch
from torchgmm.families.gaussian.degeneracy import column_variance
from torchgmm.families.gaussian.m_step import m_step, orthonormalise
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.starts import from_partitions
from torchgmm.search.candidates import Options
from torchgmm.search.grid import Start, fit_cells
from torchgmm.search.strategy import single_starts

Candidate = tuple[ModelSpec, Parameters]

_SAMPLE = 4000  # rows on which a partition is improved
_PARTITION_STEPS = 20
_OPTIMUM_STEPS = 3
_PARTITIONS = 3  # for a cell with no optimum


def split(layout: Layout, p: Parameters) -> list[Parameters]:
    """Each fit's own parameters."""
    return [each(lambda field: field[a:b], p) for a, b in zip(layout.bounds, layout.bounds[1:], strict=False)]  # noqa: B023


def _own(fit: ModelSpec, p: Parameters) -> Parameters:
    """A copy that autograd may use, with no axes that the model does not have."""
    return each(torch.clone, p._replace(axes=None) if fit.model.kind == "diagonal" else p)


def _ridge_step(target: Target, layout: Layout, s: Statistics, old: Parameters | None) -> Parameters:
    """An M-step with one small pseudo-row in each component, so that nothing is singular."""
    ridge = 2 * target.prior.rate * (target.scale if s.scatter.ndim == 2 else target.scale.diag())
    s = s._replace(n_k=s.n_k + 1, scatter=s.scatter + ridge)
    return m_step(layout, s, old, target.equal_weights, added=target.floor(layout, s.mean, column_variance(s)))


def _first_step(target: Target, layout: Layout, s: Statistics) -> Parameters:
    if layout.specs[0].model.kind == "diagonal" and s.scatter.ndim == 3:
        s = s._replace(scatter=s.scatter.diagonal(dim1=1, dim2=2))
    return _ridge_step(target, layout, s, None)


def _statistics(target: Target, layout: Layout, p: Parameters) -> Statistics:
    statistics = target.totals(layout, p, True).statistics
    assert statistics is not None
    return statistics


def _ridge_em(target: Target, layout: Layout, p: Parameters, steps: int) -> list[Candidate]:
    for _ in range(steps):
        p = _ridge_step(target, layout, _statistics(target, layout, p), p)
    return list(zip(layout.specs, split(layout, orthonormalise(layout, p)), strict=True))


def from_statistics(target: Target, starts: FitBatch, steps: int = _PARTITION_STEPS) -> list[Candidate]:
    found = []
    for batch in target.batches(starts.layout.specs):
        part = starts.select(np.array(batch))
        found += _ridge_em(target, part.layout, _first_step(target, part.layout, part.statistics), steps)
    return found


def _partitions(
    target: Target, fits: list[ModelSpec], optima: list[Candidate], start: Start, seed: int
) -> list[Candidate]:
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
        dealt = torch.from_numpy(np.arange(sample.n_rows) % np.array(ks)[:, None])
        found += from_statistics(on_sample, from_partitions(sample, lacking, dealt, ks))
    return found


def _borrowed(target: Target, optima: list[FitResult], options: Options) -> list[Candidate]:
    """For cells with no optimum, the best one with the same K. Unlike a sample, it has seen every stray row."""
    source, lacking = target.source, [cell.spec for cell in optima if cell.parameters is None]
    ks = {fit.k for fit in lacking}
    if unfitted := ks - {cell.spec.k for cell in optima if cell.parameters is not None}:
        spherical = [ModelSpec(for_width(MODELS["EII"], source.d), k) for k in sorted(unfitted)]
        optima = optima + fit_cells(source, spherical, "search", options)
    statistics: dict[int, Statistics] = {}
    full = any(fit.model.kind == "full" for fit in lacking)
    for cell in sorted(optima, key=lambda cell: -np.nan_to_num(cell.log_likelihood, nan=-np.inf)):
        if (p := cell.parameters) is not None and (k := cell.spec.k) in ks and k not in statistics:
            if full and p.axes is None:
                p = p._replace(axes=torch.ones_like(p.mean).diag_embed())
            layout = Layout([ModelSpec(MODELS["VVI" if p.axes is None else "VVV"], k)], source.device)
            statistics[k] = _statistics(target, layout, p)
    found, lacking = [], [fit for fit in lacking if fit.k in statistics]
    for batch in target.batches(lacking):
        layout = Layout([lacking[f] for f in batch], source.device)
        s = join([statistics[fit.k] for fit in layout.specs])
        found += _ridge_em(target, layout, _first_step(target, layout, s), _OPTIMUM_STEPS)
    return found


def best_starts(target: Target, optima: list[FitResult], start: Start, options: Options) -> dict[ModelSpec, Parameters]:
    """For each cell of EM's that has any, the candidate with the highest posterior density."""
    candidates = [(cell.spec, _own(cell.spec, cell.parameters)) for cell in optima if cell.parameters is not None]
    candidates += _partitions(target, [cell.spec for cell in optima], candidates, start, options.seed)
    if start == "search" and target.source.n_rows > _SAMPLE:
        candidates += _borrowed(target, optima, options)
    best: dict[ModelSpec, tuple[float, Parameters]] = {}
    for batch in target.batches([fit for fit, _ in candidates]):
        layout = Layout([candidates[c][0] for c in batch], target.source.device)
        improved = _ridge_em(target, layout, join([candidates[c][1] for c in batch]), _OPTIMUM_STEPS)
        chart = target.chart(layout.specs, [p for _, p in improved])
        heights = target.at_anchor(chart, integrate=False)
        for (fit, p), height in zip(improved, heights.tolist(), strict=True):
            if height > best.get(fit, (-np.inf,))[0]:
                best[fit] = height, p
    return {fit: p for fit, (_, p) in best.items()}
