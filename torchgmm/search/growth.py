"""Letting K grow past the default grid: coarse to fine, for a few models, from cuts of one tree."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from torchgmm.core.criteria import penalty, too_many_parameters
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import WIDE, Model, ModelSpec
from torchgmm.data.source import Source
from torchgmm.data.typed import continuous_part
from torchgmm.search import config
from torchgmm.search.grid import Start
from torchgmm.search.items import items_stay_correlated
from torchgmm.search.options import Options
from torchgmm.search.starts import TREE, views_for
from torchgmm.search.tree import View, tree_of, tree_rows


def rung_above(k: int) -> int:
    return max(round(k * config.RUNG), k + 1)


def ladder(low: int, high: int) -> list[int]:
    """From `low` to `high`, both included, in steps of a constant ratio."""
    return [high] if low >= high else [low, *ladder(rung_above(low), high)]


def next_ks(merits: dict[int, float], limit: int, fine: bool) -> list[int]:
    """Where to look next for the best K: a rung below it and two above, and then, if `fine`, halfway to each side."""
    best = max(merits, key=merits.__getitem__)
    first = min(rung_above(best), limit)
    second, lower = min(rung_above(first), limit), round(best / config.RUNG)
    windows = (lower, range(lower, best)), (first, range(best + 1, first + 1)), (second, range(first + 1, second + 1))
    if coarse := [k for k, window in windows if window and not any(other in window for other in merits)]:
        return coarse
    beside = max((k for k in merits if k < best), default=best), min((k for k in merits if k > best), default=best)
    return sorted({(best + k) // 2 for k in beside} - set(merits)) if fine else []


def best_k(merit: Callable[[int], float], low: int, high: int, allowed: Sequence[int] | None) -> int:
    """The K from `low` to `high` with the highest merit: any of those `allowed`, or else found coarse to fine."""
    merits: dict[int, float] = {}
    ks = ladder(low, high) if allowed is None else [k for k in allowed if low <= k <= high]
    while ks:
        merits |= {k: merit(k) for k in ks}
        ks = [k for k in next_ks(merits, high, fine=True) if k >= low and allowed is None]
    return max(merits, key=merits.__getitem__)


def _room(source: Source) -> int:
    """The largest K worth trying. Copies of a row count once, or each could be a cluster of no width."""
    x = tree_of(source, 1).x
    share = len(np.unique(x.numpy(), axis=0)) / len(x)
    return source.ranks.agree(max(min(int(share * source.n_rows / config.LEAST_ROWS), config.MOST_COMPONENTS), 1))


def round_peak(source: Source, view: View, expected: int = 1) -> int:
    """The K at which the tree's own groups, as equal spheres, have the best ICL. It needs no EM, and so sees every K.

    Until nearly all of many clusters have a component, more components may gain nothing, so climbing cannot find them.
    """
    tree = tree_of(source, expected, view)
    rows, d = tree.x.shape
    within, entropy = tree.profile(min(max(rows // config.LEAST_ROWS, 1), _room(source)))
    ks = np.arange(1, len(within) + 1)
    variance = np.maximum(within * rows / (rows + 1 - ks), 1e-12 * within[0] + 1e-300)
    merit = -source.n * (d / 2 * np.log(variance) + entropy) - penalty("bic", ks * (d + 1), source.n)
    peak = source.ranks.agree(int(merit.argmax()) + 1)
    return round_peak(source, view, peak) if rows < min(tree_rows(peak), source.n_rows) and peak > expected else peak


@dataclass
class Table:
    """The cells fitted so far, and the means to fit more."""

    source: Source
    options: Options
    start: Start
    specs: Callable[[list[Model], list[int]], list[ModelSpec]]
    fit: Callable[[Source, list[ModelSpec], Start, Options], list[FitResult]]
    cells: list[FitResult] = field(default_factory=list)
    racing: bool = False  # whether further cells matter only if they come near the best

    @property
    def models(self) -> list[Model]:
        return list(dict.fromkeys(cell.spec.model for cell in self.cells))

    @property
    def quick_start(self) -> Start:
        return TREE if self.start == "search" else self.start

    def score(self, cell: FitResult, criterion: str | None = None) -> float:
        return replace(self.options, criterion=criterion or self.options.criterion).score(self.source, cell)

    def best(self, models: Iterable[Model] | None = None, criterion: str | None = None) -> FitResult:
        among = set(self.models if models is None else models)
        return max((cell for cell in self.cells if cell.spec.model in among), key=lambda c: self.score(c, criterion))

    def leaders(self, models: Iterable[Model], count: int, criterion: str | None = None) -> list[Model]:
        return sorted(models, key=lambda model: -self.score(self.best([model], criterion), criterion))[:count]

    def add(self, models: Sequence[Model], ks: Iterable[int], searched: bool = False) -> None:
        """Fit those of these cells that are new, and not too large for the data. `searched` fits old ones again."""
        searched = searched and self.start == "search"
        source, places = self.source, {cell.spec[:2]: place for place, cell in enumerate(self.cells)}
        specs = [
            spec
            for spec in self.specs(list(models), sorted(set(ks)))
            if (searched or spec[:2] not in places) and not too_many_parameters(spec, source.n, source.d)
        ]
        options = replace(self.options, to_beat=self.score(self.best())) if self.racing else self.options
        for cell in self.fit(source, specs, self.start if searched else self.quick_start, options) if specs else []:
            if (place := places.get(cell.spec[:2])) is None:
                self.cells.append(cell)
            elif self.score(cell) > self.score(self.cells[place]):
                self.cells[place] = cell

    def climb(
        self, models: Sequence[Model], criterion: str | None = None, fine: bool = True, limit: int | None = None
    ) -> None:
        """Fit these models around their best K, until it has worse ones on both sides."""
        limit, tried = min(limit or config.MOST_COMPONENTS, _room(self.source)), set[int]()
        if fine and 1 < (k := self.best(models, criterion).spec.k) < limit:
            self.add(models, [k - 1, k + 1])  # the tree's K is often exact, and then no bisection is needed
        while True:
            merits = dict.fromkeys(tried, -math.inf)
            for cell in (cell for cell in self.cells if cell.spec.model in models):
                merits[cell.spec.k] = max(merits.get(cell.spec.k, -math.inf), self.score(cell, criterion))
            if not (ks := next_ks(merits, limit, fine)):
                return
            self.add(models, ks)
            tried.update(ks)

    def polish(self, models: Sequence[Model], criterion: str | None = None) -> None:
        """Give these models a chance at the best K, and then the best cell the full search."""
        self.add(models, [self.best(models, criterion).spec.k])
        self.climb(self.leaders(models, 1, criterion), criterion)
        if 1 < (spec := self.best(models, criterion).spec).k <= config.MANY:
            self.add([spec.model], [spec.k], searched=True)

    def add_peaks(self, models: Sequence[Model]) -> None:
        """Items have no part in this: each further latent class gains something, so climbing finds them."""
        if (source := continuous_part(self.source)).d:
            for model in models:
                views = [view for view in views_for(source, self.specs([model], [1])) if view != "sphered"]
                self.add([model], {round_peak(source, views[-1])})


def _has_had_room(source: Source, winner: ModelSpec, top: int) -> bool:
    """Whether a winner from K = 1 to `top` would have taken another component if its clusters held several groups."""
    price = penalty("bic", winner.n_parameters(source.d) / winner.k, source.n)
    if winner.k < config.NEAR_THE_EDGE and source.n_rows > 2 * config.FIRST_SAMPLE:
        return True
    return winner.k < top and price < config.HIDDEN_GROUP * source.n * source.d


def _grow(table: Table) -> None:
    """Add cells with more components than the grid's, if ICL prefers them and their clusters are distinct.

    Otherwise more Gaussians would only stand in for skew, tails and curves.
    """
    grid, models, winner = list(table.cells), table.models, table.best()
    top = max(cell.spec.k for cell in grid)
    if winner.parameters is None or (table.source.d <= WIDE and _has_had_room(table.source, winner.spec, top)):
        return
    crowded = table.source.d > WIDE or winner.spec.k >= config.NEAR_THE_EDGE
    if crowded and items_stay_correlated(table.source, winner, ladder(top, config.MOST_COMPONENTS)):
        return
    # While clusters are merged, the leading models say little about their shape, so round ones jump to the tree's K.
    # The others climb to theirs: on skewed rows the tree's is in the hundreds, where they would take minutes.
    leaders, plain = table.leaders(models, 2), [own for own in models if own.kind == "diagonal" and not own.varies]
    jumpers, table.racing = plain or models[:1], True
    table.add_peaks(jumpers)
    if crowded or table.best().spec.k > top:
        table.climb([own for own in leaders if own not in jumpers] or leaders, "icl", fine=False)
        table.climb(table.leaders([*leaders, *jumpers], 1, "icl"), "icl")
    found = table.best(criterion="icl")
    if found.spec.k <= top or found.entropy > config.DISTINCT * table.source.n:
        table.cells = grid
        return
    table.racing = False
    table.polish(models, "icl")
    k = table.best(criterion="icl").spec.k
    bar = max(table.score(cell) for cell in table.cells if cell.spec.k <= k)
    table.cells = [cell for cell in table.cells if cell.spec.k <= k or table.score(cell) < bar]


def fill(table: Table, grid: list[ModelSpec], growing: bool) -> None:
    """Fit the grid, and if `growing` any larger K that the rows call for."""
    table.cells = table.fit(table.source, grid, table.start, table.options)
    if growing:
        _grow(table)
