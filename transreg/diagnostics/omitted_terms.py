"""Tests for omitted terms: curvature in each predictor, and two-way interactions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.diagnostics.residual_statistics import (
    FIRST_PREDICTOR_INDEX,
    CheckedPredictor,
    CheckStatistic,
    ResidualStatistics,
    build_scaled_columns,
)
from transreg.errors import TransregError, capture_warnings
from transreg.estimators.refit import refit_model
from transreg.formula import update_formula
from transreg.linalg.distributions import compute_f_p_value
from transreg.linalg.residual_factor import compute_orthonormal_basis
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import NeweyWest
from transreg.models.model import FittedModel
from transreg.submodels.partialling import partial_out_terms

MAX_INTERACTION_PREDICTORS = 10  # those with the largest |t|

_MAX_DEGREE = 12
_LOG_SCALE_RANGE_RATIO = 20  # maximum / minimum above which a skewed predictor is also tested on its log
_MAX_PAIR_COLUMNS, _MAX_INTERACTION_COLUMNS = 24, 200


class OmittedTerm(NamedTuple):
    """A candidate term: its formula `expression`, and an evaluator of shape (`column_count`, rows)."""

    predictor_names: tuple[str, ...]
    expression: str
    evaluate_columns: Callable[[ModelFrame], Floats]
    column_count: int


def build_curvature_terms(predictors: Sequence[CheckedPredictor], summary: ResidualStatistics) -> list[OmittedTerm]:
    """Return a polynomial in each numeric predictor, two degrees above its column count; on its log if long-tailed."""
    terms = []
    statistics = (
        values[FIRST_PREDICTOR_INDEX:] for values in (summary.minima, summary.maxima, summary.sums / summary.row_count)
    )
    for predictor, low, high, mean in zip(predictors, *statistics, strict=True):
        if not predictor.level_count and high > low:
            degree, scales = min(predictor.column_count + 2, _MAX_DEGREE), [(predictor, low, high)]
            if high >= _LOG_SCALE_RANGE_RATIO * low > 0 and mean < high / 4:
                scales = [
                    *(scales if predictor.column_count == 1 else ()),
                    (_apply_log(predictor), math.log(low), math.log(high)),
                ]
            text = " + ".join(f"poly({scale.expression}, {degree})" for scale, *_ in scales)
            terms.append(
                OmittedTerm(
                    (predictor.name,),
                    text,
                    _build_chebyshev_columns([build_scaled_columns(*scale) for scale in scales], degree),
                    degree * len(scales),
                )
            )
    return terms


def build_interaction_terms(
    model: FittedModel, predictors: Sequence[CheckedPredictor], summary: ResidualStatistics
) -> tuple[list[OmittedTerm], bool]:
    """Return the products of predictor pairs that share no term, and whether no pair was skipped for its size."""
    design, t = (
        model.design,
        np.abs(np.nan_to_num(model.estimate_coefficients(model.get_default_covariance()).statistic)),
    )
    max_abs_t = np.zeros(len(design.variables))
    for block in design.non_intercept_blocks:
        max_abs_t[list(block.variables)] = np.maximum(max_abs_t[list(block.variables)], t[block.column_slice].max())
    ranges = zip(
        predictors, summary.minima[FIRST_PREDICTOR_INDEX:], summary.maxima[FIRST_PREDICTOR_INDEX:], strict=True
    )
    ranked = sorted(
        ((predictor, build_scaled_columns(predictor, *bounds)) for predictor, *bounds in ranges),
        key=lambda pair: -max_abs_t[list(pair[0].variable_indices)].max(),
    )
    terms, remaining_columns, is_complete = [], _MAX_INTERACTION_COLUMNS, len(ranked) <= MAX_INTERACTION_PREDICTORS
    for pair in combinations(ranked[:MAX_INTERACTION_PREDICTORS], 2):
        (a, first), (b, second) = sorted(pair, key=lambda entry: entry[0].variable_indices)
        if not any(
            set(a.variable_indices) & set(term) and set(b.variable_indices) & set(term) for term in design.terms.terms
        ):
            width = max(a.level_count - 1, 1) * max(b.level_count - 1, 1)
            if width <= min(remaining_columns, _MAX_PAIR_COLUMNS, model.statistics.residual_df / 2):
                terms.append(
                    OmittedTerm(
                        (a.name, b.name), f"{a.expression}:{b.expression}", _build_product_columns(first, second), width
                    )
                )
                remaining_columns -= width
            else:
                is_complete = False
    return terms, is_complete


def get_sample_fraction(model: FittedModel, max_rows: int) -> float:
    """Return the fraction of the training rows that gives a sample of about `max_rows`, if `model` allows sampling."""
    # Model kind: a sample would leave too few rows in each absorbed or random level.
    return 1.0 if model.design.grouping_factors else min(1.0, max_rows / model.counts.positive)


def compute_score_tests(
    model: FittedModel, terms: Sequence[OmittedTerm], adjusted_for: Sequence[OmittedTerm] = ()
) -> dict[OmittedTerm, CheckStatistic]:
    """Return the F test of adding each of `terms` to the model and `adjusted_for`, in one pass.

    The effect size is the fraction of residual variance explained.
    """
    if not terms:
        return {}
    all_terms = [*adjusted_for, *terms]
    offsets = np.cumsum([0, *(candidate.column_count for candidate in all_terms)])
    r, lengths, row_count = partial_out_terms(
        model,
        lambda f: np.vstack([candidate.evaluate_columns(f) for candidate in all_terms]),
        int(offsets[-1]),
    )
    adjustment_basis = compute_orthonormal_basis(
        r[:, : offsets[len(adjusted_for)]], lengths[: offsets[len(adjusted_for)]]
    )
    r, tests = r - adjustment_basis @ (adjustment_basis.T @ r), {}
    residuals, df_residual = (
        r[:, -1] / (np.linalg.norm(r[:, -1]) or 1),
        row_count - model.statistics.effective_df - adjustment_basis.shape[1],
    )
    for term, start, stop in zip(terms, offsets[len(adjusted_for) :], offsets[len(adjusted_for) + 1 :], strict=False):
        basis = compute_orthonormal_basis(r[:, start:stop], lengths[start:stop])
        added_rank, df = basis.shape[1], df_residual - basis.shape[1]
        if added_rank and df > 0:
            explained_fraction = min(float(np.sum((residuals @ basis) ** 2)), 1.0)
            statistic = (
                explained_fraction / added_rank / ((1 - explained_fraction) / df)
                if explained_fraction < 1
                else math.inf
            )
            tests[term] = CheckStatistic(
                statistic, float(compute_f_p_value(statistic, added_rank, df)), explained_fraction
            )
    return tests


def compute_refitted_p_value(model: FittedModel, term: OmittedTerm, vcov: object, cluster: str | None) -> float:
    """Return the p-value of `term` in a refit, with the model's cluster or Newey-West covariance, or else with
    `cluster` if it is not None, or else with `vcov`.

    The score test assumes independent errors of constant variance, so it can report a violation of that as an omitted
    term. The result is NaN if the refit fails or the term is aliased.
    """
    spec = replace(model.spec, formula=update_formula(model.design.terms, f". ~ . + {term.expression}"))
    try:
        with capture_warnings():
            extended = refit_model(model, spec)
            allows_dependence = spec.cluster or isinstance(spec.vcov, NeweyWest)
            errors = (None, None) if allows_dependence else (None, cluster) if cluster else (vcov, None)
            covariance = resolve_covariance(extended, *errors)
    except TransregError:
        return math.nan
    coefficients, base_names = extended.estimate_coefficients(covariance), set(model.design.names)
    added = coefficients[
        np.array([name not in base_names for name in extended.design.names]) & np.isfinite(coefficients.value)
    ]
    if not len(added):
        return math.nan
    if not covariance.is_ordinary or covariance.df_approximation is not None:
        statistic = added.compute_wald_statistic()
    elif model.response_model.is_discrete:
        statistic = 2 * (extended.log_likelihood - model.log_likelihood)
    else:
        statistic = (model.statistics.deviance - extended.statistics.deviance) / extended.statistics.dispersion
    return float(compute_f_p_value(max(statistic, 0) / len(added), len(added), added.compute_joint_df()))


def _apply_log(predictor: CheckedPredictor) -> CheckedPredictor:
    values = predictor.evaluate_values
    return predictor._replace(
        expression=f"log({predictor.expression})", evaluate_values=lambda frame: np.log(values(frame))
    )


def _build_chebyshev_columns(
    scales: Sequence[Callable[[ModelFrame], Floats]], degree: int
) -> Callable[[ModelFrame], Floats]:
    return lambda frame: np.vstack([np.polynomial.chebyshev.chebvander(x(frame)[0], degree).T[1:] for x in scales])


def _build_product_columns(
    first: Callable[[ModelFrame], Floats], second: Callable[[ModelFrame], Floats]
) -> Callable[[ModelFrame], Floats]:
    return lambda frame: np.concatenate(first(frame)[:, None] * second(frame))
