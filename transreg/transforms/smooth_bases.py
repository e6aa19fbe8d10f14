"""The bases of penalised smooths: cubic regression splines and thin plate regression splines.

Each builder returns a `Margin` whose penalty is diagonal, with the unpenalised columns last and the constant last of
all. See Wood (2017), sections 5.3 and 5.5, and Wood (2003).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
lazy import scipy

from transreg.columns import Codes, Floats
from transreg.linalg.group_sums import sum_sorted_groups

_BUCKET_COUNT = 2**15  # of the table that replaces most binary searches in a block with more rows than an eighth of it
_MAX_DENSE_KNOTS = 100  # with more knots, Lanczos iteration is faster than a full eigendecomposition
_KERNEL_CHUNK_VALUES = 2**17


@dataclass(frozen=True, eq=False)
class CubicBasis:
    """Piecewise cubic columns. `coefficients` has shape (len(knots) + 1, 4, columns).

    Piece i ends at knots[i], and is a polynomial in the distance from the previous knot, or from the first knot if i is
    0. A cyclic basis repeats with period knots[-1] - knots[0].
    """

    knots: Floats
    coefficients: Floats
    is_cyclic: bool = False

    dimension: ClassVar[int] = 1

    @property
    def column_count(self) -> int:
        return int(self.coefficients.shape[2])

    def evaluate_basis(self, x: Floats) -> Floats:
        """Return the columns at `x`, of shape (columns, rows), as the product of a sparse matrix of powers."""
        table = np.ascontiguousarray(self.coefficients.reshape(-1, self.column_count).T)
        pieces = self._locate_pieces(x := self._wrap_cycle(x))
        distances = x - self._origins.take(pieces, mode="clip")
        powers = np.empty((len(x), 4))
        powers[:, 0], powers[:, 1] = 1, distances
        np.multiply(distances, distances, out=powers[:, 2])
        np.multiply(powers[:, 2], distances, out=powers[:, 3])
        indices = np.arange(table.shape[1], dtype=np.int32).reshape(-1, 4).take(pieces, axis=0, mode="clip")
        row_starts = np.arange(0, powers.size + 1, 4, dtype=np.int32)
        sparse = scipy.sparse.csr_array((powers.ravel(), indices.ravel(), row_starts), (len(x), table.shape[1]))
        result = np.empty((len(table), len(x)))
        for column, coefficients in zip(result, table, strict=True):  # one product of all would need transposing
            column[:] = sparse @ coefficients
        return result

    def sum_columns(self, x: Floats) -> Floats:
        """Return the sum of each column over `x`, from the sums of powers in each piece."""
        distances = np.sort(self._wrap_cycle(x))  # sorting is cheaper than locating each row
        bounds = np.concatenate([[0], distances.searchsorted(self.knots), [len(x)]])
        pieces = np.flatnonzero(counts := np.diff(bounds))
        distances -= self._origins.repeat(counts)
        squares = distances * distances
        sums = [sum_sorted_groups(power, bounds[pieces]) for power in (distances, squares, squares * distances)]
        return np.asarray(np.einsum("pi,ipc->c", np.array([counts[pieces], *sums]), self.coefficients[pieces]))

    def evaluate_slope(self, position: int, x: Floats) -> Floats:
        """Return the derivative of each column at `x`."""
        derivative = np.roll(self.coefficients * np.arange(4)[:, None], -1, axis=1)
        return replace(self, coefficients=derivative).evaluate_basis(x)

    def combine_columns(self, combination: Floats) -> CubicBasis:
        """Return the basis `combination` @ self."""
        table = self.coefficients.reshape(-1, self.coefficients.shape[2]) @ combination.T
        return replace(self, coefficients=table.reshape(-1, 4, len(combination)))

    @cached_property
    def _origins(self) -> Floats:
        return np.append(self.knots[0], self.knots)

    def _wrap_cycle(self, x: Floats) -> Floats:
        return self.knots[0] + (x - self.knots[0]) % (self.knots[-1] - self.knots[0]) if self.is_cyclic else x

    def _locate_pieces(self, x: Floats) -> Codes:
        """Return the number of knots at or below each of `x`."""
        if 8 * len(x) < _BUCKET_COUNT:
            return self.knots.searchsorted(x, "right")
        pieces: Codes = self._piece_by_bucket.take(self._locate_buckets(x), mode="clip")
        unresolved = np.flatnonzero(pieces < 0)
        pieces[unresolved] = self.knots.searchsorted(x[unresolved], "right")
        return pieces

    @np.errstate(invalid="ignore")
    def _locate_buckets(self, x: Floats) -> Codes:
        """Return the bucket of each of `x`. Beyond the knots it is out of range, and clipping it gives a valid piece or
        -1.
        """
        positions: Floats = x - self.knots[0]
        positions *= _BUCKET_COUNT / (self.knots[-1] - self.knots[0])
        return positions.astype(np.intp)

    @cached_property
    def _piece_by_bucket(self) -> Codes:
        """The piece of each equal-width bucket, or -1 if the bucket contains a knot."""
        knot_counts = np.bincount(self._locate_buckets(self.knots), minlength=_BUCKET_COUNT + 1)
        return np.where(knot_counts > 0, -1, knot_counts.cumsum())


@dataclass(frozen=True, eq=False)
class RadialBasis:
    """Functions of two variables: `coefficients` times r^2 log r for each knot, and then x, z and 1.

    The variables are first shifted by `centre`, as `knots`, of shape (2, knots), already is.
    """

    knots: Floats
    coefficients: Floats
    centre: Floats

    dimension: ClassVar[int] = 2

    @property
    def column_count(self) -> int:
        return len(self.coefficients)

    def evaluate_basis(self, *values: Floats) -> Floats:
        """Return the columns, of shape (columns, rows)."""
        return self._apply_coefficients(
            values,
            lambda points: np.vstack([_compute_radial_kernel(self.knots, points), points, np.ones(points.shape[1])]),
        )

    def evaluate_slope(self, position: int, *values: Floats) -> Floats:
        """Return the derivative of each column in the variable at `position`."""

        def differentiate_terms(points: Floats) -> Floats:
            differences = points[:, None] - self.knots[:, :, None]
            squares = np.maximum((differences**2).sum(axis=0), np.finfo(float).tiny)
            linear = np.eye(3)[:, [position]] * np.ones(points.shape[1])
            return np.vstack([differences[position] * (np.log(squares) + 1), linear])

        return self._apply_coefficients(values, differentiate_terms)

    def combine_columns(self, combination: Floats) -> RadialBasis:
        """Return the basis `combination` @ self."""
        return replace(self, coefficients=combination @ self.coefficients)

    def _apply_coefficients(self, values: tuple[Floats, ...], evaluate_terms: Callable[[Floats], Floats]) -> Floats:
        points = np.array(np.broadcast_arrays(*values)) - self.centre[:, None]
        result, step = np.empty((len(self.coefficients), points.shape[1])), _KERNEL_CHUNK_VALUES // self.knots.shape[1]
        for start in range(0, points.shape[1], step + 1):
            chunk = slice(start, start + step + 1)
            result[:, chunk] = self.coefficients @ evaluate_terms(points[:, chunk])
        return result


type SmoothBasis = CubicBasis | RadialBasis


class Margin(NamedTuple):
    """A basis whose roughness is sum(`penalty` * coefficients^2), up to a constant factor.

    `to_conventional` @ `basis` is the published basis of the same functions, in mgcv's order.
    """

    basis: SmoothBasis
    penalty: Floats
    to_conventional: Floats


def build_cubic_margin(knots: Floats, is_cyclic: bool) -> Margin:
    """Return the natural or cyclic cubic splines with these `knots`, penalised by the integral of f''(x)^2."""
    widths, count = np.diff(knots), len(knots) - is_cyclic
    left = np.eye(count)[: len(widths)]
    right = np.roll(left, 1, axis=1)  # row i selects the value at the end of interval i
    chords = (right - left) / widths[:, None]
    # Continuity of f' gives B f'' = D f. A natural spline has f'' = 0 at both ends.
    free = slice(None) if is_cyclic else slice(1, -1)
    jumps = (left.T @ chords - right.T @ chords)[free]
    moments = ((left.T * widths) @ (2 * left + right) + (right.T * widths) @ (left + 2 * right))[free, free] / 6
    curvatures = np.zeros((count, count))
    curvatures[free] = np.linalg.solve(moments, jumps)
    start, end, widths = left @ curvatures, right @ curvatures, widths[:, None]
    inner = np.stack([left, chords - widths * (2 * start + end) / 6, start / 2, (end - start) / (6 * widths)], axis=1)
    coefficients = np.pad(inner, ((1, 1), (0, 0), (0, 0)))
    coefficients[0, :2] = inner[0, :2]
    coefficients[-1, :2] = right[-1], chords[-1] + widths[-1] * (start[-1] + 2 * end[-1]) / 6
    null_space = np.ones((1, count)) if is_cyclic else np.array([np.ones(count), knots - knots.mean()])
    return _diagonalise_penalty(CubicBasis(knots, coefficients, is_cyclic), jumps.T @ curvatures[free], null_space)


def build_thin_plate_margin(knots: Floats, size: int, means: Floats, deviations: Floats) -> Margin:
    """Return the thin plate regression spline of `size` columns for `knots`, of shape (1 or 2, knots).

    The kernel matrix E is truncated to its leading eigenvectors U, and the weights U d of the kernels are constrained
    to be orthogonal to the linear functions. The linear columns are standardised by `means` and `deviations`.
    """
    dimension, knot_count = knots.shape
    scale = float(deviations[0]) if dimension == 1 else 1.0  # in two dimensions the truncation depends on the units
    points = (knots - means[:, None]) / scale
    if dimension == 1:
        powers = _compute_powers(points[0])
        values, vectors = _find_leading_eigenvectors(
            lambda weights: _multiply_cubic_kernel(powers, weights), points, size
        )
    else:
        values, vectors = _find_leading_eigenvectors(_compute_radial_kernel(points, points).__rmatmul__, points, size)
    linear = np.vstack([points, np.ones(knot_count)])
    allowed = np.linalg.qr((linear @ vectors).T, "complete")[0][:, len(linear) :]
    penalty, axes = np.linalg.eigh(allowed.T * values @ allowed)
    norms = np.linalg.norm(values[:, None] * (allowed @ axes), axis=0) / knot_count**0.5
    weights = (vectors @ (allowed @ axes / norms)).T
    penalty = np.pad(np.abs(penalty) / norms**2, (0, len(linear)))
    # Conventionally the constraints are absorbed in order of increasing eigenvalue, and the constant precedes x.
    order, linear_order = values.argsort(), np.roll(np.eye(len(linear)), 1, axis=0)
    absorbed = np.linalg.qr((linear_order @ linear @ vectors).T[order], "complete")[0][:, :dimension:-1]
    to_conventional = np.zeros((size, size))
    to_conventional[: len(axes), : len(axes)] = absorbed.T @ allowed[order] @ axes * norms
    to_conventional[len(axes) :, len(axes) :] = linear_order
    if dimension == 2:
        linear_scales = np.diag(np.append(1 / deviations, 1))
        return Margin(
            RadialBasis(points, scipy.linalg.block_diag(weights, linear_scales), means), penalty, to_conventional
        )
    coefficients = np.zeros((knot_count + 1, 4, size))
    coefficients[:, :, :-2] = _expand_cubic_kernels(points[0], weights)
    coefficients[:, 0, -2], coefficients[:, 1, -2], coefficients[:, 0, -1] = np.append(points[0, 0], points), 1, 1
    return Margin(CubicBasis(knots[0], coefficients / scale ** np.arange(4)[:, None]), penalty, to_conventional)


def parameterise_by_values(margin: Margin, points: Floats) -> Margin:
    """Return a one-dimensional `margin` with columns orthonormal over `points`, as a tensor product's penalty needs."""
    cardinal = np.linalg.inv(margin.basis.evaluate_basis(points))
    null_space = np.array([np.ones(len(points)), points - points.mean()])
    return _diagonalise_penalty(
        margin.basis.combine_columns(cardinal), cardinal * margin.penalty @ cardinal.T, null_space
    )


