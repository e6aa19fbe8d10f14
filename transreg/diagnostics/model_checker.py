"""Conversion of residual statistics to check results, each with a status and a finding."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from transreg.diagnostics import omitted_terms, panel, residual_statistics
from transreg.diagnostics.dependence import MIN_AUTOCORRELATION, MIN_DESIGN_EFFECT, DependenceChecker
from transreg.diagnostics.omitted_terms import OmittedTerm
from transreg.diagnostics.residual_statistics import (
    FIRST_PREDICTOR_INDEX,
    MODERATE_COOKS_DISTANCE,
    POSSIBLE_P_VALUE,
    PROBLEM_P_VALUE,
    CheckedPredictor,
    CheckStatistic,
    RankedRow,
    ResidualStatistics,
)
from transreg.diagnostics.response_kind import ResponseKind, ResponseSummary, classify_response, summarise_response
from transreg.errors import format_count, format_list
from transreg.linalg.distributions import compute_chi_squared_p_value
from transreg.matrix.model_spec import NeweyWest
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.printing import format_number, round_significant
from transreg.transforms.expression import get_input_columns

MIN_RESIDUAL_DF = 3
GROSS_RSS_FRACTION = 0.3  # one row with this share of the residual sum of squares distorts every other check
ERROR_TOPICS = {"dependence": "dependence", "dispersion": "dispersion", "trend": "spread", "spread": "spread"}

_MIN_NORMALITY_ROWS = 8
_MAX_REFITS = 4
_MAX_LISTED_PREDICTORS = 12  # with more predictors, those without curvature are reported in one row
# The smallest effect sizes of practical importance.
_MIN_VARIANCE_FRACTION, _MIN_BINARY_VARIANCE_FRACTION = 0.01, 0.003  # a binary response's variance is mostly noise
_MIN_VARIANCE_VARIATION = 0.2  # the coefficient of variation of the variance
_MIN_ZERO_RATIO = 1.1
_MIN_DISPERSION_RATIO = 1.2
_MIN_SKEWNESS, _MIN_EXCESS_KURTOSIS = 0.5, 1.0
_LARGE_COOKS_DISTANCE = 1.0
_MIN_SHARE_OF_LARGEST = 0.1  # a row far less unusual than the worst may only reflect how that one distorts the fit
_NO_STATISTIC = CheckStatistic(math.nan, math.nan, math.nan)


class CheckResult(NamedTuple):
    """The result of one check. `topic` is its category; `subjects` are the predictor, term or rows concerned.

    `predictor_names` are the predictors whose effects a problem puts in doubt, without labels.
    """

    topic: str
    check: str
    status: str
    test: CheckStatistic
    finding: str
    subjects: tuple[str, ...] = ()
    predictor_names: tuple[str, ...] = ()

    @property
    def is_violation(self) -> bool:
        return self.status in ("possible", "problem")


@dataclass(frozen=True, eq=False)
class ModelChecker:
    """Runs the checks of `model`, computing each summary on first use. `labels` maps column names to display names."""

    model: FittedModel
    labels: Mapping[str, str]

    def get_label(self, name: str) -> str:
        return self.labels.get(name, name)

    @cached_property
    def response_summary(self) -> ResponseSummary:
        return summarise_response(self.model)

    @cached_property
    def response_kind(self) -> ResponseKind | None:
        return classify_response(self.model, self.response_summary)

    @cached_property
    def predictors(self) -> list[CheckedPredictor]:
        return residual_statistics.list_checked_predictors(self.model.design)

    @cached_property
    def residual_summary(self) -> ResidualStatistics:
        """The summary, with Cook's distances divided by any overdispersion, as they are in a quasi family."""
        summary, test = residual_statistics.summarise_residuals(self.model, self.predictors), self.dispersion_test
        dispersion = max(test.effect_size, 1) if test and test.p_value < POSSIBLE_P_VALUE else 1
        return summary._replace(influential=[row._replace(value=row.value / dispersion) for row in summary.influential])

    @cached_property
    def dispersion_test(self) -> CheckStatistic | None:
        return residual_statistics.compute_dispersion_test(self.model)

    @cached_property
    def interaction_terms(self) -> tuple[list[OmittedTerm], bool]:
        return omitted_terms.build_interaction_terms(self.model, self.predictors, self.residual_summary)

    @cached_property
    def dependence(self) -> DependenceChecker:
        return DependenceChecker(self.model, self.predictors, self.residual_summary)

    @property
    def allows_heteroscedasticity(self) -> bool:
        return bool(self.model.spec.cluster) or self.model.spec.vcov is not None

    @property
    def can_test_omitted_terms(self) -> bool:
        return all(map(self.model.has_capability, (Capability.OMITTED_TERM_TESTS, Capability.CONDITIONAL_MEAN)))

    def list_columns(self, predictor: CheckedPredictor) -> tuple[str, ...]:
        """Return the data columns that `predictor` is computed from."""
        variables = (self.model.design.variables[index] for index in predictor.variable_indices)
        return tuple(dict.fromkeys(name for variable in variables for name in get_input_columns(variable.expr)))

    @cached_property
    def results(self) -> list[CheckResult]:
        """The result of every applicable check, in display order."""
        return [
            *self._check_response_kind(),
            *self._check_separation(),
            *self._check_adoption_dates(),
            *self.mean_results,
            *self._specific_results,
            *self._check_zeros(),
            *self._error_results,
            *self._check_normality(),
            *self._check_unusual_rows(),
        ]

    @cached_property
    def mean_results(self) -> list[CheckResult]:
        """The results for curvature and interactions. They do not depend on the order of the rows."""
        return list(self._check_omitted_terms()) if self.can_test_omitted_terms else []

    @cached_property
    def error_problem(self) -> str:
        """The most serious problem that the errors do not allow for: "dependence", "dispersion", "spread" or ""."""
        topics = {result.topic for result in self._error_results if result.status == "problem"}
        if self.response_kind and self.response_kind.is_certain and not self.allows_heteroscedasticity:
            topics.add("spread")  # the variance of a count or a proportion changes with its mean
        return next((problem for topic, problem in ERROR_TOPICS.items() if topic in topics), "")

    @cached_property
    def advised_errors(self) -> tuple[str | NeweyWest | None, tuple[str, ...]]:
        """The `vcov` and `cluster` that allow for `error_problem`, unless the model has errors of its own choice."""
        if not self.error_problem or self.allows_heteroscedasticity or self.model.random_effect_groups:
            return None, ()
        if self.error_problem != "dependence":
            return self.robust_type, ()
        labels = tuple(factor.group_expression for factor in self.dependence.cluster_factors)
        return None if labels else NeweyWest(None, None), labels

    @property
    def robust_type(self) -> str:
        """ "HC3", or "HC1" if the leverages that it needs would cost too much."""
        evaluator = residual_statistics.build_influence_evaluator(self.model)
        # Model kind: only absorbed factors can make leverages unavailable.
        return "HC1" if self.model.design.absorbed and evaluator.level_projection is None else "HC3"

    @cached_property
    def unhandled_predictors(self) -> list[CheckedPredictor]:
        """The predictors whose errors, the model's own or else the advised ones, miss a problem of dependence."""
        if self.error_problem != "dependence" or self.model.random_effect_groups:
            return []
        spec = self.model.spec
        vcov, cluster = (spec.vcov, spec.cluster) if self.allows_heteroscedasticity else self.advised_errors
        factors = self.dependence.list_dependent_factors()
        if self.allows_heteroscedasticity and not all(map(self._allows_group_dependence, factors)):
            return self.predictors
        return self.dependence.list_unhandled_predictors(vcov, bool(cluster))

    @cached_property
    def unusual_rows(self) -> list[RankedRow]:
        """The rows that may decide an effect: those reported as influential, and any gross outlier."""
        summary = self.residual_summary
        rows = _select_influential_rows(summary)
        outlier_results = (result for result in self.results if result.topic == "outliers" and result.is_violation)
        if any(result.test.effect_size >= GROSS_RSS_FRACTION for result in outlier_results):
            outliers = residual_statistics.find_outliers(self.model, summary)
            rows += [row for row in outliers if row.value**2 >= _MIN_SHARE_OF_LARGEST * outliers[0].value ** 2]
        return list({row.position: row for row in rows}.values())

    @cached_property
    def _error_results(self) -> list[CheckResult]:
        return [*self._check_dispersion(), *self._check_variance(), *self._check_dependence()]

    @cached_property
    def _specific_results(self) -> list[CheckResult]:
        return [
            CheckResult(
                "specific",
                check.check,
                check.status,
                CheckStatistic(check.statistic, check.p_value, check.size),
                check.finding,
                (check.advice, check.implication),
                check.curved_predictors,
            )
            for check in self.model.run_specific_checks()
        ]

    def _check_adoption_dates(self) -> Iterator[CheckResult]:
        summary, terms = self.residual_summary, self.model.design.terms.terms
        for index, predictor in enumerate(self.predictors, FIRST_PREDICTOR_INDEX):
            interacted = {k for term in terms if set(term) & set(predictor.variable_indices) for k in term}
            partners = {
                other.name: summary.is_two_valued(other_index)
                for other_index, other in enumerate(self.predictors, FIRST_PREDICTOR_INDEX)
                if interacted.intersection(other.variable_indices)
            }
            has_effect_by_level = any(other.level_count > 2 for other in self.predictors if other.name in partners)
            if not summary.is_two_valued(index) or has_effect_by_level:  # such a model can separate the cohorts
                continue
            low, high = summary.minima[index], summary.maxima[index]
            if (date_count := panel.count_adoption_dates(self.model, predictor, low, high)) > 1:
                name = self.get_label(predictor.name)
                finding = f"{name} starts at {date_count} different times, so treated units serve as controls"
                yield CheckResult(
                    "staggered",
                    "staggered adoption",
                    "problem",
                    _NO_STATISTIC,
                    finding,
                    (name,),
                    tuple(dict.fromkeys([predictor.name, *filter(partners.get, partners)])),
                )

    def _check_zeros(self) -> Iterator[CheckResult]:
        if outcome := residual_statistics.compute_zero_test(self.model):
            test, zero_count = outcome
            finding = f"{zero_count:,} counts are zero, where the model expects {zero_count / test.effect_size:,.0f}"
            is_material, ok_finding = test.effect_size >= _MIN_ZERO_RATIO, "no more zeros than the model expects"
            yield _classify_result("zeros", "excess zeros", test, is_material, ok_finding, finding)

    def _check_response_kind(self) -> Iterator[CheckResult]:
        if self.response_kind and self.response_kind.is_certain:
            finding = f"{self.get_label(self.model.response_scale.variable)} {self.response_kind.evidence}"
            yield CheckResult("kind", "kind of response", "problem", _NO_STATISTIC, finding)

    def _check_separation(self) -> Iterator[CheckResult]:
        model = self.model
        if terms := [*map(self.get_label, model.separating_terms)]:
            rows = format_count(residual_statistics.count_separated_rows(model), "row")
            finding = f"the fit is exact in {rows}, which leaves no finite estimate for {format_list(terms)}"
            yield CheckResult("separation", "separation", "problem", _NO_STATISTIC, finding, tuple(terms))

    def _check_omitted_terms(self) -> Iterator[CheckResult]:
        """Yield the curvature and interaction checks. Significant terms are retested in a refit with robust errors."""
        model, dependence = self.model, self.dependence
        factors = [*dependence.list_dependent_factors(), *(result.factor for result in dependence.index_tests)]
        is_uneven = any(result.is_violation and result.topic != "dependence" for result in self._error_results)
        vcov = self.robust_type if is_uneven and not model.random_effect_groups else None
        cluster = factors[0].label if factors else None
        min_fraction = _MIN_BINARY_VARIANCE_FRACTION if self.response_summary.is_binary else _MIN_VARIANCE_FRACTION

        def run_tests(terms: list[OmittedTerm], adjusted_for: list[OmittedTerm]) -> dict[OmittedTerm, CheckStatistic]:
            tests = omitted_terms.compute_score_tests(model, terms, adjusted_for)
            significant_terms = (
                term
                for term, test in tests.items()
                if test.adjust_bonferroni(len(tests)).p_value < POSSIBLE_P_VALUE and test.effect_size >= min_fraction
            )
            if (
                vcov is not None
                or cluster is not None
                or self.allows_heteroscedasticity
                or not model.has_capability(Capability.SUMS_OF_SQUARES)
            ):
                for term in sorted(significant_terms, key=lambda term: tests[term].p_value)[:_MAX_REFITS]:
                    p_value = max(
                        tests[term].p_value, omitted_terms.compute_refitted_p_value(model, term, vcov, cluster)
                    )
                    tests[term] = tests[term]._replace(p_value=p_value)
            return {term: test.adjust_bonferroni(len(tests)) for term, test in tests.items()}

        covered_names = {name for result in self._specific_results for name in result.predictor_names}
        indexed = enumerate(self.predictors, FIRST_PREDICTOR_INDEX)
        covered_names |= {predictor.name for index, predictor in indexed if self.residual_summary.is_two_valued(index)}
        curvature_terms = omitted_terms.build_curvature_terms(self.predictors, self.residual_summary)
        curvature_tests = run_tests(
            [term for term in curvature_terms if term.predictor_names[0] not in covered_names], []
        )
        ok_finding = "no clear sign of a missed bend"
        listed_tests = {
            term: test
            for term, test in curvature_tests.items()
            if len(curvature_tests) <= _MAX_LISTED_PREDICTORS or test.p_value < POSSIBLE_P_VALUE
        }
        for term, test in listed_tests.items():
            finding = f"a missed bend explains {format_percentage(test.effect_size)} of the residual variance"
            name = self.get_label(term.predictor_names[0])
            yield _classify_result(
                "bend", f"curvature in {name}", test, test.effect_size >= min_fraction, ok_finding, finding, name
            )._replace(predictor_names=term.predictor_names)
        if unlisted_tests := [test for term, test in curvature_tests.items() if term not in listed_tests]:
            check = (
                f"curvature in {format_count(len(unlisted_tests), 'other predictor' if listed_tests else 'predictor')}"
            )
            yield CheckResult("bend", check, "ok", min(unlisted_tests, key=lambda test: test.p_value), ok_finding)
        # Adjust for curvature, which in one of two correlated predictors would be detected as their interaction.
        interaction_tests = run_tests(
            self.interaction_terms[0],
            [term for term, test in curvature_tests.items() if test.p_value < POSSIBLE_P_VALUE],
        )
        if interaction_tests:
            term, test = min(interaction_tests.items(), key=lambda pair: (pair[1].p_value, -pair[1].effect_size))
            a, b = map(self.get_label, term.predictor_names)
            finding = (
                f"an interaction of {a} and {b} explains {format_percentage(test.effect_size)} of the residual variance"
            )
            ok_finding = "no clear sign that one predictor's effect depends on another"
            yield _classify_result(
                "interaction",
                "interactions",
                test,
                test.effect_size >= min_fraction,
                ok_finding,
                finding,
                term.expression,
            )._replace(predictor_names=term.predictor_names)

    def _check_dispersion(self) -> Iterator[CheckResult]:
        if test := self.dispersion_test:
            ratio_text = f"{test.effect_size:,.0f}" if test.effect_size >= 100 else f"{test.effect_size:.3g}"
            family_name = self.model.response_model.family.name
            finding = f"the variance is {ratio_text} times what the {family_name} family assumes"
            is_material = not 1 / _MIN_DISPERSION_RATIO < test.effect_size < _MIN_DISPERSION_RATIO
            ok_finding = "the variance is about what the family assumes"
            check = "underdispersion" if test.effect_size < 1 and test.p_value < POSSIBLE_P_VALUE else "overdispersion"
            yield _mark_handled(
                _classify_result("dispersion", check, test, is_material, ok_finding, finding),
                self.allows_heteroscedasticity,
            )

    def _check_variance(self) -> Iterator[CheckResult]:
        # Residuals that are correlated with the predictors would look uneven even with a constant variance.
        if self.response_summary.is_binary or not self.model.has_capability(Capability.CONDITIONAL_MEAN):
            return
        fit_tests, predictor_tests = residual_statistics.compute_variance_tests(
            self.model, self.predictors, self.residual_summary
        )
        suffix = "" if self.model.response_model.is_gaussian else ", beyond what the family allows"

        def build_result(topic: str, check: str, test: CheckStatistic, ok_finding: str, finding: str) -> CheckResult:
            result = _classify_result(
                topic,
                check,
                test,
                abs(test.effect_size) >= _MIN_VARIANCE_VARIATION,
                f"no clear sign that {ok_finding}",
                finding + suffix,
            )
            return _mark_handled(result, self.allows_heteroscedasticity)

        if fit_tests:
            # A trend that is steeper at one end is still a trend.
            is_trend = len(fit_tests) == 1 or fit_tests[0].statistic >= fit_tests[1].statistic / 2
            test = fit_tests[0 if is_trend else 1].adjust_bonferroni(len(fit_tests))
            finding = (
                f"the variance {'rises' if test.effect_size > 0 else 'falls'} by "
                f"{format_percentage(abs(test.effect_size))} "
                "of its mean for each standard deviation of the fit"
                if is_trend
                else f"the variance is {'least' if test.effect_size > 0 else 'greatest'} at middling fitted values"
            )
            topic = "trend" if is_trend else "spread"
            yield build_result(topic, "non-constant variance", test, "the spread changes with the fit", finding)
        if predictor_tests and self.model.statistics.effective_df > 2:
            name, test = min(predictor_tests.items(), key=lambda pair: (pair[1].p_value, -pair[1].effect_size))
            finding = (
                f"the variance differs with {self.get_label(name)}, typically by {format_percentage(test.effect_size)} "
                f"of its mean"
            )
            yield build_result(
                "spread",
                "variance by predictors",
                test.adjust_bonferroni(len(predictor_tests)),
                "it changes with a predictor",
                finding,
            )

    def _check_dependence(self) -> Iterator[CheckResult]:
        dependence, spec = self.dependence, self.model.spec
        if test := dependence.serial_test:
            finding = f"each residual has a correlation of {test.effect_size:.2f} with the one before"
            is_material = abs(test.effect_size) >= MIN_AUTOCORRELATION
            ok_finding = "no clear sign that neighbouring rows are alike"
            result = _classify_result("dependence", "dependence", test, is_material, ok_finding, finding)
            can_handle = result.is_violation and (bool(spec.cluster) or isinstance(spec.vcov, NeweyWest))
            yield _mark_handled(
                result, can_handle and not dependence.list_unhandled_predictors(spec.vcov, bool(spec.cluster))
            )
        for factor, test, _ in [*dependence.unit_tests, *dependence.group_tests][:1]:
            name = self.get_label(factor.group_expression)
            design_effect = format_number(round_significant(test.effect_size, 2))
            finding = f"rows of the same {name} are alike, which multiplies a variance by {design_effect}"
            ok_finding = f"no clear sign that rows of the same {name} are alike"
            is_material = test.effect_size >= MIN_DESIGN_EFFECT
            result = _classify_result("dependence", "dependence in groups", test, is_material, ok_finding, finding)
            yield _mark_handled(result, result.is_violation and self._allows_group_dependence(factor))

    def _allows_group_dependence(self, factor: panel.GroupingFactor) -> bool:
        """Return whether the model's errors allow for dependence within the levels of `factor`."""
        spec = self.model.spec
        return panel.is_nested_in_clusters(self.model, factor) if spec.cluster else isinstance(spec.vcov, NeweyWest)

    def _check_normality(self) -> Iterator[CheckResult]:
        if (
            not self.model.response_model.is_gaussian
            or self.response_summary.is_binary
            or self.residual_summary.row_count < _MIN_NORMALITY_ROWS
        ):
            return
        skewness, excess = residual_statistics.compute_skewness_kurtosis(self.residual_summary)
        statistic = residual_statistics.compute_omnibus_statistic(self.residual_summary.row_count, skewness, excess)
        if is_skewed := abs(skewness) >= min(_MIN_SKEWNESS, abs(excess) * _MIN_SKEWNESS / _MIN_EXCESS_KURTOSIS):
            finding = f"the residuals are skewed to the {'right' if skewness > 0 else 'left'} (skewness {skewness:.2g})"
        else:
            finding = f"the residuals have {'heavy' if excess > 0 else 'light'} tails (excess kurtosis {excess:.3g})"
        test = CheckStatistic(
            statistic, float(compute_chi_squared_p_value(statistic, 2)), skewness if is_skewed else excess
        )
        is_material, ok_finding = (
            abs(skewness) >= _MIN_SKEWNESS or abs(excess) >= _MIN_EXCESS_KURTOSIS,
            "no clear sign of skewness or odd tails",
        )
        yield _classify_result("skew" if is_skewed else "tails", "normality", test, is_material, ok_finding, finding)

    def _check_unusual_rows(self) -> Iterator[CheckResult]:
        model, summary = self.model, self.residual_summary
        if (
            model.response_model.is_gaussian
            and not self.response_summary.is_binary
            and (tests := residual_statistics.compute_outlier_tests(model, summary))
        ):
            names = [row.name for row in residual_statistics.find_outliers(model, summary)]
            largest = tests[0]._replace(p_value=min(test.p_value for test in tests[: len(names) or 1]))
            distance = f"{largest.statistic:.0f}" if largest.statistic > 10 else f"{largest.statistic:.1f}"
            verb = "are up to" if len(names) > 1 else "is"
            finding = f"{format_row_labels(names)} {verb} {distance} standard deviations from the fit"
            ok_finding = "no row is further out than chance allows"
            yield _classify_result(
                "outliers",
                "outliers",
                largest,
                largest.effect_size >= _MIN_VARIANCE_FRACTION,
                ok_finding,
                finding,
                *names,
            )
        if not summary.influential:
            return
        cook, rows = (
            summary.influential[0].value,
            [row.name for row in _select_influential_rows(summary)],
        )
        influence_statistic = CheckStatistic(cook, math.nan, cook)
        if rows:
            size = f"Cook's distance {'up to ' if len(rows) > 1 else ''}{cook:,.{1 if cook >= 10 else 2}f}"
            finding = f"{format_row_labels(rows)} {'moves' if len(rows) == 1 else 'move'} the fit ({size})"
            yield CheckResult(
                "influence",
                "influence",
                "problem" if cook >= _LARGE_COOKS_DISTANCE else "possible",
                influence_statistic,
                finding,
                tuple(rows),
            )
        elif summary.leverage_one_count and not model.design.terms.absorbed:
            # Model kind: with absorbed factors, each singleton level has leverage 1 and affects no coefficient.
            finding = f"the fit is forced through {format_count(summary.leverage_one_count, 'row')} of leverage 1"
            yield CheckResult("leverage", "influence", "possible", influence_statistic, finding)
        else:
            finding = f"no single row moves the fit much (Cook's distance at most {cook:.2g})"
            yield CheckResult("influence", "influence", "ok", influence_statistic, finding)


