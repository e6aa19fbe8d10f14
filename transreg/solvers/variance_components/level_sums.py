"""The sufficient statistics of a linear mixed model, from one pass: sums by level and by pair of levels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from operator import add
from typing import Any, NamedTuple, cast

import numpy as np

from transreg.columns import Floats, Mask
from transreg.errors import DataError
from transreg.linalg.crosstab import CrossTab, WeightTable, cross_tabulate, merge_crosstabs
from transreg.linalg.group_sums import GroupSums, merge_sums, sum_by_group
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import Centring, RFactor
from transreg.matrix.centring import CentredDesign, iter_chunks
from transreg.matrix.design import INTERCEPT, RandomFactor
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.solvers.least_squares import RowCounts, WorkingResponse, compute_centred_response, factorize_design

_SHIFT_SAMPLE_ROWS = 64


class FactorSums(NamedTuple):
    """Weighted sums in each of m levels. Z has the factor's k columns less `shift`, and X the centred design."""

    shift: Floats  # (k,)
    grams: Floats  # (k, k, m): Z'WZ
    products: Floats  # (k, columns of X + 1, m): Z'W[X y]

    @property
    def level_count(self) -> int:
        return int(self.grams.shape[-1])


class LevelSums(NamedTuple):
    """`tables[f, g]`, for f < g, lists Z_f[a]' W Z_g[b] by pair of levels for each pair of columns, b varying fastest.

    `r_factor` is that of sqrt(W) [X y], and `weight` is the sum of the weights.
    """

    factors: tuple[FactorSums, ...]
    tables: dict[tuple[int, int], list[WeightTable]]
    r_factor: RFactor
    weight: float

    def select_levels(self, masks: list[Mask]) -> LevelSums:
        """Return the sums of the levels that the mask of each factor marks.

        The arrays stay in C order, as in a loaded model, since the order changes the last bits of the solution.
        """
        factors = tuple(
            FactorSums(sums.shift, sums.grams.compress(mask, -1), sums.products.compress(mask, -1))
            for sums, mask in zip(self.factors, masks, strict=True)
        )
        tables = {(f, g): [table[np.ix_(masks[f], masks[g])] for table in pair] for (f, g), pair in self.tables.items()}
        return self._replace(factors=factors, tables=tables)

    def combine_responses(self, weights: Floats) -> LevelSums:
        """Return the sums for the one response that is the combination of the responses with these `weights`."""
        width = self.r_factor.width
        combination = np.eye(width + len(weights), width + 1)
        combination[width:, -1] = weights
        factors = tuple(sums._replace(products=combination.T @ sums.products) for sums in self.factors)
        rows, forward, backward = self.r_factor.centring
        centring = Centring(rows, forward @ combination, backward @ combination)
        r_factor = replace(self.r_factor, r=compute_r_factor(self.r_factor.r @ combination), centring=centring)
        return self._replace(factors=factors, r_factor=r_factor)


@dataclass(frozen=True, eq=False)
class _PartialSums:
    """The mergeable sums of some rows."""

    by_level: list[GroupSums]
    by_pair: list[CrossTab]

    def __add__(self, other: _PartialSums) -> _PartialSums:
        return _PartialSums(
            list(map(merge_sums, self.by_level, other.by_level, strict=True)),
            list(map(merge_crosstabs, self.by_pair, other.by_pair, strict=True)),
        )


