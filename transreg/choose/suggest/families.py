"""The choice between a linear model and the glm that suits the kind of response."""

import math
from dataclasses import replace

import numpy as np

from transreg.choose.censoring import CensoringIntervals, choose_censoring_intervals
from transreg.choose.compare import ModelScore, score_model
from transreg.choose.suggest.improve import (
    MAX_ERROR_RATIO,
    MIN_AICC_GAIN,
    RESPONSE_KEY,
    CandidateFit,
    ChangeEvidence,
    SearchResult,
    improve_model,
    refit_candidate,
    try_interaction,
)
from transreg.choose.suggest.scope import build_formula
from transreg.diagnostics.residual_statistics import compute_dispersion_test
from transreg.diagnostics.response_kind import ResponseKind, ResponseSummary, get_free_dispersion_family
from transreg.errors import TransregError
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel

_BOUNDARY_FRACTION = 0.1  # of a proportion's range; this near 0 or 1, linear predictions go out of range
_CLOSE_ERROR_RATIO = 1.02  # of leave-one-out errors, within which two models of a proportion predict equally well
_DISPERSION_P_VALUE, _MIN_DISPERSION_RATIO = 0.01, 1.2  # a smaller ratio changes standard errors by less than 10%


def search_models(
    original: CandidateFit,
    keep: set[str],
    values: ResponseSummary,
    kind: ResponseKind | None,
    intervals: CensoringIntervals | None,
) -> SearchResult:
    """Return the best model over families and transforms. If `kind` is uncertain, its glm must fit better."""
    model = original.model
    if kind is None and not model.response_model.has_additive_errors:
        return _search_family(original, keep) or improve_model(original, keep, None, intervals)
    generalised = _search_family(original, keep, kind, values) if kind and not model.design.offsets else None
    if kind and kind.is_certain:
        if (
            generalised
            and generalised.best.model.response_model.family.has_likelihood
            and not (generalised.best.score.loo_rmse > MAX_ERROR_RATIO * original.score.loo_rmse)
        ):
            return generalised
        result = improve_model(original, keep, None, intervals)
        if generalised is None:
            return result
        # A quasi family has no likelihood, so it must predict better than the best linear model.
        is_worse = rescale_errors(model, generalised.best).loo_rmse > result.best.score.loo_rmse
        winner, loser = (result, generalised) if is_worse else (generalised, result)
        winner.candidates.append(loser.best)
        return winner
    allows_power = model.has_capability(Capability.RESPONSE_POWER) and not model.design.offsets
    response = values if allows_power and model.response_scale.variable in model.design.inputs else None
    result = improve_model(original, keep, response, intervals)
    if (
        result.best is not original
        and not result.excluded_rows
        and (crossed := try_interaction(original, result.best, keep, intervals))
    ):
        interaction_result = improve_model(crossed, keep, response, intervals)
        result = replace(interaction_result, candidates=[*result.candidates, *interaction_result.candidates])
    if generalised is None or kind is None:
        return result
    best_glm, needs_change = generalised.best, result.best is not original
    linear = score_model(result.best.model, choose_censoring_intervals([best_glm.model], model.response_scale))
    if math.isnan(bic_gain := linear.bic - best_glm.score.bic):
        is_close = rescale_errors(model, best_glm).loo_rmse <= linear.loo_rmse * _CLOSE_ERROR_RATIO
        upper_bound = 100 if kind.name == "proportion" and values.maximum > 1 else 1
        prefers_glm = is_close and (
            needs_change
            or values.minimum / upper_bound < _BOUNDARY_FRACTION
            or 1 - _BOUNDARY_FRACTION < values.maximum / upper_bound <= 1
        )
    else:
        # Where a linear model needs a transformation, and above all one of y + 1, prefer the glm.
        required_gain = (
            MIN_AICC_GAIN if result.best.model.response_scale.is_linear else 0 if values.minimum else -MIN_AICC_GAIN
        )
        is_close, prefers_glm = bic_gain > -MIN_AICC_GAIN, bic_gain > required_gain
    # A negative binomial fits most skewed amounts, but only a count has a variance that equals its mean.
    if prefers_glm and (kind.is_likely or best_glm.model.response_model.family.name == "poisson"):
        return SearchResult(best_glm, [best_glm, result.best], generalised.excluded_rows)
    if is_close and kind.is_likely:
        result.candidates.append(best_glm)
    return result


def _search_family(
    original: CandidateFit, keep: set[str], kind: ResponseKind | None = None, values: ResponseSummary | None = None
) -> SearchResult | None:
    """Return the best glm for `kind`, or in the model's own family; None if that family cannot be fitted.

    Unmodelled curvature also causes overdispersion, so a free dispersion is retained only if it is still needed.
    """

    def refit_in_family(
        trial: CandidateFit, formula: str, family: str, link: str | None, explanation: str
    ) -> CandidateFit:
        model = refit_candidate(trial.model, formula, family=family, link=link, theta=None, variance_power=None)
        evidence = {RESPONSE_KEY: ChangeEvidence(explanation)}  # listed first, and replaces any earlier explanation
        return CandidateFit(model, score_model(model, None), {**evidence, **trial.evidence, **evidence})

    def relax_dispersion(trial: CandidateFit) -> CandidateFit:
        model = trial.model
        if (
            (test := compute_dispersion_test(model)) is None
            or test.p_value > _DISPERSION_P_VALUE
            or 1 / _MIN_DISPERSION_RATIO < test.effect_size < _MIN_DISPERSION_RATIO
        ):
            return trial
        explanation = ", ".join(
            [*filter(None, [reason]), "overdispersed" if test.effect_size > 1 else "underdispersed"]
        )
        family = get_free_dispersion_family(model, test.effect_size)
        return refit_in_family(trial, model.formula, family, model.spec.link, explanation) if family else trial

    try:
        fixed_dispersion, reason = original, kind.name if kind else ""
        if kind and values:
            formula = build_formula(original.model, kind.format_left_side(original.model, values), [])
            fixed_dispersion = refit_in_family(original, formula, kind.family, None, reason)
        start = relax_dispersion(fixed_dispersion)
        result = improve_model(start, keep, None, None)
        if start is not fixed_dispersion and result.best is not start:
            response_model = fixed_dispersion.model.response_model
            family, link = response_model.family.name, response_model.link.name
            restored = refit_in_family(result.best, result.best.model.formula, family, link, reason)
            if relax_dispersion(restored) is restored:
                result.best = restored
    except TransregError:
        return None
    result.candidates += [result.best, start]
    result.fallback = start
    return result


def rescale_errors(model: FittedModel, trial: CandidateFit) -> ModelScore:
    """Return the score of `trial` with errors in the units of `model`: y/100 for a glm of I(y/100), y for an lm."""
    scale, trial_score = model.response_scale, trial.score
    if not scale.is_linear or trial.model.response_scale.variable != scale.label:
        return trial_score
    unit = 1 / abs(float(scale.compute_slope(np.ones(1))[0]))
    return trial_score._replace(rmse=unit * trial_score.rmse, loo_rmse=unit * trial_score.loo_rmse)


def has_same_family(first: FittedModel, second: FittedModel) -> bool:
    return first.response_model.label == second.response_model.label
