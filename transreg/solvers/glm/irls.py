"""Iteratively reweighted least squares (Fisher scoring), with one data pass per iteration."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import DataError
from transreg.linalg.r_factor import LeastSquaresSolution, RFactor, solve_r_factor
from transreg.matrix.centring import CentredDesign
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.sampling import collect_sample
from transreg.solvers.fixed_effects.level_contrasts import reweight_average_level
from transreg.solvers.glm.families import Family
from transreg.solvers.glm.links import Link
from transreg.solvers.glm.restarts import is_concave, iter_starts
from transreg.solvers.glm.scoring import GlmLikelihood, ScoringStep
from transreg.solvers.glm.separation import find_separating_direction
from transreg.solvers.least_squares import RowCounts, WorkingResponse, build_underflow_error, factorize_design

_MAX_ITERATIONS = 250
_MAX_HALVINGS = 40
_UNACCELERATED_ITERATIONS = 6  # a fit that needs more is converging slowly, so later steps are extrapolated
_ANDERSON_DEPTH = 5  # earlier passes from which a step is extrapolated
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN, _SAMPLE_ITERATIONS = 2**15, 300, 6
_RIDGE_ROWS = 4  # the ridge on the sample's factor coefficients, in equivalent rows
_FRAME_CACHE_VALUES = 2**26  # 512 MB of evaluated variables, released after the fit
_MIN_RESPONSE = 1e-40  # of the mean of |y|; working weights use up to mu^6, which must not underflow
_RESTART_ROWS, _RESTART_ROWS_PER_COLUMN, _MAX_SCREENING_PASSES = 2**11, 50, 60
_SCREENING_TOLERANCE, _SCREENING_MARGIN = 1e-4, 1e-2  # on the deviance, in units of the dispersion
_DISTINCT_RTOL = 1e-9  # maxima whose deviances differ by less are the same
_STALLED_RTOL = 1e-4  # a predicted decrease below this fraction of the deviance suggests separation
_NEGLIGIBLE_DECREASE = 1e-14  # in deviance units


class IrlsFit(NamedTuple):
    """The result of the last IRLS pass, weighted at the estimate. `likelihood` has any directions of separation."""

    likelihood: GlmLikelihood
    r_factor: RFactor
    solution: LeastSquaresSolution
    counts: RowCounts
    deviance: float
    iterations: int

    @property
    def parameters(self) -> Floats:
        return self.r_factor.append_level_effects(self.solution.working)


def fit_irls(
    rows: FittingData,
    basis: CentredDesign,
    family: Family,
    link: Link,
    start: Floats | None = None,
    directions: tuple[Floats, ...] = (),
) -> IrlsFit:
    """Return the maximum (quasi-)likelihood fit.

    `start` and any known `directions` of separation have the layout of `IrlsFit.parameters`.
    """
    likelihood = GlmLikelihood(replace(basis, shift=np.append(basis.shift[:-1], 0.0)), family, link, directions)
    rows = enable_frame_cache(rows)
    with rows.source.limit_blas_threads():
        if start is None and not basis.design.absorbed:  # a sample misses most absorbed levels
            start = _estimate_start_from_sample(rows, likelihood)
        return find_best_maximum(rows, maximise_likelihood(rows, likelihood, start))


@np.errstate(all="ignore")
def find_best_maximum(rows: FittingData, fit: IrlsFit) -> IrlsFit:
    """Return the best of `fit` and the fits from other starts, unless the likelihood is concave.

    Each start is screened by a rough fit, to a sample if the data are large. It is refined unless it reaches a known
    maximum.
    """
    likelihood = fit.likelihood
    if is_concave(likelihood.family, likelihood.link) or not fit.deviance > 0 or not len(fit.parameters):
        return fit
    sample_size = max(_RESTART_ROWS, _RESTART_ROWS_PER_COLUMN * len(fit.parameters))
    is_sampled = fit.counts.positive > 2 * sample_size and not rows.design.absorbed
    sample = collect_sample(rows, sample_size / fit.counts.positive) if is_sampled else rows
    first = _restart(sample, fit, fit.parameters) if is_sampled else fit
    deviances, best = [] if first is None else [first.deviance], fit
    for start in iter_starts(sample, likelihood, fit.parameters, _compute_mean_response(rows)):
        if (rough := _restart(sample, fit, start, is_screening=True)) is None:
            continue
        margin = _SCREENING_MARGIN * rough.solution.rss / rough.counts.positive
        if any(known * (1 - _DISTINCT_RTOL) <= rough.deviance <= known + margin for known in deviances):
            continue
        deviances.append(rough.deviance - margin / 2)  # a rough fit stops short of its maximum
        found = _restart(rows, fit, rough.parameters)
        if found is not None and found.deviance < best.deviance * (1 - _DISTINCT_RTOL):
            best = found._replace(iterations=fit.iterations + rough.iterations + found.iterations)
    return best


def _restart(rows: FittingData, fit: IrlsFit, start: Floats, *, is_screening: bool = False) -> IrlsFit | None:
    """Return the fit from `start`, moved towards `fit` until its means are in range, or None if that fails."""
    with suppress(DataError):
        parameters, _ = _search_line(rows, fit.likelihood, fit.parameters, start - fit.parameters, math.inf, count())
        return maximise_likelihood(rows, fit.likelihood, parameters, is_screening=is_screening)
    return None


def enable_frame_cache(rows: FittingData) -> FittingData:
    """Return `rows` with a larger cache of model frames, for an algorithm that makes many passes."""
    return rows.with_cache_budget(_FRAME_CACHE_VALUES)


@np.errstate(all="ignore")
def maximise_likelihood(
    rows: FittingData, likelihood: GlmLikelihood, start: Floats | None = None, *, is_screening: bool = False
) -> IrlsFit:
    """Return the fit that maximises `likelihood`, iterating from `start`.

    A step that leaves the valid range or raises the deviance is halved. Rows proved to be separated get zero weight.
    If `is_screening`, the tolerance is loose and the passes are few.
    """
    if not likelihood.basis.design.names and not likelihood.basis.design.absorbed:
        return _fit_empty_model(rows, likelihood)
    parameters, step = take_initial_step(rows, likelihood, start)
    history: list[tuple[Floats, Floats]] = []  # the parameters and scoring step of recent passes
    predicted_decrease, diverging_count = math.inf, 0
    passes = iter(range(_MAX_SCREENING_PASSES)) if is_screening else count()
    for iteration in range(2, _MAX_ITERATIONS):
        change = step.parameters - parameters
        previous_decrease, predicted_decrease = predicted_decrease, step.compute_squared_norm(change)
        converged = bool(history) and _has_converged(step, predicted_decrease, previous_decrease)
        if is_screening and predicted_decrease * step.counts.positive < _SCREENING_TOLERANCE * step.pearson:
            converged = True
        is_stalled, diverging_count = (
            diverging_count == step.diverging_count and predicted_decrease < _STALLED_RTOL * (step.deviance + 1),
            step.diverging_count,
        )
        if diverging_count and iteration > _UNACCELERATED_ITERATIONS and (is_stalled or converged):
            if (direction := find_separating_direction(rows, likelihood, parameters, change)) is not None:
                likelihood = replace(likelihood, directions=(*likelihood.directions, direction))
                parameters, step = take_initial_step(rows, likelihood, parameters)
                history, predicted_decrease = [], math.inf
                continue
            diverging_count = 0
        # Diverging rows without proof of separation are only extreme, once they no longer affect the deviance.
        if (
            converged
            and not diverging_count
            and (not step.diverging_count or predicted_decrease < _NEGLIGIBLE_DECREASE)
        ):
            if likelihood.link.has_limits and _has_underflowed(step):
                break
            deviance = 0.0 if step.solution.is_perfect else step.deviance
            r_factor = step.r_factor
            if r_factor.absorbed and step.projection and not likelihood.directions:
                r_factor = replace(r_factor, absorbed=reweight_average_level(r_factor.absorbed, step.projection, rows))
            return IrlsFit(likelihood, r_factor, step.solution, step.counts, deviance, iteration)
        update, depth = change, min(max(iteration - _UNACCELERATED_ITERATIONS, 1), _ANDERSON_DEPTH)
        history = [*history[-depth:], (parameters, change)]
        if len(history) > 1 and iteration > _UNACCELERATED_ITERATIONS and not step.diverging_count:
            update = _extrapolate_step(step, history)
        max_deviance = (
            math.sqrt(step.deviance * (1 + 1e-11) + 1e-15 * step.unit_squared_norm) + _estimate_rounding_error(step)
        ) ** 2
        parameters, step = _search_line(rows, likelihood, parameters, update, max_deviance, passes)
    raise _build_convergence_error(likelihood)


def _fit_empty_model(rows: FittingData, likelihood: GlmLikelihood) -> IrlsFit:
    """Return the fit with no parameters. As in R, its deviance is NaN if the offset alone gives an invalid mean."""
    if (step := likelihood.take_step(rows, np.zeros(0))) is not None:
        return IrlsFit(likelihood, step.r_factor, step.solution, step.counts, step.deviance, 0)
    r_factor, counts, _ = factorize_design(rows, likelihood.basis)
    return IrlsFit(likelihood, r_factor, solve_r_factor(r_factor), counts, math.nan, 0)


def _has_converged(step: ScoringStep, predicted_decrease: float, previous_decrease: float) -> bool:
    """Return whether the next step is negligible, or is small and has stopped shrinking because of rounding error.

    The coefficients still take that step. Only the weights, and so the standard errors, lag by one step: by 1e-9 of a
    residual in small data and up to 1e-6 in large data, where a pass costs more and sampling error is still far larger.
    """
    tolerance = min(max(1e-22 * step.counts.positive**2, 1e-18), 1e-12)
    if predicted_decrease >= previous_decrease:
        return predicted_decrease <= 1e-12 * step.pearson + _estimate_rounding_error(step) ** 2
    return predicted_decrease <= tolerance * step.pearson


def _has_underflowed(step: ScoringStep) -> bool:
    """Return whether the fit seems perfect only because the working weights of its badly fitted rows underflowed."""
    return step.solution.is_perfect and step.deviance > 10 * step.pearson + 1e-8 * step.unit_squared_norm


def _estimate_rounding_error(step: ScoringStep) -> float:
    """Return a bound on the norm of eta's rounding error, which matters in a perfect or ill-conditioned fit."""
    cancellation = float(step.r_factor.column_norms[1][:-1] @ np.abs(step.working.coefficients))
    return 1e-13 * (cancellation + math.sqrt(step.compute_squared_norm(step.parameters) + step.unit_squared_norm))


