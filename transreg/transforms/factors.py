"""Factors: learning, reordering and crossing their levels."""

import math
import re
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from transreg.columns import (
    EXACT_INTEGER_LIMIT,
    Codes,
    Contrast,
    Days,
    Factor,
    Matrix,
    Text,
    Value,
    get_remainders,
    is_missing,
    recode_labels,
    to_items,
)
from transreg.errors import DataError, TransregError, format_list, suggest_name
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.printing.collation import compute_collation_key, is_formatted_number
from transreg.transforms.arguments import (
    Argument,
    describe_expression,
    parse_boolean_argument,
    parse_integer_argument,
    parse_string_argument,
    parse_vector_argument,
    require_column,
    require_numeric_column,
)
from transreg.transforms.contrasts import as_contrast, build_matrix_contrast, build_scored_contrast
from transreg.transforms.conversions import format_quoted_values, is_text_column
from transreg.transforms.expression import Expr, Scalar, Transform, as_items, as_label, as_numbers, bind_transform
from transreg.transforms.registry import register
from transreg.transforms.text import (
    as_text,
    factorize_numbers,
    get_label_formatter,
    list_used_labels,
    match_numeric_label,
    parse_number,
)

MAX_LEVELS = 100_000  # of a factor with dense columns; more indicates a user error, so fail early
MAX_SPARSE_LEVELS = 10_000_000  # of a factor without dense columns, such as an absorbed one
_MAX_LABEL_CHARACTERS = 100_000_000  # over all levels of an interaction loaded from a file
LEVEL_LIMIT = ContextVar("LEVEL_LIMIT", default=MAX_LEVELS)  # the limit for the design being learned
_UNSEEN_CODE = -2
# Matches str() of a date, datetime, time or timedelta.
_DATETIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?|(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?")

Level = str | None  # None is the level of missing values


@dataclass(frozen=True)
class DistinctValuesStatistic:
    """The set of labels or numbers in the column `name`, with None for missing. Raises above `max_count` values."""

    name: str
    max_count: int = field(default_factory=LEVEL_LIMIT.get)

    def summarise(self, value: Value) -> frozenset[Any]:
        distinct: list[Any] = (
            list_used_labels(value) if isinstance(value, Text | Factor) else self._list_distinct_numbers(value)
        )
        return self.merge(frozenset(distinct), frozenset([None] if is_missing(value).any() else []))

    def _list_distinct_numbers(self, value: Value) -> list[float]:
        distinct = factorize_numbers(as_numbers(value))[1]
        if get_remainders(distinct) is None:
            for x in distinct[(np.abs(distinct) >= EXACT_INTEGER_LIMIT) & (np.abs(distinct) < 2.0**64)].tolist():
                if float(f"{x:.15g}") != x:
                    raise DataError(
                        f"{self.name} has values such as {x:.0f} in floating point, which may have merged different "
                        'identifiers. Read them as integers (dtype="Int64") or as text, and do no arithmetic on them.'
                    )
        return to_items(distinct)

    def merge(self, first: frozenset[Any], second: frozenset[Any]) -> frozenset[Any]:
        if len(union := first | second) > self.max_count:
            raise DataError(
                f"{self.name} has more than {self.max_count:,} distinct values, too many for a factor. "
                "If it is an identifier, leave it out of the formula. If it holds numbers, convert it first."
            )
        return union


@dataclass(frozen=True)
class Categorise(Transform):
    """Maps `values[i]` to the level `labels[codes[i]]`, or to missing if that code is -1."""

    saved_as = "factor"

    name: str
    values: tuple[str, ...]
    codes: tuple[int, ...]
    labels: tuple[str, ...]
    ordered: bool = False
    strict: bool = True  # a value outside `values` raises an error instead of being missing
    missing_code: int = -1  # the code of a missing value

    @cached_property
    def code_by_value(self) -> dict[str, int]:
        return dict(zip(self.values, self.codes, strict=True))

    def apply(self, x: Value) -> Factor:
        text, default_code = as_text(x), _UNSEEN_CODE if self.strict else -1
        code_by_value = self.code_by_value
        table = [
            code_by_value[x]
            if x in code_by_value
            else code_by_value.get(match_numeric_label(x, code_by_value), default_code)
            for x in text.labels
        ]
        codes: Codes = np.array([*table, self.missing_code], np.intp).take(text.codes)
        if _UNSEEN_CODE in table and (unseen := codes == _UNSEEN_CODE).any():
            raise DataError(
                f'{self.name} has the value "{text.labels[text.codes[unseen.argmax()]]}", which the model has not '
                f"seen. The known values are {format_list(self.values)}."
            )
        return Factor(codes, self.labels, self.ordered)

    def has_valid_state(self, *prototypes: Value) -> bool:
        has_valid_codes = all(-1 <= code < len(self.labels) for code in (self.missing_code, *self.codes))
        return has_valid_codes and len(self.values) == len(self.codes) and not isinstance(prototypes[0], Matrix)


@dataclass(frozen=True)
class Interaction(Transform):
    saved_as = "interaction"

    levels: tuple[tuple[str, ...], ...]
    separator: str
    lexical: bool  # the last factor varies fastest, instead of the first

    @cached_property
    def labels(self) -> tuple[str, ...]:
        labels, separator = self.levels[0], self.separator
        for next_levels in self.levels[1:]:
            if self.lexical:
                labels = tuple(a + separator + b for a in labels for b in next_levels)
            else:
                labels = tuple(a + separator + b for b in next_levels for a in labels)
        return labels

    def apply(self, *factors: Factor) -> Factor:
        pairs = list(zip(factors, self.levels, strict=True))
        codes = np.zeros(len(factors[0].codes), np.intp)
        for factor, levels in pairs if self.lexical else pairs[::-1]:
            factor_codes = recode_labels(factor, levels)
            codes = np.where((codes < 0) | (factor_codes < 0), -1, codes * len(levels) + factor_codes)
        return Factor(codes, self.labels)

    def has_valid_state(self, *prototypes: Value) -> bool:
        count = math.prod(map(len, self.levels))
        max_label_length = sum(max(map(len, levels)) + len(self.separator) for levels in self.levels)
        return count <= MAX_SPARSE_LEVELS and count * max_label_length <= _MAX_LABEL_CHARACTERS


@dataclass(frozen=True)
class WithContrast(Transform):
    saved_as = "contrast"

    contrast: Contrast

    def apply(self, x: Factor) -> Factor:
        return replace(x, contrast=self.contrast)


def learn_implicit_factor(expr: Expr, from_objects: bool = False) -> PassGenerator[Expr]:
    """Return the text expression `expr` as a factor.

    Raises a `DataError` if most of its values look like numbers or, when `from_objects` indicates that Python objects
    were converted to text, if all of them look like dates.
    """
    name = describe_expression(expr)
    levels = [level for level in (yield from _learn_levels(expr)) if level is not None]
    quoted_name = name if name.replace(".", "_").isidentifier() else f"`{name}`"
    if is_text_column(expr) and from_objects and levels and all(map(_DATETIME_PATTERN.fullmatch, levels)):
        raise DataError(
            f"{name} is text such as {format_quoted_values(levels[:1])}, which is what Dask makes of date objects. "
            f"Convert it with "
            f"pd.to_datetime or as.Date({quoted_name}), or write factor({quoted_name}) if they are categories."
        )
    if is_text_column(expr) and 2 * sum(map(is_formatted_number, levels)) > len(levels):
        numeric = [level for level in levels if is_formatted_number(level)]
        unparseable = sorted((level for level in levels if math.isnan(parse_number(level))), key=is_formatted_number)
        cause = f" These cannot be read as numbers: {format_quoted_values(unparseable)}." if unparseable else ""
        raise DataError(
            f"{name} is text, but most of its values look like numbers: {format_quoted_values(numeric)}.{cause} "
            f"Convert the column to numbers, or write factor({quoted_name}) if they are categories."
        )
    return _bind_categorise(expr, levels, levels)


@register("factor")
def learn_factor(
    x: Argument,
    levels: Argument = None,
    labels: Argument = None,
    exclude: Argument = math.nan,
    ordered: Argument = None,
) -> PassGenerator[Expr]:
    expr = _require_single_column(x)
    is_ordered = (
        getattr(expr.prototype, "ordered", False) if ordered is None else parse_boolean_argument("ordered", ordered)
    )
    values = (yield from _learn_levels(expr)) if levels is None else _parse_levels(levels, expr)
    if len(set(values)) < len(values):
        raise TransregError("the levels must all be different.")
    present = {value for value in values if value is not None}
    excluded = {
        None if value is None else match_numeric_label(value, present) for value in _parse_levels(exclude, expr)
    }
    retained = [value for value in values if value not in excluded]
    names = (
        ["NA" if value is None else value for value in retained]
        if labels is None
        else _parse_labels(labels, len(retained))
    )
    excluded_values = [value for value in values if value in excluded and value is not None]
    return _bind_categorise(expr, retained, names, is_ordered, strict=levels is None, dropped=excluded_values)


@register("ordered")
def learn_ordered_factor(
    x: Argument, levels: Argument = None, labels: Argument = None, exclude: Argument = math.nan
) -> Any:
    return learn_factor(x, levels, labels, exclude, ordered=True)


@register("as.factor")
def as_factor(x: Argument) -> PassGenerator[Expr]:
    return x if isinstance(x, Expr) and isinstance(x.prototype, Factor) else (yield from learn_factor(x))


@register("as.ordered")
def as_ordered(x: Argument) -> PassGenerator[Expr]:
    if isinstance(x, Expr) and getattr(x.prototype, "ordered", False):
        return x
    return (yield from learn_factor(x, ordered=True))


@register("droplevels")
def drop_unused_levels(x: Argument) -> PassGenerator[Expr]:
    return learn_factor(x)


@register("addNA")
def add_missing_level(x: Argument) -> PassGenerator[Expr]:
    expr = yield from as_factor(x)
    levels = [*_get_levels(expr), *(level for level in (yield from _learn_levels(expr)) if level is None)]
    names = ["NA" if level is None else level for level in levels]
    return _bind_categorise(expr, levels, names, getattr(expr.prototype, "ordered", False))


@register("relevel")
def set_reference_level(x: Argument, ref: Argument) -> PassGenerator[Expr]:
    expr = yield from as_factor(x)
    if getattr(expr.prototype, "ordered", False):
        raise TransregError("an ordered factor has no reference level. Use factor(x, ordered = FALSE) first.")
    levels = list(_get_levels(expr))
    levels.insert(0, levels.pop(_parse_level_index("ref", ref, levels) - 1))
    return _bind_categorise(expr, levels, levels)


@register("interaction")
def learn_interaction(
    x: Argument, *more: Argument, drop: Argument = False, sep: Argument = ".", lex_order: Argument = False
) -> PassGenerator[Expr]:
    factors = yield from run_concurrently(as_factor(argument) for argument in (x, *more))
    levels = tuple(map(_get_levels, factors))
    if (count := math.prod(map(len, levels))) > LEVEL_LIMIT.get():
        raise TransregError(f"this would make {count:,} levels, and the limit is {LEVEL_LIMIT.get():,}.")
    transform = Interaction(levels, parse_string_argument("sep", sep), parse_boolean_argument("lex.order", lex_order))
    if len(set(transform.labels)) < count:
        raise TransregError('different combinations would have the same name. Choose another sep, such as sep = ":".')
    expr = bind_transform(transform, *factors)
    return (yield from learn_factor(expr)) if parse_boolean_argument("drop", drop) else expr


@register("C")
def with_contrast(
    object_: Argument, contr: Argument = None, how_many: Argument = None, base: Argument = None, scores: Argument = None
) -> PassGenerator[Expr]:
    expr = yield from as_factor(object_)
    levels = _get_levels(expr)
    if contr is None:
        contr = "contr.poly" if getattr(expr.prototype, "ordered", False) else "contr.treatment"
    contrast = (
        as_contrast(contr)
        if isinstance(contr, str | Contrast)
        else build_matrix_contrast(parse_vector_argument("the contrast", contr))
    )
    for name, value, family in (("base", base, "contr.treatment"), ("scores", scores, "contr.poly")):
        if value is not None and contrast.family != family:
            raise TransregError(f"{name} applies only to {family}.")
    if base is not None:
        contrast = replace(contrast, base=_parse_level_index("base", base, levels))
    if scores is not None:
        contrast = build_scored_contrast(scores, len(levels))
    if how_many is not None:
        contrast = replace(contrast, how_many=parse_integer_argument("how.many", how_many, 1, MAX_LEVELS))
    if contrast.family == "matrix" and len(contrast.matrix) != len(levels):
        raise TransregError(f"the contrast needs a row for each of the {len(levels)} levels: {format_list(levels)}.")
    return bind_transform(WithContrast(contrast), expr)


def _require_single_column(x: Argument) -> Expr:
    return require_numeric_column(x) if isinstance(require_column(x).prototype, Matrix) else require_column(x)


def _get_levels(expr: Expr) -> tuple[str, ...]:
    return as_text(expr.prototype).labels


def _learn_levels(expr: Expr) -> PassGenerator[list[Level]]:
    """Return the values that occur in `expr`, in the sort order of its type, followed by None if any is missing."""
    distinct = yield from measure(DistinctValuesStatistic(describe_expression(expr)), expr)
    present = distinct - {None}
    levels: list[Level]
    if isinstance(expr.prototype, Factor):
        levels = [label for label in expr.prototype.labels if label in present]
    elif isinstance(expr.prototype, Text):
        levels = [*sorted(present, key=compute_collation_key)]
    else:
        levels = [*dict.fromkeys(map(get_label_formatter(expr.prototype), sorted(present)))]
    return [*levels, None] if None in distinct else levels


def _parse_levels(argument: Argument, expr: Expr) -> list[Level]:
    """Return the constants in `argument` as the labels that they would have in the column `expr`."""
    items = () if argument is None else as_items(argument)
    format_number = get_label_formatter(expr.prototype) if isinstance(expr.prototype, Days) else as_label

    def format_level(item: Scalar) -> Level:
        if isinstance(item, str):
            return item
        return format_number(item) if item == item else None

    return [format_level(item) for item in items]


def _parse_labels(labels: Argument, count: int) -> list[str]:
    names = [as_label(item) if item == item else "NA" for item in as_items(labels)]
    if len(names) not in (1, count):
        raise TransregError(f"there are {len(names)} labels for {count} levels.")
    return names if len(names) == count else [f"{names[0]}{k}" for k in range(1, count + 1)]


def _bind_categorise(
    x: Expr,
    values: Sequence[Level],
    names: Sequence[str],
    ordered: bool = False,
    strict: bool = True,
    dropped: Sequence[str] = (),
) -> Expr:
    """Return `x` as a factor that maps `values` to `names` and `dropped` to missing. Equal names share a level."""
    code_by_name = {name: code for code, name in enumerate(dict.fromkeys(names))}
    codes = {value: code_by_name[name] for value, name in zip(values, names, strict=True)}
    code_by_value = {value: code for value, code in codes.items() if value is not None} | dict.fromkeys(dropped, -1)
    state = tuple(code_by_value), tuple(code_by_value.values()), tuple(code_by_name)
    return bind_transform(Categorise(describe_expression(x), *state, ordered, strict, codes.get(None, -1)), x)


def _parse_level_index(name: str, level: Argument, levels: Sequence[str]) -> int:
    """Return the one-based index in `levels` of `level`, which is a label or an index."""
    if not isinstance(level, str):
        return parse_integer_argument(f"{name} is a level in quotes or a position, which", level, 1, len(levels))
    if (level := match_numeric_label(level, levels)) not in levels:
        raise TransregError(
            f'"{level}" is not a level.{suggest_name(level, levels)} The levels are {format_list(levels)}.'
        )
    return levels.index(level) + 1
