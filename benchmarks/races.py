"""Timing a call beside its peer, in one process."""

import warnings
from collections.abc import Callable, Iterator
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import duration

SECONDS = 0.4  # each side is repeated for about this long: thread pools that clash can slow a few runs tenfold


class Race(NamedTuple):
    name: str
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    least: float = 1.0  # the target for the peer's time over ours


def blobs(n: int, d: int, k: int = 8) -> tuple[np.ndarray, np.ndarray]:
    rng, labels = np.random.default_rng(0), np.arange(n) % k
    return rng.normal(size=(n, d)) + 3 * rng.normal(size=(k, d))[labels], labels


def _best_time(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while sum(times) < SECONDS or len(times) < (3 if sum(times) < 1 else 2):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return min(times)


def _best_times(calls: list[Callable[[], Any]]) -> list[float]:
    sleep(0.2)  # the other side's idle threads spin for a while, and would take a core
    return [_best_time(call) for call in calls]


def run(groups: dict[Callable[[], Iterator[Race]], str], words: list[str]) -> int:
    """Each group beside its named peer; with `words`, only groups whose names hold one. Gives the exit status."""
    missed = 0
    warnings.filterwarnings("ignore", "Best performing initialization did not converge")
    for group, peer_name in groups.items():
        if words and not any(word in group.__name__ for word in words):
            continue
        print(f"\n{group.__name__}, beside {peer_name}")
        races = list(group())
        sides = _best_times([race.ours for race in races]), _best_times([race.peer for race in races])
        for race, ours, theirs in zip(races, *sides, strict=True):
            slow = theirs / ours < race.least
            missed += slow
            figures = f"{duration(ours):>10}  peer {duration(theirs):>10}  {theirs / ours:6.2f}x"
            print(f"  {race.name:38}{figures}{'  [MISSED]' * slow}", flush=True)
    return int(missed > 0)
