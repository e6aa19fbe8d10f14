"""Penalised GLMs, with smoothing parameters by the Laplace approximation to REML (Wood 2011).

Each pass gives a quadratic approximation to the deviance and a linear one to log|X'WX + S| as functions of the
coefficients, with Newton weights W. REML is minimised on those without the rows. At the fixed point their gradient is
that of the Laplace approximation itself, so no inner iteration is needed for each trial of the smoothing parameters.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from transreg.columns import Floats
from transreg.errors import DataError
from transreg.linalg.r_factor import solve_r_factor
from transreg.linalg.rank import invert_triangular
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct
from transreg.matrix.sampling import collect_sample
from transreg.solvers.glm.families import Family, NegativeBinomial
from transreg.solvers.glm.irls import take_initial_step
from transreg.solvers.glm.scoring import GlmLikelihood, ScoringStep
from transreg.solvers.penalised.reml import (
    RemlPoint,
    RemlProblem,
    Smoothness,
    build_convergence_error,
    minimise_reml,
    reparameterise_problem,
)

_MAX_ITERATIONS, _MAX_HALVINGS = 200, 30
_DIFFERENCE_STEP = 1e-3  # in eta, or relative to it if the link has units; also in log(theta)
_TOLERANCE = 1e-9  # on the squared change of the coefficients, in standard errors
_ROWS_PER_TOLERANCE = 1e3  # the tolerance grows with the rows above this, as the convergence becomes quadratic
_MAX_THETA, _MAX_THETA_STEP = 1e6, 1.0
_MIN_FLETCHER_MEAN = -0.9
_SAMPLE_ROWS = 2**15
_RESTARTED_ITERATIONS = 3  # the first approximations are crude, and must not decide between local minima


class PenalisedFit(NamedTuple):
    """The Fisher scoring `step` at the estimate, and the `divisor` of Pearson's dispersion in Fletcher's (2012)."""

    likelihood: GlmLikelihood
    step: ScoringStep
    smoothness: Smoothness
    divisor: float
    iterations: int

    def solve_coefficients(self, penalties: Floats) -> Floats:
        """Return the working coefficients after `step`, under the selected multiples of `penalties`."""
        penalty = np.exp(self.smoothness.log_parameters) @ penalties
        return solve_r_factor(self.step.r_factor.add_penalty(penalty)).working


class _Expansion(NamedTuple):
    """Sums over the rows, in the coordinates q = root' x in which the previous H is the identity."""

    deviance: float
    information: Floats  # sum w q q'
    score: Floats  # sum q dl/deta
    determinant_slope: Floats  # sum q |q|^2 dw/deta
    totals: Floats  # see `_sum_dispersion_terms`
    theta_terms: Floats  # see `_sum_theta_terms`

    def merge(self, other: _Expansion) -> _Expansion:
        return _Expansion(*map(operator.add, self, other, strict=True))


