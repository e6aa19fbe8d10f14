"""Detection of edits to the user's data after a fit.

A fit copies the columns that it reads, unless they are large and their table is copy-on-write. Memory that is not
copied can still be edited through a NumPy array that the table was built on, so it is checked before it is read again.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from transreg.active_call import active_call
from transreg.columns import Floats
from transreg.errors import DataError
from transreg.passes.threads import get_thread_count, map_in_order
from transreg.sources.column_types import get_library_name, is_polars_int128

_LANE_COUNT = 1021  # of 64-bit sums in a checksum; a prime, so that periodic data does not align with the lanes
_MAX_COPIED_CELLS = 2**16  # of a pandas frame, whatever its shape


@dataclass(frozen=True, eq=False)
class SharedColumns:
    """Read-only views of the user's memory by name, each with its checksum at the time of the fit."""

    views: Mapping[str, tuple[Floats, int]]

    def add_columns(self, columns: Mapping[str, Floats]) -> SharedColumns:
        """Return these columns together with `columns`, whose checksums are computed now."""
        checksums = map_in_order(compute_buffer_checksum, columns.values(), get_thread_count())
        added = dict(zip(columns, zip(columns.values(), checksums, strict=True), strict=True))
        if call := active_call.get():
            call.verified.update((name, id(view), checksum) for name, (view, checksum) in added.items())
        return SharedColumns({**self.views, **added})

    def check_unchanged(self, names: Iterable[str]) -> None:
        """Raise `DataError` if a shared column among `names` was edited. A public call checks each only once."""
        verified = call.verified if (call := active_call.get()) else set()
        keys = [(name, id(self.views[name][0]), self.views[name][1]) for name in names if name in self.views]
        if keys := [key for key in keys if key not in verified]:
            views = [self.views[name][0] for name, _, _ in keys]
            checksums = list(map_in_order(compute_buffer_checksum, views, get_thread_count()))
            for (name, _, expected), actual in zip(keys, checksums, strict=True):
                if actual != expected:
                    raise build_changed_column_error(name)
            verified.update(keys)


def build_changed_column_error(name: str) -> DataError:
    return DataError(f"the column {name} has changed since the model was fitted. Fit it again.")


def take_frame_snapshot(
    frame: pd.DataFrame, is_shared: bool, is_fully_read: bool
) -> tuple[pd.DataFrame, Callable[[Any], bool] | None]:
    """Return a copy of `frame`, and a predicate for whether the memory of a column, given its key, was edited since.

    A frame that `is_fully_read` needs neither a deep copy nor a predicate. A small frame is copied whole. A larger one
    shares its memory, and only evenly spaced rows are copied and compared, so that the columns which a fit does not
    read add nothing that grows with the rows. If a column `is_shared`, the copy must be shallow, because its reference
    is what makes pandas copy on write.
    """
    if is_fully_read:
        return frame.copy(deep=False), None
    if (step := -(-len(frame) * len(frame.columns) // _MAX_COPIED_CELLS)) <= 1 and not is_shared:
        return frame.copy(), None
    snapshot = frame.copy(deep=False)
    editable: pd.DataFrame = snapshot.select_dtypes(exclude="string")  # strings cannot be edited in place
    sample = editable.iloc[::step].copy()
    return snapshot, lambda key: key in sample.columns and not sample[key].equals(snapshot[key].iloc[::step])


def take_table_snapshot(table: Any, keys: Iterable[object]) -> tuple[Any, Callable[[Any], bool]]:
    """Return a shallow copy of a dict, polars or Arrow `table`, and a predicate for edits to the columns `keys`."""
    snapshot = {key: _detach_column(column) for key, column in table.items()} if isinstance(table, dict) else table
    checksums = {key: compute_buffer_checksum(snapshot[key]) for key in keys}
    return snapshot, lambda key: key in checksums and checksums[key] != compute_buffer_checksum(snapshot[key])


def compute_buffer_checksum(column: Any) -> int:
    """Return a checksum of the memory behind `column`, at the cost of a sum, or 0 if its storage is immutable.

    pandas' copy-on-write does not make this redundant: `DataFrame(array, copy=False)` follows edits to `array`.
    """
    if get_library_name(column) == "polars":  # only primitive numbers can share memory with NumPy
        is_primitive = column.dtype.is_float() or (column.dtype.is_integer() and not is_polars_int128(column))
        column = column.to_arrow() if is_primitive else None
    elif isinstance(getattr(column, "dtype", None), pd.ArrowDtype):
        column = getattr(column, "array", column).__arrow_array__()
    if get_library_name(column) == "pyarrow":
        column = column.columns[0] if hasattr(column, "columns") else column
        chunks = [chunk for chunk in getattr(column, "chunks", [column]) if _is_primitive(chunk.type) and len(chunk)]
        return hash(tuple(_checksum_bytes(np.frombuffer(chunk.buffers()[1], np.uint8)) for chunk in chunks))
    column = column.values if isinstance(column, pd.Series | pd.DataFrame) else column
    if isinstance(column, pd.Categorical):
        column = column.codes
    elif isinstance(column, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
        column = column.view("i8")
    elif isinstance(column, pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray):
        buffers = column.to_numpy(column.dtype.numpy_dtype, na_value=0), column.isna()  # type: ignore[union-attr]
        return hash(tuple(map(compute_buffer_checksum, buffers)))
    if not isinstance(column, np.ndarray):
        is_mutable = isinstance(column, pd.api.extensions.ExtensionArray) and column.dtype.kind in "fiubmM"
        return compute_buffer_checksum(pd.util.hash_array(column)) if is_mutable else 0
    if column.dtype.hasobject:
        return zlib.crc32(column.tobytes())  # the objects' addresses
    return _checksum_bytes(np.ascontiguousarray(column).reshape(-1).view(np.uint8))


def _detach_column(column: Any) -> Any:
    """Return `column`, or a shallow copy if it is a list or a polars Series, whose items can be assigned."""
    if isinstance(column, list):
        return column.copy()
    return column.clone() if get_library_name(column) == "polars" else column


def _is_primitive(arrow_type: Any) -> bool:
    return str(arrow_type).startswith(("double", "float", "int", "uint", "timestamp", "duration"))


def _checksum_bytes(data: Any) -> int:
    """Return the CRC-32 of the lane sums of the uint8 array `data`, followed by the bytes that fill no row of lanes."""
    tail_start = len(data) - len(data) % (8 * _LANE_COUNT)
    sums = data[:tail_start].view(np.uint64).reshape(-1, _LANE_COUNT).sum(axis=0) if tail_start else b""
    return zlib.crc32(data[tail_start:], zlib.crc32(sums))
