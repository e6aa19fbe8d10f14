"""Simultaneous p-values and critical values for a family of t statistics."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
from numpy.polynomial import Chebyshev
from scipy import special

from transreg.columns import Floats
from transreg.linalg.distributions import compute_t_critical_value, compute_t_p_value

TailFunction = Callable[[Floats], Floats]  # t -> P(max |T| over the family > t)

_MAX_NORMAL_RANGE = 40.0  # in standard deviations; a wider range has probability below 1e-170
_STRATUM_COUNT, _MAX_DRAWS = 256, 512  # strata, and draws in each, for a relative error of about 0.1%
_MAX_ELEMENTS = 2**22  # 32 MB per simulated array
_MIN_SIMULATED_P = 1e-100  # below this, the Bonferroni bound is returned
_MAX_ITERATIONS, _RELATIVE_TOLERANCE = 100, 1e-9  # of the fixed-point iteration for a critical value
_MAX_DF_NODES = 64  # interpolating between them has a relative error of about 1e-4
_FACTOR_ITERATIONS = 50
_MAX_FACTOR_RESIDUAL = 0.01  # of a correlation; the error in a p-value is then about that of the simulation
_MAX_LOADING = 0.99  # the quadrature's step shrinks with sqrt(1 - loading^2)
_LOADING_BIN_WIDTH = 0.02  # in atanh(loading), for a relative error of about 1e-5
_CHEBYSHEV_DEGREE = 160  # of the interpolant to the log tail probability over the whole range


def adjust_holm(p_values: Floats) -> Floats:
    order = np.argsort(p_values)
    adjusted = np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def build_bonferroni_tail(test_count: int, df: float) -> TailFunction:
    return lambda t: np.minimum(test_count * compute_t_p_value(t, df), 1)


def build_sidak_tail(test_count: int, df: float) -> TailFunction:
    """Return 1 - (1 - p)^test_count, which is exact for independent tests and otherwise conservative."""
    return np.errstate(divide="ignore")(lambda t: -np.expm1(test_count * np.log1p(-compute_t_p_value(t, df))))


def adjust_false_discovery_rate(p_values: Floats) -> Floats:
    """Return the adjusted p-values of Benjamini and Hochberg (1995)."""
    order = np.argsort(p_values)[::-1]
    adjusted = np.empty_like(p_values)
    adjusted[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return adjusted


def build_tukey_tail(mean_count: int, df: float) -> TailFunction:
    """Return the studentized range's tail, P(range > sqrt(2) t s)."""
    return _studentise_tail(_interpolate_log_range_tail(mean_count), math.sqrt(2), math.comb(mean_count, 2), df)


def build_dunnett_tail(correlation: Floats, df: float) -> TailFunction:
    """Return the tail of the largest absolute t statistic, by quadrature if `correlation` has one factor.

    Contrasts against one control have correlations l_i l_j (Dunnett 1955), or nearly so with covariates (Hsu 1992).
    """
    if (loadings := _fit_single_factor(correlation)) is None:
        return build_multivariate_t_tail(correlation, df)
    return _studentise_tail(_interpolate_log_maximum_tail(loadings), 1.0, len(loadings), df)


def _studentise_tail(log_tail: Chebyshev, multiple: float, test_count: int, df: float) -> TailFunction:
    """Return exp(`log_tail`(`multiple` t s)), integrated over s = estimated / true standard error."""
    ratios, masses = _build_error_ratio_quadrature(df)

    def compute_tail(t: Floats) -> Floats:
        widths = np.minimum(multiple * np.abs(t)[:, None] * ratios, log_tail.domain[1])
        probability, unadjusted = np.exp(log_tail(widths)) @ masses, compute_t_p_value(t, df)
        bonferroni_bound = np.minimum(test_count * unadjusted, 1)
        return np.asarray(np.clip(probability, unadjusted, bonferroni_bound))  # the bounds bind in the far tail

    return compute_tail


