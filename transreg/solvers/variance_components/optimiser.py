"""Minimisation of the criterion over positive semidefinite covariance matrices, by projected Newton steps.

The method is that of Bertsekas (1982), applied to the entries of each matrix in its own eigenbasis. A step is projected
by setting negative eigenvalues to zero, so variances of 0 and correlations of 1 are reached exactly. The Hessian is
the average information, or the differenced gradient wherever that converges slowly.
"""

import math
from functools import reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.errors import DataError
from transreg.solvers.variance_components.criterion import Criterion, Direction
from transreg.solvers.variance_components.system import MixedSystem

_MAX_ITERATIONS, _MAX_HALVINGS = 200, 40
_DECREMENT_TOLERANCE = 2e-10  # the predicted fall in the criterion at which each parameter is within 1e-5 of its error
_SLOW_CONVERGENCE_RATIO = 0.1  # of successive predicted falls
_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant
_RELATIVE_NOISE = 1e-15  # the rounding error of an entry of the orthonormalised Gram matrix
_ZERO_EIGENVALUE_RATIO = 1e-14
# In natural units the curvature is of order 1 for each level. A differenced gradient cannot resolve a flatter one.
_MIN_CURVATURE, _FLAT_CURVATURE = 1e-12, 1e-6
_MIN_SQUARES_RATIO = 1e-3
_MIN_WITHIN_PRECISION = 1e-6  # in rows; less is rounding error
_MAX_RESTART_ROWS = 2000  # larger fits make one search
_DISTINCT_MINIMUM = 1e-6  # a smaller fall in the criterion belongs to the same minimum
_MAX_STEP = 100.0  # in natural units
_MAX_NOISE = 1e-4  # a noisier criterion cannot give three digits of a variance
_MIN_RESIDUAL_FRACTION = 1e-13  # of the least-squares residual sum of squares; less is rounding error


class VarianceEstimate(NamedTuple):
    """The relative covariance `matrices` of the blocks, and their sampling errors.

    `errors[f]`, of shape (parameters, k, k), lists uncorrelated changes of one standard error in the covariance of
    factor f. They come from the observed information, with every parameter on the boundary held there.
    `is_identified` is false if the criterion is flat in some direction, which `errors` then omits.
    """

    matrices: list[Floats]
    errors: list[Floats]
    is_identified: bool = True


class _Point(NamedTuple):
    matrices: list[Floats]
    criterion: Criterion

    @property
    def noise(self) -> float:
        """The relative rounding error of the criterion's terms."""
        return _RELATIVE_NOISE * self.criterion.cancellation