@np.errstate(all="ignore")
def fit_penalised_glm(
    rows: FittingData,
    likelihood: GlmLikelihood,
    penalties: Floats,
    sum_means: Callable[[ModelFrame, Floats], Floats] | None = None,
) -> PenalisedFit:
    """Return the penalised fit at the REML smoothing parameters, and theta if that is infinite in `likelihood`.

    `sum_means` is passed to the last `GlmLikelihood.take_step`.
    """
    has_dispersion = likelihood.family.has_estimated_dispersion
    start = _estimate_start_from_sample(rows, likelihood, penalties)
    if has_free_theta := likelihood.family == NegativeBinomial():
        likelihood = replace(likelihood, family=NegativeBinomial(1.0))
    valid, first = take_initial_step(rows, likelihood, start)
    axes, problem, null_dimension, log_determinant = reparameterise_problem(first.r_factor, penalties, has_dispersion)
    balanced = problem.balanced_log_parameters
    if (point := problem.evaluate_criterion(balanced) if start is None else minimise_reml(problem, balanced)) is None:
        raise build_convergence_error()
    coefficients = np.linalg.lstsq(first.r_factor.r[:, :-1] @ axes, first.r_factor.r[:, :-1] @ valid)[0]
    dispersion = point.penalised_deviance / problem.dispersion_df if problem.dispersion_df else 1.0
    tolerance = _TOLERANCE * max(1, first.counts.positive / _ROWS_PER_TOLERANCE)
    deviance, relaxation, previous_change = first.deviance, 1.0, np.zeros(len(coefficients))
    can_stop_early = start is not None and not (has_dispersion or has_free_theta)  # those lag by an expansion
    for iteration in range(1, _MAX_ITERATIONS):
        penalty = np.exp(point.log_parameters) @ problem.penalties
        limit = deviance + penalty @ coefficients**2
        update = point.coefficients - coefficients
        for _ in range(_MAX_HALVINGS):
            trial = coefficients + update
            expansion = _expand_likelihood(rows, likelihood, axes @ trial, axes @ point.root, dispersion)
            if expansion.deviance + penalty @ trial**2 < limit * (1 + 1e-7) + 1e-7 * dispersion:
                break
            update /= 2
        else:
            break
        coefficients, deviance, previous, previous_dispersion = trial, expansion.deviance, point, dispersion
        dispersion_df = expansion.totals[0] - null_dimension if has_dispersion else None
        problem = _build_problem(expansion, coefficients, previous.root, problem.penalties, dispersion_df)
        optimum = minimise_reml(problem, balanced if iteration <= _RESTARTED_ITERATIONS else previous.log_parameters)
        dispersion = optimum.penalised_deviance / dispersion_df if dispersion_df else 1.0
        change, precision = optimum.coefficients - coefficients, invert_triangular(optimum.root)
        theta_step = _compute_theta_step(likelihood.family, expansion) if has_free_theta else 0.0
        distance = np.sum((precision @ change) ** 2) / dispersion + abs(theta_step * expansion.theta_terms[0])
        has_converged = distance < tolerance and iteration > 1
        # In large data the next distance is about distance^2 / rows, so the last pass can replace an expansion.
        is_last = can_stop_early and distance**2 < tolerance * first.counts.positive
        if has_converged or is_last:
            estimate = axes @ optimum.coefficients
            if (step := likelihood.take_step(rows, estimate, axes @ change, sum_means)) is None:
                break
            score = _compute_score(optimum, expansion, previous_dispersion, null_dimension)
            score += (log_determinant + float(expansion.determinant_slope @ np.linalg.solve(previous.root, change))) / 2
            divisor = 1 + max(expansion.totals[2] / step.counts.fitted, _MIN_FLETCHER_MEAN)
            smoothness = Smoothness(optimum.log_parameters, optimum.hessian, score)
            fit = PenalisedFit(likelihood, step, smoothness, divisor, iteration)
            if has_converged or (
                not step.diverging_count
                and step.compute_squared_norm(fit.solve_coefficients(penalties) - estimate) < tolerance * dispersion
            ):
                return fit
        # The approximations omit second derivatives of W, so in small samples the iteration can overshoot and cycle.
        overlap = (precision @ change) @ (reference := precision @ previous_change)
        relaxation = relaxation / 2 if overlap < -0.5 * reference @ reference else min(1.0, 1.25 * relaxation)
        damped = previous.log_parameters + relaxation * (optimum.log_parameters - previous.log_parameters)
        point, previous_change = problem.evaluate_criterion(damped) or optimum, change
        if theta_step and isinstance(family := likelihood.family, NegativeBinomial):
            family = NegativeBinomial(family.theta * math.exp(theta_step))
            likelihood, deviance = replace(likelihood, family=family), math.inf
    raise build_convergence_error()


