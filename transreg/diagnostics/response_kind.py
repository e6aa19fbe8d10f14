"""Classification of a response from its values (binary, proportion, count, often zero), and the family for each."""

import math
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.formula import deparse_expression
from transreg.formula.ast import Name
from transreg.linalg.distributions import compute_chi_squared_p_value
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.models.response_model import Support
from transreg.models.scale import ResponseScale

_MIN_TIED_FRACTION = 0.05  # of the rows
_MIN_TIED_ROWS = 3  # two equal values in a small sample are only rounding
# Upper limits on the mean of an integer response: likely a count, certainly one given many zeros, possibly one.
_MAX_LIKELY_COUNT_MEAN, _MAX_ZERO_HEAVY_COUNT_MEAN, _MAX_COUNT_MEAN = 30, 100, 1000


class ResponseSummary(NamedTuple):
    """Mergeable statistics of the response variable over rows with positive weight.

    `lowest_values` has up to three smallest distinct values. `has_integer_successes` is true if the weights and the
    products of response and weight are all integers.
    """

    row_count: int
    total: float
    lowest_values: tuple[float, ...]
    minimum_count: int
    maximum: float
    maximum_count: int
    is_integer: bool
    has_integer_successes: bool

    @property
    def minimum(self) -> float:
        return self.lowest_values[0] if self.lowest_values else math.inf

    @property
    def is_binary(self) -> bool:
        return len(self.lowest_values) == 2

    @property
    def has_tied_minimum(self) -> bool:
        return self.minimum_count >= max(
            _MIN_TIED_FRACTION * self.row_count, _MIN_TIED_ROWS - 1 if self.minimum == 0 else _MIN_TIED_ROWS
        )

    @property
    def has_tied_maximum(self) -> bool:
        return self.maximum_count >= max(_MIN_TIED_FRACTION * self.row_count, _MIN_TIED_ROWS)

    def merge(self, other: ResponseSummary) -> ResponseSummary:
        lowest, maximum = (
            tuple(sorted({*self.lowest_values, *other.lowest_values})[:3]),
            max(self.maximum, other.maximum),
        )
        return ResponseSummary(
            self.row_count + other.row_count,
            self.total + other.total,
            lowest,
            sum(summary.minimum_count for summary in (self, other) if summary.lowest_values[:1] == lowest[:1]),
            maximum,
            sum(summary.maximum_count for summary in (self, other) if summary.maximum == maximum),
            self.is_integer and other.is_integer,
            self.has_integer_successes and other.has_integer_successes,
        )


class ResponseKind(NamedTuple):
    """A type of response and its `family`. `evidence` completes a sentence that starts with the response's name.

    If `is_certain`, the values imply this type; if `is_likely`, they suggest it; otherwise they are only compatible.
    """

    name: str
    family: str
    evidence: str
    is_certain: bool = True
    is_likely: bool = True

    @property
    def reason(self) -> str:
        """The reason why a linear model is unsuitable."""
        if self.family.endswith("binomial"):
            return "a linear model can predict impossible values, and its errors cannot be normal or of even spread"
        return "no transformation can spread out those zeros, and a log's answers would depend on the constant added"

    def format_left_side(self, model: FittedModel, values: ResponseSummary) -> str:
        """Return the formula's left side in the form that `family` requires."""
        if self.name == "proportion" and values.maximum > 1:
            return deparse_expression(model.response)
        name = model.response_scale.variable
        left = deparse_expression(Name(name)) if name in model.design.inputs else name
        return f"I({left} == {values.maximum:.15g})" if values.is_binary and values.lowest_values != (0, 1) else left


def get_free_dispersion_family(model: FittedModel, dispersion: float) -> str | None:
    """Return the counterpart of the model's family that allows `dispersion` to differ from 1, or None."""
    response_model = model.response_model
    if not response_model.has_equal_dispersion_assumption:
        return None
    if response_model.support is Support.COUNT:
        # Model kind: the negbin family cannot be fitted with absorbed factors.
        supports_negbin = model.design.weights is None and not model.design.terms.absorbed
        return "negbin" if dispersion > 1 and supports_negbin else "quasipoisson"
    return "quasibinomial"


