"""The covariance of a model's parameters, in whitened coordinates where the ordinary covariance is sigma^2 I."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from transreg.columns import Floats, Mask
from transreg.errors import TransregError, format_count
from transreg.linalg.distributions import compute_t_critical_value
from transreg.linalg.r_factor import compute_column_norms

NEWEY_WEST = "Newey-West"  # a `Covariance.kind`

_MAX_BANDWIDTH_BIAS = 10.0  # a test with this much has no power, and more would overflow
_CANCELLATION_TOLERANCE = 1e-13  # a variance below this fraction of its summands is rounding error
_ZERO_VARIANCE_TOLERANCE = 1e-20  # and so is one below this fraction of the ordinary variance
_COSINE_TOLERANCE = 1e-7  # a row or cluster does not affect an estimate if their cosine is below this
_LEVEL_TOLERANCE = 1e-6  # absorbed levels cancel if their Jacobian is below this fraction of the total norm
_MIN_EIGENVALUE_RATIO = 1e-15  # a covariance with a smaller ratio of extreme eigenvalues is singular
_MAX_SAFE_NORM = 1e140  # sums of squares may overflow above this, and underflow below its reciprocal


class Meat(NamedTuple):
    """The middle matrix of a sandwich estimator, of shape (parameters, parameters).

    `unsigned_diagonal` is its diagonal with every subtracted term added, which bounds the rounding error. Each column
    of `leverage_one` is a direction that a single row or cluster determines, so the variance along it is unknown.
    `cluster_counts` has the number of clusters in each dimension.
    """

    matrix: Floats
    unsigned_diagonal: Floats
    leverage_one: Floats
    cluster_counts: tuple[int, ...] = ()


class DfApproximation(ABC):
    """Satterthwaite degrees of freedom that depend on what is estimated. It holds no data, so a pass may carry it.

    Each `jacobian` has shape (`Covariance.size`, estimates). Its columns are finite and have unit norm.
    """

    @abstractmethod
    def compute_column_df(self, jacobian: Floats) -> Floats:
        """Return the degrees of freedom of the t statistic of each column of `jacobian`."""

    @abstractmethod
    def compute_joint_df(self, jacobian: Floats) -> float:
        """Return the denominator df of the F test of the two or more linearly independent columns of `jacobian`."""

    def compute_wald_scale(self, jacobian: Floats) -> float:
        """Return the factor c for which c W / q has that F distribution, for a Wald statistic W of q columns."""
        return 1.0


@dataclass(frozen=True, eq=False)
class Covariance:
    """Var = J' meat J for a Jacobian J as in `Estimate`, or sigma^2 J'J if `meat` is None.

    Tests use `df`, unless `df_approximation` gives each estimate its own degrees of freedom.

    `kind` is a short name such as "iid" or "HC3", and `title` is the printed description. A user-supplied matrix stays
    in its own coordinates, `rotation @ J`. Rows of J beyond `size` belong to independent parameters, each scaled by its
    standard error. With absorbed factors, rows `uncovered_start` to `size` inclusive belong to levels whose covariance
    is not estimated.
    """

    size: int
    sigma: float
    df: float
    meat: Meat | None = None
    kind: str = "iid"
    title: str = ""
    cluster_names: tuple[str, ...] = ()
    rotation: Floats | None = None
    uncovered_start: int | None = None
    df_approximation: DfApproximation | None = None

    @property
    def is_ordinary(self) -> bool:
        return self.meat is None

    @property
    def notes(self) -> tuple[str, ...]:
        """The line that names the covariance under a table, unless it is the ordinary one."""
        if self.meat is None:
            return ()
        is_incomplete = self.kind == "CR2" and self.meat.leverage_one.size
        return (f"Standard errors: {self.title}{'; NaN where one cluster alone decides' if is_incomplete else ''}",)

    def compute_df(self, jacobian: Floats) -> float:
        """Return the denominator degrees of freedom for a joint test of the estimates in the columns of `jacobian`."""
        if self.kind == NEWEY_WEST and jacobian.shape[1] > 1:
            return _compute_fixed_bandwidth_df(self.df, jacobian.shape[1])
        if self.df_approximation is None:
            return self.df
        directions = self._to_directions(jacobian)[0]
        if directions.shape[1] > 1:
            return self.df_approximation.compute_joint_df(directions)
        return float(self.df_approximation.compute_column_df(directions)[0]) if directions.size else self.df

    def compute_column_df(self, jacobian: Floats) -> Floats | float:
        """Return the degrees of freedom of each column of `jacobian`, or one number if they cannot differ."""
        if self.df_approximation is None:
            return self.df
        directions, is_defined = self._to_directions(jacobian)
        df = np.full(len(is_defined), float(self.df))
        if is_defined.any():
            df[is_defined] = self.df_approximation.compute_column_df(directions)
        return df

    def compute_margin(
        self, level: float, std_error: Floats, df: Floats | float, residual_sd: Floats | float | None = None
    ) -> Floats:
        """Return the half-width of the t interval at `level`. A `residual_sd` makes it a prediction interval."""
        total_sd = std_error if residual_sd is None else np.hypot(std_error, residual_sd)
        if residual_sd is not None and np.ndim(df):  # Satterthwaite's formula for a sum of two variances
            share = np.square(std_error / np.where(total_sd > 0, total_sd, np.nan))
            df = 1 / np.fmax(share**2 / df + (1 - share) ** 2 / self.df, 1 / self.df)
        return np.asarray(compute_t_critical_value(level, df) * total_sd)

    def _to_directions(self, jacobian: Floats) -> tuple[Floats, Mask]:
        """Return the finite, nonzero columns of `jacobian` with unit norm, and the mask that selects them."""
        model_jacobian = jacobian[: self.size]
        norms = _compute_column_norms(model_jacobian)
        is_defined = np.isfinite(norms) & (norms > 0)
        return model_jacobian[:, is_defined] / norms[is_defined], is_defined

    def compute_std_errors(self, jacobian: Floats) -> Floats:
        """Return the standard error for each column of `jacobian`, or NaN where it cannot be estimated."""
        model_jacobian, independent_jacobian = self._split_jacobian(jacobian)
        norms = _compute_column_norms(model_jacobian)
        if self.meat is None:
            errors = self.sigma * norms
        else:
            directions = model_jacobian / np.where(norms > 0, norms, 1)
            variances = np.einsum("ij,ij->j", self.meat.matrix @ directions, directions)
            is_known = (variances >= self._compute_rounding_floor(directions)) & ~self._has_leverage_one(directions) | (
                norms == 0
            )
            errors = norms * np.sqrt(np.where(is_known, variances, np.nan))
        return np.hypot(errors, _compute_column_norms(independent_jacobian)) if len(independent_jacobian) else errors

    def compute_matrix(self, jacobian: Floats) -> Floats:
        """Return the (n, n) covariance of the estimates in the n columns of `jacobian`."""
        model_jacobian, independent_jacobian = self._split_jacobian(jacobian)
        if self.meat is None:
            model_jacobian = model_jacobian * self.sigma
        product = (
            model_jacobian.T @ model_jacobian
            if self.meat is None
            else model_jacobian.T @ self.meat.matrix @ model_jacobian
        )
        if len(independent_jacobian):
            product += independent_jacobian.T @ independent_jacobian
        return product if self.meat is None else (product + product.T) / 2  # type: ignore[no-any-return]

    def compute_wald_statistic(self, jacobian: Floats, distances: Floats) -> float:
        """Return d' Var(d)^-1 d for `distances` d with this `jacobian`, or NaN if Var(d) is unknown or singular.

        It is scaled so that its ratio to len(d) has the F distribution with `compute_df(jacobian)` denominator df.
        """
        statistic = self._compute_quadratic_form(jacobian, distances)
        return statistic if math.isnan(statistic) else statistic * self.compute_wald_scale(jacobian)

    def compute_wald_scale(self, jacobian: Floats) -> float:
        """Return the small-sample factor that multiplies the Wald statistic of the columns of `jacobian`."""
        if self.df_approximation is None or jacobian.shape[1] < 2:
            return 1.0
        return self.df_approximation.compute_wald_scale(self._to_directions(jacobian)[0])

    def _compute_quadratic_form(self, jacobian: Floats, distances: Floats) -> float:
        model_jacobian, independent_jacobian = self._split_jacobian(jacobian)
        if not (np.isfinite(jacobian).all() and np.isfinite(distances).all()):
            return math.nan
        if len(independent_jacobian):
            if not np.isfinite(self.compute_std_errors(jacobian)).all():
                return math.nan
            variance = self.compute_matrix(jacobian)
            return float(distances @ np.linalg.lstsq(variance, distances)[0]) if self.sigma else math.nan
        directions, r_factor = np.linalg.qr(model_jacobian)
        distances = np.linalg.solve(r_factor.T, distances)
        if self.meat is None:
            return float(distances @ distances) / self.sigma**2 if self.sigma else math.nan
        if self._has_leverage_one(directions).any():
            return math.nan
        variances, axes = np.linalg.eigh(directions.T @ self.meat.matrix @ directions)
        has_too_few_clusters = bool(self.meat.cluster_counts) and len(distances) >= min(self.meat.cluster_counts)
        if (
            has_too_few_clusters
            or (
                variances
                <= np.maximum(self._compute_rounding_floor(directions @ axes), _MIN_EIGENVALUE_RATIO * variances[-1])
            ).any()
        ):
            return math.nan
        return float(((distances @ axes) ** 2 / variances).sum())

    def explain_missing_test(self, count: float) -> str:
        """Return the reason that a Wald test of `count` restrictions is NaN."""
        if (
            self.meat is not None
            and self.meat.cluster_counts
            and count >= (cluster_count := min(self.meat.cluster_counts))
        ):
            return (
                f"{cluster_count} clusters can test at most {format_count(cluster_count - 1, 'restriction')} at once, "
                f"not {count}"
            )
        if self.df_approximation is not None and self.cluster_names:
            return "too few clusters determine what is tested"
        return "the covariance of what is tested is unknown or not positive definite"

    def can_cover(self, jacobian: Floats) -> bool:
        """Return whether the absorbed levels cancel in `jacobian`, apart from the contrasts that this covers."""
        if self.uncovered_start is None:
            return True
        uncovered = np.abs(jacobian[self.uncovered_start : self.size + 1])
        is_uncovered = uncovered > _LEVEL_TOLERANCE * _compute_column_norms(jacobian[: self.size])
        independent_errors = _compute_column_norms(jacobian[self.size + 1 :])  # which may be the only real part
        return not (is_uncovered & ~(self.sigma * uncovered < _LEVEL_TOLERANCE * independent_errors)).any()

    def _split_jacobian(self, jacobian: Floats) -> tuple[Floats, Floats]:
        """Return the rows of `jacobian` that the meat applies to, and those of independent parameters."""
        if not self.can_cover(jacobian):
            raise TransregError(
                "this standard error or interval needs the covariance of the absorbed levels, which is not estimated: "
                "ask for the estimate alone or for an average over the fitted rows, or write factor(g) before the bar."
            )
        model_jacobian = jacobian[: self.size]
        return model_jacobian if self.rotation is None else self.rotation @ model_jacobian, jacobian[self.size :]

    def _compute_rounding_floor(self, directions: Floats) -> Floats:
        """Return the variance below which each unit column of `directions` is rounding error."""
        assert self.meat is not None
        zero_variance = _ZERO_VARIANCE_TOLERANCE * self.sigma**2 if self.rotation is None else 0.0
        return np.asarray(
            _CANCELLATION_TOLERANCE * (np.sqrt(self.meat.unsigned_diagonal) @ np.abs(directions)) ** 2 + zero_variance
        )

    def _has_leverage_one(self, directions: Floats) -> Mask:
        assert self.meat is not None
        return np.asarray((np.abs(self.meat.leverage_one.T @ directions) > _COSINE_TOLERANCE).any(axis=0))


def _compute_fixed_bandwidth_df(df: float, restriction_count: int) -> float:
    """Return the denominator df of a joint test under Newey-West errors whose t tests have `df`.

    Sun (2014) approximates the statistic by k F(q, df), where k grows with the q restrictions. The result gives F the
    same 5% critical value, so the statistic itself stays that of R.
    """
    bias = min((restriction_count + 0.5) / df, _MAX_BANDWIDTH_BIAS)
    critical_value = (math.exp(bias) + 1 + bias) / 2 * special.fdtri(restriction_count, df, 0.95)
    return float(special.fdtridfd(restriction_count, 0.95, critical_value))


def _compute_column_norms(columns: Floats) -> Floats:
    """Return the norm of each column, by a plain sum of squares unless that overflows or underflows."""
    norms: Floats = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    if len(columns) and (is_extreme := (norms < 1 / _MAX_SAFE_NORM) | (norms > _MAX_SAFE_NORM)).any():
        norms[is_extreme] = compute_column_norms(columns[:, is_extreme])
    return norms


NO_COVARIANCE = Covariance(0, math.nan, math.nan)  # for estimates that were computed without a Jacobian
