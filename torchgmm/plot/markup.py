"""HTML for text, tables and figures. Whatever goes in as text comes out escaped."""

import math
from base64 import b64encode
from collections.abc import Callable, Sequence
from html import escape
from io import BytesIO
from typing import Any

from matplotlib.figure import Figure

from torchgmm.plot import style

Panel = tuple[Callable[..., Any], str]  # a plot that lacks only `ax`, and its caption

_LINE = 96  # characters of figures that fit beside a table's first column
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; overflow-wrap: break-word }
body { max-width: 68em; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
.panels { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28em, 100%), 1fr)); gap: 0 2em }
figure, .caption { margin: 1.2em 0 0 }
figcaption, .caption { color: #555; font-size: .9em }
img { max-width: 100% }
.table { overflow-x: auto; margin: .3em 0 1em }
table { border-collapse: collapse; font-size: .93em; font-variant-numeric: tabular-nums }
th, td { padding: .2em .6em; border-bottom: 1px solid #e4e4e4; text-align: right }
td { white-space: nowrap }
th:first-child { text-align: left; max-width: 20em }
summary { cursor: pointer }
@media print { figure, .table { break-inside: avoid } h2, .caption { break-after: avoid } }
"""


def tag(name: str, *lines: str) -> str:
    return f"<{name}>{'<br>'.join(map(escape, lines))}</{name}>"


def number_form(spread: float) -> str:
    """A format that shows three digits of that spread."""
    decimals = max(2 - math.floor(math.log10(spread)), 0) if 0 < spread < math.inf else 2
    return f",.{decimals}f" if decimals <= 6 and spread < 1e12 else ".3e"


def table(caption: str, rows: Sequence[Sequence[str]]) -> str:
    """The first row and the first column are headings."""
    lines = ["".join(tag("th", name) for name in rows[0])]
    lines += [tag("th", name) + "".join(tag("td", cell) for cell in cells) for name, *cells in rows[1:]]
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return (
        f'<p class="caption">{escape(caption)}</p>' * bool(caption) + f'<div class="table"><table>{body}</table></div>'
    )


def folded_table(caption: str, rows: Sequence[Sequence[str]]) -> str:
    """A table that goes on below itself where the page is too narrow for it."""
    count, widest = len(rows[0]) - 1, max(len(cell) for row in rows for cell in row[1:]) + 2
    size = math.ceil(count / math.ceil(count * widest / _LINE))
    parts = ([[row[0], *row[first : first + size]] for row in rows] for first in range(1, count + 1, size))
    return "".join(table("" if place else caption, part) for place, part in enumerate(parts))


def picture(figure: Figure, caption: str) -> str:
    for ax in figure.axes:
        for collection in ax.collections:  # thousands of vector dots would be slow to write and to show
            collection.set_rasterized(True)
    if (engine := figure.get_layout_engine()) is not None:  # `savefig` would lay it out twice, with a dry run between
        engine.execute(figure)
        figure.set_layout_engine(None)
    image = BytesIO()
    figure.savefig(image, format="svg", dpi=144, metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
    return f'<figure><img alt="{escape(caption)}" src="{source}">{tag("figcaption", caption)}</figure>'


def panels(wanted: Sequence[Panel], size: tuple[float, float] = style.PANEL) -> str:
    pictures = []
    for plot, caption in wanted:
        figure = Figure(size, layout="constrained")
        plot(ax=figure.add_subplot())
        pictures.append(picture(figure, caption))
    return f'<div class="panels">{"".join(pictures)}</div>'


def document(title: str, parts: Sequence[str]) -> str:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">{tag("title", title)}'
    body = "\n".join([tag("h1", title), *parts])
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}<style>{_CSS}</style></head><body>\n{body}\n</body></html>\n'
