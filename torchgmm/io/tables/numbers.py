"""Numbers and missing cells as people write them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgmm.data.codes import is_code

from .strings import TEXT, is_one_of, joined, matches

# In lower case. These never name a class; the rest of MISSING might.
NO_LABEL = frozenset({"", "na", "n/a", "nan", "#n/a", "<na>", "null", "?"})
MISSING = NO_LABEL | {"n.a.", "#na", "-nan", "none", "nil", "missing", "\\n", ".", "..", "...", "-", "--", "–", "—"}

_SYMBOLS = "%$€£¥¢₹₩₽₺₪₫₦₱₴฿"
_UNGROUPED = re.compile(r"[+-]?([0-9.,]+(e[+-]?[0-9]+)?|inf|infinity|nan)")
# An accountant's negative, (1.50) or 1.50-. Without a mark, (1) and 5- are more often a footnote and a grade.
_AMOUNT = rf"[{_SYMBOLS} ]*[0-9][0-9 '’]*[.,][0-9.,]+[{_SYMBOLS} ]*"
_ACCOUNTING = rf"^(?:\(({_AMOUNT})\)|({_AMOUNT})-)$"


def _pattern(mark: str, grouping: str) -> str:
    lakhs = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if mark == "." else ""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '’][0-9]{{3}})+{lakhs})"
    end = r"\.?" if mark == "." else ""  # "12." is a number; "12," is the start of a list
    return rf"^[+-]?(?:{whole}(?:[{mark}][0-9]+|{end})|[{mark}][0-9]+)(?:[eEdD][+-]?[0-9]+)?$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_OTHER = {".": ",", ",": "."}


def _tidy(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Full-width digits, typeset minus signs and no-break spaces, as their plain forms."""
    if pc.all(pc.string_is_ascii(text)).as_py():
        return text
    text = pc.replace_substring_regex(text, r"\p{No}", "^")  # a power or a footnote's mark is no further digit
    return pc.replace_substring_regex(pc.utf8_normalize(text, "NFKC"), "[−–]", "-")


