"""`compare`: the same rows fitted by several methods, side by side."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchgmm import request
from torchgmm.assess.external import ari, mismatch
from torchgmm.bayes.checks import check_method
from torchgmm.bayes.prior import checked_prior
from torchgmm.data.arrays import as_rows, as_tensor, like_input
from torchgmm.data.frames import as_pandas
from torchgmm.data.labels import label_codes
from torchgmm.data.streams import is_stream
from torchgmm.data.weights import WeightSums
from torchgmm.nn import GaussianMixture
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.result import NoFit, Result
from torchgmm.selection import fit_select

if TYPE_CHECKING:
    import pandas as pd

_FOLDS = 5
_ENOUGH_ROWS = 5000  # once this many have been held out, the other folds are skipped
_BAYESIAN = ("map", "vi")
_INPUT_OPTIONS = ("sample_weight", "weight_type", "missing", "column_types", "device", "process_group")
_COLUMNS = ("method", "model", "n_components", "log_likelihood", "bic", "elbo", "held_out", "agreement")


@dataclass(eq=False, repr=False)
class Comparison:
    """Several methods' fits to the same rows.

    Attributes:
        table: A row for each method, with its `model`, `n_components`, `log_likelihood`, `bic` and `elbo`; `held_out`,
            the mean log density of rows that the fit has not seen; `agreement`, the adjusted Rand index with the first
            method's clusters; and the `seconds` that `fit_select` took. A method that has no fit has a row of NaN.
        results: What `fit_select` returned for each method that has a fit.
        notes: How to read the table, and why any figure is missing.
    """

    table: "pd.DataFrame"
    results: dict[str, Result]
    notes: list[str]

    def __repr__(self) -> str:
        formats = {name: "{:.3f}".format for name in ("held_out", "agreement", "ari")}
        table = self.table.to_string(index=False, na_rep="-", float_format="{:,.2f}".format, formatters=formats)
        return "\n".join([table, *(f"- {note}" for note in self.notes)])


def compare(
    x: Any, methods: Iterable[str] = ("em", "map", "vi"), *, labels: Any = None, held_out: Any = None, **options: Any
) -> Comparison:
    """Run `fit_select(x, **options)` with each of several methods, and tabulate their choices.

    Args:
        x: Rows (n, d), in any form that `fit_select` takes.
        methods: Some of "em", "cem", "map" and "vi". The last two need Pyro.
        labels: Known classes (n,), for the further columns `ari` and `mismatch`. No fit sees them.
        held_out: Rows to score. Without them, each method's chosen model and K are cross-validated in five folds.
        options: Those of `fit_select`. `prior` goes to "map" and "vi" alone, and `criterion="elbo"` to "vi".

    Returns:
        A `Comparison`, with a row for each method in `table`, and each method's `Result` in `results`.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> comparison = torchgmm.compare(x, ("em", "cem"), labels=species, n_components=3, models="EEE")
        >>> comparison.table.mismatch.tolist()
        [2.0, 2.0]
    """
    import pandas as pd

    plans = _options_by_method(methods, options)
    in_memory = not is_stream(x)
    if labels is not None and in_memory:
        label_codes(labels, len(x))
    weight = options.get("sample_weight") if in_memory else None
    weighting = {"sample_weight": weight, "weight_type": options.get("weight_type", "auto")}
    can_split = in_memory and options.get("process_group") is None
    scored = None if held_out is None else _rows_with_values(x, held_out, options)
    outcomes = _fit_each(x, plans)
    results = {method: found for method, (found, _) in outcomes.items() if isinstance(found, Result)}
    if not results:
        raise NoFit(str(next(iter(outcomes.values()))[0]))
    first = next(iter(results))
    rows: list[dict[str, Any]] = []
    notes = _legend(first, held_out is not None, can_split)
    for method, (result, seconds) in outcomes.items():
        rows.append(row := {"method": method, "seconds": seconds})
        if isinstance(result, NoFit):
            notes.append(f"{method}: {result}")
            continue
        row |= result.rows[0] | {"agreement": ari(result.labels, results[first].labels, **weighting)}
        if labels is not None:
            row["ari"] = ari(result.labels, labels, **weighting)
            row["mismatch"] = mismatch(result.labels, labels, sample_weight=weight)
        if held_out is not None:
            row["held_out"] = float(_log_density(result.best, held_out)[scored].mean())
        elif can_split:
            try:
                row["held_out"] = _cross_validated(x, result, plans[method])
            except ValueError as error:
                notes.append(f"{method} has no held_out figure, since a fold could not be refitted. {error}")
        if row.get("held_out") == -math.inf:
            notes.append(f"{method} gives a held-out row no density: it is at or below zero where a log is taken.")
    table = pd.DataFrame(rows, columns=[*_COLUMNS, *(() if labels is None else ("ari", "mismatch")), "seconds"])
    return Comparison(table.astype({"n_components": int if len(results) == len(rows) else "Int64"}), results, notes)


def _rows_with_values(x: Any, held_out: Any, options: dict[str, Any]) -> np.ndarray:
    """Which held-out rows count. A quick spherical fit scores them, so that bad rows are refused at once."""
    own = {name: options[name] for name in _INPUT_OPTIONS if name in options}
    quick = partial(fit_select, x, 1, init="kmeans++", progress=False, **own)
    try:
        gaussian = quick(models="EII").best
    except ValueError:  # every column may be discrete; any other fault is raised again
        gaussian = quick(models="auto").best
    try:
        scored = np.nan_to_num(_log_density(gaussian, held_out), neginf=0) != 0  # not rows with nothing observed
    except ValueError as error:
        raise ValueError(f"held_out cannot be scored: {error}") from None
    if not scored.any():
        raise ValueError("held_out has no row with values. Pass some rows like those of x, or leave it out.")
    return scored


def _fit_each(x: Any, plans: dict[str, dict[str, Any]]) -> dict[str, tuple[Result | NoFit, float]]:
    """Each method's result and seconds. VI and MAP go first: they accept fewer options, so an error comes early."""
    order = sorted(plans, key=request.METHODS.index, reverse=True)
    # A first fit loads libraries, which no method should be timed for.
    fit_select(np.arange(8.0) ** 2, 2, "E", order[0], max_iter=1, device="cpu", progress=False)
    outcomes: dict[str, tuple[Result | NoFit, float]] = {}
    for method in order:
        started = time.perf_counter()
        try:
            outcomes[method] = fit_select(x, method=method, **plans[method]), time.perf_counter() - started
        except NoFit as error:
            outcomes[method] = error, time.perf_counter() - started
    return {method: outcomes[method] for method in plans}


