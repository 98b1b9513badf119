"""The long checks of MAP and VI. Name the ones to run, or none for all:

    python -m benchmarks.bayes evidence nuts

Checks on public tables read them from the folder that TORCHGMM_SHARED names.
"""

import argparse
import os
import resource
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch

from benchmarks import bayes_evidence, bayes_stock
from tests.bayes.evidence import separated_evidence, simulate
from tests.oracles import MODELS, clusters
from torchgmm import compare, fit_select


def table(name):
    frame = pd.read_csv(Path(os.environ["TORCHGMM_SHARED"], "data", f"{name}.csv"))
    return frame.drop(columns=["label", "UNS"], errors="ignore")


def by_cell(result, name):
    return result.table.set_index(["model", "n_components"])[name].sort_index()


def timed(*arguments, **options):
    started = time.perf_counter()
    return fit_select(*arguments, **options), time.perf_counter() - started


def singular():
    """Cells with no fit, of the default grid. Target: none under MAP."""
    rng = np.random.default_rng(0)
    tables = {
        "10 rows, 12 columns": rng.standard_normal((10, 12)),
        "6 distinct rows": np.repeat(rng.standard_normal((6, 3)), 10, 0),
        "3 values a column": rng.integers(3, size=(100, 3)),
        "a cluster at one point": np.r_[rng.standard_normal((50, 2)), np.full((20, 2), 5.0)],
    }
    for name, x in tables.items():
        failed = {
            method: int(fit_select(x, models="all", method=method).table["bic"].isna().sum())
            for method in ("em", "map")
        }
        print(f"{name}: {failed}")
    x = rng.standard_normal((200, 2))
    print(
        "K with a collinear column:",
        [fit_select(np.c_[x, x @ [1, 2]], method=m).best.n_components for m in ("map", "vi")],
    )


def evidence():
    """ELBO less the log evidence by SMC; n = 60, d = 3, K = 2. Target: -1 to 0, or from -2.5 for round clusters."""
    for contrast, models in ((1, MODELS), (0, ["EEE", "EVE", "VVE", "EEV", "VEV"])):
        gaps = {}
        for model in models:
            x, labels, *_ = simulate(model, 60, 3, 2, seed=1, contrast=contrast)
            elbo = fit_select(x, 2, model, "vi").rows[0]["elbo"]
            gaps[model] = round(float(elbo - separated_evidence(model, x, labels, particles=1500, moves=60)), 2)
        print("elongated:" if contrast else "round:", gaps, flush=True)


def paper():
    """The ELBO's four leaders and EM's choice on the paper's data, against importance sampling."""
    x = table("ukm_train")
    result = fit_select(x, models="all", method="vi")
    for cell in (("VVE", 6), ("EVE", 7), ("VVE", 5), ("EEI", 9), ("EEI", 4)):
        bound, found = bayes_evidence.estimate(torch.tensor(x.to_numpy()), result[cell])
        test = result[cell].posterior.log_predictive(table("ukm_test")).mean()
        ours = by_cell(result, "elbo")[cell]
        print(f"{cell}: ELBO {ours:.1f}, independent bound {bound:.1f}, evidence {found:.1f}; test sheet {test:.2f}")


def nuts():
    """Posterior sds over those of 2,000 NUTS draws, on faithful. Target: 0.9 to 1.1."""
    x = table("faithful")
    for model, k in (("VVV", 2), ("EEE", 3)):
        posterior = fit_select(x, k, model, "vi").best.posterior
        program = posterior.to_pyro(x)[0]
        pyro.set_rng_seed(0)
        start = {"u": posterior.loc.clone()}
        chain = pyro.infer.MCMC(
            pyro.infer.NUTS(program, adapt_mass_matrix=False), 2000, 100, start, disable_progbar=True
        )
        chain.run()
        exact = pyro.infer.Predictive(program, chain.get_samples(), parallel=True)()
        for name, draws in posterior.sample(20_000, seed=0).items():
            ratios = draws.std(0) / exact[name].reshape(-1, *draws.shape[1:]).std(0)
            print(f"{model}, K = {k}, {name}: {ratios.min():.2f} to {ratios.max():.2f}", flush=True)


