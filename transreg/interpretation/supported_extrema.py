"""Selection of the local extrema of a fitted curve that are statistically significant."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.effects import multiplicity
from transreg.interpretation.row_statistics import RowStatistics, build_row_filter
from transreg.interpretation.shape_tests import ALPHA, build_successive_differences, find_estimable_basis
from transreg.linalg.distributions import compute_t_critical_value
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.reference_grid.grid import GridMargin, ReferenceGrid
from transreg.reference_grid.groups import CellValue
from transreg.transforms.expression import as_numbers

MAX_EXTREMA = 3  # a curve with more extrema is treated as seasonal

_POINT_COUNT = 257  # locates an extremum to 0.4% of the range, which is finer than it is reported
_RELATIVE_TOLERANCE = 1e-9  # relative size below which a difference is rounding error


class CurveExtremum(NamedTuple):
    """A local extremum of the fitted curve. `is_minimum` refers to the model scale."""

    location: float
    is_minimum: bool


def find_supported_extrema(
    row_statistics: RowStatistics,
    grid: ReferenceGrid,
    name: str,
    endpoints: tuple[float, float],
    moderator_values: Mapping[str, CellValue],
    margins: Sequence[GridMargin],
) -> list[CurveExtremum]:
    """Return the extrema between `endpoints` for which both the rise and the fall are significant.

    The weakest monotone segment is removed until all are significant. Segments are selected from the data, so the
    critical value is Tukey's, for as many means as the curve has degrees of freedom. A parabola turns even where the
    data only level off, so each segment must also have a significant slope in its own rows, if they are available.
    """
    model, x = row_statistics.model, np.linspace(*endpoints, _POINT_COUNT)
    points = {name: x.tolist(), **{other: [value] * len(x) for other, value in moderator_values.items()}}
    steps = grid.average_at(points, margins, build_successive_differences(len(x)))
    increments = np.nan_to_num(steps.estimate, posinf=0, neginf=0)
    nonzero = np.flatnonzero(np.abs(increments) > _RELATIVE_TOLERANCE * np.abs(increments).max())
    nodes = [0, *nonzero[1:][np.diff(increments[nonzero] > 0)].tolist(), len(steps)]
    if len(nodes) == 2:
        return []
    tail = multiplicity.build_tukey_tail(max(len(find_estimable_basis(steps)), 2), steps.min_df)
    critical_t, curve = (
        multiplicity.find_critical_value(tail, 1 - ALPHA, steps.min_df),
        np.append(0, increments.cumsum()),
    )
    while len(nodes) > 2:
        segment_codes = np.searchsorted(nodes, nonzero, "right") - 1
        segments = steps[nonzero].combine_linearly((segment_codes == np.arange(len(nodes) - 1)[:, None]).astype(float))
        strength = np.where(segments.std_error == 0, math.inf, np.nan_to_num(np.abs(segments.statistic))) / critical_t
        local_statistics: tuple[float, ...] = ()
        if strength.min() > 1 and len(nodes) - 2 <= MAX_EXTREMA and model.statistics.sigma:
            local_statistics = row_statistics.get_values(
                ("local slopes", name, endpoints, moderator_values, [margin.names for margin in margins], nodes),
                partial(_compute_local_slopes, model, name, moderator_values, x, curve, x[nodes[1:-1]]),
            )
        if len(local_statistics) == len(segments):
            # A robust covariance inflates the local slope's error by the same factor as the fitted segment's.
            with np.errstate(invalid="ignore"):  # a segment's Jacobian may be zero
                sigmas = np.fmax(segments.std_error / np.linalg.norm(segments.jacobian, axis=0), model.statistics.sigma)
            local_slopes = np.array(local_statistics) * np.sign(segments.value) / sigmas
            strength = np.where(
                np.isnan(local_slopes), strength, local_slopes / compute_t_critical_value(1 - 2 * ALPHA, steps.min_df)
            )
        if strength[weakest := int(strength.argmin())] > 1:
            return [
                CurveExtremum(float(x[k]), bool(change > 0))
                for k, change in zip(nodes[1:-1], segments.value[1:], strict=True)
            ]
        if weakest == 0:  # an outer segment's extremum becomes the endpoint
            del nodes[0]
        elif weakest == len(segments) - 1:
            del nodes[-1]
        else:
            del nodes[weakest : weakest + 2]
    return []


def _compute_local_slopes(
    model: FittedModel,
    name: str,
    moderator_values: Mapping[str, CellValue],
    x: Floats,
    curve: Floats,
    locations: Floats,
) -> Floats:
    """Return Sxy / sqrt(Sxx) per segment, with y = `curve` + residual: sigma times the t statistic of its slope.

    It is NaN for a segment whose rows all have one x value, as with three doses.
    """
    working, select_rows = model.build_working_evaluator(), build_row_filter(model, moderator_values)

    def compute_sums(frame: ModelFrame) -> Floats:
        values, (residuals, weights) = as_numbers(frame.get_column(name)), working(frame)
        used = (values >= x[0]) & (values <= x[-1]) & select_rows(frame)
        values, w = values[used], np.ones(np.count_nonzero(used)) if weights is None else weights[used]
        u, segment_codes = (values - x[0]) / np.ptp(x), np.add.reduce(values > locations[:, None], dtype=np.intp)
        step = (position := u * (len(x) - 1)).astype(np.intp)  # `x` is evenly spaced, so no search is needed
        y = curve[step] + (position - step) * np.diff(curve, append=curve[-1])[step] + residuals[used]
        segment_weights = (segment_codes == np.arange(len(locations) + 1)[:, None]) * w
        return np.array([segment_weights @ column for column in (np.ones(len(u)), u, y, u * u, u * y)])

    w, u, y, uu, uy = model.get_fitting_data().reduce(compute_sums, lambda a, b: a + b)
    with np.errstate(all="ignore"):
        sxx = uu - u * u / w
        return np.where(sxx > _RELATIVE_TOLERANCE * uu, (uy - u * y / w) / np.sqrt(sxx), np.nan)  # type: ignore[no-any-return]