def _extrapolate_step(step: ScoringStep, history: Sequence[tuple[Floats, Floats]]) -> Floats:
    """Return the update of Anderson (1965). With a non-canonical link, scoring can be slow or oscillate.

    `history` has the parameters and the scoring step of consecutive passes, ending with `step`.
    """
    parameters, changes = map(np.array, zip(*history, strict=True))
    change: Floats = changes[-1]
    differences = change - changes[:-1]
    products = step.compute_cross_products(np.vstack([differences, change]))
    scales = products.diagonal()[:-1] ** -0.5
    if not np.isfinite(correlations := products[:-1, :-1] * scales * scales[:, None]).all():
        return change
    weights = scales * np.linalg.lstsq(correlations, products[-1, :-1] * scales, 1e-10)[0]
    update: Floats = change - weights @ (parameters[-1] - parameters[:-1] + differences)
    return update if step.compute_cross_products(np.array([update, change]))[0, 1] > 0 else change


def _search_line(
    rows: FittingData,
    likelihood: GlmLikelihood,
    parameters: Floats,
    update: Floats,
    max_deviance: float,
    passes: Iterator[int],
) -> tuple[Floats, ScoringStep]:
    """Return the new parameters and their pass, halving `update` until the deviance is at most `max_deviance`.

    Each pass consumes an item of `passes`. If they run out, the fit has not converged.
    """
    for _ in islice(passes, _MAX_HALVINGS):
        candidate = parameters + update
        step = likelihood.take_step(rows, candidate, update)
        if step is not None and step.deviance <= max_deviance:
            return candidate, step
        update = update / 2
    raise _build_convergence_error(likelihood)


