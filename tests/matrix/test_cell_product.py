"""Robust errors of a model with a wide factor, which are summed by cell, match the dense formulas."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg.matrix.cell_product import CellProduct


def test_sums_match_the_dense_product():
    rng = np.random.default_rng(0)
    matrix, columns, table = rng.normal(size=(9, 3)), rng.normal(size=(3, 80)), rng.normal(size=(9, 7))
    columns[0], codes, groups, weights = 1, rng.integers(6, size=80), rng.integers(4, size=80), rng.random(80)
    product, q = CellProduct.from_columns(matrix, columns, table, codes), matrix @ columns + table[:, codes]
    assert_allclose(product.compute_squared_norms(), (q * q).sum(axis=0))
    assert_allclose(product.compute_cross_product(weights), q * weights @ q.T)
    assert_allclose(product.sum_squares_by_group(groups, 4, weights), np.eye(4)[groups].T * weights @ (q * q).T)


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ g", "y ~ 0 + g"])
def test_hc3_matches_the_dense_formula(formula):
    rng = np.random.default_rng(1)
    level, weights = np.arange(300) % 30, rng.uniform(0.5, 2, 300)
    data = pd.DataFrame({"g": pd.Categorical(level), "x": level + rng.normal(0, 0.01, 300), "y": rng.normal(size=300)})
    model = tr.lm(formula, data, weights=weights)
    q, r = np.linalg.qr(np.asarray(tr.model_matrix(model)) * np.sqrt(weights)[:, None])
    changes = np.linalg.solve(r, q.T * np.asarray(tr.residuals(model)) * np.sqrt(weights) / (1 - (q * q).sum(axis=1)))
    assert_allclose(tr.vcov(model, "HC3"), changes @ changes.T, rtol=1e-8, atol=1e-12)
