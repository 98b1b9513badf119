"""The table by number of clusters that latent profile and latent class studies print."""

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchgmm.assess.rows import Scores
from torchgmm.many.likelihood_ratio import bootstrap_test
from torchgmm.result import Result

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["n_components", "log_likelihood", "n_parameters", "aic", "bic", "sabic", "caic", "icl"]
_COLUMNS += ["entropy", "smallest_class", "lowest_posterior", "n_best_starts"]
WITHOUT_COVARIATES = "The entropy, the smallest class and the lowest posterior leave out the fit's covariates."


def _classification(scores: Scores) -> dict[str, float]:
    """The figures that depend on the rows' posterior probabilities."""
    (sizes, sure), entropy = np.zeros((2, scores.gmm.n_components)), 0.0
    for block in scores:
        log_largest, labels, weight = (t.numpy(force=True) for t in (*block.log_posterior.max(0), block.clustered))
        sizes += np.bincount(labels, weight, len(sizes))
        sure += np.bincount(labels, weight * np.exp(log_largest), len(sizes))
        entropy += float(block.entropy @ block.clustered)
    return {
        "entropy": 1 - entropy / sizes.sum(),
        "smallest_class": sizes.min() / sizes.sum(),
        "lowest_posterior": (sure[sizes > 0] / sizes[sizes > 0]).min(),
    }


@torch.no_grad()
def fit_table(
    result: Result,
    x: Any,
    model: str | None = None,
    lrt: bool = False,
    *,
    sample_weight: Any = None,
    covariates: Any = None,
    n_replicates: int = 999,
    seed: int = 0,
) -> "pd.DataFrame":
    """One model's criteria and quality of classification, for each number of clusters.

    Args:
        result: What `fit_select` returned.
        x: The rows (n, n_features) that it was fitted to, in any form that its mixtures score.
        model: One of the models in `result.table`. The default is the winner's.
        lrt: Whether to test each K against K - 1, as `likelihood_ratio_test` does.
        sample_weight: (n,) the row weights that it was fitted with.
        covariates: Likewise. Without them it warns, and the entropy and the next two are those of x alone.
        n_replicates: Of that test, for each K.
        seed: Of that test.

    Returns:
        A DataFrame with a row for each K that was tried, and NaN where there is no fit. It has `n_components`,
        `log_likelihood`, `n_parameters`, `aic`, `bic` and `icl` as in `result.table`; `sabic`, BIC with (n + 2) / 24
        for n; `caic`, BIC plus the number of parameters; the normalised `entropy`; `smallest_class`, the least share
        of rows that a cluster is the likeliest for; `lowest_posterior`, the least of the clusters' mean posterior
        probabilities over their own rows; and `n_best_starts`, the starts that reached this log-likelihood. With
        `lrt` it has the test's `lrt_p`, which is NaN where the result has no fit with K - 1.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x = load_iris().data
        >>> table = torchgmm.metrics.fit_table(torchgmm.fit_select(x, range(1, 4), "VEV"), x)
        >>> table[["n_components", "bic", "entropy", "smallest_class"]].round(2)
           n_components     bic  entropy  smallest_class
        0             1  829.98     1.00            1.00
        1             2  561.73     1.00            0.33
        2             3  562.55     0.96            0.30
    """
    import pandas as pd

    if not isinstance(result, Result):
        raise ValueError(
            f"This table compares fits, and was given a {type(result).__name__}. Pass fit_select's result."
        )
    if covariates is None and result.best.covariates:
        warnings.warn(WITHOUT_COVARIATES + " Pass covariates= for the fit's own.", stacklevel=3)
    name = (result.best if model is None else result[model]).model
    cells = {cell.spec.k: cell for cell in result.cells if cell.spec.model.name == name}
    rows = []
    for row in sorted((row for row in result.rows if row["model"] == name), key=lambda row: row["n_components"]):
        cell, deviance, size = cells[row["n_components"]], -2 * row["log_likelihood"], row["n_parameters"]
        figures = {"sabic": deviance + size * math.log((result.n + 2) / 24), "caic": row["bic"] + size}
        if cell.parameters is not None:
            figures |= _classification(
                Scores(result[name, cell.spec.k], x, sample_weight, result.weight_type, covariates)
            )
        rows.append(row | figures | {"n_best_starts": cell.n_best_starts or None})
    table = pd.DataFrame(rows, columns=_COLUMNS).astype({"n_best_starts": "Int64"})
    if lrt:
        table["lrt_p"] = [
            bootstrap_test(result, x, name, k, n_replicates, seed, sample_weight)[1] for k in sorted(cells)
        ]
    return table
