"""Covariances robust to serial correlation: Newey and West (1987), and for panels Driscoll and Kraay (1998).

With Bartlett weights, sum_l (1 - |l| / (L + 1)) sum_t s_t s_(t-l)' equals the cross-product of the moving sums of the
scores s over L + 1 periods, divided by L + 1. The cost is therefore independent of the lag L.
"""

import math
import numbers
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from transreg.columns import Factor, Floats, Matrix, Text, describe_kind, get_remainders, is_missing
from transreg.covariance.clusters import (
    KeyedSums,
    as_expression,
    evaluate_variable,
    learn_auxiliary_variables,
    merge_keyed_sums,
    sum_by_key,
)
from transreg.errors import TransregError
from transreg.matrix.design import Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, raise_row_errors
from transreg.matrix.model_spec import NeweyWest
from transreg.models.capabilities import Capability
from transreg.models.covariance import Meat
from transreg.models.model import FittedModel
from transreg.public import public
from transreg.sources import Source
from transreg.sources.source import RowErrors, merge_row_errors
from transreg.transforms.expression import as_numbers

_NO_KEY_LIMIT = 2**62
# Lazarus, Lewis, Stock and Watson (2018), for T periods: bandwidth L + 1 = 1.3 sqrt(T), and df = 1.5 T / (L + 1).
_BANDWIDTH_FACTOR = 1.3
_DF_FACTOR = 1.5


@public
def newey_west(time: str | None = None, lag: int | None = None) -> NeweyWest:
    """Standard errors that allow nearby times to be correlated. Pass it as `vcov=` to a model or a verb.

    The rows are taken in their own order, or in that of the column `time`. Rows that share a time are summed first,
    which suits a panel. For T times the default `lag` is 1.3 sqrt(T), and tests have 1.5 T / (lag + 1) degrees of
    freedom, as Lazarus, Lewis, Stock and Watson (2018) advise.

    >>> from transreg import datasets, lm, tidy
    >>> m = lm("Temp ~ Wind", datasets.load("airquality"), vcov=newey_west(lag=7))
    >>> tidy(m)["std_error"].round(3).tolist()
    [2.776, 0.261]
    """
    if not isinstance(time, str | None):
        raise TransregError(f'time must name a column, as in newey_west(time="year"), not be {time!r:.60}.')
    if lag is not None and (isinstance(lag, bool) or not isinstance(lag, numbers.Integral) or lag < 0):
        raise TransregError(f"lag must be a whole number, 0 or more, not {lag!r:.60}.")
    return NeweyWest(time, None if lag is None else int(lag))


class _WindowSums(NamedTuple):
    """For consecutive periods: the `total` over all complete windows of L + 1, and the first and last L columns."""

    total: Floats
    head: Floats
    tail: Floats


def compute_newey_west_meat(model: FittedModel, options: NeweyWest, source: Source) -> tuple[Meat, int, str]:
    """Return the meat, the denominator df of its tests, and its title."""
    evaluator, row_count = model.build_score_evaluator(leverage=False), model.counts.positive

    def compute_scores(frame: ModelFrame) -> Floats:
        row_scores = np.concatenate(
            [q * influence.residual for _, q, influence in evaluator.iter_scores(frame)], axis=1
        )
        return row_scores if frame.weights is None else row_scores[:, frame.weights > 0]

    time, rows = learn_time_variable(model, options, source)

    if time is not None:
        sums = _sum_by_period(rows, time, compute_scores)
    period_count = row_count if time is None else len(sums.keys)
    lag = (
        max(min(round(_BANDWIDTH_FACTOR * math.sqrt(period_count)), period_count - 1) - 1, 0)
        if options.lag is None
        else options.lag
    )
    if lag >= period_count - 1:
        raise TransregError(
            f"newey_west needs at least {lag + 2:,} times for a lag of {lag:,}, and has {period_count:,}."
        )
    merge = partial(_merge_windows, lag=lag)
    window_sums = (
        rows.reduce(lambda frame: _summarise_windows(compute_scores(frame), lag), merge)
        if time is None
        else _summarise_windows(sums.totals, lag)
    )
    zeros = _summarise_windows(np.zeros((model.covariance_size, lag)), lag)
    matrix = reduce(merge, (zeros, window_sums, zeros)).total * (row_count / model.statistics.residual_df / (lag + 1))
    # Only absorbed factors show that rows which share a time are a panel, and not one series with ties.
    name = "Driscoll-Kraay" if period_count < row_count and model.design.absorbed else "Newey-West"
    title = f"{name}, with a lag of {lag:,} in {'the order of the rows' if time is None else time.label}"
    title += f", on sums over each of {period_count:,} times" if period_count < row_count else ""
    df = min(max(round(_DF_FACTOR * period_count / (lag + 1)), 1), period_count - 1)
    return Meat(matrix, matrix.diagonal(), np.zeros((model.covariance_size, 0))), df, title


