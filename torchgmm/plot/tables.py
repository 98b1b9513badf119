"""The report's tables for a paper: fits by K, the clusters' parameters, and their relation to other variables."""

import math
from collections import Counter
from typing import Any

import numpy as np

from torchgmm.assess.estimates import estimates
from torchgmm.assess.fit_table import WITHOUT_COVARIATES, fit_table
from torchgmm.assess.fitted import coordinate_names
from torchgmm.assess.stability import Stability
from torchgmm.nn import GaussianMixture
from torchgmm.plot.markup import folded_table, number_form, table, tag
from torchgmm.plot.profile import differing_columns, on_one_scale
from torchgmm.plot.view import logged_coordinates
from torchgmm.result import Result
from torchgmm.summary import amount

MOST_COLUMNS = 30  # of the data
_FIT_COLUMNS = {
    "n_components": ("K", "d"),
    "log_likelihood": ("log-likelihood", ",.2f"),
    "n_parameters": ("parameters", ",d"),
    **{name: (name.upper(), ",.2f") for name in ("aic", "bic", "sabic", "caic", "icl")},
    "entropy": ("entropy", ".3f"),
    "smallest_class": ("smallest", ".1%"),
    "lowest_posterior": ("least sure", ".3f"),
    "n_best_starts": ("best starts", "d"),
}
_FIT_LEGEND = (
    "SABIC is BIC adjusted for sample size, and CAIC the consistent AIC. Smallest is the smallest cluster's share of "
    "the rows, least sure the lowest of the clusters' mean posterior probabilities, and best starts the number of "
    "starts that reached this log-likelihood."
)
_SHARED = {"dof": "degrees of freedom", "noise_weight": "share of noise"}


def fits_by_k(result: Result, x: Any, sample_weight: Any, covariates: Any) -> list[str]:
    """For the winner's model; and for the best that has every K, since a rival is tried at only a few."""
    counts, parts = Counter(row["model"] for row in result.rows), []
    lacking = covariates is None and bool(result.best.covariates)
    fullest = max((row["model"] for row in result.rows if not math.isnan(row["bic"])), key=counts.__getitem__)
    for model in dict.fromkeys([result.best.model, fullest]):
        rows = fit_table(result, x, model, sample_weight=sample_weight, covariates=covariates)
        cells = rows.astype(object).where(rows.notna(), None).to_dict("records")
        lines = [
            ["" if row[key] is None else format(row[key], form) for key, (_, form) in _FIT_COLUMNS.items()]
            for row in cells
        ]
        parts.append(table(f"{model} for each K.", [[heading for heading, _ in _FIT_COLUMNS.values()], *lines]))
    return [*parts, tag("p", _FIT_LEGEND + f" {WITHOUT_COVARIATES}" * lacking)]


def estimate_cells(figures: np.ndarray, form: str, credible: bool) -> list[str]:
    """From the estimates, standard errors and limits (4, K)."""
    cells = []
    for estimate, se, lower, upper in figures.T:
        beside = f" [{lower:{form}}, {upper:{form}}]" if credible else "" if math.isnan(se) else f" ({se:{form}})"
        cells.append(f"{estimate:{form}}{beside}")
    return cells


