"""Fitted curves with their bands and points, and the plot of fits over the data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from transreg.columns import Codes, Floats, Matrix
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError, format_list
from transreg.formula import format_label
from transreg.formula.ast import Name
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.models.response_inversion import get_identity_scale
from transreg.models.scale import ResponseScale
from transreg.plots import limits, marks, response
from transreg.plots.anchored_curves import AnchoredGrid, anchor_grid, build_group_grid
from transreg.plots.axis import DataAxis, build_predictor_axis
from transreg.plots.bins import assign_bins
from transreg.plots.figure import Panels, Presentation, truncate_text
from transreg.plots.prediction_band import compute_prediction_band, uses_calibrated_band
from transreg.plots.sampling import PointBatch, PointSample, sample_points
from transreg.printing import format_number
from transreg.printing.labels import relabel_covariance_title
from transreg.reference_grid import curves
from transreg.reference_grid.curves import ColumnArray, CurveBand, CurveSplit
from transreg.reference_grid.effect_measure import get_effect_measure
from transreg.reference_grid.grid import ReferenceGrid, build_reference_grid, uses_column
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import summarise_predictors
from transreg.reference_grid.value_formatting import format_group_label, format_predictor_value, round_to_range

_BAND_MARGIN = 100  # in panel heights: a band is drawn this far beyond the limits, which a caller may widen
_GROUP_MEAN_OFFSET = 0.12  # in x units, so that the fitted marker does not cover a group's mean


class CurveOptions(NamedTuple):
    """The validated arguments of `plot` or `plot_effects`."""

    interval: str | None
    level: float
    at: Mapping[str, object]
    shows_points: bool
    is_original_scale: bool
    vcov: object
    cluster: object


class FittedCurve(NamedTuple):
    """One curve: `band` is evaluated at `x_values`, on the plotted scale."""

    label: str
    grid: ReferenceGrid
    x_values: Sequence[CellValue]
    band: CurveBand


class ScatterPoints(NamedTuple):
    """Coordinates of rows, or of bin averages if `is_binned`. `series` has each point's curve index."""

    x: Floats
    y: Floats
    series: Codes
    is_binned: bool = False


NO_POINTS = ScatterPoints(np.empty(0), np.empty(0), np.empty(0, np.intp))


