"""Estimates with their standard errors, intervals and tests, by the delta method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from transreg.columns import Floats, Mask
from transreg.linalg.distributions import compute_t_p_value
from transreg.models.covariance import Covariance


@dataclass(frozen=True, eq=False)
class Estimate:
    """A first-order approximation to n functions of a model's parameters.

    `jacobian` is (J R^-1)', of shape (parameters, n): under the ordinary covariance each column has squared norm
    Var / sigma^2. `aliasing` has a row for each aliased coefficient, and a value is estimable if its column there lies
    in [-1, 1]. All three arrays are linear in the values, so a contrast of inestimable values may be estimable.
    """

    value: Floats
    jacobian: Floats
    aliasing: Floats
    covariance: Covariance

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Any) -> Estimate:
        """Return the estimates that `index` selects: a slice, a mask or integer indices."""
        return Estimate(self.value[index], self.jacobian[:, index], self.aliasing[:, index], self.covariance)

    def __add__(self, other: Estimate) -> Estimate:
        sums = self.value + other.value, self.jacobian + other.jacobian, self.aliasing + other.aliasing
        return Estimate(*sums, self.covariance)

    def __sub__(self, other: Estimate) -> Estimate:
        return self + other * -1.0

    def __mul__(self, factor: float | Floats) -> Estimate:
        return Estimate(self.value * factor, self.jacobian * factor, self.aliasing * factor, self.covariance)

    def combine_linearly(self, weights: Any) -> Estimate:
        """Return `weights @ self` for dense or sparse `weights` of shape (m, n)."""
        return Estimate(weights @ self.value, self.jacobian @ weights.T, self.aliasing @ weights.T, self.covariance)

    def add_constant(self, constant: float) -> Estimate:
        return replace(self, value=self.value + constant)

    def map_values(self, value: Floats, slope: Floats | float) -> Estimate:
        """Return f(self), given each `value` f and `slope` f'. Inestimable values become NaN."""
        value = np.where(self.is_undetermined, np.nan, value)
        return Estimate(value, self.jacobian * slope, np.zeros_like(self.aliasing), self.covariance)

    @cached_property
    def is_undetermined(self) -> Mask:
        return np.asarray((np.abs(self.aliasing) > 1).any(axis=0))

    @property
    def estimate(self) -> Floats:
        """The values, or NaN where they are not estimable."""
        return np.where(self.is_undetermined, np.nan, self.value) if len(self.aliasing) else self.value

    @cached_property
    def std_error(self) -> Floats:
        return np.where(np.isfinite(self.estimate), self.covariance.compute_std_errors(self.jacobian), np.nan)

    @cached_property
    def df(self) -> Floats | float:
        """The degrees of freedom of each t statistic: one number if they cannot differ, and infinite for the normal."""
        return self.covariance.compute_column_df(self.jacobian)

    @property
    def df_column(self) -> Floats:
        """`df` as an array of length n."""
        return np.full(len(self), self.df, float)

    @property
    def min_df(self) -> float:
        """The fewest degrees of freedom among the values with a standard error, for one conservative critical value."""
        return float(self.df_column[self.std_error > 0].min(initial=self.covariance.df))

    def compute_joint_df(self) -> float:
        """Return the denominator degrees of freedom of the F test of `compute_wald_statistic`."""
        return self.covariance.compute_df(self.jacobian)

    @property
    def statistic(self) -> Floats:
        return self.estimate / np.where(self.std_error > 0, self.std_error, np.nan)

    @property
    def p_value(self) -> Floats:
        return compute_t_p_value(self.statistic, self.df)  # type: ignore[no-any-return]

    def compute_interval(self, level: float) -> tuple[Floats, Floats]:
        """Return the lower and upper Wald confidence limits at `level`."""
        half_width = self.covariance.compute_margin(level, self.std_error, self.df)
        return self.estimate - half_width, self.estimate + half_width

    def to_columns(self, level: float) -> dict[str, Floats]:
        """Return the estimate, standard error and interval at `level`, under the standard column names."""
        low, high = self.compute_interval(level)
        return {"estimate": self.estimate, "std_error": self.std_error, "conf_low": low, "conf_high": high}

    def compute_vcov(self) -> Floats:
        """Return the (n, n) covariance matrix of the values."""
        return self.covariance.compute_matrix(np.where(np.isnan(self.std_error), np.nan, self.jacobian))

    def compute_wald_statistic(self, targets: Floats | float = 0.0) -> float:
        """Return the chi-squared statistic for H0: values = `targets`. The n values must be linearly independent."""
        return self.covariance.compute_wald_statistic(self.jacobian, self.estimate - targets)


def concatenate_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return `estimates`, which share a covariance, as one `Estimate`."""
    if len(estimates) == 1:
        return estimates[0]
    arrays = zip(*((estimate.value, estimate.jacobian, estimate.aliasing) for estimate in estimates), strict=True)
    value, jacobian, aliasing = (np.concatenate(parts, axis=-1) for parts in arrays)
    return replace(estimates[0], value=value, jacobian=jacobian, aliasing=aliasing)
