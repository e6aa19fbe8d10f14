"""The profile likelihood of a power of the response, given the predictors.

A transformed value is an analytic function of the power. One pass regresses the response at twelve Chebyshev nodes,
and the residuals at any power between them are a known linear combination of those at the nodes. The axis of powers
is divided into tiles, narrow enough for about nine digits, and each tile's pass is made on first use.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import DataError
from transreg.linalg.r_factor import RFactor, compute_column_norms, solve_r_factor
from transreg.linalg.residual_factor import compute_residual_factor
from transreg.matrix.centring import CentredDesign
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, raise_row_errors
from transreg.models.model import FittedModel
from transreg.solvers.least_squares import factorize_with_columns
from transreg.sources.source import RowErrors, merge_row_errors
from transreg.transforms.powers import compute_boxcox_from_logs
lazy from transreg.solvers.variance_components.components import build_mixed_deviance_function

# Maps the weights of some responses, of shape (responses, n), to -2 log L of each of the n combinations.
type _DevianceFunction = Callable[[Floats], Floats]

_ORDERS = np.arange(12)
_NODES = np.cos(np.pi * (_ORDERS + 0.5) / len(_ORDERS))
_TO_SERIES = np.linalg.inv(np.polynomial.chebyshev.chebvander(_NODES, len(_ORDERS) - 1))
_GRID = np.linspace(-1, 1, 33)
_TILE_HALF_WIDTH = 2.5  # half a tile's width times the largest centred log
_LARGEST_EXPONENT = 300.0  # squares of anything larger would overflow
_CONVENTIONAL_POWERS = (1.0, 0.0, 0.5, -1.0, 2.0, 1 / 3, -0.5, -2.0, 3.0)  # simplest first


class LogSummary(NamedTuple):
    """For the rows with positive weight: their count, the sum of log weights, and the sum and range of log y."""

    row_count: int
    log_weights: float
    total: float
    minimum: float
    maximum: float

    def merge(self, other: LogSummary) -> LogSummary:
        sums = map(operator.add, self[:3], other[:3], strict=True)
        return LogSummary(*sums, min(self.minimum, other.minimum), max(self.maximum, other.maximum))  # type: ignore[call-arg]


def summarise_logs(logs: Floats, weights: Floats | None) -> LogSummary:
    log_weights = 0.0
    if weights is not None:
        logs, log_weights = logs[weights > 0], float(np.log(weights[weights > 0]).sum())
    return LogSummary(len(logs), log_weights, float(logs.sum()), logs.min(initial=np.inf), logs.max(initial=-np.inf))


@dataclass(frozen=True, eq=False)
class PowerProfile:
    """The profile likelihood of the untransformed response of `rows`. An offset is on the transformed scale."""

    rows: FittingData
    basis: CentredDesign
    family: str
    logs: LogSummary
    penalty: Floats | None = None  # of a gam, whose profile has the penalised sum of squares
    _r_factors: dict[int, RFactor] = field(default_factory=dict)  # shared between penalties
    _tiles: dict[int, _DevianceFunction] = field(default_factory=dict, init=False)

    def with_penalty(self, penalty: Floats | None) -> PowerProfile:
        """Return the profile under another `penalty`, which repeats no pass."""
        return replace(self, penalty=penalty)

    @cached_property
    def estimate(self) -> float:
        """The maximum likelihood power, bracketed by doubling steps over tiles and then by bisection."""
        below, above, tile_index = -math.inf, math.inf, 0
        while True:
            middle = self._get_tile_centre(tile_index)
            if abs(middle) > self._max_power:
                raise DataError(f"the likelihood of a power of {self.label} has no maximum. Give a power of your own.")
            best_index = int(np.argmax(self._evaluate_tile(tile_index, _GRID)))
            left, right = _GRID[max(best_index - 1, 0)], _GRID[min(best_index + 1, len(_GRID) - 1)]

            def compute_slope(position: float, tile_index: int = tile_index) -> float:
                return float(np.diff(self._evaluate_tile(tile_index, np.array([position - 1e-5, position + 1e-5])))[0])

            if compute_slope(left) > 0 > compute_slope(right):
                return self._snap_to_conventional(middle + self._half_width * _find_root(compute_slope, left, right))
            below, above = (tile_index, above) if best_index else (below, tile_index)
            if 0 < best_index < len(_GRID) - 1 or above - below == 1:
                return float(middle + self._half_width * _GRID[best_index])
            tile_index = (
                int((below + above) // 2) if above - below < math.inf else 2 * tile_index + (1 if best_index else -1)
            )

    @property
    def label(self) -> str:
        assert self.rows.design.response is not None
        return self.rows.design.response.label

    def compute_log_likelihood(self, powers: Any) -> Floats:
        """Return the profile log-likelihood of the untransformed response at each of `powers`."""
        positions = (np.atleast_1d(powers) - self._get_tile_centre(0)) / self._half_width
        tile_indices, result = np.rint(positions / 2).astype(int), np.empty(len(positions))
        for tile_index in set(tile_indices.tolist()):
            result[tile_indices == tile_index] = self._evaluate_tile(
                tile_index, positions[tile_indices == tile_index] - 2 * tile_index
            )
        return result

    def select_representable(self, powers: Floats) -> Floats:
        """Return those `powers` at which the transformed values do not overflow."""
        return powers[np.abs(powers) <= self._max_power]

    def compute_interval(self, drop: float) -> tuple[float, float]:
        """Return the powers at which the log-likelihood is `drop` below its maximum, or infinity if it never is."""
        floor = self.compute_log_likelihood(self.estimate)[0] - drop

        def find_limit(step: float) -> float:
            near = self.estimate
            while abs(far := self.estimate + step) < self._max_power:
                if self.compute_log_likelihood(far)[0] < floor:
                    return _find_root(lambda power: self.compute_log_likelihood(power)[0] - floor, near, far)
                near, step = far, 2 * step
            return math.copysign(math.inf, step)

        step = self._half_width / self.logs.row_count**0.5 / 4
        return find_limit(-step), find_limit(step)

    def choose_conventional_power(self, low: float, high: float) -> float:
        """Return the simplest conventional power in [`low`, `high`], or else the shortest rounding of the estimate."""
        roundings = (round(self.estimate, digits) for digits in range(15))
        return next((power for power in (*_CONVENTIONAL_POWERS, *roundings) if low <= power <= high), self.estimate)

    def count_significant_digits(self, power: float) -> float:
        """Return the number of significant digits of the response's variation in (y^power - 1) / power."""
        rate = float(self._get_exponent_rates(np.array(power)))
        if rate * self._centre > _LARGEST_EXPONENT:
            return 0.0
        return 16.0 + min(0.0, rate * self._centre + math.log(abs(rate) * self._max_deviation or 1.0)) / math.log(10)

    @cached_property
    def geometric_mean(self) -> float:
        """The geometric mean of the response's magnitude."""
        return math.exp(abs(self._centre) if self.family == "yeojohnson" else self._centre)

    @cached_property
    def _centre(self) -> float:
        """The mean log, which removes the units, or 0 if Yeo-Johnson has responses of both signs."""
        mixed = self.family == "yeojohnson" and self.logs.minimum < 0 < self.logs.maximum
        return 0.0 if mixed else self.logs.total / self.logs.row_count

    @cached_property
    def _max_deviation(self) -> float:
        return max(self.logs.maximum - self._centre, self._centre - self.logs.minimum)

    @cached_property
    def _half_width(self) -> float:
        return _TILE_HALF_WIDTH / self._max_deviation

    @cached_property
    def _max_power(self) -> float:
        design = self.rows.design
        units_cancel = design.terms.has_constant and not design.offsets
        return _LARGEST_EXPONENT / max(self._max_deviation, 0 if units_cancel else abs(self._centre))

    def _get_tile_centre(self, number: int) -> float:
        return min(0.5, self._half_width / 2) + 2 * number * self._half_width

    def _get_exponent_rates(self, powers: Floats) -> Floats:
        """Return the multiplier of `_centre` in the exponent, for each of `powers`."""
        return powers - 2 if self.family == "yeojohnson" and self._centre < 0 else powers

    def _snap_to_conventional(self, power: float) -> float:
        """Return the conventional power within rounding error of `power`, or else `power`."""
        return next(
            (known for known in _CONVENTIONAL_POWERS if abs(known - power) < 1e-8 * min(self._half_width, 1)),
            float(power),
        )

    @np.errstate(all="ignore")
    def _evaluate_tile(self, tile_index: int, positions: Floats) -> Floats:
        """Return the log-likelihood at `positions`, from -1 to 1, in the tile `tile_index`."""
        if tile_index not in self._tiles:
            self._tiles[tile_index] = self._regress_tile(tile_index)
        powers = self._get_tile_centre(tile_index) + self._half_width * positions
        weights, rates = (
            _TO_SERIES.T @ np.cos(np.outer(_ORDERS, np.arccos(positions + 0j))).real,
            self._get_exponent_rates(powers),
        )
        if self._needs_uncentring:  # in units of exp(rate * centre)
            constant = [compute_boxcox_from_logs(np.array(self._centre), -rate) for rate in rates]
            weights = np.vstack([weights, constant, -np.exp(-rates * self._centre)])
        count, log_weights, total = self.logs[:3]
        normal = (log_weights - self._tiles[tile_index](weights)) / 2 - count * rates * self._centre
        return np.nan_to_num(normal + (powers - 1) * total, nan=-np.inf, neginf=-np.inf)

    @property
    def _needs_uncentring(self) -> bool:
        return bool(self.rows.design.offsets) or not self.rows.design.terms.has_constant

    def _regress_tile(self, tile_index: int) -> _DevianceFunction:
        """Return the deviance function of the responses: one for each node, and then any constant and offset."""
        family, centre, powers = (
            self.family,
            self._centre,
            self._get_tile_centre(tile_index) + self._half_width * _NODES,
        )
        response_count = len(powers) + 2 * self._needs_uncentring

        def evaluate_responses(frame: ModelFrame) -> Floats:
            logs = _compute_signed_logs(frame, family)
            rates = powers[:, None]
            if family == "yeojohnson":
                rates = rates - 2.0 * (centre < 0 if centre else logs < 0)
            rates = np.where(rates == 0, 1e-100, rates)
            logs -= centre
            if frame.weights is not None:
                logs[frame.weights == 0] = 0  # these may lie far outside the range
            columns = np.empty((response_count, frame.size))
            nodes = np.multiply(rates, logs, out=columns[: len(powers)])
            np.expm1(nodes, out=nodes)
            nodes *= 1 / rates
            if response_count > len(powers):
                columns[-2], columns[-1] = 1, 0 if frame.offset is None else frame.offset
            return columns

        if self.rows.design.random:
            return build_mixed_deviance_function(self.rows, self.basis, evaluate_responses, response_count)
        if tile_index not in self._r_factors:
            self._r_factors[tile_index] = factorize_with_columns(
                self.rows, self.basis, evaluate_responses, response_count
            )
        triangle = self._r_factors[tile_index].add_penalty(self.penalty)
        if triangle.row_count < triangle.width + 2 and triangle.row_count < solve_r_factor(triangle).rank + 2:
            raise DataError(f"estimating a power of {self.label} would leave no residual degrees of freedom.")
        residual_factor = compute_residual_factor(triangle)
        if not residual_factor.any():
            raise DataError(f"the model fits every power of {self.label} perfectly, so none can be chosen.")
        return partial(_compute_normal_deviances, residual_factor, self.logs.row_count)


