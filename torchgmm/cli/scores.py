"""Each model's best fit beside its agreement with known classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import torchgmm
from torchgmm.io.tables import Table

from .options import Settings

_MOST_MODELS = 14


@dataclass
class Scorer:
    """The mismatch of a clustering, over the rows that have a label."""

    labels: pd.Series
    weights: pd.Series | None
    matching: str

    @classmethod
    def of(cls, table: Table, settings: Settings) -> "Scorer | None":
        if table.labels is not None:
            return cls(table.labels, table.weights, settings.get("matching", "majority"))
        if "matching" in settings:
            raise ValueError("--matching says how clusters are matched to labels. Name their column with --labels.")
        return None

    def __call__(self, clusters: np.ndarray) -> float:
        known = self.labels.notna().to_numpy()
        weights = None if self.weights is None else self.weights[known]
        return torchgmm.metrics.mismatch(clusters[known], self.labels[known], self.matching, sample_weight=weights)


def by_model(result: Any, table: Table, scorer: Scorer, covariates: Any) -> pd.DataFrame:
    """A row for each model that has a fit, simplest first."""
    rows = result.table.dropna(subset="bic").drop_duplicates("model")
    order = list(dict.fromkeys(cell.spec.model.name for cell in result.cells))
    rows = rows.sort_values("model", key=lambda names: names.map(order.index))
    kinds = rows["model"].str.partition("+")[2]
    if len(rows) > _MOST_MODELS:  # of the many rivals, only the best with each suffix
        rows = rows[(kinds == kinds.iloc[0]) | rows.index.isin(kinds.sort_index().drop_duplicates().index)]
    mixtures = (result[model, k] for model, k in zip(rows["model"], rows["n_components"], strict=True))
    shown = ["model", "n_components", "bic", *({result.criterion} - {"bic"})]
    return rows[shown].assign(mismatch=[scorer(mixture.predict(table.features, covariates)) for mixture in mixtures])


def show_by_model(rows: pd.DataFrame, scorer: Scorer) -> str:
    shown = rows.rename(columns=str.upper).rename(
        columns={"MODEL": "model", "N_COMPONENTS": "K", "MISMATCH": "mismatch %"}
    )
    shown.insert(3, "BIC, mclust's sign", -rows["bic"])
    unlabelled = int(scorer.labels.isna().sum())
    return (
        f"Each model at its best K, against the labels in {scorer.labels.name!r} ({scorer.matching} matching"
        + f"; rows without a label: {unlabelled}" * bool(unlabelled)
        + f"):\n{shown.to_string(index=False, float_format='{:.2f}'.format, col_space=4)}\n"
        "BIC is -2 log L + p log n, so lower is better. mclust prints its negative, so higher is better there."
    )
