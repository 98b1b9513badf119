"""Fitting a table with items: its latent classes, its one trait, or its items beside any continuous model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from torchgmm.core.fit_result import FitResult
from torchgmm.core.layout import Layout
from torchgmm.core.models import Model, ModelSpec, for_width, get_model
from torchgmm.data.source import Source
from torchgmm.data.typed import TypedTransform, continuous_part, items_of, rejoined, typed
from torchgmm.em.batch import FitBatch
from torchgmm.families.base import Family
from torchgmm.families.discrete import trait
from torchgmm.families.discrete.dependence import correlated_pairs
from torchgmm.families.discrete.family import Counts, LatentClasses, Profiles
from torchgmm.families.discrete.models import LCA, TRAIT, ItemModel, beside_items, plain_spec
from torchgmm.families.discrete.product import parts_of, table_family
from torchgmm.families.discrete.splits import probe_of
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.grid import Refine, Start, Strategy, fit_grid
from torchgmm.search.log_columns import best_at_each_k
from torchgmm.search.options import Options
from torchgmm.search.rivals import admitted, from_gaussians, may_take_logs, rival_results
from torchgmm.search.starts import TREE, search_starts
from torchgmm.search.strategy import from_starts, search
from torchgmm.search.variants import Fitter, fit_variants


def _separated(result: FitResult) -> FitResult:
    if result.parameters is None:
        return result
    p, log_probability = parts_of(result.parameters)
    return replace(result, parameters=p, log_probability=log_probability)


def _copies(source: Source, specs: Sequence[ModelSpec], bounds: tuple[int, int]) -> int:
    """How many starts each cell can afford."""
    work = source.n_rows * len(items_of(source).owner) * sum(spec.k for spec in specs)
    return int(np.clip(config.CLASS_WORK // work, *bounds))


def _random_classes(sample: Source, family: Family, specs: Sequence[ModelSpec], rng: np.random.Generator) -> FitBatch:
    """Each halfway between a random row and the whole table. A tree on so many tied distances starts no better."""
    copies = _copies(sample, specs, config.CLASS_STARTS)
    layout = Layout([spec for spec in specs for _ in range(copies if spec.k > 1 else 1)], sample.device)
    n_k = sample.n / layout.spread(layout.offsets.diff()).double()
    probe = probe_of(sample)
    rows = layout.tensor(rng.choice(len(probe.weight), len(n_k), p=probe.weight.cpu().numpy()))
    return FitBatch.start(layout, Counts(n_k, n_k[:, None] * probe.indicators.T[rows].lerp(probe.shares, 0.5)))


def _shaken(source: Source, fits: FitBatch, rng: np.random.Generator) -> FitBatch:
    """Starts around `fits`, near and far. Optima that differ in which probabilities are zero lie close together."""
    copies = _copies(source, fits.layout.specs, config.SHAKES)
    starts = fits.select(np.flatnonzero(fits.usable & (fits.layout.sizes > 1)).repeat(copies))
    s, layout, items = starts.statistics, starts.layout, items_of(source)
    reach = layout.tensor(np.geomspace(*config.SHAKE_REACH, copies)[layout.owner % copies, None])
    counts = s.counts.lerp(s.n_k[:, None] * items.normalised(items.tensor(rng.random(s.counts.shape))), reach)
    return FitBatch.start(layout, s._replace(counts=counts))


def _thorough_search(source: Source, specs: Sequence[ModelSpec], options: Options) -> Candidates:
    """For one model. Its fit at every K is read and reported, so on a small table none is left rough."""
    alone = isinstance(options.family, LatentClasses)
    candidates = search(source, specs, replace(options, compared=True), _random_classes if alone else search_starts)
    # Spare classes can have ordinal slopes that grow for ever.
    small = source.n_rows * source.d <= config.LARGE_DATA and not items_of(source).ordinal.any()
    if small and (candidates.fits.usable & (candidates.fits.layout.sizes > 1)).any():
        candidates.standings.slope = 0.0
        candidates.complete_statistics(np.flatnonzero(candidates.fits.usable))
        candidates.run_starts(_shaken(source, candidates.fits, np.random.default_rng(options.seed)), config.SHAKEN)
        candidates.run_to_convergence()
    return candidates


def _fit_trait(source: Source, options: Options) -> FitResult:
    """It is trained with a component for each node, and counts as one."""
    family, model = trait.Trait(items_of(source)), ItemModel.of(typed(source), TRAIT)

    def run(rows: Source, specs: Sequence[ModelSpec], own: Options) -> Candidates:
        return from_starts(rows, specs, family.start(rows, specs[0]), own)

    options = replace(options, family=family, mixing=trait.NodeWeights(), hard=False, criterion="bic")
    [result] = fit_grid(source, [ModelSpec(model, len(trait.NODES))], Strategy(run), options)
    result = replace(result, spec=ModelSpec(model, 1), entropy=0.0, handicap=0.0)
    if result.parameters is None:
        return result
    weight, nodes = result.parameters[:2]
    return replace(result, parameters=Profiles(weight.new_ones(1), nodes[None]))  # type: ignore[arg-type]


def fit_table_grid(
    source: Source, specs: Sequence[ModelSpec], start: Start, options: Options, refine: Refine | None = None
) -> list[FitResult]:
    """`fit_grid`, with the searches that suit any items."""
    if not isinstance(source.transform, TypedTransform):
        return fit_grid(source, specs, start, options, refine)
    classes = [spec for spec in specs if spec.model.name != TRAIT]
    if start == "search" and len({spec.model for spec in classes}) == 1:
        start = Strategy(_thorough_search)
    found = iter(fit_grid(source, classes, start, options) if classes else [])
    return [_fit_trait(source, options) if spec.model.name == TRAIT else next(found) for spec in specs]


def fit_table_variants(
    source: Source, specs: Sequence[ModelSpec], options: Options, fit: Fitter, log_columns: Tensor | None = None
) -> list[FitResult]:
    """`fit_variants`, where suffixes are about the continuous columns alone. `fit` gets any items too."""
    if not isinstance(source.transform, TypedTransform):
        return fit_variants(source, specs, options, fit, log_columns)

    def with_items(part: Source, own: Sequence[ModelSpec], how: Options) -> list[FitResult]:
        assert isinstance(how.family, Gaussian)
        family = table_family(how.family, source.transform)
        return list(map(_separated, fit(rejoined(source, part), own, replace(how, family=family))))

    return fit_variants(continuous_part(source), specs, options, with_items, log_columns)


def items_stay_correlated(source: Source, winner: FitResult, ks: Sequence[int]) -> bool:
    """Whether neither the winner nor as many latent classes as a sample supports, of `ks`, make any items independent.

    More clusters would then only stand in for that correlation.
    """
    if not source.ranks.agree(correlated_pairs(source, winner)[0]):
        return False
    sample, options = source.sample(config.FIRST_SAMPLE), Options(LatentClasses(items_of(source)), "icl")
    model, last, correlated = ItemModel.of(typed(source), LCA), -np.inf, True
    for k in (k for k in ks if k * config.LEAST_ROWS <= sample.n_rows):
        fit = _separated(fit_grid(sample, [ModelSpec(model, k)], TREE, options)[0])
        if not (correlated := bool(correlated_pairs(sample, fit)[0])) or options.score(sample, fit) < last:
            break
        last = options.score(sample, fit)
    return source.ranks.agree(correlated)


def rival_suffixes(source: Source, options: Options) -> list[str]:
    """Those of +log and +t that the table's continuous columns can take."""
    part = continuous_part(source)
    if not part.d or (part is not source and items_of(source).censored):
        return []
    return ["+log", "+t"] if may_take_logs(part, options) else ["+t"]


