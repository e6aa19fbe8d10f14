"""`drop1` and `add1`: the models that differ from a fitted model by one term."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError, check_choice, suggest_name
from transreg.estimators.linear.fit import warn_if_perfect
from transreg.formula import Terms, expand_terms, parse_formula, update_formula
from transreg.inference.notes import format_fixed_parameter_notes, format_wald_notes, warn_if_dispersion_is_known
from transreg.inference.statistic_columns import (
    build_denominator_df_column,
    build_f_columns,
    compute_chi_squared_p_values,
    get_shared_denominator_df,
)
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.fit_statistics import check_penalty
from transreg.models.model import FittedModel, check_model
from transreg.printing import AnovaTable
from transreg.public import public
from transreg.submodels.marginality import find_margins
from transreg.submodels.refit_testers import RefitTester
from transreg.submodels.scope import SubmodelFactory, get_term_keys
from transreg.submodels.term_tester import TermTest, TermTester, TermTestMethod
from transreg.submodels.tester_selection import get_refit_tester, get_term_tester

ScopeArgument = str | Sequence[str] | FittedModel

# R's header of a glm's statistic, by (whether it is Rao's, whether the dispersion is estimated).
_STATISTIC_HEADERS = {
    (False, False): "LRT",
    (False, True): "scaled dev.",
    (True, False): "Rao score",
    (True, True): "scaled Rao sc.",
}


@public
def drop1(
    model: FittedModel,
    scope: ScopeArgument | None = None,
    *,
    test: str | None = "none",
    k: float = 2,
    vcov: object = None,
    cluster: object = None,
) -> AnovaTable:
    """The fit without each term in turn, with its AIC and, for `test="F"` or `"Chisq"`, a test.

    A term is not dropped while it is a margin of another, as x is of x:g, I(x^2) and hinge(x, 4), unless `scope` (a
    formula or a list of terms) names it. `k` is what each parameter adds to the AIC. A glm also has `test="Rao"`.

    >>> from transreg import datasets, lm
    >>> drop1(lm("dist ~ speed + I(speed^2)", datasets.load("cars")), test="F")
    Single term deletions
    <BLANKLINE>
    Model:
    dist ~ speed + I(speed^2)
               Df Sum of Sq   RSS    AIC F value Pr(>F)
    <none>                  10825 274.88
    I(speed^2)  1    528.81 11354 275.26   2.296 0.1364
    """
    check_model(model)
    test = _resolve_test(model, test)
    check_penalty(k)
    covariance = resolve_covariance(model, vcov, cluster)
    terms = model.design.terms
    keys = get_term_keys(terms)
    if scope is None:
        required = set().union(*find_margins(model.design).values())
        positions = [position for position, key in enumerate(keys) if key not in required]
    else:
        scope_terms = parse_scope(model, scope)
        check_terms_subset(scope_terms, terms, "the scope", "the model")
        positions = [keys.index(key) for key in get_term_keys(scope_terms)]
    warn_if_perfect(model)
    tester = get_term_tester(model, covariance)
    return _build_table("deletions", model, tester, lambda tester, test: tester.test_removal(positions, test), test, k)


@public
def add1(
    model: FittedModel,
    scope: ScopeArgument,
    *,
    test: str | None = "none",
    k: float = 2,
    vcov: object = None,
    cluster: object = None,
) -> AnovaTable:
    """The fit with each further term in turn, with its AIC and, for `test="F"` or `"Chisq"`, a test.

    `scope` is a formula, in which a dot stands for the model's terms, or a larger model. A term of it is offered
    only once the others that it builds on are in the model. In a list of terms, each one is offered.

    >>> from transreg import datasets, lm
    >>> m = lm("mpg ~ wt", datasets.load("mtcars"))
    >>> add1(m, "~ . * hp + I(wt^2)", test="F").to_frame()["F value"].round(3).to_dict()
    {'<none>': nan, 'hp': 12.381, 'I(wt^2)': 10.615}
    """
    check_model(model)
    test = _resolve_test(model, test)
    check_penalty(k)
    select_covariance = partial(resolve_covariance, vcov=vcov, cluster=cluster)
    upper = parse_scope(model, scope)
    present, keys = set(get_term_keys(model.design.terms)), get_term_keys(upper)
    positions = [position for position, key in enumerate(keys) if key not in present]
    if not positions:
        raise TransregError('the scope has no term that the model lacks. Name some, as in "~ . + z".')
    submodels = SubmodelFactory(model, upper)
    if isinstance(scope, str | FittedModel):
        margins_by_term = find_margins(submodels.design)
        positions = [position for position in positions if margins_by_term[keys[position]] <= present]
    base = submodels.fit_design(submodels.build_design(model.design.terms))  # on the rows that every candidate has
    warn_if_perfect(base)
    tester = get_term_tester(base, select_covariance(model if test is None else base), select_covariance)
    return _build_table(
        "additions",
        model,
        tester,
        lambda tester, test: tester.test_addition(submodels, upper, positions, test),
        test,
        k,
    )


def parse_scope(model: FittedModel, scope: object) -> Terms:
    """Return the terms of `scope`: a formula in which a dot is the model's terms, a list of terms, or a model."""
    if isinstance(scope, FittedModel):
        return scope.design.terms
    if isinstance(scope, list | tuple) and all(isinstance(term, str) for term in scope):
        scope = " + ".join(f"({term})" for term in scope) or "1"
    if not isinstance(scope, str):
        raise TransregError(f'a scope must be a formula such as "~ . + z", or a list of terms, not {scope!r:.60}.')
    return expand_terms(parse_formula(update_formula(model.design.terms, scope if "~" in scope else f"~ {scope}")))


