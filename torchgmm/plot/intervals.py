"""EM's estimates beside a variational posterior."""

import math
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from torchgmm.assess.estimates import estimates
from torchgmm.assess.fitted import Fitted, as_mixture, coordinate_names, parameters_of
from torchgmm.nn import GaussianMixture, units
from torchgmm.nn.moments import mixture_mean_and_sd
from torchgmm.plot import style
from torchgmm.plot.profile import differing_columns
from torchgmm.plot.view import Columns, logged_coordinates
from torchgmm.result import Result

_MOST_COLUMNS = 5
_ACROSS = 3  # panels
_APART = 0.18  # of a row, from its middle to each method's mark


def _counterpart(em: Fitted, vi: GaussianMixture) -> tuple[GaussianMixture, np.ndarray]:
    """The EM fit to draw, and its component for each of `vi`'s."""
    from scipy.optimize import linear_sum_assignment

    em = em[vi.model, vi.n_components] if isinstance(em, Result) else as_mixture(em)
    if (em.n_components, coordinate_names(em)) != (vi.n_components, coordinate_names(vi)):
        raise ValueError(
            f"The EM fit has K = {em.n_components} on {em.transform.d} columns, and the VI fit K = {vi.n_components} "
            f"on {vi.transform.d}. Pass fits with the same K and the same columns."
        )
    p, centres = parameters_of(vi), units.unlogged(units.means(parameters_of(em), em.transform), em.transform)
    em_means = units.of_reported_rows(vi.transform).apply(centres.to(p.mean.device), torch.float64)
    distances = ((p.mean[:, None] - em_means) / mixture_mean_and_sd(p)[1]).square().sum(2)
    return em, linear_sum_assignment(distances.cpu().numpy())[1]


def em_beside_vi(
    em: Fitted, vi: Fitted, columns: Columns = None, level: float = 0.9, *, figure: Figure | None = None
) -> Figure:
    """Each component's weight and means: EM's estimate beside VI's posterior mean and credible interval.

    A column that a mixture takes logs of shows the component's median.

    Args:
        em: A mixture with the same K and columns as `vi`, or a result, whose fit with VI's model and K is drawn.
        vi: A mixture or a result from `method="vi"`. Components have its numbers and colours.
        columns: Names, or positions in the data. The default is the five on which the components differ most.
        level: The probability inside each credible interval.
        figure: An empty figure to draw on. By default, a new pyplot figure.

    Returns:
        The figure.
    """
    vi = as_mixture(vi)
    if vi.posterior is None:
        raise ValueError('The second fit has no posterior. Pass the EM fit first, and then one from method="vi".')
    em, order = _counterpart(em, vi)
    k, names, chosen = vi.n_components, coordinate_names(vi), differing_columns(vi, columns, _MOST_COLUMNS)
    points, posteriors, logged = estimates(em), estimates(vi, True, level), logged_coordinates(vi)
    shown = [("weight", points["weight"][..., 0], posteriors["weight"][..., 0])]
    for axis in chosen:
        title = f"{'median' if logged[axis] else 'mean'} of {style.literal(names[axis], 22)}"
        shown.append((title, points["centre"][..., axis], posteriors["centre"][..., axis]))

    down = math.ceil(len(shown) / _ACROSS)
    across = math.ceil(len(shown) / down)
    figure = style.canvas(figure, (1 + 3 * across, 0.5 + down * min(1.3 + 0.2 * k, 5)))
    for place, (name, point, posterior) in enumerate(shown):
        ax = style.panel(figure.add_subplot(down, across, place + 1))
        for row, (estimate, (mean, _, lower, upper)) in enumerate(zip(point[0, order], posterior.T, strict=True)):
            look: dict[str, Any] = {"color": style.colour(row), "markersize": 4.5}
            ax.plot(estimate, row - _APART, "o", markerfacecolor="white", **look)
            ax.plot([lower, mean, upper], [row + _APART] * 3, "-o", markevery=[1], **look)
        ax.set_title(name, fontsize="medium")
        ax.set(ylabel="" if place % across else "cluster", ylim=(k - 0.4, -0.6))
        ax.yaxis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
        ax.locator_params("x", nbins=3)
        ax.tick_params(labelsize="small")
        ax.grid(axis="y", color="#EEEEEE")
    keys = [
        Line2D([], [], color=style.GREY, marker="o", markerfacecolor="white", linestyle="", label=f"EM, {em.model}"),
        Line2D([], [], color=style.GREY, marker="o", label=f"VI, {vi.model}: {100 * level:g}% credible interval"),
    ]
    figure.legend(handles=keys, loc="outside upper center", ncols=2, frameon=False)
    return figure
