"""The distribution of a weighted sum of chi-squared variables."""

import math

import numpy as np
from scipy import special

from transreg.columns import Floats

_SADDLE_GRID = special.expit(np.linspace(-12, 16, 113))  # fractions of the distance to the first branch point
_STEP = 0.125
_NODES = np.arange(_STEP / 2, 40, _STEP)
_TILT = 0.5  # the contour leans to the right, where exp(-s x) decays
_CONTOUR = _TILT * (np.cosh(_NODES) - 1) + 1j * np.sinh(_NODES)
_CONTOUR_TANGENT = _TILT * np.sinh(_NODES) + 1j * np.cosh(_NODES)


def compute_mixture_p_value(statistic: float, weights: Floats, denominator_df: float = math.inf) -> float:
    """Return P(sum_j w_j z_j^2 > `statistic` * V), for normal z_j and V = chi-squared / `denominator_df`.

    `weights` are non-negative. The moment generating function M is inverted as the integral of M(s) / (2 pi i s) along
    a hyperbola through its saddle point, by the trapezoid rule (Rice 1980), so small tails keep their relative
    accuracy.
    """
    if not (math.isfinite(statistic) and weights.max(initial=0) > 0 and denominator_df > 0):
        return math.nan
    if statistic <= 0:
        return 1.0
    threshold, weights = statistic / weights.max(), weights / weights.max()

    def compute_log_integrand(s: Floats) -> Floats:
        denominator = (
            s * threshold
            if denominator_df == math.inf
            else denominator_df / 2 * special.log1p(2 * s * threshold / denominator_df)
        )
        return np.asarray(-np.log(1 - 2 * weights[:, None] * s).sum(axis=0) / 2 - denominator - np.log(s))

    saddle = _SADDLE_GRID[np.argmin(compute_log_integrand(_SADDLE_GRID / 2))] / 2
    width = (2 * ((weights / (1 - 2 * weights * saddle)) ** 2).sum() + saddle**-2) ** -0.5
    integrand = np.exp(compute_log_integrand(saddle + width * _CONTOUR)) * _CONTOUR_TANGENT
    return float(np.clip(integrand.imag.sum() * width * _STEP / math.pi, 0, 1))
