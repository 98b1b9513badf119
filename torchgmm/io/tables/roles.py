"""Which columns are features, and which column a user's name stands for."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgmm.data.levels import FEW_VALUES, ROWS_PER_LEVEL
from torchgmm.data.names import is_class_name, is_id_name, is_serial_name

from .strings import matches

_DATE = re.compile(r"(.*[\W_])?(date|datum|datetime|timestamp)|date[\W_].*|(?-i:.*[a-z]Date)", re.IGNORECASE)
_YEAR = re.compile(r"year|yr", re.IGNORECASE)  # a few of them tell when a row was recorded
_TO_DATE = re.compile(r".*(?:[\W_]to|To|TO)[\W_]?(?i:date)")  # sales to date
# Qualtrics puts these before the answers.
_PARADATA = re.compile(r"status|progress|duration\(?inseconds\)?|finished|location(lat|long)itude|qrecaptchascore")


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


def survey_metadata(names: list[str]) -> set[str]:
    """The columns of a survey export that tell how it was filled in, and not what was answered."""
    marks = {"ResponseId", "StartDate", "Response ID", "Start Date"}  # as the first header row has them, and the second
    if not {"Progress", "Finished"} <= set(names) or not marks & set(names):
        return set()
    return {name for name in names if _PARADATA.fullmatch(loose(name))}


def is_numbering(cells: pa.ChunkedArray) -> bool:
    """Whether these cells number a list, as 1, 2, 3 or 1.1, 1.2, 2.1 do. Headings may stand between them."""
    last: list[int] = [0]
    for cell in cells[:1000].filter(matches(cells[:1000], r"^[-+.]?[0-9]")).to_pylist():
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)*[.)]?", cell):
            return False
        parts = [int(part) for part in re.findall("[0-9]+", cell)]
        # One level counts on, and any below it start again.
        steps = [[*last[:level], number + 1] for level, number in enumerate([*last, 0])]
        if not parts[0] or not any(parts[: len(s)] == s and max(parts[len(s) :], default=0) <= 1 for s in steps):
            return False
        last = parts
    return last > [1]


def _are_dates(ordered: np.ndarray) -> bool:
    """Whole numbers such as 20240131."""
    if len(ordered) < 5 or ordered[0] < 1900_01_01 or ordered[-1] > 2100_12_31:
        return False
    return bool(np.isin(ordered // 100 % 100, range(1, 13)).all() and np.isin(ordered % 100, range(1, 32)).all())


def why_not_measured(name: str, values: np.ndarray, cells: pa.ChunkedArray | np.ndarray, corner: bool) -> str | None:
    """Why a column of numbers is no measurement, if it is none. `corner`: it comes first and alone lacks a name."""
    if _DATE.fullmatch(name) and not _TO_DATE.fullmatch(name) and np.nanmin(values) > 20_000:
        return "dates"  # a spreadsheet's day numbers, or Unix times
    if any((part > np.floor(part)).any() for part in (values[:100], values)) or np.isinf(values).any():
        return None
    if is_id_name(name):
        return "an id"
    ordered = np.sort(values[~np.isnan(values)])
    if _are_dates(ordered) or (_YEAR.fullmatch(name) and ordered[-1] - FEW_VALUES < ordered[0] > 1900):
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
    if is_class_name(name) and (steps > 0).sum() < len(ordered) / 5:
        return "class codes"
    if isinstance(cells, pa.ChunkedArray) and matches(cells[:1000], r"^0\d{4,}$").any():
        return "codes with leading zeros"
    return None


def mostly_numbers(cells: pa.ChunkedArray, numbers: np.ndarray, words: np.ndarray) -> bool:
    """By cells, or by distinct values: one word such as "ND" may fill most of a column of measurements."""
    if numbers.sum() >= words.sum() or not numbers.any():
        return bool(numbers.any())
    distinct_numbers, distinct_words = (pc.count_distinct(cells.filter(part)).as_py() for part in (numbers, words))
    return bool(distinct_numbers > 2 * distinct_words)


def _is_coarse(values: np.ndarray) -> bool:
    distinct = np.unique(values[:1000][~np.isnan(values[:1000])])
    few = len(distinct) <= 2 or (len(distinct) <= FEW_VALUES and (distinct == distinct.round()).all())
    return bool(few) and len(values) >= ROWS_PER_LEVEL * len(distinct)


def is_mostly_measured(numbers: Iterable[np.ndarray], n_categories: int) -> bool:
    """Beside measurements, a few columns of text usually describe the rows, or are the answer."""
    coarse = list(map(_is_coarse, numbers))
    return coarse.count(False) >= coarse.count(True) + n_categories
