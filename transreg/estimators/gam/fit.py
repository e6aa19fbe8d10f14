"""`gam`: fit a generalised additive model from the user's arguments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from transreg.columns import Floats
from transreg.covariance.selection import attach_covariance
from transreg.errors import FormulaError, TransregError, add_hint, check_choice, suggest_name, warn
from transreg.estimators.gam.curves import build_penalties
from transreg.estimators.gam.learn import learn_smooths
from transreg.estimators.gam.model import (
    AdditiveModel,
    ExplainedVariance,
    GaussianAdditiveModel,
    GeneralisedAdditiveModel,
    sum_residual_products,
)
from transreg.estimators.glm.fit import check_response
from transreg.estimators.glm.model import IrlsResult
from transreg.estimators.linear.fit import (
    apply_response_power,
    build_model_spec,
    check_fixed_power,
    find_data_name,
    find_free_power,
    learn_model_design,
    parse_name_mapping,
    warn_if_aliased,
    warn_if_perfect,
)
from transreg.estimators.linear.power_profile import build_power_profile
from transreg.estimators.shared_design import get_learning_rows
from transreg.formula import Terms, deparse_expression, parse_formula
from transreg.formula.ast import Call, walk_tree
from transreg.matrix.centring import centre_design
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.level_scan import ValueSample, scan_levels
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import ModelSpec
from transreg.models.parameters import ResponsePower
from transreg.public import public
from transreg.solvers.glm.binomial import as_proportion
from transreg.solvers.glm.families import Binomial, NegativeBinomial, resolve_family_and_link
from transreg.solvers.glm.irls import enable_frame_cache
from transreg.solvers.glm.scoring import GlmLikelihood
from transreg.solvers.least_squares import factorize_design
from transreg.solvers.penalised.laplace import fit_penalised_glm
from transreg.solvers.penalised.reml import build_convergence_error, select_smoothness
from transreg.sources import Source
from transreg.transforms.names import get_registered_name
from transreg.transforms.smooths import is_smooth_call, move_smooths_last

_MAX_POWER_ITERATIONS, _POWER_TOLERANCE = 50, 1e-6


@public
def gam(
    formula: str,
    data: object,
    family: str = "gaussian",
    link: str | None = None,
    *,
    knots: Mapping[str, Any] | None = None,
    method: str = "REML",
    theta: float | None = None,
    variance_power: float | None = None,
    weights: object = None,
    subset: object = None,
    offset: object = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
    vcov: object = None,
    cluster: object = None,
) -> AdditiveModel:
    """Fit a generalised additive model, as mgcv's `gam(method = "REML")` does. The other keywords are those of `glm`.

    `s(x)` is a curve whose smoothness the data choose. `k` limits its degrees of freedom, `bs` is "tp" (thin plate),
    "cr" (cubic) or "cc" (cyclic), and `by` gives a curve for each level of a factor or multiplies it by a number.
    `s(x, z)` is a surface for variables in the same units, and `te(x, z)` for any two or more. `knots` maps a variable
    to its knots, or to the two ends of its cycle.

    >>> from transreg import datasets, summary
    >>> m = gam("log(Ozone) ~ s(Temp) + s(Wind) + Solar.R", datasets.load("airquality"))
    >>> summary(m).smooths["edf"].round(1).to_dict()
    {'s(Temp)': 1.4, 's(Wind)': 2.5}
    """
    if isinstance(data, str) and not isinstance(family, str):
        raise TransregError('gam takes the data before the family, as in gam("y ~ s(x)", data, "poisson").')
    check_choice("method", method, ("REML",))
    resolve_family_and_link(family, link, theta, variance_power)  # before any data is read
    spec, source = build_model_spec(formula, data, weights, subset, offset, na_action, contrasts, env)
    spec = replace(
        spec, family=family, link=link, theta=theta, variance_power=variance_power, knots=_parse_knots(knots, formula)
    )
    model = fit_gam(spec, source, find_data_name(data))
    warn_if_aliased(model)
    warn_if_perfect(model)
    return attach_covariance(model, vcov, cluster)  # type: ignore[return-value]


def _parse_knots(knots: object, formula: str) -> dict[str, tuple[float, ...]]:
    """Return the `knots` argument as finite numbers, keyed by variables of the smooths in `formula`."""
    calls = [
        node for node in walk_tree(parse_formula(formula).right) if is_smooth_call(node) and isinstance(node, Call)
    ]
    names = [
        deparse_expression(x) for call in calls for name, x in zip(call.names, call.arguments, strict=True) if not name
    ]
    result = {}
    for name, values in parse_name_mapping("knots", knots).items():
        if name not in names:
            raise TransregError(
                f"knots names {name}, which is not a variable of any smooth.{suggest_name(name, names)}"
            )
        array = np.asarray(values)
        if array.dtype.kind not in "iuf" or array.ndim != 1 or len(array) < 2 or not np.isfinite(array).all():
            raise TransregError(
                f"the knots of {name} must be a list of two or more finite numbers, not {values!r:.60}."
            )
        result[name] = tuple(array.astype(float).tolist())
    return result


def fit_gam(spec: ModelSpec, source: Source, data_name: str) -> AdditiveModel:
    """Learn the design and the smooths of `spec` from `source`, and fit. A `spec.family` of None is the Gaussian."""
    family, link = resolve_family_and_link(spec.family or "gaussian", spec.link, spec.theta, spec.variance_power)
    is_linear = (family.name, link.name) == ("gaussian", "identity")
    spec = replace(spec, family=None if is_linear else family.name, link=None if is_linear else link.name)
    spec = replace(spec, allows_smooths=True)
    design, source = learn_model_design(spec, source)
    _check_terms(design.terms)
    design = replace(design, terms=move_smooths_last(design.terms))
    if not is_linear and (call := find_free_power(design.terms.response, spec)):
        message = "a power of the response can be estimated only in the gaussian family with the identity link."
        raise FormulaError(message, design.terms.text, call.span)
    design = as_proportion(design, source) if isinstance(family, Binomial) else design
    unlearned = scan_levels(design, source)[0]
    if not is_linear:
        check_response(unlearned, family)
    design = learn_smooths(get_learning_rows(unlearned), spec.knots)
    _check_distinct_names(design)
    with source.limit_blas_threads():
        return (_fit_gaussian if is_linear else _fit_generalised)(spec, *scan_levels(design, source), data_name)


def _check_terms(terms: Terms) -> None:
    """Raise `FormulaError` for absorbed factors, or for a smooth in an interaction."""
    if terms.absorbed:
        message = "gam does not absorb factors. Write factor(g) before the bar, as an ordinary term."
        raise FormulaError(message, terms.text, terms.absorbed[0][0].span)
    for node in (terms.variables[index] for term in terms.terms if len(term) > 1 for index in term):
        if is_smooth_call(node):
            message = (
                "a smooth cannot be part of an interaction. Write g + s(x, by = g) for a curve in each level of a "
                "factor, or te(x, z) for a surface."
            )
            raise FormulaError(message, terms.text, node.span)


def _check_distinct_names(design: Design) -> None:
    """Raise `FormulaError` if two smooths have the same variables, since no data can tell them apart."""
    seen = set()
    for node, variable in zip(design.terms.variables, design.variables, strict=True):
        if is_smooth_call(node) and (name := variable.column_prefix + variable.get_column_suffixes(True)[0]) in seen:
            message = f"the formula has {name.removesuffix('.1')} twice. Keep one, with a k that is large enough."
            raise FormulaError(message, design.terms.text, node.span)
        seen.add(variable.column_prefix + variable.get_column_suffixes(True)[0])


def _fit_gaussian(spec: ModelSpec, rows: FittingData, sample: ValueSample, data_name: str) -> GaussianAdditiveModel:
    """Fit by penalised least squares. A power of the response and the smoothness are estimated in turn."""
    if not (call := find_free_power(rows.design.terms.response, spec)):
        check_fixed_power(rows, sample)
        return _solve_gaussian(spec, rows, sample, data_name, None)
    profile = build_power_profile(rows, centre_design(rows.design, sample), get_registered_name(call.function))
    model = _solve_gaussian(spec, rows, sample, data_name, None)
    for _ in range(_MAX_POWER_ITERATIONS):
        profile = profile.with_penalty(model.penalty)
        if model.power is not None and abs(model.power.estimate - profile.estimate) < _POWER_TOLERANCE:
            return model
        power = ResponsePower(profile.family, profile.estimate)
        model = _solve_gaussian(spec, *apply_response_power(rows, call, profile), data_name, power)
    raise build_convergence_error()


def _solve_gaussian(
    spec: ModelSpec, rows: FittingData, sample: ValueSample, data_name: str, power: ResponsePower | None
) -> GaussianAdditiveModel:
    basis, penalties = centre_design(rows.design, sample), build_penalties(rows.design)
    r_factor, counts = factorize_design(rows, basis)[:2]
    smoothness = select_smoothness(r_factor, penalties, counts.log_weights)
    return GaussianAdditiveModel(
        spec=spec,
        data_name=data_name,
        basis=basis,
        counts=counts,
        fitting_data=rows,
        r_factor=r_factor.add_penalty(np.exp(smoothness.log_parameters) @ penalties),
        design_r_factor=r_factor,
        smoothness=smoothness,
        power=power,
    )


def _sum_response_residuals(frame: ModelFrame, means: Floats) -> Floats:
    assert frame.response is not None
    return sum_residual_products(frame, frame.response - means)


def _fit_generalised(spec: ModelSpec, rows: FittingData, sample: ValueSample, data_name: str) -> AdditiveModel:
    basis, penalties = centre_design(rows.design, sample), build_penalties(rows.design)
    basis = replace(basis, shift=np.append(basis.shift[:-1], 0.0))
    likelihood = GlmLikelihood(basis, *resolve_family_and_link(spec.family, spec.link, spec.theta, spec.variance_power))
    fit = fit_penalised_glm(enable_frame_cache(rows), likelihood, penalties, _sum_response_residuals)
    family, step = fit.likelihood.family, fit.step
    theta = family.theta if isinstance(family, NegativeBinomial) and spec.theta is None else None
    model = GeneralisedAdditiveModel(
        spec=spec,
        data_name=data_name,
        basis=basis,
        counts=step.counts,
        fitting_data=rows,
        r_factor=step.r_factor.add_penalty(np.exp(fit.smoothness.log_parameters) @ penalties),
        design_r_factor=step.r_factor,
        smoothness=fit.smoothness,
        irls_result=IrlsResult(step.deviance, fit.iterations, theta=theta),
        dispersion_divisor=fit.divisor,
    )
    model.summaries[ExplainedVariance] = model.explain_variance(step.extra_sums)
    if step.diverging_count:
        assert rows.design.response is not None
        warn(
            add_hint(
                f"separation: {rows.design.response.label} is predicted perfectly in {step.diverging_count:,} rows, so "
                "the largest coefficients are infinite in theory, and their errors and tests mean nothing.",
                "Merge rare levels, or leave the term out.",
            )
        )
    return model
