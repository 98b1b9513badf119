"""No-data codes such as -9999 and -3.4e38: telling them from measurements, and reading them as missing cells."""

import math
from collections.abc import Iterable
from functools import reduce
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # read_table uses this module, and does not import torch
    from torch import Tensor

Codes = tuple[float, ...]

_HUGE = 1e15  # codes from here up are quoted to a few digits, as -3.4e38 is for float32's least value
_QUOTED = 1e-3  # the relative error of such a quotation
# The ends of float32, bfloat16 and float64, and the fill values of netCDF, Surfer, GRIB, GrADS and SCPI instruments.
_FILLS = np.array(
    [3.4e38, 3.39e38, 1.797e308, 1.79e308, 1.7e308, 9.969e36, 1.7014e38, 9.999e20, 9.99e33, 9.9e37, 2**63]
)
_POWERS = 10.0 ** np.array([20, *range(30, 39), 99, 100, 308])
_NINES = [10**digits - short for digits in range(2, 10) for short in (1, 2, 3)]  # 98 and 97: "refused", "not asked"
_SPELT = [*_NINES, 99.9, 99.99, 999.9, 999.99, 999.25, 9999.9, 9999.99, 99999.9, 8888, 7777, 9.99e8, 2**31, 2**32 - 1]
# 255, 32767 and 65535 are not among them: that is what a saturated sensor reads.
_ROUND = np.array([*_SPELT, *np.negative(_SPELT), -32768, -32767, 2**31 - 1, 1 - 2**31])
_ROUND = np.union1d(_ROUND, _ROUND.astype(np.float32))
ORDINARY = (-97.0, 997.0)  # no value strictly between these is ever taken for a code
_ENOUGH_OTHERS = 5  # ordinary values that a column needs before a positive code can stand out from them


def _near(values: np.ndarray, sizes: np.ndarray, tolerance: float) -> np.ndarray:
    """A mask of the huge values whose size is within a relative `tolerance` of one of `sizes`."""
    found = np.abs(values) >= _HUGE
    found[found] = (np.abs(np.abs(values[found, None]) / sizes - 1) < tolerance).any(1)
    return found


def looks_like_code(values: np.ndarray) -> np.ndarray:
    """A mask of the values that are customary codes. Whether they are codes depends on the rest of a column."""
    values = np.asarray(values, np.float64)
    found = (values <= ORDINARY[0]) | (values >= ORDINARY[1])
    if len(far := values[found]):
        found[found] = np.isin(far, _ROUND) | _near(far, _FILLS, _QUOTED) | _near(far, _POWERS, 1e-7)
    return found


def evidence(values: np.ndarray) -> np.ndarray:
    """The few of a column's values that `missing_codes` depends on, so that a column can be judged piece by piece.

    They are each code-like value, twice if it repeats, and of the other values the least, the greatest and a few more.
    """
    values = np.asarray(values, np.float64)
    suspect = looks_like_code(values)
    codes, counts = np.unique(values[suspect], return_counts=True)
    rest = values[~suspect & np.isfinite(values)]
    if len(rest) > _ENOUGH_OTHERS:
        rest = np.r_[rest.min(), rest.max(), rest[:_ENOUGH_OTHERS]]
    return np.r_[codes.repeat(counts.clip(max=2)), rest]


def _stands_apart(code: float, repeated: bool, rest: np.ndarray) -> bool:
    """Whether a code-like value is far enough from the column's other values, `rest`, to be taken for a code."""
    low, high = (float(rest.min()), float(rest.max())) if len(rest) else (0.0, 0.0)
    far = max(low - code, code - high) > (3 if abs(code) < _HUGE else 1000) * (high - low)
    if _near(np.array([code]), _FILLS, _QUOTED)[0]:
        return far
    if abs(code) >= _HUGE:
        return far and repeated  # a lone power of ten is only an outlier
    if code > 0:
        return far and repeated and len(rest) >= _ENOUGH_OTHERS  # a lone 999 may well be real
    return far or low >= 0 or (repeated and low > code / 2)


def missing_codes(values: np.ndarray) -> list[float]:
    """The values of one column (m,) that lie so far from the rest that they probably stand for missing cells."""
    if not len(values) or not looks_like_code(np.array([np.fmin.reduce(values), np.fmax.reduce(values)])).any():
        return []
    values = evidence(values)
    suspect = looks_like_code(values)
    codes, counts = np.unique(values[suspect], return_counts=True)
    rest = values[~suspect]
    return [code for code, count in zip(codes.tolist(), counts, strict=True) if _stands_apart(code, count > 1, rest)]


def spelt(codes: Iterable[float]) -> str:
    """One code or several, as they would be typed after `missing=`."""
    words = list(
        dict.fromkeys(f"{code:.0f}" if code % 1 == 0 and abs(code) < _HUGE else f"{code:.7g}" for code in codes)
    )
    return words[0] if len(words) == 1 else f"[{', '.join(words)}]"


def checked_codes(missing: Any) -> Codes | None:
    """The argument `missing=` as sorted numbers. None stays None: nobody has said whether there are codes."""
    if missing is None:
        return None
    given = missing.tolist() if hasattr(missing, "tolist") else missing
    codes = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict) else [given]
    if not all(isinstance(code, Real) and not isinstance(code, bool) for code in codes):
        raise ValueError(
            f"missing={missing!r} is not a no-data code. Give a number such as -9999, a list of them, or () for none."
        )
    return tuple(sorted({float(code) for code in codes if not math.isnan(code)}))


def _cast(values: Any, bits: int) -> Any:
    if isinstance(values, np.ndarray):
        return values.astype(f"float{bits}")
    return values.detach().float() if bits == 32 else values.detach().double()


def _matches(values: Any, code: float) -> Any:
    """A mask of the cells of a floating-point array or tensor that hold `code`."""
    if _HUGE <= abs(code) < math.inf:
        return abs(_cast(values, 64) / code - 1) < _QUOTED
    # A fractional code may have been rounded to float32 before the table was widened.
    return (_cast(values, 32) if code % 1 > 0 and values.dtype.itemsize == 8 else values) == code


@np.errstate(over="ignore")
def is_code(values: np.ndarray, codes: Iterable[float]) -> np.ndarray:
    """A mask of the floats that hold one of the codes."""
    return reduce(np.logical_or, (_matches(values, code) for code in codes), np.zeros(values.shape, bool))


def blanked(x: "Tensor", codes: Codes) -> "Tensor":
    """x with NaN in place of the codes. Whole numbers become float64, and x itself is never written to."""
    for code in codes:
        x = x if x.is_floating_point() else x.double()
        x = x.masked_fill(_matches(x, code), math.nan)
    return x
