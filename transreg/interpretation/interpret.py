"""The public `interpret` verb: each predictor's effect, in sentences for a non-technical reader."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from transreg.columns import Floats, Matrix
from transreg.covariance.selection import attach_covariance, resolve_covariance
from transreg.diagnostics.assessment import Assessment, apply_advised_errors
from transreg.effects.average_effects import estimate_average_effects
from transreg.effects.averages import parse_changes_argument
from transreg.effects.scenarios import build_scenario_pair
from transreg.errors import TransregError, capture_warnings, check_choice
from transreg.formula import deparse_expression
from transreg.formula.ast import Name
from transreg.interpretation.cautions import CautionWriter
from transreg.interpretation.effect_summaries import EffectSummariser, PredictorEffects, build_grids
from transreg.interpretation.period_tables import build_period_table
from transreg.interpretation.row_statistics import RowStatistics, SavedRowStatistics
from transreg.interpretation.sentences import SentenceWriter
from transreg.linalg.distributions import check_level
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS, NeweyWest
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel, check_model
from transreg.printing import DocumentBlock, Grid, Lines, Table
from transreg.printing.labels import apply_labels, check_labels, relabel_covariance_title
from transreg.public import public
from transreg.reference_grid.effect_measure import (
    EffectMeasure,
    find_unit_dependent_minimum,
    get_effect_measure,
    get_untransformed_measure,
    is_binomial,
)
from transreg.reference_grid.grid import parse_predictor_mapping, resolve_fixed_values
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import (
    check_not_absorbed,
    get_predictor_groups,
    is_absorbed,
    list_predictor_names,
)
from transreg.reference_grid.value_formatting import format_conjunction
from transreg.sources.results import build_frame

_COLUMNS = ["variable", "change", "effect", "estimate", "conf_low", "conf_high"]
_MAX_FIXED_NAMES = 8
_PROBABILITY_COLUMNS = ["probability", "probability_low", "probability_high"]
_ERROR_PROBLEMS = {
    "spread": "some rows vary more than others",
    "dispersion": "the variance is not what the model assumes",
    "dependence": "the rows are not independent",
}


@dataclass(frozen=True, repr=False, eq=False)
class Interpretation(Table):
    """The result of `interpret`: each variable's sentences, then `notes` for any reader and `hints` that quote code.

    `paragraph_hints` has the hint that ends a variable's paragraph. `differenced_names` are the variables of a
    difference in differences. `tables` has the table that follows the paragraph of an event study.
    """

    paragraphs: tuple[tuple[str, tuple[str, ...]], ...]
    frame: pd.DataFrame
    notes: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    paragraph_hints: Mapping[str, str] = field(default_factory=dict)
    differenced_names: tuple[str, ...] = ()
    tables: Mapping[str, Grid] = field(default_factory=dict)

    def for_client(self) -> Interpretation:
        """Return a copy without hints, and so without Python code."""
        return replace(self, hints=(), paragraph_hints={})

    def build_blocks(self) -> Sequence[DocumentBlock]:
        paragraphs = [(*lines, *filter(None, [self.paragraph_hints.get(name)])) for name, lines in self.paragraphs]
        paragraphs = paragraphs or [("The model has no predictor to interpret.",)]
        paragraphs += [closing] if (closing := (*self.notes, *self.hints)) else []
        blocks: list[DocumentBlock] = []
        pending: list[str] = []
        for index, (lines, name) in enumerate(zip_longest(paragraphs, dict(self.paragraphs))):
            pending += ("", *lines) if index else lines
            if name in self.tables:
                blocks += Lines((*pending, "")), self.tables[name]
                pending = []
        return [*blocks, Lines(tuple(pending))] if pending else blocks

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()


@public
def interpret(
    model: FittedModel,
    changes: str | Sequence[str] | Mapping[str, object] | None = None,
    *,
    only: bool = False,
    at: Mapping[str, object] | None = None,
    level: float = 0.95,
    labels: Mapping[str, str] | None = None,
    vcov: object = None,
    cluster: object = None,
) -> Interpretation:
    """Describe each predictor's effect in sentences, in the data's units. `.to_frame()` has the numbers.

    A name or a list in `changes` selects variables. A dict gives changes: an amount such as 5, a percentage such as
    "+10%", a multiple such as "x2", or a pair (from, to). An effect that depends on other predictors is averaged over
    them, unless `at` sets their values. `labels` maps column names to display names. With `only`, a dict also selects.

    A model with no errors of its own gets those that `diagnose` advises, unless vcov="iid". Where the checks contradict
    an effect, the paragraph states the fault in place of a finding, and the frame's `caution` names it.

    >>> from transreg import datasets, lm
    >>> interpret(lm("log(dist) ~ log(speed)", datasets.load("cars")), vcov="HC3")
    An increase of 10% in speed is associated with a geometric mean of dist that is 16.5% higher
    (95% CI 10.9% to 22.4% higher).
    <BLANKLINE>
    Standard errors: heteroskedasticity-consistent (HC3).
    """
    check_model(model)
    check_level(level)
    check_choice("only", only, (True, False))
    errors = select_errors(model, vcov, cluster)
    return _interpret_model(errors, RowStatistics.from_model(errors.model), changes, only, at, level, labels)


def interpret_for_report(errors: SelectedErrors, labels: Mapping[str, str]) -> Interpretation:
    """Return the interpretation of the default changes, with errors that are already selected."""
    column_labels = {name: label for name, label in labels.items() if name in errors.model.design.inputs}
    return _interpret_model(errors, RowStatistics.from_model(errors.model), labels=column_labels)


def collect_row_statistics(model: FittedModel) -> SavedRowStatistics:
    """Return what `interpret(model)` computes from the fitted rows, for saving."""
    errors = select_errors(model, None, None)
    row_statistics = RowStatistics.from_model(errors.model)
    _interpret_model(errors, row_statistics)
    return SavedRowStatistics(row_statistics.values)


class SelectedErrors(NamedTuple):
    """`model` has the errors in use, and `assessed_model` only those that the user chose.

    `vcov` is an argument that a model cannot carry, such as a matrix, or else None.
    """

    assessed_model: FittedModel
    model: FittedModel
    vcov: object = None


def select_errors(model: FittedModel, vcov: object, cluster: object) -> SelectedErrors:
    """Return `model` with the errors of `vcov` and `cluster`, or if both are None with any that `diagnose` advises."""
    if vcov is None and cluster is None:
        return SelectedErrors(model, apply_advised_errors(model))
    if model.fitting_data is not None and isinstance(vcov, str | NeweyWest | None):
        model = attach_covariance(model, vcov, cluster)
        return SelectedErrors(model, model)
    is_ordinary = resolve_covariance(model, vcov, cluster).is_ordinary
    return SelectedErrors(model, model, "iid" if is_ordinary else vcov)


@np.errstate(all="ignore")
def _interpret_model(
    errors: SelectedErrors,
    row_statistics: RowStatistics,
    changes: str | Sequence[str] | Mapping[str, object] | None = None,
    only: bool = False,
    at: Mapping[str, object] | None = None,
    level: float = 0.95,
    labels: Mapping[str, str] | None = None,
) -> Interpretation:
    model, design = errors.model, errors.model.design
    covariance, min_response = resolve_covariance(model, errors.vcov), find_unit_dependent_minimum(model)
    arguments, fixed_names = (
        parse_changes_argument(design, changes),
        frozenset(parse_predictor_mapping(design, "at", at)),
    )
    for name in arguments:
        check_not_absorbed(design, name)
    outcome = _choose_measure(row_statistics) if min_response is None else get_untransformed_measure(model)
    fixed_values = resolve_fixed_values(model, at)
    grids = build_grids(model, covariance, outcome, fixed_values)
    summariser = EffectSummariser(model, outcome, *grids, level, fixed_names, row_statistics, covariance)
    all_names = [name for name in list_predictor_names(design) if name != ARRAY_ARGUMENT_COLUMNS["offset"]]
    is_selection = changes is not None and (only or not isinstance(changes, Mapping))
    matrices = [name for name in all_names if isinstance(design.inputs[name], Matrix)]
    summaries = [
        summariser.summarise_predictor(name, arguments.get(name), name in arguments)
        for name in (arguments if is_selection else all_names)
        if name not in matrices and not is_absorbed(design, name)
    ]
    tabulated_periods = {summary.partner for summary in summaries if summary.periods} - arguments.keys()
    summaries = [summary for summary in summaries if summary.name not in tabulated_periods]
    summaries.sort(key=lambda summary: summary.partner is None)
    if is_binomial(model):
        summaries = _add_average_changes(summariser, summaries, errors.vcov)
    elif outcome.summary == "geometric mean of":
        with capture_warnings(), suppress(TransregError):  # the mean of the response may be unavailable
            summaries = _add_average_changes(summariser, summaries, errors.vcov)
    exact_values = frozenset((name, fixed_values[name]) for name in fixed_names)
    writer = SentenceWriter(model, outcome, level, check_labels(labels, design.inputs), exact_values)
    caution_writer = CautionWriter(errors.assessed_model, summariser, writer)
    cautions = {summary.name: text for summary in summaries if (text := caution_writer.write_caution(summary))}
    paragraphs: dict[str, tuple[str, ...]] = {}
    for summary in summaries:
        caution = cautions.get(summary.name)
        sentences = caution.sentences if caution else writer.write_paragraph(summary)
        if summary.partner not in paragraphs and sentences not in paragraphs.values():  # two columns of one term
            paragraphs[summary.name] = sentences
    stated = [
        summary for summary in summaries if summary.name not in cautions or len(cautions[summary.name].sentences) > 1
    ]
    notes, hints = _build_notes_and_hints(writer, stated, min_response)
    notes[:0] = _write_fixed_note(writer, stated, (*all_names, *design.terms.absorbed_labels), fixed_values)
    notes += model.write_specific_sentences(writer.labels)
    notes += _iter_check_notes(
        writer, caution_writer.assessment, stated, errors.model is not errors.assessed_model, covariance
    )
    if not is_selection:
        hints += [
            f"{name} is a matrix. To interpret its columns, put them in the data separately." for name in matrices
        ]
    frame = _build_frame(writer, summaries)[_COLUMNS + _PROBABILITY_COLUMNS if is_binomial(model) else _COLUMNS]
    frame["caution"] = frame["variable"].map(lambda name: cautions[name].kind if name in cautions else "").astype(str)
    paragraph_hints = {name: caution.hint for name, caution in cautions.items()}
    return Interpretation(
        tuple(paragraphs.items()),
        frame,
        (*notes, *model.search_notes),
        tuple(hints),
        paragraph_hints,
        tuple(summary.name for summary in summaries if summary.partner),
        {
            summary.name: build_period_table(summary, outcome, level, writer.labels)
            for summary in summaries
            if summary.periods and summary.name not in cautions
        },
    )


def _choose_measure(row_statistics: RowStatistics) -> EffectMeasure:
    """Return the model's effect measure, which speaks of numbers and rates only if the response is a count."""
    outcome = get_effect_measure(row_statistics.model)
    if outcome.ratio_name == "rate ratio" and not row_statistics.is_count_response():
        return outcome._replace(summary="mean", ratio_name="ratio of means")
    return outcome


