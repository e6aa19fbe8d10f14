"""The reference grid: synthetic rows at which the model is evaluated, and averages over them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from operator import add
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from transreg.columns import (
    Codes,
    Days,
    Factor,
    Floats,
    Logical,
    Matrix,
    Text,
    Value,
    build_missing_column,
    from_items,
    take_rows,
)
from transreg.errors import DataError, TransregError
from transreg.linalg.group_sums import build_group_indicator
from transreg.matrix.conform import conform_column
from transreg.matrix.design import Design, Variable
from transreg.matrix.known_levels import find_rows_with_known_levels
from transreg.matrix.model_frame import WARNING_SUFFIX, ModelFrame, build_model_frame
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.linear_predictor import RowEstimator
from transreg.models.model import FittedModel
from transreg.models.row_results import pad_missing_variables
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import (
    get_grouped_predictors,
    list_term_columns,
    resolve_predictor_name,
    summarise_predictors,
)
from transreg.reference_grid.value_formatting import format_predictor_value
from transreg.sources import Block
from transreg.sources.derived import take_block_rows
from transreg.transforms.environment import convert_to_constant
from transreg.transforms.expression import Scalar, as_label, get_input_columns
from transreg.transforms.text import parse_iso_date, parse_number

GridColumns = Mapping[str, Any]  # predictor name -> a cell value, or a sequence of them

_MAX_GRID_ELEMENTS = 10**8  # 800 MB of float64, mostly the Jacobian
_ROW_OVERHEAD_ELEMENTS = 50  # allowance for the keys and result columns of one grid row
_NOT_ESTIMABLE = 2.0  # any aliasing entry above 1 in magnitude marks an estimate as non-estimable


class GridMargin(NamedTuple):
    """Combinations of values of the columns `names`, each with its weight in an average."""

    names: tuple[str, ...]
    weights: Mapping[tuple[CellValue, ...], float]

    def sum_to(self, names: Collection[str]) -> GridMargin:
        """Return the margin of `names`, summed over the other columns and normalised to a total of 1."""
        indices, total = [k for k, name in enumerate(self.names) if name in names], math.fsum(self.weights.values())
        proportions: dict[tuple[CellValue, ...], float] = {}
        for values, weight in self.weights.items():
            key = tuple(values[k] for k in indices)
            proportions[key] = proportions.get(key, 0) + weight / total
        return GridMargin(tuple(self.names[k] for k in indices), proportions)


def build_margin(name: str, values: Sequence[CellValue], weights: Sequence[float] = ()) -> GridMargin:
    """Return the margin of the column `name`. The `weights` default to equal."""
    return GridMargin(
        (name,), {(value,): weight for value, weight in zip(values, weights or [1] * len(values), strict=True)}
    )


@dataclass(frozen=True, eq=False)
class ReferenceGrid:
    """Evaluates `predictor` at supplied values of some columns, with the others at `fixed_values`."""

    design: Design
    predictor: RowEstimator
    fixed_values: Mapping[str, CellValue]

    def with_fixed_values(self, values: Mapping[str, CellValue]) -> ReferenceGrid:
        return replace(self, fixed_values={**self.fixed_values, **values})

    def evaluate_at(self, points: GridColumns) -> Estimate:
        """Return the estimate at each of `points`. It is NaN where a term is undefined or has an unfitted level."""
        return self.average_at(points, ())

    def average_at(self, points: GridColumns, margins: Sequence[GridMargin], weights: Any = None) -> Estimate:
        """Return the average over independent `margins` at each of `points`, or the contrasts `weights` of those."""
        estimate = self._average_margins(points, margins) if margins else self._evaluate_terms(points, points)
        return self.predictor.apply_nonlinear_part(estimate if weights is None else estimate.combine_linearly(weights))

    def _average_margins(self, points: Mapping[str, Sequence[CellValue]], margins: Sequence[GridMargin]) -> Estimate:
        """Average over `margins` without forming the full grid, which is possible as the predictor is a sum of terms.

        For each set S of columns that some terms share, average over S alone with the others fixed. Then combine these
        averages by inclusion-exclusion.
        """
        varying = {*points, *(name for margin in margins for name in margin.names)}
        point_count, summands = max(map(len, points.values()), default=1), []
        for names, coefficient in _compute_inclusion_exclusion(self.design, varying).items():
            point_names = [name for name in points if name in names]
            distinct: dict[tuple[CellValue, ...], int] = {}
            codes = [
                distinct.setdefault(tuple(points[name][k] for name in point_names), len(distinct))
                for k in range(point_count)
            ]
            sub_margins = [margin.sum_to(names) for margin in margins]
            check_grid_size(
                len(self.design.names), len(distinct) * math.prod(len(margin.weights) for margin in sub_margins)
            )
            weights = reduce(np.kron, [np.array([*margin.weights.values()]) for margin in sub_margins])
            rows = [sum(cell, ()) for cell in product(distinct, *(margin.weights for margin in sub_margins))]
            columns = dict(
                zip(
                    (*point_names, *(name for margin in sub_margins for name in margin.names)),
                    zip(*rows, strict=True),
                    strict=True,
                )
            )
            point_codes = np.repeat(np.arange(len(distinct)), len(weights))
            means = sum_estimates_by_code(
                self._evaluate_terms(columns, varying), point_codes, len(distinct), np.tile(weights, len(distinct))
            )
            summands.append(means[codes] * coefficient)
        return reduce(add, summands)

    @np.errstate(all="ignore")
    def _evaluate_terms(self, columns: GridColumns, varying: Collection[str]) -> Estimate:
        """Evaluate the terms that use `varying`, with any such column that `columns` lacks at its baseline."""
        design, unsupplied, (baseline, undefined) = self.design, {*varying} - {*columns}, self._baseline
        involved = list_involved_variables(design, varying)
        indices = [k for k in involved if unsupplied.isdisjoint(get_input_columns(design.variables[k].expr))]
        offsets = tuple(offset for offset in design.offsets if unsupplied.isdisjoint(get_input_columns(offset.expr)))
        sub_design = replace(design, variables=tuple(design.variables[k] for k in indices), offsets=offsets)
        frame = _read_frame(sub_design, as_block(sub_design, {**self.fixed_values, **columns}))
        evaluated = dict(zip(indices, frame.values, strict=True))
        defaults = (np.broadcast_to(values, (*values.shape[:-1], frame.size)) for values in baseline)
        full_frame = replace(frame, values=tuple(evaluated.get(k, default) for k, default in enumerate(defaults)))
        result = _pad_omitted_rows(self.predictor.additive_part.evaluate_frame(full_frame), frame)
        if not undefined:
            return result
        # A term with no baseline value, such as a matrix, makes the fit non-estimable but cancels from any contrast.
        aliasing_row = np.full(len(result), 0.0 if undefined.issubset(involved) else _NOT_ESTIMABLE)
        return replace(result, aliasing=np.vstack([aliasing_row, result.aliasing]))

    @cached_property
    def _baseline(self) -> tuple[tuple[Any, ...], set[int]]:
        """One row of each variable at `fixed_values`, and the indices of those undefined there, which are set to 0."""
        design = replace(self.design, offsets=())

        def read_variables(indices: Sequence[int]) -> ModelFrame:
            sub_design = replace(design, variables=tuple(design.variables[k] for k in indices))
            return _read_frame(sub_design, as_block(sub_design, self.fixed_values))

        all_indices = range(len(design.variables))
        if (frame := read_variables(all_indices)).size:
            return frame.values, set()
        defined = [k for k in all_indices if read_variables([k]).size]
        return pad_missing_variables(read_variables(defined), design, defined).values, {*all_indices} - {*defined}


def build_reference_grid(
    model: FittedModel, covariance: Covariance | None, at: object = None, original: bool = False
) -> ReferenceGrid:
    """Return the linear predictor's grid, with each column at its value in `at`, or else its median or modal group."""
    return ReferenceGrid(
        get_grid_design(model), model.build_linear_predictor(covariance, original), resolve_fixed_values(model, at)
    )


