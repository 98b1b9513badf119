"""Waves of restarts: each cell tries what its neighbours have found, and keeps what is better."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torchgmm.families.gaussian.handicaps import HOPELESS
from torchgmm.search.candidates import Candidates
from torchgmm.search.moves import Move, apply_moves, merge_order
from torchgmm.search.outliers import seed_rows

Change = tuple[tuple[int, int] | None, tuple[int, int] | None, tuple[int, ...]]  # as in a Move
_SPLIT_CHOICES = 6  # a fit with fewer components than this is also cut across its lesser axes
_AS_IT_IS: list[Change] = [(None, None, ())]


class Effort(NamedTuple):
    """How many new starts of each kind a cell gets in a wave. The best cell at each K is its scout."""

    waves: int = 3
    borrowed: int = 1  # from the leading models at the same K
    strangers: int = 1  # from other models at the same K, at random
    splits: int = 2  # from K - 1
    merges: int = 2  # from K + 1
    scout_splits: int = 9
    scout_thin_splits: int = 1  # across the narrowest axis, which parts parallel bands
    scout_merges: int = 3
    scout_births: int = 2  # at the least likely rows, where a rare cluster would be
    leaders: int | None = None  # only this many of the best cells lend their fits, except to cells that have none
    looseness: float = 0.1  # nats to which a start is run
    haste: float = 0.5  # a start that trails in its cell stops once it has less than this share of the gap to gain
    stragglers: float = 0.07  # a wave ends when only this share of it still runs; those that lead run on later
    news: float = 0.5  # nats that a cell must gain before its neighbours try it again


class Explorer:
    """Remembers what each cell has tried, so that a wave spends nothing on old starts."""

    def __init__(self, table: Candidates, rng: np.random.Generator) -> None:
        self.table, self.rng = table, rng
        self.ids = {(cell.model, cell.k): c for c, cell in enumerate(table.cells)}
        self.versions = np.zeros(len(table.cells), int)
        self.tried: set[tuple[int, int, int, Change]] = set()

    def explore(self, effort: Effort) -> None:
        table = self.table
        for _ in range(effort.waves):
            if table.fits is None or not table.fits.usable.any():
                return
            seeds = seed_rows(table.source, table.leader(), effort.scout_births)
            if not (moves := self._moves(effort, len(seeds))):
                return
            table.unpool(np.unique([move.donor for move in moves]))
            before, top = table.standings.best + table.uncertainty(), table.scores().max()
            starts = apply_moves(table.fits, moves, table.source.variance.sqrt(), seeds)
            table.run_starts(starts, effort.looseness, effort.haste, effort.stragglers)
            news = table.standings.best > before + effort.news
            self.versions += news
            if not (news.any() if effort.leaders is None else table.scores().max() > top + effort.news):
                return

    def _split_order(self) -> list[int]:
        """Each fit's components in a random order that favours the heavy ones."""
        assert self.table.fits is not None
        layout, n_k = self.table.fits.layout, self.table.fits.statistics.n_k.cpu().numpy()
        order = np.lexsort((self.rng.exponential(size=len(n_k)) / np.maximum(n_k, 1e-300), layout.owner))
        return (order - layout.bounds[layout.owner]).tolist()

    def _moves(self, effort: Effort, n_seeds: int) -> list[Move]:
        table = self.table
        assert table.fits is not None
        scores, place, versions = table.scores(), table.place.tolist(), self.versions.tolist()
        ranking = [c for c in (-scores).argsort(kind="stable").tolist() if scores[c] > -np.inf]
        # A degenerate fit is a poor start, unless it is the best there is at its K.
        doubtful = table.doubtful()
        best_at = {table.cells[c].k: c for c in reversed(ranking)}
        ranking = [c for c in ranking if not doubtful[c] or best_at[table.cells[c].k] == c]
        fitted, lenders = set(ranking), set(ranking[: effort.leaders])
        ranked = defaultdict(list)
        for c in ranking:
            ranked[table.cells[c].k].append(c)
        pairs, heaviest, bounds = merge_order(table.fits), self._split_order(), table.fits.layout.bounds.tolist()
        bar = scores[ranking[0]] - table.standings.hopeless
        hopeless = {table.cells[c].model for c in ranking} - {table.cells[c].model for c in ranking if scores[c] >= bar}
        moves: list[Move] = []

        def add(target: int, donors: Iterable[int], changes: list[Change], limit: int) -> None:
            for donor in donors:
                for change in changes if donor in lenders or target not in fitted else ():
                    if limit and (key := (target, donor, versions[donor], change)) not in self.tried:
                        self.tried.add(key)
                        moves.append(Move(table.cells[target], place[donor], *change))
                        limit -= 1

        def neighbour(target: int, step: int) -> list[int]:
            """The same model at another K, or else the best one there."""
            cell = table.cells[target]
            own = self.ids.get((cell.model, cell.k + step))
            return [own] if own is not None and own in fitted else ranked[cell.k + step][:1]

        for c, cell in enumerate(table.cells):
            if cell.k == 1 or cell.model in hopeless or table.oversized[c] >= HOPELESS:
                continue
            scout = c in ranked[cell.k][:1] or (effort.leaders is not None and c in fitted)
            others = [donor for donor in ranked[cell.k] if donor != c]
            add(c, others, _AS_IT_IS, effort.borrowed)
            add(c, self.rng.permutation(others).tolist(), _AS_IT_IS, effort.strangers)
            for below in neighbour(c, -1):
                order = heaviest[bounds[place[below]] : bounds[place[below] + 1]]
                axes = range(min(table.source.d, max(_SPLIT_CHOICES // len(order), 1)))
                cuts: list[Change] = [(None, (j, axis), ()) for axis in axes for j in order]
                add(c, [below], cuts, effort.scout_splits if scout else effort.splits)
                if scout:
                    add(c, [below], [(None, (j, -1), ()) for j in order], effort.scout_thin_splits)
                    add(c, [below], [(None, None, (seed,)) for seed in range(n_seeds)], n_seeds)
            for above in neighbour(c, 1):
                cheapest: list[Change] = [(pair, None, ()) for pair in pairs[place[above]][:3]]
                add(c, [above], cheapest, effort.scout_merges if scout else effort.merges)
        return moves
