"""Redaction of what a saved model does not need: unfitted levels, row names, directories and unused constants."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from transreg.columns import Contrast, Factor, Text, Value, recode_labels
from transreg.errors import TransregError
from transreg.estimators.glm.model import GeneralisedModel
from transreg.estimators.linear.power_error import PowerError
from transreg.formula import parse_expression, parse_formula
from transreg.formula.ast import list_variable_names
from transreg.matrix.design import Design, RandomFactor, Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel
from transreg.models.row_results import ResidualSummary
from transreg.reference_grid.predictor_summaries import PredictorSummaries
from transreg.saving.expressions import is_built_in, write_steps
from transreg.transforms.arguments import build_numbered_labels
from transreg.transforms.conversions import AsNumeric
from transreg.transforms.environment import convert_to_constant
from transreg.transforms.expression import ColumnReference, ConstantValue, Expr
from transreg.transforms.factors import Categorise, Interaction, WithContrast

_MAX_CONSTANT_LENGTH = 32  # a longer vector is more likely to be data than knots or levels
# A text column with at most this many saved values, each in at least this many rows, is a category and not an id.
_MAX_ANONYMOUS_VALUE_COUNT = 32
_MIN_ANONYMOUS_ROW_COUNT = 5


class _FactorUse(Enum):
    """What a transform reads from a factor, where that is not a known set of levels."""

    LABELS = auto()  # only each row's label, which text has too
    POSITIONS = auto()  # each level's index among all the levels


_LevelRequirement = frozenset[str] | _FactorUse


def drop_unfitted_levels(design: Design) -> Design:
    """Return `design` without the levels that no fitted row has, except where a level's position is used.

    Levels are learned before rows are dropped. The result is only for writing: the transforms and the prototypes of
    the data columns are redacted, but the prototypes of intermediate results are not.
    """
    if design.coding_version == 1:  # its file listed every level, and learning them again would give other labels
        return design
    design, requirements = _redact_design(design)
    prototypes = {name: _redact_prototype(value, requirements[name]) for name, value in design.inputs.items()}
    return map_expressions(design, lambda variable: replace_prototypes(variable.expr, prototypes))


def get_redactable_columns(design: Design) -> list[str]:
    """Return the names of the categorical columns that may have been saved without some of their levels."""
    _, requirements = _redact_design(design)
    return [
        name
        for name, prototype in design.inputs.items()
        if isinstance(prototype, Factor) and _FactorUse.POSITIONS not in requirements[name]
    ]


def map_expressions(design: Design, build_expr: Callable[[Variable], Expr]) -> Design:
    """Return `design` with `build_expr(variable)` as the expression of every variable, whatever its role."""

    def map_variable(variable: Variable) -> Variable:
        return replace(variable, expr=build_expr(variable))

    def map_optional(variable: Variable | None) -> Variable | None:
        return None if variable is None else map_variable(variable)

    def map_random(factor: RandomFactor) -> RandomFactor:
        blocks = tuple(map_expressions(block, build_expr) for block in factor.blocks)
        return replace(factor, variables=tuple(map(map_variable, factor.variables)), blocks=blocks)

    return replace(
        design,
        random=tuple(map(map_random, design.random)),
        variables=tuple(map(map_variable, design.variables)),
        offsets=tuple(map(map_variable, design.offsets)),
        required=tuple(map(map_variable, design.required)),
        response=map_optional(design.response),
        weights=map_optional(design.weights),
        subset=map_optional(design.subset),
        absorbed=tuple(
            replace(factor, variables=tuple(map(map_variable, factor.variables))) for factor in design.absorbed
        ),
    )


def replace_prototypes(expr: Expr, prototypes: Mapping[str, Value]) -> Expr:
    """Return `expr` reading each data column named in `prototypes` as that prototype's type."""
    if isinstance(expr.transform, ColumnReference):
        return Expr(expr.transform, expr.arguments, prototypes.get(expr.transform.name, expr.prototype))
    arguments = tuple(replace_prototypes(argument, prototypes) for argument in expr.arguments)
    return Expr(expr.transform, arguments, expr.prototype)


