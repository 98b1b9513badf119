"""Plots of the rows beside the components. More than 3,000 rows are thinned to a uniform sample."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchgmm.assess.fitted import Fitted
from torchgmm.assess.merging import Hierarchy
from torchgmm.plot import draw, marginal, style
from torchgmm.plot.view import Columns, View, view_of

_MOST_PAIRED = 6  # columns
_DIRECTIONS = 3  # onto which more columns than that are projected
_CONTOURS = [0.99, 0.95, 0.75, 0.5, 0.25]  # the probability inside each


def _legend(owner: Axes | Figure, view: View, with_dots: bool = True, **place: Any) -> None:
    noise = [style.noise_key()] if with_dots and view.noise.any() else []
    style.legend(owner, [*style.cluster_keys([group[0] for group in view.groups]), *noise], "cluster", **place)


def _clusters(ax: Axes | None, view: View) -> Axes:
    ax, view = style.panel(ax), view.only()
    if len(view.names) == 1:
        draw.histogram(ax, view)
    else:
        draw.dots(ax, view, draw.dot_area(view))
        draw.ellipses(ax, view)
    draw.name_axes(ax, view)
    _legend(ax, view, len(view.names) > 1)
    return ax


def clusters(
    gmm: Fitted, x: Any, columns: Columns = None, *, sample_weight: Any = None, ax: Axes | None = None
) -> Axes:
    """Rows by cluster, with ellipses that hold 95% of each component; for one column, curves over a histogram.

    Under +log the ellipses are bent, and a very skewed column gets a log axis. Likely noise is drawn as grey crosses.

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
    for (row, column), ax in panels.items():
        draw.scale_axes(ax, view.only(column, row + 1))
    style.note(panels[0, 0], view.remark)
    _legend(figure, view, loc="upper right")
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
    """The highest-density regions of the clusters on two coordinates, under the rows."""
    across, up = draw.grid(view, 0, 120), draw.grid(view, 1, 120)
    rows = [np.stack([across, np.full_like(across, height)], 1) for height in up]
    heights = np.stack([marginal.component_densities(view, row).sum(0) for row in rows])
    order = heights.argsort(None)[::-1]
    widths = (
        np.gradient(np.log(own) if log else own) for own, log in zip((up, across), view.log_axes[::-1], strict=True)
    )
    probability = (heights * np.outer(*widths)).ravel()[order].cumsum()
    last = probability.searchsorted((1 - view.noise_weight) * np.array(_CONTOURS)).clip(max=len(order) - 1)
    levels = np.unique(heights.ravel()[order[last]])
    shades = [str(shade) for shade in np.linspace(0.95, 0.55, len(levels))]
    bands = ax.contourf(across, up, heights, [*levels, 2 * heights.max()], colors=shades)
    bands.sticky_edges.x.clear()
    bands.sticky_edges.y.clear()
    keys = bands.legend_elements()[0]
    for key, share in zip(keys, _CONTOURS, strict=False):
        key.set_label(f"{share:.0%}")
    style.legend(ax, [*keys, style.noise_key()] if view.noise.any() else keys, "holds")
    areas, noise = draw.weighted(view, draw.dot_area(view)), view.noise
    ax.scatter(view.points[~noise, 0], view.points[~noise, 1], areas[~noise] / 3, color="black", alpha=0.6, lw=0)
    if noise.any():
        ax.scatter(view.points[noise, 0], view.points[noise, 1], areas[noise], **style.NOISE)
    if len(view.points) > 1 and (view.logged.any() or view.dof < math.inf):  # their tails reach far beyond the rows
        ends = np.stack([draw.curve_places(view.only(axis))[[0, -1]] for axis in range(2)])
        ax.set(xlim=ends[0], ylim=ends[1])


def density(gmm: Fitted, x: Any, columns: Columns = None, *, sample_weight: Any = None, ax: Axes | None = None) -> Axes:
    """The mixture's marginal density: a curve over a histogram, or the regions that hold given shares of it.

    Under +noise the curve includes the noise, and the regions are those of the clusters alone.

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
        places = draw.curve_places(view)
        draw.histogram(ax, view)
        whole = marginal.whole_density(view, places[:, None])
        [curve] = ax.plot(places, whole, color="black", linewidth=1, label="all")
        style.legend(ax, [curve, *style.cluster_keys(range(len(view.groups)))], "cluster")
    else:
        _contours(ax, view)
    draw.name_axes(ax, view)
    return ax
