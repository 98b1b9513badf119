"""Which columns are features, and which column a user's name stands for."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from torchgmm.data.names import is_id_name, is_serial_name

from .strings import matches

_DATE = re.compile(r"(.*[\W_])?(date|datum|datetime|timestamp)|date[\W_].*", re.IGNORECASE)
_CLASS = re.compile(r"labels?|class|target|cluster|group|category|species", re.IGNORECASE)


class NoColumnError(ValueError):
    """A name stands for no column, or for several."""


def unique_names(names: list[str]) -> list[str]:
    """A distinct name for each column: "column 3" where it has none, and "x (2)" for a second x."""
    seen: Counter[str] = Counter()
    result = []
    for index, written in enumerate(names):
        name = unicodedata.normalize("NFC", " ".join(written.split())) or f"column {index + 1}"
        while seen[name]:
            seen[name] += 1
            name = f"{name} ({seen[name]})"
        seen[name] += 1
        result.append(name)
    return result


def loose(name: str) -> str:
    """A name without its letter case, spacing and word separators."""
    return re.sub(r"[\s_.]+|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def find_columns(wanted: str | int | Iterable[str | int] | None, names: list[str]) -> list[str]:
    """The columns that these names stand for. Case and spacing may differ, and 3 also finds "column 3"."""
    listed = [] if wanted is None else [wanted] if isinstance(wanted, str | int) else wanted
    exact, found = set(names), []
    for name in map(str, listed):
        keys = (loose(name), loose(f"column {name}"))
        alike = [name] if name in exact else [other for other in names if loose(other) in keys]
        if len(alike) != 1:
            shown = ", ".join(map(repr, (alike or names)[:30])) + ", ..." * (len(alike or names) > 30)
            raise NoColumnError(f"There is {'more than one' if alike else 'no'} column {name!r}. Use one of {shown}.")
        found += alike
    return list(dict.fromkeys(found))


def _are_dates(name: str, ordered: np.ndarray) -> bool:
    """Whole numbers such as 20240131; under a date's name, also a spreadsheet's day numbers and Unix times."""
    if _DATE.fullmatch(name):
        return bool(ordered[0] > 20_000)
    if len(ordered) < 5 or ordered[0] < 1900_01_01 or ordered[-1] > 2100_12_31:
        return False
    return bool(np.isin(ordered // 100 % 100, range(1, 13)).all() and np.isin(ordered % 100, range(1, 32)).all())


def why_not_measured(name: str, values: np.ndarray, cells: pa.ChunkedArray | np.ndarray, corner: bool) -> str | None:
    """Why a column of numbers is no measurement, if it is none. `corner`: it comes first and alone lacks a name."""
    if any((part > np.floor(part)).any() for part in (values[:100], values)) or np.isinf(values).any():
        return None
    if is_id_name(name):
        return "an id"
    ordered = np.sort(values[~np.isnan(values)])
    if _are_dates(name, ordered):
        return "dates"
    steps = np.diff(ordered)
    if (steps > 0).all():
        if corner:
            return "row names"
        in_order = len(values) >= 5 and (np.diff(values) == 1).all()
        if in_order or (len(ordered) >= 20 and (steps == 1).all()):
            return "a counter"
        if is_serial_name(name):
            return "an id"
    if _CLASS.fullmatch(name) and (steps > 0).sum() < len(ordered) / 5:
        return "class codes"
    if isinstance(cells, pa.ChunkedArray) and matches(cells[:1000], r"^0\d{4,}$").any():
        return "codes with leading zeros"
    return None
