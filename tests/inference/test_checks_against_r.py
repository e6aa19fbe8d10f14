"""Influence, robust covariances and tests against R, with weights, offsets, missing values and aliased columns."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import transreg as tr
from helpers import assert_close

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "inference.json").read_text())
DATA = pd.DataFrame(RECORDED["data"])
OPTIONS = "weights", "subset", "na_action"

pytestmark = pytest.mark.filterwarnings("ignore:no coefficient can be estimated", "ignore:with no intercept")


assert_matches_r = partial(assert_close, rtol=1e-8, atol=1e-11)


def get_test_values(test):
    return [test.statistic, *np.ravel(test.df), test.p_value]


def select_estimable(model, matrix):
    is_estimable = tr.coef(model).notna()
    assert matrix.loc[~is_estimable].isna().all(axis=None)
    return matrix.loc[is_estimable, is_estimable]


@pytest.fixture(params=[2**15, 5], ids=["one block", "many blocks"], autouse=True)
def _configure_block_rows(request, set_block_rows):
    set_block_rows(request.param)


@pytest.fixture(params=RECORDED["fits"], ids=lambda fit: " ".join(fit.get(key, "") for key in ("formula", *OPTIONS)))
def recorded(request):
    return request.param


@pytest.fixture
def model(recorded):
    return tr.lm(recorded["formula"], DATA, **{option: recorded[option] for option in OPTIONS if option in recorded})


def test_influence_measures_match_r(model, recorded):
    for verb, expected in recorded["rows"].items():
        actual = pd.DataFrame(getattr(tr, verb)(model))
        assert list(map(str, actual.index)) == recorded["rows"]["hatvalues"]["index"]
        assert_matches_r(actual, expected["values"])


def test_robust_covariances_match_r(model, recorded):
    for kind, expected in recorded["robust"].items():
        assert_matches_r(select_estimable(model, tr.vcov(model, type=kind)), expected)
    assert_matches_r(tr.summary(model, vcov="HC3").to_frame(), recorded["coeftest"])
    f = tr.summary(model, vcov="HC1").f_statistic
    assert_matches_r([*f, f.p_value], recorded["wald"])


def test_clustered_covariances_match_r(model, recorded):
    for kind, expected in recorded["one_way"].items():
        assert_matches_r(select_estimable(model, tr.vcov(model, type=kind, cluster="firm")), expected)
    for kind, expected in recorded["two_way"].items():
        assert_matches_r(select_estimable(model, tr.vcov(model, type=kind, cluster="firm + year")), expected)


def test_linear_hypotheses_match_r(model, recorded):
    expected = recorded["hypothesis"]
    assert_matches_r(get_test_values(tr.linear_hypothesis(model, expected["text"])), expected["classical"])
    statistic, clusters = expected["clustered"][0], 6
    clustered = [statistic, 1, clusters - 1, stats.f.sf(statistic, 1, clusters - 1)]
    assert_matches_r(
        get_test_values(tr.linear_hypothesis(model, expected["text"], vcov="HC1", cluster="firm")), clustered
    )
    assert_matches_r(
        get_test_values(tr.linear_hypothesis(model, expected["text"], vcov=tr.vcov(model, "HC1", "firm"))),
        expected["clustered"],
    )


def test_specification_tests_match_r(model, recorded):
    assert_matches_r(get_test_values(tr.bp_test(model)), recorded["bp"])
    assert_matches_r(get_test_values(tr.bp_test(model, studentize=False)), recorded["bp_plain"])
    assert_matches_r(get_test_values(tr.bp_test(model, "~ factor(year)")), recorded["bp_year"])
    assert_matches_r(get_test_values(tr.reset_test(model)), recorded["reset"])


def test_vif_matches_r(model, recorded):
    if recorded["vif"] is None:
        with pytest.raises(tr.TransregError, match="is aliased"):
            tr.vif(model)
    else:
        assert_matches_r(tr.vif(model)["gvif"], recorded["vif"])


@pytest.mark.parametrize("case", RECORDED["resets"], ids=lambda case: f"{case['type']} {case['power']}")
def test_reset_options_match_r(case):
    assert_matches_r(
        get_test_values(tr.reset_test(tr.lm("y ~ log(x) + z * g", DATA), case["power"], case["type"])), case["result"]
    )


def test_printed_tests_match_r():
    model = tr.lm("y ~ log(x) + z * g", DATA)
    actual = {
        "classical": tr.linear_hypothesis(model, ["z = 2*gb + 1", "-z:gb - 0.5 z:gc", "(Intercept) = 3 log(x)"]),
        "robust": tr.linear_hypothesis(model, "-2*z = gb", vcov="HC3"),
        "chi_squared": tr.linear_hypothesis(model, "gb = gc", test="Chisq"),
        "bp": tr.bp_test(model),
        "reset": tr.reset_test(model),
    }
    assert {name: str(table) for name, table in actual.items()} == RECORDED["texts"]


def test_augment_matches_broom():
    actual = tr.augment(tr.lm("log(y) ~ log(x) + g", DATA, weights="w0"))
    expected = pd.DataFrame(RECORDED["augmented"]).rename(columns=lambda name: name.strip(".").replace(".", "_"))
    measures = ["log(y)", "log(x)", "fitted", "resid", "hat", "sigma", "cooksd", "std_resid"]
    assert list(actual) == ["y", "x", "g", "w0", *measures]
    pd.testing.assert_frame_equal(actual.iloc[:, :4], DATA[["y", "x", "g", "w0"]])
    # broom has 0 here, although deleting a row of zero weight leaves sigma unchanged.
    expected.loc[DATA["w0"] == 0, "sigma"] = tr.sigma(tr.lm("log(y) ~ log(x) + g", DATA, weights="w0"))
    assert_matches_r(actual[measures], expected[measures])
