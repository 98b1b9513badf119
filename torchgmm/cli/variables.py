"""--covariates, --outcomes and --predictors: columns that are not clustered, but are related to the clusters."""

from collections.abc import Callable
from typing import Any

import pandas as pd

import torchgmm
from torchgmm.io.tables import Table
from torchgmm.io.tables.numbers import MISSING
from torchgmm.io.tables.roles import find_columns, loose

from .inputs import read_data
from .options import COLUMNS, VARIABLES, Settings, flag, given

_TITLES = {
    "outcomes": "Means and shares by cluster, corrected for misclassification (BCH):",
    "predictors": "Odds of each cluster against cluster 0, corrected for misclassification:",
}


def read(settings: Settings) -> tuple[Table, dict[str, pd.DataFrame]]:
    """The table to fit, and the columns of each of the three options that was given."""
    if not (wanted := {option: names for option, names in given(settings, VARIABLES).items() if names}):
        return read_data(settings), {}
    if settings.get("refits", 2) < 2 and (refitted := [option for option in wanted if option in _TITLES]):
        raise ValueError(f"{flag(refitted[0])} takes its standard errors from refits. Raise --refits, or drop it.")
    if "covariates" in wanted and "predictors" in wanted:
        raise ValueError("--covariates and --predictors are two ways to predict the clusters. List the columns in one.")
    names, declared = [name for own in wanted.values() for name in own], {}
    if isinstance(types := settings.get("column_types"), dict):
        declared = {name: kind for name, kind in types.items() if loose(name) in map(loose, names)}
        settings = settings | {"column_types": {name: types[name] for name in types if name not in declared} or None}
    table = read_data(settings | {"exclude": [*settings.get("exclude", ()), *names]})
    # Excluded columns are kept as they were written. A second reading tells the numbers from the categories.
    roles = [column.name for column in (table.labels, table.weights) if column is not None]
    present = [*table.features, *table.left_out, *roles]
    found = {option: find_columns(own, present) for option, own in wanted.items()}
    table.left_out |= dict.fromkeys(found.get("covariates", ()), "a covariate")
    kept = {table.features.columns[0], *(name for own in found.values() for name in own)}
    whole = {key: value for key, value in settings.items() if key not in COLUMNS}
    first = table.features.iloc[:, 0]
    kind, declared = (
        "continuous" if first.dtype.kind in "iuf" else "nominal",
        {find_columns(name, present)[0]: own for name, own in declared.items()},
    )
    types = kind if kind == "continuous" and not declared else {first.name: kind} | declared
    again = read_data(whole | {"exclude": [name for name in present if name not in kept], "column_types": types})
    blank = MISSING | {code.lower() for code in settings.get("missing", ()) if isinstance(code, str)}
    words = again.ids.reindex(columns=[name for name in kept if name not in again.features]).astype("string")
    words = words.apply(lambda column: column.str.strip().mask(column.str.strip().str.lower().isin(blank)))
    categories = {name: "category" for name, own in declared.items() if own != "continuous"}
    columns = pd.concat([again.features.astype(categories), words], axis=1)
    return table, {option: columns[own] for option, own in found.items()}


def relate(result: Any, table: Table, others: dict[str, pd.DataFrame], settings: Settings) -> dict[str, pd.DataFrame]:
    calls: dict[str, Callable[..., Any]]
    calls = {"outcomes": torchgmm.metrics.class_means, "predictors": torchgmm.metrics.class_predictors}
    options: dict[str, Any] = {"sample_weight": table.weights, "seed": settings.get("seed", 0)}
    options["missing"] = ()  # the reader has settled which values are codes
    if "refits" in settings:
        options["n_refits"] = settings["refits"]
    if "covariates" in others:
        options["covariates"] = others["covariates"]
    return {name: calls[name](result, table.features, others[name], **options) for name in calls if name in others}


def show(related: dict[str, pd.DataFrame]) -> list[str]:
    shown = {name: frame.fillna({"level": ""}) for name, frame in related.items()}
    return [
        f"{_TITLES[name]}\n{own.to_string(index=False, float_format='{:.4g}'.format)}" for name, own in shown.items()
    ]
