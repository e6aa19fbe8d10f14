"""`report`: an HTML page for a client, with the findings first and then the checks and tables."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from transreg.choose.boxcox import boxcox
from transreg.choose.suggest.suggest import suggest
from transreg.covariance.selection import attach_covariance
from transreg.diagnostics.assessment import apply_advised_errors, has_unreliable_normal_interval
from transreg.diagnostics.diagnose import Diagnosis, diagnose_for_reader
from transreg.errors import DataError, TransregError, capture_warnings, strip_hint, suggest_name
from transreg.estimators.linear.fit import warn_if_aliased
from transreg.estimators.update import update
from transreg.formula import format_label
from transreg.formula.ast import Name
from transreg.inference.anova import anova
from transreg.inference.modelsummary import modelsummary
from transreg.inference.summary import summary
from transreg.interpretation.interpret import Interpretation, SelectedErrors, interpret_for_report
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel, check_model
from transreg.models.response_inversion import NotInvertibleError
from transreg.plots import page, report_text
from transreg.plots.verbs import (
    list_plottable_predictors,
    plot,
    plot_basis,
    plot_effects,
    plot_residuals,
    require_matplotlib,
)
from transreg.printing import DocumentBlock, Grid, GridColumn, Lines, render_html
from transreg.printing.labels import Labels, apply_labels, check_labels
from transreg.public import public
from transreg.reference_grid.effect_measure import find_unit_dependent_minimum
from transreg.reference_grid.grid import uses_column
from transreg.reference_grid.predictor_summaries import get_predictor_groups
from transreg.sources.writing import as_path, write_atomically
from transreg.transforms.indicators import LevelIndicators

_MAX_CURVES, _MAX_BASIS_PLOTS = 12, 6
_HEADERS = {
    "p_value": "p-value",
    "conf_low": "from",
    "conf_high": "to",
    "aicc": "AICc",
    "loo_rmse": "error on left-out rows",
}


@public
def report(
    model: FittedModel,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    sections: str | Sequence[str] | None = None,
    labels: Labels | None = None,
    vcov: object = None,
    cluster: object = None,
) -> Path:
    """Write one self-contained page for a client, and return its path. `labels` gives the variables a reader's names.

    `sections` chooses and orders "findings", "checks", "method", "estimates", "tests", "summary", "boxcox",
    "suggestions" and "basis". By default the page has all that apply.

    >>> import tempfile
    >>> from transreg import datasets, lm
    >>> m = lm("dist ~ speed", datasets.load("cars"))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = report(m, f"{directory}/cars.html", sections="findings", labels={"dist": "stopping distance (ft)"})
    ...     "<h1>How stopping distance (ft) varies with speed</h1>" in path.read_text("utf-8")
    True
    """
    check_model(model)
    target = as_path(path, "report.html")
    require_matplotlib("report")
    if not isinstance(title, str | None):
        raise TransregError(f"title must be text, not {title!r:.60}.")
    names = _parse_sections(sections, model)
    labels = check_labels(labels, (*model.design.inputs, *model.design.names))
    assessed_model = model if vcov is None and cluster is None else attach_covariance(model, vcov, cluster)
    uses_advice = vcov is None and cluster is None
    writer = _ReportRenderer(assessed_model, apply_advised_errors(model) if uses_advice else assessed_model, labels)
    rendered_sections = [
        page.ReportSection(name, _SECTIONS[name][0], "\n".join(_SECTIONS[name][1](writer))) for name in names
    ]
    if writer.emitted_notes and model.fitting_data is not None:  # raise if the data was modified or deleted
        model.get_fitting_data().reduce(lambda frame: frame.size, operator.add)
    heading = report_text.format_title(model, labels) if title is None else title
    write_atomically(
        target,
        page.render_page(heading, report_text.format_sample_size(writer.model), rendered_sections).encode(
            errors="replace"
        ),
    )
    return target


def _parse_sections(sections: object, model: FittedModel) -> list[str]:
    """Return the section names that `sections` requests, or all that apply to `model` if it is None."""
    if sections is None:
        is_applicable = {
            "boxcox": model.has_capability(Capability.RESPONSE_POWER)
            and model.response_scale.variable in model.design.inputs,
            "basis": bool(_list_curved_predictors(model)),
            "tests": bool(list_plottable_predictors(model)),
            "suggestions": model.has_capability(Capability.CONDITIONAL_MEAN),
        }
        return [name for name in _SECTIONS if is_applicable.get(name, True)]
    requested = [sections] if isinstance(sections, str) or not isinstance(sections, Iterable) else list(sections)
    names = [str(name).lower() for name in requested]
    for name in names or [""]:
        if name not in _SECTIONS:
            raise TransregError(
                f"sections must name some of {', '.join(_SECTIONS)}, not {name!r:.60}.{suggest_name(name, _SECTIONS)}"
            )
    return list(dict.fromkeys(names))


def _list_curved_predictors(model: FittedModel) -> list[str]:
    """Return the numeric predictors that expand to more than one column."""
    numeric = [
        variable
        for variable in model.design.variables
        if not (variable.is_factor or isinstance(variable.expr.transform, LevelIndicators))
    ]
    return [
        name
        for name in list_plottable_predictors(model)
        if sum(variable.count_columns(full=False) for variable in numeric if uses_column(variable, name)) > 1
    ]


def _share_y_limits(figures: Sequence[Any]) -> None:
    """Give the curves in `figures` the same y limits, so that a small effect does not look as large as the others."""
    panels = [figure.axes[0] for figure in figures if not figure.axes[0].get_autoscaley_on()]  # not a placeholder
    limits = [limit for axes in panels for limit in axes.get_ylim()]
    for axes in panels:
        axes.set_ylim(min(limits), max(limits))


@dataclass(frozen=True)
class _ReportRenderer:
    """Has one method for each section, which yields HTML. `emitted_notes` prevents repeating a warning.

    `model` has the errors in use, and `assessed_model` only those that the user chose.
    """

    assessed_model: FittedModel
    model: FittedModel
    labels: Labels
    emitted_notes: set[str] = field(default_factory=set)

    def render_findings(self) -> Iterator[str]:
        yield page.render_paragraph(report_text.format_search_note(self.model), "note")
        yield self._render_with_warnings(self._render_associations)

    def render_checks(self) -> Iterator[str]:
        yield self._render_with_warnings(self._render_check_table)
        yield self._render_with_warnings(
            lambda: self._render_plot(plot, report_text.format_diagnostics_caption(self.model))
        )
        if list_plottable_predictors(self.model):
            caption = (
                "What the model leaves unexplained, against each variable. A bend is a pattern that it has missed."
            )
            yield self._render_with_warnings(lambda: self._render_plot(plot_residuals, caption))

    def render_method(self) -> Iterator[str]:
        yield page.render_definition_list(report_text.iter_method_entries(self.model, self.labels))

    def render_estimates(self) -> Iterator[str]:
        yield self._render_with_warnings(self._render_caution)
        yield self._render_with_warnings(self._render_coefficients)

    def render_tests(self) -> Iterator[str]:
        yield self._render_with_warnings(self._render_caution)
        has_instruments = not self.model.has_capability(Capability.CONDITIONAL_MEAN)
        validity = " The tests hold only if the instruments are strong." if has_instruments else ""
        yield page.render_paragraph(
            f"Each row tests all the terms of one variable. A small p-value is evidence that it matters.{validity}"
        )
        yield self._render_with_warnings(lambda: self._render_table(anova(self.model, by="variable").build_blocks()))

    def render_summary(self) -> Iterator[str]:
        yield self._render_with_warnings(self._render_caution)
        yield page.render_paragraph("The regression output in its usual form, under the data's own names.")
        yield self._render_with_warnings(
            lambda: self._render_table(report_text.strip_call(summary(self.model).build_blocks()), {})
        )

    def render_boxcox(self) -> Iterator[str]:
        yield self._render_with_warnings(self._render_power_profile)

    def render_suggestions(self) -> Iterator[str]:
        yield page.render_paragraph("Other forms of the model, and how well they fit. The findings do not use them.")
        yield self._render_with_warnings(lambda: self._render_table(suggest(self.assessed_model).build_blocks()))

    def render_basis(self) -> Iterator[str]:
        for name in (names := _list_curved_predictors(self.model))[:_MAX_BASIS_PLOTS]:
            caption = f"The curves that are added up to make the shape in {self.labels.get(name, name)}."
            yield self._render_with_warnings(partial(self._render_plot, plot_basis, caption, name))
        if not names:
            yield page.render_paragraph("No variable is modelled by several curves.")

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return diagnose_for_reader(self.assessed_model, self.labels, self.model is not self.assessed_model)

    @cached_property
    def _interpretation(self) -> Interpretation:
        return interpret_for_report(SelectedErrors(self.assessed_model, self.model), self.labels)

    def _list_cautioned_predictors(self) -> list[str]:
        frame = self._interpretation.to_frame()
        return list(dict.fromkeys(frame["variable"][frame["caution"] != ""]))

    def _render_caution(self) -> str:
        with suppress(TransregError):  # the findings section reports the error
            return page.render_paragraph(
                report_text.format_caution(self._list_cautioned_predictors(), self.labels), "note"
            )
        return ""

    def _render_check_table(self) -> str:
        diagnosis = self._diagnosis
        columns = (
            GridColumn(name, tuple(getattr(check, name) for check in diagnosis.checks), True)
            for name in ("status", "finding")
        )
        table = render_html([Grid(tuple(check.check for check in diagnosis.checks), tuple(columns))])
        is_handled = any(check.status == "handled" for check in diagnosis.checks)
        implications = page.render_bullet_list(diagnosis.course) or page.render_paragraph(
            f"The checks below found no problem{' beyond what the standard errors allow for' if is_handled else ''}."
        )
        notes = *diagnosis.notes, f"Not checked: {'; '.join(diagnosis.unchecked)}."
        return "\n".join([implications, table, *map(page.render_paragraph, notes)])

    def _render_associations(self) -> str:
        interpretation, names = (
            self._interpretation,
            report_text.list_estimated_predictors(self.model)[:_MAX_CURVES],
        )
        frame = interpretation.to_frame().dropna(subset="estimate")
        estimated = set(frame["variable"])
        if self.model.effect_interval_method != "wald":  # a Wald band would bound what weak instruments do not
            estimated -= set(frame["variable"][~np.isfinite(frame["conf_high"] - frame["conf_low"])])
        estimated -= set(self._list_cautioned_predictors())  # a fitted curve with its band would state a finding
        estimated -= set(interpretation.differenced_names) - interpretation.tables.keys()
        fragments = [page.render_paragraph(report_text.READING_GUIDE)]
        curves: dict[str, Any] = {}
        drawn_names = [name for name, _ in interpretation.paragraphs if name in names and name in estimated]
        figure_notes = {
            name: self._render_with_warnings(partial(self._draw_curve, name, curves)) for name in drawn_names
        }
        _share_y_limits([figure for name, figure in curves.items() if name not in interpretation.tables])
        for name, sentences in interpretation.paragraphs:
            caption, curve = f"The fit against {self.labels.get(name, name)}.", figure_notes.get(name, "")
            if name in curves:
                curve += self._render_with_warnings(partial(page.render_figure, curves[name], caption, captioned=False))
            heading = self.labels.get(name, name)
            table = render_html([interpretation.tables[name]]) if name in interpretation.tables else ""
            fragments.append(page.render_finding(heading, sentences, curve, table))
        notes = [note for note in interpretation.notes if note not in self.model.search_notes]
        notes += [f"{note}." for note in self.model.notes if note.startswith("Estimated breakpoint")]
        placeholder = [] if interpretation.paragraphs else ["The model has no predictor to interpret."]
        curve_names = [name for name in curves if name not in interpretation.tables]
        band = self._render_with_warnings(partial(self._render_prediction_band, curve_names))
        return "\n".join([*fragments, *map(page.render_paragraph, (*placeholder, *notes)), band])

    def _render_prediction_band(self, names: Sequence[str]) -> str:
        """Return the calibrated band against one of `names`, if the normal one applies and fails its checks."""
        model = self.model
        has_normal_band = model.response_model.has_additive_errors and not model.design.weights
        if not (names and has_normal_band and model.fitting_data is not None):
            return ""
        name = min(names, key=lambda name: get_predictor_groups(model, name) is not None)  # a number, if there is one
        with suppress(NotInvertibleError):
            if has_unreliable_normal_interval(self.assessed_model) and find_unit_dependent_minimum(model) is None:
                figure: Any = plot(model, x=name, interval="prediction", labels=self.labels)
                caption = f"The range for single cases, against {self.labels.get(name, name)}."
                body = page.render_paragraph(report_text.PREDICTION_GUIDE) + page.render_figure(figure, caption)
                return page.render_finding("Range for single cases", (), "", body)
        return ""

    def _draw_curve(self, name: str, figures: dict[str, Any]) -> str:
        """Add the figure of predictor `name` to `figures`, and return no HTML. Only a sole predictor has the rows."""
        draw_effect = partial(plot_effects, self.model, name, points=False, labels=self.labels)
        figure: Any = None
        # With zeros under log(y + c) the sentences give no medians, since those depend on the units.
        with suppress(NotInvertibleError):
            if find_unit_dependent_minimum(self.model) is None:
                is_only_predictor = (
                    len(self.model.design.prediction_design.inputs) == 1 and name not in self._interpretation.tables
                )
                figure = (
                    plot(self.model, x=name, labels=self.labels) if is_only_predictor else draw_effect(scale="original")
                )
        figures[name] = figure or draw_effect()
        return ""

    def _render_coefficients(self) -> str:
        warn_if_aliased(self.model)
        ratio_note = report_text.format_ratio_note(self.model)
        labels = {name: name for name in self.model.design.inputs} | dict(self.labels)  # for "g: a", and not "ga"
        method = self.model.effect_interval_method  # as in the findings
        table = modelsummary(
            self.model, method=method, labels=labels, conf_int=True, exponentiate=bool(ratio_note), stats=()
        )
        units = ratio_note or report_text.format_coefficient_units(self.model, self.labels)
        introduction = page.render_paragraph(units + report_text.format_term_notes(self.model))
        return introduction + self._render_table(table.build_compact_blocks(), {})

    def _render_power_profile(self) -> str:
        """Return the power profile of the untransformed response variable; Yeo-Johnson's if it is not all positive."""
        model, scale = self.model, self.model.response_scale
        if (
            not scale.is_linear
            and model.has_capability(Capability.RESPONSE_POWER)
            and isinstance(model.design.inputs[scale.variable], np.ndarray)
        ):
            model = update(model, f"{format_label(Name(scale.variable))} ~ .")
        try:
            estimate, family_note = boxcox(model), ""
        except DataError:
            estimate, family_note = (
                boxcox(model, "yeojohnson"),
                " Some values are not positive, so it is Yeo and Johnson's.",
            )
        introduction = (
            f"Which power of the response suits a linear model: 1 leaves it as it is, and 0 is its log.{family_note} "
            "The findings do not use this estimate."
        )
        figure: Any = plot(estimate, labels=self.labels)
        picture = page.render_figure(figure, "How well each power of the response fits. Higher is better.")
        return page.render_paragraph(introduction) + self._render_table(estimate.build_blocks()) + picture

    def _render_plot(self, verb: Callable[..., Any], caption: str, *arguments: object) -> str:
        return page.render_figure(verb(self.model, *arguments, labels=self.labels), caption)

    def _render_table(self, blocks: Sequence[DocumentBlock], labels: Labels | None = None) -> str:
        """Return `blocks` as HTML, with `labels` applied to the row names and no programming hints in the notes."""

        def format_block(block: DocumentBlock) -> DocumentBlock:
            if isinstance(block, Lines):
                return replace(block, lines=tuple(map(strip_hint, block.lines)))
            if isinstance(block, Grid):
                rows = tuple(apply_labels(name, self.labels if labels is None else labels) for name in block.labels)
                rows = tuple(re.sub(r" \*$", "\N{NO-BREAK SPACE}*", name) for name in rows)  # a suggestion's mark
                columns = tuple(
                    replace(column, header=_HEADERS.get(column.header, column.header)) for column in block.columns
                )
                return replace(block, labels=rows, columns=columns)
            return block

        return render_html(map(format_block, blocks))

    def _render_with_warnings(self, render_part: Callable[[], str]) -> str:
        """Return the HTML from `render_part` preceded by its warnings, or a note if it raises `TransregError`."""
        with capture_warnings() as messages:
            try:
                body, notes = render_part(), []
            except TransregError as error:
                body, notes = "", [f"Left out: {report_text.format_error_reason(error)}"]
        for message in messages:
            if (note := f"Warning: {strip_hint(message)}") not in self.emitted_notes:
                notes.append(note)
        self.emitted_notes.update(notes)
        return "\n".join([*(page.render_paragraph(note, "note") for note in dict.fromkeys(notes)), body])


_SECTIONS: dict[str, tuple[str, Callable[[_ReportRenderer], Iterator[str]]]] = {
    "findings": ("Findings", _ReportRenderer.render_findings),
    "checks": ("Checks", _ReportRenderer.render_checks),
    "method": ("Method", _ReportRenderer.render_method),
    "estimates": ("Estimates", _ReportRenderer.render_estimates),
    "tests": ("Tests by variable", _ReportRenderer.render_tests),
    "summary": ("Summary", _ReportRenderer.render_summary),
    "boxcox": ("Box-Cox power", _ReportRenderer.render_boxcox),
    "suggestions": ("Suggestions", _ReportRenderer.render_suggestions),
    "basis": ("Basis functions", _ReportRenderer.render_basis),
}
