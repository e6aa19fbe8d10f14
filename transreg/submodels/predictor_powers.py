"""Least-squares powers of predictors (Box and Tidwell 1962), by Newton's method with one pass per iteration."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import (
    LeastSquaresSolution,
    RFactor,
    compute_column_norms,
    create_identity_centring,
    solve_r_factor,
)
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.submodels.partialling import partial_out_terms
from transreg.transforms.powers import compute_boxcox_from_logs

# The unit of these four is a power times the largest absolute centred log of its variable.
_DIFFERENCE_STEP = 2e-4  # for numerical derivatives
_MAX_STEP = 3.0
_STEP_TOLERANCE = 1e-5  # the final step takes no pass, and leaves an error of about its square
_MAX_POWER = 40.0

_MAX_PASSES = 100
_MAX_COLLINEARITY = 1e8  # a derivative that partialling shrinks by more than this is differencing error


class PowerFit(NamedTuple):
    """The fit at fixed powers, in units where each variable's largest absolute centred log is 1."""

    rss: float
    step: Floats
    errors: Floats  # standard errors of the powers, divided by sigma
    scores: Floats  # t statistics of the derivative columns, multiplied by sigma
    linearised: LeastSquaresSolution


@dataclass(frozen=True, eq=False)
class PowerProblem:
    """The variables at `indices` of `model`, with the centre and the largest absolute deviation of each one's log."""

    model: FittedModel
    indices: tuple[int, ...]
    centres: Floats
    log_ranges: Floats

    def evaluate_powers(self, powers: Floats) -> PowerFit:
        """Return the fit and Newton step at `powers`, from one pass that gives each column and two derivatives."""
        count = len(powers)
        partialled = self._partial_out_powers(powers)
        below, columns, above, response = (
            partialled[:, :-1:3],
            partialled[:, 1::3],
            partialled[:, 2::3],
            partialled[:, -1],
        )
        first_derivatives, second_derivatives = (
            (above - below) / (2 * _DIFFERENCE_STEP),
            (above - 2 * columns + below) / _DIFFERENCE_STEP**2,
        )
        fixed_fit, linearised_fit = (
            self._solve_least_squares(columns, response),
            self._solve_least_squares(np.hstack([columns, first_derivatives]), response),
        )
        slopes = fixed_fit.working
        residuals = response - columns @ slopes
        jacobian = np.hstack([columns, first_derivatives * slopes])
        gauss, diagonal = jacobian.T @ jacobian, np.arange(count)
        newton = gauss.copy()
        newton[diagonal, diagonal + count] = newton[diagonal + count, diagonal] = (
            gauss[diagonal, diagonal + count] - residuals @ first_derivatives
        )
        newton[diagonal + count, diagonal + count] -= slopes * (residuals @ second_derivatives)
        scale = np.where((lengths := compute_column_norms(jacobian)) > 0, lengths, 1)
        gauss, newton = gauss / np.outer(scale, scale), newton / np.outer(scale, scale)
        hessian = newton if np.linalg.eigvalsh(newton)[0] > 0 else gauss
        step = (np.linalg.lstsq(hessian, residuals @ jacobian / scale, rcond=None)[0] / scale)[count:]
        errors = compute_column_norms(linearised_fit.root[count:].T)
        errors[
            ~linearised_fit.is_estimable[count:]
            | (errors * compute_column_norms(first_derivatives) > _MAX_COLLINEARITY)
        ] = np.nan
        return PowerFit(
            fixed_fit.rss, step, errors / np.abs(slopes), linearised_fit.working[count:] / errors, linearised_fit
        )

    def _partial_out_powers(self, powers: Floats) -> Floats:
        """Return the R factor of each variable at three adjacent powers and the response, given the other terms."""
        model, indices, centres, log_ranges = self.model, self.indices, self.centres, self.log_ranges
        intercept = model.design.terms.has_constant
        nearby = powers[:, None] + _DIFFERENCE_STEP * np.array([-1, 0, 1])

        def evaluate_columns(frame: ModelFrame) -> Floats:
            columns = np.empty((nearby.size, frame.size))
            for row, index in enumerate(indices):
                logs = ((np.log(frame.values[index]) - centres[row]) / log_ranges[row]).clip(-1, 1)
                for column_index, power in enumerate(nearby[row], 3 * row):
                    columns[column_index] = compute_boxcox_from_logs(logs, power) if intercept else np.exp(power * logs)
            return columns

        powered = [part.label for part in model.design.term_blocks if set(part.variables) & set(indices)]
        return partial_out_terms(model, evaluate_columns, nearby.size, excluded_terms=powered).r

    def _solve_least_squares(self, columns: Floats, response: Floats) -> LeastSquaresSolution:
        r = compute_r_factor(np.column_stack([columns, response]))
        return solve_r_factor(RFactor(r, len(r) - 1, self.model.counts.positive, create_identity_centring(len(r))))


def estimate_powers(problem: PowerProblem, fit: PowerFit) -> tuple[Floats, PowerFit, Mask]:
    """Return the powers, the final fit and a convergence mask, by damped Newton steps from powers of 1."""
    powers, step = problem.log_ranges, fit.step
    max_powers = np.maximum(_MAX_POWER, 2 * powers)
    for _ in range(_MAX_PASSES):
        if np.abs(step).max() < _STEP_TOLERANCE or (np.abs(powers) > max_powers).any():
            break
        step = step * min(1, _MAX_STEP / np.abs(step).max())
        trial = problem.evaluate_powers(powers + step)
        if trial.rss <= fit.rss:
            powers, fit, step = powers + step, trial, trial.step
        else:
            step = step / 2
    has_converged = (np.abs(step) < 100 * _STEP_TOLERANCE) & (np.abs(powers) <= max_powers) & np.isfinite(fit.errors)
    return powers + np.where(has_converged, step, 0), fit, has_converged
