"""Starting points for MAP: EM's optima, and where EM has none, partitions of the rows and other models' optima.

Each is improved by a few steps of EM with a ridge from the prior, and the one of highest posterior density is used.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.bayes import tails
from torchgmm.bayes.results import fitted, for_e_step, split
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.models import MODELS, ModelSpec, for_width, get_model
from torchgmm.core.tensors import each, join
from torchgmm.data.typed import TypedTransform
from torchgmm.em.batch import FitBatch
from torchgmm.families.discrete.censoring import with_tails
from torchgmm.families.discrete.family import Profiles
from torchgmm.families.discrete.m_step import log_probabilities
from torchgmm.families.discrete.product import AnyParameters, from_parts, parts_of
from torchgmm.families.gaussian.degeneracy import column_variance
from torchgmm.families.gaussian.m_step import m_step
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.student.density import FIRST_DOF
from torchgmm.mixing.base import Mixing
from torchgmm.search.grid import Start, fit_grid
from torchgmm.search.options import Options
from torchgmm.search.starts import from_partitions, single_starts

Candidate = tuple[ModelSpec, AnyParameters]

_SAMPLE = 4000  # rows on which a partition is improved
_PARTITION_STEPS = 20
_OPTIMUM_STEPS = 3
_PARTITIONS = 3  # for a model and K with no optimum
_FIRST_NOISE = 0.05  # the noise's share in a start from a partition


def _ridge_step(
    target: Target, layout: Layout, s: Any, old: AnyParameters | None = None, noise_rows: Tensor | None = None
) -> AnyParameters:
    """An M-step with one small pseudo-row in each component, and in any noise, so that nothing is singular."""
    if not isinstance(table := target.source.transform, TypedTransform):
        return _gaussian_step(target, layout, s, old and parts_of(old)[0], noise_rows)
    before, previous = (None, None) if old is None else parts_of(old)
    levels = log_probabilities(table.items, layout, s.counts + target.prior.level_concentration, previous)
    if not target.measured.d:
        return Profiles(target.mixing.m_step(layout, s.n_k + 1), levels)
    p = _gaussian_step(target, layout, s.continuous, before, None)
    return from_parts(p, with_tails(table, p, levels))


def _gaussian_step(
    target: Target, layout: Layout, s: Statistics, old: Parameters | None, noise_rows: Tensor | None
) -> Parameters:
    model = layout.specs[0].model
    if model.kind == "diagonal" and s.scatter.ndim == 3:
        s = s._replace(scatter=s.scatter.diagonal(dim1=1, dim2=2))
    ridge = 2 * target.prior.rate * (target.scale if s.scatter.ndim == 2 else target.scale.diag())
    s = s._replace(n_k=s.n_k + 1, scatter=s.scatter + ridge)
    weight = Mixing(target.equal_weights).m_step(layout, s.n_k)
    if model.noise:
        odds = _FIRST_NOISE if noise_rows is None else layout.spread((noise_rows + 1) / layout.total(s.n_k))
        weight = weight / (1 + odds)
    p = m_step(layout, s, weight, old, added=target.floor(layout, s.mean, column_variance(s)))
    if not model.student:
        return p
    dof = torch.full_like(weight, FIRST_DOF) if s.inverse_dof is None else 1 / s.inverse_dof
    # EM's ν may lie at an end of its range, where the prior vanishes. The mode is about a standard error inside.
    return p._replace(dof=tails.dof_at(tails.log_odds_of(dof, margin=(4 + 4 * target.source.n) ** -0.5)))


def _ridge_em(target: Target, layout: Layout, p: AnyParameters, steps: int) -> list[Candidate]:
    for _ in range(steps):
        expected = target.e_step(layout, p, True)
        p = _ridge_step(target, layout, expected.statistics, p, expected.unassigned)
    return list(zip(layout.specs, split(layout, target.family().finished(layout, p)), strict=True))


def from_statistics(target: Target, starts: FitBatch, steps: int = _PARTITION_STEPS) -> list[Candidate]:
    """Candidates from each start's sufficient statistics."""
    found = []
    for batch in target.batches(starts.layout.specs):
        part = starts.select(np.array(batch))
        found += _ridge_em(target, part.layout, _ridge_step(target, part.layout, part.statistics), steps)
    return found


