"""Fitting a linear model, and the steps that all fitting functions share."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from transreg.errors import DataError, FormulaError, TransregError, add_hint, check_choice, format_list, warn
from transreg.estimators.linear.model import LinearModel
from transreg.formula import Node, deparse_expression, parse_formula
from transreg.formula.ast import Call
from transreg.matrix.centring import build_uncentred_design, centre_design
from transreg.matrix.design import Design, Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.learn import attach_argument, expand_formula, learn_design
from transreg.matrix.level_scan import ValueSample, scan_levels
from transreg.matrix.model_spec import ModelSpec
from transreg.models.model import FittedModel
from transreg.printing import format_number, round_significant
from transreg.solvers.least_squares import factorize_design
from transreg.sources import Source, format_file_argument, open_source
from transreg.transforms.arguments import require_numeric_column
from transreg.transforms.contrasts import as_contrast
from transreg.transforms.expression import bind_transform, get_input_columns
from transreg.transforms.names import get_registered_name
from transreg.transforms.powers import POWER_FAMILIES, BoxCox, YeoJohnson
lazy from transreg.estimators.linear.power_profile import PowerProfile, build_power_profile
lazy from transreg.estimators.shared_design import get_shared_design
lazy from transreg.models.parameters import ResponsePower

_MIN_SIGNIFICANT_DIGITS = 7  # that a power transformation must preserve; R's tables print no more
_SATURATION_TOLERANCE = 1e-5  # of y^power, below which the transformed values are checked for lost digits


def build_model_spec(
    formula: str,
    data: object,
    weights: object,
    subset: object,
    offset: object,
    na_action: str,
    contrasts: object,
    env: object,
) -> tuple[ModelSpec, Source]:
    """Validate the arguments that all fitting functions share, and return the specification and the opened data."""
    check_choice("na_action", na_action, ("omit", "exclude", "fail"))
    parse_formula(formula)  # before the data is opened, so that swapped arguments get the clearer error
    source = open_source(data)
    weights, source = attach_argument("weights", weights, source)
    subset, source = attach_argument("subset", subset, source)
    offset, source = attach_argument("offset", offset, source)
    spec = ModelSpec(
        formula, weights, subset, offset, na_action, parse_contrasts(contrasts), parse_name_mapping("env", env)
    )
    return spec.copy_env_vectors(), source


def fit_linear_model(spec: ModelSpec, source: Source, data_name: str) -> LinearModel:
    """Learn the design of `spec` from `source`, and fit it by least squares."""
    return fit_design(spec, *learn_model_design(spec, source), data_name)


def learn_model_design(spec: ModelSpec, source: Source) -> tuple[Design, Source]:
    """Return the design and its source. A response whose power is to be estimated is left untransformed."""
    if source.has_fixed_levels:
        return get_shared_design(spec, source, learn_model_design)
    terms = expand_formula(spec.formula, source)
    if terms.response is None:
        raise FormulaError("a model needs a response before the ~, as in y ~ x.", terms.text, (0, 1))
    if not (call := find_free_power(terms.response, spec)):
        return learn_design(spec, terms, source)
    design, source = learn_design(spec, replace(terms, response=call.arguments[0]), source)
    return replace(design, terms=terms), source


def fit_design(spec: ModelSpec, design: Design, source: Source, data_name: str) -> LinearModel:
    """Fit a `design` from `learn_model_design`, first estimating any power of the response."""
    rows, sample, power = transform_response(spec, design, source)
    basis = centre_design(rows.design, sample)
    triangle, counts = factorize_design(rows, basis)[:2]
    return LinearModel(
        spec=spec, data_name=data_name, basis=basis, r_factor=triangle, counts=counts, fitting_data=rows, power=power
    )


def transform_response(
    spec: ModelSpec, design: Design, source: Source
) -> tuple[FittingData, ValueSample, ResponsePower | None]:
    """Return the results of `scan_levels` with any free power of the response estimated and applied, and that power."""
    rows, sample = scan_levels(design, source)
    power = None
    if call := find_free_power(design.terms.response, spec):
        profile = build_power_profile(rows, centre_design(rows.design, sample), get_registered_name(call.function))
        power = ResponsePower(profile.family, profile.estimate)
        rows, sample = apply_response_power(rows, call, profile)
    else:
        check_fixed_power(rows, sample)
    return rows, sample, power


def apply_response_power(rows: FittingData, call: Call, profile: PowerProfile) -> tuple[FittingData, ValueSample]:
    """Return `rows` with the left side `call` at the power that maximises `profile`, and a sample of their values."""
    check_power_precision(profile, profile.estimate)
    assert rows.design.response is not None
    transform = POWER_FAMILIES[profile.family](profile.estimate)
    expr = bind_transform(transform, require_numeric_column(rows.design.response.expr))
    return scan_levels(replace(rows.design, response=Variable(deparse_expression(call), expr)), rows.source)


def check_power_precision(profile: PowerProfile, power: float) -> None:
    """Raise `DataError` if the transformation with this `power` rounds away the response's variation."""
    if profile.count_significant_digits(power) < _MIN_SIGNIFICANT_DIGITS:
        raise DataError(
            f"at the power {format_number(power, 4)}, {profile.label} is too far from 1 for its transformed values to "
            f"be told apart. Change its units: divide it by "
            f"{format_number(round_significant(profile.geometric_mean, 1))} inside {profile.family}()."
        )