def _write_fixed_note(
    writer: SentenceWriter,
    summaries: Sequence[PredictorEffects],
    variables: Sequence[str],
    fixed_values: Mapping[str, CellValue],
) -> list[str]:
    """Return the one sentence on what the effects in `summaries` hold fixed, if they hold anything fixed."""
    names = [
        name
        for name in dict.fromkeys(variables)
        if any(name not in (summary.name, summary.partner, *summary.moderators) for summary in summaries)
    ]
    if not names:
        return []
    if writer.outcome.is_nonlinear and (values := {name: fixed_values[name] for name in names if name in fixed_values}):
        return [f"Unless stated, the other variables are held at {writer.format_conditions(values)}."]
    reported = {summary.name for summary in summaries}
    others = [apply_labels(name, writer.labels) for name in names if name not in reported]
    listed = format_conjunction(others) if len(others) <= _MAX_FIXED_NAMES else ""
    if listed and reported.isdisjoint(names):
        return [f"Each comparison is made with {listed} held fixed."]
    return [f"Each comparison is made with the other variables held fixed{f', including {listed}' if listed else ''}."]


def _iter_check_notes(
    writer: SentenceWriter,
    assessment: Assessment,
    summaries: Sequence[PredictorEffects],
    has_advised_errors: bool,
    covariance: Covariance,
) -> Iterator[str]:
    """Yield the problems that leave the findings in `summaries` standing, and the errors that those use."""
    if {summary.name for summary in summaries} & set(assessment.interaction):
        first, second = (apply_labels(name, writer.labels) for name in assessment.interaction)
        yield (
            f"The checks find that the association with {first} varies with {second}. The model leaves that out, so "
            "a figure for either is only an average."
        )
    yield from (apply_labels(note, writer.labels) for note in assessment.notes)
    title, problem = (
        relabel_covariance_title(covariance.title, writer.labels),
        _ERROR_PROBLEMS.get(assessment.error_problem),
    )
    if has_advised_errors:
        if summaries:
            yield f"Standard errors: {title}, since the checks find that {problem}."
        return
    if problem and summaries and (covariance.is_ordinary or not assessment.cautions):
        yield f"The checks find that {problem}. These intervals do not allow for that, and may mislead."
    yield from (f"Standard errors: {title}." for _ in covariance.notes)


