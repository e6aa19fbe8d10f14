"""The models that `suggest` selects, the settings that it preserves, and its notes."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg import compare, datasets, glm, lm, suggest
from transreg.choose.suggest import improve


def make_data(seed, size=400):
    rng = np.random.default_rng(seed)
    columns = {"x": rng.uniform(1, 20, size), "z": rng.normal(size=size), "e": rng.normal(size=size)}
    return pd.DataFrame({**columns, "g": rng.choice(list("abc"), size), "w": rng.uniform(1, 3, size)})


def test_omitted_interaction_is_preferred_to_transform():
    data = make_data(0).eval("y = 20 + x + w + 2 * x * w + e")
    assert suggest(lm("y ~ x + w", data)).best.formula == "y ~ x + w + x:w"
    assert ":" not in suggest(lm("y ~ x + w", data), keep=["x"]).best.formula
    assert suggest(lm("y ~ x + w", data.eval("y = exp(0.1 * x + 0.5 * w + 0.1 * e)"))).best.formula == "log(y) ~ x + w"


def test_scores_match_compare():
    model = lm("hwy ~ displ + drv", datasets.load("mpg"))
    result = suggest(model)
    frame, expected = result.to_frame(), compare(*result.models).to_frame()
    pd.testing.assert_frame_equal(frame[expected.columns], expected)
    assert frame["best"].iloc[0] and frame["aicc"].iloc[1:].is_monotonic_increasing
    assert frame.loc[frame["best"], "formula"].item() == result.best.formula
    assert model in result.models
    assert "optimistic" in str(result)


def test_evidence_is_the_likelihood_ratio():
    cars = datasets.load("cars")
    models = lm("dist ~ speed", cars), lm("sqrt(dist) ~ speed", cars)
    gain = 2 * compare(*models).to_frame()["log_lik"].diff().iloc[1]
    assert suggest(models[0]).to_frame()["evidence"].iloc[0] == f"sqrt(dist) {gain:+.1f}"


def test_keeps_interactions_weights_subset_offset_contrasts_and_rows():
    data = make_data(1).assign(
        y=lambda d: 4 * np.log(d["x"]) * (1 + (d["g"] == "b")) + d["z"] + 0.3 * d["e"] / d["w"] ** 0.5
    )
    data.loc[::9, "z"] = np.nan
    data.loc[5, "x"] = -1  # outside the subset, so it does not rule out the log
    options = {"weights": data["w"].to_numpy(), "subset": "x > 0", "offset": "z", "contrasts": {"g": "contr.sum"}}
    result = suggest(lm("y ~ x * g", data, **options))
    pd.testing.assert_series_equal(tr.coef(result.best), tr.coef(lm("y ~ log(x) * g", data, **options)))
    assert "offset" in str(result)


def test_rows_omitted_by_replaced_term_stay_omitted():
    data = make_data(2).assign(y=lambda d: 5 * np.log(d["x"]) + 0.1 * d["e"])
    model = lm("y ~ ifelse(x > 2, x, NA)", data)
    best = suggest(model).best
    assert (best.formula, tr.nobs(best)) == ("y ~ log(x)", tr.nobs(model))


@pytest.mark.parametrize(
    ("formula", "make", "expected"),
    [
        ("y ~ x", lambda d: np.sin(d["x"] / 2) + 0.2 * d["e"], "y ~ s(x, k = 20)"),
        ("y ~ x + z", lambda d: 20 / d["x"] + d["z"] ** 2 + 0.2 * d["e"], "y ~ I(1/x) + z + I(z^2)"),
        ("log(y) ~ log(x)", lambda d: 5 + d["x"] + 0.5 * d["e"], "y ~ x"),
        ("y ~ x - 1", lambda d: (3 * d["x"] + 0.5 * d["e"]) ** 2, "sqrt(y) ~ x - 1"),
        ("y ~ x", lambda d: (3 + d["x"] + 0.03 * d["e"]) ** (1 / 0.7), "boxcox(y) ~ x"),
        ("y ~ x", lambda d: 1e-30 * np.exp(d["x"] / 4 + 0.3 * d["e"]), "log(y) ~ x"),
        ("y ~ x", lambda d: np.log(d["x"]), "y ~ log(x)"),
    ],
)
def test_recovers_simulated_transforms(formula, make, expected):
    assert suggest(lm(formula, make_data(3).assign(y=make))).best.formula == expected


def test_curve_that_compensates_for_initial_power_is_removed():
    rng = np.random.default_rng(0)
    x, z = rng.uniform(1, 10, (2, 300))
    y = (3 + x + 2 * np.log(z) + 0.05 * rng.normal(size=300)) ** (1 / 0.7)
    assert suggest(lm("y ~ x + z", {"x": x, "z": z, "y": y})).best.formula == "boxcox(y) ~ x + log(z)"


def test_respects_domains_and_backquoted_names():
    data = make_data(4).assign(x=lambda d: np.floor(d["x"] - 1), y=lambda d: 9 * np.log1p(d["x"]) - 12 + 0.5 * d["e"])
    result = suggest(lm("y ~ `the x` + z", data.rename(columns={"x": "the x"})))
    assert result.best.formula == "y ~ log1p(`the x`) + z"
    assert not result.to_frame()["formula"].str.contains(r"log\(|sqrt\([yz]|1/").any()


def test_hinge_matches_segmented_and_is_idempotent():
    data = make_data(5).assign(y=lambda d: 3 * np.maximum(d["x"] - 12, 0) + d["z"] + d["e"])
    model = lm("y ~ x + z", data)
    best = suggest(model).best
    assert_allclose(best.breakpoints, tr.segmented(model, "x").breakpoints)
    assert suggest(best).best is best


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ poly(x, 2) + z + g", "y ~ x * z", "abs(y) ~ x + z"])
def test_correct_model_is_unchanged(formula):
    model = lm(formula, make_data(6).assign(y=lambda d: 9 + d["x"] + d["z"] + d["e"]))
    result = suggest(model)
    assert result.best is model
    assert "nothing is clearly better" in str(result)


def test_many_rows_are_sampled_for_the_search_only(tmp_path):
    data = make_data(7, 20_000).assign(
        y=lambda d: np.exp(np.log(d["x"]) + 0.3 * d["z"] + 0.002 * d["z"] ** 2 + 0.2 * d["e"])
    )
    data.to_parquet(tmp_path / "data.parquet")
    result, streamed = suggest(lm("y ~ x + z", data)), suggest(lm("y ~ x + z", tmp_path / "data.parquet"))
    assert (result.best.formula, tr.nobs(result.best)) == ("log(y) ~ log(x) + z", 20_000)
    assert "seeded sample" in str(result)
    pd.testing.assert_frame_equal(result.to_frame(), streamed.to_frame())


@pytest.mark.parametrize(
    ("formula", "draw", "family", "expected"),
    [
        ("y ~ x", lambda rng, x: rng.binomial(1, x**2 / (25 + x**2)), "binomial", "y ~ log(x)"),
        ("y ~ x", lambda rng, x: 1 + rng.binomial(1, 1 / (1 + np.exp(2 - x / 5))), "binomial", "I(y == 2) ~ x"),
        ("log(y + 1) ~ x", lambda rng, x: rng.poisson(x / 4), "poisson", "y ~ log(x)"),
        ("y ~ x", lambda rng, x: rng.poisson(np.exp(x / 10) * rng.exponential(size=len(x))), "negbin", "y ~ x"),
        ("y ~ x", lambda rng, x: rng.binomial(4, 1 / (1 + np.exp(2 - x / 5))) / 4, "quasibinomial", "y ~ x"),
        ("y ~ x", lambda rng, x: rng.poisson(np.exp(2.5 + x / 8)), "poisson", "y ~ x"),
        ("y ~ x", lambda rng, x: rng.beta(np.exp(x / 4), np.exp(2.5)), "quasibinomial", "y ~ x"),
        ("y ~ x", lambda rng, x: rng.poisson(np.exp(x / 10 - 1)) * np.pi, "quasipoisson", "y ~ x"),
    ],
)
def test_selects_family_for_response_kind(formula, draw, family, expected):
    model = lm(formula, make_data(8).assign(y=lambda d: draw(np.random.default_rng(1), d["x"])))
    result = suggest(model)
    assert (result.best.spec.family, result.best.formula) == (family, expected)
    assert f'family="{family}"' in str(result)
    if "is a count, with zeros" in str(result):  # no transform may exploit the tied zeros
        assert all(candidate.spec.family or candidate is model for candidate in result.models)


def test_curvature_is_not_treated_as_overdispersion():
    data = make_data(9).assign(y=lambda d: np.random.default_rng(2).poisson(np.exp(3 - (d["x"] - 10) ** 2 / 30)))
    best = suggest(glm("y ~ x", data, "poisson")).best
    assert (best.spec.family, best.formula) == ("poisson", "y ~ x + I(x^2)")


def test_outlier_neither_causes_nor_masks_transform():
    data = make_data(10, 100)
    error_factor = np.where(data.index == 7, 10, 1)
    line = lm("y ~ x", data.assign(y=(20 + 2 * data["x"] + data["e"]) * error_factor))
    result = suggest(line)
    assert result.best is line
    assert "rests on row 7" in result.to_frame()["evidence"].tolist()
    curve = lm("y ~ x", data.assign(y=(20 + 9 * np.log(data["x"]) + data["e"]) * error_factor))
    result = suggest(curve)  # on all the rows, the log has the higher AICc
    assert result.best is curve
    assert "Without them, the suggestion would be y ~ log(x)." in result.notes


def test_keep_leaves_variables_as_written():
    model = lm("y ~ x + w", make_data(11).assign(y=lambda d: d["x"] * d["w"] ** 3 * np.exp(0.05 * d["e"])))
    assert suggest(model).best.formula == "log(y) ~ log(x) + log(w)"
    assert [label for label in suggest(model, keep=["w"]).best.design.terms.labels if "w" in label] == ["w"]
    assert suggest(model, keep="y").best.formula.startswith("y ~")
    assert suggest(model, keep=["y", "x", "w"]).best is model
    with pytest.raises(tr.TransregError, match="keep names 'xx'"):
        suggest(model, keep=["xx"])


def test_tries_curves_in_the_log_of_a_wide_predictor():
    data = make_data(12).assign(x=lambda d: 10 ** (d["x"] / 4), y=lambda d: (np.log(d["x"]) - 6) ** 2 / 4 + d["e"])
    assert suggest(lm("y ~ x", data)).best.formula == "y ~ log(x) + I(log(x)^2)"


def test_best_model_records_search_and_preserves_vcov():
    model = lm("dist ~ speed", datasets.load("cars"), vcov="HC3")
    best = suggest(model).best
    assert (best.spec.chosen_by, best.spec.vcov, model.spec.chosen_by) == ("suggest", "HC3", None)
    assert "suggest" in str(tr.summary(best))


def test_absorbed_factors_match_dummies():
    data = make_data(13).assign(firm=lambda d: d.index % 20)
    data["y"] = np.exp(np.log(data["x"]) + data["firm"] / 10 + 0.2 * data["e"])
    absorbed, dummies = (suggest(lm(f"y ~ x {right}", data)) for right in ("| firm", "+ factor(firm)"))
    assert absorbed.best.formula == "log(y) ~ log(x) | firm"
    assert_allclose(*(result.to_frame()[["aicc", "loo_rmse"]].iloc[0] for result in (absorbed, dummies)))


def test_refit_count_is_bounded_with_many_predictors(monkeypatch):
    rng = np.random.default_rng(14)
    data = pd.DataFrame(rng.uniform(1, 9, (1500, 120))).add_prefix("x")
    data["y"] = 5 * np.log(data["x77"]) + (data["x5"] - 4) ** 2 / 3 + data["x0"] + rng.normal(size=1500) - 9
    model, fits = lm("y ~ .", data), []
    refit = improve.refit_model
    monkeypatch.setattr(improve, "refit_model", lambda *arguments: fits.append(1) or refit(*arguments))
    labels = suggest(model).best.design.terms.labels
    assert [label for label in labels if "(" in label] == ["I(x5^2)", "log(x77)"]
    assert 0 < len(fits) <= 10


@pytest.mark.parametrize(("column", "error_factor"), [("y", 0.01), ("y", 10), ("x", 10)])
def test_outlier_does_not_mask_log_transform(column, error_factor):
    data = make_data(15, 100).assign(y=lambda d: np.exp(1 + 0.15 * d["x"] + 0.2 * d["e"]))
    data.loc[data["x"].idxmax(), column] *= error_factor
    assert suggest(lm("y ~ x", data)).best.formula == "log(y) ~ x"


@pytest.mark.parametrize("formula", ["cty ~ displ", "hwy ~ displ + drv", "log(cty) ~ displ"])
def test_rounded_measurement_is_not_classified_as_count(formula):
    model = lm(formula, datasets.load("mpg"))
    assert all(candidate.spec.family is None for candidate in suggest(model).models)
    assert "poisson" not in str(tr.diagnose(model))


def test_percentage_divided_by_100_is_classified_as_proportion():
    data = make_data(3)
    data["share"] = np.random.default_rng(4).binomial(25, 1 / (1 + np.exp(2 - 1.5 * data.z))) / 25
    data["percent"] = 100 * data.share
    actual, expected = suggest(lm("I(percent/100) ~ z", data)), suggest(lm("share ~ z", data))
    assert (actual.best.formula, actual.best.spec.family) == ("I(percent/100) ~ z", "quasibinomial")
    assert_allclose(actual.to_frame().loo_rmse, 100 * expected.to_frame().loo_rmse)


def test_an_exact_curve_is_found_in_a_quasi_family():
    """The log of a normal density is a quadratic, so that candidate has no dispersion to divide by."""
    for seed in range(2):
        x = np.random.default_rng(seed).normal(size=60)
        model = glm("dnorm(x, 1) ~ x", {"x": x}, "quasipoisson")
        assert suggest(model).best.formula == "dnorm(x, 1) ~ x + I(x^2)"


def test_gam_is_simplified_only_where_a_familiar_form_fits():
    data = make_data(16, 200).eval("y = 5 * log(x) - 9 + 0.5 * e").eval("wave = sin(x / 3) + 0.3 * e")
    assert suggest(tr.gam("y ~ s(x) + s(z)", data)).best.formula == "y ~ log(x) + z"
    model = tr.gam("wave ~ s(x)", data)
    assert suggest(model).best is model


def test_smooth_replaces_a_hinge_beside_another_smooth():
    data = make_data(17).assign(y=lambda d: np.sin(d["x"] / 3) + 3 * np.maximum(d["w"] - 2, 0) + 0.2 * d["e"])
    assert [curve.label for curve in suggest(lm("y ~ x + w", data)).best.curves] == ["s(x)", "s(w)"]


def test_mixed_model_keeps_its_random_effects():
    data = make_data(18, 120).assign(firm=lambda d: d.index % 12).eval("y = 5 * log(x) - 9 + firm / 4 + 0.3 * e")
    result = suggest(tr.lmer("y ~ x + (1 | firm)", data))
    assert result.best.formula == "y ~ log(x) + (1 | firm)"
    assert "No smooth was tried" in str(result)


def test_linear_model_is_kept_where_quasipoisson_predicts_worse():
    data = make_data(19, 200).assign(y=lambda d: np.maximum(3 * d["z"] + d["x"] / 2 + 0.5 * d["e"], 0))
    result = suggest(lm("y ~ x + z", data), keep=["x", "z"])
    errors = result.to_frame().groupby("family")["loo_rmse"].min()
    assert result.best.spec.family is None and errors["lm"] < errors["quasipoisson"]


def test_change_of_family_is_not_reported_as_a_search():
    data = make_data(20, 200).assign(y=lambda d: np.random.default_rng(0).negative_binomial(1, 0.2, len(d)))
    best = suggest(glm("y ~ g", data, "poisson")).best
    assert (best.spec.family, best.spec.chosen_by) == ("negbin", None)
    assert "search by suggest that chose model 1 was repeated" in str(tr.validate(best, folds=2))


def test_diagnose_does_not_recommend_suggest_for_its_own_result():
    best = suggest(lm("hwy ~ displ", datasets.load("mpg"))).best
    assert "suggest(m)" in str(tr.diagnose(best.with_fields(spec=replace(best.spec, chosen_by=None), search=None)))
    assert "suggest(m)" not in str(tr.diagnose(best))


def test_keep_accepts_array_of_names():
    model = lm("dist ~ speed", datasets.load("cars"))
    assert suggest(model, keep=pd.Index(["dist", "speed"])).best is model


def test_concurrent_calls_do_not_modify_warning_filters():
    model = lm("dist ~ speed", datasets.load("cars"))
    suggest(model)  # lazy imports may add filters
    expected = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(suggest, [model] * 4))
    assert warnings.filters == expected
