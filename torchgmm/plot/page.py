"""The report: one HTML file that needs no other file, no script and no network."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape
from io import BytesIO
from typing import Any

import matplotlib.style
import numpy as np
import torch
from matplotlib.figure import Figure

from torchgmm.assess import external, internal
from torchgmm.assess.merging import merge_components
from torchgmm.assess.rows import coordinate_names
from torchgmm.core.models import get_model
from torchgmm.plot import rows, style, summaries
from torchgmm.result import Result
from torchgmm.summary import remarks

_MOST_LISTED = 30  # columns of the data, or classes, that a table shows
_LEADERS = 10
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 68em; margin: 2em auto;
  padding: 0 1em; overflow-wrap: break-word }
h1 { margin-bottom: .3em } h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28em, 100%), 1fr)); gap: 1em 2em }
figure { margin: 1em 0 } img { max-width: 100% } figcaption, caption { color: #555; font-size: .9em; text-align: left }
.table { overflow-x: auto; margin: .3em 0 1em } .caption { color: #555; font-size: .9em; margin: 1em 0 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .7em; border-bottom: 1px solid #e4e4e4; text-align: right } td { white-space: nowrap }
th:first-child { text-align: left } th { max-width: 24em } summary { cursor: pointer }
"""


def _number(value: Any) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _table(caption: str, header: Sequence[Any], body: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(f"<th>{escape(str(name))}</th>" for name in header)]
    for name, *cells in body:
        lines.append(f"<th>{escape(str(name))}</th>" + "".join(f"<td>{escape(_number(cell))}</td>" for cell in cells))
    table = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'<p class="caption">{escape(caption)}</p><div class="table"><table>{table}</table></div>'


def _picture(figure: Figure, caption: str) -> str:
    for ax in figure.axes:
        for collection in ax.collections:  # thousands of vector dots would be slow to write and to show
            collection.set_rasterized(True)
    image = BytesIO()
    figure.savefig(image, format="svg", dpi=144, metadata={"Date": None})
    source, text = b64encode(image.getvalue()).decode(), escape(caption)
    return (
        f'<figure><img alt="{text}" src="data:image/svg+xml;base64,{source}"><figcaption>{text}</figcaption></figure>'
    )


def _panels(*panels: tuple[Callable[..., Any], str]) -> str:
    pictures = []
    for plot, caption in panels:
        figure = Figure(style.PANEL, layout="constrained")
        plot(ax=figure.add_subplot())
        pictures.append(_picture(figure, caption))
    return f'<div class="figures">{"".join(pictures)}</div>'


def _choice(result: Result) -> list[str]:
    best, name = result.rows[0], result.criterion.upper()
    notes = remarks(result)
    lines = result.summary().removesuffix("".join(f"\n- {note}" for note in notes)).splitlines()
    why = (
        "It is the only fit that was asked for."
        if len(result.rows) == 1
        else f"Of {len(result.rows)} combinations of model and K, it has the "
        f"{'highest' if name == 'ELBO' else 'lowest'} {name}, which weighs a mixture's fit against its complexity."
    )
    header = ["model", "K", *(key.upper() if len(key) < 5 else key.replace("_", " ") for key in list(best)[2:])]
    cells = [list(row.values()) for row in result.rows]
    parts = [
        f"<h1>{best['model']} with K = {best['n_components']}</h1>",
        f"<p>{escape(get_model(best['model']).describe().capitalize())}. {why}</p>",
        f"<p>{'<br>'.join(map(escape, lines[1:]))}</p>",
        f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>",
        "<h2>The choice</h2>",
        _panels((partial(summaries.criterion, result), f"{name} of every fit. The ring marks the best.")),
        _table("The leading fits.", header, cells[:_LEADERS]),
    ]
    if len(cells) > _LEADERS:
        others = _table("Fits without figures were refused; the last column says why.", header, cells[_LEADERS:])
        parts.append(f"<details><summary>The other {len(cells) - _LEADERS} fits</summary>{others}</details>")
    return parts


