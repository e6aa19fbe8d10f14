"""The caterpillar plot of predicted random effects."""

import math

import numpy as np
from matplotlib.figure import Figure

from transreg.linalg.distributions import compute_t_critical_value
from transreg.models.random_effects import RandomEffects
from transreg.plots.figure import Panels, Presentation
from transreg.plots.intervals import MAX_SPARSE_POSITIONS, IntervalSeries, compute_figure_height, draw_intervals
from transreg.printing import format_number
from transreg.reference_grid.curves import CurveBand

_MAX_DRAWN_LEVELS = 400


def draw_random_effects(effects: RandomEffects, level: float, presentation: Presentation) -> Figure:
    """Return a panel for each effect of each factor, with the levels in the order of the factor's first effect."""
    row_count = max((len(frame) for frame in effects.values() if len(frame) <= MAX_SPARSE_POSITIONS), default=0)
    panels = Panels(sum(frame.shape[1] for frame in effects.values()), presentation, compute_figure_height(row_count))
    remaining_axes, multiplier = iter(panels.axes), compute_t_critical_value(level, math.inf)
    for group, frame in effects.items():
        ranks = np.linspace(0, len(frame) - 1, min(len(frame), _MAX_DRAWN_LEVELS)).round().astype(np.intp)
        rows = np.argsort(frame.iloc[:, 0].to_numpy(), kind="stable")[ranks[::-1]]
        labels = [":".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in frame.index[rows]]
        labels = labels if len(rows) <= MAX_SPARSE_POSITIONS else [""] * len(rows)
        for position, name in enumerate(frame.columns):
            axes = next(remaining_axes)
            values = frame.iloc[rows, position].to_numpy()
            margins = multiplier * effects.std_errors[group].iloc[rows, position].to_numpy()
            band = CurveBand(values, values - margins, values + margins)
            series = IntervalSeries("", np.arange(len(rows), dtype=float), band)
            draw_intervals(axes, [series], labels, presentation.labels.get(name, name))
            axes.set_ylabel(presentation.labels.get(group, group))
    is_thinned = any(len(frame) > _MAX_DRAWN_LEVELS for frame in effects.values())
    notes = (
        "Each point is a level's predicted difference from the fixed effect.",
        f"Lines are {format_number(100 * level)}% intervals, given the estimated parameters.",
        f"At most {_MAX_DRAWN_LEVELS} levels of a factor are drawn, evenly spaced in rank." if is_thinned else "",
    )
    return panels.finalize_figure("Random effects", notes)
