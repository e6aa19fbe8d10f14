"""Assembly of results as pandas frames and Series."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks  # type: ignore[import-not-found]

from transreg.columns import Floats
from transreg.sources.source import (
    Block,
    BlockResult,
    DeferredValues,
    RowErrors,
    Source,
    merge_row_errors,
    warn_row_errors,
)


def gather_row_results(
    data: Source,
    compute: Callable[[Block], BlockResult],
    names: Sequence[str] | None,
    index: pd.Index[Any],
    input_columns: Mapping[str, pd.Series[Any]],
) -> Any:
    """Return the complete row result of `compute` for `data`, whose blocks are computed in this process.

    `names` are the result's columns, or None for a Series. `input_columns` are inserted before them.
    """
    values = np.empty((1 if names is None else len(names), len(index)))
    is_included = np.ones(len(index), bool)

    def write_block(block: Block) -> RowErrors:
        result, rows = compute(block), slice(block.start, block.start + block.size)
        if isinstance(result.values, DeferredValues):
            result.values.write(values[:, rows])
        else:
            values[:, rows] = result.values
        if result.is_included is not None:
            is_included[rows] = result.is_included
        return result.row_errors

    warn_row_errors(data.reduce(write_block, merge_row_errors))
    if input_columns:
        columns = pd.DataFrame({name: column.array for name, column in input_columns.items()}, index.view())
        return pd.concat([columns, label_values(values, columns.index, names)], axis=1)[is_included]
    if np.count_nonzero(is_included) == len(is_included):
        return label_values(values, index.view(), names)
    return label_values(values.compress(is_included, axis=1), index[is_included], names)


def label_values(values: Any, index: pd.Index[Any], names: Sequence[str] | None) -> Any:
    """Return `values`, of shape (columns, rows), as a frame with the columns `names`, or as a Series for None."""
    if names is None:
        return pd.Series(values[0], index, copy=False)
    return pd.DataFrame(values.T, index, as_index(tuple(names)), copy=False)


def build_frame(columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return a frame of the arrays `columns`.

    The names are set afterwards, because pandas builds a text index slowly.
    """
    arrays = dict(enumerate(columns.values()))
    frame = pd.DataFrame(arrays, pd.RangeIndex(len(arrays[0])), copy=False)
    frame.columns = as_index(tuple(columns))
    return frame


def build_labelled_frame(name: str, labels: tuple[str, ...], columns: Mapping[str, Floats]) -> pd.DataFrame:
    """Return a frame of the text column `name`, which holds `labels`, followed by the float `columns`.

    It is assembled from blocks, because the validation in pandas' constructor is a tenth of the calls of a small fit.
    """
    text = _build_index(labels).array.copy() if labels else pd.array([], "str")
    blocks = [(text, np.arange(1)), (np.array(list(columns.values()), float), np.arange(1, len(columns) + 1))]
    return create_dataframe_from_blocks(blocks, _build_range_index(len(labels)).view(), as_index((name, *columns)))  # type: ignore[no-any-return]


def as_index(labels: tuple[str, ...]) -> pd.Index[Any]:
    return _build_index(labels).view()  # a view, because a user may set its name


@lru_cache(maxsize=64)
def _build_range_index(row_count: int) -> pd.Index[Any]:
    return pd.RangeIndex(row_count)


@lru_cache(maxsize=64)
def _build_index(labels: tuple[str, ...]) -> pd.Index[Any]:
    return pd.Index(labels)
