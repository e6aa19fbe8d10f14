"""The linear predictor of any rows, and its derivative, as estimates with their Jacobians."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import scipy

from transreg.columns import Floats
from transreg.matrix.centring import CentredDesign, iter_chunks
from transreg.matrix.model_frame import WARNING_SUFFIX, ModelFrame
from transreg.matrix.product import DesignProduct
from transreg.models.covariance import NO_COVARIANCE, Covariance
from transreg.models.estimate import Estimate, concatenate_estimates
from transreg.models.gradient import DesignGradient, build_design_gradient
from transreg.models.power_term import PowerTerm

INESTIMABLE_MESSAGE = "the fit has aliased coefficients or unconnected levels, and cannot determine a prediction for"


class RowEstimator(ABC):
    """A function of a model's parameters for each row of a frame. It holds no data, so a pass may carry it."""

    @abstractmethod
    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        """Yield each chunk of rows with its estimates, which bounds the Jacobian's size. There is at least one."""

    @property
    def additive_part(self) -> RowEstimator:
        """The part that is a sum of the model's terms. Average it over rows, then call `apply_nonlinear_part`."""
        return self

    def apply_nonlinear_part(self, estimate: Estimate) -> Estimate:
        """Return the complete estimate, given an `estimate` of `additive_part`."""
        return estimate

    def evaluate_frame(self, frame: ModelFrame) -> Estimate:
        """Return the estimates for all rows of `frame`."""
        return concatenate_estimates([estimate for _, estimate in self.iter_chunks(frame)])

    def compute_weighted_sums(self, frame: ModelFrame, weights: scipy.sparse.csc_array) -> Estimate:
        """Return `weights @ estimates` for the rows of `frame`, with `weights` of shape (m, rows)."""
        return reduce(add, (estimate.combine_linearly(weights[:, rows]) for rows, estimate in self.iter_chunks(frame)))

    def evaluate_columns(self, frame: ModelFrame, to_columns: Callable[[Estimate], Any]) -> Floats:
        """Return `to_columns(estimate)` for the rows of `frame`, as an array of shape (columns, rows)."""
        return collect_chunk_columns(frame, self.iter_chunks(frame), to_columns)


def collect_chunk_columns(
    frame: ModelFrame, chunks: Iterator[tuple[slice, Estimate]], to_columns: Callable[[Estimate], Any]
) -> Floats:
    """Concatenate `to_columns(estimate)` over `chunks` along the rows, and record inestimable rows in `frame`."""
    parts, is_inestimable = [], np.zeros(frame.size, bool)
    for rows, estimate in chunks:
        parts.append(np.asarray(to_columns(estimate)))
        if len(estimate.aliasing):
            is_inestimable[rows] = estimate.is_undetermined
    if is_inestimable.any():
        frame.record_row_error(INESTIMABLE_MESSAGE, WARNING_SUFFIX, is_inestimable)
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


@dataclass(frozen=True, eq=False)
class LinearPredictor(RowEstimator):
    """The linear predictor. `product` evaluates W @ `matrix` for the centred design W, plus any breakpoint steps.

    Row 0 of the product is the fit without the offset and the response's centring constant. The next `aliased_count`
    rows are `Estimate.aliasing`, and the remainder are the Jacobian. An estimated `power` appends one Jacobian row.
    """

    basis: CentredDesign
    product: DesignProduct
    matrix: Floats
    aliased_count: int
    covariance: Covariance = NO_COVARIANCE
    power: PowerTerm | None = None
    is_complete: bool = True

    @property
    def additive_part(self) -> RowEstimator:
        return replace(self, is_complete=False)

    def apply_nonlinear_part(self, estimate: Estimate) -> Estimate:
        if self.power is None:
            return estimate
        last = estimate.jacobian[-1] - self.power.compute_response_derivative(estimate.value)
        return replace(estimate, jacobian=np.vstack([estimate.jacobian[:-1], last]))

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        return (
            (rows, self.apply_nonlinear_part(estimate) if self.is_complete else estimate)
            for rows, estimate in self._iter_additive_chunks(frame)
        )

    def _iter_additive_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        power = None if self.power is None else self.power.product(frame)[0]
        for rows, result in self.product.iter_chunks(frame):
            result[0] += self.basis.shift[-1] if frame.offset is None else self.basis.shift[-1] + frame.offset[rows]
            yield rows, self.to_estimate(result if power is None else np.vstack([result, power[rows]]))

    def to_estimate(self, result: Floats) -> Estimate:
        """Return the `Estimate` whose value, aliasing and Jacobian are the rows of `result`."""
        return Estimate(
            result[0], result[1 + self.aliased_count :], result[1 : 1 + self.aliased_count], self.covariance
        )

    def build_derivative(self, name: str, span: float = 1.0) -> RowEstimator:
        """Return the derivative in the data column `name`. Estimability is judged over a change of `span`."""
        return _DerivativeEstimator(self, build_design_gradient(self.basis, name), span)


@dataclass(frozen=True, eq=False)
class _DerivativeEstimator(RowEstimator):
    """The derivative of a linear predictor with respect to one data column."""

    linear: LinearPredictor
    gradient: DesignGradient
    span: float

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        linear, columns, power = self.linear, self.gradient.columns, self.linear.power
        chunks = list(iter_chunks(frame.size, len(columns) + linear.matrix.shape[1]))
        fit = (
            None
            if power is None
            else replace(linear, power=None).evaluate_columns(frame, lambda estimate: estimate.value)
        )
        for rows, (column_derivatives, offset) in zip(
            chunks, self.gradient.iter_chunks(frame, iter(chunks)), strict=True
        ):
            result = linear.matrix[columns].T @ column_derivatives
            result[0] += offset
            result[1 : 1 + linear.aliased_count] *= self.span
            if power is not None and fit is not None:
                result = np.vstack(
                    [
                        result,
                        power.coefficients[columns] @ column_derivatives
                        - power.compute_cross_derivative(fit[rows]) * result[0],
                    ]
                )
            yield rows, linear.to_estimate(result)
