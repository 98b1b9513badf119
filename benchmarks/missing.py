"""What missing cells cost one fit: `python -m benchmarks.missing [CASE ...]`. The status is 1 on a missed target."""

import sys
from functools import partial

from benchmarks.bench import duration
from benchmarks.hardware import describe
from benchmarks.workers import timed
from benchmarks.workloads import simulate, with_holes
from torchgmm import fit_select

_SHARE = 0.1
_TARGET = 10
_TEN_ITERATIONS = {"n_components": 5, "init": "kmeans++", "tol": 0, "max_iter": 10}

# rows, columns, options, and whether the target applies
CASES = {
    "cell": (50_000, 10, {"n_components": 5, "models": "VVV"}, True),
    "iterations": (50_000, 10, {"models": "VVV", **_TEN_ITERATIONS}, True),
    "diagonal": (50_000, 10, {"n_components": 5, "models": "VVI"}, True),
    "medium": (20_000, 40, {"models": "VVV", **_TEN_ITERATIONS}, False),
    "wide": (10_000, 384, {"models": "AkjBkQkD", **_TEN_ITERATIONS}, False),
}


def measure(name: str) -> bool:
    n, d, options, has_target = CASES[name]
    x = simulate(n, d, 5)[0]
    holed = with_holes(x, _SHARE)
    (complete, _), (missing, result) = (
        timed(partial(fit_select, rows, progress=False, **options), 2) for rows in (x, holed)
    )
    met = missing <= _TARGET * complete
    verdict = f"; target at most {_TARGET}× [{'met' if met else 'MISSED'}]" if has_target else ""
    print(
        f"{name}: {n:,} × {d}, {duration(complete)} complete, {duration(missing)} with {_SHARE:.0%} missing "
        f"({result.best.model}, K = {result.best.n_components}): {missing / complete:.1f}×{verdict}",
        flush=True,
    )
    return met or not has_target


def main(names: list[str]) -> int:
    if set(names) - set(CASES):
        sys.exit(f"The cases are {', '.join(CASES)}.")
    print(describe()[0])
    fit_select(simulate(500, 3, 2)[0], 2)  # the first call loads libraries
    return int(not all(list(map(measure, names or CASES))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
