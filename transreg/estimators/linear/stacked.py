"""Ordinary least squares for many groups or resamples of one design, from one pass and with no model objects."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from transreg.columns import Codes, Floats, Mask
from transreg.linalg.distributions import compute_f_p_value
from transreg.linalg.group_sums import sum_by_code
from transreg.linalg.householder import create_r_factor, update_r_factor
from transreg.linalg.stacked import (
    GroupedRFactors,
    StackedSolution,
    compute_grouped_r_factors,
    merge_grouped_r_factors,
    solve_stacked,
)
from transreg.matrix.centring import CentredDesign, centre_design, iter_chunks
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.level_scan import scan_levels
from transreg.matrix.model_frame import ModelFrame
from transreg.models.grouped import GroupEstimates
from transreg.solvers.least_squares import compute_centred_response
from transreg.sources import Block

MAX_STACK_VALUES = 2**23  # 64 MB of R factors


@dataclass(frozen=True)
class _WeightedColumns:
    """Evaluates sqrt(weights) [W w] for the rows `chunk` of a frame, with shape (width + 1, rows)."""

    basis: CentredDesign

    def __call__(self, frame: ModelFrame, chunk: slice) -> Floats:
        basis = self.basis
        columns = np.empty((len(basis.shift), chunk.stop - chunk.start))
        basis.get_column_writer(basis.design.term_blocks).write_columns(frame.values, chunk, columns)
        columns[-1] = compute_centred_response(basis, frame, chunk)
        return columns if frame.weights is None else columns * np.sqrt(frame.weights[chunk])


def estimate_groups(
    rows: FittingData, encode_groups: Callable[[Block], Codes], group_count: int
) -> GroupEstimates | None:
    """Return the estimates of each group that has a regular fit, or None if the R factors would be too large.

    `encode_groups` returns a code from -1 to `group_count` - 1 for each row of a block.
    """
    basis = centre_design(rows.design, scan_levels(rows.design, rows.source, checks_rows=False)[1])
    size, build_columns = len(basis.shift), _WeightedColumns(basis)
    if size == 1 or group_count * size**2 > MAX_STACK_VALUES:
        return None

    def summarise_frame(frame: ModelFrame) -> tuple[GroupedRFactors, Floats]:
        block_codes = encode_groups(frame.block)
        codes = block_codes if frame.rows is None else block_codes[frame.rows]
        factors = (
            compute_grouped_r_factors(build_columns(frame, chunk), codes[chunk])
            for chunk in iter_chunks(frame.size, size)
        )
        totals = np.zeros((3, group_count + 1))  # positive rows, log weights, rows that may be errors
        totals[0] = sum_by_code(codes + 1, None if frame.weights is None else frame.weights > 0, group_count + 1)
        if frame.weights is not None:
            totals[1] = sum_by_code(codes + 1, np.log(np.where(frame.weights > 0, frame.weights, 1)), group_count + 1)
        if frame.row_errors and frame.rows is not None:
            totals[2] = sum_by_code(np.delete(block_codes, frame.rows) + 1, None, group_count + 1)
        return reduce(merge_grouped_r_factors, factors), totals[:, 1:]

    factors, totals = rows.reduce(summarise_frame, lambda a, b: (merge_grouped_r_factors(a[0], b[0]), a[1] + b[1]))
    r = np.zeros((group_count, size, size))
    r[factors.codes] = factors.r
    solution = solve_stacked(r, basis.centring)
    is_regular = solution.is_regular & (totals[0] >= size) & (totals[2] == 0)
    return _build_group_estimates(solution, is_regular, totals[0], totals[1], int(basis.design.terms.intercept))


@np.errstate(all="ignore")
def _build_group_estimates(
    solution: StackedSolution, is_regular: Mask, row_counts: Floats, log_weights: Floats, intercept: int
) -> GroupEstimates:
    """Return the coefficients and the columns of `glance`, by the formulas of a single linear model."""
    width, rss = solution.coefficients.shape[1], solution.rss
    residual_df, model_df = row_counts - width, (width - intercept) or math.nan
    sigma, explained = np.sqrt(rss / residual_df), np.square(solution.effects[:, intercept:]).sum(axis=1)
    r_squared, f_statistic = explained / (explained + rss), explained / model_df / sigma**2
    log_likelihood = (log_weights - row_counts * (np.log(2 * math.pi * rss / row_counts) + 1)) / 2
    measures: dict[str, Any] = {
        "r_squared": r_squared,
        "adj_r_squared": 1 - (1 - r_squared) * (row_counts - intercept) / residual_df,
        "sigma": sigma,
        "statistic": f_statistic,
        "p_value": compute_f_p_value(f_statistic, model_df, residual_df),
        "df": np.full(len(rss), model_df),
        "log_lik": log_likelihood,
        "aic": 2 * (width + 1) - 2 * log_likelihood,
        "bic": np.log(row_counts) * (width + 1) - 2 * log_likelihood,
        "deviance": rss,
        "df_residual": residual_df.astype(np.int64),
        "nobs": row_counts.astype(np.int64),
    }
    return GroupEstimates(is_regular, solution.coefficients, sigma[:, None] * solution.unscaled_errors, measures)


def estimate_resamples(
    rows: FittingData, basis: CentredDesign, iter_frequencies: Callable[[Block], Iterable[Codes]]
) -> StackedSolution:
    """Return the solution for each resample, from one pass.

    `iter_frequencies(block)` yields, for each resample, how many times each row of `block` was drawn.
    """
    build_columns = _WeightedColumns(basis)

    def factorize_frame(frame: ModelFrame) -> Floats:
        columns, factors = build_columns(frame, slice(0, frame.size)), []
        for block_frequencies in iter_frequencies(frame.block):
            frequencies = block_frequencies if frame.rows is None else block_frequencies[frame.rows]
            drawn = frequencies.nonzero()[0]
            factors.append(r := create_r_factor(len(columns)))
            update_r_factor(r, columns.take(drawn, axis=1) * np.sqrt(frequencies[drawn]))
        return np.array(factors)

    stack = rows.reduce(factorize_frame, lambda a, b: np.linalg.qr(np.concatenate([a, b], axis=1), mode="r"))
    return solve_stacked(stack, basis.centring)
