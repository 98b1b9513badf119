"""How much of a column's spread could be mere rounding."""

import numpy as np
import torch

ARITHMETIC = 1e-12  # share of a variance that is lost in forming and factoring a covariance, or in a float32 network
_LARGEST_SHARE = 1e-3  # a share of the variance above this is spread that a Gaussian can describe, whatever its cause
_EPS = 2.0**-52


def resolution(dtype: torch.dtype) -> float:
    """The relative spacing of the dtype's values. Whole numbers are read as float64."""
    return torch.finfo(dtype).eps if dtype.is_floating_point else _EPS


def is_constant(mean: np.ndarray, variance: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Per column: whether the standard deviation is within the rounding of the mean."""
    return np.sqrt(variance) <= max(0.75 * resolution(dtype), 16 * _EPS) * np.abs(mean)


def relative_noise(rows: np.ndarray) -> np.ndarray:
    """Per column of float64 `rows`, a bound on the variance of rounding errors over the squared value.

    The precision is read from the digits in use, so it survives a cast to a wider type. Whole numbers are exact.
    """
    rows = np.nan_to_num(rows[:: max(1, len(rows) // 128)])
    digits = np.bitwise_or.reduce(rows.view(np.int64), axis=0)
    noise = np.full(rows.shape[1], 16 * _EPS**2)
    fractional = (rows != np.rint(rows)).any(0) | (np.abs(rows).max(0) > 2**24)
    # The mantissa bits of float32, float16 and bfloat16, with a multiple of their squared spacing. One rounding gives
    # about 0.05. float32 is allowed far more, for errors that gather in a computation; bfloat16 has no room for that.
    for bits, allowance in ((23, 16.0), (10, 1.0), (7, 0.15)):
        noise[fractional & (digits % 2 ** (52 - bits) == 0)] = allowance * 4.0**-bits
    return noise


def noise_variance(relative: np.ndarray, mean_square: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Per column: a direction v with no more variance than Σ v² noise holds nothing but rounding."""
    return np.minimum(relative * mean_square, _LARGEST_SHARE * variance) + ARITHMETIC * variance