def take_initial_step(rows: FittingData, likelihood: GlmLikelihood, start: Floats | None) -> tuple[Floats, ScoringStep]:
    """Return initial parameters and their pass: `start` if valid, else from the response as in R, else its mean."""
    if start is not None and (step := likelihood.take_step(rows, start)) is not None:
        return start, step
    family, link, mean = likelihood.family, likelihood.link, _compute_mean_response(rows)
    mean_eta = link.forward(family.compute_initial_mean(np.array([mean]), 1e3, mean))

    def from_response(frame: ModelFrame) -> WorkingResponse:
        assert frame.response is not None
        eta = link.forward(
            family.compute_initial_mean(frame.response, 1.0 if frame.weights is None else frame.weights, mean)
        )
        return likelihood.build_working_response(
            frame, np.where(np.isfinite(eta) & (eta > link.min_eta), eta, mean_eta)
        )

    def from_mean(frame: ModelFrame) -> WorkingResponse:
        return WorkingResponse(np.broadcast_to(mean_eta, frame.size), frame.weights)

    first = likelihood.solve_working_problem(rows, from_response)
    if first is not None and (step := likelihood.take_step(rows, first.parameters)) is not None:
        return first.parameters, step
    if np.isfinite(mean_eta).all():
        r_factor = factorize_design(rows, likelihood.basis, from_mean).r_factor
        constant_fit = r_factor.append_level_effects(solve_r_factor(r_factor).working)
        for multiplier in (1, 4, 16, 256):  # move eta further into its range, in case an offset leaves it
            if (step := likelihood.take_step(rows, multiplier * constant_fit)) is not None:
                return multiplier * constant_fit, step
    raise DataError(
        f"no coefficients were found that give every row a mean that the {family.name} family allows, under the "
        f"{link.name} link. Use another link, such as {_suggest_other_link(likelihood)}."
    )


