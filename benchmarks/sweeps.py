"""Whole calls: real tables beside mclust (S1-S4), and a million rows on a GPU (S7)."""

from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from benchmarks import defaults, mclust
from benchmarks.bench import NO_SLOWER, Bench, duration
from benchmarks.hardware import iteration_flops
from benchmarks.mclust import Sweep
from benchmarks.workers import RELEASE, Failure, timed
from benchmarks.workloads import MODELS, shared_table, simulate

_SMALL = ("iris", "faithful", "banknote", "crabs", "ukm", "ex41")
_ROWS = {
    "S1": (_SMALL, "kmeans++", "all", 3),
    "S2": (("gvhd_pos",), "kmeans++", "all", 40),
    "S3": (_SMALL, "search", "auto", 4),
    "S4": (("gvhd_pos",), "search", "auto", 25),
}


def sweep(
    rows: np.ndarray | Path, init: str = "search", device: str = "cpu", budget: float = 0.0, models: str = "all"
) -> Sweep:
    """Runs in our worker. With a budget, the call is repeated and timed warm."""
    import torch

    from torchgmm import fit_select

    x = torch.as_tensor(np.load(rows) if isinstance(rows, Path) else rows, device=device)
    if budget:
        fit_select(x, range(1, 10), models, init=init)
    seconds, result = timed(lambda: fit_select(x, range(1, 10), models, init=init), budget, most=3)
    cells = result.table[["n_components", "model", "n_iter"]].itertuples(index=False)
    flops = sum(iteration_flops(*x.shape, k, model.partition("+")[0]) * steps for k, model, steps in cells)
    trusted = -pd.DataFrame(result.trusted_rows).pivot(index="n_components", columns="model", values="bic")
    bic = result.bic_table(sign="mclust")
    return Sweep(bic, seconds, flops, trusted.reindex_like(bic))


def shrunk(bench: Bench, names: tuple[str, ...] | list[str]) -> list[str]:
    return list(names[: max(2, round(len(names) * bench.scale))])


def against_mclust(bench: Bench, row: str) -> None:
    names, init, models, target = _ROWS[row]
    bench.title(f"K = 1 to 9, models={models!r}, init={init!r}, beside mclust's default")
    tables = {name: shared_table(name) for name in shrunk(bench, names)}
    tables = {f"{name}[:{n}]" if (n := bench.rows(len(x))) < len(x) else name: x[:n] for name, x in tables.items()}
    try:
        theirs = mclust.sweeps(tables)
    except Failure as failure:
        bench.say(f"mclust {failure}")
        theirs = {}
    ratios, times = [], []
    for name, x in tables.items():
        ours = bench.worker().run(sweep, x, init, "cpu", 0.6, models)
        times.append(ours.seconds)
        share = bench.floor(ours.flops, 0, "float64", "cpu") / ours.seconds
        text, agrees = f"{name:9} {duration(ours.seconds):>8}, {share:.1%} of the floor's speed", True
        if peer := theirs.get(name):
            ratios.append(peer.seconds / ours.seconds)
            agrees = (ours.bic.loc[1] - peer.bic.loc[1]).abs().max() < 1e-3  # only K = 1 has a single optimum
            text += f"; mclust {duration(peer.seconds):>8}: {ratios[-1]:.1f}×; best BIC {ours.best - peer.best:+.2f}"
            text += f" on mclust's; K = 1 {'agrees' if agrees else 'DISAGREES'}"
        bench.say(text, met=None if agrees else False)
    if ratios:
        ratio = geometric_mean(ratios)
        bench.say(f"{ratio:.1f}× mclust{' (geometric mean)' * (len(ratios) > 1)}; target {target}×", ratio >= target)
    options = {"n_components": range(1, 10), "models": models, "init": init}
    try:
        before = [bench.worker(RELEASE).run(defaults.call, x, options, 0.6).seconds for x in tables.values()]
        # The last release's default had no rivals, so it is not held to that one's time.
        bench.beside_release(geometric_mean(times), geometric_mean(before), NO_SLOWER if models == "all" else None)
    except Failure as failure:
        bench.say(f"{RELEASE} {failure}")


def _tgmm_sweep(path: Path, device: str) -> float:
    """The 14 models at K = 6 alone, with tgmm's defaults."""
    import torch
    from tgmm import GaussianMixture

    x = torch.as_tensor(np.load(path), device=device)
    return timed(lambda: [GaussianMixture(6, x.shape[1], m, random_state=0, device=device).fit(x) for m in MODELS], 0)[
        0
    ]


def million_rows(bench: Bench, row: str) -> None:
    n, path = bench.rows(1_000_000, least=5000), bench.folder / "rows.npy"
    for layout in bench.layouts:
        bench.title(f"{n:,} × 16 from VVV with K = 6, float64, {layout}: the default call, warm")
        np.save(path, simulate(n, 16, 6, layout)[0])
        for name in bench.ours(gpu=True):
            try:
                ours = bench.worker(name).run(sweep, path, "search", bench.gpu, 1.0, "auto", limit=90)
            except Failure as failure:
                bench.say(f"{name:17} {failure}", met=False)
                continue
            share = bench.floor(ours.flops, 0, "float64", bench.gpu) / ours.seconds
            text = f"{name:17} {duration(ours.seconds):>9}  {share:.0%} of the floor's speed"
            met = ours.winner == ("VVV", 6) and ours.seconds <= 2
            bench.say(f"{text}; chose {ours.winner}; target the true model in 2 s", met)
        try:
            peer = bench.worker("tgmm").run(_tgmm_sweep, path, bench.gpu, limit=45)
            bench.say(f"{'tgmm':17} {duration(peer):>9}  for K = 6 alone")
        except Failure as failure:
            bench.say(f"{'tgmm':17} {failure}")
