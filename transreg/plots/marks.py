"""Drawing primitives: points or their density, curves, smoothers, row labels and legends.

Each artist has a `gid` that identifies its role, so that a caller can find and restyle it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from transreg.columns import Floats
from transreg.errors import format_count
from transreg.models.model import FittedModel
from transreg.plots.axis import DataAxis
from transreg.plots.figure import GREY, truncate_text, wrap_text
from transreg.plots.sampling import PointSample
from transreg.plots.smooth import fit_lowess
from transreg.reference_grid.curves import CurveBand

MAX_POINTS = 5_000

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, VERMILION = "#0072B2", "#D55E00"
_COLOURS = BLUE, VERMILION, "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
_DASHES = "-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (9, 2)), (0, (2, 2))
_MARKERS = "osD^vPX"
_DENSITY_COLOURMAP = LinearSegmentedColormap.from_list("density", ["#dcdcdc", "#5c5c5c"])
_DENSITY_GRID_SHAPE = 120, 90
_JITTER_HALF_WIDTH = 0.18
_DODGE_WIDTH = 0.7  # the fraction of the distance between groups that their series occupy


class SeriesStyle(NamedTuple):
    """The style of one series. Series differ in dashes and marker as well as in colour."""

    colour: str
    dashes: Any
    marker: str


DEFAULT_STYLE = SeriesStyle(GREY, "-", "o")


def get_series_style(series: int) -> SeriesStyle:
    return SeriesStyle(
        _COLOURS[series % len(_COLOURS)], _DASHES[series % len(_DASHES)], _MARKERS[series % len(_MARKERS)]
    )


def draw_points(axes: Axes, x: Floats, y: Floats, colour: str = GREY, marker: str = "o") -> None:
    """Draw a scatter plot, or a density plot for more than `MAX_POINTS` points."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    if len(x) > MAX_POINTS:
        _draw_density(axes, x, y)
    else:
        size, alpha = (4.2, 0.65) if len(x) <= 300 else (3, 0.45) if len(x) <= 1500 else (2, 0.35)
        axes.plot(x, y, ls="", marker=marker, ms=size, mew=0, color=colour, alpha=alpha, zorder=1.5, gid="points")


def draw_averages(axes: Axes, x: Floats, y: Floats, colour: str = GREY, marker: str = "o") -> None:
    """Draw bin averages, with hollow markers that distinguish them from rows and fitted values."""
    axes.plot(x, y, ls="", marker=marker, ms=4.5, mew=1.1, mfc="white", color=colour, zorder=2.5, gid="bins")


def draw_curve(axes: Axes, x: Floats, band: CurveBand, series_style: SeriesStyle, group_count: int) -> Artist:
    """Draw a line with its `band`, or point estimates with intervals if `group_count` is not 0. Return the handle."""
    if group_count or len(x) == 1:
        size, width = (6, 2.0) if group_count <= 20 else (3, 1.0) if group_count <= 60 else (2.4, 0.5)
        axes.vlines(x, band.low, band.high, color=series_style.colour, lw=width, gid="band")
        (line,) = axes.plot(
            x, band.fit, ls="", marker=series_style.marker, ms=size, color=series_style.colour, gid="fit"
        )
        line.set(mec="black", mew=0.9 if group_count <= 20 else 0, zorder=3)
        return line
    if np.isfinite(band.low).any():
        axes.fill_between(x, band.low, band.high, color=series_style.colour, alpha=0.17, lw=0, gid="band")
    return axes.plot(x, band.fit, color=series_style.colour, ls=series_style.dashes, lw=1.8, gid="fit")[0]


def compute_dodge_offsets(count: int) -> Floats:
    """Return the x offset of each of `count` series from its group's coordinate."""
    return (np.arange(count) - (count - 1) / 2) * _DODGE_WIDTH / count


def add_jitter(axis: DataAxis, x: Floats, width_fraction: float = 1.0) -> Floats:
    """Return `x` with seeded uniform jitter if `axis` is categorical, to reduce overplotting."""
    return (
        x + width_fraction * np.random.default_rng(0).uniform(-_JITTER_HALF_WIDTH, _JITTER_HALF_WIDTH, len(x))
        if axis.groups
        else x
    )


def _draw_density(axes: Axes, x: Floats, y: Floats) -> None:
    (x_bins, x_edges), (y_bins, y_edges) = (
        _assign_uniform_bins(x, _DENSITY_GRID_SHAPE[0]),
        _assign_uniform_bins(y, _DENSITY_GRID_SHAPE[1]),
    )
    counts = np.bincount(
        y_bins * _DENSITY_GRID_SHAPE[0] + x_bins, minlength=_DENSITY_GRID_SHAPE[0] * _DENSITY_GRID_SHAPE[1]
    ).reshape(_DENSITY_GRID_SHAPE[::-1])
    norm = LogNorm(1, max(counts.max(), 2))
    masked_counts = np.where(counts > 0, counts, np.nan)
    axes.pcolormesh(
        x_edges, y_edges, masked_counts, cmap=_DENSITY_COLOURMAP, norm=norm, rasterized=True, zorder=0.5, gid="density"
    )
    axes.use_sticky_edges = False
    axes.autoscale_view()


