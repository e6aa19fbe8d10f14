"""Residual plots: R's four diagnostic panels, and residuals against each predictor."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from transreg.columns import Codes, Floats
from transreg.errors import format_count
from transreg.linalg.group_sums import sum_by_code
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.models.row_results import build_working_residuals
from transreg.plots import binary, marks, response
from transreg.plots.axis import DataAxis, build_numeric_axis, build_predictor_axis
from transreg.plots.figure import GREY, Panels, Presentation
from transreg.plots.sampling import PointSample, sample_points
from transreg.reference_grid.effect_measure import is_binomial

_COOK_CONTOURS = 0.5, 1.0
_QQ_TAIL_POINTS = 500  # a thinned Q-Q plot draws this many points in each tail, and as many between
_STANDARDISED_LABEL = "Standardised residual"
_TITLES = "Residuals vs fitted", "Normal Q-Q", "Scale-location", "Residuals vs leverage"


def draw_diagnostics(model: FittedModel, presentation: Presentation) -> Figure:
    """Return R's four diagnostic panels. A glm uses Pearson residuals, and quantile residuals in the Q-Q plot."""
    evaluate_influence, predictor, pearson = (
        model.build_score_evaluator(),
        model.full_model.build_linear_predictor(None, check_estimability=False),
        build_working_residuals(model, True),
    )
    quantile, measure_response = (
        response.build_quantile_residual_evaluator(model),
        response.build_response_evaluator(model),
    )
    may_be_binary = is_binomial(model)

    def measure_frame(frame: ModelFrame) -> dict[str, Floats]:
        influence = evaluate_influence(frame)
        return {
            **(measure_response(frame) if may_be_binary else {}),
            "fitted": predictor.evaluate_frame(frame).value,
            "residual": pearson(frame),
            "hat": influence.hat,
            "standardised": influence.standardised,
            "normal": influence.standardised if quantile is None else quantile(frame),
            "cook": influence.cooks_distance,
        }

    sample = sample_points(model, measure_frame, ranked=("residual", "standardised", "normal", "cook"))
    first, second, third, fourth = (panels := Panels(4, presentation)).axes
    for axes, title in zip(panels.axes, _TITLES, strict=True):
        axes.set_title(title, fontsize="medium")
    fitted_axis = response.build_response_axis(model, False, presentation)
    fitted_axis = (
        DataAxis(f"Fitted {fitted_axis.title}", fitted_axis.prototype)
        if fitted_axis.is_dated
        else build_numeric_axis(f"Fitted {fitted_axis.title}")
    )
    notes = []
    if model.is_perfect or not model.statistics.residual_df:
        _draw_residuals_vs_fitted(first, model, sample, fitted_axis)
        for axes in (second, third, fourth):
            marks.draw_placeholder(axes, "The fit is perfect, so its residuals have no spread to be measured by.")
    else:
        if may_be_binary and response.is_binary(model, sample.rows.measures["observed"]):
            notes += binary.draw_binary_diagnostics((first, second, third), model, sample.rows.measures, presentation)
        else:
            _draw_residuals_vs_fitted(first, model, sample, fitted_axis)
            _draw_qq_plot(second, sample, quantile is not None)
            _draw_scale_location(third, model, sample, fitted_axis)
            if quantile is not None:
                notes.append("Quantile residuals are randomised, and lie along the line if the model is right.")
            elif not model.response_model.family.has_likelihood:
                notes.append("A quasi-likelihood model does not need its residuals to be normal.")
        _draw_residuals_vs_leverage(fourth, model, sample, fitted_axis)
        if leverage_one_count := int((sample.rows.measures["hat"] == 1).sum()):
            notes.append(f"Only the first panel has the {format_count(leverage_one_count, 'row')} of leverage 1.")
        if any(line.get_gid() == "cook" for line in fourth.lines):
            notes.append("Dashed grey curves are contours of Cook's distance.")
    return panels.finalize_figure(
        f"Checks of the model of {response.format_response_name(model, presentation)}",
        [*marks.format_row_notes(model, sample, panels.axes), *notes],
    )


