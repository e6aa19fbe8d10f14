"""Mixed models, against lme4 and lmerTest (fixtures/mixed.R) and against dense linear algebra."""

import json
import pickle
from functools import cache
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_close
from transreg.cli import main
from transreg.solvers.variance_components import system

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/mixed.json").read_text("utf-8"))
DATA = pd.DataFrame(RECORDED["data"])
CROSSED = "y ~ x + (x | g) + (1 | h)"


@cache
def fit_model(formula, **options):
    return tr.lmer(formula, DATA, **options)


def concatenate_sorted(frames):
    return np.sort(np.concatenate([frame.to_numpy().ravel() for frame in frames.values()]))


@pytest.mark.filterwarnings("ignore:no coefficient can be estimated")
@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["formula"])
def test_fit_matches_lmer_test(case):
    model = fit_model(case["formula"], **case["options"])
    effects = tr.ranef(model)
    assert_close([tr.log_lik(model), tr.aic(model)], [case["log_lik"], case["aic"]], atol=1e-6)
    assert list(effects) == case["groups"]
    pairs = {
        "sigma": tr.sigma(model),
        "coefficients": tr.summary(model).to_frame()[["Estimate", "Std. Error", "df"]],
        "covariances": np.sort(tr.var_corr(model)["covariance"]),
        "effects": concatenate_sorted(effects),
        "effect_errors": concatenate_sorted(effects.std_errors),
        "fitted": tr.fitted(model)[:8],
        "hat": tr.hatvalues(model)[:8],
    }
    for name, actual in pairs.items():
        np.testing.assert_allclose(np.array(actual), case[name], rtol=2e-4, atol=1e-5, err_msg=name)
    for kind, expected in zip((1, 2, None), case["anova"], strict=True):
        if kind is None or "weights" not in case["options"]:  # lmerTest's types 1 and 2 adjust without the weights
            assert_close(tr.anova(model, type=kind).to_frame()[["NumDF", "DenDF", "F value"]], expected, 2e-4)


def test_anova_and_compare_refit_by_maximum_likelihood():
    models = fit_model("y ~ 1 | g"), fit_model("y ~ x + (x | g)")
    assert_close(tr.anova(*models).to_frame()["Chisq"].iloc[1], RECORDED["chisq"], 1e-6)
    assert_close(2 * np.diff(tr.compare(*models).to_frame()["log_lik"]), [RECORDED["chisq"]], 1e-6)


def test_boxcox_profile_estimates_variances_at_each_power():
    profile = tr.boxcox(fit_model("y ~ x + (x | g)"))._profile
    assert_close(profile.compute_log_likelihood(RECORDED["powers"]), RECORDED["profile"], atol=1e-4)


def build_dense_problem(model, new):
    """Return X and Z G Z' for the model `CROSSED`, over the fitted rows followed by the rows `new`."""
    rows, entries = pd.concat([DATA, new]), tr.var_corr(model)["covariance"].to_numpy()
    x, (g, h) = np.column_stack([np.ones(len(rows)), rows["x"]]), (rows[name].to_numpy() for name in "gh")
    return x, (g == g[:, None]) * (x @ entries[[[0, 2], [2, 1]]] @ x.T) + (h == h[:, None]) * entries[3]


def test_prediction_and_error_match_universal_kriging():
    model, count = fit_model(CROSSED), len(DATA)
    new = pd.DataFrame({"x": [1.0, -1.0, 0.5, 0.0], "g": [1, 99, 2, 99], "h": [1, 2, 99, 99]})
    x, kernel = build_dense_problem(model, new)
    precision = np.linalg.inv(kernel[:count, :count] + tr.sigma(model) ** 2 * np.eye(count))
    weights = kernel[count:, :count] @ precision
    remainder = x[count:] - weights @ x[:count]
    variance = kernel[count:, count:] - weights @ kernel[:count, count:]
    variance += remainder @ np.linalg.inv(x[:count].T @ precision @ x[:count]) @ remainder.T
    actual = tr.predict(model, new, se_fit=True)
    assert_close(actual["fit"], weights @ DATA["y"] + remainder @ tr.coef(model), 1e-8)
    assert_close(actual["se_fit"], np.sqrt(variance.diagonal()), 1e-8)
    assert_close(tr.predict(model, new[["x"]], random=False), x[count:] @ tr.coef(model))
    with pytest.raises(tr.DataError, match="random=False"):
        tr.predict(model, new[["x"]])


def test_cooks_distance_matches_deletion_at_fixed_variances():
    model = fit_model(CROSSED)
    x, kernel = build_dense_problem(model, DATA[:0])
    weighted = x[1:].T @ np.linalg.inv(kernel[1:, 1:] + tr.sigma(model) ** 2 * np.eye(len(x) - 1))
    change = np.linalg.solve(weighted @ x[1:], weighted @ DATA["y"][1:]) - tr.coef(model)
    assert_close(tr.cooks_distance(model)[0], change @ np.linalg.solve(tr.vcov(model), change) / 2, 1e-7)


