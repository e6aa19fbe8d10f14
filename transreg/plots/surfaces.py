"""Contours of the fit against the two variables of a smooth such as te(x, z)."""

from collections.abc import Collection, Sequence

import numpy as np
from matplotlib.axes import Axes
from scipy.spatial import KDTree

from transreg.columns import Floats
from transreg.models.model import FittedModel
from transreg.models.scale import ResponseScale
from transreg.plots.axis import DataAxis
from transreg.reference_grid.grid import ReferenceGrid
from transreg.transforms.expression import get_input_columns
from transreg.transforms.smooths import Smooth

_GRID_SIZE = 60
_MAX_DISTANCE = 0.1  # from the nearest row, as a fraction of each axis; the surface beyond is extrapolation
_MAX_POINTS = 1000


def list_surface_predictors(model: FittedModel, names: Collection[str]) -> list[tuple[str, ...]]:
    """Return each pair of `names` that are the two variables of a smooth."""
    pairs = []
    for variable in model.design.variables:
        if isinstance(smooth := variable.expr.transform, Smooth) and smooth.dimension == 2:
            inputs = (name for argument in variable.expr.arguments[:2] for name in get_input_columns(argument))
            pairs.append(tuple(dict.fromkeys(inputs)))
    return [pair for pair in dict.fromkeys(pairs) if len(pair) == 2 and all(name in names for name in pair)]


def draw_surface(
    axes: Axes,
    grid: ReferenceGrid,
    scale: ResponseScale,
    columns: dict[str, Floats],
    data_axes: Sequence[DataAxis],
    title: str,
) -> None:
    """Draw labelled contours of the fit on `scale` over the two `columns` of the rows, where there are rows nearby."""
    rows = np.array(list(columns.values()), float)
    low, span = rows.min(axis=1, keepdims=True), np.ptp(rows, axis=1, keepdims=True)
    unit_grid = np.reshape(np.meshgrid(*[np.linspace(0, 1, _GRID_SIZE)] * 2), (2, -1))
    points = low + span * unit_grid
    fit = scale.apply_inverse(grid.evaluate_at(dict(zip(columns, points.tolist(), strict=True))).estimate)
    is_remote = KDTree(((rows - low) / np.where(span > 0, span, 1)).T).query(unit_grid.T)[0] > _MAX_DISTANCE
    surface = np.ma.masked_invalid(np.where(is_remote, np.nan, fit)).reshape(_GRID_SIZE, -1)
    x, y = (axis.to_coordinates(values).reshape(_GRID_SIZE, -1) for axis, values in zip(data_axes, points, strict=True))
    if surface.count():
        filled = axes.contourf(x, y, surface, levels=8, cmap="viridis", alpha=0.45)
        axes.clabel(axes.contour(filled, colors="black", linewidths=0.5), fontsize="x-small", fmt="%g")
    sampled_rows = rows[:, :: -(-rows.shape[1] // _MAX_POINTS)]
    sample_x, sample_y = map(DataAxis.to_coordinates, data_axes, sampled_rows, strict=True)
    axes.scatter(sample_x, sample_y, s=3, color="black", alpha=0.3, linewidths=0)
    axes.set_title(title, fontsize="small")
    data_axes[0].apply_to(axes.xaxis)
    data_axes[1].apply_to(axes.yaxis)
