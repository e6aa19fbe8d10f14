"""The functional form of a predictor's effect on the model scale: linear, logarithmic, or moderated by others."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Factor, Floats
from transreg.errors import DataError
from transreg.matrix.design import Design, Variable
from transreg.models.model import FittedModel
from transreg.reference_grid.grid import as_columns, get_grid_design, uses_column
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import PredictorSummary, list_predictor_names, summarise_predictors
from transreg.transforms.derivative import is_discrete
from transreg.transforms.expression import Expr, as_numbers, evaluate_expression, get_input_columns

# Fractions of a range, from the golden-ratio sequence: an even grid could alias with a periodic term.
_PROBE_FRACTIONS = np.append(np.sort(np.arange(31) * 0.6180339887498949 % 1), 1)
_MAX_PROBES = 200  # values per column, which bounds the size of the probe grid
_MAX_MODERATOR_VALUES = 6  # moderator values that are still readable in one table or plot
_CHANGE_TOLERANCE, _VALUE_TOLERANCE = 1e-9, 1e-14  # rounding error, relative to a change and to a value


class FunctionalForm(NamedTuple):
    """Whether the terms are linear in a predictor, or in its log.

    `moderators` are the other columns that its effect depends on. Those in `coupled` share an expression with it,
    as in x/z.
    """

    is_linear: bool
    is_logarithmic: bool
    moderators: tuple[str, ...]
    coupled: tuple[str, ...] = ()


def get_functional_form(model: FittedModel, name: str) -> FunctionalForm:
    return model.get_or_build(("form", name), lambda: _infer_form(model, name))


def _infer_form(model: FittedModel, name: str) -> FunctionalForm:
    design = get_grid_design(model)
    terms = [[design.variables[index] for index in block.variables] for block in design.term_blocks]
    forms = {
        variable: _probe_variable(model, variable, name)
        for variable in design.row_variables
        if uses_column(variable, name)
    }
    moderators = {column for form in forms.values() for column in form.moderators}
    appears_once = True
    for term in terms:
        if matches := [variable for variable in term if variable in forms]:
            appears_once &= len(matches) == 1
            moderators.update(
                column for variable in term if [variable] != matches for column in get_input_columns(variable.expr)
            )
    return FunctionalForm(
        appears_once and all(form.is_linear for form in forms.values()),
        appears_once and all(form.is_logarithmic for form in forms.values()),
        tuple(column for column in list_predictor_names(design) if column in moderators and column != name),
        tuple(
            column
            for variable, form in forms.items()
            if _is_numeric_vector(variable)
            for column in form.moderators
            if summarise_predictors(model)[column].quartiles
        ),
    )


def list_moderator_settings(
    model: FittedModel, form: FunctionalForm, fixed_names: Collection[str], max_count: int = _MAX_MODERATOR_VALUES
) -> list[dict[str, CellValue]]:
    """Return the values at which to report an effect: one moderator's groups if few, or else its quartiles."""
    candidates = [summarise_predictors(model)[name] for name in form.moderators if name not in fixed_names]
    for column in sorted(candidates, key=lambda column: not column.values):
        values = column.values or tuple(dict.fromkeys(column.quartiles[1:4]))
        if len(values) == 1:  # the interquartile range is zero, as with a rare treatment
            values = tuple(dict.fromkeys(column.quartiles)) or values
        if 0 < len(values) <= min(max_count, _MAX_MODERATOR_VALUES):
            return [{column.name: value} for value in values]
    return [{}]


@np.errstate(all="ignore")
def _probe_variable(model: FittedModel, variable: Variable, name: str) -> FunctionalForm:
    """Infer the form of `variable` over the range of `name`, at several values of its other columns."""
    summaries = summarise_predictors(model)
    column, others = summaries[name], tuple(other for other in get_input_columns(variable.expr) if other != name)
    if variable.is_factor or (not column.quartiles and not others):
        return FunctionalForm(False, False, others)
    if not variable.expr.arguments:
        return FunctionalForm(True, False, ())
    if _has_discrete_part(variable.expr, name) and column.quartiles:
        return FunctionalForm(False, False, others)
    low, high = (column.quartiles[0], column.quartiles[-1]) if column.quartiles else (0.0, 0.0)
    grid = low + (high - low) * _PROBE_FRACTIONS
    points = list(grid if column.quartiles else _get_observed_values(column)[:_MAX_PROBES])
    count = min(2 * max((len(_get_observed_values(summaries[other])) for other in others), default=0), _MAX_PROBES) or 1
    columns = {name: points * count}
    for position, other in enumerate(others):  # the first half pairs equal ranks, and the second half shifts them
        observed = _get_observed_values(summaries[other])
        selected = (observed[(k + position if 2 * k >= count else k) % len(observed)] for k in range(count))
        columns[other] = [value for value in selected for _ in points]
    try:
        inputs, _ = as_columns(replace(get_grid_design(model), variables=(variable,), offsets=()), columns)
        values = as_numbers(evaluate_expression(variable.expr, inputs)).reshape(-1, count, len(points))
    except DataError:  # a combination of levels that the data does not have
        return FunctionalForm(False, False, others)
    values = values[:, np.isfinite(values).all(axis=(0, 2))]
    if not values.size:
        return FunctionalForm(False, False, others)
    changes = values - values[..., :1]
    tolerance = _CHANGE_TOLERANCE * np.abs(changes).max(axis=(1, 2), keepdims=True) + _VALUE_TOLERANCE * np.abs(values)

    def is_proportional(line: Floats) -> bool:
        return bool(high > low and (np.abs(changes - changes[..., -1:] * (line / line[-1])) <= tolerance).all())

    is_additive = values.shape[1] > 1 and bool((np.abs(changes - changes[:, :1]) <= tolerance).all())
    return FunctionalForm(
        is_proportional(grid - low), low > 0 and is_proportional(np.log(grid / low)), () if is_additive else others
    )


def is_factor_input(design: Design, name: str) -> bool:
    """Return whether a factor is made from the column `name`, and so may have no level for an unobserved value."""
    return any(
        isinstance(variable.expr.prototype, Factor) and uses_column(variable, name) for variable in design.variables
    )


def _is_numeric_vector(variable: Variable) -> bool:
    return isinstance(variable.expr.prototype, np.ndarray)


def _has_discrete_part(expr: Expr, name: str) -> bool:
    """Return whether `expr` contains a factor or condition of the column `name`, which may single out one value."""
    if is_discrete(expr.prototype):
        return name in get_input_columns(expr)
    return any(_has_discrete_part(argument, name) for argument in expr.arguments)


def _get_observed_values(column: PredictorSummary) -> Sequence[CellValue]:
    """Return values that `column` is known to take."""
    return column.values or column.quartiles or (None,)
