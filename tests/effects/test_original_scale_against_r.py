"""Every verb on the original scale, against direct computation in R (tests/fixtures/undo.R)."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import transreg as tr

CASES = json.loads((Path(__file__).parents[1] / "fixtures" / "undo.json").read_text())
DATA = tr.datasets.load("mpg")
DATA["w"] = np.where((DATA.index + 1) % 17 == 0, 0, 1 + DATA.cyl % 3)
NEW = DATA.iloc[[2, 41, 76, 129]]
parametrize_left_sides = pytest.mark.parametrize("case", CASES["undone"], ids=lambda case: case["formula"])


def fit_model(case):
    return tr.lm(case["formula"], DATA, weights="w" if case["weighted"] else None)


def assert_estimates(actual, expected):
    """R's errors come from differences of differences, so they have fewer digits."""
    actual, expected = np.asarray(actual, float)[:, :2], np.array(expected)
    assert_allclose(actual[:, 0], expected[:, 0], rtol=1e-7, atol=1e-10)
    assert_allclose(actual[:, 1], expected[:, 1], rtol=1e-3, atol=1e-8)


@pytest.mark.filterwarnings("ignore:no coefficient can be estimated")
@pytest.mark.parametrize("case", CASES["terms"], ids=lambda case: case["formula"])
def test_term_contributions_match_r(case):
    m = fit_model(case)
    actual = tr.predict(m, NEW, type="terms", interval="confidence", se_fit=True)
    assert_allclose(actual, case["values"], rtol=1e-9, atol=1e-11)
    fitted_terms = tr.predict(m, type="terms")
    assert list(fitted_terms) == case["names"] and fitted_terms.attrs["constant"] == pytest.approx(
        case["constant"], rel=1e-10
    )
    assert_allclose(fitted_terms.loc[NEW.index], actual[case["names"]], rtol=1e-10, atol=1e-11)


@parametrize_left_sides
def test_predictions_match_r(case):
    m = fit_model(case)
    actual = tr.predict(m, NEW, scale="original", interval="prediction", se_fit=True)
    assert_estimates(actual[["fit", "se_fit"]], case["median"])
    assert_allclose(actual[["lwr", "upr"]], case["prediction"], rtol=1e-9)
    mean = tr.predict(m, NEW, scale="original", target="smearing", interval="prediction")
    assert_allclose(mean.fit, case["mean"], rtol=1e-9)
    assert_allclose(mean[["lwr", "upr"]], case["prediction"], rtol=1e-9)


@parametrize_left_sides
def test_slopes_match_r(case):
    m = fit_model(case)
    assert_estimates(tr.slopes(m, "displ", NEW), case["slopes"])
    assert_estimates(tr.slopes(m, "displ", NEW, scale="original"), case["original"])
    assert_estimates(tr.slopes(m, "displ", NEW, elasticity=True), case["elasticity"])
    assert_estimates(tr.slopes(m, "displ", scale="original"), case["average"])


@parametrize_left_sides
def test_interpreted_contrasts_match_r(case, skip_model_checks):
    m = fit_model(case)
    at = {name: value for name, value in {"drv": "f", "cty": 17, "cyl": 6}.items() if name in case["formula"]}
    row = tr.interpret(m, {"displ": (2, 5)}, at=at).to_frame().query("variable == 'displ'").squeeze()
    bases = {"log": np.e, "-lo": 0.5}
    assert (row.effect == "ratio") == (case["formula"][:3] in bases)
    ((estimate, error),) = case["contrast" if row.effect == "ratio" else "difference"]
    expected = estimate + np.array([0, -1, 1]) * stats.t.ppf(0.975, tr.df_residual(m)) * error
    if row.effect == "ratio":
        expected = bases[case["formula"][:3]] ** expected
    assert row.estimate == pytest.approx(expected[0], rel=1e-9)
    assert_allclose([row.conf_low, row.conf_high], sorted(expected[1:]), rtol=1e-4)


@parametrize_left_sides
def test_compare_scores_match_r(case):
    actual = tr.compare(fit_model(case)).to_frame()[["log_lik", "rmse", "loo_rmse", "r_squared"]]
    assert_allclose(actual.iloc[0], case["score"], rtol=1e-9)
