"""The levels of an absorbed factor. There may be millions, so numeric levels stay in arrays and never become text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from transreg.columns import EXACT_INTEGER_LIMIT, Codes, Factor, Floats, Mask, Text, Value, get_remainders
from transreg.errors import DataError
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.transforms.expression import Expr, Transform, as_numbers, bind_transform
from transreg.transforms.text import list_used_labels, match_numeric_label

_MAX_PENDING_VALUES = 2**21  # 16 MB of values are buffered before deduplication
_PROBE_ROWS = 256  # enough to tell whether deduplicating a block would halve it


@dataclass(frozen=True, eq=False)
class ColumnLevels:
    """A text column's `labels`, or any other's ascending `numbers`. Long integers have `remainders`."""

    labels: tuple[str, ...] = ()
    numbers: Floats = field(default_factory=lambda: np.zeros(0))
    remainders: Floats | None = None

    def __len__(self) -> int:
        return len(self.labels) + len(self.numbers)

    def encode_values(self, value: Value) -> Codes:
        """Return each row's index among the levels, or -1 if its value is not a level."""
        if isinstance(value, Text | Factor):
            if value.labels == self.labels:
                return value.codes.astype(np.intp, copy=False)
            positions = self._positions
            codes = [
                positions[label] if label in positions else positions.get(match_numeric_label(label, positions), -1)
                for label in value.labels
            ]
            return np.array([*codes, -1], np.intp).take(value.codes)
        numbers = _to_exact_numbers(value)
        if (
            self._lookup_table is not None
            and (offsets := _compute_integer_offsets(numbers, self.numbers[0], self.numbers[-1])) is not None
        ):
            return offsets if len(self._lookup_table) == len(self) else self._lookup_table.take(offsets)
        return self._index.get_indexer(pd.Index(numbers))

    def select_levels(self, is_selected: Mask) -> ColumnLevels:
        if self.labels:
            return ColumnLevels(
                tuple(label for label, selected in zip(self.labels, is_selected.tolist(), strict=True) if selected)
            )
        return ColumnLevels(
            (), self.numbers[is_selected], None if self.remainders is None else self.remainders[is_selected]
        )

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _lookup_table(self) -> Codes | None:
        """The code of each integer from the lowest level to the highest, or None unless that range is compact."""
        numbers = self.numbers
        if self.remainders is not None or not len(numbers) or not _is_compact(numbers[0], numbers[-1], len(numbers)):
            return None
        if (offsets := _compute_integer_offsets(numbers, numbers[0], numbers[-1])) is None:
            return None
        table = np.full(offsets[-1] + 1, -1)
        table[offsets] = np.arange(len(offsets))
        return table

    @cached_property
    def _index(self) -> pd.Index[Any]:
        index = pd.Index(self.numbers if self.remainders is None else self.numbers + 1j * self.remainders)
        index.get_indexer(index[:1])  # pandas builds its hash table on first use, which threads must not share
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return ColumnLevels, (self.labels, self.numbers, self.remainders)


@dataclass(frozen=True, eq=False)
class CrossedLevels(Transform):
    """One level for each observed combination of some columns.

    `levels` has each column's levels. `pairs[k]` has those of the first k + 2 columns, each numbered as (code of the
    first k + 1 columns) * (level count of the next) + (code of the next), which keeps every number exact in float64.
    """

    levels: tuple[ColumnLevels, ...]
    pairs: tuple[ColumnLevels, ...] = ()

    def __len__(self) -> int:
        return len((self.pairs or self.levels)[-1])

    def encode_values(self, values: Sequence[Value]) -> Codes:
        """Return each row's level code, or -1 for an unobserved combination."""
        return (
            self.pairs[-1].encode_values(self.apply(*values)) if self.pairs else self.levels[0].encode_values(values[0])
        )

    def apply(self, *values: Value) -> Floats:
        """Return each row's number in the last of `pairs`, or NaN if a value is not a level."""
        earlier = CrossedLevels(self.levels[:-1], self.pairs[: len(self.levels) - 2]).encode_values(values[:-1])
        last = self.levels[-1].encode_values(values[-1])
        return np.where((earlier < 0) | (last < 0), np.nan, earlier * len(self.levels[-1]) + last)

    def decode_levels(self) -> list[Codes]:
        """Return, for each column, its code in each combined level."""
        codes, column_codes = np.arange(len(self)), []
        for pair, levels in zip(self.pairs[::-1], self.levels[::-1], strict=False):
            codes, last = np.divmod(pair.numbers[codes].astype(np.intp), len(levels))
            column_codes.append(last)
        return [codes, *column_codes[::-1]]

    def select_levels(self, is_selected: Mask) -> CrossedLevels:
        """Return the levels marked by `is_selected`, in order, without the column values that only others use."""
        if not self.pairs:
            return CrossedLevels((self.levels[0].select_levels(is_selected),))
        levels, pairs, earlier = [], [], np.zeros(np.count_nonzero(is_selected), np.intp)
        for column_levels, codes in zip(self.levels, self.decode_levels(), strict=True):
            is_used = np.bincount(codes[is_selected], minlength=len(column_levels)) > 0
            levels.append(column_levels.select_levels(is_used))
            numbers, earlier = np.unique(
                earlier * is_used.sum() + is_used.cumsum()[codes[is_selected]] - 1, return_inverse=True
            )
            pairs.append(ColumnLevels((), numbers.astype(float)))
        return CrossedLevels(tuple(levels), tuple(pairs[1:]))


