"""Term tests that compare the deviances of nested fits: from one R factor for least squares, and by IRLS for a glm."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from transreg.columns import Floats
from transreg.estimators.glm.model import GeneralisedModel
from transreg.formula import Terms
from transreg.models.fit_statistics import divide_or_nan
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel
from transreg.solvers.glm.irls import enable_frame_cache
from transreg.submodels.nesting import compute_score_statistic
from transreg.submodels.scope import SubmodelFactory, add_terms, remove_terms
from transreg.submodels.term_sums_of_squares import (
    CHANGES_BY_HYPOTHESIS,
    centre_contrasts,
    compute_group_changes,
    find_containing_terms,
    group_terms_by_column,
)
from transreg.submodels.term_tester import Hypothesis, TermTest, TermTester, TermTestMethod, suppress_p_values

# Relative differences in deviance below these mean that two models are parametrisations of the same fit.
_RSS_TOLERANCE = 1e-12
_DEVIANCE_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class RefitTester(TermTester):
    """Turns the deviances of submodels into R's statistics. Subclasses compute the deviances."""

    model: RFactorModel

    @property
    @abstractmethod
    def error_term(self) -> tuple[float, float]:
        """The sum of squares and the df that estimate the error variance in F tests of types 2 and 3."""

    def test_terms(self, hypothesis: Hypothesis, test: str | None) -> list[TermTest]:
        rows = self._compare_terms(hypothesis, test)
        if test == "F" and hypothesis != 1:
            dispersion, denominator_df = divide_or_nan(*self.error_term), self.error_term[1]
            rows = [_scale_difference(row, dispersion, denominator_df) for row in rows]
        else:
            rows = [self._scale_by_dispersion(row, test) for row in rows]
        return suppress_p_values(rows, self.model.breakpoint_terms)

    def test_removal(self, positions: Sequence[int], test: str | None) -> list[TermTest]:
        deviance, residual_df = self.model.statistics.deviance, self.model.statistics.residual_df
        rows = self._remove_terms(positions, test)
        rows = [self._test_single_term(row, test, deviance, residual_df) for row in rows]
        return suppress_p_values(rows, self.model.breakpoint_terms)

    def test_addition(
        self, submodels: SubmodelFactory, scope: Terms, positions: Sequence[int], test: str | None
    ) -> list[TermTest]:
        # Submodels treat breakpoints as known, but their degrees of freedom were spent.
        residual_df = self.model.statistics.residual_df - len(submodels.breakpoint_terms)
        rows = self._add_terms(submodels, scope, positions, test)
        return [self._test_single_term(row, test, row.deviance, residual_df - row.df) for row in rows]

    def compute_aic(self, deviances: ArrayLike, parameter_counts: ArrayLike, penalty: float) -> Floats:
        """Return R's extractAIC of fits to the model's rows: -2 log L + `penalty` * parameters + a constant."""
        return self._compute_misfit(deviances) + penalty * np.asarray(parameter_counts, float)

    @np.errstate(all="ignore")
    def _compute_misfit(self, deviances: ArrayLike) -> Floats:
        """Return -2 log L up to a constant, at the dispersion of `model`. As in R, rows of zero weight count."""
        row_count, values = self.model.counts.fitted, np.asarray(deviances, float)
        if self.model.response_model.is_gaussian:
            return row_count * np.log(values / row_count)  # type: ignore[no-any-return]
        return values / self.model.likelihood_ratio_scale  # type: ignore[no-any-return]

    def _scale_by_dispersion(self, row: TermTest, test: str | None) -> TermTest:
        if test is None:
            return row
        scale, denominator_df = self.model.likelihood_ratio_scale, self.model.statistics.reference_df
        return _scale_difference(row, scale, denominator_df, uses_score=test == "Rao")

    def _test_single_term(self, row: TermTest, test: str | None, deviance: float, residual_df: float) -> TermTest:
        """Return `row` with the statistic of R's drop1 and add1. `deviance` and `residual_df` are the larger fit's."""
        if test is None:
            return row
        deviance = deviance if deviance > 0 else math.nan
        if test == "F":
            return _scale_difference(row, divide_or_nan(deviance, residual_df), residual_df)
        if test != "Rao" and self.model.response_model.is_gaussian:
            return row._replace(statistic=self.model.counts.fitted * math.log1p(row.difference / deviance))
        numerator = row.score if test == "Rao" else row.difference
        return row._replace(statistic=divide_or_nan(numerator, self.model.likelihood_ratio_scale))

    @abstractmethod
    def _compare_terms(self, hypothesis: Hypothesis, test: str | None) -> list[TermTest]:
        """Return the rows of `test_terms`, without statistics."""

    @abstractmethod
    def _remove_terms(self, positions: Sequence[int], test: str | None) -> list[TermTest]:
        """Return the rows of `test_removal`, without statistics."""

    @abstractmethod
    def _add_terms(
        self, submodels: SubmodelFactory, scope: Terms, positions: Sequence[int], test: str | None
    ) -> list[TermTest]:
        """Return the rows of `test_addition`, without statistics."""


