"""The panels of `plot_effects`: each predictor's curve with partial residuals, or its effect against a reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.plots import curves, marks, response, surfaces
from transreg.plots.axis import DataAxis, apply_log_scale, build_numeric_axis, build_predictor_axis
from transreg.plots.curves import NO_POINTS, CurveOptions, FittedCurve, ScatterPoints
from transreg.plots.estimates import draw_indicator_terms, format_interval_notes
from transreg.plots.figure import Panels, Presentation, truncate_text
from transreg.reference_grid.curves import CurveBand, CurveSplit, choose_curve_split
from transreg.reference_grid.effect_measure import get_effect_measure
from transreg.reference_grid.event_studies import EventStudy, find_event_study
from transreg.reference_grid.functional_form import get_functional_form
from transreg.reference_grid.grid import ReferenceGrid
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.response_label import build_response_label
from transreg.reference_grid.value_formatting import format_conjunction, format_predictor_value

_MAX_TITLE_NAMES = 3
_MIN_TAIL_RATIO = 4  # of the 95% range above the median to that below it, for a logarithmic axis


class _EffectPanel(NamedTuple):
    axes: Axes
    x_axis: DataAxis
    fitted_curves: Sequence[FittedCurve]
    points: ScatterPoints
    split: CurveSplit | None


def draw_effects(
    model: FittedModel, names: Sequence[str], options: CurveOptions, presentation: Presentation, notes: Sequence[str]
) -> Figure:
    """Return a figure with a panel for each predictor in `names`. The two columns of an event study share one."""
    studies = {name: study for name in names if (study := find_event_study(model, name))}
    distinct_studies = list({study.term.block.label: study for study in studies.values()}.values())
    curve_names, pairs = [name for name in names if name not in studies], surfaces.list_surface_predictors(model, names)
    panels = Panels(len(distinct_studies) + len(curve_names) + len(pairs), presentation)
    covariance, remaining_axes = resolve_covariance(model, options.vcov, options.cluster), iter(panels.axes)
    study_notes = [
        _draw_event_study(next(remaining_axes), model, study, covariance, options, presentation)
        for study in distinct_studies
    ]
    labels = [presentation.labels.get(name, name) for name in names]
    subject = format_conjunction(labels) if len(labels) <= _MAX_TITLE_NAMES else "each variable"
    title = f"How {response.format_response_name(model, presentation)} varies with {subject}"
    if not curve_names:
        interval_notes = format_interval_notes(options.level, [covariance.title], presentation)
        return panels.finalize_figure(title, [*study_notes, *interval_notes])

    sample = curves.sample_predictors(model, options.shows_points)
    rows, (options, y_axis) = sample.rows, curves.fix_exposures(model, names, options, presentation)
    grid = curves.build_grid(model, covariance, rows, options)
    always_varying, effect_panels, curve_notes = set(grid.fixed_values), [], []
    for name, axes in zip(curve_names, remaining_axes, strict=False):
        split = choose_curve_split(model, name, rows.data, options.at)
        x_axis = build_predictor_axis([model], name, rows.data[name], presentation)
        always_varying &= {name, split.name} if split else {name}
        fitted_curves = curves.compute_curves(model, grid, name, x_axis, rows.data[name], split, options, presentation)
        if _draw_placeholder_if_empty(axes, x_axis, fitted_curves):
            continue
        points = curves.compute_points(
            model, fitted_curves, name, x_axis, y_axis, rows, split, options, adjusted=True, thin=True
        )
        effect_panels.append(_EffectPanel(axes, x_axis, fitted_curves, points, split))
        curve_notes += curves.format_curve_notes(fitted_curves, split, presentation)
    is_log = options.is_original_scale and get_effect_measure(model).base is not None and _is_skewed(effect_panels)
    _draw_with_shared_limits(effect_panels, y_axis, is_log, presentation)
    for pair, axes in zip(pairs, remaining_axes, strict=True):
        columns = {name: rows.data[name] for name in pair}
        data_axes = [build_predictor_axis([model], *item, presentation) for item in columns.items()]
        surfaces.draw_surface(axes, grid, curves.get_plotted_scale(model, options), columns, data_axes, y_axis.title)
    drawn_axes, panel_points = [panel.axes for panel in effect_panels], [panel.points for panel in effect_panels]
    general_notes = (
        curves.format_band_note([model], [covariance], options, presentation),
        curves.format_fixed_value_note(model, grid, always_varying, presentation),
        *curve_notes,
        curves.format_point_note(panel_points, ", adjusted for the other variables (partial residuals)"),
        curves.format_clipping_note(drawn_axes, panel_points),
    )
    row_notes = marks.format_row_notes(model, sample, drawn_axes) if options.shows_points else []
    return panels.finalize_figure(title, [*study_notes, *general_notes, *notes, *row_notes])


def draw_relative_effect(
    model: FittedModel, name: str, reference: CellValue, options: CurveOptions, presentation: Presentation
) -> Figure:
    """Return a figure of the fit at each value of `name` minus that at `reference`, or over it under a log or logit."""
    if study := find_event_study(model, name):
        raise TransregError(
            f"{study.term.block.label} sets the reference of this event study. Change it there, and omit ref."
        )
    measure, rows = get_effect_measure(model), curves.sample_predictors(model, False).rows
    covariance, scale = (
        resolve_covariance(model, options.vcov, options.cluster),
        curves.get_plotted_scale(model, options),
    )
    grid, split = (
        curves.build_grid(model, covariance, rows, options),
        choose_curve_split(model, name, rows.data, options.at),
    )
    x_axis = build_predictor_axis([model], name, rows.data[name], presentation)
    reference_text = f"{x_axis.title} = {format_predictor_value(model.design.inputs[name], reference)}"

    @np.errstate(all="ignore")
    def compute_relative_curve(curve: FittedCurve) -> FittedCurve:
        x_values = curve.x_values if x_axis.groups else np.union1d(np.array(curve.x_values), [reference]).tolist()
        fit = ReferenceGrid(grid.design, grid.predictor, curve.grid.fixed_values).evaluate_at(
            {name: [reference, *x_values]}
        )
        if np.isnan(fit.value[0]):
            raise TransregError(f"the model's terms are undefined at {reference_text}. Choose another ref.")
        if measure.base is None:
            values = scale.apply_inverse(fit.value)
            fit = fit.map_values(values, scale.compute_inverse_slope(fit.value, values))
        difference = fit[1:] - fit[np.zeros(len(x_values), np.intp)]
        limits = np.where(difference.std_error == 0, difference.estimate, difference.compute_interval(options.level))
        band = np.vstack([difference.estimate, limits])
        band = band if measure.base is None else measure.base**band
        return curve._replace(x_values=x_values, band=CurveBand(band[0], *np.sort(band[1:], axis=0)))

    absolute_curves = curves.compute_curves(model, grid, name, x_axis, rows.data[name], split, options, presentation)
    relative_curves, panels = list(map(compute_relative_curve, absolute_curves)), Panels(1, presentation)
    if measure.base is None:
        label = build_response_label(model, options.is_original_scale)
        quantity = f"Difference in {label.prefix.lower()}{presentation.get_label(label.expression)}"
    else:
        quantity = f"Ratio of {measure.summary} {presentation.get_label(measure.subject)}"
    if not _draw_placeholder_if_empty(panels.axes[0], x_axis, relative_curves):
        panel = _EffectPanel(panels.axes[0], x_axis, relative_curves, NO_POINTS, split)
        _draw_with_shared_limits([panel], build_numeric_axis(quantity), measure.base is not None, presentation)
        marks.draw_reference_line(panel.axes, float(measure.base is not None))
    moderators = {*get_functional_form(model, name).moderators}
    relevant = {*grid.fixed_values} if measure.is_nonlinear and options.is_original_scale else moderators
    fixed_values = {other: grid.fixed_values[other] for other in relevant - {name, split.name if split else name}}
    conditions = [
        f"{presentation.labels.get(other, other)} = {format_predictor_value(model.design.inputs[other], value)}"
        for other, value in sorted(fixed_values.items())
    ]
    notes = (
        *format_interval_notes(options.level, [covariance.title], presentation, "Lines" if x_axis.groups else "Bands"),
        f"Where not shown, {', '.join(conditions)}." if conditions else "",
    )
    return panels.finalize_figure(f"{quantity}, against {reference_text}", notes)


def _draw_event_study(
    axes: Axes,
    model: FittedModel,
    study: EventStudy,
    covariance: Covariance,
    options: CurveOptions,
    presentation: Presentation,
) -> str:
    """Draw the coefficients of `study`, as ratios on the original scale of a log or logit, and return the footnote."""
    block, base = study.term.block, get_effect_measure(model).base if options.is_original_scale else None
    coefficients, signs = model.estimate_coefficients(covariance)[block.columns], study.term.signs
    estimate = coefficients[:: len(signs)] * signs[0]
    if len(signs) == 2:  # the period effects usually absorb the second level's column, which makes it the baseline
        second = coefficients[1::2]
        estimate += replace(
            second, value=np.where(np.isnan(second.value), 0, second.value), jacobian=np.nan_to_num(second.jacobian)
        )
    values = np.column_stack([estimate.estimate, *estimate.compute_interval(options.level)])
    limits = dict(zip(block.names[:: len(signs)], (values if base is None else base**values).tolist(), strict=True))
    draw_indicator_terms(axes, [study.term], [limits], [""], base is not None, presentation)
    unit = "as ratios" if base else f"in units of {response.build_response_axis(model, False, presentation).title}"
    return f"The estimates by {presentation.get_label(study.period)} are differences in differences, {unit}."


def _draw_placeholder_if_empty(axes: Axes, x_axis: DataAxis, fitted_curves: Sequence[FittedCurve]) -> bool:
    """Write the reason in `axes` and return True if none of `fitted_curves` has two finite values."""
    if any(np.isfinite(curve.band.fit).sum() > 1 for curve in fitted_curves):
        return False
    label = truncate_text(x_axis.title, 30)
    if any(np.isinf(curve.band.fit).any() for curve in fitted_curves):
        marks.draw_placeholder(axes, "The outcomes are separated, so the fit is infinite on this scale.")
    else:
        marks.draw_placeholder(axes, f"The fit cannot tell the effect of {label} apart from the rest of the model.")
    axes.set_xlabel(label)
    return True


def _is_skewed(panels: Sequence[_EffectPanel]) -> bool:
    """Return whether the points are positive rows with an upper tail that would flatten the curves on a linear axis."""
    y = np.concatenate([np.empty(0), *(panel.points.y for panel in panels if not panel.points.is_binned)])
    if not len(y := y[np.isfinite(y)]) or y.min() <= 0:
        return False
    low, median, high = np.quantile(y, [0.025, 0.5, 0.975])
    return bool(high - median > _MIN_TAIL_RATIO * (median - low))


@np.errstate(all="ignore")
def _draw_with_shared_limits(
    panels: Sequence[_EffectPanel], y_axis: DataAxis, is_log: bool, presentation: Presentation
) -> None:
    """Draw `panels` with the same y limits, so that the sizes of their effects can be compared."""
    limits = np.array([curves.compute_panel_limits(y_axis, item.fitted_curves, item.points, is_log) for item in panels])
    y_axis = replace(y_axis, title=f"{y_axis.title} (log scale)") if is_log else y_axis
    for axes, x_axis, fitted_curves, points, split in panels:
        curves.draw_panel(
            axes, x_axis, y_axis, fitted_curves, points, split, presentation, (limits.min(), limits.max())
        )
        if is_log:
            apply_log_scale(axes.yaxis)
