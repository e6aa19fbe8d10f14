"""The meat of a sandwich covariance: the cross-product of the scores, summed by row or by cluster.

A score is a row of Q times its weighted residual. In that basis the classical covariance is sigma^2 I, so the
conditioning is that of the residuals alone. The estimators are those of MacKinnon and White (1985), of Bell and
McCaffrey (2002) for clusters, and of Cameron, Gelbach and Miller (2011) for multiway clustering.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from transreg.columns import Floats, Mask
from transreg.covariance.clusters import Clustering, ClusterKeys, KeyedSums, cross_keys, merge_keyed_sums
from transreg.covariance.fixed_effects import (
    add_level_columns,
    compute_clustered_residual_df,
    compute_jackknife_meat,
    find_matching_factor,
    find_nested_factors,
    get_frame,
    get_positive_weight_mask,
    learn_meat_by_level,
)
from transreg.errors import DataError
from transreg.linalg.group_sums import build_group_indicator
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, raise_row_errors
from transreg.models.capabilities import Capability
from transreg.models.covariance import Meat
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import as_r_factor_model
from transreg.models.row_results import learn_from_rows
from transreg.models.scores import ScoreEvaluator
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.sources.source import RowErrors, RowSample, merge_row_errors

# Each residual is divided by 1 - leverage to this power.
LEVERAGE_EXPONENTS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}
MAX_VALUES_PER_PASS = 2**22  # 32 MiB of cluster sums. The remaining clusters take further passes.
_MIN_LEVERAGE = 1e-20  # avoids 0 / 0 in ((1 - h)^-power - 1) / h, whose limit is `power`
_UNIT_LEVERAGE_MARGIN = 16  # an eigenvalue within this many rounding errors of 1 is taken as 1
_MAX_CELL_LEVERAGE = 0.99
_MIN_LOADING = 1e-8  # a smaller component of a unit direction is rounding error


def compute_row_meat(model: FittedModel, kind: str) -> tuple[Meat, RowSample]:
    """Return the meat sum_i s_i s_i' / (1 - h_i)^(2 power) for the estimator `kind`, and the rows with leverage 1."""
    power, width, spanning = (
        LEVERAGE_EXPONENTS[kind],
        model.covariance_size,
        _get_leverage_column_mask(model, model.covariance_size),
    )
    evaluator = model.build_score_evaluator(leverage=bool(power))

    def summarise_frame(frame: ModelFrame) -> tuple[Floats, Floats, RowErrors]:
        if (matrix := _compute_meat_by_cell(evaluator, frame, power)) is not None:
            return matrix, np.zeros((width, 0)), {("", ""): frame.block.sample_rows(np.zeros(0, np.intp))}
        matrix, directions, leverage_one = np.zeros((width, width)), [], np.empty(frame.size, bool)
        for rows, q, influence in evaluator.iter_scores(frame):
            leverage_one[rows] = influence.hat == 1
            directions.append(_select_coefficient_directions(q[:, leverage_one[rows]], spanning))
            q *= influence.residual / np.where(leverage_one[rows], 1, influence.one_minus_hat) ** power
            matrix += np.dot(q, q.T)
        return matrix, np.hstack(directions), {("", ""): frame.block.sample_rows(frame.get_block_indices(leverage_one))}

    matrix, leverage_one, row_samples = model.get_fitting_data().reduce(
        summarise_frame, lambda a, b: (a[0] + b[0], np.hstack([a[1], b[1]]), merge_row_errors(a[2], b[2]))
    )
    if kind == "HC1":
        matrix *= model.counts.positive / model.statistics.residual_df
    return Meat(matrix, matrix.diagonal(), leverage_one), row_samples["", ""]


def _compute_meat_by_cell(evaluator: ScoreEvaluator, frame: ModelFrame, power: float) -> Floats | None:
    """Return the meat of `frame` in O(rows + p^3), or None if it has no `CellProduct` or a leverage is near 1."""
    has_other_leverage = evaluator.level_projection is not None or evaluator.compute_latent_leverages is not None
    if has_other_leverage or (product := evaluator.orthonormal.to_cell_product(frame)) is None:
        return None
    residuals, weights = evaluator.compute_working(frame)
    scale = 1 if weights is None else weights
    leverages = product.compute_squared_norms() * scale
    if not (leverages < _MAX_CELL_LEVERAGE).all():
        return None
    return product.compute_cross_product(np.square(residuals * scale / (1 - leverages) ** power))


