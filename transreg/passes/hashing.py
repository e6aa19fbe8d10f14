"""Row hashes that depend only on the values, not on block size or storage. Saved models rely on the exact bits."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from transreg.columns import Codes, Factor, Floats, Text, Value, get_remainders

Hashes = NDArray[np.uint64]

HASH_MODULUS = 2**64
MISSING_WORD = np.uint64(0x7FF8 << 48)  # one pattern for every NaN, and for a missing label

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))


def hash_rows(columns: Iterable[Value | NDArray[np.integer[Any]]]) -> Hashes:
    """Return a 64-bit hash of each row: h = SplitMix64(h xor word) over `columns` in turn, starting from h = 0.

    Each round is a bijection, so distinct numbers in a single column never collide.
    """
    hashes: Any = np.zeros(1, np.uint64)
    for column in columns:
        for word in np.atleast_2d(to_words(column)):
            hashes = hashes ^ word
            hashes += _INCREMENT
            for shift, multiplier in _ROUNDS:
                hashes ^= hashes >> shift
                hashes *= multiplier
            hashes ^= hashes >> np.uint64(31)
    return np.asarray(hashes)


def sort_distinct_hashes(hashes: Hashes) -> Hashes:
    """Return the distinct `hashes` in ascending order. np.unique takes several times as long."""
    ordered = np.sort(hashes)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def compute_digest(columns: Iterable[Value | NDArray[np.integer[Any]]]) -> int:
    """Return the sum of the row hashes modulo 2^64, which is independent of row order and additive across blocks."""
    return int(hash_rows(columns).sum())


def compute_checksum(columns: Iterable[Floats]) -> int:
    """Return the sum of the bit patterns in `columns` modulo 2^64: weaker than a digest, but cheap enough for every
    fit.
    """
    return (
        sum([int(np.add.reduce(np.ascontiguousarray(column).view(np.uint64), None)) for column in columns])
        % HASH_MODULUS
    )


def compute_index_checksum(indices: Codes) -> int:
    """Return the sum of (index + 1)^3 over the row `indices`, modulo 2^64."""
    numbers = indices.astype(np.uint64) + np.uint64(1)
    return int((numbers * numbers * numbers).sum())


def to_words(value: Value | NDArray[np.integer[Any]]) -> Hashes:
    """Return each cell of `value` as 64 bits: a number's bit pattern, or the hash of a label."""
    if isinstance(value, Text | Factor):
        labels = pd.util.hash_array(np.array(value.labels, object), categorize=False)
        return np.append(labels, MISSING_WORD).take(value.codes)
    numbers: Any = value if isinstance(value, np.ndarray) else value.values
    if numbers.dtype.kind != "f":
        return np.asarray(numbers.astype(np.uint64, copy=False))
    bits: Any = np.asarray(numbers + 0.0).view(np.uint64)  # -0 is 0
    bits[np.isnan(numbers)] = MISSING_WORD
    remainders = get_remainders(numbers)
    if remainders is not None:
        bits += remainders.astype(np.int64).view(np.uint64) * _INCREMENT
    return np.asarray(bits)
