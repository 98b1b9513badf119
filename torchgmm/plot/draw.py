"""The layers from which plots of rows are made. Each takes a view of one or two coordinates."""

import math

import numpy as np
import torch
from matplotlib.axes import Axes

from torchgmm.core.linalg import triangular_axes
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.plot import style
from torchgmm.plot.view import View

_RADIUS = math.sqrt(-2 * math.log(0.05))  # of the ellipse that holds 95% of a two-dimensional Gaussian
_DOT_RANGE = (0.1, 25.0)  # the least and the most that a row's weight may scale its dot's area by


def name_axes(ax: Axes, view: View, height: str = "density") -> None:
    ax.set_xlabel(style.literal(view.names[0]))
    ax.set_ylabel(style.literal(view.names[1]) if len(view.names) > 1 else height)
    ax.locator_params(nbins=5)
    style.note(ax, view.remark)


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
        own = labels == cluster
        ax.scatter(
            across[own], up[own], areas[own], color=style.colour(look), marker=style.marker(look), alpha=0.65, lw=0
        )


def ellipses(ax: Axes, view: View, width: float = 1.4) -> None:
    angles = np.linspace(0, 2 * math.pi, 73)
    for group in view.groups:
        for component in group:
            covariance = view.covariances[component]
            sd = np.sqrt(covariance.diagonal())
            # Two cosines out of phase by arccos(correlation): unlike eigenvectors, exact for any ratio of the scales.
            lag = math.acos(np.clip(covariance[0, 1] / sd.prod(), -1, 1))
            outline = view.means[component] + _RADIUS * sd * np.cos(angles[:, None] + [0, lag])
            ax.plot(outline[:, 0], outline[:, 1], linewidth=width, **style.line(group[0]))


def grid(view: View, axis: int, steps: int) -> np.ndarray:
    """Places that span the rows and the components, and lie closer within each component however narrow it is."""
    sd = np.sqrt(view.covariances[:, axis, axis])
    own = view.means[:, axis, None] + sd[:, None] * np.linspace(-3.2, 3.2, steps // 4 | 1)
    ends = np.concatenate([own.ravel(), view.points[:, axis]])
    even = np.linspace(ends.min(), ends.max(), steps)
    return np.unique(np.concatenate([even, own[sd < 4 * (even[1] - even[0])].ravel()]))


def component_densities(view: View, places: np.ndarray) -> np.ndarray:
    """(K, m) weighted densities at `places` (m, q)."""
    axes, variance = triangular_axes(torch.from_numpy(view.covariances))
    p = Parameters(torch.from_numpy(view.weights), torch.from_numpy(view.means), variance, axes)
    return reference.log_joint(p, torch.from_numpy(places)).T.exp().numpy()


def histogram(ax: Axes, view: View) -> None:
    """The rows of one coordinate in grey, under each cluster's curve."""
    if len(view.points):
        bins = int(np.clip(1.5 * math.sqrt(len(view.points)), 8, 80))
        heights, edges = np.histogram(view.points[:, 0], bins, density=True, weights=view.row_weights)
        ax.stairs(heights, edges, fill=True, color="#DDDDDD")
    places = grid(view, 0, 400)
    curves = component_densities(view, places[:, None])
    for group in view.groups:
        curve = curves[group].sum(0)
        shown = np.where(curve > 1e-3 * curve.max(), curve, np.nan)  # the tails would pile up on the axis
        ax.plot(places, shown, linewidth=1.6, **style.line(group[0]))
