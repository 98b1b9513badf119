"""Columns of categories: text, value labels, and codes that a format declares to be categories."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from torchgmm.data.levels import FEW_VALUES, ROWS_PER_LEVEL, checked_column_types, has_few_levels
from torchgmm.data.names import is_class_name

from .roles import find_columns


def resolved_types(column_types: Any, names: list[str]) -> str | dict[str, str] | None:
    """With the file's own spelling of each name."""
    if not isinstance(column_types := checked_column_types(column_types), Mapping):
        return column_types
    return {find_columns(name, names)[0]: kind for name, kind in column_types.items()}


def is_usable(name: str, column: pd.Series) -> bool:
    """Whether it has a few levels, and is not likely to be the answer."""
    levels = column.nunique()
    return levels > 1 and has_few_levels(levels, column.count()) and not is_class_name(name)


def _is_coarse(values: np.ndarray) -> bool:
    distinct = np.unique(values[:1000][~np.isnan(values[:1000])])
    few = len(distinct) <= 2 or (len(distinct) <= FEW_VALUES and (distinct == distinct.round()).all())
    return bool(few) and len(values) >= ROWS_PER_LEVEL * len(distinct)


def is_mostly_measured(numbers: Iterable[np.ndarray], n_categories: int) -> bool:
    """Beside measurements, a few columns of text usually describe the rows, or are the answer."""
    coarse = list(map(_is_coarse, numbers))
    return coarse.count(False) >= coarse.count(True) + n_categories


def in_order(column: pd.Series, levels: Iterable[Any], ordered: bool) -> pd.Series:
    """As a Categorical of the `levels` that are in use."""
    known = dict.fromkeys([*levels, *column.dropna().unique()])
    return column.astype(pd.CategoricalDtype(list(known), ordered)).cat.remove_unused_categories()
