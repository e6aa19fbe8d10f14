"""`compare` across families, and its likelihood where values tie, against the definitions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import transreg as tr
from transreg import compare, glm, lm

RNG = np.random.default_rng(1)
DATA = pd.DataFrame({"x": RNG.uniform(0, 2, 300), "trials": RNG.integers(3, 12, 300)})
DATA["y"] = RNG.poisson(np.exp(DATA["x"]))
DATA["amount"] = DATA["y"] * RNG.lognormal(0, 0.3, 300)
DATA["share"] = RNG.binomial(DATA["trials"], 0.2 + 0.3 * DATA["x"]) / DATA["trials"]


def build_normal_distribution(model, weights=1):
    return stats.norm(tr.fitted(model), np.sqrt(tr.deviance(model) / 300 / weights))


@pytest.mark.parametrize(
    ("left", "forward"),
    [("y", lambda y: y), ("log(y + 1)", np.log1p), ("sqrt(y)", np.sqrt), ("1/(y + 1)", lambda y: 1 / (y + 1))],
)
def test_count_likelihood_is_interval_probability(left, forward):
    model, counts, y = lm(f"{left} ~ x", DATA), glm("y ~ x", DATA, "poisson"), DATA["y"]
    distribution, below = build_normal_distribution(model), float(forward(1) < forward(0))
    probabilities = distribution.cdf(forward(y + 0.5)) - np.where(
        y == 0, below, distribution.cdf(forward(np.abs(y - 0.5)))
    )
    expected = np.log(np.abs(probabilities)).sum(), stats.poisson.logpmf(y, tr.fitted(counts)).sum()
    assert_allclose(compare(model, counts).to_frame()["log_lik"], expected)


def test_zeros_are_censored_and_positive_values_use_density():
    model, y = lm("log(amount + 1) ~ x", DATA), DATA["amount"]
    distribution, edge = build_normal_distribution(model), y[y > 0].min() / 2
    expected = np.where(
        y == 0, distribution.logcdf(np.log1p(edge)), distribution.logpdf(np.log1p(y)) - np.log1p(y)
    ).sum()
    assert compare(model).to_frame()["log_lik"].item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["y", "amount"])
def test_smaller_log_shift_does_not_improve_aic(name):
    aic = compare(*(lm(f"log({name} + {c}) ~ x", DATA) for c in (1, 1e-3, 1e-12))).to_frame()["aic"]
    assert aic.is_monotonic_increasing


def test_proportion_intervals_have_width_of_one_trial():
    line, y, n = lm("share ~ x", DATA, weights="trials"), DATA["share"], DATA["trials"]
    distribution, binomial = build_normal_distribution(line, n), glm("share ~ x", DATA, "binomial", weights="trials")
    probabilities = np.where(y == 1, 1, distribution.cdf(y + 0.5 / n)) - np.where(
        y == 0, 0, distribution.cdf(y - 0.5 / n)
    )
    actual = compare(line, lm("share ~ x", DATA), binomial).to_frame()["log_lik"]
    assert_allclose(actual, [np.log(probabilities).sum(), np.nan, tr.log_lik(binomial)])


@pytest.mark.parametrize("family", ["gaussian", "Gamma", "inverse.gaussian"])
def test_narrow_interval_probability_approaches_density(family):
    data = DATA.assign(y=np.round(1e4 * (1 + DATA["amount"])))
    model = glm("y ~ x", data, family, "log")
    assert compare(model, glm("y ~ x", data, "negbin")).to_frame()["log_lik"].iloc[0] == pytest.approx(
        tr.log_lik(model)
    )


def test_glm_errors_use_fitted_mean():
    subset = DATA[:60]
    model = glm("amount ~ x", subset, "quasipoisson")
    actual = compare(model, lm("amount ~ x", subset)).to_frame().iloc[0]
    assert actual["rmse"] == pytest.approx(np.sqrt(np.mean((subset["amount"] - tr.fitted(model)) ** 2)))
    loo_predictions = [
        tr.predict(tr.update(model, data=subset.drop(k)), subset.loc[[k]], type="response").item() for k in subset.index
    ]
    assert actual["loo_rmse"] == pytest.approx(np.sqrt(np.mean((subset["amount"] - loo_predictions) ** 2)), rel=2e-3)
    assert np.isnan(actual["aic"]) and actual["family"] == "quasipoisson"


def test_a_reciprocal_that_crosses_zero_has_no_mean():
    table = compare(lm("1/dist ~ speed", tr.datasets.load("cars")))
    assert table.to_frame()[["rmse", "loo_rmse", "r_squared"]].isna().all(axis=None)
    assert "no mean" in str(table)
