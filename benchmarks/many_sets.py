"""Many data sets in one batch: beside a scikit-learn loop, and the bootstrap test beside mclust's.

`python -m benchmarks.many_sets [TABLES]` checks how often that test rejects a true K.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd

from benchmarks import libraries, mclust
from benchmarks.bench import Bench, duration
from benchmarks.workers import OURS, timed
from benchmarks.workloads import shared_folder

_KS = (1, 2, 3)
_TESTS = {"iris": ("VEV", 4), "crabs": ("EEV", 6)}  # up to the K at which mclust stops
_MCLUST = """
set.seed(0)
run <- function() mclustBootstrapLRT(item$x, item$model, item$replicates, maxG = item$k - 1, verbose = FALSE)
seconds <- system.time(test <- run())
list(seconds = seconds[["elapsed"]], statistic = I(test$obs), p = I(test$p.value))
"""


def one_column_sets(count: int, n: int = 500) -> np.ndarray:
    """(count, n, 1), each with one to three clusters that may overlap."""
    rng = np.random.default_rng(0)
    cluster = rng.integers(rng.integers(1, 4, (count, 1)), size=(count, n))
    mean, sd = (
        np.take_along_axis(own, cluster, 1) for own in (rng.normal(0, 4, (count, 3)), rng.uniform(0.5, 1.5, (count, 3)))
    )
    return rng.normal(mean, sd)[:, :, None]


def _ours(x: np.ndarray, models: str) -> tuple[float, np.ndarray]:
    from torchgmm import fit_many

    fit_many(x[:2], _KS, models, device="cpu")
    seconds, many = timed(partial(fit_many, x, _KS, models, device="cpu"), budget=3)
    return seconds, many.table.bic.to_numpy()


def _scikit_learn(x: np.ndarray) -> tuple[float, np.ndarray]:
    from sklearn.mixture import GaussianMixture

    def loop() -> np.ndarray:
        return np.array([min(GaussianMixture(k, random_state=0).fit(rows).bic(rows) for k in _KS) for rows in x])

    return timed(loop, budget=0)


def against_a_loop(bench: Bench, _: str) -> None:
    x = one_column_sets(bench.rows(2000, least=20))
    bench.title(f"{len(x):,} one-column data sets of 500 rows, K = 1 to 3; scikit-learn fits V in a loop")
    theirs, peer = bench.worker("scikit-learn").run(_scikit_learn, x)
    for models, words in ("V", "V"), ("auto", "the default, E and V with rivals"):
        ours, bic = bench.worker().run(_ours, x, models)
        ratio, worse = theirs / ours, int((bic > peer + 0.1).sum())
        bench.say(f"{words}: {duration(ours)}, scikit-learn {duration(theirs)}: {ratio:.1f}×; target 10×", ratio >= 10)
        text = f"BIC is lower than scikit-learn's in {(bic < peer - 0.1).sum():,} and higher in {worse:,}; target 1%"
        bench.say(text, worse <= len(x) / 100)


def _test(x: np.ndarray, model: str, k: int, replicates: int) -> tuple[float, np.ndarray]:
    from torchgmm.metrics import likelihood_ratio_test

    seconds, test = timed(partial(likelihood_ratio_test, x, model, range(2, k + 1), replicates, device="cpu"), budget=0)
    return seconds, test[["statistic", "p_value"]].to_numpy().T


def bootstrap_test(bench: Bench, _: str) -> None:
    bench.worker().run(libraries.warm, OURS, "cpu")
    replicates = bench.rows(999, least=19)
    for name, (model, k) in _TESTS.items():
        x = pd.read_csv(shared_folder() / "data" / f"{name}.csv").select_dtypes(float).to_numpy()
        bench.title(f"{name}, {model}, K = 2 to {k}: the bootstrap test with {replicates} replicates")
        ours, found = bench.worker().run(_test, x, model, k, replicates)
        job = {"x": x.tolist(), "model": model, "k": k, "replicates": replicates}
        peer = mclust.for_each(_MCLUST, {name: job})[name]
        ratio = peer["seconds"] / ours
        bench.say(f"{duration(ours)}, mclust {duration(peer['seconds'])}: {ratio:.1f}×; target 5×", ratio >= 5)
        for who, (statistics, ps) in ("ours", found), ("mclust", (peer["statistic"], peer["p"])):
            bench.say(f"{who}: " + ", ".join(f"{s:.1f} (p = {p:.3f})" for s, p in zip(statistics, ps, strict=True)))


def rejection_rates(tables: int) -> None:
    """Three against two components, where there are two. With 39 replicates the 5% level is exact."""
    from torchgmm.metrics import likelihood_ratio_test

    rng = np.random.default_rng(0)
    for model in "VVV", "LCA":
        ps = []
        for seed in range(tables):
            second = rng.random((200, 1)) < 0.4
            x = rng.normal(4.0 * second, 1 + second / 2, (200, 2))
            x = rng.random((200, 6)) < 0.2 + 0.6 * second if model == "LCA" else x
            ps.append(likelihood_ratio_test(x, model, 3, 39, seed).p_value[0])
        rates = ", ".join(f"{(np.array(ps) <= level).mean():.1%} at {level:.0%}" for level in (0.05, 0.1, 0.5))
        print(f"{model}: of {tables} tables it rejects {rates}; target 2% to 8% at 5%", flush=True)


if __name__ == "__main__":
    rejection_rates(int(sys.argv[1]) if sys.argv[1:] else 200)
