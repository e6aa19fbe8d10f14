"""The contrasts, tests and notes that `interpret` selects or omits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr

MPG, WARPBREAKS, CARS = (tr.datasets.load(name) for name in ("mpg", "warpbreaks", "mtcars"))
pytestmark = pytest.mark.usefixtures("skip_model_checks")
RESULT_COLUMNS = ["estimate", "conf_low", "conf_high"]


def test_name_or_list_selects_variables():
    m = tr.lm("hwy ~ displ + drv + cty", MPG)
    assert [name for name, _ in tr.interpret(m, "drv").paragraphs] == ["drv"]
    assert tr.interpret(m, ["cty", "displ"]).to_frame().variable.tolist() == ["cty", "displ"]


def test_non_significant_interaction_reports_average_effect():
    m = tr.lm("mpg ~ am * vs", CARS)
    actual = tr.interpret(m, "am")
    assert f"no clear evidence that it does (p = {tr.tidy(m).p_value.iloc[-1]:.2f})" in str(actual)
    assert_allclose(actual.to_frame()[RESULT_COLUMNS], tr.avg_comparisons(m, "am").to_frame()[RESULT_COLUMNS])
    at_one = tr.interpret(m, "am", at={"vs": 1}).to_frame()
    assert_allclose(at_one.estimate, tr.coef(m)[["am", "am:vs"]].sum())


def test_groups_are_compared_within_common_support():
    m = tr.lm("Sepal.Length ~ Petal.Length * relevel(Species, 'virginica')", tr.datasets.load("iris"))
    actual = tr.interpret(m, "Species")
    assert "setosa and those with Species = virginica do not overlap in Petal.Length" in str(actual)
    assert "Where Petal.Length = 4.8," in str(actual)  # versicolor reaches 5.1, and virginica starts at 4.5
    assert "an extrapolation, since the groups do not overlap in Petal.Length" in str(
        tr.interpret(m, "Species", at={"Petal.Length": 3})
    )


def compute_detection_rate(curve, right, trials):
    rng, detection_count = np.random.default_rng(5), 0
    for _ in range(trials):
        x = rng.uniform(0, 10, 150)
        detection_count += "turns" in str(
            tr.interpret(tr.lm(f"y ~ {right}", {"x": x, "y": curve(x) + rng.normal(size=150)}))
        )
    return detection_count / trials


@pytest.mark.parametrize("right", ["poly(x, 2)", "ns(x, 6)"])
def test_extremum_detection_has_low_false_positive_rate_and_full_power(right):
    assert compute_detection_rate(np.zeros_like, right, 40) <= 0.1
    assert compute_detection_rate(lambda x: (x - 4) ** 2 / 6, right, 10) == 1


def test_parabola_fitted_to_plateau_reports_no_extremum():
    x = np.linspace(0, 10, 2000)
    data = {"x": x, "y": 3 - 3 * np.exp(-x / 2) + np.random.default_rng(2).normal(size=2000) / 4}
    assert tr.turning_points(m := tr.lm("y ~ poly(x, 2)", data), "x").conf_high[0] < 8
    assert "turns" not in str(tr.interpret(m))


def test_extremum_is_reported_by_monotone_segments():
    x = np.linspace(0, 10, 101)
    m = tr.lm("-y ~ poly(x, 2)", {"x": x, "y": (x - 4) ** 2 + np.resize([0.1, -0.1], 101)})
    actual = tr.interpret(m)
    assert "a minimum near x = 4." in str(actual)
    assert actual.to_frame().change.tolist() == ["0.5 to 4", "4 to 9.5"]
    assert_allclose(actual.to_frame().estimate, [-(3.5**2), 5.5**2], atol=0.02)
    assert "On the way the fitted curve turns" in str(tr.interpret(m, {"x": (1, 7)}))


@pytest.mark.parametrize(("unit", "step"), [(1, "+1"), (1e3, "+100"), (1e5, "+10000"), (1e-3, "+0.001")])
def test_default_step_scales_with_range(unit, step):
    assert tr.interpret(tr.lm("hwy ~ x", MPG.assign(x=MPG.displ * unit))).to_frame().change.tolist() == [step]


def test_many_groups_are_summarised_by_their_extremes():
    m = tr.lm("hwy ~ manufacturer", MPG)
    ((_, sentences),), means = tr.interpret(m).paragraphs, MPG.groupby("manufacturer").hwy.mean()
    widest = tr.pairs(tr.emmeans(m, "manufacturer")).to_frame().nlargest(1, "estimate").squeeze()
    assert len(sentences) == 2 and f"between {means.idxmin()} and {means.idxmax()}" in sentences[1]
    assert f"{widest.conf_low:.3g} to {widest.conf_high:.3g} higher" in sentences[1]
    assert len(tr.interpret(m).to_frame()) == 14


def test_interval_bounds_are_ordered_with_directions():
    m = tr.lm("mpg ~ wt + drat", CARS)
    (low, high), (drat_low, drat_high) = tr.confint(m).to_numpy()[1:]
    text = str(tr.interpret(m, {"wt": 1, "drat": 1}))
    assert f"lower (95% CI {-high:.3g} to {-low:.3g} lower)" in text
    assert f"(95% CI {-drat_low:.3g} lower to {drat_high:.3g} higher)" in text
    assert "drat is not clearly associated" in text


@pytest.mark.parametrize("left", ["log(y + 1)", "log1p(y)", "asinh(y)", "log10(y + 0.5)"])
def test_log_response_with_zeros_reports_no_percentage_or_median(left):
    m = tr.lm(f"{left} ~ wt", CARS.assign(y=CARS.carb - 1))
    actual = tr.interpret(m, {"wt": 1})
    assert_allclose(actual.to_frame().estimate, tr.coef(m)["wt"])
    assert 'glm("y ~ wt"' in str(actual) and "glm" not in str(actual.for_client())
    assert "% higher" not in str(actual) and "median" not in str(actual) and "units" in str(actual.for_client())


@pytest.mark.parametrize(
    ("left", "family", "link", "phrase"),
    [
        ("I(carb > 2)", "binomial", None, "odds ratio"),
        ("carb", "poisson", None, "rate ratio"),
        ("mpg", "Gamma", "log", "ratio of means"),
    ],
)
def test_glm_effects_are_exponentiated_coefficients(left, family, link, phrase):
    m = tr.glm(f"{left} ~ wt + qsec", CARS, family, link)
    actual = tr.interpret(m, {"wt": 1, "qsec": 1})
    assert_allclose(
        actual.to_frame()[RESULT_COLUMNS], np.exp(np.column_stack([tr.coef(m), tr.confint(m, method="wald")]))[1:]
    )
    assert phrase in str(actual)


def test_probability_change_is_invariant_to_grouping_trials():
    cases = MPG.assign(y=MPG.hwy > 24, cyl=MPG.cyl.clip(4, 8))
    counted = cases.groupby(["cyl", "year"], as_index=False).y.agg(yes="sum", n="size")
    single = tr.glm("y ~ cyl + year", cases, "binomial")
    expected = tr.avg_comparisons(single).to_frame()[RESULT_COLUMNS]
    for m in (single, tr.glm("cbind(yes, n - yes) ~ cyl + year", counted, "binomial")):
        actual = tr.interpret(m, {"cyl": 1})
        assert_allclose(actual.to_frame().filter(like="probability"), expected, rtol=1e-6)
        assert "percentage points" in str(actual)


def test_absorbed_factors_are_held_fixed():
    m = tr.glm("I(cty > 16) ~ displ | year + drv", MPG.query("drv != 'r'"), "binomial")
    assert "with year and drv held fixed." in str(tr.interpret(m))


def test_sentences_include_labels_and_selection_note():
    m = tr.step(tr.lm("log(breaks) ~ wool * tension", WARPBREAKS))
    text = str(tr.interpret(m, labels={"breaks": "breaks per loom", "tension": "loom tension"}))
    assert "geometric mean of breaks per loom" in text and "to vary with loom tension" in text
    assert "a search of these data (step)" in text


def test_average_elasticity_raises_if_fit_crosses_zero():
    m = tr.lm("dist ~ speed", tr.datasets.load("cars"))
    with pytest.raises(tr.TransregError, match=r"zero .* in 2 of the rows"):
        tr.slopes(m, "speed", elasticity=True)
    actual = tr.slopes(m, "speed", pd.DataFrame({"speed": [20]}), elasticity=True)
    assert_allclose(actual.estimate, 20 * tr.coef(m)["speed"] / tr.predict(m, {"speed": [20]}))


@pytest.mark.filterwarnings("ignore:no coefficient can be estimated")
def test_average_excludes_group_with_non_estimable_slope():
    """Every Lincoln has the same engine."""
    actual, expected = (
        tr.interpret(tr.lm("hwy ~ displ * manufacturer", rows), "displ")
        for rows in (MPG, MPG.query("manufacturer != 'lincoln'"))
    )
    assert "leaves out manufacturer = lincoln" in str(actual)
    assert_allclose(actual.to_frame().estimate, expected.to_frame().estimate)


def test_seasonal_curve_reports_largest_rise_and_fall():
    t = np.arange(120.0)
    m = tr.lm("y ~ sin(pi * t / 6)", {"t": t, "y": np.sin(np.pi * t / 6) + np.resize([0.01, -0.01], 120)})
    assert_allclose(sorted(tr.interpret(m).to_frame().estimate), [-2, 2], atol=0.01)


def test_estimated_breakpoint_has_no_wald_test():
    assert "(p " not in str(tr.interpret(tr.segmented(tr.lm("hwy ~ displ", MPG), "displ")))


@pytest.mark.parametrize(
    ("term", "phrase"),
    [
        ("I(carb == 4)", "for carb = 4 than for carb other than 4"),
        ("(hp >= 120)", "for hp >= 120 than for hp < 120"),
        ("I(carb %in% c(1, 2))", "for carb %in% c(1, 2) than for not (carb %in% c(1, 2))"),
    ],
)
def test_logical_term_is_written_as_condition(term, phrase):
    assert phrase in " ".join(str(tr.interpret(tr.lm(f"mpg ~ {term}", CARS))).split())
    table = " ".join(tr.interpret(tr.lm(f"mpg ~ wt:{term}", CARS), "wt").to_frame().change)
    assert "TRUE" not in table


def test_frame_attrs_name_covariance():
    m = tr.lm("hwy ~ poly(displ, 2)", MPG, vcov="HC1")
    for frame in (tr.slopes(m, "displ"), tr.slopes(m, "displ", MPG[:2]), tr.turning_points(m, "displ")):
        assert "HC1" in frame.attrs["errors"]
    assert tr.slopes(m, "displ", vcov="iid").attrs["errors"] == "ordinary"


def test_binomial_outcome_names_event_or_proportion():
    data = {"dead": [1, 4, 9, 13, 18], "alive": [19, 16, 11, 7, 2], "dose": [0, 1, 2, 3, 4]}
    grouped = tr.interpret(tr.glm("cbind(dead, alive) ~ dose", data, family="binomial"))
    assert "odds of dead rather than alive" in " ".join(str(grouped).split())
    proportion = tr.interpret(tr.glm("I(dead/20) ~ dose", data, family="quasibinomial"))
    assert "the proportion is" in " ".join(str(proportion).split())


def test_equal_effects_are_not_split_by_moderator():
    assert len(tr.interpret(tr.lm("hwy ~ displ * I(cty == 13) + cty", MPG), "displ").to_frame()) == 1
