"""In-memory data: a pandas frame, a dict of columns, or any table whose columns are retrieved by key."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd

from transreg.columns import Codes, Text, Value, take_rows
from transreg.errors import DataError, format_count
from transreg.passes.threads import get_thread_count, map_in_order
from transreg.sources import source
from transreg.sources.column_types import get_library_name, is_polars_int128
from transreg.sources.convert import is_numeric_vector, to_list, to_value
from transreg.sources.mutation_checks import (
    SharedColumns,
    build_changed_column_error,
    take_frame_snapshot,
    take_table_snapshot,
)
from transreg.sources.restore import has_same_values, to_series
from transreg.sources.results import (
    gather_row_results,
)
from transreg.sources.source import (
    Block,
    BlockResult,
    Source,
)

_NO_ROWS = slice(0, 0)
_NO_FLOATS = np.empty(0)
_NO_SHARED_COLUMNS = SharedColumns({})
_UNKNOWN_ORDER = (
    "The lazy frame has no defined row order, as after a join, group_by or unique without maintain_order. "
    "Pass frame.collect() instead, or sort it by a unique key."
)


@dataclass(frozen=True, eq=False)
class MemorySource(Source):
    """Columns in memory: `table[keys[name]]` is the stored column, and `cached_columns` has those converted so far.

    `index` is the data's index if `indexed`, and otherwise a range. `is_ordered` is false for a query whose row order
    is undefined. A fit replaces `table` by a snapshot, whose columns `is_edited` tests by key. `shared` has the cached
    columns that are views of a large copy-on-write table.
    """

    table: Any
    keys: Mapping[str, object]
    index: pd.Index[Any]
    duplicate_names: frozenset[str] = frozenset()
    cached_columns: Mapping[str, Value] = field(default_factory=dict)
    selected: tuple[str, ...] = ()
    indexed: bool = False
    index_levels: tuple[str, ...] = ()
    is_ordered: bool = True
    is_copy_on_write: bool = True
    is_snapshot: bool = False
    is_edited: Callable[[Any], bool] | None = None
    shared: SharedColumns = _NO_SHARED_COLUMNS
    is_borrowed: bool = False
    in_memory: ClassVar[bool] = True

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.keys)

    @property
    def index_names(self) -> tuple[str, ...]:
        return self.index_levels

    @cached_property
    def prototypes(self) -> Mapping[str, Value]:
        columns = self.cached_columns
        return {
            name: _NO_FLOATS if type(columns[name]) is np.ndarray else slice_rows(columns[name], _NO_ROWS)
            for name in self.selected
        }

    @cached_property
    def size(self) -> int:
        return len(self.index)

    def select(self, names: Sequence[str], persistent: bool = True) -> MemorySource:
        new_names = [name for name in names if name not in self.cached_columns]
        persistent = persistent and not self.is_borrowed
        self._check_readable(new_names)
        is_large = self.size > 2 * source.BLOCK_ROWS
        shares_memory = persistent and is_large and self.is_copy_on_write
        columns = dict(zip(new_names, _get_columns(self.table, [self.keys[name] for name in new_names]), strict=True))
        # One allocation for all the copies gets huge pages, which are far cheaper to touch for the first time.
        float_names = (
            [name for name in new_names if is_numeric_vector(columns[name]) and columns[name].dtype == float]
            if persistent and is_large and not shares_memory
            else []
        )
        copies = dict(zip(float_names, np.empty((len(float_names), self.size)), strict=True)) if float_names else {}

        def convert_column(name: str) -> Value:
            if name not in copies:
                return to_value(name, columns[name], persistent and not shares_memory)
            copies[name][:] = columns[name]
            return cast(Value, copies[name])

        map_columns = partial(map_in_order, threads=get_thread_count()) if is_large else map
        values = dict(zip(new_names, map_columns(convert_column, new_names), strict=True))
        table, is_edited, shared = self.table, self.is_edited, self.shared
        if shares_memory:
            views = {name: _as_read_only(value) for name, value in values.items() if _is_view(value, columns[name])}
            values, shared = values | views, shared.add_columns(views)
        cached_columns = {**self.cached_columns, **values}
        if persistent and not self.is_snapshot and table is not None:
            unread_keys = (
                self.keys[name]
                for name in self.columns
                if name not in cached_columns and name not in self.duplicate_names
            )
            is_frame = isinstance(table, pd.DataFrame)
            table, is_edited = (
                take_frame_snapshot(table, shares_memory, cached_columns.keys() >= self.keys.keys())
                if is_frame
                else take_table_snapshot(table, unread_keys)
            )
        return replace(
            self,
            table=table,
            cached_columns=cached_columns,
            selected=tuple(names),
            is_snapshot=self.is_snapshot or persistent,
            is_edited=is_edited,
            shared=shared,
        )

    def as_borrowed(self) -> MemorySource:
        return replace(self, is_borrowed=True)

    def attach_column(self, name: str, values: Any) -> MemorySource:
        argument_name = get_argument_name(name)
        if not is_scalar(values) and not self.has_known_row_order():
            raise DataError(
                f"{argument_name} cannot be matched to the rows by position. Make it a column. {_UNKNOWN_ORDER}"
            )
        if isinstance(values, pd.Series | pd.DataFrame) and not values.index.equals(self.index):
            values = align_to_index(argument_name, values, self.index, self.indexed)
        if is_scalar(values):
            values = np.full(self.size, values)
        if len(values) != self.size:
            raise DataError(
                f"{argument_name} has {format_count(len(values), 'value')}, but the data has "
                f"{format_count(self.size, 'row')}."
            )
        return replace(
            self,
            keys={**self.keys, name: None},
            cached_columns={**self.cached_columns, name: to_value(argument_name, values)},
        )

    @cached_property
    def only_block(self) -> Block | None:
        return self._build_block(0, self.size) if self.size <= source.BLOCK_ROWS // 2 else None

    def iter_blocks(self) -> Iterator[Block]:
        if self.only_block is not None:
            return iter([self.only_block])
        self.shared.check_unchanged(self.selected)
        count = 2 * -(-self.size // (2 * source.BLOCK_ROWS))  # an even number of equal blocks balances the threads
        return (self._build_block(self.size * k // count, self.size * (k + 1) // count) for k in range(count))

    def map_rows(
        self, compute: Callable[[Block], BlockResult], names: Sequence[str] | None, input_columns: Sequence[str] = ()
    ) -> Any:
        if not input_columns and not self.has_known_row_order():
            raise DataError(f"a result for each row could not be matched to the data. {_UNKNOWN_ORDER}")
        return gather_row_results(
            self, compute, names, self.index, self.read_stored_columns(input_columns) if input_columns else {}
        )

    def has_known_row_order(self) -> bool:
        """Return whether the caller can tell which of their rows is at each position of this source."""
        return self.is_ordered

    def read_stored_columns(self, names: Sequence[str]) -> dict[str, pd.Series[Any]]:
        """Return the columns `names` in their stored types, or from the cache if they were edited after selection."""
        self._check_readable(
            [name for name in names if name not in self.cached_columns or name in self.duplicate_names]
        )
        self.shared.check_unchanged(names)
        columns = {}
        for name in names:
            column = None if self.keys[name] is None else _get_columns(self.table, [self.keys[name]])[0]
            cached = self.cached_columns.get(name)
            if cached is not None and (
                column is None or not has_same_values(cached, to_value(name, column, copy=False))
            ):
                columns[name] = to_series(cached)
            else:
                columns[name] = _as_series(column)
        return columns

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the cached columns."""
        self.shared.check_unchanged(self.cached_columns)
        keys, index_levels = (
            dict.fromkeys(self.cached_columns),
            tuple(name for name in self.index_levels if name in self.cached_columns),
        )
        state = self.cached_columns, self.selected, self.indexed, index_levels, self.is_ordered
        return MemorySource, (None, keys, self.index, frozenset(), *state)

    def _check_readable(self, names: Sequence[str]) -> None:
        """Raise a `DataError` if any of `names` has changed since the fit, or is the name of several columns."""
        for name in names:
            if self.is_edited and self.is_edited(self.keys[name]):
                raise build_changed_column_error(name)
        if duplicates := self.duplicate_names.intersection(names):
            raise DataError(f"the data has more than one column named {min(duplicates)}. Rename or drop one of them.")

    def _build_block(self, start: int, stop: int) -> Block:
        columns = {name: self.cached_columns[name] for name in self.selected}
        if stop - start < self.size:
            columns = {name: slice_rows(value, slice(start, stop)) for name, value in columns.items()}
        return Block(columns, stop - start, start, _RowLabelLookup(self.index))


