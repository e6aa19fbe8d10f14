"""Curves of a model whose fixed effects also absorb a predictor, such as a person's schooling or a firm's sector.

Differences along a curve are then estimable, but its level is estimable only as an average over that predictor.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from transreg.columns import Floats
from transreg.models.capabilities import Capability
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel
from transreg.reference_grid.grid import GridColumns, ReferenceGrid
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import summarise_predictors


@dataclass(frozen=True, eq=False, kw_only=True)
class AnchoredGrid(ReferenceGrid):
    """Evaluates f(x) - f(`origin`) + level, where level is the mean of f at `anchors` weighted by `anchor_weights`."""

    origin: Mapping[str, CellValue]
    anchors: Mapping[str, Sequence[CellValue]]
    anchor_weights: Floats

    def evaluate_at(self, points: GridColumns) -> Estimate:
        level = self._evaluate_terms(self.anchors, self.anchors).combine_linearly(self.anchor_weights[None])
        level = replace(level, aliasing=np.zeros_like(level.aliasing))
        return self.predictor.apply_nonlinear_part(
            self._evaluate_terms(points, points) - self._evaluate_terms(self.origin, self.origin) + level
        )


def anchor_grid(model: FittedModel, grid: ReferenceGrid) -> ReferenceGrid:
    """Return `grid` if its level is estimable, and otherwise an `AnchoredGrid`.

    Each anchor varies one predictor, and the weights are solved by least squares to make their average estimable.
    """
    if (
        model.has_capability(Capability.LEVEL_COVARIANCE)
        or not grid.fixed_values
        or not grid.evaluate_at(grid.fixed_values).is_undetermined.any()
    ):
        return grid
    perturbations = [
        {name: value}
        for name, summary in summarise_predictors(model).items()
        for value in summary.values or summary.quartiles
    ]
    anchors = {
        name: [perturbation.get(name, value) for perturbation in ({}, *perturbations)]
        for name, value in grid.fixed_values.items()
    }
    aliasing = replace(grid, predictor=model.build_linear_predictor(None, False)).evaluate_at(anchors).aliasing
    steps = np.nan_to_num(aliasing[:, 1:] - aliasing[:, :1])
    steps[np.abs(steps) <= 1] = 0  # rounding error
    row_scales = np.abs(steps).max(axis=1, initial=1)
    coefficients = np.linalg.lstsq(steps / row_scales[:, None], -aliasing[:, 0] / row_scales, rcond=1e-9)[0]
    used = np.flatnonzero(steps.any(axis=0))
    anchors = {name: [values[k] for k in (0, *(used + 1))] for name, values in anchors.items()}
    anchor_weights = np.append(1 - coefficients[used].sum(), coefficients[used])
    return AnchoredGrid(
        grid.design,
        grid.predictor,
        grid.fixed_values,
        origin=grid.fixed_values,
        anchors=anchors,
        anchor_weights=anchor_weights,
    )


def build_group_grid(grid: ReferenceGrid, group: Mapping[str, CellValue]) -> ReferenceGrid:
    """Return `grid` fixed at `group`. If that level is absorbed, the curve is anchored to intersect the others."""
    result = grid.with_fixed_values(group)
    return (
        replace(result, origin=result.fixed_values)
        if isinstance(result, AnchoredGrid) and result.evaluate_at(result.fixed_values).is_undetermined.any()
        else result
    )
