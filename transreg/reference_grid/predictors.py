"""Lookup of a model's numeric predictors among its terms."""

import numpy as np

from transreg.columns import Days
from transreg.errors import FormulaError, TransregError, format_list, suggest_name
from transreg.formula import format_label, parse_expression
from transreg.formula.ast import Name
from transreg.matrix.design import Design
from transreg.transforms.expression import get_input_columns


def get_single_column_terms(design: Design) -> dict[str, int]:
    """Return the variable index of each term that is a single numeric column, keyed by label."""
    blocks = (
        block
        for block in design.non_intercept_blocks
        if block.is_numeric and len(block.variables) == len(block.names) == 1
    )
    return {block.label: block.variables[0] for block in blocks}


def find_term(design: Design, name: object, verb: str) -> str:
    """Return the label of the single-column numeric term that `name` denotes. `verb` is named in errors."""
    if not isinstance(name, str):
        raise TransregError(f'{verb} needs the name of a predictor, such as "x", not {name!r:.60}.')
    terms = get_single_column_terms(design)
    for spelling in _list_spellings(name):
        if spelling in terms:
            return spelling
    matches = [
        variable for variable in design.variables if name == variable.label or name in get_input_columns(variable.expr)
    ]
    if not matches:
        hint = suggest_name(name, terms) or " Add it to the formula first."
        raise TransregError(f"{name} is not a predictor of the model.{hint}")
    if all(variable.is_factor for variable in matches):
        raise TransregError(f"{verb} needs a numeric predictor, and {matches[0].label} is a factor.")
    term_labels = [variable.label for variable in matches if variable.label in terms]
    advice = f'Name the term, as in "{term_labels[0]}", or refit' if term_labels else "Refit"
    containing_terms = [
        block.label
        for block in design.non_intercept_blocks
        if any(design.variables[i] in matches for i in block.variables)
    ]
    raise TransregError(
        f"{verb} needs a term of one numeric column, and the model has {name} only within "
        f"{format_list(containing_terms)}. {advice} with {name} as a term of its own."
    )


def _list_spellings(name: str) -> list[str]:
    try:
        return [format_label(Name(name)), format_label(parse_expression(name))]
    except FormulaError:
        return [format_label(Name(name))]


def get_numeric_variables(design: Design) -> dict[str, list[int]]:
    """Map each numeric column that is never used as a factor to the indices of the variables of it alone."""
    indices_by_column: dict[str, list[int]] = {}
    for index, variable in enumerate(design.variables):
        if len(inputs := get_input_columns(variable.expr)) == 1:
            ((name, prototype),) = inputs.items()
            if isinstance(prototype, np.ndarray | Days):
                indices_by_column.setdefault(name, []).append(index)
    return {
        name: indices
        for name, indices in indices_by_column.items()
        if not any(design.variables[index].is_factor for index in indices)
    }
