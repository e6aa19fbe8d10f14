"""A model's default covariance: Wald tests, serial correlation, and its preservation by refits."""

import json
import pickle
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import transreg as tr
from helpers import assert_close

R = json.loads((Path(__file__).parents[1] / "fixtures/errors.json").read_text())
MPG, AIR = tr.datasets.load("mpg"), tr.datasets.load("airquality")
FORMULA = "log(hwy) ~ displ * drv + poly(cty, 2)"
CHOICES = {"HC3": {"vcov": "HC3"}, "clustered": {"vcov": "HC3", "cluster": "manufacturer"}}


assert_matches = partial(assert_close, rtol=1e-8)


def get_f_values(table):
    frame = table.to_frame()
    return frame["F" if "F" in frame else "F value"].dropna()


@pytest.fixture(params=["frame", "blocks", "file", "dask"])
def air(request, set_block_rows, tmp_path):
    if request.param == "blocks":
        set_block_rows(8)
    AIR.to_csv(tmp_path / "air.csv", index=False)
    return {"file": tmp_path / "air.csv", "dask": dd.from_pandas(AIR, npartitions=7)}.get(request.param, AIR)


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("is_default", [True, False])
def test_wald_tests_match_car_and_lmtest(name, is_default):
    model_options, verb_options, expected = (CHOICES[name], {}, R[name]) if is_default else ({}, CHOICES[name], R[name])
    model = tr.lm(FORMULA, MPG, **model_options)
    assert_matches(get_f_values(tr.anova(model, type=2, **verb_options)), expected["two"])
    assert_matches(get_f_values(tr.anova(model, type=3, **verb_options)), expected["three"])
    assert_matches(get_f_values(tr.anova(model, by="variable", **verb_options)), expected["by_variable"])
    assert_matches(get_f_values(tr.drop1(model, test="F", **verb_options)), expected["drop"])
    assert_matches(get_f_values(tr.anova(model, **verb_options)).iloc[-1], expected["drop"][1])
    assert_matches(
        get_f_values(tr.add1(tr.update(model, ". ~ . - displ:drv"), ["displ:drv"], test="F", **verb_options)),
        expected["drop"][1:],
    )
    assert_matches(
        get_f_values(tr.anova(tr.lm("log(hwy) ~ cty + drv * displ", MPG), model, **verb_options)), expected["degree"]
    )
    assert_matches(
        get_f_values(
            tr.anova(tr.update(model, ". ~ . + offset(cyl / 100)"), tr.update(model, ". ~ . + cyl"), **verb_options)
        ),
        expected["offset"],
    )


def test_wald_tests_with_ordinary_matrix_equal_f_tests():
    model = tr.lm("hwy ~ drv * factor(cyl) + displ", MPG[MPG["cyl"] != 5].query("drv != 'r'"))
    for options in ({}, {"type": 2}, {"type": 3}, {"by": "variable"}):
        assert_matches(
            get_f_values(tr.anova(model, vcov=tr.vcov(model), **options)), get_f_values(tr.anova(model, **options))
        )
    steps = tr.update(model, ". ~ displ"), tr.update(model, ". ~ drv + displ"), model
    assert_matches(get_f_values(tr.anova(*steps, vcov=tr.vcov(model))), get_f_values(tr.anova(*steps)))


def test_newey_west_and_driscoll_kraay_match_r(air):
    weighted, model = tr.lm("Ozone ~ Wind + Temp", air, weights="Day"), tr.lm("Ozone ~ Wind + Temp", air)
    for lag, expected in zip((0, 1, 5, 40), R["lags"], strict=True):
        assert_matches(tr.vcov(weighted, tr.newey_west(lag=lag)), expected)
    assert_matches(tr.vcov(model, tr.newey_west("Day * 100 + Month - 2000", 3)), R["ordered"])
    assert_matches(tr.vcov(tr.update(model, vcov=tr.newey_west("Day", 2))), R["panel"])


