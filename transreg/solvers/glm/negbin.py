"""Estimation of the negative binomial's theta, by maximum likelihood or with Cox and Reid's (1987) adjustment.

The expected information has no cross term between theta and the coefficients, so one pass gives a Newton step for
each. The adjustment, -log(det(information of the absorbed effects)) / 2, is to theta what REML is to a variance.
"""

import math
import operator
from dataclasses import replace

import numpy as np
import scipy

from transreg.columns import Floats
from transreg.errors import DataError
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.solvers.fixed_effects.absorb import DummySystem
from transreg.solvers.glm.bias_correction import build_effect_variance
from transreg.solvers.glm.families import NegativeBinomial
from transreg.solvers.glm.irls import IrlsFit, maximise_likelihood
from transreg.solvers.glm.scoring import FrameSums, GlmLikelihood, ScoringStep
from transreg.solvers.least_squares import WorkingResponse

_MAX_ITERATIONS = 250
_POISSON_THETA_RATIO = 1e3  # a theta this many times the mean adds 0.1% to the Poisson variance
_MIN_RELATIVE_VARIANCE = 1e-20  # a smaller mean of (y / mu - 1)^2 is a perfect fit
_STEP_TOLERANCE, _DECREMENT_TOLERANCE = 1e-7, 1e-12  # on the last Newton step in log(theta), and on its gain
_DEVIANCE_RTOL = 1e-10  # a smaller relative increase in the deviance is rounding error
_DECREASE_RTOL = 1e-14  # on the predicted decrease, since theta inherits part of the coefficients' error
_MAX_STEP = 2  # in log(theta)
_MIN_WEIGHT_RATIO = 0.05  # of a row's observed information, which may be negative, to its expected information


@np.errstate(all="ignore")
def fit_negative_binomial(rows: FittingData, poisson: IrlsFit, is_adjusted: bool = False) -> tuple[IrlsFit, float]:
    """Return the fit at the estimate of theta, and theta's standard error, by Newton's method from the `poisson` fit.

    `is_adjusted` allows for the absorbed effects. Without overdispersion theta is infinite, and the result is
    (`poisson`, NaN).
    """
    weight, total, relative_squares, excess_variance, squared_means = _sum_moments(rows, poisson, is_adjusted)
    if not relative_squares > _MIN_RELATIVE_VARIANCE * weight:
        return poisson, math.nan
    theta = squared_means / excess_variance if excess_variance > 0 else weight / relative_squares
    max_theta = _POISSON_THETA_RATIO * (1 + total / weight) * (1 if excess_variance <= 0 else 1e3)
    parameters, update = poisson.parameters, np.zeros(len(poisson.parameters))
    previous_theta, previous_deviance = theta, math.inf
    for _ in range(_MAX_ITERATIONS):
        likelihood = replace(poisson.likelihood, family=NegativeBinomial(theta))
        step = _take_newton_step(rows, likelihood, parameters + update, previous_theta, is_adjusted)
        if step is None or not step.extra_sums[2] <= previous_deviance * (1 + _DEVIANCE_RTOL):
            update = update / 2
            continue
        parameters, (score, information, _) = parameters + update, step.extra_sums.tolist()
        update, previous_theta, previous_deviance = step.parameters - parameters, theta, step.deviance
        curvature = theta * (theta * information - score)  # in log(theta), which keeps theta positive
        change = min(max(theta * score / curvature, -_MAX_STEP), _MAX_STEP) if curvature > 0 else np.sign(score)
        if (theta := theta * math.exp(change)) > max_theta:
            return poisson, math.nan
        is_settled = abs(change) < _STEP_TOLERANCE or 0 < change * change * curvature < _DECREMENT_TOLERANCE
        if is_settled and step.compute_squared_norm(update) < _DECREASE_RTOL * (step.deviance + 1):
            likelihood = replace(likelihood, family=NegativeBinomial(theta))
            return maximise_likelihood(rows, likelihood, step.parameters), information**-0.5
    raise DataError(
        "the negative binomial's theta did not converge. Under a link other than the log, the maximum may be on the "
        'boundary, with a mean of 0. Use link="log", or family="quasipoisson".'
    )