def check_terms_subset(inner: Terms, outer: Terms, inner_name: str, outer_name: str, advice: str = "") -> None:
    """Raise `TransregError` if `inner` has a term that `outer` lacks. The message refers to them by their names."""
    present = set(get_term_keys(outer))
    for label, key in zip(inner.labels, get_term_keys(inner), strict=True):
        if key not in present:
            hint = advice or suggest_name(label, outer.labels) or " Take it out."
            raise TransregError(f"{inner_name} has the term {label}, which {outer_name} lacks.{hint}")


def _resolve_test(model: FittedModel, test: str | None) -> str | None:
    """Validate `test`, and return None for "none". A model without refits has nothing else to show, and gets "F"."""
    tester = get_refit_tester(model)
    glm_tests = ("LRT", "Rao") if tester is not None and tester.method is TermTestMethod.DEVIANCE else ()
    check_choice("test", test, ("none", None, "F", "Chisq", *glm_tests))
    if test in ("none", None):
        return "F" if tester is None else None
    return test


def _build_table(
    change_name: str,
    model: FittedModel,
    tester: TermTester,
    run_tests: Callable[[TermTester, str | None], list[TermTest]],
    test: str | None,
    penalty: float,
) -> AnovaTable:
    """Return the table of "deletions" or "additions": the columns of any refits, followed by those of `test`."""
    base, refit_tester = tester.model, get_refit_tester(tester.model)
    baseline = TermTest("<none>", deviance=base.statistics.deviance)
    has_wald_tests = test is not None and tester.method is TermTestMethod.WALD
    columns: dict[str, Floats] = {}
    notes = format_fixed_parameter_notes(model)
    if refit_tester is not None:
        rows = [baseline, *run_tests(refit_tester, None if has_wald_tests else test)]
        # `base` may treat the breakpoints of `model` as known, but they count as parameters.
        parameter_count = (
            base.counts.positive
            - base.statistics.residual_df
            + len(model.breakpoint_terms)
            - len(base.breakpoint_terms)
        )
        df_changes = np.nan_to_num([row.df if change_name == "additions" else -row.df for row in rows])
        columns = _build_fit_columns(refit_tester, rows, parameter_count + df_changes, penalty)
        if test is not None and not has_wald_tests:
            columns |= _build_test_columns(refit_tester, rows, test)
    if has_wald_tests:
        rows = [baseline, *run_tests(tester, test)]
        columns.setdefault("Df", np.array([row.df for row in rows]))
        wald_columns, wald_notes = _build_wald_columns(base, tester.covariance, rows, test)
        columns, notes = columns | wald_columns, (*wald_notes, *notes)
    heading = f"Single term {change_name}", "", "Model:", model.formula
    return AnovaTable(heading, tuple(row.label for row in rows), columns, notes)


def _build_fit_columns(
    tester: RefitTester, rows: Sequence[TermTest], parameter_counts: Floats, penalty: float
) -> dict[str, Floats]:
    df, differences, deviances = np.array([(row.df, row.difference, row.deviance) for row in rows], float).T
    if tester.method is TermTestMethod.DEVIANCE:
        columns = {"Df": df, "Deviance": deviances}
    else:
        columns = {"Df": df, "Sum of Sq": differences, "RSS": deviances}
    if tester.model.has_capability(Capability.LIKELIHOOD):
        columns["AIC"] = tester.compute_aic(deviances, parameter_counts, penalty)
    return columns


def _build_test_columns(tester: RefitTester, rows: Sequence[TermTest], test: str) -> dict[str, Floats]:
    warn_if_dispersion_is_known(tester.model, test)
    if test == "F":
        return build_f_columns(rows)
    columns = {}
    if tester.method is TermTestMethod.DEVIANCE:
        header = _STATISTIC_HEADERS[test == "Rao", tester.model.response_model.has_estimated_dispersion]
        columns[header] = np.array([row.statistic for row in rows])
    return columns | {"Pr(>Chi)": compute_chi_squared_p_values(rows)}


def _build_wald_columns(
    model: FittedModel, covariance: Covariance, rows: Sequence[TermTest], test: str | None
) -> tuple[dict[str, Floats], tuple[str, ...]]:
    """Return the columns and notes. F replaces chi-squared if the covariance has its own df, as clusters do."""
    if test != "F" and covariance.df == model.statistics.reference_df:
        return {"Pr(>Chi)": compute_chi_squared_p_values(rows)}, format_wald_notes(covariance, math.inf)
    notes = format_wald_notes(covariance, get_shared_denominator_df(rows, covariance.df))
    return build_denominator_df_column(rows) | build_f_columns(rows), notes