class _Chart:
    """Coordinates around `point`: the entries of each block's matrix in its eigenbasis, in natural units.

    The unit of an eigenvalue is the variance of a level's least-squares effect along its eigenvector. An eigenvalue is
    bound if its own Newton step would make it negative. `is_free` excludes those, and the entries that they constrain.
    """

    def __init__(self, point: _Point) -> None:
        self.point, criterion = point, point.criterion
        self.directions: list[Direction] = []
        self._changes: list[tuple[int, Floats]] = []
        pairs: list[tuple[tuple[int, int], tuple[int, int]]] = []
        diagonal_positions, distances = {}, {}
        traces = list(map(criterion.compute_trace, range(len(criterion.covariances))))
        gradients = [criterion.compute_gradient(factor, trace) for factor, trace in enumerate(traces)]
        for index, (block, matrix) in enumerate(zip(criterion.system.blocks, point.matrices, strict=True)):
            gradient = block.loadings.T @ gradients[block.factor] @ block.loadings
            eigenvalues, vectors = _decompose_covariance(matrix, gradient)
            axes = block.loadings @ vectors
            precisions = np.abs(np.einsum("ia,ij,ja->a", axes, traces[block.factor], axes))
            units = criterion.system.level_counts[block.factor] / precisions
            vectors = vectors * np.sqrt(units)
            for a, b in combinations_with_replacement(range(len(matrix)), 2):
                change = np.outer(vectors[:, a], vectors[:, b])
                if a == b:
                    diagonal_positions[index, a], distances[len(pairs)] = len(pairs), eigenvalues[a] / units[a]
                else:
                    change = change + change.T
                pairs.append(((index, a), (index, b)))
                self._changes.append((index, change))
                self.directions.append(Direction(block.factor, block.loadings @ change @ block.loadings.T))
        self.slopes = np.array([np.vdot(gradients[factor], matrix) for factor, matrix in self.directions])
        positions = [(diagonal_positions[a], diagonal_positions[b]) for a, b in pairs]
        self.level_counts = np.array([criterion.system.level_counts[factor] for factor, _ in self.directions])
        # The average information grows with the ratio of the observed to the expected sum of squares along an axis,
        # which is 1 at an interior minimum. Without that factor, a balanced design converges in one step.
        ratios = (1 - self.slopes / self.level_counts)[positions,].mean(axis=1).clip(_MIN_SQUARES_RATIO)
        self.information = criterion.compute_average_information(self.directions) / np.sqrt(np.outer(ratios, ratios))
        self._classify_parameters(positions, distances)

    def _classify_parameters(self, pairs: list[tuple[int, int]], distances: dict[int, float]) -> None:
        """`pairs` has the positions of each entry's two eigenvalues, and `distances` each one's value by position."""
        slopes, min_slope = self.slopes, 100 * self.point.noise * max(self.point.criterion.system.level_counts)
        bound = {
            i for i, distance in distances.items() if slopes[i] > max(distance * self.information[i, i], min_slope)
        }
        self.is_free: Mask = np.ones(len(pairs), bool)
        self._bound_step, self._boundary_curvature = np.zeros((2, len(pairs)))
        for position, (a, b) in enumerate(pairs):
            a, b = (a, b) if a in bound else (b, a)
            if a not in bound:
                continue
            if b in bound or not distances[b]:
                self.is_free[position] = False
                self._bound_step[position] = -distances[a] * (a == b)
            else:  # on the boundary, moving the entry (a, b) by t raises the entry (a, a) by t^2 / eigenvalue b
                self._boundary_curvature[position] = 2 * slopes[a] / distances[b]

    def move(self, step: Floats) -> _Point:
        """Return the projection of the point `step` away. Raises `np.linalg.LinAlgError` if it has no criterion."""
        matrices, criterion = list(self.point.matrices), self.point.criterion
        scales = [float(matrix.trace()) for matrix in matrices]
        for length, (index, change) in zip(step.tolist(), self._changes, strict=True):
            if length:
                matrices[index] = matrices[index] + length * change
        projected = list(map(_project_covariance, matrices, scales, strict=True))
        return _evaluate_point(criterion.system, projected, criterion.reml, criterion)

    def compute_observed_hessian(self) -> Floats:
        """Return the Hessian in the free parameters, by forward differences of the gradient, and zero elsewhere.

        Only one triangle is differenced. The largest factor comes first, because its slopes cost the most.
        """
        length = min(math.sqrt(10 * self.point.noise), 0.01)
        hessian = np.zeros_like(self.information)
        largest = self.point.criterion.system.largest
        order = sorted(np.flatnonzero(self.is_free), key=lambda position: self.directions[position].factor != largest)
        for start, position in enumerate(order):
            moved, later = self.move(length * np.eye(len(hessian))[position]), order[start:]
            slopes = moved.criterion.compute_slopes([self.directions[other] for other in later])
            hessian[position, later] = hessian[later, position] = (slopes - self.slopes[later]) / length
        return np.asarray(hessian)

    def compute_inverse_root(self, hessian: Floats) -> tuple[Floats, Floats]:
        """Return B, where B B' inverts `hessian` over the free parameters, and each column's curvature per level."""
        scales = self.level_counts**-0.5
        scaled = (hessian + np.diag(self._boundary_curvature)) * scales * scales[:, None]
        eigenvalues, axes = np.linalg.eigh(scaled[self.is_free][:, self.is_free])
        curvatures, root = np.abs(eigenvalues) + _MIN_CURVATURE, np.zeros((len(hessian), len(eigenvalues)))
        root[self.is_free] = axes / np.sqrt(curvatures)
        return root * scales[:, None], curvatures

    def compute_step(self, hessian: Floats) -> Floats:
        root = self.compute_inverse_root(hessian)[0]
        return self._bound_step - root @ (root.T @ self.slopes)  # type: ignore[no-any-return]


def estimate_variances(
    system: MixedSystem, reml: bool, start: list[Floats] | None = None
) -> tuple[VarianceEstimate, Criterion]:
    """Return the estimate that minimises the criterion from the block matrices `start`, and the criterion there."""
    try:
        chart = _minimise_criterion(_evaluate_point(system, start or _estimate_by_moments(system), reml))
        if start is None and len(system.blocks) > 1 and system.row_count <= _MAX_RESTART_ROWS:
            chart = reduce(_restart_without_block, range(len(system.blocks)), chart)
        root, curvatures = chart.compute_inverse_root(chart.compute_observed_hessian())
    except np.linalg.LinAlgError:
        raise _build_zero_residual_error() from None
    is_curved = curvatures > _FLAT_CURVATURE
    weights = math.sqrt(2) * root[:, is_curved]
    errors = [np.zeros((weights.shape[1], *covariance.shape)) for covariance in chart.point.criterion.covariances]
    for parameter_weights, (factor, matrix) in zip(weights, chart.directions, strict=True):
        errors[factor] += parameter_weights[:, None, None] * matrix
    return VarianceEstimate(chart.point.matrices, errors, bool(is_curved.all())), chart.point.criterion


