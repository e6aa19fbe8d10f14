"""A fitted variance structure, and what follows from it: GLS, the predicted effects and their variances."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from transreg.columns import Codes, Floats
from transreg.linalg.householder import create_r_factor
from transreg.linalg.r_factor import RFactor
from transreg.linalg.small_matrices import factorize_stack, multiply_stacks, transform_stack, transpose_stack
from transreg.matrix.centring import CentredDesign, iter_chunks
from transreg.matrix.design import RandomFactor
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.solvers.variance_components.criterion import Criterion
from transreg.solvers.variance_components.level_sums import LevelSums, check_identifiable, compute_level_sums
from transreg.solvers.variance_components.optimiser import VarianceEstimate, estimate_variances
from transreg.solvers.variance_components.system import MixedSystem, build_mixed_system

_SINGULAR_RATIO = 1e-12  # an eigenvalue below this fraction of a covariance matrix's largest is zero


class LevelRows(NamedTuple):
    """For some rows: their level `codes` in factor `factor`, and its orthonormalised `columns` of shape (k, rows)."""

    factor: int
    codes: Codes
    columns: Floats


@dataclass(frozen=True, eq=False)
class VarianceComponents:
    """The `estimate` that maximises the likelihood of `sums`. Every variance here is relative to sigma^2."""

    factors: tuple[RandomFactor, ...]
    sums: LevelSums
    estimate: VarianceEstimate
    reml: bool

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def criterion(self) -> Criterion:
        system = build_mixed_system(self.factors, self.sums)
        return Criterion(system, system.assemble_covariances(self.estimate.matrices), self.reml)

    @property
    def system(self) -> MixedSystem:
        return self.criterion.system

    @cached_property
    def r_factor(self) -> RFactor:
        """The R factor of V^-1/2 [X y], whose least-squares solution is the GLS estimate."""
        r = create_r_factor(self.sums.r_factor.width + 1)
        r[np.append(self.system.is_estimable, True)] = self.criterion.r @ self.system.fixed_root
        return replace(self.sums.r_factor, r=r, grouped=None)

    @cached_property
    def singular_blocks(self) -> list[int]:
        """The indices of the blocks whose covariance is singular: a variance is 0 or a correlation is -1 or 1."""
        spectra = map(np.linalg.eigvalsh, self.estimate.matrices)
        return [index for index, values in enumerate(spectra) if values[0] <= _SINGULAR_RATIO * values[-1]]

    @cached_property
    def effects(self) -> list[Floats]:
        """The conditional means of each factor's effects, of shape (k, levels)."""
        scale, criterion = self.r_factor.r[-1, -1], self.criterion
        pairs = zip(criterion.covariances, criterion.products, strict=True)
        return [(scale * covariance) @ products[:, -1] for covariance, products in pairs]

    @cached_property
    def effect_jacobians(self) -> list[Floats]:
        """The derivatives of `effects` in the whitened fixed effects, of shape (k, rank, levels)."""
        pairs = zip(self.criterion.covariances, self.criterion.products, strict=True)
        return [transform_stack(-covariance, products[:, :-1]) for covariance, products in pairs]

    def compute_penalty_fraction(self) -> float:
        """Return b' G^-1 b as a fraction of the penalised residual sum of squares."""
        pairs = zip(self.criterion.covariances, self.criterion.products, strict=True)
        return float(sum(np.vdot(covariance @ products[:, -1], products[:, -1]) for covariance, products in pairs))

    def orthonormalise_columns(self, factor: int, values: Sequence[Any], rows: slice, row_count: int) -> Floats:
        """Return the orthonormalised columns of `factor`, shape (k, `row_count`), for `rows` of its `values`."""
        columns = self.factors[factor].evaluate_columns(values, rows, row_count)
        return self.system.whiteners[factor] @ (columns - self.sums.factors[factor].shift[:, None])  # type: ignore[no-any-return]

    def compute_conditional_variances(self, parts: Sequence[LevelRows]) -> Floats:
        """Return the variance of each row's sum over `parts` of z'b, given the data and the fixed effects.

        With Y = Z_1' V_1^-1 Z_2 it is z_1' K z_1 + t' Lambda D^-1 Lambda' t, where K is the conditional covariance of a
        level of the largest factor if the other effects were known, and t = z_2 - Y' G_1 z_1.
        """
        remainder, variances = self.criterion.remainder, np.zeros(len(parts[0].codes))
        for part in parts:
            if part.factor == self.system.largest:
                scaled = np.einsum("abn,bn->an", self._level_roots.take(part.codes, axis=-1), part.columns)
                variances += np.einsum("an,an->n", scaled, scaled)
        if remainder is not None:
            is_dense = isinstance(remainder.gram, np.ndarray)
            for rows in iter_chunks(len(variances), len(remainder.solved) if is_dense else 1):
                first, *others = (term for part in parts for term in self._list_remainder_terms(part, rows))
                variances[rows] += remainder.factor.compute_quadratic_forms(sum(others, first) @ remainder.root.T)
        return variances

    def _list_remainder_terms(self, part: LevelRows, rows: slice) -> list[Any]:
        """Return the sparse terms, each of shape (rows, q), that `part` contributes to t."""
        remainder, codes, columns = self.criterion.remainder, part.codes[rows], part.columns[:, rows]
        assert remainder is not None

        def build_selector(values: Floats, indices: Codes, width: int) -> Any:
            return scipy.sparse.csr_array((values, indices, np.arange(len(codes) + 1)), (len(codes), width))

        if part.factor != self.system.largest:
            pairs = zip(columns, remainder.slices[part.factor], strict=True)
            return [build_selector(column, codes + span.start, len(remainder.solved)) for column, span in pairs]
        weights = -self.criterion.covariances[part.factor] @ columns
        return [
            build_selector(weight, codes, coupling.shape[0]) @ coupling
            for weight, coupling in zip(weights, self._sparse_couplings, strict=True)
        ]

    @cached_property
    def _sparse_couplings(self) -> list[Any]:
        return [scipy.sparse.csr_array(coupling) for coupling in self.criterion.level_couplings]

    @cached_property
    def _level_roots(self) -> Floats:
        """The matrices B with B'B = K = Lambda (I + Lambda' Z_1j' Z_1j Lambda)^-1 Lambda', of shape (k, k, levels)."""
        eigenvalues, vectors = np.linalg.eigh(self.criterion.covariances[self.system.largest])
        root = vectors * np.sqrt(eigenvalues.clip(0))
        scaled = root.T @ self.system.roots
        inverse = factorize_stack(multiply_stacks(transpose_stack(scaled), scaled) + np.eye(len(root))[..., None])[1]
        return root @ inverse  # type: ignore[no-any-return]

    def compute_block_covariance(self, index: int) -> Floats:
        """Return the covariance of the effects of block `index`, for the formula's own columns."""
        to_raw = self.system.blocks[index].to_raw
        return to_raw @ self.estimate.matrices[index] @ to_raw.T  # type: ignore[no-any-return]

    def compute_block_effects(self, index: int) -> Floats:
        """Return the conditional means, shape (k, levels), of the effects of the own columns of block `index`."""
        block = self.system.blocks[index]
        weights = block.to_raw @ self.estimate.matrices[index] @ block.loadings.T
        return self.r_factor.r[-1, -1] * weights @ self.criterion.products[block.factor][:, -1]  # type: ignore[no-any-return]

    def compute_block_variances(self, index: int) -> Floats:
        """Return the conditional variances of `compute_block_effects`, by regressing them on the factor's effects."""
        block = self.system.blocks[index]
        covariances = block.to_raw @ self.estimate.matrices[index] @ block.loadings.T
        slopes = covariances @ np.linalg.pinv(self.criterion.covariances[block.factor], _SINGULAR_RATIO, hermitian=True)
        unexplained = self.compute_block_covariance(index).diagonal() - np.einsum("ab,ab->a", slopes, covariances)
        codes = np.arange(self.system.level_counts[block.factor])
        parts = (LevelRows(block.factor, codes, np.tile(slope[:, None], len(codes))) for slope in slopes)
        return np.array([self.compute_conditional_variances([part]) for part in parts]) + unexplained.clip(0)[:, None]  # type: ignore[no-any-return]

    def compute_variance_sensitivities(self) -> Floats:
        """Return, for each independent error in the estimate, the change in the fixed effects' whitened covariance.

        The shape is (parameters, rank, rank). It includes the change in the profiled sigma^2.
        """
        rank = self.system.rank
        changes = np.zeros((len(self.estimate.errors[0]), rank + 1, rank + 1))
        for errors, products in zip(self.estimate.errors, self.criterion.products, strict=True):
            flat = products.reshape(-1, products.shape[-1])
            changes += np.einsum("pab,acbd->pcd", errors, (flat @ flat.T).reshape(2 * products.shape[:2]))
        return changes[:, :-1, :-1] - changes[:, -1:, -1:] * np.eye(rank)


