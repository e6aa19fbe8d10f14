"""Bias correction, dropped levels, separation, boundary maxima and averaged effects of a glm."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import transreg as tr

EXPECTED = json.loads((Path(__file__).parents[1] / "fixtures" / "glm_defaults.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:.*separation")


def make_panel(size, level_count=600):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(level_count), size)
    effect = rng.normal(size=level_count)[g]
    x = rng.normal(size=len(g)) + effect / 2
    counts = rng.negative_binomial(2, 2 / (2 + np.exp(1 + effect / 2 + 0.3 * x)))
    return pd.DataFrame({"g": g, "x": x, "y": (rng.random(len(g)) < special.expit(effect + x)) * 1, "count": counts})


def get_coefficient_table(model):
    return tr.tidy(model)[["estimate", "std_error"]]


@pytest.mark.parametrize(("family", "options"), [("negbin", {"theta": 2}), ("tweedie", {"variance_power": 1.5})])
def test_family_with_parameter_matches_r(family, options):
    model = tr.update(tr.glm("breaks ~ wool", tr.datasets.load("warpbreaks"), family, **options), ". ~ . + tension")
    expected, order = EXPECTED[family], ["(Intercept)", "woolB", "tensionM", "tensionH"]
    assert_allclose(get_coefficient_table(model).set_axis(tr.coef(model).index).loc[order], expected["table"], 1e-6)
    assert_allclose([model.statistics.deviance, tr.aic(model)], [expected["deviance"], expected["aic"] or np.nan], 1e-8)


@pytest.mark.parametrize(("family", "options"), [("tweedie", {}), ("poisson", {"theta": 1}), ("negbin", {"theta": -1})])
def test_invalid_family_parameter_is_rejected(family, options):
    with pytest.raises(tr.TransregError, match=r"theta|variance_power"):
        tr.glm("y ~ 1", {"y": [1, 2, 3]}, family, **options)


def test_short_levels_match_clogit_and_are_saved(tmp_path):
    model = tr.glm("case ~ spontaneous + induced | stratum", EXPECTED["infert"], "binomial")
    tr.save(model, tmp_path / "model.json")
    for fit in (model, tr.load(tmp_path / "model.json"), tr.load(tmp_path / "model.json", EXPECTED["infert"])):
        assert_allclose(get_coefficient_table(fit), EXPECTED["conditional"], 1e-6)
        assert "incidental-parameter bias" in str(fit.summary())


def test_analytic_correction_matches_its_formula():
    data = make_panel(12, 40)
    uncorrected = tr.glm("y ~ x + factor(g)", data[data.groupby("g").y.transform("std") > 0], "binomial")
    rows = data[data.groupby("g").y.transform("std") > 0].assign(mu=np.asarray(tr.fitted(uncorrected)))
    weights = rows.mu * (1 - rows.mu)
    totals = weights.groupby(rows.g).transform("sum")
    centred = rows.x - (weights * rows.x).groupby(rows.g).transform("sum") / totals
    bias = -(weights * (1 - 2 * rows.mu) * centred / totals).sum() / 2 / (weights * centred**2).sum()
    model = tr.glm("y ~ x | g", data, "binomial")
    assert_allclose(tr.coef(model), tr.coef(uncorrected)["x"] - bias, 1e-6)
    assert_allclose(tr.coef(tr.update(model, bias_correction=False)), tr.coef(uncorrected)["x"], 1e-6)


def test_probit_with_pairs_is_refused():
    with pytest.raises(tr.TransregError, match="incidental-parameter bias"):
        tr.glm("y ~ x | g", make_panel(2), "binomial", "probit")


def test_theta_is_corrected():
    model = tr.glm("count ~ x | g", make_panel(3), "negbin")
    assert 1.7 < model.theta < 2.3  # the true value is 2
    assert tr.update(model, bias_correction=False).theta > 3.5


def test_dropped_levels_count_in_averages_and_anova():
    data = make_panel(4, 30)
    absorbed, dummies = (tr.glm(formula, data, "binomial") for formula in ("y ~ x | g", "y ~ x + factor(g)"))
    assert_allclose(tr.avg_predictions(absorbed).to_frame().estimate, data.y.mean(), 1e-7)
    assert_allclose(*(tr.avg_comparisons(fit, "x").to_frame().estimate for fit in (absorbed, dummies)), 1e-6)
    pooled = tr.glm("y ~ x", data, "binomial")
    assert_allclose(*(tr.anova(pooled, fit).to_frame().iloc[1, :4] for fit in (absorbed, dummies)), 1e-6)


def test_averages_by_many_absorbed_levels_have_errors():
    data = make_panel(4).assign(count=lambda frame: frame["count"] + 1)
    result, totals = (
        tr.avg_predictions(tr.glm("count ~ x | g", data, "poisson"), by="g"),
        data.groupby("g")["count"].sum(),
    )
    assert_allclose(result.to_frame()[["estimate", "std_error"]], np.c_[totals, np.sqrt(totals)] / 4, 1e-6)


def test_infinite_terms_cancel_in_contrasts():
    data = {"g": np.repeat(list("abc"), 20), "y": [k < count for count in (0, 12, 7) for k in range(20)]}
    model, expected = tr.glm("y ~ g", data, "binomial"), np.log(12 / 8 * 13 / 7)
    std_error = np.sqrt(1 / 12 + 1 / 8 + 1 / 7 + 1 / 13)
    result = tr.delta_method(model, ["gb - gc", "exp(gb - gc)", "gb", "gb / gc"]).to_frame()
    assert_allclose(result.estimate, [expected, np.exp(expected), np.inf, np.nan], 1e-6)
    assert_allclose(tr.linear_hypothesis(model, "gb = gc").statistic, (expected / std_error) ** 2, 1e-6)
    model = tr.glm("y ~ g + h", data | {"h": list("uv") * 30}, "binomial")
    ratios = tr.pairs(tr.emmeans(model, "h", scale="original")).to_frame()
    assert_allclose(ratios.estimate, np.exp(-tr.coef(model)["hv"]), 1e-6)


@pytest.mark.parametrize(("family", "link", "y"), [("binomial", "log", 1), ("poisson", "identity", 0)])
def test_maximum_on_boundary_is_refused(family, link, y):
    with pytest.raises(tr.TransregError, match="boundary"):
        tr.glm("y ~ g", {"g": list("aaaabbbb"), "y": [y] * 4 + [0, 1, 1, 0]}, family, link)


def test_restarts_find_global_maximum():
    x, y = np.arange(10.0), np.array([9, 4, 1, 0.5, 0.1, 0.1, 0.1, 0.1, 0.1, 9.5])

    def compute_profile_deviance(slope):
        return y @ y - (y @ np.exp(slope * x)) ** 2 / np.exp(2 * slope * x).sum()

    expected = optimize.brute(compute_profile_deviance, [(-6, 6)], Ns=200, full_output=True)[1]
    assert_allclose(tr.glm("y ~ x", {"x": x, "y": y}, "gaussian", "log").statistics.deviance, expected, 1e-5)


@pytest.mark.parametrize("seed", [14, 23, 24])
def test_restart_whose_means_underflow_is_not_a_perfect_fit(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=30) ** 3, rng.exponential(size=30)
    model = tr.glm("y ~ x", {"x": x, "y": y}, "gaussian", "log")
    expected = optimize.least_squares(lambda b: y - np.exp(b[0] + b[1] * x), [0, 0])
    assert_allclose(model.statistics.deviance, 2 * expected.cost, 1e-6)


def test_probability_difference_agrees_with_wald_test():
    model = tr.glm("am ~ wt + hp", tr.datasets.load("mtcars"), "binomial")
    p_value = tr.tidy(model).p_value[2]
    assert tr.avg_comparisons(model, {"hp": 50}, level=1 - p_value * 1.05).to_frame().conf_low[0] > 0
    assert tr.avg_comparisons(model, {"hp": 50}, level=1 - p_value * 0.95).to_frame().conf_low[0] < 0


def test_probability_and_ratio_intervals_match_two_by_two_table():
    model = tr.glm("y ~ g", {"g": np.repeat(["a", "b"], 30), "y": [1] + [0] * 29 + [1] * 8 + [0] * 22}, "binomial")
    z, limits = special.ndtri([0.025, 0.975]), ["conf_low", "conf_high"]
    expected = special.expit(np.log(1 / 29) + z * np.sqrt(1 + 1 / 29))
    assert_allclose(tr.avg_predictions(model, "g").to_frame()[limits].iloc[0], expected, 1e-6)
    expected = 8 * np.exp(z * np.sqrt(1 + 1 / 8 - 2 / 30))
    assert_allclose(tr.avg_comparisons(model, effect="ratio").to_frame()[limits].iloc[0], expected, 1e-6)


def test_smearing_uses_model_coefficients():
    cars = tr.datasets.load("cars")
    model = tr.lm("log(dist) ~ speed", cars)
    ratio = tr.avg_comparisons(model, effect="ratio", target="smearing").to_frame()
    assert_allclose(ratio[["conf_low", "conf_high"]].iloc[0], np.exp(tr.confint(model).iloc[1]), 1e-8)
    expected = np.exp(tr.fitted(model)).mean() * np.exp(tr.residuals(model)).mean()
    assert_allclose(tr.avg_predictions(model, target="smearing").to_frame().estimate, expected, 1e-6)


def test_table_reports_disagreement_between_scales():
    rng, g = np.random.default_rng(1), np.repeat([0, 1], 500)
    model = tr.lm("log(y) ~ g", {"g": g, "y": np.exp(rng.normal(size=1000) * (0.3 + g) - 0.3 * g)})
    assert "disagree in sign or significance" in " ".join(str(tr.avg_comparisons(model)).split())
    assert "disagree" not in str(tr.avg_comparisons(model, target="smearing"))


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_binary_quasibinomial_has_the_binomial_bias_correction(link):
    rng = np.random.default_rng(41)
    data = {"g": np.arange(300) // 6, "x": (x := rng.normal(size=300)), "y": rng.logistic(x) > 0}
    actual, expected = (tr.coef(tr.glm("y ~ x | g", data, family, link)) for family in ("quasibinomial", "binomial"))
    assert actual["x"] == pytest.approx(expected["x"])


def test_quasibinomial_bias_correction_is_invariant_to_the_scale_of_weights():
    rng = np.random.default_rng(42)
    data = {"g": np.arange(400) // 4, "x": (x := rng.normal(size=400)), "y": rng.binomial(3, 1 / (1 + np.exp(-x))) / 3}
    first, second = (tr.coef(tr.glm("y ~ x | g", data, "quasibinomial", weights=np.full(400, w)))["x"] for w in (1, 30))
    assert first == pytest.approx(second)
    assert first < 0.95 * tr.coef(tr.glm("y ~ x | g", data, "quasibinomial", bias_correction=False))["x"]