@dataclass(frozen=True, eq=False)
class SumsOfSquaresTester(RefitTester):
    """Exact least-squares submodels, read from the R factor without a pass."""

    method = TermTestMethod.SUMS_OF_SQUARES

    @property
    def error_term(self) -> tuple[float, float]:
        return self.model.statistics.deviance, self.model.statistics.residual_df

    def _compare_terms(self, hypothesis: Hypothesis, test: str | None) -> list[TermTest]:
        return [
            TermTest(label, change.df + self._count_row_breakpoints(label, hypothesis), difference=change.difference)
            for label, change in CHANGES_BY_HYPOTHESIS[hypothesis](self.model).items()
        ]

    def _remove_terms(self, positions: Sequence[int], test: str | None) -> list[TermTest]:
        labels = [self.model.design.terms.labels[position] for position in positions]
        changes = compute_group_changes(self.model, [[position] for position in positions])
        return [
            TermTest(label, df + self.model.breakpoint_terms.count(label), difference=difference, deviance=deviance)
            for label, (df, difference, deviance) in zip(labels, changes, strict=True)
        ]

    def _add_terms(
        self, submodels: SubmodelFactory, scope: Terms, positions: Sequence[int], test: str | None
    ) -> list[TermTest]:
        changes = submodels.compute_additions(self.model, scope, positions)
        return [
            TermTest(scope.labels[position], df, difference=difference, deviance=deviance)
            for position, (df, difference, deviance) in zip(positions, changes, strict=True)
        ]

    def _compare_nested(self, small: FittedModel, large: FittedModel, test: str | None) -> TermTest:
        df, difference = _subtract_fits(small, large)
        if not df and abs(difference) <= _RSS_TOLERANCE * large.statistics.deviance:
            difference = 0.0
        return self._scale_by_dispersion(TermTest(df=df, difference=difference), test)


