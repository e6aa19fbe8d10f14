"""Compiled expressions: trees of frozen transforms that compute each row's value from that row alone."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from transreg.columns import (
    Contrast,
    Factor,
    Floats,
    Logical,
    Matrix,
    Text,
    Value,
    describe_kind,
    from_items,
    is_missing,
    to_items,
)
from transreg.errors import TransregError
from transreg.printing.numbers import format_level_label
from transreg.transforms.monotone import Monotone

Scalar = float | bool | str  # NA is NaN, and an integer too long for a float is an int
ConstantValue = Scalar | tuple[Scalar, ...] | Contrast | None  # a value that depends on no row
Monomial = Counter[int]  # a monomial, as a map from the index of each atom to its degree


class NonNumericError(TransregError):
    """An argument is text or a factor where a numeric value is required."""


class Transform(ABC):
    """A row-wise function with its learned state. Subclasses are frozen dataclasses of plain data.

    To add one to the formula language, give it a `learn` class method and `register` it.

    >>> from dataclasses import dataclass
    >>> from transreg import Transform, model_matrix, quantiles, register
    >>> @register("cap")
    ... @dataclass(frozen=True)
    ... class Cap(Transform):
    ...     limit: float
    ...
    ...     @classmethod
    ...     def learn(cls, x, at=0.9):
    ...         (limit,) = yield from quantiles(x, [at])
    ...         return cls(limit)
    ...
    ...     def apply(self, x):
    ...         return x.clip(max=self.limit)
    >>> model_matrix("~ cap(x, 0.5) - 1", {"x": [1, 2, 30]}).to_numpy().ravel().tolist()
    [1.0, 2.0, 2.0]
    """

    saved_as: ClassVar[str] = ""  # the name of a built-in transform in saved files

    @abstractmethod
    def apply(self, *values: Any, **unused: Any) -> Value:
        """Return the result for a block of rows, which may be empty. A constant argument is passed as one row."""

    def partial_derivatives(self) -> Sequence[str | Transform] | None:
        """Return the partial derivative in each argument, or None if they are not known.

        Each is a transform of the arguments, or an R expression in `x` and `k` (the first two arguments) and the
        fields of this transform. A step function returns an empty sequence. If both this method and `build_tangent`
        return None, the transform is differentiated numerically.
        """
        return None

    def build_tangent(self, expr: Expr, *slopes: Expr | ConstantValue) -> Expr | ConstantValue:
        """Return the derivative of `expr` given `slopes`, the derivatives of its arguments, or None if it is not known.

        This is for transforms that are not elementwise.
        """
        return None

    def split_into_monotone_steps(self, *arguments: Expr | ConstantValue) -> Sequence[Monotone] | None:
        """Return this function of its one column argument as a composition of invertible steps, innermost first.

        If the result is None, the transform is inverted numerically.
        """
        return None

    def knot_places(self) -> Sequence[float]:
        """Return the knots: the argument values at which two smooth pieces join."""
        return ()

    def as_monomial(self, atom: Monomial, *arguments: Monomial | ConstantValue) -> Monomial:
        """Return the result as a product of atoms, ignoring location and scale.

        The divisors of this monomial are the term's margins in model selection. `atom` is the monomial that represents
        the result as a single new atom.
        """
        return atom

    def has_valid_state(self, *prototypes: Value) -> bool:
        """Return whether fields loaded from a file are consistent with each other and with the arguments' `prototypes`.

        Faults that make `apply` fail on an empty block are detected separately.
        """
        return True


@dataclass(frozen=True)
class ColumnReference(Transform):
    saved_as = "column"

    name: str

    def apply(self, columns: Mapping[str, Value]) -> Value:
        return columns[self.name]


@dataclass(frozen=True)
class Constant(Transform):
    saved_as = "constant"

    value: Scalar

    def apply(self) -> Value:
        return as_value(self.value)


@dataclass(frozen=True, slots=True, eq=False)
class Expr:
    """A transform of other expressions. `prototype` is its value for zero rows, which carries its type and labels."""

    transform: Transform
    arguments: tuple[Expr, ...]
    prototype: Value


def apply_transform(transform: Transform, *arguments: Expr | ConstantValue) -> Expr | ConstantValue:
    """Return `transform` applied to `arguments`: an `Expr` if any depends on the rows, and otherwise a constant.

    Constant vectors are recycled to a common length, as in R.
    """
    if Expr in map(type, arguments):
        return bind_transform(transform, *arguments)
    if matrix := next((argument for argument in arguments if isinstance(argument, Contrast) and argument.matrix), None):
        return _apply_to_constant_matrix(transform, arguments, matrix)
    vectors = [as_items(argument) for argument in arguments]
    size = max(map(len, vectors)) if all(vectors) else 0
    if any(size % len(vector) for vector in vectors if vector):
        raise TransregError(f"vectors of {' and '.join(str(len(v)) for v in vectors)} values cannot be paired.")
    return as_constant_value(transform.apply(*(as_value(vector * (size // max(1, len(vector)))) for vector in vectors)))


def bind_transform(transform: Transform, *arguments: Expr | ConstantValue) -> Expr:
    """Return the `Expr` that applies `transform` to `arguments`, at least one of which depends on the rows."""
    exprs = [argument if isinstance(argument, Expr) else _build_constant_expression(argument) for argument in arguments]
    return Expr(transform, tuple(exprs), transform.apply(*[expr.prototype for expr in exprs]))


def evaluate_expression(expr: Expr, columns: Mapping[str, Value], replace_undefined: bool = False) -> Value:
    """Return the value of `expr` for the block `columns`. The caller suppresses NumPy's floating-point warnings.

    If `replace_undefined`, an undefined operation such as log(-1) gives 1, so that NaN marks only missing inputs.
    """
    if not expr.arguments:
        return columns[expr.transform.name] if type(expr.transform) is ColumnReference else expr.prototype
    values = [evaluate_expression(argument, columns, replace_undefined) for argument in expr.arguments]
    result = expr.transform.apply(*values)
    # Text that as.numeric cannot parse is missing, not undefined.
    if replace_undefined and isinstance(result, np.ndarray) and not isinstance(values[0], Text):
        return _replace_undefined_values(result, values)
    if replace_undefined and isinstance(result, Matrix):
        return replace(result, values=_replace_undefined_values(result.values, values))
    return result


def get_input_columns(expr: Expr) -> dict[str, Value]:
    """Return the prototype of each data column that `expr` reads, by name."""
    if type(expr.transform) is ColumnReference:
        return {expr.transform.name: expr.prototype}
    return {name: prototype for argument in expr.arguments for name, prototype in get_input_columns(argument).items()}


def iter_subexpressions(expr: Expr) -> Iterator[Expr]:
    """Yield `expr` and its subexpressions in post-order."""
    for argument in expr.arguments:
        yield from iter_subexpressions(argument)
    yield expr


def get_operands(expr: Expr) -> list[Expr | ConstantValue]:
    """Return the arguments of `expr`, with each constant expression replaced by its value."""
    return [
        argument.transform.value if isinstance(argument.transform, Constant) else argument
        for argument in expr.arguments
    ]


def list_knots(expr: Expr, name: str) -> list[float]:
    """Return the knots of the transforms in `expr` that are applied directly to the column `name`."""
    direct_calls = (
        part
        for part in iter_subexpressions(expr)
        if part.arguments and part.arguments[0].transform == ColumnReference(name)
    )
    return [knot for part in direct_calls for knot in part.transform.knot_places()]


def as_numbers(value: Value) -> Floats:
    """Return `value` as floats. A matrix has shape (columns, rows), so that it broadcasts against shape (rows,)."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Text | Factor):
        raise NonNumericError(f"this needs numbers, but was given {describe_kind(value)}.")
    return value.values


