"""`glm`: fit a generalised linear model from the user's arguments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np

from transreg.errors import (
    DataError,
    FormulaError,
    TransregError,
    add_hint,
    check_choice,
    format_count,
    format_list,
    warn,
)
from transreg.estimators.fit_request import FitRequest
from transreg.estimators.glm.model import GeneralisedModel, build_glm
from transreg.estimators.linear.fit import (
    build_model_spec,
    find_data_name,
    find_free_power,
    learn_model_design,
)
from transreg.matrix.centring import CentredDesign, centre_design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.level_scan import scan_levels
from transreg.matrix.model_frame import ModelFrame, raise_row_errors
from transreg.matrix.model_spec import ModelSpec
from transreg.models.grouped import GroupedModels
from transreg.public import public
from transreg.solvers.glm.bias_correction import compute_variance_inflation, correct_bias
from transreg.solvers.glm.binomial import as_proportion
from transreg.solvers.glm.boundary import check_interior_maximum
from transreg.solvers.glm.families import (
    Binomial,
    Family,
    NegativeBinomial,
    Poisson,
    is_integer_valued,
    resolve_family_and_link,
)
from transreg.solvers.glm.irls import enable_frame_cache, find_best_maximum, fit_irls
from transreg.solvers.glm.negbin import fit_negative_binomial
from transreg.solvers.glm.perfect_groups import drop_perfect_groups
from transreg.sources import Source
from transreg.sources.source import RowErrors, format_row_errors, merge_row_errors


@overload
def glm(
    formula: str,
    data: object,
    family: str = "gaussian",
    link: str | None = None,
    *,
    theta: float | None = None,
    variance_power: float | None = None,
    bias_correction: bool = True,
    weights: object = None,
    subset: object = None,
    offset: object = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
    vcov: object = None,
    cluster: object = None,
    by: None = None,
) -> GeneralisedModel: ...
@overload
def glm(
    formula: str,
    data: object,
    family: str = "gaussian",
    link: str | None = None,
    *,
    theta: float | None = None,
    variance_power: float | None = None,
    bias_correction: bool = True,
    weights: object = None,
    subset: object = None,
    offset: object = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
    vcov: object = None,
    cluster: object = None,
    by: str | Sequence[str],
) -> GroupedModels: ...
@public
def glm(
    formula: str,
    data: object,
    family: str = "gaussian",
    link: str | None = None,
    *,
    theta: float | None = None,
    variance_power: float | None = None,
    bias_correction: bool = True,
    weights: object = None,
    subset: object = None,
    offset: object = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
    vcov: object = None,
    cluster: object = None,
    by: str | Sequence[str] | None = None,
) -> Any:
    """Fit a generalised linear model. The keywords from `weights` on are those of `lm`.

    `family` is "gaussian", "binomial", "quasibinomial", "poisson", "quasipoisson", "Gamma", "inverse.gaussian",
    "negbin" or "tweedie", and `link` is one of R's names for it. A binomial response is 0 and 1, two categories (the
    second is the success), a proportion with the trials as `weights`, or `cbind(successes, failures)`. `theta` fixes
    the shape of "negbin", and "tweedie" requires `variance_power`.

    With absorbed factors, a binomial, quasibinomial or negbin fit is corrected for incidental-parameter bias.
    `bias_correction=False` gives the estimates of the model with dummies.

    >>> from transreg import coef, datasets
    >>> m = glm("am ~ wt", datasets.load("mtcars"), family="binomial")
    >>> coef(m).round(3).to_dict()
    {'(Intercept)': 12.04, 'wt': -4.024}
    >>> m.predict({"wt": [3]}, type="response").round(3).tolist()
    [0.492]
    """
    if isinstance(data, str) and not isinstance(family, str):
        raise TransregError('glm takes the data before the family, as in glm("y ~ x", data, "poisson").')
    resolve_family_and_link(family, link, theta, variance_power)  # before any data is read
    spec, source = build_model_spec(formula, data, weights, subset, offset, na_action, contrasts, env)
    spec = replace(
        spec, family=family, link=link, theta=theta, variance_power=variance_power, bias_correction=bias_correction
    )
    return FitRequest(fit_glm, spec, find_data_name(data), vcov, cluster).run_fit(source, by)


def fit_glm(spec: ModelSpec, source: Source, data_name: str) -> GeneralisedModel:
    """Learn the design of `spec` from `source`, validate the response, and fit."""
    family, link = resolve_family_and_link(spec.family, spec.link, spec.theta, spec.variance_power)
    check_choice("bias_correction", spec.bias_correction, (False, True))
    spec = replace(
        spec,
        family=family.name,
        link=link.name,
        theta=None if spec.theta is None else float(spec.theta),
        variance_power=None if spec.variance_power is None else float(spec.variance_power),
        bias_correction=bool(spec.bias_correction),
    )
    design, source = learn_model_design(spec, source)
    if call := find_free_power(design.terms.response, spec):
        message = "glm cannot estimate a power of the response, since its link sets the scale. Use lm, or a link."
        raise FormulaError(message, design.terms.text, call.span)
    rows, sample = scan_levels(as_proportion(design, source) if isinstance(family, Binomial) else design, source)
    cached_rows = enable_frame_cache(rows)
    check_response(cached_rows, family)
    if (design := drop_perfect_groups(cached_rows, link)[0]) is not rows.design:
        rows, sample = scan_levels(design, source)
        cached_rows = enable_frame_cache(rows)
    model = fit_basis(spec, data_name, rows, centre_design(rows.design, sample), cached_rows)
    check_interior_maximum(cached_rows, model.likelihood, model.parameters)
    warn_if_infinite(model)
    return model


def fit_basis(
    spec: ModelSpec, data_name: str, rows: FittingData, basis: CentredDesign, cached_rows: FittingData
) -> GeneralisedModel:
    """Estimate the coefficients and any theta by passes over `cached_rows`. The model keeps `rows`."""
    family, link = resolve_family_and_link(spec.family, spec.link, spec.theta, spec.variance_power)
    fit, theta_error = fit_irls(cached_rows, basis, family, link), math.nan
    is_corrected = spec.bias_correction and bool(basis.design.absorbed)
    # A log link has no first-order bias in the coefficients, since mu'' / mu' is constant. Nor has the identity.
    has_biased_coefficients = isinstance(family, Binomial | NegativeBinomial) and link.name not in ("log", "identity")
    with rows.source.limit_blas_threads():
        if isinstance(family, NegativeBinomial) and spec.theta is None:
            fit, theta_error = fit_negative_binomial(cached_rows, fit, is_corrected)
            fit = find_best_maximum(cached_rows, fit)
        if not (is_corrected and has_biased_coefficients and fit.solution.rank):
            return build_glm(spec, data_name, rows, fit, theta_error=theta_error)
        inflation, (fit, correction) = compute_variance_inflation(fit), correct_bias(cached_rows, fit)
    return build_glm(
        spec, data_name, rows, fit, theta_error=theta_error, correction=correction, variance_inflation=inflation
    )


def warn_if_infinite(model: GeneralisedModel) -> None:
    """Warn if theta or a coefficient is infinite."""
    assert model.design.response is not None
    if model.theta == math.inf:
        warn(
            add_hint(
                "the counts vary no more than Poisson counts do, so theta is infinite.",
                'Use family="poisson", the same fit.',
            )
        )
    if (
        (separation := model.irls_result.separation) is not None
        and model.design.absorbed
        and not separation.signs.any()
    ):
        warn(
            f"separation: {model.design.response.label} is predicted perfectly in "
            f"{format_count(separation.row_count, 'row')} by "
            "the absorbed factors together. The coefficients are those of the remaining rows."
        )
    elif (
        separation is not None
        and model.design.terms.intercept
        and not model.statistics.effective_df
        and not model.null_deviance
    ):
        warn(f"{model.design.response.label} is the same in every row, so no coefficient has a finite estimate.")
    elif separation is not None:
        names = [model.design.names[j] for j in np.flatnonzero(separation.signs)]
        other_coefficients_note = (
            " The others are those of the remaining rows." if np.isfinite(model.solution.coefficients).any() else ""
        )
        warn(
            add_hint(
                f"separation: {model.design.response.label} is predicted perfectly in "
                f"{format_count(separation.row_count, 'row')} by "
                f"{format_list(model.separating_terms) or 'a constant'}, so there "
                f"is no finite estimate or test for {format_list(names)}.{other_coefficients_note}",
                "Merge rare levels, leave the term out, or test it with drop1.",
            )
        )


def check_response(rows: FittingData, family: Family) -> None:
    """Raise `DataError` for response values outside the support of `family`, and warn of fractional counts."""
    assert rows.design.response is not None
    label, (problem, advice) = rows.design.response.label, family.invalid_response_message
    expects_counts = isinstance(family, Poisson | Binomial) and family.has_likelihood
    is_binomial = isinstance(family, Binomial)
    invalid_message = f"{label} {problem} in", f". {advice}"
    fractional_message = (
        (f"{label} is not a whole number in" if not is_binomial else f"{label} is not a whole number of successes in"),
        f', so errors that assume counts may be far off. Use family="quasi{"binomial" if is_binomial else "poisson"}"'
        + (", or give the numbers of trials as weights=." if is_binomial else "."),
    )

    def find_row_errors(frame: ModelFrame) -> RowErrors:
        y = frame.response
        assert y is not None
        if (unsuitable := family.is_invalid_response(y)).any():
            frame.record_row_error(*invalid_message, unsuitable)
        counts = y * frame.weights if is_binomial and frame.weights is not None else y
        if (
            expects_counts
            and (np.rint(counts) != counts).any()
            and (is_fractional := ~is_integer_valued(counts, 1e-3 if is_binomial else 1e-7)).any()
        ):
            frame.record_row_error(*fractional_message, is_fractional)
        return frame.row_errors

    row_errors = dict(rows.reduce(find_row_errors, merge_row_errors))
    fractional = format_row_errors(
        {fractional_message: row_errors.pop(fractional_message)} if fractional_message in row_errors else {}
    )
    raise_row_errors(row_errors)
    for message in fractional:
        if is_binomial and rows.design.weights is None:
            raise DataError(message)
        warn(add_hint(message.rpartition(" Use family")[0], technical=message))
