"""Wald tests of linear restrictions on the coefficients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError, check_choice, format_list, warn
from transreg.estimators.linear.fit import warn_if_perfect
from transreg.inference.notes import format_wald_notes
from transreg.inference.restrictions import format_equation, parse_equation
from transreg.linalg.distributions import compute_chi_squared_p_value, compute_f_p_value
from transreg.models.capabilities import Capability
from transreg.models.covariance import NEWEY_WEST
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel, check_model
from transreg.printing import AnovaTable
from transreg.public import public


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class HypothesisTest(AnovaTable):
    """A Wald test. `df` is (numerator, denominator) for an F test, and one number for a chi-squared test."""

    statistic: float
    df: int | tuple[int, float]
    p_value: float


@public
def linear_hypothesis(
    model: FittedModel,
    hypotheses: object,
    rhs: object = None,
    *,
    test: str | None = None,
    vcov: object = None,
    cluster: object = None,
) -> HypothesisTest:
    """Test that some linear equations in the coefficients all hold. The table has `.statistic`, `.df` and `.p_value`.

    An equation names coefficients as `coef` does: "x = 0", "a = 2*b", "gb - gc". Or `hypotheses` is a matrix with a
    column for each coefficient, and `rhs` is what its rows equal. `test` is "F" or "Chisq", which is the default for
    a glm without clustered or Newey-West errors. `vcov` and `cluster` are as in `summary`.

    >>> from transreg import datasets, lm
    >>> m = lm("log(hwy) ~ poly(displ, 2) + drv + cyl", datasets.load("mpg"))
    >>> result = linear_hypothesis(m, ["drvf = drvr", "cyl = 0"])
    >>> round(result.statistic, 3), result.df, round(result.p_value, 4)
    (5.063, (2, 228), 0.0071)
    """
    check_model(model)
    check_choice("test", test, (None, "F", "Chisq"))
    names, df = model.design.names, model.statistics.residual_df
    equations = _build_equations(hypotheses, rhs, names)
    weights, restriction_count = equations[:, :-1], len(equations)
    warn_if_perfect(model)
    covariance = resolve_covariance(model, vcov, cluster)
    if test is None:  # as in car, a glm gets chi-squared. Clusters and Newey-West need F, for their few df.
        has_own_df = covariance.cluster_names or covariance.kind == NEWEY_WEST
        test = "F" if model.response_model.has_additive_errors or has_own_df else "Chisq"
    is_used = weights.any(axis=0)
    restricted = model.estimate_coefficients(covariance)[is_used].combine_linearly(weights[:, is_used])
    _check_testable(model, weights, restricted)
    chi_squared = restricted.compute_wald_statistic(equations[:, -1])
    if math.isnan(chi_squared) and not model.is_perfect:
        warn(f"the test is NaN: {covariance.explain_missing_test(restriction_count)}.")
    statistic = chi_squared / restriction_count if test == "F" else chi_squared
    denominator_df = covariance.compute_df(restricted.jacobian) if test == "F" else math.inf
    if test == "F":
        p_value = float(compute_f_p_value(statistic, restriction_count, denominator_df))
    else:
        p_value = float(compute_chi_squared_p_value(statistic, restriction_count))

    rss, hypothesis_squares = model.statistics.deviance, math.nan
    has_sums_of_squares = covariance.is_ordinary and model.has_capability(Capability.SUMS_OF_SQUARES)
    if has_sums_of_squares:
        hypothesis_squares = replace(restricted, covariance=replace(covariance, sigma=1.0)).compute_wald_statistic(
            equations[:, -1]
        )
    columns: dict[str, Sequence[float]] = {
        "Res.Df": [df + restriction_count, df],
        "RSS": [rss + hypothesis_squares, rss],
        "Df": [math.nan, restriction_count],
        "Sum of Sq": [math.nan, hypothesis_squares],
        test: [math.nan, statistic],
        f"Pr(>{test})": [math.nan, p_value],
    }
    heading = ["", "Linear hypothesis test:", *(format_equation(equation, names) for equation in equations), ""]
    heading += ["Model 1: restricted model", f"Model 2: {model.formula}", ""]
    if not has_sums_of_squares:
        del columns["RSS"], columns["Sum of Sq"]
    if not covariance.is_ordinary:
        heading += ["Note: Coefficient covariance matrix supplied.", ""]
    # When `vcov` is passed to this call, the note is omitted so that the table is identical to car's.
    shows_covariance_note = vcov is None or covariance.df != model.statistics.reference_df
    test_df = (restriction_count, denominator_df) if test == "F" else restriction_count
    return HypothesisTest(
        tuple(heading),
        ("1", "2"),
        columns,
        format_wald_notes(covariance, denominator_df) if shows_covariance_note else (),
        statistic=statistic,
        df=test_df,
        p_value=p_value,
    )


def _build_equations(hypotheses: Any, rhs: Any, names: Sequence[str]) -> Floats:
    """Return an array of shape (hypotheses, coefficients + 1): the weights, followed by the right-hand side."""
    items = np.atleast_1d(np.asarray(hypotheses, object))
    if items.ndim == 1 and len(items) and all(isinstance(item, str) for item in items):
        equations = np.array([parse_equation(item, names) for item in items])
    else:
        weights = np.atleast_2d(_to_finite_array(items))
        if weights.shape[1:] != (len(names),) or not weights.size or not weights.any(axis=1).all():
            raise TransregError(
                f'hypotheses must be equations such as ["x = 0", "a = 2*b"], or rows of {len(names)} weights, one for '
                f"each coefficient and not all zero, but is {hypotheses!r:.60}."
            )
        equations = np.column_stack([weights, np.zeros(len(weights))])
    if rhs is not None:
        values = _to_finite_array(rhs).ravel()
        if len(values) not in (1, len(equations)) or equations[:, -1].any():
            raise TransregError("rhs must have a number for each hypothesis, and those must then hold no constants.")
        equations[:, -1] = values
    return equations


def _to_finite_array(argument: Any) -> Floats:
    """Return `argument` as floats, or an empty array unless all its elements are finite numbers."""
    try:
        values = np.array(argument, float)
    except TypeError, ValueError:
        return np.zeros(0)
    return values if np.isfinite(values).all() else np.zeros(0)


def _check_testable(model: FittedModel, weights: Floats, restricted: Estimate) -> None:
    """Raise unless the `restricted` combinations are finite and linearly independent. Infinite terms may cancel."""
    is_used, is_undefined = weights.any(axis=0), weights[~np.isfinite(restricted.estimate)].any(axis=0)
    if infinite := [model.design.names[j] for j in np.flatnonzero(is_undefined & np.isinf(model.estimates))]:
        raise TransregError(f"{format_list(infinite)} has no finite estimate, and so no Wald test. Use drop1 or anova.")
    if aliased := [model.design.names[j] for j in np.flatnonzero(is_used & np.isnan(model.estimates))]:
        raise TransregError(
            f"{format_list(aliased)} is aliased: its column is a combination of earlier ones, so it has no estimate to "
            "test. Leave it out of the hypothesis, or take the other columns out of the formula."
        )
    scaled = weights[:, is_used] / np.abs(weights[:, is_used]).max(axis=0)
    if np.linalg.matrix_rank(scaled / np.abs(scaled).max(axis=1, keepdims=True)) < len(weights):
        raise TransregError("one of the hypotheses repeats or contradicts the others. Leave it out.")
