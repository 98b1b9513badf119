"""SPSS and Stata files. Their declared missing values arrive as NaN, and their value labels are kept."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .cells import Body
from .frames import from_frame
from .libraries import reading

_FEW = 24  # SPSS's own limit on the values of a nominal variable; careless files call any variable nominal


def read_spss(path: Path, encoding: str | None) -> Body:
    with reading("SPSS", "pyreadstat", "spss") as pyreadstat:
        frame, meta = pyreadstat.read_sav(path, encoding=encoding)
    return _with_meanings(frame, meta)


def read_portable(path: Path) -> Body:
    with reading("SPSS", "pyreadstat", "spss") as pyreadstat:
        frame, meta = pyreadstat.read_por(path)
    return _with_meanings(frame, meta)


def read_stata(path: Path, encoding: str | None) -> Body:
    with reading("Stata", "pyreadstat", "stata") as pyreadstat:
        frame, meta = pyreadstat.read_dta(path, encoding=encoding)
    return _with_meanings(frame, meta)


def _with_meanings(frame: pd.DataFrame, meta: Any) -> Body:
    body = from_frame(frame.infer_objects())  # whole numbers with missing cells arrive as objects
    for index, (name, cells) in enumerate(zip(body.names, body.columns, strict=True)):
        if not isinstance(cells, np.ndarray):
            body.unmeasured[index] = "text"
        elif name in meta.variable_value_labels:
            body.value_labels[index] = meta.variable_value_labels[name]
        elif meta.variable_measure[name] == "nominal" and frame[name].nunique() < _FEW and not (cells % 1 > 0).any():
            body.unmeasured[index] = "categories"
    return body
