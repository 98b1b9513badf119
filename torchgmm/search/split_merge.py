"""Rounds of restarts, in which each cell starts from its neighbours' fits and keeps what is better."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.config import Effort
from torchgmm.search.moves import Move, apply_moves, merge_order
from torchgmm.search.outliers import seed_rows
from torchgmm.search.trust import HOPELESS

Change = tuple[tuple[int, int] | None, tuple[int, int] | None, tuple[int, ...]]  # a Move's merge, split and new
_UNCHANGED: list[Change] = [(None, None, ())]


class SplitAndMerge:
    """Remembers what each cell has tried, so that a round spends nothing on old starts."""

    def __init__(self, candidates: Candidates, rng: np.random.Generator) -> None:
        self.candidates, self.rng = candidates, rng
        self.cell_of = {(spec.model, spec.k): cell for cell, spec in enumerate(candidates.specs)}
        self.versions = np.zeros(len(candidates.specs), int)  # how often each cell's fit has improved
        self.tried: set[tuple[int, int, int, Change]] = set()  # cell, parent cell, its version, and the change

    def run(self, effort: Effort) -> None:
        """Up to `effort.rounds`, for as long as they bring progress."""
        candidates, source, family = self.candidates, self.candidates.source, self.candidates.options.family
        for _ in range(effort.rounds):
            if not candidates.fits.usable.any():
                return
            seeds = seed_rows(source, family, candidates.leader(), effort.best_new_components)
            if not (moves := self._moves(effort, len(seeds))):
                return
            candidates.complete_statistics(np.unique([move.parent for move in moves]))
            expected, top = candidates.standings.best + candidates.remaining(), candidates.scores().max()
            candidates.run_starts(apply_moves(source, family, candidates.fits, moves, seeds), effort.run)
            improved = candidates.standings.best > expected + effort.progress
            self.versions += improved
            if not (improved.any() if effort.parents is None else candidates.scores().max() > top + effort.progress):
                return

    def _split_order(self) -> list[int]:
        """Each fit's components in a random order that favours the heavy ones."""
        layout, n_k = self.candidates.fits.layout, self.candidates.fits.statistics.n_k.cpu().numpy()
        order = np.lexsort((self.rng.exponential(size=len(n_k)) / np.maximum(n_k, 1e-300), layout.owner))
        return (order - layout.bounds[layout.owner]).tolist()

    def _ranking(self) -> list[int]:
        """The cells that are worth starting from, best first. A degenerate fit is not, unless it is best at its K."""
        specs, scores, doubtful = self.candidates.specs, self.candidates.scores(), self.candidates.doubtful()
        fitted = [cell for cell in (-scores).argsort(kind="stable").tolist() if scores[cell] > -np.inf]
        best_at = {specs[cell].k: cell for cell in reversed(fitted)}
        return [cell for cell in fitted if not doubtful[cell] or best_at[specs[cell].k] == cell]

    def _worth_restarts(self, ranking: list[int]) -> list[int]:
        """The cells with K > 1, less those that are too large for the data or whose whole model is far behind."""
        specs, scores, standings = self.candidates.specs, self.candidates.scores(), self.candidates.standings
        bar = scores[ranking[0]] - standings.hopeless
        hopeless = {specs[c].model for c in ranking} - {specs[c].model for c in ranking if scores[c] >= bar}
        possible = standings.size_handicap < HOPELESS
        return [c for c, spec in enumerate(specs) if spec.k > 1 and spec.model not in hopeless and possible[c]]

    def _moves(self, effort: Effort, n_seeds: int) -> list[Move]:
        candidates, specs, fits = self.candidates, self.candidates.specs, self.candidates.fits
        place, versions, ranking = candidates.place.tolist(), self.versions.tolist(), self._ranking()
        sound, parents, ranked_at = set(ranking), set(ranking[: effort.parents]), defaultdict(list)
        for cell in ranking:
            ranked_at[specs[cell].k].append(cell)
        pairs = merge_order(candidates.options.family, fits)
        split_order, bounds = self._split_order(), fits.layout.bounds.tolist()
        # A dear round is for the leading cells. The others start only from another model at their K.
        standings = candidates.standings
        affordable = int(config.ROUND_WORK / standings.work) if standings.dearness > 1 else len(specs)
        favoured = set(ranking[:affordable] if affordable < len(specs) else range(len(specs)))
        favoured |= {cells[0] for cells in ranked_at.values()} | (set() if effort.parents is None else sound)
        moves: list[Move] = []

        def add(cell: int, neighbours: Iterable[int], changes: list[Change], limit: int) -> None:
            for parent in neighbours:
                for change in changes if parent in parents or cell not in sound else ():
                    if limit and (key := (cell, parent, versions[parent], change)) not in self.tried:
                        self.tried.add(key)
                        moves.append(Move(specs[cell], place[parent], *change))
                        limit -= 1

        def at(k: int, cell: int) -> list[int]:
            """The same model at that K, or else the best one there."""
            own = self.cell_of.get((specs[cell].model, k))
            return [own] if own is not None and own in sound else ranked_at[k][:1]

        for cell in self._worth_restarts(ranking):
            k = specs[cell].k
            best = cell in ranked_at[k][:1] or (effort.parents is not None and cell in sound)
            others = [other for other in ranked_at[k] if other != cell and (versions[other] or not effort.only_new)]
            add(cell, others, _UNCHANGED, effort.from_leading_models)
            if cell not in favoured:
                continue
            add(cell, self.rng.permutation(others).tolist(), _UNCHANGED, effort.from_random_models)
            for below in at(k - 1, cell):
                order = split_order[bounds[place[below]] : bounds[place[below] + 1]]
                directions = range(min(candidates.source.d, max(config.SPLIT_CHOICES // len(order), 1)))
                splits: list[Change] = [(None, (j, direction), ()) for direction in directions for j in order]
                add(cell, [below], splits, effort.best_splits if best else effort.splits)
                if best:
                    add(cell, [below], [(None, (j, -1), ()) for j in order], effort.best_thin_splits)
                    add(cell, [below], [(None, None, (seed,)) for seed in range(n_seeds)], n_seeds)
            for above in at(k + 1, cell):
                merges: list[Change] = [(pair, None, ()) for pair in pairs[place[above]][: config.MERGE_CHOICES]]
                add(cell, [above], merges, effort.best_merges if best else effort.merges)
        return moves