@dataclass(frozen=True)
class _IndexLevelKey:
    """The key of a level of a frame's index."""

    name: str


@dataclass(frozen=True)
class _RowLabelLookup:
    index: pd.Index[Any]

    def __call__(self, positions: Codes) -> Sequence[object]:
        return self.index[positions].tolist()


def from_frame(frame: pd.DataFrame) -> MemorySource:
    keys = to_list(frame.columns)
    named = [name for name in frame.index.names if isinstance(name, str)]
    index_levels = {name: _IndexLevelKey(name) for name in named if name not in keys and named.count(name) == 1}
    return from_table(frame, keys, frame.index, indexed=True, index_levels=index_levels)


def from_columns(columns: Mapping[Any, Any]) -> MemorySource:
    """Return the source for a dict of `columns`. A scalar is broadcast, as in `{"x": [1, 2], "g": "a"}`."""
    sizes = {key: len(column) for key, column in columns.items() if not is_scalar(column)}
    first, size = next(iter(sizes.items()), (None, 1 if columns else 0))
    for key, other_size in sizes.items():
        if other_size != size:
            raise DataError(
                f"the columns differ in length: {first} has {format_count(size, 'value')} and {key} has {other_size}."
            )
    indexes = {key: column.index for key, column in columns.items() if isinstance(column, pd.Series | pd.DataFrame)}
    index = next(iter(indexes.values())) if indexes else pd.RangeIndex(size)
    table: dict[Any, Any] = {key: column if key in sizes else [column] * size for key, column in columns.items()}
    table.update(
        {
            key: align_to_index(str(key), table[key], index)
            for key, column_index in indexes.items()
            if not column_index.equals(index)
        }
    )
    return replace(from_table(table, list(table), index, indexed=bool(indexes)), is_copy_on_write=False)


