"""The report: one HTML file that needs no other file, no script and no network."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

import matplotlib.style
import numpy as np
import torch
from matplotlib.figure import Figure

from torchgmm.assess import external, internal
from torchgmm.assess.fit_table import WITHOUT_COVARIATES
from torchgmm.assess.merging import merge_components
from torchgmm.assess.rows import Scores, row_weights, with_covariates
from torchgmm.assess.stability import Stability, stability
from torchgmm.core.counts import whole_number
from torchgmm.core.models import WIDE
from torchgmm.data.arrays import like_input
from torchgmm.data.frames import as_pandas, column_keys
from torchgmm.data.streams import is_stream
from torchgmm.data.weights import WeightSums
from torchgmm.families.discrete.models import TRAIT
from torchgmm.nn import GaussianMixture
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.plot import item_sections, profile, rows, summaries, tables
from torchgmm.plot.markup import Panel, document, folded_table, panels, picture, table, tag
from torchgmm.result import Result
from torchgmm.summary import remarks

_MOST_WORK = 3e6  # rows × parameters, up to which the page bootstraps unasked
_REFITS = 200
_ROWS_PER_CLUSTER = 2000  # in a refit; their chance then adds less error to a standard error than that of 200 refits
_WIDE_PANEL = (10.5, 4.6)
_MOST_CLASSES = 30
_TOP_FITS = 10  # fits that are listed before the fold
_HEADINGS = {
    "model": "model",
    "n_components": "K",
    "log_likelihood": "log-likelihood",
    "n_parameters": "parameters",
    "n_iter": "iterations",
    "status": "status",
}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:,.2f}"
    return str(value)


def _choice(result: Result, reword: Callable[[str], str]) -> list[str]:
    best, name, notes = result.rows[0], result.criterion.upper(), map(reword, remarks(result))
    facts = takewhile(lambda line: line and not line.startswith("- "), result.summary().splitlines()[1:])
    why = "It is the only fit that was asked for."
    if several := len(result.rows) > 1:
        why = (
            f"Of {len(result.rows)} combinations of model and K, it has the best {name}, "
            "which weighs how well a mixture fits against how complex it is."
        )
    header = [_HEADINGS.get(key, key.upper()) for key in best]
    cells = [[_cell(row[key]) for key in best] for row in result.rows]
    curves = (partial(summaries.criterion, result), f"{name} by model and K. The ring marks the best.")
    parts = [
        tag("p", f"{result.winner.spec.model.describe().capitalize()}. {why}"),
        tag("p", *facts),
        f"<ul>{''.join(tag('li', note) for note in notes)}</ul>",
        tag("h2", "The choice"),
        panels([curves], (8.5, 4.6)) if several else "",
        table("The leading fits." if several else "", [header, *cells[:_TOP_FITS]]),
    ]
    if others := cells[_TOP_FITS:]:
        parts.append(f"<details>{tag('summary', f'{len(others)} more')}{table('', [header, *others])}</details>")
    return parts


def _intervals(
    result: Result, x: Any, sample_weight: Any, covariates: Any, n_refits: int | None
) -> tuple[Stability | bool, str]:
    """Where the estimates' intervals come from, and that in words."""
    gmm = result.best
    if gmm.posterior is not None:
        return True, "In brackets are 95% credible intervals, from the variational posterior."
    if gmm.model == TRAIT:
        return False, ""
    if n_refits is None:
        if is_stream(x) or gmm.classes is not None:  # a refit would not know the classes
            return False, ""
        refitted_rows = min(result.n_rows, _ROWS_PER_CLUSTER * gmm.n_components)
        if refitted_rows * gmm.n_parameters > _MOST_WORK or gmm.transform.continuous.d > WIDE:
            return False, f"Standard errors would take long for so large a fit. For them, pass n_refits={_REFITS}."
    elif not whole_number("n_refits", n_refits, 0):
        return False, ""
    try:
        fitted = {"sample_weight": sample_weight, "covariates": covariates}
        refits = stability(result, x, n_refits or _REFITS, rows_per_cluster=_ROWS_PER_CLUSTER, **fitted)
    except ValueError as error:
        if n_refits is not None:
            raise
        return False, f"There are no standard errors: {error}"
    failed = f"; {refits.n_failed} more collapsed, and are left out" * bool(refits.n_failed)
    return refits, f"In brackets are standard errors, from {refits.n_refits} bootstrap refits{failed}."


