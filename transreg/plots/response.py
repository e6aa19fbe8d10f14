"""Per-row measures and axis labels of the response."""

from collections.abc import Callable, Mapping

import numpy as np

from transreg.columns import Floats
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.plots.axis import DataAxis, build_numeric_axis
from transreg.plots.bins import Bins
from transreg.plots.figure import Presentation
from transreg.reference_grid.effect_measure import get_effect_measure, is_binomial
from transreg.reference_grid.response_label import ResponseLabel, build_response_label

RowMeasures = Mapping[str, Floats]


def build_response_evaluator(model: FittedModel) -> Callable[[ModelFrame], dict[str, Floats]]:
    """Return an evaluator of the working `residual`, `observed` response, prior `weight` and a glm's linear `fit`."""
    working, observed = model.build_working_evaluator(), model.response_scale.get_observed
    predictor = (
        None
        if model.response_model.has_additive_errors
        else model.build_linear_predictor(None, check_estimability=False)
    )

    def measure_frame(frame: ModelFrame) -> dict[str, Floats]:
        assert frame.response is not None
        values = (
            {"observed": observed(frame)}
            if predictor is None
            else {"observed": frame.response, "fit": predictor.evaluate_frame(frame).value}
        )
        weight = np.ones(frame.size) if frame.weights is None else frame.weights
        return {**values, "residual": working(frame).values, "weight": weight}

    return measure_frame


def build_quantile_residual_evaluator(model: FittedModel) -> Callable[[ModelFrame], Floats] | None:
    """Return the evaluator for a glm with a likelihood, whose other residuals need not be normal; otherwise None."""
    if model.response_model.has_additive_errors or not model.response_model.family.has_likelihood:
        return None
    return model.build_residual_evaluator("quantile")


def is_binary(model: FittedModel, observed: Floats) -> bool:
    """Return whether the model is binomial and every `observed` value is 0 or 1."""
    return is_binomial(model) and bool(np.isin(observed, (0, 1)).all())


@np.errstate(all="ignore")
def compute_deviations(
    model: FittedModel, row_measures: RowMeasures, bins: Bins | None, is_original_scale: bool
) -> Floats:
    """Return the deviation of each row or bin from the fit on the model's scale: link(y) - link(mu) for a glm.

    That is infinite for a count of 0, which the inverse link maps back. So unless `is_original_scale`, a row's
    deviation is its working residual.
    """
    if model.response_model.has_additive_errors:
        return (
            row_measures["residual"]
            if bins is None
            else bins.average_values(row_measures["residual"], row_measures["weight"])
        )
    link = model.response_model.link
    if bins is not None:
        observed, fitted = (
            bins.average_values(values, row_measures["weight"])
            for values in (row_measures["observed"], link.inverse(row_measures["fit"]))
        )
        return link.forward(observed) - link.forward(fitted)
    exact = link.forward(row_measures["observed"]) - row_measures["fit"]
    return np.where(np.isnan(exact), row_measures["residual"], exact) if is_original_scale else row_measures["residual"]


def build_response_axis(model: FittedModel, original: bool, presentation: Presentation) -> DataAxis:
    """Return the y axis for fitted values: on the response's scale if `original`, and otherwise on the model's."""
    return build_labelled_axis(build_response_label(model, original), presentation)


def build_labelled_axis(label: ResponseLabel, presentation: Presentation) -> DataAxis:
    title = label.prefix + presentation.get_label(label.expression)
    return build_numeric_axis(title) if label.date_prototype is None else DataAxis(title, label.date_prototype)


def format_response_name(model: FittedModel, presentation: Presentation) -> str:
    """Return the display name of the response variable, or of the success event for a binomial model."""
    return presentation.get_label(
        get_effect_measure(model).subject if is_binomial(model) else model.response_scale.variable
    )