def _estimate_start_from_sample(rows: FittingData, likelihood: GlmLikelihood, penalties: Floats) -> Floats | None:
    """Return the coefficients of the fit to a seeded sample, which saves passes, or None for small data."""
    if not rows.is_sample and (row_count := rows.source.size or 0) > 4 * _SAMPLE_ROWS:
        with suppress(DataError):  # the full data may still be fitted
            fit = fit_penalised_glm(collect_sample(rows, _SAMPLE_ROWS / row_count), likelihood, penalties)
            if not fit.step.diverging_count:
                return fit.solve_coefficients(penalties)
    return None


def _build_problem(
    expansion: _Expansion, coefficients: Floats, root: Floats, penalties: Floats, dispersion_df: float | None
) -> RemlProblem:
    """Return the approximate problem around `coefficients`. Negative curvature, from Newton weights, is reflected."""
    precision = invert_triangular(root)
    scales = np.sqrt(np.maximum(np.abs(expansion.information.diagonal()), np.finfo(float).tiny))
    values, vectors = np.linalg.eigh(expansion.information / scales / scales[:, None])
    roots = np.sqrt(np.maximum(np.abs(values), 1e-14))
    r, residuals = (vectors * roots).T * scales @ precision, expansion.score / scales @ vectors / roots
    constant = expansion.deviance - residuals @ residuals
    slope = expansion.determinant_slope @ precision
    return RemlProblem(r, r @ coefficients + residuals, constant, penalties, dispersion_df, slope)


def _compute_score(point: RemlPoint, expansion: _Expansion, dispersion: float, null_dimension: int) -> float:
    """Return the negative log restricted likelihood at the `dispersion` that `expansion` used."""
    penalised = point.penalised_deviance / dispersion + point.log_determinant_ratio
    return float((penalised - null_dimension * math.log(2 * math.pi * dispersion)) / 2 - expansion.totals[1])


def _expand_likelihood(
    rows: FittingData, likelihood: GlmLikelihood, coefficients: Floats, root: Floats, dispersion: float
) -> _Expansion:
    """Return the expansion at the working `coefficients`, from one pass. If invalid, its deviance is infinite."""
    product = DesignProduct(likelihood.basis, np.column_stack([coefficients, root]))

    def expand_chunk(frame: ModelFrame, eta: Floats, q: Floats) -> _Expansion:
        assert frame.response is not None
        y, prior = frame.response, np.ones(frame.size) if frame.weights is None else frame.weights
        eta = eta if frame.offset is None else eta + frame.offset
        if not prior.all():
            is_positive = prior > 0
            y, prior, eta, q = (values[..., is_positive] for values in (y, prior, eta, q))
        positive = replace(frame, size=len(y), response=y, weights=prior)
        leverages, mean = np.einsum("ij,ij->j", q, q), likelihood.family.clip_mean(likelihood.link.inverse(eta))
        scores, weights, slopes = _differentiate_likelihood(likelihood, y, eta) * prior
        return _Expansion(
            likelihood.compute_working_terms(positive, eta)[2],
            (q * weights) @ q.T,
            q @ scores,
            q @ (leverages * slopes),
            _sum_dispersion_terms(likelihood.family, y, mean, prior, dispersion),
            _sum_theta_terms(likelihood, y, eta, prior, leverages, q),
        )

    def expand_frame(frame: ModelFrame) -> _Expansion:
        result = None
        for chunk, values in product.iter_chunks(frame):
            expansion = expand_chunk(frame.select_rows(chunk), values[0], values[1:])
            result = expansion if result is None else result.merge(expansion)
        assert result is not None
        return result

    expansion = rows.reduce(expand_frame, _Expansion.merge)
    is_finite = all(np.isfinite(part).all() for part in expansion[:4])
    return expansion if is_finite else expansion._replace(deviance=math.inf)


