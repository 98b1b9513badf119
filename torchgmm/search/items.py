"""Fitting a table with items: its latent classes, its one trait, or its items beside any continuous model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.models import Model, ModelSpec, for_width, get_model
from torchgmm.data.logs import positive_columns
from torchgmm.data.source import Source
from torchgmm.data.typed import continuous_part, items_of, rejoined, typed
from torchgmm.em.batch import FitBatch
from torchgmm.families.base import Family
from torchgmm.families.discrete import trait
from torchgmm.families.discrete.family import Counts, LatentClasses
from torchgmm.families.discrete.models import LCA, TRAIT, ItemModel, plain_spec
from torchgmm.families.discrete.product import MixedParameters, Product
from torchgmm.families.discrete.splits import probe_of
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.grid import Start, Strategy, fit_grid
from torchgmm.search.log_columns import best_at_each_k
from torchgmm.search.options import Options
from torchgmm.search.rivals import from_gaussians
from torchgmm.search.starts import search_starts
from torchgmm.search.strategy import from_starts, search
from torchgmm.search.variants import fit_variants


def _separated(result: FitResult) -> FitResult:
    """With the items' part in `log_probability`, and the rest as a Gaussian's, on no columns if there are none."""
    if (p := result.parameters) is None:
        return result
    if isinstance(p, MixedParameters):
        return replace(result, parameters=p.continuous, log_probability=p.log_probability)
    weight, log_probability = p[:2]
    nothing = weight.new_zeros(len(weight), 0)
    return replace(result, parameters=Parameters(weight, nothing, nothing), log_probability=log_probability)


def _random_profiles(source: Source, count: int, rng: np.random.Generator) -> Tensor:
    """(count, L) each halfway between a random row and the whole table."""
    probe = probe_of(source)
    rows = rng.choice(len(probe.weight), count, p=probe.weight.cpu().numpy())
    return probe.indicators.T[items_of(source).tensor(rows)].lerp(probe.shares, 0.5)


def _copies(source: Source, specs: Sequence[ModelSpec], bounds: tuple[int, int]) -> int:
    """How many starts each cell can afford."""
    work = source.n_rows * len(items_of(source).owner) * sum(spec.k for spec in specs)
    return int(np.clip(config.CLASS_WORK // work, *bounds))


def _random_classes(sample: Source, family: Family, specs: Sequence[ModelSpec], rng: np.random.Generator) -> FitBatch:
    """These start as well as a tree on so many tied distances does, and cost less."""
    copies = _copies(sample, specs, config.CLASS_STARTS)
    layout = Layout([spec for spec in specs for _ in range(copies if spec.k > 1 else 1)], sample.device)
    n_k = sample.n / layout.spread(layout.offsets.diff()).double()
    return FitBatch.start(layout, Counts(n_k, n_k[:, None] * _random_profiles(sample, len(n_k), rng)))


def _shaken(source: Source, fits: FitBatch, rng: np.random.Generator) -> FitBatch:
    """Starts around `fits`, near and far. Optima that differ in which probabilities are zero lie close together."""
    copies = _copies(source, fits.layout.specs, config.SHAKES)
    starts = fits.select(np.flatnonzero(fits.usable).repeat(copies))
    s, layout = starts.statistics, starts.layout
    reach = layout.tensor(np.geomspace(*config.SHAKE_REACH, copies)[layout.owner % copies, None])
    counts = s.counts.lerp(s.n_k[:, None] * _random_profiles(source, len(s.n_k), rng), reach)
    return FitBatch.start(layout, s._replace(counts=counts))


def _thorough_search(source: Source, specs: Sequence[ModelSpec], options: Options) -> Candidates:
    """For one model. Its fit at every K is read and reported, so on a small table none is left rough."""
    alone = isinstance(options.family, LatentClasses)
    candidates = search(source, specs, replace(options, compared=True), _random_classes if alone else search_starts)
    # Spare classes can have ordinal slopes that grow for ever.
    small = source.n_rows * source.d <= config.LARGE_DATA and not items_of(source).ordinal.any()
    if small and candidates.fits.usable.any():
        candidates.standings.slope = 0.0
        candidates.complete_statistics(np.flatnonzero(candidates.fits.usable))
        candidates.run_starts(_shaken(source, candidates.fits, np.random.default_rng(options.seed)), config.SHAKEN)
        candidates.run_to_convergence()
    return candidates


def _start_for(specs: Sequence[ModelSpec], start: Start) -> Start:
    return Strategy(_thorough_search) if start == "search" and len({spec.model for spec in specs}) == 1 else start


def fit_classes(source: Source, ks: Sequence[int], start: Start, options: Options) -> list[FitResult]:
    model, options = ItemModel.of(typed(source), LCA), replace(options, family=LatentClasses(items_of(source)))
    specs = [ModelSpec(model, k) for k in ks]
    return list(map(_separated, fit_grid(source, specs, _start_for(specs, start), options)))


def fit_trait(source: Source, options: Options) -> FitResult:
    """It is trained with a component for each node, and counts as one."""
    family, model = trait.Trait(items_of(source)), ItemModel.of(typed(source), TRAIT)

    def run(rows: Source, specs: Sequence[ModelSpec], own: Options) -> Candidates:
        return from_starts(rows, specs, family.start(rows, specs[0]), own)

    options = replace(options, family=family, mixing=trait.NodeWeights(), hard=False, criterion="bic")
    [result] = fit_grid(source, [ModelSpec(model, len(trait.NODES))], Strategy(run), options)
    result = replace(result, spec=ModelSpec(model, 1), entropy=0.0, handicap=0.0)
    if result.parameters is None:
        return result
    weight, log_probability = result.parameters[:2]
    return _separated(replace(result, parameters=(weight.new_ones(1), log_probability[None])))  # type: ignore[arg-type]


def fit_products(source: Source, specs: Sequence[ModelSpec], start: Start, options: Options) -> list[FitResult]:
    """`specs` are those of the continuous columns, and may have suffixes."""

    def fit(part: Source, own: Sequence[ModelSpec], how: Options) -> list[FitResult]:
        assert isinstance(how.family, Gaussian)
        family, rows = Product(how.family, LatentClasses(items_of(source))), rejoined(source, part)
        wanted = [spec._replace(model=ItemModel.of(typed(source), spec.model)) for spec in own]
        return list(map(_separated, fit_grid(rows, wanted, _start_for(own, start), replace(how, family=family))))

    return fit_variants(continuous_part(source), specs, options, fit)


def product_rivals(source: Source, results: Sequence[FitResult], options: Options) -> list[FitResult]:
    """+log and +t fits, in case the winner's clusters only stand in for skew or tails.

    They start from the best fit at each K, and compete at the winner's own K only if one wins below it.
    """
    part, score = continuous_part(source), partial(options.score, source)
    if not (leaders := best_at_each_k(source, results, options)):
        return []
    winner = max(leaders.values(), key=score)
    parents = [leaders[k] for k in sorted(leaders) if k <= winner.spec.k]
    assert isinstance(options.family, Gaussian)
    logs = part.transform.projection is None and not options.family.reg_covar and bool(positive_columns(part).any())

    def models(parent: FitResult) -> list[Model]:
        simple_and_free = (for_width(get_model(name), part.d) for name in ("EEE", "VVI", "VVV"))
        return list(dict.fromkeys([plain_spec(parent.spec).model, plain_spec(winner.spec).model, *simple_and_free]))

    specs = [
        ModelSpec(get_model(model.name + suffix), parent.spec.k)
        for suffix in ["+log"] * logs + ["+t"]
        for parent in parents
        for model in models(parent)
    ]
    found = fit_products(source, specs, Strategy(partial(from_gaussians, source, parents)), options)
    found = [result for result in found if result.parameters is not None]
    below = [result for result in found if result.spec.k < winner.spec.k or len(parents) == 1]
    return found if any(score(result) > score(winner) for result in below) else below
