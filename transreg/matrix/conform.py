"""Validation of new data: it must have each column that the design reads, with the type that the design learned."""

from collections.abc import Mapping

import numpy as np

from transreg.columns import (
    Codes,
    Days,
    Factor,
    Logical,
    Matrix,
    Text,
    Value,
    build_missing_column,
    describe_kind,
    is_missing,
    recode_labels,
    take_rows,
)
from transreg.errors import DataError, format_list, suggest_name
from transreg.printing import as_character
from transreg.sources import Source, open_source
from transreg.transforms.text import as_text, match_numeric_labels
from transreg.transforms.zones import to_time_zone

UNSEEN_CODE = -2


def open_new_data(data: object, inputs: Mapping[str, Value]) -> Source:
    """Return `data` as a source of the columns `inputs`. Raise DataError if one is absent."""
    source = open_source(data)
    available = set(source.names)
    for name in inputs:
        if name == "(offset)" and name not in available:
            raise DataError('the offset was an array, so new rows have none. Refit with a column, as offset="name".')
        if name not in available:
            raise DataError(f"the new data has no column named {name}.{suggest_name(name, available - set(inputs))}")
    return source.with_expected_types(inputs).select(tuple(inputs), persistent=False)


def conform_column(name: str, value: Value, prototype: Value) -> Value:
    """Return the column `value` with the type of `prototype`. Raise DataError if more than its storage differs."""
    if isinstance(value, np.ndarray) and isinstance(prototype, np.ndarray):
        return value
    if isinstance(value, Days) and isinstance(prototype, Days) and value.dated and prototype.dated:
        if value.zone not in ("", "UTC") and not prototype.zone:
            raise DataError(
                f"the column {name} had no time zone when the model was fitted, but now has {value.zone}. "
                "Take it off with .dt.tz_localize(None), or with .dt.tz_convert(None) if the fitted times were UTC."
            )
        return value if value.zone == prototype.zone else to_time_zone(value, prototype.zone)
    if (
        type(value) is type(prototype)
        and not isinstance(value, Factor)
        and _describe_shape(value) == _describe_shape(prototype)
    ):
        return value
    if isinstance(prototype, Factor) and isinstance(
        value, np.ndarray
    ):  # categories such as 4, 6 and 8, typed as numbers
        value = as_text(value)
    if isinstance(prototype, Factor) and isinstance(value, Logical):
        value = Text(np.nan_to_num(value.values, nan=-1).astype(np.intp), ("FALSE", "TRUE"))
    if isinstance(value, Text | Factor) and isinstance(prototype, Text):
        return Text(value.codes, value.labels)
    if isinstance(value, Text | Factor) and isinstance(prototype, Factor):
        value = match_numeric_labels(value, prototype.labels)
        codes = recode_labels(value, prototype.labels, UNSEEN_CODE)
        if codes is not value.codes:
            check_known_levels(name, value, codes, prototype.labels)
        return Factor(codes, prototype.labels, prototype.ordered, prototype.contrast)
    missing = is_missing(value)
    if missing.all():  # an all-missing column has no type
        return build_missing_column(prototype, len(missing))
    raise DataError(
        f"the column {name} held {describe_kind(prototype)}{_describe_shape(prototype)} when the model was fitted, "
        f"but now holds "
        f"{describe_kind(value)}{_describe_shape(value)}{_describe_first_value(take_rows(value, ~missing))}. "
        "Convert it to match."
    )


def check_known_levels(name: str, value: Text | Factor, codes: Codes, levels: tuple[str, ...]) -> None:
    """Raise DataError if `codes`, the result of recoding `value` to `levels`, contains `UNSEEN_CODE`."""
    if len(codes) and codes.min() == UNSEEN_CODE:
        unseen = [value.labels[code] for code in np.unique(value.codes[codes == UNSEEN_CODE])]
        raise DataError(
            f"{name} has the value {format_list([repr(label) for label in unseen])}, which no fitted row had."
            f"{suggest_name(unseen[0], levels)} Its levels are {format_list(levels)}."
        )


def _describe_shape(value: Value) -> str:
    if isinstance(value, Days):
        return "" if value.dated else " of time"
    return f" of {len(value.labels)} columns" if isinstance(value, Matrix) else ""


def _describe_first_value(value: Value) -> str:
    if isinstance(value, Text | Factor):
        return f", such as {value.labels[value.codes[0]]!r}"
    if isinstance(value, Logical):
        return f", such as {bool(value.values[0])}"
    return f", such as {as_character(float(value[0]))}" if isinstance(value, np.ndarray) else ""
