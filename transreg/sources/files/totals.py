"""Exact rules for rows that hold the totals of other rows.

A total row has a total label, and each of its numbers is the sum of adjacent rows, to the printed digits. A closing row
may hold the means of all rows instead.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from transreg.columns import Codes, Floats, Mask

TOTAL_WORDS = (
    r"(?:grand|sub|overall)[ -]?totals?|total g[eé]n[eé]ral|total[set]?|totaal|(?:ins)?gesamt|(?:gesamt|teil)?ergebnis"
    r"|(?:gesamt|zwischen)?summe|suma?|somme|all|overall|mean|average|итого|всего|[合小总][计計]|합계"
)
_TOTAL_LABEL = re.compile(rf"(?:(?P<group>.*?\S)[ :-]+)??(?P<word>{TOTAL_WORDS})[:.*]*")
_MEAN_WORDS = ("mean", "average")
_MAX_DECIMALS = 15  # float64 holds no more
_FLOAT_TOLERANCE = 1e-10  # relative error of a float64 cumulative sum
# Rounding each term can move a sum by half a unit per term. Beyond this fraction of the sum, that bound would let
# any small integer match its neighbours.
_MAX_ROUNDING_FRACTION = 0.02
_MIN_UNLABELLED_TERMS = 3  # with two terms, data as ordinary as 1, 2, 3 would end in a total
_MAX_CLOSING_ROWS = 4  # a total row may be followed by a few rows of means or notes


class TotalRows(NamedTuple):
    """Row indices, in ascending order."""

    verified: Codes  # rows to exclude
    inconsistent: Codes  # rows that are labelled as totals and summarise other rows, but do not satisfy the rule


class _TotalLabels(NamedTuple):
    """Parallel arrays with one element for each row that has a total label, in row order."""

    rows: Codes
    columns: Codes
    words: Any


class _SumMatches(NamedTuple):
    """For each labelled row, how it compares with the sums of adjacent rows."""

    in_all_columns: Mask  # every number matches, and one has at least two nonzero terms
    in_some_column: Mask
    trivially: Mask  # every number matches, even if only as the subtotal of a single row


@np.errstate(all="ignore")
def find_total_rows(text_columns: Sequence[Any], values: Floats) -> TotalRows:
    """Return the total rows of a table, given its non-numeric Arrow columns and `values` of shape (rows, columns).

    A word marks totals only if most rows that it labels contain sums. Otherwise it is an ordinary level, such as a
    company named Total or the survey answer "All", and any match is a coincidence.
    """
    values = np.where(np.isfinite(values), values, np.nan)
    labels = _find_total_labels(text_columns, ~np.isnan(values).all(axis=1))
    while len(labels.rows):
        is_total, is_summary = _classify_labelled_rows(labels, text_columns, values)
        words, word_codes, row_counts = np.unique(labels.words, return_inverse=True, return_counts=True)
        is_level = 2 * np.bincount(word_codes, is_summary) <= row_counts
        if not is_level.any():
            return TotalRows(labels.rows[is_total], labels.rows[~is_total])
        # The rows of an ordinary level are terms of the remaining totals, which must be summed again.
        is_remaining = labels.words != words[np.argmax(row_counts * is_level)]
        labels = _TotalLabels(*(array[is_remaining] for array in labels))
    return TotalRows(labels.rows, labels.rows)


@np.errstate(all="ignore")
def find_closing_total(tail: Floats, column_sums: Floats, row_count: int) -> int:
    """Return the position from the end, starting at 1, of a row that sums all rows above it, or 0 if there is none.

    No label is needed, but only notes or means may follow the row. `tail` has the last rows of the file, with shape
    (rows, columns), and `column_sums` is over all `row_count` rows.
    """
    for position in range(1, min(_MAX_CLOSING_ROWS, len(tail), row_count - _MIN_UNLABELLED_TERMS) + 1):
        row, terms = tail[-position], tail[:-position]
        sums = column_sums - np.nansum(tail[-position:], axis=0)
        term_units = _compute_print_units(terms).min(axis=0, initial=1)
        # With no label to support it, the rounding of the total itself is bounded in the same way as that of its terms.
        total_units = np.minimum(_compute_print_units(row), 2 * _MAX_ROUNDING_FRACTION * np.abs(row))
        term_count, later_rows = row_count - position, tail[len(tail) - position + 1 :]
        is_sum = _is_printed_sum(row, total_units, sums, term_count * term_units)
        is_later_mean = _is_printed_sum(later_rows, _compute_print_units(later_rows), sums / term_count, term_units)
        has_enough_terms = np.count_nonzero(np.abs(terms) > 0, axis=0) >= _MIN_UNLABELLED_TERMS
        is_evidence = has_enough_terms & (np.abs(row) > np.nanmax(np.abs(terms), axis=0, initial=0))
        if (is_sum | np.isnan(row)).all() and is_evidence.any() and (is_later_mean | np.isnan(later_rows)).all():
            return position
    return 0


def _find_total_labels(text_columns: Sequence[Any], has_numbers: Mask) -> _TotalLabels:
    """Return the rows with a cell that is a total word, alone or after a group name that is itself a cell."""
    columns = [pc.utf8_lower(pc.utf8_trim_whitespace(column)) for column in text_columns]
    distinct_cells = [pc.unique(column) for column in columns]
    group_names = {cell for cells in distinct_cells for cell in cells.to_pylist()}
    labels: dict[int, tuple[int, str]] = {}
    for index, (column, cells) in enumerate(zip(columns, distinct_cells, strict=True)):
        candidates = cells.filter(pc.match_substring_regex(cells, f"(?:{TOTAL_WORDS})[:.*]*$")).to_pylist()
        matches = filter(None, map(_TOTAL_LABEL.fullmatch, candidates))
        words = {match[0]: match["word"] for match in matches if not match["group"] or match["group"] in group_names}
        is_label = pc.and_(pc.is_in(column, pa.array(list(words), pa.string())), has_numbers)
        for row, cell in zip(np.flatnonzero(is_label).tolist(), column.filter(is_label).to_pylist(), strict=True):
            labels.setdefault(row, (index, words[cell]))
    rows = sorted(labels)
    column_indices = np.array([labels[row][0] for row in rows], np.intp)
    return _TotalLabels(np.array(rows, np.intp), column_indices, np.array([labels[row][1] for row in rows]))


def _classify_labelled_rows(labels: _TotalLabels, text_columns: Sequence[Any], values: Floats) -> tuple[Mask, Mask]:
    """Return for each labelled row whether it satisfies the rule, and whether it summarises other rows at all."""
    totals, terms = values[labels.rows], values.copy()
    terms[labels.rows] = np.nan
    term_units = _compute_print_units(terms).min(axis=0)
    column_indices = np.unique(labels.columns).tolist()
    groups = [np.asarray(text_columns[index].dictionary_encode().indices) for index in column_indices]
    above = _match_sums_above(totals, terms, term_units, _iter_span_starts(labels.rows, labels.columns, groups))
    mirrored_rows = len(values) - 1 - labels.rows[::-1]
    mirrored_spans = _iter_span_starts(mirrored_rows, labels.columns[::-1], [codes[::-1] for codes in groups])
    below = _match_sums_above(totals[::-1], terms[::-1], term_units, mirrored_spans)
    sums = _SumMatches(*(first | second[::-1] for first, second in zip(above, below, strict=True)))

    is_closing = labels.rows > np.flatnonzero(~np.isnan(terms).all(axis=1)).max(initial=-1)
    is_mean = _is_printed_mean(totals, terms, term_units)
    is_overall_mean = (is_mean | np.isnan(totals)).all(axis=1) & (np.count_nonzero(~np.isnan(terms), axis=0).max() > 1)
    has_mean_label = np.isin(labels.words, _MEAN_WORDS)
    is_variable = np.fmax.reduce(terms) > np.fmin.reduce(terms)  # a constant column always equals its mean
    has_some_mean = has_mean_label & is_closing & (is_mean & is_variable).any(axis=1)

    is_total = sums.in_all_columns | (is_closing & is_overall_mean)
    is_summary = is_total | sums.in_some_column | has_some_mean
    is_single_row_subtotal = sums.trivially & np.isin(labels.words, labels.words[sums.in_all_columns])
    is_total |= is_single_row_subtotal
    return is_total, is_summary | is_total | _find_group_means(labels, totals, terms, term_units)


def _iter_span_starts(rows: Codes, columns: Codes, groups: Sequence[Codes]) -> Iterator[tuple[Codes, Codes]]:
    """Yield (starts, `rows`) for each span of rows that a total can cover. A span ends just above its labelled row.

    `columns` has the column index of each label, and `groups` the cell codes of each column that contains labels.
    """

    def start_after_previous(is_boundary: Mask) -> Codes:
        return np.maximum.accumulate(np.concatenate([[0], np.where(is_boundary, rows + 1, 0)[:-1]]))

    yield np.zeros_like(rows), rows  # a grand total
    yield start_after_previous(np.ones(len(rows), bool)), rows  # a subtotal
    # An outer subtotal starts after the previous one, which follows an inner subtotal or has its own label column.
    yield start_after_previous(np.diff(rows, prepend=-2) == 1), rows
    for column in np.unique(columns):
        yield start_after_previous(columns == column), rows
    for codes in groups:  # the run of rows that have the same group name
        run_starts = np.maximum.accumulate(np.where(np.diff(codes, prepend=-1) != 0, np.arange(len(codes)), 0))
        yield run_starts[np.maximum(rows - 1, 0)], rows


def _match_sums_above(
    totals: Floats, terms: Floats, term_units: Floats, spans: Iterator[tuple[Codes, Codes]]
) -> _SumMatches:
    """Compare `totals`, of shape (labels, columns), with the sums of `terms` over each of the `spans`."""
    cumulative_sums, nonzero_counts = _accumulate(np.nan_to_num(terms)), _accumulate(np.abs(terms) > 0)
    total_units, is_blank = _compute_print_units(totals), np.isnan(totals)
    in_all_columns, in_some_column, trivially = np.zeros((3, len(totals)), bool)
    for starts, ends in spans:
        sums, term_counts = (
            cumulative_sums[ends] - cumulative_sums[starts],
            nonzero_counts[ends] - nonzero_counts[starts],
        )
        is_sum = _is_printed_sum(totals, total_units, sums, term_counts * term_units)
        is_consistent = (is_sum | is_blank).all(axis=1)
        has_sum = (is_sum & (term_counts > 1) & (totals != 0)).any(axis=1)
        in_all_columns |= is_consistent & has_sum
        in_some_column |= has_sum
        trivially |= is_consistent & (ends > starts)
    return _SumMatches(in_all_columns, in_some_column, trivially)


def _find_group_means(labels: _TotalLabels, totals: Floats, terms: Floats, term_units: Floats) -> Mask:
    """Return the rows labelled as means, if all of them hold the means of the rows up to a neighbouring label."""
    has_mean_label = np.isin(labels.words, _MEAN_WORDS)
    groups = np.split(terms, labels.rows)
    is_every_row_a_mean = all(
        any(
            (_is_printed_mean(totals[index], group, term_units) | np.isnan(totals[index])).all()
            for group in (groups[index], groups[index + 1], terms)
        )
        for index in np.flatnonzero(has_mean_label)
    )
    return np.asarray(has_mean_label & (is_every_row_a_mean and has_mean_label.sum() > 1))


def _is_printed_sum(totals: Floats, total_units: Floats, sums: Floats, summed_term_units: Floats) -> Mask:
    """Return whether `totals` equal `sums`, allowing half a unit of rounding in the total and in each term."""
    term_rounding = np.minimum(summed_term_units / 2, _MAX_ROUNDING_FRACTION * np.abs(sums))
    return np.asarray(np.abs(totals - sums) <= total_units / 2 + term_rounding + _FLOAT_TOLERANCE * np.abs(sums))


def _is_printed_mean(totals: Floats, terms: Floats, term_units: Floats) -> Mask:
    """Return whether `totals` equal the column means of `terms`, with the same allowance for rounding as a sum."""
    means = np.nansum(terms, axis=0) / np.count_nonzero(~np.isnan(terms), axis=0)
    return _is_printed_sum(totals, _compute_print_units(totals), means, term_units)


def _accumulate(values: Any) -> Floats:
    """Return the cumulative column sums of `values`, after an initial row of zeros."""
    return np.cumsum(np.insert(values, 0, 0, axis=0), axis=0, dtype=float)


def _compute_print_units(values: Floats) -> Floats:
    """Return the unit of each value's last decimal, such as 0.01 for 2.75, and 1 for an integer or a missing value."""
    decimals = np.zeros(values.shape)
    for digit_count in range(_MAX_DECIMALS):
        if not (is_inexact := np.abs(np.round(values, digit_count) - values) > 0).any():
            break
        decimals += is_inexact
    return 10.0**-decimals
