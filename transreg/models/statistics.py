"""Scalar statistics of a fit, and the parameters that it estimates besides its coefficients."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class FitStatistics:
    """The statistics that a fit gives without another pass over the rows."""

    effective_df: float
    """The degrees of freedom of the mean: estimable coefficients, breakpoints and absorbed levels."""

    residual_df: float
    reference_df: float
    """The degrees of freedom of ordinary t tests. They are infinite if the dispersion is known."""

    parameter_count: float
    """The number of parameters that information criteria charge for, including any dispersion."""

    dispersion: float
    deviance: float
    pearson_statistic: float
    """The sum of squared Pearson residuals at a dispersion of 1."""

    likelihood_method: Literal["ML", "REML"] = "ML"

    @property
    def sigma(self) -> float:
        return math.sqrt(self.dispersion)


class AuxiliaryParameter(NamedTuple):
    """An estimated parameter that is not a coefficient, such as "lambda", "theta" or "breakpoint".

    Term tests hold it at `estimate` in every submodel, and print `fixed_value_note` to say so.
    """

    name: str
    estimate: float
    fixed_value_note: str
