"""B-splines and natural cubic splines, with the same bases as R's `bs` and `ns`.

A basis is stored as one polynomial per column and interval, in the distance from the interval's origin. The rows in
each interval then take one small matrix product, and a column is exactly zero outside its support.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats, Matrix, Value
from transreg.errors import TransregError, warn
from transreg.passes.quantiles import quantiles
from transreg.passes.scheduler import PassGenerator, measure
from transreg.printing.numbers import as_character
from transreg.transforms.aggregates import ColumnRangeStatistic
from transreg.transforms.arguments import (
    Argument,
    build_numbered_labels,
    describe_expression,
    parse_boolean_argument,
    parse_integer_argument,
    parse_vector_argument,
    require_numeric_column,
)
from transreg.transforms.expression import Expr, Transform, bind_transform
from transreg.transforms.registry import register

# Limits far above real use, which bound time and memory.
MAX_KNOTS = 1_000
MAX_SPLINE_DEGREE = 15
# Comparing each value with every edge beats binary search for many rows and few edges. The count must fit in int8.
_MIN_SCAN_ROWS, _MAX_SCAN_EDGES = 512, 100

Knots = tuple[float, ...]


class PiecewisePolynomial(NamedTuple):
    """A basis whose piece i covers edges[i] <= x < edges[i + 1], as a polynomial in x - origins[i].

    `coefficients` has shape (columns, degree + 1, pieces).
    """

    edges: Floats
    origins: Floats
    coefficients: Floats

    def evaluate_basis(self, x: Floats) -> Matrix:
        column_count, order, piece_count = self.coefficients.shape
        if not len(x):
            return Matrix(np.empty((column_count, 0)), build_numbered_labels(column_count))
        piece_indices = _locate_pieces(x, self.edges[1:-1])
        sort_order = piece_indices.argsort(kind="stable")
        bounds = piece_indices.searchsorted(np.arange(piece_count + 1, dtype=piece_indices.dtype), "left", sort_order)
        powers, basis = np.empty((max(order, 2), len(x))), np.empty((column_count, len(x)))
        powers[0] = 1
        np.subtract(x.take(sort_order, mode="clip"), self.origins.repeat(bounds[1:] - bounds[:-1]), out=powers[1])
        for k in range(2, order):
            np.multiply(powers[k - 1], powers[1], out=powers[k])  # 0 times NaN or Inf makes the whole row NaN
        for piece_index, (start, stop) in enumerate(pairwise(bounds.tolist())):
            if start < stop:
                np.matmul(
                    self.coefficients[:, :, piece_index].copy(), powers[:order, start:stop], out=basis[:, start:stop]
                )
        del powers  # lowers peak memory while the result is allocated
        inverse_order = np.empty_like(sort_order)
        inverse_order[sort_order] = np.arange(len(x))
        return Matrix(basis.take(inverse_order, axis=1, mode="clip"), build_numbered_labels(column_count))


def _locate_pieces(x: Floats, edges: Floats) -> Codes:
    """Return the number of `edges` at or below each of `x`, in an integer type narrow enough for NumPy's radix sort."""
    if len(x) < _MIN_SCAN_ROWS or len(edges) > _MAX_SCAN_EDGES:
        return edges.searchsorted(x, "right").astype(np.int16)
    reached = (x >= edges[:, None]).view(np.int8)  # ten times faster than binary search
    return np.asarray(reached.sum(axis=0, dtype=np.int8))


def _build_b_spline_basis(knots: Knots, boundary: Knots, degree: int) -> PiecewisePolynomial:
    """Return the B-spline basis of `degree`, by the Cox-de Boor recursion on polynomial coefficients.

    The two outer pieces extrapolate the polynomials at the `boundary`.
    """
    low, high = boundary
    knot_sequence = np.array(sorted(knots + boundary * (degree + 1)))
    starts = sorted({low, *(knot for knot in knots if low < knot < high)})
    origins = np.array([low, *starts, high])
    spans = knot_sequence.searchsorted([low, *starts, starts[-1]], "right") - 1
    local_knots = knot_sequence[spans + np.arange(1 - degree, degree + 1)[:, None]][:, None, :]
    knot_offsets = local_knots - origins
    nonzero_splines = np.zeros((1, degree + 1, len(spans)))
    nonzero_splines[0, 0] = 1
    for d in range(1, degree + 1):
        left, right = slice(degree - d, degree), slice(degree, degree + d)
        scaled = nonzero_splines / (local_knots[right] - local_knots[left])
        nonzero_splines = np.zeros((d + 1, *scaled.shape[1:]))
        nonzero_splines[:-1] = knot_offsets[right] * scaled
        nonzero_splines[:-1, 1:] -= scaled[:, :-1]
        nonzero_splines[1:] -= knot_offsets[left] * scaled
        nonzero_splines[1:, 1:] += scaled[:, :-1]
    coefficients = np.zeros((len(knots) + degree + 1, degree + 1, len(spans)))
    coefficients[spans + np.arange(-degree, 1)[:, None], :, np.arange(len(spans))] = nonzero_splines.transpose(0, 2, 1)
    return PiecewisePolynomial(np.array([-np.inf, *starts, high, np.inf]), origins, coefficients)


