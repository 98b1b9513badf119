"""When a column has few enough values to be discrete. `read_table` uses this too, so it does not import torch."""

from collections.abc import Mapping
from typing import Any

TYPES = ("continuous", "nominal", "ordinal")
FEW_VALUES = 10  # whole numbers with no more values than this are a rating scale or codes
FEW_LEVELS = 60  # of text; enough for states or provinces
ROWS_PER_LEVEL = 5  # on average; with fewer, values repeat by chance or name the rows


def checked_column_types(column_types: Any) -> str | dict[Any, str] | None:
    given = column_types.values() if isinstance(column_types, Mapping) else [column_types]
    if column_types is not None and (
        unknown := [kind for kind in given if not isinstance(kind, str) or kind not in TYPES]
    ):
        raise ValueError(
            f"column_types has {unknown[0]!r}, which is no type. Give one of {', '.join(map(repr, TYPES))} for all "
            "columns, or a dict of them by the columns' names."
        )
    return dict(column_types) if isinstance(column_types, Mapping) else column_types


def has_few_levels(levels: int, rows: float) -> bool:
    return levels <= min(FEW_LEVELS, rows / ROWS_PER_LEVEL)
