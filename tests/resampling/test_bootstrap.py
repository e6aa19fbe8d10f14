"""`bootstrap`, against R's boot package and against refits of explicitly resampled rows."""

import json
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_close
from transreg.resampling import bootstrap as bootstrap_module

pytestmark = pytest.mark.filterwarnings("ignore:.*most extreme draw")

CARS, MTCARS = tr.datasets.load("cars"), tr.datasets.load("mtcars")


def test_bca_limits_match_r():
    expected = pd.DataFrame(json.loads((Path(__file__).parents[1] / "fixtures/bootstrap.json").read_text("utf-8")))
    actual = tr.bootstrap(tr.lm("mpg ~ hp", MTCARS), repeats=10_000).to_frame()[expected.columns]
    differences = (actual.to_numpy() - expected.to_numpy()) / expected[["std_error"]].to_numpy()
    assert np.abs(differences).max() < 0.15  # three Monte Carlo errors of a tail quantile; percentile limits fail


@pytest.mark.filterwarnings("ignore:Too few clusters")
@pytest.mark.parametrize("cluster", [None, "carb"])
def test_frequency_weights_match_refits(cluster):
    data = MTCARS.assign(wt=MTCARS["wt"].mask(MTCARS["qsec"] > 20))
    model = tr.lm("mpg ~ poly(hp, 2) + wt", data, weights="gear", subset="2:30")
    stacked, refitted = (tr.bootstrap(model, f, repeats=20, cluster=cluster) for f in (tr.coef, lambda m: tr.coef(m)))
    assert_close(stacked.draws, refitted.draws, 1e-7)
    columns = slice(2 if cluster else None)  # for clusters, only `coef` has each coefficient's degrees of freedom
    assert_close(stacked.to_frame().iloc[:, columns], refitted.to_frame().iloc[:, columns], 1e-7)


