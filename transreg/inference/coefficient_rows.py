"""The rows of `modelsummary`: coefficients and averaged effects, labelled, matched across models and selected."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.effects.contrasts import Estimates
from transreg.errors import TransregError, format_list, suggest_name
from transreg.matrix.design import Design, Variable
from transreg.printing.labels import Labels, apply_labels
from transreg.transforms.expression import get_input_columns
from transreg.transforms.indicators import LevelIndicators
from transreg.transforms.poly import OrthogonalPoly, PolyProducts, RawPoly
from transreg.transforms.splines import Spline

Selection = str | re.Pattern[str] | Sequence[str | re.Pattern[str]] | None

_AS_FACTOR = re.compile(r"(as\.factor|factor|ordered|relevel|C)\(")
_POWER = re.compile(r"I\((.+)\^\d+\)")
_POLYNOMIAL_CONTRAST = ".L"  # the first suffix of an ordered factor


class Coefficient(NamedTuple):
    """One table row. `key` ignores the order within an interaction, and so matches across models.

    With `is_basis`, it multiplies one function of a spline or polynomial, and means nothing alone.
    """

    key: tuple[tuple[str, str], ...]
    name: str
    term: str
    columns: frozenset[str]
    label: str
    coding: tuple[object, ...]
    is_basis: bool = False


def iter_coefficients(design: Design, labels: Labels) -> Iterator[Coefficient]:
    """Yield the row of each column of `design`."""
    basis_labels = _find_basis_labels(design)
    for part in design.term_blocks:
        variables = [design.variables[index] for index in part.variables]
        columns = frozenset(name for variable in variables for name in get_input_columns(variable.expr))
        suffixes = [
            variable.build_coding(full=coding is not None and len(coding) == len(variable.levels))[1]
            for variable, coding in zip(variables, part.codings, strict=True)
        ]
        factors = sorted(zip(variables, part.codings, strict=True), key=lambda pair: pair[0].label)
        codings = tuple(_get_coding_key(variable, coding) for variable, coding in factors if coding is not None)
        codings += tuple(
            tuple(_list_references(variable))
            for variable in variables
            if isinstance(variable.expr.transform, LevelIndicators)
        )
        is_basis = any(variable.label in basis_labels for variable in variables)
        for name, reversed_suffixes in zip(part.names, product(*reversed(suffixes)), strict=True):
            components = list(zip(variables, reversed(reversed_suffixes), strict=True))
            component_label = " \N{MULTIPLICATION SIGN} ".join(
                _format_component(variable, suffix, labels) for variable, suffix in components
            )
            label = labels.get(name, component_label if labels and components else name)
            key = tuple(sorted((_get_variable_key(variable), suffix) for variable, suffix in components))
            yield Coefficient(key, name, part.label, columns, label, codings, is_basis)


def iter_effect_rows(table: Estimates, coefficients: Sequence[Coefficient], labels: Labels) -> Iterator[Coefficient]:
    """Yield the row of each estimate in `table`: that of one of `coefficients` for the same change, or a new one."""
    by_change = {}
    for coefficient in coefficients:
        if len(coefficient.key) == len(coefficient.columns) == 1 and not coefficient.is_basis:
            ((variable, level),), (column,) = coefficient.key, coefficient.columns
            match coefficient.coding:
                case ([str(reference)],):
                    by_change[f"{column}: {reference} to {level}"] = coefficient
                case () if variable.strip("`") == column:
                    by_change[f"{column}: +1"] = by_change[f"{column}: 0 to 1"] = coefficient
    names, texts = (
        [", ".join(filter(None, row)) for row in table.format_keys(item).to_numpy()] for item in ({}, labels)
    )
    for name, text, term in zip(names, texts, table.frame.get("variable", names), strict=True):
        row = Coefficient(((term, name),), name, term, frozenset([term]), labels.get(name, text), ())
        yield by_change.get(name, row)


def _find_basis_labels(design: Design) -> set[str]:
    """Return the labels of the splines, polynomials and polynomial contrasts, and of x and I(x^2) if both occur."""
    basis_labels, all_labels = set(), {variable.label for variable in design.variables}
    for variable in design.variables:
        suffixes = variable.get_column_suffixes(full=False)
        is_basis = isinstance(variable.expr.transform, Spline | RawPoly | OrthogonalPoly | PolyProducts)
        if is_basis or _POLYNOMIAL_CONTRAST in suffixes[:1]:
            basis_labels.add(variable.label)
        elif (power := _POWER.fullmatch(variable.label)) and power[1] in all_labels:
            basis_labels |= {variable.label, power[1]}
    return basis_labels


def _get_variable_key(variable: Variable) -> str:
    """Return the label of `variable`. That of `i()` omits the options, since the suffixes identify its columns."""
    transform = variable.expr.transform
    return f"i({', '.join(transform.names)})" if isinstance(transform, LevelIndicators) else variable.label


def _list_references(variable: Variable) -> list[str]:
    """Return the levels that the call of `i()` in `variable` omits."""
    transform = variable.expr.transform
    assert isinstance(transform, LevelIndicators)
    factors = zip(variable.expr.arguments, transform.levels, strict=False)
    return [
        level
        for factor, retained in factors
        for level in getattr(factor.prototype, "labels", ())
        if level not in retained
    ]


def _get_coding_key(factor: Variable, matrix: Floats) -> object:
    """Return the reference levels for treatment contrasts, and otherwise all levels and the whole matrix."""
    references = np.flatnonzero(~matrix.any(axis=0))
    if np.count_nonzero(matrix) == len(matrix):
        return [factor.levels[k] for k in references]
    return factor.levels, matrix.tobytes()


def _format_component(variable: Variable, suffix: str, labels: Labels) -> str:
    """Return a label such as "drive: front", for the column drvfront or factor(drv)front."""
    if (column_name := variable.column_prefix + suffix) in labels:
        return labels[column_name]
    if isinstance(transform := variable.expr.transform, LevelIndicators):
        cell = next(islice(product(*transform.levels), transform.labels.index(suffix), None))
        names = [apply_labels(name, labels) for name in transform.names]
        levels = (f"{name}: {level}" for name, level in zip(names, cell, strict=False))
        return " \N{MULTIPLICATION SIGN} ".join((*levels, *names[len(cell) :]))
    name, columns = apply_labels(variable.label, labels), list(get_input_columns(variable.expr))
    if variable.label not in labels and len(columns) == 1 and _is_factor_conversion(variable.label, columns[0]):
        name = labels.get(columns[0], columns[0])
    return f"{name}{': ' if variable.is_factor else ' '}{suffix}" if suffix else name


def _is_factor_conversion(label: str, column: str) -> bool:
    match = _AS_FACTOR.match(label)
    return match is not None and label[match.end() :].replace("`", "").startswith((f"{column})", f"{column},"))


def merge_coefficients(coefficients_by_model: Sequence[Sequence[Coefficient]]) -> list[Coefficient]:
    """Return the distinct coefficients in order of first appearance, grouped by term, with the intercept first."""
    first_by_key: dict[Any, Coefficient] = {}
    term_order: dict[Any, int] = {(): 0}
    for coefficient in (coefficient for coefficients in coefficients_by_model for coefficient in coefficients):
        first_by_key.setdefault(coefficient.key, coefficient)
        term_order.setdefault(_get_term_key(coefficient), len(term_order))
    return sorted(first_by_key.values(), key=lambda coefficient: term_order[_get_term_key(coefficient)])


def _get_term_key(coefficient: Coefficient) -> tuple[str, ...]:
    return tuple(variable for variable, _ in coefficient.key)


def select_coefficients(argument: str, selection: Selection, coefficients: Sequence[Coefficient]) -> list[Coefficient]:
    """Return the matches in order. A string names a coefficient, or else a term, or else a variable."""
    selected: dict[Any, Coefficient] = {}
    for pattern in as_list(selection):
        if isinstance(pattern, re.Pattern):
            matches = [coefficient for coefficient in coefficients if pattern.search(coefficient.name)]
        elif isinstance(pattern, str):
            matches = (
                [coefficient for coefficient in coefficients if pattern == coefficient.name]
                or [
                    coefficient
                    for coefficient in coefficients
                    if sorted(pattern.split(":")) == sorted(coefficient.term.split(":"))
                ]
                or [coefficient for coefficient in coefficients if pattern.strip("`") in coefficient.columns]
            )
        else:
            raise TransregError(f"{argument} must name coefficients, terms or variables, not be {pattern!r:.60}.")
        if not matches:
            terms = list(dict.fromkeys(coefficient.term for coefficient in coefficients))
            suggestion = suggest_name(str(pattern), [*terms, *(coefficient.name for coefficient in coefficients)])
            raise TransregError(
                f"{argument} has {pattern}, which is in none of the models.{suggestion} "
                f"The terms are {format_list(terms)}. For a pattern, use re.compile."
            )
        selected |= {coefficient.key: coefficient for coefficient in matches}
    return list(selected.values())


def list_hidden_terms(
    coefficients: Sequence[Coefficient], displayed: Sequence[Coefficient], labels: Labels
) -> list[str]:
    """Return the labels of the model's terms that have no row, for the table's notes."""
    visible = set(map(_get_term_key, displayed))
    return list(
        dict.fromkeys(
            apply_labels(coefficient.term, labels)
            for coefficient in coefficients
            if coefficient.key and _get_term_key(coefficient) not in visible
        )
    )


def as_list(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str) or not np.iterable(value) else list(value)
