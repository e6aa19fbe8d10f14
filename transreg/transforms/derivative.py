"""Symbolic differentiation of an expression in one data column, by the chain rule.

A transform that does not define its derivative is differentiated by finite differences. At a corner, the derivative
is the mean of the one-sided derivatives. Piecewise constant functions (comparisons, factors, rounding) have none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NoReturn

import numpy as np

from transreg.columns import Factor, Floats, Logical, Matrix, Text, Value
from transreg.errors import TransregError
from transreg.formula import parse_expression
from transreg.formula.ast import list_variable_names
from transreg.linalg.calculus import differentiate_numerically
from transreg.passes.scheduler import run_passes
from transreg.transforms.arguments import AsFloats
from transreg.transforms.compile import CompileScope, compile_node
from transreg.transforms.expression import (
    ColumnReference,
    ConstantValue,
    Expr,
    Transform,
    apply_transform,
    as_numbers,
    bind_transform,
    get_operands,
)
from transreg.transforms.names import CONSTANTS
from transreg.transforms.operators import Arithmetic, apply_elementwise

SlopeExpression = Expr | ConstantValue  # None if the expression does not depend on the column


def differentiate_expression(expr: Expr, name: str) -> Expr | None:
    """Return the derivative of `expr` in the column `name`, or None if it has none. A constant evaluates to one row."""
    with np.errstate(all="ignore"):
        slope = _apply_chain_rule(expr, name)
    return slope if slope is None or isinstance(slope, Expr) else bind_transform(AsFloats(), slope)


def is_discrete(value: Value) -> bool:
    return isinstance(value, Logical | Text | Factor)


def _apply_chain_rule(expr: Expr, name: str) -> SlopeExpression:
    transform = expr.transform
    if is_discrete(expr.prototype):
        return None
    if isinstance(transform, ColumnReference):
        return 1.0 if transform.name == name else None
    values, slopes = get_operands(expr), [_apply_chain_rule(argument, name) for argument in expr.arguments]
    if all(slope is None for slope in slopes):
        return None
    if isinstance(transform, Arithmetic) and transform.operators:
        value, slope = values[0], slopes[0]
        for operator, operand, operand_slope in zip(transform.operators, values[1:], slopes[1:], strict=True):
            binary = Arithmetic((operator,))
            value, slope = (
                apply_transform(binary, value, operand),
                _sum_partial_derivatives(binary, (value, operand), (slope, operand_slope)),
            )
        return slope
    if transform.partial_derivatives() is not None:
        return _sum_partial_derivatives(transform, values, slopes)
    broadcast_slopes = [
        _broadcast_slope(0.0 if s is None else s, operand_expr)
        for s, operand_expr in zip(slopes, expr.arguments, strict=True)
    ]
    if (tangent := transform.build_tangent(expr, *broadcast_slopes)) is not None:
        return tangent
    return _add_slopes(
        [
            apply_transform(_NumericalTangent(transform, k), broadcast_slopes[k], *values)
            for k, s in enumerate(slopes)
            if s is not None
        ]
    )


def _sum_partial_derivatives(
    transform: Transform, values: Sequence[SlopeExpression], slopes: Sequence[SlopeExpression]
) -> SlopeExpression:
    """Return the sum over arguments of the partial derivative of `transform` at `values` times the argument's slope."""
    bindings = vars(transform) | dict(zip("xk", values, strict=False))

    def evaluate_partial(partial: str | Transform) -> SlopeExpression:
        return (
            _substitute_columns(_compile_partial_derivative(partial), bindings)
            if isinstance(partial, str)
            else apply_transform(partial, *values)
        )

    pairs = zip(transform.partial_derivatives() or (), slopes, strict=False)
    return _add_slopes(
        [_multiply_slopes(evaluate_partial(partial), slope) for partial, slope in pairs if slope is not None]
    )


@cache
def _compile_partial_derivative(text: str) -> SlopeExpression:
    node = parse_expression(text)
    names = tuple(name for name in list_variable_names(node) if name not in CONSTANTS)
    scope = CompileScope(text, dict.fromkeys(names, np.empty(0)), names, {})
    return run_passes(compile_node(node, scope), _reject_pass, _reject_pass)


def _reject_pass(*arguments: object) -> NoReturn:
    raise TransregError("an expression from partial_derivatives() must be row-wise, with no aggregate such as mean(x).")


def _substitute_columns(template: SlopeExpression, values: Mapping[str, SlopeExpression]) -> SlopeExpression:
    if not isinstance(template, Expr):
        return template
    if isinstance(template.transform, ColumnReference):
        return values[template.transform.name]
    return apply_transform(
        template.transform, *(_substitute_columns(argument, values) for argument in get_operands(template))
    )


def _multiply_slopes(outer: SlopeExpression, inner: SlopeExpression) -> SlopeExpression:
    """Return `outer * inner`, simplified if either is 0 or 1."""
    if outer == 0 or inner == 0:
        return None
    if outer == 1 or inner == 1:
        return inner if outer == 1 else outer
    return apply_transform(_ChainRuleProduct() if isinstance(inner, Expr) else Arithmetic(("*",)), outer, inner)


def _add_slopes(slopes: Sequence[SlopeExpression]) -> SlopeExpression:
    present = [slope for slope in slopes if slope is not None]
    if len(present) <= 1:
        return present[0] if present else None
    return apply_transform(Arithmetic(("+",) * (len(present) - 1)), *present)


def _broadcast_slope(slope: SlopeExpression, expr: Expr) -> SlopeExpression:
    """Return `slope` broadcast to the shape of `expr`, if that is a matrix."""
    return apply_transform(Arithmetic(("*", "+")), expr, 0.0, slope) if isinstance(expr.prototype, Matrix) else slope


@dataclass(frozen=True)
class _ChainRuleProduct(Transform):
    """The product of an outer and an inner derivative. It is 0 where the inner is 0, even if the outer is infinite."""

    def apply(self, *values: Value) -> Value:
        return apply_elementwise(lambda outer, inner: np.where(inner == 0, 0.0, outer * inner), values)


@dataclass(frozen=True)
class _NumericalTangent(Transform):
    """The directional derivative of `transform` along `slope` in its argument at `position`, by finite differences."""

    transform: Transform
    position: int

    def apply(self, slope: Value, *values: Value) -> Value:
        result, varied_argument = self.transform.apply(*values), values[self.position]

        def evaluate_at(numbers: Floats) -> Floats:
            value = numbers if isinstance(varied_argument, np.ndarray) else replace(varied_argument, values=numbers)  # type: ignore[arg-type]
            return as_numbers(self.transform.apply(*values[: self.position], value, *values[self.position + 1 :]))

        x, direction = as_numbers(varied_argument), as_numbers(slope)
        if x.ndim == 1:
            tangent = differentiate_numerically(evaluate_at, x) * direction
        else:
            tangent = differentiate_numerically(
                lambda distance: evaluate_at(x + distance * direction), np.zeros(x.shape[1])
            )
        return replace(result, values=tangent) if isinstance(result, Matrix) else tangent