def learn_crossed_levels(expressions: Mapping[str, Expr]) -> PassGenerator[CrossedLevels]:
    """Learn the observed combinations of `expressions`, which are keyed by their labels."""
    columns = list(expressions.values())
    levels = tuple((yield from run_concurrently(map(_learn_levels, columns))))
    for name, column_levels in zip(expressions, levels, strict=True):
        if column_levels.remainders is None and np.abs(column_levels.numbers).max(initial=0) >= EXACT_INTEGER_LIMIT:
            raise DataError(
                f"{name} holds floats too large to be exact, so different ids may have become one. "
                "Read the column as integers or as text."
            )
    pairs: tuple[ColumnLevels, ...] = ()
    for count in range(2, len(columns) + 1):
        pairs += ((yield from _learn_levels(bind_transform(CrossedLevels(levels[:count], pairs), *columns[:count]))),)
    return CrossedLevels(levels, pairs)


def _learn_levels(column: Expr) -> PassGenerator[ColumnLevels]:
    if isinstance(column.prototype, Factor):
        return ColumnLevels(column.prototype.labels)
    if isinstance(column.prototype, Text):
        return ColumnLevels(tuple(sorted((yield from measure(_DistinctLabels(), column)))))
    numbers = _find_distinct(np.concatenate((yield from measure(_DistinctNumbers(), column))))
    return ColumnLevels((), numbers.real.copy(), numbers.imag.copy() if np.iscomplexobj(numbers) else None)


class _DistinctLabels:
    def summarise(self, value: Text) -> frozenset[str]:
        return frozenset(list_used_labels(value))

    def merge(self, first: frozenset[str], second: frozenset[str]) -> frozenset[str]:
        return first | second


class _DistinctNumbers:
    """Collects arrays that contain every distinct number, deduplicating them only when that saves enough memory."""

    def summarise(self, value: Value) -> tuple[NDArray[Any], ...]:
        numbers = _to_exact_numbers(value)
        probe = numbers[:_PROBE_ROWS]
        return (_find_distinct(numbers) if 2 * len(np.unique(probe)) <= len(probe) else numbers,)

    def merge(self, first: tuple[NDArray[Any], ...], second: tuple[NDArray[Any], ...]) -> tuple[NDArray[Any], ...]:
        merged = first + second
        return merged if sum(map(len, merged)) < _MAX_PENDING_VALUES else (_find_distinct(np.concatenate(merged)),)


def _to_exact_numbers(value: Value) -> NDArray[Any]:
    """Return `value` as floats or, for long integers, as complex (float, remainder) pairs, which sort exactly."""
    numbers, remainders = np.asarray(as_numbers(value)), get_remainders(value)
    return numbers if remainders is None else numbers + 1j * remainders


def _find_distinct(numbers: NDArray[Any]) -> NDArray[Any]:
    if not np.isfinite(numbers.sum()):
        numbers = numbers[np.isfinite(numbers)]
    if len(numbers) and not np.iscomplexobj(numbers):
        low, high = numbers.min(), numbers.max()
        if (
            _is_compact(low, high, len(numbers))
            and (offsets := _compute_integer_offsets(numbers, low, high)) is not None
        ):
            seen = np.zeros(int(high - low) + 1, bool)
            seen[offsets] = True
            return np.flatnonzero(seen) + low  # type: ignore[no-any-return]
    return np.sort(pd.unique(numbers))


def _is_compact(low: float, high: float, count: int) -> bool:
    """Return whether a lookup table over the integers from `low` to `high` is small relative to `count` values."""
    return high - low < 16 * count + 2**12 and low % 1 == 0


def _compute_integer_offsets(numbers: NDArray[Any], low: float, high: float) -> Codes | None:
    """Return `numbers` - `low` as integers, or None unless all are integers in [`low`, `high`]."""
    if np.iscomplexobj(numbers) or not low <= numbers.min(initial=low) <= numbers.max(initial=low) <= high:
        return None
    offsets = numbers.astype(np.intp)
    if not (offsets == numbers).all():
        return None
    offsets -= int(low)
    return offsets