def _fit_single_factor(correlation: Floats) -> Floats | None:
    """Return |l| for which the off-diagonal `correlation` is l_i l_j, or None if no such loadings fit it."""
    off_diagonal = correlation - np.eye(len(correlation))
    largest = np.abs(off_diagonal).max(axis=1)
    loadings = np.sqrt(largest) * np.sign(correlation[largest.argmax()])
    for _ in range(_FACTOR_ITERATIONS):  # alternating least squares, damped by half
        others = np.maximum(loadings @ loadings - loadings**2, np.finfo(float).tiny)
        loadings = (loadings + off_diagonal @ loadings / others) / 2
    residuals = off_diagonal - np.outer(loadings, loadings) + np.diag(loadings**2)
    fits = np.abs(residuals).max() < _MAX_FACTOR_RESIDUAL and np.abs(loadings).max() < _MAX_LOADING
    return np.abs(loadings) if fits else None


def _interpolate_log_maximum_tail(loadings: Floats) -> Chebyshev:
    """Return an interpolant in w of log P(max |Z_j| > w), for Z_j = l_j z + sqrt(1 - l_j^2) e_j.

    Given z the Z_j are independent. Nearly equal loadings are replaced by their mean.
    """
    _, codes, counts = np.unique(
        np.rint(np.arctanh(loadings) / _LOADING_BIN_WIDTH), return_inverse=True, return_counts=True
    )
    means = np.bincount(codes, loadings) / counts
    spreads, max_width = np.sqrt(1 - means**2), _MAX_NORMAL_RANGE / math.sqrt(2)
    step = spreads.min() / 4
    z = np.arange(step / 2, 8 + max_width * means.max(), step)  # the integrand is even
    masses = 2 * step * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)

    @np.errstate(divide="ignore")
    def compute_log_tail(widths: Floats) -> Floats:
        log_inside = np.zeros((len(widths), len(z)))
        for loading, spread, count in zip(means, spreads, counts, strict=True):
            upper, lower = (special.ndtr((sign * loading * z - widths[:, None]) / spread) for sign in (1, -1))
            log_inside += count * np.log1p(-(upper + lower).clip(max=1))
        return np.log(-np.expm1(log_inside) @ masses)  # type: ignore[no-any-return]

    return Chebyshev.interpolate(compute_log_tail, _CHEBYSHEV_DEGREE, (0, max_width))