def _diagonalise_penalty(basis: SmoothBasis, penalty: Floats, null_space: Floats) -> Margin:
    """Return `basis` rotated to the eigenvectors of `penalty`. `null_space` has orthogonal rows, the constant first."""
    values, vectors = np.linalg.eigh(penalty)
    unpenalised = (null_space / np.linalg.norm(null_space, axis=1, keepdims=True))[::-1]
    rotation = np.vstack([_fix_signs(vectors[:, len(null_space) :]).T, unpenalised])
    return Margin(
        basis.combine_columns(rotation), np.pad(np.abs(values[len(null_space) :]), (0, len(null_space))), rotation.T
    )


def _fix_signs(vectors: Floats) -> Floats:
    """Return `vectors` with signs that do not depend on the eigensolver."""
    return np.asarray(vectors * np.copysign(1, np.sqrt(np.arange(len(vectors))) @ vectors))


def _find_leading_eigenvectors(
    multiply: Callable[[Floats], Floats], points: Floats, count: int
) -> tuple[Floats, Floats]:
    """Return the `count` eigenvalues of largest magnitude, and their vectors, of the kernel matrix at `points`."""
    size = points.shape[1]
    if size <= max(_MAX_DENSE_KNOTS, 3 * count):
        values, vectors = np.linalg.eigh(multiply(np.eye(size)))
    else:
        operator = scipy.sparse.linalg.LinearOperator((size, size), multiply, dtype=float)
        start = np.random.default_rng(0).normal(size=size)
        values, vectors = scipy.sparse.linalg.eigsh(operator, count, v0=start, tol=1e-10)  # type: ignore[call-overload]
    order = np.argsort(-np.abs(values))[:count]
    return values[order], _fix_signs(vectors[:, order])


