"""What the checks of `diagnose` imply for `interpret` and `report`, in a form that a saved model keeps."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from transreg.covariance.selection import attach_covariance
from transreg.diagnostics.model_checker import CheckResult, ModelChecker, can_be_checked, get_model_checker
from transreg.diagnostics.omitted_terms import build_curvature_terms, compute_refitted_p_value
from transreg.diagnostics.recommendations import build_recommendations
from transreg.diagnostics.residual_statistics import POSSIBLE_P_VALUE, CheckedPredictor
from transreg.errors import TransregError, capture_warnings
from transreg.estimators.refit import refit_model
from transreg.formula import deparse_expression
from transreg.formula.ast import Name
from transreg.matrix.model_spec import RETAINED_COLUMN, NeweyWest
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.reference_grid.predictor_summaries import summarise_predictors

_SERIES_ADVICE = "For a time series, model the changes from one time to the next."
_NEWEY_WEST = NeweyWest(None, None)
_EXTRA_SPLINE_DF = 3
_MAX_FACTOR_RANGE = 5  # an integer with a range up to this has too few values for a spline


class Caution(NamedTuple):
    """A fault of `kind` "curvature", "dependence" or "staggered" in the effect of `column`, and the analyst's `advice`.

    `term` is the staggered treatment, or the factor of `column` if the errors are clustered by it.
    """

    column: str
    kind: str
    advice: str
    term: str = ""


class Assessment(NamedTuple):
    """The problems that the checks found.

    `error_problem` is "dependence", "dispersion", "spread" or "": what the model's own errors do not allow for. The
    errors advised for it are `vcov` and `cluster`; `covariance` is their estimate, and is set only in a saved model.
    `unusual_rows` has the labels of the rows that may decide an effect, which are "" if redacted. `interaction` has the
    two predictors of an omitted interaction, and `notes` the implications of the other problems.
    """

    error_problem: str = ""
    vcov: str | NeweyWest | None = None
    cluster: tuple[str, ...] = ()
    covariance: Covariance | None = None
    cautions: tuple[Caution, ...] = ()
    unusual_rows: tuple[str, ...] = ()
    interaction: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def has_advised_errors(self) -> bool:
        return self.vcov is not None or bool(self.cluster)


def get_assessment(model: FittedModel) -> Assessment:
    """Return the assessment of `model`: from its checks if it has its rows, or else as it was saved."""
    if model.fitting_data is None:
        return model.summaries.get(Assessment) or Assessment()
    return model.get_or_build(Assessment, lambda: _assess_model(model) if can_be_checked(model) else Assessment())


def apply_advised_errors(model: FittedModel) -> FittedModel:
    """Return `model` with the errors that `diagnose` advises for a problem, or `model` itself if it advises none."""
    assessment = get_assessment(model)
    if not assessment.has_advised_errors or model.spec.has_ordinary_errors:
        return model

    def attach_errors() -> FittedModel:
        summarise_predictors(model)  # so that the copy shares the summaries
        if assessment.covariance is not None:  # it was saved; otherwise estimating it asks for the data
            adjusted = model.with_fields(spec=replace(model.spec, vcov=assessment.vcov, cluster=assessment.cluster))
            adjusted.summaries[Covariance] = assessment.covariance
            return adjusted
        with capture_warnings():  # the sentences say where an error is unknown
            return attach_covariance(model, assessment.vcov, list(assessment.cluster) or None)

    return model.get_or_build("advised errors", attach_errors)


def refit_without_unusual_rows(model: FittedModel) -> FittedModel | None:
    """Return `model` fitted without the rows that may decide an effect, or None if that fit fails."""

    def refit_rows() -> FittedModel | None:
        retained = np.ones(model.counts.total)
        retained[[row.position for row in get_model_checker(model).unusual_rows]] = np.nan
        spec = replace(model.spec, required=(*model.spec.required, f"`{RETAINED_COLUMN}`"), na_action="omit")
        with capture_warnings(), suppress(TransregError):
            return refit_model(model, spec, model.get_fitting_data().source.attach_column(RETAINED_COLUMN, retained))
        return None

    return model.get_or_build("without unusual rows", refit_rows)


def has_unreliable_normal_interval(model: FittedModel) -> bool:
    """Return whether the spread or the normality of the residuals of `model`, which has its rows, fails its check."""
    results = get_model_checker(model).results if can_be_checked(model) else []
    topics = "trend", "spread", "skew", "tails"
    return any(result.topic in topics and result.status in ("problem", "handled") for result in results)


def _assess_model(model: FittedModel) -> Assessment:
    checker = get_model_checker(model)
    problems = [result for result in checker.results if result.status == "problem"]
    notes = (
        step.implication
        for step in build_recommendations(checker, problems)
        if step.topics[0] in ("kind", "zeros", "specific") and step.implication
    )
    vcov, cluster = checker.advised_errors
    return Assessment(
        checker.error_problem,
        vcov,
        cluster,
        cautions=tuple(_iter_cautions(checker, problems)),
        unusual_rows=tuple(row.name for row in checker.unusual_rows),
        interaction=next((result.predictor_names for result in problems if result.topic == "interaction"), ()),
        notes=tuple(notes),
    )


def _iter_cautions(checker: ModelChecker, problems: list[CheckResult]) -> Iterator[Caution]:
    """Yield the cautions. If a column has several, the first is the likeliest cause."""
    predictors = {predictor.name: predictor for predictor in checker.predictors}
    for result in problems:
        for name in result.predictor_names:
            columns = checker.list_columns(predictors[name]) if name in predictors else (name,)
            if result.topic == "staggered":
                advice = "Compare each adoption date's units with those not yet treated, in a separate fit for each."
                yield from (Caution(column, "staggered", advice, result.predictor_names[0]) for column in columns)
            elif result.topic == "specific":
                yield Caution(name, "curvature", result.subjects[0])
            elif result.topic == "bend":
                call = _format_curve_call(checker.model, predictors[name])
                kind, advice = "curvature", f"To fit the curve, use {call}."
                if _is_explained_by_dependence(checker, result, predictors[name]):
                    kind, advice = "dependence", f"{_SERIES_ADVICE} If you expect a curve, use {call}."
                yield from (Caution(column, kind, advice) for column in columns)
    yield from _iter_dependence_cautions(checker)


def _iter_dependence_cautions(checker: ModelChecker) -> Iterator[Caution]:
    model, factors = checker.model, checker.dependence.cluster_factors
    is_advised = checker.advised_errors != (None, ())
    if is_advised or isinstance(model.spec.vcov, NeweyWest):
        advice = f"{_SERIES_ADVICE} For groups of rows, give cluster=."
    else:
        names = " + ".join(factor.group_expression for factor in factors)
        errors = (
            f"cluster={json.dumps(names, ensure_ascii=False)}"
            if factors
            else "vcov=newey_west(), or cluster= for groups"
        )
        advice = f"To allow for it, use {errors}."
    for predictor in checker.unhandled_predictors:
        yield from (Caution(column, "dependence", advice) for column in checker.list_columns(predictor))
    for factor in (
        factors if checker.advised_errors[1] else ()
    ):  # one cluster determines each level of the factor itself
        for predictor in checker.predictors:
            if predictor.variable_indices == (factor.variable_index,):
                advice = f"To estimate how much its groups vary, fit lmer with (1 | {factor.group_expression})."
                columns = checker.list_columns(predictor)
                yield from (Caution(column, "dependence", advice, factor.label) for column in columns)


def _is_explained_by_dependence(checker: ModelChecker, bend: CheckResult, predictor: CheckedPredictor) -> bool:
    """Return whether serial correlation in a time series is a likelier cause of `bend` than a curve in `predictor`.

    It is if Newey-West errors cannot allow for the residuals, which would be persistent even around the curve, or if
    the curve is not significant under those errors where they are advised.
    """
    model, dependence = checker.model, checker.dependence
    if checker.error_problem != "dependence" or not dependence.serial_test or dependence.is_sort_key(predictor):
        return False
    terms = build_curvature_terms(checker.predictors, checker.residual_summary)
    term = next(term for term in terms if term.predictor_names == bend.predictor_names)
    # A smooth curve hardly changes successive differences, so it divides 1 - r by the unexplained share of variance.
    correlation = 1 - (1 - dependence.serial_test.effect_size) / max(1 - bend.test.effect_size, 1e-9)
    # Fitting k smooth columns biases r by -(k (1 + r) + 2 r) / n, to first order.
    correlation += ((term.column_count + 1) * (1 + correlation) + 2 * correlation) / model.counts.positive
    if predictor in checker.unhandled_predictors and 2 * correlation > dependence.compute_max_correlation(_NEWEY_WEST):
        return True
    vcov = checker.advised_errors[0]
    is_series = isinstance(vcov, NeweyWest) and dependence.has_even_time_steps
    return is_series and compute_refitted_p_value(model, term, vcov, None) >= POSSIBLE_P_VALUE


def _format_curve_call(model: FittedModel, predictor: CheckedPredictor) -> str:
    """Return the `update` call that replaces the terms in `predictor` with a more flexible curve."""
    terms, summary = model.design.terms, summarise_predictors(model).get(predictor.name)
    curve = f"ns({predictor.expression}, {predictor.column_count + _EXTRA_SPLINE_DF})"
    quartiles = summary.quartiles if summary else ()
    if quartiles and all(value % 1 == 0 for value in quartiles) and quartiles[-1] - quartiles[0] <= _MAX_FACTOR_RANGE:
        curve = f"factor({deparse_expression(Name(predictor.name))})"
    removed, added = [], []
    for term, label in zip(terms.terms, terms.labels, strict=True):
        if set(term) & set(predictor.variable_indices):
            factors = (curve if index in predictor.variable_indices else terms.variable_labels[index] for index in term)
            removed.append(label)
            added.append(":".join(dict.fromkeys(factors)))
    formula = f". ~ . - {' - '.join(removed)} + {' + '.join(dict.fromkeys(added))}"
    return f"update(model, {json.dumps(formula, ensure_ascii=False)})"
