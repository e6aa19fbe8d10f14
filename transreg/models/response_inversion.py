"""Analysis of a model's left side as a monotone function of one variable, so that results can be back-transformed."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Logical, Matrix, Text
from transreg.errors import TransregError, format_list
from transreg.formula import deparse_expression
from transreg.formula.ast import Call, list_variable_names, walk_tree
from transreg.matrix.design import Variable
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.models.scale import ResponseScale, build_observed_evaluator
from transreg.transforms.aggregates import ColumnRangeStatistic
from transreg.transforms.conversions import AsNumeric
from transreg.transforms.derivative import is_discrete
from transreg.transforms.expression import ColumnReference, Expr, get_input_columns
from transreg.transforms.inverse import decompose_expression, tabulate_monotone_function
from transreg.transforms.monotone import Affine, Interval, Monotone, PowerLaw
from transreg.transforms.rowwise import InvertibleFunction

SCALES = ("model", "original")

_LOG_FUNCTIONS = ("log", "logb", "log2", "log10", "log1p", "boxcox")


class NotInvertibleError(TransregError):
    """The left side is not a monotone function of one variable."""


class ResponseRange(NamedTuple):
    """The range of the response variable in the fitted rows."""

    minimum: float
    maximum: float


class LogResponse(NamedTuple):
    """A logarithmic left side: a difference d in it multiplies the quantity `label` by `base ** d`."""

    base: float
    label: str


def get_response_scale(model: FittedModel) -> ResponseScale:
    """Return the scale of the left side. Raises `NotInvertibleError` unless it is monotone in one variable."""
    return model.get_or_build("scale", lambda: _derive_scale(model))


def get_identity_scale(model: FittedModel) -> ResponseScale:
    """Return the identity scale that treats the whole left side as the variable."""
    response = _get_response_variable(model)
    return ResponseScale(
        response.label, response.label, Expr(ColumnReference(response.label), (), np.empty(0)), response.expr
    )


def get_scale_or_identity(model: FittedModel) -> ResponseScale:
    """Return the scale of the left side if it is invertible, and otherwise the identity scale."""
    try:
        return get_response_scale(model)
    except NotInvertibleError:
        return get_identity_scale(model)


@np.errstate(all="ignore")
def find_log_response(model: FittedModel) -> LogResponse | None:
    """Return the base and argument if the left side is affine in a logarithm, or else None. No rows are read."""
    leaf, steps = decompose_expression(_get_response_variable(model).expr)
    multiplier = 1.0
    while steps and isinstance(last := steps[-1], Affine):
        multiplier, steps = multiplier * last.slope, steps[:-1]
    if not steps or steps[-1] not in (InvertibleFunction("log"), InvertibleFunction("log1p")):
        return None
    *inner, log = steps
    exponents = [_get_ratio_exponent(step) for step in inner]
    if log == InvertibleFunction("log") and isinstance(leaf.transform, ColumnReference) and all(exponents):
        return LogResponse(float(np.exp(1 / (multiplier * math.prod(exponents)))), leaf.transform.name)
    return LogResponse(
        float(np.exp(1 / multiplier)),
        _format_log_argument(model) + (" + 1" if log == InvertibleFunction("log1p") else ""),
    )


def _get_ratio_exponent(step: Monotone | Expr) -> float:
    """Return the power to which `step` raises a ratio of positive values, or 0 if it does not preserve ratios."""
    if isinstance(step, Affine):
        return float(step.slope > 0 and not step.intercept)
    return step.exponent if isinstance(step, PowerLaw) and step.exponent % 2 else 0.0


def _format_log_argument(model: FittedModel) -> str:
    """Return the text inside the outermost logarithm of a column. An aggregate may contain other logarithms."""
    response, columns = model.design.terms.response, get_input_columns(_get_response_variable(model).expr)
    assert response is not None
    calls = (
        node
        for node in walk_tree(response)
        if isinstance(node, Call) and node.function.split(".")[-1] in _LOG_FUNCTIONS
    )
    arguments = (
        argument for call in calls for argument in call.arguments if columns.keys() & set(list_variable_names(argument))
    )
    return next(map(deparse_expression, arguments), f"exp({deparse_expression(response)})")


def _get_response_variable(model: FittedModel) -> Variable:
    assert model.design.response is not None
    return model.design.response


@np.errstate(all="ignore")
def _derive_scale(model: FittedModel) -> ResponseScale:
    """Return the scale of the left side, choosing for each non-monotone step the branch that contains the data."""
    response = _get_response_variable(model)
    columns = get_input_columns(response.expr)

    def build_error(reason: str) -> NotInvertibleError:
        return NotInvertibleError(
            f"the left side, {response.label}, cannot be undone: {reason}. Work on the model's scale, or make a column "
            f"of "
            "the quantity that you want to predict and transform that."
        )

    if len(columns) != 1:
        raise build_error(f"it uses more than one variable ({format_list(list(columns))})")
    ((name, example),) = columns.items()
    leaf, steps = decompose_expression(response.expr)
    expr = response.expr
    if isinstance(leaf.transform, AsNumeric) and isinstance(leaf.arguments[0].prototype, Text):
        expr = _substitute_numeric_column(expr, leaf, name)
    elif isinstance(example, Matrix) or (is_discrete(example) and (steps or not isinstance(example, Logical))):
        raise build_error(f"{name} is not a column of numbers")
    elif not isinstance(leaf.transform, ColumnReference):
        leaf, steps = Expr(ColumnReference(name), (), example), (leaf, *steps)
    if isinstance(example, Logical):
        expr = Expr(ColumnReference(name), (), np.empty(0))

    solved: list[Monotone] = []
    images, ends, increasing = [], np.array([-math.inf, math.inf]), True
    for step in steps:
        if isinstance(step, Expr) or (isinstance(step, PowerLaw) and step.side and step.exponent % 1 == 0):
            observed = ResponseScale(name, name, leaf, leaf, tuple(solved)).apply_forward(
                np.array(get_response_range(model, leaf))
            )
            branch = _select_monotone_branch(step, (float(observed.min()), float(observed.max())))
            if branch is None:
                low, high = (f"{end:.6g}" for end in get_response_range(model, leaf))
                raise build_error(f"it does not rise or fall steadily as {name} goes from {low} to {high}")
            step = branch
        ends = step.forward(ends.clip(*step.domain))
        increasing ^= bool(ends[0] > ends[1])
        ends = np.sort(ends)
        solved.append(step)
        images.append((float(ends[0]), float(ends[1])))
    return ResponseScale(name, response.label, expr, leaf, tuple(solved), tuple(images), increasing)


def _select_monotone_branch(step: PowerLaw | Expr, observed_range: Interval) -> Monotone | None:
    """Return the monotone branch of `step` that contains `observed_range`, or None if there is none."""
    if isinstance(step, Expr):
        return tabulate_monotone_function(step, observed_range)
    return step if observed_range[0] >= 0 else replace(step, side=-1) if observed_range[1] <= 0 else None


def _substitute_numeric_column(expr: Expr, leaf: Expr, name: str) -> Expr:
    """Return `expr` with `leaf`, a conversion from text, replaced by the numeric column `name`."""
    if expr is leaf:
        return Expr(ColumnReference(name), (), leaf.prototype)
    return replace(
        expr, arguments=tuple(_substitute_numeric_column(argument, leaf, name) for argument in expr.arguments)
    )


def get_response_range(model: FittedModel, leaf: Expr) -> ResponseRange:
    """Return the range of `leaf` over the fitted rows with positive weight."""
    observed, extremes = build_observed_evaluator(leaf), ColumnRangeStatistic()

    def summarise_frame(frame: ModelFrame) -> Interval:
        return extremes.summarise(observed(frame) if frame.weights is None else observed(frame)[frame.weights > 0])

    return model.get_or_compute_summary(
        ResponseRange, lambda: ResponseRange(*model.get_data_columns().reduce(summarise_frame, extremes.merge))
    )
