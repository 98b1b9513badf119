"""The item-profile plot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from torchgmm.assess.items import as_mixed
from torchgmm.data.items import ORDINAL
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.plot import style

_MOST_POINTS = 40  # across the plot


def _points(gmm: MixedTypeMixture, key: Any, probabilities: Any) -> dict[str, np.ndarray]:
    """An item's labels on the plot, and each cluster's height there."""
    levels, shares = list(probabilities), probabilities.to_numpy()
    if len(levels) > 2 and gmm.column_types[key] == ORDINAL:
        return {f"{key} ({levels[0]} to {levels[-1]})": shares @ np.linspace(0, 1, len(levels))}
    return {f"{key} = {level}": own for level, own in list(zip(levels, shares.T, strict=True))[len(levels) == 2 :]}


def item_profiles(gmm: Any, columns: Sequence[Any] | None = None, *, ax: Axes | None = None) -> Axes:
    """A line for each cluster over the discrete columns.

    It shows the probability of each nominal level, or with two levels of the second; and an ordinal column's mean
    position, from 0 at its first level to 1 at its last.

    Args:
        gmm: A mixture with discrete columns, or a result of `fit_select` for its best one.
        columns: Some of the keys of its `probabilities`. By default all, up to the 40 points that differ most.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> import torchgmm
        >>> result = torchgmm.fit_select([[0, 0, 0]] * 30 + [[1, 1, 1]] * 10, 2)
        >>> len(torchgmm.plot.item_profiles(result).lines)
        2
    """
    gmm = as_mixed(gmm)
    tables = gmm.probabilities
    chosen = list(tables) if columns is None else [columns] if isinstance(columns, str | int) else list(columns)
    if not chosen or not set(chosen) <= set(tables):
        raise ValueError(f"columns={columns!r} are not all discrete columns of the fit. Use some of {list(tables)}.")
    points = {label: own for key in chosen for label, own in _points(gmm, key, tables[key]).items()}
    labels, heights, ax = np.array(list(points)), np.stack(list(points.values()), 1), style.panel(ax)
    if columns is None and len(labels) > _MOST_POINTS:
        style.note(ax, f"the {_MOST_POINTS} of {len(labels)} points that differ most")
        kept = np.sort((-np.ptp(heights, axis=0)).argsort(kind="stable")[:_MOST_POINTS])
        labels, heights = labels[kept], heights[:, kept]
    for cluster, own in enumerate(heights):
        ax.plot(own, marker=style.marker(cluster), markersize=4, lw=1, **style.line(cluster))
    ax.set_xticks(range(len(labels)), [style.literal(label, 36) for label in labels], fontsize="small")
    ax.tick_params("x", labelrotation=90 if len(labels) > 5 else 0)
    ax.set(ylim=(-0.03, 1.03), ylabel="probability, or mean position")
    style.legend(ax, style.share_keys(gmm.weights.tolist()), "cluster")
    return ax