@pytest.mark.parametrize("count", [2, 4])
def test_joint_newey_west_test_has_critical_value_of_sun(count):
    columns = np.random.default_rng(0).poisson(3, (5, 100))
    model = tr.glm("a ~ .", dict(zip("abcde", columns, strict=True)), "poisson", vcov=tr.newey_west(lag=9))
    result = tr.linear_hypothesis(model, list("bcde"[:count]))
    bias = 0.1 * (1 + (count - 1) * 2 / 3)  # b (c1 + (q - 1) c2), for the Bartlett kernel
    expected = (np.exp(bias) + 1 + bias) / 2 * stats.f.ppf(0.95, count, 15)
    assert_matches(stats.f.ppf(0.95, *result.df), expected)
    estimates, covariance = tr.coef(model)[1 : count + 1], tr.vcov(model).iloc[1 : count + 1, 1 : count + 1]
    assert_matches(result.statistic, estimates @ np.linalg.solve(covariance, estimates) / count)


def test_breusch_godfrey_matches_r(air):
    model = tr.lm("Ozone ~ Wind + Temp", air)
    tests = tr.bg_test(model), tr.bg_test(model, 30), tr.bg_test(model, 4, "F")
    assert_matches([[test.statistic, test.p_value] for test in tests], R["bg"])


def test_clustered_df_is_cluster_count_minus_one():
    table = tr.tidy(tr.lm("hwy ~ displ", MPG, vcov="HC3", cluster="manufacturer + class"), conf_int=True)
    assert_matches(table["p_value"], 2 * stats.t.sf(table["statistic"].abs(), 6))
    assert_matches(table["conf_high"] - table["estimate"], stats.t.ppf(0.975, 6) * table["std_error"])


@pytest.mark.parametrize("clusters", [5, 50, 200])
def test_default_cluster_type_is_cr2_at_every_size(clusters):
    model, labels = tr.lm("hwy ~ displ", MPG), np.arange(len(MPG)) % clusters
    assert_matches(tr.vcov(model, cluster=labels), tr.vcov(model, "HC2", labels))


@pytest.mark.parametrize("cluster", ["manufacturer", MPG["manufacturer"]], ids=["name", "array"])
def test_derived_models_preserve_clusters(cluster):
    data = MPG[["hwy", "displ", "cyl", "manufacturer"]].copy()
    model = tr.lm("hwy ~ . - manufacturer", data, cluster=cluster)
    data["manufacturer"] = "edited"
    expected = tr.vcov(tr.lm("hwy ~ displ + cyl", MPG), cluster="manufacturer")
    for derived in (
        model,
        tr.update(model, ". ~ ."),
        tr.update(pickle.loads(pickle.dumps(model)), ". ~ ."),
        tr.step(model),
    ):
        assert_matches(tr.vcov(derived), expected)
        assert "by manufacturer (15 clusters)" in str(tr.summary(derived))
    assert "by manufacturer" in str(tr.summary(tr.segmented(model, "displ")))


def test_arguments_override_default_covariance():
    model, unclustered = tr.lm("hwy ~ displ", MPG, cluster="manufacturer"), tr.lm("hwy ~ displ", MPG)
    assert_matches(tr.vcov(model, "iid"), tr.vcov(unclustered))
    assert_matches(tr.vcov(model, "HC1"), tr.vcov(unclustered, "HC1", "manufacturer"))
    assert_matches(tr.vcov(model, "HC1", cluster=False), tr.vcov(unclustered, "HC1"))
    assert_matches(tr.vcov(model, cluster="class"), tr.vcov(unclustered, cluster="class"))
    for reverted in (
        tr.update(model, cluster=None),
        tr.update(model, vcov="iid"),
        tr.update(tr.update(unclustered, vcov="HC3"), vcov=None),
    ):
        assert_matches(tr.vcov(reverted), tr.vcov(unclustered))


