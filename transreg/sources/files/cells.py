"""Parsing a column of text cells into typed values.

A *cell format* is one way to parse a column: a decimal mark, a `strptime` format, or one of the constants below.
"""

import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from transreg.columns import Days, Floats, Value, merge_zones, take_rows
from transreg.sources.arrow import as_floats, from_arrow, get_dictionary_codes, parse_numbers
from transreg.sources.files.options import DataFile
from transreg.sources.labels import deduplicate_labels

TEXT, BOOLEAN, ISO_DATE, ISO_DATE_WITH_ZONE, DURATION = "text", "boolean", "ISO", "ISO with a zone", "duration"
DECIMAL_MARKS = (".", ",")
COMMON_MISSING_MARKERS = ("n/a", "N/A", "n.a.", "N.A.", "na", "null", "NULL", "Null", "<NA>", "NaT", "\\N", ".")

_SPACES = r" \x{a0}\x{202f}\x{2009}"
_ISO_PATTERN = r"^(\d{4})[-/](\d\d?)[-/](\d\d?)"
_UTC_OFFSET_PATTERN = r":\d\d(?:\.\d+)? ?(?P<offset>Z|[-+]\d\d(?::?\d\d)?)$"
_DURATION_PATTERN = (
    r"^(-?\d+ days? \+?)?\d+:[0-5]\d:[0-5]\d(\.\d+)?$"  # a time of day, or a duration as pandas writes it
)
_ZERO_PADDED_PATTERN = r"^0+[1-9]\d*$"
_TIME_PATTERN = r"(?:([ T,]+)\d\d?:\d\d(:\d\d)?(\.\d+)?( ?[ap]m)?)?"
_DATE_PATTERN = (
    r"(?i)(\d{1,4}|[a-z]{3,9})([-/. ]+|(?=[a-z]{3}\d{4}))(\d\d?|[a-z]{3,9})([-/., ]+|(?<=\d[a-z]{3}))(\d{1,4})"
)
_MAX_INFERRED_YEAR = 2039  # a two-digit year that would be later may belong to the previous century
_PROBE_CELL_COUNT = 8  # a failing cast is slow, so it is tried on this many cells first

# The formats that parse every cell, starting with the one that was used. None if all cells are missing.
type CellFormats = tuple[str, ...] | None


def parse_column(
    cells: Any,
    options: DataFile,
    decimal_marks: tuple[str, ...] = (),
    cell_format: str | None = None,
    allow_leading_zeros: bool = False,
) -> tuple[Value, CellFormats]:
    """Return an Arrow string array as numbers, booleans, dates or durations if all cells parse, and otherwise as text.

    The result is also text if the matching formats give different values, unless `decimal_marks`, the marks observed
    in the file, select one. `cell_format` forces a format. Without `allow_leading_zeros`, a cell such as 007 makes the
    column text, because as a number it would be merged with 7.
    """
    # The common markers apply only to typed columns: in text, n/a may be a level.
    markers = (*options.missing_markers, *COMMON_MISSING_MARKERS) if options.missing_markers else ()
    if cell_format in (None, "."):
        numbers = _parse_unformatted_numbers(cells, options, markers, decimal_marks, allow_leading_zeros)
        if numbers is not None:
            prefers_comma = decimal_marks == (",",) and not _has_match(cells, r"\.")
            return numbers, DECIMAL_MARKS[::-1] if prefers_comma else DECIMAL_MARKS
    encoded = cells.dictionary_encode()
    # Arrow does not unquote a field that starts with a space.
    unquoted = pc.replace_substring_regex(encoded.dictionary, r'^ +"(.*)" *$', r"\1")
    codes, labels = get_dictionary_codes(encoded), _mask_missing(unquoted, options.missing_markers)
    typed_labels = _mask_missing(labels, markers)
    probe = typed_labels.drop_null()[:_PROBE_CELL_COUNT]
    candidates = []
    if cell_format != TEXT and len(probe):
        candidates = [cell_format] if cell_format else list_cell_formats(probe[0].as_py(), options)
    parses = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate not in decimal_marks):
        if parse_labels(probe, candidate, options).null_count:
            continue
        if candidate in DECIMAL_MARKS and not allow_leading_zeros and _has_match(typed_labels, _ZERO_PADDED_PATTERN):
            continue
        if (parsed := parse_labels(typed_labels, candidate, options)).null_count == typed_labels.null_count:
            parses[candidate] = parsed
    if parses:
        preferred_format, parsed = next(iter(parses.items()))
        # With no comma in the column and no mark observed elsewhere, 1.234 has a decimal point.
        is_mark_known = len(decimal_marks) == 1 or not (decimal_marks or _has_match(typed_labels, ","))
        if (preferred_format in DECIMAL_MARKS and is_mark_known) or all(map(parsed.equals, parses.values())):
            return take_rows(_to_column_value(parsed, typed_labels, options), codes), tuple(parses)
    text_labels = (labels if cell_format in (None, TEXT) else typed_labels).to_pylist()
    text = deduplicate_labels(codes, [None if label is None else normalise_label(label) for label in text_labels])
    return text, tuple(parses) if len(probe) else None


