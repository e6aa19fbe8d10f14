"""Plots of a transform: the profile likelihood of a power, and the basis functions of a predictor."""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from scipy import special

from transreg.choose.boxcox import PowerEstimate
from transreg.columns import Floats
from transreg.errors import DataError, TransregError
from transreg.matrix.design import Variable
from transreg.matrix.model_frame import WARNING_SUFFIX, build_model_frame
from transreg.models.model import FittedModel
from transreg.plots import marks
from transreg.plots.axis import build_numeric_axis, build_predictor_axis
from transreg.plots.figure import GREY, Panels, Presentation, truncate_text
from transreg.plots.sampling import sample_points
from transreg.printing import format_number
from transreg.reference_grid.curves import choose_curve_points
from transreg.reference_grid.grid import (
    as_block,
    build_reference_grid,
    get_grid_design,
    resolve_fixed_values,
    uses_column,
)
from transreg.reference_grid.value_formatting import format_assignments
from transreg.transforms.expression import list_knots
from transreg.transforms.powers import POWER_FAMILY_NAMES

_MAX_LEGEND_ENTRIES = 12
_MAX_BASIS_FUNCTIONS = 60


def draw_profile(result: PowerEstimate, presentation: Presentation) -> Figure:
    """Return a figure of the profile log-likelihood, with the estimate, its interval and the rounded power."""
    (axes,) = (panels := Panels(1, presentation)).axes
    power, log_lik = result.profile.to_numpy().T
    axes.plot(power, log_lik, color=marks.BLUE, lw=1.8, gid="profile")
    marks.draw_reference_line(axes, result.log_lik - float(special.chdtri(1, 1 - result.level)) / 2)
    low, high = np.clip(result.conf_int, power.min(), power.max())
    span = axes.axvspan(low, high, color=marks.BLUE, alpha=0.12, lw=0, gid="band")
    (peak,) = axes.plot([result.estimate], [result.log_lik], "o", color=marks.BLUE, gid="estimate")
    rounded_line = axes.axvline(result.rounded, color=marks.VERMILION, ls="--", lw=1.4, gid="rounded")
    digits = int(np.clip(2 - np.floor(np.log10(high - low or 1)), 2, 12))
    estimate, *bounds = (f"{value:.{digits}f}" for value in (result.estimate, *result.conf_int))
    labels = (
        f"estimate {estimate}",
        f"{format_number(100 * result.level)}% interval, {bounds[0]} to {bounds[1]}",
        f"simplest power inside it, {result.rounded:.{max(digits, 3)}g}",
    )
    marks.draw_legend(axes, (peak, span, rounded_line), labels)
    build_numeric_axis(
        f"{POWER_FAMILY_NAMES[result.family]} power of {presentation.get_label(result.response)}"
    ).apply_to(axes.xaxis)
    build_numeric_axis("Log-likelihood").apply_to(axes.yaxis)
    axes.ticklabel_format(useOffset=False)
    return panels.finalize_figure(f"How well each power of {presentation.get_label(result.response)} fits", ())


def draw_basis(model: FittedModel, name: str, presentation: Presentation) -> Figure:
    """Return a figure of the columns of each expression that uses predictor `name`, before any interaction."""
    design = model.design
    variables = {index: variable for index, variable in enumerate(design.variables) if uses_column(variable, name)}
    if not variables:
        raise TransregError(f"{name} is only in an offset, so it has no basis functions.")
    column = sample_points(model, lambda _: {}, [name]).rows.data[name]
    axis, fixed_values = build_predictor_axis([model], name, column, presentation), resolve_fixed_values(model, None)
    predictor_design = replace(get_grid_design(model), variables=tuple(variables.values()), offsets=())
    grid = axis.groups or choose_curve_points(build_reference_grid(model, None), name, column)
    others = [other for other in predictor_design.inputs if other != name]
    try:
        with np.errstate(all="ignore"):
            frame = build_model_frame(
                predictor_design, as_block(predictor_design, {**fixed_values, name: grid}), WARNING_SUFFIX
            )
    except DataError:
        raise TransregError(
            f"the columns of {name} cannot be drawn, since not all its values occur with "
            f"{format_assignments(design, others, fixed_values)}. model_matrix(m) has them for the fitted rows."
        ) from None
    functions: list[tuple[str, Floats]] = []
    for (index, variable), values in zip(variables.items(), frame.values, strict=True):
        labels, columns = _expand_columns(model, index, variable, values)
        functions += zip(labels, frame.to_block_result(columns, padded=True).values, strict=True)
    (axes,) = (panels := Panels(1, presentation)).axes
    x, handles = axis.to_coordinates(grid), []
    is_step_function = not axis.groups and all(variable.is_factor for variable in variables.values())
    for function_index, (label, y) in enumerate(functions[:_MAX_BASIS_FUNCTIONS]):
        style = marks.get_series_style(function_index)
        handles += axes.plot(x, y, color=style.colour, ls=style.dashes, label=label, gid="basis")
        handles[-1].set(
            marker=style.marker if axis.groups else "", ms=4, drawstyle="steps-mid" if is_step_function else "default"
        )
    knot_values = sorted({knot for variable in variables.values() for knot in list_knots(variable.expr, name)})
    for knot in axis.to_coordinates(knot_values) if not axis.groups else ():
        axes.axvline(knot, color=GREY, lw=0.8, ls=":", zorder=1, gid="knot")
    if len(functions) <= _MAX_LEGEND_ENTRIES:
        marks.draw_legend(axes, handles, [presentation.get_label(label) for label, _ in functions])
    axis.apply_to(axes.xaxis)
    build_numeric_axis("Value of the column").apply_to(axes.yaxis)
    notes = (
        "Dotted upright lines are knots." if knot_values else "",
        f"Where not shown, {format_assignments(design, others, fixed_values)}." if others else "",
        f"These are the first {_MAX_BASIS_FUNCTIONS} of {len(functions):,} columns."
        if len(functions) > _MAX_BASIS_FUNCTIONS
        else "",
    )
    return panels.finalize_figure(f"Basis functions of {truncate_text(axis.title, 40)}", notes)


def _expand_columns(model: FittedModel, index: int, variable: Variable, values: Floats) -> tuple[list[str], Floats]:
    """Return the names and values of the columns of `variable`. A factor is coded as in the first term that has it."""
    codings = (
        block.codings[block.variables.index(index)] for block in model.design.term_blocks if index in block.variables
    )
    first = next(codings, None)
    coding, suffixes = variable.build_coding(full=first is not None and len(first) == len(variable.levels))
    columns = np.atleast_2d(values) if coding is None else coding[:, values.astype(np.intp)]
    return [variable.column_prefix + suffix for suffix in suffixes], columns
