"""GLM behaviour with no R reference: separation, initial values, errors and storage. Expected values are derived."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import transreg as tr
from transreg import DataError, TransregError, TransregWarning, coef, glm
from transreg.printing.glm import format_theta_lines
from transreg.solvers.glm import scoring

MTCARS, WARPBREAKS = tr.datasets.load("mtcars"), tr.datasets.load("warpbreaks")


def fit_without_warnings(*arguments, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TransregWarning)
        return glm(*arguments, **keywords)


def simulate_data(size, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=size), rng.choice(list("abc"), size)
    mu = np.exp(0.5 * x + (g == "b"))
    columns = {"count": rng.poisson(mu * rng.gamma(2, 0.5, size)), "amount": rng.gamma(3, mu / 3)}
    answer = np.where(rng.random(size) < special.expit(x), "yes", "no")
    return pd.DataFrame({"x": x, "g": g, "answer": answer, "firm": rng.integers(20, size=size), **columns})


def find_separated_rows_by_lp(x, sign):
    """Return the largest set of rows that one direction moves towards their limits, with none moved away."""
    rows, width = x.shape
    moved = {"A_ub": np.hstack([-sign[:, None] * x, np.eye(rows)])[sign != 0], "b_ub": np.zeros((sign != 0).sum())}
    fixed = {"A_eq": np.hstack([x, np.zeros((rows, rows))])[sign == 0], "b_eq": np.zeros((sign == 0).sum())}
    bounds = [(None, None)] * width + [(0, abs(value)) for value in sign]
    return optimize.linprog(np.repeat([0, -1], [width, rows]), **moved, **fixed, bounds=bounds).x[width:] > 0.5


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "log"])
def test_separated_rows_match_linear_program(link, seeds=range(25)):
    separated_count = 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        size = rng.integers(8, 40)
        data = pd.DataFrame({"x": rng.normal(size=size).round(seed % 3), "g": np.resize(list("abcd"), size)})
        eta = rng.choice([1, 3]) * data["x"] + rng.normal(0, 1.5, 4)[np.arange(size) % 4]
        data["y"] = (
            rng.poisson(np.exp(eta.clip(upper=4) - 1)) if link == "log" else rng.random(size) < special.expit(eta)
        )
        formula = ["y ~ x + g", "y ~ x * g", "y ~ 0 + g + I(x + 2000)", "y ~ x + I(x^2)"][seed % 4]
        model = fit_without_warnings(formula, data, "poisson" if link == "log" else "binomial", link)
        y = data["y"].to_numpy(float)
        sign = -1.0 * (y == 0) if link == "log" else 2 * y - 1
        expected = find_separated_rows_by_lp(tr.model_matrix(model).to_numpy(), sign)
        assert_array_equal(np.isinf(tr.predict(model)), expected, f"seed {seed}")
        assert np.isinf(coef(model)).any() == expected.any()
        separated_count += expected.any()
    assert 0 < separated_count < len(seeds)


@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negbin"])
def test_all_zero_level_gives_fit_of_remaining_rows(family):
    data = simulate_data(200).assign(count=lambda d: d["count"].where(d["g"] != "c", 0))
    with pytest.warns(TransregWarning, match=r"predicted perfectly in \d+ rows by g,.*for gc\."):
        model = glm("count ~ x + g", data, family)
    expected = glm("count ~ x + g", data[data["g"] != "c"], family)
    assert coef(model)["gc"] == -np.inf
    assert tr.summary(model).to_frame().loc["gc"].iloc[1:].isna().all()
    assert_allclose(tr.summary(model).to_frame()[:3], tr.summary(expected).to_frame(), rtol=1e-6)
    assert_allclose(tr.confint(model)[:3], tr.confint(expected), rtol=1e-5)
    assert_allclose(tr.vcov(model, "HC0").iloc[:3, :3], tr.vcov(expected, "HC0"), rtol=1e-6)
    assert_allclose(
        [model.statistics.deviance, model.log_likelihood], [expected.statistics.deviance, expected.log_likelihood]
    )
    assert tr.drop1(model, test="Chisq").to_frame().loc["g", "Df"] == 2


def test_predictions_are_correct_with_separated_reference_level():
    data = {"y": [0, 0, 0, 1, 0, 1, 1, 1, 0], "g": list("aaabbbccc")}
    model = fit_without_warnings("y ~ g", data, "binomial")
    assert coef(model).tolist() == [-np.inf, np.inf, np.inf]
    assert_allclose(tr.predict(model, {"g": list("abc")}, type="response"), [0, 2 / 3, 2 / 3])
    assert "no finite estimate for (Intercept), gb, gc" in str(tr.summary(model))
    with pytest.raises(TransregError, match="separation"):
        tr.predict(model, type="terms")


def test_constant_response_warning_names_response():
    with pytest.warns(TransregWarning, match="am is the same in every row"):
        glm("am ~ wt", MTCARS, "binomial", subset="am == 0")


def test_null_deviance_is_nan_when_null_mean_is_invalid():
    model = glm("mpg ~ 0 + factor(cyl)", MTCARS, "Gamma")
    assert_allclose(1 / coef(model), MTCARS.groupby("cyl")["mpg"].mean())
    assert np.isnan(tr.summary(model).null_deviance)


def test_single_separated_zero_is_detected_at_large_response_scale():
    data = simulate_data(300).assign(amount=lambda d: 1e12 * d["amount"])
    data.loc[0, ["g", "amount"]] = "z", 0
    assert coef(fit_without_warnings("amount ~ x + g", data, "quasipoisson"))["gz"] == -np.inf


def test_extreme_fitted_values_are_not_separation():
    data = {"x": [-900, -2, -1, 0, 1, 2, 900], "y": [0, 0, 1, 0, 1, 1, 1]}
    inner = glm("y ~ x", data, "binomial", subset="abs(x) < 9")
    assert_allclose(coef(glm("y ~ x", data, "binomial")), coef(inner), rtol=1e-9)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
@pytest.mark.parametrize(("family", "link"), [("quasipoisson", None), ("Gamma", "log"), ("gaussian", "log")])
def test_response_scale_changes_only_intercept_under_log_link(family, link, factor):
    data = simulate_data(100)
    scaled, unscaled = (glm("amount ~ x", data.assign(amount=data["amount"] * k), family, link) for k in (factor, 1))
    assert_allclose(coef(scaled) - coef(unscaled), [np.log(factor), 0], atol=1e-8)


@pytest.mark.parametrize(
    ("formula", "family", "link"),
    [("I(carb - 1) ~ disp", "poisson", "identity"), ("am ~ qsec", "binomial", "log"), ("am ~ drat", "gaussian", "log")],
)
def test_irls_reaches_optimum_where_r_needs_start_values(formula, family, link):
    model = glm(formula, MTCARS, family, link)
    x = tr.model_matrix(model).to_numpy()
    y = (tr.fitted(model) + tr.residuals(model, "response")).round(9).to_numpy()

    def compute_loss(b):
        mu = (x @ b if link == "identity" else np.exp(x @ b)).round(12)  # the best may be at an edge
        densities = {"poisson": stats.poisson.logpmf, "binomial": stats.bernoulli.logpmf, "gaussian": stats.norm.logpdf}
        return np.nan_to_num(-densities[family](y, mu).sum(), nan=np.inf)

    start = [y.mean() if link == "identity" else np.log(y.mean()), 0]
    best = optimize.minimize(compute_loss, start, method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12})
    assert compute_loss(coef(model).to_numpy()) <= best.fun + 1e-7


@pytest.mark.parametrize("link", ["logit", "cauchit"])
def test_profile_limits_raise_deviance_by_chi_squared_quantile(link):
    model = glm("vs ~ mpg", MTCARS, "binomial", link)
    for end in tr.confint(model, level=0.9).loc["mpg"]:
        constrained = glm("vs ~ offset(b * mpg)", MTCARS, "binomial", link, env={"b": end})
        assert constrained.statistics.deviance - model.statistics.deviance == pytest.approx(
            stats.chi2.ppf(0.9, 1), rel=1e-6
        )


def test_large_data_starts_from_a_sample_and_takes_three_passes(monkeypatch):
    data, sizes, solver = simulate_data(150_000).sort_values("x"), [], scoring.factorize_design

    def record_pass_size(*arguments, **keywords):
        sizes.append((actual := solver(*arguments, **keywords)).counts.fitted)
        return actual

    monkeypatch.setattr(scoring, "factorize_design", record_pass_size)
    model = glm("answer ~ x + g", data, "binomial")
    assert sizes.count(len(data)) == 3
    assert_allclose(tr.residuals(model, "response") @ tr.model_matrix(model), 0, atol=1e-7)


@pytest.mark.parametrize("storage", ["csv", "dask"])
@pytest.mark.parametrize(("formula", "family"), [("answer ~ ns(x, 2) + g", "binomial"), ("count ~ x + g", "negbin")])
def test_fit_is_invariant_to_storage(tmp_path, storage, formula, family):
    data = simulate_data(300)
    data.to_csv(stored := tmp_path / "rows.csv", index=False)
    if storage == "dask":
        stored = pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=3)
    model, expected = glm(formula, stored, family), glm(formula, data, family)
    assert_allclose(tr.summary(model).to_frame(), tr.summary(expected).to_frame(), rtol=1e-6)
    assert_allclose(np.asarray(tr.residuals(model, "quantile")), tr.residuals(expected, "quantile"), atol=1e-6)
    assert model.log_likelihood == pytest.approx(expected.log_likelihood)


def test_unpickled_summary_is_identical_and_names_success_level():
    model = glm("answer ~ x", simulate_data(50), "Binomial", "PROBIT")
    text = str(tr.summary(pickle.loads(pickle.dumps(model))))
    assert text == str(tr.summary(model))
    assert 'family = binomial(link = "probit"), data = data)\nSuccess: answer = "yes"\n' in text


@pytest.mark.parametrize(
    ("formula", "family", "link"),
    [("answer ~ x", "binomial", None), ("count ~ x + g", "negbin", None), ("amount ~ x + g", "Gamma", "log")],
)
def test_quantile_residuals_of_a_true_model_are_normal(formula, family, link):
    assert stats.kstest(tr.residuals(glm(formula, simulate_data(2000), family, link), "quantile"), "norm").pvalue > 0.05


def test_underdispersed_counts_give_infinite_theta():
    with pytest.warns(TransregWarning, match="theta is infinite"):
        model = glm("carb ~ hp", MTCARS, "negbin")
    assert model.theta == np.inf
    assert_allclose(coef(model), coef(glm("carb ~ hp", MTCARS, "poisson")))
    assert "Theta:  Inf" in str(tr.summary(model))


def test_row_with_zero_trials_is_ignored():
    data = pd.DataFrame({"s": [1, 0, 3, 5], "f": [4, 0, 3, 1], "x": [1, 2, 3, 4]})
    model, expected = (glm("cbind(s, f) ~ x", rows, "binomial") for rows in (data, data.drop(1)))
    assert_allclose([*coef(model), tr.aic(model), tr.nobs(model)], [*coef(expected), tr.aic(expected), 3])


def test_update_converts_between_lm_and_glm():
    model = tr.update(tr.lm("breaks ~ wool", WARPBREAKS), family="poisson")
    means = WARPBREAKS.groupby("wool", observed=True)["breaks"].mean()
    assert tr.tidy(model, exponentiate=True)["estimate"].tolist() == pytest.approx(
        [means["A"], means["B"] / means["A"]]
    )
    assert coef(tr.update(model, family=None))["woolB"] == pytest.approx(means["B"] - means["A"])


def test_dfbetas_sign_matches_row_deletion_under_decreasing_link():
    model = glm("mpg ~ wt", MTCARS, "Gamma")
    changes = [coef(model) - coef(glm("mpg ~ wt", MTCARS.drop(car), "Gamma")) for car in MTCARS.index[:5]]
    assert_array_equal(np.sign(tr.dfbetas(model)[:5]), np.sign(changes))


def test_tables_use_wald_tests_with_clustered_covariance():
    data = simulate_data(300)
    small, model = (glm(formula, data, "poisson", cluster="firm") for formula in ("count ~ x", "count ~ x + g"))
    b, v = coef(model)[2:], tr.vcov(model).iloc[2:, 2:]
    actual = [
        tr.anova(model).to_frame().loc["g", "F value"],
        tr.anova(model, type=2).to_frame().loc["g", "F value"],
        tr.anova(model, type=3).to_frame().loc["g", "F value"],
        tr.anova(small, model).to_frame().loc["2", "F"],
        tr.drop1(model, test="F").to_frame().loc["g", "F value"],
        tr.add1(small, model, test="F").to_frame().loc["g", "F value"],
        tr.linear_hypothesis(model, ["gb", "gc"]).statistic,
    ]
    df = tr.linear_hypothesis(model, ["gb", "gc"]).df[1]
    assert_allclose(actual, b @ np.linalg.solve(v, b) / 2 * df / (df + 1), rtol=1e-6)  # Hotelling's scaling


def test_anova_omits_p_value_for_non_nested_models():
    table = tr.anova(glm("carb ~ wt", MTCARS, "poisson"), glm("carb ~ hp + qsec", MTCARS, "poisson"))
    assert table.to_frame()["Pr(>Chi)"].isna().all()
    assert "not nested" in str(table)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("carb ~ wt", {"family": "binomial"}, r"carb is outside 0 to 1 in 25 rows \(Mazda RX4,"),
        ("cbind(am, vs - 1) ~ wt", {"family": "binomial"}, "negative"),
        ("cbind(am, vs, carb) ~ wt", {"family": "binomial"}, "one column"),
        ("cbind(am, vs) ~ wt", {"family": "poisson"}, "binomial"),
        ("carb / 8 ~ wt", {"family": "binomial"}, "trials as weights"),
        ("factor(cyl) ~ wt", {"family": "binomial"}, "has 3: 4, 6, 8"),
        ("I(carb - 2) ~ wt", {"family": "negbin"}, "is negative in 7 rows"),
        ("am ~ wt", {"family": "Gamma"}, "quasipoisson"),
        ("boxcox(mpg) ~ wt", {}, "power"),
        ("am ~ wt", {"family": "poison"}, "Did you mean poisson"),
        ("am ~ wt", {"family": "poisson", "link": "logit"}, "'log', 'identity'"),
    ],
)
def test_invalid_response_family_or_link_raises_error(formula, options, message):
    with pytest.raises(TransregError, match=message):
        glm(formula, MTCARS, **options)


def test_fractional_counts_warning_suggests_quasipoisson():
    with pytest.warns(TransregWarning, match="mpg is not a whole number.*quasipoisson"):
        glm("mpg ~ wt", MTCARS, "poisson")


def test_non_convergence_raises_data_error(monkeypatch):
    monkeypatch.setattr("transreg.solvers.glm.irls._MAX_ITERATIONS", 4)
    with pytest.raises(DataError, match="did not converge"):
        glm("am ~ wt", MTCARS, "binomial")


@pytest.mark.parametrize("formula", ["log(am) ~ wt", "factor(am) ~ wt"])
def test_lm_error_suggests_glm(formula):
    with pytest.raises(TransregError, match=r"glm\("):
        tr.lm(formula, MTCARS)


def test_cooks_distance_counts_an_infinite_coefficient():
    data = {"x": [1, 2, 3, 4, 5, 6, 2, 3], "g": list("aaaaaabb"), "y": [1, 0, 3, 2, 6, 4, 0, 0]}
    with pytest.warns(tr.TransregWarning, match="separation"):
        model = tr.glm("y ~ x + g", data, "poisson")
    expected = tr.glm("y ~ x", data, "poisson", subset="g == 'a'")
    np.testing.assert_allclose(tr.cooks_distance(model)[:6], tr.cooks_distance(expected) * 2 / 3, rtol=1e-6)


def test_anova_of_loaded_models_requires_syntactic_nesting(tmp_path):
    def save_and_load(model):
        tr.save(model, tmp_path / "m.json")
        return tr.load(tmp_path / "m.json")

    small, large, other = (
        glm(f"carb ~ {terms} + offset(log(cyl))", MTCARS, "poisson") for terms in ("wt", "wt + hp", "qsec + hp + am")
    )
    assert str(tr.anova(save_and_load(small), save_and_load(large))) == str(tr.anova(small, large))
    with pytest.raises(TransregError, match="fitted rows"):
        tr.anova(save_and_load(small), save_and_load(other))


def test_sampled_start_converges_quickly_with_rare_levels():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=300_000), np.minimum(rng.geometric(0.3, 300_000), 28)
    model = glm("y ~ x + factor(g)", {"x": x, "g": g, "y": rng.poisson(np.exp(0.5 + 0.3 * x))}, "poisson")
    assert model.irls_result.iterations <= 6


def test_twice_the_log_likelihood_has_no_trailing_zero():
    assert format_theta_lines(34.1, 12.8, -214.675)[-1] == " 2 x log-likelihood:  -429.35 "  # as MASS prints it
