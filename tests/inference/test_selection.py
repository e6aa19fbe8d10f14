"""Marginality, shared rows and pass counts in term selection, the arguments of update, and argument errors."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_same_fit
from transreg import TransregError, TransregWarning, add1, anova, coef, datasets, drop1, lm, nobs, step, update
from transreg.sources import Source

CARS = datasets.load("mtcars").assign(g=lambda frame: frame.cyl.astype("category"))
AIR = datasets.load("airquality")


def get_term_labels(table):
    return table.to_frame().index.tolist()[1:]


@pytest.fixture
def passes(monkeypatch):
    sources, reduce = [], Source.reduce

    def record_pass(self, *functions):
        sources.append(self)
        return reduce(self, *functions)

    monkeypatch.setattr(Source, "reduce", record_pass)
    return sources


@pytest.mark.parametrize(
    ("lower", "higher"),
    [
        ("wt", "I(wt^2)"),
        ("wt", "I(wt^3)"),
        ("wt", "I(wt * wt)"),
        ("wt", "np.square(wt)"),
        ("wt", "I(wt^d)"),
        ("wt", "I((wt - mean(wt))^2/100)"),
        ("wt", "I(scale(wt)^2)"),
        ("wt", "I(wt * hp)"),
        ("wt", "hinge(wt, 3)"),
        ("wt", "pmax(wt - d, 0)"),
        ("wt", "I((wt - 3) * (wt > 3))"),
        ("wt", "I(wt^2):hp"),
        ("I(wt^2)", "I(wt^3)"),
        ("I(wt - 3)", "I(wt^2)"),
        ("log(wt)", "I(log(wt)^2)"),
        ("wt:hp", "hp:I(wt^2)"),
    ],
)
def test_margin_is_dropped_last_and_added_first(lower, higher):
    both, neither = (lm(formula, CARS, env={"d": 3}) for formula in (f"mpg ~ {lower} + {higher}", "mpg ~ 1"))
    low, high = both.design.terms.labels
    assert get_term_labels(drop1(both)) == [high]
    assert get_term_labels(add1(neither, both)) == [low]
    assert step(both, k=1e6).path.to_frame()["Step"].tolist() == ["", f"- {high}", f"- {low}"]
    assert step(neither, both, k=0).path.to_frame()["Step"].tolist() == ["", f"+ {low}", f"+ {high}"]


@pytest.mark.parametrize("other", ["log(wt)", "I(1/wt)", "I(wt^0.5)", "I(wt/hp)", "I(wt + hp)", "I(hp * mean(wt))"])
def test_non_polynomial_function_does_not_create_margin(other):
    assert get_term_labels(drop1(lm(f"mpg ~ wt + {other}", CARS))) == ["wt", other]


def test_step_keeps_rows_after_dropping_incomplete_variable():
    model = lm("Wind ~ Temp + Solar.R + Day", AIR, na_action="exclude")
    selected = step(model, k=10)
    assert_same_fit(selected, lm("Wind ~ Temp", AIR.dropna(subset="Solar.R")))
    assert tr.residuals(selected).isna().equals(AIR["Solar.R"].isna())
    assert anova(selected, model).to_frame()["Df"].iloc[1] == 2
    assert nobs(update(selected, ". ~ . + Month")) == nobs(model)
    assert nobs(update(selected, data=AIR[["Wind", "Temp"]])) == len(AIR)
    assert selected.predict({"Temp": [70]}).notna().all()


def test_incomplete_scope_reduces_rows_with_warning():
    model = lm("Wind ~ Temp", AIR)
    with pytest.warns(TransregWarning, match="146 of the 153 rows"):
        assert_same_fit(step(model, "~ . + Solar.R", k=10), lm("Wind ~ Temp", AIR.dropna(subset="Solar.R")))


def test_only_new_scope_terms_take_a_pass(passes):
    model = lm("mpg ~ 0 + g * wt + poly(hp, 2) + factor(am) + drat", CARS)
    passes.clear()
    for options in ({}, {"type": 2}, {"type": 3}, {"by": "variable"}):
        anova(model, **options)
    drop1(model)
    anova(step(model, direction="both"), model)
    assert not passes
    add1(model, "~ .^2 + qsec + disp")
    assert len(passes) == 1
    step(model, "~ . + qsec * disp + wt:drat")
    assert len(passes) == 2


def test_term_tests_work_without_training_data():
    model = lm("mpg ~ g * wt + hp + drat", CARS)
    without_data = replace(model, fitting_data=None)
    for verb in (drop1, step, lambda m: anova(m, type=3), lambda m: anova(m, by="variable")):
        assert str(verb(without_data)) == str(verb(model))
    assert_same_fit(update(without_data, ". ~ . - hp", CARS), update(model, ". ~ . - hp"))
    for verb in (add1, step, update):
        with pytest.raises(TransregError, match="the fitted rows"):
            verb(without_data, "~ . + qsec")


def test_selected_model_survives_pickle_and_save(tmp_path):
    selected = step(lm("Wind ~ Temp + Solar.R + Day", AIR), k=10)
    assert str(pickle.loads(pickle.dumps(selected)).path) == str(selected.path)
    tr.save(selected, tmp_path / "model.json")
    pd.testing.assert_series_equal(tr.residuals(tr.load(tmp_path / "model.json", data=AIR)), tr.residuals(selected))


def test_step_on_file_equals_step_on_frame(tmp_path):
    AIR.to_csv(tmp_path / "air.csv", index=False)
    paths = [step(lm("Ozone ~ Solar.R", data), "~ . + Wind * Temp + Day").path for data in (AIR, tmp_path / "air.csv")]
    assert str(paths[0]) == str(paths[1])


def test_power_is_fixed_in_submodels_and_reestimated_after_selection():
    model = lm("boxcox(mpg) ~ wt + hp + drat", CARS)
    fixed_power = lm(f"boxcox(mpg, {model.power.estimate!r}) ~ wt + hp + drat", CARS)
    for verb in (drop1, lambda m: add1(m, "~ . + qsec"), lambda m: anova(m, type=3)):
        pd.testing.assert_frame_equal(verb(model).to_frame(), verb(fixed_power).to_frame())
        assert "lambda" in str(verb(model))
    smaller = lm("boxcox(mpg) ~ wt + hp", CARS)
    assert_same_fit(step(model), smaller)
    assert_same_fit(update(model, ". ~ . - drat"), smaller)
    with pytest.raises(TransregError, match="one response"):
        anova(smaller, model)


def test_breakpoint_uses_one_degree_of_freedom():
    linear = lm("mpg ~ disp + drat", CARS)
    model = tr.segmented(linear, "disp")
    hinge, between = model.estimated_breakpoints[0].hinge, anova(linear, model).to_frame().iloc[1]
    assert between["Df"] == 2
    for table in (anova(model), anova(model, type=2), anova(model, type=3), drop1(model, test="F")):
        assert table.to_frame().loc[hinge, ["Df", "F value"]].tolist() == pytest.approx([2, between["F"]])
    assert anova(model, by="variable").to_frame().loc["disp", "Df"] == 3
    selected = step(model, k=4)
    assert tr.deviance(selected) == pytest.approx(tr.deviance(tr.segmented(lm("mpg ~ disp", CARS), "disp")))
    assert tr.df_residual(selected) == selected.path.to_frame()["Resid. Df"].iloc[-1] == 28


def test_perfect_fit_has_nan_statistics():
    data = CARS.assign(y=CARS.wt / 3 + CARS.hp / 7)
    with pytest.warns(TransregWarning, match="perfect"):
        model = lm("y ~ wt + hp + drat", data)
        tables = drop1(model, test="F"), anova(model, type=2), add1(model, "qsec", test="F")
    assert all(table.to_frame()["F value"].isna().all() for table in tables)
    assert tables[0].to_frame().loc["drat", "Sum of Sq"] == tables[2].to_frame().loc["qsec", "Sum of Sq"] == 0
    with pytest.raises(TransregError, match="perfect"):
        step(model)
    row = add1(lm("y ~ wt", data), "hp", test="F").to_frame().loc["hp"]
    assert row["RSS"] == 0 and np.isnan(row["F value"])
    with pytest.warns(TransregWarning, match="perfect"):
        assert step(lm("y ~ 1", data), "~ wt + hp + drat").formula == "y ~ hp + wt"


@pytest.mark.parametrize("as_arrays", [False, True])
def test_update_preserves_other_arguments(as_arrays):
    options = {"weights": "1 / wt", "subset": "hp > 65", "offset": "drat"}
    if as_arrays:
        options = {"weights": 1 / CARS.wt.to_numpy(), "subset": CARS.hp > 65, "offset": CARS.drat.tolist()}
    options |= {"contrasts": {"g": "contr.sum"}, "env": {"d": 2}}
    model = lm("mpg ~ g + poly(wt, d)", CARS, **options)
    expected = lm("log(mpg) ~ g + poly(wt, d) + hp", CARS, **options)
    assert_same_fit(update(model, "log(.) ~ . + hp"), expected)
    assert_same_fit(update(model, "log(.) ~ . + hp", CARS.iloc[::-1]), expected)
    for name in ("weights", "subset", "offset", "contrasts"):
        assert_same_fit(update(model, **{name: None}), lm(model.formula, CARS, **{**options, name: None}))
    assert_same_fit(update(model, ". ~ . - g"), lm("mpg ~ poly(wt, d)", CARS, **{**options, "contrasts": None}))
    assert "f(hp)" in coef(update(model, ". ~ . + f(hp)", env={"f": np.log}))


def test_dot_excludes_attached_weight_array():
    model = lm("mpg ~ .", CARS[["mpg", "wt"]], weights=CARS.hp)
    assert_same_fit(update(model, weights=CARS.drat), lm("mpg ~ wt", CARS, weights="drat"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: update(m, ". ~ . - wtt"), "Did you mean wt"),
        (lambda m: update(m, weight="hp"), "Did you mean weights"),
        (lambda m: update(m, CARS), "formula"),
        (lambda m: update(update(m, weights=CARS.hp), data=CARS.iloc[:20]), "Pass weights= again"),
        (lambda m: drop1(m, "~ qsec"), "qsec, which the model lacks"),
        (lambda m: drop1(m, test="t"), "test must be"),
        (lambda m: drop1(m, vcov="HC9"), "HC9"),
        (lambda m: add1(m, "qsec", cluster="nope"), "nope"),
        (lambda m: anova(m, m, test=None, vcov="HC9"), "HC9"),
        (lambda m: tr.glance(update(m, family="gaussian"), cluster="nope"), "nope"),
        (lambda m: tr.tidy(m, method="nope"), "nope"),
        (lambda m: tr.tidy(m, level=95), "level"),
        (lambda m: tr.tidy(m, conf_int="no"), "conf_int must be"),
        (lambda m: step(m, trace="yes"), "trace must be"),
        (lambda m: drop1(m, k="2"), "k must be"),
        (lambda m: add1(m, "~ ."), "no term that the model lacks"),
        (lambda m: add1(m, "~ . + qsecs"), "Did you mean qsec"),
        (lambda m: add1(m, 3), "a scope must be"),
        (lambda m: step(m, "~ qsec"), "with a dot"),
        (lambda m: step(m, {"lower": "~ qsec"}), "lower scope has the term qsec"),
        (lambda m: step(m, {"top": "~ ."}), "keys of a scope"),
        (lambda m: step(m, direction="up"), "direction must be"),
        (lambda m: step(m, steps=-1), "steps must be"),
        (lambda m: step("mpg ~ wt"), "needs a model"),
        (lambda m: anova(m, type=4), "type must be"),
        (lambda m: anova(m, m, type=2), "one model"),
        (lambda m: anova(m, type=2, by="variable"), "one or the other"),
        (lambda m: anova(m, test="Cp"), "several models"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(TransregError, match=message):
        call(lm("mpg ~ wt + hp", CARS))