def get_grid_design(model: FittedModel) -> Design:
    """Return the design without the response or fixed effects. In a grid those effects are at their average."""
    return model.design.without_absorbed.prediction_design


def resolve_fixed_values(model: FittedModel, at: object) -> dict[str, CellValue]:
    """Return each predictor's value in `at`, or else its median or modal group."""
    typical = {name: column.typical_value for name, column in summarise_predictors(model).items()}
    return typical | {
        name: parse_value(model, name, value) for name, value in parse_predictor_mapping(model.design, "at", at).items()
    }


def parse_predictor_mapping(design: Design, argument: str, mapping: object) -> dict[str, Any]:
    """Validate `mapping`, the value of the parameter named `argument`, and return it keyed by column name."""
    if mapping is not None and not isinstance(mapping, Mapping):
        raise TransregError(f'{argument} must be a dict with a value for each variable, as in {{"x": 5}}.')
    return {resolve_predictor_name(design, name): value for name, value in (mapping or {}).items()}


def parse_value(model: FittedModel, name: str, argument: object) -> CellValue:
    """Parse `argument`, a number, date or group label, as a value of the predictor `name`."""
    column, prototype, value = get_grouped_predictors(model).get(name), model.design.inputs[name], as_scalar(argument)
    if value is not None and value == value:
        if isinstance(prototype, Text | Factor):
            return _validate_level(model, name, as_label(value))
        if column and isinstance(value, str) and value in column.labels:
            return column.values[column.labels.index(value)]
        if isinstance(value, str):
            value = (
                parse_iso_date(value, prototype.zone)
                if isinstance(prototype, Days) and prototype.dated
                else parse_number(value)
            )
        if math.isfinite(value) and (not isinstance(prototype, Logical) or value in (0, 1)):
            return _validate_level(model, name, value if type(value) is int else float(value))
    typical = format_predictor_value(prototype, summarise_predictors(model)[name].typical_value)
    raise TransregError(f"{argument!r:.60} is not a value of {name}. Give one, such as {typical}.")


