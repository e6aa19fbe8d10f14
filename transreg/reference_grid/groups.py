"""Grouping rows by columns, with group keys that are consistent across blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from transreg.columns import Codes, Factor, Text, Value, take_rows, to_items
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame
from transreg.printing.collation import compute_collation_key
from transreg.transforms.derivative import is_discrete
from transreg.transforms.expression import (
    ColumnReference,
    Expr,
    as_label,
    as_numbers,
    evaluate_expression,
    get_input_columns,
)
from transreg.transforms.text import factorize_numbers

CellValue = float | str | None  # a value of a data column: a number, a label, or missing
_Level = tuple[float, tuple[str, ...], str]  # numeric sort key, collation key, label


@dataclass(frozen=True, order=True)
class Group:
    """A group's level in each grouping expression, and one representative `value` of the column."""

    levels: tuple[_Level, ...]
    value: CellValue = field(compare=False)

    @property
    def label(self) -> str:
        return self.levels[0][2]


GroupKey = tuple[Group, ...]


class Grouping(NamedTuple):
    """Values of the column `name` share a group if they agree in all of `exprs`. With none, each value is a group."""

    name: str
    exprs: tuple[Expr, ...]

    def split_column(self, column: Value) -> tuple[Codes, list[Group]]:
        """Return each row's group index, and the groups. A group's value is its minimum."""
        cell_values: list[CellValue]
        if isinstance(column, Text | Factor):
            present = np.bincount(column.codes + 1, minlength=1) > 0
            codes: Codes = (np.cumsum(present) - 1).take(column.codes + 1)
            used = np.flatnonzero(present) - 1
            distinct: Value = replace(column, codes=used)
            cell_values = [column.labels[code] if code >= 0 else None for code in used.tolist()]
        else:
            numbers = as_numbers(column)
            codes = _combine_codes(
                [_factorize_value(evaluated) for evaluated in self._evaluate_expressions(column)], len(numbers)
            )
            minima = np.full(codes.max(initial=-1) + 1, np.nan)
            np.fmin.at(minima, codes, numbers)
            representative_rows, rows = np.zeros(len(minima), np.intp), np.flatnonzero(~(numbers > minima.take(codes)))
            representative_rows[codes[rows]] = rows  # take the original value, since a float cannot hold a 64-bit id
            distinct = take_rows(column, representative_rows)
            cell_values = [value if value == value else None for value in to_items(as_numbers(distinct))]
        values_by_key: dict[tuple[_Level, ...], list[CellValue]] = {}
        keys = list(zip(*map(_list_levels, self._evaluate_expressions(distinct)), strict=True))
        for key, cell_value in zip(keys, cell_values, strict=True):
            values_by_key.setdefault(key, []).append(cell_value)
        if len(values_by_key) < len(keys):
            positions = {key: position for position, key in enumerate(values_by_key)}
            codes = np.array([positions[key] for key in keys], np.intp).take(codes)
        return codes, [Group(key, find_minimum(values)) for key, values in values_by_key.items()]

    def _evaluate_expressions(self, column: Value) -> list[Value]:
        return [evaluate_expression(expr, {self.name: column}) for expr in self.exprs] or [column]


def build_grouping(design: Design, name: str) -> Grouping:
    """Return the grouping that the formula applies to the column `name`, or else one group per value."""
    return Grouping(name, list_grouping_expressions(design, name))


def list_grouping_expressions(design: Design, name: str) -> tuple[Expr, ...]:
    """Return the outermost discrete expressions of the column `name`, or none if it is also used as a number."""

    def iter_uses(expr: Expr) -> Iterator[Expr | None]:
        if is_discrete(expr.prototype) and list(get_input_columns(expr)) == [name]:
            yield expr
        elif expr.transform == ColumnReference(name):
            yield None
        else:
            for argument in expr.arguments:
                yield from iter_uses(argument)

    uses = [use for variable in (*design.variables, *design.offsets) for use in iter_uses(variable.expr)]
    return () if None in uses else tuple(use for use in uses if use is not None)


def group_rows(frame: ModelFrame, groupings: Sequence[Grouping]) -> tuple[Codes, list[GroupKey]]:
    """Return the index of each positive-weight row among the combinations of groups, and those combinations."""
    row_count = frame.size if frame.weights is None else int(np.count_nonzero(frame.weights > 0))
    splits = [grouper.split_column(get_weighted_rows(grouper.name, frame)) for grouper in groupings]
    codes = _combine_codes([group_codes for group_codes, _ in splits], row_count)
    representative_rows = np.zeros(codes.max(initial=-1) + 1, np.intp)
    representative_rows[codes] = np.arange(row_count)
    return codes, [
        tuple(groups[group_codes[row]] for group_codes, groups in splits) for row in representative_rows.tolist()
    ]


def merge_by_key[T](
    first: Mapping[GroupKey, T], second: Mapping[GroupKey, T], merge: Callable[[T, T], T]
) -> dict[GroupKey, T]:
    return {**first, **{key: merge(first[key], value) if key in first else value for key, value in second.items()}}


def get_weighted_rows(name: str, frame: ModelFrame) -> Value:
    """Return the column `name`, restricted to the rows with positive weight."""
    return frame.get_column(name) if frame.weights is None else take_rows(frame.get_column(name), frame.weights > 0)


def find_minimum(values: Sequence[CellValue]) -> CellValue:
    return min((value for value in values if value is not None), default=None)


def _combine_codes(codings: Sequence[Codes], row_count: int) -> Codes:
    """Return consecutive codes from 0 for the combinations of `codings`, each of which is also consecutive."""
    codes: Codes = codings[0] if codings else np.zeros(row_count, np.intp)
    for coding in codings[1:]:
        codes = pd.factorize(codes * (coding.max(initial=0) + 1) + coding)[0]
    return codes


def _factorize_value(value: Value) -> Codes:
    return pd.factorize(value.codes if hasattr(value, "codes") else factorize_numbers(as_numbers(value))[0])[0]


def _list_levels(value: Value) -> list[_Level]:
    missing = (np.inf, (), "NA")
    if isinstance(value, Text):
        return [
            (0, compute_collation_key(value.labels[k]), value.labels[k]) if k >= 0 else missing for k in value.codes
        ]
    if isinstance(value, Factor):
        return [(k, (), value.labels[k]) if k >= 0 else missing for k in value.codes.tolist()]
    items = to_items(as_numbers(value))
    return [(x, (), as_label(bool(x) if is_discrete(value) else x)) if x == x else missing for x in items]