def test_interval_for_few_clusters_is_about_as_wide_as_t_interval():
    cluster_means = np.array([-1.5, -0.9, -0.5, -0.15, 0.15, 0.5, 0.9, 1.5])
    model = tr.lm("y ~ 1", {"y": cluster_means.repeat(3), "g": np.arange(24) // 3}, cluster="g")
    limits = tr.bootstrap(model, repeats=4000).to_frame()[["conf_low", "conf_high"]].iloc[0]
    margin = 2.3646 * cluster_means.std(ddof=1) / 8**0.5  # plain BCa gives 78% of this
    assert_close(limits, [-margin, margin], 0.08)


def test_coefficient_of_three_treated_clusters_has_no_interval():
    g = np.arange(200) // 5
    model = tr.lm("y ~ d", {"y": np.random.default_rng(0).normal(size=200), "d": (g < 3) * 1, "g": g}, cluster="g")
    with pytest.warns(tr.TransregWarning, match="Too few clusters determine d "):
        frame = tr.bootstrap(model, repeats=500).to_frame()
    assert frame["conf_low"].notna().tolist() == [True, False] and frame["std_error"].notna().all()


@pytest.mark.parametrize("treated_count", [1, 3])
def test_statistic_has_df_of_coefficients_that_determine_it(treated_count):
    g, (x, y) = np.arange(200) // 5, np.random.default_rng(0).normal(size=(2, 200))
    model = tr.lm("y ~ x + d", {"y": y, "x": x, "d": (g < treated_count) * 1, "g": g})
    with pytest.warns(tr.TransregWarning, match="Too few clusters determine 1 "):
        result = tr.bootstrap(model, lambda m: [*np.exp(tr.coef(m)[1:]), tr.sigma(m)], repeats=100, cluster="g")
    assert result.to_frame()["conf_low"].notna().tolist() == [True, False, True]


@pytest.mark.parametrize(
    "fit",
    [
        lambda data: tr.lm("boxcox(dist) ~ speed", data),
        lambda data: tr.glm("dist ~ speed", data, "negbin"),
        lambda data: tr.segmented(tr.lm("dist ~ speed", data), "speed"),
    ],
)
@pytest.mark.filterwarnings("ignore::transreg.TransregWarning")
def test_each_draw_is_a_whole_fit_to_resampled_rows(fit, monkeypatch):
    monkeypatch.setattr(bootstrap_module, "_JACKKNIFE_GROUPS", 3)
    labels = tr.bootstrap(tr.lm("dist ~ 1", CARS), lambda m: tr.fitted(m).index, repeats=4).draws.astype(int)
    expected = [tr.coef(fit(CARS.loc[rows].reset_index())).to_numpy() for rows in labels.to_numpy()]
    assert_close(tr.bootstrap(fit(CARS), repeats=4).draws, expected, 1e-5)


def test_whole_clusters_are_resampled():
    model = tr.lm("dist ~ speed", CARS.assign(g=np.arange(50) // 5), cluster="g")
    draws = tr.bootstrap(model, lambda m: np.bincount(tr.fitted(m).index, minlength=50), repeats=5).draws
    frequencies = draws.to_numpy().reshape(5, 10, 5)
    assert (frequencies == frequencies[..., :1]).all() and (frequencies.sum(axis=(1, 2)) == 50).all()


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("max_loaded_values", [0, 10**6], ids=["streamed", "loaded"])
def test_storage_has_no_effect(cluster, max_loaded_values, tmp_path, monkeypatch):
    monkeypatch.setattr("transreg.sources.derived.MAX_LOADED_VALUES", max_loaded_values)
    monkeypatch.setattr(bootstrap_module, "_SEGMENT_UNITS", 8)
    data = CARS.assign(g=[f"g{k % 13}" for k in range(50)], dist=CARS["dist"].mask(CARS.index % 9 == 0))
    data.to_csv(path := tmp_path / "data.csv", index=False)
    with dask.config.set(scheduler="sync"):
        expected, *others = (
            tr.bootstrap(tr.lm("dist ~ speed", stored), repeats=20, cluster=cluster, seed=3).draws
            for stored in (data, path, dd.from_pandas(data, 3), data.astype({"g": "category"}))
        )
    for actual in others:
        assert_close(actual, expected)
    assert set(tr.bootstrap(tr.lm("dist ~ speed", data), tr.nobs, repeats=9).draws[0]) == {44}


def test_resample_without_the_reference_level_is_reported():
    model = tr.lm("dist ~ g + speed", CARS.assign(g=["a", *"bc" * 24, "a"]))
    with pytest.warns(tr.TransregWarning, match="had no value"):
        draws = tr.bootstrap(model, repeats=50).draws
    with pytest.warns(tr.TransregWarning, match="failed"):
        result = tr.bootstrap(model, lambda m: tr.coef(m)["gb"], repeats=50)
    assert result.failures == draws["gb"].isna().sum() > 0 and draws["speed"].notna().all()
    assert len(result.draws) == 50 - result.failures


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats": 1}, "repeats must be"),
        ({"seed": -1}, "seed must be"),
        ({"level": 95}, "level must be"),
        ({"statistic": "coef"}, "must be a function"),
        ({"statistic": lambda m: m.formula}, "must return numbers"),
        ({"cluster": "cyl + am"}, "neither contains the other"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.bootstrap(tr.lm("mpg ~ hp", MTCARS), **options)


def test_time_series_is_refused():
    with pytest.raises(tr.TransregError, match="time series"):
        tr.bootstrap(tr.lm("dist ~ speed", CARS, vcov=tr.newey_west()))


def test_each_copy_of_a_random_group_is_a_new_group(monkeypatch):
    model = tr.lmer("hwy ~ displ + (1 | manufacturer)", tr.datasets.load("mpg"))
    monkeypatch.setattr(bootstrap_module, "_JACKKNIFE_GROUPS", 2)
    result = tr.bootstrap(model, lambda m: len(m.design.random[0].grouping), repeats=4)
    assert "15 clusters of manufacturer" in str(result) and set(result.draws[0]) == {15}


def test_instruments_are_used_in_each_resample():
    labels = tr.bootstrap(tr.lm("mpg ~ 1", MTCARS.reset_index()), lambda m: tr.fitted(m).index, repeats=2).draws.astype(
        int
    )
    expected = [tr.coef(tr.lm("mpg ~ 1 | wt ~ disp", MTCARS.iloc[rows])) for rows in labels.to_numpy()]
    assert_close(tr.bootstrap(tr.lm("mpg ~ 1 | wt ~ disp", MTCARS), repeats=2).draws, expected)


def test_smooth_is_estimated_again_and_its_coefficients_are_omitted(monkeypatch):
    monkeypatch.setattr(bootstrap_module, "_JACKKNIFE_GROUPS", 2)
    model = tr.gam("hwy ~ s(displ)", tr.datasets.load("mpg"))
    draws = tr.bootstrap(model, repeats=3).draws
    fits = tr.bootstrap(model, lambda m: [tr.coef(m).iloc[0], tr.df_residual(m)], repeats=3).draws
    assert_close(draws, fits.iloc[:, :1], 1e-7)
    assert fits[1].nunique() == 3
