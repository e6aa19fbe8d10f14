"""Argument validation, key columns named like result columns, pickled results, and floating-point warnings."""

import pickle
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_close

RNG = np.random.default_rng(4)
DATA = pd.DataFrame({"x": RNG.uniform(1, 5, 200), "g": RNG.choice([*"abc"], 200), "h": RNG.choice([*"uv"], 200)})
DATA["y"] = np.exp(DATA.x / 3 + RNG.normal(size=200) / 4)
DATA["success"] = (RNG.random(200) < DATA.x / 6).astype(float)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "link", "scale": "original"}, 'type="link"'),
        ({"type": "response", "scale": "model"}, 'type="response"'),
        ({"type": "response", "target": "smearing"}, "smearing"),
        ({"target": "mean"}, 'needs scale="original"'),
        ({"vcov": "HC9"}, "HC9"),
        ({"cluster": "absent"}, "absent"),
        ({"weights": "absent"}, "absent"),
        ({"se_fit": "no"}, "se_fit"),
    ],
)
@pytest.mark.parametrize("newdata", [None, DATA[:3]], ids=["fitted", "new"])
def test_predict_rejects_invalid_or_contradictory_arguments(options, message, newdata):
    with pytest.raises(tr.TransregError, match=message):
        tr.predict(tr.glm("success ~ x", DATA, "binomial"), newdata, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: tr.fitted(model, target="mean"), 'needs scale="original"'),
        (lambda model: tr.fitted(model, scale=""), "scale"),
        (lambda model: tr.pairs(tr.emmeans(model, "g"), reverse="no"), "reverse"),
        (lambda model: tr.turning_points(model, "x", level=95), "level"),
        (lambda model: tr.model_matrix(model, DATA, newdata=DATA), "only one"),
    ],
)
def test_verbs_reject_invalid_arguments(call, message):
    with pytest.raises(tr.TransregError, match=message):
        call(tr.lm("log(y) ~ x + g", DATA))


def compute_grouped_frames(name):
    model = tr.lm(f"y ~ x + h + {name}", DATA.rename(columns={"g": name}))
    tables = (
        tr.emmeans(model, name),
        tr.pairs(tr.emmeans(model, "h", by=name)),
        tr.avg_predictions(model, by=name),
        tr.avg_comparisons(model, "x", by=name),
    )
    return [*(table.to_frame() for table in tables), tr.slopes(model, "x", by=name)]


@pytest.mark.parametrize("name", ["df", "estimate", "conf_low", "p_value", "contrast", "variable", "change"])
def test_key_named_like_result_column_gets_underscore(name):
    for actual, expected in zip(compute_grouped_frames(name), compute_grouped_frames("g"), strict=True):
        key_name = f"{name}_" if name in expected or name == "p_value" else name
        pd.testing.assert_frame_equal(actual, expected.rename(columns={"g": key_name}))


def test_renamed_key_does_not_collide_with_another_key():
    model = tr.lm("y ~ df + df_", DATA.rename(columns={"g": "df", "h": "df_"}))
    assert list(tr.emmeans(model, ["df", "df_"]).to_frame())[:2] == ["df__", "df_"]


def count_stored_values(stored):
    return sum(value.tobytes() in stored for value in DATA[["x", "y"]].to_numpy().ravel())


@pytest.mark.parametrize(
    "compute_result",
    [
        lambda model: tr.emmeans(model, "g", scale="original"),
        lambda model: tr.pairs(tr.emmeans(model, "g")),
        lambda model: tr.avg_predictions(model, "g"),
        lambda model: tr.avg_comparisons(model, "g"),
        lambda model: tr.delta_method(model, "x^2"),
        tr.interpret,
    ],
)
def test_pickled_result_holds_no_rows(compute_result):
    result = compute_result(tr.lm("log(y) ~ x + g", DATA, vcov="HC1"))
    stored = pickle.dumps(result)
    assert count_stored_values(stored) == 0
    assert b"transreg.estimators" not in stored
    assert str(pickle.loads(stored)) == str(result)


