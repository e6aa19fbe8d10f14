"""The panel of point estimates with intervals, on which coefficients, contrasts and random effects are drawn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from transreg.columns import Floats
from transreg.plots import marks
from transreg.plots.axis import DataAxis, apply_log_scale, build_numeric_axis
from transreg.plots.figure import GREY, truncate_text
from transreg.reference_grid.curves import CurveBand

MAX_LABELLED_ROWS = 120
MAX_SPARSE_POSITIONS = 60  # more estimates get thinner marks
_ROW_INCHES, _FRAME_INCHES = 0.2, 1.6  # the height of one labelled row, and of the titles and footnote


class IntervalSeries(NamedTuple):
    """The estimates and limits in `band`, at `positions`: row indices from the top, or coordinates on an x axis."""

    label: str
    positions: Floats
    band: CurveBand


def compute_figure_height(row_count: int, series_count: int = 1) -> float:
    """Return the height in inches at which the labels of `row_count` rows do not overlap."""
    return _FRAME_INCHES + _ROW_INCHES * max(1, series_count / 2) * row_count * (row_count <= MAX_LABELLED_ROWS)


def draw_intervals(
    axes: Axes,
    series: Sequence[IntervalSeries],
    layout: Sequence[str] | DataAxis,
    title: str,
    is_ratio: bool = False,
    legend_title: str = "",
) -> None:
    """Draw `series` in rows with the labels `layout`, or along the x axis `layout`, with a line at no effect.

    `title` labels the axis of the estimates, which is logarithmic if `is_ratio`. A series with no positions is skipped.
    """
    is_vertical, null_value = isinstance(layout, DataAxis), float(is_ratio)
    positions = np.unique(np.concatenate([item.positions for item in series]))
    step, is_dense = np.diff(positions).min() if len(positions) > 1 else 1, len(positions) > MAX_SPARSE_POSITIONS
    (axes.axhline if is_vertical else axes.axvline)(null_value, color=GREY, lw=0.8, ls=":", zorder=1, gid="guide")
    legend_entries = []
    for index, (item, shift) in enumerate(zip(series, marks.compute_dodge_offsets(len(series)), strict=True)):
        if not len(item.positions):
            continue
        style, shifted = marks.get_series_style(index), item.positions + shift * step * 0.7
        fit, low, high = (np.where(values > 0, values, np.nan) if is_ratio else values for values in item.band)
        draw_lines = axes.vlines if is_vertical else axes.hlines
        draw_lines(shifted, low, high, color=style.colour, lw=0.4 if is_dense else 1.5, gid="band")
        coordinates = (shifted, fit) if is_vertical else (fit, shifted)
        (handle,) = axes.plot(
            *coordinates, ls="", marker=style.marker, ms=1.5 if is_dense else 5, color=style.colour, gid="fit"
        )
        legend_entries.append((handle, item.label))
    value_axis = axes.yaxis if is_vertical else axes.xaxis
    build_numeric_axis(title).apply_to(value_axis)
    if is_ratio:
        apply_log_scale(value_axis)
    if isinstance(layout, DataAxis):
        layout.apply_to(axes.xaxis)
        if not layout.groups and len(positions) <= 12:
            axes.set_xticks(positions)
    else:
        is_labelled = any(layout) and len(layout) <= MAX_LABELLED_ROWS
        labels = [truncate_text(label, 40) for label in layout if is_labelled]
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(layout) - 0.5, -0.5)
    if len(series) > 1:
        handles, series_labels = zip(*legend_entries, strict=True)
        marks.draw_legend(axes, handles, series_labels, legend_title)
