"""The linear model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import Days, Floats
from transreg.errors import add_hint
from transreg.formula import Node
from transreg.formula.ast import Call, Number
from transreg.linalg.distributions import compute_t_critical_value
from transreg.linalg.r_factor import compute_column_norms
from transreg.matrix.model_frame import ModelFrame
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.fit_statistics import FStatistic, compute_explained_variation, compute_within_r_squared
from transreg.models.r_factor_model import RFactorModel
from transreg.models.row_results import summarise_residuals
from transreg.models.scores import WorkingResiduals
from transreg.models.statistics import AuxiliaryParameter, FitStatistics
from transreg.printing import DocumentBlock, build_summary_blocks, format_number, format_numbers, round_significant
from transreg.solvers.least_squares import compute_centred_response
from transreg.transforms.powers import POWER_FAMILY_NAMES
from transreg.transforms.text import format_date_label
lazy from transreg.covariance.wald import compute_overall_f_test
lazy from transreg.estimators.linear.power_error import build_power_term
lazy from transreg.models.linear_predictor import LinearPredictor
lazy from transreg.models.parameters import BREAKPOINT_CONFIDENCE_LEVEL, get_step_root
lazy from transreg.models.response_inversion import get_response_scale, get_scale_or_identity
lazy from transreg.models.response_model import AdditiveErrorResponse, ResponseModel
lazy from transreg.models.scale import ResponseScale

_SECONDS_PER_DAY = 86400


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearModel(RFactorModel):
    """A least-squares fit, optionally with an estimated power of the response or estimated breakpoints."""

    function_name = "lm"

    def explain_missing_capability(self, capability: Capability) -> str | None:
        if capability is Capability.DEVIANCE_REFITS:
            return "a linear model, whose submodels are compared by sums of squares"
        return super().explain_missing_capability(capability)

    @cached_property
    def statistics(self) -> FitStatistics:
        rank, rss = self.mean_rank, self.solution.rss
        residual_df = self.counts.positive - rank
        return FitStatistics(
            effective_df=rank,
            residual_df=residual_df,
            reference_df=residual_df,
            parameter_count=rank + int(self.power is not None) + 1,
            dispersion=rss / residual_df if residual_df > 0 else math.nan,
            deviance=rss,
            pearson_statistic=rss,
        )

    @property
    def response(self) -> Node:
        left = super().response
        if self.power is None:
            return left
        assert isinstance(left, Call)
        return Call(left.function, (left.arguments[0], Number(self.power.estimate)), (None, None))

    @property
    def response_model(self) -> ResponseModel:
        return AdditiveErrorResponse()

    @property
    def log_likelihood(self) -> float:
        count, rss = self.counts.positive, self.statistics.deviance
        return (self.counts.log_weights - count * (math.log(2 * math.pi * rss / count) + 1)) / 2 if rss else math.inf

    @property
    def response_scale(self) -> ResponseScale:
        return get_scale_or_identity(self)

    def get_original_scale(self) -> ResponseScale:
        return get_response_scale(self)

    def build_working_evaluator(self) -> Callable[[ModelFrame], WorkingResiduals]:
        product, basis, perfect = self.fitted_product, self.basis, self.solution.is_perfect

        def compute_working(frame: ModelFrame) -> WorkingResiduals:
            values = compute_centred_response(basis, frame)
            values -= product(frame)[0]
            if perfect:
                values[slice(None) if frame.weights is None else frame.weights > 0] = 0
            return WorkingResiduals(values, frame.weights)

        return compute_working

    def build_linear_predictor(
        self, covariance: Covariance | None, original_scale: bool = False, check_estimability: bool = True
    ) -> LinearPredictor:
        linear = super().build_linear_predictor(covariance, original_scale, check_estimability)
        return replace(linear, power=build_power_term(self)) if original_scale and covariance and self.power else linear

    def list_auxiliary_parameters(self) -> tuple[AuxiliaryParameter, ...]:
        parameters = []
        if self.power is not None:
            parameters.append(
                AuxiliaryParameter("lambda", self.power.estimate, "Every fit has the model's own lambda.")
            )
        for breakpoint in self.estimated_breakpoints:
            note = add_hint(
                "Every fit has the model's own breakpoints.", "For a test of a break, use anova(line, broken)."
            )
            parameters.append(AuxiliaryParameter("breakpoint", breakpoint.estimate, note))
        return tuple(parameters)

    def describe_method(self, response_name: str) -> str:
        return f"Linear regression of {response_name}, by least squares"

    def _test_all_terms(self, covariance: Covariance) -> FStatistic | None:
        """Return the F test that all terms but the intercept are zero, or None if there is no such term."""
        f_statistic = compute_explained_variation(self).f_statistic
        return (
            f_statistic if f_statistic is None or covariance.is_ordinary else compute_overall_f_test(self, covariance)
        )

    def compute_fit_measures(self, covariance: Covariance) -> dict[str, float]:
        r_squared, adj_r_squared, _ = compute_explained_variation(self)
        f_statistic = self._test_all_terms(covariance)
        return {
            "r_squared": r_squared,
            "adj_r_squared": adj_r_squared,
            "sigma": self.statistics.sigma,
            "statistic": f_statistic.value if f_statistic else math.nan,
            "p_value": f_statistic.p_value if f_statistic else math.nan,
            "df": f_statistic.numdf if f_statistic else math.nan,
        }

    def get_summary_attributes(self, covariance: Covariance) -> Mapping[str, Callable[[], Any]]:
        return {
            "sigma": lambda: self.statistics.sigma,
            "r_squared": lambda: compute_explained_variation(self).r_squared,
            "adj_r_squared": lambda: compute_explained_variation(self).adj_r_squared,
            "within_r_squared": lambda: compute_within_r_squared(self),
            "f_statistic": lambda: self._test_all_terms(covariance),
        }

    def format_summary(self, tests: Floats, headers: Sequence[str], covariance: Covariance) -> Sequence[DocumentBlock]:
        residuals, (min_weight, max_weight) = summarise_residuals(self), self.counts.weight_range
        r_squared, adj_r_squared, _ = compute_explained_variation(self)
        f_statistic, notes = self._test_all_terms(covariance), list(covariance.notes)
        if f_statistic is not None and not covariance.is_ordinary:
            if math.isnan(f_statistic.value):
                notes.append(f"The F-statistic is NaN: {covariance.explain_missing_test(f_statistic.numdf)}")
            else:
                notes.append("The F-statistic uses them too (a Wald test)")
        if f_statistic is not None and self.design.absorbed:
            within = format_number(round_significant(compute_within_r_squared(self), 4))
            notes.append(f"Within R-squared: {within}. The F-statistic tests the terms before the bar.")
        return build_summary_blocks(
            call=self.call,
            residuals=residuals.values,
            residual_labels=residuals.labels,
            weighted=min_weight != max_weight,
            names=self.design.names,
            coefficients=tests.T,
            headers=headers,
            aliased=~self.is_estimable,
            sigma=self.statistics.sigma,
            df_residual=self.counts.positive - self.mean_rank,
            omitted=self.counts.omitted,
            r_squared=r_squared,
            adj_r_squared=adj_r_squared,
            f_statistic=f_statistic,
            f_p_value=math.nan if f_statistic is None else f_statistic.p_value,
            notes=(*notes, *self.notes, *self.search_notes),
        )

    @property
    def notes(self) -> tuple[str, ...]:
        lines = [*super().notes]
        if self.power is not None:
            lines.append(
                f"{POWER_FAMILY_NAMES[self.power.family]} lambda: {format_number(self.power.estimate, 4)} "
                "(by maximum likelihood; standard errors take it as known)"
            )
        for breakpoint, error in zip(self.estimated_breakpoints, self._breakpoint_std_errors, strict=True):
            digits = (
                2 + math.ceil(math.log10(abs(breakpoint.estimate) / error))
                if 0 < error < abs(breakpoint.estimate)
                else 4
            )
            location, std_error_text = (
                format_number(breakpoint.estimate, min(max(digits, 4), 15)),
                format_numbers([error], 4)[0],
            )
            example = self.design.variables[self.design.terms.variable_labels.index(breakpoint.variable)].expr.prototype
            if isinstance(example, Days) and example.dated:
                location = format_date_label(
                    round(breakpoint.estimate * _SECONDS_PER_DAY) / _SECONDS_PER_DAY, example.zone
                )
                location = location.partition(" ")[0] if error > 0.5 else location
                std_error_text += " days"
            lines.append(f"Estimated breakpoint in {breakpoint.variable}: {location} (standard error {std_error_text})")
        return tuple(lines)

    @property
    def breakpoints(self) -> pd.DataFrame:
        """A row for each breakpoint that `segmented` estimated, with a 95% interval.

        Each limit is the wider of the profile-likelihood and delta-method limits, since either alone undercovers.
        """
        estimates, errors = (
            np.array([breakpoint.estimate for breakpoint in self.estimated_breakpoints], float),
            self._breakpoint_std_errors,
        )
        half_width = compute_t_critical_value(BREAKPOINT_CONFIDENCE_LEVEL, self.statistics.residual_df) * errors
        low, high = (
            np.array([breakpoint.profile or (np.nan, np.nan) for breakpoint in self.estimated_breakpoints])
            .reshape(-1, 2)
            .T
        )
        low, high = np.fmin(low, estimates - half_width), np.fmax(high, estimates + half_width)
        return pd.DataFrame(
            {"estimate": estimates, "std_error": errors, "conf_low": low, "conf_high": high},
            index=[breakpoint.variable for breakpoint in self.estimated_breakpoints],
        )

    @property
    def _breakpoint_std_errors(self) -> Floats:
        """The delta-method standard errors: shifting a breakpoint by d adds -d times the slope change to its step."""
        if not self.estimated_breakpoints:
            return np.zeros(0)
        slope_changes = np.abs(
            self.solution.coefficients[
                [self.design.names.index(breakpoint.hinge) for breakpoint in self.estimated_breakpoints]
            ]
        )
        root = get_step_root(self.estimated_breakpoints)
        return (
            self.statistics.sigma
            * compute_column_norms(root.T)
            / np.where((slope_changes > 0) & (root.diagonal() != 0), slope_changes, np.nan)
        )
