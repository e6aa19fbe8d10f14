"""Conversion of Arrow columns to the types in `columns`. polars frames and Parquet files use it too."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from transreg.columns import EXACT_INTEGER_LIMIT, Codes, Factor, Floats, Logical, Text, Value, from_items, recode_labels
from transreg.errors import DataError, format_list
from transreg.printing.collation import compute_collation_key
from transreg.sources.column_types import build_unsupported_type_error, get_library_name, is_polars_int128
from transreg.sources.labels import deduplicate_labels, format_label
from transreg.sources.numbers import from_masked_numbers, from_numbers
from transreg.sources.times import to_days

_ENUM_KEY, _CATEGORICAL_KEY = b"_PL_ENUM", b"_PL_CATEGORICAL"  # prefixes of polars' field metadata keys


def from_arrow_like(name: str, column: Any, copy: bool) -> Value:
    """Convert a polars Series, an Arrow-backed pandas column, an Arrow array or a one-column table."""
    if get_library_name(column) == "polars":
        column = _from_polars(name, column)
    if isinstance(column, pa.Table):
        return from_arrow(name, column[0], copy, column.field(0))
    return from_arrow(name, column if get_library_name(column) == "pyarrow" else pa.array(column), copy)


def from_arrow(name: str, column: Any, copy: bool = True, field: Any = None) -> Value:
    """Convert the Arrow array or chunked array `column`. The metadata of `field` identifies polars' category types."""
    arrow_type = column.type
    if types.is_integer(arrow_type) and column.null_count:
        return from_masked_numbers(_to_numpy(column.fill_null(0)), _to_numpy(column.is_null()))
    if types.is_integer(arrow_type) or types.is_float32(arrow_type) or types.is_float16(arrow_type):
        return from_numbers(_to_numpy(column))
    if types.is_floating(arrow_type) or types.is_null(arrow_type):
        return as_floats(column, copy)
    if types.is_boolean(arrow_type):
        return Logical(as_floats(column))
    if types.is_decimal(arrow_type):
        return parse_numbers(column.cast(pa.string()))  # the direct cast does not give the nearest float
    if types.is_timestamp(arrow_type) or types.is_date(arrow_type) or types.is_duration(arrow_type):
        zone = getattr(arrow_type, "tz", None) or ""
        return replace(to_days(_to_numpy(column)), zone="UTC" if zone == "+00:00" else zone)
    if is_text(arrow_type):
        return _to_text(_combine_chunks(pc.dictionary_encode(column)))
    if types.is_dictionary(arrow_type):
        return _to_factor(name, column, field)
    if types.is_run_end_encoded(arrow_type):
        return from_arrow(name, pc.run_end_decode(column))
    if (extension := getattr(arrow_type, "extension_name", "")) == "arrow.uuid":
        strings = [None if item is None else str(item) for item in column.to_pylist()]
        return from_arrow(name, pa.array(strings, pa.string()))
    if extension == "pandas.period":
        return to_days(column.to_pandas())
    raise build_unsupported_type_error(name, next(iter(column.drop_null()[:1].to_pylist()), arrow_type))


def parse_numbers(cells: Any, values: Floats | None = None) -> Floats:
    """Return the strings `cells` as numbers, with long integers exact. `values` is their float64 cast, if available."""
    values = as_floats(cells) if values is None else values
    if not (np.abs(values) >= EXACT_INTEGER_LIMIT).any():
        return values
    try:
        return from_arrow("", cells.cast(pa.int64()))  # type: ignore[return-value]
    except pa.ArrowInvalid:  # some exceed int64, or are not integers
        is_long_integer = _to_numpy(pc.match_substring_regex(cells, r"^[-+]?\d{16,31}$").fill_null(False))
        items = values.astype(object)
        items[is_long_integer] = list(map(int, cells.filter(is_long_integer).to_pylist()))
        return from_items(items)


def as_floats(column: Any, copy: bool = False) -> Floats:
    values: Floats = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values.copy() if copy and not values.flags.owndata else values  # Arrow may be a view of a numpy array


def is_text(arrow_type: Any) -> bool:
    return bool(types.is_string(arrow_type) or types.is_large_string(arrow_type) or types.is_string_view(arrow_type))


