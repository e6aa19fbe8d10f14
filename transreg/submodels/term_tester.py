"""The interface through which `anova`, `drop1`, `add1` and `step` test terms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, Literal, NamedTuple

from transreg.covariance.selection import resolve_covariance
from transreg.formula import Terms
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.submodels.scope import SubmodelFactory
from transreg.submodels.term_sums_of_squares import group_terms_by_column

type Hypothesis = Literal[1, 2, 3, "variable"]
"""The tests of one model: sequential (1), marginal (2), under sum contrasts (3), or by data column."""

type CovarianceSelector = Callable[[FittedModel], Covariance]


class TermTestMethod(Enum):
    SUMS_OF_SQUARES = auto()
    DEVIANCE = auto()
    LIKELIHOOD_RATIO = auto()
    WALD = auto()


class TermTest(NamedTuple):
    """One row of a table of tests: the comparison of two nested models. A quantity that does not apply is NaN."""

    label: str = ""
    df: float = math.nan

    statistic: float = math.nan
    """On the chi-squared scale. The F statistic is `statistic / abs(df)`, on `denominator_df`."""

    denominator_df: float = math.inf

    difference: float = math.nan
    """The deviance of the smaller model less that of the larger. For least squares it is the sum of squares."""

    deviance: float = math.nan
    """Of the model that the row describes, as is `residual_df`."""

    residual_df: float = math.nan

    score: float = math.nan
    """Rao's statistic times the dispersion."""

    p_value: float | None = None
    """Set where the F and chi-squared distributions do not apply. It is NaN if there is no valid test."""


@dataclass(frozen=True, eq=False)
class TermTester(ABC):
    """Tests of the terms of `model` under `covariance`. `select_covariance` gives that of any other model.

    `test` is "F", "Chisq" or "Rao", or None to skip any work that only the statistic needs.
    """

    model: FittedModel
    covariance: Covariance
    select_covariance: CovarianceSelector = resolve_covariance

    method: ClassVar[TermTestMethod]
    notes: ClassVar[tuple[str, ...]] = ()  # printed under the tests of one model

    @abstractmethod
    def test_terms(self, hypothesis: Hypothesis, test: str | None) -> list[TermTest]:
        """Return the rows of an analysis of variance or deviance, without the row of the residuals."""

    @abstractmethod
    def test_removal(self, positions: Sequence[int], test: str | None) -> list[TermTest]:
        """Return a test for removing the columns of each term at `positions`."""

    @abstractmethod
    def test_addition(
        self, submodels: SubmodelFactory, scope: Terms, positions: Sequence[int], test: str | None
    ) -> list[TermTest]:
        """Return a test for adding each term at `positions` of `scope`. `submodels` must span `model` and `scope`."""

    def compare_with(self, first: FittedModel, second: FittedModel, test: str | None) -> TermTest:
        """Return the test between two nested models, which must both be nested in `model`.

        As in R, `df`, `difference` and `score` are negative if `second` is the smaller.
        """
        small, large = sorted((first, second), key=get_model_size)
        result, sign = self._compare_nested(small, large, test), 1 if small is first else -1
        return result._replace(
            df=sign * result.df,
            difference=sign * result.difference + 0.0,  # adding zero turns -0.0 into 0.0
            score=sign * result.score + 0.0,
            deviance=second.statistics.deviance,
            residual_df=self.get_residual_df(second),
        )

    def get_residual_df(self, model: FittedModel) -> float:
        """Return the residual degrees of freedom of `model` in a table that compares models."""
        return model.statistics.residual_df

    @abstractmethod
    def _compare_nested(self, small: FittedModel, large: FittedModel, test: str | None) -> TermTest: ...

    def _count_row_breakpoints(self, row_label: str, hypothesis: Hypothesis) -> int:
        """Return the number of estimated breakpoints in the terms that a row tests. Each is a degree of freedom."""
        design, breakpoint_terms = self.model.design, self.model.breakpoint_terms
        if hypothesis != "variable" or not breakpoint_terms:
            return breakpoint_terms.count(row_label)
        positions = group_terms_by_column(design)[row_label]
        return sum(breakpoint_terms.count(design.terms.labels[position]) for position in positions)


def get_model_size(model: FittedModel) -> tuple[float, float]:
    """Return a key that sorts nested models from the smallest to the largest."""
    return -model.statistics.residual_df, model.statistics.parameter_count


def suppress_p_values(tests: Sequence[TermTest], labels: Sequence[str]) -> list[TermTest]:
    """Return `tests` with a NaN p-value in the rows with these `labels`, whose tests would not have their level."""
    return [test._replace(p_value=math.nan) if test.label in labels else test for test in tests]
