"""The extra columns of a calibration that was saved in format version 2. They are evaluated, and never learned."""

from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.matrix.centring import CentredDesign
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import build_parameter_product

_LINEAR_TAIL_SD = 3  # standard deviations, beyond which a product grows only linearly


class SecondOrderTerms(NamedTuple):
    """Each of `terms` multiplies two indices: the fit minus any offset, a linear spread, or the design's `variables`.

    `standardiser` maps a constant and the indices to mean 0 and variance 1.
    """

    spread_coefficients: Floats
    variables: tuple[int, ...]
    standardiser: Floats
    terms: tuple[tuple[int, int], ...]

    def matches_design(self, design: Design) -> bool:
        size = 2 + len(self.variables)
        numeric = {k for k, v in enumerate(design.variables) if not v.is_factor and v.count_columns(False) == 1}
        return (
            (self.spread_coefficients.shape, self.standardiser.shape) == ((design.parameter_count, 1), (size, size + 1))
            and {*self.variables} <= numeric
            and all(0 <= k < size for term in self.terms for k in term)
        )

    def compute_columns(self, basis: CentredDesign, frame: ModelFrame, fit: Floats) -> Floats:
        """Return the columns, of shape (terms, rows), given the model's `basis` and its `fit` for `frame`."""
        net_fit = fit if frame.offset is None else fit - frame.offset
        spread = build_parameter_product(basis, self.spread_coefficients)(frame)
        indices = np.vstack([np.ones(frame.size), net_fit, spread, *(frame.values[k] for k in self.variables)])
        z = self.standardiser @ indices
        return np.array([z[i] * z[j] / np.sqrt(_LINEAR_TAIL_SD**2 + z[i] ** 2 + z[j] ** 2) for i, j in self.terms])
