"""Time read_table beside pandas, which is told each file's layout: python -m benchmarks.files [long wide small]"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from benchmarks.bench import duration
from torchgmm import read_table

_SIZES = {"long": (1_000_000, 12), "wide": (10_000, 768), "small": (200, 12)}


def _csv(rows: int, columns: int, holes: float = 0.0) -> bytes:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(columns, rows)).round(4)
    table = pa.table({f"x{j}": pa.array(column, mask=rng.random(rows) < holes) for j, column in enumerate(x)})
    csv.write_csv(table, text := pa.BufferOutputStream())
    return bytes(text.getvalue().to_pybytes())


def _labelled(text: bytes) -> bytes:
    names, *rows = text.splitlines()
    return b"\n".join([names + b",kind", *(row + b",class %d" % (place % 3) for place, row in enumerate(rows))])


def _files(rows: int, columns: int, path: Path) -> Iterator[tuple[str, Path, Callable[[Path], Any]]]:
    """Each form of one table, written in its turn, with its peer."""
    plain = _csv(rows, columns)
    texts: dict[str, tuple[Callable[[], bytes], dict[str, Any]]] = {
        "plain": (lambda: plain, {}),
        "with a column of text": (lambda: _labelled(plain), {}),
        "5% missing": (lambda: _csv(rows, columns, 0.05), {}),
        "semicolons, decimal commas": (
            lambda: plain.translate(bytes.maketrans(b",.", b";,")),
            {"sep": ";", "decimal": ","},
        ),
        "spaces": (lambda: plain.replace(b",", b" "), {"sep": r"\s+"}),
        "under a title": (lambda: b"Survey\n\n" + plain, {"skiprows": 2}),
    }
    for name, (content, layout) in texts.items():
        path.write_bytes(content())
        yield name, path, partial(pd.read_csv, **layout)
    frame = pd.read_csv(BytesIO(plain))
    frame.to_parquet(path := path.with_suffix(".parquet"))
    yield "Parquet", path, pd.read_parquet
    np.save(path := path.with_suffix(".npy"), np.ascontiguousarray(frame))
    yield ".npy", path, lambda path: pd.DataFrame(np.load(path))
    if frame.size < 10_000:
        frame.to_excel(path := path.with_suffix(".xlsx"), index=False)
        yield "workbook", path, pd.read_excel


def main(sizes: list[str]) -> int:
    print("Reading a file (target: no slower than pandas)")
    verdicts = []
    with TemporaryDirectory() as folder:
        for rows, columns in (_SIZES[size] for size in sizes or _SIZES):
            repeats = 30 if rows < 1000 else 3
            print(f"{rows:,} x {columns}, best of {repeats}")
            for name, path, peer in _files(rows, columns, Path(folder, "table.csv")):
                ours, theirs = (
                    min(repeat(partial(read, path), number=1, repeat=repeats)) for read in (read_table, peer)
                )
                verdicts.append(ours <= theirs)
                figures = f"{duration(ours):>8}  pandas {duration(theirs):>9}  {theirs / ours:4.2f}x"
                print(f"  {name:30}{figures}  [{'met' if verdicts[-1] else 'MISSED'}]", flush=True)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