def draw_residuals_by_predictor(
    model: FittedModel, names: Sequence[str], notes: Sequence[str], presentation: Presentation
) -> Figure:
    """Return a figure with one panel of Pearson residuals for each predictor in `names`."""
    pearson = build_working_residuals(model, weighted=True)
    measure_response = response.build_response_evaluator(model) if is_binomial(model) else None

    def measure_frame(frame: ModelFrame) -> dict[str, Floats]:
        return {**(measure_response(frame) if measure_response else {}), "residual": pearson(frame)}

    sample, panels, panel_notes = (
        sample_points(model, measure_frame, names, ("residual",)),
        Panels(len(names), presentation),
        [],
    )
    y, extremes = sample.rows.measures["residual"], sample.extremes["residual"]
    is_binary = measure_response is not None and response.is_binary(model, sample.rows.measures["observed"])
    for axes, name in zip(panels.axes, names, strict=True):
        axis = build_predictor_axis([model], name, sample.rows.data[name], presentation)
        x = axis.to_coordinates(sample.rows.data[name])
        if is_binary:
            panel_notes.append(binary.draw_binned_residuals(axes, model, sample.rows.measures, x, axis))
            continue
        marks.draw_points(
            axes, _remove_extreme_jitter(extremes.rows.measures["residual"], y, x, marks.add_jitter(axis, x)), y
        )
        marks.draw_reference_line(axes)
        if axis.groups:
            _draw_group_means(axes, x, y, len(axis.groups))
        else:
            marks.draw_smoother(axes, x, y, robust=model.response_model.has_additive_errors)
        panel_notes.append("Bars are the groups' means." if axis.groups else "Curves are lowess smoothers.")
        axis.apply_to(axes.xaxis)
        _build_residual_axis(model).apply_to(axes.yaxis)
        marks.label_rows(
            axes, axis.to_coordinates(extremes.rows.data[name]), extremes.rows.measures["residual"], extremes.names
        )
    return panels.finalize_figure(
        f"Residuals of {response.format_response_name(model, presentation)}",
        [*notes, *marks.format_row_notes(model, sample, panels.axes), *panel_notes],
    )


def _remove_extreme_jitter(extremes: Floats, y: Floats, x: Floats, jittered: Floats) -> Floats:
    """Return `jittered`, with the original `x` for rows whose `y` is in `extremes`, which are labelled."""
    return x if jittered is x else np.where(np.isin(y, extremes), x, jittered)


def _build_residual_axis(model: FittedModel) -> DataAxis:
    if not model.response_model.has_additive_errors:
        return build_numeric_axis("Pearson residual")
    return build_numeric_axis("Residual" if model.design.weights is None else "Weighted residual")


def _draw_group_means(axes: Axes, x: Floats, y: Floats, count: int) -> None:
    is_finite = np.isfinite(x)
    sizes, sums = (sum_by_code(x[is_finite].astype(np.intp), weights, count) for weights in (None, y[is_finite]))
    used, width = np.flatnonzero(sizes), min(max(120 / count, 3), 22)
    means = sums[used] / sizes[used]
    axes.plot(used, means, ls="", marker="_", ms=width, mew=1.8, color=marks.VERMILION, gid="smoother")


def _draw_smoothed_scatter(
    axes: Axes, model: FittedModel, x: Floats, y: Floats, x_axis: DataAxis, y_axis: DataAxis
) -> None:
    marks.draw_points(axes, x, y)
    marks.draw_smoother(axes, x, y, robust=model.response_model.has_additive_errors)
    x_axis.apply_to(axes.xaxis)
    y_axis.apply_to(axes.yaxis)


def _draw_residuals_vs_fitted(axes: Axes, model: FittedModel, sample: PointSample, fitted_axis: DataAxis) -> None:
    rows, (extremes, names) = sample.rows.measures, sample.extremes["residual"]
    _draw_smoothed_scatter(
        axes,
        model,
        fitted_axis.to_coordinates(rows["fitted"]),
        rows["residual"],
        fitted_axis,
        _build_residual_axis(model),
    )
    marks.draw_reference_line(axes)
    marks.label_rows(
        axes, fitted_axis.to_coordinates(extremes.measures["fitted"]), extremes.measures["residual"], names
    )


def _draw_scale_location(axes: Axes, model: FittedModel, sample: PointSample, fitted_axis: DataAxis) -> None:
    extremes, names = sample.extremes["standardised"]
    all_points, extreme_points = (
        (fitted_axis.to_coordinates(rows.measures["fitted"]), np.sqrt(np.abs(rows.measures["standardised"])))
        for rows in (sample.rows, extremes)
    )
    _draw_smoothed_scatter(axes, model, *all_points, fitted_axis, build_numeric_axis(f"√|{_STANDARDISED_LABEL}|"))
    marks.label_rows(axes, *extreme_points, names)
    axes.set_ylim(bottom=0)


