"""R's model frame for one block: its usable rows, with every variable evaluated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import (
    Codes,
    Factor,
    Floats,
    Logical,
    Mask,
    Matrix,
    Text,
    Value,
    is_missing,
    recode_labels,
    take_rows,
)
from transreg.errors import DataError
from transreg.matrix.conform import UNSEEN_CODE, check_known_levels, conform_column
from transreg.matrix.design import Design, Variable
from transreg.sources import Block, BlockResult
from transreg.sources.source import RowErrors, RowSample, format_row_errors
from transreg.transforms.expression import as_numbers, evaluate_expression
from transreg.transforms.text import as_text

ERROR_SUFFIX = ". Fix those values, or leave the rows out with subset=."
WARNING_SUFFIX = ", so the result there is NaN."
_LOG_ZERO_HINT = ' For a response with zeros, glm(..., family="quasipoisson") models the log of its mean instead.'
_NA_FAIL_SUFFIX = ', and na_action is "fail". Fill them in, or use na_action="omit".'


class RandomValues(NamedTuple):
    """For one random factor: each row's level code, or -1 for a new level, and the values of its effect variables."""

    codes: Codes
    values: tuple[Any, ...]

    def select_rows(self, indices: Codes | slice) -> RandomValues:
        return RandomValues(self.codes[indices], tuple(column[..., indices] for column in self.values))


@dataclass(frozen=True, slots=True, eq=False)
class ModelFrame:
    """`values` has each variable's level codes or numbers, of shape (size,) or (columns, size).

    `rows` has the indices in `block` of the `size` usable rows, and `in_subset` marks the block's rows in the subset;
    either is None when it would cover all rows. `omitted` rows of the subset had missing values. `groups` has the level
    codes of each absorbed factor.
    """

    block: Block
    size: int
    values: tuple[Any, ...]
    response: Floats | None = None
    offset: Floats | None = None
    weights: Floats | None = None
    rows: Codes | None = None
    in_subset: Mask | None = None
    omitted: int = 0
    row_errors: dict[tuple[str, str], RowSample] = field(default_factory=dict)
    groups: tuple[Codes, ...] = ()
    random: tuple[RandomValues, ...] = ()
    required_values: tuple[Any, ...] = ()  # those of `Design.required`, as in `values`

    def get_column(self, name: str) -> Value:
        """Return the data column `name` for the usable rows."""
        return self.block.columns[name] if self.rows is None else take_rows(self.block.columns[name], self.rows)

    def select_rows(self, indices: Codes | slice) -> ModelFrame:
        """Return the frame of the usable rows at `indices`."""
        rows = (np.arange(self.size) if self.rows is None else self.rows)[indices]
        response, offset, weights = (
            None if column is None else column[indices] for column in (self.response, self.offset, self.weights)
        )
        values, groups, required_values = (
            tuple(column[..., indices] for column in arrays)
            for arrays in (self.values, self.groups, self.required_values)
        )
        frame = replace(self, size=len(rows), rows=rows, values=values, groups=groups, required_values=required_values)
        random = tuple(factor.select_rows(indices) for factor in self.random)
        return replace(frame, response=response, offset=offset, weights=weights, random=random)

    def get_block_indices(self, mask: Mask) -> Codes:
        """Return the indices in the block of the usable rows marked by `mask`."""
        return np.flatnonzero(mask) if self.rows is None else self.rows[mask]

    def record_row_error(self, prefix: str, suffix: str, mask: Mask) -> None:
        """Record an error in the rows `mask`. Its message lists those rows between `prefix` and `suffix`."""
        self.row_errors[prefix, suffix] = self.block.sample_rows(self.get_block_indices(mask))

    def to_block_result(self, values: Floats, padded: bool) -> BlockResult:
        """Return `values`, shape (columns, size), as a row result. If `padded`, the subset's unusable rows are NaN."""
        if self.rows is None:
            return BlockResult(values, None, self.row_errors)
        expanded = np.full((len(values), self.block.size), np.nan)
        expanded[:, self.rows] = values
        is_usable = np.zeros(self.block.size, bool)
        is_usable[self.rows] = True
        return BlockResult(expanded, self.in_subset if padded else is_usable, self.row_errors)


