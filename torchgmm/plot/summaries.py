"""Plots of summary figures: criteria, silhouette widths and the entropy of merging."""

from itertools import count
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchgmm.assess import internal
from torchgmm.assess.fitted import Fitted
from torchgmm.assess.merging import Hierarchy
from torchgmm.core.models import FactorModel
from torchgmm.plot import style
from torchgmm.plot.view import MOST_ROWS
from torchgmm.request import checked_criterion
from torchgmm.result import Result

_MOST_LINES = 14  # models; beyond them, each kind of rival has one line


def _ring(ax: Axes, across: float, up: float) -> None:
    ax.plot(across, up, "o", markersize=14, markerfacecolor="none", markeredgecolor="black", clip_on=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _lines(result: Result) -> dict[str, str]:
    """The label of each model's line, in the order of fitting. It is not the model's name if the line is shared."""
    models = dict.fromkeys(cell.spec.model for cell in result.cells)
    kinds = {model.name: "factors" if isinstance(model, FactorModel) else model.suffix for model in models}
    first = next(iter(kinds.values()))
    return {
        name: name if kind == first or len(kinds) <= _MOST_LINES else f"best {kind}" for name, kind in kinds.items()
    }


def criterion(result: Result, criterion: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A criterion against K, a line for each model, with a ring on the best. Fits that cannot be chosen leave gaps.

    Among more than 14 models, those with each suffix share one black line, which follows the best of them.

    Args:
        result: What `fit_select` returned.
        criterion: "bic", "icl", "aic", or after VI "elbo". The default is the one that the result was chosen by.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> result = torchgmm.fit_select(x, range(1, 5), ["EEE", "VEV"])
        >>> torchgmm.plot.criterion(result).get_title("right")
        'best: VEV with K = 2'
    """
    if not isinstance(result, Result):
        raise ValueError(f"This plot compares fits, and was given a {type(result).__name__}. Pass fit_select's result.")
    name = checked_criterion(criterion or result.criterion, result.method)
    trusted = {id(row) for row in result.trusted_rows}
    ranked: list[dict[str, Any]] = [row if id(row) in trusted else {**row, name: np.nan} for row in result.rows]
    ax, labels, sign = style.panel(ax), _lines(result), -1 if name == "elbo" else 1
    ranked.sort(key=lambda row: np.nan_to_num(sign * row[name], nan=np.inf))
    best, drawn = ranked[0], {(labels[row["model"]], row["n_components"]): row for row in reversed(ranked)}
    lines, rivals = [], count()
    for place, label in enumerate(dict.fromkeys(labels.values())):
        ks = sorted(k for own, k in drawn if own == label)
        own_look = {"marker": style.marker(place), "markersize": 4, **style.line(place)}
        look = own_look if label in labels else style.rival(next(rivals))
        lines += ax.plot(ks, [drawn[label, k][name] for k in ks], lw=1, label=label, **look)
    gaps = sign * (np.array([row[name] for row in drawn.values()]) - best[name])
    _ring(ax, best["n_components"], best[name])
    remark = f"best: {best['model']} with K = {best['n_components']}"
    # A few hopeless models, such as spherical ones on mixed units, would flatten all the others.
    own = gaps[[label == labels[best["model"]] for label, _ in drawn]]
    if (far := gaps > 5 * max(np.nanmedian(gaps), np.nanmax(own), 10)).any():
        reach = sign * max(np.nanmax(gaps[~far]), 10)
        ax.set_ylim(*sorted([best[name] - 0.05 * reach, best[name] + 1.05 * reach]))
        remark += f"; fits off the scale: {far.sum()}"
    ax.set(xlabel="components", ylabel=f"{name.upper()} ({'higher' if name == 'elbo' else 'lower'} is better)")
    style.note(ax, remark)
    style.legend(ax, lines, "model")
    return ax


def silhouette(
    gmm: Fitted, x: Any, *, sample_weight: Any = None, weight_type: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each row's silhouette width, sorted within its cluster.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: Rows (n, n_features), in any form that the mixture scores.
        sample_weight: (n,) row weights. A bar is as thick as its row's weight.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    found = internal.silhouette(gmm, x, max_rows=MOST_ROWS, sample_weight=sample_weight, weight_type=weight_type)
    ax = style.panel(ax)
    ax.set(xlabel="silhouette width", ylabel="rows, by cluster", yticks=[])
    if np.isnan(found.mean):
        ax.text(0.5, 0.5, "One cluster has no silhouette.", ha="center", color=style.GREY, transform=ax.transAxes)
        return ax
    top, keys, ticks = 0.0, [], {}
    for cluster in np.unique(found.labels).tolist():
        own = np.flatnonzero(found.labels == cluster)
        own = own[np.argsort(-found.values[own])]
        widths, depths = found.values[own], np.r_[0, found.weights[own].cumsum() / found.weights.mean()]
        edges, label = top - depths, f"{cluster}: {found.by_cluster[cluster]:.2f}"
        keys.append(
            ax.stairs(widths, edges, orientation="horizontal", fill=True, color=style.colour(cluster), label=label)
        )
        if depths[-1] > 0.03 * len(found.values):
            ticks[(top + edges[-1]) / 2] = str(cluster)
        top = edges[-1] - 0.01 * len(found.values)
    ax.set_yticks(list(ticks), list(ticks.values()), fontsize="small")
    ax.axvline(found.mean, color="black", linestyle="--", linewidth=1)
    ax.set_xlim(min(found.values.min(), 0) - 0.03, 1)
    style.note(ax, f"mean {found.mean:.2f} over {len(found.values):,} rows")
    style.legend(ax, keys, "cluster: mean")
    return ax


def entropy(hierarchy: Hierarchy, *, ax: Axes | None = None) -> Axes:
    """The entropy at each level of `merge_components`, with a ring on the suggestion.

    Args:
        hierarchy: What `merge_components` returned.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    ax, values = style.panel(ax), hierarchy.entropy
    ax.plot(np.arange(len(values)) + 1, values, marker="o", markersize=4, color=style.GREY)
    _ring(ax, hierarchy.suggested, values[hierarchy.suggested - 1])
    height = max(values.max(), 1.0)  # less than a nat is nothing to magnify
    ax.set(xlabel="clusters", ylabel="entropy (nats)", ylim=(-0.05 * height, 1.05 * height))
    style.note(ax, f"suggested: {hierarchy.suggested}")
    return ax