def check_fixed_power(rows: FittingData, sample: ValueSample) -> None:
    """Check the precision of a fixed power: where y^power vanishes, (y^power - 1) / power rounds to -1 / power.

    A pass is made only if every sampled value is close to that limit.
    """
    response = rows.design.response
    assert response is not None and sample.response is not None
    if not isinstance(transform := response.expr.transform, BoxCox | YeoJohnson):
        return
    values, power = sample.response, transform.power
    if rows.design.offsets:  # the sample's response is net of the offset
        values = rows.source.summarise_first_block(rows.build_block_function(lambda frame: np.asarray(frame.response)))
    rates = np.where(values < 0, power - 2, power) if isinstance(transform, YeoJohnson) else power
    if (np.abs(1 + rates * values) < _SATURATION_TOLERANCE).all():
        (inner,) = response.expr.arguments
        untransformed_rows = FittingData(
            replace(rows.design, response=Variable(", ".join(get_input_columns(inner)), inner)), rows.source
        )
        family = "boxcox" if isinstance(transform, BoxCox) else "yeojohnson"
        check_power_precision(
            build_power_profile(untransformed_rows, build_uncentred_design(untransformed_rows.design), family), power
        )


def find_free_power(left: Node | None, spec: ModelSpec) -> Call | None:
    """Return `left` if it is boxcox(y) or yeojohnson(y) with no power given, or else None."""
    if isinstance(left, Call) and left.names in ((None,), ("x",)) and not callable(spec.env.get(left.function)):
        return left if get_registered_name(left.function) in POWER_FAMILIES else None
    return None


def warn_if_aliased(model: FittedModel) -> None:
    """Warn of each coefficient that is not estimable."""
    is_aliased = np.isnan(model.solution.coefficients[model.parametric_columns])
    if aliased := [model.design.names[j] for j in np.flatnonzero(is_aliased)]:
        message = f"no coefficient can be estimated for {format_list(aliased)}: each is a combination of"
        if model.design.absorbed:
            hint = "The terms after the bar are factors to absorb, not instruments, which are written y ~ w | x ~ z."
            warn(add_hint(f"{message} the absorbed factors and earlier columns.", hint))
        else:
            warn(f"{message} earlier columns.")


def warn_if_perfect(model: FittedModel) -> None:
    """Warn if the residuals are zero."""
    if model.solution.is_perfect and model.statistics.residual_df > 0 and model.statistics.dispersion == 0:
        constant = model.design.terms.intercept and not model.solution.effects[1:].any()
        cause = "the response is constant, so the fit is perfect" if constant else "the fit is essentially perfect"
        warn(f"{cause}. The residuals are zero, and tests that divide by them are NaN.")


def parse_contrasts(contrasts: object) -> dict[str, Any]:
    """Return the `contrasts` argument as a validated dict."""
    return {name: as_contrast(spec) for name, spec in parse_name_mapping("contrasts", contrasts).items()}


def parse_name_mapping(argument: str, mapping: object) -> dict[str, Any]:
    """Return `mapping`, the value of `argument`, as a dict with string keys."""
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        raise TransregError(f"{argument} must be a dict whose keys are names, not {mapping!r:.60}.")
    return dict(mapping)


def find_data_name(data: object) -> str:
    """Return the file name of `data` or the caller's variable name for it, for the `Call:` line."""
    if name := format_file_argument(data):
        return name
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "transreg":
        frame = frame.f_back
    for scope in (frame.f_locals, frame.f_globals):
        for name, value in list(scope.items()):
            if value is data and name.isidentifier() and not name.startswith("_"):
                return str(name)
    return "data"