def coverage():
    """Of 90% intervals, over 140 tables of the 14 models with n = 300, d = 2, K = 2. Target: 84% to 95%."""
    for name, distance in (("separated", 8.0), ("overlapping", 3.5)):
        hits = []
        for seed, model in enumerate(MODELS * 10):
            x, _, means, covariances = simulate(model, 300, 2, 2, seed, distance, contrast=0.6)
            best = fit_select(x, 2, model, "vi", seed=seed).best
            order = min(([0, 1], [1, 0]), key=lambda order: np.square(means[order] - best.means.numpy()).sum())
            rows = best.posterior.summary()
            truth = [
                0.5 if row.parameter == "weight"
                else means[order[row.component], row.column] if row.parameter == "mean"
                else covariances[order[row.component], row.column, row.other_column]
                for row in rows.itertuples()
            ]  # fmt: skip
            hits.append(rows.assign(hit=(rows["lower"] <= truth) & (truth <= rows["upper"])))
        print(name, (100 * pd.concat(hits).groupby("parameter")["hit"].mean()).round(1).to_dict(), flush=True)


def selection():
    """The true model and K among 56 cells, on 28 tables with n = 600, d = 3, K = 2 or 3. Target: 90%."""
    wrong = []
    for seed, model in enumerate(MODELS * 2):
        k = 2 + seed // len(MODELS)
        best = fit_select(simulate(model, 600, 3, k, seed)[0], range(1, 5), "all", "vi").best
        wrong += [(model, k, best.model, best.n_components)] * ((best.model, best.n_components) != (model, k))
    print(f"right in {28 - len(wrong)} of 28; wrong: {wrong}")


def distant():
    """Two clusters of 500 rows, and 10 rows ever further off: the K chosen, and the variances, which are truly 1."""
    x = np.random.default_rng(0).standard_normal((1010, 2)) + np.repeat([[0, 0], [6, 0], [0, 0]], [500, 500, 10], 0)
    for distance in (30, 1e3, 1e5):
        x[-10:, 1] += distance - x[-10:, 1].mean()
        result = fit_select(x, range(1, 5), ["VII", "VVI", "VVV"], "vi")
        best, warned = result.best, "prior shapes" in result.summary()
        print(f"{distance:g}: {best.model}, volumes {best.volume.numpy().round(1)}, warned: {warned}")


def units():
    """Nats by which each model's ELBO trails VVV's on wine with K = 3."""
    for standardize in (False, True):
        result = fit_select(table("wine"), 3, ["VVV", "EVE", "VVE", "EEV", "VEV"], "vi", standardize=standardize)
        elbo = by_cell(result, "elbo")[:, 3]
        print(f"standardize={standardize}:", (elbo["VVV"] - elbo).round().to_dict())


def small():
    """Means over 8 samples of three VVV clusters in four columns, K = 1 to 4, scored on 2,000 fresh rows."""
    for n in (20, 40, 160):
        tables = []
        for seed in range(8):
            x, labels = clusters(n + 2000, 4, 3, spread=5, seed=seed, stretch=0.6)
            tables.append(
                compare(x[:n], labels=labels[:n], held_out=x[n:], n_components=range(1, 5), models="all").table
            )
        rows = pd.concat(tables).assign(right_k=lambda rows: rows["n_components"] == 3)
        print(f"n = {n}\n{rows.groupby('method')[['held_out', 'ari', 'right_k']].mean().round(2)}", flush=True)


