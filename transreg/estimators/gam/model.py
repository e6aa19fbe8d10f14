"""The generalised additive model: a linear or generalised linear model whose R factor includes a penalty.

With the penalty's root appended as rows, the least-squares solution is the penalised one and its ordinary covariance is
the Bayesian one, V = (X'WX + S)^-1 phi. Predictions, leverages and scores then need no code of their own.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from transreg.columns import Codes, Floats
from transreg.estimators.gam.basis_check import check_basis_size
from transreg.estimators.gam.curves import (
    Curve,
    CurveTest,
    build_penalties,
    list_curves,
    run_truncated_wald_test,
    run_variance_component_test,
)
from transreg.estimators.glm.model import GeneralisedModel, NullDeviance
from transreg.estimators.linear.model import LinearModel
from transreg.linalg.cholesky import compute_cross_products
from transreg.linalg.distributions import compute_f_p_value
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import LeastSquaresSolution, RFactor
from transreg.linalg.rank import invert_triangular
from transreg.matrix.centring import build_uncentred_design
from transreg.matrix.design import Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.fit_statistics import divide_or_nan
from transreg.models.model import FittedModel
from transreg.models.model_check import ModelCheck
from transreg.models.r_factor_model import RFactorModel
from transreg.models.statistics import FitStatistics
from transreg.printing import DocumentBlock, Lines
from transreg.printing.gam import build_gam_heading, build_smooth_test_blocks, format_edf_lines, format_gam_footer
from transreg.printing.significance import build_coefficient_blocks
from transreg.solvers.glm.irls import fit_irls
from transreg.solvers.penalised.reml import Smoothness
from transreg.transforms.smooths import Smooth

_MIN_CURVATURE = 1e-6  # of the REML criterion; a flatter direction adds nothing to the degrees of freedom
_PRIOR_CURVATURE = 0.1  # bounds the variance of a log smoothing parameter that tends to infinity


class ExplainedVariance(NamedTuple):
    """The remembered adjusted R-squared on the scale of the response."""

    value: float


def sum_residual_products(frame: ModelFrame, residuals: Floats, shift: float = 0.0) -> Floats:
    """Return the cross-products of 1, r, r (y - `shift`) and r `residuals`, where r is the root of the weight."""
    assert frame.response is not None
    roots = np.ones(frame.size) if frame.weights is None else np.sqrt(frame.weights)
    columns = np.array([roots > 0, roots, roots * (frame.response - shift), roots * np.where(roots > 0, residuals, 0)])
    return compute_cross_products(columns)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AdditiveModel(RFactorModel):
    """What both kinds of gam share. `r_factor` is `design_r_factor` with the penalty that `smoothness` gives."""

    design_r_factor: RFactor
    smoothness: Smoothness

    function_name = "gam"

    def explain_missing_capability(self, capability: Capability) -> str | None:
        match capability:
            case (
                Capability.SUMS_OF_SQUARES
                | Capability.DEVIANCE_REFITS
                | Capability.BREAKPOINT_SEARCH
                | Capability.SERIAL_CORRELATION_TEST
                | Capability.UNPENALISED_FIT
            ):
                return "a gam, whose fit is penalised"
        return super().explain_missing_capability(capability)

    @cached_property
    def curves(self) -> tuple[Curve, ...]:
        return list_curves(self.design)

    @cached_property
    def _scaled_penalties(self) -> Floats:
        return np.asarray(np.exp(self.smoothness.log_parameters)[:, None] * build_penalties(self.design))

    @cached_property
    def penalty(self) -> Floats:
        return np.asarray(self._scaled_penalties.sum(axis=0))

    @property
    def parametric_columns(self) -> slice:
        return slice(0, self.curves[0].columns.start if self.curves else self.design.width)

    def _solve_r_factor(self) -> LeastSquaresSolution:
        """Return the penalised solution, with a residual sum of squares that excludes the penalty."""
        solution = super()._solve_r_factor()
        residuals = self.design_r_factor.r @ np.append(solution.working, -1)
        return replace(solution, rss=0.0 if solution.is_perfect else float(residuals @ residuals))

    @cached_property
    def _inverse_information(self) -> Floats:
        """(X'WX + S)^-1 for the working columns. Only its rows for the intercept and raw powers differ for X."""
        return self.solution.working_root @ self.solution.working_root.T  # type: ignore[no-any-return]

    @cached_property
    def column_edf(self) -> Floats:
        """Each column's effective degrees of freedom: the diagonal of F = (X'WX + S)^-1 X'WX."""
        return np.asarray(self.is_estimable - self._inverse_information.diagonal() * self.penalty)

    @cached_property
    def column_reference_df(self) -> Floats:
        """The diagonal of 2F - F^2, which allows for smoothing bias."""
        return np.asarray(self.is_estimable - self.penalty * (self._inverse_information**2 @ self.penalty))

    def _count_corrected_df(self, dispersion: float) -> float:
        """Return tr(F) plus the correction for estimated smoothing parameters of Wood, Pya and Saefken (2016)."""
        edf, root = float(self.column_edf.sum()), self.solution.working_root
        if not (self.curves and dispersion > 0):
            return edf
        curvatures, axes = np.linalg.eigh(self.smoothness.hessian / 2)
        is_curved = curvatures > _MIN_CURVATURE
        directions = axes[:, is_curved].T @ self._scaled_penalties
        orthonormal, correction = self.design_r_factor.r[:, :-1] @ root, 0.0
        for direction, curvature in zip(directions, curvatures[is_curved], strict=True):
            change = root.T * direction @ root
            mean_change = orthonormal @ ((direction * self.solution.working) @ root)
            root_change = orthonormal @ (np.triu(change, 1) + np.diag(change.diagonal() / 2))
            correction += mean_change @ mean_change / (dispersion * curvature)
            correction += np.sum(root_change**2) / (curvature + _PRIOR_CURVATURE)
        return min(edf + correction, float(self.column_reference_df.sum()))

    def _build_statistics(self, deviance: float, dispersion_divisor: float | None, other_count: int) -> FitStatistics:
        """`dispersion_divisor` divides Pearson's estimate, and is None if the dispersion is 1."""
        edf, pearson = float(self.column_edf.sum()), self.solution.rss
        residual_df = self.counts.positive - edf
        dispersion = 1.0 if dispersion_divisor is None else divide_or_nan(pearson, residual_df * dispersion_divisor)
        return FitStatistics(
            effective_df=edf,
            residual_df=residual_df,
            reference_df=math.inf if dispersion_divisor is None else residual_df,
            parameter_count=self._count_corrected_df(dispersion) + other_count,
            dispersion=dispersion,
            deviance=deviance,
            pearson_statistic=pearson,
        )

    @property
    def comparison_df(self) -> float:
        """The residual degrees of freedom in a comparison of models, less smoothing bias and selection."""
        statistics = self.statistics
        correction = self._count_corrected_df(statistics.dispersion) - statistics.effective_df
        return self.counts.positive - float(self.column_reference_df.sum()) - correction

    def run_specific_checks(self) -> tuple[ModelCheck, ...]:
        terms = groupby(self.curves, lambda curve: curve.variable)
        return tuple(check_basis_size(self, list(curves), self.column_edf) for _, curves in terms)

    def get_default_interval_method(self, covariance: Covariance) -> str:
        return "wald"

    def compute_confidence_intervals(
        self, estimate: Estimate, columns: Sequence[int], level: float, method: str | None = None
    ) -> Floats:
        if method == "profile":
            self.require_capability(Capability.UNPENALISED_FIT, 'method="profile"', "Omit method.")
        return FittedModel.compute_confidence_intervals(self, estimate, columns, level, method)

    def describe_method(self, response_name: str) -> str:
        family, link = self.response_model.family.name, self.response_model.link.name
        return f"Generalised additive model of {response_name}: {family} family, {link} link, smoothness by REML"

    # Tests of the smooths

    def run_joint_test(self, columns: Codes, covariance: Covariance) -> CurveTest:
        """Return the test that the coefficients of `columns`, which are whole curves or terms, are zero."""
        estimable = columns[self.is_estimable[columns]]
        if not len(estimable):
            return CurveTest(0, math.nan, math.nan)
        estimate = self.estimate_coefficients(covariance)[estimable]
        if not self.penalty[columns].any():
            df = covariance.compute_df(estimate.jacobian)
            statistic, count = estimate.compute_wald_statistic(), len(estimable)
            return CurveTest(count, statistic, float(compute_f_p_value(statistic / count, count, df)), df)
        r, orientation = compute_r_factor(self.design_r_factor.raw[:, estimable]), np.zeros(len(estimable))
        for curve in self.curves:
            if not np.array_equal(columns, np.arange(self.design.width)[curve.columns]):
                continue
            if curve.is_fully_penalised:
                return self._run_variance_component_test(curve, estimable, covariance)
            if curve.smooth.leading_column is not None:
                orientation = r @ curve.smooth.leading_column[self.is_estimable[columns]]
        values = estimate.combine_linearly(r)
        rank = float(self.column_reference_df[estimable].sum())
        leading_axes = np.linalg.svd(values.jacobian, full_matrices=False)[0][:, : max(round(rank), 1)]
        matrix = covariance.compute_matrix(values.jacobian)
        return run_truncated_wald_test(values.value, matrix, rank, covariance.compute_df(leading_axes), orientation)

    def _run_variance_component_test(self, curve: Curve, columns: Codes, covariance: Covariance) -> CurveTest:
        """Under the null hypothesis the other fully penalised curves are random, and the remaining terms are fixed."""
        fixed_penalty, inverse = self.penalty.copy(), self._inverse_information[columns]
        for other in self.curves:
            if other.is_fully_penalised and other is not curve:
                fixed_penalty[other.columns] = 0
        jacobian, dispersion = self.solution.working_root[columns].T, self.statistics.dispersion or math.nan
        null_covariance = covariance.compute_matrix(jacobian) - dispersion * (inverse * fixed_penalty) @ inverse.T
        root = invert_triangular(compute_r_factor(jacobian))
        return run_variance_component_test(
            self.solution.working[columns],
            root @ root.T / dispersion,
            null_covariance,
            covariance.compute_df(jacobian),
        )

    def tabulate_smooths(self, covariance: Covariance) -> pd.DataFrame:
        """Return a row for each curve. The statistic is F if the dispersion is estimated, and otherwise chi-squared."""
        columns = np.arange(self.design.width)
        tests = np.array([self.run_joint_test(columns[curve.columns], covariance)[:3] for curve in self.curves])
        tests = tests.reshape(-1, 3)
        if self._has_f_tests(covariance):
            tests[:, 1] /= np.where(tests[:, 0] > 0, tests[:, 0], np.nan)
        values = np.column_stack([[self.column_edf[curve.columns].sum() for curve in self.curves], tests])
        return pd.DataFrame(values, [curve.label for curve in self.curves], ["edf", "ref_df", "statistic", "p_value"])

    @staticmethod
    def _has_f_tests(covariance: Covariance) -> bool:
        return math.isfinite(covariance.df)

    # The summary

    @property
    def adj_r_squared(self) -> float:
        """One less the ratio of the unbiased estimates of the residual and total variances of the response."""
        return self.get_or_compute_summary(ExplainedVariance, self._compute_explained_variance).value

    def _compute_explained_variance(self) -> ExplainedVariance:
        compute_residuals, shift = self.build_residual_evaluator("response"), self.basis.shift[-1]
        return self.explain_variance(
            self.get_fitting_data().reduce(
                lambda frame: sum_residual_products(frame, compute_residuals(frame), shift), operator.add
            )
        )

    def explain_variance(self, sums: Floats) -> ExplainedVariance:
        """Return the adjusted R-squared from the `sum_residual_products` of all rows."""
        products, shift = sums.reshape(4, 4), self.basis.shift[-1]
        mean = products[1, 2] / products[1, 1] if self.design.terms.intercept else -shift
        centred = products[1:, 1:] - np.outer(products[0, 1:], products[0, 1:]) / products[0, 0]
        total = centred[1, 1] - 2 * mean * centred[0, 1] + mean**2 * centred[0, 0]
        return self._adjust_r_squared(centred[2, 2], total)

    def _adjust_r_squared(self, residual_squares: float, total_squares: float) -> ExplainedVariance:
        ratio = divide_or_nan(float(residual_squares), float(total_squares))
        return ExplainedVariance(1 - ratio * divide_or_nan(self.counts.positive - 1, self.statistics.residual_df))

    @property
    def null_deviance(self) -> float:
        """The deviance with only the intercept and the offset."""
        return float(np.sum(self.design_r_factor.r[int(self.design.terms.intercept) :, -1] ** 2))

    @property
    def deviance_explained(self) -> float:
        return 1 - divide_or_nan(self.statistics.deviance, self.null_deviance)

    def compute_fit_measures(self, covariance: Covariance) -> dict[str, float]:
        return {
            "adj_r_squared": self.adj_r_squared,
            "deviance_explained": self.deviance_explained,
            "df": self.statistics.effective_df,
        }

    def get_summary_attributes(self, covariance: Covariance) -> Mapping[str, Callable[[], Any]]:
        return {
            "smooths": lambda: self.tabulate_smooths(covariance),
            "adj_r_squared": lambda: self.adj_r_squared,
            "deviance_explained": lambda: self.deviance_explained,
            "sigma": lambda: self.statistics.sigma,
            "dispersion": lambda: self.statistics.dispersion,
            "deviance": lambda: self.statistics.deviance,
            "reml": lambda: self.smoothness.score,
        }

    def format_summary(self, tests: Floats, headers: Sequence[str], covariance: Covariance) -> Sequence[DocumentBlock]:
        blocks: list[DocumentBlock] = [self._build_heading()]
        if names := self.design.names[self.parametric_columns]:
            blocks += [Lines(("", "Parametric coefficients:"))]
            blocks += build_coefficient_blocks(names, tests[:, self.parametric_columns].T, headers)
        smooths = self.tabulate_smooths(covariance)
        blocks += build_smooth_test_blocks(
            list(smooths.index), smooths, "F" if self._has_f_tests(covariance) else "Chi.sq"
        )
        footer = format_gam_footer(
            self.adj_r_squared,
            self.deviance_explained,
            self.smoothness.score,
            self.statistics.dispersion,
            self.counts.positive,
            self._rank_text,
        )
        return [*blocks, Lines((*footer, *covariance.notes, *self.notes, *self.search_notes))]

    def build_blocks(self) -> Sequence[DocumentBlock]:
        edf = [float(self.column_edf[curve.columns].sum()) for curve in self.curves]
        lines = format_edf_lines(edf, self.statistics.effective_df, self.smoothness.score, self._rank_text)
        return self._build_heading(), Lines((*lines, *self.notes))

    def _build_heading(self) -> Lines:
        response = self.response_model
        heading = build_gam_heading(response.family.title, response.link.name, self.formula)
        if response.success_level is None or self.design.response is None:
            return heading
        return Lines((*heading.lines, f'Success: {self.design.response.label} = "{response.success_level}"'))

    @property
    def _rank_text(self) -> str:
        return "" if self.is_estimable.all() else f"{self.solution.rank}/{self.design.width}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianAdditiveModel(AdditiveModel, LinearModel):
    """A gam with additive normal errors. As in a linear model, its left side may be transformed."""

    @cached_property
    def statistics(self) -> FitStatistics:
        return self._build_statistics(self.solution.rss, 1.0, 1 + int(self.power is not None))

    def _compute_explained_variance(self) -> ExplainedVariance:
        if self.design.weights or self.design.offsets or not self.design.terms.intercept:
            return super()._compute_explained_variance()
        return self._adjust_r_squared(self.solution.rss, self.null_deviance)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GeneralisedAdditiveModel(AdditiveModel, GeneralisedModel):
    """A gam with a family and link. `dispersion_divisor` turns Pearson's estimate into that of Fletcher (2012)."""

    dispersion_divisor: float = 1.0

    @cached_property
    def statistics(self) -> FitStatistics:
        is_estimated = self.family.has_estimated_dispersion
        divisor = self.dispersion_divisor if is_estimated else None
        return self._build_statistics(
            self.irls_result.deviance,
            divisor,
            int(self.family.has_dispersion_in_likelihood or self.irls_result.theta is not None),
        )

    @property
    def null_deviance(self) -> float:
        return self.get_or_compute_summary(NullDeviance, self._fit_null_model).value

    def _fit_null_model(self) -> NullDeviance:
        """Fit the same rows without evaluating any basis: a smooth is missing only where one of its arguments is."""
        design, required = self.design, list(self.design.required)
        for variable in design.variables:
            exprs = variable.expr.arguments if isinstance(variable.expr.transform, Smooth) else (variable.expr,)
            required += (Variable(variable.label, expr) for expr in exprs)
        design = replace(design, terms=design.terms.with_terms(()), variables=(), required=tuple(required))
        rows = FittingData(design, self.get_fitting_data().source)
        return NullDeviance(fit_irls(rows, build_uncentred_design(design), self.family, self.link).deviance)