def build_multivariate_t_tail(correlation: Floats, df: float) -> TailFunction:
    """Return Dunnett's tail for any `correlation`, by a seeded simulation with a relative error of about 0.1%.

    P(any |t_j| > t) = m P(|t_1| > t) E[1 / exceedances], where each draw is conditional on one of the m tests, in
    turn, exceeding t. Given t_j, the others are r t_j + sqrt(df + t_j^2) e / chi(df + 1), with e normal.
    """
    test_count, rng = len(correlation), np.random.default_rng(0)
    draws = min(max(_MAX_ELEMENTS // (_STRATUM_COUNT * test_count), 1), _MAX_DRAWS)
    variances, eigenvectors = np.linalg.eigh(correlation)
    normal = (
        rng.standard_normal((_STRATUM_COUNT, draws, test_count)) @ (eigenvectors * np.sqrt(variances.clip(min=0))).T
    )
    conditioning_index = np.arange(_STRATUM_COUNT * draws).reshape(_STRATUM_COUNT, draws) % test_count
    loadings = correlation[conditioning_index]
    noise = normal - loadings * np.take_along_axis(normal, conditioning_index[..., None], axis=2)
    if math.isfinite(df):
        noise *= np.sqrt(df / rng.chisquare(df + 1, (_STRATUM_COUNT, draws, 1)))

    def compute_p_value(t: float) -> float:
        unadjusted = float(compute_t_p_value(t, df))
        if not _MIN_SIMULATED_P < unadjusted < 1:
            return min(test_count * unadjusted, 1)
        tail_quantiles = -special.stdtrit(df, unadjusted / 2 * (np.arange(_STRATUM_COUNT) + 0.5) / _STRATUM_COUNT)[
            :, None, None
        ]
        exceeded = np.abs(loadings * tail_quantiles + np.sqrt(1 + tail_quantiles**2 / df) * noise) > abs(t)
        return min(test_count * unadjusted * float(np.mean(1 / np.maximum(exceeded @ np.ones(test_count), 1))), 1)

    return lambda t: np.array([compute_p_value(value) for value in t.tolist()])


def select_df_nodes(df: Floats) -> Floats:
    """Return the distinct `df` or, if they are many, a geometric grid over their range."""
    nodes = np.unique(df)
    is_dense = len(nodes) > _MAX_DF_NODES and math.isfinite(nodes[-1])
    return np.geomspace(nodes[0], nodes[-1], _MAX_DF_NODES) if is_dense else nodes


def adjust_tests(
    build_tail: Callable[[float], TailFunction], nodes: Floats, statistics: Floats, df: Floats, level: float
) -> tuple[Floats, Floats]:
    """Return the simultaneous p-value and critical value of each of `statistics`, which has its own `df`.

    Tails are built only at the ascending df `nodes`. A statistic is mapped to the adjacent nodes through its unadjusted
    p-value, and their results are interpolated.
    """
    unadjusted, positions = compute_t_p_value(statistics, df), np.interp(df, nodes, np.arange(len(nodes)))
    p_values, alphas = np.zeros((2, len(df)))
    for index, node in enumerate(nodes.tolist()):
        weights = 1 - np.abs(positions - index)
        rows, tail = np.flatnonzero(weights > 0), build_tail(node)
        mapped = np.where(df[rows] == node, statistics[rows], special.stdtrit(node, unadjusted[rows] / 2))
        p_values[rows] += weights[rows] * tail(mapped)
        alphas[rows] += weights[rows] * compute_t_p_value(find_critical_value(tail, level, node), node)
    return p_values.clip(max=1), -special.stdtrit(df, alphas / 2)


def find_critical_value(tail: TailFunction, level: float, df: float) -> float:
    """Return the t at which `tail` equals 1 - `level`.

    The effective number of tests varies slowly with t, so Bonferroni's rule is iterated to a fixed point.
    """
    multiplier = partial(compute_t_critical_value, df=df)
    t = multiplier(level)
    for _ in range(_MAX_ITERATIONS):
        effective_tests = float(tail(np.array([t]))[0] / compute_t_p_value(t, df))
        if not effective_tests >= 1:
            break
        previous, t = t, multiplier(1 - (1 - level) / effective_tests)
        if t - previous < _RELATIVE_TOLERANCE * t:
            break
    return t


def _build_error_ratio_quadrature(df: float) -> tuple[Floats, Floats]:
    """Return nodes and weights for s = sqrt(chi-squared / df), by the trapezoid rule in log s."""
    if not 0 < df < math.inf:
        return np.ones(1), np.array([1.0 if df > 0 else math.nan])  # with no residual df, there is no test
    spread = 1 / math.sqrt(2 * df)
    logs = np.arange(-10 * spread - 40 / df, 10 * spread, min(spread / 2, 0.05))
    masses = np.exp(df * (logs - np.expm1(2 * logs) / 2))
    return np.exp(logs), masses / masses.sum()


@lru_cache(maxsize=32)
def _interpolate_log_range_tail(count: int) -> Chebyshev:
    """Return an interpolant in w of log P(range of `count` standard normal values > w).

    P = count * integral of phi(z) (Phi(z)^k - (Phi(z) - Phi(z - w))^k), where z is the maximum and k = count - 1. The
    difference uses expm1, which keeps small tails accurate.
    """
    step = 0.1
    z = np.arange(-8, 8 + _MAX_NORMAL_RANGE / 2, step)
    maximum_density = count * step * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi) * special.ndtr(z) ** (count - 1)

    def compute_log_tail(widths: Floats) -> Floats:
        below = special.ndtr(z - widths[:, None]) / special.ndtr(z)
        with np.errstate(divide="ignore"):
            return np.log(-np.expm1((count - 1) * np.log1p(-below.clip(max=1))) @ maximum_density)  # type: ignore[no-any-return]

    return Chebyshev.interpolate(compute_log_tail, _CHEBYSHEV_DEGREE, (0, _MAX_NORMAL_RANGE))
