"""R factor updates, merges and rank detection, against NumPy and against columns of known rank."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from transreg.linalg import group_means
from transreg.linalg.householder import compute_r_factor, merge_r_factors
from transreg.linalg.r_factor import RFactor, create_identity_centring, solve_r_factor
from transreg.linalg.rank import reduce_rank


def make_r_factor(matrix):
    return RFactor(
        compute_r_factor(matrix), matrix.shape[1] - 1, len(matrix), create_identity_centring(matrix.shape[1])
    )


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (2, 5), (9000, 9), (300, 40), (200, 140)])
def test_merged_r_factors_preserve_cross_products(shape):
    x = np.random.default_rng(1).normal(size=shape)
    r = merge_r_factors(compute_r_factor(x[::3]), compute_r_factor(np.delete(x, np.s_[::3], axis=0)))
    assert not np.tril(r, -1).any()
    assert_allclose(r.T @ r, x.T @ x, atol=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_dependent_columns_are_aliased(seed):
    rng = np.random.default_rng(seed)
    size, width = rng.integers(3, 40), rng.integers(1, 14)
    x, dependent = rng.normal(size=(size, width + 1)), rng.random(width) < 0.3
    for column in np.flatnonzero(dependent):
        x[:, column] = x[:, :column] @ rng.integers(-2, 3, column)
    is_estimable = ~dependent & (np.cumsum(~dependent) <= size)
    x[:, :-1] *= 10.0 ** rng.integers(-30, 30, width)
    solution = solve_r_factor(make_r_factor(x))
    assert solution.is_estimable.tolist() == is_estimable.tolist()
    scales = np.linalg.norm(x[:, :-1][:, is_estimable], axis=0)
    expected = np.linalg.lstsq(x[:, :-1][:, is_estimable] / scales, x[:, -1], rcond=None)[0]
    assert_allclose(solution.coefficients[is_estimable] * scales, expected, rtol=1e-8)


def test_selected_columns_give_submodel_solution():
    x = np.random.default_rng(2).normal(size=(30, 6))
    solution = solve_r_factor(make_r_factor(x).select_columns(np.array([3, 0, 4])))
    expected, rss, *_ = np.linalg.lstsq(x[:, [3, 0, 4]], x[:, -1], rcond=None)
    assert_allclose([*solution.coefficients, solution.rss], [*expected, *rss])


def test_merged_group_means_match_cell_means_and_within_cross_products():
    rng = np.random.default_rng(3)
    x, weights, cells = rng.normal(size=(3, 200)), rng.random(200), np.sort(rng.integers(5, size=200))
    halves = (
        group_means.compute_group_means(x[:, rows].copy(), weights[rows], cells[rows], 5) for rows in np.s_[:90, 90:]
    )
    merged = group_means.merge_group_means(*halves)
    means = np.array([np.average(x[:, cells == cell], 1, weights[cells == cell]) for cell in range(5)]).T
    within = x - means[:, cells]
    assert_allclose(merged.means, means)
    assert_allclose(merged.within.T @ merged.within, (within * weights) @ within.T)


def test_subnormal_pivot_is_aliased_without_warning():
    reduction = reduce_rank(np.diag([1.0, 1e-320, 1.0]), np.array([1e-16, 0.0, 1e-16]), 2)
    assert reduction.is_estimable.tolist() == [True, False, True]