def _compute_normal_deviances(residual_factor: Floats, row_count: int, weights: Floats) -> Floats:
    """Return -2 log L of least squares for each column of `weights`, given the R factor of the responses' residuals."""
    log_norms = np.log(np.maximum(compute_column_norms(residual_factor @ weights), 1e-300))
    return row_count * (math.log(2 * math.pi / row_count) + 1 + 2 * log_norms)


def build_model_power_profile(model: FittedModel, rows: FittingData, family: str) -> PowerProfile:
    """Return the profile for the response of `rows`, given the columns of `model`."""
    return build_power_profile(rows, model.basis, family).with_penalty(model.penalty)


def build_power_profile(rows: FittingData, basis: CentredDesign, family: str) -> PowerProfile:
    """Return the profile for the response of `rows`, after one pass that validates it and finds its range."""
    assert rows.design.response is not None
    label = rows.design.response.label

    def summarise_frame(frame: ModelFrame) -> tuple[LogSummary, RowErrors]:
        logs, row_errors = _compute_signed_logs(frame, family), dict(frame.row_errors)
        if not np.isfinite(logs).all():
            message = f"Box-Cox needs positive values, and {label} is zero or negative in"
            advice = f'. Yeo-Johnson takes any value: use yeojohnson({label}) ~ ... or boxcox(m, family="yeojohnson").'
            row_errors[message, advice] = frame.block.sample_rows(frame.get_block_indices(~np.isfinite(logs)))
        return summarise_logs(logs, frame.weights), row_errors

    logs, row_errors = rows.reduce(summarise_frame, lambda a, b: (a[0].merge(b[0]), merge_row_errors(a[1], b[1])))
    raise_row_errors(row_errors)
    if logs.minimum == logs.maximum:
        raise DataError(f"{label} is constant, so no power of it can be chosen.")
    return PowerProfile(rows, replace(basis, design=rows.design), family, logs)


def _compute_signed_logs(frame: ModelFrame, family: str) -> Floats:
    """Return the values L for which the log Jacobian of the transformation is (power - 1) L."""
    y = frame.response
    assert y is not None
    return np.log(y) if family == "boxcox" else np.copysign(np.log1p(np.abs(y)), y)


def _find_root(function: Callable[[float], float], low: float, high: float) -> float:
    from scipy.optimize import brentq

    return float(brentq(function, low, high, xtol=abs(high - low) * 1e-11, disp=False))
