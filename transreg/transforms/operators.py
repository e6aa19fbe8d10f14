"""R's operators inside a call: arithmetic, comparisons, three-valued logic and %in%."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from transreg.columns import (
    Days,
    Factor,
    Floats,
    Logical,
    Matrix,
    Text,
    Value,
    describe_kind,
    from_items,
    get_remainders,
    is_missing,
    recode_labels,
    to_items,
)
from transreg.errors import TransregError, format_list
from transreg.printing.collation import compute_collation_key
from transreg.transforms.arguments import Argument, as_single_column, get_time_zone
from transreg.transforms.constants import build_colon_sequence
from transreg.transforms.expression import Expr, Monomial, Transform, apply_transform, as_items, as_label, as_numbers
from transreg.transforms.monotone import Affine, Exponential, Monotone, PowerLaw, compute_power
from transreg.transforms.text import (
    as_text,
    factorize_numbers,
    match_numeric_label,
    match_numeric_labels,
    parse_iso_date,
    to_instant,
)
from transreg.transforms.zones import to_local_times

_MAX_EXACT_QUOTIENT = 2**50  # above this, a float64 quotient may be off by one
_MAX_MONOMIAL_POWER = 100  # a higher power is an atom with no margins

ARITHMETIC: dict[str, Callable[[Floats, Floats], Floats]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": compute_power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_PARTIAL_DERIVATIVES = {
    "+": ("1", "1"),
    "-": ("1", "-1"),
    "*": ("k", "x"),
    "/": ("1/k", "-x/k^2"),
    "^": ("k*x^(k - 1)", "x^k*log(x)"),
    "%%": ("1", "-(x %/% k)"),
    "%/%": (),
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


def _apply_operator(operator: str, a: Floats, b: Floats) -> Floats:
    """Return `a operator b` in float64.

    The results of -, %% and %/% can depend on the last digits of a long integer, so they use its stored remainder.
    """
    result, remainders = ARITHMETIC[operator](a, b), (get_remainders(a), get_remainders(b))
    if remainders[0] is not None and operator in ("%%", "%/%"):
        carry, modulus = np.divmod(a % b + remainders[0], b)
        if operator == "%%":
            return modulus
        if result.ndim > 1 or not (np.abs(result) >= _MAX_EXACT_QUOTIENT).any():
            return result + carry
        a, b = a[np.broadcast_to(np.arange(len(a)), result.shape)], np.broadcast_to(b, result.shape)
        triples = zip(to_items(a), np.ravel(b).tolist(), result.tolist(), strict=True)  # the quotient is a long integer
        return from_items(
            [x // int(y) if type(x) is int and y and y % 1 == 0 else approximate for x, y, approximate in triples]
        )
    if operator == "-" and (remainders[0] is not None or remainders[1] is not None):
        return result + (
            (0 if remainders[0] is None else remainders[0]) - (0 if remainders[1] is None else remainders[1])
        )
    return result


def apply_elementwise(function: Callable[..., Floats], values: Sequence[Value]) -> Value:
    """Return `function` applied to `values` as numbers. If any is a matrix, the result has the widest one's labels."""
    matrices = [value for value in values if isinstance(value, Matrix)]
    if len({len(matrix.labels) for matrix in matrices} - {1}) > 1:
        raise TransregError("the matrices have different numbers of columns.")
    result = function(*map(as_numbers, values))
    return Matrix(result, max((matrix.labels for matrix in matrices), key=len)) if matrices else result


