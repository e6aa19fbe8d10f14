"""Standard errors of averages that depend on absorbed levels, as most do on a nonlinear scale.

The gradient of an average sum_i c_i eta_i with respect to the levels is g = D'c. One pass computes each g, and the
covariance is estimated again with those linear combinations as additional parameters.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats
from transreg.linalg.group_sums import GroupSums, merge_sums, sum_by_group
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import add_level_effects
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import as_r_factor_model
from transreg.solvers.fixed_effects.level_contrasts import extend_contrasts

_MAX_AVERAGES = 2_500  # each adds a row and a column to the covariance
_MAX_GRADIENT_VALUES = 2**25  # averages times levels: 256 MiB of floats


class CovarianceFactory(NamedTuple):
    """The `model` whose parameters a Jacobian refers to, and the function that selects its covariance."""

    model: FittedModel
    resolve_covariance: Callable[[FittedModel], Covariance]


class Summands(NamedTuple):
    """A chunk of `rows` of `frame`: each row's `estimate`, the index of its average, and its weight there."""

    frame: ModelFrame
    rows: slice
    estimate: Estimate
    average_indices: Codes
    weights: Floats


def is_level_covariance_feasible(model: FittedModel, average_count: int) -> bool:
    """Return whether standard errors for `average_count` averages fit within the size limits."""
    spans = model.design.level_slices
    return not spans or (average_count <= _MAX_AVERAGES and average_count * spans[-1].stop <= _MAX_GRADIENT_VALUES)


def extend_covariance_to_levels(
    averages: Estimate,
    factory: CovarianceFactory,
    rows: FittingData,
    iter_summands: Callable[[ModelFrame], Iterable[Summands]],
) -> Estimate:
    """Return `averages` with a Jacobian and covariance that include the absorbed levels on which they depend."""
    model, average_count, marker_row = factory.model, len(averages), averages.covariance.size
    if averages.covariance.can_cover(averages.jacobian) or not is_level_covariance_feasible(model, average_count):
        return averages
    model = as_r_factor_model(model)
    assert model.level_contrasts is not None
    base_directions, spans = model.level_contrasts, model.design.level_slices
    marker, level_count = base_directions.marker[None], spans[-1].stop

    def sum_gradients(chunk: Summands) -> GroupSums:
        marker_values = np.zeros((1, len(chunk.average_indices)))
        add_level_effects(marker_values, marker, spans, chunk.frame, chunk.rows)
        # The marker's row of the Jacobian is the marker times the derivative with respect to the row's levels.
        c = np.nan_to_num(chunk.weights * chunk.estimate.jacobian[marker_row] / marker_values[0], posinf=0, neginf=0)
        indices_by_factor = (
            chunk.average_indices * level_count + span.start + codes[chunk.rows]
            for span, codes in zip(spans, chunk.frame.groups, strict=True)
        )
        return reduce(
            merge_sums, (sum_by_group(indices, [c], average_count * level_count) for indices in indices_by_factor)
        )

    gradients = rows.reduce(lambda frame: reduce(merge_sums, map(sum_gradients, iter_summands(frame))), merge_sums).sums
    gradients = gradients.reshape(average_count, level_count)
    directions = extend_contrasts(base_directions, model.build_level_projection(), gradients)
    added_rows = np.vstack([directions.values[len(base_directions.values) :], directions.marker]) @ gradients.T
    jacobian = np.vstack([averages.jacobian[:marker_row], added_rows, averages.jacobian[marker_row + 1 :]])
    return replace(
        averages,
        jacobian=jacobian,
        covariance=factory.resolve_covariance(replace(model, extra_level_contrasts=directions)),
    )
