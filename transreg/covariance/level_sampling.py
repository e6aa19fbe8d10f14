"""The part that absorbed factors take in the default clustered covariance.

Levels that are nested in the clusters are sampled with them, so their effects count as residuals of the average level.
Levels that reach across clusters are parameters, and add to each cluster's leverage.
"""

from dataclasses import replace

import numpy as np

from transreg.columns import Floats, Mask
from transreg.models.r_factor_model import RFactorModel
from transreg.models.scores import ScoreEvaluator

_MAX_LEVEL_COLUMNS = 400
_MAX_LEVEL_BASIS_VALUES = 2**24
_MAX_LEVEL_OPERATIONS = 2e10
_MIN_SQUARED_NORM = 1e-8  # a unit column with less than this left after a projection is linearly dependent


def compute_sampled_effects(model: RFactorModel, nested: Mask) -> Floats | None:
    """Return the effects of the `nested` factors less their fit by the level contrasts, as an array by level.

    The level contrasts then have scores that sum to zero over the rows, as those of the coefficients do.
    """
    absorbed, contrasts, spans = model.r_factor.absorbed, model.level_contrasts, model.design.level_slices
    assert absorbed is not None and contrasts is not None and model.basis.means is not None
    if not nested.any():
        return None
    working = model.solution.working
    all_effects, effects = absorbed.means[-1] - working @ model.basis.means[: len(working)], np.zeros(spans[-1].stop)
    for factor in np.flatnonzero(nested):
        effects[spans[factor]] = all_effects[spans[factor]]
    regressors = contrasts.values.copy()
    regressors[0] = 0
    regressors[0, spans[0]] = 1  # a GLM's average contrast is not constant
    coefficients = np.linalg.lstsq(contrasts.gradients @ regressors.T, contrasts.gradients @ effects)[0]
    return np.asarray(effects - coefficients @ regressors)


def compute_crossing_factor(model: RFactorModel, nested: Mask) -> float:
    """Return the average factor by which the levels that are not `nested` shrink the variance of the scores."""
    assert model.r_factor.absorbed is not None
    counts = np.array([np.count_nonzero(model.r_factor.absorbed.weights[span]) for span in model.design.level_slices])
    crossing_count = min(model.r_factor.absorbed_rank - counts[nested].max(initial=1), (counts[~nested] - 1).sum())
    return float(1 + crossing_count / model.statistics.residual_df)


def add_crossing_columns(model: RFactorModel, evaluator: ScoreEvaluator, nested: Mask) -> ScoreEvaluator | None:
    """Return `evaluator` with orthonormal columns for the levels that are not `nested`, or None if too costly."""
    if nested.all():
        return evaluator
    contrasts, spans = model.level_contrasts, model.design.level_slices
    assert contrasts is not None
    sizes = np.array([span.stop - span.start for span in spans])
    includes_largest = not nested[sizes.argmax()]
    column_count = int(sizes.sum() - (0 if includes_largest else sizes.max()))
    if (
        column_count > _MAX_LEVEL_COLUMNS
        or column_count * sizes.sum() > _MAX_LEVEL_BASIS_VALUES
        or column_count**2 * model.counts.fitted > _MAX_LEVEL_OPERATIONS
    ):
        return None
    system = model.build_level_projection()

    def multiply_by_gram(columns: Floats) -> Floats:
        products = [system.join_factors(0.0, system.dummies.multiply(system.split_factors(row))) for row in columns]
        return np.reshape(products, columns.shape)

    columns = system.join_factors(0.0, system.dummies.build_orthonormal_basis(includes_largest))
    if includes_largest and nested.any():
        span = spans[int((sizes * nested).argmax())]
        totals = system.join_factors(0.0, system.dummies.totals)[span]
        columns[:, span] -= multiply_by_gram(columns)[:, span] / np.where(totals > 0, totals, np.inf)
    columns -= (columns @ contrasts.gradients.T) @ contrasts.values
    squared_norms, axes = np.linalg.eigh(columns @ multiply_by_gram(columns).T)
    is_independent = squared_norms > _MIN_SQUARED_NORM
    columns = (axes[:, is_independent] / np.sqrt(squared_norms[is_independent])).T @ columns
    levels = np.pad(np.vstack([contrasts.values, columns]), ((model.solution.rank, 0), (0, 0)))
    root = np.pad(model.solution.working_root, ((0, 0), (0, len(columns))))
    return replace(evaluator, orthonormal=model.build_score_product(root, levels))
