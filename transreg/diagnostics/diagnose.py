"""`diagnose`: the results of the residual checks, with recommendations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from transreg.covariance.selection import resolve_covariance
from transreg.diagnostics.assessment import apply_advised_errors
from transreg.diagnostics.model_checker import (
    ERROR_TOPICS,
    MIN_RESIDUAL_DF,
    CheckResult,
    ModelChecker,
    get_model_checker,
    has_residuals,
)
from transreg.diagnostics.recommendations import build_recommendations, iter_unchecked_assumptions
from transreg.errors import DataError, format_count
from transreg.models.model import FittedModel, check_model
from transreg.printing import DocumentBlock, Grid, GridColumn, Lines, Table, format_pvalues
from transreg.printing.labels import relabel_covariance_title
from transreg.public import public

_LINE_WIDTH = 100


class CheckRow(NamedTuple):
    """One row of `Diagnosis.to_frame()`."""

    check: str
    status: str
    statistic: float
    p_value: float
    size: float
    finding: str
    advice: str


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Table):
    """The result of `diagnose`: `course` has the ordered recommendations, `unchecked` the untested assumptions."""

    title: str
    checks: tuple[CheckRow, ...]
    heading: str
    course: tuple[str, ...]
    notes: tuple[str, ...]
    unchecked: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.checks, columns=list(CheckRow._fields))

    def build_blocks(self) -> Sequence[DocumentBlock]:
        p_values = ("" if math.isnan(check.p_value) else format_pvalues([check.p_value], 2)[0] for check in self.checks)
        columns = (
            GridColumn("status", tuple(check.status for check in self.checks), left=True),
            GridColumn("p_value", tuple(p_values)),
            GridColumn("finding", tuple(check.finding for check in self.checks), left=True),
        )
        steps = [f"{number}. {text}" for number, text in enumerate(self.course, 1)]
        closing = (self.heading, *steps) if steps else ("Nothing here calls for a change.",)
        notes = *self.notes, f"Not checked: {'; '.join(self.unchecked)}."
        grid = Grid(tuple(check.check for check in self.checks), columns)
        return Lines((self.title, "")), grid, Lines(("", *closing, "", *notes), width=_LINE_WIDTH)


@public
def diagnose(model: FittedModel) -> Diagnosis:
    """Check a model's assumptions, and give one course of action.

    It checks the kind of response, curvature in each predictor, omitted interactions, staggered adoption, excess zeros,
    overdispersion, the spread, dependence between neighbouring rows and within groups, normality and unusual rows. Each
    check's `status` is "ok", "negligible" (detectable, but too small to matter), "handled" (the model's errors allow
    for it), "possible" or "problem". The frame also has its `statistic`, `p_value` and practical `size`, the `finding`
    in words, and `advice`.

    >>> from transreg import datasets, lm
    >>> table = diagnose(lm("hwy ~ displ", datasets.load("mpg"))).to_frame()
    >>> table.loc[0, ["check", "status", "finding"]].tolist()
    ['curvature in displ', 'problem', 'a missed bend explains 22% of the residual variance']
    """
    return _build_diagnosis(model, {}, for_reader=False)


def diagnose_for_reader(
    model: FittedModel, labels: Mapping[str, str] | None = None, uses_advice: bool = False
) -> Diagnosis:
    """Return the checks of `diagnose` for a report: `course` gives each violation's implication in place of code.

    If the report `uses_advice` for its errors, what they allow for is "handled".
    """
    return _build_diagnosis(model, labels or {}, for_reader=True, uses_advice=uses_advice)


def _build_diagnosis(
    model: FittedModel, labels: Mapping[str, str], for_reader: bool, uses_advice: bool = False
) -> Diagnosis:
    check_model(model)
    if not has_residuals(model):
        raise DataError("the fit is perfect, so there are no residuals to check.")
    if model.statistics.residual_df < MIN_RESIDUAL_DF:
        raise DataError(
            f"the fit has {format_count(model.statistics.residual_df, 'residual degree')} of freedom: too few to check."
        )
    checker = ModelChecker(model, labels) if labels else get_model_checker(model)
    results = _mark_handled_by_advice(checker) if uses_advice else checker.results
    problem_topics = {_get_topic(result) for result in results if result.status == "problem"}
    steps = []
    for step in build_recommendations(checker, results):
        qualifier = "" if problem_topics.intersection(step.topics) else "Less certain: "
        steps.append((step.topics, qualifier + step.implication if for_reader else step.advice))
    checks = []
    for result in results:
        advice = next((text for topics, text in steps if result.is_violation and _get_topic(result) in topics), "")
        checks.append(CheckRow(result.check, result.status, *result.test, result.finding, advice))
    notes = []
    if any(result.status == "handled" for result in results):
        title = resolve_covariance(apply_advised_errors(model) if uses_advice else model).title
        notes.append(
            f"The standard errors are {relabel_covariance_title(title, labels)}, which allows for what is marked as "
            f"handled."
        )
    elif checker.advised_errors != (None, ()) and not (for_reader or model.spec.has_ordinary_errors):
        vcov, cluster = checker.advised_errors
        argument = (
            f'cluster="{" + ".join(cluster)}"'
            if cluster
            else f'vcov="{vcov}"'
            if isinstance(vcov, str)
            else f"vcov={vcov}"
        )
        notes.append(f"Until the model has errors of your choice, interpret and report use {argument}.")
    title, heading = (
        ("Checks of the model", "What this means") if for_reader else (f"Checks of {model.formula}", "What to do")
    )
    return Diagnosis(
        title,
        tuple(checks),
        heading,
        tuple(text for _, text in steps),
        tuple(notes),
        tuple(iter_unchecked_assumptions(checker)),
    )


def _mark_handled_by_advice(checker: ModelChecker) -> list[CheckResult]:
    """Return the results of `checker`, with the status "handled" for what the advised errors allow for."""
    topics = set() if checker.advised_errors == (None, ()) else set(ERROR_TOPICS)
    if checker.error_problem != "dependence" or checker.unhandled_predictors:
        topics.discard("dependence")
    return [
        result._replace(status="handled") if result.is_violation and result.topic in topics else result
        for result in checker.results
    ]


def _get_topic(result: CheckResult) -> str:
    """Return the topic under which a recommendation lists `result`."""
    return result.check if result.topic == "specific" else result.topic
