"""The delta method for any smooth function of the coefficients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import pandas as pd

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.effects.contrasts import Estimates
from transreg.errors import FormulaError, TransregError, format_list, suggest_name
from transreg.formula import parse_expression
from transreg.formula.ast import Name, walk_tree
from transreg.linalg.distributions import check_level
from transreg.models.estimate import Estimate, concatenate_estimates
from transreg.models.limit_estimate import get_finite_part
from transreg.models.model import FittedModel, check_model
from transreg.passes.scheduler import run_passes
from transreg.public import public
from transreg.transforms.compile import CompileScope, compile_node
from transreg.transforms.derivative import differentiate_expression
from transreg.transforms.expression import Expr, as_numbers, evaluate_expression, get_input_columns
from transreg.transforms.names import CONSTANTS


@public
@np.errstate(all="ignore")
def delta_method(
    model: FittedModel,
    expression: str | Sequence[str] | Mapping[str, str],
    *,
    level: float = 0.95,
    vcov: object = None,
    cluster: object = None,
) -> Estimates:
    """Estimate a function of the coefficients, with its standard error. Back-quote any non-syntactic name.

    `expression` may also be a list, or a dict from labels to expressions.

    >>> from transreg import datasets, lm
    >>> m = lm("hwy ~ displ + I(displ^2)", datasets.load("mpg"))
    >>> delta_method(m, {"vertex": "-displ / (2 * `I(displ^2)`)"}).to_frame().round(2)
            estimate  std_error  conf_low  conf_high
    vertex      5.37       0.22      4.93       5.81
    """
    check_model(model)
    check_level(level)
    expressions = list(expression) if isinstance(expression, list | tuple) else [expression]
    labels, texts = (
        (list(expression), [*expression.values()]) if isinstance(expression, Mapping) else (expressions, expressions)
    )
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TransregError(f'delta_method needs an expression as text, such as "a / b", not {expression!r:.60}.')
    coefficients = model.estimate_coefficients(resolve_covariance(model, vcov, cluster))
    estimate = concatenate_estimates(
        [_estimate_expression(str(text), model.design.names, coefficients) for text in texts]
    )
    return Estimates("Delta method", pd.DataFrame(estimate.to_columns(level), index=labels), estimate, level)


def _estimate_expression(text: str, names: Sequence[str], coefficients: Estimate) -> Estimate:
    """Return the value of the expression `text` at `coefficients`, with its Jacobian by the chain rule."""
    node, spellings = parse_expression(text), [name.replace("`", "") for name in names]
    indices = {}
    for name_node in (name_node for name_node in walk_tree(node) if isinstance(name_node, Name)):
        name = name_node.name.replace("`", "")
        name = "(Intercept)" if name == "Intercept" and name not in spellings else name
        if spellings.count(name) == 1:
            indices[name_node.name] = spellings.index(name)
        elif name in spellings:
            raise FormulaError(
                "more than one coefficient has this name. Rename a column or a level.", text, name_node.span
            )
        elif name not in CONSTANTS:
            advice = f"The coefficients are {format_list(names)}. Put back-quotes around a non-syntactic name."
            raise FormulaError(
                f"there is no coefficient named {name}.{suggest_name(name, names)} {advice}", text, name_node.span
            )

    def reject_data_pass(*_: object) -> NoReturn:
        raise FormulaError("a function that learns from data cannot be used on coefficients.", text, node.span)

    scope = CompileScope(text, dict.fromkeys(indices, np.zeros(0)), tuple(indices), {})
    expr = run_passes(compile_node(node, scope), reject_data_pass, reject_data_pass)
    if not isinstance(expr, Expr) or not isinstance(expr.prototype, np.ndarray):
        raise FormulaError("this must be a number that depends on the coefficients.", text, node.span)
    used = coefficients[[indices[name] for name in get_input_columns(expr)]]
    if (finite_part := get_finite_part(used)) is not None:
        # If the infinite terms cancel, the expression has one value at every point of the null space.
        sizes = np.abs(finite_part.aliasing).max(axis=1)
        offsets = np.random.default_rng(0).uniform(0.5, 1, len(sizes)) * (sizes > 1e-6) / np.maximum(sizes, 1e-6)
        estimate = _linearise_expression(expr, used, finite_part.value + offsets @ finite_part.aliasing)
        if np.isfinite(estimate.estimate).all():
            return estimate
        used = replace(used)  # without the finite part, so that the expression sees the limits
    return _linearise_expression(expr, used, used.estimate)


def _linearise_expression(expr: Expr, used: Estimate, point: Floats) -> Estimate:
    """Return `expr` with its inputs, the coefficients `used`, at `point`. It is NaN if an infinite term remains."""
    values = dict(zip(get_input_columns(expr), point[:, None], strict=True))
    partials = [differentiate_expression(expr, name) for name in values]
    gradient = [
        0.0 if partial is None else as_numbers(evaluate_expression(partial, values)).item() for partial in partials
    ]
    linear, value = used.combine_linearly(np.array([gradient])), as_numbers(evaluate_expression(expr, values))
    if get_finite_part(used) is not None:  # a unit gradient, since a small one would pass for a cancellation
        unit = used.combine_linearly(np.array([gradient]) / np.abs(gradient).max())
        value = np.where(np.isfinite(unit.estimate), value, np.nan)
    return replace(linear, value=value)
