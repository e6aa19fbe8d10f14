"""The default clustered covariance: Bell and McCaffrey's (2002) CR2, with what its degrees of freedom need.

CR2 multiplies cluster g's score Q_g'e_g by (I - B_g)^-1/2, where B_g = Q_g'Q_g. One pass sums each cluster's score and
leverage tr(B_g). Where the leverage is negligible, so is the adjustment, and a scalar stands in for it. The leverages
sum to the number of parameters, so few clusters can need more, and a second pass decomposes their B_g.

That would dominate the cost of a model with many rows and columns. There the first pass also sums each B_g's diagonal
and its Rayleigh quotient at the cluster's mean row, and B_g is decomposed only if they depart from a multiple of I.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from transreg.columns import Codes, Floats, Mask
from transreg.covariance.cluster_df import ClusterDf, Coefficients, LeverageComponents
from transreg.covariance.clusters import Clustering, ClusterKeys, KeyedSums, cross_keys, merge_keyed_sums
from transreg.covariance.fixed_effects import (
    find_matching_factor,
    find_nested_factors,
    get_frame,
    get_positive_weight_mask,
)
from transreg.covariance.level_sampling import add_crossing_columns, compute_crossing_factor, compute_sampled_effects
from transreg.covariance.sandwich import MAX_VALUES_PER_PASS, check_cluster_counts
from transreg.linalg.group_sums import GroupSums, build_group_indicator, merge_sums, sum_by_code, sum_by_group
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, raise_row_errors
from transreg.matrix.product import DesignProduct, add_level_effects
from transreg.models.covariance import Meat
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import as_r_factor_model
from transreg.models.row_results import learn_from_rows
from transreg.models.scores import ScoreEvaluator
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.sources.source import RowErrors, merge_row_errors

_NEGLIGIBLE_LEVERAGE = 0.002  # ignoring it changes a standard error by under 0.1%, and leaves over 500 df
_MAX_UNSCREENED_PARAMETERS, _MAX_UNSCREENED_OPERATIONS = 16, 2e8  # operations are rows times parameters squared
_MAX_SCREENED_LEVERAGE = 0.3  # in any direction
# Its allowed excess over the cluster's average is this multiple of that average, within this range. Sampling noise in
# the counts of a wide factor's levels then seldom causes a decomposition.
_SCREENED_EXCESS_RATIO, _SCREENED_EXCESS_RANGE = 4, (0.05, 0.1)
_MAX_CELLS_PER_ROW = 32  # of a dense table of clusters by levels
_MAX_BLOCK_VALUES = 2**24  # 128 MiB of rows and cross-products. The remaining clusters take further passes.
_MAX_COMPONENT_VALUES = 2**16  # the size of the eigenvectors that the degrees of freedom are computed from
_MIN_COMPONENTS_PER_PARAMETER = 2
_MIN_LEVERAGE = 1e-13  # a smaller eigenvalue is rounding error
_UNIT_LEVERAGE_MARGIN = 16  # an eigenvalue within this many rounding errors of 1 is taken as 1
_WEIGHT_TOLERANCE = 1e-8  # and within this: an iterative fit's final weights differ slightly from its R factor's
_TIE_TOLERANCE = 1e-6  # relative; values that differ by less are equal


def compute_cr2_meat(model: FittedModel, clustering: Clustering, rows: FittingData) -> tuple[Meat, ClusterDf | None]:
    """Return the meat, and its degrees of freedom unless every cluster's leverage is negligible.

    Dimensions combine by inclusion-exclusion. The result is then raised to at least each one-way meat, which amounts
    to truncating a negative variance component at zero.
    """
    dimension_count = len(clustering.dimensions)
    subsets = [subset for size in range(dimension_count) for subset in combinations(range(dimension_count), size + 1)]
    evaluator, nested = model.build_score_evaluator(leverage=False), find_nested_factors(model, clustering, rows)
    learners = (
        _learn_one_way_meat(model, evaluator, clustering, subset, nested[[*subset]].all(axis=0)) for subset in subsets
    )
    meats, components = zip(*learn_from_rows(rows, run_concurrently(learners)), strict=True)
    counts = tuple(meat.cluster_counts[0] for meat in meats[:dimension_count])
    check_cluster_counts(clustering, counts)
    signed_matrices = ((-1) ** (len(s) + 1) * meat.matrix for s, meat in zip(subsets, meats, strict=True))
    matrix = combined = np.asarray(sum(signed_matrices))
    for meat in meats[:dimension_count] if dimension_count > 1 else ():
        excess, axes = np.linalg.eigh(meat.matrix - combined)
        matrix = matrix + (axes * excess.clip(min=0)) @ axes.T
    unsigned_diagonal = np.asarray(sum(meat.unsigned_diagonal for meat in meats))
    leverages = tuple(part.condense(model.covariance_size) for part in components[:dimension_count] if part is not None)
    terms = tuple(range(span.start, span.stop) for span in model.design.slices.values())
    slopes = range(int(model.design.terms.intercept), len(model.design.names))
    coefficients = Coefficients(model.solution.root.T[: model.covariance_size], (*terms, slopes))
    return (
        Meat(matrix, unsigned_diagonal, np.hstack([meat.leverage_one for meat in meats]), counts),
        ClusterDf(leverages, min(counts) - 1, coefficients) if leverages else None,
    )


@dataclass(frozen=True, eq=False)
class _ClusteredRows:
    """Evaluates the cluster keys and residuals of a frame.

    `factor` is the absorbed factor whose levels are the clusters, if any. `sampled_effects` are added to the
    residuals, and `level_weights` are the absorbed levels' total weights. Both are arrays by level.
    """

    evaluator: ScoreEvaluator
    clustering: Clustering
    dimensions: tuple[int, ...]
    factor: int | None
    level_slices: tuple[slice, ...]
    sampled_effects: Floats | None = None
    level_weights: Floats | None = None

    def compute_keys(self, frame: ModelFrame) -> tuple[ClusterKeys, RowErrors]:
        if self.factor is not None:
            return frame.groups[self.factor].astype(np.uint64), {}
        keys, row_errors = self.clustering.compute_keys(frame, get_positive_weight_mask(frame))
        return cross_keys(keys[dimension] for dimension in self.dimensions), row_errors

    def compute_residuals(self, frame: ModelFrame) -> tuple[Floats, Floats | None]:
        """Return the working residuals plus the sampled effects, and the working weights."""
        residuals, weights = self.evaluator.compute_working(frame)
        if self.sampled_effects is not None:
            residuals = residuals.copy()
            add_level_effects(residuals[None], self.sampled_effects[None], self.level_slices, frame, slice(None))
        return residuals, weights

    def count_rows(self, frame: ModelFrame, weights: Floats | None) -> list[Floats | None]:
        """Return indicators of the rows with a weight, and of those among them that share every absorbed level."""
        has_weight = None if frame.weights is None else (frame.weights > 0).astype(float)
        if self.level_weights is None:
            return [has_weight]
        is_shared, own_weights = get_positive_weight_mask(frame), 1 if weights is None else weights
        for span, codes in zip(self.level_slices, frame.groups, strict=True):
            is_shared &= self.level_weights[span].take(codes) > own_weights * (1 + _TIE_TOLERANCE)
        return [has_weight, is_shared.astype(float)]


@dataclass(frozen=True, eq=False)
class _KeyTotals:
    """A mergeable statistic: scores, leverages and row counts of the `max_clusters` lowest keys from `first_key`.

    If `is_screened`, the diagonal of B_g and the sum of the rows of Q_g precede them.
    """

    rows: _ClusteredRows
    is_screened: bool
    max_clusters: int
    first_key: int = 0

    def summarise(self, frame: ModelFrame) -> tuple[KeyedSums, RowErrors]:
        (keys, row_errors), (residuals, weights) = self.rows.compute_keys(frame), self.rows.compute_residuals(frame)
        is_selected = get_positive_weight_mask(frame) & (keys >= np.uint64(self.first_key))
        codes, unique_keys = pd.factorize(keys[is_selected], sort=True)
        product, scale = self.rows.evaluator.orthonormal, 1 if weights is None else weights
        by_cluster = build_group_indicator(codes, len(unique_keys), (residuals * scale)[is_selected], is_selected)
        counts = (count if count is None else count[is_selected] for count in self.rows.count_rows(frame, weights))
        totals = [product.compute_weighted_sums(frame, by_cluster)]
        if self.is_screened:
            row_weights = np.broadcast_to(scale, frame.size)[is_selected]
            by_cluster = build_group_indicator(codes, len(unique_keys), row_weights, is_selected)
            diagonals = _sum_squares_by_cluster(product, frame, by_cluster)
            row_sums = product.compute_weighted_sums(frame, by_cluster.sqrt())
            totals = [diagonals.T, row_sums, *totals, diagonals.sum(axis=1)]
        else:
            leverages = product(frame, lambda q: np.einsum("ij,ij->j", q, q)) * scale
            totals.append(sum_by_code(codes, leverages[is_selected], len(unique_keys)))
        stacked = np.vstack([*totals, *(sum_by_code(codes, count, len(unique_keys)) for count in counts)])
        return KeyedSums(unique_keys[: self.max_clusters], stacked[:, : self.max_clusters]), row_errors

    def merge(
        self, first: tuple[KeyedSums, RowErrors], second: tuple[KeyedSums, RowErrors]
    ) -> tuple[KeyedSums, RowErrors]:
        return merge_keyed_sums([first[0], second[0]], self.max_clusters), merge_row_errors(first[1], second[1])


def _sum_squares_by_cluster(product: DesignProduct, frame: ModelFrame, by_cluster: scipy.sparse.csc_array) -> Floats:
    """Return `by_cluster` @ Q^2, of shape (clusters, columns). Each column of `by_cluster` has at most one entry."""
    cluster_count, cells = by_cluster.shape[0], product.to_cell_product(frame)
    if cells is not None and cluster_count * cells.means.shape[1] <= _MAX_CELLS_PER_ROW * frame.size:
        rows = np.flatnonzero(np.diff(by_cluster.indptr))
        cells = cells._replace(coordinates=cells.coordinates.take(rows, axis=1), codes=cells.codes.take(rows))
        return cells.sum_squares_by_group(by_cluster.indices.astype(np.intp), cluster_count, by_cluster.data)
    sums = np.zeros((cluster_count, product.output_count))
    for chunk, q in product.iter_chunks(frame):
        clusters = np.unique((part := by_cluster[:, chunk]).indices)
        sums[clusters] += part[clusters] @ np.square(q.T, order="C")
    return sums


@dataclass(frozen=True, eq=False)
class _LevelTotals:
    """The totals of `_KeyTotals` for clusters that are absorbed levels, whose codes make sorting unnecessary."""

    rows: _ClusteredRows
    factor: int

    def summarise(self, frame: ModelFrame) -> GroupSums:
        (residuals, weights), span = self.rows.compute_residuals(frame), self.rows.level_slices[self.factor]
        counts = self.rows.count_rows(frame, weights)

        def sum_chunk(chunk: slice, q: Floats) -> GroupSums:
            scale = 1 if weights is None else weights[chunk]
            columns = [*(q * (residuals[chunk] * scale)), np.einsum("ij,ij->j", q, q) * scale]
            columns += [count if count is None else count[chunk] for count in counts]
            return sum_by_group(frame.groups[self.factor][chunk], columns, span.stop - span.start)

        return reduce(merge_sums, (sum_chunk(*chunk) for chunk in self.rows.evaluator.orthonormal.iter_chunks(frame)))

    def merge(self, first: GroupSums, second: GroupSums) -> GroupSums:
        return merge_sums(first, second)


class _Blocks(NamedTuple):
    """[e Q] by cluster: the cross-products of the large clusters, and (cluster indices, rows) of the others."""

    cross_products: Floats
    row_parts: list[tuple[Codes, Floats]]


@dataclass(frozen=True, eq=False)
class _ClusterBlocks:
    """A mergeable statistic: the `_Blocks` of the sorted `keys`. A cluster `is_large` with more rows than columns."""

    rows: _ClusteredRows
    keys: ClusterKeys
    is_large: Mask

    def summarise(self, frame: ModelFrame) -> _Blocks:
        width, slots = self.rows.evaluator.orthonormal.output_count + 1, self.is_large.cumsum() - 1
        blocks = _Blocks(np.zeros((slots[-1] + 1, width, width)), [])
        for indices, values in self._iter_batches(frame):
            is_large = self.is_large[indices]
            blocks.row_parts.append((indices[~is_large], values[~is_large]))
            order = np.flatnonzero(is_large)[indices[is_large].argsort(kind="stable")]
            clusters, starts = np.unique(indices[order], return_index=True)
            for slot, members in zip(slots[clusters], np.split(order, starts[1:]), strict=False):
                block = values.take(members, axis=0)
                blocks.cross_products[slot] += block.T @ block
        return blocks

    def merge(self, first: _Blocks, second: _Blocks) -> _Blocks:
        return _Blocks(first.cross_products + second.cross_products, first.row_parts + second.row_parts)

    def _iter_batches(self, frame: ModelFrame) -> Iterator[tuple[Codes, Floats]]:
        """Yield indices into `keys` and weighted rows of [e Q], in batches that are long enough for BLAS."""
        keys, (residuals, weights) = self.rows.compute_keys(frame)[0], self.rows.compute_residuals(frame)
        indices = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        is_selected = (self.keys[indices] == keys) & get_positive_weight_mask(frame)
        start, parts = 0, []
        for chunk, q in self.rows.evaluator.orthonormal.iter_chunks(frame):
            values = np.empty((q.shape[1], len(q) + 1))
            values[:, 0], values[:, 1:] = residuals[chunk], q.T
            if weights is not None:
                values *= np.sqrt(weights[chunk, None])
            parts.append(values if is_selected[chunk].all() else values[is_selected[chunk]])
            if chunk.stop == frame.size or sum(part.size for part in parts) > MAX_VALUES_PER_PASS:
                yield indices[start : chunk.stop][is_selected[start : chunk.stop]], np.concatenate(parts)
                start, parts = chunk.stop, []


class _Eigenpairs(NamedTuple):
    """Eigenpairs of the B_g of `clusters`. `leverages` is the part of each of `values` that falls on parameters."""

    clusters: Codes
    values: Floats
    leverages: Floats
    vectors: Floats

    def select(self, index: Mask | Codes) -> _Eigenpairs:
        return _Eigenpairs(self.clusters[index], self.values[index], self.leverages[index], self.vectors[index])


def _build_empty_pairs(width: int) -> _Eigenpairs:
    return _Eigenpairs(np.zeros(0, np.intp), np.zeros(0), np.zeros(0), np.zeros((0, width)))


def _learn_one_way_meat(
    model: FittedModel, evaluator: ScoreEvaluator, clustering: Clustering, dimensions: tuple[int, ...], nested: Mask
) -> PassGenerator[tuple[Meat, LeverageComponents | None]]:
    """Return the meat for the intersection of `dimensions`, in which the absorbed factors `nested` are nested."""
    size = model.covariance_size
    is_screened = size > _MAX_UNSCREENED_PARAMETERS and model.counts.fitted * size**2 > _MAX_UNSCREENED_OPERATIONS
    factor = None if is_screened else find_matching_factor(model, clustering, dimensions)
    rows, level_factor = _ClusteredRows(evaluator, clustering, dimensions, factor, (*model.design.level_slices,)), 1.0
    if model.design.absorbed:
        model = as_r_factor_model(model)
        assert model.r_factor.absorbed is not None
        effects, level_factor = compute_sampled_effects(model, nested), compute_crossing_factor(model, nested)
        rows = replace(rows, sampled_effects=effects, level_weights=model.r_factor.absorbed.weights)
    matrix, cluster_count, pooled_moments, influential = yield from _learn_totals(rows, size, is_screened)
    matrix *= level_factor
    if not len(influential.keys):
        components = _build_components(_build_empty_pairs(size), np.zeros(0), pooled_moments)
        meat = Meat(matrix, matrix.diagonal(), np.zeros((size, 0)), (cluster_count,))
        return meat, components if components.pooled_count * _NEGLIGIBLE_LEVERAGE < 1 else None
    if model.design.absorbed and (extended := add_crossing_columns(as_r_factor_model(model), evaluator, nested)):
        rows, level_factor = replace(rows, evaluator=extended), 1.0

    width, (leverages, row_counts) = rows.evaluator.orthonormal.output_count, influential.totals
    max_pairs = max(_MAX_COMPONENT_VALUES // width, _MIN_COMPONENTS_PER_PARAMETER * size)
    retained = unit = _build_empty_pairs(width)
    batch_indices = (np.minimum(row_counts, width) * width).cumsum() // _MAX_BLOCK_VALUES
    for batch in np.split(np.arange(len(leverages)), np.flatnonzero(np.diff(batch_indices)) + 1):
        is_large = row_counts[batch] > width
        blocks = yield from measure(_ClusterBlocks(rows, influential.keys[batch], is_large), get_frame)
        for clusters, scores, values, vectors in _iter_decompositions(blocks, is_large):
            is_unit = values > 1 - max(_UNIT_LEVERAGE_MARGIN * evaluator.tolerance, _WEIGHT_TOLERANCE)
            inflation = np.where(is_unit, 0, 1 / np.sqrt(1 - values * ~is_unit)) - 1
            leading = vectors[:, :, :size]
            scores = scores[:, :size] + np.einsum("gk,gki->gi", inflation * np.matvec(vectors, scores), leading)
            matrix += level_factor * scores.T @ scores
            pairs = _Eigenpairs(
                batch[clusters].repeat(values.shape[1]),
                values.ravel(),
                (values * np.vecdot(leading, leading)).ravel(),
                vectors.reshape(-1, width),
            )
            unit = _merge_leading_pairs(unit, pairs, is_unit.ravel(), width)
            retained = _merge_leading_pairs(retained, pairs, ~is_unit.ravel(), max_pairs)
    omitted = leverages - sum(sum_by_code(part.clusters, part.leverages, len(leverages)) for part in (retained, unit))
    meat = Meat(matrix, matrix.diagonal(), unit.vectors[:, :size].T, (cluster_count,))
    return meat, _build_components(retained, omitted.clip(min=0), pooled_moments)


def _learn_totals(
    rows: _ClusteredRows, size: int, is_screened: bool
) -> PassGenerator[tuple[Floats, int, Floats, KeyedSums]]:
    """Return the meat of the clusters that need no decomposition, and the count of all clusters.

    Two more results follow: the sum and the sum of squares of those clusters' leverages, and the leverage and row count
    of each other cluster.
    """
    matrix, cluster_count, moments, influential = np.zeros((size, size)), 0, np.zeros(2), []
    statistic = _KeyTotals(rows, is_screened, max(MAX_VALUES_PER_PASS // (size + 4), 2))
    diagonal_squares = np.zeros(size)
    while True:
        if rows.factor is None:
            (keys, totals), row_errors = yield from measure(statistic, get_frame)
            raise_row_errors(row_errors)
        else:
            totals = (yield from measure(_LevelTotals(rows, rows.factor), get_frame)).sums
            keys = np.arange(totals.shape[1], dtype=np.uint64)
        screening, totals = np.split(totals, [2 * size * is_screened])
        leverages, row_counts = totals[size : size + 2]
        eigenvalues = leverages / row_counts.clip(1, size)  # their average in each cluster
        if is_screened:
            diagonals, row_sums = np.split(screening, 2)
            largest = np.maximum(diagonals.max(axis=0), np.vecdot(row_sums, row_sums, axis=0) / row_counts)
            excess = (_SCREENED_EXCESS_RATIO * leverages / size).clip(*_SCREENED_EXCESS_RANGE)
            is_influential = largest > np.minimum(leverages / size + excess, _MAX_SCREENED_LEVERAGE)
            diagonal_squares += np.square(diagonals) @ ~is_influential
            eigenvalues = np.maximum(eigenvalues, diagonals)
        else:
            is_influential = leverages > _NEGLIGIBLE_LEVERAGE
        influential.append(KeyedSums(keys[is_influential], totals[size : size + 2, is_influential]))
        leverages = leverages * ~is_influential
        scores = totals[:size] * (~is_influential / np.sqrt(1 - eigenvalues * ~is_influential))
        matrix += scores @ scores.T
        moments += leverages.sum(), leverages @ leverages
        cluster_count += int(np.count_nonzero(totals[-1]))
        if rows.factor is not None or len(keys) < statistic.max_clusters or int(keys[-1]) + 1 == 2**64:
            moments[1] = max(moments[1], moments[0] ** 2 * diagonal_squares.max())  # the most concentrated parameter
            return matrix, cluster_count, moments, KeyedSums(*map(np.hstack, zip(*influential, strict=True)))
        statistic = replace(statistic, first_key=int(keys[-1]) + 1)


def _iter_decompositions(blocks: _Blocks, is_large: Mask) -> Iterator[tuple[Codes, Floats, Floats, Floats]]:
    """Yield cluster indices with their scores, eigenvalues (g, k) and eigenvectors (g, k, columns of Q).

    The eigenproblem has the smaller of a cluster's rows and columns as its size k. Those of one size are stacked.
    """
    if is_large.any():
        values, vectors = np.linalg.eigh(blocks.cross_products[:, 1:, 1:])
        yield np.flatnonzero(is_large), blocks.cross_products[:, 0, 1:], values, vectors.swapaxes(1, 2)
    indices, rows = map(np.concatenate, zip(*blocks.row_parts, strict=True))
    order = indices.argsort(kind="stable")
    clusters, starts, sizes = np.unique(indices[order], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        stacks = rows[order[starts[sizes == size, None] + np.arange(size)]]
        residuals, q = stacks[:, :, 0], stacks[:, :, 1:]
        values, left_vectors = np.linalg.eigh(q @ q.swapaxes(1, 2))
        left_vectors /= np.sqrt(np.where(values > _MIN_LEVERAGE, values, np.inf))[:, None]
        yield clusters[sizes == size], np.vecmat(residuals, q), values, left_vectors.swapaxes(1, 2) @ q


def _merge_leading_pairs(retained: _Eigenpairs, pairs: _Eigenpairs, is_candidate: Mask, max_pairs: int) -> _Eigenpairs:
    """Return at most `max_pairs` of `retained` and the candidate `pairs`: those of most leverage, with no tie split."""
    leverages, cutoff = np.append(retained.leverages, pairs.leverages[is_candidate]), _MIN_LEVERAGE
    if len(leverages) > max_pairs:
        cutoff = max(np.partition(leverages, -max_pairs - 1)[-max_pairs - 1] * (1 + _TIE_TOLERANCE), cutoff)
    parts = retained.select(retained.leverages > cutoff), pairs.select(is_candidate & (pairs.leverages > cutoff))
    return _Eigenpairs(*map(np.concatenate, zip(*parts, strict=True)))


def _build_components(pairs: _Eigenpairs, omitted: Floats, pooled_moments: Floats) -> LeverageComponents:
    """Return the components for `pairs`, given each influential cluster's `omitted` leverage.

    Clusters without a pair join those that were not decomposed, whose leverages have the sum and sum of squares
    `pooled_moments`.
    """
    pairs = pairs.select(pairs.clusters.argsort(kind="stable"))
    clusters, starts = np.unique(pairs.clusters, return_index=True)
    unpaired = np.delete(omitted, clusters)
    pooled_sum, pooled_squares = pooled_moments + np.array([unpaired.sum(), unpaired @ unpaired])
    pooled_count = pooled_sum**2 / pooled_squares if pooled_squares else 1.0
    total = max(omitted[clusters].sum() + pooled_sum, _TIE_TOLERANCE)
    return LeverageComponents(
        np.append(pairs.values, 0),
        np.pad(pairs.vectors, ((0, 1), (0, 0))),
        np.append(starts, len(pairs.values)),
        np.append(omitted[clusters], pooled_sum / pooled_count) / total,
        float(pooled_count),
    )