def _compute_mean_response(rows: FittingData) -> float:
    """Return the weighted mean of the response. Raise DataError if its values are too small for the working weights."""

    def sum_frame(frame: ModelFrame) -> Floats:
        assert frame.response is not None
        if frame.weights is None:
            return np.array([frame.response.sum(), np.abs(frame.response).sum(), frame.size])
        return np.array([frame.response @ frame.weights, np.abs(frame.response) @ frame.weights, frame.weights.sum()])

    total, absolute_total, weight = rows.reduce(sum_frame, operator.add)
    if rows.design.response is not None and 0 < absolute_total / weight < _MIN_RESPONSE:
        raise build_underflow_error(rows.design.response.label, rows.design)
    return float(total / weight)


@np.errstate(all="ignore")
def _estimate_start_from_sample(rows: FittingData, likelihood: GlmLikelihood) -> Floats | None:
    """Return initial parameters from a rough fit to a seeded sample, which halves the passes, or None for small data.

    The fit stops once a step is within sampling error, so coefficients stay finite if only the sample is separated.
    """
    sample_size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * len(likelihood.basis.design.names))
    if (rows.source.size or 0) < 4 * sample_size:
        return None
    sample = collect_sample(rows, sample_size / (rows.source.size or 1))
    try:
        parameters, step = take_initial_step(sample, likelihood, None)
        if 8 * step.counts.positive < sample_size:
            return None
        for _ in range(_SAMPLE_ITERATIONS):
            change = step.working.coefficients - parameters
            if step.compute_squared_norm(change) < 10 * len(parameters) * step.deviance / step.counts.positive:
                break
            parameters, step = _search_line(sample, likelihood, parameters, change, step.deviance, count())
    except DataError:  # the full data may still be fitted
        return None
    return _shrink_factor_coefficients(step, likelihood.basis.design)


def _shrink_factor_coefficients(step: ScoringStep, design: Design) -> Floats:
    """Return the coefficients under a small ridge on factor columns, so that rare levels do not start at extremes."""
    ridge, width = np.zeros(len(design.names)), step.r_factor.width
    for block in design.non_intercept_blocks:
        ridge[block.column_slice] = all(design.variables[index].is_factor for index in block.variables)
    if not ridge.any():
        return step.solution.working
    r, penalty = (
        step.r_factor.r[:, :width],
        np.diag(ridge * math.sqrt(_RIDGE_ROWS * step.unit_squared_norm / step.counts.positive)),
    )
    working = step.solution.working
    return working - np.linalg.lstsq(np.vstack([r, penalty]), np.append(np.zeros(len(r)), penalty @ working))[0]


def _suggest_other_link(likelihood: GlmLikelihood) -> str:
    return next(
        f'link="{name}"'
        for name in ("logit", "log", "identity")
        if name in likelihood.family.links and name != likelihood.link.name
    )


def _build_convergence_error(likelihood: GlmLikelihood) -> DataError:
    return DataError(
        f"the fit did not converge. Under the {likelihood.link.name} link, the best fit may put some means on "
        f"the boundary of what the {likelihood.family.name} family allows. Use fewer terms, or another link such as "
        f"{_suggest_other_link(likelihood)}."
    )
