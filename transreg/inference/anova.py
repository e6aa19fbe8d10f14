"""Analysis of variance or deviance of one model's terms."""

import math
from collections.abc import Sequence

import numpy as np

from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError, add_hint, check_choice
from transreg.estimators.linear.fit import warn_if_perfect
from transreg.inference.comparison import build_comparison_table, build_deviance_test_columns, resolve_deviance_test
from transreg.inference.notes import format_fixed_parameter_notes, format_response, format_wald_notes
from transreg.inference.statistic_columns import (
    build_denominator_df_column,
    build_f_columns,
    compute_chi_squared_p_values,
    get_shared_denominator_df,
)
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.fit_statistics import divide_or_nan
from transreg.models.model import FittedModel, check_model
from transreg.printing import AnovaTable, Table
from transreg.public import public
from transreg.submodels.refit_testers import RefitTester
from transreg.submodels.satterthwaite_tester import SatterthwaiteTester
from transreg.submodels.term_tester import Hypothesis, TermTest, TermTestMethod
from transreg.submodels.tester_selection import get_term_tester, get_wald_tester
from transreg.submodels.wald_tester import WaldTester

_HYPOTHESES: dict[int | str, Hypothesis] = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}
_SUBTITLES = {2: "Type II tests", 3: "Type III tests", "variable": "Tests by variable"}
_MAX_CONTRAST_SUM = 1e-8  # contrasts with a smaller absolute sum are taken to sum to zero
_SUM_CONTRASTS = "The tests use sum contrasts, so each averages over the levels of the factors that it is crossed with."
_ALIASED = "Some coefficients are aliased, so each row tests only what the data can determine."
_SEPARATED = add_hint(
    "A term with an infinite coefficient has no Wald test.", 'For likelihood ratios, use vcov="iid", test="Chisq".'
)


@public
def anova(
    model: FittedModel,
    *others: FittedModel,
    type: int | str | None = None,
    by: str = "term",
    test: str | None = "auto",
    vcov: object = None,
    cluster: object = None,
) -> Table:
    """Tests of one model's terms, or of the steps between several nested models.

    `type=1` adds each term to those before it. `type=2` adds it to all the others but the interactions that contain
    it, and `type=3` to all the others, as under sum contrasts. `by="variable"` tests all the terms that use a data
    column together. The tests of a linear model are F tests, and between models `test` may be "Chisq", "Cp" or None.

    A glm is refitted for each row. Its tests are "Chisq" (likelihood ratio), or "F" where the dispersion is estimated.
    `test` may also be "Rao", "Cp" or None. Types 2 and 3 are as in car, where it is "Chisq", "F" or "Wald".

    The default type is 1, but for a mixed model it is 3, with Satterthwaite's degrees of freedom as in lmerTest.
    Several mixed models are refitted by maximum likelihood, and compared by their likelihood ratios.

    With errors other than the ordinary ones, from the model or from `vcov` and `cluster`, the tests are Wald tests.

    >>> from transreg import datasets, lm
    >>> mpg = datasets.load("mpg")
    >>> table = anova(lm("hwy ~ poly(displ, 2)", mpg), lm("hwy ~ poly(displ, 3)", mpg))
    >>> table.to_frame()["F"].round(4).tolist()
    [nan, 3.8217]
    >>> anova(lm("hwy ~ displ * drv + I(displ^2)", mpg), by="variable").to_frame()["Df"].to_dict()
    {'displ': 4, 'drv': 4, 'Residuals': 227}
    """
    for argument in (model, *others):
        check_model(argument)
    check_choice("type", type, (None, *_HYPOTHESES))
    check_choice("by", by, ("term", "variable"))
    hypothesis = _HYPOTHESES[type or (1 if others or by != "term" else model.default_anova_type)]
    test = None if test is False else test  # type: ignore[comparison-overlap]  # R's spelling of "no test"
    if others:
        if hypothesis != 1 or by != "term":
            raise TransregError("type and by choose tests within one model. Pass one model, or leave them out.")
        return build_comparison_table((model, *others), test, vcov, cluster)
    if by == "variable":
        if hypothesis != 1:
            raise TransregError(
                'by="variable" drops all the terms of a variable, so it has no type. Give one or the other.'
            )
        hypothesis = "variable"
    if hypothesis == 2 and not model.design.terms.terms:  # as in car, an intercept-only model gets a type 3 test
        hypothesis = 3
    warn_if_perfect(model)
    covariance = resolve_covariance(model, vcov, cluster)
    if covariance.is_ordinary and test != "Wald" and model.get_all_rows_model() is not model:
        model = model.get_all_rows_model()
        covariance = model.get_default_covariance()
    return _build_term_table(model, hypothesis, test, covariance)