def parse_values(model: FittedModel, name: str, argument: object) -> list[CellValue]:
    """Parse `argument` as one or several values of the predictor `name`, and drop duplicates."""
    items = list(argument) if np.iterable(argument) and not isinstance(argument, str | Mapping) else [argument]
    if not items:
        raise TransregError(f"no values were given for {name}. Give at least one.")
    return list(dict.fromkeys(parse_value(model, name, item) for item in items))


def as_scalar(argument: object) -> Scalar | None:
    """Convert `argument` to a scalar of the formula language, with dates and durations in days, or return None."""
    try:
        value = convert_to_constant("the value", argument)
    except TransregError:
        return None
    return value if isinstance(value, int | float | str) else None


def as_columns(design: Design, columns: GridColumns) -> tuple[dict[str, Value], int]:
    """Return the design's input columns, with scalars broadcast, and the row count."""
    row_count = max((len(values) for values in columns.values() if _is_sequence(values)), default=1)
    return {
        name: as_column(name, prototype, columns[name], row_count) for name, prototype in design.inputs.items()
    }, row_count


def as_column(name: str, prototype: Value, cell_values: Any, row_count: int) -> Value:
    values = cell_values if _is_sequence(cell_values) else [cell_values]
    if isinstance(prototype, Text | Factor):
        labels = {label: code for code, label in enumerate(dict.fromkeys(v for v in values if v is not None))}
        codes = np.array([labels.get(value, -1) for value in values], np.intp)
        return conform_column(name, Text(np.full(row_count, codes), tuple(labels)), prototype)
    if isinstance(prototype, Matrix):
        return build_missing_column(prototype, row_count)
    return with_numbers(prototype, take_rows(from_items(values), np.full(row_count, np.arange(len(values)))))


def with_numbers(prototype: Value, numbers: Floats) -> Value:
    """Return `numbers` with the type of `prototype`, such as dates."""
    return replace(prototype, values=numbers) if isinstance(prototype, Days | Logical) else numbers


def as_block(design: Design, columns: GridColumns) -> Block:
    return Block(*as_columns(design, columns), 0, np.ndarray.tolist)


