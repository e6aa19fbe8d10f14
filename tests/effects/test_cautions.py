"""`interpret` and `report` agree with `diagnose`: advised errors, cautions and saved findings."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import transreg as tr

RESULT_COLUMNS = ["estimate", "conf_low", "conf_high"]


def make_line(size=100, seed=1):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=size), "z": rng.normal(size=size), "e": rng.normal(size=size)})
    return data.assign(y=data.x + data.e, t=np.arange(size))


def make_panel(get_start=lambda unit: np.where(unit < 20, 5, 99), correlation=0.7):
    errors = signal.lfilter([1], [1, -correlation], np.random.default_rng(2).normal(size=(40, 30)))[:, -10:]
    unit, period = np.divmod(np.arange(400), 10)
    data = pd.DataFrame({"unit": unit, "period": period, "on": (period >= get_start(unit)) * 1})
    return data.assign(y=data.on + errors.ravel(), treat=(unit < 20) * 1, post=(period >= 5) * 1)


def make_mistyped_line():
    data = make_line()
    data.loc[11, ["x", "y"]] = 12, -25
    return data


def get_checks(model):
    return tr.diagnose(model).to_frame().set_index("check")


def get_slope_interval(model, name):
    return [tr.coef(model)[name], *tr.confint(model, method="wald").loc[name]]


def get_effect(model, changes, **options):
    return tr.interpret(model, changes, only=True, **options).to_frame().iloc[0]


def test_sound_model_keeps_ordinary_interval():
    model = tr.lm("y ~ x + z", make_line())
    actual = tr.interpret(model, {"x": 1}, only=True)
    assert_allclose(actual.to_frame()[RESULT_COLUMNS], [get_slope_interval(model, "x")])
    assert actual.to_frame().caution.tolist() == [""] and "Standard errors" not in str(actual)


def test_unequal_spread_selects_robust_errors_unless_iid_is_given():
    model = tr.lm("y ~ x", make_line(300).assign(y=lambda d: d.x + d.e * np.exp(d.x / 2)))
    assert_allclose(
        [*get_effect(model, {"x": 1})[RESULT_COLUMNS]], get_slope_interval(tr.update(model, vcov="HC3"), "x")
    )
    assert_allclose([*get_effect(model, {"x": 1}, vcov="iid")[RESULT_COLUMNS]], get_slope_interval(model, "x"))
    assert "HC3" not in str(tr.interpret(tr.update(model, vcov="iid")))
    assert "HC3" in str(tr.interpret(model)) and "do not allow for that" in str(tr.interpret(model, vcov="iid"))


def test_overdispersion_selects_robust_errors():
    model = tr.glm("breaks ~ wool", tr.datasets.load("warpbreaks"), "poisson")
    expected = np.exp(get_slope_interval(tr.update(model, vcov="HC3"), "woolB"))
    assert_allclose([*get_effect(model, "wool")[RESULT_COLUMNS]], expected)


@pytest.mark.parametrize("sample_seed", [None, 0])
def test_panel_is_clustered_by_unit_in_any_row_order(sample_seed):
    data = make_panel() if sample_seed is None else make_panel().sample(frac=1, random_state=sample_seed)
    model = tr.lm("y ~ on | period + unit", data)
    expected = get_slope_interval(tr.update(model, cluster="unit"), "on")
    assert_allclose([*get_effect(model, "on")[RESULT_COLUMNS]], expected)
    assert 'lmer("y ~ on + (1 | unit) + (1 | period)", data)' in " ".join(tr.diagnose(model).course)


def test_clusters_handle_only_dependence_within_them():
    models = {name: tr.lm("y ~ on | unit + period", make_panel(), cluster=name) for name in ("unit", "period")}
    assert [get_checks(model).status["dependence"] for model in models.values()] == ["handled", "problem"]
    assert [get_effect(model, "on").caution for model in models.values()] == ["", "dependence"]


def test_random_walk_has_dependence_caution_only_for_persistent_predictor():
    model = tr.lm("y ~ t + x", make_line().assign(y=lambda d: d.e.cumsum()), vcov=tr.newey_west())
    assert get_checks(model).status["dependence"] == "problem"
    assert tr.interpret(model).to_frame().caution.tolist() == ["dependence", ""]


def test_factor_in_short_blocks_gets_no_newey_west_interval():
    data = tr.datasets.load("mpg")[["hwy", "manufacturer"]]
    assert set(tr.interpret(tr.lm("hwy ~ manufacturer", data)).to_frame().caution) == {"dependence"}


def test_rows_sorted_by_response_within_groups_are_not_dependent():
    data = make_line().assign(g=lambda d: d.t // 25).sort_values(["g", "y"])
    assert "dependence" not in get_checks(tr.lm("y ~ factor(g)", data)).index


def test_influential_row_is_named_with_estimate_without_it():
    data = make_mistyped_line()
    actual = tr.interpret(tr.lm("y ~ x", data, vcov="HC1"), {"x": 1})
    estimate, low, high = get_slope_interval(tr.lm("y ~ x", data.drop(11), vcov="HC1"), "x")
    assert actual.to_frame().caution.tolist() == ["influence"]
    assert str(actual).startswith("The estimate for x depends on row 11,")
    assert f"{estimate:.3g} higher (95% CI {low:.3g} to {high:.3g} higher)" in str(actual)


def test_curvature_is_found_in_any_row_order_and_advice_removes_it():
    data = make_line(200).assign(y=lambda d: np.sin(2 * d.x) + d.e / 2)
    model, sorted_model = (tr.lm("y ~ x", rows) for rows in (data, data.sort_values("x")))
    assert_allclose(*(get_checks(each).p_value["curvature in x"] for each in (model, sorted_model)))
    actual = tr.interpret(sorted_model)
    assert actual.to_frame().caution.tolist() == ["curvature"] and "CI" not in str(actual)
    assert 'update(model, ". ~ . - x + ns(x, 4)")' in str(actual) and "update" not in str(actual.for_client())


@pytest.mark.parametrize(("start_count", "expected"), [(1, ""), (3, "staggered")])
def test_staggered_adoption_needs_several_dates(start_count, expected):
    data = make_panel(lambda unit: np.where(unit < 30, 3 + 2 * (unit % start_count), 99), correlation=0)
    assert get_effect(tr.lm("y ~ on | unit + period", data[1:], cluster="unit"), "on").caution == expected


@pytest.mark.parametrize("formula", ["on | unit + name", "treat:on | unit + period"])
def test_staggered_adoption_is_found_with_text_periods_and_in_a_product(formula):
    data = make_panel(lambda unit: np.where(unit < 20, 3 + 2 * (unit % 3), 99), correlation=0)
    model = tr.lm(f"y ~ {formula}", data.assign(name="p" + (data.period + 6).astype(str))[1:], cluster="unit")
    assert set(tr.interpret(model).to_frame().caution) == {"staggered"}


@pytest.mark.filterwarnings("ignore:no coefficient can be estimated")
@pytest.mark.parametrize("term", ["treat * post", "treat:post", "I(treat * post)"])
@pytest.mark.filterwarnings("ignore:the CR2 standard error is NaN")
@pytest.mark.parametrize("effects", ["| unit + period", "+ factor(unit) + factor(period)"])
def test_difference_in_differences_equals_double_difference_of_means(term, effects):
    data = make_panel()
    means = data.groupby(["treat", "post"]).y.mean()
    actual = tr.interpret(tr.lm(f"y ~ {term} {effects}", data, cluster="unit"), ["treat", "post"])
    assert_allclose(actual.to_frame().estimate, means[1, 1] - means[1, 0] - means[0, 1] + means[0, 0])
    assert str(actual).count("difference in differences") == 1


def test_excess_zeros_statistic_matches_van_den_broek():
    rng = np.random.default_rng(3)
    y = rng.poisson(3, 300) * (rng.random(300) < 0.8)
    probability, row = np.exp(-y.mean()), get_checks(tr.glm("y ~ 1", {"y": y}, "poisson")).loc["excess zeros"]
    variance = 300 * probability * (1 - probability - y.mean() * probability)
    assert row.statistic == pytest.approx(((y == 0).sum() - 300 * probability - 0.5) / variance**0.5)
    assert row.status == "problem"


@pytest.mark.parametrize(
    "fit",
    [
        lambda: tr.lm("y ~ on", make_panel()),
        lambda: tr.lm("y ~ on | unit + period", make_panel()),
        lambda: tr.lm("I(y^2) ~ poly(x, 2) + z", make_line()),
        lambda: tr.glm("I(y > 0) ~ x", make_line(), "binomial"),
    ],
)
def test_loaded_model_has_same_interpretation(fit, tmp_path):
    tr.save(model := fit(), tmp_path / "model.json")
    assert str(tr.interpret(tr.load(tmp_path / "model.json"))) == str(tr.interpret(model))


@pytest.mark.parametrize("label", ["Ann Smith", 11])
def test_saved_model_keeps_influence_caution_without_label_or_estimate(label, tmp_path):
    data = make_mistyped_line()
    tr.save(tr.lm("y ~ x", data.rename(index={11: label}), vcov="HC1"), path := tmp_path / "model.json")
    actual = tr.interpret(tr.load(path))
    assert actual.to_frame().caution.tolist() == ["influence"] and "depends on 1 unusual row" in str(actual)
    assert "load the model with its data" in str(actual) and f'"{label}"' not in path.read_text()
    saved_values = [
        values for _, values in json.loads(path.read_text())["model"]["summaries"]["row_statistics"]["values"]
    ]
    assert all(value in (0, 1) or value in data.x.tolist() for values in saved_values for value in values)
    assert "depends on row 11" in str(tr.interpret(tr.load(path, data)))


@pytest.mark.parametrize("formula", ["y ~ on", "y ~ on + period", "y ~ on | period"])
@pytest.mark.parametrize("order", [["unit", "period"], ["period", "unit"], ["random"]])
def test_pooled_panel_is_clustered_by_unit_outside_formula(formula, order, set_block_rows):
    set_block_rows(256)
    data = make_panel().assign(random=np.random.default_rng(0).permutation(400)).sort_values(order)
    model = tr.lm(formula, data)
    expected = get_slope_interval(tr.update(model, cluster="unit"), "on")
    assert_allclose([*get_effect(model, "on")[RESULT_COLUMNS]], expected)


def test_unit_test_is_one_way_anova_of_standardised_residuals():
    model = tr.lm("y ~ on", data := make_panel().sample(frac=1, random_state=0))
    expected = stats.f_oneway(*(values for _, values in tr.rstandard(model).groupby(data.unit)))
    assert_allclose(get_checks(model).statistic["dependence in groups"], expected.statistic)


def test_shuffled_rows_are_not_clustered_without_dependence_or_panel_index():
    independent, dependent = (make_panel(correlation=value).sample(frac=1, random_state=0) for value in (0, 0.7))
    for data in (independent, dependent.drop(columns="period")):
        assert "Standard errors" not in str(tr.interpret(tr.lm("y ~ on", data)))


def test_binary_response_sorted_in_batches_keeps_ordinary_errors():
    data = make_line(900).assign(y=lambda d: d.x / 8 + d.e > 0, batch=lambda d: d.t // 300)
    model = tr.glm("y ~ x", data.sort_values(["batch", "y"]), "binomial")
    assert_allclose([*get_effect(model, {"x": 1})[RESULT_COLUMNS]], np.exp(get_slope_interval(model, "x")))


def test_mixed_model_checks_do_not_depend_on_response_units():
    data = make_panel().assign(x=make_line(400).x.clip(-2, 2)).eval("y = y + x ** 2")
    large, small = (tr.lmer("y ~ x + (1 | unit)", data.assign(y=data.y * unit)) for unit in (1, 0.001))
    assert tr.log_lik(small) > 0 and get_effect(small, "x").caution == "curvature"
    pd.testing.assert_series_equal(get_checks(small).status, get_checks(large).status)


def test_influence_allows_for_overdispersion():
    data = tr.datasets.load("warpbreaks")
    poisson, quasi = (tr.glm("breaks ~ wool + tension", data, family) for family in ("poisson", "quasipoisson"))
    actual = get_checks(poisson).loc["influence"]
    assert actual.status == "ok"
    assert_allclose(actual.statistic, tr.cooks_distance(quasi).max(), rtol=1e-4)


def test_joint_test_is_stated_if_no_contrast_with_reference_is_clear():
    errors = stats.norm.ppf((np.random.default_rng(3).permutation(30) + 0.5) / 30)
    groups = [errors + mean for mean in (0, -0.4, 0.4)]
    data = pd.DataFrame({"g": np.repeat(list("abc"), 30), "y": np.concatenate(groups)})
    text = " ".join(str(tr.interpret(tr.lm("y ~ g", data))).split())
    assert text.count("not clearly different") == 2
    assert f"the 3 groups of g do differ (Wald test, p = {stats.f_oneway(*groups).pvalue:.3f})" in text


@pytest.mark.usefixtures("skip_model_checks")
def test_rounded_endpoints_match_stated_percentage():
    data = make_line(101).assign(a=948 * np.geomspace(0.01, 100, 101), b=lambda d: 40 + d.z)
    assert "from its median of 948 to 1043," in " ".join(str(tr.interpret(tr.lm("y ~ I(a / b)", data), "a")).split())


def test_saved_advised_errors_omit_leverage_vectors_of_units(tmp_path):
    data = make_panel().assign(x=make_line(400).x)
    tr.save(model := tr.lm("y ~ on + ns(x, 16)", data), path := tmp_path / "model.json")
    actual, expected = (get_effect(each, "on") for each in (tr.load(path), model))
    assert "eigenvectors" not in path.read_text() and actual.conf_low <= expected.conf_low < actual.estimate


def test_series_is_not_clustered_by_year():
    data = make_line(240).assign(y=lambda d: signal.lfilter([1], [1, -0.8], d.e), year=lambda d: d.t // 12)
    assert "Newey-West" in str(tr.interpret(tr.lm("y ~ x", data)))


def test_curve_in_time_with_independent_errors_has_curvature_caution():
    data = make_line().assign(y=lambda d: ((d.t - 40) / 20) ** 2 + d.e)
    assert get_effect(tr.lm("y ~ t", data), "t").caution == "curvature"


def test_interaction_check_of_large_data_is_independent_of_row_order():
    data = make_line(25_000)
    assert_allclose(*(get_checks(tr.lm("y ~ x + z", rows)).p_value["interactions"] for rows in (data, data[::-1])))


@pytest.mark.filterwarnings("ignore:no coefficient can be estimated")
@pytest.mark.parametrize("formula", ["treat * post", "factor(treat) * factor(post)"])
def test_wald_tests_by_variable_ignore_absorbed_main_effects(formula):
    data = make_panel().assign(x=make_line(400).x)
    model = tr.lm(f"y ~ x + {formula} | unit + period", data[3:], cluster="unit")
    expected = tr.tidy(model).statistic.iloc[[0, -1, -1]] ** 2
    assert_allclose(tr.anova(model, by="variable").to_frame()["F value"].iloc[:3], expected)


def test_log_response_states_a_mean_that_disagrees():
    """The logs have the same mean in both groups, but the means of y have the ratio exp(0.595)."""
    errors = stats.norm.ppf((np.random.default_rng(5).permutation(400) + 0.5) / 400)
    data = pd.DataFrame({"g": np.repeat([0, 1], 400), "y": np.exp(np.append(0.5 * errors, 1.2 * errors))})
    assert "ordinary mean of y" in str(tr.interpret(tr.lm("log(y) ~ g", data)))
    assert "ordinary mean" not in str(
        tr.interpret(tr.lm("log(y) ~ x", make_line().assign(y=lambda d: np.exp(d.y / 4))))
    )


def test_rate_ratio_is_only_for_counts():
    data = make_line().assign(count=lambda d: np.random.default_rng(4).poisson(np.exp(d.x / 2)))
    counts, dollars = (tr.glm(f"{left} ~ x", data, "quasipoisson") for left in ("count", "I(count * 9.99)"))
    assert "rate ratio" in str(tr.interpret(counts)) and "ratio of means" in str(tr.interpret(dollars))
    assert "ratio of means" in str(tr.interpret(tr.glm("I(count * 999) ~ x", data, "poisson")))


def test_segmented_model_reports_slope_of_each_piece():
    data = make_line().assign(y=lambda d: d.t / 10 - np.maximum(d.t - 60, 0) / 4 + d.e / 3)
    model = tr.segmented(tr.lm("y ~ t", data), "t")
    assert_allclose(tr.interpret(model).to_frame().estimate, 10 * tr.coef(model).iloc[1:].cumsum())


def test_report_gives_one_interval_for_an_odds_ratio(tmp_path):
    model = tr.glm("I(y > 0) ~ I(x > 0)", make_line(), "binomial")
    text = tr.report(model, tmp_path / "report.html", sections="estimates").read_text()
    assert f"{get_effect(model, 'x').conf_high:.3g}"[:2] in text and "profile" not in text


def test_mixed_model_influence_is_largest_cooks_distance():
    model = tr.lmer("y ~ x + (1 | unit)", make_panel().assign(x=make_line(400).x))
    assert_allclose(get_checks(model).statistic["influence"], tr.cooks_distance(model).max())


def test_mixed_model_averages_name_their_own_errors():
    model = tr.lmer("log(y) ~ on + (1 | unit)", make_panel().eval("y = 2 ** y"))
    for table in (tr.avg_comparisons(model), tr.avg_predictions(model)):
        assert "from the mixed model" in str(table) and "HC3" not in str(table) and "smearing" not in str(table)


@pytest.mark.parametrize("sample_seed", [None, 0])
def test_unit_effects_of_pooled_panel_are_not_curvature(sample_seed):
    """Both x and the error are nearly constant within each of 20 units, and are independent."""
    rng, (unit, period) = np.random.default_rng(3), np.divmod(np.arange(600), 30)
    x, y = rng.normal(size=(2, 20))[:, unit] + rng.normal(size=(2, 600)) / 10
    data = pd.DataFrame({"unit": unit, "period": period, "x": x, "y": y})
    data = data if sample_seed is None else data.sample(frac=1, random_state=sample_seed)
    statuses = [get_checks(tr.lm("y ~ x", rows)).status["curvature in x"] for rows in (data, data[["x", "y"]])]
    assert statuses == ["ok", "problem"]


def test_dot_formula_has_the_caution_of_its_expansion():
    cars = tr.datasets.load("cars")
    cars.loc[49, "dist"] = -900
    actual, expected = (tr.interpret(tr.lm(formula, cars)) for formula in ("dist ~ .", "dist ~ speed"))
    assert list(actual.to_frame()["caution"]) == ["influence"]
    assert str(actual) == str(expected)
