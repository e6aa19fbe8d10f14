"""The sums of a mixed model in well-conditioned coordinates, with the largest factor projected out level by level.

The fixed columns and the response are orthonormalised, and so are the columns of each factor. The results therefore do
not depend on the units or origin of any variable.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import scipy

from transreg.columns import Floats, Mask
from transreg.errors import DataError
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.positive_definite import Matrix
from transreg.linalg.r_factor import compute_column_norms
from transreg.linalg.rank import invert_triangular, reduce_rank
from transreg.linalg.small_matrices import (
    factorize_stack,
    multiply_stacks,
    sum_stack_grams,
    transform_stack,
    transpose_stack,
)
from transreg.matrix.design import INTERCEPT, RandomFactor
from transreg.solvers.variance_components.level_sums import FactorSums, LevelSums

_PIVOT_TOLERANCE = 1e-12  # a Cholesky pivot below this fraction of its matrix's scale is rounding error
_ALWAYS_DENSE_ENTRIES = 2**15
_MAX_DENSE_SIZE = 10_000  # a dense matrix of this order takes 800 MB
_MAX_SPARSE_ROW_ENTRIES = 16  # with more in the median row, the Cholesky factor is nearly dense


class CovarianceBlock(NamedTuple):
    """A set of correlated effects of factor `factor`, with a relative covariance matrix C in orthonormal coordinates.

    It adds `loadings` C `loadings`' to the factor's covariance. The effects of the formula's own columns, apart from
    those that `is_estimable` excludes, have the covariance sigma^2 `to_raw` C `to_raw`'.
    """

    factor: int
    loadings: Floats
    to_raw: Floats
    is_estimable: Mask


class Remainder(NamedTuple):
    """The q columns Z_2 of all factors but the largest, ordered by factor, then by effect, then by level.

    `couplings[a]`, of shape (m, q), has row a of R_j^-T Z_1j' Z_2 for each level j. `gram` and `products` are Z_2'Z_2
    and Z_2'[X y] after projecting out Z_1. `slices[f][a]` locates the levels of effect a of factor f.
    """

    couplings: list[Matrix]
    gram: Matrix
    products: Floats
    slices: dict[int, list[slice]]


@dataclass(frozen=True, eq=False)
class MixedSystem:
    """For each level j of factor `largest`: `roots` has R_j with R_j'R_j = Z_1j'Z_1j, and `projections` R_j^-T Z_1j'[X
    y].

    `within` is the Gram matrix of [X y] after projecting out Z_1. Adding the levels' shares to it, in place of
    subtracting them from the total, keeps the criterion smooth however large their variance is. `whiteners[f]` maps
    the shifted columns of factor f to orthonormal ones, and `fixed_root` is the R factor that does so for [X y].
    """

    largest: int
    roots: Floats
    projections: Floats
    within: Floats
    remainder: Remainder | None
    whiteners: list[Floats]
    blocks: list[CovarianceBlock]
    level_counts: list[int]
    fixed_root: Floats
    is_estimable: Mask
    row_count: int

    @property
    def rank(self) -> int:
        """The number of estimable fixed effects."""
        return len(self.within) - 1

    def assemble_covariances(self, matrices: list[Floats]) -> list[Floats]:
        """Return each factor's relative covariance matrix, given that of each of `blocks`."""
        covariances = [np.zeros((len(whitener), len(whitener))) for whitener in self.whiteners]
        for block, matrix in zip(self.blocks, matrices, strict=True):
            covariances[block.factor] += block.loadings @ matrix @ block.loadings.T
        return covariances


def build_mixed_system(factors: tuple[RandomFactor, ...], sums: LevelSums) -> MixedSystem:
    """Return the system for `sums`, whose fixed effects must leave a non-zero residual."""
    r_factor = sums.r_factor
    is_estimable, fixed_root, _ = reduce_rank(r_factor.r, r_factor.noise, r_factor.max_rank)
    is_used = np.append(is_estimable, True)
    fixed_whitener = np.zeros((len(fixed_root), len(is_used)))
    fixed_whitener[:, is_used] = invert_triangular(fixed_root[:, is_used]).T
    whiteners, blocks, grams, products = [], [], [], []
    for index, (factor, factor_sums) in enumerate(zip(factors, sums.factors, strict=True)):
        whitener, loadings = _orthonormalise_columns(factor, factor_sums, r_factor.row_count)
        whiteners.append(whitener)
        ends = pairwise(accumulate((block.width for block in factor.blocks), initial=0))
        for design, (start, stop) in zip(factor.blocks, ends, strict=True):
            if not loadings[:, start:stop].any():
                raise DataError(
                    f"{design.names[0]} is zero in every fitted row, so it has no effect by {factor.label}."
                )
            blocks.append(_build_block(index, loadings[:, start:stop]))
        grams.append(whitener @ transform_stack(whitener, factor_sums.grams))
        products.append(fixed_whitener @ transform_stack(whitener, factor_sums.products))
    largest = max(range(len(factors)), key=lambda index: grams[index][0].size)
    lower, inverse = factorize_stack(grams[largest], _PIVOT_TOLERANCE * np.trace(grams[largest]))
    projections = multiply_stacks(inverse, products[largest])
    remainder = None
    if len(factors) > 1:
        remainder = _build_remainder(_FactorProducts(sums, whiteners, grams, products), largest, inverse, projections)
    return MixedSystem(
        largest,
        np.ascontiguousarray(transpose_stack(lower)),
        projections,
        np.eye(len(fixed_root)) - sum_stack_grams(projections),
        remainder,
        whiteners,
        blocks,
        [factor_sums.level_count for factor_sums in sums.factors],
        fixed_root,
        is_estimable,
        r_factor.row_count,
    )