def _draw_qq_plot(axes: Axes, sample: PointSample, is_standard_normal: bool) -> None:
    """Draw a normal Q-Q plot. The line is y = x if `is_standard_normal`; otherwise it joins the quartiles."""
    values = sample.rows.measures["normal"]
    ordered = np.sort(values[np.isfinite(values)])
    size, ranks = len(ordered), np.arange(len(ordered))
    if size > marks.MAX_POINTS:
        between = special.ndtr(np.linspace(-1, 1, _QQ_TAIL_POINTS) * special.ndtri(_QQ_TAIL_POINTS / size)) * size
        ranks = np.unique(np.concatenate([ranks[:_QQ_TAIL_POINTS], between.astype(int), ranks[-_QQ_TAIL_POINTS:]]))
    marks.draw_points(axes, _compute_normal_scores(ranks, size), ordered[ranks])
    low, high = special.ndtri([0.25, 0.75]) if is_standard_normal else np.quantile(ordered, [0.25, 0.75])
    slope = (high - low) / (2 * special.ndtri(0.75))
    axes.axline((0, (low + high) / 2), slope=slope, color=marks.VERMILION, lw=1.2, ls="--", gid="guide")
    build_numeric_axis("Normal quantile").apply_to(axes.xaxis)
    build_numeric_axis("Quantile residual" if is_standard_normal else _STANDARDISED_LABEL).apply_to(axes.yaxis)
    # The labelled rows are the most extreme of each sign, which determines their ranks among all rows.
    extremes, names = sample.extremes["normal"]
    y, total = extremes.measures["normal"], sample.total_row_count - (sample.row_count - size)
    ranks = np.where(y > 0, total - np.cumsum(y > 0), np.cumsum(y < 0) - 1)
    marks.label_rows(axes, _compute_normal_scores(ranks, total), y, names)


def _compute_normal_scores(ranks: Codes, size: int) -> Floats:
    """Return normal quantiles at R's `ppoints(size)`, for zero-based `ranks`."""
    shift = 3 / 8 if size <= 10 else 1 / 2
    return special.ndtri((ranks + 1 - shift) / (size + 1 - 2 * shift))


def _draw_residuals_vs_leverage(axes: Axes, model: FittedModel, sample: PointSample, fitted_axis: DataAxis) -> None:
    rows, (extremes, names) = sample.rows.measures, sample.extremes["cook"]
    hat = rows["hat"][rows["hat"] < 1]
    marks.draw_reference_line(axes)
    if np.ptp(np.append(hat, extremes.measures["hat"])) <= 1e-9 * hat.max():  # a balanced design
        axes.set_title(f"Constant leverage of {hat.max():.3g}", fontsize="medium")
        _draw_smoothed_scatter(
            axes,
            model,
            fitted_axis.to_coordinates(rows["fitted"]),
            rows["standardised"],
            fitted_axis,
            build_numeric_axis(_STANDARDISED_LABEL),
        )
        marks.label_rows(
            axes, fitted_axis.to_coordinates(extremes.measures["fitted"]), extremes.measures["standardised"], names
        )
        return
    _draw_smoothed_scatter(
        axes,
        model,
        rows["hat"],
        rows["standardised"],
        build_numeric_axis("Leverage"),
        build_numeric_axis(_STANDARDISED_LABEL),
    )
    axes.update_datalim([(0, 0)])
    axes.ticklabel_format(axis="x", scilimits=(-3, 3))
    marks.label_rows(axes, extremes.measures["hat"], extremes.measures["standardised"], names)
    right, (bottom, top) = axes.get_xlim()[1], axes.get_ylim()
    axes.set(xlim=(0, right), ylim=(bottom, top))
    grid = np.linspace(0, min(right, 1), 201)[1:]
    for distance in () if model.random_effect_groups else _COOK_CONTOURS:
        height = np.sqrt(distance * (model.counts.positive - model.statistics.residual_df) * (1 - grid) / grid)
        for y in (height, -height):
            if bottom < y[-1] < top:
                axes.plot(grid, y, color=GREY, lw=0.9, ls="--", gid="cook")
                axes.annotate(f" {distance:g}", (grid[-1], y[-1]), va="center", fontsize="x-small", color=GREY)
