"""Every form of the sums by group agrees with a product with the dense indicator matrix."""

from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from transreg.linalg.group_sums import build_group_indicator, merge_sums, sum_by_code, sum_by_group, sum_sorted_groups


def make_grouped_rows(group_count):
    """Return codes that leave the last group empty, values of shape (3, 60) and the dense indicator matrix."""
    rng = np.random.default_rng(0)
    codes = rng.integers(group_count - 1, size=60)
    return codes, rng.normal(size=(3, 60)), (codes == np.arange(group_count)[:, None]).astype(float)


def test_sum_by_code_accepts_vector_matrix_and_none():
    codes, values, indicator = make_grouped_rows(7)
    assert_allclose(sum_by_code(codes, values, 7), values @ indicator.T)
    assert_allclose(sum_by_code(codes, values[0], 7), indicator @ values[0])
    assert_array_equal(sum_by_code(codes, None, 7), indicator.sum(axis=1), strict=True)


def test_sum_by_code_returns_float_zeros_without_rows():
    assert_array_equal(sum_by_code(np.zeros(0, np.intp), np.zeros(0), 2), np.zeros(2), strict=True)


def test_sum_sorted_groups_sums_along_last_axis():
    actual = sum_sorted_groups(np.arange(10.0).reshape(2, 5), np.array([0, 2, 3]))
    assert_array_equal(actual, [[1, 2, 7], [11, 7, 17]])


def test_group_indicator_applies_weights_and_mask():
    codes, (weights, *_), indicator = make_grouped_rows(7)
    is_included = weights > 0
    assert_array_equal(build_group_indicator(codes, 7).toarray(), indicator)
    actual = build_group_indicator(codes[is_included], 7, weights[is_included], is_included)
    assert_array_equal(actual.toarray(), indicator * weights * is_included)


@pytest.mark.parametrize("group_count", [5, 50, 500])
def test_merged_block_sums_equal_sums_over_all_rows(group_count):
    codes, values, indicator = make_grouped_rows(group_count)
    blocks = (sum_by_group(codes[rows], [None, *values[:, rows]], group_count) for rows in np.split(np.arange(60), 6))
    assert_allclose(reduce(merge_sums, blocks).sums, np.vstack([np.ones(60), values]) @ indicator.T)