def compute_cluster_meat(model: FittedModel, kind: str, clustering: Clustering, rows: FittingData) -> Meat:
    """Return the clustered meat. Dimensions combine by inclusion-exclusion over their intersections."""
    evaluator, power, dimension_count = (
        model.build_score_evaluator(leverage=False),
        LEVERAGE_EXPONENTS[kind],
        len(clustering.dimensions),
    )
    subsets = [
        subset for size in range(1, dimension_count + 1) for subset in combinations(range(dimension_count), size)
    ]
    nested = find_nested_factors(model, clustering, rows)

    def learn_subset_meat(dimensions: tuple[int, ...]) -> PassGenerator[Meat]:
        if not power and (factor := find_matching_factor(model, clustering, dimensions)) is not None:
            return (yield from learn_meat_by_level(as_r_factor_model(model), evaluator, factor))
        extended = (
            add_level_columns(model, evaluator, np.logical_and.reduce(nested[[*dimensions]])) if power else evaluator
        )
        if extended is None:
            model.require_capability(Capability.CONDITIONAL_MEAN, "a jackknife over so many levels", "Omit vcov=.")
            return compute_jackknife_meat(as_r_factor_model(model), clustering, dimensions, rows, kind)
        column_count = extended.orthonormal.output_count
        max_clusters = max(
            MAX_VALUES_PER_PASS // (len(subsets) * (((column_count + 1) ** 2 if power else column_count) + 1)), 2
        )
        scores = _ClusterScores(extended, clustering, dimensions, bool(power), max_clusters, 0)
        inflate = partial(
            _compute_adjusted_scores,
            model.covariance_size,
            _get_leverage_column_mask(model, column_count),
            evaluator.tolerance,
            power,
        )
        return (yield from _learn_meat_in_batches(scores, model.covariance_size, inflate))

    meats: list[Meat] = learn_from_rows(rows, run_concurrently(map(learn_subset_meat, subsets)))
    cluster_counts = tuple(meat.cluster_counts[0] for meat in meats)
    check_cluster_counts(clustering, cluster_counts[:dimension_count])
    matrix, size = np.zeros((model.covariance_size, model.covariance_size)), np.zeros(model.covariance_size)
    for subset, meat, cluster_count in zip(subsets, meats, cluster_counts, strict=True):
        df = model.statistics.residual_df
        if model.design.absorbed and kind == "HC1":  # fixest's small-sample correction
            cluster_count, df = min(cluster_counts), compute_clustered_residual_df(as_r_factor_model(model), nested)
        factor = (1 if power else cluster_count / (cluster_count - 1)) * (
            (model.counts.positive - 1) / df if kind == "HC1" else 1
        )
        matrix += (factor if len(subset) % 2 else -factor) * meat.matrix
        size += factor * meat.unsigned_diagonal
    return Meat(matrix, size, np.hstack([meat.leverage_one for meat in meats]), cluster_counts[:dimension_count])


def check_cluster_counts(clustering: Clustering, counts: tuple[int, ...]) -> None:
    """Raise `DataError` unless each dimension of `clustering` has at least two clusters."""
    if min(counts) < 2:
        raise DataError(
            f"every fitted row is in a single cluster of {clustering.labels[counts.index(min(counts))]}. "
            "Clustered errors compare clusters with each other, so they need at least two, and are best with dozens."
        )


@dataclass(frozen=True, eq=False)
class _ClusterScores:
    """A mergeable statistic over the `max_clusters` lowest cluster keys from `first_key`.

    Each cluster's total is Q'e or, with `has_cross_products`, the flattened matrix [e Q]'[e Q].
    """

    evaluator: ScoreEvaluator
    clustering: Clustering
    dimensions: tuple[int, ...]
    has_cross_products: bool
    max_clusters: int
    first_key: int

    def summarise(self, frame: ModelFrame) -> tuple[KeyedSums, RowErrors]:
        keys_by_dimension, row_errors = self.clustering.compute_keys(
            frame, has_weight := get_positive_weight_mask(frame)
        )
        keys: ClusterKeys = cross_keys(keys_by_dimension[dimension] for dimension in self.dimensions)
        is_selected, parts = has_weight & (keys >= np.uint64(self.first_key)), []
        if not self.has_cross_products:
            return self._sum_scores(frame, keys, is_selected), row_errors
        for rows, q, influence in self.evaluator.iter_scores(frame):
            selection = slice(None) if is_selected[rows].all() else is_selected[rows]
            parts.append(
                _sum_cross_products_by_key(
                    keys[rows][selection], np.vstack([influence.residual, q])[:, selection], self.max_clusters
                )
            )
            if sum(len(part.keys) for part in parts) > self.max_clusters:
                parts = [merge_keyed_sums(parts, self.max_clusters)]
        return merge_keyed_sums(parts, self.max_clusters), row_errors

    def _sum_scores(self, frame: ModelFrame, keys: ClusterKeys, is_selected: Mask) -> KeyedSums:
        codes, unique_keys = pd.factorize(keys[is_selected], sort=True)
        residuals, weights = self.evaluator.compute_working(frame)
        values = (residuals if weights is None else residuals * weights)[is_selected]
        by_cluster = build_group_indicator(codes, len(unique_keys), values, is_selected)
        by_cluster = by_cluster[: self.max_clusters] if len(unique_keys) > self.max_clusters else by_cluster
        return KeyedSums(
            unique_keys[: self.max_clusters], self.evaluator.orthonormal.compute_weighted_sums(frame, by_cluster)
        )

    def merge(
        self, first: tuple[KeyedSums, RowErrors], second: tuple[KeyedSums, RowErrors]
    ) -> tuple[KeyedSums, RowErrors]:
        return merge_keyed_sums([first[0], second[0]], self.max_clusters), merge_row_errors(first[1], second[1])


