"""The tables of `anova` for several nested models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError, check_choice
from transreg.estimators.linear.fit import warn_if_perfect
from transreg.inference.notes import format_response, format_wald_notes, warn_if_dispersion_is_known
from transreg.inference.statistic_columns import (
    build_denominator_df_column,
    build_f_columns,
    compute_chi_squared_p_values,
    get_shared_denominator_df,
)
from transreg.models.fit_statistics import aic, bic, format_refit_notes
from transreg.models.model import FittedModel
from transreg.printing import AnovaTable, DocumentBlock, Grid, GridColumn, Lines, Table, format_numbers
from transreg.submodels.nesting import check_same_response
from transreg.submodels.term_tester import TermTest, TermTester, TermTestMethod, get_model_size
from transreg.submodels.tester_selection import compare_in_sequence, get_comparison_tester, get_wald_tester

_DIGITS = 7  # R's default for printing a data frame


def build_comparison_table(models: Sequence[FittedModel], test: str | None, vcov: object, cluster: object) -> Table:
    """Return the tests of each model against the one before, under the covariance of the largest."""
    # A Wald test uses the reported coefficients, unless the models dropped different levels.
    is_wald = test == "Wald" or not resolve_covariance(max(models, key=get_model_size), vcov, cluster).is_ordinary
    if not is_wald or len({model.counts.fitted for model in models}) > 1:
        models = [model.get_all_rows_model() for model in models]
    check_same_response(models)
    select_covariance, largest = (
        partial(resolve_covariance, vcov=vcov, cluster=cluster),
        max(models, key=get_model_size),
    )
    warn_if_perfect(largest)
    covariance = select_covariance(largest)
    if test in (None, "Cp"):  # no covariance is used
        covariance = largest.get_default_covariance()
    elif covariance.is_ordinary and vcov is None and any(_is_robust(model, cluster) for model in models):
        raise TransregError(
            "the tests use the errors of the largest model, which are the ordinary ones, but another has robust "
            f"errors. Give model {models.index(largest) + 1} the same, or choose with anova(..., vcov=, cluster=)."
        )
    if test == "Wald":
        return _build_wald_table(get_wald_tester(largest, covariance, select_covariance), models, "Chisq")
    tester = get_comparison_tester(models, covariance, select_covariance)
    match tester.method:
        case TermTestMethod.WALD:
            return _build_wald_table(tester, models, test)
        case TermTestMethod.LIKELIHOOD_RATIO:
            return _build_likelihood_table(tester, sorted(models, key=get_model_size), test)
    return _build_deviance_table(tester, models, test)


def resolve_deviance_test(model: FittedModel, test: str | None) -> str | None:
    """Validate `test`, and replace "auto" by "F" if the dispersion is estimated and by "Chisq" otherwise."""
    check_choice("test", test, ("auto", "Chisq", "LRT", "Rao", "F", "Cp", None))
    warn_if_dispersion_is_known(model, test)
    if test == "auto":
        return "F" if model.response_model.has_estimated_dispersion else "Chisq"
    return test


def build_deviance_test_columns(largest: FittedModel, rows: Sequence[TermTest], test: str | None) -> dict[str, Floats]:
    """Return the columns for `test`. Mallows's Cp is deviance + 2 * dispersion * parameters."""
    match test:
        case None:
            return {}
        case "Cp":
            penalty, row_count = 2 * largest.statistics.dispersion, largest.counts.fitted
            return {"Cp": np.array([row.deviance + penalty * (row_count - row.residual_df) for row in rows])}
        case "F":
            return build_f_columns(rows, "F")
        case "Rao":
            return {"Rao": np.array([row.score for row in rows]), "Pr(>Chi)": compute_chi_squared_p_values(rows)}
    return {"Pr(>Chi)": compute_chi_squared_p_values(rows)}


def _is_robust(model: FittedModel, cluster: object) -> bool:
    """Return whether `model` has a robust covariance of its own that the `cluster` argument does not remove."""
    return model.spec.vcov is not None or (bool(model.spec.cluster) and cluster is not False)


def _build_deviance_table(tester: TermTester, models: Sequence[FittedModel], test: str | None) -> AnovaTable:
    """Return the table of R's anova.lm or anova.glm, which differ in their headers."""
    measure, headers = "Deviance", ("Resid. Df", "Resid. Dev", "Df", "Deviance")
    if tester.method is TermTestMethod.SUMS_OF_SQUARES:
        check_choice("test", test, ("auto", "F", "Chisq", "LRT", "Cp", None))
        measure, headers = "Variance", ("Res.Df", "RSS", "Df", "Sum of Sq")
    test = resolve_deviance_test(tester.model, test)
    test_name = "F test" if test == "F" and measure == "Variance" else "test"
    rows, nesting_notes, breakpoint_notes = compare_in_sequence(
        tester, models, None if test == "Cp" else test, test_name
    )
    values = np.array([(row.residual_df, row.deviance, row.df, row.difference) for row in rows], float)
    columns = dict(zip(headers, values.T, strict=True)) | build_deviance_test_columns(tester.model, rows, test)
    return _assemble_table(f"Analysis of {measure} Table", models, columns, (*nesting_notes, *breakpoint_notes))