def _minimise_criterion(point: _Point) -> _Chart:
    """Return the chart at a local minimum. Raises `DataError` if the iteration does not converge."""
    previous_decrement = math.inf
    for _ in range(_MAX_ITERATIONS):
        if point.criterion.r[-1, -1] ** 2 < _MIN_RESIDUAL_FRACTION or point.noise > _MAX_NOISE:
            raise _build_zero_residual_error()
        chart = _Chart(point)
        step = chart.compute_step(chart.information)
        decrement, rounding_error = -float(chart.slopes @ step), point.noise * point.criterion.df
        if decrement < max(_DECREMENT_TOLERANCE, 100 * point.noise * rounding_error):
            return chart
        if _SLOW_CONVERGENCE_RATIO * previous_decrement < decrement < 1:
            step = chart.compute_step(chart.compute_observed_hessian())
        if (moved := _search_line(chart, step, rounding_error)) is None:
            break
        point, previous_decrement = moved, decrement
    raise DataError(
        "the estimates of the variances did not converge. Remove a random effect that the data cannot distinguish from "
        "the others, or write || for uncorrelated effects."
    )


def _restart_without_block(chart: _Chart, index: int) -> _Chart:
    """Return the better of `chart` and the minimum found after moving the variance of block `index` to the others.

    With few levels, two blocks may explain the same variation, and the criterion has a local minimum for each.
    """
    matrices, criterion = chart.point
    if not (variance := matrices[index].trace()):
        return chart
    start = [(matrix + variance * np.eye(len(matrix))) * (other != index) for other, matrix in enumerate(matrices)]
    try:
        restarted = _minimise_criterion(_evaluate_point(criterion.system, start, criterion.reml))
    except np.linalg.LinAlgError, DataError:
        return chart
    return restarted if restarted.point.criterion.value < criterion.value - _DISTINCT_MINIMUM else chart


def _search_line(chart: _Chart, step: Floats, rounding_error: float) -> _Point | None:
    """Return the first point, as `step` is halved, where the criterion falls enough or within `rounding_error`."""
    step = step / max(np.abs(step).max() / _MAX_STEP, 1)
    for _ in range(_MAX_HALVINGS):
        limit = chart.point.criterion.value + _SUFFICIENT_DECREASE * (chart.slopes @ step) + 10 * rounding_error
        try:
            if (moved := chart.move(step)).criterion.value <= limit:
                return moved
        except np.linalg.LinAlgError:
            pass
        step = step / 2
    return None


def _evaluate_point(
    system: MixedSystem, matrices: list[Floats], reml: bool, previous: Criterion | None = None
) -> _Point:
    return _Point(matrices, Criterion(system, system.assemble_covariances(matrices), reml, previous))


def _estimate_by_moments(system: MixedSystem) -> list[Floats]:
    """Return starting values. They equate each factor's sum of squares between levels to the expected one.

    That of any other factor is taken within the levels of the largest, if it varies there.
    """
    level_count, row_count = system.level_counts[system.largest], system.row_count
    within_df = row_count - np.count_nonzero(system.roots.diagonal())
    matrices = [np.eye(block.loadings.shape[1]) for block in system.blocks]
    if within_df <= system.rank or (variance := system.within[-1, -1] / within_df) <= 0:
        return matrices
    squares = np.einsum("am,am->a", system.projections[:, -1], system.projections[:, -1]) / variance
    covariance = np.diag((squares - level_count).clip(level_count / 2) / row_count)
    for index, block in enumerate(system.blocks):
        if block.factor == system.largest:
            matrices[index] = block.loadings.T @ covariance @ block.loadings
            continue
        assert system.remainder is not None
        span, count = system.remainder.slices[block.factor][0], system.level_counts[block.factor]
        precisions, sums = system.remainder.gram.diagonal()[span], system.remainder.products[span, -1]
        if precisions.min() > _MIN_WITHIN_PRECISION:
            matrices[index] *= max((sums**2 / precisions).sum() / variance - count, count / 2) / precisions.sum()
        else:
            matrices[index] *= covariance[0, 0] + count / row_count
    return matrices


def _decompose_covariance(matrix: Floats, gradient: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues and eigenvectors of `matrix`. Those of its null space diagonalise `gradient` there."""
    eigenvalues, vectors = np.linalg.eigh(matrix)
    is_null = eigenvalues <= _ZERO_EIGENVALUE_RATIO * eigenvalues[-1]
    if is_null.sum() > 1:
        null_space = vectors[:, is_null]
        vectors[:, is_null] = null_space @ np.linalg.eigh(null_space.T @ gradient @ null_space)[1]
    return np.where(is_null, 0, eigenvalues), vectors


def _project_covariance(matrix: Floats, scale: float) -> Floats:
    """Return `matrix` with every eigenvalue that is negative, or negligible beside `scale`, set to zero."""
    eigenvalues, vectors = np.linalg.eigh(matrix)
    return (vectors * np.where(eigenvalues > _ZERO_EIGENVALUE_RATIO * scale, eigenvalues, 0)) @ vectors.T  # type: ignore[no-any-return]


def _build_zero_residual_error() -> DataError:
    return DataError(
        "the fixed and random effects reproduce the response almost exactly, so the residual variance cannot be "
        "estimated. If the response is constant within groups, fit lm to one row for each group."
    )