def _partitions(
    target: Target, specs: list[ModelSpec], optima: list[Candidate], start: Start, options: Options
) -> list[Candidate]:
    """Candidates from partitions of the rows, of the kind that `start` asks for."""
    source, started, seed = target.source, {spec for spec, _ in optima}, options.seed
    unfitted, sample = [spec for spec in specs if spec not in started], source.sample(_SAMPLE)
    on_sample, family, found = replace(target, source=sample), target.family(), []
    if start == "search":
        # On few rows the prior matters, and the best mode need not lie near the best likelihood.
        wanted = [specs if sample is source else unfitted, *[unfitted] * (_PARTITIONS - 1)]
        for attempt, chosen in enumerate(filter(None, wanted)):
            found += from_statistics(on_sample, single_starts(sample, family, chosen, "kmeans++", seed + attempt))
    elif unfitted and isinstance(start, str):
        found = from_statistics(on_sample, single_starts(source, family, unfitted, start, seed))
    elif unfitted and callable(start):
        return from_statistics(target, start(source, unfitted, Options(options.family)))
    started |= {spec for spec, _ in found}
    if unfitted := [spec for spec in unfitted if spec not in started]:  # more components than distinct rows
        ks = sorted({spec.k for spec in unfitted})
        dealt = torch.from_numpy(np.arange(sample.n_rows) % np.array(ks)[:, None])
        found += from_statistics(on_sample, from_partitions(sample, family, unfitted, dealt, ks))
    return found


def _from_other_models(target: Target, optima: list[FitResult], options: Options) -> list[Candidate]:
    """Where EM has no optimum, start from its best fit with that K, which unlike a sample has seen every outlier."""
    source, unfitted = target.source, [result.spec for result in optima if result.parameters is None]
    ks = {spec.k for spec in unfitted}
    if no_optimum := ks - {result.spec.k for result in optima if result.parameters is not None}:
        spherical = for_width(get_model("EII" + optima[0].spec.model.suffix), source.d)
        optima = optima + fit_grid(source, [ModelSpec(spherical, k) for k in sorted(no_optimum)], "search", options)
    statistics: dict[int, Statistics] = {}
    full = any(result.spec.model.kind == "full" for result in optima)
    for result in sorted(fitted(optima), key=lambda result: -result.log_likelihood):
        if (k := result.spec.k) in ks and k not in statistics:
            p = parts_of(for_e_step(result))[0]
            if full and p.axes is None:
                p = p._replace(axes=torch.ones_like(p.mean).diag_embed())
            layout = Layout([ModelSpec(MODELS["VVI" if p.axes is None else "VVV"], k)], source.device)
            statistics[k] = target.e_step(layout, p, True).statistics
    if not (unfitted := [spec for spec in unfitted if spec.k in statistics]):
        return []
    starts = FitBatch.start(Layout(unfitted, source.device), join([statistics[spec.k] for spec in unfitted]))
    return from_statistics(target, starts, _OPTIMUM_STEPS)


def best_starts(
    target: Target, optima: list[FitResult], start: Start, options: Options
) -> dict[ModelSpec, AnyParameters]:
    """For each model and K that has any, the candidate with the highest posterior density."""
    candidates = [(result.spec, each(torch.clone, for_e_step(result))) for result in fitted(optima)]  # for autograd
    candidates += _partitions(target, [result.spec for result in optima], candidates, start, options)
    if start == "search" and target.source.n_rows > _SAMPLE and target.measured is target.source:
        candidates += _from_other_models(target, optima, options)
    best: dict[ModelSpec, tuple[float, AnyParameters]] = {}
    for batch in target.batches([spec for spec, _ in candidates]):
        layout = Layout([candidates[c][0] for c in batch], target.source.device)
        improved = _ridge_em(target, layout, join([candidates[c][1] for c in batch]), _OPTIMUM_STEPS)
        densities = target.at_origin(target.around(layout, join([p for _, p in improved])), integrate=False)
        for (spec, own), density in zip(improved, densities.tolist(), strict=True):
            if density > best.get(spec, (-np.inf,))[0]:
                best[spec] = density, own
    return {spec: p for spec, (_, p) in best.items()}