def get_dictionary_codes(encoded: Any) -> Codes:
    indices = encoded.indices
    if not indices.null_count and types.is_signed_integer(indices.type):
        return np.asarray(indices.to_numpy())
    return np.asarray(indices.cast(pa.int32()).fill_null(-1).to_numpy())


def from_text_dictionary(encoded: Any) -> Text:
    """Return as `Text` the strings `encoded`, which are dictionary-encoded only to save space."""
    if len(encoded.dictionary) > len(encoded):  # an id column: keep the work on labels linear
        encoded = encoded.dictionary_decode().dictionary_encode()
    return _to_text(encoded)


def is_alphabetical(field: Any) -> bool:
    """Return whether `field` is a polars Categorical, whose dictionary order is arbitrary, so that it sorts as text."""
    return _has_metadata_key(field, _CATEGORICAL_KEY) and not _has_metadata_key(field, _ENUM_KEY)


def merge_levels(name: str, parts: Iterable[tuple[str, ...]], ordered: bool) -> tuple[str, ...]:
    """Return one order of the levels of the factor `name` that is consistent with each chunk's or file's in `parts`.

    If there is none, an `ordered` factor is an error, and any other has its levels in order of appearance.
    """
    level_lists = list(dict.fromkeys(parts)) or [()]
    union = tuple(dict.fromkeys(label for labels in level_lists for label in labels))
    candidates = [max(level_lists, key=len), *_list_sort_orders(union), union] if len(level_lists) > 1 else [union]
    for levels in candidates:
        code_by_label = {label: code for code, label in enumerate(levels)}
        if len(levels) == len(union) and all(
            list(part_levels) == sorted(part_levels, key=code_by_label.__getitem__) for part_levels in level_lists
        ):
            return levels
    if ordered:
        raise DataError(
            f"{name} is an ordered category, but parts of the data order its levels ({format_list(union)}) "
            f"differently. "
            "Give every part the same categories."
        )
    return union


def _from_polars(name: str, column: Any) -> Any:
    if not hasattr(column, "to_frame") or str(column.dtype) == "Object":
        raise DataError(f"the column {name} must be a polars Series of numbers, text, categories or dates.")
    if is_polars_int128(column):
        return pa.array(column.cast(str)).cast(pa.string()).cast(pa.decimal256(39))
    return pa.table(column.to_frame())


def _to_numpy(column: Any) -> Any:
    return column.to_numpy(zero_copy_only=False)


def _list_sort_orders(labels: tuple[str, ...]) -> list[tuple[str, ...]]:
    try:
        return [tuple(sorted(labels, key=float)), tuple(sorted(labels))]
    except ValueError:
        return [tuple(sorted(labels))]


def _to_factor(name: str, column: Any, field: Any) -> Factor:
    # polars exports an Enum as ordered, but it is polars' ordinary factor type, so it gets treatment contrasts.
    ordered = column.type.ordered and not _has_metadata_key(field, _ENUM_KEY)
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    parts = [_to_text(chunk) for chunk in chunks] or [Text(np.empty(0, np.intp), ())]
    if is_alphabetical(field):
        levels = tuple(sorted({label for part in parts for label in part.labels}, key=compute_collation_key))
    else:
        levels = merge_levels(name, (part.labels for part in parts), ordered)
    return Factor(np.concatenate([recode_labels(part, levels) for part in parts]), levels, ordered)


def _to_text(encoded: Any) -> Text:
    extended = isinstance(encoded.dictionary.type, pa.ExtensionType)  # such as the intervals of pandas' cut
    items = encoded.dictionary.to_pandas().tolist() if extended else encoded.dictionary.to_pylist()
    if types.is_float32(encoded.dictionary.type):
        items = list(_to_numpy(encoded.dictionary))
    if is_text(encoded.dictionary.type) and not encoded.dictionary.null_count:
        return deduplicate_labels(get_dictionary_codes(encoded), items)
    return deduplicate_labels(
        get_dictionary_codes(encoded), [None if i is None or i != i else format_label(i) for i in items]
    )


def _combine_chunks(column: Any) -> Any:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _has_metadata_key(field: Any, prefix: bytes) -> bool:
    return field is not None and any(key.startswith(prefix) for key in field.metadata or ())
