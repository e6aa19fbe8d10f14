"""Sums of a row estimator over the fitted rows, by group and under counterfactual scenarios."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from transreg.columns import Codes, Factor, Floats, Matrix
from transreg.covariance.level_errors import CovarianceFactory, Summands, extend_covariance_to_levels
from transreg.errors import DataError, TransregError, check_choice, suggest_name
from transreg.linalg.group_sums import build_group_indicator, sum_by_code
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, build_model_frame
from transreg.models.estimate import Estimate, concatenate_estimates
from transreg.models.linear_predictor import RowEstimator
from transreg.models.model import FittedModel
from transreg.reference_grid.changes import PredictorChange
from transreg.reference_grid.grid import (
    as_column,
    sum_estimates_by_code,
    uses_column,
    with_numbers,
)
from transreg.reference_grid.groups import CellValue, Grouping, GroupKey, build_grouping, group_rows
from transreg.reference_grid.value_formatting import format_predictor_value, to_frame_value
from transreg.sources import Block
from transreg.sources.source import RowErrors, merge_row_errors
from transreg.transforms.expression import as_numbers

NAN_AVERAGE_SUFFIX = ", so the average is NaN."

_MAX_GROUPS = 10_000  # bounds the Jacobian of the averages, which has a column per group


class Scenario(NamedTuple):
    """A counterfactual: columns set to `values`, and an `affine_change` (name, multiplier, increment) of one column."""

    values: tuple[tuple[str, CellValue], ...] = ()
    affine_change: tuple[str, float, float] | None = None


class Averages(NamedTuple):
    """`estimate` has a value per row of `keys`, for each scenario in turn. `row_errors` explain any NaN."""

    estimate: Estimate
    keys: pd.DataFrame
    row_errors: RowErrors
    rows: FittingData
    build_summand_reader: Callable[[RowEstimator, Sequence[Scenario]], Callable[[ModelFrame], Iterable[Summands]]]
    """Gives each row's part in the averages of another predictor and scenarios, over the same `rows` and groups."""


class _ScenarioTotals(NamedTuple):
    """`sums` has an estimate per scenario, with a value per group. `weights` has each group's total weight."""

    group_keys: list[GroupKey]
    weights: Floats
    sums: list[Estimate]
    row_errors: RowErrors


def average_scenarios(
    model: FittedModel,
    predictor: RowEstimator,
    scenarios: Sequence[Scenario] = (Scenario(),),
    by: Sequence[str] = (),
    weighted: bool = False,
    errors: CovarianceFactory | None = None,
) -> Averages:
    """Return the mean of `predictor` over the positive-weight rows, per scenario and group of `by`, in one pass.

    With `errors`, further passes add the variance of any fixed effects that do not cancel.
    """
    check_choice("weighted", weighted, (False, True))
    rows, design = model.get_fitting_data(), model.design
    for name in by:
        if name not in rows.source.names:
            raise TransregError(f"by= names no column of the data: {name}.{suggest_name(name, rows.source.names)}")
    if not {*by} <= {*design.inputs}:
        rows = FittingData(design, rows.source.select(tuple(dict.fromkeys((*design.inputs, *by)))))
    prototypes = {name: design.inputs.get(name, rows.source.prototypes[name]) for name in by}
    if matrices := [name for name in by if isinstance(prototypes[name], Matrix)]:
        raise TransregError(
            f"{matrices[0]} is a matrix, so it cannot make groups. Name a one-dimensional column in by=."
        )
    groupings = tuple(_build_by_grouping(design, name) for name in by)
    reducer = _ScenarioSumReducer(design.prediction_design, predictor, tuple(scenarios), groupings, weighted)
    totals = rows.reduce(reducer.summarise, reducer.merge)
    order = sorted(range(len(totals.group_keys)), key=totals.group_keys.__getitem__)
    keys = {}
    for position, (name, prototype) in enumerate(prototypes.items()):
        exprs, groups = reducer.by[position].exprs, [totals.group_keys[k][position] for k in order]
        labels = [group.label if exprs else format_predictor_value(prototype, group.value) for group in groups]
        keys[name] = [
            to_frame_value(prototype, group.value, label) for group, label in zip(groups, labels, strict=True)
        ]
    means = concatenate_estimates([(total * (1 / totals.weights))[order] for total in totals.sums])
    indices = {totals.group_keys[k]: index for index, k in enumerate(order)}

    def build_summand_reader(
        other_predictor: RowEstimator, other_scenarios: Sequence[Scenario]
    ) -> Callable[[ModelFrame], Iterable[Summands]]:
        other_reducer = replace(reducer, predictor=other_predictor, scenarios=tuple(other_scenarios))
        return partial(other_reducer.iter_summands, indices, totals.weights[order])

    if errors is not None:
        means = extend_covariance_to_levels(means, errors, rows, build_summand_reader(predictor, scenarios))
    return Averages(
        means, pd.DataFrame(keys, index=pd.RangeIndex(len(order))), totals.row_errors, rows, build_summand_reader
    )


