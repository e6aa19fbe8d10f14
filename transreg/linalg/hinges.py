"""The gain (reduction in RSS) from adding the hinge max(x - t, 0) to a model, for every t, from cumulative sums.

Sums are kept for bins whose edges are values of x. Between adjacent values a hinge is exactly a convex combination (a
blend) of the hinges at those values, and the best blend has a closed form (Hudson, 1966). In a bin with interior values
the blend is an approximation with a known error bound, which decides whether the bin must be subdivided.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Codes, Floats, Mask
from transreg.linalg.group_sums import sum_by_code

_SQUARED_NORM_RTOL = 1e-12  # relative to the squared norm before the model's columns were projected out
_MIN_FRACTION = 1e-9  # an optimum nearer than this to an end of its interval is placed at that end


class HingeGains(NamedTuple):
    """For each interval between edges: the maximum `gain`, and the `fraction` of the interval at which it occurs."""

    gain: Floats
    fraction: Floats


@np.errstate(all="ignore")
def maximise_interval_gains(
    squared_norms: Floats, adjacent_products: Floats, residual_products: Floats, min_squared_norms: Floats
) -> HingeGains:
    """Return the best blend of hinges in each interval, which maximises (h'r)^2 / h'h.

    For m edges, `squared_norms` has h'h, shape (m,), `adjacent_products` each hinge's product with the next, (m - 1,),
    and `residual_products` h'r, (..., m). A hinge below `min_squared_norms` is aliased with the model and gains 0.
    """
    first, second, left_product, right_product = (
        squared_norms[:-1],
        squared_norms[1:],
        residual_products[..., :-1],
        residual_products[..., 1:],
    )
    edge_gains = np.where(squared_norms > min_squared_norms, residual_products * residual_products / squared_norms, 0.0)
    lower, upper = (
        left_product * second - right_product * adjacent_products,
        right_product * first - left_product * adjacent_products,
    )
    fraction = upper / (lower + upper)
    complement = 1 - fraction
    blend_squared_norm = (
        complement * complement * first + 2 * complement * fraction * adjacent_products + fraction * fraction * second
    )
    is_interior = (
        (fraction > _MIN_FRACTION)
        & (complement > _MIN_FRACTION)
        & (blend_squared_norm > complement * min_squared_norms[:-1] + fraction * min_squared_norms[1:])
    )
    blend_product: Floats = complement * left_product + fraction * right_product
    interior_gain: Floats = blend_product**2 / blend_squared_norm
    left_gain, right_gain = edge_gains[..., :-1], edge_gains[..., 1:]
    edge_gain: Floats = np.maximum(left_gain, right_gain)
    is_right_better: Mask = right_gain > left_gain
    gain = np.where(is_interior, interior_gain, edge_gain)
    best_fraction = np.where(is_interior, fraction, is_right_better)
    return HingeGains(gain, best_fraction)


def compute_bin_sums(edges: Floats, x: Floats, weights: Floats | None, residuals: Floats, basis: Floats) -> Floats:
    """Return the sums by bin of some rows, shape (6 + 2 * rank, edges), which are additive across blocks.

    `basis` has the model's orthonormal columns for these rows, shape (rank, n). With d = x - edge, the sums are of
    w d^2 and w r^2, and then of w c and w d c for each column c of [1, `residuals`, `basis`].
    """
    bins = np.maximum(edges.searchsorted(x, "right") - 1, 0)
    distance = x - edges[bins]
    weights = np.ones(len(x)) if weights is None else weights
    moment = weights * distance
    base_sums = [weights * distance * distance, weights * residuals * residuals]
    base_sums += [weights, moment]
    product_sums = (scale * column for column in (residuals, *basis) for scale in (weights, moment))
    return np.array([sum_by_code(bins, values, len(edges)) for part in (base_sums, product_sums) for values in part])


@dataclass(frozen=True, eq=False)
class HingeGram:
    """Inner products of the hinges at `edges`, after projecting out the model's columns.

    Hinges before index `pivot` are mirrored, as max(t - x, 0). If the model is linear in x, that changes only the
    rounding error, which is proportional to a hinge's norm.
    """

    edges: Floats
    pivot: int
    sums: Floats  # (edges,): the weighted sum of each hinge
    squares: Floats  # (edges,): its squared norm before projection
    residual_products: Floats  # (edges,)
    basis_products: Floats  # (rank, edges): inner products with the model's orthonormal columns
    blend_error: Floats  # (edges - 1,): a bound on the distance from a hinge in each interval to its blend
    residual_norms: Floats  # (edges - 1,): the norm of the residuals in each interval

    @cached_property
    def min_squared_norms(self) -> Floats:
        return _SQUARED_NORM_RTOL * self.squares

    @cached_property
    def _bands(self) -> tuple[Floats, Floats]:
        """The diagonal and the first off-diagonal of the Gram matrix."""
        indices, products = np.arange(len(self.edges)), self.basis_products
        diagonal = self.squares - np.einsum("ij,ij->j", products, products)
        return diagonal, self._compute_raw_products(indices[:-1], indices[1:]) - np.einsum(
            "ij,ij->j", products[:, :-1], products[:, 1:]
        )

    def compute_gram(self, first: Codes, second: Codes) -> Floats:
        """Return the inner products of the hinges at the edge indices `first` with those at `second`."""
        raw = self._compute_raw_products(np.minimum.outer(first, second), np.maximum.outer(first, second))
        return raw - self.basis_products[:, first].T @ self.basis_products[:, second]  # type: ignore[no-any-return]

    def build_blend(self, breakpoints: Sequence[float]) -> tuple[Codes, Floats]:
        """Return the 2k edge indices around k `breakpoints`, and the (2k, k) matrix that blends their hinges."""
        intervals = np.minimum(self.edges.searchsorted(breakpoints, "right"), len(self.edges) - 1) - 1
        fractions = (breakpoints - self.edges[intervals]) / (self.edges[intervals + 1] - self.edges[intervals])
        return np.append(intervals, intervals + 1), np.vstack([np.diag(1 - fractions), np.diag(fractions)])

    def build_orthonormal_blend(self, breakpoints: Sequence[float]) -> tuple[Codes, Floats]:
        """Return the result of `build_blend`, transformed to an orthonormal basis of the hinges at `breakpoints`."""
        edge_indices, blend = self.build_blend(breakpoints)
        blend = blend / np.sqrt(np.maximum(self.squares[edge_indices] @ blend, 1e-300))
        eigenvalues, vectors = np.linalg.eigh(blend.T @ self.compute_gram(edge_indices, edge_indices) @ blend)
        return edge_indices, blend @ vectors[:, eigenvalues > _SQUARED_NORM_RTOL] / np.sqrt(
            eigenvalues[eigenvalues > _SQUARED_NORM_RTOL]
        )

    def compute_gain(self, breakpoints: Sequence[float]) -> float:
        """Return the reduction in RSS from adding hinges at all of `breakpoints`."""
        edge_indices, blend = self.build_orthonormal_blend(breakpoints)
        return float(np.sum((self.residual_products[edge_indices] @ blend) ** 2))

    def project_out(self, breakpoints: Sequence[float], indices: Codes) -> tuple[Floats, Floats]:
        """Return the projections of the hinges at edge `indices` on those at `breakpoints`, and the remaining h'r."""
        if not breakpoints:
            return np.zeros((0, len(indices))), self.residual_products[indices]
        edge_indices, blend = self.build_orthonormal_blend(breakpoints)
        projections = blend.T @ self.compute_gram(edge_indices, indices)
        return projections, self.residual_products[indices] - self.residual_products[edge_indices] @ blend @ projections

    def compute_interval_gains(self, breakpoints: Sequence[float]) -> HingeGains:
        """Return the best additional hinge in each interval, given hinges at `breakpoints`."""
        return maximise_interval_gains(*self._compute_residual_bands(breakpoints), self.min_squared_norms)

    @np.errstate(all="ignore")
    def find_positions_with_gain(self, breakpoints: Sequence[float], min_gain: float) -> Floats:
        """Return the edges where an added hinge gains at least `min_gain`, and the x where it gains exactly that."""
        squared_norms, adjacent_products, products = self._compute_residual_bands(breakpoints)
        excess, cross_term = (
            products * products - min_gain * squared_norms,
            products[:-1] * products[1:] - min_gain * adjacent_products,
        )
        half_slope = cross_term - excess[:-1]  # within an interval, the excess is quadratic in the fraction
        discriminant: Floats = cross_term * cross_term - excess[:-1] * excess[1:]
        root = half_slope + np.copysign(np.sqrt(discriminant), half_slope)
        fractions = -np.array([excess[:-1] / root, root / (excess[1:] - cross_term - half_slope)])
        is_estimable = squared_norms > self.min_squared_norms
        is_interior = (fractions > 0) & (fractions < 1) & is_estimable[:-1] & is_estimable[1:]
        crossings = self.edges[:-1] + fractions * np.diff(self.edges)
        return np.append(self.edges[(excess >= 0) & is_estimable], crossings[is_interior])

    @np.errstate(all="ignore")
    def find_unresolved_intervals(self, breakpoints: Sequence[float], is_allowed: Mask, margin: float) -> Mask:
        """Return a mask of the intervals with interior x values that must be subdivided.

        Those are the intervals whose gain may exceed the best exactly known gain, or that may contain the first
        or last position whose gain is within `margin` of it.
        """
        squared_norms, adjacent_products, products = self._compute_residual_bands(breakpoints)
        gain = maximise_interval_gains(squared_norms, adjacent_products, products, self.min_squared_norms).gain
        edge_gains = np.where(squared_norms > self.min_squared_norms, products * products / squared_norms, 0)[:-1]
        best_exact_gain = np.where(self.blend_error > 0, edge_gains, gain).max(initial=0, where=is_allowed)
        half_slope = adjacent_products - squared_norms[:-1]
        curvature = squared_norms[1:] - adjacent_products - half_slope
        fraction = np.where(curvature > 0, np.clip(-half_slope / curvature, 0, 1), half_slope < 0)
        min_squared_norm: Floats = squared_norms[:-1] + fraction * (2 * half_slope + fraction * curvature)
        min_norm = np.sqrt(np.maximum(min_squared_norm, 0))
        gain_bound = (
            (np.sqrt(gain) * min_norm + self.residual_norms * self.blend_error) / (min_norm - self.blend_error)
        ) ** 2
        near_best = np.flatnonzero(edge_gains >= best_exact_gain - margin)
        gain_threshold = np.full(len(gain), best_exact_gain - margin)
        gain_threshold[near_best.min(initial=len(gain)) : near_best.max(initial=0)] = best_exact_gain
        return (self.blend_error > 0) & ((min_norm <= self.blend_error) | (gain_bound >= gain_threshold))

    def _compute_residual_bands(self, breakpoints: Sequence[float]) -> tuple[Floats, Floats, Floats]:
        """Return `_bands` and the residual products after also projecting out the hinges at `breakpoints`."""
        projections, products = self.project_out(breakpoints, np.arange(len(self.edges)))
        diagonal, off_diagonal = self._bands
        return (
            diagonal - (projections * projections).sum(axis=0),
            off_diagonal - (projections[:, :-1] * projections[:, 1:]).sum(axis=0),
            products,
        )

    def _compute_raw_products(self, low: Any, high: Any) -> Floats:
        """Return unprojected inner products for edge indices `low` <= `high`. Opposed hinges have disjoint support."""
        shorter = np.where(high < self.pivot, low, high)
        product = self.squares[shorter] + (self.edges[high] - self.edges[low]) * self.sums[shorter]
        return np.where((low < self.pivot) == (high < self.pivot), product, 0.0)  # type: ignore[no-any-return]


def build_hinge_gram(edges: Floats, sums_by_bin: Floats, has_line: bool) -> HingeGram:
    """Return the hinges' inner products from `compute_bin_sums` over all rows. `has_line` allows mirrored hinges.

    Every term of a squared norm is positive, so there is no cancellation.
    """
    widths = np.append(np.diff(edges), 0)
    second_moments, residual_squares, totals, moments = (
        sums_by_bin[0],
        sums_by_bin[1],
        sums_by_bin[2::2],
        sums_by_bin[3::2],
    )

    def sum_after(values: Floats) -> Floats:
        return np.flip(sum_before(np.flip(values, -1)), -1)

    def sum_before(values: Floats) -> Floats:
        return np.concatenate([np.zeros_like(values[..., :1]), values[..., :-1].cumsum(axis=-1)], axis=-1)

    later_totals = sum_after(totals)
    right = (step := moments + widths * later_totals) + sum_after(step)
    right_squares = (
        square_step := second_moments + widths * (2 * sum_after(step[0]) + widths * later_totals[0])
    ) + sum_after(square_step)
    cumulative_totals = totals.cumsum(axis=1)
    left = sum_before(widths * cumulative_totals - moments)
    left_squares = sum_before(second_moments + widths * (2 * (left[0] - moments[0]) + widths * cumulative_totals[0]))
    pivot = int(np.count_nonzero(left_squares < right_squares)) if has_line else 0
    products = np.hstack([left[:, :pivot], right[:, pivot:]])
    squares = np.append(left_squares[:pivot], right_squares[pivot:])
    blend_error = np.sqrt(np.minimum(second_moments, totals[0] * widths**2 / 16))
    return HingeGram(
        edges, pivot, products[0], squares, products[1], products[2:], blend_error[:-1], np.sqrt(residual_squares[:-1])
    )
