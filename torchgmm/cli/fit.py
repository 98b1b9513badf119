"""`torchgmm fit`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import torchgmm
from torchgmm.io.tables import Table
from torchgmm.summary import amount, remarks

from . import by, variables
from .assignments import assignments
from .inputs import MODEL_FILE, describe, fit_options
from .options import Settings, with_flags
from .output import check_targets, print_json, say, write_csv, write_files
from .scores import Scorer, by_model, show_by_model

_FILES = (MODEL_FILE, "assignments.csv", "table.csv", "report.html")


def run(settings: Settings) -> None:
    if "by" in settings:
        return by.run(settings)
    table, others = variables.read(settings)
    fit_and_show(table, settings["data"], settings, others)


def fit_and_show(table: Table, source: str, settings: Settings, others: dict[str, pd.DataFrame]) -> None:
    """`others` has the columns of --covariates, --outcomes and --predictors, under those names."""
    covariates = others.get("covariates")
    files = [*_FILES, *(f"{'coefficients' if name == 'covariates' else name}.csv" for name in others)]
    paths = [Path(settings["out"], name) for name in files] if "out" in settings else []
    check_targets(paths, settings)
    if covariates is not None and settings.get("merge"):
        raise ValueError("--merge joins components, whose odds --covariates are about. Drop one of them.")
    scorer = Scorer.of(table, settings)
    result = torchgmm.fit_select(table.features, covariates=covariates, **fit_options(settings, table))

    text = [describe(table, source), with_flags(result.summary())]
    content = {
        "n_rows": len(table.features),
        "columns": result.best.columns,
        "left_out": table.left_out | result.left_out,
        "notes": [*table.notes, *map(with_flags, remarks(result))],
        "best": result.rows[0],
        "table": result.table,
    }
    if scorer:
        content["by_model"] = by_model(result, table, scorer, covariates)
        text.append(show_by_model(content["by_model"], scorer))
    if (lrt := settings.get("lrt", False)) or settings.get("fit_table"):
        test = {"lrt": bool(lrt), "seed": settings.get("seed", 0)} | (
            {} if isinstance(lrt, bool) else {"n_replicates": lrt}
        )
        content["fit_table"] = by_k = torchgmm.metrics.fit_table(
            result, table.features, sample_weight=table.weights, covariates=covariates, **test
        )
        text.append(f"{result.best.model} for each K:\n{_show_fits(by_k)}")
    related = variables.relate(result, table, others, settings)
    text += variables.show(related)
    if covariates is not None:  # the summary has shown them
        related = {"coefficients": result.best.coefficients} | related
    content |= related
    merged = None
    if settings.get("merge"):
        merged, content["merge"] = _merge(result, table, settings["merge"], scorer)
        text.append(_show_merge(content["merge"], result.best.n_components))

    if paths:
        writers: tuple[Callable[[Path], object], ...] = (
            result.save,
            partial(write_csv, assignments(result.best, table.features, table, covariates, merged)),
            partial(write_csv, result.table),
            partial(_write_report, result, table, covariates, related, settings.get("refits")),
            *(partial(write_csv, frame) for frame in related.values()),
        )
        write_files(dict(zip(paths, writers, strict=True)))
        text.append(f"Wrote {', '.join(files)} in {settings['out']}")
    if settings.get("json"):
        print_json(content)
    else:
        say("\n\n".join(text))


def _show_fits(by_k: pd.DataFrame) -> str:
    finer = dict.fromkeys(("entropy", "smallest_class", "lowest_posterior", "lrt_p"), "{:.3f}".format)
    return by_k.to_string(index=False, na_rep="-", float_format="{:,.2f}".format, formatters=finer)


def _write_report(
    result: Any, table: Table, covariates: Any, related: dict[str, Any], n_refits: int | None, path: Path
) -> None:
    page = torchgmm.plot.report(
        result,
        table.features,
        table.labels,
        sample_weight=table.weights,
        covariates=covariates,
        n_refits=n_refits,
        class_means=related.get("outcomes"),
        class_predictors=related.get("predictors"),
        others=table.ids,
        left_out=table.left_out,
        reword=with_flags,
    )
    path.write_text(page, "utf-8")


def _merge(result: Any, table: Table, wanted: bool | int, scorer: Scorer | None) -> tuple[np.ndarray, dict[str, Any]]:
    if wanted > result.best.n_components:
        raise ValueError(
            f"--merge {wanted} asks for more clusters than the best model's {result.best.n_components} components. "
            "Ask for fewer, or raise --components."
        )
    hierarchy = torchgmm.merge_components(result, table.features, sample_weight=table.weights)
    n_clusters = hierarchy.suggested if wanted is True else wanted
    labels = hierarchy.predict(table.features, n_clusters)
    sizes = np.bincount(labels, table.weights, n_clusters)
    facts = {
        "n_clusters": n_clusters,
        "suggested": hierarchy.suggested,
        "entropy": hierarchy.entropy,
        "sizes": sizes if table.weights is None else sizes * (sum(result.sizes) / sizes.sum()),  # as the summary counts
    }
    return labels, facts | ({"mismatch": scorer(labels)} if scorer else {})


def _show_merge(facts: dict[str, Any], n_components: int) -> str:
    entropy = pd.DataFrame({"clusters": range(1, n_components + 1), "entropy": np.asarray(facts["entropy"])})
    return (
        f"Merged {n_components} components into {facts['n_clusters']} (suggested: {facts['suggested']}), "
        f"with {', '.join(map(amount, facts['sizes']))} rows"
        + (f" and a mismatch of {facts['mismatch']:.2f}%" if "mismatch" in facts else "")
        + f".\n{entropy.to_string(index=False, float_format='{:.2f}'.format)}"
    )
