"""The candidate transforms that `suggest` tries for the response and for each numeric predictor.

Each has a `cost`: a complexity penalty, in parameters, in addition to its column count. The model's current transform
costs 0, and conventional transforms cost less than unusual ones.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from transreg.choose.boxcox import format_power_expression
from transreg.columns import Floats
from transreg.formula import deparse_expression, parse_expression
from transreg.formula.ast import Name
from transreg.transforms.powers import YeoJohnson, compute_boxcox_from_logs
from transreg.transforms.smooth_bases import build_cubic_margin

# These order forms that fit equally well by how easily their coefficients are explained.
IDENTITY_COST, COMMON_COST, LESS_COMMON_COST, RARE_COST = 0.4, 0.7, 0.8, 1.3
DEFAULT_BASIS_SIZE = 10  # the default k of s()

_COST_BY_POWER = {1.0: IDENTITY_COST, 0.0: COMMON_COST, 0.5: LESS_COMMON_COST, -1.0: LESS_COMMON_COST}
_RARER_POWERS = (2.0, 1 / 3, -0.5)
_MIN_CURVE_VALUES = 6  # distinct values; with fewer, a quadratic is nearly saturated
_LOG_SCALE_RANGE_RATIO = 20  # maximum / minimum above which curves in the predictor's log are considered
_MAX_MAGNITUDE = 1e50  # the square of a product of three such columns does not overflow
_MIN_DISTINCT_RESPONSES = 6  # with fewer, a power only re-spaces categories, and the density is misleading

ArrayFunction = Callable[[Floats], Floats]


class ColumnSample(NamedTuple):
    """A column's range over all training rows, and its sorted `sample` of values in the searched rows."""

    minimum: float
    maximum: float
    sample: Floats

    @property
    def distinct(self) -> Floats:
        return self.sample[np.diff(self.sample, prepend=-np.inf) > 0]

    @property
    def is_searchable(self) -> bool:
        """Whether the column has no missing or extreme value, and at least three distinct values."""
        return (
            max(-self.minimum, self.maximum) < _MAX_MAGNITUDE
            and bool(np.isfinite(self.minimum))
            and len(self.distinct) > 2
        )

    def map_values(self, increasing: ArrayFunction) -> ColumnSample:
        minimum, maximum = increasing(np.array([self.minimum, self.maximum])).tolist()
        return ColumnSample(minimum, maximum, increasing(self.sample))


class CandidateTerm(NamedTuple):
    """A term's formula `expression`, and a function from the predictor to its `column_count` columns."""

    expression: str
    apply: ArrayFunction
    column_count: int = 1


class PredictorTransform(NamedTuple):
    """A candidate: `main` replaces the predictor in every term, and `added` is an additional main effect.

    If `is_hinge`, the added columns are hinges on a grid, and the search interpolates between two adjacent ones.
    If `is_smooth`, they are a smooth's penalised columns, scaled so that its penalty is their coefficients' squared
    norm.
    """

    label: str
    cost: float
    main: CandidateTerm
    added: CandidateTerm | None = None
    is_hinge: bool = False
    is_smooth: bool = False

    @property
    def terms(self) -> list[str]:
        return [self.main.expression, *([self.added.expression] if self.added else [])]


class ResponseTransform(NamedTuple):
    """A candidate left side. `log_slope` is each row's log Jacobian; `parameter_count` counts an estimated power."""

    expression: str
    apply: ArrayFunction
    log_slope: ArrayFunction
    cost: float
    parameter_count: int = 0


@np.errstate(all="ignore")
def iter_predictor_candidates(
    name: str, values: ColumnSample, is_date: bool, allows_smooths: bool, allows_hinges: bool
) -> Iterator[PredictorTransform]:
    """Yield the identity and each transform that `values` allow."""
    x = deparse_expression(Name(name))
    scale = CandidateTerm(x, np.positive)
    yield PredictorTransform(x, IDENTITY_COST, scale)
    if values.minimum >= 0 and not is_date:
        log = CandidateTerm(f"log({x})", np.log) if values.minimum > 0 else CandidateTerm(f"log1p({x})", np.log1p)
        yield PredictorTransform(log.expression, COMMON_COST, log)
        yield PredictorTransform(f"sqrt({x})", LESS_COMMON_COST, CandidateTerm(f"sqrt({x})", np.sqrt))
        if values.minimum > 1 / _MAX_MAGNITUDE:
            yield PredictorTransform(f"I(1/{x})", RARE_COST, CandidateTerm(f"I(1/{x})", np.reciprocal))
        is_wide = values.maximum >= _LOG_SCALE_RANGE_RATIO * (values.minimum or 1)
        # A curve is decided by the rows in a long tail, so it is fitted on the scale that has the shorter one.
        if is_wide and _compute_tail_length(log.apply(values.sample)) < _compute_tail_length(values.sample):
            scale = log
    yield from _iter_curve_candidates(scale, values.map_values(scale.apply), allows_smooths, allows_hinges)


def _compute_tail_length(sample: Floats) -> float:
    """Return the largest distance of `sample` from its mean, in standard deviations."""
    return float(np.abs(sample - sample.mean()).max() / sample.std())