@dataclass(frozen=True, eq=False)
class DevianceTester(RefitTester):
    """Likelihood-ratio and score tests of a glm, with one IRLS fit per submodel. As in R, any theta is fixed."""

    model: GeneralisedModel

    method = TermTestMethod.DEVIANCE

    @property
    def error_term(self) -> tuple[float, float]:
        return self.model.pearson_statistic, self.model.dispersion_df

    def compute_aic(self, deviances: ArrayLike, parameter_counts: ArrayLike, penalty: float) -> Floats:
        model = self.model
        constant = -2 * model.log_likelihood + 2 * int(model.family.has_dispersion_in_likelihood)
        constant -= float(self._compute_misfit(model.statistics.deviance))
        with np.errstate(invalid="ignore"):  # a perfect fit gives inf - inf
            return super().compute_aic(deviances, parameter_counts, penalty) + constant

    def _compare_terms(self, hypothesis: Hypothesis, test: str | None) -> list[TermTest]:
        """A sequential table starts with a row for the null model."""
        if hypothesis != 1:
            return [_compare_fits(label, *pair, None) for label, pair in self._fit_marginal_pairs(hypothesis).items()]
        labels, rows = self.model.design.terms.labels, enable_frame_cache(self.model.get_fitting_data())
        fits = [self.model.fit_without_terms(range(count, len(labels)), rows) for count in range(len(labels) + 1)]
        steps = (self.compare_with(small, large, test) for small, large in pairwise(fits))
        return [
            TermTest("NULL", deviance=fits[0].statistics.deviance, residual_df=fits[0].statistics.residual_df),
            *(step._replace(label=label) for label, step in zip(labels, steps, strict=True)),
        ]

    def _fit_marginal_pairs(self, hypothesis: Hypothesis) -> dict[str, tuple[GeneralisedModel, GeneralisedModel]]:
        """Return, for each row, the fits without and with the terms that it tests."""
        model, terms = self.model, self.model.design.terms
        if hypothesis == "variable":
            submodels, pairs = SubmodelFactory(model), {}
            for name, positions in group_terms_by_column(model.design).items():
                design = submodels.build_design(remove_terms(terms, positions))
                pairs[name] = model.fit_other_basis(*submodels.build_rows_and_basis(design)), model
            return pairs
        if hypothesis == 3 and any(variable.is_factor for variable in model.design.variables):
            model = model.fit_other_basis(*SubmodelFactory(model).build_rows_and_basis(centre_contrasts(model.design)))
        rows = enable_frame_cache(model.get_fitting_data())
        excluded_by_term = find_containing_terms(terms) if hypothesis == 2 else [frozenset()] * len(terms.labels)
        larger_fits = {excluded: model.fit_without_terms(excluded, rows) for excluded in set(excluded_by_term)}
        return {
            label: (model.fit_without_terms(excluded | {position}, rows), larger_fits[excluded])
            for position, (label, excluded) in enumerate(zip(terms.labels, excluded_by_term, strict=True))
        }

    def _remove_terms(self, positions: Sequence[int], test: str | None) -> list[TermTest]:
        model, rows, results = self.model, enable_frame_cache(self.model.get_fitting_data()), []
        for position in positions:
            reduced = model.fit_without_terms([position], rows)
            result = _compare_fits(model.design.terms.labels[position], reduced, model, test)
            results.append(result._replace(deviance=reduced.statistics.deviance))
        return results

    def _add_terms(
        self, submodels: SubmodelFactory, scope: Terms, positions: Sequence[int], test: str | None
    ) -> list[TermTest]:
        model, results = self.model, []
        for position in positions:
            design = submodels.build_design(add_terms(model.design.terms, scope, [position]))
            extended = model.fit_other_basis(*submodels.build_rows_and_basis(design))
            results.append(_compare_fits(scope.labels[position], model, extended, test))
        return results

    def _compare_nested(self, small: FittedModel, large: FittedModel, test: str | None) -> TermTest:
        df, difference = _subtract_fits(small, large)
        if abs(difference) <= _DEVIANCE_TOLERANCE * large.statistics.deviance:
            difference = 0.0
        score = compute_score_statistic(small, large) if test == "Rao" else math.nan
        return self._scale_by_dispersion(TermTest(df=df, difference=difference, score=score), test)


def _subtract_fits(small: FittedModel, large: FittedModel) -> tuple[float, float]:
    """Return the residual df and the deviance of `small`, less those of `large`."""
    return (
        small.statistics.residual_df - large.statistics.residual_df,
        small.statistics.deviance - large.statistics.deviance,
    )


def _compare_fits(label: str, small: GeneralisedModel, large: GeneralisedModel, test: str | None) -> TermTest:
    """Return the row for a submodel of `large`. A negative difference is convergence error, and becomes zero."""
    df, difference = _subtract_fits(small, large)
    return TermTest(
        label,
        df,
        difference=max(difference, 0.0) if df else 0.0,
        deviance=large.statistics.deviance,
        score=compute_score_statistic(small.get_uncorrected_model(), large) if test == "Rao" else math.nan,
    )


def _scale_difference(row: TermTest, dispersion: float, denominator_df: float, uses_score: bool = False) -> TermTest:
    """Return `row` with the statistic difference / `dispersion`, or NaN if `df` is zero or the larger fit is worse."""
    statistic = divide_or_nan(row.score if uses_score else row.difference, dispersion)
    return row._replace(statistic=statistic if row.df and statistic >= 0 else math.nan, denominator_df=denominator_df)
