"""The profile plot: a line for each cluster, through its means on several columns."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from torchgmm.assess.estimates import estimates
from torchgmm.assess.fitted import Fitted, as_mixture, coordinate_names, parameters_of
from torchgmm.assess.stability import Stability
from torchgmm.nn import GaussianMixture, units
from torchgmm.nn.moments import mixture_mean_and_sd
from torchgmm.plot import style
from torchgmm.plot.view import Columns, column_indices, logged_coordinates

_MOST_COLUMNS = 12
_ALIKE = 3.0  # the factor within which columns on one scale have their standard deviations


def differing_columns(gmm: GaussianMixture, columns: Columns, most: int) -> list[int]:
    """The coordinates of `columns`; by default the `most` on which the components differ most."""
    if columns is not None:
        return column_indices(gmm, columns)
    p = parameters_of(gmm)
    centre, sd = mixture_mean_and_sd(p)
    return sorted(
        torch.argsort(p.weight @ ((p.mean - centre) / sd).square(), descending=True, stable=True)[:most].tolist()
    )


def _mean_and_sd(gmm: GaussianMixture) -> tuple[np.ndarray, np.ndarray]:
    """(d,) of the whole mixture, on the scale of `locations`."""
    p, transform = parameters_of(gmm), gmm.transform
    mean, sd = p.weight @ units.means(p, transform), mixture_mean_and_sd(p)[1] * units.column_units(transform)
    return mean.numpy(force=True), sd.numpy(force=True)


def on_one_scale(gmm: GaussianMixture) -> bool:
    """Whether the columns are as alike in spread and level as a questionnaire's items, and so can share an axis."""
    mean, sd = _mean_and_sd(gmm)
    return not gmm.log_columns and max(sd.max(), np.ptp(mean) / _ALIKE) < _ALIKE * sd.min()


def draw_profiles(
    gmm: GaussianMixture,
    chosen: list[int],
    standardize: bool,
    intervals: Stability | bool,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """`profiles`, on the coordinates `chosen`."""
    figures, (mean, sd), k = estimates(gmm, intervals, level), _mean_and_sd(gmm), gmm.n_components
    heights, _, lower, upper = ((figures["location"] - mean) / sd if standardize else figures["centre"])[..., chosen]
    ax, keys = style.panel(ax), style.share_keys(gmm.weights.tolist())
    if standardize:
        ax.axhline(0, color="#BBBBBB", linewidth=0.8)
    for cluster in range(k):
        places = np.arange(len(chosen)) + bool(intervals) * 0.3 * (cluster - (k - 1) / 2) / k  # bars side by side
        ax.plot(places, heights[cluster], marker=style.marker(cluster), markersize=5, lw=1.4, **style.line(cluster))
        if intervals:
            ax.vlines(places, lower[cluster], upper[cluster], color=style.colour(cluster), linewidth=1)
    names, logged = coordinate_names(gmm), logged_coordinates(gmm)
    form = "log {}" if standardize else "{} (median)"
    ticks = [(form if logged[axis] else "{}").format(style.literal(names[axis], 22)) for axis in chosen]
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(ticks)), ticks, **(slant if len(ticks) * max(map(len, ticks)) > 32 else {}))
    ax.set(xlim=(-0.4, len(ticks) - 0.6), ylabel="mean (z-score)" if standardize else "mean")
    style.legend(ax, keys, "cluster")
    return ax


def profiles(
    gmm: Fitted,
    columns: Columns = None,
    *,
    standardize: bool = True,
    intervals: Stability | bool = False,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Each cluster's mean on each column. The legend gives the clusters' shares.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        columns: Names, or positions in the data. The default is the 12 on which the clusters differ most.
        standardize: Draw z-scores, in standard deviations of the whole mixture. False keeps the columns' own scales,
            and then shows medians for `log_columns`.
        intervals: What `metrics.stability` returned, for its percentile intervals; or True, for the credible intervals
            of a fit by VI.
        level: The probability inside each interval.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    gmm = as_mixture(gmm)
    chosen = differing_columns(gmm, columns, _MOST_COLUMNS)
    ax = draw_profiles(gmm, chosen, standardize, intervals, level, ax)
    if columns is None and len(chosen) < gmm.transform.d:
        style.note(ax, f"the {len(chosen)} of {gmm.transform.d} columns that differ most")
    return ax
