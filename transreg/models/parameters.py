"""Parameters that a linear model may estimate besides its coefficients: a response power and breakpoints.

Inference is conditional on the power, as is conventional, so only information criteria count it. A breakpoint is a
parameter of the mean, whose derivative is a multiple of a step function. Standard errors are those of the design
augmented by the steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from transreg.columns import Floats
from transreg.linalg.r_factor import LeastSquaresSolution
from transreg.linalg.rank import back_substitute
from transreg.matrix.centring import CentredDesign
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct

BREAKPOINT_CONFIDENCE_LEVEL = 0.95


class ResponsePower(NamedTuple):
    """The estimated power of a Box-Cox or Yeo-Johnson transformation of the response."""

    family: str  # "boxcox" or "yeojohnson"
    estimate: float


class Breakpoint(NamedTuple):
    """An estimated breakpoint. `variable` and `hinge` are term labels, and its step is 1 above `threshold`.

    `root` is its column of the inverse R factor of the centred columns followed by all the steps. `profile` has the
    limits of its profile-likelihood interval, or is empty if they were not computed.
    """

    variable: str
    hinge: str
    estimate: float
    threshold: float
    root: tuple[float, ...]
    profile: tuple[float, ...] = ()


class StepEvaluator:
    """Evaluates the step function of each breakpoint for a frame, as an array of shape (breakpoints, rows)."""

    def __init__(self, design: Design, breakpoints: Sequence[Breakpoint]) -> None:
        self._thresholds = [
            (design.terms.variable_labels.index(breakpoint.variable), breakpoint.threshold)
            for breakpoint in breakpoints
        ]

    def __call__(self, frame: ModelFrame, rows: slice = slice(None)) -> Floats:
        return np.array([frame.values[index][rows] > threshold for index, threshold in self._thresholds], float)


class SteppedProduct(DesignProduct):
    """A design product whose last columns belong to breakpoints, and so include their step functions."""

    def __init__(self, basis: CentredDesign, matrix: Floats, breakpoints: Sequence[Breakpoint]) -> None:
        super().__init__(basis, matrix)
        self._steps, self._root = StepEvaluator(basis.design, breakpoints), get_step_root(breakpoints)

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Floats]]:
        for rows, result in super().iter_chunks(frame):
            result[-len(self._root) :] += self._root.T @ self._steps(frame, rows)
            yield rows, result

    def compute_weighted_sums(self, frame: ModelFrame, weights: scipy.sparse.csc_array) -> Floats:
        result = super().compute_weighted_sums(frame, weights)
        result[-len(self._root) :] += self._root.T @ (weights @ self._steps(frame).T).T
        return result


def get_step_root(breakpoints: Sequence[Breakpoint]) -> Floats:
    """Return the square matrix L for which sigma^2 L L' is the covariance of the steps' coefficients."""
    return np.array([breakpoint.root[-len(breakpoints) :] for breakpoint in breakpoints]).T


def append_breakpoint_columns(
    solution: LeastSquaresSolution, breakpoints: Sequence[Breakpoint]
) -> LeastSquaresSolution:
    """Return `solution` with one more column in each covariance root for each of `breakpoints`."""
    centred_root = np.array([breakpoint.root[: -len(breakpoints)] for breakpoint in breakpoints]).T
    uncentred_root = solution.root @ back_substitute(
        solution.working_root[solution.is_estimable], centred_root[solution.is_estimable]
    )
    return replace(
        solution,
        root=np.hstack([solution.root, uncentred_root]),
        working_root=np.hstack([solution.working_root, centred_root]),
    )
