"""A model with absorbed factors is the model with their dummies."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_close
from transreg.covariance import fixed_effects as absorbed_clusters

FIXEST = json.loads((Path(__file__).parents[1] / "fixtures" / "absorbed.json").read_text())
PANEL = pd.DataFrame(FIXEST["data"])
BARS = [
    "firm",
    "year + firm",
    "firm + apart",
    "firm + state + year",
    "firm + year + region:year",
    "firm + year + other",
]
TERMS = ["x", "z"]

ignore_transreg_warnings = pytest.mark.filterwarnings("ignore::transreg.TransregWarning")


def assert_matches(actual, expected, rtol=1e-8):
    assert_close(actual, expected, rtol=rtol, atol=1e-9)


def fit_absorbed_and_dummies(response, terms, bar, data=PANEL, fit=tr.lm, **options):
    """Return the fits with `bar` absorbed and with its dummies, which precede `terms` as absorbed factors do."""
    dummies = " + ".join(f"factor(interaction({term.replace(':', ', ')}))" for term in bar.split(" + "))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return fit(f"{response} ~ {terms} | {bar}", data, **options), fit(
            f"{response} ~ {dummies} + {terms}", data, **options
        )


def get_term_covariance(model, *choice):
    return tr.vcov(model, *choice).loc[TERMS, TERMS]


def make_incomplete_panel():
    data = PANEL.astype({"firm": float})
    data.loc[[5, 50], "x"], data.loc[[9], "firm"], data.loc[[20, 21, 22], "w"] = np.nan, np.nan, 0
    return data


@ignore_transreg_warnings
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("bar", BARS)
def test_absorbed_lm_matches_dummy_fit(bar, weights):
    data = make_incomplete_panel()
    model, dummy_model = fit_absorbed_and_dummies("y", "x + z", bar, data, weights=weights)
    assert list(tr.coef(model).index) == TERMS
    assert_matches(tr.summary(model).to_frame(), tr.summary(dummy_model).to_frame().loc[TERMS])
    for verb in (
        tr.nobs,
        tr.df_residual,
        tr.aic,
        tr.residuals,
        tr.fitted,
        tr.hatvalues,
        tr.cooks_distance,
        tr.rstudent,
    ):
        assert_matches(verb(model), verb(dummy_model))
    assert_matches(*([tr.summary(fit).r_squared, tr.summary(fit).adj_r_squared] for fit in (model, dummy_model)))
    assert_matches(tr.dfbetas(model), tr.dfbetas(dummy_model)[TERMS])
    assert_matches(tr.predict(model, data.assign(x=data.x + 1)), tr.predict(dummy_model, data.assign(x=data.x + 1)))
    for kind in ("HC0", "HC1", "HC2", "HC3", tr.newey_west("year", 2)):
        assert_matches(*(tr.tidy(fit, vcov=kind).set_index("term").std_error[TERMS] for fit in (model, dummy_model)))


@ignore_transreg_warnings
@pytest.mark.parametrize("case", FIXEST["cases"], ids=lambda case: f"{case['bar']} by {case['cluster']}")
def test_clustered_errors_match_fixest(case):
    model = tr.lm(f"y ~ x + z | {case['bar']}", PANEL, weights="w", vcov="HC1", cluster=case["cluster"])
    if (case["bar"], case["cluster"]) == ("firm + state + year", "state"):  # fixest misses that the firms are nested
        case = next(other for other in FIXEST["cases"] if (other["bar"], other["cluster"]) == ("firm + year", "state"))
    assert_matches(tr.tidy(model).std_error, case["errors"], 1e-6)


@ignore_transreg_warnings
@pytest.mark.parametrize("cluster", ["state", "year", "other"])
@pytest.mark.parametrize("bar", ["firm", "firm + year", "firm + year + region:year"])
def test_cluster_hc2_and_jackknife_match_dummy_fit_and_refits(bar, cluster, monkeypatch):
    model, dummy_model = fit_absorbed_and_dummies("y", "x + z", bar, weights="w")
    assert_matches(get_term_covariance(model, "HC2", cluster), get_term_covariance(dummy_model, "HC2", cluster), 1e-6)
    assert_matches(get_term_covariance(model, None, cluster), get_term_covariance(dummy_model, "HC2", cluster), 1e-6)
    coefficient_changes = np.array(
        [tr.coef(tr.update(model, data=PANEL[PANEL[cluster] != g])) - tr.coef(model) for g in set(PANEL[cluster])]
    )
    assert_matches(get_term_covariance(model, "HC3", cluster), coefficient_changes.T @ coefficient_changes, 1e-6)
    monkeypatch.setattr(absorbed_clusters, "_MAX_LEVEL_COLUMNS", 0)
    assert_matches(get_term_covariance(model, "HC3", cluster), coefficient_changes.T @ coefficient_changes, 1e-6)


def test_cluster_series_named_like_absorbed_factor_uses_its_values():
    model = tr.lm("y ~ x + z | firm", PANEL)
    assert_matches(
        get_term_covariance(model, "HC1", PANEL.other.rename("firm")), get_term_covariance(model, "HC1", "other")
    )


@pytest.mark.parametrize(
    "terms", ["x + I(x^2) + I(x^3)", "factor(other) * x", "ns(x, 3) + offset(z)", "I(x + 1e6) + I((x + 1e6)^2)"]
)
def test_terms_are_coded_as_with_intercept(terms):
    model, dummy_model = fit_absorbed_and_dummies("y", terms, "firm + year")
    assert_matches(tr.coef(model), tr.coef(dummy_model)[tr.coef(model).index], 1e-7)
    assert_matches(tr.residuals(model), tr.residuals(dummy_model), 1e-6)


@pytest.mark.parametrize("terms", ["x + z", "x + I(x^2)", "1"])
def test_fixef_and_coefficients_reproduce_fitted_values(terms):
    model = tr.lm(f"y ~ {terms} | firm + region^year + other", PANEL.assign(region=PANEL.other % 2 > 0))
    with pytest.warns(tr.TransregWarning, match="redundant"):
        effects = tr.fixef(model)
    assert list(effects) == ["firm", "region:year", "other"] and effects["other"].iloc[0] == 0
    pairs = list(zip(PANEL.other % 2 > 0, PANEL.year, strict=True))
    levels = sum(
        effects[name].loc[keys].to_numpy() for name, keys in zip(effects, (PANEL.firm, pairs, PANEL.other), strict=True)
    )
    assert_matches(tr.model_matrix(model).to_numpy() @ tr.coef(model).to_numpy() + levels, tr.fitted(model))


def test_fixef_has_reference_level_per_connected_component():
    with pytest.warns(tr.TransregWarning, match="redundant"):
        effects = tr.fixef(model := tr.lm("y ~ x | firm + apart", PANEL))
    assert_matches(effects["apart"][[1, 11]], [0, 0])
    assert_matches(
        PANEL.x * tr.coef(model).x + PANEL.firm.map(effects["firm"]) + PANEL.apart.map(effects["apart"]),
        tr.fitted(model),
    )


def test_term_collinear_with_absorbed_factors_is_aliased():
    with pytest.warns(tr.TransregWarning, match="absorbed factors"):
        model = tr.lm("y ~ I(sin(firm) + year) + x | firm + year", PANEL)
    assert_matches(tr.coef(model), [np.nan, tr.coef(tr.lm("y ~ x | firm + year", PANEL)).x])


@pytest.mark.parametrize("bar", ["firm + apart", "firm + apart + other"])
def test_non_estimable_rows_predict_nan(bar):
    model = tr.lm(f"y ~ x | {bar}", PANEL, weights="as.numeric(firm != 2)")
    for firm, apart, message in ((99, 1, "no estimate"), (1, 11, "unconnected"), (2, 1, "unconnected")):
        with pytest.warns(tr.TransregWarning, match=message):
            actual = tr.predict(model, {"x": 0, "other": 1, "firm": [1, firm], "apart": [1, apart]})
        assert actual.isna().tolist() == [False, True]


KINDS = {
    "text": lambda firm: "firm " + firm.astype(str),
    "categories": lambda firm: firm.astype("category"),
    "sparse": lambda firm: firm * 10**9,
    "long": lambda firm: firm + 2**60,
    "dates": lambda firm: pd.Timestamp("2020-01-01") + pd.to_timedelta(firm, "D"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_column_type_can_be_absorbed(kind):
    expected, data = tr.lm("y ~ x | firm", PANEL), PANEL.assign(firm=KINDS[kind](PANEL.firm))
    model = tr.lm("y ~ x | firm", data)
    assert_matches(tr.fitted(model), tr.fitted(expected))
    assert set(map(str, tr.fixef(model)["firm"].index)) == set(map(str, data.firm))
    with pytest.warns(tr.TransregWarning, match="no estimate"):
        actual = tr.predict(model, {"x": PANEL.x[0], "firm": KINDS[kind](pd.Series([PANEL.firm[0], 500]))})
    assert_matches(actual, [tr.fitted(model)[0], np.nan])


def test_predict_accepts_numbers_for_absorbed_categories():
    model = tr.lm("y ~ x | firm", PANEL.assign(firm=(PANEL.firm * 10**5).astype("category")))
    assert_matches(tr.predict(model, {"x": PANEL.x[:4], "firm": PANEL.firm[:4] * 1e5}), tr.fitted(model)[:4])


def test_inexact_float_ids_raise_data_error():
    with pytest.raises(tr.DataError, match="too large to be exact"):
        tr.lm("y ~ x | firm", PANEL.assign(firm=PANEL.firm + 2.0**60))


def test_confidence_interval_for_absorbed_level_raises_error():
    with pytest.raises(tr.TransregError, match="covariance of the absorbed levels"):
        tr.predict(tr.lm("y ~ x | firm", PANEL), PANEL[:2], interval="confidence")


@pytest.mark.parametrize("storage", ["blocks", "parquet", "dask", "pickle"])
def test_fit_is_invariant_to_storage(storage, tmp_path, set_block_rows):
    data = frame = make_incomplete_panel().assign(name=lambda rows: "n" + rows.other.astype(str))

    def fit(rows):
        return tr.lm("y ~ x + z | firm + name:region + year", rows, weights="w", cluster="state")

    expected = fit(frame)
    set_block_rows(16)
    if storage == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=4)
    elif storage == "parquet":
        frame.to_parquet(data := tmp_path / "panel.parquet", row_group_size=50)
    model = pickle.loads(pickle.dumps(expected)) if storage == "pickle" else fit(data)
    assert_matches(tr.summary(model).to_frame(), tr.summary(expected).to_frame())
    assert_matches(get_term_covariance(model, "HC1", "firm"), get_term_covariance(expected, "HC1", "firm"))
    assert_matches(tr.predict(model, frame[:5]), tr.predict(expected, frame[:5]))


@ignore_transreg_warnings
@pytest.mark.parametrize(
    ("response", "family", "link"),
    [
        ("count + 1", "poisson", None),
        ("count + 1", "quasipoisson", "sqrt"),
        ("count^2 + 1", "negbin", None),
        ("w", "Gamma", "log"),
        ("I(z + x / 2 > 0.5)", "binomial", None),
        ("I(z + x / 2 > 0.5)", "binomial", "probit"),
    ],
)
def test_absorbed_glm_matches_dummy_fit(response, family, link):
    model, dummy_model = fit_absorbed_and_dummies(
        response, "x + y", "state + year", fit=tr.glm, family=family, link=link, bias_correction=False
    )
    assert_matches(tr.summary(model).to_frame(), tr.summary(dummy_model).to_frame().loc[["x", "y"]], 1e-6)
    assert_matches(tr.confint(model), tr.confint(dummy_model).loc[["x", "y"]], 1e-5)
    for verb in (tr.df_residual, tr.deviance, tr.aic, tr.residuals, tr.fitted, tr.hatvalues):
        assert_matches(verb(model), verb(dummy_model), 1e-6)
    for choice in (("HC3",), ("HC0", "other"), ("HC3", "other")):
        assert_matches(tr.vcov(model, *choice), tr.vcov(dummy_model, *choice).loc[["x", "y"], ["x", "y"]], 1e-6)


def test_poisson_drops_and_reports_all_zero_groups():
    model, expected = (
        tr.glm("count ~ x + z | firm + year", PANEL, "poisson", vcov="HC1", cluster="firm"),
        FIXEST["poisson"],
    )
    assert tr.nobs(model) == expected["n"] < len(PANEL)
    assert f"of firm ({len(PANEL) - expected['n']} observations)" in str(tr.summary(model))
    assert_matches(tr.coef(model), expected["coef"], 1e-6)
    assert_matches(tr.tidy(model).std_error, expected["errors"], 1e-5)


def test_binomial_drops_groups_with_constant_response():
    data = PANEL.assign(up=PANEL.y > 2)
    varies = data[data.groupby("firm").up.transform("nunique") == 2]
    model = tr.glm("up ~ x | firm", data, "binomial", bias_correction=False)
    dummy_model = tr.glm("up ~ factor(firm) + x", varies, "binomial")
    assert_matches(
        [tr.coef(model).x, tr.nobs(model), tr.df_residual(model)],
        [tr.coef(dummy_model).x, len(varies), tr.df_residual(dummy_model)],
    )
    with pytest.raises(tr.DataError, match="nothing to fit"):
        tr.glm("I(firm > 9) ~ x | firm", PANEL, "binomial")


def test_separation_is_detected_with_absorbed_factors():
    data = PANEL.assign(never=(PANEL["count"] == 0) & (PANEL.z > 0.5))
    with pytest.warns(tr.TransregWarning, match="separation"):
        model = tr.glm("count ~ x + never | state + year", data, "poisson")
    assert_matches(
        tr.coef(model), [tr.coef(tr.glm("count ~ x | state + year", data[~data.never], "poisson")).x, -np.inf], 1e-6
    )


def test_joint_separation_by_two_absorbed_factors_is_detected():
    data = PANEL.assign(count=PANEL["count"] + 1)
    bridge = data[data.firm == 5].assign(apart=11, count=0)
    with pytest.warns(tr.TransregWarning, match="absorbed factors together"):
        model = tr.glm("count ~ x | firm + apart", pd.concat([data, bridge]), "poisson")
    assert_matches(tr.coef(model), tr.coef(tr.glm("count ~ x | firm + apart", data, "poisson")), 1e-6)


@pytest.mark.parametrize("weight", [1e308, 1e-320])
def test_extreme_level_weights_raise_data_error(weight):
    with pytest.raises(tr.DataError, match="weights of an absorbed level"):
        tr.lm("mpg ~ wt | cyl + gear", tr.datasets.load("mtcars"), weights=f"ifelse(cyl == 8, {weight}, 1)")


@pytest.mark.parametrize("bar", ["dose", "year + dose", "year:dose"])
def test_fractional_column_after_bar_raises_error_about_instruments(bar):
    with pytest.raises(tr.FormulaError, match=r"dose has fractional values.*instruments.*factor\(dose\)"):
        tr.lm(f"y ~ x | {bar}", PANEL.assign(dose=PANEL.firm / 7))


@pytest.mark.parametrize("bar", ["factor(dose)", "time"])
def test_fractional_factor_and_timestamp_can_be_absorbed(bar):
    data = PANEL.assign(dose=PANEL.firm / 7, time=pd.Timestamp("2020-01-01") + pd.to_timedelta(PANEL.firm, "h"))
    assert_matches(tr.fitted(tr.lm(f"y ~ x | {bar}", data)), tr.fitted(tr.lm("y ~ x | firm", PANEL)))
