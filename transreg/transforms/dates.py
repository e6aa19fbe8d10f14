"""Locale-independent formatting of dates, in English, and `difftime`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd

from transreg.columns import Days, Text, Value
from transreg.errors import TransregError, check_choice
from transreg.transforms.arguments import Argument, is_date_column, parse_boolean_argument, parse_string_argument
from transreg.transforms.expression import Expr, Transform, apply_transform, bind_transform
from transreg.transforms.operators import Arithmetic, localise_constant_time
from transreg.transforms.registry import register
from transreg.transforms.text import merge_duplicate_labels, parse_iso_date, to_datetime
from transreg.transforms.zones import to_local_times

_MONTH_NAMES_TEXT = "January February March April May June July August September October November December"
MONTHS = tuple(_MONTH_NAMES_TEXT.split())
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_UNITS_PER_DAY = {"secs": 86_400.0, "mins": 1_440.0, "hours": 24.0, "days": 1.0, "weeks": 1 / 7}
_MAX_FORMAT_LENGTH = 100  # characters, to bound the size of the labels

_FORMAT_CODE_PATTERN = re.compile(r"%(.?)", re.DOTALL)
_NUMERIC_CODES = "YymdjHMSuwUWV%"  # the strftime codes that do not depend on the locale
_CUSTOM_FORMATTERS: dict[str, Callable[[datetime], str]] = {
    "A": lambda moment: _WEEKDAYS[moment.weekday()],
    "a": lambda moment: _WEEKDAYS[moment.weekday()][:3],
    "B": lambda moment: MONTHS[moment.month - 1],
    "b": lambda moment: MONTHS[moment.month - 1][:3],
    "q": lambda moment: str((moment.month + 2) // 3),
}


@dataclass(frozen=True)
class DateText(Transform):
    saved_as = "date_text"

    pattern: str

    def apply(self, x: Days) -> Text:
        days = to_local_times(x) if re.search("%[HMS]", self.pattern) else np.floor(to_local_times(x))
        codes, distinct = pd.factorize(days)
        return merge_duplicate_labels(codes, [self._format_datetime(to_datetime(day)) for day in distinct.tolist()])

    def _format_datetime(self, timestamp: datetime) -> str:
        return _FORMAT_CODE_PATTERN.sub(
            lambda code: (
                _CUSTOM_FORMATTERS[code[1]](timestamp) if code[1] in _CUSTOM_FORMATTERS else timestamp.strftime(code[0])
            ),
            self.pattern,
        )

    def has_valid_state(self, *prototypes: Value) -> bool:
        return isinstance(prototypes[0], Days) and set(_FORMAT_CODE_PATTERN.findall(self.pattern)) <= {
            *_NUMERIC_CODES,
            *_CUSTOM_FORMATTERS,
        }


@register("format", "strftime")
def build_date_format(x: Argument, format_: Argument = "%Y-%m-%d") -> Expr:
    pattern, supported_codes = parse_string_argument("format", format_), [*_NUMERIC_CODES, *_CUSTOM_FORMATTERS]
    if not is_date_column(x):
        raise TransregError("this needs a column of dates. For text such as 2024-01-31, use as.Date() first.")
    if len(pattern) > _MAX_FORMAT_LENGTH or not set(_FORMAT_CODE_PATTERN.findall(pattern)) <= set(supported_codes):
        raise TransregError(
            f"format must have at most {_MAX_FORMAT_LENGTH} characters, and use only %{' %'.join(supported_codes)}."
        )
    return bind_transform(DateText(pattern), x)


@register("weekdays")
def build_weekdays(x: Argument, abbreviate: Argument = False) -> Expr:
    return build_date_format(x, "%a" if parse_boolean_argument("abbreviate", abbreviate) else "%A")


@register("months")
def build_months(x: Argument, abbreviate: Argument = False) -> Expr:
    return build_date_format(x, "%b" if parse_boolean_argument("abbreviate", abbreviate) else "%B")


@register("quarters")
def build_quarters(x: Argument) -> Expr:
    return build_date_format(x, "Q%q")


@register("difftime")
def build_difftime(time1: Argument, time2: Argument, *, units: Argument = "days") -> Argument:
    check_choice("units", units, tuple(_UNITS_PER_DAY))
    later, earlier = (localise_constant_time(other, time) for time, other in ((time1, time2), (time2, time1)))
    later, earlier = (parse_iso_date(time) if isinstance(time, str) else time for time in (later, earlier))
    return apply_transform(
        Arithmetic(("-", "*")), later, earlier, _UNITS_PER_DAY[parse_string_argument("units", units)]
    )