def build_model_frame(design: Design, block: Block, message_suffix: str = ERROR_SUFFIX) -> ModelFrame:
    """Return the model frame of `block`.

    Rows with an undefined value are excluded and recorded in `row_errors`, in messages that end with `message_suffix`.
    """
    block = block.as_version_1() if design.coding_version == 1 else block
    columns = {name: block.columns[name] for name in design.inputs}
    rows, in_subset, size, omitted, row_errors = None, None, block.size, 0, {}
    if design.subset is not None:
        subset_columns = {
            name: conform_column(name, columns[name], prototype) for name, prototype in design.subset.inputs.items()
        }
        condition = as_numbers(evaluate_expression(design.subset.expr, subset_columns))
        in_subset, rows = condition != 0, np.flatnonzero(condition == 1)  # as in R, an NA condition omits the row
        size, omitted = len(rows), int(np.count_nonzero(in_subset)) - len(rows)
        columns = {name: take_rows(value, rows) for name, value in columns.items()}
        if omitted and design.na_action == "fail":
            row_errors["the subset has missing values in", _NA_FAIL_SUFFIX] = block.sample_rows(
                np.flatnonzero(np.isnan(condition))
            )
    unabsorbed_design = design.without_absorbed
    for name, prototype in design.inputs.items():
        if type(columns[name]) is type(prototype) is np.ndarray:
            continue
        if (
            name not in unabsorbed_design.inputs
            and isinstance(prototype, Text)
            and isinstance(columns[name], np.ndarray)
        ):
            columns[name] = as_text(columns[name])  # absorbed categories such as 2019 and 2020, typed as numbers
        columns[name] = conform_column(name, columns[name], prototype)
    values = [evaluate_expression(variable.expr, columns) for variable in design.row_variables]
    values = [  # a constant has one row
        np.broadcast_to(value, size) if type(value) is np.ndarray and value.size != size else value for value in values
    ]
    if invalid_masks := {
        index: is_invalid for index, value in enumerate(values) if (is_invalid := _find_invalid_rows(value)) is not None
    }:
        unusable = np.logical_or.reduce(list(invalid_masks.values()))
        unusable_indices = np.flatnonzero(unusable)
        error_masks = _classify_invalid_rows(
            design,
            {index: is_invalid[unusable_indices] for index, is_invalid in invalid_masks.items()},
            columns,
            unusable_indices,
            message_suffix,
        )
        block_indices = unusable_indices if rows is None else rows[unusable_indices]
        row_errors |= {
            message: block.sample_rows(block_indices[mask]) for message, mask in error_masks.items() if mask.any()
        }
        usable = np.flatnonzero(~unusable)
        values = [take_rows(value, usable) for value in values]
        rows, size, omitted = usable if rows is None else rows[usable], len(usable), omitted + len(unusable_indices)
    unabsorbed = unabsorbed_design.row_variables
    groups = _encode_absorbed_levels(design, values[len(unabsorbed) :]) if design.absorbed else ()
    if unseen := {k: codes < 0 for k, codes in enumerate(groups) if codes.min(initial=0) < 0}:
        block_indices = np.arange(size) if rows is None else rows
        usable = np.flatnonzero(~np.logical_or.reduce(list(unseen.values())))
        if message_suffix != ERROR_SUFFIX:  # in the fitting data, these rows belong to dropped levels
            message = {k: f"{design.absorbed[k].label} has a level with no estimate in" for k in unseen}
            row_errors |= {
                (message[k], message_suffix): block.sample_rows(block_indices[mask]) for k, mask in unseen.items()
            }
        values, groups = [take_rows(value, usable) for value in values], tuple(codes[usable] for codes in groups)
        rows, size = block_indices[usable], len(groups[0])
    arrays = [
        value if type(value) is np.ndarray else _as_array(variable, value)
        for variable, value in zip(unabsorbed, values, strict=False)
    ]
    count = len(design.variables)
    offsets, remaining = arrays[count : count + len(design.offsets)], iter(arrays[count + len(design.offsets) :])
    response = next(remaining) if design.response else None
    weights = next(remaining) if design.weights else None
    if weights is not None and size and weights.min() < 0:
        negative = np.flatnonzero(weights < 0)
        row_errors["the weights are negative in", message_suffix] = block.sample_rows(
            negative if rows is None else rows[negative]
        )
    offset = sum(offsets[1:], offsets[0]) if offsets else None
    variables = tuple(arrays[:count])
    random = _encode_random_factors(design, values[len(unabsorbed) :]) if design.random else ()
    return ModelFrame(
        block,
        size,
        variables,
        response,
        offset,
        weights,
        rows,
        in_subset,
        omitted,
        row_errors,
        groups,
        random,
        tuple(remaining),
    )


