"""Numbers and missing cells as people write them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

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


@dataclass
class NumberReader:
    """Reads the columns of one file. Only cells such as 1,234 and 1.234 need to know its decimal mark."""

    separator: str | None
    shown: set[str]  # the decimal marks that the file's first rows prove
    decimal: str | None
    missing: frozenset[str]
    place: Callable[[int], str]  # a data row's position in the file, for messages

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
        if (absent := is_one_of(text, self.missing)).any():
            text = pc.if_else(absent, pa.scalar(None, TEXT), text)
        mark = self._file_mark()
        if mark == "," or (mark is None and not self._point_is_safe()):
            if pc.any(pc.match_substring(text, ".")).as_py():  # the point may group thousands
                return False
            text = pc.replace_substring(text, ",", ".") if mark else text
        try:
            out[:] = text.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            return False
        return True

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
        """The decimal mark that the user gave, or the only one that the file shows."""
        if self.decimal:
            return self.decimal
        # A sheet's number cells reach us with a point, whatever its text cells use.
        shown = self.shown - {"."} if self.separator is None else self.shown
        return next(iter(shown)) if len(shown) == 1 else None

    def _point_is_safe(self) -> bool:
        """Whether nothing suggests decimal commas, beside which a point groups thousands."""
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
        if (negative := matches(text, _ACCOUNTING)).any() and not negative.all() and not matches(text, "^-").any():
            text = pc.replace_substring_regex(text, _ACCOUNTING, r"-\1\2")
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