def _build_wald_table(tester: TermTester, models: Sequence[FittedModel], test: str | None) -> AnovaTable:
    check_choice("test", test, ("auto", "F", "Chisq", "LRT", "Wald"))
    covariance = tester.covariance
    is_f_test = test in ("auto", "F") or covariance.kind == "CR2"  # chi-squared would ignore how few clusters there are
    rows, nesting_notes, breakpoint_notes = compare_in_sequence(tester, models, test, "F test" if is_f_test else "test")
    columns = {"Res.Df": np.array([row.residual_df for row in rows], float), "Df": np.array([row.df for row in rows])}
    if is_f_test:
        columns |= build_denominator_df_column(rows) | build_f_columns(rows, "F")
    else:
        columns["Pr(>Chi)"] = compute_chi_squared_p_values(rows)
    wald_notes = format_wald_notes(
        covariance, get_shared_denominator_df(rows, covariance.df) if is_f_test else math.inf
    )
    notes = (*nesting_notes, *wald_notes, *breakpoint_notes)
    return _assemble_table("Analysis of Variance Table", models, columns, notes)


def _build_likelihood_table(tester: TermTester, models: Sequence[FittedModel], test: str | None) -> Table:
    """Return likelihood-ratio tests of `models`, which are sorted from the smallest to the largest."""
    check_choice("test", test, ("auto", "Chisq", "LRT"))
    refit_notes, models = format_refit_notes(models), [model.as_maximum_likelihood() for model in models]
    rows, notes, _ = compare_in_sequence(tester, models, test, "test")
    if tester.model.get_auxiliary_parameter("theta") is not None:  # Model kind: MASS has its own layout for these
        return _build_theta_table(models, rows, notes)
    columns = {
        "npar": np.array([model.statistics.parameter_count for model in models], float),
        "AIC": np.array([aic(model) for model in models]),
        "BIC": np.array([bic(model) for model in models]),
        "logLik": np.array([model.log_likelihood for model in models]),
        "Chisq": np.array([row.statistic for row in rows]),
        "Df": np.array([row.df for row in rows]),
        "Pr(>Chisq)": compute_chi_squared_p_values(rows),
    }
    return _assemble_table("Likelihood ratio tests", models, columns, (*refit_notes, *notes))


def _assemble_table(
    title: str, models: Sequence[FittedModel], columns: dict[str, Floats], notes: tuple[str, ...]
) -> AnovaTable:
    width = len(str(len(models)))
    heading = (title, "", *(f"Model {number:>{width}}: {model.formula}" for number, model in enumerate(models, 1)))
    return AnovaTable(heading, tuple(str(index + 1) for index in range(len(models))), columns, notes)


@dataclass(frozen=True, eq=False, repr=False)
class ThetaTable(Table):
    """Likelihood-ratio tests of negative binomial models, each with its own theta, in the layout of MASS."""

    response: str
    frame: pd.DataFrame
    notes: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def build_blocks(self) -> Sequence[DocumentBlock]:
        padded_headers = {"2 x log-lik.": "   2 x log-lik.", "df": "   df"}
        columns = (
            GridColumn(
                padded_headers.get(str(name), str(name)),
                tuple(values if name in ("Model", "Test") else format_numbers(values.to_numpy(float), _DIGITS, nan="")),
            )
            for name, values in self.frame.items()
        )
        heading = "Likelihood ratio tests of Negative Binomial Models", "", f"Response: {self.response}"
        return Lines(heading), Grid(tuple(self.frame.index), tuple(columns)), Lines(self.notes)


def _build_theta_table(models: Sequence[FittedModel], rows: Sequence[TermTest], notes: tuple[str, ...]) -> ThetaTable:
    columns = {
        "Model": [model.formula.partition(" ~ ")[2] for model in models],
        "theta": [model.get_auxiliary_parameter("theta") for model in models],
        "Resid. df": [row.residual_df for row in rows],
        "2 x log-lik.": [2 * model.log_likelihood for model in models],
        "Test": ["", *(f"{number} vs {number + 1}" for number in range(1, len(models)))],
        "df": [row.df for row in rows],
        "LR stat.": [row.difference for row in rows],
        "Pr(Chi)": compute_chi_squared_p_values(rows),
    }
    return ThetaTable(format_response(models[0]), pd.DataFrame(columns, [row.label for row in rows]), notes)
