"""Breakpoints, against R's segmented, exhaustive search and the delta method written out."""

import json
import re
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import transreg as tr
from transreg import TransregError, TransregWarning, coef, datasets, deviance, df_residual, lm, segmented
from transreg.estimators.linear import breakpoints as breaks

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "choose.json").read_text())


def find_minimum_rss(x, others, y, count):
    """Return the minimum RSS by exhaustive search, with each breakpoint at or between values of `x`."""
    values, best = np.unique(x), np.inf
    for gaps in combinations(range(1, len(values) - 2), count):
        for sides in product(([0], [1], [0, 1]), repeat=count) if (np.diff(gaps) > 1).all() else ():
            knots = np.concatenate([values[gap + np.array(side)] for gap, side in zip(gaps, sides, strict=True)])
            columns = np.column_stack([np.maximum(x[:, None] - knots, 0), others])
            beta = np.linalg.lstsq(columns, y, rcond=None)[0]
            if all(pair[0] * pair[-1] >= 0 for pair in np.split(beta, np.cumsum([*map(len, sides)]))[:-1]):
                best = min(best, np.sum((y - columns @ beta) ** 2))
    return best


def make_segmented_data(seed, size, noise=1.0):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(0, 10, size), rng.normal(size=size)
    return pd.DataFrame({"x": x, "z": z, "y": 5 + x + 1.5 * np.maximum(x - 6, 0) + z + rng.normal(0, noise, size)})


@pytest.mark.parametrize("case", RECORDED["segmented"], ids=lambda case: case["formula"])
def test_matches_r(case):
    model = segmented(lm(case["formula"], datasets.load(case["data"]), weights=case["weights"]), case["variable"])
    assert_allclose(model.breakpoints[["estimate", "std_error"]].T, [case["estimate"], case["std_error"]], rtol=1e-6)
    assert_allclose(tr.tidy(model)[["estimate", "std_error"]].T, [case["coef"], case["errors"]], rtol=1e-6)
    assert_allclose([deviance(model), df_residual(model), tr.aic(model)], [case["deviance"], case["df"], case["aic"]])


@pytest.mark.parametrize(
    ("count", "size", "seed"), [(1, 40, seed) for seed in range(12)] + [(2, 16, 0), (2, 16, 1), (2, 16, 2), (3, 11, 3)]
)
def test_finds_the_global_optimum_even_in_noise(count, size, seed):
    rng = np.random.default_rng(seed)
    x = [rng.uniform(0, 10, size), np.exp(rng.normal(0, 3, size)), rng.integers(0, 25, size) * 1.0][seed % 3]
    z, y, intercept = rng.normal(size=size), rng.normal(size=size), int(seed % 4 != 1)
    model = segmented(lm(f"y ~ {intercept} + x + z", {"x": x, "y": y, "z": z}), "x", count)
    assert deviance(model) == pytest.approx(find_minimum_rss(x, np.column_stack([x, z, x * 0 + intercept]), y, count))


@pytest.mark.parametrize("noise", [0.01, 1, 100])
def test_binned_search_matches_exhaustive_sweep(monkeypatch, noise):
    model = lm("y ~ x + z", make_segmented_data(2, 40_000, noise))
    monkeypatch.setattr(breaks, "_MAX_NEW_EDGES", 128)
    binned = segmented(model, "x")
    monkeypatch.setattr(breaks, "_MAX_NEW_EDGES", 10**5)
    assert_allclose(binned.breakpoints, segmented(model, "x").breakpoints, rtol=1e-7)


def test_deviance_is_below_local_optimum_of_r():
    cars = datasets.load("mtcars")
    x, actual = cars["wt"].to_numpy(), deviance(segmented(lm("mpg ~ wt", cars), "wt"))
    assert actual == pytest.approx(find_minimum_rss(x, np.vander(x, 2), cars["mpg"].to_numpy(), 1))
    assert actual < RECORDED["local_optimum"]["deviance"] - 0.1


def test_standard_errors_include_breakpoint_uncertainty():
    data = make_segmented_data(4, 80).assign(w=lambda d: 1 + d["x"] / 5)
    model = segmented(lm("y ~ x + z", data, weights="w"), "x")
    (knot,), root = model.breakpoints["estimate"], np.sqrt(data["w"].to_numpy())
    gradient = np.column_stack([np.ones(80), data["x"], data["z"], np.maximum(data["x"] - knot, 0), data["x"] > knot])
    inverse = np.linalg.pinv(gradient * root[:, None])
    covariance = inverse @ inverse.T * deviance(model) / 75
    variances = np.einsum("ij,jk,ik->i", gradient, covariance, gradient)
    assert_allclose(tr.vcov(model), covariance[:4, :4])
    assert_allclose(tr.predict(model, data, se_fit=True)["se_fit"] ** 2, variances)
    assert tr.hatvalues(model).sum() == pytest.approx(5)
    scores = inverse * root * tr.residuals(model).to_numpy()
    assert_allclose(tr.vcov(model, type="HC0"), (scores @ scores.T)[:4, :4])
    assert tr.compare(model).to_frame()["df"].item() == 6
    assert "Estimated breakpoint in x" in str(tr.summary(model))