def _build_frame(writer: SentenceWriter, summaries: Sequence[PredictorEffects]) -> pd.DataFrame:
    kind, rows = "ratio" if writer.outcome.base else "difference", []
    for summary in summaries:
        for effect in summary.effects:
            numbers = effect.estimate, effect.low, effect.high, *(effect.average or [np.nan] * 3)
            rows.append((summary.name, writer.format_change_label(effect.spec, summary.name), kind, *numbers))
    columns = _COLUMNS + _PROBABILITY_COLUMNS
    cells = np.array(rows, object).reshape(-1, len(columns)).T
    return build_frame(dict(zip(columns, [*cells[:3], *cells[3:].astype(float)], strict=True)))


def _add_average_changes(
    summariser: EffectSummariser, summaries: list[PredictorEffects], vcov: object
) -> list[PredictorEffects]:
    """Add each effect's average change in the mean or probability over the fitted rows, from one pass."""
    model, keys = summariser.model, {}
    scenario_pairs = {}
    for summary in summaries:
        for position, effect in enumerate(() if summary.extremes or summary.is_offset_only else summary.effects):
            spec = effect.spec
            if (
                spec.is_overall
                and not spec.second_difference
                and 0 < abs(effect.estimate) < np.inf
                and effect.low < effect.high
            ):
                fixed_values = {
                    name: value for name, value in spec.moderator_values.items() if name in summariser.fixed_names
                }
                keys[summary.name, position] = (
                    "average",
                    summary.name,
                    spec.change,
                    fixed_values,
                    summariser.interval_key,
                )
                scenario_pairs[summary.name, position] = build_scenario_pair(summary.name, spec.change, fixed_values)

    @cache
    def compute_rows() -> Floats:
        columns = estimate_average_effects(
            model, [*scenario_pairs.values()], summariser.level, vcov, weighted=is_binomial(model)
        ).columns
        return np.column_stack([columns["estimate"], columns["conf_low"], columns["conf_high"]])

    averages: dict[object, Any] = {
        position: summariser.row_statistics.get_values(key, partial(lambda row: compute_rows()[row], index)) or None
        for index, (position, key) in enumerate(keys.items())
    }
    return [
        summary._replace(
            effects=tuple(
                effect._replace(average=averages.get((summary.name, k))) for k, effect in enumerate(summary.effects)
            )
        )
        for summary in summaries
    ]


