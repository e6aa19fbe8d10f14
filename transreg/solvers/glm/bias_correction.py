"""Removal of the incidental-parameter bias from the coefficients of a fit with absorbed factors.

An effect that is estimated from T trials biases the coefficients by O(1 / T), however many levels there are. That term
is the regression of -Var(effect) mu'' / (2 mu') on the columns (Fernandez-Val and Weidner 2016), from one pass. It
overshoots for very small T, so a logit with one factor takes its short levels from the conditional likelihood instead.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.errors import DataError
from transreg.linalg.group_sums import GroupSums, merge_sums, sum_by_group
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct, add_level_effects
from transreg.solvers.glm.conditional_logit import (
    compute_conditional_information,
    evaluate_conditional_likelihood,
    iter_level_batches,
)
from transreg.solvers.glm.families import Binomial, is_integer_valued
from transreg.solvers.glm.irls import IrlsFit, maximise_likelihood

_MAX_CONDITIONAL_TRIALS = 8  # bounds the rows that are held for each level; beyond it the two methods agree
# With fewer trials, or a larger correction relative to the estimate, the analytic correction overshoots by over 10%.
_MIN_TRIALS_PER_LEVEL, _MAX_CORRECTION_FRACTION = 3.5, 0.38
_MAX_ITERATIONS = 200
_DECREMENT_TOLERANCE = 1e-14  # on the squared Newton step, in standard errors
_OBJECTIVE_RTOL = 1e-12  # the rounding error of a log-likelihood
_UNCORRECTED_ADVICE = "bias_correction=False gives the biased estimates."


class BiasCorrection(NamedTuple):
    """`deviance_increase` is the deviance at the corrected coefficients, less its minimum.

    If the conditional likelihood was used, the leading (rank, rank) block of `root_adjustment` multiplies the root of
    the covariance from the right, which gives the inverse of that likelihood's information.
    """

    deviance_increase: float
    root_adjustment: Floats | None = None


@np.errstate(all="ignore")
def correct_bias(rows: FittingData, fit: IrlsFit) -> tuple[IrlsFit, BiasCorrection]:
    """Return the fit at the corrected coefficients, with the effects estimated again. It keeps the minimum deviance.

    Raises `DataError` if the levels have too few trials for the analytic correction, and no other applies.
    """
    likelihood, root = fit.likelihood, fit.solution.working_root
    has_free_dispersion = _has_free_dispersion(rows, fit)
    is_short = None if has_free_dispersion else _find_short_levels(rows, fit)
    adjustment, short_rows = _sum_score_adjustment(rows, fit, is_short)
    dispersion = _estimate_dispersion(fit) if has_free_dispersion else 1.0
    adjustment = adjustment * dispersion  # the variance of the effects, and so the bias, is proportional to it
    if isinstance(likelihood.family, Binomial) and is_short is None:
        _check_analytic_correction(fit, adjustment, dispersion)
    change, information = _maximise_conditional(adjustment, np.hstack(short_rows)) if short_rows else (adjustment, None)
    coefficients = fit.solution.working + root @ change
    corrected = maximise_likelihood(
        rows, replace(likelihood, fixed_coefficients=coefficients), fit.r_factor.append_level_effects(coefficients)
    )
    root_adjustment = None
    if information is not None:
        root_adjustment, rank = np.eye(len(root)), len(change)
        rotation = np.linalg.lstsq(corrected.solution.working_root, root, rcond=1e-300)[0]
        variances, axes = np.linalg.eigh(rotation @ np.linalg.solve(information, rotation.T))
        root_adjustment[:rank, :rank] = axes * np.sqrt(variances) @ axes.T
    correction = BiasCorrection(corrected.deviance - fit.deviance, root_adjustment)
    return corrected._replace(likelihood=likelihood, deviance=fit.deviance, iterations=fit.iterations), correction


def compute_variance_inflation(fit: IrlsFit) -> float:
    """Return trials / (trials - levels), the factor by which a binomial `fit` overstates its information.

    It is 1 for a quasibinomial fit, whose estimated dispersion includes that factor.
    """
    remaining = fit.counts.weight - fit.r_factor.absorbed_rank
    return fit.counts.weight / remaining if remaining > 0 and fit.likelihood.family.name == "binomial" else 1.0


def build_effect_variance(design: Design, weights: Floats, rank: int) -> Callable[[ModelFrame], Floats]:
    """Return a function from a frame to the variance of each row's absorbed effects, given the `weights` by level.

    It sums 1 / weight over the factors, scaled so that the leverages add up to the `rank` of the dummies.
    """
    scale = rank / max(int(np.count_nonzero(weights[1:])), 1)
    variances, level_slices = scale / np.where(weights > 0, weights, np.inf)[None], design.level_slices

    def evaluate_frame(frame: ModelFrame) -> Floats:
        result = np.zeros((1, frame.size))
        add_level_effects(result, variances, level_slices, frame, slice(None))
        return result[0]

    return evaluate_frame


def _has_free_dispersion(rows: FittingData, fit: IrlsFit) -> bool:
    """Return whether `fit` is quasibinomial with a row that is not one binary trial, whose dispersion must be 1."""

    def has_other_rows(frame: ModelFrame) -> bool:
        assert frame.response is not None
        has_unit_weights = frame.weights is None or np.isin(frame.weights, (0, 1)).all()
        return not (has_unit_weights and is_integer_valued(frame.response).all())

    return fit.likelihood.family.has_estimated_dispersion and rows.reduce(has_other_rows, operator.or_)


def _estimate_dispersion(fit: IrlsFit) -> float:
    """Return Pearson's estimate of the dispersion of `fit`, or 1 if it has no residual degrees of freedom."""
    residual_df = fit.counts.positive - fit.solution.rank - fit.r_factor.absorbed_rank
    return fit.solution.rss / residual_df if residual_df > 0 else 1.0