def _impose_constraint(coefficients: Floats, constraint: Floats) -> Floats:
    """Return the k - 1 orthonormal combinations of the k splines in `coefficients` that are orthogonal to `constraint`.

    They are the trailing rows of the Householder reflection of `constraint`, with the sign that R's `qr` chooses.
    """
    pivot, *others = constraint.tolist()
    norm = math.hypot(pivot, *others) * (-1 if pivot < 0 else 1)
    if norm == 0:
        return coefficients[1:]
    flat = coefficients.reshape(len(coefficients), -1)
    projection = (constraint / norm) @ flat + flat[0]
    return coefficients[1:] - ((constraint[1:, None] / (pivot + norm)) * projection).reshape(coefficients[1:].shape)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Spline(Transform):
    knots: Knots
    boundary: Knots

    @cached_property
    def pieces(self) -> PiecewisePolynomial:
        raise NotImplementedError

    def apply(self, x: Floats) -> Matrix:
        return self.pieces.evaluate_basis(x)

    def partial_derivatives(self) -> tuple[Transform]:
        return (_SplineSlope(self),)

    def knot_places(self) -> Knots:
        return self.knots

    def has_valid_state(self, *prototypes: Value) -> bool:
        low, high = self.boundary
        is_sorted = low < high and list(self.knots) == sorted(self.knots)
        return is_sorted and len(self.knots) <= MAX_KNOTS and all(map(math.isfinite, self.knots + self.boundary))


@dataclass(frozen=True)
class _SplineSlope(Transform):
    """The derivative of each column of `spline`. At a linear spline's knot, it is the mean of the one-sided values."""

    spline: Spline

    def apply(self, x: Floats) -> Matrix:
        edges, origins, coefficients = self.spline.pieces
        pieces = PiecewisePolynomial(edges, origins, coefficients[:, 1:] * np.arange(1, coefficients.shape[1])[:, None])
        right = pieces.evaluate_basis(x)
        if coefficients.shape[1] > 2:
            return right
        return replace(right, values=(right.values + pieces.evaluate_basis(np.nextafter(x, -np.inf)).values) / 2)


@dataclass(frozen=True)
class BSpline(Spline):
    saved_as = "bs"

    degree: int
    intercept: bool
    warning_label: str = ""  # the variable's name in the extrapolation warning, or "" for no warning

    @cached_property
    def pieces(self) -> PiecewisePolynomial:
        edges, origins, coefficients = _build_b_spline_basis(self.knots, self.boundary, self.degree)
        return PiecewisePolynomial(
            np.delete(edges, 1), origins[1:], coefficients[0 if self.intercept else 1 :, :, 1:].copy()
        )

    def apply(self, x: Floats) -> Matrix:
        low, high = self.boundary
        if self.warning_label and (is_outside := (x < low) | (x > high)).any() and np.isfinite(x[is_outside]).any():
            warn(
                f"{self.warning_label} goes beyond the range that bs() was fitted on, {as_character(low)} to "
                f"{as_character(high)}, where the curve is unreliable. ns() continues in a straight line."
            )
        return self.pieces.evaluate_basis(x)

    def has_valid_state(self, *prototypes: Value) -> bool:
        return super().has_valid_state() and 1 <= self.degree <= MAX_SPLINE_DEGREE


@dataclass(frozen=True)
class NaturalSpline(Spline):
    saved_as = "ns"

    intercept: bool

    @cached_property
    def pieces(self) -> PiecewisePolynomial:
        """The combinations of cubic B-splines with zero second derivative at the boundary, extrapolated linearly."""
        edges, origins, coefficients = _build_b_spline_basis(self.knots, self.boundary, 3)
        natural = coefficients[0 if self.intercept else 1 :]
        for piece_index in (0, -1):
            natural = _impose_constraint(natural, natural[:, 2, piece_index])
        natural[:, 2:, :: len(origins) - 1] = 0
        return PiecewisePolynomial(edges, origins, natural)


