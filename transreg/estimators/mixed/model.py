"""The linear mixed model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from transreg.columns import Floats
from transreg.estimators.linear.model import LinearModel
from transreg.estimators.mixed.checks import iter_random_effect_checks
from transreg.estimators.mixed.rows import ConditionalProduct, LatentVariance, compute_latent_leverages
from transreg.estimators.mixed.satterthwaite import MixedModelDf
from transreg.estimators.mixed.variances import (
    VarianceShares,
    compute_variance_shares,
    format_deviation_note,
    format_singular_notes,
    list_block_covariances,
    write_variation_sentences,
)
from transreg.formula import deparse_expression
from transreg.linalg.r_factor import RFactor
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.fit_statistics import aic, bic
from transreg.models.linear_predictor import LinearPredictor
from transreg.models.model_check import ModelCheck
from transreg.models.r_factor_model import RFactorModel
from transreg.models.row_results import summarise_residuals
from transreg.models.scores import ScoreEvaluator
from transreg.models.statistics import FitStatistics
from transreg.printing import DocumentBlock
from transreg.printing.labels import apply_labels
from transreg.printing.mixed import (
    MAX_CORRELATED_EFFECTS,
    BlockCovariance,
    MixedFitDescription,
    build_mixed_model_blocks,
    build_mixed_summary_blocks,
)
from transreg.solvers.variance_components.components import VarianceComponents, fit_variance_components
from transreg.solvers.variance_components.level_sums import compute_level_sums

_CAPABILITIES = frozenset(
    (
        Capability.LIKELIHOOD,
        Capability.RESPONSE_POWER,
        Capability.LEVEL_COVARIANCE,
        Capability.CONDITIONAL_MEAN,
        Capability.OMITTED_TERM_TESTS,
    )
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedModel(LinearModel):
    """y = X beta + Z b + e. `r_factor` is that of the generalised least-squares problem for beta.

    The linear predictor is X beta, for the population of groups, except in the view that `with_random_effects` gives.
    Residuals and leverages always include the predicted effects b.
    """

    components: VarianceComponents

    function_name = "lmer"
    default_anova_type = 3

    def explain_missing_capability(self, capability: Capability) -> str | None:
        return None if capability in _CAPABILITIES else "a mixed model"

    @cached_property
    def statistics(self) -> FitStatistics:
        criterion, rank = self.components.criterion, self.solution.rank
        variance_count = sum(math.comb(len(matrix) + 1, 2) for matrix in self.components.estimate.matrices)
        parameter_count = rank + variance_count + 1 + int(self.power is not None)
        return FitStatistics(
            effective_df=rank,
            residual_df=self.counts.positive - rank - variance_count - 1,
            reference_df=criterion.df,
            parameter_count=parameter_count,
            dispersion=self.solution.rss / criterion.df,
            deviance=criterion.compute_deviance() - self.counts.log_weights,
            pearson_statistic=self.solution.rss,
            likelihood_method="REML" if self.components.reml else "ML",
        )

    @property
    def log_likelihood(self) -> float:
        return -self.statistics.deviance / 2

    def as_maximum_likelihood(self) -> MixedModel:
        def refit_variances() -> MixedModel:
            old = self.components
            components = fit_variance_components(old.factors, old.sums, reml=False)
            spec = replace(self.spec, reml=False)
            return replace(self, spec=spec, components=components, r_factor=components.r_factor)

        return self.get_or_build("maximum likelihood", refit_variances) if self.components.reml else self

    @property
    def least_squares_r_factor(self) -> RFactor:
        return self.components.sums.r_factor

    @property
    def residual_squares(self) -> float:
        """The GLS sum of squares, less the penalty b' G^-1 b on the effects."""
        return self.solution.rss * (1 - self.components.compute_penalty_fraction())

    def get_default_covariance(self) -> Covariance:
        return replace(super().get_default_covariance(), df_approximation=self._df_approximation)

    @cached_property
    def _df_approximation(self) -> MixedModelDf:
        return MixedModelDf(self.components.compute_variance_sensitivities(), self.components.criterion.df)

    # Rows

    def with_random_effects(self, random: bool) -> MixedModel:
        if random == self.design.predicts_random:
            return self

        def build_view() -> MixedModel:
            view = replace(self, basis=replace(self.basis, design=replace(self.design, predicts_random=random)))
            object.__setattr__(view, "summaries", self.summaries)
            return view

        return self.get_or_build("view", build_view)

    @property
    def full_model(self) -> MixedModel:
        return self.with_random_effects(True)

    def build_linear_predictor(
        self, covariance: Covariance | None, original_scale: bool = False, check_estimability: bool = True
    ) -> LinearPredictor:
        """An estimated power of the response is taken as known."""
        linear = RFactorModel.build_linear_predictor(self, covariance, original_scale, check_estimability)
        if not self.design.predicts_random:
            return linear
        product = ConditionalProduct(self.basis, linear.matrix, self.components, True, covariance is not None)
        return replace(linear, product=product)

    def build_latent_variance_evaluator(self) -> Callable[[ModelFrame], Floats]:
        return LatentVariance(self.design, self.components, self.statistics.dispersion, self.design.predicts_random)

    @cached_property
    def fitted_product(self) -> DesignProduct:
        return ConditionalProduct(self.basis, self.solution.working[:, None], self.components, True, False)

    def build_score_evaluator(self, leverage: bool = True) -> ScoreEvaluator:
        """The leverages are lme4's. Deleting a row is exact if the relative covariances are held fixed."""
        return replace(
            super().build_score_evaluator(leverage),
            orthonormal=ConditionalProduct(self.basis, self.solution.working_root, self.components, False, True),
            df=self.components.criterion.df,
            rank=self.solution.rank,
            compute_latent_leverages=partial(compute_latent_leverages, self.components),
        )

    def compute_extended_r_factor(self, columns: Callable[[ModelFrame], Floats], count: int) -> RFactor:
        """The rows are whitened by the fitted covariance, so regressions on the result are GLS."""
        sums, factors, _ = compute_level_sums(self.get_fitting_data(), self.basis, columns, count)
        width = sums.r_factor.width
        sums = sums._replace(r_factor=replace(sums.r_factor, width=width + count - 1))
        return replace(replace(self.components, factors=factors, sums=sums).r_factor, width=width)

    # Contributions to `diagnose` and `interpret`

    @property
    def random_effect_groups(self) -> tuple[str, ...]:
        return tuple(factor.label for factor in self.design.random)

    def run_specific_checks(self) -> tuple[ModelCheck, ...]:
        return tuple(iter_random_effect_checks(self.components, self.statistics.dispersion))

    def write_specific_sentences(self, labels: Mapping[str, str]) -> tuple[str, ...]:
        response_name = apply_labels(deparse_expression(self.response), labels)
        return tuple(write_variation_sentences(self._block_covariances, self.variance_shares, response_name, labels))

    # Printing

    @property
    def _block_covariances(self) -> list[BlockCovariance]:
        return list_block_covariances(self.components, self.statistics.dispersion)

    @property
    def table_notes(self) -> tuple[str, ...]:
        method = ("The log-likelihood is restricted (REML)",) if self.components.reml else ()
        return format_deviation_note(self._block_covariances, self.statistics.dispersion), *method, *self.notes

    def _list_call_arguments(self) -> list[str]:
        return [*super()._list_call_arguments(), *([] if self.components.reml else ["REML = FALSE"])]

    def describe_method(self, response_name: str) -> str:
        method = "restricted maximum likelihood (REML)" if self.components.reml else "maximum likelihood"
        return f"Linear mixed model of {response_name}, by {method}, with Satterthwaite's degrees of freedom"

    @property
    def notes(self) -> tuple[str, ...]:
        return *super().notes, *format_singular_notes(self.components)

    @property
    def variance_shares(self) -> VarianceShares:
        return compute_variance_shares(self.components, self.basis, self.solution.working, self.statistics.dispersion)

    def compute_fit_measures(self, covariance: Covariance) -> dict[str, float]:
        """The R-squared values are those of Nakagawa and Schielzeth (2013), extended to slopes by Johnson (2014)."""
        shares = self.variance_shares
        return {
            "r_squared_marginal": shares.fixed,
            "r_squared_conditional": 1 - shares.residual,
            "icc": sum(shares.factors) / (1 - shares.fixed),
            "sigma": self.statistics.sigma,
        }

    def get_summary_attributes(self, covariance: Covariance) -> Mapping[str, Callable[[], Any]]:
        measures = self.compute_fit_measures(covariance)
        return {name: partial(measures.get, name) for name in measures}

    def _describe_fit(self) -> MixedFitDescription:
        criteria = {"AIC": aic(self), "BIC": bic(self), "logLik": self.log_likelihood}
        return MixedFitDescription(
            call=self.call,
            reml=self.components.reml,
            criteria={"REML criterion at convergence": self.statistics.deviance} if self.components.reml else criteria,
            blocks=self._block_covariances,
            dispersion=self.statistics.dispersion,
            row_count=self.counts.positive,
            omitted=self.counts.omitted,
            level_counts={factor.label: len(factor.grouping) for factor in self.design.random},
        )

    def build_blocks(self) -> Sequence[DocumentBlock]:
        return build_mixed_model_blocks(self._describe_fit(), self.design.names, self.estimates, self.notes)

    def format_summary(self, tests: Floats, headers: Sequence[str], covariance: Covariance) -> Sequence[DocumentBlock]:
        residuals = summarise_residuals(self)
        return build_mixed_summary_blocks(
            self._describe_fit(),
            np.array(residuals.values) / self.statistics.sigma,
            residuals.labels,
            self.design.names,
            tests.T,
            headers,
            self.estimate_coefficients(covariance).compute_vcov() if len(tests.T) <= MAX_CORRELATED_EFFECTS else None,
            (*covariance.notes, *self.notes, *self.search_notes),
        )
