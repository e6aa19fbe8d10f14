"""polars DataFrames, and LazyFrames, whose selected columns are collected into memory.

polars does not define the row order after a join, `group_by` or `unique` unless `maintain_order` is set, so two
executions of one query may return its rows in different orders.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy import polars as pl

from transreg.columns import Codes, Value
from transreg.errors import DataError
from transreg.passes.hashing import hash_rows
from transreg.sources.memory import MemorySource, from_table
from transreg.sources.restore import has_same_values

# Relative to a column's largest value. polars sums in parallel, so an aggregate's last bits vary between executions.
_SUMMATION_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class LazySource(MemorySource):
    """A polars query, `table`. Only selected columns are computed, and the first execution fixes the row order."""

    def select(self, names: Sequence[str], persistent: bool = True) -> MemorySource:
        new_names = [name for name in names if name not in self.cached_columns]
        new_columns = self._collect_aligned(new_names).select(new_names, persistent).cached_columns if new_names else {}
        return replace(self, cached_columns={**new_columns, **self.cached_columns}, selected=tuple(names))

    def read_stored_columns(self, names: Sequence[str]) -> dict[str, pd.Series[Any]]:
        return self._collect_aligned(names).read_stored_columns(names)

    def has_known_row_order(self) -> bool:
        return self.is_ordered and self._is_order_reproducible

    @cached_property
    def _is_order_reproducible(self) -> bool:
        """Whether another execution gives the same order. The plan does not show a shuffle, or ties in a sort."""
        return not self._query_columns or self._matches_cache(self._collect_columns(()))

    @property
    def _query_columns(self) -> Mapping[str, Value]:
        """The cached columns that came from the query, as opposed to attached arrays."""
        return {name: value for name, value in self.cached_columns.items() if self.keys[name] is not None}

    def _collect_aligned(self, names: Sequence[str]) -> MemorySource:
        """Execute the query for `names` together with the cached columns, and return its rows in the cached order.

        Rows are matched by their cached values. Rows that are equal in all of those are interchangeable.
        """
        frame = self._collect_columns(names)
        if frame.height == self.size and not self._matches_cache(frame):
            cached = self._query_columns
            permutation = np.empty(self.size, np.intp)
            permutation[_argsort_rows(cached)] = _argsort_rows(_convert_columns(frame, list(cached)))
            frame = frame[permutation]
        if not self._matches_cache(frame):
            raise DataError("the lazy frame gave different rows when it was run again. Pass frame.collect() instead.")
        return replace(from_polars_frame(frame), is_copy_on_write=False)  # only the columns outlive this source

    def _collect_columns(self, names: Sequence[str]) -> Any:
        """Return a polars DataFrame with the cached columns and `names`, from one execution of the query."""
        # Columns are selected by index, because polars reads a name such as "^x.*$" as a regular expression.
        indices = [self.names.index(name) for name in dict.fromkeys([*self._query_columns, *names])]
        return _run_query(self.table.select(pl.nth(indices)).collect)

    def _matches_cache(self, frame: Any) -> bool:
        """Return whether the polars DataFrame `frame` equals the cached columns, row by row."""
        cached = self._query_columns
        columns = _convert_columns(frame, list(cached))
        return frame.height == self.size and all(
            has_same_values(cached[name], columns[name])
            or (frame.schema[name].is_float() and _is_close(cached[name], columns[name]))
            for name in cached
        )


def from_polars_frame(frame: Any) -> MemorySource:
    """Return the source for a polars DataFrame or LazyFrame."""
    names = _run_query(lambda: frame.collect_schema().names())
    if isinstance(frame, pl.DataFrame):
        return from_table(frame.clone(), names, pd.RangeIndex(frame.height))
    row_count = _run_query(frame.select(pl.len()).collect).item()
    is_ordered = _run_query(lambda: _has_defined_order(frame._ldf.visit()))
    return LazySource(frame, {name: name for name in names}, pd.RangeIndex(row_count), is_ordered=is_ordered)


def _has_defined_order(plan: Any) -> bool:
    """Return whether polars defines the row order at the current node of `plan`.

    `plan` is the traverser that polars provides for external query engines. `LazyFrame.explain` cannot replace it,
    because it omits a join's `maintain_order`.
    """
    input_ids = plan.get_inputs()
    try:
        node = plan.view_current_node()
    except NotImplementedError:  # polars has no view of some scans and functions, none of which reorders rows
        node = None
    match type(node).__name__:
        case "Sort":
            return True
        case "Join" if "left" in node.options or "left_right" in node.options or "AsOf" in str(node.options[0]):
            input_ids = input_ids[:1]
        case "Join" if "right" in node.options or "right_left" in node.options:
            input_ids = input_ids[1:]
        case "Join":
            return False
        case "GroupBy" | "Union" if not node.maintain_order:
            return False
        case "Distinct" if not node.options[2]:  # (keep, subset, maintain_order, slice)
            return False
    for input_id in input_ids:
        plan.set_node(input_id)
        if not _has_defined_order(plan):
            return False
    return True


def _is_close(first: Any, second: Any) -> bool:
    """Return whether two float arrays differ only by the rounding of sums taken in different orders."""
    magnitude = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=_SUMMATION_TOLERANCE * magnitude, equal_nan=True)


def _argsort_rows(columns: Mapping[str, Value]) -> Codes:
    """Return the indices that sort the rows. Floats sort by value, so that rounding leaves their order unchanged."""
    return np.lexsort([value if type(value) is np.ndarray else hash_rows([value]) for value in columns.values()])


def _convert_columns(frame: Any, names: Sequence[str]) -> Mapping[str, Value]:
    return from_polars_frame(frame).select(names, persistent=False).cached_columns


def _run_query[T](query: Callable[[], T]) -> T:
    """Return `query()`, raising a failure in polars as a `DataError`."""
    try:
        return query()
    except (pl.exceptions.PolarsError, OSError) as error:
        raise DataError(f"polars could not compute the lazy frame: {error}") from error
