"""The model that two-stage least squares fits."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
lazy import scipy.sparse

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance, resolve_matching_covariance
from transreg.errors import TransregError, capture_warnings, check_choice, format_list, warn
from transreg.estimators.instrumental.first_stage import (
    FirstStage,
    FrameConverter,
    build_response_evaluator,
    fit_first_stage,
)
from transreg.estimators.instrumental.second_stage import project_on_instruments
from transreg.estimators.instrumental.weak_instruments import (
    AndersonRubinCurve,
    EffectsEstimator,
    FirstStageTests,
    InstrumentEffects,
    build_anderson_rubin_curve,
    run_first_stage_tests,
)
from transreg.estimators.linear.model import LinearModel
from transreg.linalg.r_factor import compute_column_norms
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.model_check import ModelCheck
from transreg.models.scores import ScoreEvaluator, WorkingResiduals
from transreg.printing import DocumentBlock, Lines, format_number, round_significant

_MIN_FIRST_STAGE_F = 10  # Staiger and Stock (1997)

_PARALLEL_TOLERANCE = 1e-8  # the relative distance within which an estimate is a multiple of one coefficient


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InstrumentalModel(LinearModel):
    """A two-stage least-squares fit. `r_factor` is that of the columns projected on the instruments.

    `total_squares` is the response's sum of squares about its mean, or within the levels of any absorbed factors.
    """

    total_squares: float

    def explain_missing_capability(self, capability: Capability) -> str | None:
        if capability is Capability.LEVEL_COVARIANCE:
            return super().explain_missing_capability(capability)
        return "a model with instruments, which does not minimise its residuals or maximise a likelihood"

    @property
    def log_likelihood(self) -> float:
        return math.nan

    def with_fields(self, **changes: Any) -> Self:
        updated = super().with_fields(**changes)
        if "spec" in changes and updated.fitting_data is not None:
            for summary_type in (FirstStageTests, AndersonRubinCurve):  # these depend on the model's covariance
                updated.summaries.pop(summary_type, None)
        if "basis" in changes:
            updated.summaries.pop(FirstStage, None)
        return updated

    def get_explained_squares(self) -> float:
        return self.total_squares - self.solution.rss  # negative if the residuals vary more than the response

    def build_score_evaluator(self, leverage: bool = True) -> ScoreEvaluator:
        """The scores and leverages are those of the projected columns, with the structural residuals."""
        root = self.solution.working_root
        product = self.build_score_product(root, self.pad_level_contrasts(root))
        return replace(super().build_score_evaluator(leverage), orthonormal=product)

    def build_score_product(self, matrix: Floats, levels: Floats | None) -> DesignProduct:
        first_stage = self._get_first_stage()
        basis, absorbed = first_stage.basis, first_stage.r_factor.absorbed
        product = DesignProduct(
            replace(basis, means=None if absorbed is None else absorbed.means),
            project_on_instruments(first_stage).coefficients @ matrix,
            levels,
        )
        return _ConvertedProduct(product, FrameConverter.from_designs(self.get_fitting_data().design, basis.design))

    # Inference that is robust to weak instruments

    def test_first_stage(self, covariance: Covariance) -> FirstStageTests:
        """Return the F test of the excluded instruments for each endogenous column, under `covariance`."""

        def run_tests() -> FirstStageTests:
            return run_first_stage_tests(self._build_effects_estimator(covariance), self._list_endogenous_names())

        return self._get_for_covariance(FirstStageTests, covariance, run_tests)

    def get_anderson_rubin_curve(self, covariance: Covariance) -> AndersonRubinCurve:
        """Return the Anderson-Rubin statistic of the one endogenous coefficient, under `covariance`."""
        (name,) = self._list_endogenous_names()
        coefficient = self.estimate_coefficients(self.get_default_covariance())[[self.design.names.index(name)]]
        estimate, unit = float(coefficient.value[0]), float(coefficient.std_error[0])
        return self._get_for_covariance(
            AndersonRubinCurve,
            covariance,
            lambda: build_anderson_rubin_curve(self._build_effects_estimator(covariance), estimate, unit),
        )

    @property
    def has_anderson_rubin_set(self) -> bool:
        """Whether there is one endogenous column, with an estimate and a nonzero standard error."""
        names = self._list_endogenous_names()
        return len(names) == 1 and self.is_estimable[self.design.names.index(names[0])] and self.statistics.sigma > 0

    def compute_confidence_intervals(
        self, estimate: Estimate, columns: Sequence[int], level: float, method: str | None = None
    ) -> Floats:
        check_choice("method", method, (None, "wald", "anderson-rubin"))
        if method != "anderson-rubin":
            return super().compute_confidence_intervals(estimate, columns, level, method)
        if not self.has_anderson_rubin_set:
            raise TransregError(
                'method="anderson-rubin" needs exactly one estimable endogenous column, but the model has '
                f'{format_list(self._list_endogenous_names())}. Use method="wald".'
            )
        return np.array(self.compute_effect_interval(estimate, level))[:, list(columns)]

    @property
    def effect_interval_method(self) -> str:
        return "anderson-rubin" if self.has_anderson_rubin_set else "wald"

    def compute_effect_interval(self, estimate: Estimate, level: float) -> tuple[Floats, Floats]:
        """A multiple of the one endogenous coefficient has that multiple of its Anderson-Rubin interval."""
        lower, upper = estimate.compute_interval(level)
        if not self.has_anderson_rubin_set:
            return lower, upper
        (name,) = self._list_endogenous_names()
        axis = self.solution.root[self.design.names.index(name)]
        jacobian = estimate.jacobian[: len(axis)]
        multiples = axis @ jacobian / (axis @ axis)
        distances = compute_column_norms(jacobian - np.outer(axis, multiples))
        is_multiple = distances < _PARALLEL_TOLERANCE * compute_column_norms(jacobian)
        if not is_multiple.any():
            return lower, upper
        curve = self.get_anderson_rubin_curve(estimate.covariance)
        limits = np.array(curve.compute_interval(level))
        if np.isnan(limits).all():
            warn(
                f"the Anderson-Rubin test rejects every coefficient for {name}, so it has no interval. The instruments "
                "disagree with one another, which suggests that at least one is invalid."
            )
        shifted = estimate.estimate + np.outer(limits - curve.estimate, np.where(is_multiple, multiples, 1))
        lower, upper = np.where(is_multiple, np.sort(shifted, axis=0), [lower, upper])
        return lower, upper

    def _get_first_stage(self) -> FirstStage:
        return self.get_or_compute_summary(FirstStage, lambda: fit_first_stage(self.get_fitting_data(), self.basis))

    def _list_endogenous_names(self) -> tuple[str, ...]:
        if FirstStageTests in self.summaries:
            return tuple(self.summaries[FirstStageTests].names)
        return tuple(np.array(self.design.names)[self._get_first_stage().is_endogenous].tolist())

    def _get_for_covariance[T](self, summary_type: type[T], covariance: Covariance, compute: Callable[[], T]) -> T:
        """Return `compute()`, which is remembered and saved if `covariance` is the model's own."""
        default = resolve_covariance(self)
        is_own = covariance is default or (covariance.is_ordinary and default.is_ordinary)
        return self.get_or_compute_summary(summary_type, compute) if is_own else compute()

    def _build_effects_estimator(self, covariance: Covariance) -> EffectsEstimator:
        first_stage, rows = self._get_first_stage(), self.get_fitting_data()
        to_structural = FrameConverter.from_designs(first_stage.basis.design, rows.design)
        evaluate_responses = build_response_evaluator(self.basis, first_stage.is_endogenous)

        def estimate_effects(weights: Floats) -> InstrumentEffects:
            regression = _InstrumentRegression(
                spec=self.spec,
                data_name=self.data_name,
                basis=first_stage.basis,
                r_factor=first_stage.combine_responses(weights),
                counts=self.counts,
                fitting_data=FittingData(first_stage.basis.design, rows.source),
                compute_response=lambda frame: weights @ evaluate_responses(to_structural(frame)),
            )
            with capture_warnings():  # they would be about coefficients that the user never sees
                errors = resolve_matching_covariance(regression, self, covariance)
            effects = regression.estimate_coefficients(errors)[first_stage.is_excluded & regression.is_estimable]
            statistic = effects.compute_wald_statistic() / len(effects)
            vcov = effects.compute_vcov() / errors.compute_wald_scale(effects.jacobian)
            return InstrumentEffects(effects.value, vcov, errors.compute_df(effects.jacobian), statistic)

        return estimate_effects

    # Printing

    def describe_method(self, response_name: str) -> str:
        return f"Instrumental-variable regression of {response_name}, by two-stage least squares"

    def run_specific_checks(self) -> tuple[ModelCheck, ...]:
        tests = self.test_first_stage(resolve_covariance(self))
        return tuple(self._check_strength(*test) for test in zip(*tests[:3], strict=True) if not math.isnan(test[1]))

    def _check_strength(self, name: str, statistic: float, p_value: float) -> ModelCheck:
        is_weak = statistic < _MIN_FIRST_STAGE_F
        remedy = 'Use confint(m, method="anderson-rubin").' if self.has_anderson_rubin_set else "Find stronger ones."
        return ModelCheck(
            f"instruments for {name}",
            "problem" if is_weak else "ok",
            f"the first-stage F is {format_number(round_significant(statistic, 3))}, which is "
            f"{'below' if is_weak else 'at least'} the usual minimum of {_MIN_FIRST_STAGE_F}",
            f"The instruments for {name} are weak, so its standard error and t test are unreliable. {remedy}",
            f"The instruments say little about {name}, so its estimate is poorly determined and may be biased.",
            float(statistic),
            float(p_value),
        )

    def write_specific_sentences(self, labels: Mapping[str, str]) -> tuple[str, ...]:
        tests = self.test_first_stage(resolve_covariance(self))
        names = format_list([labels.get(name, name) for name in tests.names])
        statistics = format_list([format_number(round_significant(value, 3)) for value in tests.statistics])
        validity = (
            "its interval is Anderson and Rubin's, which holds even if they are weak"
            if self.has_anderson_rubin_set
            else "the intervals hold only if they are strong"
        )
        return (
            f"The effect of {names} is estimated with instruments (first-stage F = {statistics}), and {validity}. It "
            "assumes that the instruments are related to the response in no other way.",
        )

    def get_summary_attributes(self, covariance: Covariance) -> Mapping[str, Callable[[], Any]]:
        def build_first_stage_frame() -> pd.DataFrame:
            tests = self.test_first_stage(covariance)
            columns = {"statistic": tests.statistics, "df": tests.instrument_count, "p_value": tests.p_values}
            return pd.DataFrame(columns, index=list(tests.names))

        return {**super().get_summary_attributes(covariance), "first_stage": build_first_stage_frame}

    def format_summary(self, tests: Floats, headers: Sequence[str], covariance: Covariance) -> Sequence[DocumentBlock]:
        first_stage = self.test_first_stage(covariance)
        lines = (
            f"First-stage F-statistic for {name}: {format_number(round_significant(statistic, 4))} on "
            f"{first_stage.instrument_count} DF,  p-value: {format_number(round_significant(p_value, 4))}"
            for name, statistic, p_value in zip(*first_stage[:3], strict=True)
        )
        return [*super().format_summary(tests, headers, covariance), Lines(tuple(lines))]

    @property
    def notes(self) -> tuple[str, ...]:
        return "Estimated by two-stage least squares.", *super().notes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _InstrumentRegression(LinearModel):
    """The regression of `compute_response(frame)` on all the instruments."""

    compute_response: Callable[[ModelFrame], Floats]

    def build_working_evaluator(self) -> Callable[[ModelFrame], WorkingResiduals]:
        compute_working, compute_response = super().build_working_evaluator(), self.compute_response
        return lambda frame: compute_working(replace(frame, response=compute_response(frame), offset=None))


class _ConvertedProduct(DesignProduct):
    """A product with the instruments, evaluated on structural frames."""

    def __init__(self, product: DesignProduct, convert_frame: FrameConverter) -> None:
        self.output_count, self._product, self._convert_frame = product.output_count, product, convert_frame

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Floats]]:
        return self._product.iter_chunks(self._convert_frame(frame))

    def compute_weighted_sums(self, frame: ModelFrame, weights: scipy.sparse.csc_array) -> Floats:
        return self._product.compute_weighted_sums(self._convert_frame(frame), weights)
