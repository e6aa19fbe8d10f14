"""Robust and clustered covariances: forms of the cluster argument, bounded memory, and undefined variances."""

import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_close
from transreg.covariance import sandwich

MPG = tr.datasets.load("mpg")
CARS = tr.datasets.load("cars")


@pytest.fixture(scope="module")
def model():
    return tr.lm("log(hwy) ~ displ + drv", MPG)


def test_one_way_cluster_forms_are_equivalent(model):
    makers = MPG["manufacturer"]
    large_codes = 2**60 + pd.factorize(makers)[0]
    expressions = "~ manufacturer", "factor(manufacturer)", ["manufacturer"]
    for cluster in (
        *expressions,
        makers,
        makers[::-1],
        makers.tolist(),
        makers.astype("category"),
        large_codes,
        makers.to_frame(),
    ):
        assert_close(tr.vcov(model, cluster=cluster), tr.vcov(model, "HC2", "manufacturer"))
    assert_close(tr.vcov(model, cluster="cty %/% 3"), tr.vcov(model, cluster=MPG["cty"] // 3))
    assert_close(tr.vcov(model, cluster="manufacturer:year"), tr.vcov(model, cluster=makers + MPG["year"].astype(str)))


def test_caret_crosses_clusters_as_in_fixest(model):
    assert_close(tr.vcov(model, cluster="cyl^cty"), tr.vcov(model, cluster=100 * MPG["cyl"] + MPG["cty"]))
    assert_close(tr.vcov(model, cluster="drv^year^cyl + class"), tr.vcov(model, cluster="drv:year:cyl + class"))
    assert_close(tr.vcov(model, cluster="cty^2"), tr.vcov(model, cluster="cty"))


@pytest.mark.parametrize("first", [2**60, -(2**60), 2**53 - 20])
def test_newey_west_orders_integer_times_beyond_float_precision(first, set_block_rows):
    set_block_rows(16)
    shuffled = CARS.assign(time=first + np.arange(50)).sample(frac=1, random_state=1)
    in_order = tr.lm("dist ~ speed", CARS, vcov=tr.newey_west(lag=3))
    assert_close(tr.vcov(tr.lm("dist ~ speed", shuffled, vcov=tr.newey_west("time", 3))), tr.vcov(in_order))


def test_two_way_cluster_forms_are_equivalent(model):
    both = MPG[["manufacturer", "class"]]
    for cluster in (["class", "manufacturer"], both, both.to_numpy(), ("class", MPG["manufacturer"])):
        assert_close(tr.vcov(model, cluster=cluster), tr.vcov(model, cluster="manufacturer + class"))


def test_cluster_labels_may_cover_only_fitted_rows():
    model = tr.lm("hwy ~ displ", MPG, subset="cyl > 4")
    makers = MPG["manufacturer"][MPG["cyl"] > 4]
    for cluster in (makers, makers[::-1], makers.tolist(), MPG["manufacturer"].where(MPG["cyl"] > 4)):
        assert_close(tr.vcov(model, cluster=cluster), tr.vcov(model, cluster="manufacturer"))


@pytest.mark.parametrize("kind", ["HC1", "HC2", "HC3"])
def test_singleton_clusters_equal_unclustered_covariance(model, kind):
    assert_close(tr.vcov(model, kind, np.arange(len(MPG))), tr.vcov(model, kind))


def test_weighted_clustered_hc3_equals_jackknife():
    def fit_weighted(rows):
        return tr.lm("hwy ~ displ", rows, weights="1 / cty")

    changes = np.array(
        [
            tr.coef(fit_weighted(MPG[MPG["class"] != level])) - tr.coef(fit_weighted(MPG))
            for level in MPG["class"].unique()
        ]
    )
    assert_close(tr.vcov(fit_weighted(MPG), "HC3", "class"), changes.T @ changes)


@pytest.mark.parametrize("kind", ["HC1", "HC2"])
def test_cluster_batches_respect_memory_limit(model, kind, monkeypatch, set_block_rows):
    expected = tr.vcov(model, kind, "model + cty")
    merged, merge = [], sandwich.merge_keyed_sums

    def record_merge(*arguments):
        merged.append(merge(*arguments))
        return merged[-1]

    set_block_rows(32)
    monkeypatch.setattr(sandwich, "MAX_VALUES_PER_PASS", 300)
    monkeypatch.setattr(sandwich, "merge_keyed_sums", record_merge)
    assert_close(tr.vcov(tr.lm(model.formula, MPG), kind, "model + cty"), expected)
    assert 0 < max(sums.totals.size for sums in merged) <= 100  # each dimension and their intersection get a third


@pytest.mark.parametrize("storage", ["parquet", "dask"])
def test_results_are_independent_of_storage(storage, tmp_path):
    if storage == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(MPG, npartitions=4)
    else:
        MPG.to_parquet(data := tmp_path / "mpg.parquet")
    actual, expected = (tr.lm("log(hwy) ~ displ + drv", rows, weights="cyl") for rows in (data, MPG))
    assert_close(tr.vcov(actual, "HC3"), tr.vcov(expected, "HC3"))
    assert_close(tr.vcov(actual, cluster="model + cty"), tr.vcov(expected, cluster="model + cty"))
    assert_close(tr.bp_test(actual, "~ class").statistic, tr.bp_test(expected, "~ class").statistic)
    assert_close(tr.reset_test(actual).statistic, tr.reset_test(expected).statistic)
    assert_close(np.asarray(tr.dfbetas(actual)), tr.dfbetas(expected))
    frame = tr.augment(actual).compute() if storage == "dask" else tr.augment(actual)
    assert frame["drv"].tolist() == MPG["drv"].tolist()
    assert_close(frame["cooksd"], tr.cooks_distance(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": np.ones(234)}, "single cluster"),
        ({"cluster": "ifelse(cty > 30, NA, cyl)"}, r"is missing in 2 rows \(212, 221\)"),
        ({"cluster": [None, *"ab" * 116, "a"]}, r"is missing in 1 row \(0\)"),
        ({"cluster": "I(cyl * 1e17)"}, "Read it as integers"),
        ({"cluster": "maker"}, "no column named maker"),
        ({"cluster": "cyl * year"}, "a:b for each combination"),
        ({"cluster": "poly(cty, 2)"}, "matrix"),
        ({"cluster": [1, 2, 3]}, "3 labels"),
        ({"cluster": True}, "must name columns"),
        ({"cluster": []}, "from 1 to 4"),
        ({"vcov": "HC9"}, "'HC3'"),
        ({"vcov": np.eye(3)}, "4 by 4"),
        ({"vcov": -np.eye(4)}, "negative variance"),
        ({"vcov": np.tri(4)}, "not symmetric"),
        ({"vcov": pd.DataFrame(np.eye(4), list("abcd"), list("abcd"))}, "no row and column for"),
        ({"vcov": np.eye(4), "cluster": "cyl"}, "used unchanged"),
        ({"style": "glm"}, "'alm'"),
    ],
)
def test_invalid_covariance_argument_raises(model, options, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.summary(model, **options)


def test_unit_leverage_gives_nan_only_for_affected_coefficients():
    model = tr.lm("dist ~ speed + alone", CARS.assign(alone=CARS.index == 7))
    with pytest.warns(tr.TransregWarning, match=r"NaN for aloneTRUE: the leverage is 1 in 1 row \(7\)"):
        table = tr.summary(model, vcov="HC3")
    errors = table.to_frame()["Std. Error"]
    assert_close(errors.iloc[:2], tr.tidy(tr.lm("dist ~ speed", CARS.drop(7)), vcov="HC3")["std_error"])
    assert np.isnan([errors.iloc[2], table.f_statistic.value]).all()
    with pytest.warns(tr.TransregWarning, match="may be too low"):
        assert tr.vcov(model, "HC1").notna().all(axis=None)


def test_cancelled_variance_is_nan():
    with pytest.warns(tr.TransregWarning, match="sum to zero in every cluster"):
        assert tr.vcov(tr.lm("hwy ~ drv", MPG), "HC1", "drv").isna().all(axis=None)


def test_slope_has_jackknife_variance_with_cluster_dummies():
    def fit_slope(rows):
        return tr.coef(tr.lm("hwy ~ displ + class", rows))["displ"]

    with pytest.warns(tr.TransregWarning, match="one cluster alone decides"):
        variances = np.diag(tr.vcov(tr.lm("hwy ~ displ + class", MPG), "HC3", "class"))
    assert_close(
        variances[1],
        sum((fit_slope(MPG[MPG["class"] != level]) - fit_slope(MPG)) ** 2 for level in MPG["class"].unique()),
    )
    assert np.isnan(np.delete(variances, 1)).all()


def test_negative_two_way_variance_is_nan():
    # Every row and column of this 2 by 2 grid sums to zero, so only the subtracted term is left.
    grid = {"y": [1, -1, -1, 1], "row": list("aabb"), "column": list("abab")}
    with pytest.warns(tr.TransregWarning, match="not positive"):
        assert tr.vcov(tr.lm("y ~ 1", grid), "HC1", cluster="row + column").isna().all(axis=None)


def test_f_test_is_nan_with_too_few_clusters():
    model = tr.lm("hwy ~ displ + cyl + cty", MPG)
    assert "The F-statistic is NaN: 3 clusters can test at most 2 restrictions" in str(tr.summary(model, cluster="drv"))
    with pytest.warns(tr.TransregWarning, match="at most 2 restrictions"):
        assert np.isnan(tr.linear_hypothesis(model, ["displ", "cyl", "cty"], cluster="drv").statistic)


@pytest.mark.filterwarnings("ignore:the fit is essentially perfect")
def test_perfect_fit_has_zero_errors_and_nan_tests():
    model = tr.lm("I(0.1 * displ) ~ displ", MPG)
    for options in ({"vcov": "HC3"}, {"cluster": "class"}):
        table = tr.summary(model, **options)
        assert (table.to_frame()["Std. Error"] == 0).all() and table.to_frame()["t value"].isna().all()
        assert np.isnan(table.f_statistic.value)
    assert np.isnan(
        [tr.linear_hypothesis(model, "displ").statistic, tr.bp_test(model).statistic, tr.reset_test(model).statistic]
    ).all()


def test_summary_names_its_covariance(model):
    assert "Standard errors" not in str(tr.summary(model))
    assert "Standard errors: heteroskedasticity-consistent (HC3)" in str(tr.summary(model, vcov="HC3"))
    text = str(tr.summary(model, cluster="manufacturer + class", style="alm"))
    assert "clustered (CR2) by manufacturer (15 clusters) and class (7 clusters)" in text


def test_supplied_matrix_is_aligned_by_label(model):
    supplied, expected = tr.vcov(model, "HC2").iloc[::-1, ::-1], tr.summary(model, vcov="HC2")
    assert_close(tr.summary(model, vcov=supplied).to_frame(), expected.to_frame())
    assert_close(tr.summary(model, vcov=supplied).f_statistic, expected.f_statistic)
    assert_close(tr.confint(model, vcov=tr.vcov(model).to_numpy()), tr.confint(model))


def test_bg_test_follows_the_time_of_the_model():
    days = tr.datasets.load("airquality").assign(day=np.arange(153))
    shuffled = tr.lm("Temp ~ Wind", days.sample(frac=1, random_state=0), vcov=tr.newey_west(time="day"))
    assert tr.bg_test(shuffled).statistic == pytest.approx(68.954, abs=5e-4)  # lmtest::bgtest on the sorted rows
    with pytest.raises(tr.TransregError, match="rows share values of Month"):
        tr.bg_test(tr.update(shuffled, vcov=tr.newey_west(time="Month")))
