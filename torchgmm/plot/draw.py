"""The layers from which plots of rows are made. Each takes a view of one or two coordinates."""

import math
from itertools import compress

import numpy as np
from matplotlib.axes import Axes

from torchgmm.plot import style
from torchgmm.plot.marginal import component_densities, radius
from torchgmm.plot.view import View

_DOT_RANGE = (0.1, 25.0)  # the least and the most that a row's weight may scale its dot's area by


def name_axes(ax: Axes, view: View, height: str = "") -> None:
    height = height or ("density of the log" if view.log_axes[0] else "density")
    ax.set_xlabel(style.literal(view.names[0]))
    ax.set_ylabel(style.literal(view.names[1]) if len(view.names) > 1 else height)
    ax.locator_params(nbins=5)
    style.note(ax, view.remark)
    scale_axes(ax, view)


def scale_axes(ax: Axes, view: View) -> None:
    for set_scale in compress([ax.set_xscale, ax.set_yscale], view.log_axes):
        set_scale("log")


def dot_area(view: View) -> float:
    """In square points: smaller as the panel fills."""
    return float(np.clip(300 / math.sqrt(len(view.points) + 1), 6, 22))


def weighted(view: View, area: float | np.ndarray) -> np.ndarray:
    """Each dot's area, which follows its row's weight as far as that can be drawn."""
    return area * view.row_weights.clip(*_DOT_RANGE)


def dots(ax: Axes, view: View, area: float | np.ndarray, heights: np.ndarray | None = None) -> None:
    """The rows, by cluster. In a view of one coordinate, `heights` stand in for the second."""
    labels = np.stack([view.posterior[:, group].sum(1) for group in view.groups]).argmax(0)
    areas = weighted(view, area)
    across, up = view.points[:, 0], view.points[:, 1] if heights is None else heights
    for cluster, (look, *_) in enumerate(view.groups):
        own = (labels == cluster) & ~view.noise
        ax.scatter(
            across[own], up[own], areas[own], color=style.colour(look), marker=style.marker(look), alpha=0.65, lw=0
        )
    if view.noise.any():
        ax.scatter(across[view.noise], up[view.noise], weighted(view, dot_area(view))[view.noise], **style.NOISE)


def ellipses(ax: Axes, view: View, width: float = 1.4) -> None:
    """The outlines that hold 95% of each component. Undoing logs bends them."""
    angles, size = np.linspace(0, 2 * math.pi, 73), radius(view, 0.95)
    for group in view.groups:
        for component in group:
            covariance = view.covariances[component]
            sd = np.sqrt(covariance.diagonal())
            # Two cosines out of phase by arccos(correlation): unlike eigenvectors, exact for any ratio of the scales.
            lag = math.acos(np.clip(covariance[0, 1] / sd.prod(), -1, 1))
            outline = view.unlogged(view.means[component] + size * sd * np.cos(angles[:, None] + [0, lag]))
            ax.plot(outline[:, 0], outline[:, 1], linewidth=width, **style.line(group[0]))


def grid(view: View, axis: int, steps: int) -> np.ndarray:
    """Places that span the rows and the components, and lie closer within each component however narrow it is."""
    sd = np.sqrt(view.covariances[:, axis, axis])
    own = view.means[:, axis, None] + sd[:, None] * np.linspace(-3.2, 3.2, steps // 4 | 1)
    tails = view.means[:, axis, None] + sd[:, None] * radius(view, 0.994) * np.array([-1, 1])
    points = np.log(view.points[:, axis]) if view.logged[axis] else view.points[:, axis]
    ends = np.concatenate([own.ravel(), tails.ravel(), points])
    even = np.linspace(ends.min(), ends.max(), steps)
    places = np.unique(np.concatenate([even, own[sd < 4 * (even[1] - even[0])].ravel()]))
    return np.exp(places) if view.logged[axis] else places


def curve_places(view: View) -> np.ndarray:
    """The `grid` of one coordinate, without the long, flat tails that logs and t components have beyond the rows."""
    places = grid(view, 0, 400)
    if len(view.points) < 2 or not (view.logged[0] or view.dof < math.inf):
        return places
    drawn, points = view.as_drawn(places[:, None])[:, 0], view.as_drawn(view.points)
    margin = 0.1 * np.ptp(points)
    near = (drawn >= points.min() - margin) & (drawn <= points.max() + margin)
    return places[near] if near.sum() > 1 else places


def histogram(ax: Axes, view: View) -> None:
    """The rows of one coordinate in grey, under each cluster's curve."""
    if len(view.points):
        bins = int(np.clip(1.5 * math.sqrt(len(view.points)), 8, 80))
        heights, edges = np.histogram(view.as_drawn(view.points)[:, 0], bins, density=True, weights=view.row_weights)
        ax.stairs(heights, np.exp(edges) if view.log_axes[0] else edges, fill=True, color="#DDDDDD")
    places = curve_places(view)
    curves = component_densities(view, places[:, None])
    for group in view.groups:
        curve = curves[group].sum(0)
        shown = np.where(curve > 1e-3 * curve.max(), curve, np.nan)  # the tails would pile up on the axis
        ax.plot(places, shown, linewidth=1.6, **style.line(group[0]))
