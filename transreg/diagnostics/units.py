"""The search for the units of a pooled panel, among the columns that are not in the formula."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Codes, Floats, Matrix, is_missing
from transreg.covariance.clusters import KeyedSums, merge_keyed_sums, sum_by_key
from transreg.diagnostics.panel import MIN_CLUSTERS, GroupDependence, GroupingFactor, list_grouping_factors
from transreg.diagnostics.residual_statistics import (
    PROBLEM_P_VALUE,
    CheckStatistic,
    build_influence_evaluator,
    compute_lag_test,
)
from transreg.errors import TransregError, capture_warnings
from transreg.formula import format_label
from transreg.formula.ast import Name
from transreg.linalg.distributions import compute_f_p_value
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.passes.hashing import to_words
from transreg.sources import Source

_MAX_UNIT_CANDIDATES = 30  # bounds the columns that the search reads
_MAX_RUN_FRACTION = 0.75  # of a block's rows: above it a column is no unit, and its runs are not stored
_MAX_SEARCHED_ROWS = 250_000  # with more, reading the other columns of every model would cost more than its checks
_MAX_INDEX_ROWS = 20_000  # bounds the rows in which a panel's index is looked for
_MIN_EXPECTED_DUPLICATES = 10  # independent columns would then have no duplicate pair with probability exp(-10)


class _Runs(NamedTuple):
    """The key, and the first and last standardised residuals, of each run of rows with equal values in a column."""

    keys: Any
    first: Floats
    last: Floats


def find_contiguous_unit(model: FittedModel, correlation: float) -> GroupingFactor | None:
    """Return the finest column outside the formula that splits the rows into independent, contiguous units.

    The mean squared step between standardised residuals is 2 (1 - `correlation`) within a series, and 2 between
    independent units. A column qualifies if the steps between its levels are nearer, as a ratio, to the latter.
    """
    evaluator = build_influence_evaluator(model)
    if not (names := _list_candidates(model)):
        return None

    def find_runs(frame: ModelFrame) -> dict[str, list[_Runs]]:
        """Return the runs of each column that is complete and whose neighbouring values are often equal."""
        z, runs = np.nan_to_num(evaluator(frame).standardised), {}
        for name in names:
            if (keys := _read_keys(frame, name)) is not None:
                starts = np.flatnonzero(np.append(frame.size > 0, keys[1:] != keys[:-1]))
                if len(starts) <= _MAX_RUN_FRACTION * frame.size + 1:
                    runs[name] = [_Runs(keys[starts], z[starts], z[np.roll(starts, -1) - 1])]
        return runs

    candidates, factors = _add_columns(model, names), []
    for name, parts in candidates.reduce(find_runs, lambda a, b: {k: a[k] + b[k] for k in a if k in b}).items():
        keys, first, last = map(np.concatenate, zip(*parts, strict=True))
        is_boundary, levels = keys[1:] != keys[:-1], np.unique(keys)
        if MIN_CLUSTERS <= len(levels) == is_boundary.sum() + 1 <= model.counts.positive / 2:
            before, after = last[:-1][is_boundary], first[1:][is_boundary]
            products = before * after
            test = compute_lag_test(products.sum(), products @ products, 1.0)
            is_correlated = test is not None and test.p_value < PROBLEM_P_VALUE
            if np.mean((after - before) ** 2) > 2 * (1 - correlation) ** 0.5 and not is_correlated:
                factors.append(_build_factor(name, levels))
    return max(factors, key=lambda factor: factor.level_count, default=None)


def compute_unit_dependence(model: FittedModel) -> list[GroupDependence]:
    """Test the columns outside the formula that index a panel for dependence within their levels, in any row order.

    The test is the one-way F test of the standardised residuals. The effect size is the design effect of their mean.
    """
    if model.counts.total > _MAX_SEARCHED_ROWS or not (candidates := _list_candidates(model)):
        return []
    rows, evaluator = _add_columns(model, candidates), build_influence_evaluator(model)
    find_index = partial(_find_panel_index, [*candidates, *model.design.prediction_design.inputs])
    index = rows.source.summarise_first_block(rows.build_block_function(find_index))
    if not (names := [name for name in index if name in candidates]):
        return []

    def sum_levels(frame: ModelFrame) -> dict[str, KeyedSums]:
        z = evaluator(frame).standardised
        powers = np.isfinite(z) * np.nan_to_num(z) ** np.arange(3)[:, None]
        columns = {name: _read_keys(frame, name) for name in names}
        return {
            name: sum_by_key(keys, powers, _MAX_SEARCHED_ROWS) for name, keys in columns.items() if keys is not None
        }

    totals = _add_columns(model, names).reduce(
        sum_levels, lambda a, b: {k: merge_keyed_sums([a[k], b[k]], _MAX_SEARCHED_ROWS) for k in a if k in b}
    )
    # A column with fewer levels than the model's own factor for the other dimension is the period, not the unit.
    modelled = [factor.level_count for factor in list_grouping_factors(model) if factor.group_expression in index]
    results = []
    for name, (levels, sums) in totals.items():
        counts, level_totals, squares = sums[:, sums[0] > 0]
        row_count, level_count = counts.sum(), len(counts)
        if max([MIN_CLUSTERS, *modelled]) <= level_count <= row_count / 2:
            between = (level_totals**2 / counts).sum() - level_totals.sum() ** 2 / row_count
            within = max(squares.sum() - (level_totals**2 / counts).sum(), np.finfo(float).eps * between)
            mean_square, within_df = between / (level_count - 1), row_count - level_count
            statistic = float(mean_square / (within / within_df))
            p_value = float(compute_f_p_value(statistic, level_count - 1, within_df))
            test = CheckStatistic(statistic, p_value, float(mean_square / (between + within) * (row_count - 1)))
            results.append(GroupDependence(_build_factor(name, levels), test.adjust_bonferroni(len(names)), False))
    return results


def _find_panel_index(names: Sequence[str], frame: ModelFrame) -> tuple[str, ...]:
    """Return the first two of `names` that together identify each row, beyond what chance explains, or else ()."""
    row_count, codes, tie_rates = min(frame.size, _MAX_INDEX_ROWS), {}, {}
    for name in names:
        if (keys := _read_keys(frame, name)) is not None:
            _, codes[name], counts = np.unique(keys[:row_count], return_inverse=True, return_counts=True)
            tie_rates[name] = counts @ (counts - 1) / max(row_count * (row_count - 1), 1)
    for first, second in combinations(codes, 2):
        expected_duplicates = row_count * (row_count - 1) / 2 * tie_rates[first] * tie_rates[second]
        can_be_unique = expected_duplicates >= _MIN_EXPECTED_DUPLICATES and (
            (codes[first].max() + 1) * (codes[second].max() + 1) >= row_count
        )
        if can_be_unique and len(np.unique(codes[first] * row_count + codes[second])) == row_count:
            return first, second
    return ()


def _list_candidates(model: FittedModel) -> list[str]:
    source = model.get_fitting_data().source
    names = [name for name in source.names if name not in model.design.inputs][:_MAX_UNIT_CANDIDATES]
    return names if _is_selectable(source, names) else [name for name in names if _is_selectable(source, [name])]


def _add_columns(model: FittedModel, names: Sequence[str]) -> FittingData:
    rows = model.get_fitting_data()
    return replace(rows, source=rows.source.select((*model.design.inputs, *names), False))


def _read_keys(frame: ModelFrame, name: str) -> Any:
    """Return a key for each row of the column `name`, or None if it is a matrix or has a missing value."""
    column = frame.get_column(name)
    return None if isinstance(column, Matrix) or is_missing(column).any() else to_words(column)


def _build_factor(name: str, level_keys: Any) -> GroupingFactor:
    return GroupingFactor(format_label(Name(name)), len(level_keys), partial(_get_codes, name, level_keys))


def _is_selectable(source: Source, names: Sequence[str]) -> bool:
    with capture_warnings(), suppress(TransregError):
        return source.select(names, False).prototypes.keys() >= set(names)
    return False


def _get_codes(name: str, level_keys: Any, frame: ModelFrame) -> Codes:
    return np.searchsorted(level_keys, to_words(frame.get_column(name)))
