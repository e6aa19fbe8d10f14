"""The fit over the range of one predictor, with the others at their reference grid values."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from transreg.columns import Codes, Floats
from transreg.models.model import FittedModel
from transreg.reference_grid.functional_form import get_functional_form, is_factor_input, list_moderator_settings
from transreg.reference_grid.grid import ReferenceGrid, as_column
from transreg.reference_grid.groups import CellValue, build_grouping
from transreg.reference_grid.predictor_summaries import summarise_predictors
from transreg.sources.source import BLOCK_ROWS
from transreg.transforms.expression import get_input_columns, list_knots

ColumnArray = NDArray[Any]  # a data column: numbers, or labels as objects with None for missing

_EVEN_POINT_COUNT = 201  # with the observed values, enough for a smooth line at screen resolution
_MAX_OBSERVED_POINTS = 200
_GAP_PROBE_COUNT = 20  # points at which to test whether a factor made from the predictor lacks a level


class CurveBand(NamedTuple):
    """A curve and its pointwise interval, which are NaN where the fit is not estimable."""

    fit: Floats
    low: Floats
    high: Floats


class CurveSplit(NamedTuple):
    """A second predictor, with one curve for each of its `values`. `curve_codes` has each row's curve index."""

    name: str
    values: Sequence[CellValue]
    curve_codes: Codes


def compute_band(
    grid: ReferenceGrid, name: str, x_values: Sequence[CellValue], interval: str | None, level: float
) -> CurveBand:
    """Return fit +- t sqrt(Var(fit)) at `x_values` on the model scale. A "prediction" interval adds sigma^2."""
    if not len(x_values):
        return CurveBand(*np.empty((3, 0)))
    estimate = grid.evaluate_at({name: x_values})
    fit, std_error = estimate.estimate, estimate.std_error
    residual_sd = estimate.covariance.sigma if interval == "prediction" else None
    half_width = estimate.covariance.compute_margin(level, std_error, estimate.df, residual_sd) if interval else np.nan
    return CurveBand(fit, fit - half_width, fit + half_width)


def evaluate_curve(model: FittedModel, grid: ReferenceGrid, name: str, x_values: ColumnArray) -> Floats:
    """Return the curve at each of `x_values`, evaluating each distinct value once and no standard error."""
    codes, distinct = _factorize_column(x_values)
    grid = replace(grid, predictor=model.build_linear_predictor(None, False))
    chunks = (distinct[start : start + BLOCK_ROWS] for start in range(0, len(distinct), BLOCK_ROWS))
    return np.concatenate([np.empty(0), *(grid.evaluate_at({name: chunk}).estimate for chunk in chunks)])[codes]


def ensure_estimable_grid(
    grid: ReferenceGrid, fixed_names: Collection[str], data: Mapping[str, ColumnArray]
) -> ReferenceGrid:
    """Return `grid`, moved to the nearest row of `data` if aliasing or nesting makes its fixed values non-estimable.

    The columns in `fixed_names` keep their values.
    """
    if not grid.fixed_values or not np.isnan(grid.evaluate_at(grid.fixed_values).estimate).any():
        return grid
    row = int(np.argmin(sum(_compute_distances(data[name], value) for name, value in grid.fixed_values.items())))
    free_names = (name for name in grid.fixed_values if name not in fixed_names)
    return grid.with_fixed_values({name: None if pd.isna(value := data[name][row]) else value for name in free_names})


def list_absorbed_predictors(model: FittedModel) -> list[str]:
    """Return the predictors whose coefficients are all aliased in a model with fixed effects."""
    design, is_aliased = model.design, dict[str, bool]()
    # Model kind: without fixed effects, aliasing is between terms, and no predictor is absorbed.
    for block in design.non_intercept_blocks if design.absorbed else ():
        for name in (name for k in block.variables for name in get_input_columns(design.variables[k].expr)):
            is_aliased[name] = is_aliased.get(name, True) and bool(np.isnan(model.estimates[block.column_slice]).all())
    return [name for name, absorbed in is_aliased.items() if absorbed]