def _iter_curve_candidates(
    scale: CandidateTerm, values: ColumnSample, allows_smooths: bool, allows_hinges: bool
) -> Iterator[PredictorTransform]:
    """Yield a quadratic, a hinge and a smooth in `scale`. `values` are already on that scale."""
    text, apply_scale, distinct = scale.expression, scale.apply, values.distinct
    square = CandidateTerm(f"I({text}^2)", lambda x: apply_scale(x) ** 2)
    yield PredictorTransform(f"quadratic in {text}", IDENTITY_COST, scale, square)
    if len(distinct) < _MIN_CURVE_VALUES:
        return
    if allows_hinges and len(grid := _build_hinge_grid(values)) > 1:
        hinges = CandidateTerm(text, lambda x: np.maximum(apply_scale(x) - grid[:, None], 0), len(grid))
        yield PredictorTransform(f"hinge in {text}", LESS_COMMON_COST, scale, hinges, is_hinge=True)
    if allows_smooths:
        size, origin, span = min(2 * DEFAULT_BASIS_SIZE, len(distinct)), distinct[0], np.ptp(distinct)
        basis, penalty, _ = build_cubic_margin(np.quantile((distinct - origin) / span, np.linspace(0, 1, size)), False)
        scaled = basis.combine_columns(np.eye(size)[:-2] / np.sqrt(penalty[:-2, None]))
        columns = CandidateTerm(text, lambda x: scaled.evaluate_basis((apply_scale(x) - origin) / span), size - 2)
        yield PredictorTransform(f"s({text})", COMMON_COST, scale, columns, is_smooth=True)


def format_smooth(candidate: PredictorTransform, effective_df: float) -> str:
    """Return the term of a smooth `candidate`, with a k that does not constrain its `effective_df`."""
    assert candidate.added is not None
    size = candidate.added.column_count + 2
    if size >= DEFAULT_BASIS_SIZE and effective_df < DEFAULT_BASIS_SIZE - 2:
        size = DEFAULT_BASIS_SIZE
    return candidate.label if size == DEFAULT_BASIS_SIZE else f"s({candidate.main.expression}, k = {size})"


def _build_hinge_grid(values: ColumnSample) -> Floats:
    """Return candidate breakpoints: quantiles, and evenly spaced values that cover a long tail."""
    distinct = values.distinct
    quantiles = np.quantile(values.sample, np.linspace(0.05, 0.95, 10), method="nearest")
    evenly_spaced = distinct[distinct.searchsorted(np.linspace(quantiles[0], quantiles[-1], 6)[1:-1])]
    return np.unique(np.append(quantiles, evenly_spaced).clip(distinct[1], distinct[-2]))


def supports_power_search(values: ColumnSample) -> bool:
    return values.is_searchable and len(values.distinct) >= _MIN_DISTINCT_RESPONSES


@np.errstate(all="ignore")
def list_response_candidates(
    name: str, values: ColumnSample, has_intercept: bool, has_boundary_ties: bool, estimate: float | None
) -> list[ResponseTransform]:
    """Return the conventional powers that `values` allow, and any `estimate`. With zeros they are powers of y + 1.

    If `has_boundary_ties`, only powers from 0 to 1 are tried: others inflate the likelihood by compressing the ties.
    """
    y, is_positive = deparse_expression(Name(name)), values.minimum > 0
    base = Name(name) if is_positive else parse_expression(f"{y} + 1")
    costs = _COST_BY_POWER | dict.fromkeys(_RARER_POWERS, RARE_COST)
    if has_boundary_ties or not is_positive:
        allowed_powers = (
            (1.0,) if values.minimum < 0 else (1.0, 0.0, 0.5) if is_positive or has_intercept else (1.0, 0.0)
        )
        costs = {power: costs[power] for power in allowed_powers}
    centre = float(np.log(values.sample).mean()) if is_positive else None
    candidates = [
        ResponseTransform(
            y if power == 1 else format_power_expression(base, power),
            *_build_power_functions(power, centre, has_intercept),
            cost,
        )
        for power, cost in costs.items()
    ]
    if estimate is not None:
        candidates.append(
            ResponseTransform(
                format_estimated_power(name, values),
                *_build_power_functions(estimate, centre, has_intercept),
                COMMON_COST,
                1,
            )
        )
    bounds = np.array([values.minimum, values.maximum])
    return [candidate for candidate in candidates if np.abs(candidate.apply(bounds)).max() < _MAX_MAGNITUDE**2]


def format_estimated_power(name: str, values: ColumnSample) -> str:
    return f"{'boxcox' if values.minimum > 0 else 'yeojohnson'}({deparse_expression(Name(name))})"


def _build_power_functions(
    power: float, centre: float | None, has_intercept: bool
) -> tuple[ArrayFunction, ArrayFunction]:
    """Return `power` of y / exp(`centre`), which cannot overflow, and its log slope; for None, Yeo-Johnson's."""
    if centre is None:
        return YeoJohnson(power).apply, lambda y: (power - 1) * np.copysign(np.log1p(np.abs(y)), y)

    def apply_power(y: Floats) -> Floats:
        if has_intercept:
            return compute_boxcox_from_logs(np.log(y) - centre, power)
        return np.exp(power * (np.log(y) - centre)) / power if power else np.log(y)

    return apply_power, lambda y: (power - 1) * np.log(y) - power * centre
