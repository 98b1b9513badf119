"""`fit_many`: read the data sets, fit them in batches, and leave to `fit_select` those that need its whole search."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchgmm.core.models import FACTOR_MODELS, FAMILIES, ModelSpec
from torchgmm.data.arrays import like_input
from torchgmm.families.base import Family
from torchgmm.families.discrete.models import TRAIT
from torchgmm.many.family import OverDataSets
from torchgmm.many.found import Found
from torchgmm.many.reading import Batch, Call, read
from torchgmm.many.result import Fitted, ManyResults
from torchgmm.many.variants import fit_batch
from torchgmm.progress import progress_bar
from torchgmm.result import Result
from torchgmm.search.config import NEAR_THE_EDGE
from torchgmm.search.items import fit_table_grid, fit_table_variants
from torchgmm.search.options import Options
from torchgmm.selection import fit_select

_MOST_CANCELLATION = 1e7  # that the features route bears; tighter and farther clusters need the other routes


def _needs_more_cells(batch: Batch, plain: Found, best: np.ndarray, ks: np.ndarray) -> np.ndarray:
    """(B,) where `fit_select` would go on to a larger K or to factor models, given the winners' scores and K."""
    plan, d, more = batch.call.plan, batch.like.d, np.zeros(len(best), bool)
    if d != batch.like.transform.continuous.d or plain.ks[0] == plain.ks[-1]:
        return more
    if plan.ks is None and set(plan.models or ()) != set(FAMILIES["all"]):
        more |= plain.ks[plain.scores.argmax(1)] >= NEAR_THE_EDGE
    full = [s for s, spec in enumerate(plain.specs) if spec.k == 1 and spec.model.kind == "full"]
    if plan.models is None and full:
        saved = plain.specs[full[0]].n_parameters(d) - min(ModelSpec(own, 1).n_parameters(d) for own in FACTOR_MODELS)
        price = 1.0 if plan.options.criterion == "aic" else np.log(plain.n) / 2
        more |= (ks > 1) & (plain.scores[:, full[0]] + saved * price > best)
    return more


@torch.inference_mode()
def _fit(batch: Batch, options: Options, rows: list[pd.DataFrame], labels: dict[int, Any]) -> Fitted:
    """Adds the winners' `rows` and `labels`."""
    call, places, count = batch.call, np.array(batch.places), len(batch.places)
    specs = [spec for spec in batch.specs if spec.model.name != TRAIT]
    fitted = [(own, sets.whole) for own, sets in fit_batch(batch, specs, options)] if specs else []
    if not fitted:
        return Fitted(places, [], np.full(count, -1), {})
    found = [own for own, _ in fitted]
    scores = np.array([own.best() for own in found])
    best, winners, ks = scores.max(0), scores.argmax(0), np.zeros(count, int)
    winners[~np.isfinite(best)] = -1
    for suffix in {spec.model.suffix for spec in specs}:
        shown = [own.shown.any(1) for own in found if own.specs[0].model.suffix == suffix]
        winners[~np.any([np.zeros(count, bool), *shown], 0)] = -1
    for number, (own, sets) in enumerate(fitted):
        if len(won := np.flatnonzero(winners == number)):
            ks[won] = (fits := own.leaders(won)).layout.sizes
            winners[won[~(OverDataSets(own.family, sets).cancellation(fits) < _MOST_CANCELLATION)]] = -1
    winners[_needs_more_cells(batch, found[0], best, ks)] = -1

    others = {}
    if traits := [spec for spec in batch.specs if spec not in specs]:
        for b in np.flatnonzero(winners >= 0).tolist():
            source = call.source(batch.places[b])
            [trait] = fit_table_variants(
                source, traits, options, lambda x, own, how: fit_table_grid(x, own, "search", how)
            )
            others[b], winners[b] = [trait], -1 if options.score(source, trait) > best[b] else winners[b]

    x = call.tables.table(batch.places[0])
    for number, (own, sets) in enumerate(fitted):
        if len(won := np.flatnonzero(winners == number)):
            rows.append(pd.DataFrame(own.rows(fits := own.leaders(won)), places[won]))
            for some, clusters in own.labels(sets, fits):
                with torch.inference_mode(False):
                    pairs = zip(some, like_input(clusters.clone(), x), strict=True)
                    labels |= {int(places[b]): row[: sets.lengths[b]] for b, row in pairs}
    return Fitted(places, found, winners, others)


def _alone(call: Call, place: int) -> Result | str:
    options: dict[str, Any] = call.given | call.tables.options(place) | {"progress": False}
    try:
        return fit_select(call.tables.table(place), **options)
    except ValueError as error:
        return str(error)


def fit_many(
    x: Any,
    n_components: int | Iterable[int] | None = None,
    models: str | Iterable[str] | Family = "auto",
    groups: Any = None,
    **options: Any,
) -> ManyResults:
    """Fit independent data sets in one batch, and choose a model and a number of components for each.

    Args:
        x: A tensor or array (B, n, d), or (B, n) for one column each; a list or dict of tables of any lengths; or one
            table, with `groups`. NaN is a missing cell.
        n_components: As in `fit_select`.
        models: As in `fit_select`.
        groups: The data set of each row of one table, or the name of the column of x that has them.
        **options: Any others of `fit_select`. Those with a value for each row, such as `sample_weight` or labels as
            `init`, are laid out as the rows of x are. docs/many.md lists the ones that rule out a batch.

    Returns:
        Each data set's winner in `table` and its rows' clusters in `labels`; indexing gives its whole `Result`. A data
        set that cannot be fitted gets a `status` that says why. If none can, the first one's error is raised.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> many = torchgmm.fit_many(x, range(1, 4), "VVV", groups=species // 2)
        >>> many.table[["model", "n_components"]]
          model  n_components
        0   VVV             2
        1   VVV             1
        >>> many[0].sizes, many.labels[1].shape
        ([50, 50], (50,))
    """
    call = Call(x, groups, {"n_components": n_components, "models": models} | options)
    batches, left = read(call)
    rows: list[pd.DataFrame] = []
    labels: dict[int, Any] = {}
    alone: dict[int, Result | str] = {}
    with progress_bar(call.options["progress"]) as tick:
        fitted = [_fit(batch, replace(call.plan.options, tick=tick), rows, labels) for batch in batches]
        for batch in fitted:
            for b in np.flatnonzero(batch.winners < 0).tolist():
                if b in batch.others:
                    alone[int(batch.places[b])] = batch.result(call, b)
                else:
                    left.append(int(batch.places[b]))
        for done, place in enumerate(left):
            if tick is not None:
                tick(len(left) - done)
            alone[place] = _alone(call, place)
    if not rows and all(isinstance(own, str) for own in alone.values()):
        raise ValueError(f"No data set can be fitted. Of the first: {alone[0]}")
    return ManyResults(call, [batch for batch in fitted if (batch.winners >= 0).any()], alone, rows, labels)
