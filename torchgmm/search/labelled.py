"""The search when only some rows have labels. Component k is class k, and those after the classes are new ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaincc, softmax
from torch import Tensor

from torchgmm.core.criteria import OVERWHELMING
from torchgmm.core.models import WIDE, ModelSpec
from torchgmm.core.tensors import take
from torchgmm.data.labels import UNKNOWN, Labelled
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, concatenate, shared_starts
from torchgmm.em.tiles import tile_cells
from torchgmm.families.base import Family, Flooring
from torchgmm.mixing.base import Mixing
from torchgmm.mixing.labels import WithLabels
from torchgmm.search import config, partitions
from torchgmm.search.candidates import Candidates
from torchgmm.search.options import Options
from torchgmm.search.split_merge import SplitAndMerge
from torchgmm.search.starts import from_partitions, search_starts, single_starts
from torchgmm.search.subsamples import first_sample_rows, subsample_schedule, warm_start

_PROBES = 256  # labelled rows by which a start's components are matched to the classes
_WORST_NATS = 30.0  # that one of those rows may count against a component
MANY_CLASSES = 20  # beyond which a split or merge changes too little of a fit for every cell to try them
_MOST_DRAWN = 0.25  # a new class may draw this share of the labelled rows that a part of a known class would
_LEVEL = 0.01  # if chance gives so few less often than this; or else only this share, by lying well apart
_CARRIED = 3  # cells with new classes that nobody asked for that go from a sample to the next


def with_labels(options: Options, rows: Labelled, owners: Sequence[int] | None = None) -> Options:
    """The options for these rows. `owners` has the class of each component, if that is not one apiece."""
    inner = options.mixing.inner if isinstance(options.mixing, WithLabels) else options.mixing
    owners = tuple(range(len(rows.classes)) if owners is None else owners)
    codes = rows.codes[None].to(rows.source.device)
    return replace(options, mixing=WithLabels(inner.equal, inner=inner, codes=codes, owners=owners))


def _scorable_rows(source: Source) -> Tensor:
    """With missing continuous cells at their column's mean. Items take missing cells as they are."""
    x, d = source.rows().x, source.transform.continuous.d
    return torch.cat([x[:, :d].nan_to_num(), x[:, d:]], 1)