def draw_fits(models: Sequence[FittedModel], name: str, options: CurveOptions, presentation: Presentation) -> Figure:
    """Return a figure of each model's fit against predictor `name`.

    The points are the rows of the model with the most predictors, adjusted to the values at which the others are fixed.
    """
    models_with_predictor = [model for model in models if name in summarise_predictors(model)]
    largest_model = max(
        models_with_predictor, key=lambda model: (len(model.design.prediction_design.inputs), model.counts.positive)
    )
    samples = [sample_predictors(model, options.shows_points and model is largest_model) for model in models]
    covariances = [resolve_covariance(model, options.vcov, options.cluster) for model in models]
    sample, column = samples[largest_index := models.index(largest_model)], samples[largest_index].rows.data[name]
    x_axis = build_predictor_axis(models_with_predictor, name, column, presentation)
    options, y_axis = fix_exposures(largest_model, [name], options, presentation)
    split = (
        curves.choose_curve_split(largest_model, name, sample.rows.data, options.at, by_any_group=True)
        if len(models) == 1
        else None
    )
    fitted_curves, notes = [], [format_band_note(models, covariances, options, presentation)]
    for model, covariance, model_sample in zip(models, covariances, samples, strict=True):
        grid = build_grid(model, covariance, model_sample.rows, options)
        fitted_curves += compute_curves(
            model, grid, name, x_axis, model_sample.rows.data.get(name, column), split, options, presentation
        )
        notes.append(format_fixed_value_note(model, grid, {name, split.name} if split else {name}, presentation))
    largest_curves = fitted_curves if len(models) == 1 else [fitted_curves[largest_index]]
    adjusted = _needs_adjustment(largest_model, name, split)
    points = compute_points(
        largest_model, largest_curves, name, x_axis, y_axis, sample.rows, split, options, adjusted, thin=False
    )
    y_limits = compute_panel_limits(y_axis, fitted_curves, points)
    # Prediction bands are wide, so more than two would hide one another.
    is_faceted = options.interval == "prediction" and len(fitted_curves) > 2 and presentation.ax is None
    panels = Panels(len(fitted_curves) if is_faceted else 1, presentation)
    if is_faceted:
        for index, (axes, curve) in enumerate(zip(panels.axes, fitted_curves, strict=True)):
            is_shown = (points.series == index) | (split is None)
            panel_points = points._replace(
                x=points.x[is_shown], y=points.y[is_shown], series=0 * points.series[is_shown]
            )
            draw_panel(axes, x_axis, y_axis, [curve], panel_points, None, presentation, y_limits)
            heading = f"{presentation.get_label(split.name)} = {curve.label}" if split else curve.label
            axes.set_title(truncate_text(heading, 36), fontsize="medium")
    else:
        draw_panel(panels.axes[0], x_axis, y_axis, fitted_curves, points, split, presentation, y_limits)
    by_model = f" by {presentation.get_label(largest_model.formula)}" if len(models) > 1 else ""
    notes.append(format_point_note([points], f", adjusted{by_model} for what is not shown" if adjusted else ""))
    notes += format_curve_notes(fitted_curves, split, presentation)
    if options.shows_points and len({(model.counts.positive, model.counts.checksum) for model in models}) > 1:
        notes.append(
            f"The models were fitted to different rows. These are the {sample.total_row_count:,} of "
            f"{largest_model.formula}."
        )
    notes.append(format_clipping_note(panels.axes[:1], [points]))
    if options.shows_points:
        notes += marks.format_row_notes(largest_model, sample, panels.axes)
    title = f"{response.format_response_name(largest_model, presentation)} against {x_axis.title}"
    return panels.finalize_figure(title, notes)


def fix_exposures(
    model: FittedModel, varying: Collection[str], options: CurveOptions, presentation: Presentation
) -> tuple[CurveOptions, DataAxis]:
    """Return `options` with the exposure of a rate model at 1, and the y axis, which then names the rate.

    An exposure is a column x that occurs only in offset(log(x)), and is neither in `varying` nor in `options.at`.
    A prediction band keeps the median exposure, since the count for one unit is mostly 0 or 1.
    """
    design, y_axis = model.design, response.build_response_axis(model, options.is_original_scale, presentation)
    offset_labels = {offset.label for offset in design.offsets}
    exposures = [
        name
        for name in design.inputs.keys() - {*varying, *options.at}
        if {f"offset(log({format_label(Name(name))}))", f"log({format_label(Name(name))})"} & offset_labels
        and not any(uses_column(variable, name) for variable in design.variables)
    ]
    if len(exposures) != 1 or model.response_model.link.name != "log" or options.interval == "prediction":
        return options, y_axis
    title = f"{y_axis.title} per unit of {presentation.labels.get(exposures[0], exposures[0])}"
    return options._replace(at={**options.at, exposures[0]: 1.0}), replace(y_axis, title=title)


def sample_predictors(model: FittedModel, includes_response: bool) -> PointSample:
    for name in (names := list(summarise_predictors(model))):
        if isinstance(model.design.inputs[name], Matrix):
            raise TransregError(
                f"{name} is a matrix, which has no typical value to be held at. Put its columns in the data separately."
            )
    return sample_points(model, response.build_response_evaluator(model) if includes_response else lambda _: {}, names)


def build_grid(model: FittedModel, covariance: Covariance, rows: PointBatch, options: CurveOptions) -> ReferenceGrid:
    at = {name: value for name, value in options.at.items() if name in rows.data}
    grid = curves.ensure_estimable_grid(
        build_reference_grid(model, covariance, at, options.is_original_scale), at, rows.data
    )
    return anchor_grid(model, grid)


def get_plotted_scale(model: FittedModel, options: CurveOptions) -> ResponseScale:
    return model.response_scale if options.is_original_scale else get_identity_scale(model)


