"""How time and memory grow with the rows. Each fit has a fresh process, whose memory no earlier fit has grown."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.bench import Bench, duration
from benchmarks.workers import OURS, Worker, timed
from benchmarks.workloads import simulate


class Cost(NamedTuple):
    seconds: float
    memory: float  # the peak beyond what was held before the call, in bytes; pages of mapped files do not count
    winner: tuple[str, int]


def _with_peak(run: Callable[[], Any]) -> tuple[Any, int]:
    def held() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before = peak = held()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        while not wait([running], timeout=0.01).done:
            peak = max(peak, held())
    return running.result(), max(peak, held()) - before


def _fit(path: Path, mapped: bool, options: dict[str, Any]) -> Cost:
    from torchgmm import fit_select

    x = np.load(path, mmap_mode="r" if mapped else None)
    fit_select(x[:3000], device="cpu", **options)
    (seconds, result), memory = _with_peak(lambda: timed(lambda: fit_select(x, device="cpu", **options), budget=0))
    return Cost(seconds, memory, (result.best.model, result.best.n_components))


def _cost(bench: Bench, x: np.ndarray, mapped: bool, **options: Any) -> Cost:
    np.save(path := bench.folder / "rows.npy", x)
    with closing(Worker(OURS)) as worker:
        cost = worker.run(_fit, path, mapped, options)
    bench.say(
        f"{len(x):>10,} rows, {x.nbytes / 1e6:5.0f} MB: {duration(cost.seconds)}, {cost.memory / 1e6:.0f} MB more"
    )
    return cost


def scaling(bench: Bench, row: str) -> None:
    bench.title("16 columns, K = 8, VVV, float64, 10 iterations: the whole call, at ten times the rows")
    x = simulate(10 * bench.rows(300_000), 16, 8)[0]
    options = {"n_components": 8, "models": "VVV", "init": "kmeans++", "tol": 0, "max_iter": 10}
    small, large = (_cost(bench, rows, False, **options) for rows in (x[: len(x) // 10], x))
    bench.say(f"time {large.seconds / small.seconds:.1f}×; target at most 11×", large.seconds <= 11 * small.seconds)
    growth = large.memory - small.memory - 8 * 0.9 * len(x)
    bench.say(f"working memory {growth / 1e6:+.0f} MB beside the labels; target flat (within 32 MB)", growth <= 32e6)


def memmap(bench: Bench, row: str) -> None:
    bench.title("a memmap of 16 float32 columns, from VVV with K = 6: that cell by the default search")
    cost = _cost(bench, simulate(bench.rows(10_000_000), 16, 6, dtype="float32")[0], True, n_components=6, models="VVV")
    bench.say(f"working memory {cost.memory / 1e6:.0f} MB; target under 1 GB", cost.memory < 1e9)
