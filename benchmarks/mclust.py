"""mclust's default call, and R's data sets, through Rscript."""

import json
import subprocess
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.workers import Failure

_FRAME = """
suppressMessages({library(%s); library(jsonlite)})
input <- fromJSON(file("stdin"), simplifyDataFrame = FALSE)
cat(toJSON(lapply(input, function(item) {%s}), digits = NA, na = "null", auto_unbox = TRUE))
"""
_FIT = """
set.seed(0)
seconds <- system.time(fit <- Mclust(drop(item), verbose = FALSE))[["elapsed"]]
list(seconds = seconds, models = colnames(fit$BIC), bic = matrix(fit$BIC, nrow(fit$BIC)))
"""
_TABLE = "frame <- as.data.frame(get(item)); unname(as.matrix(frame[sapply(frame, is.numeric)]))"


class Sweep(NamedTuple):
    bic: pd.DataFrame  # K by model, with mclust's sign; NaN where there is no fit
    seconds: float
    flops: float = 0.0  # of the iterations that led to the reported fits
    trusted: pd.DataFrame | None = None  # `bic` for the cells that can win, if not all can

    @classmethod
    def of(cls, found: dict[str, Any]) -> "Sweep":
        bic = pd.DataFrame(found["bic"], range(1, len(found["bic"]) + 1), found["models"], float)
        return cls(bic, found.get("seconds", np.nan))

    @property
    def eligible(self) -> pd.DataFrame:
        return self.bic if self.trusted is None else self.trusted

    @property
    def best(self) -> float:
        return float(self.eligible.max().max())

    @property
    def winner(self) -> tuple[str, int]:
        k, model = self.eligible.round(6).stack().idxmax()
        return model, int(k)


def for_each(body: str, items: dict[str, Any], limit: float = 300, package: str = "mclust") -> dict[str, Any]:
    """The value of the R code `body` for each of `items`, which it sees as `item`."""
    command = [
        "Rscript",
        "-e",
        " ".join(f"{line};" for line in (_FRAME % (package, body.strip())).strip().splitlines()),
    ]
    try:
        done = subprocess.run(command, input=json.dumps(items), capture_output=True, text=True, timeout=limit)
    except FileNotFoundError:
        raise Failure(f"missing (no Rscript on PATH; conda-forge has r-{package.lower()} and r-jsonlite)") from None
    except subprocess.TimeoutExpired:
        raise Failure(f"hung (no answer in {limit:.0f} s)") from None
    if done.returncode:
        kind = "missing" if "there is no package" in done.stderr else "crashed"
        raise Failure(f"{kind} ({' '.join(done.stderr.split())[:120]})")
    return json.loads(done.stdout)


_fitted: dict[str, Sweep] = {}


def sweeps(tables: dict[str, np.ndarray]) -> dict[str, Sweep]:
    """Each table is fitted once in a run, after a warm-up."""
    if new := {name: x.tolist() for name, x in tables.items() if name not in _fitted}:
        warm_up = np.random.default_rng(0).normal(size=(12, 2)).tolist()
        _fitted.update({name: Sweep.of(found) for name, found in for_each(_FIT, {"warm-up": warm_up, **new}).items()})
    return {name: _fitted[name] for name in tables}


def data_sets(names: list[str]) -> dict[str, np.ndarray]:
    """The numeric columns of tables that ship with R or mclust."""
    return {name: np.array(rows, float) for name, rows in for_each(_TABLE, {name: name for name in names}).items()}
