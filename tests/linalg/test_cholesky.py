"""Fits on both sides of the switch from Cholesky to Householder QR, against exact integer arithmetic."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import transreg as tr
from transreg.linalg import cholesky

ROW_COUNT = 9000


@pytest.fixture
def qr_calls(monkeypatch):
    """Return a list that gets the shape of each chunk, but not of a sample, that is factorised by Householder QR."""
    calls, factorize = [], cholesky.factorize_columns

    def record_call(columns):
        if columns.shape[1] >= 2048:
            calls.append(columns.shape)
        return factorize(columns)

    monkeypatch.setattr(cholesky, "factorize_columns", record_call)
    return calls


def generate_data(gap, noise):
    """Return integer columns in which z differs from x by the fraction `gap`, and y has the relative `noise`."""
    x, u, e = np.random.default_rng(0).normal(size=(3, ROW_COUNT)) * 2**40
    x, z = x.round(), (x + gap * u).round()
    return {"x": x, "z": z, "y": (2**40 + x + 2 * z + noise * e).round()}


def solve_exactly(data):
    columns = np.array([np.ones(ROW_COUNT), data["x"], data["z"], data["y"]]).astype(np.int64).astype(object)
    with mpmath.workdps(120):
        gram = mpmath.matrix((columns @ columns.T).tolist())
        inverse = gram[:3, :3] ** -1
        coefficients = inverse * gram[:3, 3]
        variance = (gram[3, 3] - (gram[3, :3] * coefficients)[0]) / (ROW_COUNT - 3)
        return [float(b) for b in coefficients], [float(mpmath.sqrt(variance * inverse[j, j])) for j in range(3)]


@pytest.mark.parametrize(
    ("gap", "noise", "uses_qr", "rtol"),
    [
        (1, 1, False, 1e-13),
        (0.012, 1, False, 1e-11),
        (0.008, 1, True, 1e-12),
        (1e-6, 1, True, 1e-9),
        (1, 0.045, False, 1e-11),
        (1, 0.03, True, 1e-13),
        (1, 1e-7, True, 1e-8),
    ],
)
def test_digits_survive_on_both_sides_of_switch(qr_calls, set_block_rows, gap, noise, uses_qr, rtol):
    set_block_rows(5000)
    data = generate_data(gap, noise)
    table, (coefficients, errors) = tr.tidy(tr.lm("y ~ x + z", data)), solve_exactly(data)
    assert len(qr_calls) == 2 * uses_qr
    assert_allclose(table["estimate"], coefficients, rtol=rtol)
    assert_allclose(table["std_error"], errors, rtol=rtol)


def test_dependence_within_chunks_needs_no_qr_and_threads_change_no_bit(qr_calls, set_block_rows, monkeypatch):
    set_block_rows(2500)
    data = generate_data(1, 1)
    data["z"][:4500] = data["x"][:4500]
    tables = []
    for thread_count in "13":
        monkeypatch.setenv("TRANSREG_THREADS", thread_count)
        tables.append(tr.tidy(tr.lm("y ~ x + z", data))[["estimate", "std_error"]].T)
    assert not qr_calls
    assert_array_equal(*tables)
    assert_allclose(tables[0], solve_exactly(data), rtol=1e-13)


def test_pass_is_repeated_with_qr_if_sample_is_misleading(qr_calls, set_block_rows, monkeypatch):
    semidefinite_calls, factorize = [], cholesky.factorize_semidefinite
    monkeypatch.setattr(cholesky, "factorize_semidefinite", lambda x: semidefinite_calls.append(x) or factorize(x))
    set_block_rows(5000)
    data = generate_data(1e-3, 1)
    data["x"][1] = data["z"][1] = 2**60  # a row that the sample omits
    data["z"][::17] += 2**40
    table = tr.tidy(tr.lm("y ~ x + z", data))
    assert len(semidefinite_calls) == len(qr_calls) == 1  # the first block, in the first and the second pass
    assert_allclose(table[["estimate", "std_error"]].T, solve_exactly(data), rtol=1e-9)


@pytest.mark.parametrize("sort_column", ["x", "g"])
def test_sorted_data_needs_no_qr(qr_calls, set_block_rows, sort_column):
    set_block_rows(2500)
    x, g, e = np.random.default_rng(1).uniform(0, 3, (3, ROW_COUNT))
    data = pd.DataFrame({"x": x, "g": pd.Categorical(g.astype(int)), "y": np.sin(x) + e}).sort_values(sort_column)
    model = tr.lm("y ~ ns(x, 5) + g", data)
    assert not qr_calls
    expected = np.linalg.lstsq(tr.model_matrix(model).to_numpy(), data["y"])[0]
    assert_allclose(tr.coef(model), expected, atol=1e-12)


def test_rank_and_perfect_fit_are_decided_by_qr():
    data = generate_data(1, 1)
    with pytest.warns(tr.TransregWarning, match="no coefficient can be estimated for I"):
        tr.lm("y ~ x + z + I(x / 3 - z / 7)", data)
    with pytest.warns(tr.TransregWarning, match="essentially perfect"):
        tr.lm("I(x / 3 - z / 7) ~ x + z", data)


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_columns_whose_squares_leave_float_range(scale):
    data = generate_data(1, 1)
    model = tr.lm("y ~ x + z", {**data, "x": data["x"] * scale})
    assert_allclose(tr.coef(model) * [1, scale, 1], solve_exactly(data)[0], rtol=1e-13)
