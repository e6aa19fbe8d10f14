"""Formatting of numbers, predictor values and intervals for sentences and table keys."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from transreg.columns import Days, Logical, Value
from transreg.matrix.design import Design
from transreg.printing import format_number
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import PredictorSummary
from transreg.transforms.expression import as_label
from transreg.transforms.text import format_date_label

_MIN_POSITIONAL, _MAX_POSITIONAL = 1e-5, 1e15  # magnitudes outside this range are written with an exponent
_MIN_PERCENT_RATIO, _MAX_PERCENT_RATIO = 0.02, 2  # a ratio outside this range reads better as "k times as high"
_MIN_RELATIVE_WIDTH = 1e-9  # a narrower interval is rounding error


def format_predictor_value(prototype: Value, value: CellValue) -> str:
    """Return `value` as text, interpreted by the type of `prototype`."""
    if value is None or isinstance(value, str):
        return "NA" if value is None else value
    if isinstance(prototype, Logical):
        return as_label(bool(value))
    if isinstance(value, int):  # an id that float64 cannot represent
        return str(value)
    if isinstance(prototype, Days):
        return format_date_label(value, prototype.zone) if prototype.dated else format_days(value)
    return format_decimal(value)


def format_group_label(prototype: Value, column: PredictorSummary | None, value: CellValue) -> str:
    """Return the label of the group of `value`, such as an interval of cut(), or else the formatted value."""
    if column and value in column.values and len({*column.labels}) == len(column.values):
        return column.labels[column.values.index(value)]
    return format_predictor_value(prototype, value)


def to_frame_value(prototype: Value, value: CellValue, label: str) -> object:
    """Return the cell for a result frame: the number or boolean `value` if `label` just spells it, or else `label`."""
    if isinstance(prototype, Logical) and label in ("FALSE", "TRUE") and value is not None:
        return bool(value)
    is_number = isinstance(prototype, np.ndarray) and isinstance(value, float)
    return value if is_number and label in (format_predictor_value(prototype, value), as_label(value or 0.0)) else label


def format_assignments(design: Design, names: Iterable[str], values: Mapping[str, CellValue]) -> str:
    """Return the `values` of the predictors `names` as "x = 2, g = a"."""
    return ", ".join(f"{name} = {format_predictor_value(design.inputs[name], values[name])}" for name in names)


def format_decimal(value: float, digits: int = 6) -> str:
    """Return `value` to `digits` significant digits, with an exponent only if it is very large or small."""
    if not _MIN_POSITIONAL <= abs(value) < _MAX_POSITIONAL:
        return format_number(value + 0.0, digits)
    digits = max(digits, math.floor(math.log10(abs(value))) + 1)
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def round_to_range(value: float, width: float) -> float:
    """Round `value` to about a hundredth of `width`, the width of the range that it lies in."""
    return round(value, 2 - math.ceil(math.log10(width) - 0.3)) if 0 < width < math.inf else value


def format_days(value: float) -> str:
    return f"{format_decimal(value)} day{'' if value == 1 else 's'}"


def format_conjunction(items: Sequence[str]) -> str:
    """Return `items` as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def format_p_clause(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.{3 if value < 0.1 else 2}f}"


def format_difference(
    estimate: float, low: float, high: float, unit: str, level: float, remark: str
) -> tuple[str, str]:
    """Return a phrase for `estimate` and its parenthesised interval, as magnitudes with "higher" or "lower"."""
    digits, bound_unit = _choose_digits(estimate, low, high), unit if unit == "%" else ""
    size = format_decimal(abs(estimate), digits)
    limits = (high, low) if high <= 0 else (low, high)
    first, last = (format_decimal(abs(limit), digits) + bound_unit for limit in limits)
    bounds = f"{first}{' lower' if low < 0 < high else ''} to {last} {'lower' if high <= 0 else 'higher'}"
    phrase = f"{size}{unit} {'higher' if estimate > 0 else 'lower'}" if estimate else "the same"
    return phrase, f" ({format_decimal(100 * level)}% CI {bounds}{remark})" if low < high else ""


def format_ratio(estimate: float, low: float, high: float, name: str, level: float, remark: str) -> tuple[str, str]:
    """Return `format_difference` for a ratio, as a percentage if moderate. A ratio with a `name` is also stated."""
    percent, interval = format_difference(100 * estimate - 100, 100 * low - 100, 100 * high - 100, "%", level, remark)
    is_narrow = _MIN_RELATIVE_WIDTH < high - low < 1 and estimate > 0.5  # round to two digits of the width
    ratio, low_text, high_text = (
        f"{number:.{1 - math.floor(math.log10(high - low))}f}" if is_narrow else format_decimal(number, 3)
        for number in (estimate, low, high)
    )
    use_percentage = _MIN_PERCENT_RATIO < estimate < _MAX_PERCENT_RATIO
    bounds = f"{format_decimal(100 * level)}% CI {low_text} to {high_text}"
    if name:
        interval = f" ({name} {ratio}, {bounds}{remark})" if low < high else f" ({name} {ratio})"
    elif interval and not use_percentage:
        interval = f" ({bounds} times{remark})"
    return percent if use_percentage else f"{ratio} times as high", interval


def _choose_digits(estimate: float, low: float, high: float) -> int:
    """Return 3, or the number of significant digits that distinguishes `low` from `high`."""
    if not _MIN_RELATIVE_WIDTH * abs(estimate) < high - low < abs(estimate):
        return 3
    return max(3, 1 + math.ceil(math.log10(abs(estimate) / (high - low))))
