"""Ordered recommendations from the results of all checks.

Violations cause one another: a wrong family makes the residuals curved and skewed, and unmodelled curvature makes them
autocorrelated. So causes come first, and the advice for a violation that an earlier step may remove is conditional.
"""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from transreg.diagnostics.model_checker import GROSS_RSS_FRACTION, CheckResult, ModelChecker, format_row_labels
from transreg.diagnostics.omitted_terms import MAX_INTERACTION_PREDICTORS
from transreg.diagnostics.panel import GroupingFactor
from transreg.diagnostics.response_kind import get_free_dispersion_family
from transreg.errors import format_count, format_list
from transreg.formula import deparse_expression
from transreg.matrix.model_spec import NeweyWest
from transreg.models.capabilities import Capability
from transreg.reference_grid.value_formatting import format_conjunction

_WIDE_MEAN_TO_MINIMUM = 5  # above this ratio of mean to minimum, the response spans orders of magnitude
_MIN_ASYMPTOTIC_ROWS = 100  # for tests of coefficients to hold without normal errors

ViolationsByTopic = dict[str, list[CheckResult]]


class Recommendation(NamedTuple):
    """The `advice` for the violations in `topics`, and their `implication` for the reader of a report."""

    topics: tuple[str, ...]
    advice: str
    implication: str


def build_recommendations(checker: ModelChecker, results: Sequence[CheckResult]) -> list[Recommendation]:
    """Return the recommendations for the violations among `results`, in the order in which to apply them."""
    violations: ViolationsByTopic = {}
    for result in results:
        if result.is_violation:
            violations.setdefault(result.topic, []).append(result)
    if "kind" in violations:
        return [_recommend_family(checker, tuple(violations)), *_recommend_for_staggered_adoption(violations)]
    # A response that spans orders of magnitude has very large residuals without any data error.
    is_wide = (
        _choose_response_transform(checker, violations)
        and checker.response_summary.total
        > _WIDE_MEAN_TO_MINIMUM * checker.response_summary.minimum * checker.response_summary.row_count
        > 0
    )
    is_gross = not is_wide and any(
        result.test.effect_size >= GROSS_RSS_FRACTION for result in violations.get("outliers", ())
    )
    steps = [
        *(_recommend_for_unusual_rows(violations, True) if is_gross else ()),
        *_recommend_for_dispersion(checker, violations),
        *_recommend_for_zeros(violations),
        *_recommend_for_mean(checker, violations, is_gross),
        *(Recommendation(("specific", result.check), *result.subjects) for result in violations.get("specific", ())),
    ]
    steps = [
        *_recommend_for_separation(violations),
        *_recommend_for_staggered_adoption(violations),
        *steps,
        *_recommend_covariance(checker, violations, is_conditional=bool(steps)),
    ]
    covered = {topic for step in steps for topic in step.topics}
    remaining = {topic: topic_results for topic, topic_results in violations.items() if topic not in covered}
    return [
        *steps,
        *_recommend_for_non_normality(checker, remaining),
        *_recommend_for_unusual_rows(remaining, False, is_conditional=bool(steps)),
    ]


def iter_unchecked_assumptions(checker: ModelChecker) -> Iterator[str]:
    """Yield a phrase for each assumption that the checks cannot test."""
    model = checker.model
    yield "causes that were left out"
    yield "errors in the predictors"
    omitted = model.counts.omitted
    yield (
        f"whether the {format_count(omitted, 'row')} with missing values differ from the rest"
        if omitted > 1
        else "how the rows were sampled"
    )
    if checker.dependence.is_sorted_by_response:
        yield "dependence between rows, since they are sorted by the response"
    elif not (model.spec.cluster or model.random_effect_groups):
        has_groups = checker.dependence.group_tests or checker.advised_errors[1]
        yield f"dependence between rows that are not neighbours{' or in one group' if has_groups else ''}"
    if not model.has_capability(Capability.CONDITIONAL_MEAN):
        yield "whether the instruments are valid"
        yield "the spread"
    if not checker.can_test_omitted_terms:
        yield "curvature and interactions"
    elif not checker.interaction_terms[1]:
        yield f"interactions with many levels or beyond the {MAX_INTERACTION_PREDICTORS} strongest predictors"
    if not model.response_model.is_gaussian:
        yield "the choice of link" + ("" if checker.response_summary.is_binary else ", and the distribution's shape")