def average_pairs(
    model: FittedModel,
    predictor: RowEstimator,
    pairs: Sequence[tuple[Scenario, Scenario]],
    by: Sequence[str] = (),
    weighted: bool = False,
    errors: CovarianceFactory | None = None,
) -> tuple[Estimate, Estimate, Averages]:
    """Return the averages under the first and the second scenario of each of `pairs`, and the distinct ones."""
    scenarios = {
        scenario: k for k, scenario in enumerate(dict.fromkeys(scenario for pair in pairs for scenario in pair))
    }
    averages = average_scenarios(model, predictor, list(scenarios), by, weighted, errors)
    indices = np.arange(len(averages.estimate)).reshape(len(scenarios), -1)
    before, after = (averages.estimate[indices[[scenarios[pair[k]] for pair in pairs]].ravel()] for k in (0, 1))
    return before, after, averages


def build_scenario_pair(
    name: str, change: PredictorChange, fixed_values: Mapping[str, CellValue] | None = None
) -> tuple[Scenario, Scenario]:
    """Return the scenarios before and after `change` in the column `name`, with other columns at `fixed_values`."""
    values = tuple((fixed_values or {}).items())
    if change.endpoints is None:
        return Scenario(values), Scenario(values, (name, change.multiplier, change.increment))
    return Scenario((*values, (name, change.endpoints[0]))), Scenario((*values, (name, change.endpoints[1])))


def _build_by_grouping(design: Design, name: str) -> Grouping:
    """Group by the levels of the factor that the formula makes from the column `name`, or else by its values."""
    model_grouping = build_grouping(design, name)
    return (
        model_grouping
        if len(model_grouping.exprs) == 1 and isinstance(model_grouping.exprs[0].prototype, Factor)
        else Grouping(name, ())
    )


