"""Iterative improvement of a model: each round searches a batch of predictors, and verifies the result by a refit.

A round costs about as much as a few fits. With many predictors, a screening test orders them by curvature, and rounds
continue only while some predictor fails it.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

from transreg.choose.censoring import CensoringIntervals
from transreg.choose.compare import ModelScore, score_model
from transreg.choose.segmented import segmented
from transreg.choose.suggest.candidates import (
    CandidateTerm,
    PredictorTransform,
    ResponseTransform,
    format_estimated_power,
    format_smooth,
    list_response_candidates,
    supports_power_search,
)
from transreg.choose.suggest.error_models import ErrorModel, fit_error_model
from transreg.choose.suggest.scope import (
    build_formula,
    build_search_scope,
    find_replaceable_predictors,
    get_search_fraction,
    sample_columns,
    screen_curvature,
    supports_smooths,
)
from transreg.choose.suggest.search import CoordinateSearch, ModelChoice, compute_parameter_penalty
from transreg.diagnostics.omitted_terms import build_interaction_terms, compute_score_tests
from transreg.diagnostics.residual_statistics import (
    PROBLEM_P_VALUE,
    find_unusual_rows,
    list_checked_predictors,
    summarise_residuals,
)
from transreg.diagnostics.response_kind import ResponseSummary
from transreg.errors import TransregError
from transreg.estimators.refit import refit_model
from transreg.formula import deparse_expression, parse_formula, update_formula
from transreg.formula.ast import walk_tree
from transreg.models.model import FittedModel
from transreg.printing import format_number
from transreg.transforms.smooths import is_smooth_call

MIN_AICC_GAIN = 4.0  # the decrease in AICc required to replace a model (Burnham and Anderson 2002, section 2.6)
RESPONSE_KEY = "~"  # the key of the left side in mappings by predictor name

_BATCH_SIZE = 12  # predictors in one round, whose cost is cubic in this
_SCREEN_P_VALUE = 0.01  # below this, a predictor is searched in a later round
_MIN_ALTERNATIVE_FITS, _MAX_FITS = 4, 8
_EQUAL_ERROR_RATIO = 1.05  # leave-one-out errors within this factor are taken as equal
_MIN_LISTED_GAIN = 2.0  # of twice the log-likelihood, for each change that adds to a model
MAX_ERROR_RATIO = 1.15  # a candidate is rejected if its leave-one-out error is larger by this factor


class ChangeEvidence(NamedTuple):
    """One change, and its contribution to twice the log-likelihood given the other changes (NaN if unknown)."""

    label: str
    gain: float = math.nan
    cost: float = 0.0


class CandidateFit(NamedTuple):
    """A fitted candidate. `evidence` is keyed by predictor; `decisive_rows` label any rows that cause its gain."""

    model: FittedModel
    score: ModelScore
    evidence: Mapping[str, ChangeEvidence] = {}
    decisive_rows: tuple[str, ...] = ()


@dataclass
class SearchResult:
    """The state of a search. `errors` is the model of the errors that suits `best`."""

    best: CandidateFit
    candidates: list[CandidateFit] = field(default_factory=list)
    excluded_rows: dict[str, None] = field(default_factory=dict)
    fallback: CandidateFit | None = None  # suggested if the table ranks `best` below the original
    rejected: CandidateFit | None = None  # the former `best`, in that case
    errors: ErrorModel = field(default_factory=ErrorModel)


def refit_candidate(model: FittedModel, formula: str, **changes: Any) -> FittedModel:
    """Return `model` refitted to the same rows with `formula`, and with `changes` to its spec."""
    has_smooth = any(map(is_smooth_call, walk_tree(parse_formula(formula).right)))
    spec = replace(model.spec, formula=formula, allows_smooths=has_smooth, **changes)
    candidate = refit_model(model, spec)
    if candidate.counts.fitted > model.counts.fitted:  # a variable such as ifelse(x > 0, x, NA) had left rows out
        required = (*spec.required, *model.design.terms.variable_labels, deparse_expression(model.response))
        candidate = refit_model(model, replace(spec, required=required))
    return candidate


def improve_model(
    start: CandidateFit, keep: Collection[str], response: ResponseSummary | None, intervals: CensoringIntervals | None
) -> SearchResult:
    """Return the result of searching the predictors not in `keep`, and the response's powers if `response` is given."""
    result = SearchResult(start)
    names = [name for name in find_replaceable_predictors(start.model) if name not in keep]
    pending = {name: sample for name, sample in sample_columns(start.model, names).items() if sample.is_searchable}
    count, is_first = len(pending), True
    while not result.best.model.is_perfect and (is_first or pending):
        batch = list(pending)
        if len(pending) > _BATCH_SIZE or not is_first:
            p_values = screen_curvature(result.best.model, pending)
            selected = (
                name
                for name in sorted(pending, key=p_values.__getitem__)
                if is_first or p_values[name] < _SCREEN_P_VALUE
            )
            batch = sorted(islice(selected, _BATCH_SIZE), key=batch.index)
        if not batch and not is_first:
            break
        before, is_glm = result.best, not start.model.response_model.has_additive_errors
        fit_count = _MIN_ALTERNATIVE_FITS if is_first and get_search_fraction(start.model) == 1 else 0
        _run_round(result, batch, response, intervals, count, fit_count, allows_smooths=not is_glm)
        model = result.best.model
        # The round used the working weights and the power of the previous model. A smooth would adapt to their errors.
        if is_glm or (result.best is not before and model.get_auxiliary_parameter("lambda") is not None):
            remaining = [name for name in batch if name in find_replaceable_predictors(model)]
            _run_round(result, remaining, response, intervals, count, 0, allows_smooths=True)
        pending, is_first = {name: sample for name, sample in pending.items() if name not in batch}, False
    return result


