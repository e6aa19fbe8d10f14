"""Plots of coefficients, event studies, contrasts and averaged effects."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from transreg.columns import Floats
from transreg.effects.contrasts import Estimates
from transreg.errors import TransregError, format_list
from transreg.models.model import FittedModel
from transreg.plots.axis import DataAxis, build_numeric_axis
from transreg.plots.figure import Panels, Presentation
from transreg.plots.intervals import MAX_LABELLED_ROWS, IntervalSeries, compute_figure_height, draw_intervals
from transreg.printing import format_number
from transreg.printing.labels import relabel_covariance_title
from transreg.printing.publication import ModelTable
from transreg.reference_grid.curves import CurveBand
from transreg.reference_grid.event_studies import IndicatorTerm, list_indicator_terms
from transreg.transforms.text import parse_number

_LIMIT_COLUMNS = ["estimate", "conf_low", "conf_high"]
_MAX_SERIES = 6

CoefficientLimits = Mapping[str, Sequence[float]]  # coefficient name -> estimate, lower limit, upper limit


def draw_estimates(result: Estimates, presentation: Presentation) -> Figure:
    """Return a figure with a row for each contrast or change, and a series for each `by` group if those are few."""
    keys = result.format_keys(presentation.labels)
    effects, groups = keys["effect"], keys["group"]
    if groups.nunique() > _MAX_SERIES:
        effects, groups = effects + ", " + groups, pd.Series("", groups.index)
    rows, labels = pd.factorize(effects)
    limits = result.frame[_LIMIT_COLUMNS].to_numpy().T
    series = [
        IntervalSeries(group, rows[is_member].astype(float), CurveBand(*limits[:, is_member]))
        for group in groups.unique()
        for is_member in [(groups == group).to_numpy()]
    ]
    panels = Panels(1, presentation, compute_figure_height(len(labels), len(series)))
    draw_intervals(panels.axes[0], series, list(labels), _format_axis_title(result.is_ratio), result.is_ratio, " ")
    notes = (
        *format_interval_notes(result.level, [result.estimate.covariance.title], presentation),
        *result.list_reader_notes(),
        _format_missing_note(limits, len(labels)),
    )
    return panels.finalize_figure(result.format_title(presentation.labels), notes)


def draw_coefficients(models: Sequence[FittedModel], table: ModelTable, presentation: Presentation) -> Figure:
    """Return a panel of the coefficients in `table`, and one along the variable of each term of `i()`."""
    is_ratio = table.models[0].exponentiated
    limits: list[CoefficientLimits] = [
        {
            table.rows[row].name: values
            for row, values in zip(frame.index, frame[_LIMIT_COLUMNS].to_numpy().tolist(), strict=True)
        }
        for frame in (column.estimates[column.estimates["is_ratio"] == is_ratio] for column in table.models)
    ]
    terms: dict[tuple[str, ...], list[IndicatorTerm | None]] = {}
    for index, model in enumerate(models):
        for term in list_indicator_terms(model.design):
            if term.signs == (1,) and limits[index].keys() & term.block.names:
                terms.setdefault(term.names, [None] * len(models))[index] = term
    indicator_names = {name for group in terms.values() for term in group if term for name in term.block.names}
    drawn_names = {name for model_limits in limits for name in model_limits}
    rows = [row for row in table.rows if row.name in drawn_names - indicator_names]
    if not rows and not terms:
        raise TransregError("there is no coefficient to draw. For a curved term, use plot_effects(m, name, ref=).")
    panels = Panels(bool(rows) + len(terms), presentation, compute_figure_height(len(rows), len(models)))
    names = [column.name for column in table.models]
    if rows:
        series = [
            _build_series(name, {k: model_limits[row.name] for k, row in enumerate(rows) if row.name in model_limits})
            for name, model_limits in zip(names, limits, strict=True)
        ]
        labels = [row.label for row in rows]
        draw_intervals(panels.axes[0], series, labels, _format_axis_title(is_ratio), is_ratio, "Model")
    for axes, group in zip(panels.axes[bool(rows) :], terms.values(), strict=True):
        draw_indicator_terms(axes, group, limits, names, is_ratio, presentation)
    assert table.level is not None
    curve_labels = [row.label for row in table.rows if row.name not in drawn_names]
    notes = (
        *format_interval_notes(table.level, [column.covariance_title for column in table.models], presentation),
        f"Not shown, since the coefficients of a curve mean nothing alone: {format_list(curve_labels)}."
        if curve_labels
        else "",
        _format_missing_note(np.array([values for item in limits for values in item.values()]), len(rows)),
    )
    responses = format_list(list(dict.fromkeys(column.response for column in table.models)))
    return panels.finalize_figure(f"{'Exponentiated c' if is_ratio else 'C'}oefficients for {responses}", notes)


def draw_indicator_terms(
    axes: Axes,
    terms: Sequence[IndicatorTerm | None],
    limits: Sequence[CoefficientLimits],
    model_names: Sequence[str],
    is_ratio: bool,
    presentation: Presentation,
) -> None:
    """Draw each model's term along its factor, with the reference level at no effect. None stands for no such term."""
    limits_by_level: list[dict[str, Sequence[float]]] = []
    for term, model_limits in zip(terms, limits, strict=True):
        pairs = zip(term.estimated_levels, term.block.names[:: len(term.signs)], strict=True) if term else ()
        limits_by_level.append({level: model_limits[name] for level, name in pairs if name in model_limits})
        if term and term.reference is not None:
            limits_by_level[-1][term.reference] = [float(is_ratio)] * 3
    present = list(filter(None, terms))
    factor_name, *multipliers = map(presentation.get_label, present[0].names)
    levels = tuple(dict.fromkeys(level for term in present for level in term.levels))
    is_numeric = all(term.numeric_levels is not None for term in present)
    x_axis = build_numeric_axis(factor_name) if is_numeric else DataAxis(factor_name, np.empty(0), levels)
    get_position = parse_number if is_numeric else levels.index
    series = [
        _build_series(name, {get_position(level): values for level, values in model_limits.items()})
        for name, model_limits in zip(model_names, limits_by_level, strict=True)
    ]
    title = " for ".join(["Ratio" if is_ratio else "Estimate", *multipliers])
    if len(references := {term.reference for term in present}) == 1 and None not in references:
        title += f", against {factor_name} {present[0].reference}"
    draw_intervals(axes, series, x_axis, title, is_ratio, "Model")


