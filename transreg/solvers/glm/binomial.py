"""Conversion of each form of binomial response to a proportion of successes, weighted by the number of trials."""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from transreg.columns import Factor, Floats, Matrix, Text
from transreg.errors import DataError, format_list
from transreg.linalg.group_sums import sum_by_code
from transreg.matrix.design import Design, Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.sources import Source
from transreg.transforms.expression import (
    Constant,
    Expr,
    as_numbers,
    bind_transform,
    evaluate_expression,
    get_input_columns,
)
from transreg.transforms.matrices import MatrixColumn, split_columns
from transreg.transforms.operators import Arithmetic, Comparison
from transreg.transforms.rowwise import Rowwise

_MIN_TRIALS = 1e-300  # replaces a zero denominator, so that a row without trials has proportion 0


def as_proportion(design: Design, source: Source) -> Design:
    """Return `design` with a two-level or cbind(successes, failures) response rewritten as a proportion."""
    response = design.response
    assert response is not None
    if isinstance(response.expr.prototype, Matrix) and len(response.expr.prototype.labels) == 2:
        successes, failures = split_columns(response.expr)
        trials = bind_transform(Arithmetic(("+",)), successes, failures)
        proportion = bind_transform(Arithmetic(("/",)), successes, bind_transform(Rowwise("pmax"), trials, _MIN_TRIALS))
        weights = Variable(f"the trials of {response.label}", trials)
        if design.weights is not None:
            weights = Variable(design.weights.label, bind_transform(Arithmetic(("*",)), design.weights.expr, trials))
        return replace(design, response=Variable(response.label, proportion), weights=weights)
    if isinstance(prototype := response.expr.prototype, Factor):
        levels = (
            prototype.labels if len(prototype.labels) == 2 else _find_fitted_levels(design, source, prototype.labels)
        )
        if len(levels) != 2:
            raise DataError(
                f"a binomial response has two categories, but {response.label} has {len(levels)}: "
                f"{format_list(levels)}. "
                f"Say which is the success, as in I({response.label} == '{levels[-1] if levels else 'yes'}')."
            )
        return replace(
            design, response=Variable(response.label, bind_transform(Comparison("=="), response.expr, levels[1]))
        )
    return design


def get_success_level(design: Design) -> str | None:
    """Return the level that `as_proportion` coded as success, or None if the response was not categorical."""
    assert design.response is not None
    match design.response.expr:
        case Expr(Comparison("=="), (Expr(prototype=Factor() | Text()), Expr(Constant(str(level))))):
            return None if "==" in design.response.label else level
    return None


def build_trials_evaluator(design: Design) -> Callable[[ModelFrame], Floats] | None:
    """Return a function that gives each row's trials, or None unless the response was cbind(successes, failures)."""
    assert design.response is not None
    match design.response.expr:
        case Expr(Arithmetic(("/",)), (Expr(MatrixColumn()), Expr(Rowwise("pmax"), (trials, _)))):
            return lambda frame: as_numbers(
                evaluate_expression(trials, {name: frame.get_column(name) for name in get_input_columns(trials)})
            )
    return None


def _find_fitted_levels(design: Design, source: Source, levels: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of the response's `levels` that occur in the fitted rows, from one pass."""

    def count_levels(frame: ModelFrame) -> Floats:
        assert frame.response is not None
        return sum_by_code(frame.response.astype(np.intp), None, len(levels))

    return tuple(
        level
        for level, row_count in zip(levels, FittingData(design, source).reduce(count_levels, operator.add), strict=True)
        if row_count
    )
