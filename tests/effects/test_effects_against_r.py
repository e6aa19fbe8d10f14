"""Means, contrasts, averaged effects and the delta method, compared with emmeans, marginaleffects and car."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "effects.json").read_text())
MPG = tr.datasets.load("mpg")
MPG = MPG.assign(
    w=1 + MPG.cyl % 3 + (MPG.index + 1) % 2, auto=MPG.trans.str.startswith("auto").astype(float), late=MPG.year > 2000
)

pytestmark = pytest.mark.filterwarnings("ignore:no coefficient can be estimated")


def parametrize_cases(kind):
    return pytest.mark.parametrize("case", RECORDED[kind], ids=lambda case: case.get("model", case)["formula"])


def fit_model(model):
    return (tr.glm if "family" in model else tr.lm)(data=MPG, **model)


@parametrize_cases("means")
def test_means_and_contrasts_match_emmeans(case):
    means = tr.emmeans(fit_model(case["model"]), case["variables"], **case["asked"])
    actual = means.to_frame()[["estimate", "std_error", "conf_low", "conf_high"]]
    assert_allclose(actual, np.array(case["means"], float), rtol=1e-6)

    simulated = case["adjust"] == "mvt"  # both sides simulate, and R's error is about 0.001
    actual = tr.contrast(means, case["method"], "dunnett" if simulated else case["adjust"]).to_frame()
    expected = np.array(case["contrasts"], float)
    assert actual.contrast.tolist() == case["labels"]
    assert_allclose(actual[["estimate", "std_error", "statistic"]], expected[:, :3], rtol=1e-6)
    assert_allclose(actual.p_value, expected[:, 3], rtol=1e-5, atol=2e-3 if simulated else 1e-9)
    widths = (actual.conf_high - actual.conf_low).to_numpy()
    assert_allclose(widths, expected[:, 5] - expected[:, 4], rtol=3e-3 if simulated else 1e-6)
    assert_allclose(actual.conf_low + actual.conf_high, expected[:, 4] + expected[:, 5], rtol=1e-6)


@parametrize_cases("averages")
def test_averages_match_marginaleffects(case):
    """marginaleffects takes its derivatives numerically."""
    actual = getattr(tr, case["verb"])(fit_model(case["model"]), **case["asked"])
    actual = actual if case["verb"] == "slopes" else actual.to_frame()
    assert_allclose(actual[["estimate", "std_error"]], case["values"], rtol=5e-4)


@parametrize_cases("delta")
def test_delta_method_matches_car(case):
    actual = tr.delta_method(fit_model(case["model"]), case["expression"], vcov=case["vcov"]).to_frame()
    assert_allclose(actual[["estimate", "std_error"]].iloc[0], case["values"], rtol=1e-6)


@parametrize_cases("tests")
def test_interpret_shape_test_p_value_matches_r(case, skip_model_checks):
    first = str(tr.interpret(tr.lm(case["formula"], MPG), case["variable"])).splitlines()[0]
    sign, quoted = re.search(r"\(p (.) ([\d.]+)\)", first).groups()
    assert float(quoted) == (0.001 if sign == "<" else round(case["p"], len(quoted) - 2))
    assert (sign == "<") == (case["p"] < 0.001)