def compute_curves(
    model: FittedModel,
    grid: ReferenceGrid,
    name: str,
    x_axis: DataAxis,
    column: ColumnArray,
    split: CurveSplit | None,
    options: CurveOptions,
    presentation: Presentation,
) -> list[FittedCurve]:
    """Return the curve against predictor `name`, or one for each value of `split`."""

    def compute_curve(label: str, grid: ReferenceGrid, x_values: Sequence[CellValue]) -> FittedCurve:
        fit, low, high = curves.compute_band(grid, name, x_values, options.interval, options.level)
        bounds = scale.invert_interval(low, high)
        # An anchored curve has no estimable level, so only its normal band exists.
        if options.interval == "prediction" and len(x_values) and not isinstance(grid, AnchoredGrid):
            covariance = resolve_covariance(model, options.vcov, options.cluster)
            bounds = compute_prediction_band(model, covariance, grid, {name: x_values}, options.level)
        return FittedCurve(label, grid, x_values, CurveBand(scale.apply_inverse(fit), *bounds))

    scale, x_values = (
        get_plotted_scale(model, options),
        x_axis.groups or curves.choose_curve_points(grid, name, column),
    )
    if split is None:
        return [compute_curve(presentation.get_label(model.formula), grid, x_values)]
    split_summary = summarise_predictors(model)[split.name]
    is_trimmed = bool(split_summary.values) and not x_axis.groups
    return [
        compute_curve(
            format_group_label(model.design.inputs[split.name], split_summary, value),
            build_group_grid(grid, {split.name: value}),
            curves.clip_to_range(x_values, column[split.curve_codes == index]) if is_trimmed else x_values,
        )
        for index, value in enumerate(split.values)
    ]


def _needs_adjustment(model: FittedModel, name: str, split: CurveSplit | None) -> bool:
    """Return whether a row's fit depends on any predictor other than `name` and a categorical `split`."""
    displayed = {name, split.name} if split and summarise_predictors(model)[split.name].values else {name}
    return bool(model.design.prediction_design.inputs.keys() - displayed)


def compute_points(
    model: FittedModel,
    fitted_curves: Sequence[FittedCurve],
    name: str,
    x_axis: DataAxis,
    y_axis: DataAxis,
    rows: PointBatch,
    split: CurveSplit | None,
    options: CurveOptions,
    adjusted: bool,
    thin: bool,
) -> ScatterPoints:
    """Return the points to draw. If `adjusted`, y is the curve's value at the row's x plus the row's residual.

    A binary response is always averaged in bins. With `thin`, so are more than `MAX_POINTS` rows.
    """
    if not options.shows_points:
        return NO_POINTS
    column, parts = rows.data[name], []
    x = x_axis.to_coordinates(column)
    is_binned = response.is_binary(model, rows.measures["observed"]) or (thin and len(x) > marks.MAX_POINTS)
    for index, curve in enumerate(fitted_curves):
        indices = np.flatnonzero(np.isfinite(x) & (split is None or split.curve_codes == index))
        measures = {key: values[indices] for key, values in rows.measures.items()}
        bins = assign_bins(x[indices], bool(x_axis.groups), 1 / len(fitted_curves)) if is_binned else None
        indices = indices if bins is None else indices[bins.median_rows]
        if adjusted:
            deviations = response.compute_deviations(model, measures, bins, options.is_original_scale)
            y = get_plotted_scale(model, options).apply_inverse(
                curves.evaluate_curve(model, curve.grid, name, column[indices]) + deviations
            )
        else:
            y = measures["observed"] if bins is None else bins.average_values(measures["observed"], measures["weight"])
        parts.append((x[indices], y_axis.to_coordinates(y), np.full(len(indices), index)))
    x, y, series = map(np.concatenate, zip(*parts, strict=True))
    return ScatterPoints(x, y, series, is_binned)


