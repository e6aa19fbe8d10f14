"""The name of the quantity that a model's fit estimates, for the axis of a plot."""

from typing import NamedTuple

from transreg.columns import Days
from transreg.formula import deparse_expression
from transreg.formula.ast import Name
from transreg.models.model import FittedModel
from transreg.models.response_model import Support
from transreg.reference_grid.effect_measure import get_effect_measure


class ResponseLabel(NamedTuple):
    """The title is `prefix` followed by `expression`, in which a user's labels may replace column names.

    `date_prototype` has the time zone if the values are dates or durations, and is otherwise None.
    """

    prefix: str
    expression: str
    date_prototype: Days | None = None


def build_response_label(model: FittedModel, original: bool) -> ResponseLabel:
    """Return the label of the fit on the response's scale if `original`, and otherwise on the model scale."""
    response_model, scale = model.response_model, model.response_scale
    # Model kind: a transformation is written in the left side, whereas a link must be named in the prefix.
    if response_model.has_additive_errors:
        if original:
            prototype = scale.leaf.prototype
            return ResponseLabel("", scale.variable, prototype if isinstance(prototype, Days) else None)
        return ResponseLabel(
            "", model.response.name if isinstance(model.response, Name) else deparse_expression(model.response)
        )
    is_probability = response_model.support is Support.PROPORTION
    expression = get_effect_measure(model).subject if is_probability else scale.variable
    if original or response_model.link.name == "identity":
        return ResponseLabel("Probability of " if is_probability else "", expression)
    # Not "y (log scale)", which would imply ticks in the units of y.
    return ResponseLabel(f"{response_model.link.name} of {'probability of' if is_probability else 'mean'} ", expression)
