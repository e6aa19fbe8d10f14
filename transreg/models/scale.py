"""A monotone map between the response's own units and the scale of the linear predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from transreg.columns import Floats
from transreg.matrix.model_frame import ModelFrame
from transreg.transforms.derivative import differentiate_expression
from transreg.transforms.expression import Expr, as_numbers, evaluate_expression, get_input_columns
from transreg.transforms.monotone import Affine, Interval, Monotone
from transreg.transforms.rowwise import InvertibleFunction


@dataclass(frozen=True, eq=False)
class ResponseScale:
    """The left side u = g(y), named `label`, where g is `expr` of the column `variable`.

    g is the composition of the monotone `steps`, and `images[k]` is the range of `steps[k]`.
    """

    variable: str
    label: str
    expr: Expr
    leaf: Expr
    steps: tuple[Monotone, ...] = ()
    images: tuple[Interval, ...] = ()
    is_increasing: bool = True

    @property
    def is_linear(self) -> bool:
        return all(isinstance(step, Affine) for step in self.steps)

    @property
    def bounds(self) -> Interval:
        """The range of g."""
        return self.images[-1] if self.images else (-math.inf, math.inf)

    @cached_property
    @np.errstate(all="ignore")
    def variable_range(self) -> Floats:
        """The values of y at the two `bounds`. Inverting those directly would round a pole to a finite number."""
        ends = np.array(self.bounds)
        for step in self.steps[::-1]:
            domain = np.array(step.domain, float)
            image = step.forward(domain)
            ends = np.select([ends == image[0], ends == image[1]], list(domain), step.inverse(ends))
        return ends

    @cached_property
    def has_pole(self) -> bool:
        """Whether y is infinite at a finite u, as after a negative power."""
        return any(math.isfinite(bound) and math.isinf(self.variable_range[k]) for k, bound in enumerate(self.bounds))

    @cached_property
    def exponential_rate(self) -> float | None:
        """The b for which the inverse is a + c exp(b u), or None if it has another form."""
        nonlinear_indices = [k for k, step in enumerate(self.steps) if not isinstance(step, Affine)]
        if len(nonlinear_indices) != 1 or self.steps[nonlinear_indices[0]] not in (
            InvertibleFunction("log"),
            InvertibleFunction("log1p"),
        ):
            return None
        return 1 / math.prod(step.slope for step in self.steps[nonlinear_indices[0] :] if isinstance(step, Affine))

    def get_observed(self, frame: ModelFrame) -> Floats:
        """Return y for each row of `frame`."""
        return build_observed_evaluator(self.leaf)(frame)

    @np.errstate(all="ignore")
    def apply_forward(self, y: Floats) -> Floats:
        """Return g(y)."""
        for step in self.steps:
            y = step.forward(y)
        return y

    @np.errstate(all="ignore")
    def apply_inverse(self, u: Floats) -> Floats:
        """Return g^-1(u). A `u` outside `bounds` gives the nearer end of `variable_range`, which may be infinite."""
        y = u
        for step, (low, high) in zip(self.steps[::-1], self.images[::-1], strict=True):
            y = step.inverse(y if (low, high) == (-math.inf, math.inf) else y.clip(low, high))
        low, high = self.bounds
        if (u.min(initial=high) > low and u.max(initial=low) < high) or not self.has_pole:
            return y
        return np.select([u <= low, u >= high], list(self.variable_range), y)

    def invert_interval(self, low: Floats, high: Floats) -> list[Floats]:
        """Return the inverse of the interval from `low` to `high`, in increasing order."""
        return [self.apply_inverse(end) for end in ((low, high) if self.is_increasing else (high, low))]

    def compute_slope(self, y: Floats) -> Floats:
        """Return g'(y)."""
        return self._evaluate_at(self._first_derivative, y)

    @np.errstate(all="ignore")
    def compute_log_jacobian(self, y: Floats) -> Floats:
        """Return log |g'(y)|, each row's term in the log Jacobian."""
        return np.log(np.abs(self.compute_slope(y)))

    @np.errstate(all="ignore")
    def compute_inverse_slope(self, u: Floats, y: Floats) -> Floats:
        """Return dy/du, given y = g^-1(u). It is 0 at or beyond a finite end of `bounds`."""
        is_interior = (u > self.bounds[0]) & (u < self.bounds[1])
        return np.where(np.isfinite(y), np.where(is_interior, self._compute_interior_inverse_slope(u, y), 0), np.nan)

    def _compute_interior_inverse_slope(self, u: Floats, y: Floats) -> Floats:
        return 1 / self.compute_slope(y)

    @np.errstate(all="ignore")
    def compute_inverse_curvature(self, u: Floats, y: Floats, slope: Floats) -> Floats:
        """Return d2y/du2, given y = g^-1(u) and `slope` = dy/du."""
        return np.where(slope == 0, 0, -self._evaluate_at(self._second_derivative, y) * slope**3)

    @cached_property
    def _first_derivative(self) -> Expr | None:
        return differentiate_expression(self.expr, self.variable)

    @cached_property
    def _second_derivative(self) -> Expr | None:
        return self._first_derivative and differentiate_expression(self._first_derivative, self.variable)

    @np.errstate(all="ignore")
    def _evaluate_at(self, expr: Expr | None, y: Floats) -> Floats:
        values = 0.0 if expr is None else as_numbers(evaluate_expression(expr, {self.variable: y})).ravel()
        return np.broadcast_to(values, y.shape)


def build_observed_evaluator(leaf: Expr) -> Callable[[ModelFrame], Floats]:
    """Return a function from a frame to the values of the expression `leaf`."""
    return lambda frame: as_numbers(
        evaluate_expression(leaf, {name: frame.get_column(name) for name in get_input_columns(leaf)})
    ).ravel()