def _build_term_table(model: FittedModel, hypothesis: Hypothesis, test: str | None, covariance: Covariance) -> Table:
    # Model kind: R's anova.lm has no `test` argument for one model, whereas anova.glm does.
    if model.has_capability(Capability.SUMS_OF_SQUARES) and test not in ("auto", "F"):
        raise TransregError("test applies to a comparison of several models. The tests of one model are F tests.")
    tester = get_term_tester(model, covariance)
    if isinstance(tester, SatterthwaiteTester) and test in ("auto", "F"):
        return _build_satterthwaite_table(tester, hypothesis)
    if not isinstance(tester, RefitTester) or (test == "Wald" and hypothesis != 1):
        return _build_wald_table(get_wald_tester(model, covariance), hypothesis, test)
    if hypothesis != 1:
        return _build_marginal_table(tester, hypothesis, test)
    if tester.method is TermTestMethod.DEVIANCE:
        return _build_sequential_deviance_table(tester, test)
    return _build_sequential_variance_table(tester)


def _build_sequential_variance_table(tester: RefitTester) -> AnovaTable:
    model, (error_squares, error_df) = tester.model, tester.error_term
    rows = [*tester.test_terms(1, "F"), TermTest("Residuals", error_df, difference=error_squares)]
    columns = {
        "Df": np.array([row.df for row in rows]),
        "Sum Sq": np.array([row.difference for row in rows]),
        "Mean Sq": np.array([divide_or_nan(row.difference, row.df) for row in rows]),
        **build_f_columns(rows),
    }
    # R prints an undefined value as NaN, and leaves only the F test of the residuals blank.
    undefined = (
        None
        if model.terms_without_wald_test
        else {"Mean Sq": len(rows), "F value": len(rows) - 1, "Pr(>F)": len(rows) - 1}
    )
    heading = _format_heading(model, 1, "Variance")
    return AnovaTable(heading, _get_labels(rows), columns, format_fixed_parameter_notes(model), undefined)


def _build_sequential_deviance_table(tester: RefitTester, test: str | None) -> AnovaTable:
    model, response_model = tester.model, tester.model.response_model
    test = resolve_deviance_test(model, test)
    rows = tester.test_terms(1, test)
    columns = {
        "Df": np.array([row.df for row in rows], float),
        "Deviance": np.array([row.difference for row in rows]),
        "Resid. Df": np.array([row.residual_df for row in rows], float),
        "Resid. Dev": np.array([row.deviance for row in rows]),
        **build_deviance_test_columns(model, rows, test),
    }
    heading = (
        *("Analysis of Deviance Table", ""),
        *(f"Model: {response_model.family.title}, link: {response_model.link.name}", ""),
        *(f"Response: {format_response(model)}", ""),
        *("Terms added sequentially (first to last)", "", ""),
    )
    return AnovaTable(heading, _get_labels(rows), columns, format_fixed_parameter_notes(model))


def _build_marginal_table(tester: RefitTester, hypothesis: Hypothesis, test: str | None) -> AnovaTable:
    """Return the table of `car::Anova`, with F or likelihood-ratio tests."""
    check_choice("test", test, ("auto", "LR", "LRT", "Chisq", "F", "Wald"))
    model, is_deviance = tester.model, tester.method is TermTestMethod.DEVIANCE
    heading = _format_heading(model, hypothesis, "Deviance" if is_deviance else "Variance")
    notes = (*_format_type_three_notes(model, hypothesis), *format_fixed_parameter_notes(model))
    if is_deviance and test != "F":
        rows = tester.test_terms(hypothesis, "Chisq")
        columns = {
            "LR Chisq": np.array([row.statistic for row in rows]),
            "Df": np.array([row.df for row in rows], float),
            "Pr(>Chisq)": compute_chi_squared_p_values(rows),
        }
        return AnovaTable(heading, _get_labels(rows), columns, notes)
    (error_squares, error_df), tests = tester.error_term, tester.test_terms(hypothesis, "F")
    rows = [*tests, TermTest("Residuals", error_df)]
    columns = {
        "Sum Sq": np.array([*(row.difference if row.df else math.nan for row in tests), error_squares]),
        "Df": np.array([row.df for row in rows]),
        **build_f_columns(rows),
    }
    if is_deviance:
        heading += ("Error estimate based on Pearson residuals ", "")
    return AnovaTable(heading, _get_labels(rows), columns, notes)