def can_be_checked(model: FittedModel) -> bool:
    """Return whether `model` has enough residual variation for the checks."""
    return has_residuals(model) and not model.is_perfect and model.statistics.residual_df >= MIN_RESIDUAL_DF


def has_residuals(model: FittedModel) -> bool:
    # Model kind: a mixed model's deviance is -2 log-likelihood, whose sign depends on the response's units.
    return (model.statistics.sigma if model.random_effect_groups else model.statistics.deviance) > 0


def get_model_checker(model: FittedModel) -> ModelChecker:
    """Return the checker without labels that `diagnose`, `interpret` and `report` share."""
    return model.get_or_build(ModelChecker, lambda: ModelChecker(model, {}))


def _select_influential_rows(summary: ResidualStatistics) -> list[RankedRow]:
    largest = max((row.value for row in summary.influential), default=0)
    return [
        row for row in summary.influential if row.value >= max(MODERATE_COOKS_DISTANCE, _MIN_SHARE_OF_LARGEST * largest)
    ]


def format_row_labels(names: Sequence[str]) -> str:
    return f"{'rows' if len(names) > 1 else 'row'} {format_list(names)}"


def format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.0f}%" if fraction >= 0.095 else f"{100 * fraction:.2g}%"


def _classify_result(
    topic: str, check: str, test: CheckStatistic, is_material: bool, ok_finding: str, finding: str, *subjects: str
) -> CheckResult:
    """Return the result whose status follows from the p-value of `test` and from `is_material`."""
    if not test.p_value < POSSIBLE_P_VALUE:
        return CheckResult(topic, check, "ok", test, ok_finding)
    status = "negligible" if not is_material else "problem" if test.p_value < PROBLEM_P_VALUE else "possible"
    return CheckResult(topic, check, status, test, finding, subjects)


def _mark_handled(result: CheckResult, is_handled: bool) -> CheckResult:
    return result._replace(status="handled") if is_handled and result.is_violation else result
