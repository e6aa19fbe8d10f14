"""The contribution of the sampling error in an estimated response power to results on the original scale.

Along the profile likelihood the coefficients follow the power l, and their remaining error is independent of it. A
change in l shifts the fit by x'b, where b regresses dg/dl on the columns, and shifts the transformed median by dg/dl
at that median. The difference is the equivalent change in the fit with l held fixed.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.linalg.r_factor import solve_r_factor
from transreg.linalg.residual_factor import compute_residual_factor
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import build_parameter_product
from transreg.models.power_term import PowerTerm, evaluate_left_side
from transreg.models.r_factor_model import RFactorModel
from transreg.models.response_inversion import get_response_range
from transreg.models.scale import ResponseScale
from transreg.transforms.powers import POWER_FAMILIES

_RELATIVE_STEP = 0.02  # the central-difference step in the power, times the largest |log y|


class PowerError(NamedTuple):
    """The power's standard error, the finite-difference `step`, and b for the centred columns and any levels."""

    std_error: float
    step: float
    coefficients: tuple[float, ...]


def build_power_term(model: RFactorModel) -> PowerTerm | None:
    """Return the `PowerTerm`, or None if the left side is not invertible or `PowerError` was not saved."""
    if (error := get_power_error(model)) is None:
        return None
    coefficients = np.array(error.coefficients) * error.std_error
    factor, product = error.std_error / (2 * error.step), build_parameter_product(model.basis, coefficients[:, None])
    return PowerTerm(model.response_scale, _build_neighbour_scales(model, error.step), factor, coefficients, product)


def get_power_error(model: RFactorModel) -> PowerError | None:
    """Return the remembered `PowerError`, or None if it does not apply or needs rows that the model lacks."""
    if model.power is None or model.random_effect_groups:  # a mixed model takes its power as known
        return None
    if model.fitting_data is None and PowerError not in model.summaries:
        return None
    return (
        None
        if model.response_scale.is_linear
        else model.get_or_compute_summary(PowerError, lambda: _estimate_power_error(model))
    )


@np.errstate(all="ignore")
def _estimate_power_error(model: RFactorModel) -> PowerError:
    """Estimate it from RSS'(l) and RSS''(l): the profile log-likelihood is -n/2 log RSS(l) plus a linear term."""
    assert model.power is not None
    scale, compute_working = model.response_scale, model.build_working_evaluator()
    inner = replace(scale, expr=scale.expr.arguments[0])
    inner_range = evaluate_left_side(inner, np.array(get_response_range(model, scale.leaf)))
    step = _RELATIVE_STEP / float(
        np.abs(np.log(inner_range) if model.power.family == "boxcox" else np.log1p(np.abs(inner_range))).max()
    )
    neighbours = _build_neighbour_scales(model, step)

    def evaluate_derivatives(frame: ModelFrame) -> Floats:
        y = scale.get_observed(frame)
        below, centre, above = (evaluate_left_side(neighbour, y) for neighbour in (neighbours[0], scale, neighbours[1]))
        return np.array(
            [(above - below) / (2 * step), (above - 2 * centre + below) / step**2, compute_working(frame).values]
        )

    triangle = model.compute_extended_r_factor(evaluate_derivatives, 3)
    first, second, residual = compute_residual_factor(triangle).T
    rss = residual @ residual
    curvature = model.counts.positive * ((first @ first + residual @ second) / rss - 2 * (residual @ first / rss) ** 2)
    error = 1 / math.sqrt(curvature) if curvature > 0 else 0.0 if not rss else math.nan
    return PowerError(error, step, tuple(triangle.append_level_effects(solve_r_factor(triangle).working).tolist()))


def _build_neighbour_scales(model: RFactorModel, step: float) -> tuple[ResponseScale, ResponseScale]:
    """Return the response scales at the powers one `step` below and above the estimate."""
    assert model.power is not None
    scale, (family, power) = model.response_scale, model.power
    below, above = (replace(scale.expr, transform=POWER_FAMILIES[family](power + change)) for change in (-step, step))
    return replace(scale, expr=below), replace(scale, expr=above)