def _compute_distances(column: ColumnArray, value: CellValue) -> Floats:
    if value is None:
        return (~pd.isna(column)).astype(float)
    if column.dtype == object:
        return np.asarray(column != value, float)
    return np.nan_to_num(np.abs(column - value) / (np.nanmax(column) - np.nanmin(column) or 1), nan=1)  # type: ignore[no-any-return]


def choose_curve_points(grid: ReferenceGrid, name: str, column: ColumnArray) -> Sequence[CellValue]:
    """Return the x values for a curve: observed values, an even grid and the knots.

    Only observed values are returned if a factor made from the predictor has no level for the others.
    """
    observed = select_spread_values(column[np.isfinite(column)], _MAX_OBSERVED_POINTS)
    if not len(observed):
        return []
    knot_values = [
        knot
        for variable in grid.design.variables
        for knot in list_knots(variable.expr, name)
        if observed[0] < knot < observed[-1]
    ]
    points = np.union1d(observed, [*np.linspace(observed[0], observed[-1], _EVEN_POINT_COUNT), *knot_values])
    probes = points[:: len(points) // _GAP_PROBE_COUNT + 1]
    has_gaps = is_factor_input(grid.design, name) and np.isnan(grid.evaluate_at({name: probes}).value).any()
    return (observed if has_gaps else points).tolist()  # type: ignore[no-any-return]


def select_spread_values(x: Floats, max_count: int) -> Floats:
    """Return at most `max_count` distinct values of `x`: half evenly spaced in rank, and half in magnitude."""
    distinct = np.unique(x)
    if len(distinct) <= max_count:
        return distinct
    by_rank = np.linspace(0, len(distinct) - 1, max_count // 2).round().astype(int)
    by_size = np.searchsorted(distinct, np.linspace(distinct[0], distinct[-1], max_count // 2))
    return distinct[np.union1d(by_rank, by_size)]


def clip_to_range(grid: Sequence[CellValue], column: ColumnArray) -> Sequence[CellValue]:
    """Return the part of `grid` within the range of `column`, with its ends, so that a curve does not extrapolate."""
    observed, x_values = column[np.isfinite(column)], np.array(grid, float)
    if not len(observed):
        return grid
    return list(
        np.union1d(
            x_values[(x_values > observed.min()) & (x_values < observed.max())], [observed.min(), observed.max()]
        )
    )


def choose_curve_split(
    model: FittedModel,
    name: str,
    data: Mapping[str, ColumnArray],
    fixed_names: Collection[str],
    by_any_group: bool = False,
) -> CurveSplit | None:
    """Return the split by the moderator that `interpret` would choose, or None.

    With `by_any_group`, fall back to any predictor with few groups.
    """
    form = get_functional_form(model, name)
    candidates = list_moderator_settings(model, form, fixed_names)
    if by_any_group and not candidates[0]:
        groups = tuple(
            other for other, column in summarise_predictors(model).items() if column.values and other != name
        )
        candidates = list_moderator_settings(model, form._replace(moderators=groups), fixed_names)
    if len(candidates) < 2:
        return None
    (other,) = candidates[0]
    values = [setting[other] for setting in candidates]
    return CurveSplit(other, values, _assign_curves(model, other, values, data[other]))


def _assign_curves(model: FittedModel, name: str, values: Sequence[CellValue], column: ColumnArray) -> Codes:
    """Return each row's index in `values`: that of its group, or for a numeric column that of the nearest value."""
    if summarise_predictors(model)[name].quartiles:
        return np.searchsorted(np.convolve(np.array(values, float), [0.5, 0.5])[1:-1], column)
    # Many values may make one group, as under cut(), so group them by the formula's expressions.
    codes, distinct = _factorize_column(column)
    all_values = [*values, *distinct.tolist()]
    groups, _ = build_grouping(model.design, name).split_column(
        as_column(name, model.design.inputs[name], all_values, len(all_values))
    )
    return pd.Index(groups[: len(values)]).get_indexer(pd.Index(groups[len(values) :]))[codes]


def _factorize_column(column: ColumnArray) -> tuple[Codes, ColumnArray]:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    if column.dtype == object:
        distinct = np.array([None if pd.isna(label) else label for label in distinct], object)
    return codes, distinct
