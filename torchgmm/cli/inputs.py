"""From settings to a table, a saved model and the arguments of `fit_select`."""

import shlex
from pathlib import Path
from typing import Any

import torchgmm
from torchgmm.assess.fitted import any_mixture
from torchgmm.io.tables import Table, read_table
from torchgmm.io.tables.binary import WORKBOOKS
from torchgmm.search.starts import INITS

from .options import COLUMNS, FILE, METHOD, SWEEP, Settings, given, with_flags

MODEL_FILE = "model.safetensors"


def read_data(settings: Settings) -> Table:
    options = given(settings, FILE, COLUMNS)
    # One config serves a workbook and the same table saved as text.
    has_sheets = Path(settings["data"]).suffix.lower() in (*WORKBOOKS, ".h5ad")
    unused_sheet = "sheet" in settings.get("from_config", ()) and not has_sheets
    if unused_sheet:
        del options["sheet"]
    table = read_table(settings["data"], **options)
    table.notes = list(map(with_flags, table.notes))
    if unused_sheet:
        table.notes.append(f"The config's sheet {settings['sheet']!r} does not apply: the file is no workbook.")
    return table


def describe(table: Table, source: str) -> str:
    """What was read, and what was not."""
    rows, width = table.features.shape
    size = f"{rows:,} row{'s' * (rows > 1)}, {width:,} feature{'s' * (width > 1)}"
    lines = [f"{source}: {size} ({_some(list(table.features))})"]
    if table.left_out:
        lines.append(f"Left out: {_some([f'{name} ({reason})' for name, reason in table.left_out.items()])}")
    if unused := table.unused_categories:
        example = shlex.quote(f"{unused[0]}=nominal")
        lines.append(
            f"Most columns are measurements. To fit {_some(unused)} too, use --column-types {example} or the like."
        )
    return "\n".join(lines + table.notes)


def _some(items: list[str], most: int = 40) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def model_path(path: str) -> Path:
    return Path(path, MODEL_FILE) if Path(path).is_dir() else Path(path)


def load_mixture(path: str) -> Any:
    """A saved mixture, or the winner of a saved result."""
    if not model_path(path).is_file():
        raise ValueError(f"There is no file {model_path(path)}. Name a model that 'torchgmm fit --out DIR' wrote.")
    return any_mixture(torchgmm.load(model_path(path)))


def fit_options(settings: Settings, table: Table) -> dict[str, Any]:
    # The reader has settled which values are codes. The model keeps them, for the rows that it predicts.
    options: Settings = given(settings, METHOD, SWEEP) | {"missing": table.missing, "column_types": table.column_types}
    if "components" in options:
        options["n_components"] = options.pop("components")
    if table.weights is not None:
        options["sample_weight"] = table.weights
    elif options.get("weight_type", "auto") != "auto":
        raise ValueError("--weight-type says what the weights mean. Name their column with --weights.")
    if settings.get("use_labels"):
        if table.labels is None:
            raise ValueError("--use-labels fits to known classes. Name their column with --labels.")
        options["labels"] = table.labels
    if "init" in options:
        options["init"] = _start(options["init"], table)
    if "prior" in options:
        options["prior"] = _prior(options["prior"])
    return options


def _start(init: str, table: Table) -> Any:
    if init.lower() in INITS:
        return init
    if init == "labels":
        if table.labels is None or table.labels.hasnans:
            raise ValueError("--init labels needs a class for every row. Name a full column with --labels.")
        return table.labels.to_numpy()
    if not Path(init).exists():
        raise ValueError(f"--init cannot be {init!r}. Give {', '.join(INITS)}, labels or a saved model.")
    return load_mixture(init)


def _prior(prior: str | dict[str, Any]) -> Any:
    if isinstance(prior, str):
        return torchgmm.Prior.flat()
    try:
        return torchgmm.Prior(**prior)
    except TypeError as error:
        raise ValueError(f"The [prior] table cannot be used ({error}). Its keys are those of torchgmm.Prior.") from None