def test_term_prediction_uses_robust_standard_error():
    model = tr.lm("hwy ~ displ + cyl", MPG, vcov="HC3")
    errors = tr.predict(model, type="terms", se_fit=True)["displ se_fit"]
    assert_matches(errors, (MPG["displ"] - MPG["displ"].mean()).abs() * tr.tidy(model)["std_error"][1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: tr.update(model, vcov=np.eye(2)), "Pass a matrix to the verb"),
        (lambda model: tr.tidy(model, vcov=tr.newey_west(), cluster="year"), "Give one"),
        (lambda model: tr.tidy(model, vcov=tr.newey_west("drv")), "order is not known"),
        (lambda model: tr.tidy(model, vcov=tr.newey_west("year", 3)), "at least 5 times"),
        (lambda model: tr.newey_west(lag=-1), "whole number"),
        (lambda model: tr.bg_test(model, 0), "order"),
        (lambda model: tr.anova(tr.lm("hwy ~ 1", MPG, vcov="HC3"), model), "Give model 2 the same"),
        (lambda model: tr.update(tr.update(model, cluster=MPG["class"]), data=MPG[:99]), "Pass cluster= again"),
    ],
)
def test_invalid_covariance_argument_raises(call, message):
    with pytest.raises(tr.TransregError, match=message):
        call(tr.lm("hwy ~ displ", MPG))


def test_summary_shows_default_newey_west_lag():
    text = str(tr.summary(tr.lm("y ~ 1", pd.DataFrame({"y": np.sin(np.arange(100.0))}), vcov=tr.newey_west())))
    assert "Newey-West, with a lag of 12" in text  # a window of 1.3 sqrt(100) = 13


def make_clustered_counts():
    rng = np.random.default_rng(5)
    return {"x": rng.normal(size=120), "g": np.arange(120) % 6, "y": rng.poisson(1, 120)}


def test_vcov_accepts_vcov_keyword():
    model = tr.lm("y ~ x", make_clustered_counts())
    np.testing.assert_array_equal(tr.vcov(model, vcov="HC3"), tr.vcov(model, type="HC3"))
    with pytest.raises(tr.TransregError, match="only one"):
        tr.vcov(model, "HC1", vcov="HC3")


def test_clustered_drop1_uses_f_test_for_chisq():
    model = tr.glm("y ~ x", make_clustered_counts(), "poisson", cluster="g")
    p = tr.drop1(model, test="Chisq").to_frame()["Pr(>F)"]["x"]
    assert p == pytest.approx(tr.tidy(model)["p_value"].iloc[1])


def test_hypothesis_and_interpret_name_default_covariance():
    data = make_clustered_counts()
    assert "HC3" in str(tr.linear_hypothesis(tr.lm("y ~ x", data, vcov="HC3"), "x = 0"))
    assert 'family="quasipoisson", cluster="g")' in str(tr.interpret(tr.lm("log(y + 1) ~ x", data, cluster="g")))


def test_bg_test_uses_offset_and_weights():
    """lmtest drops both, so its figures are for the offset subtracted from the response, and for rows times sqrt(w)."""
    cars = tr.datasets.load("cars")
    assert tr.bg_test(tr.lm("dist ~ speed + offset(speed^2 / 5)", cars), 2).statistic == pytest.approx(2.30473537499)
    assert tr.bg_test(tr.lm("dist ~ speed", cars, weights="speed"), 2).statistic == pytest.approx(3.1214732228)


def test_cluster_false_gives_ordinary_comparison():
    formulas = "hwy ~ displ", "hwy ~ displ + cyl"
    actual = tr.anova(*(tr.lm(formula, MPG, cluster="class") for formula in formulas), cluster=False)
    assert str(actual) == str(tr.anova(*(tr.lm(formula, MPG) for formula in formulas)))


@pytest.mark.parametrize("family", [None, "poisson"])
def test_robust_add1_has_p_value_of_added_coefficient(family):
    small = tr.update(tr.lm("hwy ~ displ", MPG, vcov="HC1"), family=family)
    expected = tr.tidy(tr.update(small, ". ~ . + year"))["p_value"].iloc[-1]
    assert_matches(tr.add1(small, "year", test="F").to_frame().loc["year", "Pr(>F)"], expected)