def _build_notes_and_hints(
    writer: SentenceWriter, summaries: Sequence[PredictorEffects], min_response: float | None
) -> tuple[list[str], list[str]]:
    """Return the notes on the effect measure, and the hints for results that `summaries` leave out."""
    model, scale, notes, hints = writer.model, writer.model.response_scale, [], []
    response, left_side = (apply_labels(text, writer.labels) for text in (scale.variable, scale.label))
    if min_response is not None:
        notes.append(
            f"These are differences in {left_side}. Since {response} reaches zero, they cannot be turned into "
            f"percentages or into a typical value of {response}: the answer would depend on the units that it is "
            "measured in."
        )
        formula = json.dumps(
            f"{deparse_expression(Name(scale.variable))} ~{model.formula.partition('~')[2]}", ensure_ascii=False
        )
        call = f'glm({formula}, data, family="quasipoisson"' if min_response == 0 else f"lm({formula}, data"
        errors = f"cluster={json.dumps(' + '.join(model.spec.cluster))}" if model.spec.cluster else 'vcov="HC3"'
        errors = f"vcov={model.spec.vcov!r}" if isinstance(model.spec.vcov, NeweyWest) else errors
        hints.append(f"For {'percentage ' if min_response == 0 else ''}effects on its mean, fit {call}, {errors}).")
    if writer.outcome.is_nonlinear and not all(get_predictor_groups(model, summary.name) for summary in summaries):
        notes.append("The model is not linear in these units, so each figure is only for the values given.")
    if many_group_names := [summary.name for summary in summaries if summary.extremes]:
        hints.append(
            f"To compare each group, use .to_frame() or pairs(emmeans(model, {json.dumps(many_group_names[0])}))."
        )
    has_probabilities = any(effect.average for summary in summaries for effect in summary.effects)
    if is_binomial(model) and model.fitting_data is None and summaries and not has_probabilities:
        hints.append("For the average changes in probability, load the model with its data.")
    return notes, hints