def _bare(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without a currency or percent sign that runs through the column, and with an accountant's negatives as usual."""
    for symbol in set(_SYMBOLS) & set(text[len(text) // 2].as_py() + text[0].as_py()):
        # Where only some cells have the symbol, the others may be in another unit.
        marked = pc.match_substring(text, symbol).to_numpy()
        if marked.mean() > 0.5:
            bare = pc.utf8_trim_whitespace(pc.replace_substring(text, symbol, ""))
            text = pc.if_else(marked | matches(text, "^0$"), bare, pa.scalar("", TEXT))
    # Brackets throughout, or beside minus signs, mean something else, such as standard errors.
    if (negative := matches(text, _ACCOUNTING)).any() and not negative.all() and not matches(text, "^-").any():
        return pc.replace_substring_regex(text, _ACCOUNTING, r"-\1\2")
    return text


def _fits(text: pa.ChunkedArray) -> dict[str, np.ndarray]:
    """For each decimal mark, the cells that are numbers under it."""
    return {mark: matches(text, pattern) for mark, pattern in _PATTERNS.items()}


def _marks_shown(fits: dict[str, np.ndarray]) -> set[str]:
    """The decimal marks that some cell can only be read with."""
    return {mark for mark in fits if (fits[mark] & ~fits[_OTHER[mark]]).any()}


def _convert(text: pa.ChunkedArray, mark: str) -> np.ndarray:
    plain = pc.replace_substring_regex(text, f"[{_OTHER[mark]} '’]", "")
    plain = pc.replace_substring(pc.replace_substring(pc.ascii_lower(plain), "d", "e"), ",", ".")
    return pc.cast(plain, pa.float64()).to_numpy()


def looks_numeric(cells: pa.ChunkedArray | np.ndarray | list[str]) -> np.ndarray:
    """Which of these strings are numbers in some spelling."""
    text = cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells], TEXT)
    return matches(pc.utf8_trim(_tidy(text), _SYMBOLS + " \t"), "|".join([*_PATTERNS.values(), _ACCOUNTING]))


class Numbers(NamedTuple):
    """A column, read as numbers."""

    values: np.ndarray  # NaN where a cell is missing or a word
    words: np.ndarray  # which cells are words
    unclear: int | None  # the first cell such as 1,234, if nothing shows its decimal mark


@dataclass
class NumberReader:
    """Reads the columns of one file. Only cells such as 1,234 and 1.234 need to know its decimal mark."""

    separator: str | None
    shown: set[str]  # the decimal marks that the file's first rows prove
    decimal: str | None
    missing: frozenset[str]

    @staticmethod
    def marks_in(columns: Iterable[pa.ChunkedArray]) -> set[str]:
        return _marks_shown(_fits(joined(columns)))

    def read(self, cells: pa.ChunkedArray | np.ndarray) -> Numbers:
        words, unclear = np.zeros(len(cells), bool), None
        if isinstance(cells, np.ndarray):
            values = np.ascontiguousarray(cells, None if cells.dtype.kind == "f" else float)
        else:
            absent = is_one_of(cells, self.missing)
            text = pc.if_else(absent, pa.scalar("nan", TEXT), cells) if absent.any() else cells
            if (plain := self._cast(text)) is not None:
                values = plain
            else:
                values, unclear = self._read_any(cells, np.flatnonzero(~absent))
                words = np.isnan(values) & ~absent
        return Numbers(np.where(is_code(values, self.codes), np.nan, values) if self.codes else values, words, unclear)

    def _cast(self, text: pa.ChunkedArray) -> np.ndarray | None:
        """The values, if all are ungrouped numbers, which Arrow reads many times as fast as any other spelling."""
        if not _UNGROUPED.fullmatch(text[0].as_py().lower()):  # a cast that fails is slow
            return None
        mark = self._file_mark()
        if mark == "," or (mark is None and not self._point_is_safe()):
            if pc.any(pc.match_substring(text, ".")).as_py():  # the point may group thousands
                return None
            text = pc.replace_substring(text, ",", ".") if mark else text
        try:
            return text.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            return None

    @cached_property
    def codes(self) -> list[float]:
        """The numbers among the spellings of a missing cell."""
        codes = [float(code) for code in self.missing if re.fullmatch(r"[+-]?[0-9]*\.?[0-9]+(e[+-]?[0-9]+)?", code)]
        return codes + [np.inf, -np.inf] * ("inf" in self.missing)

    def _file_mark(self) -> str | None:
        """The decimal mark that the user gave, or the only one that the file shows."""
        if self.decimal:
            return self.decimal
        # A sheet's number cells reach us with a point, whatever its text cells use.
        shown = self.shown - {"."} if self.separator is None else self.shown
        return next(iter(shown)) if len(shown) == 1 else None

    def _point_is_safe(self) -> bool:
        """Whether nothing suggests decimal commas, beside which a point groups thousands."""
        return self.separator != ";" and "," not in self.shown

    def _read_any(self, cells: pa.ChunkedArray, present: np.ndarray) -> tuple[np.ndarray, int | None]:
        """`Numbers.values` and `Numbers.unclear`, from the cells at the places `present`."""
        text, values = _bare(_tidy(cells.take(present))), np.full(len(cells), np.nan)
        if not matches(text, "(?i)^([-+.,0-9]|inf(inity)?$)").any():
            return values, None
        fits = _fits(text)
        for mark, chosen in fits.items():
            values[present[chosen]] = _convert(text.filter(chosen), mark)
        values[present[is_one_of(text, ("inf", "+inf", "-inf", "infinity", "-infinity"))]] = np.inf
        if (unclear := fits["."] & fits[","] & matches(text, "[.,]")).any():
            settled = self.decimal or self._settle(text.filter(unclear), values[present[~unclear]], _marks_shown(fits))
            if settled is None:
                return values, int(present[unclear][0])
            values[present[unclear]] = _convert(text.filter(unclear), settled)
        return values, None

    def _settle(self, unclear: pa.ChunkedArray, others: np.ndarray, shown: set[str]) -> str | None:
        """The decimal mark for cells such as 1,234: the column's, else the file's, else None."""
        used = {mark for mark in _OTHER if pc.any(pc.match_substring(unclear, mark)).as_py()}
        if self.separator is None and used != {"."}:
            shown = shown - {"."}
        others = np.abs(others[~np.isnan(others)])
        small = bool((others < 100).all())
        mark = next(iter(shown)) if len(shown) == 1 else None if shown else self._file_mark()
        if mark is None:
            return "." if used == {"."} and (self._point_is_safe() or (small and "," not in self.shown)) else None
        # Thousands among small numbers are more likely decimals typed with the other mark.
        return None if _OTHER[mark] in used and small and (len(others) or "." in used) else mark