def compute_level_sums(
    rows: FittingData,
    basis: CentredDesign,
    responses: Callable[[ModelFrame], Floats] | None = None,
    response_count: int = 1,
) -> tuple[LevelSums, tuple[RandomFactor, ...], RowCounts]:
    """Return the sums, the random factors with only the levels that have positive weight, and the row counts.

    `responses` replaces each frame's response by `response_count` others, for use with `combine_responses`.
    """
    factors, width = basis.design.random, len(basis.design.names) + response_count
    sizes, shifts = [len(factor.grouping) for factor in factors], _sample_shifts(rows)
    pairs = list(combinations(range(len(factors)), 2))
    writer = basis.get_column_writer(basis.design.term_blocks)

    def sum_chunk(frame: ModelFrame, response: Floats, chunk: slice) -> _PartialSums:
        columns = writer.write_columns(frame.values, chunk, np.empty((width, chunk.stop - chunk.start)))
        columns[-response_count:] = response[..., chunk]
        weights = None if frame.weights is None else frame.weights[chunk]
        codes = [random.codes[chunk] for random in frame.random]
        if weights is not None:  # a level whose rows all have zero weight was dropped by the fit, and has no code
            codes = [level_codes.clip(min=0) for level_codes in codes]
        effects = [
            _list_effect_columns(factor, random.values, shift, chunk)
            for factor, random, shift in zip(factors, frame.random, shifts, strict=True)
        ]
        weighted = [[_multiply(column, weights) for column in factor_columns] for factor_columns in effects]
        by_level = []
        for index, size in enumerate(sizes):
            products = [
                _multiply(left, right)
                for position, left in enumerate(weighted[index])
                for right in (*effects[index][: position + 1], *columns)
            ]
            level_weights = [] if INTERCEPT in factors[index].names else [weights]
            by_level.append(sum_by_group(codes[index], products + level_weights, size))
        by_pair = [
            cross_tabulate(codes[f], codes[g], _multiply(left, right), (sizes[f], sizes[g]))
            for f, g in pairs
            for left in weighted[f]
            for right in effects[g]
        ]
        return _PartialSums(by_level, by_pair)

    def sum_frame(frame: ModelFrame) -> WorkingResponse:
        response = compute_centred_response(basis, frame) if responses is None else responses(frame)
        product_count = width * sum(map(len, shifts))
        sums = reduce(add, (sum_chunk(frame, response, chunk) for chunk in iter_chunks(frame.size, product_count)))
        return WorkingResponse(response, frame.weights, cast(Any, sums))

    r_factor, counts, totals = factorize_design(rows, basis, sum_frame, response_count)
    partial = cast(_PartialSums, totals)
    factor_sums, masks = [], []
    for factor, shift, group_sums in zip(factors, shifts, partial.by_level, strict=True):
        factor_sums.append(unpacked := _unpack_sums(shift, sums := group_sums.sums, width))
        intercept = factor.names.index(INTERCEPT) if INTERCEPT in factor.names else None
        masks.append((sums[-1] if intercept is None else unpacked.grams[intercept, intercept]) > 0)
    crosstabs = iter(partial.by_pair)
    tables = {(f, g): [next(crosstabs).table for _ in range(len(shifts[f]) * len(shifts[g]))] for f, g in pairs}
    if responses is None:  # the response is the design's own, although it was supplied as a working one
        r_factor = replace(r_factor, centring=basis.centring)
    level_sums = LevelSums(tuple(factor_sums), tables, r_factor, counts.weight)
    if all(mask.all() for mask in masks):
        return level_sums, factors, counts
    fitted = (replace(f, grouping=f.grouping.select_levels(mask)) for f, mask in zip(factors, masks, strict=True))
    return level_sums.select_levels(masks), tuple(fitted), counts


def _sample_shifts(rows: FittingData) -> list[Floats]:
    """Return a typical value of each factor's columns, so that a slope in years or timestamps keeps its digits.

    The shift is zero for an intercept, and for every column of a factor that has none.
    """
    factors = rows.design.random

    def sample_frame(frame: ModelFrame) -> list[Floats]:
        count, shifts = min(frame.size, _SHIFT_SAMPLE_ROWS), []
        for factor, random in zip(factors, frame.random, strict=True):
            means = factor.evaluate_columns(random.values, slice(count), count).sum(axis=1) / max(count, 1)
            shifts.append(means * [name != INTERCEPT and INTERCEPT in factor.names for name in factor.names])
        return shifts

    if not any(factor.effect_variables for factor in factors):
        return [np.zeros(len(factor.names)) for factor in factors]
    return rows.source.summarise_first_block(rows.build_block_function(sample_frame))


def _list_effect_columns(factor: RandomFactor, values: Any, shift: Floats, chunk: slice) -> list[Floats | None]:
    """Return the shifted columns of `factor` for the rows `chunk`, with None for a column of ones."""
    columns = factor.evaluate_columns(values, chunk, chunk.stop - chunk.start)
    return [None if name == INTERCEPT else columns[index] - shift[index] for index, name in enumerate(factor.names)]


def _multiply(first: Floats | None, second: Floats | None) -> Floats | None:
    """Return the product of two columns, where None is a column of ones."""
    return first if second is None else second if first is None else first * second


def _unpack_sums(shift: Floats, sums: Floats, width: int) -> FactorSums:
    """Split `sums`, which lists for each effect column its products with those up to itself and with [X y]."""
    count, start = len(shift), 0
    grams, products = np.empty((count, count, sums.shape[1])), np.empty((count, width, sums.shape[1]))
    for index in range(count):
        grams[index, : index + 1] = grams[: index + 1, index] = sums[start : (start := start + index + 1)]
        products[index] = sums[start : (start := start + width)]
    return FactorSums(shift, grams, products)


def check_identifiable(factors: tuple[RandomFactor, ...], sums: LevelSums) -> None:
    """Raise `DataError` if the rows cannot separate a factor's variance from the fixed effects or the residual."""
    row_count = sums.r_factor.row_count
    for factor, factor_sums in zip(factors, sums.factors, strict=True):
        label, level_count = factor.label, factor_sums.level_count
        if level_count < 2:
            raise DataError(f"{label} has one level in the fitted rows, so it has no variance. Remove its term.")
        if level_count >= row_count:
            raise DataError(
                f"{label} has one row in each of its {level_count:,} levels, so its variance cannot be distinguished "
                "from the residual variance. Remove its term."
            )
        if (effect_count := level_count * max(block.width for block in factor.blocks)) >= row_count:
            raise DataError(
                f"{label} has {effect_count:,} random effects for {row_count:,} rows, so their variances cannot be "
                f"distinguished from the residual variance. Use fewer slopes, as in (1 | {label})."
            )
