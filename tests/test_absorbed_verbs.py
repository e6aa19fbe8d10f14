"""Each verb gives an absorbed model the answer of the model with dummies, or says why it cannot."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import transreg as tr
from helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::transreg.TransregWarning")

DATA = pd.DataFrame(json.loads((Path(__file__).parent / "fixtures" / "absorbed.json").read_text())["data"])
DATA = DATA.assign(g=np.array(list("abc"))[DATA.other % 3], p=np.exp(DATA.y / 3), k=DATA["count"] + 1)
NEW = DATA.iloc[[3, 9]].assign(x=[0.2, 1])
MODELS = {
    "linear": (tr.lm, "p ~ x * g + z + I(z^2)", {}),
    "log": (tr.lm, "log(p) ~ x + z + g", {"weights": "w"}),
    "power": (tr.lm, "boxcox(p) ~ x + z + g + g:w", {}),
    "poisson": (tr.glm, "k ~ x + z + g", {"family": "poisson"}),
}


@pytest.fixture(scope="module")
def model_pairs():
    return {
        name: (
            fit(f"{formula} | state + year", DATA, **options),
            fit(formula.replace("~", "~ factor(state) + factor(year) +"), DATA, **options),
        )
        for name, (fit, formula, options) in MODELS.items()
    }


def drop_dummy_rows(table):
    frame = table if isinstance(table, pd.DataFrame) else table.to_frame()
    return frame[~frame.index.str.match(r"factor|\(Intercept|NULL|state|year")]


def drop_year(m):
    return tr.update(m, ". ~ . | . - year" if "|" in m.formula else ". ~ . - factor(year)")


def absorb_other_factor(m):
    return tr.update(m, ". ~ . | other" if "|" in m.formula else ". ~ . - factor(year) - factor(state) + factor(other)")


def run_stepwise(m):
    lower = "~ 1" if "|" in m.formula else "~ factor(state) + factor(year)"
    return tr.step(tr.update(m, ". ~ . + I(w > 1)"), {"lower": lower, "upper": "~ . + I(x^2)"})


GENERAL_VERBS = {
    "anova": lambda m: drop_dummy_rows(tr.anova(m)),
    "type 2": lambda m: drop_dummy_rows(tr.anova(m, type=2)),
    "type 3": lambda m: drop_dummy_rows(tr.anova(m, type=3)),
    "type 3, robust": lambda m: drop_dummy_rows(tr.anova(m, type=3, vcov="HC1")),
    "by variable": lambda m: drop_dummy_rows(tr.anova(m, by="variable")),
    "fewer terms": lambda m: tr.anova(tr.update(m, ". ~ . - z"), m, vcov="HC1"),
    "fewer factors": lambda m: tr.anova(drop_year(m), m),
    "other factors": lambda m: tr.anova(absorb_other_factor(m), m),
    "drop1": lambda m: drop_dummy_rows(tr.drop1(m, test="Chisq")),
    "add1": lambda m: tr.add1(m, "~ . + z:g + I(x^2)", test="Chisq"),
    "step": lambda m: tr.predict(run_stepwise(m), NEW),
    "vif": lambda m: drop_dummy_rows(tr.vif(m)),
    "terms": lambda m: tr.predict(m, NEW, type="terms")[["x", "z"]],
    "mean": lambda m: tr.predict(m, NEW, scale="original", target="mean"),
    "compare": lambda m: tr.compare(m, tr.update(m, ". ~ . - z")),
    "slopes": lambda m: tr.slopes(m, "x"),
    "slopes on the original scale": lambda m: tr.slopes(m, "x", scale="original", by="g", vcov="HC1"),
    "means": lambda m: tr.emmeans(m, "g", weights="proportional", vcov="HC1"),
    "pairs": lambda m: tr.pairs(tr.emmeans(m, "g")),
    "averages": lambda m: tr.avg_predictions(m, "g", by="region"),
    "comparisons": lambda m: tr.avg_comparisons(m, {"x": 1, "z": 2}, vcov="HC3", cluster="other"),
}
LINEAR_VERBS = {
    "bp_test": tr.bp_test,
    "reset_test": lambda m: tr.reset_test(m, 3),
    "boxcox": lambda m: tr.boxcox(tr.update(m, "p ~ .")).conf_int,
    "box_tidwell": lambda m: tr.box_tidwell(tr.update(m, "p ~ . + I(x + 4) - x - x:g"), ["I(x + 4)"]),
    "smearing": lambda m: tr.predict(m, NEW, scale="original", target="smearing"),
}
CASES = [
    (verb, name) for name in MODELS for verb in (GENERAL_VERBS if name == "poisson" else GENERAL_VERBS | LINEAR_VERBS)
]
REJECTED_CASES = [
    (verb, "power") for verb in ("fewer terms", "fewer factors", "other factors")
]  # anova rejects models with different estimated powers


def to_numbers(result):
    result = result.to_frame() if hasattr(result, "to_frame") else result
    return np.asarray(result.select_dtypes("number") if isinstance(result, pd.DataFrame) else result, float)


@pytest.mark.parametrize(("verb", "name"), [case for case in CASES if case not in REJECTED_CASES])
def test_absorbed_factors_match_dummies(model_pairs, verb, name):
    actual, expected = (to_numbers((GENERAL_VERBS | LINEAR_VERBS)[verb](m)) for m in model_pairs[name])
    # The mean after a power other than the log leaves out a second-order share of the levels' errors.
    is_approximate = name == "power" and verb in ("averages", "comparisons")
    assert_close(actual, expected, rtol=1e-3 if is_approximate else 1e-5, atol=1e-8)


@pytest.mark.parametrize(
    "verb",
    [
        tr.bg_test,
        lambda m: tr.slopes(tr.update(m, ". ~ . + x:year"), "year"),
        lambda m: tr.interpret(tr.update(m, ". ~ . + x:year"), "year"),
        lambda m: tr.turning_points(tr.update(m, ". ~ . + x:I(year^2)"), "year"),
        lambda m: tr.segmented(m, "z"),
        lambda m: tr.predict(m, NEW, se_fit=True),
        lambda m: tr.anova(drop_year(m), m, vcov="HC1"),
        lambda m: tr.add1(m, "~ . + w | . + other"),
    ],
)
def test_unsupported_verb_names_absorbed_factors(model_pairs, verb):
    with pytest.raises(tr.TransregError, match="absorbed"):
        verb(model_pairs["linear"][0])


@pytest.mark.parametrize(
    "formula", ["log(p) ~ x + I(x^2) | state + year", "boxcox(p) ~ x | name", "sqrt(p) ~ x | g:year"]
)
def test_saved_model_matches_without_its_rows(formula, tmp_path):
    data = DATA.assign(name="firm " + DATA.firm.astype(str))
    m, new = tr.lm(formula, data, subset="firm != 7", cluster="other"), data.iloc[[3, 9]]
    tr.interpret(m)  # stores summaries that include the level outside the subset
    tr.save(m, tmp_path / "m.json")
    for verb in (tr.summary, tr.interpret, lambda m: tr.predict(m, new, scale="original", target="mean")):
        assert_close(to_numbers(verb(tr.load(tmp_path / "m.json"))), to_numbers(verb(m)), rtol=1e-6)


def test_type_2_test_of_wide_factor_matches_refit():
    data = DATA.assign(many=np.arange(len(DATA)) % 110)
    m = tr.lm("y ~ x + factor(many) + I(x^2)", data)
    expected = tr.anova(tr.update(m, ". ~ . - factor(many)"), m).to_frame()["F"].iloc[1]
    assert tr.anova(m, type=2).to_frame().loc["factor(many)", "F value"] == pytest.approx(expected)


@pytest.mark.parametrize("formula", ["y ~ x | g", "y ~ x + factor(g)"])
def test_irls_escapes_saddle_point_with_cauchit_link(formula):
    rng = np.random.default_rng(1)
    x, g = np.r_[rng.normal(size=60), 0, 2], np.r_[np.zeros(60, int), 1, 1]
    y = np.r_[2 * x[:60] + rng.standard_cauchy(60) > 0, 1, 0].astype(float)

    def compute_deviance(b):
        return -2 * stats.cauchy.logcdf((2 * y - 1) * (b[0] * x + b[1 + g])).sum()

    optimum = optimize.minimize(compute_deviance, [1.0, 0, 3])
    m = tr.glm(formula, {"y": y, "x": x, "g": g}, "binomial", link="cauchit")
    assert tr.deviance(m) == pytest.approx(optimum.fun, rel=1e-8)


@pytest.mark.filterwarnings("ignore:no coefficient can be estimated")
@pytest.mark.parametrize("constant", ["schooling", "sex", "schooling + sex"])
def test_aliased_term_does_not_change_other_effect_plots(constant):
    rng, person = np.random.default_rng(0), np.repeat(np.arange(12), 4)
    data = {"person": person, "schooling": person**2 % 7, "sex": np.where(person % 3, "f", "m")}
    data |= {"x": rng.normal(size=48), "y": rng.normal(size=48)}
    baseline, with_aliased = (
        tr.plot_effects(tr.lm(f"y ~ {terms} | person", data)) for terms in ("x", f"{constant} + x")
    )
    assert not with_aliased.axes[0].lines
    expected, actual = baseline.axes[0], next(axes for axes in with_aliased.axes if axes.get_xlabel() == "x")
    assert actual.lines[0].get_ydata() == pytest.approx(expected.lines[0].get_ydata())
    assert actual.get_ylim() == pytest.approx(expected.get_ylim())


def test_mean_of_logit_response_balances_each_column():
    # The calibration's score equations hold only if its absorbed fit has no bias correction.
    generator = np.random.default_rng(0)
    x, noise = generator.normal(size=(2, 300))
    data = pd.DataFrame({"y": 1 / (1 + np.exp(-x - noise)), "x": x, "unit": np.arange(300) // 3})
    mean = tr.predict(tr.lm("qlogis(y) ~ x | unit", data), data, scale="original", target="mean")
    assert (data["y"] - mean) @ x == pytest.approx(0, abs=1e-6)