def _clusters(result: Result, x: Any, found: np.ndarray) -> list[str]:
    gmm = result.best
    names, k = coordinate_names(gmm), gmm.n_components
    side = len(names) - 1 if len(names) <= rows.MOST_PAIRED else 2
    figure = Figure(
        (7.5, 5) if side < 2 else (min(11, 3.2 + 2.2 * side), min(9, 2.6 + 1.6 * side)), layout="constrained"
    )
    caption = "Each cluster's density." if side == 0 else "Rows by cluster. Each ellipse holds 95% of its component."
    chosen, means = summaries.standard_means(gmm, None, _MOST_LISTED)[0], gmm.means.T.tolist()
    # Enough digits to tell the clusters apart, whatever a column's offset and unit.
    digits = [
        int(np.clip(3 + np.log10(max(map(abs, row)) / np.ptp(row)), 4, 15)) + 1 if np.ptp(row) else 5 for row in means
    ]
    body = [
        ["rows", *np.bincount(found, minlength=k).tolist()],
        ["weight", *(f"{weight:.3g}" for weight in gmm.weights.tolist())],
        *([names[axis], *(f"{mean:,.{digits[axis]}g}" for mean in means[axis])] for axis in chosen),
    ]
    which = "" if len(chosen) == len(names) else f" on the {len(chosen)} of {len(names)} columns that differ most"
    panels: list[tuple[Callable[..., Any], str]] = [
        (partial(rows.density, gmm, x), "The density of the whole mixture.")
    ]
    if k > 1:
        panels.insert(0, (partial(summaries.profiles, gmm), "Where each cluster lies above or below the average."))
    return [
        "<h2>The clusters</h2>",
        _picture(rows.pairs(gmm, x, figure=figure), caption),
        _table(f"Each cluster's size, and its means{which}.", ["cluster", *range(k)], body),
        _panels(*panels),
    ]


def _separation(result: Result, x: Any, sample_weight: Any) -> list[str]:
    gmm = result.best
    if gmm.n_components == 1:
        return []
    hierarchy = merge_components(gmm, x, sample_weight=sample_weight)
    entropy = internal.fit_indices(gmm, x, sample_weight=sample_weight).entropy
    panels: list[tuple[Callable[..., Any], str]] = [
        (partial(rows.uncertainty, gmm, x), "How unsure each row's cluster is."),
        (partial(summaries.silhouette, gmm, x), "Near 1, a row is much closer to its own cluster than to the next."),
    ]
    if hierarchy.suggested < gmm.n_components:
        joined = ", ".join("+".join(map(str, group)) for group in hierarchy.components() if len(group) > 1)
        panels += [
            (partial(summaries.entropy, hierarchy), "Entropy as overlapping components are merged. Look for an elbow."),
            (partial(rows.merged, hierarchy, x), f"If clusters need not be ellipses: {joined} merged."),
        ]
    return [
        "<h2>How distinct they are</h2>",
        f"<p>The normalised entropy is {entropy:.3f}, where 1 means that every row is certain of its cluster.</p>",
        _panels(*panels),
    ]


def _agreement(found: np.ndarray, labels: Any, sample_weight: Any) -> list[str]:
    import pandas as pd

    truth = labels.numpy(force=True) if isinstance(labels, torch.Tensor) else labels
    if np.shape(truth) != found.shape:
        raise ValueError(f"labels has shape {np.shape(truth)}, and x has {len(found)} rows. Give one for each row.")
    truth = pd.Series(truth)
    if not (known := truth.notna().to_numpy()).any():
        return []
    weight = None if sample_weight is None else torch.as_tensor(np.array(sample_weight))[known]
    counts = external.confusion(found[known], truth[known], sample_weight=weight)
    majority, one_to_one = (external.mismatch_of(counts.to_numpy(), way) for way in external.MATCHINGS)
    ari = external.ari_of(counts.to_numpy())
    shown = counts.T if counts.shape[1] <= _MOST_LISTED else counts.T.loc[counts.sum().nlargest(_MOST_LISTED).index]
    return [
        "<h2>Against the known labels</h2>",
        f"<p>Mismatch is {majority:.2f}% when each cluster takes its commonest class, and {one_to_one:.2f}% when "
        f"clusters and classes are paired one to one. The adjusted Rand index is {ari:.3f}."
        + (f" Rows without a label are left out: {(~known).sum():,}." if not known.all() else "")
        + "</p>",
        _table(
            "Rows by class and cluster"
            + (f", for the {len(shown)} largest classes." if len(shown) < counts.shape[1] else "."),
            ["class \\ cluster", *shown.columns],
            (
                [name, *(f"{count:,.10g}" for count in row)]
                for name, row in zip(shown.index, shown.to_numpy(), strict=True)
            ),
        ),
    ]


def report(result: Result, x: Any, labels: Any = None, *, sample_weight: Any = None) -> str:
    """The choice, why, the plots and the tables for the rows x, as HTML. `labels` are known classes, if any."""
    if not isinstance(result, Result):
        raise ValueError(f"A report compares fits, and was given a {type(result).__name__}. Pass fit_select's result.")
    found = torch.as_tensor(result.best.predict(x)).numpy(force=True)
    agreement = [] if labels is None else _agreement(found, labels, sample_weight)
    # Text stays text in the pictures, so the browser's fonts draw what matplotlib's lack.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "torchgmm"}
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        parts = [*_choice(result), *_clusters(result, x, found), *_separation(result, x, sample_weight), *agreement]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>torchgmm report</title>'
    body = "\n".join(parts)
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}<style>{_CSS}</style></head><body>\n{body}\n</body></html>\n'
