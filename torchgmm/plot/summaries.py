"""Plots of summary figures: criteria, cluster means, silhouette widths and the entropy of merging."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchgmm.assess import internal
from torchgmm.assess.marginals import mixture_mean_and_sd
from torchgmm.assess.merging import Hierarchy
from torchgmm.assess.rows import Fitted, as_mixture, coordinate_names, parameters_of
from torchgmm.core.models import MODELS
from torchgmm.nn import GaussianMixture
from torchgmm.plot import style
from torchgmm.plot.view import MOST_ROWS, Columns, column_indices
from torchgmm.request import checked_criterion
from torchgmm.result import Result

_MOST_PROFILED = 12  # columns


def _ring(ax: Axes, across: float, up: float) -> None:
    ax.plot(across, up, "o", markersize=14, markerfacecolor="none", markeredgecolor="black", clip_on=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def criterion(result: Result, criterion: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A criterion against K, a line for each model, with a ring on the best. Fits that cannot be chosen leave gaps.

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
    ax, rows = style.panel(ax), sorted(ranked, key=lambda row: row["n_components"])
    lines = []
    for look, model in enumerate(sorted({row["model"] for row in rows}, key=list(MODELS).index)):
        ks, values = zip(*((row["n_components"], row[name]) for row in rows if row["model"] == model), strict=True)
        lines += ax.plot(ks, values, marker=style.marker(look), markersize=4, lw=1, label=model, **style.line(look))
    sign = -1 if name == "elbo" else 1
    losses = np.array([sign * row[name] for row in ranked])
    best, gaps = ranked[np.nanargmin(losses)], losses - np.nanmin(losses)
    _ring(ax, best["n_components"], best[name])
    remark = f"best: {best['model']} with K = {best['n_components']}"
    # A few hopeless models, such as spherical ones on mixed units, would flatten all the others.
    own = gaps[[row["model"] == best["model"] for row in ranked]]
    if (far := gaps > 5 * max(np.nanmedian(gaps), np.nanmax(own), 10)).any():
        reach = sign * max(np.nanmax(gaps[~far]), 10)
        ax.set_ylim(*sorted([best[name] - 0.05 * reach, best[name] + 1.05 * reach]))
        remark += f"; fits off the scale: {far.sum()}"
    ax.set(xlabel="components", ylabel=f"{name.upper()} ({'higher' if name == 'elbo' else 'lower'} is better)")
    style.note(ax, remark)
    style.legend(ax, lines, "model")
    return ax


def standard_means(gmm: GaussianMixture, columns: Columns, most: int) -> tuple[list[int], np.ndarray]:
    """Coordinates, by default the `most` on which the components differ most, and the means there as z-scores."""
    p = parameters_of(gmm)
    centre, sd = mixture_mean_and_sd(p)
    z = (p.mean - centre) / sd
    most_different = torch.argsort(p.weight @ z.square(), descending=True, stable=True)[:most]
    chosen = sorted(most_different.tolist()) if columns is None else column_indices(gmm, columns)
    return chosen, z[:, chosen].numpy(force=True)


def profiles(gmm: Fitted, columns: Columns = None, *, ax: Axes | None = None) -> Axes:
    """Each cluster's mean on each column, in standard deviations of the whole mixture.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        columns: Names, or positions in the data. The default is the 12 on which the clusters differ most.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    gmm = as_mixture(gmm)
    (chosen, z), names = standard_means(gmm, columns, _MOST_PROFILED), coordinate_names(gmm)
    ax = style.panel(ax)
    ax.axhline(0, color="#BBBBBB", linewidth=0.8)
    for cluster, profile in enumerate(z):
        ax.plot(profile, marker=style.marker(cluster), markersize=5, linewidth=1.4, **style.line(cluster))
    ticks = [style.literal(names[axis], 22) for axis in chosen]
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(ticks)), ticks, **(slant if len(ticks) * max(map(len, ticks)) > 32 else {}))
    ax.set(xlim=(-0.4, len(ticks) - 0.6), ylabel="mean (z-score)")
    if columns is None and len(chosen) < len(names):
        style.note(ax, f"the {len(chosen)} of {len(names)} columns that differ most")
    style.legend(ax, style.cluster_keys(range(len(z))), "cluster")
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
