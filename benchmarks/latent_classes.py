"""Latent classes: a whole search beside poLCA's, and how the time grows with the rows."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import mclust
from benchmarks.bench import Bench, duration
from benchmarks.workers import timed
from benchmarks.workloads import shared_folder

_POLCA = """
set.seed(0)
x <- as.data.frame(item); x[x == 0] <- NA
formula <- as.formula(sprintf("cbind(%s) ~ 1", paste(names(x), collapse = ",")))
fit <- function(k) poLCA(formula, x, k, maxiter = 5000, nrep = 20, na.rm = FALSE, verbose = FALSE, calc.se = FALSE)$llik
seconds <- system.time(found <- sapply(1:6, fit))[["elapsed"]]
list(seconds = seconds, log_likelihood = found)
"""


def _ours(x: Any, ks: range, budget: float) -> tuple[float, np.ndarray]:
    from torchgmm import fit_select

    seconds, result = timed(partial(fit_select, x, ks, "LCA", device="cpu"), budget)
    return seconds, result.table.sort_values("n_components").log_likelihood.to_numpy()


def against_polca(bench: Bench, _: str) -> None:
    x = pd.read_csv(shared_folder() / "data/items/election.csv").iloc[:, :12]
    bench.title("election.csv, 12 nominal items, K = 1 to 6; poLCA with 20 starts")
    ours, found = bench.worker().run(_ours, x, range(1, 7), 3.0)
    bench.say(duration(ours))
    codes = x.apply(lambda column: pd.factorize(column, sort=True)[0] + 1).to_numpy().tolist()
    peer = mclust.for_each(_POLCA, {"election": codes}, package="poLCA")["election"]
    ratio, gap = peer["seconds"] / ours, (found - peer["log_likelihood"]).min()
    bench.say(f"poLCA {duration(peer['seconds'])}: {ratio:.0f}×; target 40×", ratio >= 40)
    bench.say(f"log-likelihood less poLCA's, at the worst K: {gap:+.3f}; target -0.01", gap >= -0.01)


def _simulated(n: int) -> float:
    rng = np.random.default_rng(0)
    chances = rng.uniform(0.1, 0.9, (4, 30))
    x = rng.binomial(3, chances[rng.integers(4, size=n)]).astype(np.float32)
    return _ours(x, range(1, 7), 0.0)[0]


def many_rows(bench: Bench, _: str) -> None:
    sizes = bench.rows(250_000), bench.rows(1_000_000)
    bench.title("30 items with four levels, K = 1 to 6")
    few, many = (bench.worker().run(_simulated, n) for n in sizes)
    text = f"{sizes[0]:,} rows {duration(few)}, {sizes[1]:,} rows {duration(many)}; target no worse than linear"
    bench.say(text, many / few <= 1.1 * sizes[1] / sizes[0])
