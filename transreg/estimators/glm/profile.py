"""Profile-likelihood confidence intervals.

A limit for c'b is the extreme of c'b over the coefficients whose deviance is at most a target. Each pass gives a
quadratic model of the deviance at x, D - |R (m - b)|^2 + |R (x - m)|^2, for the scoring step from b to m. Its extreme
has a closed form, which becomes the next b (Venzon and Moolgavkar 1988). A limit therefore takes a few passes, and
not a complete fit at each point of a grid.
"""

import math
from collections.abc import Sequence

import numpy as np

from transreg.columns import Floats
from transreg.errors import add_hint, format_list, warn
from transreg.linalg.distributions import compute_t_critical_value
from transreg.linalg.r_factor import LeastSquaresSolution, RFactor
from transreg.matrix.fitting_data import FittingData
from transreg.models.r_factor_model import RFactorModel
from transreg.solvers.glm.irls import enable_frame_cache
from transreg.solvers.glm.scoring import GlmLikelihood

_MAX_PASSES = 200
_STEP_TOLERANCE = 1e-8  # a squared step in standard errors; the remaining error is smaller still


@np.errstate(all="ignore")
def compute_profile_intervals(
    model: RFactorModel, likelihood: GlmLikelihood, columns: Sequence[int], level: float
) -> Floats:
    """Return the limits, of shape (2, len(columns)). As in R, the cut-off is normal and any theta is held fixed."""
    deviance_increase, rows = (
        compute_t_critical_value(level, math.inf) ** 2 * model.statistics.dispersion,
        enable_frame_cache(model.get_fitting_data()),
    )
    estimates, limits = model.solution.coefficients[list(columns)], np.full((2, len(columns)), np.nan)
    if not deviance_increase > 0:
        return limits + estimates if math.isnan(deviance_increase) else np.array([estimates, estimates])
    for index in np.flatnonzero(np.isfinite(estimates)).tolist():
        limits[:, index] = [
            _find_limit(model, likelihood, rows, columns[index], side, deviance_increase) for side in (-1, 1)
        ]
    unbounded = np.flatnonzero(np.isfinite(estimates) & np.isnan(limits).any(axis=0)).tolist()
    if unbounded_names := [model.design.names[columns[index]] for index in unbounded]:
        warn(
            add_hint(
                f"the likelihood of {format_list(unbounded_names)} does not fall far enough while the means stay in "
                f"range, so that "
                "end of the interval is NaN.",
                'method="wald" gives a rougher one.',
            )
        )
    return limits


def _find_limit(
    model: RFactorModel, likelihood: GlmLikelihood, rows: FittingData, column: int, side: int, deviance_increase: float
) -> float:
    """Return the lower (`side` = -1) or upper (1) limit for the coefficient `column`, or NaN if there is none."""

    def maximise_coefficient(
        triangle: RFactor, solution: LeastSquaresSolution, increase: float
    ) -> tuple[Floats, float]:
        """Return the parameters, and this coefficient, where the quadratic model has risen by `increase`."""
        row = solution.root[column]
        whitened_step = side * math.sqrt(max(increase, 0)) * row / np.linalg.norm(row)
        shifted = triangle.append_level_effects(solution.working + solution.working_root @ whitened_step)
        return shifted, float(solution.coefficients[column] + row @ whitened_step)

    parameters, step_fraction, previous_size = (
        model.r_factor.append_level_effects(model.solution.working),
        1.0,
        math.inf,
    )
    update = maximise_coefficient(model.r_factor, model.solution, deviance_increase)[0] - parameters
    for _ in range(_MAX_PASSES):
        step = likelihood.take_step(rows, parameters + update)
        if (
            step is None
            or step.solution.rank < model.solution.rank
            or step.deviance > model.statistics.deviance + 4 * deviance_increase
        ):
            update = update / 2
            continue
        parameters = parameters + update
        min_deviance = step.deviance - step.compute_squared_norm(step.parameters - parameters)
        target, limit = maximise_coefficient(
            step.r_factor, step.solution, model.statistics.deviance + deviance_increase - min_deviance
        )
        if (size := step.compute_squared_norm(target - parameters)) < _STEP_TOLERANCE * model.statistics.dispersion:
            return limit
        step_fraction = (
            step_fraction / 2 if size > previous_size else min(1.25 * step_fraction, 1)
        )  # a growing step indicates oscillation
        update, previous_size = step_fraction * (target - parameters), size
    return math.nan