def _pad_omitted_rows(estimate: Estimate, frame: ModelFrame) -> Estimate:
    """Expand `estimate` to all rows of the frame's block, with NaN in the omitted rows."""
    if frame.rows is None:
        return estimate
    value = np.full(frame.size + frame.omitted, np.nan)
    value[frame.rows] = estimate.value
    return replace(sum_estimates_by_code(estimate, frame.rows, len(value)), value=value)


def sum_estimates_by_code(estimate: Estimate, codes: Codes, count: int, weights: Floats | None = None) -> Estimate:
    """Return the weighted sum of the values with each of `count` codes. A NaN propagates only to its code's sum."""
    return estimate.combine_linearly(build_group_indicator(codes, count, weights))


def build_difference_matrix(first: Codes, second: Codes, count: int) -> Any:
    """Return the sparse matrix of shape (len(first), count) that maps x to x[first] - x[second]."""
    signs, indices = np.tile([1.0, -1.0], len(first)), np.column_stack([first, second]).ravel()
    weights = sparse.csr_array((signs, indices, np.arange(0, len(indices) + 1, 2)), (len(first), count))
    weights.sum_duplicates()
    weights.eliminate_zeros()
    return weights


def check_grid_size(parameter_count: int, row_count: int) -> None:
    """Raise if a Jacobian of shape (parameter_count, row_count) would exceed the memory limit."""
    if row_count * (parameter_count + _ROW_OVERHEAD_ELEMENTS) > _MAX_GRID_ELEMENTS:
        raise TransregError(
            f"this would need {row_count:,} estimates at once. Name fewer variables, or fewer levels with at=."
        )


def uses_column(variable: Variable, name: str) -> bool:
    return name in get_input_columns(variable.expr)


def list_involved_variables(design: Design, names: Collection[str]) -> list[int]:
    """Return the indices of the variables of every term that uses any of the columns `names`."""
    direct_indices = {
        k
        for k, variable in enumerate(design.variables)
        if not get_input_columns(variable.expr).keys().isdisjoint(names)
    }
    return sorted(
        {
            index
            for block in design.term_blocks
            if direct_indices.intersection(block.variables)
            for index in block.variables
        }
    )


def _is_sequence(values: object) -> bool:
    return isinstance(values, list | tuple | np.ndarray)


def _validate_level(model: FittedModel, name: str, value: CellValue) -> CellValue:
    """Return `value`. Raise an error that lists the levels if it produces a factor level that no fitted row had."""
    factors = tuple(
        variable
        for variable in model.design.variables
        if variable.is_factor and [*get_input_columns(variable.expr)] == [name]
    )
    sub_design = replace(get_grid_design(model), variables=factors, offsets=())
    as_column(name, model.design.inputs[name], value, 1)
    build_model_frame(sub_design, as_block(sub_design, {name: value}), WARNING_SUFFIX)
    return value


@np.errstate(all="ignore")
def _read_frame(design: Design, block: Block) -> ModelFrame:
    """Return the frame of `block`. A row with an unfitted level is omitted."""
    try:
        return build_model_frame(design, block, WARNING_SUFFIX)
    except DataError:  # an error with another cause is raised again by the second call
        known = find_rows_with_known_levels(design, block)
    frame = build_model_frame(design, take_block_rows(block, known, tuple(block.columns)), WARNING_SUFFIX)
    rows = known if frame.rows is None else known[frame.rows]
    return replace(frame, block=block, rows=rows, omitted=block.size - frame.size)


def _compute_inclusion_exclusion(design: Design, names: Collection[str]) -> dict[frozenset[str], int]:
    """Return a coefficient per subset of `names`, such that those of the supersets of any term's columns sum to 1."""
    sets: set[frozenset[str]] = {frozenset()}
    for term in {term.intersection(names) for term in list_term_columns(design)}:
        sets |= {term, *(term & other for other in sets)}
    coefficients: dict[frozenset[str], int] = {}
    for subset in sorted(sets, key=lambda columns: (-len(columns), sorted(columns))):
        coefficients[subset] = 1 - sum(coefficient for other, coefficient in coefficients.items() if subset < other)
    return {subset: coefficient for subset, coefficient in coefficients.items() if coefficient}
