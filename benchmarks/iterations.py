"""Time per EM iteration, from the same start: one fit (C1-C4, G1-G4), and the whole grid (S5, S6)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks import libraries
from benchmarks.bench import NO_SLOWER, Bench, duration
from benchmarks.hardware import iteration_flops
from benchmarks.libraries import Timing
from benchmarks.workers import OURS, RELEASE, Failure
from benchmarks.workloads import MODELS, Problem, simulate


class Target(NamedTuple):
    ratio: float | None = None  # to the fastest peer
    seconds: float | None = None


class Workload(NamedTuple):
    n: int
    d: int
    k: int
    model: str
    targets: dict[str, Target]  # by dtype
    peers: tuple[str, ...]


_CPU, _GPU = ("scikit-learn", "pomegranate", "tgmm", "gmmx"), ("pomegranate", "tgmm", "gmmx")
# In C4 and G4, the other peers would build an n × K × d array of 13 GB or more, or loop over hundreds of components.
FITS = {
    "C1": Workload(200_000, 16, 8, "VVV", {"float64": Target(6), "float32": Target(4)}, _CPU),
    "C2": Workload(100_000, 64, 16, "VVV", {"float64": Target(5), "float32": Target(6)}, _CPU),
    "C3": Workload(20_000, 384, 16, "VVV", {"float64": Target(3), "float32": Target(2)}, _CPU),
    "C4": Workload(100_000, 128, 256, "VVI", {"float64": Target(3), "float32": Target(3)}, ("scikit-learn",)),
    "G1": Workload(1_000_000, 16, 8, "VVV", {"float32": Target(2)}, _GPU),
    "G2": Workload(1_000_000, 64, 32, "VVV", {"float32": Target(3)}, _GPU),
    "G3": Workload(200_000, 384, 32, "VVV", {"float32": Target(2)}, _GPU),
    "G4": Workload(1_000_000, 128, 1024, "VVI", {"float32": Target(seconds=0.008)}, ("pomegranate",)),
}
_GRIDS = {"S5": (50_000, Target(50)), "S6": (1_000_000, Target(seconds=0.012))}
_AGREEMENT = {"float64": 1e-6, "float32": 2e-3}  # nats a row
_LIMIT, _GMMX_LIMIT = 75, 15  # seconds; gmmx can deadlock on a CPU with few cores


def _time(bench: Bench, name: str, device: str, job: Callable[..., Timing], *args: Any) -> Timing:
    worker = bench.worker(name)
    worker.run(libraries.warm, name, device, limit=_LIMIT)
    return worker.run(job, name, *args, device, limit=_GMMX_LIMIT if (name, device) == ("gmmx", "cpu") else _LIMIT)


def _race(
    bench: Bench, gpu: bool, peers: Sequence[str], target: Target, floor: float, dtype: str, *job: Any
) -> list[str]:
    """Time and report everyone. Gives the fastest peer, if any ran: the next layout needs only that one."""
    ours, timings = bench.ours(gpu), {}
    for name in [*ours, *[RELEASE] * (not gpu), *peers]:
        try:
            timings[name] = _time(bench, name, bench.gpu if gpu else "cpu", *job)
        except Failure as failure:
            bench.say(f"{name:17} {failure}", met=False if name in ours else None)
    release = timings.pop(RELEASE, None)
    mine = [name for name in ours if name in timings]
    fastest = sorted(set(timings) - set(ours), key=lambda name: timings[name].seconds)[:1]
    for name, (seconds, score) in timings.items():
        if name not in ours:
            gap = max((abs(score - timings[own].score) for own in mine), default=0)
            agrees = gap <= _AGREEMENT[dtype]
            text = f"{name:17} {duration(seconds):>9}  {'agrees' if agrees else 'DISAGREES'}, {gap:.0e} nats a row"
            bench.say(text, met=None if agrees else False)
    for name in mine:
        seconds = timings[name].seconds
        text, met = f"{name:17} {duration(seconds):>9}  {floor / seconds:.0%} of the floor's speed", None
        if fastest:
            ratio = timings[fastest[0]].seconds / seconds
            text += f", {ratio:.1f}× {fastest[0]}"
            met = None if target.ratio is None else ratio >= target.ratio
        if target.seconds is not None:
            met = 0 < seconds <= target.seconds
        bench.say(f"{text}; target {duration(target.seconds) if target.seconds else f'{target.ratio:g}×'}", met)
    if release and OURS in mine:
        bench.beside_release(timings[OURS].seconds, release.seconds, NO_SLOWER)
    return fastest


def one_fit(bench: Bench, row: str) -> None:
    full, d, k, model, targets, listed = FITS[row]
    gpu, diagonal = row.startswith("G"), model == "VVI"
    n = bench.rows(full, least=k * (20 if diagonal else 2 * d))
    for dtype, target in targets.items():
        peers = [name for name in listed if name != "gmmx" or dtype == "float32"]  # it takes only float32
        for layout in bench.layouts:
            bench.title(f"{n:,} × {d}, K = {k}, {model}, {dtype}, {layout}: per iteration")
            problem = Problem.of(*simulate(n, d, k, layout, dtype, diagonal), diagonal)
            floor = bench.floor(iteration_flops(n, d, k, model), problem.x.nbytes, dtype, bench.gpu if gpu else "cpu")
            peers = _race(bench, gpu, peers, target, floor, dtype, libraries.one_fit, problem.save(bench.folder), model)


def whole_grid(bench: Bench, row: str) -> None:
    full, target = _GRIDS[row]
    n, d, gpu = bench.rows(full, least=5000), 16, row == "S6"
    flops = sum(iteration_flops(n, d, k, model) for model in MODELS for k in range(1, 10))
    for layout in bench.layouts:
        bench.title(f"{n:,} × {d}, 14 models, K = 1 to 9, float64, {layout}: per iteration of all 126 fits")
        x, truth = simulate(n, d, 6, layout)
        floor = bench.floor(flops, x.nbytes, "float64", bench.gpu if gpu else "cpu")
        path = Problem.of(x, truth % 5).save(bench.folder)
        _race(bench, gpu, ["tgmm"], target, floor, "float64", libraries.whole_grid, path)