@dataclass(frozen=True)
class IntervalMask(Transform):
    """Replaces values outside [low, high] by NaN."""

    low: float
    high: float

    def apply(self, x: Floats) -> Floats:
        return np.where((x >= self.low) & (x <= self.high), x, np.nan)


@register("ns")
def learn_natural_spline(
    x: Argument,
    df: Argument = None,
    knots: Argument = None,
    intercept: Argument = False,
    Boundary_knots: Argument = None,
) -> PassGenerator[Expr]:
    has_intercept = parse_boolean_argument("intercept", intercept)
    inner, boundary = yield from _learn_knots(x, df, 1 + int(has_intercept), knots, Boundary_knots)
    if knots is None and inner and (inner[-1] == boundary[0] or inner[0] == boundary[1]):
        raise TransregError("so many values are tied that every knot falls on the boundary. Give knots.")
    if inner and inner[-1] >= boundary[1]:
        raise TransregError(f"the knots must lie between {' and '.join(map(as_character, boundary))}, the boundary.")
    return bind_transform(NaturalSpline(inner, boundary, has_intercept), require_numeric_column(x))


@register("bs")
def learn_b_spline(
    x: Argument,
    df: Argument = None,
    knots: Argument = None,
    degree: Argument = 3,
    intercept: Argument = False,
    Boundary_knots: Argument = None,
    warn_outside: Argument = True,
) -> PassGenerator[Expr]:
    values, has_intercept = require_numeric_column(x), parse_boolean_argument("intercept", intercept)
    spline_degree = parse_integer_argument("the degree", degree, 1, MAX_SPLINE_DEGREE)
    inner, boundary = yield from _learn_knots(x, df, spline_degree + int(has_intercept), knots, Boundary_knots)
    warning_label = (
        describe_expression(values)
        if parse_boolean_argument("warn.outside", warn_outside) and Boundary_knots is None
        else ""
    )
    return bind_transform(BSpline(inner, boundary, spline_degree, has_intercept, warning_label), values)


def _learn_knots(
    x: Argument, df: Argument, min_df: int, knots: Argument, boundary_knots: Argument
) -> PassGenerator[tuple[Knots, Knots]]:
    """Return the inner and boundary knots for `x`. `min_df` is the number of columns with no inner knot."""
    values = require_numeric_column(x)
    inner = tuple(sorted(parse_vector_argument("knots", knots, x)))
    boundary = tuple(sorted(parse_vector_argument("Boundary.knots", boundary_knots, x)))
    if len(inner) > MAX_KNOTS or not all(map(math.isfinite, inner + boundary)):
        raise TransregError(f"the knots must be finite, and there can be at most {MAX_KNOTS:,}.")
    if boundary_knots is not None and (len(boundary) != 2 or boundary[0] == boundary[1]):
        raise TransregError("Boundary.knots must be two different numbers.")
    knot_count = 0 if df is None or knots is not None else parse_integer_argument("df", df, 0, MAX_KNOTS) - min_df
    if knot_count < 0:
        warn(f"df is too small for this spline of {describe_expression(values)}, so {min_df} is used.")
    if knot_count > 0:
        probabilities = [k * (1 / (knot_count + 1)) for k in range(knot_count + 1)]
        quantile_values = yield from quantiles(
            bind_transform(IntervalMask(*boundary), values) if boundary else values, [*probabilities, 1.0]
        )
        if math.isnan(quantile_values[0]):
            raise TransregError(f"{describe_expression(values)} has no values to place the knots among.")
        boundary = boundary or (quantile_values[0], quantile_values[-1])
        inner = _shift_knots_from_boundary(quantile_values[1:-1], boundary)
    elif not boundary:
        boundary = yield from measure(ColumnRangeStatistic(finite=True), values)
    if not boundary[0] < boundary[1]:
        raise TransregError(
            f"a spline needs at least two distinct values, and {describe_expression(values)} has fewer."
        )
    return inner, boundary


def _shift_knots_from_boundary(knots: Knots, boundary: Knots) -> Knots:
    """Return `knots`, with those equal to a `boundary` knot moved 1/8 of the way to the nearest other knot, as in R."""
    for end, nearest in zip(boundary, (min, max), strict=True):
        if others := [knot for knot in knots if knot != end]:
            knots = tuple(end + (nearest(others) - end) / 8 if knot == end else knot for knot in knots)
    return knots