def _is_suggested(checker: ModelChecker) -> bool:
    """Return whether `suggest` selected the model's formula, family or errors, so that running it again cannot help."""
    chosen_by = checker.model.spec.chosen_by
    return chosen_by == "suggest" or (chosen_by is None and checker.model.search is not None)


def _recommend_family(checker: ModelChecker, topics: tuple[str, ...]) -> Recommendation:
    kind, model = checker.response_kind, checker.model
    assert kind is not None
    name, left_side = (
        checker.get_label(model.response_scale.variable),
        kind.format_left_side(model, checker.response_summary),
    )
    family = (
        'family="poisson" or, if it is overdispersed, "negbin"'
        if kind.family == "poisson"
        else f'family="{kind.family}"'
    )
    instruction = "Put the offset on the link's scale" if model.design.offsets else "suggest(m) tries it"
    text = (
        f"Fit {left_side} by glm with {family}, since {kind.reason}. {instruction}. Diagnose that model before acting "
        "on any other finding here."
    )
    if _is_suggested(checker) and not model.design.offsets:
        text = f"The search kept a linear model. If predictions must be possible values, use glm with {family}."
    return Recommendation(
        topics,
        text,
        f"{name} {kind.evidence}, which this model does not allow for. Its predictions and intervals may be "
        "impossible or misleading, and a generalised linear model would suit it better.",
    )


def _recommend_for_separation(violations: ViolationsByTopic) -> Iterator[Recommendation]:
    for result in violations.get("separation", ()):
        terms = format_list(result.subjects)
        yield Recommendation(
            ("separation",),
            f"Look at {terms}. Merge any rare levels, and leave out a predictor that is a consequence of the response. "
            "If the term stays, test it with drop1(m).",
            f"Some rows are predicted perfectly by {terms}, so the size of that effect cannot be estimated, and the "
            "other estimates rest on the remaining rows.",
        )


def _recommend_for_staggered_adoption(violations: ViolationsByTopic) -> Iterator[Recommendation]:
    for result in violations.get("staggered", ()):
        yield Recommendation(
            ("staggered",),
            f"Do not report the coefficient of {result.subjects[0]}. Compare each adoption date's units with those not "
            "yet treated, in a separate fit for each.",
            f"Units take up {result.subjects[0]} at different times, so its estimate can be far from its effect.",
        )


def _recommend_for_zeros(violations: ViolationsByTopic) -> Iterator[Recommendation]:
    for result in violations.get("zeros", ()):
        opening = "If the excess of zeros remains, model" if "dispersion" in violations else "Model"
        yield Recommendation(
            ("zeros",),
            f'{opening} whether the count is zero with family="binomial", and the positive counts separately.',
            f"There are too many zeros: {result.finding}. The model describes mean counts, not the chance of a zero.",
        )


def _recommend_for_dispersion(checker: ModelChecker, violations: ViolationsByTopic) -> Iterator[Recommendation]:
    for result in violations.get("dispersion", ()):
        dispersion = result.test.effect_size
        width = f"about {float(f'{dispersion**0.5:.2g}'):g} times as wide"
        family, direction = get_free_dispersion_family(checker.model, dispersion), "more" if dispersion > 1 else "less"
        yield Recommendation(
            ("dispersion", "trend", "spread", "influence"),
            f'Allow for the dispersion: update(m, family="{family}"), or keep the family and use '
            f'vcov="{checker.robust_type}". Intervals should be {width}.',
            f"The data vary {direction} than the model assumes, so its intervals should be {width}.",
        )


