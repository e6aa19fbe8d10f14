"""The value types of a column or an expression over a block of rows.

Numbers are a float64 array with NaN for missing. The other types wrap arrays. No array is modified in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from transreg.errors import DataError

Floats = NDArray[np.float64]
Codes = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]

EXACT_INTEGER_LIMIT = 2**53  # float64 holds every integer below this
MIXED_ZONES = "mixed"  # the zone of a column whose UTC offsets follow no single named zone


class LongIntegers(np.ndarray[Any, np.dtype[np.float64]]):
    """Integers too long for float64, such as 18-digit ids: each is exactly `value + remainder`.

    Arithmetic returns ordinary arrays. Only indexing preserves `remainders`, which labels and comparisons read.
    """

    remainders: Floats | None = None

    def __getitem__(self, rows: Any) -> Any:
        subset = self.view(np.ndarray)[rows]
        if self.remainders is None or np.ndim(subset) != 1:
            return subset
        return with_remainders(subset, self.remainders[rows])

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce__(self) -> tuple[Any, ...]:
        return with_remainders, (self.view(np.ndarray), self.remainders)


class Singles(np.ndarray[Any, np.dtype[np.float64]]):
    """Numbers that were stored as float32. Only `as_version_1` distinguishes them from an ordinary array."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


@dataclass(frozen=True, slots=True, eq=False)
class Logical:
    values: Floats  # 0, 1 or NaN


@dataclass(frozen=True, slots=True, eq=False)
class Days:
    """Dates and times as days since 1970, or durations as days.

    With a `zone`, such as "Europe/Berlin" or "+01:00", the values are instants in UTC and the calendar is the zone's.
    """

    values: Floats
    dated: bool
    zone: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class Text:
    """Strings as indices into `labels`, with -1 for missing.

    The labels are distinct and unordered, may be unused, and may differ between blocks.
    """

    codes: Codes
    labels: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Contrast:
    """How a factor is coded: a named family, or a matrix with one row for each level."""

    family: str  # contr.treatment, contr.poly, contr.sum, contr.helmert, contr.SAS or matrix
    base: int = 1  # the reference level of contr.treatment, counted from 1
    numbered: bool = False  # name treatment columns 2, 3, ... and not by level, as R's C(g, contr.treatment) does
    how_many: int | None = None  # keep only the first columns
    matrix: tuple[tuple[float, ...], ...] = ()
    names: tuple[str, ...] = ()  # of the matrix's columns


@dataclass(frozen=True, slots=True, eq=False)
class Factor:
    """Like `Text`, but `labels` are the levels: their order is meaningful, and they are the same in every block."""

    codes: Codes
    labels: tuple[str, ...]
    ordered: bool = False
    contrast: Contrast | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """Several numeric columns. `values` has shape (columns, rows), so that each column is contiguous."""

    values: Floats
    labels: tuple[str, ...]


Value = Floats | Logical | Days | Text | Factor | Matrix


def describe_kind(value: Value) -> str:
    """Return the name of the type of `value`, for messages."""
    if isinstance(value, Days):
        return "dates" if value.dated else "durations"
    kinds = {Logical: "TRUE or FALSE values", Text: "text", Factor: "categories", Matrix: "a matrix"}
    return kinds.get(type(value), "numbers")


def take_rows[V: Value](value: V, rows: slice | Mask | Codes) -> V:
    """Return the `rows` of `value`, as the same type."""
    subset: Any
    if isinstance(value, np.ndarray):
        subset = value[rows]
    elif isinstance(value, Factor):
        subset = Factor(value.codes[rows], value.labels, value.ordered, value.contrast)
    elif isinstance(value, Text):
        subset = Text(value.codes[rows], value.labels)
    else:
        subset = replace(value, values=value.values[..., rows])
    return subset  # type: ignore[no-any-return]