def try_interaction(
    original: CandidateFit, changed: CandidateFit, keep: Collection[str], intervals: CensoringIntervals | None
) -> CandidateFit | None:
    """Return `original` plus its most significant omitted interaction, if its AICc clearly beats that of `changed`.

    A power of the response can mimic a product of two predictors (Tukey 1949).
    """
    model, variables = original.model, list_checked_predictors(original.model.design)
    products = build_interaction_terms(model, variables, summarise_residuals(model, variables))[0]
    tests = compute_score_tests(model, [product for product in products if {*product.predictor_names}.isdisjoint(keep)])
    term = min(tests, key=lambda product: (tests[product].p_value, -tests[product].effect_size), default=None)
    if term is None or tests[term].adjust_bonferroni(len(tests)).p_value > PROBLEM_P_VALUE:
        return None
    extended = refit_candidate(
        model, update_formula(model.design.terms, f". ~ . + {term.expression}"), chosen_by="suggest"
    )
    extended_score = score_model(extended, intervals)
    evidence = {term.expression: ChangeEvidence(term.expression, 2 * (extended_score.log_lik - original.score.log_lik))}
    return (
        CandidateFit(extended, extended_score, evidence)
        if extended_score.aicc < changed.score.aicc - MIN_AICC_GAIN
        else None
    )


