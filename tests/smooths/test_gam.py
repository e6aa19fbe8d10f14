"""`gam` against fits recorded from mgcv, and against derivations."""

import json
import math
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import transreg as tr
from helpers import assert_close
from transreg.linalg.quadratic_forms import compute_mixture_p_value
from transreg.solvers.penalised import laplace, reml

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "smooths.json").read_text())
CASES = RECORDED["cases"]


@cache
def fit_case(name):
    case = CASES[name]
    return tr.gam(case["formula"], tr.datasets.load(case["data"]), **case["options"])


def get_new_rows(name):
    return tr.datasets.load(CASES[name]["data"]).iloc[CASES[name]["rows"]]


def simulate_data(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.random((2, row_count))
    y = np.sin(6 * x) + z**2 + rng.normal(0, 0.3, row_count)
    return pd.DataFrame({"x": x, "z": z, "y": y, "g": rng.choice(list("abc"), row_count), "k": np.floor(5 * x)})


@pytest.mark.parametrize("name", CASES)
def test_fit_matches_mgcv(name):
    case, model = CASES[name], fit_case(name)
    prediction, table = tr.predict(model, get_new_rows(name), se_fit=True), tr.summary(model)
    assert_close((prediction["fit"] - case["fit"]) / case["se"], 0, atol=0.01)
    assert_close(prediction["se_fit"], case["se"], rtol=0.005)
    assert list(table.smooths.index) == case["labels"]
    expected = np.array(case["smooths"])
    assert_close(table.smooths[["edf", "ref_df"]], expected[:, :2], atol=0.02)
    is_reproducible = table.smooths.index != "s(Month)"  # on this symmetric grid, mgcv's changes with the units of x
    assert_close(table.smooths["statistic"][is_reproducible], expected[is_reproducible, 2], rtol=0.005, atol=1e-3)
    assert_close(table.smooths["p_value"], expected[:, 3], rtol=0.02, atol=1e-4)
    assert_close(table.to_frame().iloc[:, :2], np.array(case["parametric"])[:, :2], rtol=0.005)
    assert_close(table.reml, case["reml"], atol=0.002)
    for attribute in ("dispersion", "adj_r_squared", "deviance_explained"):
        assert_close(getattr(table, attribute), case[attribute], rtol=5e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["thin_plate", "factor_by", "tensor", "logit", "poisson", "negbin"])
def test_aic_matches_mgcv(name):
    assert_close(tr.aic(fit_case(name)), CASES[name]["aic"], atol=0.35)


@pytest.mark.parametrize("name", ["thin_plate", "logit"])
def test_robust_errors_match_mgcv(name):
    prediction = tr.predict(fit_case(name), get_new_rows(name), se_fit=True, vcov="HC1")
    assert_close(prediction["se_fit"], CASES[name]["robust_se"], rtol=0.005)


def test_printed_model_and_summary_match_mgcv():
    model, case = fit_case("tensor"), CASES["tensor"]
    assert str(model).split() == " ".join(case["printed_model"]).split()
    actual, expected = (
        str(tr.summary(model)).strip().splitlines(),
        "\n".join(case["printed_summary"]).strip().splitlines(),
    )
    assert [line.rstrip() for line in actual] == [line.rstrip() for line in expected]


def test_anova_matches_mgcv():
    small, large = (tr.gam(f"Volume ~ s(Girth){more}", tr.datasets.load("trees")) for more in ("", " + s(Height)"))
    assert_close(tr.anova(small, large).to_frame().iloc[1, :5], RECORDED["comparison"][:5], rtol=0.1)
    terms = tr.anova(tr.gam("hwy ~ drv + s(displ)", tr.datasets.load("mpg"))).to_frame()
    assert_close(terms.loc["drv"], RECORDED["terms"], rtol=1e-3)


@pytest.mark.parametrize("term", ["s(x)", "s(x, bs = 'cc')"])
def test_p_value_is_uniform_for_absent_smooth(term):
    p_values = [
        tr.summary(tr.gam(f"e ~ {term} + s(z)", simulate_data(100, seed).eval("e = y - sin(6 * x)"))).smooths.iloc[0, 3]
        for seed in range(60)
    ]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_line_is_nested_in_smooth():
    data = simulate_data()
    assert tr.anova(tr.lm("y ~ x", data), tr.gam("y ~ s(x)", data)).to_frame()["Pr(>F)"].iloc[1] < 1e-20


def test_add1_matches_test_in_larger_model():
    data = simulate_data()
    added = tr.add1(tr.gam("y ~ s(x)", data), "~ . + s(z)").to_frame().loc["s(z)"]
    expected = tr.summary(tr.gam("y ~ s(x) + s(z)", data)).smooths.loc["s(z)", ["ref_df", "p_value"]]
    assert_close(added.iloc[[0, -1]], expected)


def test_gam_without_smooths_is_least_squares():
    data = simulate_data()
    pd.testing.assert_frame_equal(tr.tidy(tr.gam("y ~ x + g", data)), tr.tidy(tr.lm("y ~ x + g", data)))


@pytest.mark.parametrize(
    "term", ["s(x)", "s(x, bs = 'cc')", "te(x, z)", "s(z, x)", "s(x, by = g)", "s(sqrt(x), by = x)"]
)
def test_slopes_match_finite_differences(term):
    model, at = tr.gam(f"y ~ {term}", simulate_data()), {"x": np.array([0.2, 0.7, 1.3]), "z": 0.4, "g": "b"}
    at = {name: values for name, values in at.items() if name in model.design.inputs}
    low, high = (tr.predict(model, at | {"x": at["x"] + step}) for step in (-1e-5, 1e-5))
    assert_close(tr.slopes(model, "x", at)["estimate"], (high - low) / 2e-5, rtol=1e-5, atol=1e-6)


def test_overlapping_terms_leave_fit_unchanged():
    data = simulate_data()
    overlapping = tr.gam("y ~ x + s(x)", data)
    assert_close(tr.fitted(overlapping), tr.fitted(tr.gam("y ~ s(x)", data)), atol=0.01)
    assert "Rank: 10/11" in str(tr.summary(overlapping))


def test_fit_is_invariant_to_units():
    data = simulate_data()
    rescaled = data.assign(x=1.7e9 + 1e4 * data["x"], y=1e-6 * data["y"])
    assert_close(1e6 * tr.fitted(tr.gam("y ~ s(x)", rescaled)), tr.fitted(tr.gam("y ~ s(x)", data)), atol=1e-5)


@pytest.mark.parametrize("response", ["I(2 * x + 1)", "I(0 * x + 3)"])
def test_exact_line_is_reproduced(response):
    with pytest.warns(tr.TransregWarning, match="perfect"):
        model = tr.gam(f"{response} ~ s(x)", simulate_data())
    assert_close(tr.residuals(model), 0, atol=1e-9)


def test_boxcox_finds_log():
    data = simulate_data(1000)
    model = tr.gam("boxcox(y) ~ s(x) + s(z)", data.assign(y=np.exp(data["y"])))
    assert abs(model.power.estimate) < 0.06
    assert_close(tr.boxcox(model).estimate, model.power.estimate, atol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_file_matches_frame_beyond_sampled_values(tmp_path, family):
    data = simulate_data(20_000)
    data = data.assign(y=data["y"] > 0.5) if family == "binomial" else data
    data.to_parquet(tmp_path / "data.parquet", row_group_size=3000)
    formula = "y ~ s(x) + s(z, bs = 'cr', k = 5)"
    from_frame, from_file = tr.gam(formula, data[::-1], family), tr.gam(formula, tmp_path / "data.parquet", family)
    assert_close(tr.predict(from_file, data[:9]), tr.predict(from_frame, data[:9]), atol=1e-6)
    assert_close(tr.predict(from_frame, data)[:9], tr.predict(from_frame, data[:9]))  # the bucket table, and a search


@pytest.mark.parametrize("family", ["binomial", "negbin", "Gamma"])
def test_start_from_sample_leaves_fit_unchanged(family, monkeypatch):
    data, rng = simulate_data(6000), np.random.default_rng(1)
    mean = np.exp(data["y"])
    draws = {"binomial": data["y"] > 0.5, "negbin": rng.poisson(mean * rng.gamma(2, 0.5, 6000)), "Gamma": mean}
    arguments = "y ~ s(x) + s(z)", data.assign(y=draws[family]), family, "log" if family == "Gamma" else None
    expected = tr.gam(*arguments)
    monkeypatch.setattr(laplace, "_SAMPLE_ROWS", 1000)
    actual = tr.gam(*arguments)
    assert_close(tr.predict(actual, data[:9], se_fit=True), tr.predict(expected, data[:9], se_fit=True), atol=1e-4)
    assert_close(tr.summary(actual).reml, tr.summary(expected).reml, atol=1e-3)


@pytest.mark.parametrize("name", ["cyclic", "ordered_by", "isotropic", "tensor", "negbin", "gamma"])
def test_saved_model_matches_original(tmp_path, name):
    model, rows = fit_case(name), get_new_rows(name)
    tr.save(model, path := tmp_path / "model.json")
    for copy in (tr.load(path), pickle.loads(pickle.dumps(model))):
        assert str(tr.summary(copy)) == str(tr.summary(model))
        assert_close(tr.predict(copy, rows, interval="confidence"), tr.predict(model, rows, interval="confidence"))
    assert_close(tr.coef(tr.update(tr.load(path, tr.datasets.load(CASES[name]["data"])))), tr.coef(model))


@pytest.mark.parametrize(("size", "status"), [(4, "problem"), (20, "ok")])
def test_diagnose_reports_small_basis(size, status):
    data = simulate_data(500)
    table = tr.diagnose(tr.gam(f"I(y + sin(20 * x)) ~ s(x, k = {size}) + s(z)", data)).to_frame()
    assert table.set_index("check").loc["basis of s(x)", "status"] == status


def test_tensor_product_has_contour_panel():
    assert [axes.get_ylabel() for axes in tr.plot_effects(fit_case("tensor")).axes][-1] == "Wind"


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("s(k)", {}, "k = 10 is more than the 5 distinct values of k"),
        ("s(g)", {}, r"s\(x, by = g\)"),
        ("s(x) + s(x, k = 5)", {}, r"s\(x\) twice"),
        ("s(x):g", {}, "part of an interaction"),
        ("s(x) | g", {}, "does not absorb"),
        ("s(x, 4)", {}, "write k = 4"),
        ("s(x, bs = 're')", {}, 'bs = "re"'),
        ("s(x, fx = TRUE)", {}, "fx ="),
        ("s(x, z, k)", {}, r"te\(x, z, k\)"),
        ("ti(x, z)", {}, "ti is not offered"),
        ("log(s(x))", {}, "whole term"),
        ("s(x)", {"method": "GCV.Cp"}, "REML"),
        ("s(x)", {"select": True}, "select"),
        ("s(x)", {"knots": {"z": [0, 1]}}, "not a variable of any smooth"),
        ("s(x, bs = 'cr')", {"knots": {"x": [0, 1]}}, "10 distinct values"),
        ("s(x, bs = 'cc')", {"knots": {"x": [0, 0.5]}}, "must enclose x"),
    ],
)
def test_invalid_call_names_cause(terms, options, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.gam(f"y ~ {terms}", simulate_data(), **options)


@pytest.mark.parametrize("fit", [tr.lm, tr.glm])
def test_smooth_outside_gam_names_gam(fit):
    with pytest.raises(tr.FormulaError, match=r"gam\("):
        fit("y ~ s(x)", simulate_data())


def test_unfitted_by_level_is_rejected():
    model = tr.gam("y ~ s(x, by = g)", simulate_data(), subset="g != 'c'")
    with pytest.raises(tr.DataError, match="'c'"):
        tr.predict(model, {"x": [0.5], "g": ["c"]})


def test_iteration_limit_raises_error(monkeypatch):
    monkeypatch.setattr(reml, "_MAX_ITERATIONS", 1)
    with pytest.raises(tr.DataError, match="did not converge"):
        tr.gam("y ~ s(x)", simulate_data())


def test_separation_is_reported():
    with pytest.warns(tr.TransregWarning, match="separation"):
        tr.gam("I(y > 0 & g != 'c') ~ g + s(z)", simulate_data(), "binomial")


@pytest.mark.parametrize("count", [1, 2, 7, 60])
@pytest.mark.parametrize("p_value", [0.999, 0.4, 1e-3, 1e-30])
@pytest.mark.parametrize("df", [5.5, 1e6, math.inf])
def test_mixture_with_equal_weights_is_f_distribution(count, p_value, df):
    statistic = stats.chi2.isf(p_value, count)
    expected = p_value if df == math.inf else stats.f.sf(statistic / count, count, df)
    assert_close(compute_mixture_p_value(3 * statistic, np.full(count, 3.0), df), expected, rtol=1e-5)


def test_mixture_with_unequal_weights_matches_quadrature():
    expected = integrate.quad(lambda z: 2 * stats.norm.pdf(z) * stats.chi2.sf((5 - 0.2 * z * z) / 1.3, 1), 0, 12)[0]
    assert_close(compute_mixture_p_value(5, np.array([1.3, 0.2])), expected, rtol=1e-6)
