"""Diagnostic panels for a binary response. Its residuals always lie on two curves, so rows are averaged in bins.

Binned residuals are from Gelman and Hill (2007), section 5.6.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from transreg.columns import Floats
from transreg.models.model import FittedModel
from transreg.plots import marks, response
from transreg.plots.axis import DataAxis, build_numeric_axis
from transreg.plots.bins import assign_bins
from transreg.plots.figure import GREY, Presentation
from transreg.plots.response import RowMeasures

_HISTOGRAM_EDGES = np.linspace(0, 1, 26)


def draw_binary_diagnostics(
    panels: Sequence[Axes], model: FittedModel, measures: RowMeasures, presentation: Presentation
) -> list[str]:
    """Draw binned residuals, calibration and probabilities by outcome in three `panels`, and return the footnotes."""
    titles = "Binned residuals", "Calibration", "Fitted probabilities by outcome"
    fitted, x_axis = model.response_scale.apply_inverse(measures["fit"]), build_numeric_axis("Fitted probability")
    note = draw_binned_residuals(panels[0], model, measures, fitted, x_axis)
    _draw_calibration(panels[1], measures, fitted)
    _draw_outcome_histograms(panels[2], measures, fitted, response.format_response_name(model, presentation))
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, fontsize="medium")
        x_axis.apply_to(axes.xaxis)
    return [note]


def draw_binned_residuals(axes: Axes, model: FittedModel, measures: RowMeasures, x: Floats, x_axis: DataAxis) -> str:
    """Draw each bin's weighted mean of y - mu, and return the footnote.

    The band is +-2 sqrt(dispersion sum(w mu (1 - mu))) / sum(w).
    """
    fitted, weights = model.response_scale.apply_inverse(measures["fit"]), measures["weight"]
    bins = assign_bins(x, bool(x_axis.groups))
    bin_x = x[bins.median_rows]
    bound = (
        2
        * model.statistics.sigma
        * np.sqrt(bins.sum_values(weights * fitted * (1 - fitted)))
        / bins.sum_values(weights)
    )
    if x_axis.groups or len(bin_x) < 3:
        axes.vlines(bin_x, -bound, bound, color=GREY, alpha=0.25, lw=min(8, 120 / max(len(bin_x), 1)), gid="band")
    else:
        axes.fill_between(bin_x, -bound, bound, color=GREY, alpha=0.18, lw=0, gid="band")
    marks.draw_reference_line(axes)
    marks.draw_averages(axes, bin_x, bins.average_values(measures["observed"] - fitted, weights), marks.BLUE)
    x_axis.apply_to(axes.xaxis)
    build_numeric_axis("Observed less fitted share").apply_to(axes.yaxis)
    return "Hollow points are averages of neighbouring rows. About 95% should lie in the shaded band."


def _draw_calibration(axes: Axes, measures: RowMeasures, fitted: Floats) -> None:
    bins = assign_bins(fitted)
    expected, observed = (bins.average_values(values, measures["weight"]) for values in (fitted, measures["observed"]))
    marks.draw_averages(axes, expected, observed, marks.BLUE)
    axes.axline((expected[0], expected[0]), slope=1, color=GREY, lw=0.8, ls=":", gid="guide")
    build_numeric_axis("Observed share").apply_to(axes.yaxis)


def _draw_outcome_histograms(axes: Axes, measures: RowMeasures, fitted: Floats, name: str) -> None:
    """Draw a histogram of `fitted` for each outcome. Less overlap means better discrimination."""
    edges, handles = _HISTOGRAM_EDGES * min(1.05 * fitted.max(), 1), []
    for outcome in (0, 1):
        counts = np.histogram(fitted, edges, weights=measures["weight"] * (measures["observed"] == outcome))[0]
        style = marks.get_series_style(outcome)
        fractions = counts / (counts.sum() or 1)
        handles.append(axes.stairs(fractions, edges, color=style.colour, ls=style.dashes, lw=1.6, gid="outcome"))
    marks.draw_legend(axes, handles, ["other rows", name])
    build_numeric_axis("Share of the outcome's rows").apply_to(axes.yaxis)
