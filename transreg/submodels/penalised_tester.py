"""Term tests for a gam, as in mgcv's `anova`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from transreg.columns import Codes
from transreg.errors import TransregError
from transreg.estimators.gam.model import AdditiveModel
from transreg.formula import Terms
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.submodels.scope import SubmodelFactory, add_terms, get_term_keys
from transreg.submodels.term_sums_of_squares import group_terms_by_column
from transreg.submodels.term_tester import Hypothesis, TermTest, TermTestMethod
from transreg.submodels.wald_tester import WaldTester

_MIN_DF = 0.05  # a smaller difference is that between two estimates of the same smoothness


@dataclass(frozen=True, eq=False)
class PenalisedTester(WaldTester):
    """Wald tests in which a smooth has its reference degrees of freedom. No test is sequential."""

    notes = ("Each term is tested with all the others in the model. The tests of smooths are approximate.",)

    def test_terms(self, hypothesis: Hypothesis, test: str | None) -> list[TermTest]:
        model = _as_additive_model(self.model)
        design = model.design
        if hypothesis == "variable":
            groups = group_terms_by_column(design).items()
            return [self._test_positions(positions)._replace(label=name) for name, positions in groups]
        smooth_count = len({curve.variable for curve in model.curves})
        parametric_count = len(design.terms.terms) - smooth_count
        if hypothesis != 1 and any(len(term) > 1 for term in design.terms.terms):
            rows = super().test_terms(hypothesis, test)
            rows = rows[: len(rows) - smooth_count]
        else:
            rows = self.test_removal(range(parametric_count), test)
        columns = np.arange(design.width)
        return rows + [self._test_columns(columns[curve.columns])._replace(label=curve.label) for curve in model.curves]

    def test_removal(self, positions: Sequence[int], test: str | None) -> list[TermTest]:
        labels = self.model.design.terms.labels
        return [self._test_positions([position])._replace(label=labels[position]) for position in positions]

    def test_addition(
        self, submodels: SubmodelFactory, scope: Terms, positions: Sequence[int], test: str | None
    ) -> list[TermTest]:
        rows = []
        for position in positions:
            terms = add_terms(self.model.design.terms, scope, [position])
            extended = submodels.fit_design(submodels.build_design(terms))
            index = get_term_keys(extended.design.terms).index(get_term_keys(scope)[position])
            rows += PenalisedTester(extended, self.select_covariance(extended)).test_removal([index], test)
        return rows

    def _compare_nested(self, small: FittedModel, large: FittedModel, test: str | None) -> TermTest:
        """Test the terms that only `large` has."""
        small_keys, large_keys = (get_term_keys(model.design.terms) for model in (small, large))
        added = [position for position, key in enumerate(large_keys) if key not in small_keys]
        if test is None:
            return TermTest(df=small.statistics.residual_df - large.statistics.residual_df)
        if not (set(small_keys) <= set(large_keys) and isinstance(large, AdditiveModel)):
            raise TransregError(
                "a Wald test of gams needs a larger model that has every term of the smaller. To test for curvature, "
                "compare y ~ x with y ~ x + s(x), or use compare()."
            )
        return PenalisedTester(large, self.select_covariance(large))._test_positions(added)

    def _test_positions(self, positions: Sequence[int]) -> TermTest:
        blocks = self.model.design.non_intercept_blocks
        return self._test_columns(np.array([column for k in positions for column in blocks[k].columns], np.intp))

    def _test_columns(self, columns: Codes) -> TermTest:
        result = _as_additive_model(self.model).run_joint_test(columns, self.covariance)
        return TermTest("", result.ref_df, result.statistic, result.denominator_df, p_value=result.p_value)


@dataclass(frozen=True, eq=False)
class PenalisedDevianceTester(PenalisedTester):
    """Compares models by their deviances, on degrees of freedom that allow for smoothing bias and selection."""

    method = TermTestMethod.DEVIANCE

    def get_residual_df(self, model: FittedModel) -> float:
        return model.comparison_df if isinstance(model, AdditiveModel) else model.statistics.residual_df

    def _compare_nested(self, small: FittedModel, large: FittedModel, test: str | None) -> TermTest:
        if test == "Rao":
            self.model.require_capability(Capability.UNPENALISED_FIT, 'test="Rao"')
        df = self.get_residual_df(small) - self.get_residual_df(large)
        statistics, difference = self.model.statistics, small.statistics.deviance - large.statistics.deviance
        if test is None or df < _MIN_DF or difference < 0:
            return TermTest(df=df, difference=difference)
        denominator_df = self.get_residual_df(self.model) if math.isfinite(statistics.reference_df) else math.inf
        return TermTest("", df, difference / statistics.dispersion, denominator_df, difference)


def _as_additive_model(model: FittedModel) -> AdditiveModel:
    assert isinstance(model, AdditiveModel)
    return model
