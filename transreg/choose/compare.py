"""`compare`: scores of models with any transform or family, on the original scale of their response variable."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from transreg.choose.censoring import CensoringIntervals, build_log_probability_evaluator, choose_censoring_intervals
from transreg.columns import Floats
from transreg.errors import TransregError, add_hint, format_list, warn
from transreg.formula import deparse_expression
from transreg.matrix.model_frame import ModelFrame
from transreg.models.fit_statistics import compute_information_criteria, divide_or_nan, format_refit_notes
from transreg.models.model import FittedModel, check_model
from transreg.models.response_inversion import get_identity_scale
from transreg.models.scale import ResponseScale
from transreg.passes.hashing import HASH_MODULUS, compute_index_checksum
from transreg.printing import FrameTable
from transreg.public import public
from transreg.retransformation.smearing import get_smearing_estimator
from transreg.submodels.nesting import check_same_rows
from transreg.submodels.partialling import get_row_positions
from transreg.transforms.aggregates import SampleMoments, SampleMomentsStatistic


class ModelScore(NamedTuple):
    """One row of the table of `compare`."""

    df: float
    log_lik: float
    aic: float
    aicc: float
    bic: float
    bicc: float
    rmse: float
    loo_rmse: float
    r_squared: float


class _ComparisonSums(NamedTuple):
    """Mergeable sums over rows. `log_likelihood_term` is the log Jacobian, or the log probability of the intervals."""

    log_likelihood_term: float
    squares: float
    loo_squares: float
    zero_weight_checksum: int
    response: SampleMoments


@public
def compare(*models: FittedModel) -> FrameTable:
    """Score models of the same rows and response variable on its original scale, in the order given.

    `log_lik` includes the Jacobian of each left side, so the criteria can be compared; lower is better. Beside a
    discrete family, or where many rows share the lowest value, it is the probability of each value's cell. `df` counts
    sigma and any estimated power or breakpoint. Errors are the variable less the model's mean, unweighted: a `glm`'s
    own, or Duan's smearing estimate after a transformation.

    >>> from transreg import datasets, lm
    >>> cars = datasets.load("cars")
    >>> table = compare(lm("dist ~ speed", cars), lm("log(dist) ~ log(speed)", cars))
    >>> table.to_frame()[["formula", "aic", "loo_rmse"]].round(2)
                      formula     aic  loo_rmse
    1            dist ~ speed  419.16     15.70
    2  log(dist) ~ log(speed)  409.12     15.34
    """
    if not models:
        raise TransregError("compare needs at least one model, as in compare(m1, m2).")
    if isinstance(models[0], list | tuple):
        raise TransregError("compare takes the models themselves. For a list, write compare(*models).")
    for model in models:
        check_model(model)
    refit_notes, models = format_refit_notes(models), tuple(model.as_maximum_likelihood() for model in models)
    scales = resolve_common_scales(models)
    check_same_rows(models, weights=False)
    intervals = choose_censoring_intervals(models, scales[0])
    sums = [_accumulate_score_sums(model, scale, intervals) for model, scale in zip(models, scales, strict=True)]
    for number, other in enumerate(sums[1:], 2):
        if other.zero_weight_checksum != sums[0].zero_weight_checksum:
            raise TransregError(
                f"models 1 and {number} give zero weight to different rows, so they were fitted to different rows. "
                "Leave those rows out of both."
            )
    scores = [_compute_score(model, model_sums, intervals) for model, model_sums in zip(models, sums, strict=True)]
    notes = [*refit_notes, *iter_score_notes(models, scores, intervals)]
    pairs = zip(scales, sums, strict=True)
    if intervals is None and (
        undefined := [scale.label for scale, model_sums in pairs if not math.isfinite(model_sums.log_likelihood_term)]
    ):
        notes.append(
            f"There is no likelihood on this scale for {format_list([*dict.fromkeys(undefined)])}: the slope is "
            f"infinite "
            f"or zero at some value of {scales[0].variable}, as a square root's is at 0. Judge by loo_rmse, or add a "
            "constant inside the left side. Models with the same left side can still be ranked by aic(m)."
        )
        warn(notes[-1][0].lower() + notes[-1][1:])
    heading = f"Models compared on the scale of {scales[0].variable}", ""
    return FrameTable(heading, build_score_frame(models, scores), 5, tuple(notes))


def score_model(model: FittedModel, intervals: CensoringIntervals | None) -> ModelScore:
    """Return the scores of `model` on its own response scale."""
    model = model.as_maximum_likelihood()
    return _compute_score(model, _accumulate_score_sums(model, model.response_scale, intervals), intervals)


def build_score_frame(models: Sequence[FittedModel], scores: Sequence[ModelScore]) -> pd.DataFrame:
    """Return one row for each model, with a `family` column if any of `models` has a family."""
    frame = pd.DataFrame(scores, index=pd.RangeIndex(1, len(models) + 1))
    if not all(model.response_model.has_additive_errors for model in models):
        frame.insert(0, "family", [model.response_model.label for model in models])
    frame.insert(0, "formula", [model.formula for model in models])
    return frame


def iter_score_notes(
    models: Sequence[FittedModel], scores: Sequence[ModelScore], intervals: CensoringIntervals | None
) -> Iterator[str]:
    """Yield notes that explain a censored likelihood and each missing score."""
    name = models[0].response_scale.variable
    if (
        intervals is not None
        and not all(model.response_model.is_discrete for model in models)
        and any(math.isfinite(row.log_lik) for row in scores)
    ):
        yield f"The likelihood is the probability of each observed value of {name}, since {intervals.reason}."
    if not all(model.response_model.family.has_likelihood for model in models):
        yield add_hint("A quasi family has no likelihood.", "Judge it by loo_rmse.")
    if any(model.random_effect_groups for model in models):
        yield add_hint("A mixed model's errors are for a row of a known group.", "For new groups, use validate().")
        if intervals is not None:
            yield "A mixed model has no such probability, because its rows are not independent. Judge it by loo_rmse."
    if intervals is not None and not all(map(intervals.is_compatible_with, models)):
        yield "A model whose weights are not the binomial's trials has no likelihood to set beside a weighted count's."
    if any(math.isnan(row.rmse) for row in scores):
        yield f"The errors are NA where a model has no mean: its fit plus a residual is beyond any value of {name}."
    if any(math.isnan(row.loo_rmse) and not math.isnan(row.rmse) for row in scores):
        explanation = "is NA where the other rows cannot predict some row, as when its leverage is 1."
        yield add_hint(f"The error on left-out rows {explanation}", technical=f"loo_rmse {explanation}")


def resolve_common_scales(models: Sequence[FittedModel]) -> list[ResponseScale]:
    """Return each model's scale from a response variable that all `models` share, or raise `TransregError`."""
    scales = [model.response_scale for model in models]
    if len({scale.variable for scale in scales}) == 1:
        return scales
    linear = [model for model in models if model.response_model.has_additive_errors]
    if len(linear) == len(models) and len({deparse_expression(model.response) for model in models}) == 1:
        return [get_identity_scale(model) for model in models]  # monotone for some of the rows only
    for model in linear:
        model.get_original_scale()  # raises for a non-invertible left side, the more likely cause
    names = list(dict.fromkeys(scale.variable for scale in scales))
    raise TransregError(
        f"the models have different response variables ({format_list(names)}), so there is no scale that they share. "
        "Write each left side in terms of one column, as in y and log(y)."
    )