def raise_row_errors(row_errors: RowErrors) -> None:
    """Raise DataError with the first five messages of `row_errors`, if there are any."""
    if row_errors:
        raise DataError("\n".join(format_row_errors(row_errors)[:5]))


def _encode_absorbed_levels(design: Design, values: list[Value]) -> tuple[Codes, ...]:
    remaining = iter(values)
    return tuple(
        factor.grouping.encode_values([next(remaining) for _ in factor.variables]) for factor in design.absorbed
    )


def _encode_random_factors(design: Design, values: list[Value]) -> tuple[RandomValues, ...]:
    """`values` has those of the grouping variables and then of the effect variables, as in `Design.row_variables`."""
    remaining = iter(values)
    codes = [factor.grouping.encode_values([next(remaining) for _ in factor.variables]) for factor in design.random]
    return tuple(
        RandomValues(level_codes, tuple(_as_array(variable, next(remaining)) for variable in factor.effect_variables))
        for factor, level_codes in zip(design.random, codes, strict=True)
    )


def _find_invalid_rows(value: Value) -> Mask | None:
    """Return a mask of the missing, undefined or infinite rows of `value`, or None if there are none."""
    if type(value) is np.ndarray:
        numbers = flat = value
    elif isinstance(value, Text | Factor):
        return is_missing(value) if np.minimum.reduce(value.codes, initial=0) < 0 else None
    else:
        numbers = as_numbers(value)
        flat = numbers.ravel("K")
    if flat.dot(flat) < math.inf:
        return None
    finite = np.isfinite(numbers)
    return None if finite.all() else np.asarray(~(finite.all(axis=0) if finite.ndim == 2 else finite))


def _classify_invalid_rows(
    design: Design,
    invalid_masks: dict[int, Mask],
    columns: Mapping[str, Value],
    unusable_indices: Codes,
    message_suffix: str,
) -> dict[tuple[str, str], Mask]:
    """Return masks of the unusable rows that are errors rather than missing values, by message (prefix, suffix)."""
    unusable_columns = {name: take_rows(value, unusable_indices) for name, value in columns.items()}
    missing = {
        i: is_invalid
        & is_missing(evaluate_expression(design.row_variables[i].expr, unusable_columns, replace_undefined=True))
        for i, is_invalid in invalid_masks.items()
    }
    is_complete = ~np.logical_or.reduce(list(missing.values()))
    error_masks = {
        (f"{design.row_variables[i].label} is infinite or undefined in", message_suffix): invalid_masks[i] & is_complete
        for i in invalid_masks
    }
    if design.response and "log" in design.response.label and message_suffix == ERROR_SUFFIX:
        prefix = f"{design.response.label} is infinite or undefined in"
        if (prefix, message_suffix) in error_masks:
            error_masks[prefix, message_suffix + _LOG_ZERO_HINT] = error_masks.pop((prefix, message_suffix))
    if design.na_action == "fail":
        error_masks |= {
            (f"{design.row_variables[i].label} has missing values in", _NA_FAIL_SUFFIX): missing[i]
            for i in invalid_masks
        }
    return error_masks


def _as_array(variable: Variable, value: Value) -> Any:
    if isinstance(value, Factor) and variable.is_factor:
        codes = recode_labels(value, variable.levels, UNSEEN_CODE)
        if codes is not value.codes:
            check_known_levels(variable.label, value, codes, variable.levels)
        return codes.astype(np.intp, copy=False)
    if isinstance(value, Logical) and variable.is_factor:
        return value.values.astype(np.intp)
    if isinstance(value, Matrix) and len(value.labels) == 1:
        return value.values[0]
    return value.codes if hasattr(value, "codes") else as_numbers(value)