def _options_by_method(methods: Iterable[str], options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each method's options, checked before the first fit."""
    names = [
        request.one_of("method", name, request.METHODS) for name in ([methods] if isinstance(methods, str) else methods)
    ]
    if not names or len(set(names)) < len(names) or "method" in options:
        raise ValueError('Name each method to compare once, as in methods=("em", "vi"), and leave method= out.')
    plans = {name: dict(options) for name in names}
    for name, own in plans.items():
        if name in _BAYESIAN:
            check_method(name, checked_prior(own.get("prior")))
        elif set(names) & set(_BAYESIAN):
            own.pop("prior", None)
        if name != "vi" and "vi" in names and str(own.get("criterion")).lower() == "elbo":
            del own["criterion"]
    return plans


def _legend(first: str, given: bool, can_split: bool) -> list[str]:
    held_out = "held_out is the mean log density of " + (
        "the held-out rows (higher is better)."
        if given
        else "unseen rows, with the chosen model and K refitted on four fifths of the data (higher is better)."
    )
    return [
        "Lower is better for bic, and higher for elbo; the two cannot be compared with each other.",
        held_out if given or can_split else "A stream or a shard cannot be split. For held_out, pass held_out= rows.",
        f"agreement is the adjusted Rand index with the clusters of {first}.",
    ]


def _log_density(mixture: GaussianMixture, rows: Any) -> np.ndarray:
    with torch.no_grad():
        scores = mixture.log_prob(rows) if mixture.posterior is None else mixture.posterior.log_predictive(rows)
    return as_tensor(scores).cpu().double().numpy(force=True)


def _some(table: Any, chosen: np.ndarray) -> Any:
    if isinstance(table, torch.Tensor):
        return table[torch.as_tensor(chosen, device=table.device)]
    return table[chosen] if hasattr(table, "shape") else np.asarray(table)[chosen]


def _cross_validated(x: Any, result: Result, options: dict[str, Any]) -> float:
    """The mean held-out log density. Each fold searches afresh: the full fit has seen its held-out rows."""
    best, rows = result.best, as_rows(result.transform.encoded(x), result.transform.names)
    rows, mixed = result.transform.to(rows.device).select(rows), isinstance(best, MixedTypeMixture)
    given = options.get("sample_weight")
    weight = np.ones(len(rows)) if given is None else as_rows(given)[:, 0].double().numpy(force=True)
    weight = weight * (~rows.isnan().all(1)).numpy(force=True)
    fixed: dict[str, Any] = {
        "n_components": best.n_components,
        "models": best.model,
        "progress": False,
        "init": init if isinstance(init := options.get("init", "search"), str) else "search",
    }
    # Items keep the types and piles that they have on all rows. Otherwise any codes are NaN by now.
    fixed |= {"column_types": best.transform, "missing": best.transform.missing} if mixed else {"missing": ()}
    table = as_pandas(x) if mixed else like_input(rows, x)
    if given is not None:  # a fold of fractional weights might hold only whole ones
        fixed["weight_type"] = WeightSums.of(torch.from_numpy(weight)).type(result.weight_type)
    if not best.fit_spec.dims:
        options = {name: value for name, value in options.items() if name != "dims"}
    folds = np.random.default_rng(options.get("seed", 0)).permutation(len(rows)) % _FOLDS
    total = n = 0.0
    for fold in range(min(_FOLDS, len(rows), math.ceil(_ENOUGH_ROWS * _FOLDS / len(rows)))):
        out = folds == fold
        own: dict[str, Any] = options | fixed | {"sample_weight": None if given is None else weight[~out]}
        refitted = fit_select(_some(table, ~out), method=result.method, **own)
        if len(refitted.best.columns) < len(best.columns):
            raise ValueError("Without that fold, a column is constant, two-valued or a combination of others.")
        scores = np.where(weight[out] > 0, _log_density(refitted.best, _some(table, out)), 0.0)
        total, n = total + weight[out] @ scores, n + weight[out].sum()
    return float(total / n)