def drop_empty_absorbed_levels(model: FittedModel) -> FittedModel:
    """Return the same fit as `model`, without the absorbed levels that none of its rows has."""
    if not isinstance(model, RFactorModel):  # Model kind: only an R factor has absorbed levels.
        return model
    design, absorbed = model.design, model.r_factor.absorbed
    if absorbed is None or model.fitting_data is None or absorbed.weights.all():
        return model
    level_counts = [len(factor.grouping) for factor in design.absorbed]

    def count_rows(frame: ModelFrame) -> Any:
        counts = (np.bincount(codes, minlength=size) for codes, size in zip(frame.groups, level_counts, strict=True))
        return np.concatenate([[1], *counts])  # the first entry is the average over all levels

    is_occupied: Any = model.get_fitting_data().reduce(count_rows, np.add) > 0
    factors = tuple(
        replace(factor, grouping=factor.grouping.select_levels(is_occupied[level_slice]))
        for factor, level_slice in zip(design.absorbed, design.level_slices, strict=True)
    )
    design = replace(design, absorbed=factors)
    absorbed = absorbed._replace(
        means=absorbed.means[:, is_occupied],
        weights=absorbed.weights[is_occupied],
        null=absorbed.null[is_occupied],
        average=None if absorbed.average is None else absorbed.average[:, is_occupied],
    )
    redacted = model.with_fields(
        basis=replace(model.basis, design=design),
        r_factor=replace(model.r_factor, absorbed=absorbed),
        fitting_data=FittingData(design, model.get_fitting_data().source),
    )
    redacted.summaries.pop(PowerError, None)  # it has a value for each level
    # Model kind: only a glm has directions of separation, with an entry for each level.
    if isinstance(redacted, GeneralisedModel) and (separation := redacted.irls_result.separation):
        directions = separation.directions[:, np.append(np.ones(len(design.names), bool), is_occupied)]
        return redacted.with_fields(
            irls_result=redacted.irls_result._replace(separation=separation._replace(directions=directions))
        )
    return redacted


def strip_directories(data_name: str) -> str:
    """Return `data_name` with each quoted path, as in "reports/2024.csv" or c("a/x.csv"), cut to its last part."""
    return re.sub(r'"([^"]*)"', lambda path: '"{}"'.format(re.split(r"[/\\]", path[1].rstrip("/\\"))[-1]), data_name)


def select_small_constants(model: FittedModel) -> dict[str, ConstantValue]:
    """Return the constants that a refit needs from `env`, except vectors that may be data. Predictions need none."""
    spec, formula = model.spec, parse_formula(model.spec.formula)
    arguments = (spec.weights, spec.subset, spec.offset, *spec.required)
    nodes = (formula.left, formula.right, *(parse_expression(text) for text in arguments if text is not None))
    column_names = set(model.design.inputs)  # a column shadows an entry of env
    if model.fitting_data is not None:
        column_names.update(model.fitting_data.source.names)
    constants = {}
    for name in dict.fromkeys(name for node in nodes if node is not None for name in list_variable_names(node)):
        if name not in spec.env or name in column_names:
            continue
        try:
            constant = convert_to_constant(name, spec.env[name])
        except TransregError:  # a name that the formula only removes
            continue
        items = constant.matrix if isinstance(constant, Contrast) else constant
        if not isinstance(items, tuple) or model.counts.total != len(items) <= _MAX_CONSTANT_LENGTH:
            constants[name] = constant
    return constants


def redact_row_names(residuals: ResidualSummary, row_count: int) -> ResidualSummary:
    """Return `residuals` labelled 1, 2, ... unless their labels are already row numbers up to `row_count`."""
    if residuals.labels is None or all(label.isdecimal() and int(label) <= row_count for label in residuals.labels):
        return residuals
    return ResidualSummary(residuals.values, build_numbered_labels(len(residuals.values)))


def has_anonymous_predictors(model: FittedModel) -> bool:
    """Return whether the stored predictor summaries of `model`, which has its rows, identify no row.

    They represent each group of a text column by one of its values: for `id != "test"`, that is somebody's id. Such a
    value is harmless if the saved design has it anyway, or if it is one of a few values that many rows share.
    """
    predictors: PredictorSummaries = model.summaries[PredictorSummaries]
    text_columns = [column for column in predictors.columns if isinstance(model.design.inputs[column.name], Text)]
    if not text_columns:
        return True
    design = drop_unfitted_levels(model.design.prediction_design)
    saved_texts = {
        None,
        *(text for variable in design.row_variables for text in _iter_strings(write_steps(variable.expr))),
    }
    for factor in design.absorbed:
        saved_texts.update(label for levels in factor.grouping.levels for label in levels.labels)
    exposed = [
        (column.name, str(value)) for column in text_columns for value in column.values if value not in saved_texts
    ]
    if not 0 < len(exposed) <= _MAX_ANONYMOUS_VALUE_COUNT:
        return not exposed

    def count_rows(frame: ModelFrame) -> Any:
        columns: dict[str, Any] = {name: frame.get_column(name) for name, _ in exposed}
        return np.array([np.count_nonzero(recode_labels(columns[name], (value,)) == 0) for name, value in exposed])

    return bool(model.get_fitting_data().reduce(count_rows, np.add).min() >= _MIN_ANONYMOUS_ROW_COUNT)


