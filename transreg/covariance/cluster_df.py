"""Degrees of freedom of CR2 tests: Bell and McCaffrey (2002), and for joint tests Pustejovsky and Tipton's (2018) HTZ.

Cluster g has the leverage matrix B_g = Q_g'Q_g, and T_g = B_g (I - B_g)^-1/2. For q orthonormal directions C, let
M_gg = C'B_g C and M_gh = C'T_g T_h C. With independent errors, the entries of the estimated covariance have the total
variance v = sum_gh tr(M_gh M_gh) + tr(M_gh)^2, which is that of a Wishart matrix on q (q + 1) / v degrees of freedom.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats
from transreg.models.covariance import DfApproximation

_CHUNK_VALUES = 2**21  # 16 MiB per temporary array
_MAX_JOINT_VALUES = 2**24  # restrictions times eigenvector entries, for a joint test that is saved
_MIN_RELATIVE_WEIGHT = 1e-7  # a smaller weight on a coefficient is rounding error
_MAX_MOMENT_PARAMETERS = 16  # the moments of p parameters have about p^4 / 4 entries
_MAX_MOMENT_WIDTH = 1500  # parameters times columns of Q; forming the moments takes the square of that


class LeverageMoments(NamedTuple):
    """v as a quadratic form in the upper triangle of C C'. Its size does not depend on the number of clusters."""

    matrix: Floats

    def compute_total_variance(self, directions: Floats) -> Floats:
        """Return v for each of n tests, given `directions` of shape (n, q, parameters)."""
        first, second = np.triu_indices(directions.shape[2])
        projections = (directions[:, :, first] * directions[:, :, second]).sum(axis=1)
        return np.asarray(np.einsum("ij,ij->i", projections @ self.matrix, projections))


