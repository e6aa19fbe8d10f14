"""Designs, exact labels, time zones, and each kind of model and of errors survive save and load."""

import numpy as np
import pandas as pd
import pytest

import transreg as tr

MPG = tr.datasets.load("mpg")


@pytest.mark.parametrize(
    "formula", ["~ ns(displ, 3) * drv + grepl('^a', trans)", "log(hwy) ~ 0 + f(cty) + C(class, sum)", "hwy ~ . - model"]
)
def test_design_round_trips(formula, round_trip):
    learned = tr.design(formula, MPG, env={"f": np.sqrt})
    loaded = round_trip(learned, env={"f": np.sqrt})
    assert (loaded.names, repr(loaded)) == (learned.names, repr(learned))
    assert loaded.matrix(MPG.tail(9)).equals(learned.matrix(MPG.tail(9)))
    with pytest.raises(tr.TransregError, match=r"\.matrix\(data\)"):
        round_trip(learned, data=MPG, env={"f": np.sqrt})


def test_sparse_design_with_many_levels_round_trips(round_trip):
    data = {"g": [f"g{k}" for k in range(120_000)], "x": np.arange(120_000.0)}
    learned, new = tr.design("~ g + x", data), {"g": ["g7", "g119999"], "x": [2, 3]}
    loaded = round_trip(learned)
    assert loaded.slices == learned.slices
    assert (loaded.matrix(new, output="sparse") != learned.matrix(new, output="sparse")).nnz == 0


@pytest.mark.parametrize(
    "term", ["factor(id)", "I(id == 123456789012345679)", "I(id %in% c(123456789012345678, 1))", "I(id > k)"]
)
def test_long_integers_stay_exact(term, round_trip):
    data = pd.DataFrame(
        {"id": 123456789012345678 + np.arange(30) % 3, "y": (np.arange(30) % 3) ** 2 + np.arange(30) / 100}
    )
    model = tr.lm(f"y ~ {term}", data, env={"k": 123456789012345679})
    loaded = round_trip(model)
    assert loaded.predict(data).nunique() == len(tr.coef(model)) > 1
    assert loaded.predict(data).equals(model.predict(data))
    assert str(tr.interpret(loaded)) == str(tr.interpret(model))
    assert tr.coef(tr.update(round_trip(model, data=data), ". ~ .")).equals(tr.coef(model))
    with pytest.raises(tr.DataError, match="not the data"):
        round_trip(model, data=data.assign(id=data.id.to_numpy()[::-1]))


def test_time_zone_round_trips(round_trip):
    times = pd.date_range("2024-03-01 00:30", periods=70, freq="D", tz="Europe/Berlin")
    data = pd.DataFrame({"t": times, "y": times.day_of_week + np.arange(70) / 100})
    model = tr.lm("y ~ weekdays(t) + I(t > '2024-04-11') + cut(t, 'month')", data)
    utc_data = data.assign(t=times.tz_convert("UTC"))
    assert round_trip(model).predict(utc_data).equals(model.predict(data))


@pytest.mark.parametrize(
    "errors",
    [
        {"vcov": "HC3"},
        {"cluster": "manufacturer"},
        {"cluster": ["manufacturer", "model"], "vcov": "HC1"},
        {"cluster": MPG["model"].to_numpy()},
        {"vcov": tr.newey_west(lag=3)},
    ],
    ids=["HC3", "cluster", "two ways", "array", "newey_west"],
)
def test_default_covariance_round_trips(errors, round_trip):
    model = tr.lm("boxcox(hwy) ~ ns(displ, 2) + drv", MPG, subset="cty > 10", **errors)

    def collect_results(candidate):
        bounds = [candidate.predict(MPG, interval="confidence", scale="original", target=t) for t in ("median", "mean")]
        return (
            str(tr.summary(candidate)),
            str(tr.anova(candidate)),
            str(tr.interpret(candidate)),
            np.array(bounds).tobytes(),
        )

    assert collect_results(round_trip(model)) == collect_results(model)
    assert tr.vcov(round_trip(model), type="iid").equals(tr.vcov(model, type="iid"))
    if not isinstance(errors.get("cluster"), np.ndarray):
        assert collect_results(round_trip(model, data=MPG)) == collect_results(model)
        assert tr.vcov(tr.update(round_trip(model, data=MPG), ". ~ . - drv")).equals(
            tr.vcov(tr.update(model, ". ~ . - drv"))
        )


def test_stepwise_path_round_trips(round_trip):
    model = tr.step(tr.lm("hwy ~ displ + cty + cyl + year", MPG))
    assert str(round_trip(model).path) == str(model.path)


COUNTS = MPG.assign(
    auto=np.where(MPG["trans"].str.startswith("a"), "yes", "no"),
    kind=lambda d: pd.Categorical(d["auto"], ["yes", "no"]),
    share=MPG["cty"] / MPG["hwy"],
    spread=(MPG["hwy"] - 12) * (1 + np.arange(len(MPG)) % 4),
)
GENERALISED = {
    "text": ("auto ~ ns(displ, 2) + drv", "binomial", {}),
    "categories": ("kind ~ displ", "binomial", {"link": "probit", "subset": "cty > 12"}),
    "cbind": ("cbind(cty, hwy - cty) ~ displ + drv", "quasibinomial", {"weights": "cyl"}),
    "proportion": ("share ~ displ", "binomial", {"weights": "hwy", "link": "cloglog"}),
    "rate": ("cty ~ displ + drv + offset(log(hwy))", "poisson", {"cluster": "manufacturer"}),
    "gamma": ("hwy ~ log(displ) * drv", "Gamma", {"vcov": "HC1"}),
    "negbin": ("spread ~ displ + drv", "negbin", {}),
    "separated": ("auto ~ displ + class", "binomial", {}),
}


