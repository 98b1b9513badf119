"""--outcomes and --predictors: columns that are not fitted, and are related to the clusters afterwards."""

from collections.abc import Callable
from typing import Any

import pandas as pd

import torchgmm
from torchgmm.io.tables import Table
from torchgmm.io.tables.numbers import MISSING
from torchgmm.io.tables.roles import find_columns

from .inputs import read_data
from .options import COLUMNS, VARIABLES, Settings, flag, given

_TITLES = {
    "outcomes": "Means and shares by cluster, corrected for misclassification (BCH):",
    "predictors": "Odds of each cluster against cluster 0, corrected for misclassification:",
}


def read(settings: Settings) -> tuple[Table, dict[str, pd.DataFrame]]:
    """The table to fit, and the columns of each of the two options that was given."""
    if not (wanted := {option: names for option, names in given(settings, VARIABLES).items() if names}):
        return read_data(settings), {}
    if settings.get("refits", 2) < 2:
        raise ValueError(
            f"{flag(next(iter(wanted)))} takes its standard errors from refits. Raise --refits, or drop it."
        )
    names = [name for own in wanted.values() for name in own]
    table = read_data(settings | {"exclude": [*settings.get("exclude", ()), *names]})
    # Excluded columns are kept as they were written. A second reading tells the numbers from the categories.
    roles = [column.name for column in (table.labels, table.weights) if column is not None]
    present = [*table.features, *table.left_out, *roles]
    found = {option: find_columns(own, present) for option, own in wanted.items()}
    kept = {table.features.columns[0], *(name for own in found.values() for name in own)}
    whole = {key: value for key, value in settings.items() if key not in COLUMNS}
    first = table.features.iloc[:, 0]
    first_type = "continuous" if first.dtype.kind in "iuf" else {first.name: "nominal"}
    again = read_data(whole | {"exclude": [name for name in present if name not in kept], "column_types": first_type})
    blank = MISSING | {code.lower() for code in settings.get("missing", ()) if isinstance(code, str)}
    words = again.ids.reindex(columns=[name for name in kept if name not in again.features]).astype("string")
    words = words.apply(lambda column: column.str.strip().mask(column.str.strip().str.lower().isin(blank)))
    columns = pd.concat([again.features, words], axis=1)
    return table, {option: columns[own] for option, own in found.items()}


def relate(result: Any, table: Table, others: dict[str, pd.DataFrame], settings: Settings) -> dict[str, pd.DataFrame]:
    calls: dict[str, Callable[..., Any]]
    calls = {"outcomes": torchgmm.metrics.class_means, "predictors": torchgmm.metrics.class_predictors}
    options: dict[str, Any] = {"sample_weight": table.weights, "seed": settings.get("seed", 0)}
    if "refits" in settings:
        options["n_refits"] = settings["refits"]
    return {name: calls[name](result, table.features, columns, **options) for name, columns in others.items()}


def show(related: dict[str, pd.DataFrame]) -> list[str]:
    shown = {name: frame.fillna({"level": ""}) for name, frame in related.items()}
    return [
        f"{_TITLES[name]}\n{own.to_string(index=False, float_format='{:.4g}'.format)}" for name, own in shown.items()
    ]
