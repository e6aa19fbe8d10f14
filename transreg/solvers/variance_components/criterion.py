"""The profiled deviance or REML criterion of Bates, Maechler, Bolker and Walker (2015), with its derivatives.

The model is y = X beta + Z b + e with Var(y) = sigma^2 V and V = I + Z G Z', for rows scaled by their root weights.
G repeats one relative covariance matrix for each level of each factor. With S = [X y]' V^-1 [X y] = R'R, the criterion
is log det V + df log(R_yy^2), plus log det(R_XX' R_XX) under REML, up to a constant.

The largest factor Z_1 is eliminated level by level, which gives V_1 = I + Z_1 G_1 Z_1'. The others, Z_2 with
G_2 = Lambda Lambda', enter through D = I + Lambda' T Lambda, where T = Z_2' V_1^-1 Z_2.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import scipy

from transreg.columns import Floats
from transreg.linalg.positive_definite import Matrix, factorize_identity_plus
from transreg.linalg.rank import invert_triangular
from transreg.linalg.small_matrices import factorize_stack, multiply_stacks, sum_stack_grams, transpose_stack
from transreg.solvers.variance_components.system import (
    MixedSystem,
    Remainder,
    as_dense,
    combine_rows,
    multiply_couplings,
)

# The floor makes Lambda invertible. Cholesky's errors are relative to each row's scale, so it costs no accuracy.
_MIN_EIGENVALUE = 1e-30


class Direction(NamedTuple):
    """A symmetric change `matrix` in the relative covariance of factor `factor`."""

    factor: int
    matrix: Floats


class EliminatedRemainder:
    """T, Lambda and the factorisation of D. `solved` is D^-1 Lambda' Z_2' V_1^-1 [X y]. `gram` is T, if known."""

    def __init__(
        self,
        remainder: Remainder,
        covariances: Sequence[Floats],
        inverse_lower: Floats,
        projections: Floats,
        gram: Matrix | None,
    ) -> None:
        self.slices, self._is_dense = remainder.slices, isinstance(remainder.gram, np.ndarray)
        self.couplings = combine_rows(inverse_lower, remainder.couplings)
        if gram is None:
            gram = sum((self.multiply(coupling, coupling) for coupling in self.couplings), remainder.gram)
        self.gram = gram
        self.inverse_roots, roots = {}, {}
        for index in self.slices:
            eigenvalues, vectors = np.linalg.eigh(covariances[index])
            scales = np.sqrt(eigenvalues.clip(_MIN_EIGENVALUE))
            roots[index], self.inverse_roots[index] = (vectors * scales).T, (vectors / scales).T
        self.root = self._repeat_by_level(roots)  # Lambda'
        self.scaled_gram = self.root @ (self.root @ self.gram).T
        self.factor = factorize_identity_plus(self.scaled_gram)
        self.products = self.root @ (remainder.products + multiply_couplings(self.couplings, projections))
        self.solved = self.factor.solve(self.products)

    def multiply(self, first: Matrix, second: Matrix) -> Matrix:
        """Return `first`' `second`, in the storage of T."""
        product = second.T @ first
        return as_dense(product.T) if self._is_dense else product.T

    def compute_trace(self, factor: int) -> Floats:
        """Return `Criterion.compute_trace`, from Lambda' Z_2' V^-1 Z_2 Lambda = D^-1 Lambda' T Lambda."""
        slices, inverse_root = self.slices[factor], self.inverse_roots[factor]
        scaled = np.empty((len(slices), len(slices)))
        for a, b in combinations_with_replacement(range(len(slices)), 2):
            scaled[a, b] = scaled[b, a] = self.factor.compute_block_trace(self.scaled_gram, slices[a], slices[b])
        return inverse_root.T @ scaled @ inverse_root  # type: ignore[no-any-return]

    def _repeat_by_level(self, matrices: dict[int, Floats]) -> Matrix:
        """Return the sparse (q, q) matrix that applies `matrices[f]` to the effects of each level of each factor f."""
        entries, columns, row_lengths = [], [], []
        for index, slices in self.slices.items():
            level_columns = np.array([np.arange(part.start, part.stop) for part in slices]).T
            entries.append(np.tile(matrices[index], len(level_columns)).ravel())
            columns.append(np.tile(level_columns.ravel(), len(slices)))
            row_lengths.append(np.full(level_columns.size, len(slices)))
        row_starts = np.concatenate([[0], *row_lengths]).cumsum()
        return scipy.sparse.csr_array((np.concatenate(entries), np.concatenate(columns), row_starts), self.gram.shape)


