"""`torchgmm compare`."""

from functools import partial
from pathlib import Path

import torchgmm

from .inputs import describe, fit_options, read_data
from .options import Settings, with_flags
from .output import Writers, check_targets, print_json, say, write_csv, write_files

_TABLE_FILE = "comparison.csv"


def run(settings: Settings) -> None:
    methods = [method.lower() for method in settings.get("methods", ("em", "map", "vi"))]
    table = read_data(settings)
    folder = Path(settings.get("out", ""))
    models = {method: folder / f"{method}.safetensors" for method in methods}
    if "out" in settings:
        check_targets([folder / _TABLE_FILE, *models.values()], settings)
    comparison = torchgmm.compare(table.features, methods=methods, labels=table.labels, **fit_options(settings, table))

    heading, rest = str(comparison).split("\n", 1)  # in the heading, n_components is a column and no argument
    text = [describe(table, settings["data"]), f"{heading}\n{with_flags(rest)}"]
    if "out" in settings:
        writers: Writers = {folder / _TABLE_FILE: partial(write_csv, comparison.table)}
        writers |= {models[method]: result.save for method, result in comparison.results.items()}
        write_files(writers)
        text.append(f"Wrote {', '.join(path.name for path in writers)} in {folder}")
    if settings.get("json"):
        facts = {"n_rows": len(table.features), "columns": list(table.features), "left_out": table.left_out}
        print_json(facts | {"notes": [*table.notes, *map(with_flags, comparison.notes)], "table": comparison.table})
    else:
        say("\n\n".join(text))
