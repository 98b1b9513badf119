"""SPSS and Stata files. Their declared missing values arrive as NaN, and their value labels are kept."""

from pathlib import Path

import numpy as np

from .cells import Body
from .frames import from_frame
from .libraries import reading

_FEW = 24  # SPSS's own limit on the values of a nominal variable; careless files call any variable nominal


def read_statistical(path: Path, encoding: str | None = None) -> Body:
    """A .sav, .zsav, .por or .dta file."""
    form = path.suffix.lower()[-3:]
    kind = "Stata" if form == "dta" else "SPSS"
    with reading(kind, "pyreadstat", kind.lower()) as pyreadstat:
        frame, meta = getattr(pyreadstat, f"read_{form}")(path, **({"encoding": encoding} if encoding else {}))
    body = from_frame(frame.infer_objects())  # whole numbers with missing cells arrive as objects
    for column in body.columns:
        name, cells = column.header, column.cells
        if not isinstance(cells, np.ndarray):
            column.unmeasured = "text"
        elif name in meta.variable_value_labels:
            column.value_labels = meta.variable_value_labels[name]
        elif meta.variable_measure[name] == "nominal" and frame[name].nunique() < _FEW and not (cells % 1 > 0).any():
            column.unmeasured = "categories"
    return body
