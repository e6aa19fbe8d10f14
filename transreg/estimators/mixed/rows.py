"""The random effects of each row of a frame: their predicted values, and the variance that remains."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from transreg.columns import Floats
from transreg.matrix.centring import CentredDesign
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct
from transreg.solvers.variance_components.components import LevelRows, VarianceComponents


def list_known_levels(components: VarianceComponents, frame: ModelFrame, rows: slice) -> list[LevelRows]:
    """Return each factor's levels and columns for `rows` of `frame`. A new level has zero columns and code 0."""
    parts = []
    for index, (all_codes, values) in enumerate(frame.random):
        codes = all_codes[rows]
        columns = components.orthonormalise_columns(index, values, rows, len(codes))
        if codes.min(initial=0) < 0:
            codes, columns = codes.clip(0), columns * (codes >= 0)
        parts.append(LevelRows(index, codes, columns))
    return parts


class ConditionalProduct(DesignProduct):
    """A `DesignProduct` with the effects of each row's known levels.

    If `has_value`, they are added to the first output. If `has_jacobian`, the last outputs are the Jacobian in the
    fixed effects, and gain the effects' own Jacobian.
    """

    def __init__(
        self, basis: CentredDesign, matrix: Floats, components: VarianceComponents, has_value: bool, has_jacobian: bool
    ) -> None:
        super().__init__(basis, matrix)
        self.components, self._has_value, self._has_jacobian = components, has_value, has_jacobian

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Floats]]:
        for rows, result in super().iter_chunks(frame):
            for factor, codes, columns in list_known_levels(self.components, frame, rows):
                for effect, column in enumerate(columns):
                    if self._has_value:
                        result[0] += column * self.components.effects[factor][effect].take(codes)
                    if self._has_jacobian:
                        jacobian = self.components.effect_jacobians[factor][effect]
                        result[len(result) - len(jacobian) :] += column * jacobian.take(codes, axis=1)
            yield rows, result


def compute_latent_leverages(components: VarianceComponents, frame: ModelFrame, rows: slice) -> Floats:
    """Return the part of the unweighted leverage of `rows` that is due to the random effects."""
    return components.compute_conditional_variances(list_known_levels(components, frame, rows)).clip(0)


@dataclass(frozen=True, eq=False)
class LatentVariance:
    """The variance of each row's random effects: conditional for a known level if `is_conditional`, or else prior.

    A frame without the random factors takes a slope's variable from the fixed effects. If it is not among those, the
    variance is averaged over the fitted rows.
    """

    design: Design
    components: VarianceComponents
    dispersion: float
    is_conditional: bool

    def __call__(self, frame: ModelFrame) -> Floats:
        variances = np.zeros(frame.size)
        for index in range(len(self.components.factors)):
            prior = self._compute_prior_variances(index, frame)
            variances += prior * (frame.random[index].codes < 0) if self.is_conditional and frame.random else prior
        if self.is_conditional and frame.random:
            variances += compute_latent_leverages(self.components, frame, slice(None))
        return self.dispersion * variances.clip(0)

    def _compute_prior_variances(self, index: int, frame: ModelFrame) -> Floats | float:
        labels, covariance = self.design.terms.variable_labels, self.components.criterion.covariances[index]
        variables = self.components.factors[index].effect_variables
        if frame.random:
            values = frame.random[index].values
        elif all(
            v.label in labels and self.design.variables[labels.index(v.label)].levels == v.levels for v in variables
        ):
            values = tuple(frame.values[labels.index(variable.label)] for variable in variables)
        else:
            return compute_average_variance(self.components, index)
        columns = self.components.orthonormalise_columns(index, values, slice(None), frame.size)
        return np.einsum("an,an->n", covariance @ columns, columns)  # type: ignore[no-any-return]


def compute_average_variance(components: VarianceComponents, factor: int) -> float:
    """Return the weighted mean over the fitted rows of the variance that `factor` adds, relative to sigma^2."""
    return (
        float(components.criterion.covariances[factor].trace()) * components.system.row_count / components.sums.weight
    )