def _orthonormalise_columns(factor: RandomFactor, sums: FactorSums, row_count: int) -> tuple[Floats, Floats]:
    """Return the map from the shifted columns to r independent ones of mean square 1, and the loadings.

    Both have shape (r, k). The factor's own unshifted columns are the new ones times the loadings.
    """
    gram = sums.grams.sum(axis=-1, keepdims=True) / row_count
    lower, inverse = (matrix[..., 0] for matrix in factorize_stack(gram, _PIVOT_TOLERANCE * gram.diagonal().T))
    is_independent = lower.diagonal() > 0
    loadings = lower.T[is_independent]
    if INTERCEPT in factor.names:
        loadings = loadings + np.outer(loadings[:, factor.names.index(INTERCEPT)], sums.shift)
    return inverse[is_independent], loadings


def _build_block(factor: int, loadings: Floats) -> CovarianceBlock:
    noise = _PIVOT_TOLERANCE * compute_column_norms(loadings)
    is_estimable, _, inverse = reduce_rank(compute_r_factor(loadings), noise, len(loadings))
    return CovarianceBlock(factor, loadings[:, is_estimable] @ inverse, inverse, is_estimable)


class _FactorProducts(NamedTuple):
    """The sums of each factor in its orthonormal columns."""

    sums: LevelSums
    whiteners: list[Floats]
    grams: list[Floats]
    products: list[Floats]

    def build_row(self, factor: int, effect: int, others: list[int], is_dense: bool) -> Matrix:
        """Return Z_factor[effect]' W [Z_f for f in `others`], of shape (levels, q)."""
        parts = [self._build_part(factor, effect, f, b, is_dense) for f in others for b in range(len(self.grams[f]))]
        return np.hstack(parts) if is_dense else scipy.sparse.hstack(parts, format="csr")

    def _build_part(self, first: int, first_effect: int, second: int, second_effect: int, is_dense: bool) -> Matrix:
        if first == second:
            diagonal = self.grams[first][first_effect, second_effect]
            return np.diag(diagonal) if is_dense else scipy.sparse.diags_array(diagonal, format="csr")
        if first > second:
            return self._build_part(second, second_effect, first, first_effect, is_dense).T
        weights = np.outer(self.whiteners[first][first_effect], self.whiteners[second][second_effect]).ravel()
        table = _add_all(
            [table * weight for table, weight in zip(self.sums.tables[first, second], weights, strict=True)]
        )
        return as_dense(table) if is_dense else scipy.sparse.csr_array(table)


def _build_remainder(parts: _FactorProducts, largest: int, inverse: Floats, projections: Floats) -> Remainder:
    """`inverse` has R_j^-T for each level of the factor `largest`."""
    others = [index for index in range(len(parts.grams)) if index != largest]
    slices, size = {}, 0
    for index in others:
        effect_count, _, level_count = parts.grams[index].shape
        slices[index] = [slice(size, size := size + level_count) for _ in range(effect_count)]
    is_dense = inverse.shape[-1] * size <= _ALWAYS_DENSE_ENTRIES or all(
        isinstance(tables[0], np.ndarray) for tables in parts.sums.tables.values()
    )
    couplings = combine_rows(inverse, [parts.build_row(largest, a, others, is_dense) for a in range(len(inverse))])
    rows = [parts.build_row(f, a, others, is_dense) for f in others for a in range(len(slices[f]))]
    gram = np.vstack(rows) if is_dense else scipy.sparse.vstack(rows, format="csr")
    gram = gram - _add_all([coupling.T @ coupling for coupling in couplings])
    if (
        is_dense
        or size**2 <= _ALWAYS_DENSE_ENTRIES
        or (size <= _MAX_DENSE_SIZE and np.median(np.diff(gram.indptr)) > _MAX_SPARSE_ROW_ENTRIES)
    ):
        gram = as_dense(gram)
    products = np.vstack([effect.T for index in others for effect in parts.products[index]])
    return Remainder(couplings, gram, products - multiply_couplings(couplings, projections), slices)


def combine_rows(stack: Floats, matrices: list[Matrix]) -> list[Matrix]:
    """Return the matrices whose row j is `stack[:, :, j]` times the vector of the rows j of `matrices`."""
    return [_add_all(list(map(_scale_rows, matrices, scales, strict=True))) for scales in stack]


def multiply_couplings(couplings: list[Matrix], stack: Floats) -> Floats:
    """Return the sum over the effects a of `couplings[a]`' `stack[a]`', of shape (q, columns)."""
    return np.asarray(_add_all([coupling.T @ rows.T for coupling, rows in zip(couplings, stack, strict=True)]))


def as_dense(matrix: Matrix) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _scale_rows(matrix: Matrix, scales: Floats) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix * scales[:, None]
    entries = matrix.data * scales.repeat(np.diff(matrix.indptr))
    return scipy.sparse.csr_array((entries, matrix.indices, matrix.indptr), matrix.shape)


def _add_all(matrices: list[Matrix]) -> Matrix:
    return sum(matrices[1:], matrices[0])
