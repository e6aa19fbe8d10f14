"""The plot of `validate`: observed against predicted values, or a calibration curve for a binary response."""

import numpy as np
from matplotlib.figure import Figure

from transreg.errors import TransregError
from transreg.plots import marks
from transreg.plots.axis import build_numeric_axis
from transreg.plots.figure import GREY, Panels, Presentation, wrap_text
from transreg.resampling.validate import Validation

_TITLE_WIDTH = 40


def draw_validation(validation: Validation, presentation: Presentation) -> Figure:
    """Draw one panel for each model, on common axes, with the line on which predictions equal observations."""
    if validation.points is None:
        raise TransregError("a pickled result of validate has no rows to plot. Call validate() again.")
    panels, name = Panels(len(validation.points), presentation), presentation.get_label(validation.response_name)
    values = np.hstack(validation.points)
    limits = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
    x_label, y_label = (
        ("Predicted probability", f"Observed share of {name}")
        if validation.is_binary
        else (f"Predicted {name}", f"Observed {name}")
    )
    for axes, formula, points in zip(panels.axes, validation.frame["formula"], validation.points, strict=True):
        axes.plot(limits, limits, color=GREY, lw=0.8, ls=":", gid="guide")
        (marks.draw_averages if validation.is_binary else marks.draw_points)(axes, points[0], points[1], marks.BLUE)
        axes.set_title(wrap_text(formula, _TITLE_WIDTH, 3), fontsize="medium")
        build_numeric_axis(x_label).apply_to(axes.xaxis)
        build_numeric_axis(y_label).apply_to(axes.yaxis)
    row_count, point_count = validation.frame["rows"].iloc[0], validation.points[0].shape[1]
    if validation.is_binary:
        note = f"Each point averages about a tenth of the {row_count:,} held-out rows."
    else:
        note = f"A sample of {point_count:,} of the {row_count:,} held-out rows." if point_count < row_count else ""
    return panels.finalize_figure(validation.heading, [note, "Accurate predictions lie on the dotted line."])