def _build_wald_table(tester: WaldTester, hypothesis: Hypothesis, test: str | None) -> AnovaTable:
    """Return a table without sums of squares. Under a robust covariance its tests are always F tests."""
    model, covariance = tester.model, tester.covariance
    check_choice("test", test, ("auto", "F", "Chisq", "Wald", *(() if covariance.is_ordinary else ("LRT",))))
    tests, notes = tester.test_terms(hypothesis, test), (*tester.notes, *_format_type_three_notes(model, hypothesis))
    if np.isinf(model.estimates).any():
        notes += (_SEPARATED,)
    if covariance.is_ordinary and test in ("Chisq", "Wald"):
        columns = {
            "Df": np.array([row.df for row in tests]),
            "Chisq": np.array([row.statistic if row.df else math.nan for row in tests]),
            "Pr(>Chisq)": compute_chi_squared_p_values(tests),
        }
        return AnovaTable(_format_heading(model, hypothesis, "Deviance"), _get_labels(tests), columns, notes)
    rows = [*tests, TermTest("Residuals", model.statistics.residual_df)]
    columns = {"Df": np.array([row.df for row in rows]), **build_denominator_df_column(rows), **build_f_columns(rows)}
    reasons = (covariance.explain_missing_test(int(row.df)) for row in tests if row.df and math.isnan(row.statistic))
    notes = (
        *format_wald_notes(covariance, get_shared_denominator_df(rows, covariance.df)),
        *notes,
        *(f"A test is blank where {reason}." for reason in dict.fromkeys(reasons)),
        *format_fixed_parameter_notes(model),
    )
    return AnovaTable(_format_heading(model, hypothesis, "Variance"), _get_labels(rows), columns, notes)


def _build_satterthwaite_table(tester: SatterthwaiteTester, hypothesis: Hypothesis) -> AnovaTable:
    """Return the table of lmerTest, whose mean squares are the F statistics times the residual variance."""
    model, rows = tester.model, tester.test_terms(hypothesis, "F")
    df = np.array([row.df for row in rows])
    squares = np.array([row.statistic if row.df else math.nan for row in rows]) * model.statistics.dispersion
    columns = {
        "Sum Sq": squares,
        "Mean Sq": squares / df.clip(1),
        "NumDF": df,
        "DenDF": np.array([row.denominator_df if row.df else math.nan for row in rows]),
        **build_f_columns(rows),
    }
    title = f"Analysis of Variance Table ({_SUBTITLES.get(hypothesis, 'Type I tests')}, Satterthwaite's method)"
    notes = (*((_ALIASED,) if np.isnan(model.estimates).any() else ()), *format_fixed_parameter_notes(model))
    return AnovaTable((title, "", f"Response: {format_response(model)}"), _get_labels(rows), columns, notes)


def _format_heading(model: FittedModel, hypothesis: Hypothesis, measure: str) -> tuple[str, ...]:
    """Return R's or car's heading for an analysis of `measure`, which is "Variance" or "Deviance"."""
    title = f"Analysis of {measure} Table"
    if hypothesis != 1:
        title = f"{'Anova Table' if measure == 'Variance' else title} ({_SUBTITLES[hypothesis]})"
    return title, "", f"Response: {format_response(model)}"


def _format_type_three_notes(model: FittedModel, hypothesis: Hypothesis) -> tuple[str, ...]:
    if hypothesis != 3:
        return ()
    design, notes = model.design, []
    interacting = {index for term in design.terms.terms if len(term) > 1 for index in term}
    codings = (design.variables[index].build_coding(False)[0] for index in interacting)
    if any(matrix is not None and np.abs(matrix.sum(axis=1)).max() > _MAX_CONTRAST_SUM for matrix in codings):
        notes.append(_SUM_CONTRASTS)
    if np.isnan(model.estimates).any():
        notes.append(_ALIASED)
    return tuple(notes)


def _get_labels(rows: Sequence[TermTest]) -> tuple[str, ...]:
    return tuple(row.label for row in rows)
