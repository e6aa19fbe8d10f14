"""The generalised linear model."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import TransregError, add_hint, format_list
from transreg.estimators.glm.profile import compute_profile_intervals
from transreg.estimators.glm.residuals import compute_glm_residuals
from transreg.estimators.linear.fit import learn_model_design
from transreg.linalg.r_factor import LeastSquaresSolution, to_raw_coefficients
from transreg.matrix.centring import CentredDesign, centre_design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.level_scan import scan_levels
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import ModelSpec
from transreg.matrix.product import DesignProduct, build_parameter_product
from transreg.matrix.term_subset import drop_term_columns
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.limit_estimate import attach_finite_part, take_limit
from transreg.models.linear_predictor import LinearPredictor
from transreg.models.link_scale import LinkScale, build_link_scale
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel
from transreg.models.response_model import LinkedResponse, ResponseModel
from transreg.models.scores import WorkingResiduals
from transreg.models.statistics import AuxiliaryParameter, FitStatistics
from transreg.printing import DocumentBlock
from transreg.printing.glm import DevianceSummary, build_glm_blocks, build_glm_summary_blocks, format_theta_lines
from transreg.solvers.glm.bias_correction import BiasCorrection
from transreg.solvers.glm.binomial import as_proportion, build_trials_evaluator, get_success_level
from transreg.solvers.glm.families import Binomial, Family, NegativeBinomial, resolve_family_and_link
from transreg.solvers.glm.irls import IrlsFit, fit_irls
from transreg.solvers.glm.links import LINKS, Link
from transreg.solvers.glm.perfect_groups import drop_perfect_groups
from transreg.solvers.glm.scoring import GlmLikelihood
from transreg.solvers.glm.separation import Separation, describe_separation

_NULL_SPACE_SCALE = 1e8  # scales a null vector of order 1, so that only rounding error stays below 1


class IrlsResult(NamedTuple):
    """The results of IRLS other than the final R factor. `theta` is the negative binomial's, if estimated.

    `variance_inflation` is the factor by which short absorbed levels inflate the likelihood-ratio statistics of a
    binomial model. It is 1 under `bias_correction=False`. `deviance` is the minimum, even after a `correction`.
    """

    deviance: float
    iterations: int
    separation: Separation | None = None
    theta: float | None = None
    theta_error: float = math.nan
    correction: BiasCorrection | None = None
    variance_inflation: float = 1.0


class NullDeviance(NamedTuple):
    """The remembered deviance of the null model."""

    value: float


class LogLikelihood(NamedTuple):
    """The remembered log-likelihood."""

    value: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GeneralisedModel(RFactorModel):
    """A maximum likelihood or quasi-likelihood fit. `r_factor` is that of the final IRLS iteration.

    Under separation it is that of the limiting fit, in which the separated rows have zero weight.
    """

    irls_result: IrlsResult

    function_name = "glm"

    def explain_missing_capability(self, capability: Capability) -> str | None:
        match capability:
            case Capability.SUMS_OF_SQUARES | Capability.BREAKPOINT_SEARCH | Capability.SERIAL_CORRELATION_TEST:
                return "a glm, because it needs a least-squares fit"
            case Capability.RESPONSE_POWER:
                return "a glm, because its link replaces a power of the response"
            case Capability.LIKELIHOOD if not self.family.has_likelihood:
                return f"a {self.family.name} model, which has no likelihood"
        return super().explain_missing_capability(capability)

    @cached_property
    def response_model(self) -> ResponseModel:
        return LinkedResponse(self.family, self.link, self.success_level)

    @cached_property
    def family(self) -> Family:
        if (theta := self.irls_result.theta) is not None:
            return NegativeBinomial(theta)
        return resolve_family_and_link(self.spec.family, None, self.spec.theta, self.spec.variance_power)[0]

    @property
    def link(self) -> Link:
        return LINKS[self.spec.link or self.family.links[0]]

    @property
    def theta(self) -> float | None:
        """The negative binomial's shape, in Var(y) = mu + mu^2 / theta, or None in other families."""
        return self.spec.theta or self.irls_result.theta

    @property
    def success_level(self) -> str | None:
        """The category that counts as 1, for a binomial response of two categories."""
        return get_success_level(self.design)

    @cached_property
    def likelihood(self) -> GlmLikelihood:
        separation = self.irls_result.separation
        return GlmLikelihood(
            self.basis, self.family, self.link, () if separation is None else tuple(separation.directions)
        )

    @cached_property
    def solution(self) -> LeastSquaresSolution:
        solution, separation = self._solve_r_factor(), self.irls_result.separation
        if (correction := self.irls_result.correction) is not None and correction.root_adjustment is not None:
            adjustment, rank = np.eye(solution.root.shape[1]), solution.rank
            adjustment[:rank, :rank] = correction.root_adjustment[:rank, :rank]
            solution = replace(
                solution, root=solution.root @ adjustment, working_root=solution.working_root @ adjustment
            )
        if separation is None:
            return solution
        infinite = np.copysign(np.inf, separation.signs)
        return replace(solution, coefficients=np.where(separation.signs != 0, infinite, solution.coefficients))

    @property
    def parameters(self) -> Floats:
        """The coefficients of the centred columns, followed by any absorbed effects."""
        return self.r_factor.append_level_effects(self.solution.working)

    def get_default_covariance(self) -> Covariance:
        covariance, result = super().get_default_covariance(), self.irls_result
        if result.correction is not None or result.variance_inflation == 1:
            return covariance
        return replace(covariance, sigma=covariance.sigma * math.sqrt(result.variance_inflation))

    @property
    def likelihood_ratio_scale(self) -> float:
        return self.statistics.dispersion * self.irls_result.variance_inflation

    def estimate_coefficients(self, covariance: Covariance) -> Estimate:
        limits = super().estimate_coefficients(covariance)
        if (separation := self.irls_result.separation) is None:
            return limits
        solution, directions = self.solution, separation.directions[:, : self.design.width]
        null = solution.null * (_NULL_SPACE_SCALE / np.abs(solution.null).max(axis=0, initial=0))
        working = np.column_stack([solution.working, null, directions.T, solution.working_root])
        raw = to_raw_coefficients(self.r_factor.centring, working).T
        aliasing, jacobian = np.split(raw[1:], [null.shape[1] + len(directions)])
        limits = replace(limits, aliasing=np.zeros((null.shape[1], self.design.width)))
        return attach_finite_part(limits, Estimate(raw[0], jacobian, aliasing, covariance), len(directions))

    def get_all_rows_model(self) -> FittedModel:
        has_dropped_rows = any(factor.dropped_rows for factor in self.design.absorbed)
        if not has_dropped_rows or self.fitting_data is None:
            return self.get_uncorrected_model()
        return self.get_or_build("all rows", self._fit_with_dropped_levels)

    @property
    def average_level_bias(self) -> float:
        """Under a log link each effect is biased by half its variance, which also bounds the bias of a logit.

        Averaging over the levels divides the variance by their number, and leaves the bias.
        """
        absorbed = self.r_factor.absorbed
        if absorbed is None or self.link.name not in ("log", "logit", "probit", "cloglog"):
            return 0.0
        variance = 1 / (absorbed.weights[0] or np.inf) if absorbed.average is None else absorbed.average[0, 0] ** 2
        return float(self.statistics.dispersion * absorbed.rank * variance / 2)

    def get_uncorrected_model(self) -> GeneralisedModel:
        """Return the maximum likelihood fit to the same rows, which is the model itself unless it is bias-corrected."""
        if self.irls_result.correction is None or self.fitting_data is None:
            return self
        return self.get_or_build(
            "uncorrected", lambda: self._fit_equivalent(self.get_fitting_data(), self.basis, self.parameters)
        )

    def _fit_with_dropped_levels(self) -> GeneralisedModel:
        """Return the maximum likelihood fit in which the rows of the dropped levels are separated rows."""
        design, source = learn_model_design(self.spec, self.get_fitting_data().source)
        design = as_proportion(design, source) if isinstance(self.family, Binomial) else design
        rows, sample = scan_levels(design, source)
        directions = drop_perfect_groups(rows, self.link)[1]
        return self._fit_equivalent(rows, centre_design(rows.design, sample), None, directions)

    def _fit_equivalent(
        self, rows: FittingData, basis: CentredDesign, start: Floats | None, directions: tuple[Floats, ...] = ()
    ) -> GeneralisedModel:
        fit, result = fit_irls(rows, basis, self.family, self.link, start, directions), self.irls_result
        return build_glm(
            self.spec,
            self.data_name,
            rows,
            fit,
            theta_error=result.theta_error,
            variance_inflation=result.variance_inflation,
        )

    @cached_property
    def statistics(self) -> FitStatistics:
        """Infinite coefficients count against `residual_df`, as likelihood-ratio tests require."""
        separation, is_estimated = self.irls_result.separation, self.family.has_estimated_dispersion
        rank = self.mean_rank + (separation.rank if separation else 0)
        dispersion = self.pearson_statistic / self.dispersion_df if self.dispersion_df > 0 else math.nan
        return FitStatistics(
            effective_df=self.mean_rank,
            residual_df=self.counts.positive - rank,
            reference_df=self.dispersion_df if is_estimated else math.inf,
            parameter_count=rank + int(self.family.has_dispersion_in_likelihood or self.irls_result.theta is not None),
            dispersion=dispersion if is_estimated else 1.0,
            deviance=self.irls_result.deviance,
            pearson_statistic=self.solution.rss,
        )

    @property
    def dispersion_df(self) -> int:
        """The degrees of freedom of the dispersion estimate, to which separated rows contribute nothing."""
        separated_rows = self.irls_result.separation.row_count if self.irls_result.separation else 0
        return self.counts.positive - self.mean_rank - separated_rows

    @property
    def null_df(self) -> int:
        return self.counts.positive - self.design.terms.intercept - self.r_factor.absorbed_rank

    @property
    def pearson_statistic(self) -> float:
        """Pearson's chi-squared statistic: the weighted residual sum of squares of the final iteration."""
        return self.solution.rss

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with only the intercept, absorbed factors and offset."""
        term_indices = range(len(self.design.non_intercept_blocks))
        return self.get_or_compute_summary(
            NullDeviance, lambda: NullDeviance(self.fit_without_terms(term_indices).statistics.deviance)
        ).value

    @property
    def log_likelihood(self) -> float:
        return self.get_or_compute_summary(LogLikelihood, lambda: LogLikelihood(self._compute_log_likelihood())).value

    @cached_property
    def response_scale(self) -> LinkScale:
        assert self.design.response is not None
        return build_link_scale(self.design.response, self.family, self.link)

    def _list_call_arguments(self) -> list[str]:
        formula, *others = super()._list_call_arguments()
        is_default_link = self.link.name == self.family.links[0]
        family = self.family.name if is_default_link else f'{self.family.name}(link = "{self.link.name}")'
        parameters = {"theta": self.spec.theta, "variance_power": self.spec.variance_power}
        options = [f"{name} = {value:.15g}" for name, value in parameters.items() if value is not None]
        is_correctable = self.design.absorbed and isinstance(self.family, Binomial | NegativeBinomial)
        if is_correctable and not self.spec.bias_correction:
            options.append("bias_correction = FALSE")
        return [formula, f"family = {family}", *others, *options]

    @property
    def call_lines(self) -> tuple[str, ...]:
        assert self.design.response is not None
        success = (
            () if self.success_level is None else (f'Success: {self.design.response.label} = "{self.success_level}"',)
        )
        return self.call, *success

    @property
    def notes(self) -> tuple[str, ...]:
        notes = list(super().notes)
        if (correction := self.irls_result.correction) is not None:
            method = "Fernandez-Val and Weidner" if correction.root_adjustment is None else "conditional likelihood"
            notes.append(f"The coefficients are corrected for incidental-parameter bias ({method}).")
        if self.design.absorbed and self.spec.bias_correction and self.irls_result.theta is not None:
            notes.append("Theta is corrected for incidental-parameter bias (Cox and Reid).")
        if names := [self.design.names[j] for j in np.flatnonzero(np.isinf(self.solution.coefficients))]:
            notes.append(f"Separation: there is no finite estimate for {format_list(names)}.")
        return tuple(notes)

    @property
    def terms_without_wald_test(self) -> tuple[str, ...]:
        """The terms with an infinite coefficient, since a Wald test needs finite ones."""
        return tuple(
            part.label
            for part in self.design.term_blocks
            if np.isinf(self.solution.coefficients[part.column_slice]).any()
        )

    def build_eta_evaluator(self) -> Callable[[ModelFrame], Floats]:
        """Return a function from a frame of fitted rows to its linear predictor, of shape (1, rows)."""
        return self.likelihood.build_eta_evaluator(self.parameters)

    def build_working_evaluator(self) -> Callable[[ModelFrame], WorkingResiduals]:
        likelihood, predictor = self.likelihood, self.build_eta_evaluator()

        def compute_working(frame: ModelFrame) -> WorkingResiduals:
            residuals, weights, _ = likelihood.compute_working_terms(frame, predictor(frame)[0])
            return WorkingResiduals(np.where(weights > 0, residuals, 0), weights)

        return compute_working

    def build_mean_evaluator(self) -> Callable[[ModelFrame], Floats]:
        """Return a function from a frame of fitted rows to its fitted means."""
        inverse, predictor = self.link.inverse, self.build_eta_evaluator()
        return lambda frame: inverse(predictor(frame)[0])

    def build_linear_predictor(
        self, covariance: Covariance | None, original_scale: bool = False, check_estimability: bool = True
    ) -> LinearPredictor:
        linear = super().build_linear_predictor(covariance, original_scale, check_estimability)
        if (separation := self.irls_result.separation) is None:
            return linear
        attributes = {attribute.name: getattr(linear, attribute.name) for attribute in fields(linear)}
        directions = separation.directions
        return _SeparatedPredictor(
            **attributes,
            direction_product=build_parameter_product(self.basis, directions.T),
            direction_count=len(directions),
        )

    def build_residual_evaluator(self, residual_type: str | None = None) -> Callable[[ModelFrame], Floats]:
        if residual_type == "quantile":
            self.require_capability(Capability.LIKELIHOOD, 'type="quantile"', 'Use type="pearson".')
        response_model, compute_eta = self.response_model, self.build_eta_evaluator()
        dispersion, is_perfect = self.statistics.dispersion, self.is_perfect
        return lambda frame: compute_glm_residuals(
            response_model, residual_type, frame, compute_eta(frame)[0], dispersion, is_perfect
        )

    def get_default_interval_method(self, covariance: Covariance) -> str:
        return "profile" if covariance.is_ordinary and self.irls_result.correction is None else "wald"

    def compute_confidence_intervals(
        self, estimate: Estimate, columns: Sequence[int], level: float, method: str | None = None
    ) -> Floats:
        if method == "profile" and self.irls_result.correction is not None:
            raise TransregError('the profile likelihood has the bias that was corrected. Use method="wald".')
        if method is None:
            method = self.get_default_interval_method(estimate.covariance)
        if method != "profile" or not estimate.covariance.is_ordinary:
            return super().compute_confidence_intervals(estimate, columns, level, method)
        if self.fitting_data is None:
            raise TransregError(
                'a profile likelihood needs the fitted rows, but the model was loaded with data=None. Use method="wald"'
                ", or load(path, data=...)."
            )
        return compute_profile_intervals(self, self.likelihood, columns, level)

    def list_auxiliary_parameters(self) -> tuple[AuxiliaryParameter, ...]:
        if (theta := self.irls_result.theta) is None:
            return ()
        note = add_hint("Every fit has the model's own theta.", "To estimate it in each, use anova(smaller, larger).")
        return (AuxiliaryParameter("theta", theta, note),)

    def describe_method(self, response_name: str) -> str:
        return f"Generalised linear model: {self.family.name} family, {self.link.name} link"

    def compute_fit_measures(self, covariance: Covariance) -> dict[str, float]:
        pseudo_r_squared = 1 - self.statistics.deviance / self.null_deviance if self.null_deviance else math.nan
        name = "within_pseudo_r_squared" if self.design.absorbed else "pseudo_r_squared"  # the null model has them
        return {"null_deviance": self.null_deviance, "df_null": self.null_df, name: pseudo_r_squared}

    def get_summary_attributes(self, covariance: Covariance) -> Mapping[str, Callable[[], Any]]:
        return {
            "dispersion": lambda: self.statistics.dispersion,
            "deviance": lambda: self.statistics.deviance,
            "null_deviance": lambda: self.null_deviance,
            "aic": lambda: self.deviances.aic,
        }

    def format_summary(self, tests: Floats, headers: Sequence[str], covariance: Covariance) -> Sequence[DocumentBlock]:
        theta = (
            ()
            if self.irls_result.theta is None
            else format_theta_lines(self.irls_result.theta, self.irls_result.theta_error, self.log_likelihood)
        )
        return build_glm_summary_blocks(
            call=self.call_lines,
            names=self.design.names,
            coefficients=tests.T,
            headers=headers,
            family=self.family.title,
            dispersion=self.statistics.dispersion,
            deviances=self.deviances,
            iterations=self.irls_result.iterations,
            notes=(*theta, *covariance.notes, *self.notes, *self.search_notes),
        )

    def fit_without_terms(self, positions: Collection[int], rows: FittingData | None = None) -> GeneralisedModel:
        """Return the fit to `rows` without the terms at `positions`. Any theta is held fixed, as in R."""
        return (
            self.fit_other_basis(rows or self.get_fitting_data(), drop_term_columns(self.basis, positions))
            if positions
            else self
        )

    def fit_other_basis(
        self, rows: FittingData, basis: CentredDesign, spec: ModelSpec | None = None
    ) -> GeneralisedModel:
        """Return the fit of `basis` to `rows`, with the same family and link."""
        return build_glm(spec or self.spec, self.data_name, rows, fit_irls(rows, basis, self.family, self.link))

    @property
    def deviances(self) -> DevianceSummary:
        aic = -2 * self.log_likelihood + 2 * self.statistics.parameter_count
        return DevianceSummary(
            self.null_deviance,
            self.null_df,
            self.statistics.deviance,
            self.statistics.residual_df,
            self.counts.omitted,
            aic,
        )

    def build_blocks(self) -> Sequence[DocumentBlock]:
        return build_glm_blocks(
            self.call_lines, self.design.names, self.solution.coefficients, self.deviances, self.notes
        )

    def _compute_log_likelihood(self) -> float:
        family, means, trials = self.family, self.build_mean_evaluator(), build_trials_evaluator(self.design)
        if not family.has_likelihood:
            return math.nan
        dispersion = self.statistics.deviance / family.get_dispersion_divisor(self.counts.positive, self.counts.weight)
        if family.has_dispersion_in_likelihood and not dispersion:
            return math.inf

        def sum_log_densities(frame: ModelFrame) -> float:
            assert frame.response is not None
            weights = np.ones(frame.size) if frame.weights is None else frame.weights
            size = weights if trials is None else trials(frame)  # a weight on cbind() counts copies of the row
            log_densities = family.compute_log_density(frame.response, means(frame), size, dispersion) * (
                weights / size
            )
            return float(log_densities.sum(where=weights > 0))

        correction = self.irls_result.correction  # the result is the maximum, as the deviance is the minimum
        shortfall = 0.0 if correction is None else correction.deviance_increase / 2
        return self.get_fitting_data().reduce(sum_log_densities, lambda a, b: a + b) + shortfall


@dataclass(frozen=True, eq=False)
class _SeparatedPredictor(LinearPredictor):
    """The linear predictor under separation: it is infinite, with a zero Jacobian, along a separating direction."""

    direction_product: DesignProduct = field(kw_only=True)
    direction_count: int = field(kw_only=True)

    def apply_nonlinear_part(self, estimate: Estimate) -> Estimate:
        return take_limit(estimate, self.direction_count)

    def _iter_additive_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        """Yield estimates whose projections on the separating directions are appended to their aliasing rows."""
        projections = self.direction_product(frame)
        for rows, estimate in super()._iter_additive_chunks(frame):
            yield rows, replace(estimate, aliasing=np.vstack([estimate.aliasing, projections[:, rows]]))


def build_glm(spec: ModelSpec, data_name: str, rows: FittingData, fit: IrlsFit, **results: Any) -> GeneralisedModel:
    """Return the model for the converged IRLS `fit`. `results` are further fields of `IrlsResult`."""
    family = fit.likelihood.family
    theta = family.theta if isinstance(family, NegativeBinomial) and spec.theta is None else None
    separation = describe_separation(rows, fit.likelihood, fit.r_factor, fit.solution)
    scoring = IrlsResult(fit.deviance, fit.iterations, separation, theta, **results)
    model = GeneralisedModel(
        spec=spec,
        data_name=data_name,
        basis=fit.likelihood.basis,
        r_factor=fit.r_factor,
        counts=fit.counts,
        fitting_data=rows,
        irls_result=scoring,
    )
    if separation is None and fit.r_factor.absorbed is None:
        vars(model)["solution"] = fit.solution  # which saves solving again
    return model
