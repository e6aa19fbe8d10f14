"""Contrasts of averaged probabilities stay in range, and agree with `avg_comparisons` and the coefficient's test."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr

RESULT_COLUMNS = ["estimate", "conf_low", "conf_high"]


def fit_extreme_groups():
    y = [k < count for count in (1, 14, 7) for k in range(15)]
    data = pd.DataFrame({"g": np.repeat(list("abc"), 15), "y": y, "x": np.sin(np.arange(45)), "h": np.arange(45) % 2})
    return tr.glm("y ~ g + x", data, "binomial")


@pytest.mark.parametrize("by", [None, "h"])
def test_differences_match_avg_comparisons_and_coefficient_tests(by):
    model = fit_extreme_groups()
    actual = tr.contrast(tr.avg_predictions(model, "g", by), "trt.vs.ctrl", "none").to_frame()
    assert_allclose(actual[RESULT_COLUMNS], tr.avg_comparisons(model, "g", by).to_frame()[RESULT_COLUMNS])
    assert_allclose(actual.p_value[:2], tr.tidy(model).p_value[1:3])


@pytest.mark.parametrize("level", [0.9, 0.95, 0.99])
def test_adjusted_intervals_stay_in_range_and_agree_with_p_values(level):
    actual = tr.pairs(tr.avg_predictions(fit_extreme_groups(), "g"), level=level).to_frame()
    assert actual.conf_low.min() > -1
    assert (actual.conf_low * actual.conf_high > 0).tolist() == (actual.p_value < 1 - level).tolist()


def test_contrast_of_observed_groups_stays_in_range():
    assert tr.pairs(tr.avg_predictions(fit_extreme_groups(), by="g")).to_frame().conf_low.min() >= -1


@pytest.mark.filterwarnings("ignore:separation")
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_effect_of_separated_level_has_no_interval(family):
    y = [k < count for count in (6, 9, 0) for k in range(15)]
    data = pd.DataFrame({"g": np.repeat(list("abc"), 15), "y": np.array(y) * 1, "x": np.sin(np.arange(45))})
    model = tr.glm("y ~ g + x", data, family)
    effects = tr.avg_comparisons(model).to_frame()
    assert effects["estimate"].notna().all()
    assert effects["conf_low"].notna().tolist() == [True, False, True]  # a to b, a to c, and x
    if family == "binomial":
        assert tr.pairs(tr.avg_predictions(model, "g")).to_frame()["conf_low"].notna().tolist() == [True, False, False]