def test_mean_after_log_counts_variance_of_groups():
    rng, g = np.random.default_rng(1), np.arange(5000) // 5
    model = tr.lmer("log(y) ~ (1 | g)", {"g": g, "y": np.exp(rng.normal(0, 0.8, 1000)[g] + rng.normal(0, 0.5, 5000))})
    mean = tr.predict(model, {"g": [-1]}, scale="original", target="mean")
    assert_close(mean, [np.exp((0.8**2 + 0.5**2) / 2)], 0.1)


@pytest.mark.parametrize("slope", ["I(x * 1e9)", "I(x / 1e9)", "I(86400 * x + 1.7e9)"])
def test_units_of_slope_do_not_change_fit(slope):
    actual, expected = fit_model(f"y ~ x + ({slope} | g)"), fit_model("y ~ x + (x | g)")
    assert_close(tr.summary(actual).to_frame().iloc[:, :3], tr.summary(expected).to_frame().iloc[:, :3], 1e-5)


@pytest.mark.parametrize("scale", [0.0, 1.0, 1e4])
def test_balanced_design_matches_analysis_of_variance(scale):
    rng, g = np.random.default_rng(2), np.arange(60) // 6
    noise = rng.normal(size=(10, 6))
    y = noise - 0.9 * noise.mean(axis=1, keepdims=True) + scale * rng.normal(size=(10, 1))
    within, between = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var(ddof=1)
    model = tr.lmer("y ~ (1 | g)", {"y": y.ravel(), "g": g})
    assert_close(tr.var_corr(model)["covariance"], [max(between - within / 6, 0)], 1e-5)
    assert_close(tr.summary(model).to_frame()["df"], [9 if scale else 59], 1e-4)
    assert ("is estimated as zero" in str(tr.summary(model))) == (scale == 0)


def test_correlation_of_one_is_reached_exactly():
    g, x = np.arange(40) // 4, np.tile([-1.5, -0.5, 0.5, 1.5], 10)
    model = tr.lmer("y ~ x + (x | g)", {"g": g, "x": x, "y": np.sin(g) * (3 + x) + np.tile([1, -1, -1, 1], 10) / 3})
    assert_close(tr.var_corr(model)["correlation"].iloc[-1], 1)
    assert "is estimated as 1" in str(model)