@pytest.mark.parametrize("seed", range(8))
def test_interval_inverts_f_test(seed):
    data = make_segmented_data(seed, 40, 1 + seed / 2).round({"x": seed % 2 * 3}).assign(w=lambda d: 1 + d["z"] ** 2)
    model = segmented(lm("y ~ x + z", data, weights="w"), "x")
    x, root, t = data["x"].to_numpy(), np.sqrt(data["w"].to_numpy()), stats.t.ppf(0.975, 35)
    grid = np.linspace(x.min(), x.max(), 1001)[1:-1]
    designs = (np.array([x**0, x, data["z"], np.maximum(x - knot, 0)]) * root for knot in grid)
    squares = np.array([np.linalg.lstsq(design.T, data["y"] * root, rcond=None)[1][0] for design in designs])
    accepted = grid[squares <= deviance(model) * (1 + t * t / 35)]
    estimate, error, *bounds = model.breakpoints.iloc[0]
    assert_allclose(
        bounds, [min(accepted[0], estimate - t * error), max(accepted[-1], estimate + t * error)], atol=0.011
    )


def test_a_saved_model_keeps_the_interval(tmp_path):
    model = segmented(lm("y ~ x + z", make_segmented_data(1, 100, 3)), "x")
    _, error, low, high = model.breakpoints.iloc[0]
    assert high - low > 4.1 * error
    tr.save(model, tmp_path / "m.json")
    assert_allclose(tr.load(tmp_path / "m.json").breakpoints, model.breakpoints)


def test_a_break_in_a_date_is_printed_as_a_date():
    day = np.arange(60)
    y = np.maximum(day - 40, 0) + np.resize([1, -1, -1, 1], 60) * 2
    model = segmented(lm("y ~ day", {"y": y, "day": pd.date_range("2020-01-01", periods=60)}), "day")
    assert re.search(r"in day: 2020-02-10 \(standard error [.\d]+ days\)", str(model))


@pytest.mark.parametrize(("size", "noise"), [(200, 0.7), (100, 3)], ids=["clear", "faint"])
def test_interval_coverage_is_near_nominal(size, noise):
    tables = [
        segmented(lm("y ~ x + z", make_segmented_data(seed, size, noise)), "x").breakpoints for seed in range(300)
    ]
    intervals = pd.concat(tables)
    assert 0.91 <= ((intervals["conf_low"] < 6) & (intervals["conf_high"] > 6)).mean() <= 0.98


def test_recovers_exact_breakpoints_with_large_offset():
    x = np.arange(60.0)
    y = x - 3 * np.maximum(x - 10.25, 0) + 4 * np.maximum(x - 30, 0) - 5 * np.maximum(x - 47.5, 0)
    with pytest.warns(TransregWarning, match="perfect"):
        model = segmented(lm("y ~ t", {"t": x + 1.7e9, "y": y}), "t", 3)
    assert_allclose(model.breakpoints["estimate"] - 1.7e9, [10.25, 30, 47.5], atol=1e-6)
    assert_allclose(coef(model).iloc[1:], [1, -3, 4, -5])


def test_update_reestimates_breakpoints():
    data, other = make_segmented_data(5, 150), make_segmented_data(6, 150)
    model = segmented(lm("y ~ x", data), "x")
    assert_allclose(tr.update(model, ". ~ . + z").breakpoints, segmented(lm("y ~ x + z", data), "x").breakpoints)
    assert_allclose(tr.update(model, data=other).breakpoints, segmented(lm("y ~ x", other), "x").breakpoints)
    assert tr.update(model, ". ~ x").breakpoints.empty
    assert segmented(segmented(model, "x", 2), "x").formula == model.formula
    with pytest.warns(TransregWarning, match="taken as known"):
        assert tr.update(model, ". ~ . * z").breakpoints.empty


def test_two_variables_and_a_power_reach_a_joint_optimum():
    data = make_segmented_data(7, 300, 0.3).assign(y=lambda d: (d["y"] + 2 * np.maximum(d["z"], 0)) ** 2)
    model = segmented(segmented(lm("boxcox(y) ~ x + z", data), "x"), "z")
    env = dict(zip("abk", [*model.breakpoints["estimate"], model.power.estimate], strict=True))
    assert_allclose(list(env.values()), [6, 0, 0.5], atol=0.15)
    assert df_residual(model) == 293
    conditional = segmented(lm("boxcox(y, k) ~ x + z + hinge(z, b)", data, env=env), "x")
    assert conditional.breakpoints["estimate"].item() == pytest.approx(env["a"], abs=1e-5)


@pytest.mark.parametrize(
    ("formula", "arguments", "pattern"),
    [
        ("mpg ~ wt", ("hp",), "not a predictor"),
        ("mpg ~ poly(wt, 2)", ("wt",), r"only within poly\(wt, 2\)"),
        ("mpg ~ cyl", ("cyl",), "3 distinct values"),
        ("mpg ~ wt", ("wt", 0), "how many"),
        ("mpg ~ wt", ("wt", 2.5), r"hinge\(wt, place\)"),
        ("mpg ~ wt + factor(hp)", ("wt", 5), "degrees of freedom"),
    ],
)
def test_rejects_invalid_arguments(formula, arguments, pattern):
    with pytest.raises(TransregError, match=pattern):
        segmented(lm(formula, datasets.load("mtcars")), *arguments)