def _recommend_for_mean(
    checker: ModelChecker, violations: ViolationsByTopic, is_conditional: bool
) -> Iterator[Recommendation]:
    """Yield recommendations to transform the response, add curvature or add an interaction."""
    curved_predictors, power = (
        format_list([result.subjects[0] for result in violations.get("bend", ())]),
        _choose_response_transform(checker, violations),
    )
    certain = [result.subjects[0] for result in violations.get("bend", ()) if result.status == "problem"]
    names = format_conjunction(certain or [result.subjects[0] for result in violations.get("bend", ())])
    bend_clause = f"{'misses' if certain else 'may miss'} a bend in the effect of {names}"
    if power:
        kind, variable = checker.response_kind, checker.model.response_scale.variable
        curves = f", together with curves in {curved_predictors}" if curved_predictors else ""
        family = (
            f' If it is a {kind.name}, a glm with family="{kind.family}" may suit it better.'
            if kind and kind.is_likely
            else ""
        )
        prerequisite = "" if variable in checker.model.design.inputs else "make it a column of the data, and "
        yield Recommendation(
            ("trend", "skew", "tails", "bend"),
            f"{'If that is not the cause, try' if is_conditional else 'Try'} {power}: "
            f"{prerequisite}suggest(m) compares the choices{curves}.{family}",
            f"The model might fit better with {checker.get_label(variable)} on another scale. As it stands, the "
            "usual ranges for single cases will be too wide in some places and too narrow in others."
            + (f" It also {bend_clause}." if curved_predictors else ""),
        )
    elif curved_predictors:
        yield Recommendation(
            ("bend",),
            f"The search found no curve in {curved_predictors} that is clearly better. Look at plot_residuals(m)."
            if _is_suggested(checker)
            else f"Give {curved_predictors} another curve, such as a log, a quadratic or a smooth: "
            "suggest(m) compares them.",
            f"The model {bend_clause}, which makes it too high in some ranges and too low in others.",
        )
    for result in violations.get("interaction", ()):
        call = f'update(m, ". ~ . + {result.subjects[0]}")'
        yield Recommendation(
            ("interaction",),
            f"If the interaction remains, add it: {call}."
            if power or curved_predictors
            else f"Add the interaction: {call}.",
            f"The model takes each effect to be the same throughout, but {result.finding}. So those are averages.",
        )


def _choose_response_transform(checker: ModelChecker, violations: ViolationsByTopic) -> str | None:
    """Return a phrase for the transform of the response that could remove a variance trend or skewness, or None."""
    model, values = checker.model, checker.response_summary
    signs = [result.test.effect_size > 0 for topic in ("trend", "skew") for result in violations.get(topic, ())]
    if not model.has_capability(Capability.RESPONSE_POWER) or model.get_auxiliary_parameter("lambda") is not None:
        return None
    if _is_suggested(checker) or model.design.offsets or values.minimum < 0 or len(set(signs)) != 1:
        return None
    scale = model.response_scale
    needs_lower_power = signs[0] == scale.is_increasing
    if values.has_tied_minimum or values.has_tied_maximum or values.maximum < 1.5 * values.minimum:  # no power can help
        return None
    if np.isfinite(scale.variable_range).all():  # as after a logit, which is no power
        return f"another scale for {scale.variable}"
    if scale.is_linear and needs_lower_power:
        return f"a log or square root of {scale.variable}"
    return f"a {'lower' if needs_lower_power else 'higher'} power of {scale.variable}"


def _recommend_covariance(
    checker: ModelChecker, violations: ViolationsByTopic, is_conditional: bool
) -> Iterator[Recommendation]:
    """Yield at most one recommendation, since a covariance for dependent rows is also heteroscedasticity-robust."""
    if checker.model.random_effect_groups:  # the model has no other errors
        if violations.keys() & {"dependence", "trend", "spread"}:
            fault = "are not independent" if "dependence" in violations else "have an uneven spread"
            text = f"The residuals {fault}, so the intervals are only approximate."
            yield Recommendation(("dependence", "trend", "spread"), f"{text} A random slope may help.", text)
    elif "dependence" in violations:
        is_positive = violations["dependence"][0].test.effect_size > 0
        opening = "If rows are still alike, allow for that in the errors" if is_conditional else "Allow for dependence"
        yield Recommendation(
            ("dependence", "trend", "spread"),
            f"{opening}. {_format_dependence_instruction(checker)}",
            "The rows are not independent, so the intervals and p-values "
            + ("overstate the certainty." if is_positive else "may be too cautious."),
        )
    elif violations.keys() & {"trend", "spread"}:
        yield Recommendation(
            ("trend", "spread"),
            f"{'If the spread is still uneven, use' if is_conditional else 'Use'} robust errors: "
            f'update(m, vcov="{checker.robust_type}").{_format_calibration_advice(checker)}',
            "Some rows vary more than the model allows for and others less, so its intervals and p-values may be off.",
        )


