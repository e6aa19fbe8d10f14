"""Invariance to block size, thread count, row order and prediction batch size, and scaling to large inputs."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

import transreg as tr
from transreg.matrix.fitting_data import FittingData
from transreg.passes.threads import serial_blas

FORMULAS = [
    "log(y) ~ poly(x, 3) + ns(z, 6) + I(x^4) + g",
    "y ~ bs(x, 5):g + cut(z, 4) - 1",
    "sqrt(y) ~ I((x - median(x))^2) * scale(z) + offset(x / 10)",
    "y ~ x + many",
    "y ~ many * g + ns(x, 2)",
    "y ~ 0 + z + many + many:x",
]


def simulate_data(row_count, seed=1):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(1, 9, row_count), rng.normal(size=row_count).round(1)
    data = pd.DataFrame(
        {"y": np.exp(x / 5 + rng.normal(size=row_count)), "x": x, "z": z, "w": rng.integers(4, size=row_count)}
    )
    data["g"] = rng.choice(["b", "a", "C"], row_count)
    data["many"] = pd.Categorical(rng.integers(30, size=row_count))
    return data.mask(rng.random(data.shape) < 0.01)


def compute_fit_results(formula, data, weights="w"):
    """Return the coefficients, their variances and the index-sorted residuals as one array."""
    model = tr.lm(formula, data, weights=weights)
    return np.concatenate([tr.coef(model), np.diag(tr.vcov(model)), tr.residuals(model).sort_index()])


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("weights", [None, "w"])
def test_fit_matches_dense_pseudoinverse_solution(formula, weights):
    data = simulate_data(1500)
    model = tr.lm(formula, data, weights=weights)
    x = tr.model_matrix(model)
    sqrt_weights = np.sqrt(data.w[x.index].to_numpy()) if weights else np.ones(len(x))
    y = tr.model_matrix(f"~ 0 + I({formula.partition(' ~')[0]})", data).iloc[:, 0][x.index]
    if "offset" in formula:
        y -= data.x[x.index] / 10
    pseudoinverse = np.linalg.pinv(x.to_numpy() * sqrt_weights[:, None])
    assert_allclose(tr.coef(model), pseudoinverse @ (y * sqrt_weights), rtol=1e-8, atol=1e-10)
    assert_allclose(tr.residuals(model), y - x @ (pseudoinverse @ (y * sqrt_weights)), atol=1e-9)
    assert_allclose(np.diag(tr.vcov(model)), tr.sigma(model) ** 2 * (pseudoinverse**2).sum(axis=1), rtol=1e-8)


@pytest.mark.parametrize("formula", FORMULAS)
def test_fit_is_invariant_to_block_size_thread_count_and_row_order(formula, monkeypatch, set_block_rows):
    data = simulate_data(1500)
    expected = compute_fit_results(formula, data)
    assert_allclose(compute_fit_results(formula, data.sample(frac=1, random_state=2)), expected, rtol=1e-8, atol=1e-10)
    set_block_rows(64)
    assert_allclose(compute_fit_results(formula, data.sort_values(["many", "x"])), expected, rtol=1e-8, atol=1e-10)
    results_by_thread_count = []
    for thread_count in "13":
        monkeypatch.setenv("TRANSREG_THREADS", thread_count)
        results_by_thread_count.append(compute_fit_results(formula, data))
    assert_allclose(results_by_thread_count[0], expected, rtol=1e-8, atol=1e-10)
    assert_array_equal(*results_by_thread_count)


@pytest.mark.parametrize("formula", FORMULAS)
def test_single_row_prediction_matches_batch_prediction(formula):
    data = simulate_data(1500)
    model = tr.lm(formula, data)
    batch = tr.predict(model, data, interval="prediction")
    single_row_predictions = pd.concat(
        tr.predict(model, data.iloc[[row]], interval="prediction") for row in range(0, 1500, 37)
    )
    assert_allclose(single_row_predictions, batch.iloc[::37], rtol=1e-11, atol=1e-12)
    assert_allclose(batch.fit[tr.fitted(model).index], tr.fitted(model), rtol=1e-11, atol=1e-12)


def test_row_warning_does_not_propagate_to_next_call():
    model = tr.lm(FORMULAS[0], simulate_data(200), weights="w")
    with pytest.warns(tr.TransregWarning, match="weight of zero"):
        tr.fitted(model, scale="original", target="mean")
    assert tr.residuals(model).notna().all()


@pytest.mark.parametrize("formula", FORMULAS[:3])
def test_frame_cache_does_not_change_fit(formula, monkeypatch, set_block_rows):
    set_block_rows(256)
    expected = compute_fit_results(formula, simulate_data(1500))
    # The cache limit is a dataclass default, bound at import, so patching the module constant would have no effect.
    keyword_defaults = FittingData.__init__.__kwdefaults__
    (cache_limit_name,) = keyword_defaults
    monkeypatch.setitem(keyword_defaults, cache_limit_name, 0)
    assert_array_equal(compute_fit_results(formula, simulate_data(1500)), expected)


def test_concurrent_fits_match_serial_fits_and_restore_blas_threads():
    datasets = [simulate_data(40_000, seed) for seed in range(6)]
    expected = [compute_fit_results(FORMULAS[0], data) for data in datasets]
    initial_thread_pools = threadpool_info()
    with ThreadPoolExecutor(3) as pool:
        assert_array_equal(
            *map(np.concatenate, (list(pool.map(compute_fit_results, FORMULAS[:1] * 6, datasets)), expected))
        )
    assert threadpool_info() == initial_thread_pools


def test_blas_thread_count_is_restored_when_last_thread_exits_context():
    initial_thread_pools = threadpool_info()
    with ThreadPoolExecutor(1) as executor:
        with serial_blas:
            executor.submit(serial_blas.__enter__).result()
        assert {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"} == {1}
        executor.submit(serial_blas.__exit__).result()
    assert threadpool_info() == initial_thread_pools


def test_design_matrix_is_never_materialised(monkeypatch):
    monkeypatch.setenv("TRANSREG_THREADS", "2")
    data = simulate_data(1_000_000).astype({"g": "category"})
    tracemalloc.start()
    try:
        model = tr.lm(FORMULAS[0], data)
        residuals = tr.residuals(model)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    baseline_bytes = data[["y", "x", "z", "g"]].memory_usage().sum() + residuals.memory_usage()
    assert peak_bytes - baseline_bytes < 8 * len(data) * len(tr.coef(model)) / 4


def test_formula_with_two_thousand_explicit_terms_recovers_slopes():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(2050, 2000))
    slopes = rng.normal(size=2000)
    data = pd.DataFrame(x).add_prefix("x").assign(y=x @ slopes + 1e-6 * rng.normal(size=2050))
    assert_allclose(tr.coef(tr.lm(f"y ~ {' + '.join(data.columns[:-1])}", data))[1:], slopes, atol=1e-5)


def test_factor_with_fifteen_hundred_levels_recovers_group_means():
    data = pd.DataFrame({"y": np.random.default_rng(4).normal(size=3000), "g": np.arange(3000) % 1500})
    assert_allclose(tr.coef(tr.lm("y ~ factor(g) - 1", data)), data.groupby("g").y.mean(), atol=1e-12)
