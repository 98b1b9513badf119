"""Starting points for MAP: EM's optima, and where EM has none, partitions of the rows and other models' optima.

Each is improved by a few steps of EM with a ridge from the prior, and the one of highest posterior density is used.
"""

from dataclasses import replace

import numpy as np
import torch

from torchgmm.bayes.results import split
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.models import MODELS, ModelSpec, for_width
from torchgmm.core.tensors import each, join
from torchgmm.em.batch import FitBatch
from torchgmm.families.gaussian.degeneracy import column_variance
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.m_step import m_step, orthonormalise
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.mixing.base import Mixing
from torchgmm.search.grid import Start, fit_grid
from torchgmm.search.options import Options
from torchgmm.search.starts import from_partitions, single_starts

Candidate = tuple[ModelSpec, Parameters]

_SAMPLE = 4000  # rows on which a partition is improved
_PARTITION_STEPS = 20
_OPTIMUM_STEPS = 3
_PARTITIONS = 3  # for a model and K with no optimum


def _trainable_copy(spec: ModelSpec, p: Parameters) -> Parameters:
    """A copy that autograd may use, with no axes that the model does not have."""
    return each(torch.clone, p._replace(axes=None) if spec.model.kind == "diagonal" else p)


def _ridge_step(target: Target, layout: Layout, s: Statistics, old: Parameters | None = None) -> Parameters:
    """An M-step with one small pseudo-row in each component, so that nothing is singular."""
    if layout.specs[0].model.kind == "diagonal" and s.scatter.ndim == 3:
        s = s._replace(scatter=s.scatter.diagonal(dim1=1, dim2=2))
    ridge = 2 * target.prior.rate * (target.scale if s.scatter.ndim == 2 else target.scale.diag())
    s = s._replace(n_k=s.n_k + 1, scatter=s.scatter + ridge)
    weight = Mixing(target.equal_weights).m_step(layout, s.n_k)
    return m_step(layout, s, weight, old, added=target.floor(layout, s.mean, column_variance(s)))


def _statistics(target: Target, layout: Layout, p: Parameters) -> Statistics:
    statistics = target.e_step(layout, p, True).statistics
    assert statistics is not None
    return statistics


def _ridge_em(target: Target, layout: Layout, p: Parameters, steps: int) -> list[Candidate]:
    for _ in range(steps):
        p = _ridge_step(target, layout, _statistics(target, layout, p), p)
    return list(zip(layout.specs, split(layout, orthonormalise(layout, p)), strict=True))


def from_statistics(target: Target, starts: FitBatch, steps: int = _PARTITION_STEPS) -> list[Candidate]:
    """Candidates from each start's sufficient statistics."""
    found = []
    for batch in target.batches(starts.layout.specs):
        part = starts.select(np.array(batch))
        found += _ridge_em(target, part.layout, _ridge_step(target, part.layout, part.statistics), steps)
    return found


def _partitions(
    target: Target, specs: list[ModelSpec], optima: list[Candidate], start: Start, seed: int
) -> list[Candidate]:
    """Candidates from partitions of the rows, of the kind that `start` asks for."""
    source, fitted = target.source, {spec for spec, _ in optima}
    unfitted, sample = [spec for spec in specs if spec not in fitted], source.sample(_SAMPLE)
    on_sample, found = replace(target, source=sample), []
    if start == "search":
        # On few rows the prior matters, and the best mode need not lie near the best likelihood.
        wanted = [specs if sample is source else unfitted, *[unfitted] * (_PARTITIONS - 1)]
        for attempt, chosen in enumerate(filter(None, wanted)):
            found += from_statistics(on_sample, single_starts(sample, Gaussian(), chosen, "kmeans++", seed + attempt))
    elif unfitted and isinstance(start, str):
        found = from_statistics(on_sample, single_starts(source, Gaussian(), unfitted, start, seed))
    elif unfitted and callable(start):
        return from_statistics(target, start(source, unfitted, Options(Gaussian())))
    fitted |= {spec for spec, _ in found}
    if unfitted := [spec for spec in unfitted if spec not in fitted]:  # more components than distinct rows
        ks = sorted({spec.k for spec in unfitted})
        dealt = torch.from_numpy(np.arange(sample.n_rows) % np.array(ks)[:, None])
        found += from_statistics(on_sample, from_partitions(sample, Gaussian(), unfitted, dealt, ks))
    return found


def _from_other_models(target: Target, optima: list[FitResult], options: Options) -> list[Candidate]:
    """Where EM has no optimum, start from its best fit with that K, which unlike a sample has seen every outlier."""
    source, unfitted = target.source, [result.spec for result in optima if result.parameters is None]
    ks = {spec.k for spec in unfitted}
    if no_optimum := ks - {result.spec.k for result in optima if result.parameters is not None}:
        spherical = [ModelSpec(for_width(MODELS["EII"], source.d), k) for k in sorted(no_optimum)]
        optima = optima + fit_grid(source, spherical, "search", options)
    statistics: dict[int, Statistics] = {}
    full = any(result.spec.model.kind == "full" for result in optima)
    for result in sorted(optima, key=lambda result: -np.nan_to_num(result.log_likelihood, nan=-np.inf)):
        if (p := result.parameters) is not None and (k := result.spec.k) in ks and k not in statistics:
            if full and p.axes is None:
                p = p._replace(axes=torch.ones_like(p.mean).diag_embed())
            layout = Layout([ModelSpec(MODELS["VVI" if p.axes is None else "VVV"], k)], source.device)
            statistics[k] = _statistics(target, layout, p)
    if not (unfitted := [spec for spec in unfitted if spec.k in statistics]):
        return []
    starts = FitBatch.start(Layout(unfitted, source.device), join([statistics[spec.k] for spec in unfitted]))
    return from_statistics(target, starts, _OPTIMUM_STEPS)


def best_starts(target: Target, optima: list[FitResult], start: Start, options: Options) -> dict[ModelSpec, Parameters]:
    """For each model and K that has any, the candidate with the highest posterior density."""
    candidates = [(result.spec, _trainable_copy(result.spec, p)) for result in optima if (p := result.parameters)]
    candidates += _partitions(target, [result.spec for result in optima], candidates, start, options.seed)
    if start == "search" and target.source.n_rows > _SAMPLE:
        candidates += _from_other_models(target, optima, options)
    best: dict[ModelSpec, tuple[float, Parameters]] = {}
    for batch in target.batches([spec for spec, _ in candidates]):
        layout = Layout([candidates[c][0] for c in batch], target.source.device)
        improved = _ridge_em(target, layout, join([candidates[c][1] for c in batch]), _OPTIMUM_STEPS)
        densities = target.at_origin(target.around(layout, join([p for _, p in improved])), integrate=False)
        for (spec, own), density in zip(improved, densities.tolist(), strict=True):
            if density > best.get(spec, (-np.inf,))[0]:
                best[spec] = density, own
    return {spec: p for spec, (_, p) in best.items()}
