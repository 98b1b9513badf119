"""The default call where people wait for it, beside the last release: large tables (L1-L3), holes (L4) and a typo."""

from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import libraries
from benchmarks.bench import Bench, duration
from benchmarks.workers import OURS, RELEASE, Failure, timed
from benchmarks.workloads import simulate, with_holes

# rows, columns, clusters, and the target beside the last release
LARGE = {"L1": (1_000_000, 8, 5, 3), "L2": (100_000, 16, 6, 3), "L3": (3000, 50, 4, 4)}
_HOLES = {(450, 10, 3): (0.1, 0.3), (50_000, 10, 5): (0.1,)}
_HOLES_TARGET = 4  # times the complete table's time
_TYPOS = [(450, 10, 3), (3000, 30, 4), (50_000, 10, 5)]
_TYPO_TARGET = 3  # times the same table's time without it


class Call(NamedTuple):
    seconds: float
    winner: str
    bic: float

    def __str__(self) -> str:
        return f"{duration(self.seconds):>9}  {self.winner}, BIC {self.bic:,.1f}"


def call(rows: np.ndarray | Path, options: dict[str, Any], budget: float = 0.0) -> Call:
    """Runs in a worker of either version. The call is repeated, up to three times, for `budget` seconds."""
    from torchgmm import fit_select

    x = np.load(rows) if isinstance(rows, Path) else rows
    libraries.warm(OURS, "cpu")
    seconds, result = timed(lambda: fit_select(x, device="cpu", **options), budget, most=3)
    best = result.rows[0]
    return Call(seconds, f"{best['model']},{best['n_components']}", best["bic"])


def _scikit_learn(path: Path, k: int) -> float:
    from sklearn.mixture import GaussianMixture

    x = np.load(path)
    return timed(lambda: GaussianMixture(k, random_state=0).fit(x), budget=0)[0]


def _both_versions(bench: Bench, x: np.ndarray, target: float | None) -> Call:
    np.save(path := bench.folder / "rows.npy", x)
    ours = bench.worker().run(call, path, {}, 3)
    bench.say(f"{OURS:17} {ours}")
    try:
        theirs = bench.worker(RELEASE).run(call, path, {}, 3)
    except Failure as failure:
        bench.say(f"{RELEASE:17} {failure}")
        return ours
    bench.beside_release(ours.seconds, theirs.seconds, target)
    bench.say(f"BIC {ours.bic - theirs.bic:+.1f} on its {theirs.winner}; target no higher", ours.bic < theirs.bic + 1)
    return ours


def large_table(bench: Bench, row: str) -> None:
    full, d, k, target = LARGE[row]
    x = simulate(bench.rows(full), d, k)[0]
    bench.title(f"{len(x):,} × {d} from VVV with K = {k}: the default call")
    _both_versions(bench, x, target)
    seconds = bench.worker("scikit-learn").run(_scikit_learn, bench.folder / "rows.npy", k)
    bench.say(f"{'scikit-learn':17} {duration(seconds):>9}  for one fit, told the model and K")


def missing_cells(bench: Bench, row: str) -> None:
    for (full, d, k), shares in _HOLES.items():
        x = simulate(bench.rows(full), d, k)[0]
        bench.title(f"{len(x):,} × {d} from VVV with K = {k}, complete: the default call")
        complete = _both_versions(bench, x, None).seconds
        for share in shares:
            bench.title(f"the same with {share:.0%} of the cells missing")
            ratio = _both_versions(bench, with_holes(x, share), None).seconds / complete
            bench.say(
                f"{ratio:.1f}× the complete table's time; target at most {_HOLES_TARGET}×", ratio <= _HOLES_TARGET
            )


def typo(bench: Bench, row: str) -> None:
    for (full, d, k), share in product(_TYPOS, (0, 0.1)):
        x = with_holes(simulate(bench.rows(full), d, k)[0], share)
        bench.title(f"{len(x):,} × {d} with {share:.0%} missing: the default call, and again with one cell at 3.3e7")
        clean = bench.worker().run(call, x, {}, 3)
        x[7, 2] = 3.3e7
        wild = bench.worker().run(call, x, {}, 3)
        ratio = wild.seconds / clean.seconds
        bench.say(str(clean))
        bench.say(f"{wild}: {ratio:.1f}×; target under {_TYPO_TARGET}×", ratio < _TYPO_TARGET)