def summarise_response(model: FittedModel, scale: ResponseScale | None = None) -> ResponseSummary:
    """Return the `ResponseSummary` of the variable of `scale`, by default the model's response scale, in one pass."""
    observed = (scale or model.response_scale).get_observed

    def summarise_frame(frame: ModelFrame) -> ResponseSummary:
        y, weights = observed(frame), frame.weights
        if weights is not None:
            y, weights = y[weights > 0], weights[weights > 0]
        lowest: list[float] = []
        remaining = y
        while len(lowest) < 3 and len(remaining):
            lowest.append(float(remaining.min()))
            remaining = remaining[remaining > lowest[-1]]
        maximum, is_integer = float(y.max(initial=-np.inf)), bool((y == np.round(y)).all())
        tie_counts = (int((y == end).sum()) for end in (lowest[0] if lowest else np.nan, maximum))
        has_integer_successes = (
            is_integer if weights is None else _is_integer_valued(weights) and _is_integer_valued(y * weights)
        )
        return ResponseSummary(
            len(y),
            float(y.sum()),
            tuple(lowest),
            next(tie_counts),
            maximum,
            next(tie_counts),
            is_integer,
            has_integer_successes,
        )

    return model.get_fitting_data().reduce(summarise_frame, ResponseSummary.merge)


def classify_response(model: FittedModel, values: ResponseSummary) -> ResponseKind | None:
    """Return the kind of response, or None for a continuous measurement or a model with a non-gaussian family."""
    if not model.response_model.is_gaussian:
        return None
    minimum, maximum, zero_percentage = values.minimum, values.maximum, f"{values.minimum_count / values.row_count:.0%}"
    binomial = "binomial" if values.has_integer_successes else "quasibinomial"
    if values.is_binary:
        family = binomial if model.design.weights else "binomial"
        return ResponseKind("binary", family, f"takes only the values {minimum:g} and {maximum:g}")
    if minimum < 0:
        return None
    is_often_zero = minimum == 0 and values.has_tied_minimum
    if maximum <= 1 and (maximum > 0.5 or values.has_integer_successes):
        has_boundary_ties = is_often_zero or (maximum == 1 and values.has_tied_maximum)
        return ResponseKind(
            "proportion", binomial, "lies between 0 and 1", has_boundary_ties or values.has_integer_successes
        )
    if maximum <= 100 and _is_percentage(model):
        has_boundary_ties = is_often_zero or (maximum == 100 and values.has_tied_maximum)
        return ResponseKind(
            "proportion",
            "quasibinomial",
            f"{'is' if has_boundary_ties else 'looks like'} a percentage",
            has_boundary_ties,
        )
    mean = values.total / values.row_count
    may_be_count = (
        values.is_integer and maximum - minimum > minimum and (is_often_zero or not _is_underdispersed(model, mean))
    )
    if may_be_count and mean <= (_MAX_ZERO_HEAVY_COUNT_MEAN if is_often_zero else _MAX_COUNT_MEAN):
        family = "quasipoisson" if model.design.weights else "poisson"
        evidence = f"is a count, with zeros in {zero_percentage} of rows" if is_often_zero else "has only whole numbers"
        return ResponseKind("count", family, evidence, is_often_zero, is_often_zero or mean <= _MAX_LIKELY_COUNT_MEAN)
    return (
        ResponseKind("often zero", "quasipoisson", f"is zero in {zero_percentage} of rows") if is_often_zero else None
    )


def _is_underdispersed(model: FittedModel, mean: float) -> bool:
    """Return whether the residual variance is significantly below `mean`, as for a rounded measurement."""
    if model.design.weights or model.statistics.residual_df < 1 or not mean > 0:
        return False
    scale = model.response_scale
    slope = float(scale.compute_slope(np.array([mean]))[0]) if model.response_model.has_additive_errors else 1.0
    variance = (model.statistics.sigma / slope) ** 2
    return bool(
        compute_chi_squared_p_value(model.statistics.residual_df * variance / mean, model.statistics.residual_df)
        > 0.999
        and variance < 0.8 * mean
    )


def _is_percentage(model: FittedModel) -> bool:
    """Return whether the left side is the response variable divided by 100."""
    scale, ends = model.response_scale, np.array([0.0, 100.0])
    return scale.is_linear and np.allclose(scale.apply_forward(ends), [0, 1])


def _is_integer_valued(numbers: Floats) -> bool:
    return bool(np.allclose(numbers, np.round(numbers), rtol=0, atol=1e-6))