def _sum_by_period(rows: FittingData, time: Variable, compute_columns: Callable[[ModelFrame], Floats]) -> KeyedSums:
    """Return the sums of `compute_columns`, whose rows are those of positive weight, in ascending order of `time`."""

    def sum_frame(frame: ModelFrame) -> tuple[KeyedSums, RowErrors]:
        value = evaluate_variable(time, frame)
        has_weight = np.ones(frame.size, bool) if frame.weights is None else frame.weights > 0
        message = f"the time {time.label} is missing in", ". Fill it in, or refit without those rows."
        missing = is_missing(value) & has_weight
        row_errors = {message: frame.block.sample_rows(frame.get_block_indices(missing))} if missing.any() else {}
        keys = value.codes.astype(float) if isinstance(value, Factor) else np.asarray(as_numbers(value))
        if (remainders := get_remainders(value)) is not None:  # complex keys sort by real, then imaginary part
            keys = keys + 1j * remainders
        return sum_by_key(keys[has_weight], compute_columns(frame), _NO_KEY_LIMIT), row_errors

    sums, row_errors = rows.reduce(
        sum_frame, lambda a, b: (merge_keyed_sums([a[0], b[0]], _NO_KEY_LIMIT), merge_row_errors(a[1], b[1]))
    )
    raise_row_errors(row_errors)
    return sums


def learn_time_variable(model: FittedModel, options: NeweyWest, source: Source) -> tuple[Variable | None, FittingData]:
    """Return the time variable, or None for row order, and the fitting data with the columns that it reads."""
    if options.time is None:
        return None, model.get_fitting_data()
    (time,), rows = learn_auxiliary_variables(model, [as_expression(options.time, source)], source)
    if isinstance(time.expr.prototype, Text | Matrix):
        raise TransregError(
            f"the time {time.label} holds {describe_kind(time.expr.prototype)}, whose order is not known. "
            "Give numbers, dates, or a categorical whose levels are in order."
        )
    return time, rows


def regress_on_lagged_residuals(model: FittedModel, order: int) -> tuple[float, float]:
    """Return the residuals' sum of squares explained by `order` lags, given the model's columns, and their total.

    The rows are in the order of the model's `newey_west(time=)` if it has one, and otherwise as they are stored.
    """
    model.require_capability(
        Capability.SERIAL_CORRELATION_TEST,
        "the test of serial correlation",
        "Cluster by unit, which allows for any such correlation.",
    )
    evaluator, rank = model.build_score_evaluator(), int(model.statistics.effective_df)

    def compute_lag_products(stacked: Floats, lag: int) -> Floats:
        """Return [Q, e, lagged e]' [e, lagged e], summed over the rows that have `lag` predecessors."""
        if stacked.shape[1] <= lag:
            return np.zeros((rank + lag + 1, lag + 1))
        lagged = np.ascontiguousarray(sliding_window_view(stacked[-1], lag + 1).T[::-1])
        return np.vstack([stacked[:-1, lag:] @ lagged.T, lagged @ lagged.T])

    def iter_stacks(frame: ModelFrame) -> Iterator[Floats]:
        has_weight = np.ones(frame.size, bool) if frame.weights is None else frame.weights > 0
        for chunk, q, influence in evaluator.iter_scores(frame):
            yield np.vstack([q, influence.residual])[:, has_weight[chunk]]

    summarise = partial(_summarise_windows, lag=order, reduce_windows=compute_lag_products)
    merge = partial(_merge_windows, lag=order, reduce_windows=compute_lag_products)
    options = model.spec.vcov if isinstance(model.spec.vcov, NeweyWest) else NeweyWest(None, None)
    time, rows = learn_time_variable(model, options, model.get_fitting_data().source)
    if time is None:
        window_sums = rows.reduce(lambda frame: reduce(merge, map(summarise, iter_stacks(frame))), merge)
    else:
        sums = _sum_by_period(rows, time, lambda frame: np.hstack(list(iter_stacks(frame))))
        if len(sums.keys) < model.counts.positive:
            raise TransregError(
                f"the test of serial correlation needs one series, but rows share values of {time.label}. "
                'To take the rows in their stored order, test update(m, vcov="iid").'
            )
        window_sums = summarise(sums.totals)
    total = merge(summarise(np.zeros((rank + 1, order))), window_sums).total
    partial_products = total[rank:] - total[:rank].T @ total[:rank]
    return float(
        partial_products[0, 1:] @ np.linalg.lstsq(partial_products[1:, 1:], partial_products[1:, 0])[0]
    ), float(partial_products[0, 0])


def _compute_moving_sum_products(scores: Floats, lag: int) -> Floats:
    """Return S S', where S holds the sums of `scores`, of shape (parameters, periods), over windows of `lag` + 1."""
    cumulative = np.pad(scores, ((0, 0), (1, 0))).cumsum(axis=1)
    sums = cumulative[:, lag + 1 :] - cumulative[:, : max(cumulative.shape[1] - lag - 1, 0)]
    return np.asarray(sums @ sums.T)


_WindowReducer = Callable[[Floats, int], Floats]


def _summarise_windows(
    values: Floats, lag: int, reduce_windows: _WindowReducer = _compute_moving_sum_products
) -> _WindowSums:
    return _WindowSums(
        reduce_windows(values, lag), values[:, :lag].copy(), values[:, max(values.shape[1] - lag, 0) :].copy()
    )


def _merge_windows(
    first: _WindowSums, second: _WindowSums, lag: int, reduce_windows: _WindowReducer = _compute_moving_sum_products
) -> _WindowSums:
    """Return the sums of two adjacent ranges of periods, including the windows that cross their boundary."""
    total = first.total + second.total + reduce_windows(np.hstack([first.tail, second.head]), lag)
    tail = np.hstack([first.tail, second.tail])
    return _WindowSums(total, np.hstack([first.head, second.head])[:, :lag], tail[:, max(tail.shape[1] - lag, 0) :])
