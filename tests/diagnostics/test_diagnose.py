"""Each check's statistic against its definition, and its status under simulated violations."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import transreg as tr
from transreg import TransregError, TransregWarning, datasets, diagnose, glm, lm
from transreg.diagnostics.diagnose import diagnose_for_reader


def get_check_table(model):
    return diagnose(model).to_frame().set_index("check")


def make_data(seed, size=400):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"x": rng.uniform(1, 10, size), "z": rng.normal(size=size), "e": rng.normal(size=size)})


def test_check_statistics_match_definitions():
    data = datasets.load("mtcars")
    model = lm("mpg ~ log(hp) + wt", data, weights="1/disp")
    actual, standardised = get_check_table(model), tr.rstandard(model)
    cubic = tr.anova(model, lm("mpg ~ poly(log(hp), 3) + wt", data, weights="1/disp")).to_frame().iloc[1]
    assert actual.loc["curvature in hp", "statistic"] == pytest.approx(cubic["F"])
    assert actual.loc["curvature in hp", "p_value"] == pytest.approx(min(1, 2 * cubic["Pr(>F)"]))
    koenker = 32 * np.corrcoef(standardised**2, tr.fitted(model))[0, 1] ** 2
    assert actual.loc["non-constant variance", "statistic"] == pytest.approx(koenker)
    assert actual.loc["normality", "p_value"] == pytest.approx(stats.normaltest(standardised).pvalue)
    assert actual.loc["outliers", "p_value"] == pytest.approx(64 * stats.t.sf(tr.rstudent(model).abs().max(), 28))
    assert actual.loc["influence", "statistic"] == pytest.approx(tr.cooks_distance(model).max())


@pytest.mark.parametrize(
    ("make", "check", "pattern"),
    [
        (lambda d: d["x"] + d["z"] ** 2 + d["e"], "curvature in z", "bend"),
        (lambda d: d["x"] * (1 + 0.2 * d["e"]), "non-constant variance", "rises"),
        (lambda d: d["x"] + d["e"] * np.exp(d["z"] / 2), "variance by predictors", "differs"),
        (lambda d: d["x"] - np.exp(d["e"] / 2), "normality", "skewed to the left"),
        (lambda d: d["x"] + d["e"] + 9 * (d.index == 17), "outliers", "row 17 "),
        (lambda d: d["x"] + d["e"] + 30 * d.index.isin([3, 17]), "outliers", "rows "),
        (lambda d: d["x"] + d["e"] * (0.3 + (d["x"] - 5.5) ** 2 / 8), "non-constant variance", "least at middling"),
        (lambda d: d["x"] * (1 + d["z"] / 4) + d["e"], "interactions", "x and z"),
        (lambda d: d["x"] + signal.lfilter([1], [1, -0.6], d["e"]), "dependence", "the one before"),
        (lambda d: d["x"] + d["e"] > 5, "kind of response", "0 and 1"),
        (lambda d: np.maximum(d["x"] + d["e"] - 4, 0), "kind of response", "is zero in"),
    ],
)
def test_detects_simulated_violation(make, check, pattern):
    row = get_check_table(lm("y ~ x + z", make_data(1).assign(y=make))).loc[check]
    assert row["status"] == "problem"
    assert pattern in row["finding"]
    assert row["advice"]


def test_influential_row_is_reported_by_index_label():
    data = make_data(2, 40).assign(y=lambda d: d["x"] + d["e"]).rename(index={3: "odd one"})
    data.loc["odd one", "x"] = 60
    assert "row odd one moves the fit" in get_check_table(lm("y ~ x", data)).loc["influence", "finding"]


def test_false_positive_rate_is_at_most_ten_percent():
    models = (lm("y ~ x + z", make_data(seed, 100).assign(y=lambda d: d["x"] + d["e"])) for seed in range(60))
    assert np.mean([(get_check_table(model)["status"] == "problem").any() for model in models]) <= 0.1


def test_small_effects_are_negligible_in_large_sample():
    data = make_data(3, 200_000).assign(
        y=lambda d: d["x"] + 0.03 * d["z"] ** 2 + d["e"] * (1 + d["x"] / 100) + 0.02 * d["e"] ** 2
    )
    model = lm("y ~ x + z", data)
    assert set(get_check_table(model).loc[["curvature in z", "non-constant variance", "normality"], "status"]) == {
        "negligible"
    }
    assert "Nothing here calls for a change" in str(diagnose(model))


def test_rejects_perfect_fit_and_too_few_residual_df():
    with pytest.raises(TransregError, match="too few"):
        diagnose(lm("y ~ x", {"x": [1, 2, 3], "y": [1, 3, 2]}))
    with pytest.warns(TransregWarning):
        perfect = lm("x ~ I(2 * x)", make_data(4))
    with pytest.raises(TransregError, match="perfect"):
        diagnose(perfect)


def test_interaction_and_dispersion_statistics_match_definitions():
    data = datasets.load("warpbreaks")
    expected = tr.anova(lm("breaks ~ wool + tension", data), lm("breaks ~ wool * tension", data)).to_frame()
    assert get_check_table(lm("breaks ~ wool + tension", data)).loc["interactions", "statistic"] == pytest.approx(
        expected["F"].iloc[1]
    )
    poisson_model = glm("breaks ~ wool + tension", data, "poisson")
    row = get_check_table(poisson_model).loc["overdispersion"]
    assert row["size"] == pytest.approx((tr.residuals(poisson_model, type="pearson") ** 2).sum() / 50)
    assert row["status"] == "problem" and '"negbin"' in row["advice"]


def test_wrong_family_gives_single_recommendation():
    diagnosis = diagnose(lm("y ~ x + z", make_data(5).assign(y=lambda d: np.floor(np.exp(d["x"] / 3 - 1 + d["e"])))))
    (step,) = diagnosis.course
    assert "glm" in step and "try a log" not in str(diagnosis).lower()


def test_violation_covered_by_covariance_is_handled():
    data = make_data(6).assign(t=np.arange(400), y=lambda d: d["x"] + signal.lfilter([1], [1, -0.6], d["e"]))
    assert "in order of t" in get_check_table(lm("y ~ x + t", data)).loc["dependence", "advice"]
    assert get_check_table(lm("y ~ x + t", data, vcov="HC3")).loc["dependence", "status"] == "problem"
    serial = lm("y ~ x + t", data, vcov=tr.newey_west())
    assert get_check_table(serial).loc["dependence", "status"] == "handled"
    assert "newey_west" not in str(diagnose(serial))
    heteroscedastic = lm("y ~ x + z", data.assign(y=lambda d: d["x"] + d["e"] * np.exp(d["z"] / 2)), vcov="HC3")
    assert get_check_table(heteroscedastic).loc["variance by predictors", "status"] == "handled"


def test_recommends_clustering_by_panel_unit():
    data = make_data(7).assign(
        firm=np.repeat(list("abcdefghij"), 40), y=lambda d: d["x"] + signal.lfilter([1], [1, -0.8], d["e"])
    )
    for formula in ("y ~ x + firm", "y ~ x | firm"):
        assert 'cluster="firm"' in get_check_table(lm(formula, data)).loc["dependence", "advice"]


def test_heteroscedasticity_is_not_reported_as_curvature():
    def has_curvature_problem(seed):
        data = make_data(seed, 200).assign(y=lambda d: d["x"] + d["e"] * (0.1 + d["z"] ** 2))
        return get_check_table(lm("y ~ x + z", data)).loc["curvature in z", "status"] == "problem"

    assert np.mean([has_curvature_problem(seed) for seed in range(30)]) <= 0.1


def test_dependence_check_is_skipped_when_sorted_by_response():
    diagnosis = diagnose(lm("y ~ x", make_data(8).assign(y=lambda d: d["x"] / 4 + d["e"]).sort_values("y")))
    assert "dependence" not in diagnosis.to_frame()["check"].tolist()
    assert any("sorted by the response" in phrase for phrase in diagnosis.unchecked)


def test_reader_diagnosis_uses_labels_and_no_code():
    diagnosis = diagnose_for_reader(lm("hwy ~ displ + drv", datasets.load("mpg")), {"displ": "engine size"})
    assert "curvature in engine size" in str(diagnosis) and diagnosis.course
    assert not any(word in str(diagnosis) for word in ("(m", "displ", "vcov", "~"))


def test_results_are_independent_of_block_size(set_block_rows):
    data = make_data(9).assign(y=lambda d: d["x"] * (1 + d["z"] / 9) + signal.lfilter([1], [1, -0.4], d["e"]))
    expected = get_check_table(lm("y ~ x + z", data))
    set_block_rows(64)
    pd.testing.assert_frame_equal(get_check_table(lm("y ~ x + z", data)), expected)


def test_separation_is_first_recommendation():
    data = make_data(3).assign(y=lambda d: (d["e"] > 0) | (d["x"] > 9), g=lambda d: np.where(d["x"] > 9, "b", "a"))
    with pytest.warns(TransregWarning, match="separation"):
        model = glm("y ~ z + g", data, "binomial")
    assert f"exact in {(data['x'] > 9).sum()} rows" in get_check_table(model).loc["separation", "finding"]
    assert diagnose(model).course[0].startswith("Look at g.")


def test_no_power_is_recommended_for_logit_response():
    data = make_data(4).assign(y=lambda d: 1 / (1 + np.exp(2 - d["x"] * (1 + d["e"] / 2) / 5)))
    assert diagnose(lm("qlogis(y) ~ x", data)).course[0].startswith("Try another scale for y")


def test_advice_mentions_suggest_only_where_it_applies():
    data = make_data(5).assign(y=lambda d: d["x"] * np.exp(d["z"] + d["e"]), n=lambda d: np.floor(d["y"]))
    ratio = lm("I(y/x) ~ z", data)
    assert "make it a column" in diagnose(ratio).course[0]
    assert "No power of I(y/x) was tried" in str(tr.suggest(ratio))
    assert "suggest" not in diagnose(lm("n ~ z + offset(x)", data)).course[0]
