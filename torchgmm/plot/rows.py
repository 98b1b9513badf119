"""Plots of the rows beside the components. More than 3,000 rows are thinned to a uniform sample."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchgmm.assess.merging import Hierarchy
from torchgmm.assess.rows import Fitted
from torchgmm.plot import draw, style
from torchgmm.plot.view import Columns, View, view_of

_MOST_PAIRED = 6  # columns
_DIRECTIONS = 3  # onto which more columns than that are projected
_CONTOURS = [0.99, 0.95, 0.75, 0.5, 0.25]  # the probability inside each


def _legend(ax: Axes, view: View) -> None:
    style.legend(ax, style.cluster_keys([group[0] for group in view.groups]), "cluster")


def _clusters(ax: Axes | None, view: View) -> Axes:
    ax, view = style.panel(ax), view.only()
    if len(view.names) == 1:
        draw.histogram(ax, view)
    else:
        draw.dots(ax, view, draw.dot_area(view))
        draw.ellipses(ax, view)
    draw.name_axes(ax, view)
    _legend(ax, view)
    return ax


def clusters(
    gmm: Fitted, x: Any, columns: Columns = None, *, sample_weight: Any = None, ax: Axes | None = None
) -> Axes:
    """Rows by cluster, with ellipses that hold 95% of each component; for one column, curves over a histogram.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: Rows (n, n_features), in any form that the mixture scores.
        columns: One or two, by name or by position in the data. By default, more than two are projected on the
            directions that best separate the components.
        sample_weight: (n,) row weights, which histograms count and the dots' areas follow.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> result = torchgmm.fit_select(x, 3, "VEV")
        >>> ax = torchgmm.plot.clusters(result, x, columns=[0, 2])
        >>> ax.figure.savefig("clusters.png")
    """
    return _clusters(ax, view_of(gmm, x, columns, sample_weight=sample_weight))


def merged(
    hierarchy: Hierarchy,
    x: Any,
    n_clusters: int | None = None,
    columns: Columns = None,
    *,
    sample_weight: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Like `clusters`, at one level of `merge_components`. A cluster keeps the colour of its first component.

    Args:
        hierarchy: What `merge_components` returned.
        x: Rows (n, n_features), in any form that the mixture scores.
        n_clusters: The level, from 1 to K. The default is `hierarchy.suggested`.
        columns: One or two, by name or by position in the data. By default, more than two are projected on the
            directions that best separate the components.
        sample_weight: (n,) row weights, which histograms count and the dots' areas follow.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    view = view_of(hierarchy.mixture, x, columns, sample_weight=sample_weight)
    return _clusters(ax, view._replace(groups=hierarchy.components(n_clusters)))


def pairs_size(d: int) -> tuple[float, float]:
    """In inches, for d columns."""
    side = (d if d <= _MOST_PAIRED else _DIRECTIONS) - 1
    return min(6 + 1.1 * side, 11), 4 + side


def pairs(
    gmm: Fitted, x: Any, columns: Columns = None, *, sample_weight: Any = None, figure: Figure | None = None
) -> Figure:
    """`clusters` for every pair of columns.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: Rows (n, n_features), in any form that the mixture scores.
        columns: Up to six, by name or by position in the data. By default, more than six are projected on the three
            directions that best separate the components.
        sample_weight: (n,) row weights, which histograms count and the dots' areas follow.
        figure: An empty figure to draw on. By default, a new pyplot figure.

    Returns:
        The figure.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> result = torchgmm.fit_select(x, 3, "VEV")
        >>> torchgmm.plot.pairs(result, x).savefig("pairs.png")
    """
    view = view_of(gmm, x, columns, _MOST_PAIRED, _DIRECTIONS, sample_weight)
    side = len(view.names) - 1
    figure = style.canvas(figure, pairs_size(side + 1))
    if side < 2:
        _clusters(figure.add_subplot(), view)
        return figure
    cells, panels = figure.add_gridspec(side, side), dict[tuple[int, int], Axes]()
    for row in range(side):
        for column in range(row + 1):
            shared = {"sharex": panels.get((column, column)), "sharey": panels.get((row, 0))}
            ax = panels[row, column] = style.panel(figure.add_subplot(cells[row, column], **shared))
            pair = view.only(column, row + 1)
            draw.dots(ax, pair, draw.dot_area(pair) / side**0.5)
            draw.ellipses(ax, pair, 1.0)
            ax.set_xlabel(style.literal(pair.names[0], 20), fontsize="small", labelpad=14)  # clear of any offset
            ax.set_ylabel(style.literal(pair.names[1], 20), fontsize="small")
            ax.locator_params(nbins=3)
            ax.tick_params(labelsize="small")
            ax.label_outer()
    style.note(panels[0, 0], view.remark)
    style.legend(figure, style.cluster_keys(range(len(view.groups))), "cluster", loc="upper right")
    return figure


def uncertainty(
    gmm: Fitted, x: Any, columns: Columns = None, *, sample_weight: Any = None, ax: Axes | None = None
) -> Axes:
    """One minus each row's largest posterior probability: as its dot's size, or for one column as its height.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: Rows (n, n_features), in any form that the mixture scores.
        columns: One or two, by name or by position in the data. By default, more than two are projected on the
            directions that best separate the components.
        sample_weight: (n,) row weights, which histograms count and the dots' areas follow.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    view, ax = view_of(gmm, x, columns, sample_weight=sample_weight).only(), style.panel(ax)
    unsure = 1 - view.posterior.max(1)
    if len(view.names) == 1:
        draw.dots(ax, view, draw.dot_area(view), unsure)
        ax.set_ylim(-0.02, max(0.5, unsure.max(initial=0)) + 0.02)
    else:
        draw.dots(ax, view, draw.dot_area(view) * (0.25 + 14 * unsure))
        draw.ellipses(ax, view, 0.6)
        view = view._replace(remark=f"{view.remark}\nlarger is less certain".strip())
    draw.name_axes(ax, view, "uncertainty")
    _legend(ax, view)
    return ax


