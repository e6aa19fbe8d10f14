"""The public `predict` and `fitted` verbs, with standard errors and intervals on the model or original scale."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from transreg.covariance.selection import resolve_covariance
from transreg.errors import DataError, TransregError, check_choice, format_list, suggest_name
from transreg.linalg.distributions import check_level
from transreg.matrix.design import Design, Variable
from transreg.matrix.learn import attach_argument, learn_weights
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS
from transreg.models.grouped import GroupedModels
from transreg.models.model import FittedModel, check_model
from transreg.models.response_inversion import SCALES
from transreg.models.row_results import map_fitted_rows, map_new_rows, map_new_rows_by_term
from transreg.prediction.evaluators import (
    PredictionRequest,
    build_level_variance_evaluator,
    build_linear_function,
    build_mean_function,
    build_median_function,
    build_prediction_function,
    build_smearing_function,
    build_terms_function,
)
from transreg.prediction.extrapolation import add_extrapolation_warning
from transreg.prediction.intervals import METHODS
from transreg.public import public
from transreg.retransformation.calibration import SmearingMeanMarker
from transreg.retransformation.mean import build_calibrated_mean
from transreg.sources import Source, open_source
from transreg.submodels.term_contributions import get_term_contributions
from transreg.transforms.expression import get_input_columns
lazy from transreg.prediction.grouped import predict_by_group


@public
def fitted(model: FittedModel, *, scale: str | None = None, target: str = "median") -> Any:
    """Return the fitted value of each row. `scale` and `target` are as for `predict`, but a glm returns its mean.

    >>> from transreg import lm
    >>> m = lm("log(y) ~ g", {"y": [1, 4, 2, 8], "g": ["a", "a", "b", "b"]})
    >>> fitted(m, scale="original").round(6).tolist()
    [2.0, 2.0, 4.0, 4.0]
    """
    check_model(model)
    return predict(model, scale=scale, target=target, type="response" if scale is None else None)


@public
def predict(
    model: FittedModel | GroupedModels,
    newdata: object = None,
    *,
    interval: str | None = None,
    method: str | None = None,
    level: float = 0.95,
    se_fit: bool = False,
    weights: object = None,
    scale: str | None = None,
    target: str = "median",
    type: str | None = None,
    terms: str | Sequence[str] | None = None,
    random: bool = True,
    vcov: object = None,
    cluster: object = None,
) -> Any:
    """Predict each row of `newdata`, or the fitted rows: a Series, or a frame of `fit`, `lwr`, `upr` and `se_fit`.

    A "confidence" interval is for the target and a "prediction" interval is for a new observation. After a weighted fit
    the latter needs each new row's weight: the fit's own expression, or `weights` as text, a number or an array.
    `method="normal"` assumes normal errors of constant spread. `method="calibrated"` follows the spread and skew of
    the residuals, and is the default for a glm and with robust errors. A glm's is on the scale of the response.

    `scale="original"` undoes the left side. That gives the median, or with `target="mean"` the expected response,
    whose fitted values add up to the observed totals. `target="smearing"` is Duan's estimate, which assumes a constant
    spread. A glm is on its link's scale unless `type="response"`. `type="terms"` gives each term's share, with the
    constant in `.attrs["constant"]`, and `terms` chooses among them. `vcov` and `cluster` override the model's errors.

    A mixed model adds the effect of each known level, and zero for a new one. `random=False` adds none, and needs no
    grouping column. Intervals and the mean count the variance of the effects that remain unknown.

    >>> from transreg import datasets, lm
    >>> m = lm("hwy ~ poly(displ, 2)", datasets.load("mpg"))
    >>> predict(m, {"displ": [6]}, interval="prediction").round(3)
          fit     lwr     upr
    0  18.119  11.245  24.993
    >>> m = lm("log(dist) ~ log(speed)", datasets.load("cars"))
    >>> predict(m, {"speed": [15]}, scale="original", target="mean").round(2).tolist()
    [39.46]
    """
    if isinstance(model, GroupedModels):
        options = {name: value for name, value in locals().items() if name not in ("model", "newdata")}
        return predict_by_group(predict, model, newdata, **options)
    check_model(model)
    check_choice("random", random, (True, False))
    model = model.with_random_effects(bool(random) and type != "terms")
    check_choice("interval", interval, (None, "confidence", "prediction"))
    check_choice("method", method, (None, *METHODS))
    check_choice("scale", scale, (None, *SCALES))
    check_choice("se_fit", se_fit, (False, True))
    check_choice("target", target, ("median", "mean", "smearing"))
    check_choice("type", type, (None, "link", "response", "terms"))
    if terms is not None and type != "terms":
        raise TransregError(f'terms={terms!r:.60} selects columns of type="terms". Pass that too.')
    if method is not None and interval != "prediction":
        raise TransregError(f'method="{method}" selects a kind of prediction interval. Pass interval="prediction" too.')
    if method == "calibrated" and type == "terms":
        raise TransregError('method="calibrated" is for the whole response, and not for type="terms". Pass only one.')
    # Model kind: a prediction interval adds the error to the fit, and only then can a left side have a separate mean.
    has_additive_errors = model.response_model.has_additive_errors
    if interval == "prediction" and not has_additive_errors:
        if scale == "model" or type in ("link", "terms"):
            raise TransregError('a glm\'s prediction interval is for the response itself. Use type="response".')
        type = "response"
    scale = _resolve_scale(model, scale, type, target)
    check_level(level)
    if weights is not None:  # validated even if no result depends on it
        newdata = new_source = None if newdata is None else open_source(newdata)
        _resolve_weights(model, model.get_fitting_data().source if new_source is None else new_source, weights)
    needs_errors = bool(interval or se_fit)
    covariance = resolve_covariance(model, vcov, cluster) if needs_errors else None
    if not needs_errors and (vcov is not None or cluster is not None):
        resolve_covariance(model, vcov, cluster)  # validates both arguments
    request = PredictionRequest(interval, bool(se_fit), level, covariance, newdata is not None, method)
    names = ["fit", *(["lwr", "upr"] if interval else []), *(["se_fit"] if se_fit else [])]
    labels, uses_weights = names if needs_errors else None, interval == "prediction"
    if type == "terms":
        compute, labels = build_terms_function(model, request), _select_term_columns(model, None, names)
    elif scale == "model" and interval == "prediction":
        compute = build_prediction_function(model, request, None)
    elif scale == "model":
        compute = build_linear_function(model, request)
    elif (response_scale := model.get_original_scale()).is_linear or target == "median" or not has_additive_errors:
        compute = build_median_function(model, request, response_scale)
    elif target == "smearing" or SmearingMeanMarker in model.summaries:
        compute, uses_weights = build_smearing_function(model, request, response_scale), True
    else:
        source = None if newdata is None else open_source(newdata)
        uses_weights |= model.design.weights is not None and (
            weights is not None or not _list_missing_weight_columns(model, source)
        )
        mean = build_calibrated_mean(model, vcov, cluster, se_fit or interval == "confidence", by_weight=uses_weights)
        median = (
            build_median_function(model, request._replace(se_fit=False), response_scale)
            if interval == "prediction"
            else None
        )
        compute, newdata = build_mean_function(mean, request, median, build_level_variance_evaluator(model)), source

    if newdata is None:
        rows = model.get_fitting_data()
        if uses_weights and weights is not None:
            weight_variable, source = _resolve_weights(model, rows.source, weights)
            design = replace(
                rows.design, weights=weight_variable, required=(*rows.design.required, *_get_weight_variables(model))
            )
            rows = replace(rows, design=design, source=source.select(tuple(design.inputs)))
        result = map_fitted_rows(rows, compute, labels)
    else:
        design, source = model.design.prediction_design, open_source(newdata)
        if uses_weights and (weights is not None or model.design.weights is not None):
            design, source = attach_weights(model, source, weights)
        if design.random and (missing := design.inputs.keys() - {*design.without_absorbed.inputs, *source.names}):
            hint = suggest_name(min(missing), set(source.names) - design.inputs.keys())
            raise DataError(
                f"the new data has no column named {min(missing)}, which the random effects need.{hint} "
                "To predict for an average group, pass random=False."
            )
        compute = add_extrapolation_warning(compute, model, design, source)
        if type == "terms" and labels and model.is_estimable.all():  # with aliasing, estimability needs whole rows
            result = map_new_rows_by_term(design, source, compute, labels)
        else:
            result = map_new_rows(design, source, compute, labels)
    if type == "terms" and isinstance(result, pd.DataFrame):
        result = result[_select_term_columns(model, terms, names)]
        result.attrs["constant"] = get_term_contributions(model, needs_errors).constant
    return result


def _resolve_scale(model: FittedModel, scale: str | None, prediction_type: str | None, target: str) -> str:
    """Return "model" or "original". Raise if `scale`, `prediction_type` and `target` contradict each other."""
    # Model kind: R's type="response" inverts a link, but leaves a transformed left side as written.
    has_link = not model.response_model.has_additive_errors
    if prediction_type == "terms" and scale == "original":
        raise TransregError('terms add up only on the model\'s scale. Leave out scale="original".')
    if prediction_type == "link" and scale == "original":
        raise TransregError('type="link" is the model\'s scale, which contradicts scale="original". Pass only one.')
    if prediction_type == "response" and has_link:
        if scale == "model":
            raise TransregError('type="response" inverts the link, which contradicts scale="model". Pass only one.')
        scale = "original"
    if target == "smearing" and has_link:
        raise TransregError('target="smearing" needs a transformed left side. For a glm\'s mean, use type="response".')
    if target != "median" and scale != "original" and not model.response_scale.is_linear:
        raise TransregError(f'target="{target}" is in the units of the response, so it needs scale="original".')
    return scale or "model"


def _select_term_columns(model: FittedModel, terms: object, names: Sequence[str]) -> list[str]:
    """Return the labels of `terms` (default: all), then "label name" for the other `names`. Spaces are ignored."""
    labels_by_key = {label.replace(" ", ""): label for label in model.design.terms.labels}
    requested = model.design.terms.labels if terms is None else terms
    selected = []
    for term in map(str, [requested] if isinstance(requested, str) or not np.iterable(requested) else requested):
        if (label := term if term in model.design.terms.labels else labels_by_key.get(term.replace(" ", ""))) is None:
            raise TransregError(
                f"the model has no term {term:.60}. Its terms are {format_list([*labels_by_key.values()])}."
            )
        selected.append(label)
    return [*selected, *(f"{term} {name}" for name in names[1:] for term in selected)]


def attach_weights(model: FittedModel, source: Source, weights: object) -> tuple[Design, Source]:
    """Return the design and source for new rows that each need a weight."""
    variable, source = _resolve_weights(model, source, weights)
    return replace(model.design.prediction_design, weights=variable), source


def _resolve_weights(model: FittedModel, source: Source, weights: object) -> tuple[Variable, Source]:
    if weights is None:
        (variable,) = _get_weight_variables(model)
        if missing_columns := _list_missing_weight_columns(model, source):
            cause = (
                "were an array"
                if ARRAY_ARGUMENT_COLUMNS["weights"] in missing_columns
                else f"need {format_list(missing_columns)}"
            )
            raise DataError(
                "after a weighted fit, a prediction interval or a smearing estimate needs each new row's "
                f"weight, and the fit's weights {cause}. Pass weights= to predict."
            )
        return variable, source
    text, source = attach_argument("weights", repr(weights) if type(weights) in (int, float) else weights, source)
    if text is None:
        raise TransregError('weights="NULL" names no weights. Omit the argument.')
    return learn_weights(text, source, model.spec.env), source


def _list_missing_weight_columns(model: FittedModel, source: Source | None) -> list[str]:
    """Return the input columns of the fit's weights that `source` lacks."""
    required = (name for variable in _get_weight_variables(model) for name in get_input_columns(variable.expr))
    return [] if source is None else [name for name in required if name not in source.names]


def _get_weight_variables(model: FittedModel) -> tuple[Variable, ...]:
    return () if model.design.weights is None else (model.design.weights,)