def product_shapes(
    source: Source, leaders: dict[int, FitResult], winner: FitResult, options: Options
) -> list[FitResult]:
    """+log and +t fits, in case the winner's clusters only stand in for skew or tails."""
    d, score = continuous_part(source).d, partial(options.score, source)
    parents = [leaders[k] for k in sorted(leaders) if k <= winner.spec.k][-config.RIVAL_KS :]

    def models(parent: FitResult) -> list[Model]:
        simple_and_free = (for_width(get_model(name), d) for name in ("EEE", "VVI", "VVV"))
        return list(dict.fromkeys([plain_spec(parent.spec).model, plain_spec(winner.spec).model, *simple_and_free]))

    specs = [
        beside_items(source.transform, ModelSpec(get_model(model.name + suffix), parent.spec.k))
        for suffix in rival_suffixes(source, options)
        for parent in parents
        for model in models(parent)
    ]
    start = Strategy(partial(from_gaussians, source, parents))
    found = fit_table_variants(source, specs, options, lambda rows, own, how: fit_grid(rows, own, start, how))
    return admitted([result for result in found if result.parameters is not None], winner, len(parents) == 1, score)


def table_rivals(source: Source, results: Sequence[FitResult], options: Options) -> list[FitResult]:
    """`rival_results`, or beside items those rivals that take them."""
    if not isinstance(source.transform, TypedTransform):
        return rival_results(source, results, options)
    if not (leaders := best_at_each_k(source, results, options)):
        return []
    winner = max(leaders.values(), key=partial(options.score, source))
    return product_shapes(source, leaders, winner, options) if winner.spec.k <= config.RIVALS_UP_TO else []