def from_table(
    table: Any,
    keys: Sequence[object],
    index: pd.Index[Any],
    indexed: bool = False,
    index_levels: Mapping[str, object] = {},
) -> MemorySource:
    by_name = {str(key): key for key in keys}
    duplicates = [] if len(by_name) == len(keys) else [name for name, n in Counter(map(str, keys)).items() if n > 1]
    return MemorySource(
        table,
        {**by_name, **index_levels},
        index,
        frozenset(duplicates),
        indexed=indexed,
        index_levels=tuple(index_levels),
    )


def get_argument_name(name: str) -> str:
    """Return the argument that supplied the attached column `name`, such as "(weights)" or "(cluster 1) firm"."""
    return "cluster" if name.startswith("(cluster ") else name.strip("()")


def align_to_index(name: str, values: Any, index: pd.Index[Any], indexed: bool = True) -> Any:
    """Return the Series or frame `values`, the argument `name`, reordered to `index`.

    If the data is not `indexed`, `values` must have a default RangeIndex and is matched by position.
    """
    if not indexed:
        if not values.index.equals(pd.RangeIndex(len(values))):
            raise DataError(
                f"{name} has an index of its own, and the data has none to match it with. "
                "If its values are in the order of the data's rows, use .to_numpy() on it."
            )
        return values
    index_levels = list(index.names)
    if index.nlevels > 1 and None not in index_levels and Counter(values.index.names) == Counter(index_levels):
        values = values.reorder_levels(index_levels)
    if not values.index.is_unique or values.index.nlevels != index.nlevels or not index.isin(values.index).all():
        raise DataError(f"the index of {name} does not match the data's. To match by position, use .to_numpy() on it.")
    return values.reindex(index)


def _get_columns(table: Any, keys: Sequence[object]) -> list[Any]:
    """Return the columns `keys` of `table`.

    Wrapping a frame's columns as Series would be a third of a one-row prediction.
    """
    has_arrays = isinstance(table, pd.DataFrame) and hasattr(pd.DataFrame, "_get_column_array")
    return [
        table.index.get_level_values(key.name)
        if type(key) is _IndexLevelKey
        else table._get_column_array(table.columns.get_loc(key))
        if has_arrays
        else table[key]
        for key in keys
    ]


def _is_view(value: Value, column: Any) -> bool:
    """Return whether `value` may share memory with the stored `column`. Only plain float64 is ever left unconverted."""
    return type(value) is np.ndarray and (value is column or not value.flags.owndata)


def _as_read_only(value: Any) -> Any:
    view = value.view()
    view.flags.writeable = False
    return view


def _as_series(column: Any) -> pd.Series[Any]:
    if is_polars_int128(column):
        return pd.Series(column.to_list(), dtype=object)
    if get_library_name(column) in ("pyarrow", "polars"):
        column = column.to_pandas()
    if getattr(column, "ndim", 1) == 2:
        rows = np.asarray(column)
        column = list(rows) if rows.shape[1] > 1 else pd.DataFrame(column).iloc[:, 0]
    return pd.Series(column)


def is_scalar(column: object) -> bool:
    return isinstance(column, str | bytes) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0


def slice_rows(value: Value, rows: slice) -> Value:
    """Return the `rows` of `value`, dropping unused text labels if they outnumber the rows."""
    part = take_rows(value, rows)
    if isinstance(part, Text) and not len(part.codes):
        return Text(part.codes, ())
    if isinstance(part, Text) and len(part.labels) > len(part.codes):
        # An id column has a label per row. Keeping only this block's labels makes the total work on labels linear.
        used = np.unique(part.codes[part.codes >= 0])
        codes = np.where(part.codes < 0, -1, np.searchsorted(used, part.codes))
        return Text(codes, tuple(map(part.labels.__getitem__, used.tolist())))
    return part
