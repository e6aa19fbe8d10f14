"""The few linear combinations of the absorbed effects whose covariance a model tracks.

The covariance matrix of millions of levels cannot be stored. But one combination g'a is, up to scale, the coefficient
of the column u = D (D'WD)^- g, which is orthogonal to the model's other columns. Each requested combination is thus one
more column of Q, and every covariance estimator handles it unchanged. The average level is always tracked this way.
"""

from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.linalg.group_sums import GroupSums, merge_sums, sum_by_group
from transreg.linalg.r_factor import AbsorbedProjection
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
lazy from transreg.solvers.fixed_effects.absorb import DummySystem

_MIN_VARIANCE_FRACTION = 1e-14  # a combination with less new variance than this is linearly dependent


class LevelContrasts(NamedTuple):
    """Orthonormal columns u, as `values` by level, and their `gradients` D'Wu. Both have shape (contrasts, levels).

    `marker` is a random array by level that is orthogonal to them. It is appended to every Jacobian, where it cancels
    only if the estimate depends on the levels through these contrasts alone.
    """

    values: Floats
    gradients: Floats
    marker: Floats


def build_average_contrast(design: Design, absorbed: AbsorbedProjection) -> LevelContrasts:
    """Return the contrast for the average absorbed effect."""
    values = np.zeros((1, len(absorbed.weights)))
    scale = (absorbed.weights[0] or np.inf) ** -0.5  # separation can leave zero total weight
    values[0, : design.level_slices[0].stop] = scale
    gradients = np.append(0, absorbed.weights[1:] * scale)[None]
    if absorbed.average is not None:
        values, gradients = absorbed.average[:, None]
    marker = np.append(0, np.random.default_rng(0).normal(0, scale, values.shape[1] - 1))
    return _orthogonalise_marker(values, gradients, marker)


def reweight_average_level(
    absorbed: AbsorbedProjection, projection: DummySystem, rows: FittingData
) -> AbsorbedProjection:
    """Return `absorbed` with its average level taken under the prior weights, from one pass.

    A GLM's working weights would let the groups with the largest means dominate that average.
    """
    sizes = [level_slice.stop - level_slice.start for level_slice in rows.design.level_slices]

    def sum_prior_weights(frame: ModelFrame) -> list[GroupSums]:
        return [sum_by_group(codes, [frame.weights], size) for codes, size in zip(frame.groups, sizes, strict=True)]

    sums = [
        group_sums.sums[0]
        for group_sums in rows.reduce(sum_prior_weights, lambda a, b: list(map(merge_sums, a, b, strict=True)))
    ]
    fractions = np.concatenate([[0], *sums]) / sums[0].sum()
    (values,) = projection.solve_effects(projection.split_factors(fractions[None]))
    values[0] = variance = values @ fractions
    means = np.column_stack([absorbed.means @ fractions, absorbed.means[:, 1:]])
    return absorbed._replace(means=means, average=np.array([values, fractions]) / np.sqrt(variance))


def extend_contrasts(contrasts: LevelContrasts, projection: DummySystem, gradients: Floats) -> LevelContrasts:
    """Return `contrasts` extended to span the combinations `gradients` @ effects."""
    values = projection.solve_effects(projection.split_factors(gradients))
    norms = np.sqrt(np.abs(np.einsum("ij,ij->i", values, gradients)))
    scale, overlaps = 1 / np.where(norms > 0, norms, np.inf)[:, None], gradients @ contrasts.values.T
    values, gradients = (
        (values - overlaps @ contrasts.values) * scale,
        (gradients - overlaps @ contrasts.gradients) * scale,
    )
    variances, axes = np.linalg.eigh(values @ gradients.T)
    whitening = (axes[:, variances > _MIN_VARIANCE_FRACTION] / np.sqrt(variances[variances > _MIN_VARIANCE_FRACTION])).T
    stacked = np.vstack([contrasts.values, whitening @ values]), np.vstack([contrasts.gradients, whitening @ gradients])
    return _orthogonalise_marker(*stacked, contrasts.marker)


def _orthogonalise_marker(values: Floats, gradients: Floats, marker: Floats) -> LevelContrasts:
    marker = marker - (gradients @ marker) @ values
    marker[0] = 0
    return LevelContrasts(values, gradients, marker)