def _log_densities(family: Family, parameters: Any, x: Tensor) -> np.ndarray:
    """(m, C), without holding m × C × d numbers."""
    parts = x.split(max(8 * tile_cells(x.device) // (len(parameters.weight) * x.shape[1]), 1))
    return torch.cat([family.log_prob(parameters, part) for part in parts]).cpu().numpy()


def all_new(sample: Labelled, family: Family, fits: Sequence[Any]) -> list[bool]:
    """For each fit's parameters, whether the labelled rows avoid all components beyond the known classes.

    One that they do not avoid only mends the shape of a class. A fit without parameters has None, and gets False.
    """
    x = _scorable_rows(sample.source)[(sample.codes != UNKNOWN) & sample.counted]

    def avoided(p: Any) -> bool:
        weight = p.weight.cpu().numpy()
        drawn = softmax(_log_densities(family, p, x) + np.log(weight), 1).sum(0)
        expected = len(x) * weight  # if it were part of a known class
        unlikely = (drawn < _MOST_DRAWN * expected) & (gammaincc(drawn + 1, expected) < _LEVEL)  # Poisson's tail
        return bool((unlikely | (drawn < _LEVEL * expected))[len(sample.classes) :].all())

    return [p is not None and avoided(p) for p in fits]


class _Matched(Candidates):
    """Takes starts whose components are in any order, and first gives each class the one that suits its rows."""

    def __init__(self, rows: Labelled, specs: Sequence[ModelSpec], options: Options, population: float) -> None:
        super().__init__(rows.source, specs, options, population)
        self.rows = rows

    @cached_property
    def _probes(self) -> tuple[Tensor, np.ndarray]:
        """A few rows of each class, and (classes, rows) their memberships."""
        classes = np.arange(len(self.rows.classes))
        codes = self.rows.codes.where(self.rows.counted, UNKNOWN).numpy()
        order = np.random.default_rng(0).permutation(len(codes))
        chosen = np.concatenate([order[codes[order] == c][: max(_PROBES // len(classes), 2)] for c in classes])
        return _scorable_rows(self.source)[chosen], (codes[chosen] == classes[:, None]).astype(float)

    def run_starts(self, starts: FitBatch, run: config.ShortRun) -> None:
        self.run_in_order(self.matched(starts), run)

    def run_in_order(self, starts: FitBatch, run: config.ShortRun) -> None:
        super().run_starts(starts, run)

    def matched(self, starts: FitBatch) -> FitBatch:
        layout, s, family, (x, members) = starts.layout, starts.statistics, self.options.family, self._probes
        flooring = Flooring(np.ones(len(starts), bool))
        p = family.step(self.source, replace(starts), s, Mixing().m_step(layout, s.n_k), flooring).parameters
        densities, order = np.nan_to_num(_log_densities(family, p, x), nan=-1e300), []
        for first, own in zip(layout.bounds, np.split(densities, layout.bounds[1:-1], 1), strict=False):
            merit = members @ np.maximum(own - own.max(1, keepdims=True), -_WORST_NATS)
            known = linear_sum_assignment(merit, maximize=True)[1]
            order.append(first + np.r_[known, np.delete(np.arange(own.shape[1]), known)])
        return replace(starts, statistics=take(s, layout.tensor(np.concatenate(order))))


def _from_classes(sample: Labelled, family: Family, specs: Sequence[ModelSpec]) -> FitBatch:
    """Two starts with no new class: from the labelled rows alone, and with the others in the nearest class."""
    source, c, codes = sample.source, len(sample.classes), sample.codes.to(sample.source.device)
    alone = family.group_statistics(source, specs, codes[None] % (c + 1), [c + 1])
    x, weight = partitions.filled_rows(source)
    z = x if source.d > WIDE else partitions.z_scores(x)  # in wide data, z-scores would blow up columns of noise
    shares = (codes == torch.arange(c, device=x.device)[:, None]) * weight
    nearest = torch.cdist(z, shares @ z / shares.sum(1, keepdim=True)).argmin(1)
    filled = from_partitions(source, family, specs, nearest.where(codes == UNKNOWN, codes)[None], [c])
    return concatenate([shared_starts(specs, take(alone, torch.arange(c, device=x.device)), [c]), filled])


def _from_classes_up(specs: Sequence[ModelSpec], c: int) -> list[ModelSpec]:
    """New classes are found by splitting fits with fewer, so those are searched too."""
    grid = {spec[:2]: spec for spec in specs}
    for spec in specs:
        for k in {c, max(spec.k - 1, c)}:
            grid.setdefault((spec.model, k), ModelSpec(spec.model, k, (max(spec.dims),) * k if spec.dims else ()))
    return list(grid.values())


def _searched(sample: Labelled, specs: Sequence[ModelSpec], init: str, options: Options, n: float) -> Candidates:
    source, family, c = sample.source, options.family, len(sample.classes)
    if init != "search":
        candidates = _Matched(sample, specs, options, n)
        starts = single_starts(source, family, specs, init, options.seed)
        candidates.run_starts(options.mixing.variations(starts), config.ON_A_SAMPLE)
        return candidates
    grid, rng = _from_classes_up(specs, c), np.random.default_rng(options.seed)
    candidates = _Matched(sample, grid, options, n)
    all_starts = [_from_classes(sample, family, grid)]
    if c <= MANY_CLASSES or max(spec.k for spec in specs) > c:
        all_starts.append(candidates.matched(search_starts(source, family, grid, rng)))
    candidates.run_in_order(options.mixing.variations(concatenate(all_starts)), config.FIRST_STARTS)
    rounds = SplitAndMerge(candidates, rng)
    if c <= MANY_CLASSES:
        rounds.run(config.EVERY_WIDE_CELL if source.d > WIDE else config.EVERY_CELL)
    rounds.run(config.LEADERS)
    return candidates


def _contenders(candidates: Candidates, sample: Labelled) -> list[ModelSpec]:
    """The best cell with the known classes alone, and the best few whose new classes could beat those."""
    specs, scores, fits, c = candidates.specs, candidates.scores(), candidates.fits, len(sample.classes)
    ranked = [cell for cell in (-scores).argsort(kind="stable") if scores[cell] > -np.inf]
    plain = [cell for cell in ranked if specs[cell].k == c][:1]
    bar = scores[plain[0]] - OVERWHELMING if plain else -np.inf
    close = [cell for cell in ranked if specs[cell].k > c and scores[cell] > bar]
    parameters = [take(fits.parameters, fits.layout.select(candidates.place[[cell]])[1]) for cell in close]
    new = list(compress(close, all_new(sample, candidates.options.family, parameters)))
    return [specs[cell] for cell in sorted(plain + new[:_CARRIED])]


def labelled_search(
    rows: Labelled, init: str, screened: bool, source: Source, specs: Sequence[ModelSpec], options: Options
) -> Candidates | None:
    """The best fit found for each of `specs`, nearly converged. `source` is that of the `rows`.

    `init` is one of `starts.INITS`. If `screened`, a cell is given up once its further components show that they
    are no new classes, or that it cannot win.
    """

    def options_on(sample: Labelled) -> Options:
        floor_share = options.floor_share or float(
            sample is not rows
        )  # on a sample, a collapse is no reason to give up
        return replace(with_labels(options, sample), compared=True, floor_share=floor_share)

    least, screened = first_sample_rows(specs, source.d), screened and specs[0].k > len(rows.classes)
    first, *larger = *(rows.sample(max(own.n_rows, least)) for own in subsample_schedule(source, specs)[:-1]), rows
    candidates = _searched(first, specs, init, options_on(first), source.n)
    grid = candidates.specs

    def contenders() -> list[ModelSpec]:
        places = [grid.index(spec) for spec in _contenders(candidates, first)]
        return [grid[place] for place in source.ranks.agree(places)]

    for sample in larger:
        smaller = candidates.restricted(contenders() or grid) if screened else candidates
        candidates = Candidates(sample.source, grid, options_on(sample), source.n)
        warm_start(candidates, smaller, config.ON_A_SAMPLE, searching=True)
    kept = [spec for spec in (contenders() if screened else grid) if spec in specs]
    return candidates.restricted(kept) if kept else None
