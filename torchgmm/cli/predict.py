"""`torchgmm predict`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchgmm.data.arrays import listed
from torchgmm.data.frames import is_numbering
from torchgmm.data.items import UNSEEN
from torchgmm.io.tables.roles import NoColumnError
from torchgmm.io.tables.table import refuse_codes
from torchgmm.nn.covariates import regression_of
from torchgmm.nn.mixed import MixedTypeMixture

from .assignments import assignments
from .inputs import describe, load_mixture, model_path, read_data
from .options import Settings
from .output import check_targets, say, write_csv, write_files


def _types(mixture: Any, columns: list[str] | None) -> str | dict[str, str]:
    """Which of the file's `columns` to read as text: those whose levels are no numbers."""
    if not isinstance(mixture, MixedTypeMixture) or columns is None:
        return "continuous"
    transform = mixture.transform
    words = {transform.key(item.column) for item in transform.items.listed if isinstance(item.levels[0], str | bool)}
    pairs = zip(columns, mixture.columns, strict=False)
    return {name: "nominal" if key in words else "continuous" for name, key in pairs}


def _unseen_levels(mixture: Any, x: Any) -> list[str]:
    if not isinstance(mixture, MixedTypeMixture):
        return []
    transform = mixture.transform
    counts = sum((transform.codes(rows) == UNSEEN).sum(0).cpu().numpy() for rows in mixture.blocks(x))
    found = [
        f"{n:,} in {transform.key(item.column)!r}"
        for item, n in zip(transform.items.listed, np.ravel(counts), strict=True)
        if n
    ]
    return [f"Cells with a level that the model never saw, which say nothing of the cluster: {listed(found)}."] * bool(
        found
    )


def _covariates(mixture: Any, settings: Settings) -> pd.DataFrame | None:
    """The model's, from the file's columns of their names, or from those that --covariates lists."""
    if not (names := settings.get("covariates", mixture.covariates)):
        return None
    if len(names) != len(mixture.covariates):
        raise ValueError(
            f"--covariates names {len(names)}, and the model has {listed(mixture.covariates) or 'none'}. "
            "List the file's column for each of the model's, or leave the flag out."
        )
    kinds = ["nominal" if own.levels else "continuous" for own in regression_of(mixture).design.variables]
    try:
        found = read_data(settings | {"columns": names, "column_types": dict(zip(names, kinds, strict=True))}).features
    except NoColumnError as error:
        raise ValueError(f"{error} List the covariates with --covariates, or do without: --covariates ''.") from error
    return found.set_axis(mixture.covariates, axis=1)


def run(settings: Settings) -> None:
    out = Path(settings["out"]) if "out" in settings else None
    check_targets([out] if out else [], settings | {"model": model_path(settings["model"])})
    mixture = load_mixture(settings["model"])
    names = None if is_numbering(mixture.transform.names) else mixture.transform.names
    declared = "missing" in settings
    if codes := mixture.transform.missing:
        settings = settings | {"missing": [*settings.get("missing", ()), *codes]}
    if (covariates := _covariates(mixture, settings)) is not None:
        settings = settings | {"exclude": settings.get("covariates", mixture.covariates)}
    # A model fitted on a bare array has no names, and takes the file's features in their order.
    try:
        settings = settings if names is None else {"columns": list(map(str, mixture.columns))} | settings
        table = read_data(settings | {"column_types": _types(mixture, settings.get("columns"))})
    except NoColumnError as error:
        raise ValueError(f"{error} Where names differ, list them in the model's order with --columns.") from error
    if codes and not declared:  # the model's codes say nothing of others in this file
        refuse_codes(
            {name: column.to_numpy() for name, column in table.features.select_dtypes("number").items()}, table.rows
        )
    needed = range(mixture.n_features) if names is None else mixture.columns
    if table.features.shape[1] != len(needed):
        raise ValueError(
            f"The model takes {len(needed)} columns, and {settings['data']} gives {table.features.shape[1]}. "
            "List the file's columns in the model's order with --columns."
        )
    x = table.features.set_axis(needed, axis=1)
    if names is not None:
        x = x.reindex(columns=names, fill_value=0.0)  # columns that the fit left out need not be in the file
    table.notes += _unseen_levels(mixture, x)
    frame = assignments(mixture, x, table, covariates)
    say(describe(table, settings["data"]), sys.stderr)
    if out:
        write_files({out: partial(write_csv, frame)})
        say(f"Wrote {out}", sys.stderr)
    else:
        write_csv(frame, sys.stdout.buffer)
