"""Least squares on the dummies D of several factors, from sums by level and by pair of levels.

With the largest factor first, the normal equations D'WD a = D'Wy are

    | T   C | |a0|   |s0|      T is diagonal: each level's total weight
    | C'  B | |a1| = |s1|      C holds the first factor's tables with the others, and B theirs with each other

Eliminating a0 leaves S a1 = s1 - C' T^-1 s0, where the Schur complement S = B - C' T^-1 C has a row for each level of
the other factors. S is singular, and any solution gives the same fitted values. It is solved

- by pivoted Cholesky if it is small, which also finds its rank;
- by conjugate gradients, without forming it, if the factors are well mixed: a few iterations are then enough;
- by sparse LU if the levels form chains or bands, where conjugate gradients converge slowly but LU has little fill-in;
- by many more iterations of conjugate gradients otherwise.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
lazy import scipy
lazy from scipy.linalg import lapack

from transreg.columns import Codes, Floats
from transreg.errors import DataError
from transreg.linalg.crosstab import WeightTable, find_connected_components, is_sparse
from transreg.linalg.r_factor import compute_column_norms
from transreg.linalg.rank import invert_triangular

_MAX_CHOLESKY_WIDTH = 200  # rows of S up to which dense Cholesky is faster than iterating
_MAX_EXACT_RANK_WIDTH = 2000  # with three factors or more, only Cholesky counts the redundant levels exactly
_MAX_LEVERAGE_WIDTH = 4000  # rows of S; its dense root then takes 128 MB
_MAX_LEVERAGE_VALUES = 1e10  # rows of S times data rows, which is the cost of all leverages
_MAX_SCHUR_PRODUCTS = 3e8  # multiplications to form S from sparse tables
_MAX_LU_FLOPS = 2e10  # some seconds of sparse factorisation
_INITIAL_CG_ITERATIONS, _MAX_CG_ITERATIONS, _MAX_REFINEMENTS = 25, 20_000, 100
_RESIDUAL_RTOL = 1e-11
_PIVOT_RTOL, _RELATIVE_RIDGE = 1e-11, 1e-13  # relative to a level's weight
_CHUNK_VALUES = 2**20  # 8 MB of temporary values per chunk
_CHOLESKY_PRECISION, _ITERATIVE_PRECISION = 1e-11, 1e-8  # see `DummyGram.precision`


@dataclass(frozen=True, eq=False)
class DummyGram:
    """The Gram matrix D'WD of `row_count` rows.

    `totals[k]` has factor k's total weight by level, and `tables[j, k]` cross-tabulates factors j < k.
    """

    totals: tuple[Floats, ...]
    tables: Mapping[tuple[int, int], WeightTable]
    row_count: int

    def solve(self, sums: Sequence[Floats]) -> list[Floats]:
        """Return a solution a of D'WD a = `sums`. Both have one array per factor, of shape (columns, levels)."""
        means = sums[0] * self._inverse_totals[0]
        if not self.width:
            return [means]
        rhs = np.concatenate([sums[k].T - self.tables[0, k].T @ means.T for k in self._factor_slices])
        if self.uses_cholesky:
            other_effects = self.root @ (self.root.T @ rhs)
        else:
            # The factors' sums are inconsistent by their rounding error, which bounds the attainable residual.
            max_summand_count = min(self.row_count / min(map(len, self.totals)), 2**16)
            rounding = np.finfo(float).eps * (64 + max_summand_count / 8)
            rhs /= (
                scale := np.maximum(self.estimate_fitted_norms(sums), np.finfo(float).tiny)
            )  # avoids overflow in squares
            other_effects = (
                self._solve_iteratively(rhs, _RESIDUAL_RTOL * self._compute_residual_norms(rhs) + rounding) * scale
            )
        means -= self._multiply_cross_tables(other_effects).T * self._inverse_totals[0]
        return [means, *(np.ascontiguousarray(other_effects[span].T) for span in self._factor_slices.values())]

    def estimate_fitted_norms(self, sums: Sequence[Floats]) -> Floats:
        """Return the approximate norm of each column's fitted values: the sum of the norms from each factor alone."""
        scaled = (
            factor_sums * np.sqrt(inverse) for factor_sums, inverse in zip(sums, self._inverse_totals, strict=True)
        )
        return sum(compute_column_norms(scaled_sums.T) for scaled_sums in scaled)  # type: ignore[return-value]

    def multiply(self, values: Sequence[Floats]) -> list[Floats]:
        """Return D'WD v, where `values` holds v as one array per factor, of shape (levels,)."""
        products = [total * factor_values for total, factor_values in zip(self.totals, values, strict=True)]
        for (j, k), table in self.tables.items():
            products[j] += table @ values[k]
            products[k] += table.T @ values[j]
        return products

    @property
    def width(self) -> int:
        """The number of rows of S: the levels of all factors but the first."""
        return sum(map(len, self.totals[1:]))

    @cached_property
    def uses_cholesky(self) -> bool:
        return (
            self.width <= (_MAX_CHOLESKY_WIDTH if len(self.totals) < 3 else _MAX_EXACT_RANK_WIDTH)
            and self.can_form_schur
        )

    @cached_property
    def can_form_schur(self) -> bool:
        """Whether S can be formed explicitly within the limit on multiplications."""
        entries = sum(np.diff(table.indptr) for k in self._factor_slices if is_sparse(table := self.tables[0, k]))
        return bool(np.square(entries, dtype=float).sum() <= _MAX_SCHUR_PRODUCTS)

    @property
    def has_leverages(self) -> bool:
        """Whether `root` and its product with every data row are within the cost limits."""
        return self.uses_cholesky or (
            self.width <= _MAX_LEVERAGE_WIDTH
            and self.width * self.row_count <= _MAX_LEVERAGE_VALUES
            and self.can_form_schur
        )

    @property
    def precision(self) -> float:
        """A bound on the relative residual norm that `solve` leaves in a column in the span of D."""
        return _CHOLESKY_PRECISION if self.uses_cholesky else _ITERATIVE_PRECISION

    @property
    def rank_is_exact(self) -> bool:
        return len(self.totals) < 3 or self.uses_cholesky

    @cached_property
    def rank(self) -> int:
        """The rank of D, or an upper bound on it unless `rank_is_exact`.

        Two factors have one redundant level per connected component. These redundancies are independent along any
        spanning tree of the factors, so the maximum spanning tree gives the bound.
        """
        level_counts = [int(np.count_nonzero(total)) for total in self.totals]
        if len(level_counts) == 1:
            return level_counts[0]
        if len(level_counts) > 2 and self.uses_cholesky:
            return level_counts[0] + int(self.root.shape[1])
        component_counts = np.zeros((len(level_counts), len(level_counts)))
        for (j, k), labels in self._components.items():
            component_counts[j, k] = len(np.unique(labels[self.totals[k] > 0]))
        if len(level_counts) == 2:
            return sum(level_counts) - int(component_counts[0, 1])
        return sum(level_counts) + int(scipy.sparse.csgraph.minimum_spanning_tree(-component_counts).sum())

    def solve_with_null(self, sums: Sequence[Floats]) -> tuple[list[Floats], list[Floats]]:
        """Return `solve(sums)` and a random null vector v of order 1, with D v = 0. A row d is estimable if d'v = 0.

        For two factors, v is each level's component label, negated for the first factor.
        """
        rng = np.random.default_rng(0)
        if len(self.totals) == 1:
            return self.solve(sums), [np.zeros(len(self.totals[0]))]
        if len(self.totals) == 2:
            labels = self._components[0, 1]
            values = rng.permutation(labels.max() + 1)[labels] - 0.0
            first = self._inverse_totals[0] * (self.tables[0, 1] @ values) if labels.any() else values[0]
            return self.solve(sums), [-np.rint(np.broadcast_to(first, len(self.totals[0]))), values]
        start = [rng.normal(size=len(total)) for total in self.totals]
        solved = self.solve([np.vstack(pair) for pair in zip(sums, self.multiply(start), strict=True)])
        return [factor_solution[:-1] for factor_solution in solved], [
            v - factor_solution[-1] for v, factor_solution in zip(start, solved, strict=True)
        ]

    @cached_property
    def root(self) -> Floats:
        """The matrix L, shape (width, rank of S), for which L L' is a generalised inverse of S."""
        scale = np.sqrt(self._preconditioner)
        scaled = (
            np.block([[_to_dense(block) for block in row] for row in self._build_schur_blocks()])
            * scale
            * scale[:, None]
        )
        factor, pivots, rank, _ = lapack.dpstrf(scaled, tol=_PIVOT_RTOL)
        rank = rank if scaled.diagonal().max() > _PIVOT_RTOL else 0  # LAPACK accepts any positive first pivot
        root = np.zeros((self.width, rank))
        root[pivots[:rank] - 1] = invert_triangular(np.triu(factor[:rank, :rank]))
        return root * scale[:, None]

    def compute_leverages(self, groups: Sequence[Codes]) -> Floats:
        """Return d' (D'WD)^- d = 1/T + |(d1 - C'/T)' L|^2 for each row, given each factor's level codes in `groups`."""
        leverages: Floats = self._inverse_totals[0][groups[0]]
        chunk_size = max(_CHUNK_VALUES // max(self.width, 1), 1)
        for start in range(0, len(leverages) if self.width else 0, chunk_size):
            within = self._compute_within_basis([codes[start : start + chunk_size] for codes in groups])
            leverages[start : start + chunk_size] += np.einsum("ij,ij->i", within, within)
        return leverages

    def _compute_within_basis(self, groups: Sequence[Codes]) -> Floats:
        """Return an orthonormal basis, shape (rows, rank of S), of the other dummies demeaned by the first factor."""
        levels, level_indices = np.unique(groups[0], return_inverse=True)
        means = sum(self.tables[0, k][levels] @ self.root[span] for k, span in self._factor_slices.items())
        row_values = sum(self.root[span][groups[k]] for k, span in self._factor_slices.items())
        return row_values - (means * self._inverse_totals[0][levels, None])[level_indices]

    def build_orthonormal_basis(self, include_first: bool) -> list[Floats]:
        """Return orthonormal columns in the span of D, as one array per factor of shape (columns, levels).

        They span all of D if `include_first`, and otherwise the orthogonal complement of the first factor within D.
        """
        within = [self.root[span].T for span in self._factor_slices.values()]
        first = (
            -self._multiply_cross_tables(self.root).T * self._inverse_totals[0]
            if within
            else np.zeros((0, len(self.totals[0])))
        )
        if not include_first:
            return [first, *within]
        first_basis = np.diag(np.sqrt(self._inverse_totals[0]))[self.totals[0] > 0]
        return [np.vstack([first, first_basis]), *(np.pad(part, ((0, len(first_basis)), (0, 0))) for part in within)]

    @cached_property
    def _factor_slices(self) -> dict[int, slice]:
        """The slice of the rows of S for each factor after the first."""
        ends = np.cumsum([0, *map(len, self.totals[1:])]).tolist()
        return {k: slice(*span) for k, span in enumerate(pairwise(ends), 1)}

    @cached_property
    def _inverse_totals(self) -> list[Floats]:
        return [1 / np.where(total > 0, total, np.inf) for total in self.totals]

    @cached_property
    def _preconditioner(self) -> Floats:
        return np.concatenate(self._inverse_totals[1:])

    @cached_property
    def _components(self) -> dict[tuple[int, int], Codes]:
        return {pair: find_connected_components(table) for pair, table in self.tables.items()}

    def _compute_residual_norms(self, residuals: Floats) -> Floats:
        return np.sqrt(self._preconditioner @ np.square(residuals))  # type: ignore[no-any-return]

    def _multiply_cross_tables(self, values: Floats) -> Floats:
        """Return C @ `values`, where `values` has shape (width, columns)."""
        first, *others = (self.tables[0, k] @ values[span] for k, span in self._factor_slices.items())
        return sum(others, first)  # type: ignore[no-any-return]

    def _multiply_schur(self, values: Floats) -> Floats:
        """Return S @ `values` without forming S."""
        means, spans = self._multiply_cross_tables(values) * self._inverse_totals[0][:, None], self._factor_slices
        result = np.concatenate(
            [self.totals[k][:, None] * values[spans[k]] - self.tables[0, k].T @ means for k in spans]
        )
        for (j, k), table in self.tables.items():
            if j:
                result[spans[j]] += table @ values[spans[k]]
                result[spans[k]] += table.T @ values[spans[j]]
        return result

    def _build_schur_blocks(self) -> list[list[WeightTable]]:
        """Return S as a nested list with one block per pair of factors."""
        blocks = {}
        for j, k in ((j, k) for j in self._factor_slices for k in self._factor_slices if j <= k):
            product = _compute_weighted_product(self.tables[0, j], self._inverse_totals[0], self.tables[0, k])
            if j != k:
                blocks[j, k] = self.tables[j, k] - product
            elif is_sparse(product):
                blocks[j, k] = scipy.sparse.diags_array(self.totals[j]) - product
            else:
                blocks[j, k] = np.diag(self.totals[j]) - product
        return [[blocks[j, k] if j <= k else blocks[k, j].T for k in self._factor_slices] for j in self._factor_slices]

    @cached_property
    def _sparse_schur(self) -> WeightTable:
        return scipy.sparse.block_array(
            [[scipy.sparse.csr_array(block) for block in row] for row in self._build_schur_blocks()], format="csr"
        )

    def _factorize_lu(self, order: Codes) -> Callable[[Floats], Floats]:
        """Return a solver for S plus a small ridge, factorised with its rows and columns in `order`."""
        totals = np.concatenate(self.totals[1:])
        regularised = self._sparse_schur + scipy.sparse.diags_array(np.where(totals > 0, _RELATIVE_RIDGE * totals, 1))
        factors = scipy.sparse.linalg.splu(regularised[order][:, order].tocsc(), "NATURAL", diag_pivot_thresh=0)
        inverse_order = np.argsort(order)
        return lambda rhs: factors.solve(rhs[order])[inverse_order]

    def _solve_iteratively(self, rhs: Floats, tolerance: Floats) -> Floats:
        """Return x with S x = `rhs`, shape (width, columns), to a residual norm of `tolerance` in each column."""

        def is_unconverged(residuals: Floats) -> Any:
            return self._compute_residual_norms(residuals) > tolerance

        solution = _solve_by_conjugate_gradients(
            self._multiply_schur, self._preconditioner, rhs, is_unconverged, _INITIAL_CG_ITERATIONS
        )
        if solution is None and not self.can_form_schur:
            solution = _solve_by_conjugate_gradients(
                self._multiply_schur, self._preconditioner, rhs, is_unconverged, _MAX_CG_ITERATIONS
            )
        elif solution is None:
            (order, lu_flops), diagonal = _find_banded_order(self._sparse_schur), self._sparse_schur.diagonal()
            scale = 1 / np.where(diagonal * self._preconditioner > _PIVOT_RTOL, diagonal, np.inf)
            # Limit conjugate gradients to the estimated cost of LU.
            max_iterations = (
                lu_flops / (4 * self._sparse_schur.nnz + 20 * rhs.size)
                if lu_flops <= _MAX_LU_FLOPS
                else _MAX_CG_ITERATIONS
            )
            solution = _solve_by_conjugate_gradients(
                self._sparse_schur.dot, scale, rhs, is_unconverged, int(max_iterations)
            )
            if solution is None and lu_flops <= _MAX_LU_FLOPS:
                solution = _solve_by_refinement(self._sparse_schur.dot, self._factorize_lu(order), rhs, is_unconverged)
        if solution is None:
            raise DataError(
                "the absorbed factors could not be solved for: the iteration did not converge. Their levels are "
                "connected only by few rows or small weights. Absorb their interaction, as in a:b, or remove a factor."
            )
        return solution


def _solve_by_conjugate_gradients(
    multiply: Callable[[Floats], Floats],
    preconditioner: Floats,
    rhs: Floats,
    is_unconverged: Callable[[Floats], Any],
    max_iterations: int,
) -> Floats | None:
    """Return x with multiply(x) = `rhs` for all columns at once, or None if `max_iterations` do not suffice.

    `preconditioner` is diagonal. A column stops updating when `is_unconverged(residuals)` is false for it.
    """
    solution, direction, residuals = np.zeros_like(rhs), np.zeros_like(rhs), rhs.copy()
    previous_rho = np.ones(rhs.shape[1])
    for _ in range(max_iterations):
        if not (is_active := is_unconverged(residuals)).any():
            return solution
        scaled = residuals * preconditioner[:, None]
        rho = np.where(is_active, np.einsum("ij,ij->j", residuals, scaled), 1)
        direction = (scaled + direction * (rho / previous_rho)) * is_active
        image, previous_rho = multiply(direction), rho
        curvature = np.where(is_active, np.einsum("ij,ij->j", direction, image), 1)
        if not (curvature > 0).all():
            break
        solution += direction * (rho / curvature)
        residuals -= image * (rho / curvature)
    return None


def _solve_by_refinement(
    multiply: Callable[[Floats], Floats],
    solve_approximately: Callable[[Floats], Floats],
    rhs: Floats,
    is_unconverged: Callable[[Floats], Any],
) -> Floats | None:
    """Return x with multiply(x) = `rhs` by iterative refinement, which removes the ridge's bias, or None on failure."""
    solution = solve_approximately(rhs)
    for _ in range(_MAX_REFINEMENTS):
        residuals = rhs - multiply(solution)
        solution += solve_approximately(residuals)
        if not is_unconverged(residuals).any():
            return solution
    return None


def _find_banded_order(matrix: WeightTable) -> tuple[Codes, float]:
    """Return a reverse Cuthill-McKee order of `matrix` with dense rows last, and a bound on the flops of LU in it."""
    is_dense_row = np.diff(matrix.indptr) > 4 * np.sqrt(matrix.shape[0])
    sparse_rows, dense_rows = np.flatnonzero(~is_dense_row), np.flatnonzero(is_dense_row)
    band = matrix[sparse_rows][:, sparse_rows] + scipy.sparse.eye_array(len(sparse_rows), format="csr")
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(band, symmetric_mode=True) if len(sparse_rows) else sparse_rows
    bandwidths = np.arange(len(order)) - np.minimum.reduceat(np.argsort(order)[band.indices], band.indptr[:-1])[order]
    flops = np.square(bandwidths + float(len(dense_rows))).sum() + float(len(dense_rows)) ** 3
    return np.concatenate([sparse_rows[order], dense_rows]), float(flops)


def _compute_weighted_product(first: WeightTable, weights: Floats, second: WeightTable) -> WeightTable:
    """Return first' diag(weights) second."""
    if is_sparse(first):
        return (scipy.sparse.diags_array(weights) @ first).T @ second
    if is_sparse(second):
        return _compute_weighted_product(second, weights, first).T
    chunk_size = max(_CHUNK_VALUES // first.shape[1], 1024)  # chunked to avoid a weighted copy of the table
    chunks = (slice(start, start + chunk_size) for start in range(0, len(first), chunk_size))
    return sum((first[chunk] * weights[chunk, None]).T @ second[chunk] for chunk in chunks)


def _to_dense(block: WeightTable) -> Floats:
    return block.toarray() if is_sparse(block) else block  # type: ignore[no-any-return]
