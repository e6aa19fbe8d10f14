"""Limits of the y axis that keep the curves legible."""

import numpy as np

from transreg.columns import Floats

AxisLimits = tuple[float, float]

_CENTRAL_QUANTILES = 0.025, 0.975
_MARGIN_FRACTION = 0.05


def compute_data_limits(fits: Floats, bands: Floats, points: Floats) -> AxisLimits:
    """Return limits for `fits` and `points`, less the outer 5% of points if they take over 2/3 of the height."""
    low, high = _compute_clipped_range(fits, bands, points)
    if len(points := points[np.isfinite(points)]):
        central_range, full_range = (
            (min(low, bounds[0]), max(high, bounds[1]))
            for bounds in (np.quantile(points, _CENTRAL_QUANTILES), _get_finite_range(points, low))
        )
        low, high = (
            central_range
            if full_range[1] - full_range[0] > 3 * (central_range[1] - central_range[0]) > 0
            else full_range
        )
    return _add_margin(low, high)


def compute_full_limits(fits: Floats, bands: Floats, points: Floats) -> AxisLimits:
    """Return limits that cover `fits` and all `points`: for bin averages, which are few and near the curves."""
    low, high = _compute_clipped_range(fits, bands, np.empty(0))
    return _add_margin(*_get_finite_range(np.append(points, [low, high]), low))


def _compute_clipped_range(fits: Floats, bands: Floats, points: Floats) -> AxisLimits:
    """Return the range of `fits` and `bands`, clipped near the data, since a back-transformed band can be infinite.

    `bands` has the lower bounds and then the upper. For a flat curve, its lower-quartile width sets the scale.
    """
    low, high = _get_finite_range(np.concatenate([fits, bands]), _get_finite_range(points, 0)[0])
    minimum, maximum = _get_finite_range(points if np.isfinite(points).any() else fits, low)
    with np.errstate(invalid="ignore"):
        widths = np.diff(bands.reshape(2, -1), axis=0)
    typical_width = float(np.quantile(widths[np.isfinite(widths)], 0.25)) if np.isfinite(widths).any() else 0
    if (span := max(maximum - minimum, typical_width)) > 1e-9 * abs(maximum):
        max_distance = span * (1 if np.isfinite(points).any() else 10)
        if high > minimum - max_distance and low < maximum + max_distance:
            return max(low, minimum - max_distance), min(high, maximum + max_distance)
    return low, high


def _get_finite_range(values: Floats, default: float) -> AxisLimits:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if len(finite) else (default, default)


def _add_margin(low: float, high: float) -> AxisLimits:
    margin = _MARGIN_FRACTION * (high - low if high - low > 1e-12 * abs(high) else abs(high) or 1)
    return float(low - margin), float(high + margin)
