"""The plot of marginal means with their intervals."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from transreg.effects.means import Means
from transreg.errors import TransregError
from transreg.plots import marks, response
from transreg.plots.axis import DataAxis
from transreg.plots.figure import Panels, Presentation
from transreg.printing import format_number
from transreg.reference_grid.curves import CurveBand

_MAX_SERIES, _MAX_PANELS = 7, 25
_MIN_CURVE_POINTS = 6  # fewer values of a continuous variable, such as its quartiles, are drawn as groups


def draw_means(result: Means, presentation: Presentation) -> Figure:
    """Return a figure with the first variable on the x axis, the second as series, and the others as panels."""
    frame, names = pd.DataFrame(result.numbers, result.keys.index), [*result.variables, *result.by]
    text = result.keys[names].map(lambda value: format_number(value) if isinstance(value, float) else str(value))
    if not names:
        text, names = text.assign(**{"": "all rows"}), [""]
    x_variable, *panel_variables = names
    series = panel_variables.pop(0) if panel_variables and text[panel_variables[0]].nunique() <= _MAX_SERIES else None
    groups = list(text.groupby(panel_variables, sort=False)) if panel_variables else [((), text)]
    if len(groups) > _MAX_PANELS:
        raise TransregError(f"these means would need {len(groups):,} panels. Choose fewer groups, with at= or by=.")
    is_curve = (
        x_variable in result.description.continuous_names
        and result.keys[x_variable].dtype == float
        and result.keys[x_variable].nunique() >= _MIN_CURVE_POINTS
    )
    x_values = (result.keys if is_curve else text)[x_variable]
    x_groups = () if is_curve else tuple(x_values.unique())
    x_axis = DataAxis(presentation.labels.get(x_variable, x_variable), np.empty(0), x_groups)
    y_axis = response.build_labelled_axis(result.description.axis_label, presentation)
    levels = list(text[series].unique()) if series else [""]
    panels, shifts = (
        Panels(len(groups), presentation),
        marks.compute_dodge_offsets(len(levels)) * (0 if is_curve else 0.5),
    )
    for axes, (values, rows) in zip(panels.axes, groups, strict=True):
        handles = []
        for index, level in enumerate(levels):
            series_rows = rows[rows[series] == level] if series else rows
            indices = x_values[series_rows.index].sort_values().index if is_curve else series_rows.index
            band = CurveBand(
                *map(
                    y_axis.to_coordinates,
                    frame.loc[indices, ["estimate", "conf_low", "conf_high"]].to_numpy().T,
                )
            )
            x = x_axis.to_coordinates(x_values[indices].to_numpy(object)) + shifts[index]
            handles.append(marks.draw_curve(axes, x, band, marks.get_series_style(index), len(x_axis.groups)))
        if result.description.is_slope:
            marks.draw_reference_line(axes)
        x_axis.apply_to(axes.xaxis)
        y_axis.apply_to(axes.yaxis)
        if panel_variables:
            conditions = (
                f"{presentation.labels.get(name, name)} = {value}"
                for name, value in zip(panel_variables, values, strict=True)
            )
            axes.set_title(", ".join(conditions), fontsize="medium")
        if series:
            marks.draw_legend(axes, handles, levels, presentation.labels.get(series, series))
    y_limits = np.array([axes.get_ylim() for axes in panels.axes])
    for axes in panels.axes:
        axes.set_ylim(y_limits.min(), y_limits.max())
    notes = (
        f"{'Bands' if is_curve else 'Lines'} are {format_number(100 * result.level)}% confidence intervals.",
        "" if is_curve and not series else "Two that overlap may still differ.",
        f"Standard errors: {result.errors}." if result.errors else "",
        "A gap is a mean that the fit does not determine." if frame["estimate"].isna().any() else "",
    )
    return panels.finalize_figure(f"{y_axis.title} by {x_axis.title}" if x_variable else y_axis.title, notes)