def _differentiate_likelihood(likelihood: GlmLikelihood, y: Floats, eta: Floats) -> Floats:
    """Return dl/deta, the Newton weight w = -d2l/deta2 and dw/deta, of shape (3, rows), at unit prior weight.

    Central differences of the score serve every family and link. Their error changes only the smoothing parameters.
    """
    family, link = likelihood.family, likelihood.link

    def compute_scores(eta: Floats) -> Floats:
        mean = family.clip_mean(link.inverse(eta))
        return (y - mean) * link.mean_derivative(eta, mean) / family.compute_variance(mean)

    step = _DIFFERENCE_STEP if link.has_limits else _DIFFERENCE_STEP * np.abs(eta) + np.finfo(float).tiny ** 0.25
    below, centre, above = compute_scores(eta - step), compute_scores(eta), compute_scores(eta + step)
    return np.array([centre, (below - above) / (2 * step), (2 * centre - below - above) / step**2])


def _sum_dispersion_terms(family: Family, y: Floats, mean: Floats, prior: Floats, dispersion: float) -> Floats:
    """Return -2 dl_s/dlog(phi), the saturated log-likelihood l_s, and the sum of V'(mu) (y - mu) / V(mu)."""
    if not family.has_estimated_dispersion:
        is_inner = (y > family.mean_range[0]) & (y < family.mean_range[1])  # a response at a bound has probability 1
        return np.array([len(y), family.compute_log_density(y[is_inner], y[is_inner], prior[is_inner], 1.0).sum(), 0])
    step = 1e-6 * np.minimum(np.abs(mean), family.mean_range[1] - mean) + np.finfo(float).tiny
    log_slopes = np.log(family.compute_variance(mean + step) / family.compute_variance(mean - step)) / (2 * step)
    if family.name == "Gamma":
        shapes = prior / dispersion
        count = 2 * shapes @ (np.log(shapes) - special.digamma(shapes))
        saturated = (shapes * np.log(shapes) - shapes - special.gammaln(shapes) - np.log(y)).sum()
    else:  # exact for the Gaussian and inverse Gaussian families, and the extended quasi-likelihood otherwise
        variances = 2 * np.pi * family.compute_variance(y) if family.has_likelihood else 1.0
        count, saturated = len(y), -np.log(variances * dispersion / prior).sum() / 2
    return np.array([count, saturated, log_slopes @ (y - mean)])


def _sum_theta_terms(
    likelihood: GlmLikelihood, y: Floats, eta: Floats, prior: Floats, leverages: Floats, q: Floats
) -> Floats:
    """Return the first two derivatives in log(theta) of -2 l + log|H| at fixed coefficients, and that of the score."""
    if not isinstance(family := likelihood.family, NegativeBinomial):
        return np.zeros(2 + len(q))
    mean, step, criteria, scores = likelihood.link.inverse(eta), 30 * _DIFFERENCE_STEP, [], []
    for change in (-step, 0, step):
        shifted = replace(likelihood, family=NegativeBinomial(family.theta * math.exp(change)))
        score, weights, _ = _differentiate_likelihood(shifted, y, eta) * prior
        criteria.append(leverages @ weights - 2 * shifted.family.compute_log_density(y, mean, prior, 1.0).sum())
        scores.append(score)
    curvature = (criteria[0] - 2 * criteria[1] + criteria[2]) / step**2
    return np.array([(criteria[2] - criteria[0]) / (2 * step), curvature, *(q @ (scores[2] - scores[0]) / (2 * step))])


def _compute_theta_step(family: Family, expansion: _Expansion) -> float:
    """Return the Newton step in log(theta), or 0 if `family` has no theta or it has reached its limit."""
    if not isinstance(family, NegativeBinomial):
        return 0.0
    gradient = expansion.theta_terms[0] + expansion.determinant_slope @ expansion.theta_terms[2:]
    step = -gradient / max(abs(expansion.theta_terms[1]), abs(gradient) / _MAX_THETA_STEP, np.finfo(float).tiny)
    return float(min(step, math.log(_MAX_THETA / family.theta)))