def _assign_uniform_bins(values: Floats, count: int) -> tuple[Any, Floats]:
    low, high = values.min(), values.max()
    if high - low <= 1e-12 * abs(high):
        low, high = low - 0.05 * (abs(low) or 1), high + 0.05 * (abs(high) or 1)
    codes = np.minimum(((values - low) / (high - low) * count).astype(np.intp), count - 1)
    return codes, np.linspace(low, high, count + 1)


def draw_smoother(axes: Axes, x: Floats, y: Floats, robust: bool = True) -> None:
    is_finite = np.isfinite(x) & np.isfinite(y)
    if is_finite.sum() > 3 and np.ptp(x[is_finite]) > 1e-12 * np.abs(x[is_finite]).max():
        axes.plot(*fit_lowess(x[is_finite], y[is_finite], robust), color=VERMILION, lw=1.6, gid="smoother")


def draw_reference_line(axes: Axes, y: float = 0.0) -> None:
    axes.axhline(y, color=GREY, lw=0.8, ls=":", zorder=1, gid="guide")


def label_rows(axes: Axes, x: Floats, y: Floats, names: Sequence[str]) -> None:
    """Label each point on the side with more space, shifted vertically to avoid overlapping earlier labels."""
    axes.plot(x, y, ls="", marker="o", ms=4.5, mew=0, color=BLUE, gid="extremes")
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    occupied: list[tuple[float, float, float]] = []
    for point, name in zip(zip(x.tolist(), y.tolist(), strict=True), names, strict=True):
        if not np.isfinite(point).all():
            continue
        name, x_fraction, y_fraction = (
            truncate_text(name, 20),
            (point[0] - left) / (right - left),
            (point[1] - bottom) / (top - bottom),
        )
        side, step, line = 1 if x_fraction < 0.6 else -1, 1 if y_fraction < 0.5 else -1, 0
        start, end = sorted((x_fraction, x_fraction + side * 0.03 * (len(name) + 1)))
        while any(
            start < b and a < end and abs(y_fraction + 0.055 * line - height) < 0.05 for a, b, height in occupied
        ):
            line += step
        occupied.append((start, end, y_fraction + 0.055 * line))
        text_style: dict[str, Any] = {
            "ha": "left" if side > 0 else "right",
            "va": "center",
            "fontsize": "x-small",
            "zorder": 4,
        }
        if line:
            text_style["arrowprops"] = {
                "arrowstyle": "-",
                "color": BLUE,
                "lw": 0.5,
                "shrinkA": 0,
                "relpos": (side < 0, 0.5),
            }
        offset = (8 if line else 4) * side, 9 * line
        axes.annotate(
            name, point, offset, textcoords="offset points", color=BLUE, in_layout=False, gid="row", **text_style
        )


def draw_legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str], title: str = "") -> None:
    """Draw a legend. With a `title` it goes above the panel, which may be too small to contain it.

    The label texts are set afterwards, because matplotlib omits labels that start with an underscore.
    """
    labels = [truncate_text(label, 20 if title else 60) for label in labels]
    legend_style: dict[str, Any] = {"loc": "best", "fontsize": "x-small", "handlelength": 2.6, "framealpha": 0.7}
    if title:
        column_count = min(len(labels), 46 // (max(map(len, labels)) + 7))
        legend_style |= {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": column_count, "frameon": False}
        legend_style |= {
            "title": truncate_text(title, 30),
            "title_fontsize": "small",
            "columnspacing": 1,
            "borderaxespad": 0,
        }
    artist = axes.legend(handles, ["-"] * len(handles), **legend_style)
    artist.set_in_layout(bool(title))
    for text, label in zip(artist.get_texts(), labels, strict=True):
        text.set_text(label)


def draw_placeholder(axes: Axes, reason: str) -> None:
    """Show `reason` in a panel that cannot be drawn."""
    centred: dict[str, Any] = {"ha": "center", "va": "center", "transform": axes.transAxes, "in_layout": False}
    axes.text(0.5, 0.5, wrap_text(reason, 34, 8), fontsize="small", color=GREY, gid="reason", **centred)
    axes.set(xticks=[], yticks=[])


def format_row_notes(model: FittedModel, sample: PointSample, panels: Sequence[Axes]) -> list[str]:
    """Return footnotes for sampling, density shading and omitted rows of zero weight."""
    notes = []
    if sample.row_count < sample.total_row_count:
        label_note = " Named rows are the most extreme of them all." if sample.extremes else ""
        notes.append(
            f"Drawn from a seeded sample of {sample.row_count:,} of the {sample.total_row_count:,} rows.{label_note}"
        )
    if any(mark.get_gid() == "density" for axes in panels for mark in axes.collections):
        notes.append(f"Grey shows the density of {sample.row_count:,} rows, on a log scale.")
    if zero_weight_count := model.counts.fitted - model.counts.positive:
        notes.append(f"Not shown: {format_count(zero_weight_count, 'row')} of zero weight.")
    return notes
