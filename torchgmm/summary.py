"""A result in plain words."""

import math
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

from torchgmm.core.fit_result import PASSED_OVER, REGULARIZED, FitResult
from torchgmm.core.models import FactorModel, Model, get_model
from torchgmm.data.arrays import as_tensor, column_label, listed
from torchgmm.data.levels import TYPES
from torchgmm.data.typed import TypedTransform
from torchgmm.em.batch import Status
from torchgmm.families.discrete.models import TRAIT
from torchgmm.ranking import RankedFits

_CLOSE = 2.0  # in BIC: the data hardly tell such fits apart
_RUNNERS_UP = 3
_FITTED = (Status.OK.text, Status.MAX_ITER.text, REGULARIZED)
_LIGHT_TAILS = 50  # degrees of freedom
_MOST_COLUMNS = 40  # of one type, that are named
_ODDS = "Log odds of each cluster against cluster 0, with 95% limits of the odds ratio:"
_TINY = 3  # rows: a cluster of so few is more often a typing error than a group
_POOR_SHORTFALL = 1.0  # nats between the ELBO and the log evidence that importance sampling estimates


def _name(row: dict[str, Any]) -> str:
    return f"{row['model']} with K = {row['n_components']}"


def amount(rows: float, grouping: str = "") -> str:
    """A number of rows, which under fractional weights need not be whole."""
    return f"{rows:{grouping}.{1 if rows >= 1 else 3}f}".rstrip("0").rstrip(".")


def _counted(reasons: Counter[str]) -> str:
    return "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common())


def firmer_floor(method: str) -> str:
    """The remedy for a singular covariance under this method."""
    remedy = "a Prior with a higher rate" if method in ("map", "vi") else 'reg_covar="auto"'
    return f"{remedy}, which keeps every covariance positive"


def no_fit(reasons: Counter[str], n: float, d: int, method: str) -> str:
    return (
        f"No model could be fitted to {n:g} rows and {d} columns: {_counted(reasons)}. Try fewer components "
        '(n_components=1 upwards), simpler models (models="diagonal" or "spherical"), fewer columns (reduce=), '
        f"or {firmer_floor(method)}."
    )


def pull_of_prior(result: RankedFits, optima: Sequence[FitResult]) -> list[str]:
    """A note if the prior moved the winner far from its MLE, which is among `optima`.

    A loss of half a nat per parameter is a move of about a standard error in each.
    """
    best, mle = result.rows[0], next(cell for cell in optima if cell.spec == result.winner.spec)
    if not (loss := mle.log_likelihood - best["log_likelihood"]) > 1 + best["n_parameters"] / 2:
        return []
    return [
        f"The prior shapes this fit: its log-likelihood is {loss:,.1f} nats below EM's for the same model. That guards "
        "against overfitting on few rows. If clusters really are far narrower than the data, weaken it, as in "
        "prior=torchgmm.Prior(rate=1e-4)."
    ]


def _passed_over(result: RankedFits) -> list[str]:
    criterion, best = result.criterion.upper(), result.rows[0]
    fitted = [row for row in result.rows if row["status"] in _FITTED]
    better = [row for row in fitted if result.loss(row) < result.loss(best) - _CLOSE]
    if better and not any(note.startswith(PASSED_OVER) for note in result.notes):
        cells = "1 cell" if len(better) == 1 else f"{len(better)} cells"
        reason = f"with so few rows in a cluster, or on tied values, {criterion} rewards noise"
        if "+noise" in better[0]["model"]:
            reason = f"{criterion} does not count that the box of its noise was fitted to the rows"
        side = "higher" if result.criterion == "elbo" else "lower"
        return [f"{PASSED_OVER} {cells} with a {side} {criterion}, such as {_name(better[0])}: {reason}."]
    return []


def _floored(result: RankedFits) -> list[str]:
    if not (reason := result.winner.floor):
        return []
    return [f"The best fit is regularized, with a floor under its variances, because {reason}."]


