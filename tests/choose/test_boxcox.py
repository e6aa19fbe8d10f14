"""Powers of the response, against R's likelihood by its definition and against car."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from transreg import TransregError, aic, boxcox, compare, datasets, df_residual, fitted, lm, log_lik, predict, summary

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "choose.json").read_text())["powers"]


def load_dataset(name):
    data = datasets.load(name)
    return data.assign(centred=data["Ozone"] - 30) if name == "airquality" else data


@pytest.fixture
def cars():
    return datasets.load("cars")


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["formula"])
def test_matches_r(case):
    data, (left, right) = load_dataset(case["data"]), case["formula"].split("~")
    actual = boxcox(lm(case["formula"], data, weights=case["weights"]), case["family"], level=0.9)
    assert_allclose([actual.estimate, *actual.conf_int], [case["estimate"], *case["conf_int"]], atol=5e-7)
    assert actual.log_lik == pytest.approx(case["log_lik"], rel=1e-8)
    assert case["car"] is None or actual.estimate == pytest.approx(case["car"], abs=1e-5)
    model = lm(f"{case['family']}({left}) ~ {right}", data, weights=case["weights"])
    assert model.power.estimate == pytest.approx(case["estimate"], abs=5e-7)


def test_estimated_power_is_frozen_counted_and_printed(cars):
    model = lm("boxcox(dist) ~ speed", cars)
    known = lm("boxcox(dist, k) ~ speed", cars, env={"k": RECORDED[0]["estimate"]})
    assert_allclose(fitted(model), fitted(known), rtol=1e-6)
    assert (df_residual(model), aic(model)) == (48, pytest.approx(-2 * log_lik(model) + 2 * 4))
    assert compare(model).to_frame()["log_lik"].item() == pytest.approx(RECORDED[0]["log_lik"])
    assert "Box-Cox lambda: 0.4306" in str(summary(model))
    assert predict(pickle.loads(pickle.dumps(model)), cars).equals(predict(model, cars))


def test_profile_is_the_likelihood_of_each_refit(cars):
    actual = boxcox(lm("dist ~ speed", cars))
    subsample = actual.profile.iloc[::25]
    assert_allclose(
        compare(*map(actual.refit, subsample["power"])).to_frame()["log_lik"], subsample["log_lik"], rtol=1e-8
    )
    assert actual.profile["power"].is_monotonic_increasing
    assert "simplest response inside the interval is sqrt(dist)" in str(actual)


@pytest.mark.parametrize(
    ("formula", "family", "power", "expected"),
    [
        ("dist ~ speed", "boxcox", None, "sqrt(dist) ~ speed"),
        ("boxcox(dist) ~ speed", "boxcox", None, "sqrt(dist) ~ speed"),
        ("boxcox(lambda = 2, dist) ~ speed", "boxcox", 1 / 3, "dist^(1/3) ~ speed"),
        ("dist + 1 ~ speed", "boxcox", -1, "1/(dist + 1) ~ speed"),
        ("dist ~ speed - 1", "boxcox", None, "boxcox(dist, 0.5) ~ speed - 1"),
        ("dist ~ .", "yeojohnson", None, "yeojohnson(dist, 0.5) ~ speed"),
    ],
)
def test_refit_uses_simplest_equivalent_left_side(cars, formula, family, power, expected):
    assert boxcox(lm(formula, cars), family).refit(power).formula == expected


@pytest.mark.parametrize(("times", "root"), [(1e120, 1), (1e-120, 1), (1, 50), (1, -50), (1, 0.05), (1e9, 1e4)])
def test_estimate_is_equivariant_under_scaling_and_powers(cars, times, root):
    # A power p of y is the power p * root of y^(1/root), in any units.
    actual = boxcox(lm("y ~ speed", cars.assign(y=times * cars["dist"] ** (1 / root))), level=0.9)
    expected = root * np.array([RECORDED[0]["estimate"], *RECORDED[0]["conf_int"][:: int(np.sign(root))]])
    assert_allclose([actual.estimate, *actual.conf_int], expected, rtol=1e-6)


def test_many_blocks_with_zero_weights_and_a_subset():
    rng = np.random.default_rng(1)
    x, w = rng.uniform(1, 9, 70_000), rng.integers(0, 3, 70_000)
    y = np.where(w > 0, (2 + x + rng.normal(0, 0.3, len(x))) ** (1 / 0.7), 1e200)
    data, used = pd.DataFrame({"x": x, "y": y, "w": w}), (w > 0) & (x > 2)
    x, y, w = x[used], y[used], w[used]

    def compute_deviance(power):
        rss = np.polyfit(x, y**power / power, 1, w=np.sqrt(w), full=True)[1][0]
        return np.log(rss) - 2 * (power - 1) * np.log(y).mean()

    expected = optimize.minimize_scalar(compute_deviance, (0.5, 0.9)).x
    assert lm("boxcox(y) ~ x", data, weights="w", subset="x > 2").power.estimate == pytest.approx(expected, abs=1e-6)


def test_noiseless_data_gives_exact_power():
    x = np.arange(1.0, 21)
    actual = boxcox(lm("y ~ x", {"x": x, "y": np.exp(x / 5)}))
    assert (actual.estimate, actual.rounded) == (0, 0)


def test_rejects_invalid_arguments(cars):
    model = lm("dist ~ speed", cars)
    for call, pattern in [
        (lambda: boxcox(lm("dist - 2 ~ speed", cars)), r"zero or negative in 1 row \(0\).*yeojohnson"),
        (lambda: lm("boxcox(dist - 2) ~ speed", cars), "yeojohnson"),
        (lambda: lm("boxcox(y) ~ speed", cars.assign(y=3)), "constant"),
        (lambda: lm("boxcox(y) ~ g", {"y": [1, 1, 2, 2], "g": list("aabb")}), "every power"),
        (lambda: lm("boxcox(1e40 / dist) ~ speed", cars), "Change its units"),
        (lambda: lm("log(boxcox(dist)) ~ speed", cars), "whole left side"),
        (lambda: lm("boxcox(dist) ~ speed", cars[:3]), "degrees of freedom"),
        (lambda: boxcox(model, family="bc"), "family"),
        (lambda: boxcox(model, level=95), "level"),
        (lambda: boxcox(model).refit("log"), "must be a number"),
        (lambda: boxcox(cars["dist"]), "needs a model"),
    ]:
        with pytest.raises(TransregError, match=pattern):
            call()