def list_cell_formats(label: str, options: DataFile) -> list[str]:
    """Return the formats that a column containing `label` could have."""
    if label.lower() in ("true", "false"):
        return [BOOLEAN]
    if options.dates and not label.isdigit() and not parse_labels(pa.array([label]), options.dates, options).null_count:
        return [options.dates]
    if re.match(_DURATION_PATTERN, label):
        return [DURATION]
    if re.match(_ISO_PATTERN + "[^mM]*$", label):  # without AM or PM
        date_formats = [ISO_DATE_WITH_ZONE if re.search(_UTC_OFFSET_PATTERN, label) else ISO_DATE]
    else:
        date_formats = list_date_formats(label)
    requested_formats = [date_format for date_format in date_formats if date_format.startswith(options.dates or "")]
    return (requested_formats or date_formats) + ([options.decimal] if options.decimal else list(DECIMAL_MARKS))


def list_date_formats(label: str) -> list[str]:
    """Return the `strptime` formats with the punctuation of `label`, one for each order of day, month and year."""
    if not (match := re.fullmatch(_DATE_PATTERN + _TIME_PATTERN, label)):
        return []
    first, first_separator, second, second_separator, third, time_separator, seconds, fraction, am_pm = match.groups("")
    time_format = ""
    if time_separator:
        time_format = time_separator + ("%I:%M" if am_pm else "%H:%M")
        time_format += (":%S" if seconds else "") + (".%f" if fraction else "") + (f"{am_pm[:-2]}%p" if am_pm else "")
    starts_with_year, has_month_name = first.isdigit() and len(first) > 2, not (first + second).isdigit()
    year_code = "Y" if starts_with_year or len(third) > 2 else "y"
    orders = ["ymd"] if starts_with_year else ["dmy", "mdy"]
    if year_code == "y" and first_separator != "." and not has_month_name:
        orders.append("ymd")
    month_codes = "bB" if has_month_name else "m"
    directives = (order.replace("y", year_code).replace("m", code) for order in orders for code in month_codes)
    return [
        f"%{codes[0]}{first_separator}%{codes[1]}{second_separator}%{codes[2]}{time_format}" for codes in directives
    ]


def parse_labels(labels: Any, cell_format: str, options: DataFile) -> Any:
    """Return an Arrow array that is null where a label does not match `cell_format`. Numbers are normalised strings."""
    if cell_format in DECIMAL_MARKS:
        return _normalise_numbers(labels, cell_format, options)
    if cell_format == BOOLEAN:
        return pc.index_in(pc.ascii_lower(labels), pa.array(["false", "true"])).cast(pa.bool_())
    if cell_format == DURATION:
        return pa.array(pd.to_timedelta(_keep_matches(labels, _DURATION_PATTERN).to_pandas(), errors="coerce"))
    labels = _keep_matches(labels, r"\d")  # pandas parses "today" and "now" as the current time under any format
    if cell_format in (ISO_DATE, ISO_DATE_WITH_ZONE):
        has_zone = cell_format == ISO_DATE_WITH_ZONE
        labels = pc.replace_substring_regex(_keep_matches(labels, _ISO_PATTERN), _ISO_PATTERN, r"\1-\2-\3")
        if (times := _try_cast(labels, pa.timestamp("us", "UTC" if has_zone else None))) is not None:
            return times
        labels = _keep_where(labels, pc.equal(pc.match_substring_regex(labels, _UTC_OFFSET_PATTERN), has_zone))
        cell_format = "ISO8601"
    try:
        times = pd.to_datetime(labels.to_pandas(), format=cell_format, errors="coerce", utc=True)
    except ValueError, re.error:  # an invalid format parses nothing, and the cells are reported as unparsed dates
        return pa.nulls(len(labels))
    is_century_inferred = "%y" in cell_format and not (options.dates and cell_format.startswith(options.dates))
    return pa.array(times.mask(times.dt.year > _MAX_INFERRED_YEAR) if is_century_inferred else times)


def normalise_label(label: str) -> str:
    """Return `label` with NFC accents, ordinary spaces and LF line breaks, so that identical-looking text is equal."""
    label = label.replace("\r\n", "\n")
    return label if label.isascii() else unicodedata.normalize("NFC", label).replace("\xa0", " ")