@dataclass(frozen=True)
class Arithmetic(Transform):
    """Applies `operators` from left to right, to `len(operators) + 1` operands."""

    saved_as = "arithmetic"

    operators: tuple[str, ...]

    def apply(self, *values: Value) -> Value:
        return apply_elementwise(self._fold_operands, values)

    def _fold_operands(self, result: Floats, *operands: Floats) -> Floats:
        for operator, operand in zip(self.operators, operands, strict=True):
            result = _apply_operator(operator, result, operand)
        return result

    def partial_derivatives(self) -> tuple[str, ...]:
        """Return the partial derivatives of the first operator. The chain rule splits a longer sequence into pairs."""
        return _PARTIAL_DERIVATIVES[self.operators[0]] if self.operators else ("1",)

    def split_into_monotone_steps(self, *arguments: Any) -> list[Monotone] | None:
        if not {"+", "-", "*", "/", "^"}.issuperset(self.operators):
            return None
        column_index = next(k for k, value in enumerate(arguments) if isinstance(value, Expr))
        steps: list[Monotone] = []
        if column_index:
            constant = Arithmetic(self.operators[: column_index - 1])._fold_operands(
                *np.array(arguments[:column_index], float)[:, None]
            )[0]
            constant_first: dict[str, list[Monotone]] = {
                "+": [Affine(1, constant)],
                "-": [Affine(-1, constant)],
                "*": [Affine(constant)],
                "/": [PowerLaw(-1), Affine(constant)],
                "^": [Affine(np.log(constant)), Exponential()],
            }
            steps += constant_first[self.operators[column_index - 1]]
        for operator, constant in zip(
            self.operators[column_index:], np.array(arguments[column_index + 1 :], float), strict=True
        ):
            if operator != "^":
                steps.append(
                    Affine(
                        *{"+": (1, constant), "-": (1, -constant), "*": (constant, 0), "/": (1 / constant, 0)}[operator]
                    )
                )
            elif constant != 1:
                steps.append(
                    PowerLaw(float(constant), 0 if constant > 0 and constant % 2 == 1 else 1)
                    if constant
                    else Affine(0, 1)
                )
        return steps

    def as_monomial(self, atom: Monomial, *arguments: Any) -> Monomial:
        product = arguments[0] if isinstance(arguments[0], Counter) else Counter()
        for operator, operand in zip(self.operators, arguments[1:], strict=True):
            if isinstance(operand, Counter):
                if operator != "*" and (product or operator not in "+-"):
                    return atom
                product = product + operand
            elif product and operator not in ("+", "-", "*", "/"):
                if operator != "^" or operand not in range(1, _MAX_MONOMIAL_POWER + 1):
                    return atom
                product = Counter({index: int(operand) * degree for index, degree in product.items()})
        return product


@dataclass(frozen=True)
class Comparison(Transform):
    saved_as = "compare"

    operator: str

    def apply(self, left: Value, right: Value) -> Logical:
        a, b = self._to_comparable_numbers(as_single_column(left), as_single_column(right))
        return Logical(np.where(np.isnan(a) | np.isnan(b), np.nan, COMPARISONS[self.operator](a, b)))

    def _to_comparable_numbers(self, left: Value, right: Value) -> list[Floats]:
        pair = (left, right)
        texts = [value for value in pair if isinstance(value, Text | Factor)]
        dates = [value for value in pair if isinstance(value, Days) and value.dated]
        if len(dates) == 2 and bool(dates[0].zone) != bool(dates[1].zone):
            return list(map(to_local_times, dates))
        if texts and dates:
            parse_date = partial(parse_iso_date, zone=dates[0].zone)
            return [map_labels(v, parse_date) if isinstance(v, Text | Factor) else as_numbers(v) for v in pair]
        if not texts:
            return _break_rounding_ties(as_numbers(left), as_numbers(right))
        left, right = as_text(left), as_text(right)
        if isinstance(pair[0], np.ndarray):
            left = match_numeric_labels(left, right.labels)
        elif isinstance(pair[1], np.ndarray):
            right = match_numeric_labels(right, left.labels)
        labels = tuple(dict.fromkeys(left.labels + right.labels))
        factors = [value for value in pair if isinstance(value, Factor)]
        if self.operator in ("==", "!="):
            order = labels
        elif factors and all(factor.ordered for factor in factors):
            order = factors[0].labels
            if unknown_labels := [label for label in labels if label not in order]:
                raise TransregError(
                    f"{unknown_labels[0]} is not one of the ordered levels, which are {format_list(order)}."
                )
        elif factors:
            raise TransregError(f"{self.operator} has no meaning for categories without an order. Use ordered().")
        elif len(texts) == 2:
            order = tuple(sorted(labels, key=compute_collation_key))
        else:
            raise TransregError(f"{self.operator} cannot compare {' with '.join(map(describe_kind, pair))}.")
        return [np.where(value.codes < 0, np.nan, recode_labels(value, order)) for value in (left, right)]


