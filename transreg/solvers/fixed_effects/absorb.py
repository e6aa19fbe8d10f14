"""Projection of each column on the absorbed factors' dummies, from one pass of sums by level.

By the Frisch-Waugh-Lovell theorem, least squares on the residuals of that projection gives the coefficients and
residuals of the model with the dummies.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import DataError, format_count
from transreg.linalg.crosstab import CrossTab, cross_tabulate, merge_crosstabs
from transreg.linalg.dummies import DummyGram
from transreg.linalg.group_sums import GroupSums, merge_sums, sum_by_group
from transreg.linalg.r_factor import AbsorbedProjection
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame

# Yields, for each chunk of a frame: its row slice, its columns (which may be overwritten) and its weights.
WeightedChunks = Callable[[ModelFrame], Iterable[tuple[slice, Floats, Floats | None]]]

_STORED_RTOL = 1e-14  # the relative error of a stored value
_MIN_LEVEL_WEIGHT, _MAX_LEVEL_WEIGHT = 1e-307, 1e300  # beyond these, a reciprocal or a sum overflows
_NULL_VECTOR_SCALE = 1e5  # scales a null vector of order 1, so that only rounding error stays below 1


class _AbsorbedSums(NamedTuple):
    """For the factors in descending size: sums by level of the weights and columns, and a table for each pair."""

    sums: list[GroupSums]
    tables: list[CrossTab]
    row_count: int


class DummySystem(NamedTuple):
    """The normal equations of the dummies: D'WD in `dummies`, and D'W times the columns in `sums`.

    Both list the factors in `order`, which sorts them by descending number of levels.
    """

    order: list[int]
    dummies: DummyGram
    sums: list[Floats]

    def compute_leverages(self, frame: ModelFrame, rows: slice) -> Floats:
        return self.dummies.compute_leverages([frame.groups[k][rows] for k in self.order])

    def join_factors(self, average: Floats | float, by_factor: Sequence[Floats]) -> Floats:
        """Return `average` and the arrays `by_factor` as one array by level, in the layout of `Design.level_slices`."""
        parts = [by_factor[self.order.index(k)] for k in range(len(self.order))]
        return np.concatenate([np.broadcast_to(average, parts[0].shape[:-1])[..., None], *parts], axis=-1)

    def split_factors(self, values: Floats) -> list[Floats]:
        """Return an array by level as one array per factor, in `order`: the inverse of `join_factors`."""
        sizes = [len(self.dummies.totals[self.order.index(k)]) for k in range(len(self.order))]
        parts = np.split(values[..., 1:], np.cumsum(sizes)[:-1], axis=-1)
        return [parts[k] for k in self.order]

    def solve_effects(self, sums: Sequence[Floats]) -> Floats:
        """Return the dummies' coefficients for `sums` as an array by level, led by the mean fitted value."""
        totals = self.dummies.totals[0]
        return self.join_factors(sums[0].sum(axis=1) / (totals.sum() or 1), self.dummies.solve(sums))

    def compute_cross_products(self, vectors: Floats) -> Floats:
        """Return a' D'WD b for each pair of `vectors`, which are arrays by level."""
        images = [self.join_factors(0.0, self.dummies.multiply(self.split_factors(vector))) for vector in vectors]
        return np.asarray(np.inner(vectors, images))


