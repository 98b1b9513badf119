"""Numbers and missing cells as people write them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import TEXT, option

# In lower case. These never name a class; the rest of MISSING might.
NO_LABEL = frozenset({"", "na", "n/a", "nan", "#n/a", "<na>", "null", "?"})
MISSING = NO_LABEL | {"n.a.", "#na", "-nan", "none", "nil", "missing", "\\n", ".", "..", "...", "-", "--", "–", "—"}

_SYMBOLS = "%$€£¥"
_MISSING_CODES = (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 99999, 999999)


def _pattern(mark: str, grouping: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '’][0-9]{{3}})+)"
    end = r"\.?" if mark == "." else ""  # "12." is a number; "12," is the start of a list
    return rf"^[+-]?(?:{whole}(?:[{mark}][0-9]+|{end})|[{mark}][0-9]+)(?:[eEdD][+-]?[0-9]+)?$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_OTHER = {".": ",", ",": "."}


def _tidy(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Full-width digits, typeset minus signs and no-break spaces, as their plain forms."""
    if pc.all(pc.string_is_ascii(text)).as_py():
        return text
    return pc.replace_substring_regex(pc.utf8_normalize(text, "NFKC"), "[−–]", "-")


def _matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy()


def _fits(text: pa.ChunkedArray) -> dict[str, np.ndarray]:
    """For each decimal mark, the cells that are numbers under it."""
    return {mark: _matches(text, pattern) for mark, pattern in _PATTERNS.items()}


def _marks_shown(fits: dict[str, np.ndarray]) -> set[str]:
    """The decimal marks that some cell can only be read with."""
    return {mark for mark in fits if (fits[mark] & ~fits[_OTHER[mark]]).any()}


def _convert(text: pa.ChunkedArray, mark: str) -> np.ndarray:
    plain = pc.replace_substring_regex(text, f"[{_OTHER[mark]} '’]", "")
    plain = pc.replace_substring(pc.replace_substring(pc.ascii_lower(plain), "d", "e"), ",", ".")
    return pc.cast(plain, pa.float64()).to_numpy()


def looks_numeric(cells: np.ndarray) -> np.ndarray:
    """Which of these strings are numbers in some spelling."""
    text = pc.utf8_trim(_tidy(pa.chunked_array([cells.ravel()], TEXT)), _SYMBOLS + " \t")
    return _matches(text, "|".join(_PATTERNS.values())).reshape(cells.shape)


def is_one_of(text: pa.ChunkedArray, spellings: Iterable[str]) -> np.ndarray:
    return pc.is_in(pc.ascii_lower(text), pa.array(list(spellings), TEXT)).to_numpy()


@dataclass
class NumberReader:
    """Reads the columns of one file. Only cells such as 1,234 and 1.234 need to know its decimal mark."""

    separator: str | None
    shown: set[str]  # the decimal marks that the file's first rows prove
    decimal: str | None
    missing: frozenset[str]
    place: Callable[[int], str]

    @staticmethod
    def marks_in(columns: Iterable[pa.ChunkedArray]) -> set[str]:
        return _marks_shown(_fits(pa.chunked_array([chunk for text in columns for chunk in text.chunks], TEXT)))

    def read(
        self, name: str, cells: pa.ChunkedArray | np.ndarray, guess: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The column's values, NaN where a cell is missing or a word, and which cells are words.

        `guess` is for columns whose values will not be used: an unclear decimal mark is then no error.
        """
        if isinstance(cells, np.ndarray):
            values, words = cells if cells.dtype.kind == "f" else cells.astype(float), np.zeros(len(cells), bool)
        else:
            absent = is_one_of(cells, self.missing)
            text = cells.filter(~absent) if absent.any() else cells
            found = self._read_plain(text)
            values = np.full(len(cells), np.nan)
            values[~absent] = self._read_any(name, text, np.flatnonzero(~absent), guess) if found is None else found
            words = np.isnan(values) & ~absent
        if self.codes:
            values = np.where(np.isin(values, np.array(self.codes, values.dtype)), np.nan, values)
        return values, words

    @cached_property
    def codes(self) -> list[float]:
        """The numbers among the spellings of a missing cell."""
        codes = [float(code) for code in self.missing if re.fullmatch(r"[+-]?[0-9]*\.?[0-9]+", code)]
        return codes + [np.inf, -np.inf] * ("inf" in self.missing)

    def _file_mark(self) -> str | None:
        if self.decimal:
            return self.decimal
        # A sheet's number cells reach us with a point, whatever its text cells use.
        shown = self.shown - {"."} if self.separator is None else self.shown
        return next(iter(shown)) if len(shown) == 1 else None

    def _point_is_safe(self) -> bool:
        return self.separator != ";" and "," not in self.shown

    def _read_plain(self, text: pa.ChunkedArray) -> np.ndarray | None:
        """The fast route, for columns that hold nothing but ungrouped numbers."""
        mark = self._file_mark()
        if mark != "." and not (mark is None and self._point_is_safe()):
            if pc.any(pc.match_substring(text, ".")).as_py():
                return None
            if mark == ",":
                text = pc.replace_substring(text, ",", ".")
        try:
            pc.cast(text[:20], pa.float64())  # a failing cast is slow, and text fails at once
            return pc.cast(text, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            return None

    def _read_any(self, name: str, text: pa.ChunkedArray, indices: np.ndarray, guess: bool) -> np.ndarray:
        text = _tidy(text)
        for symbol in _SYMBOLS:
            # Where only some cells have the symbol, the others may be in another unit.
            if symbol in text[len(text) // 2].as_py() or symbol in text[0].as_py():
                marked = pc.match_substring(text, symbol).to_numpy()
                if marked.mean() > 0.5:
                    bare = pc.utf8_trim_whitespace(pc.replace_substring(text, symbol, ""))
                    text = pc.if_else(marked, bare, pa.scalar("", TEXT))
        fits = _fits(text)
        values = np.full(len(text), np.nan)
        for mark, chosen in fits.items():
            values[chosen] = _convert(text.filter(chosen), mark)
        unclear = fits["."] & fits[","]
        if unclear.any():
            unclear &= _matches(text, "[.,]")
        if unclear.any() and not guess:
            settled = self.decimal or self._settle(text.filter(unclear), values[~unclear], _marks_shown(fits))
            if settled is None:
                first = int(unclear.argmax())
                cell = text[first].as_py()
                raise ValueError(
                    f"Column {name!r} has {cell!r} in {self.place(indices[first])}, which could be "
                    f"{cell.replace(',', '.')} or {re.sub('[.,]', '', cell)}. Name the decimal mark with "
                    f"{option('decimal', '.')} or {option('decimal', ',')}."
                )
            values[unclear] = _convert(text.filter(unclear), settled)
        return values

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


def missing_code(values: np.ndarray) -> float | None:
    """A value such as -999 that lies so far from the rest that it probably stands for a missing cell."""
    for extreme in (np.fmin.reduce(values), np.fmax.reduce(values)):
        if abs(extreme) not in _MISSING_CODES:
            continue
        rest = values[(values != extreme) & ~np.isnan(values)]
        if extreme > 0 and (extreme < 999 or len(rest) < 5 or (values == extreme).sum() < 2):
            continue  # a lone 999 may well be real
        if not len(rest) or np.abs(rest - extreme).min() > 3 * np.ptp(rest) or extreme < 0 <= rest.min():
            return float(extreme)
    return None