def _accumulate_score_sums(
    model: FittedModel, scale: ResponseScale, intervals: CensoringIntervals | None
) -> _ComparisonSums:
    """Return the `_ComparisonSums` of `model`, in one pass.

    Deleting a row shifts its linear predictor by -e h / (1 - h): exactly for least squares, to first order for a glm.
    """
    evaluate_influence, working, moments = (
        model.build_score_evaluator(),
        model.build_working_evaluator(),
        SampleMomentsStatistic(),
    )
    predictor, has_additive_errors = (
        model.full_model.build_linear_predictor(None, check_estimability=False),
        model.response_model.has_additive_errors,
    )
    smeared = get_smearing_estimator(model, scale) if has_additive_errors and not scale.is_linear else None
    compute_log_probabilities = (
        build_log_probability_evaluator(model, scale, intervals)
        if intervals and not model.response_model.is_discrete
        else None
    )

    def summarise_frame(frame: ModelFrame) -> _ComparisonSums:
        is_used = np.ones(frame.size, bool) if frame.weights is None else frame.weights > 0
        weights, influence = None if frame.weights is None else frame.weights[is_used], evaluate_influence(frame)
        y, fit = scale.get_observed(frame)[is_used], predictor.evaluate_frame(frame).value[is_used]
        deletion_shift = (working(frame).values * influence.hat / influence.one_minus_hat)[is_used]

        def sum_squared_errors(linear_values: Floats) -> float:
            errors = y - (
                scale.apply_inverse(linear_values) if smeared is None else smeared.compute_mean(linear_values, weights)
            )
            return float(errors @ errors)

        likelihood = (
            compute_log_probabilities(y, fit, weights)
            if compute_log_probabilities
            else scale.compute_log_jacobian(y)
            if has_additive_errors
            else np.zeros(0)
        )
        zero_weight_checksum = compute_index_checksum(get_row_positions(frame)[~is_used])
        return _ComparisonSums(
            float(likelihood.sum()),
            sum_squared_errors(fit),
            sum_squared_errors(fit - deletion_shift),
            zero_weight_checksum,
            moments.summarise(y),
        )

    def merge_sums(a: _ComparisonSums, b: _ComparisonSums) -> _ComparisonSums:
        sums = a.log_likelihood_term + b.log_likelihood_term, a.squares + b.squares, a.loo_squares + b.loo_squares
        return _ComparisonSums(
            *sums,
            (a.zero_weight_checksum + b.zero_weight_checksum) % HASH_MODULUS,
            moments.merge(a.response, b.response),
        )

    return model.get_fitting_data().reduce(summarise_frame, merge_sums)


def _compute_score(model: FittedModel, sums: _ComparisonSums, intervals: CensoringIntervals | None) -> ModelScore:
    row_count, df = model.counts.positive, model.statistics.parameter_count
    base_likelihood = 0.0 if intervals and not model.response_model.is_discrete else model.log_likelihood
    if intervals and model.random_effect_groups:  # the rows' probabilities are not independent
        base_likelihood = math.nan
    likelihood = base_likelihood + sums.log_likelihood_term if math.isfinite(sums.log_likelihood_term) else math.nan
    squares, loo_squares = (total if math.isfinite(total) else math.nan for total in (sums.squares, sums.loo_squares))
    errors = math.sqrt(squares / row_count), math.sqrt(loo_squares / row_count)
    return ModelScore(
        df,
        likelihood,
        *compute_information_criteria(likelihood, df, row_count),
        *errors,
        1 - divide_or_nan(squares, sums.response.sum_of_squares),
    )
