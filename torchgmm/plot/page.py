"""The report: one HTML file that needs no other file, no script and no network."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import matplotlib.style
import numpy as np
import torch
from matplotlib.figure import Figure

from torchgmm.assess import external, internal
from torchgmm.assess.marginals import mixture_mean_and_sd
from torchgmm.assess.merging import merge_components
from torchgmm.assess.rows import coordinate_names, parameters_of, row_weights
from torchgmm.core.models import get_model
from torchgmm.data.arrays import like_input
from torchgmm.data.weights import WeightSums
from torchgmm.nn import GaussianMixture, units
from torchgmm.plot import rows, summaries
from torchgmm.plot.markup import Panel, document, folded_table, panels, picture, table, tag
from torchgmm.result import Result
from torchgmm.summary import amount, remarks

_MOST_MEANS = 16  # columns of the data that a table shows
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
    facts = takewhile(lambda line: not line.startswith("- "), result.summary().splitlines()[1:])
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
        tag("p", f"{get_model(best['model']).describe().capitalize()}. {why}"),
        tag("p", *facts),
        f"<ul>{''.join(tag('li', note) for note in notes)}</ul>",
        tag("h2", "The choice"),
        panels([curves], (8.5, 4.6)) if several else "",
        table("The leading fits." if several else "", [header, *cells[:_TOP_FITS]]),
    ]
    if others := cells[_TOP_FITS:]:
        parts.append(f"<details>{tag('summary', f'{len(others)} more')}{table('', [header, *others])}</details>")
    return parts


def _means(gmm: GaussianMixture, sizes: np.ndarray) -> str:
    names, k = coordinate_names(gmm), gmm.n_components
    chosen = summaries.standard_means(gmm, None, _MOST_MEANS)[0]
    p = parameters_of(gmm)
    means, sds = units.means(p, gmm.transform).T, mixture_mean_and_sd(p)[1] * units.column_units(gmm.transform)
    lines = [
        ["cluster", *map(str, range(k))],
        ["rows", *(amount(size, ",") for size in sizes)],
        ["weight", *(f"{weight:.3g}" for weight in p.weight.tolist())],
    ]
    for axis in chosen:
        decimals = max(2 - math.floor(math.log10(sds[axis])), 0)  # three digits of the column's sd
        form = f",.{decimals}f" if decimals <= 6 else ".3e"
        lines.append([names[axis], *(format(mean, form) for mean in means[axis].tolist())])
    which = "" if len(chosen) == len(names) else f" on the {len(chosen)} of {len(names)} columns that differ most"
    return folded_table(f"Each cluster's size, and its means{which}.", lines)


def _clusters(gmm: GaussianMixture, x: Any, sizes: np.ndarray, sample_weight: Any) -> list[str]:
    d = gmm.transform.d
    figure = rows.pairs(gmm, x, sample_weight=sample_weight, figure=Figure(rows.pairs_size(d), layout="constrained"))
    caption = "Rows by cluster. Each ellipse holds 95% of its component." if d > 1 else "Each cluster's density."
    wanted: list[Panel] = [
        (partial(rows.density, gmm, x, sample_weight=sample_weight), "The density of the whole mixture.")
    ]
    if gmm.n_components > 1 and d > 1:
        wanted.insert(0, (partial(summaries.profiles, gmm), "Where each cluster lies above or below the average."))
    return [tag("h2", "The clusters"), picture(figure, caption), _means(gmm, sizes), panels(wanted)]


def _separation(gmm: GaussianMixture, x: Any, sample_weight: Any, weight_type: str) -> list[str]:
    if gmm.n_components == 1:
        return []
    hierarchy = merge_components(gmm, x, sample_weight=sample_weight, weight_type=weight_type)
    entropy = internal.fit_indices(gmm, x, sample_weight=sample_weight).entropy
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
    return [
        tag("h2", "How distinct they are"),
        tag("p", f"The normalised entropy is {entropy:.3f}, where 1 means that every row is certain of its cluster."),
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
    result: Result, x: Any, labels: Any = None, *, sample_weight: Any = None, reword: Callable[[str], str] = str
) -> str:
    """One HTML page with the chosen model, the table of fits, and plots and tables of the clusters.

    Args:
        result: What `fit_select` returned.
        x: Rows (n, n_features), in any form that the mixture scores.
        labels: (n,) known classes to compare the clusters with. Rows without one are left out of that comparison.
        sample_weight: (n,) row weights, of the `weight_type` that the result was fitted with.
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
    found, weight = torch.as_tensor(gmm.predict(x), device="cpu").numpy(), None
    if (given := row_weights(gmm, x, sample_weight)) is not None:
        weight = given.numpy(force=True) * WeightSums.of(given).scale(result.weight_type)
    sizes = np.bincount(found, weight, gmm.n_components)
    # Text stays text in the pictures, so the browser's fonts draw what matplotlib's lack.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "torchgmm"}
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        parts = [*_choice(result, reword), *_clusters(gmm, x, sizes, sample_weight)]
        parts += _separation(gmm, x, sample_weight, result.weight_type)
    parts += [] if labels is None else _agreement(found, labels, weight)
    return document(f"{gmm.model} with K = {gmm.n_components}", parts)
