"""`lm(by=)` and `glm(by=)`: each group must equal a separate fit with the shared design."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_close
from transreg.estimators import grouped
from transreg.linalg.stacked import compute_grouped_r_factors, merge_grouped_r_factors
from transreg.sources import source


def simulate_data(row_count=240):
    generator = np.random.default_rng(0)
    x, year = generator.uniform(1, 5, row_count), generator.integers(1990, 2020, row_count)
    columns = {
        "y": np.exp(x / 3 + generator.normal(0, 0.3, row_count)),
        "count": generator.poisson(x),
        "g": generator.choice(["a", "b", "c"], row_count),
        "h": generator.integers(2, size=row_count),
        "f": generator.choice(["p", "q", "r"], row_count),
        "w": generator.integers(4, size=row_count),
        "site": generator.integers(9, size=row_count),
    }
    return pd.DataFrame({"x": x, "year": year, **columns})


DATA = simulate_data()


def select_numbers(frame):
    return frame.select_dtypes("number").drop(columns="h", errors="ignore").astype(float)


@pytest.mark.parametrize(
    ("fit", "formula", "options"),
    [
        (tr.lm, "y ~ x + f + year + I(year^2)", {}),
        (tr.lm, "log(y) ~ 0 + x", {"weights": "w", "offset": "x / 9", "subset": "year > 1992"}),
        (tr.lm, "y ~ 1", {}),
        (tr.lm, "y ~ x", {"cluster": "site"}),
        (tr.lm, "y ~ x | f", {"vcov": "HC1"}),
        (tr.lm, "y ~ 1 | count ~ x", {}),
        (tr.glm, "count ~ x + f", {"family": "poisson"}),
        (tr.glm, "cbind(count, 3) ~ x", {"family": "binomial"}),
    ],
)
@pytest.mark.filterwarnings("ignore:(?s).*instrument")
def test_each_group_matches_a_separate_fit(fit, formula, options):
    data = DATA.assign(x=DATA["x"].mask(DATA.index % 17 == 0))
    models = fit(formula, data, by=["g", "h"], **options)
    expected = {key: fit(formula, rows, **options) for key, rows in data.groupby(["g", "h"])}
    assert list(models) == list(expected)
    for verb in (lambda model: tr.tidy(model, conf_int=True, method="wald"), tr.glance):
        expected_frame = select_numbers(pd.concat(map(verb, expected.values())))
        assert list(select_numbers(verb(models))) == list(expected_frame)
        assert_close(select_numbers(verb(models)), expected_frame, 1e-6)
    assert_close(tr.coef(models).iloc[:, 2:], [tr.coef(model) for model in expected.values()], 1e-6)
    pd.testing.assert_series_equal(tr.predict(models), pd.concat(map(tr.predict, expected.values())).sort_index())
    pd.testing.assert_series_equal(tr.residuals(models["b", 1]), tr.residuals(expected["b", 1]))


def test_groups_share_learned_state_and_power():
    slope = tr.coef(tr.lm("y ~ scale(x)", DATA, by="g")["a"]).iloc[1]
    assert_close(slope, np.polyfit(*DATA.loc[DATA["g"] == "a", ["x", "y"]].T.to_numpy(), 1)[0] * DATA["x"].std())
    power = tr.boxcox(tr.lm("y ~ x", DATA)).estimate
    expected = tr.lm(f"boxcox(y, {power}) ~ x", DATA, subset="g == 'c'")
    assert_close(tr.coef(tr.lm("boxcox(y) ~ x", DATA, by="g")["c"]), tr.coef(expected), 1e-6)


def test_dot_excludes_the_group_columns():
    assert list(tr.coef(tr.lm("y ~ .", DATA[["y", "x", "g"]], by="g"))) == ["g", "(Intercept)", "x"]


def test_failed_groups_give_one_warning():
    data = DATA.assign(y=DATA["y"].where(DATA["site"] != 1).mask(DATA.index == DATA["site"].eq(2).idxmax(), 0))
    with pytest.warns(tr.TransregWarning, match="2 groups could not be fitted") as record:
        models = tr.lm("log(y) ~ x", data, by="site")
    assert len(record) == 1 and list(models.failures) == [1, 2] and "infinite or undefined" in models.failures[2]
    assert 1 not in models and len(tr.glance(models)) == 7
    with pytest.raises(KeyError, match="no rows to fit"):
        models[1]
    with pytest.warns(tr.TransregWarning, match="the group has no model in 2 rows"):
        assert tr.predict(models, {"x": 2, "site": [0, 1, 99]}).isna().tolist() == [False, True, True]


def test_coefficient_is_nan_if_a_missing_level_changes_its_meaning():
    data = DATA.query("not (g == 'a' and f == 'p') and not (g == 'b' and f == 'r')")
    with pytest.warns(tr.TransregWarning, match="2 groups had a warning"):
        models = tr.lm("y ~ f + x", data, by="g")
    is_missing = tr.coef(models).set_index("g").isna().to_numpy().tolist()
    assert is_missing == [[True, True, True, False], [False, False, True, False], [False] * 4]
    assert tr.tidy(models)["estimate"].isna().tolist() == np.ravel(is_missing).tolist()


@pytest.mark.parametrize("storage", ["blocks", "csv", "dask"])
def test_storage_has_no_effect(storage, tmp_path, monkeypatch):
    def run_verbs(data):
        models = tr.lm("y ~ poly(x, 2)", data, by="g")
        results = tr.tidy(models), tr.tidy(models, vcov="HC1"), tr.predict(models, data, interval="confidence")
        resampled = tr.bootstrap(models["b"], repeats=300, level=0.5).to_frame()
        return [select_numbers(result) for result in (*dask.compute(*results), resampled)]

    expected = run_verbs(DATA)
    monkeypatch.setattr(source, "BLOCK_ROWS", 64)
    monkeypatch.setattr(grouped, "MAX_LOADED_VALUES", 500)
    DATA.to_csv(path := tmp_path / "data.csv", index=False)
    with dask.config.set(scheduler="sync"):
        actual = run_verbs({"blocks": DATA, "csv": path, "dask": dd.from_pandas(DATA, 3)}[storage])
    for actual_frame, expected_frame in zip(actual, expected, strict=True):
        assert_close(actual_frame, expected_frame, 1e-8)


def test_tables_of_a_linear_model_build_no_model():
    models = tr.lm("y ~ x", DATA, by="site")
    assert (len(tr.tidy(models)), len(tr.coef(models)), len(tr.glance(models))) == (18, 9, 9)
    assert "9 models of y ~ x, by site" in repr(models) and not models.fitter.models


def test_keys_have_the_type_of_their_column():
    data = DATA.assign(flag=DATA["h"] == 1, day=pd.to_datetime(DATA["h"], unit="D"), kind=DATA["h"].astype("category"))
    assert list(tr.lm("y ~ x", data, by="flag")) == [False, True]
    assert list(tr.lm("y ~ x", data, by="day")) == list(pd.to_datetime(["1970-01-01", "1970-01-02"]))
    assert tr.nobs(tr.lm("y ~ x", data, by="kind")[1]) == DATA["h"].sum()


def test_one_group_can_be_saved_and_all_can_be_pickled(tmp_path):
    models = tr.lm("y ~ scale(x)", DATA, by="g", vcov="HC3")
    tr.save(models["a"], path := tmp_path / "model.json")
    assert_close(tr.residuals(tr.load(path, DATA.query("g == 'a'"))), tr.residuals(models["a"]))
    pd.testing.assert_frame_equal(tr.tidy(pickle.loads(pickle.dumps(models))), tr.tidy(models))


@pytest.mark.parametrize("verb", [tr.summary, tr.anova, tr.validate, tr.residuals, lambda m: tr.save(m, "unused.json")])
def test_other_verbs_explain_how_to_select_a_model(verb):
    with pytest.raises(tr.TransregError, match=r"models\['a'\]"):
        verb(tr.lm("y ~ x", DATA, by="g"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "gg"}, "Did you mean g"),
        ({"by": DATA["g"]}, "by must name"),
        ({"by": []}, "by must name"),
        ({"by": "g", "cluster": DATA["site"]}, "cluster must name columns"),
        ({"by": "g", "vcov": "HC9"}, "vcov must be one of"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.lm("y ~ x", DATA, **options)


def test_grouped_r_factors_keep_the_digits_of_an_ill_conditioned_design():
    columns, codes = np.vander(np.linspace(1, 2, 400), 8, increasing=True).T, np.arange(400) % 2
    halves = (compute_grouped_r_factors(columns[:, part], codes[part]) for part in (slice(150), slice(150, None)))
    expected = np.linalg.qr(columns[:, 1::2].T, "r")
    assert_close(merge_grouped_r_factors(*halves).r[1].diagonal(), np.abs(expected.diagonal()), 1e-8)