def _run_round(
    result: SearchResult,
    names: Sequence[str],
    response: ResponseSummary | None,
    intervals: CensoringIntervals | None,
    predictor_count: int,
    min_fits: int,
    allows_smooths: bool,
) -> None:
    """Search `names`, again without any unusual rows, and update `result`.

    Choices are fitted in rank order until one improves the model and at least `min_fits` have been fitted.
    """
    base = result.best
    responses = _list_response_transforms(base.model, response) if response else []
    if not names and not responses:
        return

    def build_search(excluded_positions: Sequence[int] = ()) -> CoordinateSearch:
        scope = build_search_scope(
            base.model,
            {name: base.evidence.get(name, ChangeEvidence("")).cost for name in names},
            responses,
            allows_smooths and supports_smooths(base.model),
            excluded_positions,
        )
        return CoordinateSearch(scope, compute_parameter_penalty(scope.row_count, predictor_count))

    search = build_search()
    best_choice = search.ranked[0]
    fits = {best_choice.key: _fit_choice(base, search, best_choice, intervals)} if any(best_choice.key) else {}
    models = base.model, *(trial.model for trial in fits.values() if trial)
    summaries = [(model, summarise_residuals(model)) for model in models]
    # An erroneously small response is an outlier only on the log scale, where it prevents the log's selection.
    log_indices = [
        k for k, transform in enumerate(search.scope.responses) if k and transform.expression.startswith("log(")
    ]
    if (
        log_indices
        and best_choice.response_index not in (0, *log_indices)
        and (probe := _fit_choice(base, search, search.start._replace(response_index=log_indices[0]), intervals))
    ):
        summaries.append((probe.model, summarise_residuals(probe.model)))
    unusual = find_unusual_rows(summaries)
    reduced = build_search(list(unusual)) if unusual else search
    if (
        best_choice.response_index
        and reduced.ranked[0].response_index
        and (gross_rows := find_unusual_rows(summaries, include_mild=False)) != unusual
    ):
        # The response needs a transform with or without these rows, so mild outliers are a symptom and are included.
        unusual, reduced = gross_rows, build_search(list(gross_rows)) if gross_rows else search
    if unusual and not _is_robust_choice(best_choice, reduced):
        if (trial := fits.get(best_choice.key)) and not _is_every_change_beneficial(best_choice, reduced):
            result.candidates.append(trial._replace(decisive_rows=tuple(unusual.values())))
        search, fits, min_fits = reduced, {}, 0
        result.excluded_rows |= dict.fromkeys(unusual.values())
    else:
        unusual = {}

    def fit_once(choice: ModelChoice) -> CandidateFit | None:
        if any(choice.key) and choice.key not in fits:
            fits[choice.key] = _fit_choice(base, search, choice, intervals)
        return fits.get(choice.key, base)

    choices = list(islice(_iter_useful_choices(search), _MAX_FITS))
    totals = {choice: search.compute_penalised_deviance(choice) for choice in (search.start, *choices)}
    errors = {search.start: fit_error_model(base.model, names, search.parameter_penalty, unusual)}
    promising = [choice for choice in choices if totals[choice] < totals[search.start]]
    if promising and errors[search.start].gain:
        for choice in _list_finalists(search, promising[0], is_serial=errors[search.start].serial_gain > 0):
            if any(choice.key) and (trial := fit_once(choice)):
                added_df = trial.model.statistics.effective_df - base.model.statistics.effective_df
                errors[choice] = fit_error_model(trial.model, names, search.parameter_penalty, unusual, added_df)
        totals = {choice: search.compute_penalised_deviance(choice) - errors[choice].gain for choice in errors}
        finalists = sorted(
            (choice for choice in errors if totals[choice] < totals[search.start]), key=totals.__getitem__
        )
        promising = [*finalists, *promising] if finalists else []
    result.errors = errors[search.start]
    for choice in promising:
        if (trial := fit_once(choice)) and _is_better(trial, base, bool(unusual)):
            result.best, result.errors = trial, errors.get(choice, ErrorModel())
            break
    for choice in choices[:min_fits]:
        fit_once(choice)
    trials = [trial for trial in fits.values() if trial]
    result.candidates += trials
    if result.best is not base and not unusual and not errors[search.start].serial_gain:
        # The simpler form comes first only where it fits as well.
        score = result.best.score
        clearly_better = (
            trial
            for trial in trials
            if trial.score.aicc < score.aicc - MIN_AICC_GAIN
            and trial.score.loo_rmse * _EQUAL_ERROR_RATIO < score.loo_rmse
        )
        if better := min(clearly_better, key=lambda trial: trial.score.aicc, default=None):
            result.best, result.errors = better, ErrorModel()


def _list_finalists(search: CoordinateSearch, best: ModelChoice, is_serial: bool) -> list[ModelChoice]:
    """Return `best` and the simpler choices that a model of the errors may favour.

    These are the best choice that keeps the response and, if `is_serial`, each single reversion of `best` and the best
    choice without a smooth.
    """
    finalists = [best, *islice((choice for choice in search.ranked if not choice.response_index), 1)]
    if is_serial:
        familiar = (choice for choice in search.ranked if not any(c.is_smooth for c in search.list_candidates(choice)))
        finalists += [*islice(familiar, _MIN_ALTERNATIVE_FITS), *search.list_reverted_choices(best).values()]
    return list({choice.key: choice for choice in finalists[::-1]}.values())


def _list_response_transforms(model: FittedModel, response: ResponseSummary) -> list[ResponseTransform]:
    """Return the left sides to try. The power is estimated with the model's current predictors."""
    name, terms = model.response_scale.variable, model.design.terms
    values, has_boundary_ties, estimate = (
        sample_columns(model, [name])[name],
        response.has_tied_minimum or response.has_tied_maximum,
        None,
    )
    if not supports_power_search(values) or not math.isfinite(
        model.response_scale.compute_log_jacobian(values.sample).sum()
    ):
        return []
    if terms.has_constant and not has_boundary_ties and model.get_auxiliary_parameter("lambda") is None:
        try:
            formula = build_formula(model, format_estimated_power(name, values), [])
            power_model = refit_model(model, replace(model.spec, formula=formula, vcov=None, cluster=()))
            estimate = power_model.get_auxiliary_parameter("lambda")
        except TransregError:
            pass
    assert terms.response is not None
    candidates = list_response_candidates(name, values, terms.has_constant, has_boundary_ties, estimate)
    return [candidate for candidate in candidates if candidate.expression != deparse_expression(terms.response)]


