"""`torchgmm fit --by COLUMN`: a fit of its own for each group of rows."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import torchgmm
from torchgmm.io.tables import Table
from torchgmm.io.tables.roles import find_columns

from . import variables
from .inputs import describe, fit_options
from .options import JSON, REPORT, Settings, flag, with_flags
from .output import Writers, check_targets, print_json, say, write_csv, write_files
from .scores import Scorer

_SHOWN = 40  # groups


def _groups(table: Table, by: str) -> pd.Series:
    """As they are written, but whole numbers sort as numbers."""
    column = table.ids[find_columns(by, list(table.ids))[0]].astype("string").str.strip().fillna("")
    if (column == "").any():
        row = table.rows[(column == "").to_numpy(bool).argmax()]
        raise ValueError(f"{column.name} is empty in row {row}, and --by needs a group for every row. Fill it in.")
    with suppress(ValueError, OverflowError):
        if (column.astype("int64").astype("string") == column).all():
            return column.astype("int64")
    return column


def _mismatch(scorer: Scorer, clusters: np.ndarray, rows: np.ndarray) -> float:
    """Within one group's `rows`; NaN if it has no fit or no label."""
    labels, weights = scorer.labels.iloc[rows], None if scorer.weights is None else scorer.weights.iloc[rows]
    if clusters[rows[0]] < 0 or labels.isna().all():
        return np.nan
    return Scorer(labels, weights, scorer.matching)(clusters[rows])


def run(settings: Settings) -> None:
    for name in ("outcomes", "predictors", *REPORT):
        if settings.get(name) and name not in ("out", "matching", *JSON):
            raise ValueError(f"{flag(name)} is about one fit, and --by makes many. Drop one of them.")
    table, others = variables.read(settings | {"exclude": [*settings.get("exclude", ()), settings["by"]]})
    groups, folder = _groups(table, settings["by"]), Path(settings.get("out", ""))
    models = [f"model-{number}.safetensors" for number in range(groups.nunique())]
    files = ["table.csv", "assignments.csv"]
    check_targets([folder / name for name in files + models] if "out" in settings else [], settings)
    scorer = Scorer.of(table, settings)
    many = torchgmm.fit_many(table.features, groups=groups, **others, **fit_options(settings, table))
    clusters = np.empty(len(groups), int)
    clusters[groups.argsort(kind="stable")] = np.concatenate([*many.labels])

    table.left_out.pop(str(groups.name), None)
    winners, fitted = many.table.assign(status=many.table.status.map(with_flags)), many.table.model.notna()
    if scorer and not settings.get("use_labels"):
        members = groups.groupby(groups).indices
        winners["mismatch"] = [_mismatch(scorer, clusters, members[name]) for name in winners.index]
    shown = (
        winners[fitted].drop(columns=["icl", "aic", "n_iter"]).to_string(float_format="{:,.2f}".format, max_rows=_SHOWN)
    )
    text = [describe(table, settings["data"]), shown]
    text += [f"{name} has no fit. {status}" for name, status in winners.status[~fitted].head(_SHOWN).items()]
    if "out" in settings:
        found = {"cluster": pd.Series(clusters, groups.index, "Int64").mask(clusters < 0), "file_row": table.rows}
        carried = pd.concat([table.ids, table.labels], axis=1).rename(columns={n: f"{n} (input)" for n in found})
        winners["file"] = pd.Series(models, winners.index).where(fitted)
        frames = winners.reset_index(allow_duplicates=True), carried.assign(**found)
        writers: Writers = {folder / name: partial(write_csv, own) for name, own in zip(files, frames, strict=True)}
        write_files(writers | {folder / file: many[name].save for name, file in winners.file.dropna().items()})
        text.append(f"Wrote {', '.join(files)} and each group's model in {settings['out']}")
    if settings.get("json"):
        print_json({"n_rows": len(groups), "by": groups.name, "table": winners.rename_axis("group").reset_index()})
    else:
        say("\n\n".join(text))
