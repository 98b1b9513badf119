"""Time merging, the bootstrap beside mclust's, and the report: python -m benchmarks.toolbox"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import load_iris, load_wine

import torchgmm
from benchmarks import mclust
from benchmarks.bench import duration
from benchmarks.workers import Failure

_REFITS = 200
_BOOTSTRAP = f"""
set.seed(0)
fit <- Mclust(item$x, item$k, item$model, verbose = FALSE)
invisible(MclustBootstrap(fit, 2, verbose = FALSE))
seconds <- Inf
for (run in 1:3) seconds <- min(seconds, system.time(found <- MclustBootstrap(fit, {_REFITS}, verbose = FALSE))[[3]])
list(seconds = seconds, labels = unname(fit$classification), se = as.vector(apply(found$mean, c(2, 3), sd)))
"""


def _best_time(work: Callable[..., Any], *arguments: Any, runs: int = 3) -> tuple[float, Any]:
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        found = work(*arguments)
        seconds.append(time.perf_counter() - began)
    return min(seconds), found


def _verdict(text: str, met: bool) -> bool:
    print(f"  {text}  [{'met' if met else 'MISSED'}]", flush=True)
    return met


def merging() -> list[bool]:
    print("Merging 30 overlapping components on 1,000,000 rows and 5 columns (target: under 10 s)")
    means = 1.5 * np.random.default_rng(0).normal(size=(30, 5))
    gmm = torchgmm.GaussianMixture.from_parameters(np.full(30, 1 / 30), means, np.tile(np.eye(5), (30, 1, 1)))
    seconds = _best_time(torchgmm.merge_components, gmm, gmm.sample(1_000_000, seed=0)[0], runs=1)[0]
    return [_verdict(duration(seconds), seconds < 10)]


def bootstrap() -> list[bool]:
    print(f"{_REFITS} bootstrap refits, best of 3 (target: 5 times as fast as MclustBootstrap)")
    rng = np.random.default_rng(0)
    simulated = rng.normal(size=(500, 3)) + 3 * np.eye(3)[rng.integers(3, size=500)]
    cases = {
        "iris": (load_iris().data, "VEV", 2),
        "iris, three": (load_iris().data, "VVV", 3),
        "wine": (load_wine().data, "VVI", 3),
        "simulated": (simulated, "EEE", 3),
    }
    asked = {name: {"x": x.tolist(), "model": model, "k": k} for name, (x, model, k) in cases.items()}
    try:
        peer = mclust.for_each(_BOOTSTRAP, asked)
    except Failure as failure:
        peer = {}
        print(f"  mclust: {failure}")
    verdicts = []
    for name, (x, model, k) in cases.items():
        theirs = peer.get(name)
        gmm = torchgmm.fit_select(x, k, model, init=theirs["labels"] if theirs else "search").best
        seconds, found = _best_time(torchgmm.metrics.stability, gmm, x, _REFITS)
        text = f"{name:12} {x.shape[0]} x {x.shape[1]:<2} {model},{k}  {duration(seconds):>8}"
        if theirs is None:
            print(f"  {text}")
            continue
        ratio = np.median(np.sort(found.standard_error("means"), None) / np.sort(theirs["se"]))
        text += f"  mclust {duration(theirs['seconds']):>8}  {theirs['seconds'] / seconds:4.1f}x"
        verdicts.append(_verdict(f"{text}  ratio of standard errors {ratio:.2f}", theirs["seconds"] >= 5 * seconds))
    return verdicts


def report() -> None:
    print("The report for 5 clusters in 5 columns, with labels, best of 2")
    for n in (1000, 1_000_000):
        rng = np.random.default_rng(0)
        labels = rng.integers(5, size=n)
        x = rng.normal(size=(n, 5)) + 3 * np.eye(5)[labels]
        result = torchgmm.fit_select(x, models="diagonal", init=labels)
        seconds, page = _best_time(torchgmm.plot.report, result, x, labels, runs=2)
        print(f"  {n:9,} rows  {duration(seconds)}, {len(page) / 1e6:.1f} MB", flush=True)


def main() -> int:
    verdicts = [*merging(), *bootstrap()]
    report()
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
