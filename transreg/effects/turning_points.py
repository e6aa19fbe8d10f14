"""Local extrema of the fitted curve in one predictor, with the others fixed."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.effects.slopes import build_slope_estimator, label_covariance
from transreg.errors import warn
from transreg.linalg.calculus import find_bracketed_root
from transreg.linalg.distributions import check_level, compute_t_critical_value
from transreg.models.model import FittedModel, check_model
from transreg.public import public
from transreg.reference_grid.functional_form import get_functional_form, list_moderator_settings
from transreg.reference_grid.grid import ReferenceGrid, build_reference_grid, parse_predictor_mapping
from transreg.reference_grid.predictor_summaries import PredictorSummary, resolve_predictor_name, summarise_predictors
from transreg.reference_grid.value_formatting import format_assignments

_SEARCH_POINT_COUNT = 257  # between consecutive quartiles; the whole range gets twice as many again
_BREAKPOINT_TOLERANCE = 1e-6  # fraction of the range within which an extremum is a breakpoint
_ZERO_SLOPE_TOLERANCE = 1e-11  # fraction of the median slope below which a slope is rounding error
# The slope's change over a tenth of a step, relative to a whole step, is 0.1 if smooth, 1 at a kink, 10+ at a pole.
_MAX_SMOOTH_RATIO, _MAX_KINK_RATIO = 0.5, 5


@public
def turning_points(
    model: FittedModel,
    variable: str,
    *,
    level: float = 0.95,
    at: Mapping[str, object] | None = None,
    vcov: object = None,
    cluster: object = None,
) -> pd.DataFrame:
    """Return the local maxima and minima of the fitted curve in `variable`, within the range of the data.

    The columns are `estimate std_error conf_low conf_high` and `kind`, which refers to the original scale. If the
    locations depend on other predictors, a column `at` states their values, which the argument `at` can set.
    `.attrs["errors"]` names the standard errors.

    >>> from transreg import datasets, lm
    >>> turning_points(lm("hwy ~ poly(displ, 2)", datasets.load("mpg")), "displ").round(2)
       estimate  std_error  conf_low  conf_high     kind
    0      5.37       0.22      4.93       5.81  minimum
    """
    check_model(model)
    check_level(level)
    name, covariance = resolve_predictor_name(model.design, variable), resolve_covariance(model, vcov, cluster)
    form, column = get_functional_form(model, name), summarise_predictors(model)[name]
    slopes = replace(
        build_reference_grid(model, covariance, at), predictor=build_slope_estimator(model, name, covariance)
    )
    results, conditions = [np.zeros((4, 0))], []
    for setting in list_moderator_settings(model, form, parse_predictor_mapping(model.design, "at", at)):
        where = format_assignments(model.design, form.moderators, {**slopes.fixed_values, **setting})
        if (extrema := _find_extrema(slopes.with_fixed_values(setting), column)) is None:
            condition = f" where {where}" if where else ""
            warn(f"the fit does not determine the curve in {name}{condition}, so it is left out.")
        else:
            results.append(extrema)
            conditions += [where] * extrema.shape[1]
    estimates, errors, df, is_rising = np.hstack(results)
    half_width, kinds = (
        compute_t_critical_value(level, df) * errors,
        np.where(is_rising == model.response_scale.is_increasing, "minimum", "maximum"),
    )
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "conf_low": estimates - half_width,
        "conf_high": estimates + half_width,
    }
    breakpoints = model.breakpoints  # an extremum at a breakpoint takes its standard error and interval
    for _, breakpoint_row in (
        breakpoints[[label.strip("`") == name for label in breakpoints.index]].iterrows() if len(breakpoints) else ()
    ):
        matches = np.abs(estimates - breakpoint_row["estimate"]) <= _BREAKPOINT_TOLERANCE * np.ptp(column.quartiles)
        for heading, values in columns.items():
            values[matches] = breakpoint_row[heading]
    frame = pd.DataFrame(columns | {"kind": kinds} | ({"at": np.array(conditions, str)} if form.moderators else {}))
    return label_covariance(frame, covariance)


@np.errstate(all="ignore")
def _find_extrema(slopes: ReferenceGrid, column: PredictorSummary) -> Floats | None:
    """Return rows of locations, standard errors, df and is-minimum flags, or None if the slope is nowhere estimable.

    The standard error is SE(slope) / |curvature|, or NaN at a kink.
    """

    def evaluate_slope(x: Floats) -> Floats:
        return slopes.evaluate_at({column.name: x}).estimate

    grid = _build_search_grid(column)
    slope = evaluate_slope(grid)
    if not np.isfinite(slope).any():
        return None
    is_nonzero = np.abs(slope) > _ZERO_SLOPE_TOLERANCE * np.median(np.abs(slope[np.isfinite(slope)]))
    grid, slope = grid[is_nonzero], slope[is_nonzero]
    sign_changes = np.flatnonzero(np.diff(slope > 0))
    if not len(sign_changes):
        return np.zeros((4, 0))
    low, high = grid[sign_changes], grid[sign_changes + 1]
    roots = find_bracketed_root(lambda x: np.nan_to_num(evaluate_slope(x)), np.zeros(len(sign_changes)), low, high)
    step = np.maximum(1e-3 * (high - low), 1e-12 * np.abs(roots))
    neighbours = roots + np.array([-0.1, 0.1, -1, 1])[:, None] * step
    nearby_slopes = evaluate_slope(neighbours.ravel()).reshape(4, -1)
    inner_change, outer_change = nearby_slopes[1] - nearby_slopes[0], nearby_slopes[3] - nearby_slopes[2]
    at_roots = slopes.evaluate_at({column.name: roots})
    errors = at_roots.std_error * (neighbours[3] - neighbours[2]) / np.abs(outer_change)
    errors[~(np.abs(inner_change) < _MAX_SMOOTH_RATIO * np.abs(outer_change))] = np.nan
    is_bounded = ~(np.abs(inner_change) > _MAX_KINK_RATIO * np.abs(outer_change))
    return np.array([roots, errors, at_roots.df_column, slope[sign_changes] < 0])[:, is_bounded]


def _build_search_grid(column: PredictorSummary) -> Floats:
    """Return sorted points that are dense between each pair of quartiles, and on both the linear and log scales."""
    quartiles = column.quartiles
    grids = [
        np.linspace(quartiles[:-1], quartiles[1:], _SEARCH_POINT_COUNT).ravel(),
        np.linspace(quartiles[0], quartiles[-1], 2 * _SEARCH_POINT_COUNT),
    ]
    if quartiles[0] > 0:
        grids.append(np.geomspace(quartiles[0], quartiles[-1], _SEARCH_POINT_COUNT))
    return np.unique(np.concatenate(grids))
