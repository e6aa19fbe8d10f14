"""The factorisation of a dense or sparse positive definite matrix D, with its log determinant and traces."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from scipy.linalg import lapack

from transreg.columns import Floats

type Matrix = Any  # a dense array or a sparse CSR array

_COMPLEX_STEP = 1e-60


class PositiveDefiniteFactor(ABC):
    log_determinant: float

    @abstractmethod
    def solve(self, rhs: Floats) -> Floats:
        """Return D^-1 @ `rhs`."""

    @abstractmethod
    def compute_trace(self, matrix: Matrix) -> float:
        """Return the trace of D^-1 @ `matrix`."""

    @abstractmethod
    def compute_block_trace(self, matrix: Matrix, rows: slice, columns: slice) -> float:
        """Return the trace of the square block (D^-1 @ `matrix`)[`rows`, `columns`], for a symmetric `matrix`."""

    @abstractmethod
    def compute_quadratic_forms(self, vectors: Matrix) -> Floats:
        """Return v' D^-1 v for each row v of the sparse matrix `vectors`."""


def factorize_identity_plus(matrix: Matrix) -> PositiveDefiniteFactor:
    """Return the factorisation of D = I + `matrix`. Raises `np.linalg.LinAlgError` unless D is positive definite."""
    return _DenseFactor(matrix) if isinstance(matrix, np.ndarray) else _SparseFactor(matrix)


class _DenseFactor(PositiveDefiniteFactor):
    def __init__(self, matrix: Floats) -> None:
        shifted = np.array(matrix, order="C").T
        shifted[np.diag_indices_from(shifted)] += 1
        self._upper, info = lapack.dpotrf(shifted, overwrite_a=True)
        if info:
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        self.log_determinant = 2 * float(np.log(self._upper.diagonal()).sum())

    @cached_property
    def _inverse(self) -> Floats:
        upper = lapack.dpotri(self._upper)[0]
        inverse = np.add(upper, upper.T, order="C")
        inverse[np.diag_indices_from(inverse)] /= 2
        return inverse

    def solve(self, rhs: Floats) -> Floats:
        return lapack.dpotrs(self._upper, rhs)[0]

    def compute_trace(self, matrix: Matrix) -> float:
        return float(np.einsum("ij,ij->", self._inverse, matrix))

    def compute_block_trace(self, matrix: Matrix, rows: slice, columns: slice) -> float:
        return float(np.einsum("ij,ij->", self._inverse[rows], matrix[columns]))

    def compute_quadratic_forms(self, vectors: Matrix) -> Floats:
        return np.asarray(vectors.multiply(vectors @ self._inverse).sum(axis=1))


class _SparseFactor(PositiveDefiniteFactor):
    """SciPy has no selected inverse, so tr(D^-1 M) is the complex-step derivative of log det(D + t M) at t = 0."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix + scipy.sparse.eye_array(matrix.shape[0], format="csr")
        self._factor = _factorize_sparse(self._matrix)
        if not ((pivots := self._factor.U.diagonal()) > 0).all():
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        self.log_determinant = float(np.log(pivots).sum())

    def solve(self, rhs: Floats) -> Floats:
        return self._factor.solve(rhs)  # type: ignore[no-any-return]

    def compute_trace(self, matrix: Matrix) -> float:
        pivots = _factorize_sparse(self._matrix + matrix * (1j * _COMPLEX_STEP)).U.diagonal()
        return float((pivots.imag / pivots.real).sum()) / _COMPLEX_STEP

    def compute_block_trace(self, matrix: Matrix, rows: slice, columns: slice) -> float:
        identity = scipy.sparse.eye_array(matrix.shape[0], format="csr")
        return self.compute_trace(matrix[:, columns] @ identity[rows])

    @cached_property
    def _inverse_root(self) -> Matrix:
        """The sparse matrix B with B B' = D^-1. A row has entries only on its path in the elimination tree.

        With D = P' L diag(U) L' P and L = I - N for a nilpotent N, L^-1 = (I + N)(I + N^2)(I + N^4)...
        """
        factor, identity = self._factor, scipy.sparse.eye_array(self._matrix.shape[0], format="csr")
        inverse, power = identity, identity - factor.L.tocsr()
        while power.count_nonzero():
            inverse, power = inverse + power @ inverse, power @ power
        return (inverse.T @ scipy.sparse.diags_array(factor.U.diagonal() ** -0.5)).tocsr()[factor.perm_c]

    def compute_quadratic_forms(self, vectors: Matrix) -> Floats:
        return np.asarray((vectors @ self._inverse_root).power(2).sum(axis=1))


def _factorize_sparse(matrix: Matrix) -> Any:
    """Return the LU factorisation with a symmetric fill-reducing order and diagonal pivots."""
    return scipy.sparse.linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
