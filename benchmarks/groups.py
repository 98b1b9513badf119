"""Does the default call find the real groups? Run: python -m benchmarks.groups [tables] [shapes] [single] [t]"""

import json
import sys
import time

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from benchmarks.workloads import shared_folder, shared_table
from torchgmm import fit_select

SAMPLES = 20  # of each simulated kind


def tables():
    """Public tables with known groups, beside mclust's recorded default choice."""
    rows = []
    for name, recorded in json.loads((shared_folder() / "reference" / "groups.json").read_text()).items():
        x = pd.read_csv(shared_folder() / "data" / "groups" / f"{name}.csv")
        truth = x.pop("label" if "label" in x else "UNS")
        result, theirs = fit_select(x), recorded["mclust"]
        ours = result.best.model, result.best.n_components, adjusted_rand_score(truth, result.labels)
        rows.append((name, recorded["groups"], *ours, theirs["model"], theirs["k"], theirs["ari"]))
    table = pd.DataFrame(rows, columns=["table", "groups", "model", "K", "ARI", "mclust", "mclust K", "mclust ARI"])
    print(table.round(2).to_string(index=False))
    for who in "", "mclust ":
        right = (table[f"{who}K"] == table.groups).sum()
        print(f"{who or 'torchgmm '}finds K on {right} of {len(table)}; mean ARI {table[f'{who}ARI'].mean():.3f}")


def simulated(shape, k, seed):
    """300 to 1,200 rows in 2 to 6 columns. Groups are 8 apart, with one covariance or their own."""
    rng = np.random.default_rng([seed, k])
    d, n = int(rng.integers(2, 7)), int(rng.choice([300, 600, 1200]))
    labels, roots = np.arange(n) % k, np.eye(d) + 0.3 * rng.normal(size=(k if seed % 2 else 1, d, d))
    spread = np.einsum("nij,nj->ni", roots[labels % len(roots)], rng.normal(size=(n, d)))
    means = np.array([[0, 0], [8, 0], [4, 7]])[labels] @ np.linalg.qr(rng.normal(size=(d, 2)))[0].T
    if shape == "t":
        dof = rng.uniform(3, 6)
        return means + spread / np.sqrt(rng.chisquare(dof, (n, 1)) / dof)
    x = means + spread
    if shape == "contaminated":
        strays = int(n * rng.uniform(0.02, 0.1))
        x[:strays] = rng.uniform(-20, 25, (strays, d))
    return np.exp(rng.uniform(0.3, 0.6) * x) if shape == "log-normal" else x + rng.uniform(0, 40)


def shapes():
    for shape in "t", "log-normal", "contaminated", "Gaussian":
        cases = [(1 + 2 * (seed % 4 > 1), 100 + seed) for seed in range(SAMPLES * (1 + (shape == "Gaussian")))]
        found = [(k, fit_select(simulated(shape, k, seed)).best) for k, seed in cases]
        right, plain = sum(best.n_components == k for k, best in found), sum("+" not in b.model for _, b in found)
        print(f"{shape}: K is right in {right} of {len(found)}, and a plain model wins in {plain}")


def single():
    """One Gaussian, on 30 to 100 rows of 2 to 10 columns."""
    for name, factors in {"independent": 0, "one factor": 1, "two factors": 2, "any covariance": 10}.items():
        rng, wrong = np.random.default_rng(factors), 0
        for _ in range(SAMPLES):
            n, d = int(rng.integers(30, 101)), int(rng.integers(2, 11))
            x = rng.normal(size=(n, d)) + rng.normal(size=(n, factors)) @ rng.normal(size=(factors, d))
            wrong += fit_select(x).best.n_components > 1
        print(f"{name}: K > 1 in {wrong} of {SAMPLES}")


def t_sweeps():
    """T1: the 14 models with +t, for K = 1 to 9. The first call loads libraries."""
    for name in "iris", "iris", "banknote", "crabs":
        x, started = shared_table(name), time.perf_counter()
        best = fit_select(x, range(1, 10), "t").best
        print(f"{name}: {time.perf_counter() - started:.2f} s, {best.model} with K = {best.n_components}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("tables", "shapes", "single", "t"):
        {"tables": tables, "shapes": shapes, "single": single, "t": t_sweeps}[part]()
