"""The covariance of a calibrated mean that also depends on the model's own coefficients, under robust errors."""

from dataclasses import dataclass, fields, replace

import numpy as np

from transreg.columns import Floats
from transreg.linalg.r_factor import compute_column_norms
from transreg.models.covariance import Covariance

_MIN_ERROR_RATIO = 1e-8  # a part with less of the total error is rounding error, and has no direction


@dataclass(frozen=True, eq=False, kw_only=True)
class SummedCovariance(Covariance):
    """The calibration's covariance plus an independent `secondary` one, which covers the next rows of a Jacobian.

    Those rows are in ordinary standard errors. The degrees of freedom of the sum are Satterthwaite's.
    """

    secondary: Covariance

    def compute_std_errors(self, jacobian: Floats) -> Floats:
        other_errors = self.secondary.compute_std_errors(self._to_secondary(jacobian))
        return np.asarray(np.hypot(super().compute_std_errors(jacobian), other_errors))

    def compute_matrix(self, jacobian: Floats) -> Floats:
        return super().compute_matrix(jacobian) + self.secondary.compute_matrix(self._to_secondary(jacobian))

    def compute_df(self, jacobian: Floats) -> float:
        return min(super().compute_df(jacobian), self.secondary.compute_df(self._to_secondary(jacobian)))

    def compute_column_df(self, jacobian: Floats) -> Floats | float:
        """The parts are weighted by their ordinary variances, since a robust one with few df is often far too small."""
        own_df = super().compute_column_df(jacobian)
        other_df = self.secondary.compute_column_df(self._to_secondary(jacobian))
        if self.df_approximation is None and self.secondary.df_approximation is None:
            return float(np.minimum(own_df, other_df))
        share = np.square(self._compute_error_ratios(jacobian))
        df: Floats = 1 / ((1 - share) ** 2 / own_df + share**2 / other_df)
        return np.fmin(df, self.df)

    @property
    def _secondary_rows(self) -> slice:
        start = self.size + (self.uncovered_start is not None)  # after the marker of any absorbed levels
        return slice(start, start + self.secondary.size)

    def _compute_error_ratios(self, jacobian: Floats) -> Floats:
        """Return the secondary part's ordinary standard error as a fraction of that of both parts."""
        other_errors = compute_column_norms(jacobian[self._secondary_rows])
        totals: Floats = np.hypot(self.sigma * compute_column_norms(jacobian[: self.size]), other_errors)
        return other_errors / np.where(totals > 0, totals, 1)

    def _to_secondary(self, jacobian: Floats) -> Floats:
        """Return the secondary rows of `jacobian` in the coordinates of `secondary`."""
        is_significant = self._compute_error_ratios(jacobian) > _MIN_ERROR_RATIO
        return jacobian[self._secondary_rows] * (is_significant / self.secondary.sigma)

    def _split_jacobian(self, jacobian: Floats) -> tuple[Floats, Floats]:
        """The secondary rows are zero among the independent ones, so that they are not counted twice."""
        model_jacobian, remainder = super()._split_jacobian(jacobian)[0], jacobian.copy()
        remainder[self._secondary_rows] = 0
        return model_jacobian, remainder[self.size :]


def add_covariance(covariance: Covariance, secondary: Covariance | None) -> Covariance:
    """Return the sum of `covariance` and `secondary`. Ordinary errors need none, since they already have unit rows."""
    if secondary is None or secondary.is_ordinary or not secondary.sigma > 0:
        return covariance
    values = {field.name: getattr(covariance, field.name) for field in fields(covariance)}
    return SummedCovariance(**values, secondary=replace(secondary, uncovered_start=None))