def parameters(gmm: GaussianMixture, sizes: np.ndarray, intervals: Stability | bool, source: str) -> list[str]:
    """`source` says in words where the intervals come from."""
    figures, credible, names = estimates(gmm, intervals), intervals is True, coordinate_names(gmm)
    chosen, logged = differing_columns(gmm, None, MOST_COLUMNS), logged_coordinates(gmm)
    header = ["cluster", *map(str, range(gmm.n_components))]
    means = [header, ["rows", *(amount(size, ",") for size in sizes)]]
    means.append(
        [
            "weight",
            *estimate_cells(
                figures["weight"][..., 0], number_form(figures["weight"][0].min().clip(max=0.1) * 9), credible
            ),
        ]
    )
    if isinstance(intervals, Stability) and gmm.n_components > 1:
        means.append(["stability (Jaccard)", *(f"{index:.2f}" for index in intervals.jaccard)])
    variances, spreads = [header], np.median(figures["variance"][0], 0)  # inf under +log+t
    if on_one_scale(gmm):
        spreads[:] = np.median(spreads)
    for axis in chosen:
        centre, variance, typical = figures["centre"][..., axis], figures["variance"][..., axis], spreads[axis]
        form = number_form(min(math.sqrt(typical), centre[0].min()) if logged[axis] else math.sqrt(typical))
        means.append([names[axis] + " (median)" * int(logged[axis]), *estimate_cells(centre, form, credible)])
        if typical < math.inf:
            variances.append([names[axis], *estimate_cells(variance, number_form(typical), credible)])
    which = "" if len(chosen) == len(names) else f" on the {len(chosen)} of {len(names)} columns that differ most"
    shared = [
        f"The {words}: {estimate_cells(figures[name][..., 0], number_form(figures[name][0, 0, 0]), credible)[0]}."
        for name, words in _SHARED.items()
        if name in figures
    ]
    return [
        tag("h2", "Their parameters"),
        tag("p", " ".join([source, *shared]).strip()),
        folded_table(f"Each cluster's size, and its means{which}.", means),
        folded_table(f"Each cluster's variances{which}.", variances) if len(variances) > 1 else "",
    ]


def _p_value(p: float) -> str:
    return "" if math.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"


def _outcomes(means: Any) -> str:
    lines = [["outcome \\ cluster", *map(str, means["cluster"].unique()), "Wald", "df", "p"]]
    for name, outcome in means.groupby("outcome", sort=False):
        first, form = outcome.iloc[0], number_form(10 * outcome["se"].median())
        test = ["" if math.isnan(first["statistic"]) else f"{first['statistic']:,.2f}", str(first["df"])]
        test.append(_p_value(first["p_value"]))
        for level, rows in outcome.groupby("level", sort=False, dropna=False):
            cells = estimate_cells(rows[["mean", "se", "lower", "upper"]].to_numpy().T, form, False)
            lines.append([f"{name} = {level}" if rows["level"].notna().all() else name, *cells, *test])
            test = [""] * len(test)
    return table("Means and shares by cluster, with standard errors, and a test that they are equal (BCH).", lines)


def _odds(odds: Any, how: str) -> str:
    lines = [["covariate", "cluster", "log odds ratio", "standard error", "odds ratio", "interval", "p"]]
    for name, rows in odds.groupby("covariate", sort=False):
        for place, row in enumerate(rows.itertuples()):
            form = number_form(10 * row.se if row.se < math.inf else 1.0)
            figures = [format(row.coefficient, form), format(row.se, form), f"{row.odds_ratio:#.4g}"]
            interval = f"{row.lower:#.4g} to {row.upper:#.4g}"
            lines.append(["" if place else name, str(row.cluster), *figures, interval, _p_value(row.p_value)])
    reference = min(set(range(odds["cluster"].nunique() + 1)) - set(odds["cluster"]))
    return table(f"The odds of each cluster against cluster {reference}, by a multinomial logit in {how}.", lines)


def coefficients(gmm: GaussianMixture) -> list[str]:
    if (odds := gmm.coefficients) is None or odds.empty:
        return []
    text = (
        "These were fitted together with the clusters, and their standard errors and 95% intervals allow for the "
        "clusters being uncertain. The pictures and residuals above place each row by its other columns alone."
    )
    return [tag("h2", "Covariates"), tag("p", text), _odds(odds, "one step")]


def other_variables(means: Any, odds: Any) -> list[str]:
    """From what `class_means` and `class_predictors` returned, either of which may be None."""
    parts = [] if means is None else [_outcomes(means)]
    parts += [] if odds is None else [_odds(odds[odds["covariate"] != "intercept"], "three steps")]
    text = "These were not clustered. The estimates are corrected for the rows that are assigned to a wrong cluster."
    return [tag("h2", "Other variables"), tag("p", text), *parts] if parts else []
