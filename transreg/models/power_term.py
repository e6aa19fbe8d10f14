"""The contribution of an estimated response power to the Jacobian of results on the original scale."""

from dataclasses import dataclass

import numpy as np

from transreg.columns import Floats
from transreg.matrix.product import DesignProduct
from transreg.models.scale import ResponseScale
from transreg.transforms.expression import as_numbers, evaluate_expression


@dataclass(frozen=True, eq=False)
class PowerTerm:
    """The effect of one standard error in the power l of the left side g(y; l), by central differences.

    `neighbours` are the scales one step below and above l, and `factor` is the standard error over twice the step.
    `coefficients` regress dg/dl on the centred columns, and `product` evaluates that regression.
    """

    scale: ResponseScale
    neighbours: tuple[ResponseScale, ResponseScale]
    factor: float
    coefficients: Floats
    product: DesignProduct

    def compute_response_derivative(self, fit: Floats) -> Floats:
        """Return dg/dl at the median g^-1(`fit`), or zero where the median is at an end of its range."""
        y = self.scale.apply_inverse(fit)
        return np.nan_to_num(
            self.factor * (evaluate_left_side(self.neighbours[1], y) - evaluate_left_side(self.neighbours[0], y)),
            posinf=0,
            neginf=0,
        )

    def compute_cross_derivative(self, fit: Floats) -> Floats:
        """Return the derivative of `compute_response_derivative` with respect to `fit`."""
        y = self.scale.apply_inverse(fit)
        return (
            self.factor
            * (self.neighbours[1].compute_slope(y) - self.neighbours[0].compute_slope(y))
            / self.scale.compute_slope(y)
        )


def evaluate_left_side(scale: ResponseScale, y: Floats) -> Floats:
    """Return g(y) by evaluating the expression of `scale`."""
    return as_numbers(evaluate_expression(scale.expr, {scale.variable: y}))