def _sum_moments(rows: FittingData, fit: IrlsFit, is_adjusted: bool) -> list[float]:
    """Return the weighted sums of 1, y, (y / mu - 1)^2, the variance beyond the Poisson's, and mu^2."""
    predictor, link = fit.likelihood.build_eta_evaluator(fit.parameters), fit.likelihood.link

    def sum_frame(frame: ModelFrame) -> Floats:
        y, mu = frame.response, link.inverse(predictor(frame)[0])
        assert y is not None
        weights = np.where(mu > 0, 1.0 if frame.weights is None else frame.weights, 0)
        terms = [np.ones(frame.size), y, (y / mu - 1) ** 2, (y - mu) ** 2 - y * retained_fraction, mu * mu]
        return np.where(weights > 0, terms, 0) @ weights  # type: ignore[no-any-return]

    retained_fraction = 1 - is_adjusted * fit.r_factor.absorbed_rank / fit.counts.positive  # of a residual's variance
    return rows.reduce(sum_frame, operator.add).tolist()  # type: ignore[no-any-return]


def _take_newton_step(
    rows: FittingData, likelihood: GlmLikelihood, parameters: Floats, previous_theta: float, is_adjusted: bool
) -> ScoringStep | None:
    """Return the pass at `parameters` under the observed information, or None if a mean is out of range.

    Its `extra_sums` are theta's score and information, and the deviance under `previous_theta`.
    """
    family, link, predictor = likelihood.family, likelihood.link, likelihood.build_eta_evaluator(parameters)
    assert isinstance(family, NegativeBinomial)
    theta, design, previous_family = family.theta, rows.design, NegativeBinomial(previous_theta)

    def build_working_response(frame: ModelFrame) -> WorkingResponse:
        assert frame.response is not None
        eta = predictor(frame)[0]
        response, weights, totals = likelihood.build_working_response(frame, eta)
        assert weights is not None
        mu = link.inverse(eta)
        variance_slope = (1 + 2 * mu / theta) / family.compute_variance(mu)
        link_slope = link.mean_second_derivative(eta, mu) / link.mean_derivative(eta, mu) ** 2
        ratio = np.maximum(1 + (frame.response - mu) * (variance_slope - link_slope), _MIN_WEIGHT_RATIO)
        fit = eta if frame.offset is None else eta - frame.offset
        response, weights = np.where(weights > 0, [fit + (response - fit) / ratio, weights * ratio], 0)
        return WorkingResponse(response, weights, totals)

    def build_theta_sums(projection: DummySystem | None) -> FrameSums:
        compute_variance = None
        if is_adjusted and projection is not None:
            level_weights = projection.join_factors(0.0, projection.dummies.totals)
            compute_variance = build_effect_variance(design, level_weights, projection.dummies.rank)

        def sum_frame(frame: ModelFrame) -> Floats:
            y, eta = frame.response, predictor(frame)[0]
            assert y is not None
            mu = link.inverse(eta)
            weights = np.where(mu > 0, 1.0 if frame.weights is None else frame.weights, 0)
            counts, inverse = np.unique(y, return_inverse=True)  # evaluate special functions once per count
            first = (scipy.special.digamma(theta + counts) - scipy.special.digamma(theta))[inverse]
            second = (scipy.special.zeta(2, theta) - scipy.special.zeta(2, theta + counts))[inverse]
            scaled_residual = (mu - y) / (mu + theta)
            score = first - np.log1p(mu / theta) + scaled_residual
            information = second + (scaled_residual - mu / theta) / (mu + theta)
            if compute_variance is not None:
                adjustment = compute_variance(frame) * (link.mean_derivative(eta, mu) / (mu + theta)) ** 2 / 2
                score, information = score - adjustment, information - adjustment * (1 / theta + 1 / (mu + theta))
            terms = [score, information, previous_family.compute_unit_deviance(y, family.clip_mean(mu))]
            return np.where(weights > 0, terms, 0) @ weights  # type: ignore[no-any-return]

        return sum_frame

    return likelihood.solve_working_problem(rows, build_working_response, build_theta_sums)