def _format_dependence_instruction(checker: ModelChecker) -> str:
    model, dependence, serial = checker.model, checker.dependence, "update(m, vcov=newey_west())"
    has_lmer = model.has_capability(Capability.SUMS_OF_SQUARES)
    if factors := dependence.cluster_factors:
        names = [factor.group_expression for factor in factors]
        call = f"update(m, cluster={json.dumps(' + '.join(names), ensure_ascii=False)})"
        mixed = f", or fit {_format_mixed_call(checker, factors)}" if has_lmer else ""
        return f"Rows of the same {' or '.join(names)} are not independent: use {call}{mixed}."
    groups = f'update(m, cluster="group"){", or lmer with (1 | group) for repeated measures" if has_lmer else ""}'
    persistence = (
        " The correlation is too strong for newey_west alone: model the changes from one time to the next."
        if dependence.list_unhandled_predictors(NeweyWest(None, None), is_clustered=False)
        else ""
    )
    if isinstance(model.spec.vcov, NeweyWest):
        return f"{persistence.strip() or 'Use a longer lag.'} If the rows come in groups, use {groups}."
    if dependence.time_predictor:
        return f"The rows are in order of {dependence.time_predictor.name}. If that is time, use {serial}.{persistence}"
    return (
        f"If the rows come in groups use {groups}. If they are in time order use {serial}.{persistence} "
        "If they were only sorted by the response, ignore this."
    )


def _format_mixed_call(checker: ModelChecker, factors: Sequence[GroupingFactor]) -> str:
    """Return the `lmer` call in which `factors` and the absorbed factors are random intercepts."""
    model = checker.model
    terms, offsets = model.design.terms, () if model.spec.offset else model.design.offsets
    groups = {factor.label: factor.group_expression for factor in factors}
    labels = [label for label in (*terms.labels, *(offset.label for offset in offsets)) if label not in groups]
    labels += [f"(1 | {groups.get(label, label)})" for label in dict.fromkeys((*groups, *terms.absorbed_labels))]
    formula = f"{deparse_expression(model.response)} ~ {' + '.join(labels)}"
    return f"lmer({json.dumps(formula, ensure_ascii=False)}, data)"


def _format_calibration_advice(checker: ModelChecker) -> str:
    call = 'predict(m, new, interval="prediction", method="calibrated")'
    return f" For single cases, use {call}." if checker.model.response_model.has_additive_errors else ""


def _recommend_for_non_normality(checker: ModelChecker, violations: ViolationsByTopic) -> Iterator[Recommendation]:
    if violations.keys() & {"skew", "tails"}:
        validity = (
            "With this many rows, that matters little for effects"
            if checker.residual_summary.row_count >= _MIN_ASYMPTOTIC_ROWS
            else "Intervals for effects are only approximate"
        )
        text = f"The residuals are not normal, so the usual ranges for single cases are unreliable. {validity}."
        yield Recommendation(
            ("skew", "tails"),
            text.replace("the usual ranges for single cases", "normal prediction intervals")
            + _format_calibration_advice(checker),
            text,
        )


def _recommend_for_unusual_rows(
    violations: ViolationsByTopic, is_gross: bool, is_conditional: bool = False
) -> Iterator[Recommendation]:
    if names := [
        name for topic in ("outliers", "influence") for result in violations.get(topic, ()) for name in result.subjects
    ]:
        rows = format_row_labels([*dict.fromkeys(names)])
        purpose = "first: an error there would explain the other findings" if is_gross else "for errors"
        yield Recommendation(
            ("outliers", "influence", *(("skew", "tails") if is_gross else ())),
            f"Check {rows} {purpose}{', if still unusual' if is_conditional else ''}. Keep what is right, and report "
            f"any "
            "conclusion that changes without it.",
            f"The results may depend on {rows}, which should be checked against the source."
            if "influence" in violations
            else f"The model is far off for {rows}, which should be checked against the source.",
        )
    if "leverage" in violations and not is_gross:
        yield Recommendation(
            ("leverage",),
            "A row of leverage 1 alone decides a coefficient. Merge rare levels; hatvalues(m) shows the rows.",
            "Some estimates rest on a single row each.",
        )