def _build_series(label: str, limits_by_position: Mapping[float, Sequence[float]]) -> IntervalSeries:
    positions = sorted(limits_by_position)
    limits = np.reshape([limits_by_position[position] for position in positions], (-1, 3))
    return IntervalSeries(label, np.array(positions, float), CurveBand(*limits.T))


def _format_axis_title(is_ratio: bool) -> str:
    return "Ratio (log scale)" if is_ratio else "Estimate"


def format_interval_notes(
    level: float, covariance_titles: Sequence[str], presentation: Presentation, mark_name: str = "Lines"
) -> list[str]:
    titles = dict.fromkeys(
        relabel_covariance_title(title, presentation.labels) or "ordinary" for title in covariance_titles
    )
    covariance_note = "" if list(titles) == ["ordinary"] else f"Standard errors: {'; '.join(titles)}."
    return [f"{mark_name} are {format_number(100 * level)}% confidence intervals.", covariance_note]


def _format_missing_note(limits: Floats, row_count: int) -> str:
    notes = (
        "" if np.isfinite(limits).all() else "An estimate or interval that is missing or infinite is not drawn.",
        f"The {row_count:,} rows are in the order of the table." if row_count > MAX_LABELLED_ROWS else "",
    )
    return " ".join(filter(None, notes))
