"""Converters that take an option's value from a flag (text) or from a config (any TOML type)."""

import csv
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def text(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise ValueError("one name or word")
    return str(value)


def path(value: Any) -> str:
    if not text(value):
        raise ValueError("a path")
    return str(value)


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def whole(value: Any) -> int:
    if not re.fullmatch(r"\s*[0-9]+\s*", str(value)):
        raise ValueError("a whole number")
    return int(value)


def number(value: Any) -> int | float:
    """Whole numbers stay whole: reduce = 1 is one component."""
    try:
        return int(value) if str(value).isdecimal() else float(str(value))
    except ValueError:
        raise ValueError("a number") from None


def reg_covar(value: Any) -> str | float:
    if str(value).lower() == "auto":
        return "auto"
    with suppress(ValueError):
        if 0 <= number(value) < math.inf:
            return float(value)
    raise ValueError("auto, or a number from 0")


def names(value: Any) -> list[str]:
    items = next(csv.reader([value], skipinitialspace=True), []) if isinstance(value, str) else value
    try:
        return [name for item in (items if isinstance(items, list) else [items]) if (name := text(item).strip())]
    except ValueError:
        raise ValueError("names parted by commas, or a list of names") from None


def counts(value: Any) -> list[int]:
    found: list[int] = []
    for part in names(value) or [""]:
        span = re.fullmatch(r"([0-9]{1,6})(?:\s*(?:[-–:]|\.\.)\s*([0-9]{1,6}))?", part)
        if not span or not 1 <= int(span[1]) <= int(span[2] or span[1]):
            raise ValueError("counts from 1, such as 3, 1-9 or 2,4,6")
        found += range(int(span[1]), int(span[2] or span[1]) + 1)
    return found


def models(value: Any) -> str | list[str]:
    listed = names(value)
    return listed[0] if len(listed) == 1 else listed


def column_types(value: Any) -> str | dict[str, str]:
    if isinstance(value, str) and "=" not in value:
        return one_of("continuous", "nominal", "ordinal")(value)
    pairs = value.items() if isinstance(value, dict) else (pair.rpartition("=")[::2] for pair in names(value))
    found = {name.strip(): str(kind).strip().lower() for name, kind in pairs}
    if "" in found or not set(found.values()) <= {"continuous", "nominal", "ordinal"}:
        raise ValueError("continuous, nominal or ordinal; or those by column, as in region=nominal,rating=ordinal")
    return found


def dims(value: Any) -> str | int | list[int]:
    if value in ("scree", "bic"):
        return value
    try:
        sizes = [whole(size) for size in names(value)]
    except ValueError:
        raise ValueError("a size, a size per component, scree or bic") from None
    return sizes[0] if len(sizes) == 1 else sizes


def merge(value: Any) -> bool | int:
    return value if isinstance(value, bool) else counts(whole(value))[0]


def prior(value: Any) -> str | dict[str, Any]:
    if value != "flat" and not isinstance(value, dict):
        raise ValueError("flat, or a [prior] table in the config")
    return value


def one_of(*choices: str) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if str(value).lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value).lower()

    return convert
