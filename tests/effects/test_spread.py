"""Calibrated prediction intervals and means against known distributions, and the warning about extrapolation."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import transreg as tr

X = np.array([0.1, 0.5, 0.9])
INTERVAL = {"interval": "prediction", "level": 0.9}
MEAN = {"scale": "original", "target": "mean"}
CARS = tr.datasets.load("cars")


def draw_data(distribution, row_count=20_000, seed=0):
    """Return uniform x, and y from the frozen SciPy `distribution(x)`."""
    rng = np.random.default_rng(seed)
    x = rng.random(row_count)
    return pd.DataFrame({"x": x, "y": distribution(x).rvs(random_state=rng)})


def compute_tails(band, distribution):
    """Return P(y < lwr) and P(y > upr)."""
    return np.array([distribution.cdf(band["lwr"] - 1e-9), distribution.sf(band["upr"] + 1e-9)])


def build_skewed(x):
    return stats.gamma(4, loc=2 * x - 2 * (0.3 + 0.9 * x), scale=(0.3 + 0.9 * x) / 2)


@pytest.mark.parametrize(
    ("formula", "family", "distribution"),
    [
        ("y ~ x", None, build_skewed),
        ("y ~ ns(x, 3)", None, lambda x: stats.norm(np.sin(3 * x), 0.2 + abs(x - 0.5))),
        ("y ~ x", None, lambda x: stats.norm(4 * x**2, 0.3)),
        ("y ~ x", "Gamma", lambda x: stats.lognorm(0.3 + 0.4 * x, scale=np.exp(x))),
        ("y ~ x", "poisson", lambda x: stats.nbinom(3, 3 / (3 + np.exp(5 + x)))),
    ],
)
def test_each_tail_holds_its_share(formula, family, distribution):
    data = draw_data(distribution)
    model = tr.lm(formula, data, vcov="HC3") if family is None else tr.glm(formula, data, family, "log")
    assert_allclose(compute_tails(tr.predict(model, {"x": X}, **INTERVAL), distribution(X)), 0.05, atol=0.016)


def test_coverage_holds_at_30_rows():
    models = (tr.lm("y ~ x", draw_data(lambda x: stats.expon(2 * x - 1), 30, seed)) for seed in range(60))
    bands = (tr.predict(model, {"x": X}, method="calibrated", **INTERVAL) for model in models)
    misses = np.mean([compute_tails(band, stats.expon(2 * X - 1)).sum(axis=0) for band in bands], axis=0)
    assert ((misses > 0.05) & (misses < 0.11)).all()  # with so few rows, the short tail is conservative


def test_count_interval_matches_poisson_quantiles():
    model = tr.glm("y ~ x", draw_data(lambda x: stats.poisson(np.exp(4 * x - 1))), "poisson")
    bounds = tr.predict(model, {"x": X}, **INTERVAL)[["lwr", "upr"]].to_numpy().T
    assert_allclose(bounds, stats.poisson.ppf([[0.05], [0.95]], np.exp(4 * X - 1)))


def test_proportion_interval_matches_binomial_quantiles():
    data = draw_data(lambda x: stats.binom(20, stats.logistic.cdf(6 * x - 3)))
    band = tr.predict(tr.glm("cbind(y, 20 - y) ~ x", data, "binomial"), {"x": X}, weights=20, **INTERVAL)
    successes = 20 * band[["lwr", "upr"]].to_numpy().T
    assert_allclose(successes, successes.round())
    assert_allclose(successes, stats.binom.ppf([[0.05], [0.95]], 20, stats.logistic.cdf(6 * X - 3)), atol=1 + 1e-9)


@pytest.mark.parametrize("are_precisions", [True, False])
def test_interval_learns_whether_weights_are_precisions(are_precisions):
    rng = np.random.default_rng(1)
    x, w = rng.random(8000), rng.choice([1.0, 4, 9], 8000)
    data = {"x": x, "w": w, "y": x + rng.normal(size=8000) / (np.sqrt(w) if are_precisions else 1)}
    band = tr.predict(tr.lm("y ~ x", data, weights="w", vcov="HC1"), {"x": [0.5] * 2, "w": [1, 9]}, **INTERVAL)
    assert_allclose(band["upr"] - band["lwr"], 3.29 / np.array([1, 3 if are_precisions else 1]), rtol=0.07)


def test_absorbed_model_has_calibrated_interval():
    data = draw_data(build_skewed, 4000).assign(g=np.arange(4000) % 400)
    band = tr.predict(tr.lm("y ~ x | g", data[:3200], cluster="g"), data[3200:], **INTERVAL)
    assert data.y[3200:].between(band["lwr"], band["upr"]).mean() == pytest.approx(0.9, abs=0.03)


def test_interval_of_non_negative_response_stops_at_zero():
    assert tr.predict(tr.lm("dist ~ speed", CARS), {"speed": [4]}, method="calibrated", **INTERVAL)["lwr"].item() == 0


@pytest.mark.parametrize(
    ("location", "spread"), [(lambda x: 2 * x, lambda x: 0.3 + 1.6 * abs(x - 0.5)), (np.square, lambda x: 0.5)]
)
def test_mean_follows_spread_and_missed_bend(location, spread):
    model = tr.lm("log(y) ~ x", draw_data(lambda x: stats.lognorm(spread(x), scale=np.exp(location(x)))))
    actual, expected = tr.predict(model, {"x": X}, se_fit=True, **MEAN), np.exp(location(X) + spread(X) ** 2 / 2)
    assert (abs(actual["fit"] - expected) < 3 * actual["se_fit"]).all()
    assert (actual["se_fit"] < 0.025 * expected).all()


def test_average_has_the_error_of_its_rows():
    data = draw_data(lambda x: stats.lognorm(0.3 + x), 500)
    model = tr.lm("sqrt(y) ~ x", data)
    actual = tr.avg_predictions(model, {"x": X}).to_frame()[["estimate", "std_error"]]
    assert_allclose(actual, tr.predict(model, {"x": X}, se_fit=True, **MEAN), rtol=1e-8)


def test_saved_model_keeps_interval_and_mean(tmp_path):
    data = draw_data(lambda x: stats.lognorm(0.3 + x), 500).assign(w=np.arange(500) % 3 + 1)
    tr.save(model := tr.lm("log(y) ~ poly(x, 2)", data, weights="w", vcov="HC3"), tmp_path / "m.json")
    for options in (INTERVAL, {"interval": "confidence", **MEAN}):
        actual = tr.predict(tr.load(tmp_path / "m.json"), data[:3], **options)
        assert_allclose(actual, tr.predict(model, data[:3], **options), rtol=1e-9)


def test_version_2_file_gives_the_mean_that_its_release_gave():
    model = tr.load(Path(__file__).parents[1] / "fixtures/saved/v2/records/second_order.json")
    actual = tr.predict(model, {"x": [0.2, 0.9], "z": [0.5, 0.1]}, se_fit=True, **MEAN)
    assert_allclose(actual, [[-0.416252959, 3.502527888], [38.177259507, 25.555173257]], rtol=1e-7)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("poisson", {"method": "calibrated"}, 'interval="prediction"'),
        ("poisson", {"method": "exact", **INTERVAL}, "method"),
        ("poisson", {"type": "link", **INTERVAL}, 'type="response"'),
        ("binomial", INTERVAL, "binary"),
    ],
)
def test_invalid_interval_request_is_refused(family, options, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.predict(tr.glm("am ~ wt", tr.datasets.load("mtcars"), family), **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("storage", ["memory", "file", "saved"])
def test_distant_rows_get_one_warning(storage, tmp_path):
    CARS.to_csv(tmp_path / "cars.csv", index=False)
    model = tr.lm("dist ~ poly(speed, 2)", tmp_path / "cars.csv" if storage == "file" else CARS)
    if storage == "saved":
        tr.save(model, tmp_path / "m.json")
        model = tr.load(tmp_path / "m.json")
    tr.predict(model, {"speed": [0, 30]})
    with pytest.warns(tr.TransregWarning, match="2 rows .1: speed = 80, fitted 4 to 25") as record:
        tr.predict(model, {"speed": [10, 80, -50]})
    assert len(record) == 1