def _break_rounding_ties(a: Floats, b: Floats) -> list[Floats]:
    """Return `a` and `b`, replaced by their long-integer remainders wherever their float64 values are equal."""
    remainders = get_remainders(a), get_remainders(b)
    if remainders[0] is None and remainders[1] is None:
        return [a, b]
    return [
        np.where(a == b, 0 if remainder is None else remainder, x)
        for x, remainder in zip((a, b), remainders, strict=True)
    ]


@dataclass(frozen=True)
class Logic(Transform):
    """`&` or `|` of any number of operands, in three-valued logic: NA | TRUE is TRUE, and NA & FALSE is FALSE."""

    saved_as = "logic"

    operator: str

    def apply(self, *values: Value) -> Logical:
        operand_values = [as_numbers(as_single_column(value)) for value in values]
        dominant_value = self.operator == "|"
        has_dominant = reduce(np.logical_or, (np.abs(x) > 0 if dominant_value else x == 0 for x in operand_values))
        has_missing = reduce(np.logical_or, map(np.isnan, operand_values))
        return Logical(
            np.where(has_dominant, float(dominant_value), np.where(has_missing, np.nan, float(not dominant_value)))
        )


@dataclass(frozen=True)
class Not(Transform):
    saved_as = "not"

    def apply(self, x: Value) -> Logical:
        return Logical(1 - np.sign(np.abs(as_numbers(as_single_column(x)))))


@dataclass(frozen=True)
class Membership(Transform):
    """`%in%`, whose result is never missing."""

    saved_as = "in"

    members: tuple[float | str, ...]
    textual: bool
    includes_missing: bool  # NA is one of the members

    def apply(self, x: Value) -> Logical:
        x = as_single_column(x)
        if self.textual:
            text, members = as_text(x), set(self.members)
            is_member = (match_numeric_label(label, members) in members for label in text.labels)  # type: ignore[arg-type]
            return Logical(np.array([*is_member, self.includes_missing], float)[text.codes])
        if get_remainders(x) is not None:
            (codes, distinct), members = factorize_numbers(as_numbers(x)), set(self.members)
            return Logical(
                np.array([*(item in members for item in to_items(distinct)), self.includes_missing], float)[codes]
            )
        return Logical(
            np.where(is_missing(x), float(self.includes_missing), np.isin(as_numbers(x), np.array(self.members, float)))
        )


def map_labels(value: Text | Factor, convert: Callable[[str], float]) -> Floats:
    """Return `convert(label)` for each row of `value`, or NaN if it is missing. `convert` is called once per label."""
    return np.array([*map(convert, value.labels), np.nan]).take(value.codes)


def apply_binary_operator(operator: str, left: Argument, right: Argument) -> Argument:
    """Return `left operator right` for a comparison, `%in%` or `:`."""
    if operator in COMPARISONS:
        return apply_transform(
            Comparison(operator), localise_constant_time(right, left), localise_constant_time(left, right)
        )
    if operator == "%in%":
        return _build_membership(left, right)
    if operator == ":":
        return build_colon_sequence(left, right)
    raise TransregError(f"there is no operator {operator} in a formula.")


def localise_constant_time(column: Argument, time: Argument) -> Argument:
    """Return the naive constant `time` as an instant in the time zone of `column`, or unchanged if that has no zone."""
    zone = get_time_zone(column)
    return to_instant(time, zone) if zone and isinstance(time, str | float) else time


def _build_membership(x: Argument, members: Argument) -> Argument:
    if isinstance(members, Expr):
        raise TransregError('the right side of %in% must be constants, such as c("a", "b"), and not a column.')
    items = () if members is None else as_items(members)
    zone = get_time_zone(x)
    present = [member if zone is None else to_instant(member, zone) for member in items if member == member]
    left_items = [x.prototype] if isinstance(x, Expr) else as_items(x)
    textual = any(isinstance(item, str | Text | Factor) for item in (*left_items, *present))
    member_values = (
        tuple(map(as_label, present))
        if textual
        else tuple(member if type(member) is int else float(member) for member in present)
    )
    return apply_transform(Membership(member_values, textual, len(present) < len(items)), x)
