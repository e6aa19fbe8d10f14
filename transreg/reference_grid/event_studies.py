"""Terms of `i()` that have one estimate for each level, and the conditions under which those are an event study."""

from typing import NamedTuple

import numpy as np

from transreg.columns import Days, Factor, Floats
from transreg.matrix.design import Design, TermBlock
from transreg.models.model import FittedModel
from transreg.reference_grid.grid import as_column
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import get_predictor_groups, is_absorbed, list_term_columns
from transreg.transforms.expression import Expr, evaluate_expression, get_input_columns
from transreg.transforms.indicators import LevelIndicators
from transreg.transforms.text import parse_number


class IndicatorTerm(NamedTuple):
    """A term i(factor) or i(factor, multiplier). `names` has the text of those arguments.

    `levels` are all the levels of the expression `factor`, and `estimated_levels` those with a column in `block`.
    A multiplier that is a two-level factor can give a level two columns. `signs` combines each level's columns into the
    contrast of the multiplier's second level with its first.
    """

    block: TermBlock
    factor: Expr
    names: tuple[str, ...]
    levels: tuple[str, ...]
    estimated_levels: tuple[str, ...]
    signs: tuple[int, ...] = (1,)

    @property
    def numeric_levels(self) -> Floats | None:
        """The value of each of `levels`, or None unless all are numbers."""
        values = np.array([parse_number(level) for level in self.levels])
        return values if np.isfinite(values).all() else None

    @property
    def reference(self) -> str | None:
        """The omitted level nearest to the estimated ones. In ref = c(-1, -1000), the other marks untreated units."""
        positions = np.arange(len(self.levels)) if (values := self.numeric_levels) is None else values
        is_estimated = np.isin(self.levels, self.estimated_levels)
        distances = np.where(is_estimated, np.inf, np.abs(positions - np.median(positions[is_estimated])))
        return None if is_estimated.all() else self.levels[int(distances.argmin())]


class EventStudy(NamedTuple):
    """A `term` whose coefficients are differences in differences against its reference level of the column `period`.

    `treatment` is the multiplier's column, or None. With `is_relative`, the periods are not those of the time effects.
    """

    term: IndicatorTerm
    period: str
    treatment: str | None
    is_relative: bool

    @property
    def columns(self) -> tuple[str, ...]:
        """The data columns of the term. The effect is reported under the last."""
        return (self.period,) if self.treatment is None else (self.period, self.treatment)


def list_indicator_terms(design: Design) -> list[IndicatorTerm]:
    """Return the terms that consist of one call of `i()`, whose multiplier, if any, is a number or has two levels."""
    terms = []
    for block in design.non_intercept_blocks:
        expr = design.variables[block.variables[0]].expr
        if len(block.variables) == 1 and isinstance(call := expr.transform, LevelIndicators):
            factor, last = expr.arguments[0], expr.arguments[len(call.levels) - 1]
            assert isinstance(factor.prototype, Factor) and isinstance(last.prototype, Factor)
            term = IndicatorTerm(block, factor, call.names, factor.prototype.labels, call.levels[0])
            if len(call.levels) == 1:
                terms.append(term)
            elif len(groups := last.prototype.labels) == 2:
                signs = tuple(1 if level == groups[1] else -1 for level in call.levels[1])
                terms.append(term._replace(names=(call.names[0], f"{call.names[1]} = {groups[1]}"), signs=signs))
    return terms


def find_event_study(model: FittedModel, name: str) -> EventStudy | None:
    """Return the event study that has the column `name` as its period or its treatment, or None."""
    studies = (_match_event_study(model, term) for term in list_indicator_terms(model.design))
    return next((study for study in studies if study and name in study.columns), None)


def list_period_values(model: FittedModel, study: EventStudy) -> dict[str, CellValue]:
    """Return a value of the column `study.period` for each level of the term that has fitted rows, in level order."""
    term, groups = study.term, get_predictor_groups(model, study.period)
    if groups is None:  # the column is also used as a number, as in a trend for each unit
        is_plain = term.numeric_levels is not None and not term.factor.arguments[0].arguments
        return {level: parse_number(level) for level in term.levels if is_plain}
    column = as_column(study.period, model.design.inputs[study.period], groups.values, len(groups.values))
    factor = evaluate_expression(term.factor, {study.period: column})
    assert isinstance(factor, Factor)
    value_by_code = dict(zip(factor.codes.tolist(), groups.values, strict=True))
    return {level: value_by_code[code] for code, level in enumerate(factor.labels) if code in value_by_code}


def _match_event_study(model: FittedModel, term: IndicatorTerm) -> EventStudy | None:
    """Return the event study if the levels are ordered, one is omitted, and the model has group and time effects."""
    design, term_columns = model.design, list_term_columns(model.design)
    arguments = [list(get_input_columns(expr)) for expr in design.variables[term.block.variables[0]].expr.arguments]
    if term.reference is None or any(len(columns) != 1 for columns in arguments):
        return None
    period, treatment = arguments[0][0], arguments[1][0] if len(arguments) > 1 else None
    if term.numeric_levels is None and not isinstance(design.inputs[period], Days | Factor):
        return None
    if treatment is None:  # time since treatment, as in i(years_treated, ref = -1) | unit + year
        is_event_study = len(design.absorbed) > 1 and parse_number(term.reference) < 0
        return EventStudy(term, period, None, True) if is_event_study else None
    has_period_effects = is_absorbed(design, period) or frozenset([period]) in term_columns
    if frozenset([treatment]) in term_columns:  # with a continuous multiplier, these are slopes by period
        has_group_effects = get_predictor_groups(model, treatment) is not None
    else:
        has_group_effects = len(design.absorbed) > is_absorbed(design, period)
    if has_group_effects and (has_period_effects or len(design.absorbed) > 1):
        return EventStudy(term, period, treatment, not has_period_effects)
    return None