def _parse_unformatted_numbers(
    cells: Any, options: DataFile, markers: tuple[str, ...], decimal_marks: tuple[str, ...], allow_leading_zeros: bool
) -> Floats | None:
    """Return `cells` as numbers if a direct cast is correct, which is the common case, and otherwise None."""
    probe = _mask_missing(cells[:_PROBE_CELL_COUNT], markers)
    if _try_cast(probe, pa.float64()) is None:
        return None
    may_use_comma = options.decimal == "," or (
        "," in decimal_marks and parse_labels(probe, ",", options).null_count == probe.null_count
    )
    if may_use_comma and _has_match(cells, "[.,]"):
        return None
    has_numeric_marker = any(re.search(r"\d|inf", marker, re.I) for marker in options.missing_markers)
    numbers = None if has_numeric_marker else _try_cast(cells, pa.float64())
    if numbers is None:
        cells = _mask_missing(cells, markers)
        numbers = _try_cast(cells, pa.float64())
    if numbers is None or numbers.null_count == len(numbers):
        return None
    values = as_floats(numbers)
    is_integer = (values >= 1) & (values == np.floor(values))
    if not allow_leading_zeros and is_integer.any():
        integers_from_zero = cells.filter(pc.and_(pc.starts_with(cells, "0"), is_integer))
        if _has_match(integers_from_zero, _ZERO_PADDED_PATTERN):
            return None
    return _mask_missing_codes(cells, values, options)


def _normalise_numbers(labels: Any, decimal_mark: str, options: DataFile) -> Any:
    """Return `labels` with a decimal point and no symbols or thousands separators, and null where not a number."""
    if options.symbols:
        symbols = "|".join(map(re.escape, sorted(options.symbols, key=len, reverse=True)))
        labels = pc.replace_substring_regex(labels, f"^([-+]?)(?:{symbols})[{_SPACES}]*", r"\1")
        labels = pc.replace_substring_regex(labels, f"[{_SPACES}]*(?:{symbols})$", "")
    separators = (options.thousands or ".,' ").replace(decimal_mark, "").replace(" ", _SPACES).replace("'", "'\u2019")
    group_size = "2,3" if decimal_mark == "." or options.thousands else "3"  # Indian grouping is 12,34,567
    integer = rf"(\d+|[1-9]\d{{0,2}}([{separators}]\d{{{group_size}}})*[{separators}]\d{{3}})"
    number = rf"(?i)^[-+]?(({integer}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
    labels = _keep_matches(pc.replace_substring(labels, "\u2212", "-"), number)
    return pc.replace_substring(pc.replace_substring_regex(labels, f"[{separators}]", ""), decimal_mark, ".")


def _to_column_value(parsed: Any, labels: Any, options: DataFile) -> Value:
    """Convert a result of `parse_labels`. A time zone is recovered from the UTC offsets in `labels`."""
    if pa.types.is_string(parsed.type):
        return _mask_missing_codes(parsed, as_floats(parsed), options)
    if not isinstance(value := from_arrow("", parsed), Days) or not value.zone:
        return value
    offsets = pc.extract_regex(labels, _UTC_OFFSET_PATTERN).drop_null().field(0).unique().to_pylist()
    offsets = [offset.replace("Z", "+").replace(":", "").ljust(len("+hhmm"), "0") for offset in offsets]
    zones = ["UTC" if offset[1:] == "0000" else f"{offset[:3]}:{offset[3:]}" for offset in offsets]
    return replace(value, zone=reduce(merge_zones, zones or [""]))


def _mask_missing_codes(cells: Any, values: Floats, options: DataFile) -> Floats:
    """Return the numbers in `cells`, given as float64 in `values`, with NaN for those equal to an `na` marker."""
    markers = (marker.replace(options.decimal or ",", ".") for marker in options.missing_markers)
    codes = [float(marker) for marker in markers if re.fullmatch(r"[-+]?\d{1,15}(\.\d*)?(e[-+]?\d+)?", marker, re.I)]
    if codes and (is_missing := np.isin(values, codes)).any():
        cells, values = _keep_where(cells, ~is_missing), np.where(is_missing, np.nan, values)
    return parse_numbers(cells, values)


def _mask_missing(cells: Any, markers: tuple[str, ...]) -> Any:
    """Return the trimmed `cells`, with null where one is empty or in `markers`."""
    cells = pc.utf8_trim_whitespace(cells)
    return _keep_where(cells, pc.invert(pc.is_in(cells, pa.array(["", *markers]))))


def _keep_where(cells: Any, mask: Any) -> Any:
    return pc.if_else(mask, cells, pa.scalar(None, cells.type))


def _keep_matches(cells: Any, pattern: str) -> Any:
    return _keep_where(cells, pc.match_substring_regex(cells, pattern))


def _has_match(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _try_cast(cells: Any, arrow_type: Any) -> Any:
    """Return `cells` cast to `arrow_type`, or None if a cell is invalid."""
    with suppress(pa.ArrowInvalid):
        return cells.cast(arrow_type)
