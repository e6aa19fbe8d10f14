"""`cut` and `findInterval`: binning of numbers and dates into intervals."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile

import numpy as np

from transreg.columns import Codes, Days, Factor, Floats, Value
from transreg.errors import TransregError
from transreg.passes.scheduler import PassGenerator, measure
from transreg.transforms.aggregates import ColumnRangeStatistic
from transreg.transforms.arguments import (
    Argument,
    build_numbered_labels,
    get_time_zone,
    is_date_column,
    parse_boolean_argument,
    parse_integer_argument,
    parse_vector_argument,
    require_numeric_column,
)
from transreg.transforms.conversions import AsNumeric
from transreg.transforms.expression import Expr, Transform, as_items, as_label, bind_transform
from transreg.transforms.factors import MAX_LEVELS
from transreg.transforms.registry import register
from transreg.transforms.text import format_date_label
from transreg.transforms.zones import MILLISECONDS_PER_DAY, to_local_times, to_time_zone

_SECONDS_PER_DAY = 86_400
_MAX_LABEL_DIGITS = 12  # R adds digits to interval labels up to this count
# Each period as a NumPy datetime unit and a count of that unit.
_PERIOD_UNITS = {
    "sec": ("s", 1),
    "min": ("m", 1),
    "hour": ("h", 1),
    "day": ("D", 1),
    "DSTday": ("D", 1),
    "week": ("D", 7),
    "month": ("M", 1),
    "quarter": ("M", 3),
    "year": ("M", 12),
}


@dataclass(frozen=True)
class Cut(Transform):
    """Bins values into the intervals between `breaks`. Values outside are missing, and equal `names` share a level."""

    saved_as = "cut"

    breaks: tuple[float, ...]
    names: tuple[str, ...]
    right: bool
    include_lowest: bool
    ordered: bool

    @cached_property
    def _lookup_tables(self) -> tuple[Floats, Codes, tuple[str, ...]]:
        code_by_name = {name: code for code, name in enumerate(dict.fromkeys(self.names))}
        return (
            np.array(self.breaks),
            np.array([-1, *map(code_by_name.get, self.names), -1], np.intp),
            tuple(code_by_name),
        )

    def apply(self, x: Floats) -> Factor:
        breaks, table, levels = self._lookup_tables
        codes = table.take(breaks.searchsorted(x, "left" if self.right else "right"))  # NaN sorts last
        if self.include_lowest:
            codes[x == self.breaks[0 if self.right else -1]] = table[1 if self.right else -2]
        return Factor(codes, levels, self.ordered)

    def has_valid_state(self, *prototypes: Value) -> bool:
        return len(self.breaks) == len(self.names) + 1 > 1 and all(a < b for a, b in pairwise(self.breaks))


@register("cut")
def learn_cut(
    x: Argument,
    breaks: Argument,
    labels: Argument = None,
    include_lowest: Argument = False,
    right: Argument = None,
    dig_lab: Argument = 3,
    ordered_result: Argument = False,
    *,
    start_on_monday: Argument = True,
) -> PassGenerator[Expr]:
    values, is_date = require_numeric_column(x), is_date_column(x)
    is_right_closed, includes_lowest = (
        not is_date if right is None else parse_boolean_argument("right", right),
        parse_boolean_argument("include.lowest", include_lowest),
    )
    if is_date and isinstance(breaks, str):
        value_range = yield from measure(ColumnRangeStatistic(finite=True), values)
        breaks = _compute_calendar_breaks(
            breaks, value_range, get_time_zone(x) or "", parse_boolean_argument("start.on.monday", start_on_monday)
        )
    elif isinstance(breaks, str):
        raise TransregError(f'"{breaks:.40}" can cut only dates. For text such as 2024-01-31, use as.Date() first.')
    break_points = tuple(sorted(parse_vector_argument("breaks", breaks, x)))
    if len(break_points) < 2:
        count = parse_integer_argument(
            "the number of intervals", break_points[0] // 1 if break_points else 0, 2, MAX_LEVELS
        )
        break_points = _compute_equal_breaks(*(yield from measure(ColumnRangeStatistic(finite=True), values)), count)
    if len(set(break_points)) < len(break_points):
        raise TransregError("the breaks are not all different. If they are quantiles, wrap them in unique().")
    if labels is False:
        names = build_numbered_labels(len(break_points) - 1)
    elif labels is not None:
        names = tuple(map(as_label, as_items(labels)))
    elif is_date:
        names = tuple(format_date_label(point, get_time_zone(x) or "") for point in break_points[:-1])
    else:
        names = _format_interval_labels(
            break_points, is_right_closed, includes_lowest, parse_integer_argument("dig.lab", dig_lab, 1, 50)
        )
    if len(names) != len(break_points) - 1:
        raise TransregError(f"there must be one label for each of the {len(break_points) - 1} intervals.")
    intervals = bind_transform(
        Cut(
            break_points,
            names,
            is_right_closed,
            includes_lowest,
            parse_boolean_argument("ordered_result", ordered_result),
        ),
        values,
    )
    return bind_transform(AsNumeric(), intervals) if labels is False else intervals


@dataclass(frozen=True)
class FindInterval(Transform):
    saved_as = "find_interval"

    points: tuple[float, ...]
    left_open: bool

    def apply(self, x: Floats) -> Floats:
        return np.where(np.isnan(x), np.nan, np.searchsorted(self.points, x, "left" if self.left_open else "right"))

    def partial_derivatives(self) -> tuple[()]:
        return ()


@register("findInterval")
def build_find_interval(x: Argument, vec: Argument, *, left_open: Argument = False) -> Expr:
    points = parse_vector_argument("vec", vec, x)
    if list(points) != sorted(points):
        raise TransregError("vec must be in increasing order.")
    return bind_transform(
        FindInterval(points, parse_boolean_argument("left.open", left_open)), require_numeric_column(x)
    )


def _compute_equal_breaks(low: float, high: float, count: int) -> tuple[float, ...]:
    """Return the breaks of `count` equal intervals from `low` to `high`, each end extended by 0.1% of the range."""
    if low > high:
        raise TransregError("there are no finite values to cut.")
    margin = (high - low or abs(low) or 1) / 1000
    points = np.linspace(low, high, count + 1) if low < high else np.linspace(low - margin, high + margin, count + 1)
    return (low - margin, *points[1:-1].tolist(), high + margin)


def _compute_calendar_breaks(
    period: str, time_range: tuple[float, float], zone: str, starts_on_monday: bool
) -> tuple[float, ...]:
    """Return the start of each `period`, such as "2 weeks", that overlaps `time_range`, and the end of the last one."""
    period_match = re.fullmatch(rf"\s*([1-9]\d{{0,8}})? ?({'|'.join(_PERIOD_UNITS)})s?\s*", period)
    if not period_match:
        raise TransregError(
            f'breaks must be dates, or a period such as "month" or "2 weeks": {", ".join(_PERIOD_UNITS)}.'
        )
    if time_range[0] > time_range[1]:
        raise TransregError("there are no dates to cut.")
    (unit, length), multiple = _PERIOD_UNITS[period_match[2]], int(period_match[1] or 1)
    local_times = to_local_times(Days(np.array(time_range), True, zone))
    first, last = (
        np.rint(local_times * MILLISECONDS_PER_DAY).astype("M8[ms]").astype(f"M8[{unit}]").view(np.int64).tolist()
    )
    epoch_weekday = 3 if starts_on_monday else 4  # 1970-01-01 is a Thursday
    first -= (first + (0 if unit == "M" else epoch_weekday)) % length
    if (count := (last - first) // (length * multiple) + 1) > MAX_LEVELS:
        raise TransregError(f"this would make {count:,} levels, and the limit is {MAX_LEVELS:,}.")
    seconds = (first + length * multiple * np.arange(count + 1)).astype(f"M8[{unit}]").astype("M8[s]").view(np.int64)
    days, extra_seconds = np.divmod(seconds, _SECONDS_PER_DAY)
    # Local times in a daylight saving gap map to the same instant.
    points = np.unique(to_time_zone(Days(days + extra_seconds / _SECONDS_PER_DAY, True), zone).values)
    return tuple(points.tolist())


def _format_interval_labels(
    breaks: tuple[float, ...], right: bool, include_lowest: bool, digits: int
) -> tuple[str, ...]:
    """Return labels such as "(0,1]", with `digits` significant digits or as many more as make the breaks distinct."""
    # R pads the two infinities to equal width.
    infinity_labels = {-math.inf: "-Inf", math.inf: " Inf" if breaks[0] == -math.inf else "Inf"}
    for precision in range(digits, max(_MAX_LABEL_DIGITS, digits) + 1):
        # Formatting stops at the first pair of equal labels, so a precision that is too low costs little.
        break_labels = (infinity_labels.get(point) or f"{point + 0.0:.{precision}g}" for point in breaks)
        pairs = list(takewhile(lambda pair: pair[0] != pair[1], pairwise(break_labels)))
        if len(pairs) == len(breaks) - 1:
            names = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairs]
            if include_lowest:
                names[0 if right else -1] = f"[{names[0 if right else -1][1:-1]}]"
            return tuple(names)
    return tuple(f"Range_{k}" for k in range(1, len(breaks)))
