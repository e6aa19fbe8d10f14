"""Duan's (1983) smearing estimate of the mean: the inverse transform of fit + residual, averaged over the residuals.

The exact average costs O(rows * residuals), so the residuals are compressed to a small discrete distribution. The most
extreme in each tail are stored exactly. The others are binned, and each bin becomes two points with its first three
moments. For a bin of width d, the error is at most d^4 / 1536 times the inverse's largest fourth derivative there.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.linalg.group_sums import sum_by_code, sum_sorted_groups
from transreg.matrix.model_frame import ModelFrame
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import as_r_factor_model
from transreg.models.row_results import build_working_residuals
from transreg.models.scale import ResponseScale
from transreg.transforms.orthogonal import run_lanczos

_TAIL_COUNT = 128  # residuals stored exactly in each tail, where the inverse is steepest
_BINS_PER_UNIT = 32  # bins for each unit of asinh(residual / root mean square)
_BIN_COUNT = 1024  # covers residuals up to sinh(16) = 4e6 times the root mean square
_BIN_CENTRES = np.sinh((np.arange(_BIN_COUNT) - _BIN_COUNT // 2 + 0.5) / _BINS_PER_UNIT)
_GAUSS_ORDERS = 6, 10  # of the two Gauss rules
_GAUSS_TOLERANCE = 1e-9  # relative difference within which the two Gauss rules are accepted
_CHUNK_ELEMENTS = 2**16  # nodes times rows evaluated at once: 512 kB, which stays in cache
_TIE_TOLERANCE = 1e-10  # relative variance below which a bin's values are treated as equal
_POLE_MARGIN = 1.5  # multiple of the extreme residual within which a pole invalidates the Gauss rules


class ResidualDistribution(NamedTuple):
    """The weighted residuals as `nodes`, whose `masses` sum to 1.

    `mean_jacobian` is the mean of the weighted rows' Jacobians, without trailing zeros.
    """

    nodes: tuple[float, ...]
    masses: tuple[float, ...]
    minimum: float
    maximum: float
    mean_jacobian: tuple[float, ...]


class _ResidualSketch(NamedTuple):
    tail_values: Floats
    moments: Floats  # by bin, the sums of powers 0 to 3 of the distance from its centre
    jacobian_sum: Floats


class _ResidualQuadrature(NamedTuple):
    nodes: Floats
    masses: Floats


def get_residual_distribution(model: FittedModel) -> ResidualDistribution:
    return model.get_or_compute_summary(ResidualDistribution, lambda: _learn_distribution(model))


def _learn_distribution(model: FittedModel) -> ResidualDistribution:
    count, residuals = model.counts.positive, build_working_residuals(model, weighted=True)
    unit = math.sqrt(model.solution.rss / count) or 1.0
    is_centred = (
        model.design.terms.intercept and model.design.weights is None
    )  # then only the intercept has a nonzero mean
    orthonormal = None if is_centred else as_r_factor_model(model).build_orthonormal_product()

    def sketch_frame(frame: ModelFrame) -> _ResidualSketch:
        values, total = residuals(frame), np.zeros(0)
        if orthonormal is not None:
            roots = np.ones(frame.size) if frame.weights is None else np.sqrt(frame.weights)
            total = np.sum([columns @ roots[rows] for rows, columns in orthonormal.iter_chunks(frame)], axis=0)
        return _ResidualSketch(
            *_split_tails(values if frame.weights is None else values[frame.weights > 0], unit), total
        )

    def merge_sketches(first: _ResidualSketch, second: _ResidualSketch) -> _ResidualSketch:
        tail_values, moments = _split_tails(np.concatenate([first.tail_values, second.tail_values]), unit)
        return _ResidualSketch(
            tail_values, moments + first.moments + second.moments, first.jacobian_sum + second.jacobian_sum
        )

    tail_values, moments, total = model.get_fitting_data().reduce(sketch_frame, merge_sketches)
    points, sizes = _fit_two_point_rules(moments)
    nodes, position = np.unique(np.concatenate([tail_values, unit * points]), return_inverse=True)
    masses = sum_by_code(position, np.concatenate([np.ones(len(tail_values)), sizes]), len(nodes)) / count
    centre = model.solution.working_root[0, :1] if is_centred else total / count
    extremes = float(tail_values.min()), float(tail_values.max())
    return ResidualDistribution(tuple(nodes.tolist()), tuple(masses.tolist()), *extremes, tuple(centre.tolist()))


def _split_tails(values: Floats, unit: float) -> tuple[Floats, Floats]:
    """Return the extreme `values`, and the binned moments of the others divided by `unit`, of shape (4, bins)."""
    if len(values) <= 2 * _TAIL_COUNT:
        return values, np.zeros((4, _BIN_COUNT))
    values = np.sort(values)
    middle = values[_TAIL_COUNT:-_TAIL_COUNT] / unit
    edges = middle.searchsorted(np.sinh((np.arange(1, _BIN_COUNT) - _BIN_COUNT // 2) / _BINS_PER_UNIT))
    counts = np.diff(edges, prepend=0, append=len(middle))
    distance, moments = middle - np.repeat(_BIN_CENTRES, counts), np.zeros((4, _BIN_COUNT))
    used = counts > 0
    moments[0], starts, powers = counts, np.append(0, edges)[used], distance
    for row in moments[1:]:
        row[used], powers = sum_sorted_groups(powers, starts), powers * distance
    return np.concatenate([values[:_TAIL_COUNT], values[-_TAIL_COUNT:]]), moments


def _fit_two_point_rules(moments: Floats) -> tuple[Floats, Floats]:
    """Return two points and their counts per bin, which match its mean, variance and skewness."""
    used = moments[0] > 0
    counts, (mean, square, cube) = moments[0, used], moments[1:, used] / moments[0, used]
    variance = square - mean**2
    varies = variance > _TIE_TOLERANCE * square
    deviation = np.sqrt(np.where(varies, variance, 0))
    half_skewness = (cube - 3 * mean * square + 2 * mean**3) / np.where(varies, 2 * deviation**3, np.inf)
    radius = np.hypot(1, half_skewness)
    points = _BIN_CENTRES[used] + mean + deviation * np.array([half_skewness - radius, half_skewness + radius])
    return points.ravel(), (counts * np.array([radius + half_skewness, radius - half_skewness]) / (2 * radius)).ravel()


@dataclass(frozen=True, eq=False)
class SmearingEstimator:
    """Evaluates the smearing estimate. The two `gauss_rules` replace `full_rule` in the rows where they agree."""

    scale: ResponseScale
    full_rule: _ResidualQuadrature
    gauss_rules: tuple[_ResidualQuadrature, ...]
    residual_range: tuple[float, float]
    mean_jacobian: Floats
    sigma: float
    df: float
    row_count: int

    def compute_mean(self, fit: Floats, weights: Floats | None) -> Floats:
        """Return the estimate for each value of `fit`. It is infinite or NaN where the mean does not exist."""
        return self._compute_moments(fit, weights, errors=False)[0]  # type: ignore[no-any-return]

    @np.errstate(all="ignore")
    def compute_mean_with_error(self, estimate: Floats, weights: Floats | None) -> tuple[Floats, Floats, Floats]:
        """Return the mean, its standard error and its skewness.

        `estimate` has three rows: the fit, its standard error, and its Jacobian's product with `mean_jacobian`. An
        error in the coefficients moves the fit and the residuals in opposite directions. The average over the residuals
        adds a sampling error, which may be correlated with that one and causes the skewness.
        """
        (fit, error, projection), row_count = estimate, self.row_count
        mean, slope, variance, covariance, *thirds = self._compute_moments(fit, weights, errors=True)
        width, length = 1.0 if weights is None else 1 / np.sqrt(weights), self.mean_jacobian @ self.mean_jacobian
        coefficient_variance = slope**2 * (error**2 + self.sigma**2 * (width**2 * length - 2 * width * projection))
        influence = (
            row_count * slope * (projection - width * length)
        )  # each residual's influence through the coefficients
        error = np.sqrt(np.maximum(coefficient_variance + (variance + 2 * influence * covariance) / self.df, 0))
        third = thirds[0] + influence * (3 * thirds[1] + influence * (3 * thirds[2] + influence * self._third_moment))
        return mean, error, np.nan_to_num(third / (row_count * row_count * error * error * error)).clip(-1, 1)

    @np.errstate(all="ignore")
    def estimate_mean(self, fit: Estimate) -> Estimate:
        """Return the mean for each value of `fit`, with a Jacobian that can be summed over rows.

        The average over the residuals has a sampling error. The part that is linear in them moves with the mean fitted
        value, so it follows any robust covariance. The remainder is one more independent parameter.
        """
        mean, slope, variance, covariance, *_ = self._compute_moments(fit.value, None, errors=True)
        regression = covariance / ((self.full_rule.masses @ self.full_rule.nodes**2) or 1)
        estimate = fit.map_values(mean, slope)
        estimate.jacobian[: len(self.mean_jacobian)] += np.outer(self.mean_jacobian, regression - slope)
        remainder = np.sqrt(np.maximum(variance - regression * covariance, 0) / self.df)
        return replace(estimate, jacobian=np.vstack([estimate.jacobian, remainder]))

    @property
    def _third_moment(self) -> float:
        return float(self.full_rule.masses @ self.full_rule.nodes**3)

    def _compute_moments(self, fit: Floats, weights: Floats | None, errors: bool) -> Floats:
        """Return rows of the inverse's mean and, if `errors`, its mean slope and its five `_compute_cross_moments`."""
        if weights is None and self.scale.exponential_rate is not None:
            return self._compute_exponential_moments(fit, self.scale.exponential_rate, errors)
        width = np.ones(len(fit)) if weights is None else 1 / np.sqrt(weights)
        if not self.gauss_rules:
            return self._integrate_residuals(self.full_rule, fit, width, errors)
        low_order_mean = self._integrate_residuals(self.gauss_rules[0], fit, width, errors=False)[0]
        result = self._integrate_residuals(self.gauss_rules[1], fit, width, errors)
        is_accurate = np.abs(result[0] - low_order_mean) <= _GAUSS_TOLERANCE * np.abs(result[0])
        for end, bound in zip(self.residual_range, self.scale.bounds, strict=True):
            if math.isfinite(bound):  # the Gauss rules cannot detect a kink or a nearby pole at the bound
                margin = 1 if np.isfinite(self.scale.apply_inverse(np.array([bound]))[0]) else _POLE_MARGIN
                is_accurate &= margin * abs(end) * width < np.abs(bound - fit.clip(*self.scale.bounds))
        needs_full_rule = ~is_accurate & np.isfinite(fit)
        result[:, needs_full_rule] = self._integrate_residuals(
            self.full_rule, fit[needs_full_rule], width[needs_full_rule], errors
        )
        return result

    def _integrate_residuals(self, rule: _ResidualQuadrature, fit: Floats, width: Floats, errors: bool) -> Floats:
        result, step = np.empty((7 if errors else 1, len(fit))), max(_CHUNK_ELEMENTS // len(rule.nodes), 1)
        for rows in (slice(start, start + step) for start in range(0, len(fit), step)):
            points = fit[rows] + rule.nodes[:, None] * width[rows]
            values = self.scale.apply_inverse(points.ravel()).reshape(points.shape)
            result[0, rows] = mean = rule.masses @ values
            if errors:
                slopes = self.scale.compute_inverse_slope(points.ravel(), values.ravel()).reshape(points.shape)
                result[1:, rows] = rule.masses @ slopes, *_compute_cross_moments(rule, values - mean)
        return result

    def _compute_exponential_moments(self, fit: Floats, rate: float, errors: bool) -> Floats:
        """Return `_compute_moments` for a log, under which smearing only shifts `fit` by a constant."""
        nodes, masses = self.full_rule
        largest = (rate * nodes).max()
        factors = np.exp(rate * nodes - largest)
        shifted = fit + (largest + np.log(masses @ factors)) / rate
        mean = self.scale.apply_inverse(shifted)
        if not errors:
            return mean[None]
        slope, relative = self.scale.compute_inverse_slope(shifted, mean), (factors / (masses @ factors) - 1) / rate
        square = slope * slope
        sizes = np.array([square, slope, square * slope, square, slope])
        return np.vstack([mean, slope, sizes * np.array(_compute_cross_moments(self.full_rule, relative))[:, None]])


def _compute_cross_moments(rule: _ResidualQuadrature, u: Floats) -> tuple[Floats, ...]:
    """Return the means of u^2, u e, u^3, u^2 e and u e^2 over the residuals e."""
    (nodes, masses), square = rule, u * u
    weighted_nodes = masses * nodes
    return (
        masses @ square,
        weighted_nodes @ u,
        masses @ (square * u),
        weighted_nodes @ square,
        (weighted_nodes * nodes) @ u,
    )


def correct_quantile_for_skewness(quantile: float, skewness: Floats) -> Floats:
    """Convert a symmetric `quantile` to that of a skewed mean's t statistic, by Hall's (1992) transformation."""
    shifted = quantile - skewness / 6
    root = np.cbrt(1 + skewness * shifted)
    return 3 * shifted / (1 + root + root * root)


def get_smearing_estimator(model: FittedModel, scale: ResponseScale, unit: float = 1.0) -> SmearingEstimator:
    """Return the cached estimator, with the residuals multiplied by `unit`, as for a row of weight 1 / unit^2."""

    def build_estimator() -> SmearingEstimator:
        distribution = get_residual_distribution(model)
        full_rule = _ResidualQuadrature(unit * np.array(distribution.nodes), np.array(distribution.masses))
        needs_gauss_rules = len(full_rule.nodes) > 2 * _TAIL_COUNT and (
            scale.exponential_rate is None or model.design.weights is not None
        )
        gauss_rules = tuple(_build_gauss_rule(full_rule, order) for order in _GAUSS_ORDERS) if needs_gauss_rules else ()
        residual_range, sizes = (
            (unit * distribution.minimum, unit * distribution.maximum),
            (model.statistics.residual_df or 1, model.counts.positive),
        )
        return SmearingEstimator(
            scale,
            full_rule,
            gauss_rules,
            residual_range,
            np.array(distribution.mean_jacobian),
            model.statistics.sigma,
            *sizes,
        )

    return model.get_or_build(("smearing rules", unit), build_estimator)


def _build_gauss_rule(rule: _ResidualQuadrature, order: int) -> _ResidualQuadrature:
    """Return the rule with `order` nodes and the first 2 order - 1 moments of `rule` (Golub and Welsch, 1969)."""
    _, alpha, beta = run_lanczos(rule.nodes, np.sqrt(rule.masses), order - 1)
    nodes, vectors = np.linalg.eigh(np.diag(alpha) + np.diag(beta, -1))
    return _ResidualQuadrature(nodes, vectors[0] ** 2)