def compute_panel_limits(
    y_axis: DataAxis, fitted_curves: Sequence[FittedCurve], points: ScatterPoints, is_log: bool = False
) -> limits.AxisLimits:
    """Return the y limits for `fitted_curves` and `points`, on a logarithmic axis if `is_log`."""
    fit, low, high = np.hstack([list(map(y_axis.to_coordinates, curve.band)) for curve in fitted_curves])
    compute_limits = limits.compute_full_limits if points.is_binned else limits.compute_data_limits
    if not is_log:
        return compute_limits(fit, np.append(low, high), points.y)
    bottom, top = np.exp(compute_limits(np.log(fit), np.log([*low, *high]), np.log(points.y))).tolist()
    return bottom, top


def draw_panel(
    axes: Axes,
    x_axis: DataAxis,
    y_axis: DataAxis,
    fitted_curves: Sequence[FittedCurve],
    points: ScatterPoints,
    split: CurveSplit | None,
    presentation: Presentation,
    y_limits: limits.AxisLimits,
) -> None:
    """Draw `points` and `fitted_curves`, with the y axis covering `y_limits`."""
    bands, (bottom, top) = [CurveBand(*map(y_axis.to_coordinates, curve.band)) for curve in fitted_curves], y_limits
    if not axes.get_autoscaley_on():  # the caller's axes may hold another plot, or share their limits with one
        bottom, top = min(bottom, axes.get_ylim()[0]), max(top, axes.get_ylim()[1])
    shifts = marks.compute_dodge_offsets(len(fitted_curves)) if x_axis.groups else np.zeros(len(fitted_curves))
    x = points.x if split is None else points.x + shifts[points.series]
    if points.is_binned:
        x = x + _GROUP_MEAN_OFFSET / len(fitted_curves) if x_axis.groups else x
    else:
        x = marks.add_jitter(x_axis, x, 1 if split is None else 1 / len(fitted_curves))
    if len(x) > marks.MAX_POINTS:
        marks.draw_points(axes, x, np.where((points.y >= bottom) & (points.y <= top), points.y, np.nan))
    elif len(x):
        for index in range(len(fitted_curves) if split else 1):
            style, is_in_series = (
                marks.get_series_style(index) if split else marks.DEFAULT_STYLE,
                points.series == index,
            )
            (marks.draw_averages if points.is_binned else marks.draw_points)(
                axes, x[is_in_series], points.y[is_in_series], style.colour, style.marker
            )
    legend_entries, margin = [], _BAND_MARGIN * (top - bottom)
    for index, (curve, band) in enumerate(zip(fitted_curves, bands, strict=True)):
        bounds = (np.clip(end, bottom - margin, top + margin) for end in band[1:])  # one may be infinite
        finite = CurveBand(np.where(np.isfinite(band.fit), band.fit, np.nan), *bounds)
        curve_x = x_axis.to_coordinates(curve.x_values) + shifts[index]
        handle = marks.draw_curve(axes, curve_x, finite, marks.get_series_style(index), len(x_axis.groups))
        if np.isfinite(band.fit).any():
            legend_entries.append((handle, curve.label))
    axes.set_ylim(bottom, top)
    x_axis.apply_to(axes.xaxis)
    y_axis.apply_to(axes.yaxis)
    if len(fitted_curves) > 1 and legend_entries:
        marks.draw_legend(
            axes,
            [key for key, _ in legend_entries],
            [label for _, label in legend_entries],
            presentation.get_label(split.name) if split else "",
        )


def format_band_note(
    models: Sequence[FittedModel], covariances: Sequence[Covariance], options: CurveOptions, presentation: Presentation
) -> str:
    fitted = (
        presentation.get_label(get_effect_measure(model).plural_label) if options.is_original_scale else "values"
        for model in models
    )
    subject = f"Fitted {' or '.join(dict.fromkeys(fitted))}"
    if not options.interval:
        return f"{subject}."
    titles = dict.fromkeys(
        relabel_covariance_title(covariance.title, presentation.labels) or "ordinary" for covariance in covariances
    )
    covariance_note = f" Standard errors: {'; '.join(titles)}." if list(titles) != ["ordinary"] else ""
    is_calibrated = options.interval == "prediction" and any(
        map(uses_calibrated_band, models, covariances, strict=True)
    )
    kind = "calibrated prediction" if is_calibrated else options.interval
    return f"{subject}, with {format_number(100 * options.level)}% {kind} intervals.{covariance_note}"


