"""fixest's `i()`: an indicator for each level of a factor, optionally times another variable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from transreg.columns import Factor, Matrix, Text, Value, recode_labels
from transreg.errors import TransregError, format_list
from transreg.passes.scheduler import PassGenerator
from transreg.transforms.arguments import MAX_RESULT_COLUMNS, Argument, require_numeric_column
from transreg.transforms.expression import Expr, Transform, as_items, as_label, as_numbers, bind_transform
from transreg.transforms.factors import as_factor
from transreg.transforms.registry import register
from transreg.transforms.text import match_numeric_label


@dataclass(frozen=True)
class LevelIndicators(Transform):
    """A column for each combination of the retained `levels` of the factor arguments, the last varying fastest.

    Any further argument is a number that multiplies them. `names` has the text of each argument. The column labels are
    complete names, such as "period::3:treat".
    """

    saved_as = "level_indicators"

    names: tuple[str, ...]
    levels: tuple[tuple[str, ...], ...]

    @property
    def labels(self) -> tuple[str, ...]:
        parts = (
            [f"{name}::{level}" for level in levels] for name, levels in zip(self.names, self.levels, strict=False)
        )
        return tuple(":".join((*cell, *self.names[len(self.levels) :])) for cell in product(*parts))

    def apply(self, *values: Value) -> Matrix:
        factors: Sequence[Factor] = values[: len(self.levels)]  # type: ignore[assignment]
        columns = np.ones((1, len(factors[0].codes)))
        for multiplier in values[len(self.levels) :]:
            columns = columns * as_numbers(multiplier)
        for factor, levels in zip(factors, self.levels, strict=True):
            indicators = recode_labels(factor, levels) == np.arange(len(levels))[:, None]
            columns = np.where(factor.codes < 0, np.nan, columns)[:, None] * indicators
            columns = columns.reshape(len(columns) * len(levels), len(factor.codes))
        return Matrix(columns, self.labels)

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return bind_transform(self, *expr.arguments[: len(self.levels)], *slopes[len(self.levels) :])

    def has_valid_state(self, *prototypes: Value) -> bool:
        has_factors = all(isinstance(prototype, Factor) for prototype in prototypes[: len(self.levels)])
        has_valid_size = 0 < math.prod(map(len, self.levels)) <= MAX_RESULT_COLUMNS
        return has_factors and has_valid_size and 0 < len(self.levels) <= len(prototypes) == len(self.names) <= 2


@register("i")
def learn_level_indicators(
    factor_var: Argument,
    var: Argument = None,
    ref: Argument = None,
    keep: Argument = None,
    *,
    ref2: Argument = None,
    keep2: Argument = None,
) -> PassGenerator[Expr]:
    """`ref` and `keep` name the levels to omit and to retain, and `ref=TRUE` omits the first.

    With neither of them and no `var`, the first level is omitted. `ref2` and `keep2` apply to a factor `var`.
    """
    if var is not None and not isinstance(var, Expr):  # as in i(period, 5)
        var, ref, keep = None, var, ref
    if var is None and ref is None and keep is None:
        ref = True
    arguments = [(yield from as_factor(factor_var))]
    levels = [_select_levels(arguments[0], ref, keep)]
    if isinstance(var, Expr) and isinstance(var.prototype, Text | Factor):
        arguments.append((yield from as_factor(var)))
        levels.append(_select_levels(arguments[1], ref2, keep2))
    elif ref2 is not None or keep2 is not None:
        raise TransregError("ref2 and keep2 name levels of the second variable, which must be a factor.")
    elif var is not None:
        arguments.append(require_numeric_column(var))
    if (count := math.prod(map(len, levels))) > MAX_RESULT_COLUMNS:
        raise TransregError(f"this would make {count:,} columns, and the limit is {MAX_RESULT_COLUMNS:,}.")
    return bind_transform(LevelIndicators(("",) * len(arguments), tuple(levels)), *arguments)


def name_level_indicators(expr: Expr, argument_texts: Sequence[str]) -> Expr:
    """Return `expr`, a result of `learn_level_indicators`, with its columns named after `argument_texts`."""
    assert isinstance(expr.transform, LevelIndicators)
    names = tuple(argument_texts[: len(expr.arguments)])
    return bind_transform(LevelIndicators(names, expr.transform.levels), *expr.arguments)


def _select_levels(factor: Expr, ref: Argument, keep: Argument) -> tuple[str, ...]:
    assert isinstance(factor.prototype, Factor)
    levels = factor.prototype.labels
    omitted = levels[: int(ref)] if isinstance(ref, bool) else _parse_levels("ref", ref, levels)
    retained = levels if keep is None else _parse_levels("keep", keep, levels)
    if not (selected := tuple(level for level in levels if level in retained and level not in omitted)):
        raise TransregError("ref and keep leave no level to estimate.")
    return selected


def _parse_levels(name: str, argument: Argument, levels: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `levels` that `argument`, the value of the parameter `name`, lists by value."""
    if isinstance(argument, Expr):
        raise TransregError(f"{name} must list levels, as in {name} = c(1, 2).")
    items = () if argument is None else as_items(argument)
    labels = tuple(match_numeric_label(as_label(item), set(levels)) for item in items)
    if unknown := [label for label in labels if label not in levels]:
        raise TransregError(f"{name} has {unknown[0]}, which is not a level. The levels are {format_list(levels)}.")
    return labels
