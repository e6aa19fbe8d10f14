"""Paragraphs for effects that the model's checks contradict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from transreg.covariance.selection import resolve_covariance
from transreg.diagnostics.assessment import Assessment, Caution, get_assessment, refit_without_unusual_rows
from transreg.diagnostics.model_checker import format_row_labels
from transreg.errors import capture_warnings, format_count
from transreg.interpretation.effect_summaries import ContrastEffect, EffectSummariser, PredictorEffects
from transreg.interpretation.sentences import SentenceWriter
from transreg.models.model import FittedModel
from transreg.printing.labels import apply_labels

_DIAGNOSE_HINT = "If the data are right, another scale may suit them: see diagnose(model)."
_DECISION_LEVEL = 0.95
_MIN_SHIFT = 0.5  # in half-widths of the interval, which is about one standard error: |DFBETAS| > 1
_MIN_WIDTH_RATIO = 2


class CautionText(NamedTuple):
    """A caution's `kind`, the `sentences` that replace the findings, and a `hint` that may quote code."""

    kind: str
    sentences: tuple[str, ...]
    hint: str


@dataclass(frozen=True, eq=False)
class CautionWriter:
    """Applies the assessment of `assessed_model` to the effects of `summariser`, which may have other errors."""

    assessed_model: FittedModel
    summariser: EffectSummariser
    writer: SentenceWriter

    @cached_property
    def assessment(self) -> Assessment:
        return get_assessment(self.assessed_model)

    def write_caution(self, summary: PredictorEffects) -> CautionText | None:
        """Return the text for a predictor whose effects the checks contradict, or else None."""
        if summary.is_offset_only or all(math.isnan(effect.estimate) for effect in summary.effects):
            return None
        caution = next((caution for caution in self.assessment.cautions if caution.column == summary.name), None)
        if self.assessment.unusual_rows and not (caution and caution.kind == "staggered"):
            flags = self.summariser.row_statistics.get_values(
                ("influence", summary.name), lambda: self._test_influence(summary.name)
            )
            if flags[:1] == (1,):  # unusual rows can cause a bend or dependence, so the other cautions may not hold
                return self._write_influence(summary, caution if flags[1:] == (1,) else None)
        return caution and CautionText(caution.kind, (self._write_fault(caution),), caution.advice)

    def _write_fault(self, caution: Caution) -> str:
        name = self.writer.get_label(caution.column)
        if caution.kind == "curvature":
            return (
                f"The model misses a bend in the association with {name}. Its estimate is too high in some ranges of "
                f"{name} and too low in others, so none is stated."
            )
        if caution.kind == "staggered":
            return (
                f"The treatment, {apply_labels(caution.term, self.writer.labels)}, starts at different times, so the "
                f"model uses units that are already treated as "
                "controls. If the effect changes over time, its estimate can even have the wrong sign, so none is "
                "stated."
            )
        if caution.term:
            return f"Rows with the same {name} are not independent, so its groups cannot be compared one by one."
        return (
            f"The rows are not independent, by more than the errors allow for. An association with {name} could be "
            "chance even if it looked clear, so none is stated."
        )

    def _write_influence(self, summary: PredictorEffects, remaining: Caution | None) -> CautionText:
        labels, name = self.assessment.unusual_rows, self.writer.get_label(summary.name)
        rows = format_row_labels(labels) if all(labels) else format_count(len(labels), "unusual row")
        pronoun = "it" if len(labels) == 1 else "them"
        opening = f"The estimate for {name} depends on {rows}, which should be checked against the source."
        if remaining:
            sentences = opening, f"Even without {pronoun}, another fault remains. {self._write_fault(remaining)}"
            return CautionText("influence", sentences, remaining.advice)
        if summary.extremes:
            return CautionText("influence", (opening,), _DIAGNOSE_HINT)
        if self.assessed_model.fitting_data is None:  # with the R factor, a saved estimate would determine the rows
            return CautionText(
                "influence", (opening,), f"For the estimate without {pronoun}, load the model with its data."
            )
        if not (effects := list(self._iter_reduced_effects(summary))):
            return CautionText("influence", (opening,), _DIAGNOSE_HINT)
        lines = self.writer.write_effects(summary._replace(effects=tuple(effects)), f"without {pronoun}")
        return CautionText("influence", (opening, *lines), _DIAGNOSE_HINT)

    def _iter_reduced_effects(self, summary: PredictorEffects) -> Iterator[ContrastEffect]:
        """Yield each effect of `summary` as estimated without the unusual rows."""
        if self._reduced is None:
            return
        for effect in summary.effects:
            limits = tuple(self._reduced.compute_limits(summary.name, [effect.spec])[0][:, 0].tolist())
            estimate, low, high = self.summariser.scale_limits(effect.spec, limits)
            yield effect._replace(estimate=estimate, low=low, high=high, extrema=(), average=None)

    @cached_property
    def _reduced(self) -> EffectSummariser | None:
        """The summariser of the fit without the unusual rows, with the same kind of errors."""
        if (model := refit_without_unusual_rows(self.assessed_model)) is None:
            return None
        spec = self.summariser.model.spec
        model = model.with_fields(spec=replace(model.spec, vcov=spec.vcov, cluster=spec.cluster))
        with capture_warnings():
            return self.summariser.with_model(model, resolve_covariance(model))

    def _test_influence(self, name: str) -> tuple[bool, bool]:
        """Return whether the unusual rows decide a default effect of `name`, and if a caution remains without them."""
        if self._reduced is None:
            return False, False
        summariser, reduced = (replace(each, level=_DECISION_LEVEL) for each in (self.summariser, self._reduced))
        for effect in summariser.summarise_predictor(name, None, False).effects:
            full_limits, reduced_limits = (
                each.compute_limits(name, [effect.spec])[0][:, 0].tolist() for each in (summariser, reduced)
            )
            if _is_decisive(full_limits, reduced_limits):
                cautions = get_assessment(reduced.model).cautions
                return True, any(caution.column == name for caution in cautions)
        return False, False


def _is_decisive(full: list[float], reduced: list[float]) -> bool:
    """Return whether removing rows changes the conclusion, given the estimate and limits with them and without.

    It does if the estimate lies outside the new interval, or if the significance changes together with a large change
    in the estimate or in the width of its interval.
    """
    (estimate, low, high), (new_estimate, new_low, new_high) = full, reduced
    if not new_low < new_high:
        return False
    shift = abs(estimate - new_estimate) / ((new_high - new_low) / 2)
    changes_significance = (low > 0, high < 0) != (new_low > 0, new_high < 0)
    is_large = shift > _MIN_SHIFT or high - low > _MIN_WIDTH_RATIO * (new_high - new_low)
    return shift > 1 or (changes_significance and is_large)
