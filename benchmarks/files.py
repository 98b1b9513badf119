"""Time read_table beside pandas, which is told each file's layout: python -m benchmarks.files"""

import sys
from collections.abc import Callable
from functools import partial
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


def _csv(rows: int, columns: int, holes: float = 0.0) -> bytes:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(columns, rows)).round(4)
    table = pa.table({f"x{j}": pa.array(column, mask=rng.random(rows) < holes) for j, column in enumerate(x)})
    csv.write_csv(table, text := pa.BufferOutputStream())
    return bytes(text.getvalue().to_pybytes())


def _best_time(read: Callable[[Path], Any], path: Path) -> float:
    return min(repeat(partial(read, path), number=1, repeat=2))


def main() -> int:
    clean = _csv(1_000_000, 12)
    cases: dict[str, tuple[bytes, dict[str, Any]]] = {
        "1,000,000 x 12": (clean, {}),
        "  semicolons, decimal commas": (clean.translate(bytes.maketrans(b",.", b";,")), {"sep": ";", "decimal": ","}),
        "  spaces": (clean.replace(b",", b" "), {"sep": r"\s+"}),
        "  under a title": (b"Survey\n\n" + clean, {"skiprows": 2}),
        "  5% missing": (_csv(1_000_000, 12, 0.05), {}),
        "10,000 x 768": (_csv(10_000, 768), {}),
        "200 x 12": (_csv(200, 12), {}),
    }
    print("Reading a CSV file, best of 2 (target: no slower than pandas.read_csv)")
    verdicts = []
    with TemporaryDirectory() as folder:
        for name, (content, layout) in cases.items():
            (path := Path(folder, "table.csv")).write_bytes(content)
            ours, theirs = _best_time(read_table, path), _best_time(partial(pd.read_csv, **layout), path)
            verdicts.append(ours <= theirs)
            figures = f"{duration(ours):>8}  pandas {duration(theirs):>8}  {theirs / ours:4.2f}x"
            print(f"  {name:30}{figures}  [{'met' if verdicts[-1] else 'MISSED'}]", flush=True)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