def _shape_of_clusters(result: RankedFits) -> list[str]:
    """What the winner's suffixes mean, and how the best plain Gaussian mixture compares."""
    winner, notes = result.winner, []
    model, p = winner.spec.model, winner.parameters
    subject = "The clusters" if winner.spec.k > 1 else "The rows"
    if (logs := winner.transform) is not None:
        names = [column_label(logs.names, column) for column in logs.columns[logs.log_columns].tolist()]
        which = "" if len(names) == logs.d == result.transform.d else f" of {listed(names, 6)}"
        notes.append(
            f"{subject} are skewed: they are {'symmetric' if model.student else 'Gaussian'} on the log scale{which}."
        )
    if model.student and p is not None and p.dof is not None:
        tails = "heavy tails" if p.dof[0] < _LIGHT_TAILS else "tails close to a Gaussian's"
        notes.append(f"{subject} have {tails}: Student's t with {float(p.dof[0]):.3g} degrees of freedom.")
    if winner.background is not None:
        share = 100 * float(winner.background.share)
        notes.append(
            f"{'Under 0.1' if share < 0.1 else f'About {share:.2g}'}% of the rows are scattered noise. Each is "
            "labelled with its likeliest cluster, and best.noise_probability(x) tells them apart."
        )
    if isinstance(model, FactorModel):
        notes.append("The rows are one group with correlated columns, which a few parameters describe.")
    plain = [row for row in result.trusted_rows if notes and _is_plain(get_model(row["model"]))]
    if plain:
        gap = plain[0][result.criterion] - result.rows[0][result.criterion]
        notes.append(f"The best plain Gaussian mixture is {_name(plain[0])} ({result.criterion.upper()} {gap:+,.2f}).")
    return notes


def _is_plain(model: Model) -> bool:
    return not model.suffix and not isinstance(model, FactorModel)


def _unconfirmed(result: RankedFits) -> list[str]:
    winner = result.winner
    if winner.spec.k == 1 or winner.n_best_starts != 1 or winner.n_starts == 1:
        return []
    return [f"The best fit was reached only once in {winner.n_starts} starts, so another seed may find a better one."]


def _unused_clusters(result: RankedFits) -> list[str]:
    if not (unused := result.sizes.count(0)):
        return []
    return [f"No row has {unused} of the {len(result.sizes)} components as its likeliest. Try fewer components."]


def _approximation(result: RankedFits) -> list[str]:
    if result.method != "vi" or (shortfall := float(result.winner.guide["importance_gap"])) <= _POOR_SHORTFALL:
        return []
    return [
        f"The variational approximation is poor: importance sampling puts the log evidence at least {shortfall:.1f} "
        "nats above the ELBO, so credible intervals may be too narrow. Try fewer components or columns, or check with "
        "NUTS through best.posterior.to_pyro(x)."
    ]


def _regression(result: RankedFits) -> list[str]:
    if result.winner.regression and result.winner.spec.k == 1:
        return ["With one cluster, the covariates have nothing to predict."]
    if (odds := _coefficients(result)) is None or not len(open_ended := odds["covariate"][odds["se"] == math.inf]):
        return []
    return [
        f"The data set no limit to some odds for {listed(open_ended.unique().tolist())}, as when a level never occurs "
        "in a cluster, so those coefficients say only which way. Merge rare levels, or try fewer components."
    ]


def _runners_up(result: RankedFits) -> list[dict[str, Any]]:
    """Cells after the winner, without those that are the same fit under another name."""
    distinct: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in result.trusted_rows:
        distinct.setdefault((row["n_components"], row["n_parameters"], row["log_likelihood"]), row)
    return list(distinct.values())[1 : _RUNNERS_UP + 1]


def _edge_of_range(result: RankedFits) -> list[str]:
    best, ks = result.rows[0]["n_components"], {row["n_components"] for row in result.rows}
    if len(ks) == 1 or result.winner.classes is not None:
        return []  # under labels=, the classes set the least K, and larger ones without a new class leave the table
    if best == max(ks):
        return [f"K = {best} is at the edge of the range, the largest tried: more may fit better. Raise n_components."]
    if best == min(ks) > 1:
        return [
            f"K = {best} is at the edge of the range, the smallest tried: fewer may fit better. Lower n_components."
        ]
    return []


def _tiny_clusters(result: RankedFits) -> list[str]:
    notes = []
    for cluster, size in enumerate(result.sizes):
        if 0 < size <= min(_TINY, sum(result.sizes) / 20):
            rows = (as_tensor(result.labels) == cluster).nonzero()[:, 0].tolist()
            # Rows are not listed if other processes hold some of them, or if small weights make them many.
            if len(result.labels) < result.n_rows or len(rows) > _TINY:
                held = f"{amount(size)} {'row' if size == 1 else 'rows'}"
            else:
                held = f"{'row' if len(rows) == 1 else 'rows'} {', '.join(map(str, rows))} (counting from 0)"
            notes.append(f"Cluster {cluster} holds only {held}. Check for typing errors.")
    return notes


