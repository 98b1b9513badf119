"""What all plots share. Everything is set on the artists, so matplotlib's global style stays the user's."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

PANEL = (6.4, 4.4)  # inches
GREY = "#666666"
NOISE: dict[str, Any] = {"color": GREY, "marker": "x", "linewidth": 0.7}  # rows that belong to no cluster

# Okabe and Ito's colours without yellow, and three of Tol's. Markers repeat at another period, so no pair does.
_COLOURS = [
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#D55E00",
    "#56B4E9",
    "#332288",
    "#999933",
    "#882255",
    "#444444",
]
_MARKERS = "os^Dv<>PX"
_LINES = ["-", "--", ":", "-."]
_LONGEST_NAME = 28
_LEGEND_ROWS = 14
_LEGEND_ENTRIES = 3 * _LEGEND_ROWS


def colour(cluster: int) -> str:
    return _COLOURS[cluster % len(_COLOURS)]


def marker(cluster: int) -> str:
    return _MARKERS[cluster % len(_MARKERS)]


def line(cluster: int) -> dict[str, Any]:
    return {"color": colour(cluster), "linestyle": _LINES[cluster // len(_COLOURS) % len(_LINES)]}


def rival(kind: int) -> dict[str, Any]:
    """A line that stands out from the coloured ones."""
    look = {"marker": _MARKERS[1 + kind % (len(_MARKERS) - 1)], "linestyle": _LINES[kind % len(_LINES)]}
    return {"color": "black", "markersize": 6, "markerfacecolor": "white", **look}


def literal(name: str, longest: int = _LONGEST_NAME) -> str:
    """A user's text on one short line, which matplotlib will not read as a formula."""
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    if len(text) > longest:  # long names tend to differ at their ends
        text = f"{text[: longest // 2]}…{text[-(longest // 2) + 1 :]}"
    return text.replace("$", r"\$")


def canvas(figure: Figure | None, size: tuple[float, float] = PANEL) -> Figure:
    """The figure given, or a new one that `plt.show()` and notebooks know about."""
    if figure is not None:
        return figure
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained")


def panel(ax: Axes | None) -> Axes:
    ax = canvas(None).add_subplot() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def note(ax: Axes, text: str) -> None:
    """Small print above the panel, which leaves its title to the user."""
    ax.set_title(text, loc="right", fontsize="small", color=GREY)


def legend(owner: Axes | Figure, handles: Sequence[Artist], title: str, **place: Any) -> None:
    """By default beside the panel, where it hides no data."""
    if len(handles) > _LEGEND_ENTRIES:
        handles, title = handles[:_LEGEND_ENTRIES], f"{title} (first {_LEGEND_ENTRIES})"
    place = place or {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    columns = math.ceil(len(handles) / _LEGEND_ROWS)
    sizes: dict[str, Any] = {"fontsize": "small", "title_fontsize": "small", "columnspacing": 1, "handletextpad": 0.5}
    owner.legend(handles=handles, title=title, ncols=columns, frameon=False, **sizes, **place)


def noise_key() -> Line2D:
    return Line2D([], [], color=GREY, marker=NOISE["marker"], markersize=5, linestyle="", label="noise")


def share_keys(shares: Sequence[float]) -> list[Line2D]:
    """`cluster_keys` that also give each cluster's share of the rows."""
    keys = cluster_keys(range(len(shares)))
    for cluster, share in enumerate(shares):
        keys[cluster].set_label(f"{cluster} ({share:.{0 if share >= 0.01 else 1}%})")
    return keys


def cluster_keys(looks: Sequence[int]) -> list[Line2D]:
    """Legend entries for clusters 0, 1, ..., drawn like the components in `looks`."""
    return [
        Line2D([], [], marker=marker(look), markersize=5, label=str(cluster), **line(look))
        for cluster, look in enumerate(looks)
    ]
