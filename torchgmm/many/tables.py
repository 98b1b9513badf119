"""What `fit_many` was given, as one table for each data set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchgmm.data.arrays import as_numbers, as_tensor
from torchgmm.data.frames import as_pandas

PER_ROW = ("sample_weight", "labels", "covariates", "init")  # options of `fit_select` with a value for each row


def _taken(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.iloc[rows]
    return values[torch.as_tensor(rows, device=values.device) if isinstance(values, Tensor) else rows]


def _indexable(values: Any) -> Any:
    values = as_pandas(values)
    return values if isinstance(values, Tensor | np.ndarray | pd.DataFrame | pd.Series) else np.asarray(values)


def _numbers(x: Any) -> Tensor | None:
    """(n, d), if x holds nothing but plain numbers."""
    if isinstance(x, pd.DataFrame | pd.Series):
        dtypes = pd.DataFrame(x).dtypes
        x = x.to_numpy() if all(isinstance(own, np.dtype) and own.kind in "iuf" for own in dtypes) else None
    if not isinstance(x, Tensor | np.ndarray) or x.ndim not in (1, 2):
        return None
    try:
        rows = as_tensor(as_numbers(x)).detach()
    except ValueError:
        return None
    return rows if rows.ndim == 2 else rows[:, None]


class Tables:
    """`names` has one for each data set, and `rows` their places in a table that came with `groups`."""

    def __init__(self, x: Any, groups: Any, options: dict[str, Any]) -> None:
        self.x: Any
        self.rows: list[np.ndarray] | None = None
        self.per_row = {
            name: options[name]
            for name in PER_ROW
            if hasattr(options.get(name), "__len__") and not isinstance(options[name], str | torch.nn.Module)
        }
        if groups is not None:
            self._split(_indexable(x), groups)
        elif isinstance(x, Mapping):
            self.x, self.names = list(x.values()), pd.Index(list(x), tupleize_cols=False)
        elif (isinstance(x, Tensor | np.ndarray) and x.ndim in (2, 3)) or isinstance(x, list | tuple):
            self.x, self.names = x, pd.RangeIndex(len(x))
        else:
            raise ValueError(
                f"x is a {type(x).__name__}{f' of shape {tuple(x.shape)}' if hasattr(x, 'shape') else ''}. Pass a "
                "(B, n, d) array, a list of tables, or one table with groups=. For one data set, use fit_select."
            )
        if not len(self):
            raise ValueError("x has no data sets. Pass at least one.")
        for name, values in self.per_row.items():
            if len(values) != len(self.x):
                unit = "data sets" if groups is None else "rows"
                raise ValueError(f"{name} has {len(values):,} entries for {len(self.x):,} {unit}. Lay it out as x is.")

    def _split(self, x: Any, groups: Any) -> None:
        if np.ndim(groups if not isinstance(groups, Tensor) else [0]) == 0:
            if not isinstance(x, pd.DataFrame) or groups not in x.columns:
                raise ValueError(f"groups={groups!r} is no column of x. Name one, or give a group for each row.")
            x, groups = x.drop(columns=groups), x[groups]
        groups = _indexable(groups.numpy(force=True) if isinstance(groups, Tensor) else groups)
        if groups.shape != (len(x),):
            raise ValueError(f"groups has shape {groups.shape}, and x has {len(x):,} rows. Give a group for each row.")
        codes, names = pd.factorize(groups, sort=True)
        if (codes < 0).any():
            raise ValueError(f"groups is missing at row {codes.argmin()}. Drop such rows, or give them a group.")
        self.x, self.names = x, pd.Index(names, name=getattr(groups, "name", None))
        self.rows = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
        self.per_row = {name: _indexable(values) for name, values in self.per_row.items()}

    def __len__(self) -> int:
        return len(self.names)

    def _own(self, values: Any, place: int) -> Any:
        if self.rows is not None:
            return _taken(values, self.rows[place])
        return values[self.names[place] if isinstance(values, Mapping) else place]

    def table(self, place: int) -> Any:
        return self._own(self.x, place)

    def options(self, place: int) -> dict[str, Any]:
        return {name: self._own(values, place) for name, values in self.per_row.items()}

    def numbers(self) -> Sequence[Tensor | None]:
        """Each data set's rows (n, d), where they are plain numbers that need no matching of columns by name."""
        if self.rows is None:
            return [_numbers(x) if isinstance(x, Tensor | np.ndarray) else None for x in self.x]
        if (whole := _numbers(self.x)) is None:
            return [None] * len(self)
        return _taken(whole, np.concatenate(self.rows)).split(list(map(len, self.rows)))
