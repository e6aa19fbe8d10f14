"""Inversion of an expression in one variable, as a composition of monotone steps.

A step with no closed-form inverse is tabulated, and inverted by root finding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transreg.columns import Factor, Floats, Matrix, Text
from transreg.linalg.calculus import find_bracketed_root
from transreg.transforms.conversions import AsNumeric
from transreg.transforms.derivative import differentiate_expression, is_discrete
from transreg.transforms.expression import (
    ColumnReference,
    Constant,
    Expr,
    as_numbers,
    bind_transform,
    evaluate_expression,
    get_operands,
)
from transreg.transforms.monotone import Affine, Interval, Monotone

# Zero and powers of ten around it, so that a small root is bracketed to its sign and relative precision.
_POINTS_NEAR_ZERO = np.append(np.outer([-1, 1], np.logspace(-300, -10, 30)), 0.0)
_GRID_SIZE = 1025  # points at which monotonicity is checked across the data's range
_MIN_RELATIVE_WIDTH = 1e-6  # of the interval that is checked when the data are constant
_MIN_SLOPE_SIGN_FRACTION = 0.99  # allows isolated zeros of the derivative, as x^3 has
_SEARCH_DISTANCES = np.append(0, np.geomspace(1e-3, 1e18, 600))  # beyond the data, in multiples of its range
_UNBOUNDED_STEP_COUNT = 1e5 * _GRID_SIZE  # a function that is monotone this many first steps away is taken to stay so
_REFINEMENT_POINTS, _REFINEMENT_ROUNDS = 17, 14  # shrink a bracket by 16^14, beyond the precision of float64
_ZERO_TOLERANCE = 1e-12  # in first steps; a domain limit nearer to zero is exactly zero
_ARGUMENT = Expr(ColumnReference("y"), (), np.empty(0))


@dataclass(frozen=True, eq=False)
class TabulatedMonotone:
    """A function tabulated on `domain`, the widest interval around the data on which it is monotone.

    `values` are the function's values at `points`, in ascending order.
    """

    function: Expr
    points: Floats
    values: Floats
    domain: Interval

    def forward(self, x: Floats) -> Floats:
        return _evaluate_at(self.function, x.clip(self.points.min(), self.points.max()))

    def inverse(self, u: Floats) -> Floats:
        custom_inverse = getattr(self.function.transform, "inverse", None)
        if custom_inverse and [argument.transform for argument in self.function.arguments] == [_ARGUMENT.transform]:
            x = np.asarray(custom_inverse(u), float)
        else:
            upper_index = self.values.searchsorted(u).clip(1, len(self.values) - 1)
            x = find_bracketed_root(self.forward, u, self.points[upper_index - 1], self.points[upper_index])
        first, last = self.domain if self.points[0] < self.points[-1] else self.domain[::-1]
        x = np.where(u == u, x, np.nan)
        x = np.where(u >= self.values[-1], last, x)
        return np.where(u <= self.values[0], first, x)


class FunctionComposition(NamedTuple):
    """`steps` applied to `leaf`, innermost first. An `Expr` among them is a function that needs numerical inversion."""

    leaf: Expr
    steps: tuple[Monotone | Expr, ...]


def decompose_expression(expr: Expr) -> FunctionComposition:
    """Return `expr` as a composition, descending for as long as exactly one argument depends on the rows."""
    transform, values = expr.transform, get_operands(expr)
    varying = [value for value in values if isinstance(value, Expr)]
    if len(varying) != 1 or isinstance(varying[0].prototype, Text | Factor) or is_discrete(expr.prototype):
        return FunctionComposition(expr, ())
    (inner,) = varying
    if isinstance(inner.prototype, Matrix) or (is_discrete(inner.prototype) and isinstance(transform, AsNumeric)):
        return FunctionComposition(expr, ())
    leaf, steps = decompose_expression(inner)
    outer_steps = transform.split_into_monotone_steps(*values)
    if outer_steps is None or any(
        isinstance(step, Affine) and not 0 < abs(step.slope) < math.inf for step in outer_steps
    ):
        return FunctionComposition(
            leaf, (*steps, bind_transform(transform, *(_ARGUMENT if value is inner else value for value in values)))
        )
    return FunctionComposition(leaf, (*steps, *outer_steps))


def tabulate_monotone_function(function: Expr, data_range: Interval) -> TabulatedMonotone | None:
    """Return `function`, of one column, tabulated for inversion, or None if not strictly monotone on `data_range`."""
    function = _replace_column_with_argument(function)
    slope = differentiate_expression(function, "y")
    if slope is None:
        return None
    width = data_range[1] - data_range[0] or _MIN_RELATIVE_WIDTH * (abs(data_range[0]) or 1)
    grid = np.unique(np.linspace(data_range[0], data_range[0] + width, _GRID_SIZE))
    values = _evaluate_at(function, grid)
    sign = float(np.sign(values[-1] - values[0]))
    if (
        not (sign * np.diff(values) > 0).all()
        or np.mean(sign * _evaluate_at(slope, grid) > 0) < _MIN_SLOPE_SIGN_FRACTION
    ):
        return None

    def count_monotone_steps(points: Floats) -> int:
        """Return the number of consecutive steps from `points[0]` over which the function stays monotone."""
        increments = sign * np.diff(_evaluate_at(function, points)) * np.diff(points)
        is_monotone = (increments > 0) & np.isfinite(increments) & ~(sign * _evaluate_at(slope, points[1:]) <= 0)
        return len(is_monotone) if is_monotone.all() else int(is_monotone.argmin())

    distances = width * _SEARCH_DISTANCES
    (lower_points, low), (upper_points, high) = (
        _find_monotone_limit(count_monotone_steps, grid[0] - distances),
        _find_monotone_limit(count_monotone_steps, grid[-1] + distances),
    )
    near_zero = _POINTS_NEAR_ZERO[(low < _POINTS_NEAR_ZERO) & (high > _POINTS_NEAR_ZERO)]
    points = np.unique(np.concatenate([lower_points, grid, upper_points, near_zero]))[:: int(sign)]
    return TabulatedMonotone(function, points, _evaluate_at(function, points), (low, high))


def _find_monotone_limit(count_monotone_steps: Callable[[Floats], int], path: Floats) -> tuple[Floats, float]:
    """Return the points along `path` on which the function is monotone, and the limit, which may be infinite.

    A finite limit is located by repeatedly subdividing the first step that is not monotone.
    """
    count = count_monotone_steps(path)
    if abs(path[count] - path[0]) > _UNBOUNDED_STEP_COUNT * abs(path[1] - path[0]):  # saturation or overflow
        return path[1 : count + 1], math.copysign(math.inf, path[-1] - path[0])
    segments, zero_tolerance = [path[1 : count + 1]], _ZERO_TOLERANCE * abs(path[1] - path[0])
    for _ in range(_REFINEMENT_ROUNDS):
        next_point = path[min(count + 1, len(path) - 1)]
        path = np.linspace(path[count], next_point, _REFINEMENT_POINTS)
        count = count_monotone_steps(path)
        segments.append(path[1 : count + 1])
    return np.concatenate(segments), float(path[count]) if abs(path[count]) > zero_tolerance else 0.0


def _replace_column_with_argument(expr: Expr) -> Expr:
    if isinstance(expr.transform, ColumnReference | Constant):
        return _ARGUMENT if isinstance(expr.transform, ColumnReference) else expr
    return Expr(expr.transform, tuple(map(_replace_column_with_argument, expr.arguments)), expr.prototype)


def _evaluate_at(function: Expr, x: Floats) -> Floats:
    return np.broadcast_to(as_numbers(evaluate_expression(function, {"y": x})).ravel(), x.shape)