def shapes():
    """How often the default K is right, of K = 1 to 5, on 300 rows in two columns; four tables with each true K."""
    draws = {
        "Gaussian": lambda rng, centres: centres + rng.standard_normal(centres.shape),
        "t": lambda rng, centres: (
            centres + rng.standard_normal(centres.shape) / (rng.chisquare(3, (300, 1)) / 3) ** 0.5
        ),
        "log-normal": lambda rng, centres: np.exp((centres + rng.standard_normal(centres.shape)) * 0.6),
        "5% noise": lambda rng, centres: np.r_[
            centres[15:] + rng.standard_normal((285, 2)), rng.uniform(-15, 25, (15, 2))
        ],
    }
    for name, draw in draws.items():
        found = {"map": [], "vi": []}
        for seed, k in enumerate([1, 3] * 4):
            x = draw(np.random.default_rng(seed), np.array([[0, 0], [9, 0], [3, 9]])[np.arange(300) % k])
            for method, own in found.items():
                best = fit_select(x, range(1, 6), method=method).best
                own.append((best.n_components == k, "+" not in best.model))
        print(f"{name}, of 8, right K and plain:", {m: np.sum(own, 0).tolist() for m, own in found.items()}, flush=True)


def grid():
    """The paper's 126 cells, once Pyro is loaded. Target: VI under 6 s on two cores."""
    x = table("ukm_train")
    fit_select(x, 2, "EII", "vi")
    for method in ("em", "map", "vi"):
        print(f"{method}: median of three {np.median([timed(x, None, 'all', method)[1] for _ in range(3)]):.2f} s")


def sizes():
    """Seconds for the default grid on four simulated clusters."""
    fit_select(table("faithful"), 2, "EII", "vi")
    for n, d in ((3000, 8), (50_000, 4), (500, 13)):
        x = clusters(n, d, 4, spread=5)[0]
        print(f"{n:,} x {d}:", {m: round(timed(x, method=m)[1], 2) for m in ("em", "map", "vi")}, flush=True)


def _against_stock(x, rates, draws):
    x = torch.tensor(np.asarray(x))
    start = fit_select(x, 3, "VVV").best
    result, seconds = min((timed(x, 3, "VVV", "vi", init=start) for _ in range(2)), key=lambda run: run[1])
    print(f"n = {len(x):,}: ours {seconds:.2f} s, ELBO {result.rows[0]['elbo']:.2f} ± {result.rows[0]['elbo_se']:.2f}")
    for rate in rates:
        elbo, error, steps = bayes_stock.fit(x, start, 10 * seconds, rate, draws)
        print(f"  stock, rate {rate}, given 10x ({steps} steps): {elbo - result.rows[0]['elbo']:+.1f} ± {error:.1f}")


def stock():
    """VVV with K = 3, d = 5, from the same EM fit. Target: stock Pyro has not caught up in ten times our time."""
    _against_stock(table("ukm_train"), (0.01, 0.03, 0.1), 300)


def stock_large():
    """The same with 100,000 rows."""
    _against_stock(clusters(100_000, 5, 3, spread=4)[0], (0.001, 0.004, 0.016), 40)


def _peak(method, n):
    fit_select(clusters(n, 5, 3)[0], 3, "VVV", method, init="kmeans++")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory():
    """Peak MiB of a fresh process, data included. Target: what VI adds to EM does not grow with n."""
    for n in (100_000, 1_600_000):
        with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            print(f"n = {n:,}:", {method: round(pool.apply(_peak, (method, n))) for method in ("em", "vi")})


CHECKS = {
    check.__name__: check
    for check in (
        memory,
        singular,
        evidence,
        paper,
        nuts,
        coverage,
        selection,
        distant,
        units,
        small,
        shapes,
        grid,
        sizes,
        stock,
        stock_large,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    names = parser.parse_args().checks
    if unknown := set(names) - set(CHECKS):
        parser.error(f"unknown checks: {', '.join(sorted(unknown))}")
    for name in names or CHECKS:
        print(f"\n{name}: {CHECKS[name].__doc__}", flush=True)
        CHECKS[name]()
