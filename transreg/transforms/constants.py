"""Functions that build vectors of constants, for knots, breaks and levels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from transreg.columns import Factor
from transreg.errors import TransregError
from transreg.printing.collation import compute_collation_key
from transreg.transforms.arguments import (
    Argument,
    parse_boolean_argument,
    parse_integer_argument,
    parse_number_argument,
    parse_vector_argument,
    require_numeric_column,
)
from transreg.transforms.expression import ConstantValue, Expr, Scalar, as_constant_value, as_items, as_value
from transreg.transforms.registry import register
from transreg.transforms.zones import NaiveTime

MAX_VECTOR_LENGTH = 100_000  # elements of one constant vector, to bound its memory
_STEP_COUNT_TOLERANCE = 1e-10  # so that rounding error does not drop the last element of a sequence


@register("c")
def build_vector(*parts: Argument) -> Argument:
    """Return the concatenation of constant `parts`, or a single column unchanged, as in `c(scale(x))`."""
    return (
        require_numeric_column(parts[0])
        if len(parts) == 1 and isinstance(parts[0], Expr)
        else concatenate_constants(*parts)
    )


def concatenate_constants(*parts: Argument) -> ConstantValue:
    items = tuple(item for part in parts if part is not None for item in as_items(part))
    _check_length(len(items))
    if items and all(isinstance(item, NaiveTime) for item in items):
        return items if len(items) > 1 else items[0]
    return as_constant_value(as_value(items))


def build_colon_sequence(start: Argument, end: Argument) -> ConstantValue:
    if isinstance(start, Expr) or isinstance(end, Expr):
        raise TransregError("inside a call, a:b is the sequence from a to b. For columns, use a * b or interaction().")
    return build_sequence(parse_number_argument("each side of :", start), parse_number_argument("each side of :", end))


@register("seq", "seq.int")
def build_sequence(
    from_: Argument = None, to: Argument = None, by: Argument = None, length_out: Argument = None
) -> ConstantValue:
    start, end, step = (
        None if value is None else parse_number_argument(name, value)
        for name, value in (("from", from_), ("to", to), ("by", by))
    )
    if length_out is not None:
        count = parse_integer_argument(
            "length.out", math.ceil(parse_number_argument("length.out", length_out)), 0, MAX_VECTOR_LENGTH
        )
        if start is not None and end is not None:
            if step is not None:
                raise TransregError("give by or length.out, not both.")
            return as_constant_value(np.linspace(start, end, count))
        offsets = np.arange(count, dtype=float) * (1.0 if step is None else step)
        return as_constant_value((1.0 if start is None else start) + offsets if end is None else end - offsets[::-1])
    if end is None and step is None:
        start, end = None, start
    start, end = 1.0 if start is None else start, 1.0 if end is None else end
    if start == end:
        return start
    step = math.copysign(1, end - start) if step is None else step
    if not step or (end - start) / step < 0:
        raise TransregError("by has the wrong sign, or is zero.")
    _check_length(steps := (end - start) / step + _STEP_COUNT_TOLERANCE)
    return as_constant_value(np.clip(start + np.arange(int(steps) + 1) * step, min(start, end), max(start, end)))


@register("rep")
def repeat_constants(
    x: Argument, times: Argument = 1, *, each: Argument = 1, length_out: Argument = None
) -> ConstantValue:
    repeats = parse_integer_argument("each", each, 1, MAX_VECTOR_LENGTH)
    _check_length(repeats * len(as_items(x)))
    items = [item for item in as_items(x) for _ in range(repeats)]
    if length_out is not None and items:
        return concatenate_constants(
            tuple(
                items[i % len(items)]
                for i in range(parse_integer_argument("length.out", length_out, 0, MAX_VECTOR_LENGTH))
            )
        )
    counts = [parse_integer_argument("times", count, 0, MAX_VECTOR_LENGTH) for count in as_items(times)]
    if len(counts) == 1:
        _check_length(counts[0] * len(items))
        return concatenate_constants(tuple(items * counts[0]))
    if len(counts) != len(items):
        raise TransregError("times must be one number, or one for each value.")
    _check_length(sum(counts))
    return concatenate_constants(tuple(item for item, count in zip(items, counts, strict=True) for _ in range(count)))


@register("levels")
def list_factor_levels(x: Argument) -> ConstantValue:
    if not isinstance(x, Expr) or not isinstance(x.prototype, Factor):
        raise TransregError("only a factor has levels. Use factor() first.")
    return concatenate_constants(x.prototype.labels)


@register("nlevels")
def count_factor_levels(x: Argument) -> float:
    return float(len(as_items(list_factor_levels(x))))


def format_not_rowwise_message(name: str) -> str:
    return (
        f"{name} gives a row a value that depends on the other rows, so it could not be repeated for new data. "
        "Compute the column first, and use it in the formula."
    )


def _register_constant_function(name: str, function: Callable[..., Any]) -> None:
    def learn(x: Argument, *extra_arguments: Argument) -> ConstantValue:
        if extra_arguments:
            raise TransregError("there are too many arguments.")
        return concatenate_constants(tuple(function(x)))

    register(name)(learn)


@register("sort")
def sort_constants(x: Argument, decreasing: Argument = False) -> ConstantValue:
    def get_sort_key(item: Scalar) -> Any:
        return compute_collation_key(item) if isinstance(item, str) else item

    present = [item for item in as_items(concatenate_constants(x)) if item == item]
    return concatenate_constants(
        tuple(sorted(present, key=get_sort_key, reverse=parse_boolean_argument("decreasing", decreasing)))
    )


_register_constant_function("rev", lambda x: as_items(x)[::-1])
_register_constant_function("unique", lambda x: dict.fromkeys(as_items(x)))
_register_constant_function("diff", lambda x: np.diff(parse_vector_argument("x", x)).tolist())
_register_constant_function("cumsum", lambda x: np.cumsum(parse_vector_argument("x", x)).tolist())


def _check_length(length: float) -> None:
    if length > MAX_VECTOR_LENGTH:
        raise TransregError(f"a vector in a formula can hold at most {MAX_VECTOR_LENGTH:,} values.")
