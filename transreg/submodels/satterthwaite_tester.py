"""The term tests of lmerTest (Kuznetsova, Brockhoff and Christensen 2017), for estimates with their own df.

The denominator df of a joint test depends on the basis of its restrictions, so that basis is standardised as in SAS.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from transreg.columns import Codes, Contrast, Floats
from transreg.covariance.wald import compute_complement_axes, to_q_coordinates
from transreg.submodels.scope import SubmodelFactory
from transreg.submodels.term_sums_of_squares import find_containing_terms
from transreg.submodels.term_tester import Hypothesis, TermTest
from transreg.submodels.wald_tester import WaldTester

_TREATMENT = Contrast("contr.treatment")


@dataclass(frozen=True, eq=False)
class SatterthwaiteTester(WaldTester):
    """Wald F tests of terms. As in SAS, each hypothesis depends on the design alone, and the intercept has no row."""

    def test_terms(self, hypothesis: Hypothesis, test: str | None) -> list[TermTest]:
        if hypothesis == "variable":
            return super().test_terms(hypothesis, test)
        terms, rows = self.model.design.non_intercept_blocks, []
        for position, containers in enumerate(find_containing_terms(self.model.design.terms)):
            later = (
                range(position + 1, len(terms)) if hypothesis == 1 else self._select_containers(position, containers)
            )
            axes = self._build_term_axes(position, later, is_unweighted=hypothesis == 3)
            columns = terms[position].columns
            is_sequential = hypothesis == 1 or len(terms) == 1 or (hypothesis == 2 and bool(later))
            axes = self._standardise_axes(
                axes, columns, is_sequential, is_recoded=hypothesis == 3 and not is_sequential
            )
            rows.append(self._test_axes(axes)._replace(label=terms[position].label))
        return rows

    def _select_containers(self, position: int, interactions: Collection[int]) -> list[int]:
        """Return those `interactions` that add only factors to the term at `position`. A covariate is held at zero."""
        design = self.model.design
        terms = design.terms.terms
        return [
            other
            for other in sorted(interactions)
            if all(design.variables[index].is_factor for index in set(terms[other]).difference(terms[position]))
        ]

    def _build_term_axes(self, position: int, later: Sequence[int], is_unweighted: bool) -> Floats:
        """Return the axes of the term at `position`, adjusted for every term but those at `later`.

        They are orthogonal to the axes of `later`: over the rows, or if `is_unweighted` over the coefficients of a
        design with an indicator for every cell. The latter is Goodnight's (1980) type 3, which allows empty cells.
        """
        joint_axes = self._build_removal_axes([position, *later])
        if not later:
            return joint_axes
        later_axes = self._build_removal_axes(later)
        if is_unweighted:
            indicators = SubmodelFactory(self._design_model).build_indicator_columns([position, *later])
            cells = to_q_coordinates(self._design_model, indicators)
            later_axes = cells @ (cells.T @ later_axes)
        rank = joint_axes.shape[1] - later_axes.shape[1]
        return joint_axes @ compute_complement_axes(joint_axes.T @ later_axes, rank)  # type: ignore[no-any-return]

    def _standardise_axes(self, axes: Floats, columns: Codes, is_sequential: bool, is_recoded: bool) -> Floats:
        """Return a basis of `axes` whose restrictions have coefficient 1 on one each of the term's own `columns`.

        The other own coefficients are zero: the earlier ones if `is_sequential`, and otherwise all.
        """
        design, design_columns = self.model.design, self._design_columns
        if axes.shape[1] < 2 or axes.shape[1] != len(columns):
            return axes
        if is_recoded and any(variable.is_factor and variable.contrast != _TREATMENT for variable in design.variables):
            variables = tuple(replace(v, contrast=_TREATMENT) if v.is_factor else v for v in design.variables)
            if (recoded := replace(design, variables=variables)).slices == design.slices:
                recoded_columns = SubmodelFactory(self._design_model).build_design_columns(recoded)
                design_columns = to_q_coordinates(self._design_model, recoded_columns)
        rotation, triangle = np.linalg.qr(axes.T @ design_columns[:, columns])
        scaling = np.diag(1 / triangle.diagonal()) if is_sequential else np.linalg.inv(triangle).T
        return np.asarray(axes @ rotation @ scaling)

    def _test_axes(self, axes: Floats, shift: Floats | float = 0.0) -> TermTest:
        result = super()._test_axes(axes, shift)
        if axes.shape[1] < 2 or (approximation := self.covariance.df_approximation) is None:
            return result
        jacobian = self._estimate_restrictions(axes, shift).jacobian  # `Covariance.compute_df` would rescale it
        return result._replace(denominator_df=approximation.compute_joint_df(jacobian))