def _contours(ax: Axes, view: View) -> None:
    """The highest-density regions of two coordinates, under the rows."""
    across, up = draw.grid(view, 0, 120), draw.grid(view, 1, 120)
    rows = [np.stack([across, np.full_like(across, height)], 1) for height in up]
    heights = np.stack([draw.component_densities(view, row).sum(0) for row in rows])
    order = heights.argsort(None)[::-1]
    probability = (heights * np.outer(np.gradient(up), np.gradient(across))).ravel()[order].cumsum()
    levels = np.unique(heights.ravel()[order[probability.searchsorted(probability[-1] * np.array(_CONTOURS))]])
    shades = [str(shade) for shade in np.linspace(0.95, 0.55, len(levels))]
    bands = ax.contourf(across, up, heights, [*levels, 2 * heights.max()], colors=shades)
    bands.sticky_edges.x.clear()
    bands.sticky_edges.y.clear()
    keys = bands.legend_elements()[0]
    for key, share in zip(keys, _CONTOURS, strict=False):
        key.set_label(f"{share:.0%}")
    style.legend(ax, keys, "holds")
    ax.scatter(
        view.points[:, 0],
        view.points[:, 1],
        draw.weighted(view, draw.dot_area(view) / 3),
        color="black",
        alpha=0.6,
        lw=0,
    )


def density(gmm: Fitted, x: Any, columns: Columns = None, *, sample_weight: Any = None, ax: Axes | None = None) -> Axes:
    """The mixture's marginal density: a curve over a histogram, or the regions that hold given shares of it.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: Rows (n, n_features), in any form that the mixture scores.
        columns: One or two, by name or by position in the data. By default, more than two are projected on the
            directions that best separate the components.
        sample_weight: (n,) row weights, which histograms count and the dots' areas follow.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    view, ax = view_of(gmm, x, columns, sample_weight=sample_weight).only(), style.panel(ax)
    if len(view.names) == 1:
        places = draw.grid(view, 0, 400)
        draw.histogram(ax, view)
        whole = draw.component_densities(view, places[:, None]).sum(0)
        [curve] = ax.plot(places, whole, color="black", linewidth=1, label="all")
        style.legend(ax, [curve, *style.cluster_keys(range(len(view.groups)))], "cluster")
    else:
        _contours(ax, view)
    draw.name_axes(ax, view)
    return ax
