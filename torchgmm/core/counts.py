"""Checking an argument that must be a whole number."""

import operator
from typing import Any


def is_count(value: Any, least: int) -> bool:
    """Whether `value` is an integer from `least`: Python's, NumPy's, or a 0-d array or tensor. A bool is not."""
    try:
        return not isinstance(value, bool) and operator.index(value) >= least
    except TypeError:
        return False


def whole_number(name: str, value: Any, least: int) -> int:
    if not is_count(value, least):
        raise ValueError(f"{name}={value!r} cannot be used. Give a whole number from {least}.")
    return int(value)