@dataclass(frozen=True, eq=False)
class _ScenarioSumReducer:
    """Sums `predictor` by group under each scenario."""

    design: Design
    predictor: RowEstimator
    scenarios: tuple[Scenario, ...]
    by: tuple[Grouping, ...]
    weighted: bool

    @np.errstate(all="ignore")
    def summarise(self, frame: ModelFrame) -> _ScenarioTotals:
        frame, codes, keys, weights = self._select_rows(frame)
        counts, sums, row_errors = np.bincount(codes, minlength=len(keys)), [], dict(frame.row_errors)
        for scenario in self.scenarios:
            changed, valid_rows = self._apply_scenario(frame, scenario, codes)
            valid_codes, valid_weights = codes[valid_rows], weights[valid_rows]
            total = self.predictor.compute_weighted_sums(
                changed, build_group_indicator(valid_codes, len(keys), valid_weights)
            )
            is_complete = np.bincount(valid_codes, minlength=len(keys)) == counts
            is_complete &= np.isfinite(total.value)
            value, jacobian = np.where(is_complete, total.value, np.nan), np.where(is_complete, total.jacobian, 0)
            sums.append(replace(total, value=value, jacobian=jacobian))
            row_errors |= changed.row_errors
        return _ScenarioTotals(keys, sum_by_code(codes, weights, len(keys)), sums, row_errors)

    def merge(self, first: _ScenarioTotals, second: _ScenarioTotals) -> _ScenarioTotals:
        indices = {key: k for k, key in enumerate(dict.fromkeys(first.group_keys + second.group_keys))}
        self._check_group_count(len(indices))
        codes = np.array([indices[key] for key in first.group_keys + second.group_keys], np.intp)
        sums = [
            sum_estimates_by_code(concatenate_estimates(pair), codes, len(indices))
            for pair in zip(first.sums, second.sums, strict=True)
        ]
        weights = sum_by_code(codes, np.concatenate([first.weights, second.weights]), len(indices))
        return _ScenarioTotals(list(indices), weights, sums, merge_row_errors(first.row_errors, second.row_errors))

    def iter_summands(self, indices: Mapping[GroupKey, int], totals: Floats, frame: ModelFrame) -> Iterator[Summands]:
        """Yield each chunk's contributions to the averages, given each group's index and total weight."""
        frame, codes, keys, weights = self._select_rows(frame)
        group_indices = np.array([indices[key] for key in keys], np.intp)[codes]
        for scenario_index, scenario in enumerate(self.scenarios):
            changed, valid_rows = self._apply_scenario(frame, scenario, codes)
            average_indices, row_weights = (
                group_indices[valid_rows] + scenario_index * len(indices),
                (weights / totals[group_indices])[valid_rows],
            )
            yield from (
                Summands(changed, chunk, estimate, average_indices[chunk], row_weights[chunk])
                for chunk, estimate in self.predictor.iter_chunks(changed)
            )

    def _select_rows(self, frame: ModelFrame) -> tuple[ModelFrame, Codes, list[GroupKey], Floats]:
        """Return the positive-weight rows, their group codes, the group keys, and each row's weight in the average."""
        codes, keys = group_rows(frame, self.by)
        self._check_group_count(len(keys))
        if frame.weights is not None:
            frame = frame if frame.weights.all() else frame.select_rows(np.flatnonzero(frame.weights))
        weights = frame.weights if self.weighted and frame.weights is not None else np.ones(frame.size)
        return frame, codes, keys, weights

    def _apply_scenario(self, frame: ModelFrame, scenario: Scenario, codes: Codes) -> tuple[ModelFrame, Codes | slice]:
        changed = (
            replace(frame, row_errors={})
            if scenario == Scenario()
            else self._evaluate_valid_rows(frame, scenario, codes)
        )
        return changed, slice(None) if changed.size == frame.size or changed.rows is None else changed.rows

    def _evaluate_valid_rows(self, frame: ModelFrame, scenario: Scenario, codes: Codes) -> ModelFrame:
        """Return `frame` under `scenario`, without the rows that have no prediction. Its `rows` index the remainder."""
        try:
            return self._evaluate_scenario(frame, scenario)
        except DataError:  # an unfitted level of interaction() invalidates only the groups in which it occurs
            is_valid = np.zeros(frame.size, bool)
        for code in np.unique(codes):
            with suppress(DataError):
                self._evaluate_scenario(frame.select_rows(np.flatnonzero(codes == code)), scenario)
                is_valid |= codes == code
        valid_rows = np.flatnonzero(is_valid)
        changed = self._evaluate_scenario(frame.select_rows(valid_rows), scenario)
        message = "the change makes a level that was never fitted, among", NAN_AVERAGE_SUFFIX
        row_errors = {**changed.row_errors, message: frame.block.sample_rows(frame.get_block_indices(~is_valid))}
        return replace(
            changed, rows=valid_rows if changed.rows is None else valid_rows[changed.rows], row_errors=row_errors
        )

    def _evaluate_scenario(self, frame: ModelFrame, scenario: Scenario) -> ModelFrame:
        """Return `frame` with only the variables that `scenario` affects re-evaluated."""
        inputs, source, rows = self.design.inputs, frame.block, frame.rows
        columns = {name: as_column(name, inputs[name], value, frame.size) for name, value in scenario.values}
        if scenario.affine_change:
            name, multiplier, increment = scenario.affine_change
            columns[name] = with_numbers(inputs[name], as_numbers(frame.get_column(name)) * multiplier + increment)
        affected = {
            k: variable
            for k, variable in enumerate(self.design.variables)
            if any(uses_column(variable, name) for name in columns)
        }
        sub_design = replace(self.design, variables=tuple(affected.values()))
        columns |= {name: frame.get_column(name) for name in sub_design.inputs if name not in columns}

        def get_row_labels(indices: Codes) -> Sequence[object]:
            return source.get_row_labels(source.start + (indices if rows is None else rows[indices]))

        changed = build_model_frame(
            sub_design, Block(columns, frame.size, 0, get_row_labels), f" after the change{NAN_AVERAGE_SUFFIX}"
        )
        if changed.rows is not None and not changed.row_errors:
            omitted_rows = np.delete(np.arange(frame.size), changed.rows)
            changed.row_errors[
                "the change leaves a term with no value, as outside cut()'s range, in", NAN_AVERAGE_SUFFIX
            ] = changed.block.sample_rows(omitted_rows)
        values = dict(enumerate((frame if changed.rows is None else frame.select_rows(changed.rows)).values))
        return replace(changed, values=tuple((values | dict(zip(affected, changed.values, strict=True))).values()))

    def _check_group_count(self, group_count: int) -> None:
        if group_count > _MAX_GROUPS:
            raise TransregError(
                f"by= makes over {_MAX_GROUPS:,} groups. Make a column with fewer, such as bands of it."
            )