class LeverageComponents(NamedTuple):
    """The leading eigenpairs of the B_g, sorted by cluster. Each cluster's first pair is at its entry of `starts`.

    `vectors` has shape (pairs, columns of Q). The leverage that the pairs omit is divided among the clusters in
    proportion to `shares`. The last cluster stands for `pooled_count` equal clusters, which have no pair of their own.
    """

    values: Floats
    vectors: Floats
    starts: Codes
    shares: Floats
    pooled_count: float

    @property
    def multiplicities(self) -> Floats:
        return np.append(np.ones(len(self.starts) - 1), self.pooled_count)

    def compute_total_variance(self, directions: Floats) -> Floats:
        """Return v for `directions` of shape (n, q, parameters).

        If there are too many M_gh to form, |M_gh|^2 replaces tr(M_gh M_gh), of which it is an upper bound.
        """
        blocks, factors = self._compute_cluster_terms(directions)
        test_count, cluster_count, restriction_count, width = factors.shape
        pair_products = factors @ factors.swapaxes(2, 3)
        total = (_compute_wishart_terms(blocks) - _compute_wishart_terms(pair_products)) @ self.multiplicities
        factors *= np.sqrt(self.multiplicities)[:, None, None]
        traces = _compute_gram_norms(factors.reshape(test_count, cluster_count, -1))
        if restriction_count == 1:
            return np.asarray(total + 2 * traces)
        stacked = factors.reshape(test_count, -1, width)
        if stacked.shape[1] ** 2 > _CHUNK_VALUES:
            return np.asarray(total + traces + _compute_gram_norms(stacked))
        pairs = (stacked @ stacked.swapaxes(1, 2)).reshape(test_count, *(cluster_count, restriction_count) * 2)
        return np.asarray(total + traces + np.einsum("ngsht,ngths->n", pairs, pairs))

    def condense(self, parameter_count: int) -> LeverageComponents | LeverageMoments:
        """Return the equivalent moments, which describe no single cluster, or `self` if they would be too large."""
        p, width = parameter_count, self.vectors.shape[1]
        if p > _MAX_MOMENT_PARAMETERS or p * width > _MAX_MOMENT_WIDTH:
            return self
        (blocks,), (factors,) = self._compute_cluster_terms(np.eye(p)[None])

        def sum_outer_products(arrays: Floats) -> Floats:
            flat = arrays.reshape(len(arrays), -1)
            return np.asarray(((flat.T * self.multiplicities) @ flat).reshape(arrays.shape[1:] * 2))

        crossed = sum_outer_products(factors).transpose(0, 2, 1, 3).reshape(p * p, -1)
        moments = (crossed @ crossed.T).reshape(p, p, p, p).transpose(0, 2, 1, 3)  # sum_gh M_gh[a, b] M_gh[c, d]
        moments = moments + sum_outer_products(blocks) - sum_outer_products(factors @ factors.swapaxes(1, 2))
        form = (moments + moments.transpose(1, 2, 3, 0)).reshape(p * p, p * p)
        first, second = np.triu_indices(p)
        duplication = np.zeros((p * p, len(first)))
        for entries in (first * p + second, second * p + first):
            duplication[entries, np.arange(len(first))] = 1
        return LeverageMoments(duplication.T @ form @ duplication)

    def _compute_cluster_terms(self, directions: Floats) -> tuple[Floats, Floats]:
        """Return C'B_g C and C'T_g, of shapes (n, clusters, q, q) and (n, clusters, q, columns of Q)."""
        leading = self.vectors[:, : directions.shape[2]]
        loadings = np.tensordot(directions, leading, (2, 1))
        omitted = directions - np.tensordot(loadings * self.values, leading, 1)
        loadings, shares = loadings.swapaxes(1, 2), self.shares[:, None, None]
        weighted = (loadings * self.values[:, None])[..., None]
        blocks = np.add.reduceat(weighted * loadings[:, :, None], self.starts, axis=1)
        blocks += shares * (omitted @ directions.swapaxes(1, 2))[:, None]
        scaled_vectors = self.vectors / np.sqrt(1 - self.values)[:, None]
        factors = np.empty((len(directions), len(self.starts), directions.shape[1], self.vectors.shape[1]))
        sizes = np.diff(self.starts, append=len(self.values))
        for size in np.unique(sizes):  # clusters with equally many pairs are multiplied as one stack
            pairs = self.starts[sizes == size, None] + np.arange(size)
            stacks = weighted[..., 0][:, pairs].transpose(1, 0, 3, 2)
            products = stacks.reshape(len(pairs), -1, size) @ scaled_vectors[pairs]
            factors[:, sizes == size] = products.reshape(*stacks.shape[:3], -1).swapaxes(0, 1)
        factors[..., : directions.shape[2]] += shares / np.sqrt(1 - np.minimum(shares, 0.5)) * omitted[:, None]
        return blocks, factors


class Coefficients(NamedTuple):
    """The coefficients' `jacobian`, of shape (parameters, coefficients), and the indices of those tested jointly."""

    jacobian: Floats
    joint_tests: tuple[range, ...]


