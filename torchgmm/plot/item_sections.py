"""The report's sections on discrete columns, and on the columns that were left out."""

from functools import partial
from typing import Any

import numpy as np

from torchgmm.assess.fitted import coordinate_names
from torchgmm.assess.items import bivariate_residuals, goodness_of_fit
from torchgmm.assess.stability import Stability
from torchgmm.data.arrays import column_label
from torchgmm.data.frames import as_pandas, is_pandas
from torchgmm.data.levels import FEW_VALUES, has_few_levels
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.plot.items import item_profiles
from torchgmm.plot.markup import Panel, folded_table, number_form, panels, table, tag
from torchgmm.plot.tables import estimate_cells
from torchgmm.result import Result
from torchgmm.summary import amount

_MOST_LINES = 300  # of a table
_MOST_PAIRS = 10


def _by_cluster(caption: str, k: int, lines: list[list[str]]) -> str:
    if len(lines) > _MOST_LINES:
        caption += f" These are the first {_MOST_LINES} of {len(lines):,} lines."
    return folded_table(caption, [["cluster", *map(str, range(k))], *lines[:_MOST_LINES]])


def _posterior_summary(gmm: MixedTypeMixture) -> Any:
    """With the names that a bootstrap's summary has."""
    assert gmm.posterior is not None
    found = gmm.posterior.summary(0.95, 1000).rename(columns={"sd": "se"})
    return found.assign(column=["" if key is None else column_label((key,), 0) for key in found["column"]])


def clusters(gmm: MixedTypeMixture, sizes: np.ndarray, refits: Stability | bool, source: str) -> list[str]:
    """`source` says in words where any standard errors or credible intervals come from."""
    spreads: dict[Any, np.ndarray] = {}
    if refits:
        found = refits.summary() if isinstance(refits, Stability) else _posterior_summary(gmm)
        groups = found.groupby(["parameter", "column"])[["se", "lower", "upper"]]
        spreads = {key: own.to_numpy().T for key, own in groups}

    def line(label: str, values: Any, form: str, key: Any = None) -> list[str]:
        figures = np.vstack([values, spreads.get(key, np.full((3, len(values)), np.nan))])
        return [label, *estimate_cells(figures, form, refits is True and key in spreads)]

    lines = [
        ["rows", *(amount(size, ",") for size in sizes)],
        line("weight", gmm.weights.tolist(), ".3f", ("weight", "")),
    ]
    tables, names = gmm.probabilities, [] if gmm.continuous is None else coordinate_names(gmm.continuous)
    piled = {column_label(gmm.transform.names, item.column) for item in gmm.transform.items.piles}
    deviations = gmm.covariances.diagonal(0, 1, 2).sqrt().T.tolist()
    for name, means, sds in zip(names, gmm.means.T.tolist(), deviations, strict=True):
        form = number_form(float(np.median(sds)))
        lines.append(line(f"{name}, mean", means, form, None if name in piled else ("mean", name)))  # refits omit piles
        lines.append(line(f"{name}, standard deviation", sds, form))
    for key, probabilities in tables.items():
        labelled = {f"{key} = {level}": own for level, own in probabilities.items()}
        lines += [line(label, own, ".3f", ("probability", label)) for label, own in labelled.items()]
    profiles: list[Panel] = [(partial(item_profiles, gmm), "Each cluster's profile on the discrete columns.")]
    caption = "Each cluster's size, " + "its means and standard deviations, " * bool(names)
    return [
        tag("h2", "The clusters"),
        panels(profiles * bool(tables), (10.5, 6)),
        _by_cluster(f"{caption}and its probability of each level. {source}".strip(), gmm.n_components, lines),
    ]


def fit_to_items(result: Result, x: Any, sample_weight: Any, covariates: Any) -> list[str]:
    parts, pairs = [], bivariate_residuals(result, x, sample_weight=sample_weight, covariates=covariates)
    try:
        fit = goodness_of_fit(result, x, sample_weight=sample_weight)
    except ValueError:  # there is no table of patterns
        fit = None
    if fit and not np.isnan(fit.p_value):
        parts.append(tag("p", f"G² is {fit.g2:,.2f} on {fit.df:,.0f} degrees of freedom (p = {fit.p_value:.3g})."))
    if len(pairs):
        lines = [[f"{a} with {b}", f"{r:.2f}", str(df), f"{p:.3g}"] for a, b, r, df, p in pairs.values[:_MOST_PAIRS]]
        caption = "The largest bivariate residuals. Far above 1, a pair is correlated within the clusters."
        parts.append(table(caption, [["columns", "residual", "df", "p"], *lines]))
    return [tag("h2", "How well the discrete columns are fitted"), *parts] if parts else []


def _shown(mean: float) -> str:
    return "" if np.isnan(mean) else f"{mean:.3g}" if abs(mean) < 100 else f"{mean:,.0f}"


def left_out(result: Result, x: Any, others: Any, reasons: dict[str, str], found: np.ndarray, weight: Any) -> list[str]:
    """Every column that was not fitted, and the clusters' means or shares on those that have any."""
    import pandas as pd

    if not (reasons := reasons | result.left_out):
        return []
    frames = [frame for frame in map(as_pandas, (x, others)) if is_pandas(frame, "DataFrame")]
    columns = {name: column for frame in frames for name, column in frame.items() if name in reasons}
    k, lines = result.best.n_components, []
    members = (found[:, None] == np.arange(k)) * (1.0 if weight is None else weight[:, None])
    for name, column in columns.items():
        if reasons[name].startswith(("an id", "row names", "a counter", "dates", "constant")):
            continue
        column = column.astype(object).mask(column.astype(str).str.strip().isin(["", "NA"]))
        numbers, levels, seen = pd.to_numeric(column, errors="coerce"), column.nunique(), column.notna().to_numpy()
        if numbers.count() == column.count() and levels > FEW_VALUES:
            values = {name: numbers.to_numpy(float)[seen]}
        elif has_few_levels(levels, column.count()):
            shares = pd.get_dummies(column[seen].astype(str))
            values = {f"{name} = {level}": own.to_numpy(float) for level, own in shares.items()}
        else:
            continue
        totals = members[seen].sum(0)
        for label, own in values.items():
            means = own @ members[seen] / np.where(totals > 0, totals, np.nan)
            lines.append([str(label), *map(_shown, means)])
    named = table("", [["column", "reason"], *([name, reason] for name, reason in reasons.items())])
    caption = "Means and shares among the rows that each cluster is the likeliest for."
    return [tag("h2", "Columns that were not fitted"), named, _by_cluster(caption, k, lines) if lines and k > 1 else ""]
