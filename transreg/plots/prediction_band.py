"""The prediction band of a fitted curve, which is calibrated wherever the normal one is unreliable."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from transreg.columns import Floats
from transreg.diagnostics.assessment import has_unreliable_normal_interval
from transreg.matrix.model_frame import ModelFrame
from transreg.models.covariance import NO_COVARIANCE, Covariance
from transreg.models.estimate import Estimate
from transreg.models.linear_predictor import RowEstimator
from transreg.models.model import FittedModel
from transreg.prediction.intervals import PredictionInterval, build_prediction_interval, is_calibrated_by_default
from transreg.reference_grid.grid import GridColumns, ReferenceGrid


@dataclass(frozen=True, eq=False)
class _BoundEstimator(RowEstimator):
    """Row `index` of `interval.compute_bounds`, as an estimate with no error, so that a grid can evaluate it."""

    interval: PredictionInterval
    index: int

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        no_rows = np.empty((0, frame.size))
        bound = self.interval.compute_bounds(frame)[self.index]
        yield slice(0, frame.size), Estimate(bound, no_rows, no_rows, NO_COVARIANCE)


def uses_calibrated_band(model: FittedModel, covariance: Covariance) -> bool:
    return is_calibrated_by_default(model, covariance) or has_unreliable_normal_interval(model)


def compute_prediction_band(
    model: FittedModel, covariance: Covariance, grid: ReferenceGrid, points: GridColumns, level: float
) -> list[Floats]:
    """Return the lower and upper bounds in the response's units at `points`, with the other predictors as in `grid`."""
    method = "calibrated" if uses_calibrated_band(model, covariance) else "normal"
    interval = build_prediction_interval(model, covariance, level, method, original_scale=True, needs_std_error=True)
    low, high = (
        ReferenceGrid(grid.design, _BoundEstimator(interval, index), grid.fixed_values).evaluate_at(points).value
        for index in (1, 2)
    )
    return model.response_scale.invert_interval(low, high) if interval.response.has_additive_errors else [low, high]