def fit_variance_components(
    factors: tuple[RandomFactor, ...], sums: LevelSums, reml: bool, start: list[Floats] | None = None
) -> VarianceComponents:
    """Return the maximum-likelihood or REML fit to `sums`, optionally from the block matrices `start`."""
    estimate, criterion = estimate_variances(build_mixed_system(factors, sums), reml, start)
    components = VarianceComponents(factors, sums, estimate, reml)
    vars(components)["criterion"] = criterion  # fills the cached property
    return components


def build_mixed_deviance_function(
    rows: FittingData, basis: CentredDesign, responses: Callable[[ModelFrame], Floats], response_count: int
) -> Callable[[Floats], Floats]:
    """Return a function that fits linear combinations of `responses` by maximum likelihood, after one pass.

    It maps weights of shape (`response_count`, n) to n deviances. Each fit starts from the previous one's estimate.
    """
    sums, factors, _ = compute_level_sums(rows, basis, responses, response_count)
    check_identifiable(factors, sums)
    start: list[Floats] | None = None

    def compute_deviances(weights: Floats) -> Floats:
        nonlocal start
        deviances = []
        for combination in weights.T:
            fit = fit_variance_components(factors, sums.combine_responses(combination), reml=False, start=start)
            deviances.append(fit.criterion.compute_deviance())
            start = fit.estimate.matrices
        return np.array(deviances)

    return compute_deviances