def _redact_design(design: Design) -> tuple[Design, dict[str, list[_LevelRequirement]]]:
    """Return `design` with redacted transforms, and what each use of a data column requires of its levels."""
    requirements: dict[str, list[_LevelRequirement]] = {}

    def redact_variable(variable: Variable) -> Expr:
        return _redact_expr(variable.expr, frozenset(variable.levels) or _FactorUse.LABELS, requirements)

    return map_expressions(design, redact_variable), requirements


def _redact_expr(expr: Expr, requirement: _LevelRequirement, by_column: dict[str, list[_LevelRequirement]]) -> Expr:
    """Return `expr` with only the levels in `requirement`, appending each data column's requirement to `by_column`."""
    transform = expr.transform
    if requirement is _FactorUse.LABELS and _is_identity_factor(expr):
        return _redact_expr(expr.arguments[0], requirement, by_column)
    uses_positions = isinstance(transform, AsNumeric | Interaction) or not is_built_in(type(transform))
    argument_requirements: list[_LevelRequirement] = [
        _FactorUse.POSITIONS if uses_positions or _is_ordered(argument.prototype) else _FactorUse.LABELS
        for argument in expr.arguments
    ]
    if isinstance(transform, ColumnReference):
        by_column.setdefault(transform.name, []).append(requirement)
    elif isinstance(transform, WithContrast):
        argument_requirements = [requirement]
    elif isinstance(transform, Categorise) and isinstance(requirement, frozenset):
        transform = factor = _restrict_factor(transform, requirement)
        argument_requirements = [frozenset(factor.values) if factor.strict else _FactorUse.LABELS]
    elif isinstance(transform, Interaction) and isinstance(requirement, frozenset):
        transform = interaction = _restrict_interaction(transform, requirement)
        argument_requirements = [*map(frozenset, interaction.levels)]
    pairs = zip(expr.arguments, argument_requirements, strict=True)
    return Expr(transform, tuple(_redact_expr(*pair, by_column) for pair in pairs), expr.prototype)


def _restrict_factor(transform: Categorise, required_labels: frozenset[str]) -> Categorise:
    labels = tuple(label for label in transform.labels if label in required_labels)
    code_by_label = {label: code for code, label in enumerate(labels)}
    new_codes = {code: code_by_label[label] for code, label in enumerate(transform.labels) if label in code_by_label}
    new_codes[-1] = -1  # the code of a missing value
    codes = {value: new_codes[code] for value, code in transform.code_by_value.items() if code in new_codes}
    missing_code = new_codes.get(transform.missing_code, -1)
    return replace(
        transform, values=tuple(codes), codes=tuple(codes.values()), labels=labels, missing_code=missing_code
    )


def _restrict_interaction(transform: Interaction, required_labels: frozenset[str]) -> Interaction:
    cells = [cell for cell, label in enumerate(transform.labels) if label in required_labels]
    level_indices = np.unravel_index(cells, [*map(len, transform.levels)], "C" if transform.lexical else "F")
    levels = tuple(
        tuple(labels[index] for index in np.unique(indices))
        for labels, indices in zip(transform.levels, level_indices, strict=True)
    )
    return replace(transform, levels=levels)


def _is_ordered(prototype: Value) -> bool:
    return isinstance(prototype, Factor) and prototype.ordered


def _is_identity_factor(expr: Expr) -> bool:
    """Return whether `expr` converts text or a factor to a factor without changing any row's label."""
    transform = expr.transform
    if isinstance(transform, WithContrast):
        return True
    if not isinstance(transform, Categorise) or not isinstance(expr.arguments[0].prototype, Text | Factor):
        return False
    has_identity_codes = transform.codes == tuple(range(len(transform.codes)))
    return transform.strict and transform.values == transform.labels and has_identity_codes


def _redact_prototype(prototype: Value, requirements: list[_LevelRequirement]) -> Value:
    if not isinstance(prototype, Factor) or _FactorUse.POSITIONS in requirements:
        return prototype
    required_labels = frozenset().union(*(labels for labels in requirements if isinstance(labels, frozenset)))
    if not required_labels:
        return Text(prototype.codes, ())
    return replace(prototype, labels=tuple(label for label in prototype.labels if label in required_labels))


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield every string in the JSON value `value`, other than keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
