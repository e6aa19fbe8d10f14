"""Davies's (1987) test for the existence of a breakpoint.

Under the null hypothesis the location is not identified, so the largest t statistic M over all locations does not have
a t distribution. As the location varies, the hinge's residual from the line traces a curve of length L on the unit
sphere, and P(max |t| > M) <= P(|t| > M) + L / pi (1 + M^2 / df)^(-(df - 1) / 2). The bound is tight where it is small.
"""

import math
from collections import Counter

import numpy as np

from transreg.columns import Floats
from transreg.covariance.wald import compute_wald_statistic, to_q_coordinates
from transreg.linalg.distributions import compute_t_p_value
from transreg.linalg.r_factor import compute_column_norms
from transreg.linalg.residual_factor import compute_residual_factor
from transreg.matrix.model_frame import ModelFrame
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.models.parameters import StepEvaluator
from transreg.models.r_factor_model import RFactorModel, as_r_factor_model
from transreg.models.row_results import learn_from_rows
from transreg.passes.quantiles import compute_order_statistics

_GRID_SIZE = 24  # locations in each half of the data, evenly spaced in log rank, like the curve's length


def run_davies_test(line: FittedModel, broken: FittedModel, covariance: Covariance) -> tuple[float, str]:
    """Return the p-value for the breakpoints that `broken` adds to `line`, and a note on the test."""
    line, broken = as_r_factor_model(line), as_r_factor_model(broken)
    added = Counter(breakpoint.variable for breakpoint in broken.estimated_breakpoints) - Counter(
        breakpoint.variable for breakpoint in line.estimated_breakpoints
    )
    if broken.statistics.effective_df - line.statistics.effective_df != 2 * added.total() or not added.keys() <= set(
        line.design.terms.labels
    ):
        return math.nan, "there is no test of a breakpoint together with other terms. Add them in separate steps."
    if line.fitting_data is None:
        return math.nan, "the test of a breakpoint needs the fitted rows. Use load(path, data=...)."
    df, total = min(line.statistics.residual_df - 1, covariance.df + 1), 0.0
    for variable in added:
        largest, length = _compute_maximum_and_length(
            line,
            variable,
            [breakpoint.estimate for breakpoint in broken.estimated_breakpoints if breakpoint.variable == variable],
        )
        if not covariance.is_ordinary:  # robust errors fail at a break near an end, so the smaller statistic stands
            largest = float(np.minimum(largest, _compute_robust_t(broken, variable, covariance)))
        total += compute_t_p_value(largest, df) + length / math.pi * (1 + largest**2 / df) ** (-(df - 1) / 2)
    return min(float(total), 1.0), "the p-value is Davies's, which allows for the search for a breakpoint."


def _compute_maximum_and_length(line: RFactorModel, variable: str, estimates: list[float]) -> tuple[float, float]:
    """Return M and L, from one pass with a hinge in `variable` at each grid location and each of `estimates`."""
    index, compute_working = line.design.terms.variable_labels.index(variable), line.build_working_evaluator()
    steps, step_count = StepEvaluator(line.design, line.estimated_breakpoints), len(line.estimated_breakpoints)

    def get_values(frame: ModelFrame) -> Floats:
        return frame.values[index] if frame.weights is None else frame.values[index][frame.weights > 0]  # type: ignore[no-any-return]

    _, grid_values = learn_from_rows(line.get_fitting_data(), compute_order_statistics(get_values, _choose_grid_ranks))
    locations = np.unique([*grid_values, *estimates])
    side = np.where(locations < np.median(locations), -1.0, 1.0)[:, None]  # the short arm keeps its digits

    def evaluate_hinges(frame: ModelFrame) -> Floats:
        hinges = np.maximum(side * (frame.values[index] - locations[:, None]), 0)
        return np.vstack([*steps(frame), hinges, compute_working(frame).values])

    residual_factor = compute_residual_factor(
        line.compute_extended_r_factor(evaluate_hinges, step_count + len(locations) + 1)
    )[step_count:, step_count:]
    hinges, residual, lengths = (
        residual_factor[:, :-1],
        residual_factor[:, -1],
        compute_column_norms(residual_factor[:, :-1]),
    )
    curve = hinges[:, lengths > 0] / lengths[lengths > 0]
    max_r_squared = min(float(np.max((residual @ curve) ** 2, initial=0) / (residual @ residual or 1)), 1 - 1e-16)
    angles = np.arccos(np.abs(np.einsum("ij,ij->j", curve[:, 1:], curve[:, :-1])).clip(max=1))
    return math.sqrt((line.statistics.residual_df - 1) * max_r_squared / (1 - max_r_squared)), float(angles.sum())


def _choose_grid_ranks(count: int) -> list[int]:
    low = np.geomspace(1, max(count // 2, 1), _GRID_SIZE).round().astype(int)
    return sorted({*low.tolist(), *(count - 1 - low).tolist()})


def _compute_robust_t(broken: RFactorModel, variable: str, covariance: Covariance) -> float:
    """Return the square root of the Wald F statistic for the hinges in `variable`, under `covariance`."""
    hinges = [
        broken.design.names.index(breakpoint.hinge)
        for breakpoint in broken.estimated_breakpoints
        if breakpoint.variable == variable
    ]
    others = to_q_coordinates(broken, np.delete(broken.r_factor.raw[:, :-1], hinges, axis=1))
    return math.sqrt(compute_wald_statistic(broken, covariance, others, len(hinges), fixed=True) / len(hinges))