class Criterion:
    """The criterion of `system` at the relative `covariances` of its factors. Derivatives are computed on request.

    Construction raises `np.linalg.LinAlgError` if rounding error leaves no positive residual variance.
    T is reused from `previous`, a criterion of the same system, if the largest factor's covariance is unchanged.
    """

    def __init__(
        self, system: MixedSystem, covariances: Sequence[Floats], reml: bool, previous: Criterion | None = None
    ) -> None:
        self.system, self.covariances, self.reml = system, covariances, reml
        self.df = system.row_count - system.rank * reml
        inner = multiply_stacks(covariances[system.largest] @ system.roots, transpose_stack(system.roots))
        inner += np.eye(len(inner))[..., None]
        lower, inverse_lower = factorize_stack(inner)
        self.roots = multiply_stacks(inverse_lower, system.roots)  # their Gram matrices are Z_1j' V_1^-1 Z_1j
        self._projections = multiply_stacks(inverse_lower, system.projections)
        gram = system.within + sum_stack_grams(self._projections)
        if not (pivots := lower.diagonal()).all():
            raise np.linalg.LinAlgError("the covariance of a level is not positive definite")
        self.log_determinant = 2 * float(np.log(pivots).sum())
        self.remainder, uncancelled = None, gram.diagonal().copy()
        if system.remainder is not None:
            known = None
            if (
                previous
                and previous.remainder
                and np.array_equal(previous.covariances[system.largest], covariances[system.largest])
            ):
                known = previous.remainder.gram
            self.remainder = EliminatedRemainder(system.remainder, covariances, inverse_lower, self._projections, known)
            gram -= self.remainder.products.T @ self.remainder.solved
            self.log_determinant += self.remainder.factor.log_determinant
        self.r = np.linalg.cholesky(gram).T
        # The factor by which subtraction has magnified rounding errors, in a level's pivots or in those of R.
        self.cancellation = float(
            max((inner[-1, -1] / lower[-1, -1] ** 2).max(), *uncancelled / self.r.diagonal() ** 2)
        )
        self._column_weights = np.append(np.full(system.rank, float(reml)), self.df)
        self.value = self.log_determinant + 2 * float(self._column_weights @ np.log(self.r.diagonal()))

    def compute_deviance(self) -> float:
        """Return -2 times the log-likelihood, restricted under REML, apart from the term in the weights."""
        system = self.system
        pivots = np.abs(system.fixed_root[:, np.append(system.is_estimable, True)].diagonal())
        constant = 2 * float(self._column_weights @ np.log(pivots)) + self.df * (1 + math.log(2 * math.pi / self.df))
        return self.value + constant

    @cached_property
    def inverse_r(self) -> Floats:
        return invert_triangular(self.r)

    @cached_property
    def products(self) -> list[Floats]:
        """Z_f' V^-1 [X y] R^-1 for each factor f, of shape (effects, rank + 1, levels)."""
        projections, by_factor = self._projections, {}
        if (remainder := self.remainder) is not None:
            effects = remainder.root.T @ remainder.solved
            projections = projections - np.array([(coupling @ effects).T for coupling in remainder.couplings])
            for index, slices in remainder.slices.items():
                spherical = np.array([remainder.solved[part].T for part in slices])
                by_factor[index] = np.tensordot(remainder.inverse_roots[index].T, spherical, 1)
        by_factor[self.system.largest] = multiply_stacks(transpose_stack(self.roots), projections)
        return [self.inverse_r.T @ by_factor[index] for index in range(len(by_factor))]

    @cached_property
    def level_couplings(self) -> list[Matrix]:
        """Z_1[a]' V_1^-1 Z_2 for each effect a of the largest factor, of shape (levels, q)."""
        assert self.remainder is not None
        return combine_rows(transpose_stack(self.roots), self.remainder.couplings)

    def compute_trace(self, factor: int) -> Floats:
        """Return the derivative of log det V in the covariance of `factor`: the sum of Z_j' V^-1 Z_j over levels j."""
        remainder = self.remainder
        if remainder is not None and factor != self.system.largest:
            return remainder.compute_trace(factor)
        trace = sum_stack_grams(self.roots)
        if remainder is not None:
            scaled = [coupling @ remainder.root.T for coupling in self.level_couplings]
            for a, b in combinations_with_replacement(range(len(trace)), 2):
                product = remainder.multiply(scaled[a], scaled[b])
                trace[a, b] = trace[b, a] = trace[a, b] - remainder.factor.compute_trace(product)
        return trace

    def compute_gradient(self, factor: int, trace: Floats) -> Floats:
        """Return the derivative of the criterion in the covariance of `factor`, given its `trace`."""
        products = self.products[factor]
        return trace - np.einsum("acm,bcm->abc", products, products) @ self._column_weights  # type: ignore[no-any-return]

    def compute_slopes(self, directions: Sequence[Direction]) -> Floats:
        """Return the derivative of the criterion along each of `directions`."""
        factors = {direction.factor for direction in directions}
        gradients = {factor: self.compute_gradient(factor, self.compute_trace(factor)) for factor in factors}
        return np.array([np.vdot(gradients[factor], matrix) for factor, matrix in directions])

    def compute_average_information(self, directions: Sequence[Direction]) -> Floats:
        """Return the average of the observed and expected Hessians along `directions` (Gilmour et al. 1995).

        It is df times the Gram matrix, under V^-1, of the vectors dV V^-1 e after projecting out [X y], where e is the
        residual scaled to unit norm.
        """
        remainder, count = self.remainder, len(directions)
        whitened = np.zeros((len(self.roots), count, self.roots.shape[-1]))
        others = np.zeros((0 if remainder is None else len(remainder.solved), count))
        projected = np.empty((count, len(self.r)))
        for position, (factor, matrix) in enumerate(directions):
            effects = matrix @ self.products[factor][:, -1]
            projected[position] = np.matvec(self.products[factor], effects).sum(axis=0)
            if remainder is None or factor == self.system.largest:
                np.einsum("abm,bm->am", self.roots, effects, out=whitened[:, position])
            else:
                others[remainder.slices[factor][0].start : remainder.slices[factor][-1].stop, position] = (
                    effects.ravel()
                )
        gram = sum_stack_grams(whitened) - projected @ projected.T
        if remainder is not None:
            coupled = multiply_couplings(remainder.couplings, whitened)
            total = coupled + remainder.gram @ others
            scaled = remainder.root @ total
            gram += others.T @ total + coupled.T @ others - scaled.T @ remainder.factor.solve(scaled)
        return self.df * gram
