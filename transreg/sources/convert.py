"""Conversion of pandas, NumPy and Python columns to the types in `columns`."""

import enum
import numbers
import uuid
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import (
    Days,
    Factor,
    Logical,
    Matrix,
    Text,
    Value,
    from_items,
    merge_zones,
)
from transreg.errors import DataError
from transreg.sources.column_types import build_unsupported_type_error, get_library_name
from transreg.sources.labels import deduplicate_labels, format_label
from transreg.sources.numbers import from_masked_numbers, from_numbers
from transreg.sources.times import get_zone_name, to_days
lazy from transreg.sources.arrow import from_arrow_like

_NUMERIC_KINDS = {"floating", "integer", "mixed-integer-float", "decimal", "empty"}
_TEMPORAL_KINDS = {"datetime", "datetime64", "date", "timedelta", "timedelta64"}
_LABEL_TYPES = (str, numbers.Real, Decimal, np.bool_, uuid.UUID, enum.Enum)  # allowed in a column of mixed objects


def to_value(name: str, column: Any, copy: bool = True) -> Value:
    """Convert `column`, called `name` in errors. With `copy`, the result shares no memory with it."""
    if is_numeric_vector(column):
        return from_numbers(column, copy)
    if isinstance(column, list | tuple | range):
        column = np.fromiter(column, object, len(column))  # NumPy's inference would turn a NaN among text into "nan"
    elif isinstance(column, pd.Categorical):
        return _to_factor(column)
    elif get_library_name(column) in ("pyarrow", "polars") or isinstance(getattr(column, "dtype", None), pd.ArrowDtype):
        return from_arrow_like(name, column, copy)
    if isinstance(column, pd.DataFrame):
        return _to_matrix(name, column.to_numpy(), tuple(map(str, column.columns)))
    if isinstance(column, np.ma.MaskedArray) and column.ndim == 1:
        column = pd.Series(pd.array(column.data)).mask(np.ma.getmaskarray(column))
    if not isinstance(column, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        column = np.asarray(column)
    if column.ndim == 2:
        return _to_matrix(name, column, tuple(str(j + 1) for j in range(column.shape[1])))
    if column.ndim != 1:
        raise DataError(f"the column {name} has {column.ndim} dimensions. Give one value for each row.")
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _to_factor(getattr(column, "array", column))
    if dtype.kind in "fiub":
        if hasattr(dtype, "numpy_dtype"):  # one of pandas' nullable types
            values = from_masked_numbers(column.to_numpy(dtype.numpy_dtype, na_value=0), np.asarray(column.isna()))
        else:
            values = from_numbers(np.asarray(column), copy)
        return Logical(values) if dtype.kind == "b" else values
    if dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype):
        return to_days(column)
    if isinstance(dtype, pd.StringDtype) or dtype.kind == "U":
        return _to_text(column)
    return _from_objects(name, np.asarray(column, object))


def is_numeric_vector(column: Any) -> bool:
    """Return whether `column` is a one-dimensional numeric ndarray, which needs only a cast."""
    return type(column) is np.ndarray and column.ndim == 1 and column.dtype.kind in "fiu"


def to_list(index: Any) -> list[Any]:
    """Return an index or array as a list. For Arrow-backed strings, pandas' `tolist` is five times slower."""
    array = getattr(index, "values", index)
    in_arrow = isinstance(array, pd.arrays.ArrowStringArray)
    return list(array.__arrow_array__().to_pylist() if in_arrow else index.tolist())


def _from_objects(name: str, objects: Any) -> Value:
    kind = pd.api.types.infer_dtype(objects, skipna=True)
    if kind == "string":
        return _to_text(objects)
    present = ~pd.isna(objects)
    kind = pd.api.types.infer_dtype(objects[present])
    try:
        if kind in _NUMERIC_KINDS or kind == "boolean":
            values = from_items(_preserve_digits(np.where(present, objects, np.nan), kind))
            return Logical(values) if kind == "boolean" else values
        if kind in _TEMPORAL_KINDS:
            times = pd.Series(objects, dtype=object).where(present, None)
            if "delta" in kind:
                return to_days(pd.to_timedelta(times))
            return Days(
                to_days(pd.to_datetime(times, utc=True)).values, True, _find_common_zone(name, objects[present])
            )
    except DataError:
        raise
    except TypeError, ValueError, OverflowError:
        raise build_unsupported_type_error(name, objects[present][0]) from None
    for item in {type(item): item for item in objects[present]}.values():
        if not isinstance(item, _LABEL_TYPES):
            raise build_unsupported_type_error(name, item)
    return _to_text(objects)


def _preserve_digits(objects: Any, kind: str) -> Any:
    """Return `objects` with integral Decimals as ints (they may be long ids), and float32 as its shortest decimal."""
    if kind == "decimal":
        return [int(x) if isinstance(x, Decimal) and x.as_tuple().exponent == 0 else x for x in objects]
    if kind != "integer" and np.float32 in set(map(type, objects)):
        return [float(str(x)) if isinstance(x, np.float32) else x for x in objects]
    return objects


def _find_common_zone(name: str, times: Any) -> str:
    time_zones = {id(time_zone): time_zone for time_zone in (getattr(time, "tzinfo", None) for time in times)}
    zones = {get_zone_name(time_zone) for time_zone in time_zones.values()}
    if "" in zones and len(zones) > 1:
        raise DataError(f"the column {name} has times with a zone and times without. Give them all the same zone.")
    return reduce(merge_zones, zones)


def _to_text(column: Any) -> Text:
    codes, distinct = pd.factorize(column)
    return _label_codes(codes, distinct)


def _to_factor(column: pd.Categorical) -> Factor:
    text = _label_codes(column.codes.copy(), column.categories)
    return Factor(text.codes, text.labels, bool(column.ordered))


def _label_codes(codes: Any, distinct: Any) -> Text:
    items = list(np.asarray(distinct)) if str(distinct.dtype).lower() == "float32" else to_list(distinct)
    return deduplicate_labels(codes, list(map(format_label, items)))


def _to_matrix(name: str, rows: Any, labels: tuple[str, ...]) -> Value:
    if len(labels) == 1:
        return to_value(name, np.asarray(rows)[:, 0])
    if rows.dtype.kind not in "fiub" or not labels:
        raise DataError(f"the column {name} is a table, so it must hold only numbers.")
    return Matrix(np.array([from_numbers(column, copy=False) for column in rows.T]), labels)
