"""Adjustments to clustered covariances for absorbed fixed effects.

A factor is nested in the clusters if each of its levels lies in one cluster. It then uses no degrees of freedom, and
deleting a cluster leaves its other levels unchanged. A factor that is not nested contributes to the cluster leverages.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from transreg.columns import Codes, Floats, Mask
from transreg.covariance.clusters import Clustering, ClusterKeys, cross_keys
from transreg.covariance.wald import to_q_coordinates
from transreg.errors import TransregError
from transreg.formula import format_label
from transreg.formula.ast import Name
from transreg.linalg.group_sums import GroupSums, merge_sums, sum_by_group
from transreg.linalg.r_factor import compute_column_norms, solve_r_factor
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, raise_row_errors
from transreg.matrix.product import add_level_effects
from transreg.models.covariance import Meat
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel, as_r_factor_model
from transreg.models.row_results import learn_from_rows
from transreg.models.scores import ScoreEvaluator
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.solvers.least_squares import WorkingResponse, factorize_design
from transreg.sources.source import RowErrors, merge_row_errors
from transreg.transforms.expression import ColumnReference

# Memory and time limits for representing absorbed levels as explicit columns of Q.
_MAX_LEVEL_COLUMNS = 400
_MAX_LEVEL_BASIS_VALUES = 2**25
_MAX_LEVEL_OPERATIONS = 2e11
# The refitting jackknife always runs up to this many clusters, and beyond it while the rows read stay in budget.
_ALWAYS_REFITTED_CLUSTERS = 50
_MAX_REFITTED_ROWS = 2e8
_REFIT_OVERHEAD_ROWS = 10**5  # the fixed cost of one refit, as an equivalent number of rows

_LevelClusterPairs = (
    list[tuple[Codes, ClusterKeys]] | None
)  # (level, cluster) pairs, or None if a level spans two clusters


def get_positive_weight_mask(frame: ModelFrame) -> Mask:
    return np.ones(frame.size, bool) if frame.weights is None else frame.weights > 0


def find_nested_factors(model: FittedModel, clustering: Clustering, rows: FittingData) -> Mask:
    """Return a (dimensions, factors) mask of the absorbed factors that are nested in each clustering dimension.

    This takes one pass, unless the variable labels or the first rows decide every entry.
    """

    def learn_is_nested(dimension: int, factor: int) -> PassGenerator[bool]:
        factor_labels, cluster_labels = _get_factor_labels(model, factor), _get_cluster_labels(clustering, (dimension,))
        if cluster_labels <= factor_labels:
            return True
        statistic = _NestingCheck(clustering, dimension, factor, len(model.design.absorbed[factor].grouping))
        if rows.source.summarise_first_block(rows.build_block_function(statistic.summarise)) is None:
            return False
        return statistic.deduplicate_pairs((yield from measure(statistic, get_frame))) is not None

    shape = len(clustering.dimensions), len(model.design.absorbed)
    return np.reshape(
        learn_from_rows(rows, run_concurrently(learn_is_nested(*pair) for pair in np.ndindex(shape))), shape
    ).astype(bool)


def compute_clustered_residual_df(model: RFactorModel, nested: Mask) -> float:
    """Return the residual df as in fixest: less one constant, and levels - 1 for each factor nested in no dimension."""
    assert model.r_factor.absorbed is not None
    levels = np.array([np.count_nonzero(model.r_factor.absorbed.weights[span]) for span in model.design.level_slices])
    df = model.counts.positive - model.solution.rank - 1 - int((levels - 1)[~nested.any(axis=0)].sum())
    return df if df > 0 else model.statistics.residual_df


def find_matching_factor(model: FittedModel, clustering: Clustering, dimensions: tuple[int, ...]) -> int | None:
    """Return the index of the absorbed factor whose levels are the clusters of `dimensions`, or None."""
    factors = range(len(model.design.absorbed))
    return next(
        (
            factor
            for factor in factors
            if _get_factor_labels(model, factor) == _get_cluster_labels(clustering, dimensions)
        ),
        None,
    )


def learn_meat_by_level(model: RFactorModel, evaluator: ScoreEvaluator, factor: int) -> PassGenerator[Meat]:
    """Return the meat for clusters that are the levels of absorbed `factor`, whose codes make sorting unnecessary."""
    assert model.r_factor.absorbed is not None
    weights = model.r_factor.absorbed.weights[model.design.level_slices[factor]]
    scores = (yield from measure(_LevelScores(evaluator, factor, len(weights)), get_frame)).sums
    matrix = scores @ scores.T
    return Meat(matrix, matrix.diagonal(), np.zeros((len(matrix), 0)), (int(np.count_nonzero(weights)),))


def add_level_columns(model: FittedModel, evaluator: ScoreEvaluator, nested: Mask) -> ScoreEvaluator | None:
    """Return `evaluator` with columns of Q for the levels that span clusters, or None if there are too many."""
    if nested.all():
        return evaluator
    model = as_r_factor_model(model)
    assert model.level_contrasts is not None
    sizes = [len(factor.grouping) for factor in model.design.absorbed]
    includes_largest = not nested[largest := int(np.argmax(sizes))]
    column_count = sum(sizes) - (0 if includes_largest else sizes[largest])
    if (
        column_count > _MAX_LEVEL_COLUMNS
        or column_count * sum(sizes) > _MAX_LEVEL_BASIS_VALUES
        or column_count**2 * model.counts.fitted > _MAX_LEVEL_OPERATIONS
    ):
        return None
    projection = model.build_level_projection()
    level_columns = projection.join_factors(0.0, projection.dummies.build_orthonormal_basis(includes_largest))
    levels = np.pad(np.vstack([model.level_contrasts.values, level_columns]), ((model.solution.rank, 0), (0, 0)))
    product = model.build_score_product(np.pad(model.solution.working_root, ((0, 0), (0, len(level_columns)))), levels)
    # The columns are linearly dependent, so row leverages are meaningless. The tolerance disables their use.
    return replace(evaluator, orthonormal=product, tolerance=-np.inf)


def compute_jackknife_meat(
    model: RFactorModel, clustering: Clustering, dimensions: tuple[int, ...], rows: FittingData, kind: str
) -> Meat:
    """Return the HC3 meat from a refit without each cluster, whose score is the change in the fit."""

    def collect_keys(frame: ModelFrame) -> tuple[ClusterKeys, RowErrors]:
        keys_by_dimension, row_errors = clustering.compute_keys(frame, has_weight := get_positive_weight_mask(frame))
        return np.unique(cross_keys(keys_by_dimension[dimension] for dimension in dimensions)[has_weight]), row_errors

    keys, row_errors = rows.reduce(collect_keys, lambda a, b: (np.union1d(a[0], b[0]), merge_row_errors(a[1], b[1])))
    raise_row_errors(row_errors)
    max_clusters = max(_ALWAYS_REFITTED_CLUSTERS, _MAX_REFITTED_ROWS / (model.counts.fitted + _REFIT_OVERHEAD_ROWS))
    if kind != "HC3" or len(keys) > max_clusters:
        raise TransregError(
            f"{kind} would cost too much with {len(keys):,} clusters and so many absorbed levels that reach across "
            "them. Omit vcov= to use the default, which works at any size."
        )
    scores, unidentified = zip(
        *map(partial(_refit_without_cluster, model, clustering, dimensions, rows), keys), strict=True
    )
    matrix = np.transpose(scores) @ np.array(scores)
    return Meat(matrix, matrix.diagonal(), np.hstack(unidentified), (len(keys),))


def get_frame(frame: ModelFrame) -> ModelFrame:
    """Return `frame` unchanged, for statistics that summarise a whole model frame."""
    return frame


def _refit_without_cluster(
    model: RFactorModel, clustering: Clustering, dimensions: tuple[int, ...], rows: FittingData, key: np.uint64
) -> tuple[Floats, Floats]:
    """Return the jackknife score of cluster `key`, and the directions that only that cluster identifies."""
    assert model.level_contrasts is not None and model.basis.means is not None
    working, spans, directions = (
        model.build_working_evaluator(),
        model.design.level_slices,
        model.level_contrasts.values,
    )

    def exclude_cluster(frame: ModelFrame) -> WorkingResponse:
        (residuals, weights), keys_by_dimension = (
            working(frame),
            clustering.compute_keys(frame, get_positive_weight_mask(frame))[0],
        )
        in_cluster = cross_keys(keys_by_dimension[dimension] for dimension in dimensions) == key
        weights = np.ones(frame.size) if weights is None else weights
        add_level_effects(columns := np.zeros((len(directions), frame.size)), directions, spans, frame, slice(None))
        return WorkingResponse(residuals, weights * ~in_cluster, columns @ (residuals * weights * in_cluster))

    triangle, _, hc0_averages = factorize_design(rows, model.basis, exclude_cluster)
    assert triangle.absorbed is not None
    refit, r, means = solve_r_factor(triangle), model.r_factor.r[:, :-1], triangle.absorbed.means
    # If deleting the cluster removes levels, the level averages have no jackknife estimate and keep the HC0 score.
    levels = means[-1] + refit.working @ (model.basis.means - means)[:-1]
    averages = (
        hc0_averages
        if triangle.absorbed_rank < model.r_factor.absorbed_rank
        else -model.level_contrasts.gradients @ levels
    )
    unidentified = to_q_coordinates(model, r @ refit.null[:, model.solution.is_estimable[~refit.is_estimable]])
    unidentified = np.pad(unidentified / compute_column_norms(unidentified), ((0, len(directions)), (0, 0)))
    return np.append(-to_q_coordinates(model, r @ refit.working), averages), unidentified


def _get_factor_labels(model: FittedModel, factor: int) -> set[str]:
    return {variable.label for variable in model.design.absorbed[factor].variables}


def _get_cluster_labels(clustering: Clustering, dimensions: tuple[int, ...]) -> set[str]:
    """Return the variable labels of `dimensions`. A label array has an arbitrary name, so its column name is used."""
    variables = (variable for dimension in dimensions for variable in clustering.dimensions[dimension])
    return {
        format_label(Name(transform.name))
        if isinstance(transform := variable.expr.transform, ColumnReference)
        else variable.label
        for variable in variables
    }


@dataclass(frozen=True, eq=False)
class _LevelScores:
    """A mergeable statistic: the scores summed by the levels of absorbed `factor`."""

    evaluator: ScoreEvaluator
    factor: int
    level_count: int

    def summarise(self, frame: ModelFrame) -> GroupSums:
        codes = frame.groups[self.factor]
        chunks = self.evaluator.iter_scores(frame)
        return reduce(
            merge_sums,
            (sum_by_group(codes[rows], [*(q * influence.residual)], self.level_count) for rows, q, influence in chunks),
        )

    def merge(self, first: GroupSums, second: GroupSums) -> GroupSums:
        return merge_sums(first, second)


@dataclass(frozen=True, eq=False)
class _NestingCheck:
    """A mergeable statistic: whether each level of `factor` lies in a single cluster of `dimension`."""

    clustering: Clustering
    dimension: int
    factor: int
    level_count: int

    def summarise(self, frame: ModelFrame) -> _LevelClusterPairs:
        keys = self.clustering.compute_keys(frame, has_weight := get_positive_weight_mask(frame))[0][self.dimension]
        return self.deduplicate_pairs([(frame.groups[self.factor][has_weight], keys[has_weight])])

    def merge(self, first: _LevelClusterPairs, second: _LevelClusterPairs) -> _LevelClusterPairs:
        if first is None or second is None:
            return None
        pairs = first + second
        return pairs if sum(len(codes) for codes, _ in pairs) < 2 * self.level_count else self.deduplicate_pairs(pairs)

    def deduplicate_pairs(self, pairs: _LevelClusterPairs) -> _LevelClusterPairs:
        """Return one pair per level, or None if a level occurs in two clusters."""
        if pairs is None:
            return None
        codes, keys = map(np.concatenate, zip(*pairs, strict=True))
        indices, last_index = np.arange(len(codes)), np.empty(self.level_count, np.intp)
        last_index[codes] = indices  # a representative row for each level
        representative = last_index.take(codes)
        return (
            [(codes[representative == indices], keys[representative == indices])]
            if (keys.take(representative) == keys).all()
            else None
        )
