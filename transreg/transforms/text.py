"""Formatting of numbers and dates as labels, and parsing of labels."""

import math
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial

import numpy as np
import pandas as pd

from transreg.columns import (
    MIXED_ZONES,
    Codes,
    Days,
    Factor,
    Floats,
    Logical,
    Text,
    Value,
    get_remainders,
    to_items,
    with_remainders,
)
from transreg.errors import TransregError
from transreg.printing.numbers import as_character, format_level_label
from transreg.transforms.expression import as_numbers
from transreg.transforms.zones import MILLISECONDS_PER_DAY, NaiveTime, load_time_zone, to_time_zone

_DECIMAL_PATTERN = re.compile(r"-?\d{1,8}\.\d+")
_ROUND_NUMBER_PATTERN = re.compile(r"-?(\d{1,28}000|\d(\.\d+)?e\+[0-3]\d)", re.ASCII)
_EPOCH = datetime(1970, 1, 1)
_NUMBER_PATTERN = re.compile(r"\s*[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)\s*", re.IGNORECASE | re.ASCII)


def as_text(value: Value) -> Text | Factor:
    """Return the column `value` as text, as R's `as.character` does. Numbers that format identically share a label."""
    if isinstance(value, Text | Factor):
        return value
    codes, distinct = factorize_numbers(as_numbers(value))
    return merge_duplicate_labels(codes, list(map(get_label_formatter(value), to_items(distinct))))


def factorize_numbers(numbers: Floats) -> tuple[Codes, Floats]:
    """Return each row's index among the distinct `numbers`, or -1 if it is missing, and those distinct numbers."""
    if (remainders := get_remainders(numbers)) is None:
        return pd.factorize(np.asarray(numbers))
    codes, pairs = pd.factorize(numbers + 1j * remainders)
    return codes, with_remainders(pairs.real.copy(), pairs.imag.copy())


def match_numeric_label(label: str, known_labels: Container[str]) -> str:
    """Return the form of `label` that is in `known_labels`, or `label` itself if there is none.

    A number can have two labels: "1e+05" and "100000", or a float32's shortest form and its 15-digit form.
    """
    if (
        label not in known_labels
        and _DECIMAL_PATTERN.fullmatch(label)
        and str(as_float32 := np.float32(label)) == label
    ):
        widened = as_character(float(as_float32))
        return widened if widened in known_labels else label
    if label in known_labels or not _ROUND_NUMBER_PATTERN.fullmatch(label):
        return label
    number = int(float(label)) if "e" in label else int(label)
    variants = (str(number), as_character(number)) if float(as_character(number)) == number else ()
    return next((other for other in variants if other in known_labels), label) if label in variants else label


def match_numeric_labels[T: Text | Factor](text: T, levels: Sequence[str]) -> T:
    """Return `text` with each numeric label in the form that it has in `levels`."""
    if text.labels == levels:
        return text
    if (known_labels := set(levels)).issuperset(text.labels):
        return text
    merged = merge_duplicate_labels(text.codes, [match_numeric_label(label, known_labels) for label in text.labels])
    return replace(text, codes=merged.codes, labels=merged.labels)


def merge_duplicate_labels(codes: Codes, labels: Sequence[str]) -> Text:
    """Return the `Text` for `codes` into `labels`, with equal labels merged."""
    code_by_label = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    if len(code_by_label) < len(labels):
        codes = np.array([*map(code_by_label.get, labels), -1], np.intp).take(codes)
    return Text(codes, tuple(code_by_label))


def get_label_formatter(prototype: Value) -> Callable[[float], str]:
    """Return the function that formats one number of a column of the type of `prototype`."""
    if isinstance(prototype, Logical):
        return lambda x: "TRUE" if x else "FALSE"
    return (
        partial(format_date_label, zone=prototype.zone)
        if isinstance(prototype, Days) and prototype.dated
        else _format_number_cached
    )


_format_number_cached = lru_cache(maxsize=2**14, typed=True)(format_level_label)  # blocks repeat the same values


def to_datetime(days: float) -> datetime:
    try:
        return _EPOCH + timedelta(milliseconds=round(days * MILLISECONDS_PER_DAY))
    except OverflowError:
        raise TransregError(f"{as_character(days)} days from 1970 is not a date in the years 1 to 9999.") from None


def format_date_label(days: float, zone: str = "") -> str:
    """Return `days` since 1970 as a local date and time in `zone`. A repeated local time has the suffix " (again)"."""
    zone_info = None if zone in ("", MIXED_ZONES) else load_time_zone(zone)
    try:
        timestamp = to_datetime(days)
        if zone_info:
            timestamp = timestamp.replace(tzinfo=UTC).astimezone(zone_info).replace(tzinfo=None)
    except TransregError, OverflowError:
        return as_character(days)
    formatted = timestamp.isoformat(" ", "milliseconds").removesuffix(".000").removesuffix(" 00:00:00")
    return f"{formatted} (again)" if timestamp.fold else formatted


def parse_iso_date(text: str, zone: str = "") -> float:
    """Return the ISO date or time `text` as days since 1970. If it has no UTC offset, it is a local time in `zone`."""
    try:
        timestamp = datetime.fromisoformat(text.strip().replace("/", "-"))
    except ValueError:
        raise TransregError(f'"{text}" is not a date. Write it as in "2024-01-31" or "2024-01-31 18:30".') from None
    if timestamp.tzinfo:
        timestamp, zone = timestamp.astimezone(UTC).replace(tzinfo=None), ""
    day_count, time_of_day = divmod(timestamp - _EPOCH, timedelta(days=1))
    days = day_count + time_of_day / timedelta(days=1)  # the same rounding as in a date column
    return to_instant(NaiveTime(days), zone)


def to_instant(time: str | float, zone: str) -> float:
    """Return the constant `time` as days since 1970, as a date column in `zone` represents it."""
    if isinstance(time, NaiveTime) and zone:
        return float(to_time_zone(Days(np.array([time]), True), zone).values[0])
    return parse_iso_date(time, zone) if isinstance(time, str) else float(time)


def parse_number(text: str) -> float:
    """Return the number written in `text`, or NaN."""
    return float(text) if _NUMBER_PATTERN.fullmatch(text) else math.nan


def list_used_labels(value: Text | Factor) -> list[str]:
    is_used = np.zeros(len(value.labels) + 1, bool)
    is_used[value.codes] = True
    return [value.labels[code] for code in np.flatnonzero(is_used[:-1]).tolist()]