def _compute_radial_kernel(knots: Floats, points: Floats) -> Floats:
    """Return r^2 log r for the distance r between each knot and each point, of shape (knots, points)."""
    squares = np.square(knots[0, :, None] - points[0]) + np.square(knots[1, :, None] - points[1])
    return np.asarray(squares * np.log(np.maximum(squares, np.finfo(float).tiny)) / 2)


def _compute_powers(x: Floats) -> Floats:
    """Return the powers 0 to 3 of `x`, of shape (4, len(x))."""
    return np.array([np.ones(len(x)), x, x * x, x * x * x])


def _multiply_cubic_kernel(powers: Floats, weights: Floats) -> Floats:
    """Return `weights` @ |x_i - x_j|^3 in linear time, from the `powers` 0 to 3 of the sorted x."""
    sums = (weights[..., None, :] * powers).cumsum(axis=-1)
    return np.asarray((1, -3, 3, -1) @ ((2 * sums - sums[..., -1:]) * powers[::-1]))


def _expand_cubic_kernels(knots: Floats, weights: Floats) -> Floats:
    """Return the `CubicBasis` coefficients of sum_j weights[:, j] |x - knots[j]|^3, linear beyond the knots."""
    sums = np.pad(_compute_powers(knots)[:, :, None] * weights.T, ((0, 0), (1, 0), (0, 0))).cumsum(axis=1)
    m0, m1, m2, m3 = 2 * sums - sums[:, -1:]  # moments of the weights, signed by their side of each piece
    x = np.append(knots[0], knots)[:, None]
    value, slope = ((x * m0 - 3 * m1) * x + 3 * m2) * x - m3, 3 * ((x * m0 - 2 * m1) * x + m2)
    coefficients = np.stack([value, slope, 3 * (x * m0 - m1), m0], axis=1)
    coefficients[[0, -1], 2:] = 0
    return coefficients