class CoefficientVariances(NamedTuple):
    """v for each coefficient and for some joint tests. It replaces `LeverageComponents`, which describe single
    clusters.

    `inverse` maps a direction to its weights on the coefficients, and on axes that complete them to a basis. Any other
    test gets the fewest degrees of freedom of the coefficients that it involves.
    """

    inverse: Floats
    variances: Floats
    joint_variances: Mapping[tuple[int, ...], float]

    @classmethod
    def from_components(cls, components: LeverageComponents, coefficients: Coefficients) -> CoefficientVariances:
        norms = np.linalg.norm(coefficients.jacobian, axis=0)
        columns = np.flatnonzero(norms > 0)  # an aliased coefficient has no direction
        directions = coefficients.jacobian[:, columns] / norms[columns]
        basis = np.hstack([directions, np.linalg.qr(directions, mode="complete")[0][:, len(columns) :]])
        step = max(_CHUNK_VALUES // components.vectors.size, 1)
        chunks = (basis.T[start : start + step, None] for start in range(0, basis.shape[1], step))
        variances, joint_variances = np.concatenate([*map(components.compute_total_variance, chunks)]), {}
        for test in coefficients.joint_tests:
            indices = np.flatnonzero(np.isin(columns, test))
            if 1 < len(indices) <= _MAX_JOINT_VALUES // components.vectors.size:
                axes = np.linalg.qr(directions[:, indices])[0].T[None]
                joint_variances[tuple(indices.tolist())] = float(components.compute_total_variance(axes)[0])
        return cls(np.linalg.pinv(basis), variances, joint_variances)

    def compute_total_variance(self, directions: Floats) -> Floats:
        """Return v for `directions` of shape (n, q, parameters)."""
        weights, count = np.abs(directions @ self.inverse.T), directions.shape[1]
        is_involved = (weights > _MIN_RELATIVE_WEIGHT * weights.max(axis=2, keepdims=True)).any(axis=1)
        totals = (is_involved * self.variances).max(axis=1) * count * (count + 1) / 2
        for index in np.flatnonzero(is_involved.sum(axis=1) == count) if count > 1 else ():
            totals[index] = self.joint_variances.get(tuple(np.flatnonzero(is_involved[index]).tolist()), totals[index])
        return np.asarray(totals)


@dataclass(frozen=True, eq=False)
class ClusterDf(DfApproximation):
    """The fewest degrees of freedom in any of the clustering `dimensions`, and at most `max_df`."""

    dimensions: tuple[LeverageMoments | LeverageComponents | CoefficientVariances, ...]
    max_df: float
    coefficients: Coefficients | None = None  # needed only with `LeverageComponents`

    def iter_aggregated_dimensions(self) -> Iterator[LeverageMoments | CoefficientVariances]:
        """Yield each dimension in a form that describes no single cluster, which a file may hold."""
        for leverages in self.dimensions:
            if isinstance(leverages, LeverageComponents):
                assert self.coefficients is not None
                yield CoefficientVariances.from_components(leverages, self.coefficients)
            else:
                yield leverages

    def compute_column_df(self, jacobian: Floats) -> Floats:
        sizes = (
            leverages.vectors.size if isinstance(leverages, LeverageComponents) else len(leverages[0])
            for leverages in self.dimensions
        )
        step, directions = max(_CHUNK_VALUES // max(sizes), 1), jacobian.T[:, None]
        return np.concatenate(
            [self._compute_wishart_df(directions[start : start + step]) for start in range(0, len(directions), step)]
        )

    def compute_joint_df(self, jacobian: Floats) -> float:
        if (restriction_count := jacobian.shape[1]) > min(self.max_df, len(jacobian)):
            return math.nan
        df = float(self._compute_wishart_df(np.linalg.qr(jacobian)[0].T[None])[0]) - restriction_count + 1
        return df if df > 0 else math.nan

    def compute_wald_scale(self, jacobian: Floats) -> float:
        """Return the factor that turns Hotelling's T^2 into a multiple of F."""
        df = self.compute_joint_df(jacobian)
        return df / (df + jacobian.shape[1] - 1)  # type: ignore[no-any-return]

    def _compute_wishart_df(self, directions: Floats) -> Floats:
        numerator = directions.shape[1] * (directions.shape[1] + 1)
        variances = np.max([leverages.compute_total_variance(directions) for leverages in self.dimensions], axis=0)
        return np.asarray(numerator / np.maximum(variances, numerator / self.max_df))


def _compute_wishart_terms(matrices: Floats) -> Floats:
    """Return tr(M M) + tr(M)^2 for each symmetric matrix M in the last two axes."""
    return np.asarray(np.einsum("...ij,...ij", matrices, matrices) + np.einsum("...ii", matrices) ** 2)


def _compute_gram_norms(matrices: Floats) -> Floats:
    """Return |A'A|^2 for each of the stacked `matrices` A, from the smaller of A'A and A A'."""
    wide = matrices if matrices.shape[1] < matrices.shape[2] else matrices.swapaxes(1, 2)
    grams = wide @ wide.swapaxes(1, 2)
    return np.asarray(np.einsum("nij,nij->n", grams, grams))
