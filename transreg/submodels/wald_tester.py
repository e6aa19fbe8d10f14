"""Term tests that need only the coefficients and their covariance, and so apply to every kind of model.

Each hypothesis is D'Q'X beta = 0, where X = QR is the design and the axes D are an orthonormal basis of the part of its
column space that the smaller model lacks. D depends on the design alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from transreg.columns import Floats
from transreg.covariance.wald import compute_complement_axes, estimate_effects, to_q_coordinates
from transreg.errors import TransregError
from transreg.formula import Terms
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel
from transreg.submodels.design_model import get_design_model
from transreg.submodels.nesting import compute_nested_axes
from transreg.submodels.scope import SubmodelFactory, add_terms, remove_terms
from transreg.submodels.term_sums_of_squares import (
    CHANGES_BY_HYPOTHESIS,
    centre_contrasts,
    compute_group_changes,
    find_containing_terms,
    group_terms_by_column,
    needs_recoding,
)
from transreg.submodels.term_tester import Hypothesis, TermTest, TermTester, TermTestMethod, suppress_p_values


@dataclass(frozen=True, eq=False)
class WaldTester(TermTester):
    """Wald tests, with denominator degrees of freedom from the covariance. The `test` argument does not affect them."""

    method = TermTestMethod.WALD

    def test_terms(self, hypothesis: Hypothesis, test: str | None) -> list[TermTest]:
        changes = CHANGES_BY_HYPOTHESIS[hypothesis](self._design_model)
        if hypothesis == 2:
            containers = find_containing_terms(self.model.design.terms)
            results = [self._test_marginal_term(position, sorted(others)) for position, others in enumerate(containers)]
        else:
            ranks = [change.df for change in changes.values()]
            results = [self._test_axes(axes) for axes in self._build_axes(hypothesis, ranks)]
        rows = [
            result._replace(label=label, df=change.df + self._count_row_breakpoints(label, hypothesis))
            for result, (label, change) in zip(results, changes.items(), strict=True)
        ]
        return suppress_p_values(rows, self.model.terms_without_wald_test)

    def test_removal(self, positions: Sequence[int], test: str | None) -> list[TermTest]:
        rows = []
        for position in positions:
            label = self.model.design.terms.labels[position]
            result = self._test_axes(self._build_removal_axes([position]))
            rows.append(result._replace(label=label, df=result.df + self.model.breakpoint_terms.count(label)))
        return suppress_p_values(rows, self.model.terms_without_wald_test)

    def test_addition(
        self, submodels: SubmodelFactory, scope: Terms, positions: Sequence[int], test: str | None
    ) -> list[TermTest]:
        """Each term is tested under the covariance of the model that includes it."""
        rows = []
        for position in positions:
            extended = submodels.fit_design(
                submodels.build_design(add_terms(self.model.design.terms, scope, [position]))
            )
            tester = WaldTester(extended, self.select_covariance(extended))
            result = tester._compare_nested(self.model, extended, "F")._replace(label=scope.labels[position])
            rows += suppress_p_values([result], extended.terms_without_wald_test)
        return rows

    def _compare_nested(self, small: FittedModel, large: FittedModel, test: str | None) -> TermTest:
        small_design, large_design = get_design_model(small), get_design_model(large)
        df = small_design.statistics.residual_df - large_design.statistics.residual_df
        if test is None or not df:
            return TermTest(df=df, denominator_df=self.covariance.df)
        return self._test_axes(*compute_nested_axes(small_design, large_design, self._design_model))._replace(df=df)

    @cached_property
    def _design_model(self) -> RFactorModel:
        return get_design_model(self.model)

    @cached_property
    def _design_columns(self) -> Floats:
        """Q'X, of shape (rank, coefficients)."""
        return to_q_coordinates(self._design_model, self._design_model.r_factor.raw[:, :-1])

    def _build_axes(self, hypothesis: Hypothesis, ranks: Sequence[int]) -> list[Floats]:
        """Return the axes of each row of type 1, type 3 or "variable", given the number of axes in `ranks`."""
        model, design = self._design_model, self.model.design
        if hypothesis == 1:  # the axes of Q are already sequential
            identity, stops = np.eye(model.solution.rank), model.solution.rank - sum(ranks) + np.cumsum(ranks)
            return [identity[:, stop - rank : stop] for stop, rank in zip(stops, ranks, strict=True)]
        if hypothesis == 3:
            centred = centre_contrasts(design)
            columns = to_q_coordinates(model, SubmodelFactory(model).build_design_columns(centred))
            reduced = (np.delete(columns, term.column_slice, axis=1) for term in centred.term_blocks)
        elif needs_recoding(design):
            submodels, groups = SubmodelFactory(model), group_terms_by_column(design).values()
            designs = (submodels.build_design(remove_terms(design.terms, group)) for group in groups)
            reduced = (
                to_q_coordinates(model, submodels.build_design_columns(reduced_design)) for reduced_design in designs
            )
        else:
            return [self._build_removal_axes(group) for group in group_terms_by_column(design).values()]
        return [compute_complement_axes(retained, rank) for retained, rank in zip(reduced, ranks, strict=True)]

    def _build_removal_axes(self, positions: Sequence[int]) -> Floats:
        """Return the axes that only the columns of the terms at `positions` span."""
        terms = self.model.design.non_intercept_blocks
        (change,) = compute_group_changes(self._design_model, [positions])
        removed = [column for position in positions for column in terms[position].columns]
        return compute_complement_axes(np.delete(self._design_columns, removed, axis=1), change.df)

    def _test_marginal_term(self, position: int, containers: Sequence[int]) -> TermTest:
        """Return car's type 2 test: the statistic of a term with its `containers`, less that of those alone.

        The denominator df is that of the term's axes, made orthogonal to those of the containers.
        """
        joint_axes = self._build_removal_axes([position, *containers])
        if not containers:
            return self._test_axes(joint_axes)
        container_axes = self._build_removal_axes(containers)
        statistic = self._test_axes(joint_axes).statistic - self._test_axes(container_axes).statistic
        rank = joint_axes.shape[1] - container_axes.shape[1]
        term_axes = joint_axes @ compute_complement_axes(joint_axes.T @ container_axes, rank)
        return self._test_axes(term_axes)._replace(statistic=max(statistic, 0.0))

    def _test_axes(self, axes: Floats, shift: Floats | float = 0.0) -> TermTest:
        """Return the test of H0: `axes`' (Q'X beta + `shift`) = 0."""
        if not axes.shape[1]:
            return TermTest(df=0, statistic=0.0, denominator_df=self.covariance.df)
        restrictions = self._estimate_restrictions(axes, shift)
        denominator_df = self.covariance.compute_df(restrictions.jacobian)
        return TermTest(
            df=axes.shape[1], statistic=restrictions.compute_wald_statistic(), denominator_df=denominator_df
        )

    def _estimate_restrictions(self, axes: Floats, shift: Floats | float) -> Estimate:
        if self._design_model is self.model:  # Q'X beta is then Q'y, which the R factor holds to full precision
            return estimate_effects(self._design_model, self.covariance, axes, shift)
        is_finite = np.isfinite(self.model.estimates)
        coefficients = self.model.estimate_coefficients(self.covariance)[is_finite]
        restrictions = coefficients.combine_linearly(axes.T @ self._design_columns[:, is_finite])
        return replace(restrictions, value=restrictions.value + np.broadcast_to(shift, len(axes)) @ axes)


@dataclass(frozen=True, eq=False)
class LikelihoodRatioTester(WaldTester):
    """Compares fitted models by 2 (log L1 - log L0), on the difference in their parameter counts."""

    method = TermTestMethod.LIKELIHOOD_RATIO

    def _compare_nested(self, small: FittedModel, large: FittedModel, test: str | None) -> TermTest:
        methods = {small.statistics.likelihood_method, large.statistics.likelihood_method}
        if "REML" in methods and (len(methods) > 1 or small.design.names != large.design.names):
            raise TransregError(
                "a REML likelihood is comparable only with another that has the same fixed effects. Refit the models "
                'by maximum likelihood, or pass test="Wald".'
            )
        df = large.statistics.parameter_count - small.statistics.parameter_count
        difference = 2 * (large.log_likelihood - small.log_likelihood)
        if test is None or df <= 0:
            return TermTest(df=df, difference=difference)
        return TermTest(df=df, statistic=max(difference, 0.0), difference=difference)
