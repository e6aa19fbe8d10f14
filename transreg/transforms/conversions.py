"""Type conversions: `as.numeric`, `as.character`, `as.logical`, `as.Date` and related functions."""

import re
from dataclasses import dataclass

import numpy as np

from transreg.columns import Days, Factor, Floats, Logical, Matrix, Text, Value
from transreg.errors import TransregError, warn
from transreg.passes.scheduler import PassGenerator, measure
from transreg.transforms.arguments import Argument, as_single_column, describe_expression, require_numeric_column
from transreg.transforms.expression import ColumnReference, Expr, Transform, apply_transform, as_items, as_numbers
from transreg.transforms.monotone import Monotone
from transreg.transforms.operators import map_labels
from transreg.transforms.registry import register
from transreg.transforms.rowwise import Rowwise
from transreg.transforms.text import as_text, list_used_labels, parse_iso_date, parse_number
from transreg.transforms.zones import NaiveTime, to_local_times

_MAX_QUOTED_VALUES = 5  # values quoted in one message
_MAX_QUOTED_CHARACTERS = 40  # of each value
_LOGICAL_LITERALS = {
    **dict.fromkeys(("TRUE", "True", "true", "T"), 1.0),
    **dict.fromkeys(("FALSE", "False", "false", "F"), 0.0),
}


@dataclass(frozen=True)
class AsNumeric(Transform):
    """Converts a factor to its one-based level index, and parses text as numbers."""

    saved_as = "as_numeric"

    def apply(self, x: Value) -> Floats:
        if isinstance(x, Factor):
            return np.where(x.codes < 0, np.nan, x.codes + 1.0)
        return map_labels(x, parse_number) if isinstance(x, Text) else as_numbers(as_single_column(x))

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return apply_transform(self, *slopes)

    def split_into_monotone_steps(self, *arguments: Argument) -> list[Monotone]:
        return []


@dataclass(frozen=True)
class AsCharacter(Transform):
    saved_as = "as_character"

    def apply(self, x: Value) -> Text:
        text = as_text(as_single_column(x))
        return Text(text.codes, text.labels)


@dataclass(frozen=True)
class AsLogical(Transform):
    saved_as = "as_logical"

    def apply(self, x: Value) -> Logical:
        if isinstance(x, Text | Factor):
            return Logical(map_labels(x, lambda label: _LOGICAL_LITERALS.get(label, np.nan)))
        return Logical(np.sign(np.abs(as_numbers(as_single_column(x)))))


@dataclass(frozen=True)
class AsDate(Transform):
    saved_as = "as_date"

    def apply(self, x: Value) -> Days:
        if not isinstance(x, Text | Factor):
            return Days(
                np.floor(to_local_times(x) if isinstance(x, Days) else as_numbers(as_single_column(x))), dated=True
            )
        used = set(list_used_labels(x))
        return Days(
            np.floor(map_labels(x, lambda label: _parse_local_date(label) if label in used else np.nan)), dated=True
        )

    def partial_derivatives(self) -> tuple[()]:
        return ()


def _parse_local_date(text: str) -> float:
    """Return the ISO date or time `text` as days since 1970, ignoring any UTC offset."""
    return parse_iso_date(re.sub(r"(:\d\d(\.\d+)?) ?(Z|[-+]\d\d(:?\d\d)?)\s*$", r"\1", text))


@dataclass(frozen=True)
class NonNumericTextStatistic:
    """Whether any value of a text column parses as a number, and the first few in sort order that do not."""

    def summarise(self, value: Text) -> tuple[bool, list[str]]:
        labels = list_used_labels(value)
        non_numeric = [label for label in labels if np.isnan(parse_number(label))]
        return len(non_numeric) < len(labels), sorted(non_numeric)[:_MAX_QUOTED_VALUES]

    def merge(self, first: tuple[bool, list[str]], second: tuple[bool, list[str]]) -> tuple[bool, list[str]]:
        return first[0] or second[0], sorted({*first[1], *second[1]})[:_MAX_QUOTED_VALUES]


def is_text_column(x: Argument) -> bool:
    return isinstance(x, Expr) and isinstance(x.transform, ColumnReference) and isinstance(x.prototype, Text)


def format_quoted_values(labels: list[str]) -> str:
    return ", ".join(f'"{label[:_MAX_QUOTED_CHARACTERS]}"' for label in labels[:_MAX_QUOTED_VALUES])


@register("as.numeric", "as.double")
def as_numeric(x: Argument) -> PassGenerator[Argument]:
    if isinstance(x, Expr) and isinstance(x.prototype, np.ndarray):
        return x
    if isinstance(x, Expr) and isinstance(x.prototype, Text):
        has_numbers, non_numeric = yield from measure(NonNumericTextStatistic(), x)
        if non_numeric and not has_numbers:
            raise TransregError(
                f"{describe_expression(x)} holds text such as {format_quoted_values(non_numeric)}, and none of it is a "
                f"number. "
                "To number the categories, use as.numeric(factor(...))."
            )
        if non_numeric:
            warn(
                f"values of {describe_expression(x)} that are not numbers, such as "
                f"{format_quoted_values(non_numeric)}, are taken as missing."
            )
    return apply_transform(AsNumeric(), x)


@register("as.integer")
def as_integer(x: Argument) -> PassGenerator[Argument]:
    return apply_transform(Rowwise("trunc"), (yield from as_numeric(x)))


@register("unclass")
def strip_class(x: Argument) -> Argument:
    return apply_transform(AsNumeric(), x) if isinstance(x, Expr) and isinstance(x.prototype, Factor | Days) else x


@register("as.character")
def as_character(x: Argument) -> Argument:
    return apply_transform(AsCharacter(), x)


@register("as.vector", "drop")
def as_vector(x: Argument) -> Argument:
    return require_numeric_column(x) if isinstance(x, Expr) and isinstance(x.prototype, Matrix) else x


@register("as.logical")
def as_logical(x: Argument) -> Argument:
    return apply_transform(AsLogical(), x)


@register("as.Date")
def as_date(x: Argument) -> Argument:
    days = apply_transform(AsDate(), x)
    return days if isinstance(days, Expr) else tuple(NaiveTime(day) for day in as_items(days))
