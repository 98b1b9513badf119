"""Numbers and missing cells as people write them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgmm.data.codes import is_code

from .strings import TEXT, as_floats, distinct, is_one_of, joined, letters_of, matches, respelled

# In lower case. These never name a class; the rest of MISSING might.
NO_LABEL = frozenset({"", "na", "n/a", "nan", "#n/a", "<na>", "null", "?"})
MISSING = NO_LABEL | {"n.a.", "#na", "-nan", "none", "nil", "missing", "\\n", ".", "..", "...", "-", "--", "–", "—"}

_SYMBOLS = "%$€£¥¢₹₩₽₺₪₫₦₱₴฿"
_UNGROUPED = re.compile(r"[+-]?([0-9.,]+(e[+-]?[0-9]+)?|inf|infinity|nan)")
# An accountant's negative, (1.50) or 1.50-. Without a mark, (1) and 5- are more often a footnote and a grade.
_AMOUNT = rf"[{_SYMBOLS} ]*[0-9][0-9 '’]*[.,][0-9.,]+[{_SYMBOLS} ]*"
_OWED = rf"^(?:\(({_AMOUNT})\)|({_AMOUNT})-)$"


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


def _shapes(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """The patterns do not tell 1 from 9, and with a 1 for each such digit there are few distinct cells to match."""
    return pa.chunked_array([respelled(text.combine_chunks(), b"23456789", b"11111111")])


def _fits(text: pa.ChunkedArray) -> dict[str, np.ndarray]:
    """For each decimal mark, the cells that are numbers under it."""
    shapes = _shapes(text)
    return {mark: matches(shapes, pattern) for mark, pattern in _PATTERNS.items()}


def _marks_shown(fits: dict[str, np.ndarray]) -> set[str]:
    """The decimal marks that some cell can only be read with."""
    return {mark for mark in fits if (fits[mark] & ~fits[_OTHER[mark]]).any()}


def _convert(text: pa.ChunkedArray, mark: str) -> np.ndarray:
    plain = pc.replace_substring_regex(text, f"[{_OTHER[mark]} '’]", "")
    plain = pc.replace_substring(pc.replace_substring(pc.ascii_lower(plain), "d", "e"), ",", ".")
    return pc.cast(plain, pa.float64()).to_numpy()


def looks_numeric(cells: pa.ChunkedArray | np.ndarray | list[str]) -> np.ndarray:
    """Which of these strings are numbers in some spelling."""
    shapes, places = distinct(_shapes(cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells], TEXT)))
    return matches(pc.utf8_trim(_tidy(shapes), _SYMBOLS + " \t"), "|".join([*_PATTERNS.values(), _OWED]))[places]


@dataclass
class NumberReader:
    """Reads the columns of one file. Only cells such as 1,234 and 1.234 need to know its decimal mark."""

    separator: str | None
    shown: set[str]  # the decimal marks that the file's first rows prove
    decimal: str | None
    missing: frozenset[str]
    place: Callable[[int], str]
    spelled_out: bool = False  # some column has missing cells such as NA, so the others are searched for them at once

    @staticmethod
    def marks_in(columns: Iterable[pa.ChunkedArray]) -> set[str]:
        return _marks_shown(_fits(joined(columns)))

    def read_plain(self, cells: pa.ChunkedArray | np.ndarray, out: np.ndarray) -> bool:
        """Fill `out`, if the column holds nothing but ungrouped numbers and missing cells. This frees the GIL."""
        if isinstance(cells, np.ndarray):
            if cells.dtype != out.dtype:
                return False
            out[:] = cells
        elif out.dtype != float or not self.starts_plain(cells) or not self._cast(cells, out):
            return False
        if self.codes:
            out[is_code(out, self.codes)] = np.nan
        return True

    def starts_plain(self, text: pa.ChunkedArray) -> bool:
        """Whether a cast is worth trying: one that fails is slow."""
        first = text[0].as_py().lower()
        return bool(_UNGROUPED.fullmatch(first)) or first in self.missing

    def _cast(self, text: pa.ChunkedArray, out: np.ndarray) -> bool:
        mark, start = self._file_mark(), 0
        point = mark == "." or (mark is None and self._point_is_safe())
        for chunk in text.chunks:
            # Where a point may group thousands, it has to fail the cast.
            plain = chunk if point else respelled(chunk, b".,", b"?." if mark else b"?,")
            if self.spelled_out or len(self.missing) > len(MISSING) or (found := as_floats(plain, None)) is None:
                if (found := as_floats(plain, ~self._absent(chunk))) is None:
                    return False
                self.spelled_out = True
            out[start : start + len(chunk)] = found
            start += len(chunk)
        return True

    def _absent(self, chunk: pa.Array) -> np.ndarray:
        (ends, letters), text = letters_of(chunk), pa.chunked_array([chunk])
        if not len(letters) or self._digit_codes:
            return is_one_of(text, self.missing)
        # Only cells that do not end in a digit need looking up.
        last = letters.take(ends[1:] - 1)
        absent = (last < ord("0")) | (last > ord("9")) | (ends[1:] == ends[:-1])
        absent[absent] = is_one_of(text.filter(absent), self.missing)
        return absent

    @cached_property
    def _digit_codes(self) -> bool:
        return any(code[-1:].isdigit() for code in self.missing)

    def read(
        self, name: str, cells: pa.ChunkedArray | np.ndarray, guess: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The column's values in any spelling, NaN where a cell is missing or a word, and which cells are words.

        `guess` is for columns whose values will not be used: an unclear decimal mark is then no error.
        """
        if isinstance(cells, np.ndarray):
            values, words = cells if cells.dtype.kind == "f" else cells.astype(float), np.zeros(len(cells), bool)
        else:
            present = ~is_one_of(cells, self.missing)
            values = np.full(len(cells), np.nan)
            if present.any():
                values[present] = self._read_any(name, cells.filter(present), np.flatnonzero(present), guess)
            words = np.isnan(values) & present
        if self.codes:
            values = np.where(is_code(values, self.codes), np.nan, values)
        return values, words

    @cached_property
    def codes(self) -> list[float]:
        """The numbers among the spellings of a missing cell."""
        codes = [float(code) for code in self.missing if re.fullmatch(r"[+-]?[0-9]*\.?[0-9]+(e[+-]?[0-9]+)?", code)]
        return codes + [np.inf, -np.inf] * ("inf" in self.missing)

    def _file_mark(self) -> str | None:
        if self.decimal:
            return self.decimal
        # A sheet's number cells reach us with a point, whatever its text cells use.
        shown = self.shown - {"."} if self.separator is None else self.shown
        return next(iter(shown)) if len(shown) == 1 else None

    def _point_is_safe(self) -> bool:
        return self.separator != ";" and "," not in self.shown

    def _read_any(self, name: str, text: pa.ChunkedArray, indices: np.ndarray, guess: bool) -> np.ndarray:
        text = _tidy(text)
        for symbol in set(_SYMBOLS) & set(text[len(text) // 2].as_py() + text[0].as_py()):
            # Where only some cells have the symbol, the others may be in another unit.
            marked = pc.match_substring(text, symbol).to_numpy()
            if marked.mean() > 0.5:
                bare = pc.utf8_trim_whitespace(pc.replace_substring(text, symbol, ""))
                text = pc.if_else(marked | matches(text, "^0$"), bare, pa.scalar("", TEXT))
        # Brackets throughout, or beside minus signs, mean something else, such as standard errors.
        if (owed := matches(text, _OWED)).any() and not owed.all() and not matches(text, "^-").any():
            text = pc.replace_substring_regex(text, _OWED, r"-\1\2")
        values = np.full(len(text), np.nan)
        if not matches(text, "(?i)^([-+.,0-9]|inf(inity)?$)").any():
            return values
        fits = _fits(text)
        for mark, chosen in fits.items():
            values[chosen] = _convert(text.filter(chosen), mark)
        if (infinite := is_one_of(text, ("inf", "+inf", "-inf", "infinity", "-infinity"))).any():
            values[infinite] = np.inf
        unclear = fits["."] & fits[","]
        if unclear.any():
            unclear &= matches(text, "[.,]")
        if unclear.any() and not guess:
            settled = self.decimal or self._settle(text.filter(unclear), values[~unclear], _marks_shown(fits))
            if settled is None:
                first = int(unclear.argmax())
                cell = text[first].as_py()
                raise ValueError(
                    f"Column {name!r} has {cell!r} in {self.place(indices[first])}, which could be "
                    f"{cell.replace(',', '.')} or {re.sub('[.,]', '', cell)}. Name the decimal mark with "
                    f"decimal='.' or decimal=','."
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
