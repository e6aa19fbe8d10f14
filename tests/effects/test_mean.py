"""The calibrated mean, whose fitted totals equal the observed ones for any left side and spread."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr

MEAN_OPTIONS = {"scale": "original", "target": "mean"}


def make_sample(size=400, seed=0):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"x": rng.random(size), "g": rng.choice([*"abc"], size), "w": rng.choice([10.0, 20, 500], size)})
    d["y"] = np.exp(1 + d.x + d.g.map({"a": 0.2, "b": 0.5, "c": 0.9}) * rng.normal(size=size))
    d["count"], d["share"], d["signed"] = rng.poisson(d.y / 8), d.y / (d.y + 5), d.y - 5
    return d


DATA = make_sample()
RESPONSE_BY_LEFT_SIDE = {
    "log(y)": "y",
    "log10(y/7)": "y",
    "sqrt(y)": "y",
    "I(-1/sqrt(y))": "y",
    "boxcox(y)": "y",
    **{f"boxcox(y, {power})": "y" for power in (-0.056, -0.087, -0.284, 0.223)},
    "log(count + 1)": "count",
    "log(count + 1e-9)": "count",
    "asinh(count)": "count",
    "sqrt(count)": "count",
    "qlogis(share)": "share",
    "asin(sqrt(share))": "share",
    "log(1 - share)": "share",
    "asinh(signed)": "signed",
    "yeojohnson(signed)": "signed",
    "log(signed + 6)": "signed",
}


@pytest.mark.parametrize("left", RESPONSE_BY_LEFT_SIDE)
@pytest.mark.parametrize("right", ["x + g", "0 + g + poly(x, 2)"])
def test_fitted_means_sum_to_observed_group_totals(left, right):
    m, y = tr.lm(f"{left} ~ {right}", DATA), DATA[RESPONSE_BY_LEFT_SIDE[left]]
    band = tr.predict(m, interval="confidence", **MEAN_OPTIONS)
    assert_allclose(band["fit"].groupby(DATA.g).sum(), y.groupby(DATA.g).sum(), rtol=1e-7)
    assert ((band["lwr"] < band["fit"]) & (band["fit"] < band["upr"])).all()
    assert y.min() < 0 or band["lwr"].min() >= 0
    assert_allclose(tr.predict(m, DATA[:3], **MEAN_OPTIONS), band["fit"][:3], rtol=1e-9)


def test_fitted_means_sum_to_total_without_intercept():
    assert tr.fitted(tr.lm("log(y) ~ 0 + x", DATA), **MEAN_OPTIONS).sum() == pytest.approx(DATA.y.sum(), rel=1e-8)


def test_calibration_preserves_offset():
    m = tr.lm("log(y) ~ g + offset(x)", DATA)
    rates = DATA.y.groupby(DATA.g).transform("sum") / np.exp(DATA.x).groupby(DATA.g).transform("sum")
    assert_allclose(tr.fitted(m, **MEAN_OPTIONS), rates * np.exp(DATA.x), rtol=1e-8)


@pytest.mark.parametrize("left", ["log(y)", "sqrt(y)"])
def test_group_mean_error_equals_hc3_error_of_sample_mean(left):
    """HC3 of a group's mean is s / sqrt(n - 1)."""
    actual, by_group = (
        tr.predict(tr.lm(f"{left} ~ g", DATA), {"g": [*"abc"]}, se_fit=True, **MEAN_OPTIONS),
        DATA.y.groupby(DATA.g),
    )
    assert_allclose(actual, np.array([by_group.mean(), by_group.std() / np.sqrt(by_group.size() - 1)]).T, rtol=1e-6)


def test_mean_interval_uses_model_clusters():
    d = DATA.assign(k=np.arange(len(DATA)) % 60)
    actual = tr.predict(tr.lm("log(y) ~ x", d, cluster="k"), d[:3], interval="confidence", **MEAN_OPTIONS)
    poisson = tr.glm("y ~ x", d, family="quasipoisson", cluster="k")
    assert_allclose(actual, tr.predict(poisson, d[:3], interval="confidence", type="response"), rtol=1e-7)


@pytest.mark.parametrize("left", ["log(y)", "sqrt(y)"])
def test_weighted_fit_matches_weighted_and_unweighted_totals(left):
    m = tr.lm(f"{left} ~ x + g", DATA, weights="w")
    means = tr.fitted(m, **MEAN_OPTIONS)
    assert_allclose([means.sum(), means @ DATA.w], [DATA.y.sum(), DATA.y @ DATA.w], rtol=1e-8)
    assert tr.predict(m, DATA[["x", "g"]], **MEAN_OPTIONS) @ DATA.w == pytest.approx(DATA.y @ DATA.w, rel=1e-8)
    assert_allclose(
        tr.predict(m, DATA[:3], weights=1e-6, **MEAN_OPTIONS), tr.predict(m, DATA[:3], weights=10, **MEAN_OPTIONS)
    )


def test_mean_is_invariant_to_log_shift_with_zeros():
    expected = tr.fitted(tr.glm("count ~ x + g", DATA, family="quasipoisson"))
    for constant in (1e-6, 1, 50):
        assert_allclose(tr.fitted(tr.lm(f"log(count + {constant}) ~ x + g", DATA), **MEAN_OPTIONS), expected, rtol=1e-7)


def test_all_zero_group_has_zero_mean():
    d = DATA.assign(count=DATA["count"] * (DATA.g != "b"))
    means = tr.predict(tr.lm("log(count + 1) ~ g", d), {"g": [*"abc"]}, **MEAN_OPTIONS)
    assert_allclose(means, d["count"].groupby(d.g).mean(), rtol=1e-8)


def test_mean_is_invariant_to_source(tmp_path):
    d = DATA.assign(x=DATA.x.mask(DATA.index % 9 == 0))
    d.to_parquet(tmp_path / "d.parquet")
    sources = d, tmp_path / "d.parquet", dd.from_pandas(d, npartitions=3)
    first, *others = (
        tr.predict(tr.lm("sqrt(y) ~ x + g", source), DATA[:3], se_fit=True, **MEAN_OPTIONS) for source in sources
    )
    for other in others:
        assert_allclose(other, first, rtol=1e-8)


def test_prediction_interval_is_invariant_to_target():
    m = tr.lm("log(y) ~ x", DATA)
    mean, median = (
        tr.predict(m, DATA[:3], interval="prediction", scale="original", target=t) for t in ("mean", "median")
    )
    assert_allclose(mean[["lwr", "upr"]], median[["lwr", "upr"]])


def test_log_with_group_spread_equals_quasipoisson():
    expected = tr.fitted(tr.glm("y ~ x + g", DATA, family="quasipoisson"))
    assert_allclose(tr.fitted(tr.lm("log(y) ~ x + g", DATA), **MEAN_OPTIONS), expected, rtol=1e-7)