def is_missing(value: Value) -> Mask:
    if isinstance(value, Text | Factor):
        return value.codes < 0
    if isinstance(value, Matrix):
        return np.asarray(np.isnan(value.values).any(axis=0))
    return np.isnan(value if isinstance(value, np.ndarray) else value.values)


def recode_labels(value: Text | Factor, levels: tuple[str, ...], unknown: int = -1) -> Codes:
    """Return each row's index in `levels`: -1 where it is missing, and `unknown` where its label is not in `levels`."""
    if value.labels == levels:
        return value.codes
    code_by_level = {level: code for code, level in enumerate(levels)}
    return np.array([*(code_by_level.get(label, unknown) for label in value.labels), -1], np.intp).take(value.codes)


def build_missing_column(prototype: Value, row_count: int) -> Value:
    """Return `row_count` missing values of the same type as `prototype`."""
    if isinstance(prototype, Text | Factor):
        return replace(prototype, codes=np.full(row_count, -1))
    if isinstance(prototype, np.ndarray):
        return np.full(row_count, np.nan)
    return replace(prototype, values=np.full((*prototype.values.shape[:-1], row_count), np.nan))


def as_version_1(value: Value) -> Value:
    """Return `value` as format version 1 read it: float32 widened bitwise, long integers rounded, and times in UTC."""
    if isinstance(value, Days):
        return replace(value, zone="UTC") if value.dated else value
    if isinstance(value, Singles):
        return np.asarray(value, np.float32).astype(np.float64)
    return np.asarray(value) if isinstance(value, LongIntegers) else value


def merge_zones(first: str, second: str) -> str:
    """Return the time zone of a column whose parts have the zones `first` and `second`."""
    return first if first == second else MIXED_ZONES


def with_remainders(values: Floats, remainders: Floats | None) -> Floats:
    if remainders is None:
        return values
    result = values.view(LongIntegers)
    result.remainders = remainders
    return result


def get_remainders(value: Value) -> Floats | None:
    """Return each integer's error of rounding to float64, or None unless `value` is `LongIntegers`."""
    return value.remainders if isinstance(value, LongIntegers) else None


def from_integers(integers: NDArray[np.integer[Any]]) -> Floats:
    """Return `integers` as float64, with remainders if any has a magnitude of 2^53 or more."""
    values = integers.astype(np.float64)
    if integers.itemsize < 8 or max(-int(integers.min(initial=0)), int(integers.max(initial=0))) < EXACT_INTEGER_LIMIT:
        return values
    low_bits = integers & (2**11 - 1)  # the upper 53 of the 64 bits are exact in float64
    return with_remainders(values, (integers - low_bits).astype(np.float64) - values + low_bits)


def from_items(items: Sequence[float] | NDArray[Any]) -> Floats:
    """Return Python numbers as float64, with remainders that preserve every digit of an int."""
    values = np.array(items, np.float64)
    large_items = {k: items[k] for k in np.flatnonzero(np.abs(values) >= EXACT_INTEGER_LIMIT).tolist()}
    rounding_errors = {
        k: int(item) - int(values[k]) for k, item in large_items.items() if isinstance(item, int | np.integer)
    }
    if not rounding_errors:
        return values
    if max(map(abs, rounding_errors.values())) > EXACT_INTEGER_LIMIT:
        raise DataError("integers of more than 31 digits cannot be kept exact. Convert them to text, or to floats.")
    remainders = np.zeros(len(values))
    remainders[list(rounding_errors)] = list(rounding_errors.values())
    return with_remainders(values, remainders)


def to_items(values: Floats) -> list[float]:
    """Return `values` as Python numbers: the inverse of `from_items`."""
    items: list[float] = values.tolist()
    if (remainders := get_remainders(values)) is None:
        return items
    pairs = zip(items, remainders.tolist(), strict=True)
    return [int(x) + int(remainder) if EXACT_INTEGER_LIMIT <= abs(x) < np.inf else x for x, remainder in pairs]