@pytest.mark.filterwarnings("ignore:separation")
@pytest.mark.parametrize("case", GENERALISED)
def test_glm_round_trips(case, round_trip, path):
    formula, family, options = GENERALISED[case]
    model = tr.glm(formula, COUNTS, family, **options)

    def collect_results(candidate):
        bounds = candidate.predict(COUNTS, interval="confidence", type="response").to_numpy().tobytes()
        return (
            str(candidate),
            str(tr.summary(candidate)),
            str(tr.glance(candidate)),
            bounds,
            candidate.theta,
            candidate.success_level,
        )

    loaded, first = round_trip(model), path.read_text()
    assert '"kind": "glm"' in first
    assert collect_results(loaded) == collect_results(model)
    tr.save(loaded, path)
    assert path.read_text() == first
    attached = tr.load(path, COUNTS)
    assert str(tr.interpret(attached if "binomial" in family else loaded)) == str(tr.interpret(model))
    assert tr.residuals(attached).equals(tr.residuals(model))
    assert tr.confint(attached).equals(tr.confint(model))
    assert tr.coef(tr.update(attached, ". ~ . + cyl")).equals(tr.coef(tr.update(model, ". ~ . + cyl")))
    with pytest.raises(tr.DataError, match="not the data"):
        tr.load(path, COUNTS.assign(displ=COUNTS["displ"] + 1))


@pytest.mark.parametrize("left", ["log(hwy)", "sqrt(hwy)", "qlogis(share)", "asinh(hwy - 20)", "1/hwy"])
@pytest.mark.parametrize("weights", [None, "cyl"])
def test_mean_of_transformed_response_round_trips(left, weights, round_trip):
    model = tr.lm(f"{left} ~ displ + drv", COUNTS, weights=weights)
    loaded, options = round_trip(model), {"interval": "confidence", "scale": "original", "target": "mean"}
    for new in (COUNTS, COUNTS[["displ", "drv"]]):
        assert loaded.predict(new, **options).equals(model.predict(new, **options))


RANDOM = np.random.default_rng(3)
PANEL = pd.DataFrame({"id": np.repeat(np.arange(40), 8), "year": np.tile(np.arange(2001, 2009), 40)}).assign(
    long=lambda d: 123456789012345678 + d["id"],
    firm=lambda d: np.where(d["id"] == 7, "secret", "firm " + d["id"].astype(str)),
    region=lambda d: pd.Categorical(np.where(d["id"] == 7, "secret", d["id"] % 3), ["2", "0", "secret", "1"]),
    x=RANDOM.normal(size=320),
    y=lambda d: np.exp(d["x"] / 3 + d["id"] / 40 + RANDOM.normal(size=320) / 3),
    count=lambda d: RANDOM.poisson(d["y"]) * (d["id"] > 2),
    rare=lambda d: (d["count"] == 0) & (d["year"] == 2003),
    w=RANDOM.uniform(1, 2, 320),
)
ABSORBED = {
    "single": ("y ~ x + I(x^2) | firm", None, {}),
    "long": ("y ~ x | long + year", None, {"cluster": "long"}),
    "crossed": ("y ~ x + x:region | firm + region:year", None, {"vcov": "HC1", "weights": "w"}),
    "three": ("y ~ x | region:year:I(x > 0)", None, {}),
    "log": ("log(y) ~ x | firm + year", None, {}),
    "root": ("sqrt(y) ~ x | firm", None, {"cluster": "firm", "weights": "w"}),
    "poisson": ("count ~ x | firm + year", "poisson", {"cluster": "firm"}),
    "separated": ("count ~ x + rare | firm", "poisson", {}),
}


@pytest.mark.filterwarnings("ignore::transreg.TransregWarning")
@pytest.mark.parametrize("case", ABSORBED)
def test_absorbed_factors_round_trip(case, round_trip, path):
    formula, family, options = ABSORBED[case]
    options = options | {"subset": "id != 7"}
    model = tr.glm(formula, PANEL, family, **options) if family else tr.lm(formula, PANEL, **options)
    loaded, first = round_trip(model), path.read_text()
    assert "secret" not in first
    new = PANEL[PANEL["id"] != 7]
    for candidate in (loaded, tr.load(path, PANEL)):
        assert (str(candidate), str(tr.summary(candidate))) == (str(model), str(tr.summary(model)))
        assert str(tr.interpret(candidate)) == str(tr.interpret(model))
        for target in ("mean",) if family else ("median", "mean"):
            bounds = (m.predict(new, scale="original", target=target) for m in (candidate, model))
            pd.testing.assert_series_equal(*bounds, rtol=1e-7)
        if case != "separated":  # whose shares are infinite, and refused
            pd.testing.assert_frame_equal(candidate.predict(new, type="terms"), model.predict(new, type="terms"))
        for name, effects in tr.fixef(model).items():
            assert tr.fixef(candidate)[name].dropna().equals(effects.dropna())
    pd.testing.assert_series_equal(tr.residuals(candidate), tr.residuals(model))
    tr.save(loaded, path)
    assert path.read_text() == first
