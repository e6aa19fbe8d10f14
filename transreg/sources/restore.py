"""Conversion from the types in `columns` back to pandas, for results that include the data's columns."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import (
    MIXED_ZONES,
    Days,
    Factor,
    Logical,
    Matrix,
    Text,
    Value,
    describe_kind,
    get_remainders,
    recode_labels,
    to_items,
)

_MICROSECONDS_PER_DAY = 86_400e6


def to_series(value: Value) -> pd.Series[Any]:
    if isinstance(value, Factor):
        return pd.Series(pd.Categorical.from_codes(value.codes, pd.Index(value.labels), value.ordered))
    if isinstance(value, Text):
        return pd.Series(np.array([*value.labels, None], object).take(value.codes))
    if isinstance(value, Matrix):
        return pd.Series(list(value.values.T))
    if isinstance(value, Logical):
        return pd.Series(value.values).astype("boolean" if np.isnan(value.values).any() else bool)
    if isinstance(value, Days):
        ticks = np.rint(value.values * _MICROSECONDS_PER_DAY).astype("m8[us]")
        times = pd.Series(ticks.view("M8[us]" if value.dated else "m8[us]"))
        zone = "UTC" if value.zone == MIXED_ZONES else value.zone
        return times.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else times
    if get_remainders(value) is None:
        return pd.Series(np.asarray(value))
    numbers = (int(number) if number % 1 == 0 else number for number in to_items(value))
    items = [None if pd.isna(number) else number for number in numbers]
    return pd.Series(items, dtype=object).convert_dtypes() if None in items else pd.Series(items)


def has_same_values(first: Value, second: Value) -> bool:
    """Return whether `first` and `second` are equal in every row.

    Labels compare by text, and missing values are equal.
    """
    if isinstance(first, Text | Factor) and isinstance(second, Text | Factor):
        return np.array_equal(first.codes, recode_labels(second, first.labels, -2))
    first_array, second_array = (np.asarray(getattr(value, "values", value)) for value in (first, second))
    if describe_kind(first) != describe_kind(second) or not np.array_equal(first_array, second_array, equal_nan=True):
        return False
    left, right = (0 if remainders is None else remainders for remainders in map(get_remainders, (first, second)))
    return bool(np.all(left == right))