def test_unpickled_means_support_contrasts_and_plot():
    model = tr.lm("log(y) ~ x + g", DATA)
    means = pickle.loads(pickle.dumps(tr.emmeans(model, "g", scale="original")))
    assert_close(tr.contrast(means, "trt.vs.ctrl").to_frame().estimate, np.exp(tr.coef(model)[["gb", "gc"]]))
    pytest.importorskip("matplotlib")
    assert tr.plot(means, labels={"y": "Yield"}).axes[0].get_ylabel() == "Yield"


DEGENERATE_MODELS = {
    "saturated": lambda: tr.lm("log(y) ~ x", DATA[:2]),
    "perfect fit": lambda: tr.lm("sqrt(y) ~ x + g", DATA.assign(y=DATA.x**2)),
    "constant response": lambda: tr.lm("y ~ x + g", DATA.assign(y=0.0)),
    "pole": lambda: tr.lm("1/y ~ poly(x, 2) + g", DATA.assign(y=DATA.y**4)),
    "overflow": lambda: tr.lm("log(y) ~ x + g", DATA.assign(y=DATA.y**250)),
    "aliased": lambda: tr.lm("log(y) ~ x + z + g", DATA.assign(z=2 * DATA.x)),
    "first column of zeros": lambda: tr.lm("sqrt(y) ~ 0 + z + x + g", DATA.assign(z=0.0)),
    "complete separation": lambda: tr.glm("I(x > 3) ~ x + g", DATA, "binomial"),
    "zero group": lambda: tr.glm("y ~ x + g", DATA.assign(y=DATA.y.round() * (DATA.g != "b")), "poisson"),
}
EXTREME_ROWS = {"x": [-1e300, 0, 1e4, 1e300, np.nan], "z": 1.0, "g": "b"}
VERB_CALLS = {
    "predict": lambda model: tr.predict(model, EXTREME_ROWS, interval="confidence", se_fit=True),
    "terms": lambda model: tr.predict(model, EXTREME_ROWS, type="terms", interval="confidence"),
    **{
        target: lambda model, target=target: tr.predict(
            model, EXTREME_ROWS, scale="original", target=target, interval="confidence", se_fit=True
        )
        for target in ("median", "mean", "smearing")
    },
    "fitted mean": lambda model: tr.fitted(model, scale="original", target="mean"),
    "pairs": lambda model: tr.pairs(tr.emmeans(model, "x", at={"x": [1, 2, 1e4]}, scale="original")),
    "overflowing ratio": lambda model: tr.pairs(tr.emmeans(model, "x", at={"x": [1e4, 1]}, scale="original")),
    "extreme grid": lambda model: tr.pairs(tr.emmeans(model, "x", at={"x": [1, 1e300]})),
    "extreme change": lambda model: tr.interpret(model, {"x": (1, 1e300)}),
    "dunnett": lambda model: tr.contrast(tr.emmeans(model, "g", scale="original"), "trt.vs.ctrl"),
    "avg_predictions": lambda model: tr.pairs(tr.avg_predictions(model, {"x": [1, 2, 1e4]})),
    "avg_comparisons": lambda model: tr.avg_comparisons(model),
    "average slope": lambda model: tr.slopes(model, "x", elasticity=True),
    "slopes": lambda model: tr.slopes(model, "x", EXTREME_ROWS, elasticity=True),
    "turning_points": lambda model: tr.turning_points(model, "x"),
    "delta_method": lambda model: tr.delta_method(model, "exp(1e4 * x) / 0"),
    "interpret": lambda model: tr.interpret(model),
    "large change": lambda model: tr.interpret(model, {"x": 1e6}),
}


@pytest.mark.parametrize("model_name", DEGENERATE_MODELS)
def test_degenerate_inputs_emit_no_runtime_warning(model_name):
    offending_calls = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = DEGENERATE_MODELS[model_name]()
        for name, call in VERB_CALLS.items():
            caught.clear()
            with suppress(tr.TransregError):
                str(call(model))
            if locations := {f"{w.filename}:{w.lineno}" for w in caught if w.category is RuntimeWarning}:
                offending_calls[name] = locations
    assert offending_calls == {}