def _check_analytic_correction(fit: IrlsFit, change: Floats, dispersion: float) -> None:
    """Raise `DataError` if the first-order term of the bias, the whitened `change`, is too large to be accurate."""
    limit = max(_MAX_CORRECTION_FRACTION * np.linalg.norm(fit.solution.effects), dispersion**0.5)
    trial_count = fit.counts.weight / fit.r_factor.absorbed_rank
    if trial_count < _MIN_TRIALS_PER_LEVEL * min(dispersion, 1) or np.linalg.norm(change) > limit:
        raise DataError(
            f"with {trial_count:.2g} trials for each absorbed level, the coefficients have an incidental-parameter "
            'bias that cannot be removed from this model. It can be with family="binomial", link="logit", '
            "whole-number weights and one "
            f"absorbed factor, so write any other factor before the bar. {_UNCORRECTED_ADVICE}"
        )


def _find_short_levels(rows: FittingData, fit: IrlsFit) -> Mask | None:
    """Return a mask of the levels for the conditional likelihood, or None if it does not apply to the model."""
    if fit.likelihood.link.name != "logit" or len(rows.design.absorbed) > 1:
        return None
    level_count = len(rows.design.absorbed[0].grouping)

    def sum_frame(frame: ModelFrame) -> GroupSums:
        assert frame.response is not None
        trials = np.ones(frame.size) if frame.weights is None else frame.weights
        is_fractional = ~(is_integer_valued(trials) & is_integer_valued(trials * frame.response, 1e-3))
        return sum_by_group(frame.groups[0], [trials, is_fractional * 1.0], level_count)

    trials, fractional_counts = rows.reduce(sum_frame, merge_sums).sums
    return None if fractional_counts.any() else trials < _MAX_CONDITIONAL_TRIALS + 0.5


def _sum_score_adjustment(rows: FittingData, fit: IrlsFit, is_short: Mask | None) -> tuple[Floats, list[Floats]]:
    """Return the analytic correction from the levels that are not short, and the rows of those that are.

    Both are in whitened coordinates. Each block of rows holds the code, trials, y, eta and then the columns.
    """
    likelihood, link, absorbed = fit.likelihood, fit.likelihood.link, fit.r_factor.absorbed
    assert absorbed is not None
    compute_eta = likelihood.build_eta_evaluator(fit.parameters)
    compute_variance = build_effect_variance(rows.design, absorbed.weights, absorbed.rank)
    product = DesignProduct(replace(likelihood.basis, means=absorbed.means), fit.solution.working_root)

    def sum_frame(frame: ModelFrame) -> tuple[Floats, list[Floats]]:
        assert frame.response is not None
        eta = compute_eta(frame)[0]
        weights, mu = likelihood.compute_working_terms(frame, eta)[1], likelihood.family.clip_mean(link.inverse(eta))
        curvature = link.mean_second_derivative(eta, mu) / link.mean_derivative(eta, mu)
        is_gathered = np.zeros(frame.size, bool) if is_short is None else is_short[frame.groups[0]] & (weights > 0)
        terms = np.where((weights > 0) & ~is_gathered, weights * curvature * compute_variance(frame) / 2, 0)
        trials = np.ones(frame.size) if frame.weights is None else np.rint(frame.weights)
        total, gathered = np.zeros(product.output_count), []
        for chunk, columns in product.iter_chunks(frame):
            total += columns @ terms[chunk]
            if is_gathered[chunk].any():
                leading = [values[chunk] for values in (frame.groups[0], trials, frame.response, eta)]
                gathered.append(np.vstack([*leading, columns])[:, is_gathered[chunk]])
        return total, gathered

    return rows.reduce(sum_frame, _add_elementwise)


def _maximise_conditional(adjustment: Floats, short_rows: Floats) -> tuple[Floats, Floats]:
    """Return the whitened change in the coefficients that maximises the combined likelihood, and its information.

    Short levels contribute their conditional likelihood. The others contribute a quadratic: the score at the
    uncorrected fit is zero and the information is the identity, so theirs are what the short levels leave.
    """
    (codes, trials, y, eta), columns = short_rows[:4], short_rows[4:]
    mu = 1 / (1 + np.exp(-eta))
    long_score = adjustment - columns @ (trials * (y - mu))
    long_information = np.eye(len(columns)) - (columns * (trials * mu * (1 - mu))) @ columns.T
    batches = list(iter_level_batches(codes.astype(np.intp), trials.astype(np.intp), y, eta, columns))
    change, step, best = np.zeros(len(columns)), np.zeros(len(columns)), -np.inf
    for _ in range(_MAX_ITERATIONS):
        point = change + step
        slope = long_score - long_information @ point
        quadratic = float((long_score + slope) @ point) / 2, slope, long_information
        parts = (evaluate_conditional_likelihood(batch, point) for batch in batches)
        objective, score, information = reduce(_add_elementwise, parts, quadratic)
        if not objective >= best - _OBJECTIVE_RTOL * abs(best):
            step = step / 2
            continue
        change, step, best = point, np.linalg.lstsq(information, score)[0], objective
        if step @ score < _DECREMENT_TOLERANCE:
            exact = (compute_conditional_information(batch, change) for batch in batches)
            return change + step, sum(exact, long_information)
    raise DataError(f"the bias correction did not converge. Use fewer terms. {_UNCORRECTED_ADVICE}")


def _add_elementwise[T: tuple[object, ...]](first: T, second: T) -> T:
    return tuple(map(operator.add, first, second, strict=True))  # type: ignore[return-value]