def build_dummy_system(rows: FittingData, iter_weighted_chunks: WeightedChunks) -> DummySystem:
    """Return the dummies' normal equations for the columns from `iter_weighted_chunks`, in one pass over `rows`."""
    sizes = [len(factor.grouping) for factor in rows.design.absorbed]
    order = sorted(range(len(sizes)), key=lambda k: -sizes[k])
    pairs = list(combinations(order, 2))

    def sum_chunk(frame: ModelFrame, chunk: slice, columns: Floats, weights: Floats | None) -> _AbsorbedSums:
        if weights is not None:
            columns *= weights
        groups = [codes[chunk] for codes in frame.groups]
        sums = [sum_by_group(groups[k], [weights, *columns], sizes[k]) for k in order]
        tables = [cross_tabulate(groups[j], groups[k], weights, (sizes[j], sizes[k])) for j, k in pairs]
        return _AbsorbedSums(sums, tables, len(groups[0]))

    def merge_level_sums(a: _AbsorbedSums, b: _AbsorbedSums) -> _AbsorbedSums:
        sums = map(merge_sums, a.sums, b.sums, strict=True)
        tables = map(merge_crosstabs, a.tables, b.tables, strict=True)
        return _AbsorbedSums(list(sums), list(tables), a.row_count + b.row_count)

    level_sums = rows.reduce(
        lambda frame: reduce(
            merge_level_sums, (sum_chunk(frame, *chunk_data) for chunk_data in iter_weighted_chunks(frame))
        ),
        merge_level_sums,
    )
    sums = [group_sums.sums for group_sums in level_sums.sums]
    totals = tuple(factor_sums[0].copy() for factor_sums in sums)
    if not all(((total == 0) | ((total > _MIN_LEVEL_WEIGHT) & (total < _MAX_LEVEL_WEIGHT))).all() for total in totals):
        raise DataError(
            "the weights of an absorbed level are too large or too small to compute with. "
            "Rescale the weights, and set negligible ones to 0."
        )
    tables = {pair: level_sums.tables.pop(0).table for pair in combinations(range(len(order)), 2)}
    dummies = DummyGram(totals, tables, level_sums.row_count)
    return DummySystem(order, dummies, [factor_sums[1:] for factor_sums in sums])


@np.errstate(all="ignore")  # the caller reports overflow, once it has the R factor
def solve_dummy_system(projection: DummySystem, shift: Floats, response_index: int) -> AbsorbedProjection:
    """Return the projection of each column on the dummies. `shift` was subtracted from the columns beforehand."""
    dummies, sums = projection.dummies, projection.sums
    (means, null), weight = dummies.solve_with_null(sums), dummies.totals[0].sum()
    average = sums[0].sum(axis=1) / (weight or 1)
    parts = zip(means, sums, dummies.totals, strict=True)
    explained = sum(
        effects[response_index] @ (sums[response_index] - average[response_index] * totals)
        for effects, sums, totals in parts
    )
    noise = dummies.precision * dummies.estimate_fitted_norms(sums) + _STORED_RTOL * np.abs(shift) * np.sqrt(weight)
    weights, null_vector = projection.join_factors(weight, dummies.totals), projection.join_factors(0.0, null)
    unused = np.flatnonzero(weights == 0)
    null_vector[unused] = np.random.default_rng(0).uniform(1, 2, len(unused)) * _NULL_VECTOR_SCALE
    ranks = dummies.rank, dummies.rank_is_exact
    means_by_level = projection.join_factors(average, means)
    return AbsorbedProjection(
        means_by_level, noise, weights, null_vector * _NULL_VECTOR_SCALE, *ranks, max(float(explained), 0.0)
    )


def tabulate_dummies(rows: FittingData, weights: Callable[[ModelFrame], Floats | None]) -> DummySystem:
    """Return D'WD under `weights`, with no right-hand side."""
    return build_dummy_system(rows, lambda frame: [(slice(None), np.zeros((0, frame.size)), weights(frame))])


def format_absorbed_notes(design: Design, absorbed: AbsorbedProjection) -> tuple[str, ...]:
    """Return the printed notes on the absorbed factors: their sizes, an inexact rank and any dropped levels."""
    factors = zip(design.absorbed, design.level_slices, strict=True)
    sizes = (
        f"{factor.label} ({format_count(int((absorbed.weights[level_slice] > 0).sum()), 'level')})"
        for factor, level_slice in factors
    )
    lines = [f"Absorbed: {', '.join(sizes)}"]
    if not absorbed.rank_is_exact:
        lines.append("More levels may be redundant than were counted, so the degrees of freedom are a lower bound.")
    lines += [
        f"Dropped {format_count(factor.dropped_levels, 'level')} of {factor.label} "
        f"({format_count(factor.dropped_rows, 'observation')}) whose response the level alone predicts perfectly"
        for factor in design.absorbed
        if factor.dropped_levels
    ]
    return tuple(lines)
