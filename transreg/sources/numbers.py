"""Conversion of stored numbers to float64, preserving their equality with decimal constants."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from transreg.columns import Floats, Singles, from_integers

_CHUNK_LENGTH = 2**14  # values at a time, so that the scratch arrays stay in cache
# For each float32 exponent field e, the largest d with 10^-d >= the spacing of float32, which is 2^(e - 150).
_DECIMAL_DIGITS = np.floor((150 - np.arange(256)) * np.log10(2))
_SCALES = np.where(
    (_DECIMAL_DIGITS >= 0) & (_DECIMAL_DIGITS < 22), 10**_DECIMAL_DIGITS, np.nan
)  # 10^22 is the largest exact power in float64


def from_numbers(array: NDArray[Any], copy: bool = True) -> Floats:
    """Return a NumPy vector of any real type as float64. With `copy`, the result shares no memory with `array`."""
    if array.dtype.kind in "iu":
        return from_integers(array)
    if array.dtype == np.float32:
        chunks = np.array_split(array, len(array) // _CHUNK_LENGTH + 1)
        return np.concatenate([_to_shortest_decimal(chunk) for chunk in chunks]).view(Singles)
    if array.dtype == np.float16:
        distinct, codes = np.unique(array, return_inverse=True)
        return distinct.astype(str).astype(np.float64)[codes]
    return array.astype(np.float64, order="C", copy=copy)


def from_masked_numbers(array: NDArray[Any], is_missing: Any) -> Floats:
    """Return a float64 copy of `array`, with NaN where the boolean array `is_missing` is true."""
    values = from_numbers(array)
    values[is_missing] = np.nan
    return values


def _to_shortest_decimal(singles: NDArray[np.float32]) -> Floats:
    """Return each of `singles` as the shortest decimal that rounds to it: 0.3, not 0.30000001192.

    At most one multiple of 10^-d rounds to a given float32. If none does, d + 1 digits are enough.
    """
    with np.errstate(all="ignore"):
        x, scale = singles.astype(np.float64), _SCALES.take(singles.view(np.int32) >> 23 & 255)
        candidate = np.rint(x * scale) / scale
        scale *= 10
        result = np.where(candidate.astype(np.float32) == singles, candidate, np.rint(x * scale) / scale)
        is_unresolved = result.astype(np.float32) != singles
    if is_unresolved.any():
        result[is_unresolved] = x[is_unresolved]
        if (
            is_extreme := is_unresolved & (x != 0) & np.isfinite(x)
        ).any():  # outside the table: convert through a string
            result[is_extreme] = pa.array(singles[is_extreme]).cast(pa.string()).cast(pa.float64()).to_numpy()
    return result
