"""Validation of the arguments of formula functions, and their conversion to Python values.

The parameter `name` of each parser is the argument's name in error messages.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from transreg.columns import Days, Floats, Matrix, Value
from transreg.errors import TransregError
from transreg.transforms.expression import (
    ColumnReference,
    ConstantValue,
    Expr,
    Monomial,
    Transform,
    apply_transform,
    as_items,
    as_numbers,
    bind_transform,
    get_input_columns,
)
from transreg.transforms.monotone import Monotone
from transreg.transforms.text import to_instant

Argument = Expr | ConstantValue

MAX_RESULT_COLUMNS = 10_000  # in the result of one function, to bound its memory


@dataclass(frozen=True)
class AsFloats(Transform):
    """Converts logicals, dates or a one-column matrix to a float column."""

    saved_as = "numbers"

    def apply(self, x: Value) -> Floats:
        return as_numbers(as_single_column(x))

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return apply_transform(self, *slopes)

    def split_into_monotone_steps(self, *arguments: Argument) -> list[Monotone]:
        return []

    def as_monomial(self, atom: Monomial, *arguments: Any) -> Monomial:
        return Counter(arguments[0])


def as_single_column(value: Value) -> Value:
    """Return `value`, with a one-column matrix unwrapped. A wider matrix raises a `TransregError`."""
    if not isinstance(value, Matrix):
        return value
    if len(value.labels) != 1:
        raise TransregError(f"this needs one column, but was given {len(value.labels)}.")
    column: Floats = value.values[0]
    return column


def require_column(x: Argument) -> Expr:
    if not isinstance(x, Expr):
        raise TransregError("this needs a column of the data, but was given a constant.")
    return x


def require_numeric_column(x: Argument) -> Expr:
    """Return the expression `x` converted to a float column. A constant raises a `TransregError`."""
    expr = require_column(x)
    return expr if isinstance(expr.prototype, np.ndarray) else bind_transform(AsFloats(), expr)


def is_date_column(x: Argument) -> bool:
    return isinstance(x, Expr) and isinstance(x.prototype, Days) and x.prototype.dated


def get_time_zone(x: Argument) -> str | None:
    """Return the time zone of the date column `x`, "" if it is naive, or None if `x` is not a date column."""
    return x.prototype.zone if isinstance(x, Expr) and isinstance(x.prototype, Days) and x.prototype.dated else None


def describe_expression(x: Expr) -> str:
    """Return the name of `x` for use in messages."""
    names = ", ".join(get_input_columns(x))
    return names if isinstance(x.transform, ColumnReference) else f"the value computed from {names}"


def parse_boolean_argument(name: str, value: Argument) -> bool:
    if not isinstance(value, bool | int | float) or value != value:
        raise TransregError(f"{name} must be TRUE or FALSE.")
    return bool(value)


def parse_number_argument(name: str, value: Argument) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise TransregError(f"{name} must be one finite number.")
    return float(value)


def parse_integer_argument(name: str, value: Argument, minimum: int, maximum: int) -> int:
    if not isinstance(value, int | float) or not minimum <= value <= maximum or value != int(value):
        raise TransregError(f"{name} must be a whole number from {minimum:,} to {maximum:,}.")
    return int(value)


def parse_string_argument(name: str, value: Argument) -> str:
    if not isinstance(value, str):
        raise TransregError(f"{name} must be one string.")
    return value


def parse_vector_argument(name: str, value: Argument, reference_column: Argument = None) -> tuple[float, ...]:
    """Return `value` as numbers, none missing. ISO date strings are accepted if `reference_column` holds dates."""
    zone = get_time_zone(reference_column)
    items = () if value is None or isinstance(value, Expr) else as_items(value)
    if isinstance(value, Expr) or any(item != item or (isinstance(item, str) and zone is None) for item in items):
        raise TransregError(f"{name} must be constant numbers, such as c(1, 5), with none missing.")
    return tuple(to_instant(item, zone or "") for item in items)


@lru_cache(maxsize=32)
def build_numbered_labels(count: int) -> tuple[str, ...]:
    """Return "1" to `count`, R's labels for unnamed columns."""
    return tuple(map(str, range(1, count + 1)))