def format_fixed_value_note(
    model: FittedModel, grid: ReferenceGrid, varying: Collection[str], presentation: Presentation
) -> str:
    labels, absorbed = (
        {ARRAY_ARGUMENT_COLUMNS["offset"]: "offset", **presentation.labels},
        curves.list_absorbed_predictors(model),
    )
    values = [
        f"{truncate_text(labels.get(name, name), 40)} = "
        f"{truncate_text(format_predictor_value(model.design.inputs[name], _round_median(model, name, value)), 30)}"
        for name, value in grid.fixed_values.items()
        if name not in varying and name not in absorbed
    ]
    averaged = *(name for name in absorbed if name not in varying), *model.design.terms.absorbed_labels
    for name in averaged:  # a column can be both fixed in a term and absorbed, as the period of an event study is
        prefix = "the fixed effect of " if name in grid.fixed_values and name not in absorbed else ""
        values.append(f"{prefix}{presentation.get_label(name)} at its average")
    has_level_errors = model.has_capability(Capability.LEVEL_COVARIANCE)
    shape_note = "" if has_level_errors else " The band is for the curve's shape, more than its level."
    return f"Where not shown, {format_list(values)}.{shape_note}" if values else ""


def _round_median(model: FittedModel, name: str, value: CellValue) -> CellValue:
    """Return `value` rounded if it is the median of the numeric column `name`. A user's own value stays exact."""
    summary = summarise_predictors(model).get(name)
    quartiles = summary.quartiles if summary and isinstance(model.design.inputs[name], np.ndarray) else ()
    if quartiles and value == quartiles[2] and quartiles[2] % 1:
        return round_to_range(quartiles[2], (quartiles[3] - quartiles[1]) / 10)
    return value


def format_curve_notes(
    fitted_curves: Sequence[FittedCurve], split: CurveSplit | None, presentation: Presentation
) -> list[str]:
    group, notes = presentation.get_label(split.name) if split else "", []
    if undetermined := [curve.label for curve in fitted_curves if not np.isfinite(curve.band.fit).any()]:
        notes.append(
            f"The fit does not determine the curve for {f'{group} = ' if group else ''}{format_list(undetermined)}."
        )
    if any(isinstance(curve.grid, AnchoredGrid) and np.isfinite(curve.band.fit).sum() == 1 for curve in fitted_curves):
        return ["Fixed effects absorb the variable along the axis, so the fit does not determine its effect."]
    origins = [
        curve.grid.origin
        for curve in fitted_curves
        if isinstance(curve.grid, AnchoredGrid) and curve.label not in undetermined
    ]
    if split and any(origin != origins[0] for origin in origins):
        notes.append(f"Fixed effects absorb {group}, so its curves are drawn to meet: compare only their shapes.")
    return notes


def format_point_note(panel_points: Sequence[ScatterPoints], adjustment_text: str) -> str:
    if any(points.is_binned for points in panel_points):
        return f"Hollow points are averages of neighbouring rows{adjustment_text}."
    return (
        f"Points are the rows{adjustment_text}."
        if adjustment_text and any(len(points.x) for points in panel_points)
        else ""
    )


def format_clipping_note(panels: Sequence[Axes], panel_points: Sequence[ScatterPoints]) -> str:
    clipped_fractions = [
        np.mean((points.y < axes.get_ylim()[0]) | (points.y > axes.get_ylim()[1]))
        for axes, points in zip(panels, panel_points, strict=True)
        if len(points.y)
    ]
    if not any(clipped_fractions):
        return ""
    start, end = ("Up to ", "a panel") if len(panels) > 1 else ("", "the panel")
    return f"{start}{100 * max(clipped_fractions):.2g}% of the points lie above or below {end}.".replace("1e+02", "100")
