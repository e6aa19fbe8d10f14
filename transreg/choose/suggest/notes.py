"""The notes under the table of `suggest`."""

import math
from collections.abc import Collection, Iterator, Sequence

from transreg.choose.suggest.families import has_same_family
from transreg.choose.suggest.improve import (
    CandidateFit,
    SearchResult,
)
from transreg.choose.suggest.scope import (
    SEARCH_SAMPLE_ROWS,
    find_replaceable_predictors,
    get_search_fraction,
    supports_smooths,
)
from transreg.diagnostics.model_checker import format_row_labels
from transreg.diagnostics.response_kind import (
    ResponseKind,
)
from transreg.errors import add_hint, format_list
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.reference_grid.predictors import get_numeric_variables


def iter_result_notes(
    model: FittedModel, trials: Sequence[CandidateFit], result: SearchResult, kind: ResponseKind | None
) -> Iterator[str]:
    best, name = trials[0].model, model.response_scale.variable
    if best is model:
        yield "* Keep the model as it is: nothing is clearly better."
    elif best.spec.vcov != model.spec.vcov:
        yield add_hint(
            f"* Suggested: {best.formula}, with robust errors",
            technical=f'* Suggested: {best.formula}, with robust errors (vcov="{best.spec.vcov}")',
        )
    elif has_same_family(best, model):
        yield f"* Suggested: {best.formula}"
    else:
        family_name = best.response_model.family.name
        call = f'* Suggested: {best.function_name}("{best.formula}", ..., family="{family_name}")'
        yield add_hint(f"* Suggested: {best.formula}, in the {family_name} family", technical=call)
    if kind and not has_same_family(best, model):
        yield f"{name} {kind.evidence}" + (
            f", so {kind.reason}."
            if kind.is_certain
            else f". If it is not a {kind.name}, prefer the best linear model in the table."
        )
    elif kind and kind.is_certain:
        cause = "the offset is on its present scale" if model.design.offsets else "that could not be fitted here"
        if not all(trial.model.response_model.has_additive_errors for trial in result.candidates):
            cause = "it does worse here"
        yield f"{name} {kind.evidence}. A GLM of the {kind.family} family would suit it, but {cause}."
    elif kind and not all(trial.model.response_model.has_additive_errors for trial in trials):
        yield f"{name} {kind.evidence}. If it is a {kind.name}, the GLM is as good, and models the mean."
    if result.excluded_rows:
        pronoun = "them" if len(result.excluded_rows) > 1 else "it"
        yield (
            f"The search left out {format_row_labels([*result.excluded_rows])}, which would have decided the formula. "
            f"Check {pronoun} for errors: the models here are fitted to all the rows."
        )
        if result.rejected:
            yield f"Without {pronoun}, the suggestion would be {result.rejected.model.formula}."
    if result.errors.spread_gain:
        yield (
            f"The spread of {name} is not constant, which calls for robust errors and no transformation. The "
            "search allowed for that, and AICc does not."
        )
    if result.errors.serial_gain:
        yield add_hint(
            "Neighbouring rows are alike, so the candidates were compared with autocorrelated errors.",
            "Use vcov=newey_west(), or model the changes between rows.",
        )
    if any(trial.score.aicc < trials[0].score.aicc - 0.05 and not trial.decisive_rows for trial in trials) and not (
        result.errors.gain or (kind and kind.is_certain)
    ):
        yield "A lower AICc in another row is not enough: it must pay for extra terms and changes, and predict as well."
    if any(
        math.isfinite(gain) for trial in trials if not trial.decisive_rows for _, gain, _ in trial.evidence.values()
    ):
        yield "The evidence for each change is what it adds to twice the log-likelihood, given the other changes."


def iter_limitation_notes(model: FittedModel, keep: Collection[str], start: CandidateFit) -> Iterator[str]:
    allows_power = model.has_capability(Capability.RESPONSE_POWER)
    if model.response_model.has_additive_errors and math.isnan(start.score.log_lik):
        left = model.response_scale.label
        yield f"aicc is NA, since {left} has no likelihood on the original scale. The ranking is on its own scale."
    if model.design.offsets and allows_power:
        yield "No other power of the response was tried, because the offset is on its present scale."
    elif allows_power and (left := model.response_scale.variable) not in model.design.inputs:
        yield add_hint(f"No power of {left} was tried.", "For that, make it a column of the data.")
    searched = {*find_replaceable_predictors(start.model), *keep}
    if fixed := [name for name in get_numeric_variables(model.design) if name not in searched]:
        yield f"No other curve was tried in {format_list(fixed)}, because of the terms that it is in."
    if not supports_smooths(model):
        yield "No smooth was tried, because a gam has no absorbed factors, random effects or breakpoints."
    if get_search_fraction(model) < 1:
        yield (
            f"The search and the evidence used a seeded sample of about {SEARCH_SAMPLE_ROWS:,} rows. The candidates "
            f"were fitted and scored on all {model.counts.positive:,}."
        )
    if model.spec.cluster or not isinstance(model.spec.vcov, str | None):
        yield "The likelihood takes rows as independent, so for this model the evidence is overstated."
    yield "After a search, p-values and intervals are optimistic. Confirm the choice on new data."
