"""LOWESS: robust locally weighted linear regression (Cleveland 1979)."""

import numpy as np

from transreg.columns import Floats
from transreg.reference_grid.curves import select_spread_values

_SPAN = 2 / 3
_ROBUSTNESS_ITERATIONS = 3
_MAX_ROWS = 10_000  # with this many, the sampling error is smaller than the line width
_MAX_GRID_POINTS = 100


def fit_lowess(x: Floats, y: Floats, robust: bool = True) -> tuple[Floats, Floats]:
    """Return a grid over the range of `x` and the smoothed `y` on it, with R's default span and iterations.

    Use `robust=False` for skewed residuals, because the robust fit follows their median and not their mean.
    """
    if len(x) > _MAX_ROWS:
        rows = np.random.default_rng(0).choice(len(x), _MAX_ROWS, replace=False)
        x, y = x[rows], y[rows]
    grid = select_spread_values(x, _MAX_GRID_POINTS)
    offsets = (x - grid[:, None]) / (np.ptp(x) or 1)
    distances = np.abs(offsets)
    neighbour_index = min(max(int(_SPAN * len(x) + 1e-7), 2), len(x)) - 1
    bandwidth = np.maximum(np.partition(distances, neighbour_index)[:, neighbour_index, None], 1e-300)
    scaled_distances = np.minimum(distances, bandwidth) / bandwidth
    kernel = 1 - scaled_distances * scaled_distances * scaled_distances
    kernel *= kernel * kernel
    moments = kernel, kernel * offsets, kernel * offsets * offsets
    fit = _fit_local_lines(moments, y, np.ones(len(x)))
    for _ in range(_ROBUSTNESS_ITERATIONS if robust else 0):
        errors = np.abs(y - np.interp(x, grid, fit))
        limit = 6 * np.median(errors)
        if not limit > 1e-7 * errors.mean():  # at least half of the residuals are zero
            break
        refit = _fit_local_lines(moments, y, (1 - (np.minimum(errors, limit) / limit) ** 2) ** 2)
        fit = np.where(np.isnan(refit), fit, refit)
    return grid, fit


@np.errstate(all="ignore")
def _fit_local_lines(moments: tuple[Floats, Floats, Floats], y: Floats, weights: Floats) -> Floats:
    """Return each local line's value at its grid point: the mean if its rows share one x, and NaN if it has no rows.

    `moments` are the kernel weights times (x - grid point)^k for k = 0, 1, 2, each of shape (grid points, rows).
    """
    total = moments[0] @ weights
    centre, square = (moment @ weights / total for moment in moments[1:])
    mean, product = (moment @ (weights * y) / total for moment in moments[:2])
    variance = square - centre**2
    slope = np.where(variance > 1e-9 * square, (product - centre * mean) / variance, 0)
    return mean - slope * centre  # type: ignore[no-any-return]
