"""Printing, and writing files so that a failure leaves the earlier ones intact."""

import io
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from torchgmm.io.atomic import atomic_path

from .options import Settings

Writers = dict[Path, Callable[[Path], object]]
_CELLS = 1 << 18  # that a thread turns into text at a time


def say(text: str, stream: IO[str] | None = None) -> None:
    """Print text that may hold a file's control characters, or letters that the terminal lacks."""
    stream = stream or sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    print("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text), file=stream, flush=True)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_plain(content), allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


def write_csv(frame: pd.DataFrame, target: Path | IO[bytes]) -> None:
    """UTF-8 with commas. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    columns = [_inert(pa.array(series, from_pandas=True)) for _, series in frame.items()]
    table = pa.table(columns, names=_inert(pa.array(map(str, frame.columns))).to_pylist())
    step = _CELLS // len(columns) + 1

    def spell(start: int) -> Any:
        text = pa.BufferOutputStream()
        arrow_csv.write_csv(table.slice(start, step), text, arrow_csv.WriteOptions(include_header=not start))
        return text.getvalue()

    with (
        target.open("wb") if isinstance(target, Path) else nullcontext(target) as file,
        ThreadPoolExecutor(pa.cpu_count()) as pool,
    ):
        file.writelines(pool.map(spell, range(0, max(len(table), 1), step)))


def _inert(column: Any) -> Any:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    harmless = pc.match_substring_regex(column, r"^[+-][0-9.,]*([eE][+-]?[0-9]+)?$")
    return pc.if_else(harmless, column, pc.replace_substring_regex(column, r"^(\s*[=+@-])", r"'\1"))


def check_targets(paths: Iterable[Path], settings: Settings) -> None:
    """Refuse, before the work starts, what could not or should not be written."""
    inputs = [Path(settings[name]).expanduser() for name in ("data", "model", "config") if name in settings]
    for path in paths:
        if path.is_dir():
            raise ValueError(f"{path} is a folder, so a file cannot be written there. Give --out another name.")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise ValueError(f"Writing {path} would replace an input. Give --out another name.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not (path.exists() or os.access(folder, os.W_OK)):
            raise ValueError(f"Cannot write {path}: {folder} is no folder that you can write to. Change --out.")


def write_files(writers: Writers) -> None:
    """All of the files or none: each is drafted in full before any takes its place."""
    try:
        with ExitStack() as drafts:
            for path, write in writers.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = drafts.enter_context(atomic_path(path))
                write(draft)
                if draft.is_file():  # before any is replaced: some disks say only now that they are full
                    with draft.open("rb+") as file:
                        os.fsync(file.fileno())
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            try:
                drafts.close()
            finally:
                signal.signal(signal.SIGINT, handler)
    except OSError as error:
        raise ValueError(
            f"Cannot write {path} ({error.strerror or error}). Earlier files are as they were. "
            "Make room, or give --out another place."
        ) from error
