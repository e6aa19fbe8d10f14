"""Two-stage least squares, against AER::ivreg and against the definitions."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_close

MPG = tr.datasets.load("mpg")
CASES = json.loads((Path(__file__).parents[1] / "fixtures/instruments.json").read_text("utf-8"))
ERRORS = [{}, {"vcov": "HC3"}, {"cluster": "g"}, {"vcov": "HC1", "cluster": "g"}, {"vcov": tr.newey_west(lag=3)}]


def simulate_data(strength=0.6, size=240, seed=0):
    rng = np.random.default_rng(seed)
    z, z2, w, confounder, noise = rng.normal(size=(5, size))
    g = rng.integers(0, 24, size)
    x = strength * (z + z2) + w + confounder
    y = 2 * x - w + g / 10 + confounder + noise * (1 + np.abs(z))
    return pd.DataFrame({"y": y, "x": x, "z": z, "z2": z2, "w": w, "g": g, "h": rng.integers(0, 4, size)})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["formula"])
def test_fit_matches_ivreg(case, set_block_rows):
    set_block_rows(50)
    model = tr.lm(case["formula"], MPG, weights=case["weights"])
    summary = tr.summary(model)
    assert list(tr.coef(model).index) == case["names"]
    assert_close(tr.coef(model), case["estimates"], rtol=1e-7)
    assert_close(tr.tidy(model)["std_error"], case["iid"], rtol=1e-7)
    assert_close(tr.tidy(model, vcov="HC1")["std_error"], case["HC1"], rtol=1e-4)  # R's sandwich is not centred
    assert_close(tr.tidy(model, vcov="HC1", cluster="model")["std_error"], case["clustered"], rtol=1e-4)
    assert_close(tr.residuals(model)[:5], case["residuals"], rtol=1e-7)
    assert_close([summary.r_squared, summary.f_statistic.value], [case["r_squared"], case["wald"]], rtol=1e-7)
    assert_close(summary.first_stage["statistic"], case["first_stage"], rtol=1e-7)


@pytest.mark.parametrize(
    "errors", [{}, {"vcov": "HC3"}, {"cluster": "h"}, {"cluster": "g"}, {"vcov": "HC3", "cluster": "g"}]
)
def test_absorbed_factors_match_dummies(errors):
    data = simulate_data()
    absorbed = tr.lm("y ~ w | g | x ~ z + z2", data, **errors)
    with tr.errors.capture_warnings():
        dummies = tr.lm("y ~ w + factor(g) | x ~ z + z2", data, **errors)
    assert_close(tr.confint(absorbed), tr.confint(dummies, ["x", "w"]), rtol=1e-7)
    assert_close(*(tr.confint(model, "x", method="anderson-rubin") for model in (absorbed, dummies)), rtol=1e-7)
    assert_close(tr.predict(absorbed, data), tr.predict(dummies, data), rtol=1e-7)


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("instruments", [["z"], ["z", "z2"]])
def test_anderson_rubin_limits_invert_the_reduced_form_test(errors, instruments):
    data, excluded, restrictions = simulate_data(), " + ".join(instruments), [f"{name} = 0" for name in instruments]
    model = tr.lm(f"y ~ w | x ~ {excluded}", data)
    for limit in tr.confint(model, "x", 0.9, method="anderson-rubin", **errors).iloc[0]:
        reduced_form = tr.lm(f"I(y - b * x) ~ w + {excluded}", data, env={"b": limit}, **errors)
        assert tr.linear_hypothesis(reduced_form, restrictions).p_value == pytest.approx(0.1, rel=1e-6)
    expected = tr.linear_hypothesis(tr.lm(f"x ~ w + {excluded}", data, **errors), restrictions)
    assert_close(
        tr.summary(model, **errors).first_stage, [[expected.statistic, len(instruments), expected.p_value]], 1e-7
    )


def test_first_stage_follows_updated_errors():
    data = simulate_data()
    model = tr.lm("y ~ w | x ~ z", data)
    ordinary = tr.summary(model).first_stage
    expected = tr.summary(tr.lm("y ~ w | x ~ z", data, vcov="HC3")).first_stage
    assert_close(tr.summary(tr.update(model, vcov="HC3")).first_stage, expected)
    assert_close(tr.summary(model).first_stage, ordinary)


def test_irrelevant_instrument_gives_unbounded_interval():
    model = tr.lm("y ~ w | x ~ z", simulate_data(strength=0, seed=1))
    assert tr.confint(model, "x", method="anderson-rubin").iloc[0].tolist() == [-np.inf, np.inf]


def test_invalid_instrument_gives_empty_set_and_warning():
    data = simulate_data(size=2000).assign(y=lambda frame: frame.y + 3 * frame.z2)
    with pytest.warns(tr.TransregWarning, match="rejects every coefficient"):
        limits = tr.confint(tr.lm("y ~ w | x ~ z + z2", data), "x", method="anderson-rubin")
    assert limits.isna().all(axis=None)


def test_missing_instrument_drops_row_and_prediction_needs_no_instrument():
    data = simulate_data()
    model = tr.lm("y ~ w | x ~ z", data.assign(z=data.z.where(data.index >= 10)))
    assert_close(tr.coef(model), tr.coef(tr.lm("y ~ w | x ~ z", data[10:])))
    assert_close(tr.predict(model, {"x": [1], "w": [2]}), [tr.coef(model) @ [1, 1, 2]])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . + h", "y ~ w + h | g | x ~ z"),
        (". ~ . - x", "y ~ w | g"),
        (". ~ . | x ~ z2", "y ~ w | g | x ~ z2"),
        (". ~ . - w | 0", "y ~ 1 | x ~ z"),
    ],
)
def test_update_retains_or_replaces_instruments(change, expected):
    data = simulate_data()
    updated = tr.update(tr.lm("y ~ w | g | x ~ z", data), change)
    assert updated.formula == expected
    assert_close(tr.coef(updated), tr.coef(tr.lm(expected, data)))


def test_dot_excludes_endogenous_terms_and_instruments():
    assert tr.lm("y ~ . | g | x ~ z", simulate_data()).formula == "y ~ z2 + w + h | g | x ~ z"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ 1 | x + w ~ z", r"2 endogenous columns \(x, w\) and 1 usable instrument \(z\)"),
        ("y ~ w | x ~ I(2 * w)", r"already determine I\(2 \* w\)"),
        ("y ~ w | x ~ w", "0 usable instruments"),
        ("y ~ w | g | x ~ sqrt(g)", r"already determine sqrt\(g\)"),
        ("y ~ I(x^2) | x ~ z", "computed from an endogenous variable"),
        ("y ~ w | x ~ x", "computed from an endogenous variable"),
        ("y ~ w | x ~ 1", "name one or more terms"),
        ("y ~ x ~ z", "second gives instruments"),
        ("yeojohnson(y) ~ w | x ~ z", "no likelihood"),
    ],
)
def test_unusable_instruments_are_named(formula, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.lm(formula, simulate_data())


def test_glm_refuses_instruments():
    with pytest.raises(tr.TransregError, match="only by lm"):
        tr.glm("y ~ w | x ~ z", simulate_data())


def test_loaded_model_keeps_weak_instrument_inference(tmp_path):
    data = simulate_data()
    model = tr.lm("y ~ w | x ~ z + factor(h)", data, cluster="g")
    tr.save(model, path := tmp_path / "model.json")
    assert str(tr.summary(tr.load(path))) == str(tr.summary(model))
    assert_close(*(tr.confint(fit, method="anderson-rubin") for fit in (tr.load(path), model)))
    assert_close(tr.vcov(tr.load(path, data), "HC3", cluster=False), tr.vcov(model, "HC3", cluster=False))
    with pytest.raises(tr.DataError, match="not the data"):
        tr.load(path, data.assign(z=data.z2))


def test_controls_that_span_every_row_leave_no_instrument():
    with pytest.raises(tr.DataError, match="0 usable instruments"):
        tr.lm("y ~ w + z2 | x ~ z", simulate_data()[:3])


@pytest.mark.parametrize(("strength", "expected_status"), [(0.6, "ok"), (0.02, "problem")])
def test_diagnose_checks_the_strength_of_instruments(strength, expected_status):
    model = tr.lm("y ~ w | x ~ z", simulate_data(strength))
    check = tr.diagnose(model).to_frame().set_index("check").loc["instruments for x"]
    assert check["status"] == expected_status
    assert check["statistic"] == pytest.approx(tr.summary(model).first_stage["statistic"].item())


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("absorbed", ["", "| h"])
def test_ratio_of_means_after_log_has_the_errors_of_the_coefficient(errors, absorbed):
    """With a constant spread, the log of the ratio of means is the coefficient."""
    data = simulate_data()
    model = tr.lm(f"log(y) ~ w {absorbed} | x ~ z", data.assign(y=np.exp(data["y"] / 10)), **errors)
    ratio = tr.avg_comparisons(model, {"x": 1}, effect="ratio").to_frame().iloc[0]
    coefficient = tr.tidy(model, conf_int=True).set_index("term").loc["x"]
    assert np.log(ratio["estimate"]) == pytest.approx(coefficient["estimate"])
    assert ratio["std_error"] / ratio["estimate"] == pytest.approx(coefficient["std_error"])
    if "cluster" in errors:  # independent rows get the degrees of freedom that the mean's heavy tail leaves
        assert np.log(ratio["conf_low"]) == pytest.approx(coefficient["conf_low"])
