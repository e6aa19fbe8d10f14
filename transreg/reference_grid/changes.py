"""Changes in a predictor: parsing those that the user supplies, and choosing defaults."""

import math
import re
from typing import NamedTuple

import numpy as np

from transreg.columns import Days
from transreg.errors import TransregError
from transreg.models.model import FittedModel
from transreg.reference_grid.functional_form import FunctionalForm
from transreg.reference_grid.grid import as_scalar, parse_value
from transreg.reference_grid.groups import CellValue, list_grouping_expressions
from transreg.reference_grid.predictor_summaries import (
    PredictorSummary,
    get_grouped_predictors,
    get_predictor_groups,
    summarise_predictors,
)
from transreg.reference_grid.value_formatting import format_days, format_decimal, format_group_label
from transreg.transforms.text import parse_number

_RELATIVE_CHANGE_PATTERN = re.compile(r"\s*(?:(?P<percent>[^%]+)%|[x*\xd7](?P<times>.+))\s*")
_DEFAULT_RELATIVE_STEP = 0.1  # an increase of 10%
_MIN_STEPS_PER_IQR = 2.5  # so that a default step stays well inside the interquartile range
# (minimum interquartile range, step) in days: a year, a month or a week, each at most about half the range
_CALENDAR_STEPS_DAYS = ((730, 365.0), (60, 30.0), (25, 7.0))


class PredictorChange(NamedTuple):
    """A change between two `endpoints`, or from any x to x * `multiplier` + `increment`. Tables show `label`."""

    label: str
    endpoints: tuple[CellValue, CellValue] | None = None
    endpoint_labels: tuple[str, str] = ("", "")
    multiplier: float = 1.0
    increment: float = 0.0


def parse_change(model: FittedModel, name: str, argument: object) -> PredictorChange:
    """Parse `argument`, an amount, percentage, multiple or (from, to) pair, as a change in the predictor `name`."""
    prototype = model.design.inputs[name]
    if (
        isinstance(argument, tuple | list | np.ndarray)
        and np.ndim(np.array(argument, object)) == 1
        and len(argument) == 2
    ):
        return build_endpoint_change(model, name, *(parse_value(model, name, value) for value in argument))
    if column := get_grouped_predictors(model).get(name):
        pair = tuple(format_group_label(prototype, column, value) for value in column.values[:2])
        raise TransregError(f"the model reads {name} as groups, so its change must be a pair such as {pair}.")
    value = as_scalar(argument)
    if isinstance(value, str) and (match := _RELATIVE_CHANGE_PATTERN.fullmatch(value)):
        is_percentage = match["percent"] is not None
        factor = 1 + parse_number(match["percent"]) / 100 if is_percentage else parse_number(match["times"])
        if isinstance(prototype, Days) and prototype.dated:
            raise TransregError(f"{name} is a date, which has no percentages. Give days, or a pair of dates.")
        if 0 < factor < math.inf and factor != 1:
            return (
                _build_percentage_change(factor)
                if is_percentage
                else PredictorChange(f"x{format_decimal(factor)}", multiplier=factor)
            )
    amount = parse_number(value) if isinstance(value, str) else value
    if isinstance(amount, float) and math.isfinite(amount) and amount:
        return build_additive_change(model, name, amount)
    raise TransregError(
        f'{argument!r:.60} is not a change in {name}. Write an amount such as 5, a percentage such as "+10%", '
        'a positive multiple such as "x2", or a pair (from, to).'
    )


def build_endpoint_change(model: FittedModel, name: str, start: CellValue, end: CellValue) -> PredictorChange:
    first, second = (
        format_group_label(model.design.inputs[name], get_grouped_predictors(model).get(name), value)
        for value in (start, end)
    )
    return PredictorChange(f"{first} to {second}", (start, end), (first, second))


def build_additive_change(model: FittedModel, name: str, amount: float) -> PredictorChange:
    size = (format_days if isinstance(model.design.inputs[name], Days) else format_decimal)(abs(amount))
    return PredictorChange(f"{'+' if amount > 0 else '-'}{size}", increment=amount)


def list_reference_changes(model: FittedModel, column: PredictorSummary) -> list[PredictorChange]:
    """Return a change to each group from the reference level of the treatment contrast, or else the first group."""
    exprs, reference_index = list_grouping_expressions(model.design, column.name), 0
    for variable in model.design.variables:
        contrast = variable.contrast if exprs and variable.expr is exprs[0] else None
        if contrast and contrast.family in ("contr.treatment", "contr.SAS"):
            level = variable.levels[contrast.base - 1 if contrast.family == "contr.treatment" else -1]
            reference_index = column.labels.index(level) if level in column.labels else 0
    other_values = column.values[:reference_index] + column.values[reference_index + 1 :]
    return [build_endpoint_change(model, column.name, column.values[reference_index], value) for value in other_values]


def list_default_changes(model: FittedModel, name: str, form: FunctionalForm) -> list[PredictorChange]:
    """Return the default changes in the predictor `name`, or none if it is constant.

    Groups are compared with the reference. A linear effect gets a round step, a logarithmic or ratio effect at most
    +10%, and any other effect the interquartile range.
    """
    if groups := get_predictor_groups(model, name):
        return list_reference_changes(model, groups)
    column = summarise_predictors(model)[name]
    low, lower_quartile, _, upper_quartile, high = column.quartiles
    if low == high:
        return []
    if form.coupled and low > 0 and not form.is_logarithmic:  # a large step in x would move x/z outside its range
        return [_build_percentage_change(1 + _DEFAULT_RELATIVE_STEP)]
    if form.is_linear:
        return [
            build_additive_change(model, name, _choose_round_step(column, isinstance(model.design.inputs[name], Days)))
        ]
    if form.is_logarithmic:
        return [_build_percentage_change(1 + min(_DEFAULT_RELATIVE_STEP, 10 ** math.floor(math.log10(high / low - 1))))]
    return [
        build_endpoint_change(
            model, name, *((lower_quartile, upper_quartile) if lower_quartile < upper_quartile else (low, high))
        )
    ]


def _build_percentage_change(factor: float) -> PredictorChange:
    return PredictorChange(f"{'+' if factor > 1 else '-'}{format_decimal(abs(100 * factor - 100))}%", multiplier=factor)


def _choose_round_step(column: PredictorSummary, in_days: bool) -> float:
    """Return a power of ten that suits the interquartile range of `column`, or a calendar period if `in_days`."""
    low, lower_quartile, _, upper_quartile, high = column.quartiles
    width = upper_quartile - lower_quartile or (high - low) / 2
    for min_width, step in _CALENDAR_STEPS_DAYS:
        if in_days and width >= min_width:
            return step
    if width >= 1 or all(value % 1 == 0 for value in column.quartiles):
        return float(10 ** max(math.floor(math.log10(width / _MIN_STEPS_PER_IQR)), 0))
    return float(10 ** math.floor(math.log10(width)))