def _clusters(gmm: GaussianMixture, x: Any, sample_weight: Any, intervals: Stability | bool) -> list[str]:
    d = gmm.transform.d
    figure = rows.pairs(gmm, x, sample_weight=sample_weight, figure=Figure(rows.pairs_size(d), layout="constrained"))
    caption = "Rows by cluster. Each outline holds 95% of its component." if d > 1 else "Each cluster's density."
    parts = [tag("h2", "The clusters"), picture(figure, caption)]
    if gmm.n_components > 1 and d > 1:
        columns = profile.differing_columns(gmm, None, tables.MOST_COLUMNS)
        draw = partial(profile.draw_profiles, gmm, columns, not profile.on_one_scale(gmm), intervals)
        caption = "Each cluster's profile" + ", with 95% intervals" * bool(intervals)
        caption += "." if len(columns) == d else f", on the {len(columns)} of {d} columns that differ most."
        parts.append(panels([(draw, caption)], _WIDE_PANEL))
    density = partial(rows.density, gmm, x, sample_weight=sample_weight)
    return [*parts, panels([(density, "The density of the whole mixture.")])]


def _separation(gmm: GaussianMixture, x: Any, sample_weight: Any, weight_type: str) -> list[str]:
    if gmm.n_components == 1:
        return []
    hierarchy = merge_components(gmm, x, sample_weight=sample_weight, weight_type=weight_type)
    entropy = internal.indices_of(Scores(gmm, x, sample_weight, weight_type)).entropy
    widths = "Near 1, a row is far nearer its own cluster than the next."
    wanted: list[Panel] = [
        (partial(rows.uncertainty, gmm, x, sample_weight=sample_weight), "How unsure each row's cluster is."),
        (partial(summaries.silhouette, gmm, x, sample_weight=sample_weight, weight_type=weight_type), widths),
    ]
    if hierarchy.suggested < gmm.n_components:
        joined = ", ".join("+".join(map(str, group)) for group in hierarchy.components() if len(group) > 1)
        merged = partial(rows.merged, hierarchy, x, sample_weight=sample_weight)
        wanted += [
            (partial(summaries.entropy, hierarchy), "Entropy as overlapping components are merged. Look for an elbow."),
            (merged, f"If clusters need not be ellipses: {joined} merged, and renumbered."),
        ]
    subject = "Without the covariates, the" if gmm.covariates else "The"
    return [
        tag("h2", "How distinct they are"),
        tag(
            "p",
            f"{subject} normalised entropy is {entropy:.3f}, where 1 means that every row is certain of its cluster.",
        ),
        panels(wanted),
    ]


def _agreement(found: np.ndarray, labels: Any, weight: np.ndarray | None) -> list[str]:
    import pandas as pd

    truth = like_input(labels, None) if isinstance(labels, torch.Tensor) else labels
    if np.shape(truth) != found.shape:
        raise ValueError(f"labels has shape {np.shape(truth)}, and x has {len(found)} rows. Give one for each row.")
    truth = pd.Series(truth)
    if not (known := truth.notna().to_numpy(copy=True)).any():
        return []
    found, truth, weight = found[known], truth[known], None if weight is None else weight[known]
    counts = external.confusion(found, truth, sample_weight=weight, weight_type="frequency")
    ari = external.ari(found, truth, sample_weight=weight, weight_type="frequency")
    majority, one_to_one = (external.mismatch(found, truth, way, sample_weight=weight) for way in external.MATCHINGS)
    text = (
        f"Mismatch is {majority:.2f}% when each cluster takes its commonest class, and {one_to_one:.2f}% when clusters "
        f"and classes are paired one to one. The adjusted Rand index is {ari:.3f}."
    ) + ("" if known.all() else f" Rows without a label are left out: {(~known).sum():,}.")
    caption, shown = "Rows by class and cluster.", counts
    if counts.shape[1] > _MOST_CLASSES:
        caption = f"Rows by cluster, for the {_MOST_CLASSES} largest of {counts.shape[1]:,} classes."
        shown = counts.loc[:, counts.sum().nlargest(_MOST_CLASSES).index]
    lines = [[str(name), *(f"{round(count, 2):,.12g}" for count in column)] for name, column in shown.items()]
    header = ["class \\ cluster", *map(str, shown.index)]
    return [tag("h2", "Against the known labels"), tag("p", text), folded_table(caption, [header, *lines])]


