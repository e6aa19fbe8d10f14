"""Selection of the rows that a design can evaluate, for callers to which an unfitted level is not an error."""

from dataclasses import replace

import numpy as np

from transreg.columns import Codes, Factor, Mask, Value, is_missing, recode_labels, take_rows
from transreg.matrix.conform import UNSEEN_CODE, conform_column
from transreg.matrix.design import Design
from transreg.sources import Block
from transreg.transforms.expression import evaluate_expression, iter_subexpressions
from transreg.transforms.factors import Categorise
from transreg.transforms.smooths import Smooth
from transreg.transforms.text import as_text, match_numeric_labels


def find_rows_with_known_levels(design: Design, block: Block) -> Codes:
    """Return the indices of the rows of `block` in which every factor of `design` has a level that was fitted."""
    indices, columns = np.arange(block.size), {name: block.columns[name] for name in design.without_absorbed.inputs}

    def drop_rows(is_unseen: Mask) -> None:
        nonlocal indices, columns
        indices, columns = indices[~is_unseen], {name: take_rows(value, ~is_unseen) for name, value in columns.items()}

    for name, prototype in design.without_absorbed.inputs.items():
        if isinstance(prototype, Factor):
            drop_rows(_is_unseen(columns[name], prototype.labels))
        columns[name] = conform_column(name, columns[name], prototype)
    for variable in design.variables:
        for expr in iter_subexpressions(variable.expr):
            if isinstance(transform := expr.transform, Categorise) and transform.strict:
                lenient = replace(transform, strict=False, codes=(0,) * len(transform.codes), missing_code=0)
                drop_rows(is_missing(lenient.apply(evaluate_expression(expr.arguments[0], columns))))
        if isinstance(smooth := variable.expr.transform, Smooth) and smooth.by_levels:
            drop_rows(_is_unseen(evaluate_expression(variable.expr.arguments[-1], columns), smooth.by_levels))
        if isinstance(variable.expr.prototype, Factor):
            drop_rows(_is_unseen(evaluate_expression(variable.expr, columns), variable.levels))
    return indices


def _is_unseen(value: Value, levels: tuple[str, ...]) -> Mask:
    return recode_labels(match_numeric_labels(as_text(value), levels), levels, UNSEEN_CODE) == UNSEEN_CODE