def test_sparse_factorisation_matches_dense(monkeypatch):
    rng = np.random.default_rng(3)
    c, x = rng.integers(600, size=2000), rng.normal(size=2000)
    y = rng.normal(size=600)[c] + (rng.normal(size=(2, 150))[:, c // 4] * [x, x**0]).sum(0) + rng.normal(size=2000)
    data, models = {"c": c, "s": c // 4, "x": x, "y": y}, []
    for limit, is_dense in ((16, False), (0, True)):
        monkeypatch.setattr(system, "_MAX_SPARSE_ROW_ENTRIES", limit)
        models.append(tr.lmer("y ~ x + (1 | c) + (x | s)", data, subset="x > -3"))
        assert isinstance(models[-1].components.system.remainder.gram, np.ndarray) == is_dense
    for verb in (tr.log_lik, tr.hatvalues, lambda model: tr.summary(model).to_frame()["df"]):
        assert_close(*map(verb, models), 1e-5)


def test_files_dask_and_pickles_match_frame(tmp_path):
    DATA.to_parquet(path := tmp_path / "data.parquet", row_group_size=40)
    expected = fit_model(CROSSED)
    with dask.config.set(scheduler="sync"):
        models = tr.lmer(CROSSED, path), tr.lmer(CROSSED, dd.from_pandas(DATA, 3)), pickle.loads(pickle.dumps(expected))
    for model in models:
        assert_close(*(tr.predict(fit, DATA[:5], interval="prediction") for fit in (model, expected)), 1e-6)


def test_saved_file_omits_levels_outside_subset(tmp_path):
    data = DATA.assign(g=pd.Categorical("id" + DATA["g"].astype(str) + "x"))
    tr.save(tr.lmer("y ~ x + (1 | g)", data, subset="w < 3 & h + x < 2"), path := tmp_path / "model.json")
    fitted_levels = set(data.query("w < 3 and h + x < 2")["g"])
    assert {level for level in set(data["g"]) if level in path.read_text()} == fitted_levels != set(data["g"])


def test_update_changes_random_terms_and_method():
    updated = tr.update(fit_model(CROSSED), ". ~ . - (x | g) + (1 | g)", reml=False)
    assert updated.call == "lmer(formula = y ~ x + (1 | h) + (1 | g), data = DATA, REML = FALSE)"
    assert tr.update(fit_model("y ~ x + (1 | g)"), ". ~ . - (1 | g)").call == "lm(formula = y ~ x, data = DATA)"


def test_interpret_reports_intraclass_correlation():
    case = RECORDED["cases"][0]
    share = case["covariances"][0] / (case["covariances"][0] + case["sigma"] ** 2)
    assert f"{share:.0%} lies between levels of g" in str(tr.interpret(fit_model(case["formula"])))


@pytest.mark.parametrize("is_faulty", [False, True])
def test_diagnose_finds_confounded_skewed_effects_and_curvature(is_faulty):
    rng, g = np.random.default_rng(4), np.arange(500) // 5
    effects = rng.normal(size=100)[g]
    x = rng.normal(size=500) + (effects if is_faulty else rng.normal(size=100)[g])
    y = x / 2 + (2 * np.exp(effects) + x**2 / 5 if is_faulty else effects) + rng.normal(size=500)
    checks = tr.diagnose(tr.lmer("y ~ x + (1 | g)", {"g": g, "x": x, "y": y})).to_frame()
    statuses = (checks.set_index("check") if "check" in checks else checks)["status"]
    actual = statuses[["random effects of g", "within and between", "curvature in x"]]
    assert set(actual) == {"problem" if is_faulty else "ok"}


def test_plot_draws_sorted_effects_with_intervals():
    effects = tr.ranef(fit_model("y ~ x + (1 | g)"))
    (axes,) = tr.plot(effects).axes
    ends = np.array(axes.collections[0].get_segments())[:, :, 0]
    assert_close(ends.mean(axis=1)[::-1], RECORDED["cases"][0]["effects"], atol=1e-4)  # the largest is first
    assert_close(np.sort(np.diff(ends).ravel()) / (2 * 1.959964), RECORDED["cases"][0]["effect_errors"], 1e-4)


def test_command_line_fits_formula_with_random_term(tmp_path, capsys):
    DATA.to_csv(path := tmp_path / "data.csv", index=False)
    main(["fit", "y ~ x + (1 | g)", str(path), "--json"])
    (variance,) = json.loads(capsys.readouterr().out)["random_effects"]
    assert_close([variance["covariance"]], RECORDED["cases"][0]["covariances"], 1e-4)


def test_variance_confounded_with_fixed_effects_warns():
    with pytest.warns(tr.TransregWarning, match="cannot distinguish"):
        tr.lmer("y ~ a + (1 | a)", DATA)


@pytest.mark.parametrize(
    ("fit", "formula", "message"),
    [
        (tr.lm, "y ~ x + (1 | g)", 'lmer("y ~ x + (1 | g)", data)'),
        (tr.lm, "y ~ a + Error(g/sub)", 'lmer("y ~ a + (1 | g/sub)", data)'),
        (lambda *arguments: tr.glm(*arguments, "poisson"), "w ~ x + (1 | g)", 'cluster="g"'),
        (tr.lmer, "y ~ x", "needs a random-effect term"),
        (tr.lmer, "y ~ x + (1 | g) | h", "absorbs no factors"),
        (tr.lmer, "y ~ x + (0 | g)", "no effect before its bar"),
        (tr.lmer, "y ~ x + (1 | 1)", "grouping factor must follow"),
        (tr.lmer, "y ~ x + (1 | g | h)", "one bar"),
        (tr.lmer, "y ~ x + (1 | I(g > 0))", "I(g > 0) has one level"),
        (tr.lmer, "y ~ 1 + (1 | x:y)", "x:y has one row in each"),
        (tr.lmer, "y ~ (poly(x, 9) | g)", "150 random effects for 150 rows"),
        (tr.lmer, "y ~ (0 + I(0 * x) | g)", "zero in every fitted row"),
        (tr.lmer, "sin(g) ~ x + (1 | g)", "almost exactly"),
        (tr.lmer, "I(2 * x) ~ x + (1 | g)", "no variance to estimate"),
    ],
)
def test_invalid_model_raises_error_with_cause(fit, formula, message):
    with pytest.raises(tr.TransregError) as error:
        fit(formula, DATA)
    assert message in str(error.value)


def test_level_with_only_zero_weights_is_ignored_by_boxcox():
    data = DATA.assign(y=np.exp(DATA["y"] / 10), w=(DATA["g"] != DATA["g"].iloc[0]) * 1.0)
    actual, expected = (
        tr.boxcox(tr.lmer("y ~ x + (1 | g)", rows, weights="w")) for rows in (data, data[data["w"] > 0])
    )
    assert actual.estimate == pytest.approx(expected.estimate, abs=1e-4)
