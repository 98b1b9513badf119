"""The search over the 14 models beside mclust's, cell by cell. BIC has mclust's sign here: higher is better."""

import json
from itertools import product

import numpy as np

from benchmarks import libraries, mclust
from benchmarks.bench import Bench, duration
from benchmarks.mclust import Sweep
from benchmarks.sweeps import shrunk, sweep
from benchmarks.workers import OURS, Failure
from benchmarks.workloads import shared_folder, shared_table

_FROM_R = ["thyroid", "diabetes", "swiss", "quakes", "LifeCycleSavings", "state.x77", "rock", "trees"]
Tables = dict[str, tuple[np.ndarray, Sweep]]


def _reference_tables(bench: Bench) -> Tables:
    """mclust's recorded tables; its times are those of this run."""
    recorded = json.loads((shared_folder() / "reference" / "default_bic.json").read_text())
    tables = {name: shared_table(name) for name in shrunk(bench, list(recorded))}
    try:
        seconds = {name: live.seconds for name, live in mclust.sweeps(tables).items()}
    except Failure:
        seconds = dict.fromkeys(tables, np.nan)
    return {name: (x, Sweep.of(recorded[name])._replace(seconds=seconds[name])) for name, x in tables.items()}


def _live_tables(bench: Bench) -> Tables:
    tables = mclust.data_sets(shrunk(bench, _FROM_R))
    return {name: (tables[name], theirs) for name, theirs in mclust.sweeps(tables).items()}


def _winner(found: Sweep) -> str:
    return "{:>3},{} {:10.2f}".format(*found.winner, found.best)


def _cells(bench: Bench, tables: Tables) -> None:
    bench.say(
        f"{'table':17} both better worse    lost only ours | {'our winner':16} | {'mclust':16} |     ours   mclust"
    )
    pooled, all_gains, beaten = np.zeros(5, int), [], []
    for name, (x, theirs) in tables.items():
        ours = bench.worker().run(sweep, x)
        own = ours.eligible.reindex_like(theirs.bic).to_numpy()
        other = theirs.bic.to_numpy()
        gain, fitted, offered = own - other, ~np.isnan(own), ~np.isnan(other)
        counts = np.sum([fitted & offered, gain > 1, gain < -1, offered & ~fitted, fitted & ~offered], (1, 2))
        pooled += counts
        all_gains += (ours.bic.reindex_like(theirs.bic).to_numpy() - other)[offered].tolist()
        if ours.best < theirs.best - 0.05:
            model, k = theirs.winner
            beaten.append(
                f"{name} by {theirs.best - ours.best:.2f}{' (lost)' * bool(np.isnan(ours.eligible[model][k]))}"
            )
        times = f"{duration(ours.seconds):>8} {'' if np.isnan(theirs.seconds) else duration(theirs.seconds):>8}"
        bench.say(
            "{:17} {:4} {:6} {:5} {:7} {:9} | ".format(name, *counts) + f"{_winner(ours)} | {_winner(theirs)} | {times}"
        )
    both, better, worse = pooled[:3]
    bench.say("{:17} {:4} {:6} {:5} {:7} {:9}".format("all", *pooled))
    bench.say(f"better by more than 1: {better / both:.1%}; target at least 50%", better >= 0.5 * both)
    bench.say(f"worse by more than 1: {worse / both:.1%}; target at most 2%", worse <= 0.02 * both)
    better, worse = np.mean(np.array(all_gains) > 1), np.mean(np.array(all_gains) < -1)
    bench.say(f"with our cells that cannot win: {better:.1%} better, {worse:.1%} worse; target 2%", worse <= 0.02)
    bench.say(f"winners worse by more than 0.05: {', '.join(beaten) or 'none'}; target none", not beaten)


def _false_clusters(bench: Bench) -> None:
    shapes = list(product(range(3), (15, 25, 50, 150), (1, 2, 3, 5)))
    rng, samples = np.random.default_rng(0), {}
    for repeat, n, d in shapes[: bench.rows(len(shapes), least=4)]:
        samples[f"Gaussian {n} × {d}, {repeat}"] = rng.normal(size=(n, d)) @ rng.normal(size=(d, d))
    bench.title(f"{len(samples)} samples of one Gaussian, 15 to 150 rows and 1 to 5 columns: how often K > 1 wins")
    theirs = sum(found.winner[1] > 1 for found in mclust.sweeps(samples).values())
    for models in "all", "auto":
        ours = sum(bench.worker().run(sweep, x, "search", "cpu", 0.0, models).winner[1] > 1 for x in samples.values())
        bench.say(f"models={models!r} {ours}, mclust {theirs}; target no more than mclust", ours <= theirs)


def _thirty_columns(bench: Bench) -> None:
    from sklearn.datasets import load_breast_cancer

    x = load_breast_cancer().data[:, : bench.rows(30, least=4)]
    bench.title(f"wdbc, {len(x)} × {x.shape[1]}: all 126 cells; mclust is too slow to be run")
    ours = bench.worker().run(sweep, x)
    bench.say(f"{duration(ours.seconds)}, chose {ours.winner}; target 20 s", ours.seconds < 20)


def compare(bench: Bench, row: str) -> None:
    bench.worker().run(libraries.warm, OURS, "cpu")
    bench.title("cells that can win in both, those better or worse by more than 1 BIC, and those that can in only one")
    tables: Tables = {}
    for kind, collect in (("reference tables", _reference_tables), ("mclust", _live_tables)):
        try:
            tables |= collect(bench)
        except Failure as failure:
            bench.say(f"{kind} {failure}")
    if tables:
        _cells(bench, tables)
    _thirty_columns(bench)
    _false_clusters(bench)