def as_items(constant: Expr | ConstantValue) -> tuple[Scalar, ...]:
    """Return the elements of `constant` as a tuple."""
    if isinstance(constant, Expr):
        raise TransregError("this needs constants, but was given a column.")
    if constant is None or isinstance(constant, Contrast):
        raise TransregError(f"{'NULL' if constant is None else 'a contrast or matrix'} cannot be used as a value here.")
    return constant if isinstance(constant, tuple) else (constant,)


def as_label(item: Scalar) -> str:
    """Return `item` as text, as R's `as.character` does."""
    if isinstance(item, str):
        return item
    return str(item).upper() if isinstance(item, bool) else format_level_label(item)


def as_value(constant: ConstantValue) -> Value:
    """Return `constant` as a column with one row per element."""
    if type(constant) is float:
        return np.array([constant])
    items = as_items(constant)
    present = [item for item in items if item == item]
    if any(isinstance(item, str) for item in present):
        labels = {label: code for code, label in enumerate(dict.fromkeys(map(as_label, present)))}
        codes = [labels[as_label(item)] if item == item else -1 for item in items]
        return Text(np.array(codes, np.intp), tuple(labels))
    numbers = from_items(items)  # type: ignore[arg-type]
    return Logical(numbers) if present and all(isinstance(item, bool) for item in present) else numbers


def as_constant_value(value: Value) -> ConstantValue:
    """Return the column `value` as a constant: a scalar for one row, and otherwise a tuple."""
    items: list[Scalar]
    if isinstance(value, Text | Factor):
        items = [value.labels[code] if code >= 0 else np.nan for code in value.codes]
    elif isinstance(value, Logical):
        items = [bool(item) if item == item else np.nan for item in value.values]
    else:
        items = [*to_items(value if isinstance(value, np.ndarray) else value.values.ravel())]
    return items[0] if len(items) == 1 else tuple(items)


def _build_constant_expression(constant: ConstantValue) -> Expr:
    value = as_value(constant)
    if isinstance(constant, tuple) and len(constant) != 1:
        raise TransregError(
            f"{len(constant)} values cannot be matched with the rows. Use one value, %in% for a set, or a column."
        )
    return Expr(Constant(as_items(constant)[0]), (), value)


def _apply_to_constant_matrix(
    transform: Transform, arguments: tuple[Expr | ConstantValue, ...], matrix: Contrast
) -> Contrast:
    """Return `transform` applied elementwise to `matrix`, which is one of `arguments`, as in `contr.sum(3)/2`."""
    cells = np.array(matrix.matrix)
    flat = tuple(cells.ravel("F").tolist())
    result = np.array(
        as_items(apply_transform(transform, *(flat if argument is matrix else argument for argument in arguments)))
    )
    if result.size != cells.size or result.dtype != float or not np.isfinite(result).all():
        raise TransregError("a matrix must keep its shape, and hold finite numbers.")
    return replace(matrix, matrix=tuple(map(tuple, result.reshape(cells.shape, order="F").tolist())))


def _replace_undefined_values(result: Floats, arguments: list[Value]) -> Floats:
    """Return `result` with 1 wherever it is NaN although none of `arguments` is missing."""
    undefined = np.isnan(result)
    for argument in arguments:
        undefined = undefined & ~is_missing(argument)
    return np.where(undefined, 1.0, result)