def _learn_meat_in_batches(
    scores: _ClusterScores, width: int, inflate: Callable[[Floats], tuple[Floats, Floats]]
) -> PassGenerator[Meat]:
    """Return the meat of all clusters, with one pass per `scores.max_clusters` of them."""
    matrix, leverage_one, cluster_count = np.zeros((width, width)), [], 0
    while True:
        sums, row_errors = yield from measure(scores, get_frame)
        raise_row_errors(row_errors)
        totals, directions = inflate(sums.totals) if scores.has_cross_products else (sums.totals, np.zeros((width, 0)))
        matrix += totals @ totals.T
        leverage_one.append(directions)
        keys, cluster_count = sums.keys, cluster_count + len(sums.keys)
        del sums, totals  # release the memory before the next pass
        if len(keys) < scores.max_clusters or int(keys[-1]) + 1 == 2**64:
            return Meat(matrix, matrix.diagonal(), np.hstack(leverage_one), (cluster_count,))
        scores = replace(scores, first_key=int(keys[-1]) + 1)


def _sum_cross_products_by_key(keys: ClusterKeys, values: Floats, max_keys: int) -> KeyedSums:
    """Return each cluster's flattened V V', for `values` V of shape (columns, rows), batched by cluster size."""
    order = np.argsort(keys)
    unique_keys, starts, sizes = (
        part[:max_keys] for part in np.unique(keys[order], return_index=True, return_counts=True)
    )
    products = np.empty((len(unique_keys), len(values), len(values)))
    for size in np.unique(sizes):
        stacks = values.T[order[starts[sizes == size, None] + np.arange(size)]]
        products[sizes == size] = stacks.transpose(0, 2, 1) @ stacks
    return KeyedSums(unique_keys.astype(np.uint64), products.reshape(len(unique_keys), len(values) ** 2).T)


def _compute_adjusted_scores(
    width: int, spanning: Mask, rounding: float, power: float, totals: Floats
) -> tuple[Floats, Floats]:
    """Return each cluster's score with residuals (I - B B')^-power e, and the directions in which that is infinite.

    B is the `spanning` columns of Q. The adjusted residuals are e + B f(B'B) B'e with f(h) = ((1 - h)^-power - 1) / h,
    so the cost depends on the rank and not on the cluster size. The scores have shape (`width`, clusters).
    """
    products = totals.T.reshape(totals.shape[1], len(spanning) + 1, len(spanning) + 1)
    raw_scores, blocks = products[:, 1:, 0], products[:, 1:, 1:][:, :, spanning]
    leverages, axes = np.linalg.eigh(blocks[:, spanning])
    leverage_one = leverages > 1 - _UNIT_LEVERAGE_MARGIN * rounding
    h = np.where(leverage_one, 0.5, np.maximum(leverages, _MIN_LEVERAGE))
    adjustments = np.einsum("gij,gi->gj", axes, raw_scores[:, spanning]) * np.where(
        leverage_one, -1, np.expm1(-power * np.log1p(-h)) / h
    )
    scores = raw_scores[:, :width] + np.einsum(
        "gij,gj->gi", blocks[:, :width], np.einsum("gij,gj->gi", axes, adjustments)
    )
    unidentified = np.zeros((len(spanning), np.count_nonzero(leverage_one)))
    unidentified[spanning] = axes.transpose(1, 0, 2)[:, leverage_one]
    return scores.T, _select_coefficient_directions(unidentified[:width], spanning[:width])


def _get_leverage_column_mask(model: FittedModel, column_count: int) -> Mask:
    """Return which columns of Q contribute to leverages. Level averages do not: they lie in the span of the levels."""
    spanning = np.ones(column_count, bool)
    spanning[model.solution.rank + len(model.breakpoint_terms) : model.covariance_size] = False
    return spanning


def _select_coefficient_directions(directions: Floats, spanning: Mask) -> Floats:
    """Return the unit-leverage `directions` that involve a coefficient, and not only a singleton absorbed level."""
    directions = directions * spanning[:, None]
    return directions[:, np.abs(directions).max(axis=0, initial=0) > _MIN_LOADING]
