"""`torchgmm compare`."""

from functools import partial
from pathlib import Path

import torchgmm

from .inputs import describe, fit_options, read_data
from .options import Settings
from .output import check_targets, print_json, say, write_csv, write_files


def run(settings: Settings) -> None:
    table = read_data(settings)
    methods = [method.lower() for method in settings.get("methods", ("em", "map", "vi"))]
    names = ["comparison.csv", *(f"{method}.safetensors" for method in methods)]
    paths = [Path(settings["out"], name) for name in names] if "out" in settings else []
    check_targets(paths, settings)
    comparison = torchgmm.compare(table.features, methods=methods, labels=table.labels, **fit_options(settings, table))

    text = [describe(table, settings["data"]), str(comparison)]
    if paths:
        writers = [partial(write_csv, comparison.table), *(comparison.results[method].save for method in methods)]
        write_files(dict(zip(paths, writers, strict=True)))
        text.append(f"Wrote {', '.join(names)} in {settings['out']}")
    if settings.get("json"):
        facts = {"n_rows": len(table.features), "columns": list(table.features), "left_out": table.left_out}
        print_json(facts | {"notes": table.notes, "table": comparison.table})
    else:
        say("\n\n".join(text))
