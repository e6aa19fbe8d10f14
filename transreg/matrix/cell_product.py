"""A design product with one wide categorical term, in a form whose quadratic sums need no (outputs, rows) array."""

from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats
from transreg.linalg.group_sums import sum_by_code


class CellProduct(NamedTuple):
    """Row i of the product is q_i = `axes` @ `coordinates`[:, i] + `means`[:, `codes`[i]].

    `axes` has k orthonormal columns and `means` has each cell's mean product. Neither term is much larger than the q_i
    of its cell, so the expanded squares do not cancel.
    """

    axes: Floats
    coordinates: Floats
    means: Floats
    codes: Codes

    @classmethod
    def from_columns(cls, matrix: Floats, columns: Floats, table: Floats, codes: Codes) -> CellProduct:
        """Return the product `matrix` @ `columns` + `table`[:, `codes`], for `columns` of shape (k, rows)."""
        counts = sum_by_code(codes, None, table.shape[1]).clip(min=1)
        column_means = _sum_by_cell(columns, codes, len(counts)) / counts
        deviations = columns - column_means.take(codes, axis=1)
        varies = deviations.any(axis=1)
        axes, r = np.linalg.qr(matrix[:, varies])
        return cls(axes, r @ deviations[varies], table + matrix @ column_means, codes)

    def compute_squared_norms(self) -> Floats:
        """Return |q_i|^2 for each row."""
        axes, coordinates, means, codes = self
        cross_terms = coordinates + 2 * (axes.T @ means).take(codes, axis=1)
        return np.asarray(np.einsum("ij,ij->j", coordinates, cross_terms) + np.square(means).sum(axis=0).take(codes))

    def compute_cross_product(self, weights: Floats) -> Floats:
        """Return the sum of `weights`[i] q_i q_i', for nonnegative `weights`."""
        axes, coordinates, means, codes = self
        weighted, scaled_means = coordinates * weights, means * np.sqrt(sum_by_code(codes, weights, means.shape[1]))
        half = axes @ (weighted @ coordinates.T @ axes.T / 2 + _sum_by_cell(weighted, codes, means.shape[1]) @ means.T)
        return np.asarray(half + half.T + scaled_means @ scaled_means.T)

    def sum_squares_by_group(self, groups: Codes, group_count: int, weights: Floats) -> Floats:
        """Return the sums of `weights`[i] q_i^2 by `groups`, of shape (`group_count`, outputs)."""
        axes, coordinates, means, codes = self
        pair_codes, shape = groups * means.shape[1] + codes, (group_count, means.shape[1])

        def sum_by_pair(values: Floats) -> Floats:
            return sum_by_code(pair_codes, values, shape[0] * shape[1]).reshape(shape)

        total = sum_by_pair(weights) @ np.square(means).T
        for axis, weighted in zip(axes.T, coordinates * weights, strict=True):
            products = _sum_by_cell(coordinates * weighted, groups, group_count)
            total += axis * (2 * sum_by_pair(weighted) @ means.T + products.T @ axes.T)
        return total  # type: ignore[no-any-return]


def _sum_by_cell(columns: Floats, codes: Codes, cell_count: int) -> Floats:
    return np.array([sum_by_code(codes, column, cell_count) for column in columns]).reshape(len(columns), cell_count)
