"""Tail areas and quantiles.

scipy.special takes longer to import than the rest of a first fit and its summary, so the t and F tails that a summary
prints are computed here. Both are regularised incomplete beta functions I_x(a, b), with a = df2 / 2 and b = df1 / 2.
Substituting x = exp(-z^2 / a) makes I_x(a, 1/2) the integral of a smooth, nearly Gaussian function of z, on which a
fixed Gauss-Legendre rule has a relative error near 1e-14 however far out the tail is.
"""

import math
import numbers
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, overload

import numpy as np
lazy from scipy import special

from transreg.columns import Floats
from transreg.errors import TransregError

_MIN_VARIANCE = 1e-20  # of standardised squared residuals; a smaller variance is rounding error
_NODE_COUNT, _TAIL_EXPONENT = 48, 38.0  # the integrand is truncated where it has fallen by exp(-38)
_MAX_EXPONENT = 800.0  # exp(-800) is zero
_NORMAL_DF = 1e30  # t is normal to rounding error from here on
_MAX_SQUARABLE = 1e150
_MAX_SUMMED_DF = 500


def defer_special(name: str) -> Callable[..., Any]:
    """Return the function `name` of scipy.special, without importing that package before the first call."""
    return partial(_call_special, name)


def _call_special(name: str, *values: Any) -> Any:
    return getattr(special, name)(*values)


def compute_t_p_value(statistic: Any, df: Floats | float) -> Any:
    """Return P(|T| > |`statistic`|) for Student's t with `df` degrees of freedom."""
    a = np.minimum(df, _NORMAL_DF) / 2
    a = np.where(a > 0, a, np.nan)
    with np.errstate(all="ignore"):
        scaled = np.abs(statistic) / np.sqrt(2 * a)
        exponent = a * np.where(scaled < _MAX_SQUARABLE, np.log1p(scaled * scaled), 2 * np.log(scaled))
        if a.ndim == 0:
            total = _compute_beta_integral(float(a))
        else:
            distinct, indices = np.unique(a, return_inverse=True)
            total = _integrate_beta_tail(0 * distinct, distinct)[indices]
        return np.minimum(_integrate_beta_tail(exponent, a) / total, 1.0)


def compute_f_p_value(statistic: Any, df1: Any, df2: Any) -> Any:
    """Return P(F > `statistic`). With infinite `df2` (known dispersion), `df1` * F is chi-squared on `df1`."""
    if np.ndim(df2) == 0 and df2 == math.inf:
        return compute_chi_squared_p_value(statistic * df1, df1)
    is_scalar = np.ndim(statistic) == np.ndim(df1) == np.ndim(df2) == 0
    has_finite_sum = is_scalar and 0 < df1 <= _MAX_SUMMED_DF and df1 % 1 == 0 and df2 > 0
    if has_finite_sum and 0 < (odds := float(statistic) * float(df1 / df2)) < math.inf:
        return _sum_f_tail(odds, int(df1), float(df2))
    return special.fdtrc(df1, df2, statistic)


def _sum_f_tail(odds: float, df1: int, df2: float) -> float:
    """Return I_x(df2 / 2, df1 / 2) at x = 1 / (1 + `odds`), by the recurrence in b (DLMF 8.17.21).

    I_x(a, b + 1) = I_x(a, b) + x^a (1 - x)^b / (b B(a, b)), so every term is positive.
    """
    a, log_complement = df2 / 2, math.log(odds / (1 + odds))
    total, b, log_term = 0.0, df1 % 2 / 2, -a * math.log1p(odds)
    if b:
        total = float(compute_t_p_value(math.sqrt(odds) * math.sqrt(df2), df2))
        log_term += log_complement / 2 + math.log(math.sqrt(a) / _compute_beta_integral(a))
    for k in range(df1 // 2):
        total += math.exp(log_term)
        log_term += log_complement + math.log((a + b + k) / (b + k + 1))
    return min(total, 1.0)


def _integrate_beta_tail(exponent: Any, a: Any) -> Any:
    """Return sqrt(a) B(a, 1/2) I_x(a, 1/2) / 2 at x = exp(-`exponent` / a). The arguments broadcast.

    That is the integral of exp(-z^2) z / sqrt(a (1 - exp(-z^2 / a))) over z from sqrt(`exponent`) to infinity.
    """
    nodes, weights = _build_legendre_rule()
    exponent, a = np.minimum(exponent, _MAX_EXPONENT)[..., None], a[..., None]
    start = np.sqrt(exponent)
    length = _TAIL_EXPONENT / (np.sqrt(exponent + _TAIL_EXPONENT) + start)
    offsets = length * nodes
    excess = offsets * (offsets + 2 * start)
    log_x = (excess + exponent) / -a
    integrand = np.exp(-excess) * np.sqrt(log_x / np.expm1(log_x))
    return np.vecdot(integrand, weights) * (length * np.exp(-exponent))[..., 0]


@lru_cache(maxsize=64)
def _compute_beta_integral(a: float) -> float:
    """Return sqrt(a) B(a, 1/2) / 2. A difference of log-gamma values would lose digits for large `a`."""
    return float(_integrate_beta_tail(0.0, np.array(a)))


@cache
def _build_legendre_rule() -> tuple[Any, Any]:
    """Return the Gauss-Legendre nodes and weights on [0, 1] (Golub and Welsch 1969)."""
    k = np.arange(1.0, _NODE_COUNT)
    nodes, vectors = np.linalg.eigh(np.diag(k / np.sqrt(4 * k * k - 1), -1))
    return (nodes + 1) / 2, vectors[0] ** 2


def compute_chi_squared_p_value(statistic: Any, df: Any) -> Any:
    """Return P(X > `statistic`) for chi-squared with `df` degrees of freedom."""
    return special.chdtrc(df, statistic)


@overload
def compute_t_critical_value(level: float, df: float) -> float: ...
@overload
def compute_t_critical_value(level: float, df: Floats) -> Floats: ...
def compute_t_critical_value(level: float, df: Floats | float) -> Floats | float:
    """Return the half-width, in standard errors, of a two-sided t interval at `level`. It is NaN unless `df` > 0."""
    check_level(level)
    if isinstance(df, np.ndarray):
        return np.asarray(-special.stdtrit(df, (1 - level) / 2))
    return _compute_t_quantile(float(level), df)


@lru_cache(maxsize=64)
def _compute_t_quantile(level: float, df: float) -> float:
    if not df > 0:
        return math.nan
    return -float(special.stdtrit(df, (1 - level) / 2))


def check_level(level: object) -> None:
    """Raise TransregError unless the confidence `level` is a real number in (0, 1)."""
    if not isinstance(level, float | numbers.Real) or not 0 < float(level) < 1:
        raise TransregError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")


def compute_koenker_statistic(explained: float, total: float, row_count: int) -> float:
    """Return Koenker's (1981) statistic n R^2, or NaN if the squared residuals are constant.

    `explained` and `total` are the sums of squares in a regression of the standardised squared residuals.
    """
    return row_count * explained / total if total > _MIN_VARIANCE * row_count else math.nan