def report(
    result: Result,
    x: Any,
    labels: Any = None,
    *,
    sample_weight: Any = None,
    covariates: Any = None,
    n_refits: int | None = None,
    class_means: Any = None,
    class_predictors: Any = None,
    others: Any = None,
    left_out: Mapping[str, str] | None = None,
    reword: Callable[[str], str] = str,
) -> str:
    """One HTML page with the chosen model, the tables of fits, and the clusters' plots and parameters.

    Args:
        result: What `fit_select` returned.
        x: Rows (n, n_features), in any form that the mixture scores.
        labels: (n,) known classes to compare the clusters with. Rows without one are left out of that comparison.
        sample_weight: (n,) row weights, of the `weight_type` that the result was fitted with.
        covariates: Those that the result was fitted with, if any, for the rows' clusters and the bootstrap.
        n_refits: The bootstrap refits behind the parameters' standard errors, or 0 for none. By default there are 200,
            unless the fit is large. After VI the page has credible intervals instead.
        class_means: A table from `metrics.class_means`, to include.
        class_predictors: A table from `metrics.class_predictors`, to include.
        others: A data frame of columns that are not in x, such as a `Table`'s `ids`, to show by cluster.
        left_out: Why each of those was not fitted, as in a `Table`.
        reword: Applied to each note, for readers who set the options by other names than Python's.

    Returns:
        The page as text. It needs no other file, no script and no network.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> result = torchgmm.fit_select(x, 3, "VEV")
        >>> "VEV with K = 3" in torchgmm.plot.report(result, x, labels=species)
        True
    """
    if not isinstance(result, Result):
        raise ValueError(f"A report compares fits, and was given a {type(result).__name__}. Pass fit_select's result.")
    gmm = result.best
    found, weight = torch.as_tensor(gmm.predict(x, covariates), device="cpu").numpy(), None
    if covariates is not None:
        sample_weight = with_covariates(gmm, x, covariates, sample_weight)[1]
    if (given := row_weights(gmm, x, sample_weight)) is not None:
        weight = given.numpy(force=True) * WeightSums.of(given).scale(result.weight_type)
    sizes = np.bincount(found, weight, gmm.n_components)
    reasons = {name: "not in x" for name in column_keys(as_pandas(others)) or ()} | dict(left_out or {})
    intervals, source = _intervals(result, x, sample_weight, covariates, n_refits)
    # Text stays text in the pictures, so the browser's fonts draw what matplotlib's lack.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "torchgmm"}
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        warnings.filterwarnings("ignore", WITHOUT_COVARIATES)  # the page says so itself
        parts = [*_choice(result, reword), *tables.fits_by_k(result, x, sample_weight, covariates)]
        if isinstance(gmm, MixedTypeMixture):
            parts += item_sections.clusters(gmm, sizes, intervals, reword(source))
            parts += item_sections.fit_to_items(result, x, sample_weight, covariates)
        else:
            parts += _clusters(gmm, x, sample_weight, intervals)
            parts += tables.parameters(gmm, sizes, intervals, reword(source))
            parts += _separation(gmm, x, sample_weight, result.weight_type)
    parts += tables.coefficients(gmm)
    parts += item_sections.left_out(result, x, others, {str(name): why for name, why in reasons.items()}, found, weight)
    parts += tables.other_variables(class_means, class_predictors)
    parts += [] if labels is None else _agreement(found, labels, weight)
    return document(f"{gmm.model} with K = {gmm.n_components}", parts)
