"""What whole calls would ask of a GPU, counted on the simulated device of `tests/devices`.

A search on a GPU is bound by its launches and by the times that the host waits for it, and not by arithmetic.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.bench import Bench
from benchmarks.workers import OURS, RELEASE, Failure
from benchmarks.workloads import simulate


class Counts(NamedTuple):
    operators: int
    synchronisations: int
    looped: dict[str, int]  # by solver, the matrices that CUDA would take one at a time
    hosted: dict[str, int]  # and those that the host solves in its place
    model: str
    k: int

    def __str__(self) -> str:
        looped, hosted = (
            ", ".join(f"{count:,} {solver}" for solver, count in own.items()) or "none"
            for own in (self.looped, self.hosted)
        )
        figures = f"{self.operators:7,} operators, {self.synchronisations:5,} synchronisations"
        return f"{figures}; per-matrix solver calls: {looped} (on the host: {hosted}); chose {self.model},{self.k}"


def count(x: np.ndarray, models: str) -> Counts:
    """Runs in a worker of either version."""
    import torch

    from tests.devices.simulated import simulated
    from torchgmm import fit_select

    with simulated() as ledger:
        best = fit_select(torch.tensor(x, device="cuda"), models=models).rows[0]
    solved = dict(ledger.looped), dict(ledger.hosted)
    return Counts(ledger.launches.total(), ledger.syncs.total(), *solved, best["model"], best["n_components"])


def _tables(bench: Bench) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each with whether it is to take a third of the last release's counts."""
    from sklearn.datasets import load_iris

    yield "iris", load_iris().data, True
    yield "from VVV with K = 6", simulate(bench.rows(50_000), 16, 6)[0], True
    yield "from VVV with K = 5", simulate(bench.rows(2000), 384, 5)[0], False
    yield "in mixed units", simulate(bench.rows(1000), 40, 3)[0] * np.logspace(-3, 3, 40), False


def compare(bench: Bench, row: str) -> None:
    for name, x, thirds in _tables(bench):
        bench.title(f"{len(x):,} × {x.shape[1]}, {name}: counts on the simulated device")
        # Beyond 50 columns the 14 models are not the default's, and are far too slow to count.
        for models in ("auto", "all") if x.shape[1] <= 50 else ("auto",):
            ours = bench.worker().run(count, x, models)
            # The winner's module orthonormalises its own K sets of axes, at most twice.
            met = sum(ours.looped.values()) <= 2 * ours.k
            bench.say(f"{f'{OURS}, {models}':17} {ours}; target no solver loop in the search", met)
        try:
            theirs = bench.worker(RELEASE).run(count, x, "auto")
        except Failure as failure:
            bench.say(f"{RELEASE:17} {failure}")
            continue
        bench.say(f"{RELEASE:17} {theirs}")
        if thirds:
            shares = ours.operators / theirs.operators, ours.synchronisations / theirs.synchronisations
            text = 'models="all" has {:.0%} of its operators and {:.0%} of its synchronisations'.format(*shares)
            bench.say(f"{text}; target a third", max(shares) <= 1 / 3)
