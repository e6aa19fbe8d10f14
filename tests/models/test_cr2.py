"""The default clustered covariance, against clubSandwich and a dense derivation with n by n matrices."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import transreg as tr
from transreg.covariance import cluster_df, cr2, level_sampling


def make_data(sizes, seed=0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    data = pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "z": rng.exponential(size=len(g))})
    data = data.assign(t=rng.integers(5, size=len(g)), w=rng.uniform(0.5, 3, len(g)), treated=(g < 3) * 1.0)
    data = data.assign(
        y=data.x + rng.normal(size=len(sizes))[g] + rng.normal(size=len(g)), count=rng.poisson(4, len(g))
    )
    return data.sample(frac=1, random_state=seed).reset_index(drop=True)


DATA = make_data([30, 2, 9, 3, 14, 4, 6, 22, 3, 5, 8, 40])


def derive_dense(design, residuals, clusters, restrictions):
    """Return the CR2 covariance of `restrictions` @ beta, and the Wishart df of Pustejovsky and Tipton (2018)."""
    inverse = np.linalg.pinv(design)
    annihilator, weights = np.eye(len(design)) - design @ inverse, restrictions @ inverse
    whitening = np.linalg.inv(np.linalg.cholesky(weights @ weights.T))
    scores, projections = [], []
    for cluster in np.unique(clusters):
        rows = np.flatnonzero(clusters == cluster)
        values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        adjusted = weights[:, rows] @ (vectors / np.sqrt(np.where(values > 1e-9, values, np.inf))) @ vectors.T
        scores.append(adjusted @ residuals[rows])
        projections.append(whitening @ adjusted @ annihilator[rows])
    products = np.einsum("gsn,htn->ghst", projections, projections)
    variance = np.einsum("ghst,ghts->", products, products) + np.einsum("ghss,ghtt->", products, products)
    return np.transpose(scores) @ scores, len(restrictions) * (len(restrictions) + 1) / variance


def derive_for_formula(formula, data, names, weights=None, residuals=None):
    matrix = tr.model_matrix(formula, data)
    root_weights = np.ones(len(data)) if weights is None else np.sqrt(np.asarray(weights))
    design = matrix.to_numpy() * root_weights[:, None]
    if residuals is None:
        response = data.y.to_numpy() * root_weights
        residuals = response - design @ np.linalg.lstsq(design, response)[0]
    restrictions = np.eye(design.shape[1])[matrix.columns.get_indexer(names)]
    return derive_dense(design, residuals, data.g.to_numpy(), restrictions)


def assert_matches_dense(model, formula, data, rtol=1e-7, **options):
    table = tr.summary(model).to_frame()
    for name in ("x", "z"):
        variance, df = derive_for_formula(formula, data, [name], **options)
        np.testing.assert_allclose(table.loc[name, ["Std. Error", "df"]], [variance.item() ** 0.5, df], rtol)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("formula", "dummies"),
    [
        ("y ~ x + z + treated", "~ x + z + treated"),
        ("y ~ x + z | g", "~ x + z + factor(g)"),
        ("y ~ x + z | t", "~ x + z + factor(t)"),
        ("y ~ x + z | g + t", "~ x + z + factor(g) + factor(t)"),
        ("y ~ x + z | g + t:I(w > 1):I(z > 1)", "~ x + z + factor(g) + factor(t):I(w > 1):I(z > 1)"),
        ("y ~ x + z + factor(t) * poly(w, 3)", "~ x + z + factor(t) * poly(w, 3)"),
    ],
)
def test_errors_and_df_match_dense_derivation(formula, dummies, weights):
    model = tr.lm(formula, DATA, weights=weights, cluster="g")
    assert_matches_dense(model, dummies, DATA, weights=weights and DATA.w)


# With unequal weights clubSandwich takes another square root of the adjustment, so only its whitened fit is identical.
@pytest.mark.parametrize(
    ("name", "formula", "options", "rtol"),
    [
        ("lm", "hwy ~ displ + cyl + drv", {}, 1e-9),
        ("nested", "hwy ~ displ + cyl | manufacturer", {}, 1e-9),
        ("crossed", "hwy ~ displ + cyl | class", {}, 1e-9),
        ("nested_and_crossed", "hwy ~ displ + cyl | manufacturer + class", {}, 1e-9),
        ("whitened", "hwy ~ displ + cyl", {"weights": "cty"}, 1e-9),
        ("weighted", "hwy ~ displ + cyl + drv", {"weights": "cty"}, 0.02),
        ("poisson", "hwy ~ displ + cyl + drv", {"family": "poisson"}, 0.02),
        ("binomial", "I(hwy > 25) ~ displ + cyl", {"family": "binomial"}, 0.02),
    ],
)
def test_errors_df_and_joint_test_match_clubsandwich(name, formula, options, rtol):
    expected = json.loads((Path(__file__).parents[1] / "fixtures" / "cr2.json").read_text())[name]
    fit_model = tr.glm if "family" in options else tr.lm
    model = fit_model(formula, tr.datasets.load("mpg"), cluster="manufacturer", **options)
    table = tr.summary(model).to_frame().loc[["displ", "cyl"]]
    joint = tr.linear_hypothesis(model, ["displ = 0", "cyl = 0"])
    np.testing.assert_allclose(table["Std. Error"], expected["std_error"], rtol)
    np.testing.assert_allclose(table["df"], expected["df"], rtol)
    np.testing.assert_allclose([joint.statistic, joint.df[1]], expected["joint"][:2], rtol)


def test_glm_uses_working_weights():
    model = tr.glm("count ~ x + z | g", DATA, "poisson", cluster="g")
    mean = np.asarray(tr.fitted(model))
    pearson = (DATA["count"].to_numpy() - mean) / np.sqrt(mean)
    assert_matches_dense(model, "~ x + z + factor(g)", DATA, 1e-4, weights=mean, residuals=pearson)


@pytest.mark.parametrize("max_moment_parameters", [0, 16])
def test_joint_test_is_htz(max_moment_parameters, monkeypatch):
    monkeypatch.setattr(cluster_df, "_MAX_MOMENT_PARAMETERS", max_moment_parameters)
    model, names = tr.lm("y ~ x + z + treated", DATA, cluster="g"), ["x", "z", "treated"]
    covariance, eta = derive_for_formula("~ x + z + treated", DATA, names)
    estimates = tr.coef(model)[names].to_numpy()
    expected = estimates @ np.linalg.solve(covariance, estimates) * (eta - 2) / (3 * eta)
    actual = tr.linear_hypothesis(model, [f"{name} = 0" for name in names])
    np.testing.assert_allclose([actual.statistic, *actual.df], [expected, 3, eta - 2], 1e-8)
    np.testing.assert_allclose(tr.summary(model).f_statistic[:3], [expected, 3, eta - 2], 1e-8)


def test_blocks_and_batches_do_not_change_the_result(monkeypatch, set_block_rows):
    set_block_rows(17)
    monkeypatch.setattr(cr2, "_MAX_BLOCK_VALUES", 40)
    monkeypatch.setattr(cr2, "MAX_VALUES_PER_PASS", 40)
    assert_matches_dense(tr.lm("y ~ x + z", DATA, cluster="g"), "~ x + z", DATA)


def test_truncated_components_approximate_the_df(monkeypatch):
    monkeypatch.setattr(cr2, "_MAX_COMPONENT_VALUES", 0)
    monkeypatch.setattr(cluster_df, "_MAX_MOMENT_PARAMETERS", 0)
    formula = "~ x + z + factor(t) + treated"
    actual = tr.summary(tr.lm(f"y {formula}", DATA, cluster="g")).to_frame().loc["treated", "df"]
    assert actual == pytest.approx(derive_for_formula(formula, DATA, ["treated"])[1], rel=0.2)


def test_scalar_approximates_many_crossing_levels(monkeypatch):
    monkeypatch.setattr(level_sampling, "_MAX_LEVEL_COLUMNS", 0)
    assert_matches_dense(tr.lm("y ~ x + z | g + t", DATA, cluster="g"), "~ x + z + factor(g) + factor(t)", DATA, 0.05)


def test_three_treated_among_many_clusters_have_two_df():
    data = make_data([2] * 5000)
    table = tr.summary(tr.lm("y ~ treated", data, cluster="g")).to_frame()
    means = data.groupby("g").y.mean()
    welch_error = np.sqrt(means[:3].var() / 3 + means[3:].var() / 4997)
    np.testing.assert_allclose(table.loc["treated", ["Std. Error", "df"]], [welch_error, 2], 2e-3)
    assert table.loc["(Intercept)", "df"] == pytest.approx(4996, rel=1e-3)


def test_one_treated_cluster_has_no_error():
    with pytest.warns(tr.TransregWarning, match="one cluster alone") as record:
        model = tr.lm("y ~ x + I((g == 0) * (t > 2)) | g + t", DATA, cluster="g")
    assert "HC1" not in str(record[0].message)
    assert tr.tidy(model)["std_error"].isna().tolist() == [False, True]


@pytest.mark.parametrize("seed", range(3))
def test_one_treated_cluster_has_no_error_after_estimating_theta(seed):
    data = make_data([10] * 20, seed)
    data["count"] = np.random.default_rng(seed).negative_binomial(2, 0.3, len(data))
    with pytest.warns(tr.TransregWarning, match="one cluster alone"):
        model = tr.glm("count ~ x + I(g == 0)", data, "negbin", cluster="g")
    assert tr.tidy(model)["std_error"].isna().tolist() == [False, False, True]


def test_singleton_levels_are_not_clusters():
    data = make_data([10] * 6 + [1] * 40)
    models = [tr.lm("y ~ x | g", rows, cluster="g") for rows in (data, data[data.g < 6])]
    np.testing.assert_allclose(*map(tr.confint, models), 1e-9)
    assert "(6 clusters)" in str(tr.summary(models[0]))


def test_mean_includes_sampling_of_absorbed_levels():
    data = make_data([6] * 10)
    subject_means, model = data.groupby("g").y.mean(), tr.lm("y ~ x | g", data, cluster="g")
    effects = pd.Series(tr.fixef(model)["g"])
    actual = tr.emmeans(model, "x").to_frame().iloc[0]
    np.testing.assert_allclose(actual[["std_error", "df"]].astype(float), [effects.sem(), 9], 1e-8)
    by_arm = tr.avg_predictions(tr.lm("y ~ 1 | g", data, cluster="g"), by="treated").to_frame()
    np.testing.assert_allclose(by_arm["std_error"], [subject_means[3:].sem(), subject_means[:3].sem()], 1e-8)


def test_two_way_error_is_at_least_each_one_way_error():
    model = tr.lm("y ~ x + z", DATA)
    errors = {cluster: tr.tidy(model, cluster=cluster)["std_error"] for cluster in ("g", "t", "g + t")}
    assert (errors["g + t"] >= np.maximum(errors["g"], errors["t"]) * (1 - 1e-12)).all()
    dfs = {cluster: tr.summary(model, cluster=cluster).to_frame()["df"] for cluster in errors}
    np.testing.assert_allclose(dfs["g + t"], np.minimum(dfs["g"], dfs["t"]))


@pytest.mark.parametrize("formula", ["y ~ x + z | g + t", "y ~ x + z + factor(t) * poly(w, 3)"])
def test_saved_model_keeps_df(formula, tmp_path):
    model = tr.lm(formula, DATA, cluster="g + t" if "|" in formula else "g")
    tr.save(model, tmp_path / "model.json")
    pd.testing.assert_frame_equal(tr.confint(tr.load(tmp_path / "model.json")), tr.confint(model))


@pytest.mark.parametrize("sizes", [[400] + [100] * 20, [12] * 150])
def test_screened_clusters_approximate_the_exact_result(sizes, monkeypatch):
    model = tr.lm("y ~ x + treated + factor(t) * cut(w, 4)", make_data(sizes), weights="w")
    expected = tr.confint(model, cluster="g").diff(axis=1).iloc[:, 1]
    monkeypatch.setattr(cr2, "_MAX_UNSCREENED_OPERATIONS", 0)
    np.testing.assert_allclose(tr.confint(model, cluster="g").diff(axis=1).iloc[:, 1], expected, 0.06)


def test_one_series_with_tied_times_is_not_called_a_panel():
    assert "Newey-West" in str(tr.summary(tr.lm("y ~ x", DATA, vcov=tr.newey_west("g", 1))))


def test_comparison_of_models_is_an_f_test_even_if_chi_squared_is_requested():
    models = [tr.glm(formula, DATA, "poisson", cluster="g") for formula in ("count ~ x", "count ~ x + treated")]
    actual = tr.anova(*models, test="Chisq").to_frame()["Pr(>F)"].iloc[1]
    assert actual == pytest.approx(tr.tidy(models[1])["p_value"].iloc[-1])
