"""Single-cell files: AnnData's .h5ad and cytometers' .fcs."""

from pathlib import Path

import numpy as np
import pandas as pd

from .cells import Body
from .frames import from_frame
from .libraries import reading


def read_h5ad(path: Path, sheet: str | None) -> Body:
    """The cells' names and annotations, beside X or else the layer or embedding that `sheet` names."""
    with reading("AnnData", "anndata", "h5ad") as anndata:
        cells = anndata.read_h5ad(path)
    matrices = {"X": cells.X, **cells.layers, **cells.obsm}
    matrices = {name: matrix for name, matrix in matrices.items() if name and np.ndim(matrix) == 2}
    name = sheet or "X"
    if name not in matrices:
        remedy = f"Give sheet= one of {', '.join(map(repr, matrices))}" if matrices else "Save it with its X"
        raise ValueError(f"It has no matrix {name!r}. {remedy}.")
    matrix = matrices.pop(name)
    if name in cells.obsm and not isinstance(matrix, pd.DataFrame):
        names = [f"{name}[{index}]" for index in range(matrix.shape[1])]
    else:
        names = matrix.columns if name in cells.obsm else cells.var_names
    dense = matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)
    measured = from_frame(pd.DataFrame(dense, columns=names, copy=False))
    body = from_frame(cells.obs.reset_index(names=cells.obs.index.name or "obs_names", allow_duplicates=True))
    taken = {column.header for column in measured.columns}
    for index, column in enumerate(body.columns):
        column.unmeasured = "an annotation" if index else "row names"
        if column.header in taken:  # a gene's values are often copied to obs; the name stays the gene's
            column.header += " (obs)"
    body.columns += measured.columns
    if matrices and sheet is None:
        body.notes.append(f"Read the matrix X. For another, give sheet= one of {', '.join(map(repr, matrices))}.")
    return body


def read_fcs(path: Path) -> Body:
    """A column per channel, on a linear scale."""
    with reading("FCS", "flowio", "fcs") as flowio:
        # Many cytometers put the end of the data one byte too far.
        sample = flowio.FlowData(path, ignore_offset_error=True)
        events = pd.DataFrame(sample.as_array(), columns=sample.pnn_labels, copy=False)
    body = from_frame(events)
    for column in body.columns:
        column.unmeasured = "acquisition time" if column.header.lower() == "time" else None
    stains = zip(sample.pnn_labels, sample.pns_labels, strict=True)
    if markers := [f"{name} is {marker}" for name, marker in stains if marker.strip() not in ("", name)]:
        body.notes.append(f"Markers: {', '.join(markers)}.")
    body.notes.append("The channels are on a linear scale: no compensation or transform was applied.")
    return body
