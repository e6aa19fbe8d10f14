"""`suggest`: a better family and formula, with the evidence for each candidate."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from transreg.choose.censoring import CensoringIntervals, choose_censoring_intervals
from transreg.choose.compare import build_score_frame, iter_score_notes, score_model
from transreg.choose.suggest.families import has_same_family, rescale_errors, search_models
from transreg.choose.suggest.improve import (
    MIN_AICC_GAIN,
    CandidateFit,
    ChangeEvidence,
    SearchResult,
    improve_model,
    refit_candidate,
)
from transreg.choose.suggest.notes import iter_limitation_notes, iter_result_notes
from transreg.covariance.selection import attach_covariance
from transreg.diagnostics.model_checker import format_row_labels
from transreg.diagnostics.response_kind import classify_response, summarise_response
from transreg.errors import TransregError, capture_warnings, suggest_name
from transreg.formula import Node, deparse_expression
from transreg.formula.ast import Call, list_variable_names
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel, check_model
from transreg.passes.threads import serial_blas
from transreg.printing import DocumentBlock, FrameTable, Lines, Table
from transreg.public import public
from transreg.transforms.smooths import is_smooth_call

_MAX_LISTED = 5
_ROBUST_TYPE = "HC3"  # Long and Ervin (2000)
_DUPLICATE_TOLERANCES = 2.0, 0.02  # the difference in AICc, and the relative difference in RMSE
_PRINTED_COLUMNS = ["formula", "family", "df", "aicc", "loo_rmse", "evidence"]
_LINE_WIDTH = 100
_MAX_FORMULA_WIDTH = 72  # characters; the evidence column lists the changes in full


@dataclass(frozen=True, eq=False, repr=False)
class Suggestions(Table):
    """The result of `suggest`. `models` has the fitted model of each row, and the first is `best`.

    In a pickle the models have no training data, like those loaded with `data=None`.
    """

    models: tuple[FittedModel, ...]
    frame: pd.DataFrame
    notes: tuple[str, ...]

    @property
    def best(self) -> FittedModel:
        """The suggested model."""
        return self.models[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"models": tuple(model.with_fields(fitting_data=None) for model in self.models)}

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def build_blocks(self) -> Sequence[DocumentBlock]:
        printed = self.frame[[name for name in _PRINTED_COLUMNS if name in self.frame]].set_axis(
            ["1 *", *self.frame.index[1:]]
        )
        printed["formula"] = [
            textwrap.shorten(text, _MAX_FORMULA_WIDTH, placeholder=" ...") for text in printed["formula"]
        ]
        table = FrameTable(("The suggestion, and then other candidates by AICc", ""), printed, 5, ("", self.notes[0]))
        return *table.build_blocks(), Lines(self.notes[1:], width=_LINE_WIDTH)


@public
def suggest(model: FittedModel, keep: str | Sequence[str] = ()) -> Suggestions:
    """Search families and powers of the response, and curves in each numeric predictor, for a better model.

    The table has `compare`'s scores for a few candidates and the model itself. `.best` is the simplest that the data
    cannot tell from the best fit, or `model` itself when nothing is clearly better. A binary, count, proportion or
    often-zero response is offered the `glm` that suits it. A predictor gets a smooth where no familiar form fits as
    well, and a spread that grows around a straight mean gets robust errors. A change that rests on a few rows is not
    suggested, and an interaction is suggested only where a transformation would have stood in for it.

    The variables in `keep` stay as written, as do factors, weights, offsets, the kind of errors and the
    fitted rows. After any search, p-values are optimistic.

    >>> from transreg import datasets, lm
    >>> m = lm("dist ~ speed", datasets.load("cars"))
    >>> suggest(m).best.formula, suggest(m, keep=["dist"]).best.formula
    ('sqrt(dist) ~ speed', 'dist ~ speed')
    """
    check_model(model)
    model.require_capability(Capability.CONDITIONAL_MEAN, "suggest")
    fixed_columns = _parse_keep(model, keep)
    values = summarise_response(model)
    kind = classify_response(model, values)
    is_response_fixed = not fixed_columns.isdisjoint(list_variable_names(model.response))
    if model.random_effect_groups and (kind or values.has_tied_minimum):  # there is no mixed glm, and no censored fit
        is_response_fixed = True
    with serial_blas, np.errstate(all="ignore"), capture_warnings():  # most candidates are discarded
        intervals = choose_censoring_intervals([model], model.response_scale)
        original = CandidateFit(model, score_model(model, intervals))
        start = _linearise_smooths(original, fixed_columns, intervals)
        result = (
            improve_model(start, fixed_columns, None, intervals)
            if is_response_fixed
            else search_models(start, fixed_columns, values, kind, intervals)
        )
        result.candidates.append(result.best)
        if not _is_acceptable(result.best, original, intervals):
            result.rejected, fallback = result.best, result.fallback
            result.best = fallback if fallback and _is_acceptable(fallback, original, intervals) else original
        elif result.errors.spread_gain:
            result.best = _attach_robust_errors(result.best, result.errors.spread_gain)
        trials = _select_listed_candidates(original, result)
        trials, common_intervals = _rescore_candidates(model, trials, intervals)
    trials[1:] = sorted(
        trials[1:], key=lambda trial: (np.nan_to_num(trial.score.aicc, nan=np.inf), trial.score.loo_rmse)
    )
    models, scores = tuple(trial.model for trial in trials), [rescale_errors(model, trial) for trial in trials]
    frame = build_score_frame(models, scores).assign(
        evidence=list(map(_format_evidence, trials)), best=[m is models[0] for m in models]
    )
    notes = (
        *iter_result_notes(model, trials, result, None if is_response_fixed else kind),
        *iter_score_notes(models, scores, common_intervals),
    )
    if models[0] is not model and models[0].spec.chosen_by != "step":
        models = models[0].with_search(model, keep=tuple(sorted(fixed_columns))), *models[1:]
    return Suggestions(models, frame, (*notes, *iter_limitation_notes(model, fixed_columns, start)))


def _linearise_smooths(original: CandidateFit, keep: set[str], intervals: CensoringIntervals | None) -> CandidateFit:
    """Return `original` with x in place of each s(x) or s(x, k = ), so that familiar forms compete with the smooth."""
    terms = original.model.design.terms
    arguments: dict[Node, Node] = {
        node: node.arguments[0]
        for node in terms.variables
        if isinstance(node, Call)
        and is_smooth_call(node)
        and [name or "" for name in node.names] in ([""], ["", "k"])
        and keep.isdisjoint(list_variable_names(node))
    }
    if not arguments or original.model.spec.knots:
        return original
    linearised = replace(terms, variables=tuple(arguments.get(node, node) for node in terms.variables))
    model = refit_candidate(original.model, linearised.to_text(), chosen_by="suggest")
    evidence = {
        name: ChangeEvidence(deparse_expression(node))
        for node in arguments.values()
        for name in list_variable_names(node)
    }
    return CandidateFit(model, score_model(model, intervals), evidence)


def _attach_robust_errors(trial: CandidateFit, spread_gain: float) -> CandidateFit:
    """Return `trial` with robust errors, unless it names its own errors or robust ones cannot be estimated."""
    spec = trial.model.spec
    if spec.vcov or spec.cluster or spec.has_ordinary_errors:
        return trial
    try:
        model = attach_covariance(trial.model, _ROBUST_TYPE)
    except TransregError:
        return trial
    return CandidateFit(model, trial.score, {**trial.evidence, "": ChangeEvidence("unequal variance", spread_gain)})


def _rescore_candidates(
    model: FittedModel, trials: list[CandidateFit], intervals: CensoringIntervals | None
) -> tuple[list[CandidateFit], CensoringIntervals | None]:
    """Return `trials` with comparable likelihoods, and their common intervals, given the `intervals` of `model`."""
    if all(has_same_family(trial.model, model) for trial in trials):
        return trials, intervals
    common = choose_censoring_intervals([trial.model for trial in trials], model.response_scale)
    # The intervals of a binary response already give the probability of each value, whatever the two values are.
    is_binary = intervals is not None and math.isfinite(intervals.maximum) and model.design.weights is None
    linear_intervals = intervals if is_binary else common
    return [trial._replace(score=score_model(trial.model, linear_intervals)) for trial in trials], common


def _is_acceptable(trial: CandidateFit, original: CandidateFit, intervals: CensoringIntervals | None) -> bool:
    """Return whether `trial` differs from `original`, and the table ranks it no lower: by AICc, or else by loo_rmse."""
    model = original.model
    if trial is original:
        return True
    if has_same_family(trial.model, model) and trial.model.formula == model.formula:
        return False
    new, old = (fit.score for fit in _rescore_candidates(model, [trial, original], intervals)[0])
    if math.isfinite(new.aicc - old.aicc):
        is_larger = new.df > old.df and has_same_family(trial.model, model)
        return new.aicc <= old.aicc - (MIN_AICC_GAIN if is_larger else 0)
    new_error = rescale_errors(model, trial).loo_rmse
    return not new_error > old.loo_rmse or math.isclose(new_error, old.loo_rmse, rel_tol=1e-6)


def _parse_keep(model: FittedModel, keep: object) -> set[str]:
    if keep is None:
        return set()
    names = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    design = model.design
    terms = dict(zip(design.terms.variable_labels, design.terms.variables, strict=True))
    columns_by_name = {name: {name} for name in design.inputs} | {
        label: set(list_variable_names(node)) for label, node in terms.items()
    }
    assert design.response is not None
    columns_by_name[design.response.label] = set(list_variable_names(model.response))
    for name in names:
        if not isinstance(name, str) or name not in columns_by_name:
            raise TransregError(
                f"keep names {name!r:.60}, which is not in the model.{suggest_name(str(name), columns_by_name)}"
            )
    return {column for name in names for column in columns_by_name[str(name)]}


def _select_listed_candidates(original: CandidateFit, result: SearchResult) -> list[CandidateFit]:
    """Return the suggestion, the original model, and the best other candidates that are not near-duplicates."""
    listed = [result.best] if result.best is original else [result.best, original]

    def is_near_duplicate(a: CandidateFit, b: CandidateFit) -> bool:
        is_same_kind = has_same_family(a.model, b.model) and a.decisive_rows == b.decisive_rows
        is_close = (
            not abs(a.score.aicc - b.score.aicc) > _DUPLICATE_TOLERANCES[0]
            and not abs(a.score.rmse - b.score.rmse) > _DUPLICATE_TOLERANCES[1] * b.score.rmse
        )
        return is_same_kind and (a.model.formula == b.model.formula or is_close)

    def is_dominated(candidate: CandidateFit) -> bool:
        """Return whether a listed model that is no more complex has a lower AICc. An estimated power is exempt."""
        simpler = (
            (original, result.best)
            if candidate.score.df > result.best.score.df and candidate.model.get_auxiliary_parameter("lambda") is None
            else (original,)
        )
        return any(candidate.score.aicc > other.score.aicc for other in simpler) and has_same_family(
            candidate.model, result.best.model
        )

    for trial in sorted(
        result.candidates, key=lambda candidate: (not candidate.decisive_rows, np.nan_to_num(candidate.score.aicc))
    ):
        is_new = not is_dominated(trial) and not any(is_near_duplicate(trial, other) for other in listed)
        if len(listed) < _MAX_LISTED and is_new and (trial.decisive_rows or not math.isnan(trial.score.rmse)):
            listed.append(trial)
    return listed


def _format_evidence(trial: CandidateFit) -> str:
    if trial.decisive_rows:
        return f"rests on {format_row_labels(trial.decisive_rows)}"
    changes = (label if math.isnan(gain) else f"{label} {gain:+z.1f}" for label, gain, _ in trial.evidence.values())
    return ", ".join(filter(None, changes)) or "the model as it is"