def _is_robust_choice(choice: ModelChoice, reduced: CoordinateSearch) -> bool:
    """Return whether, without the unusual rows, `choice` improves on each simplification and is near the optimum."""
    return (
        _is_every_change_beneficial(choice, reduced)
        and reduced.compute_penalised_deviance(choice)
        <= reduced.compute_penalised_deviance(reduced.ranked[0]) + 1.5 * reduced.parameter_penalty
    )


def _is_every_change_beneficial(choice: ModelChoice, search: CoordinateSearch) -> bool:
    """Return whether undoing any one change in `choice` increases the penalised deviance."""
    return all(
        search.compute_penalised_deviance(choice) < search.compute_penalised_deviance(other)
        for other in search.list_reverted_choices(choice).values()
    )


def _iter_useful_choices(search: CoordinateSearch) -> Iterator[ModelChoice]:
    """Yield the ranked choices, skipping those with a change that neither lowers the deviance nor simplifies."""
    for choice in search.ranked:
        deviance, total = search.compute_deviance(choice), search.compute_penalised_deviance(choice)
        undone = search.list_reverted_choices(choice).values()
        if undone and all(
            search.compute_deviance(o) > deviance + _MIN_LISTED_GAIN or search.compute_penalised_deviance(o) > total
            for o in undone
        ):
            yield choice


def _fit_choice(
    base: CandidateFit, search: CoordinateSearch, choice: ModelChoice, intervals: CensoringIntervals | None
) -> CandidateFit | None:
    """Return the fit of `choice` with its evidence, or None if it cannot be fitted to all the rows."""
    scope = search.scope
    candidates = search.list_candidates(choice)
    for index, pick in enumerate(choice.predictor_choices):
        if candidates[index].is_smooth:
            term = format_smooth(candidates[index], search.compute_smooth_df(index, pick))
            candidates[index] = PredictorTransform(
                term, candidates[index].cost, CandidateTerm(term, candidates[index].main.apply)
            )
    picks = [
        (predictor, candidate)
        for predictor, candidate, pick in zip(scope.predictors, candidates, choice.predictor_choices, strict=True)
        if pick.candidate_index
    ]
    left = scope.responses[choice.response_index].expression
    try:
        model = refit_candidate(base.model, build_formula(base.model, left, picks), chosen_by="suggest")
        for _, candidate in picks:
            model = segmented(model, candidate.main.expression) if candidate.is_hinge else model
    except TransregError:
        return None
    if model.statistics.residual_df <= 0 or model.counts.fitted != base.model.counts.fitted:
        return None
    evidence, deviance = dict(base.evidence), search.compute_deviance(choice)
    power = model.get_auxiliary_parameter("lambda")
    for position, other in search.list_reverted_choices(choice).items():
        name, label = RESPONSE_KEY, left if power is None else f"{left} at the power {format_number(power, 2)}"
        cost = 0.0
        if position is not None:
            name, (label, cost, *_) = scope.predictors[position].name, candidates[position]
        previous_gain = evidence[name].gain if name in evidence else 0.0
        evidence[name] = ChangeEvidence(label, previous_gain + search.compute_deviance(other) - deviance, cost)
    return CandidateFit(model, score_model(model, intervals), evidence)


def _is_better(trial: CandidateFit, base: CandidateFit, has_excluded_rows: bool) -> bool:
    """Return whether the fits to all rows confirm the search: by AICc where it exists, and without a much larger error.

    Scores that include excluded rows cannot overrule the search.
    """
    new, old = trial.score, base.score
    is_weighted = base.model.design.weights is not None  # smearing can be far off under sampling weights
    if not (math.isfinite(new.rmse) or math.isnan(old.rmse) or is_weighted):
        return False
    margin = 0 if trial.evidence.keys() == base.evidence.keys() else MIN_AICC_GAIN  # 0 to revise an earlier change
    error, old_error = (score.loo_rmse if math.isfinite(old.loo_rmse) else score.rmse for score in (new, old))
    has_acceptable_error = is_weighted or math.isnan(old_error) or error <= MAX_ERROR_RATIO * old_error
    return has_excluded_rows or (has_acceptable_error and (new.aicc < old.aicc - margin or math.isnan(old.aicc)))
