"""The effect measure: what a difference in the linear predictor means in the response's units, and its name."""

import math
from typing import NamedTuple

import numpy as np

from transreg.columns import Days
from transreg.formula import deparse_expression
from transreg.formula.ast import Call, Name
from transreg.models.model import FittedModel
from transreg.models.response_inversion import ResponseRange, find_log_response, get_identity_scale, get_response_range
from transreg.models.response_model import Support
from transreg.models.scale import ResponseScale
from transreg.transforms.rowwise import InvertibleFunction


class EffectMeasure(NamedTuple):
    """The model describes the `summary`, such as "mean" or "odds of", of the expression `subject`.

    If `base` is set, a difference d multiplies that by base ** d, and `ratio_name` may name the ratio. Otherwise
    `scale` back-transforms it.
    """

    summary: str
    subject: str
    scale: ResponseScale
    base: float | None = None
    ratio_name: str = ""
    unit: str = ""

    @property
    def is_nonlinear(self) -> bool:
        """Whether an effect in the response's units depends on the fitted value."""
        return self.base is None and not self.scale.is_linear

    @property
    def plural_label(self) -> str:
        """The name of the back-transformed fitted values, such as "medians of y"."""
        if self.summary in ("odds of", "probability of"):
            return f"probabilities of {self.subject}"
        if self.summary == "geometric mean of" and self.subject == self.scale.variable:
            return f"geometric means of {self.subject}"
        return f"{'means' if self.summary.startswith('mean') else 'medians'} of {self.scale.variable}"


def get_effect_measure(model: FittedModel) -> EffectMeasure:
    """Return the effect measure of `model`."""
    scale, response_model = model.response_scale, model.response_model
    link = response_model.link.name
    if response_model.has_additive_errors:
        if logged := find_log_response(model):
            return EffectMeasure("geometric mean of", logged.label, scale, logged.base)
        unit = " days" if isinstance(scale.leaf.prototype, Days) else ""
        return EffectMeasure("mean" if scale.is_linear else "median", scale.variable, scale, unit=unit)
    if is_binomial(model):
        if link == "logit":
            return EffectMeasure("odds of", _format_success_event(model), scale, math.e, "odds ratio")
        return EffectMeasure(
            "probability of", _format_success_event(model), scale, *((math.e, "risk ratio") if link == "log" else ())
        )
    summary = "mean number of" if response_model.support is Support.COUNT else "mean"
    name = "rate ratio" if response_model.support in (Support.COUNT, Support.NON_NEGATIVE) else "ratio of means"
    return EffectMeasure(summary, scale.variable, scale, *((math.e, name) if link == "log" else ()))


def get_untransformed_measure(model: FittedModel) -> EffectMeasure:
    """Return the effect measure that describes the mean of the whole left side."""
    scale = get_identity_scale(model)
    return EffectMeasure("mean", scale.label, scale)


def is_binomial(model: FittedModel) -> bool:
    """Return whether the response is a binary outcome or a proportion."""
    return model.response_model.support is Support.PROPORTION


def is_separated(model: FittedModel) -> bool:
    """Return whether some coefficient is infinite, so that some rows are predicted perfectly."""
    return bool(np.isinf(model.estimates).any())


def find_unit_dependent_minimum(model: FittedModel) -> float | None:
    """Return the minimum response if the response reaches zero under log(y + c) or asinh(y), or else None.

    Such a fit mixes the extensive and intensive margins in proportions that depend on the units of y.
    """
    scale = model.response_scale
    is_logarithmic = any(InvertibleFunction(name) in scale.steps for name in ("log", "log1p", "asinh"))
    if (
        not (is_logarithmic and model.response_model.has_additive_errors)
        or not scale.is_increasing
        or not np.isfinite(scale.apply_forward(np.zeros(1))[0])
    ):
        return None
    if model.fitting_data is None and ResponseRange not in model.summaries:
        return 0.0
    minimum, maximum = get_response_range(model, scale.leaf)
    return minimum if minimum <= 0 <= maximum else None


def _format_success_event(model: FittedModel) -> str:
    """Return the text of the event that a binomial model counts as a success."""
    left, design = model.design.terms.response, model.design
    assert left is not None and design.response is not None
    if success := model.response_model.success_level:
        return f"{deparse_expression(left)} = {success}"
    if isinstance(left, Call) and left.function in ("I", "cbind"):
        first, *others = left.arguments
        return " rather than ".join(
            deparse_expression(argument)
            for argument in (first, *others)
            if argument is first or isinstance(argument, Name)
        )
    is_zero_one = (
        isinstance(left, Name) and isinstance(design.response.expr.prototype, np.ndarray) and design.weights is None
    )
    return (
        f"{deparse_expression(left)} = 1"
        if is_zero_one and model.response_model.is_discrete
        else deparse_expression(left)
    )