def remarks(result: RankedFits) -> list[str]:
    """Everything that the user should know, a sentence or two each."""
    best = result.rows[0]
    notes = _one_trait(result) + _shape_of_clusters(result) + _floored(result) + _edge_of_range(result)
    if close := [_name(row) for row in _runners_up(result) if result.loss(row) - result.loss(best) <= _CLOSE]:
        margin = "1 nat of ELBO" if result.criterion == "elbo" else f"2 {result.criterion.upper()}"
        notes.append(
            f"A close call: {' and '.join(close)} came within {margin} of the best, so the data hardly choose."
        )
    if result.winner.status == Status.MAX_ITER.text:
        notes.append("The best fit stopped at max_iter, and may not have converged. Raise max_iter.")
    notes += [f"Left out {column}: {reason.rstrip('.')}." for column, reason in result.left_out.items()]
    if refused := Counter(row["status"] for row in result.rows if row["status"] not in _FITTED):
        notes.append(f"{refused.total()} of {len(result.rows)} cells have no fit: {_counted(refused)}.")
    notes += _unconfirmed(result) + _passed_over(result) + _approximation(result) + _unused_clusters(result)
    return notes + _regression(result) + _tiny_clusters(result) + result.notes


def _column_types(result: RankedFits) -> list[str]:
    if not isinstance(transform := result.transform, TypedTransform):
        return []
    piles: dict[int, str] = {}
    for item in transform.items.piles:
        words = "censored" if item.side else "with a pile"
        piles[item.column] = f"{piles.get(item.column, '')} ({words} at {item.levels[0]:g})"
    names: dict[str, list[str]] = {kind: [] for kind in TYPES}
    for column, kind in transform.types.items():
        names[kind].append(column_label(transform.names, column) + piles.get(column, ""))
    return [f"{kind.capitalize()}: {listed(own, _MOST_COLUMNS)}" for kind, own in names.items() if own]


def _one_trait(result: RankedFits) -> list[str]:
    if result.winner.spec.model.name != TRAIT or len(result.rows) == 1:
        return []
    return [
        "The items measure a single scale, which fits better than any classes: those would only cut it into low, "
        'middle and high. best.trait_scores(x) places each row on it, and result["LCA"] has the best classes.'
    ]


def _lines(result: RankedFits) -> list[str]:
    best, criterion = result.rows[0], result.criterion
    figures = [f"{name.upper()} {best[name]:,.2f}" for name in dict.fromkeys([criterion, "bic", "icl"])]
    if criterion == "elbo":
        figures[0] += f" ± {best['elbo_se']:.2f}"
    transform = result.transform
    columns = f"{transform.d} {'column' if transform.d == 1 else 'columns'}"
    if transform.projection is not None:
        columns = f"{transform.d} principal components of {len(transform.columns)} columns"
    if isinstance(transform, TypedTransform):
        columns = f"{len(transform.types)} {'column' if len(transform.types) == 1 else 'columns'}"
        if transform.projection is not None:
            columns += f", the continuous ones as {transform.continuous.d} principal components"
    lines = [
        f"Best by {criterion.upper()}: {_name(best)} ({result.winner.spec.model.describe()})",
        f"Fitted by {result.method.upper()} to {amount(result.n, ',')} rows and {columns}"
        + (", standardised" if transform.standardized else ""),
        f"Log-likelihood {best['log_likelihood']:,.2f}, {best['n_parameters']:,} parameters, {', '.join(figures)} "
        + ("(a higher ELBO is better)" if criterion == "elbo" else "(lower is better)"),
        f"Cluster sizes: {', '.join(map(amount, result.sizes))}",
    ]
    lines += _column_types(result)
    if (classes := result.winner.classes) is not None:
        lines.append(f"Classes: {', '.join(map(str, classes))}")
    if regression := result.winner.regression:
        lines.append(f"Covariates: {listed(regression.design.names, _MOST_COLUMNS)}")
    if runners := [f"{_name(row)} ({row[criterion] - best[criterion]:+,.2f})" for row in _runners_up(result)]:
        lines.append(f"Runners-up: {', '.join(runners)}")
    return lines


def _coefficients(result: RankedFits) -> Any:
    winner = result.winner
    return winner.regression.reordered(winner.order()).table() if winner.regression and winner.spec.k > 1 else None


def as_text(result: RankedFits) -> str:
    lines = [*_lines(result), *(f"- {note}" for note in remarks(result))]
    if (odds := _coefficients(result)) is not None:
        lines += ["", _ODDS, odds.to_string(index=False, float_format="{:.4g}".format)]
    return "\n".join(lines)


def as_html(result: RankedFits) -> str:
    headline, *lines = map(escape, _lines(result))
    notes = "".join(f"<li>{escape(note)}</li>" for note in remarks(result))
    table = result.table.head(5).to_html(index=False, float_format="{:,.2f}".format)
    if (odds := _coefficients(result)) is not None:
        table += f"<p>{_ODDS}</p>{odds.to_html(index=False, float_format='{:.4g}'.format)}"
    return f"<div><p><strong>{headline}</strong><br>{'<br>'.join(lines)}</p><ul>{notes}</ul>{table}</div>"
