"""`validate`, against explicit loops over `lm`, `glm` and `predict`."""

import json
import pickle
from functools import partial

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

import transreg as tr
from helpers import assert_close
from transreg.cli import main
from transreg.resampling import scores

CARS, MPG, MTCARS = map(tr.datasets.load, ("cars", "mpg", "mtcars"))
COLUMNS = ["rows", "rmse", "mae", "r_squared", "coverage", "width"]


def score_splits(fit, splits, response):
    """Return the expected `COLUMNS` for pairs of training and test rows."""
    options = {"scale": "original", "target": "mean", "interval": "prediction", "level": 0.9}
    bands = pd.concat(tr.predict(fit(train), test, **options).assign(y=test[response]) for train, test in splits)
    errors, y = bands["y"] - bands["fit"], bands["y"]
    point_scores = np.sqrt((errors**2).mean()), errors.abs().mean(), 1 - (errors**2).mean() / y.var(ddof=0)
    return [[len(y), *point_scores, y.between(bands["lwr"], bands["upr"]).mean(), (bands["upr"] - bands["lwr"]).mean()]]


@pytest.mark.parametrize(
    "fit",
    [
        lambda data: tr.lm("hwy ~ ns(displ, 3) + drv", data, cluster="g"),
        lambda data: tr.lm("boxcox(hwy) ~ displ", data, weights="cyl"),
        lambda data: tr.glm("hwy ~ displ", data, "Gamma", "log"),
        lambda data: tr.lm("hwy ~ 1 | displ ~ cyl", data),
        lambda data: tr.lmer("hwy ~ displ + (1 | manufacturer)", data),
        lambda data: tr.gam("hwy ~ s(displ)", data),
        lambda data: tr.segmented(tr.lm("hwy ~ displ", data), "displ"),
        lambda data: tr.step(tr.lm("hwy ~ displ", data), "~ . + year + cyl + I(displ^2) + I(g > 0)", k=4),
        lambda data: tr.suggest(tr.lm("hwy ~ displ", data), keep="hwy").best,
    ],
)
@pytest.mark.filterwarnings("ignore::transreg.TransregWarning")
def test_each_fold_repeats_the_whole_fit(fit):
    data = MPG.assign(g=np.arange(len(MPG)) % 3)
    expected = score_splits(fit, [(data[data["g"] != g], data[data["g"] == g]) for g in range(3)], "hwy")
    assert_close(tr.validate(fit(data), groups="g").to_frame()[COLUMNS], expected, 1e-6)


def test_leave_one_out_matches_the_hat_values():
    model = tr.lm("dist ~ speed", CARS.assign(speed=CARS["speed"].mask(CARS.index == 20)), subset="5:40")
    expected = np.sqrt(((tr.residuals(model) / (1 - tr.hatvalues(model))) ** 2).mean())
    assert_close(tr.validate(model, folds=tr.nobs(model)).to_frame()[["rows", "rmse"]], [[35, expected]])


def test_time_series_is_validated_forward():
    data = CARS.assign(t=np.arange(50) // 2).sample(frac=1, random_state=0)
    fit = partial(tr.lm, "dist ~ speed", vcov=tr.newey_west("t", 1))
    splits = [(data[data["t"] < start], data[data["t"].between(start, start + 4)]) for start in (5, 10, 15, 20)]
    with tr.errors.capture_warnings():
        expected = score_splits(fit, splits, "dist")
    assert_close(tr.validate(fit(data), folds=4).to_frame()[COLUMNS], expected, 1e-6)


@pytest.mark.parametrize("term", ["+ g", "+ category", "+ factor(number)", "+ interaction(g, speed > 0)", "| g"])
def test_unseen_level_is_counted_and_no_model_scores_it(term):
    labels = pd.Series(["rare", *"ab" * 24, "a"])
    data = CARS.assign(g=labels, category=labels.astype("category"), number=labels.factorize()[0])
    with pytest.warns(tr.TransregWarning, match=r"1 row \(0\)"):
        result = tr.validate(tr.lm("dist ~ speed", data), tr.lm(f"dist ~ speed {term}", data), folds=3)
    assert result.unscored_rows == 1 and result.to_frame()["rows"].tolist() == [49, 49]
    with pytest.warns(tr.TransregWarning, match=r"1 row \(0\)"):
        assert tr.validate(tr.lm(f"dist ~ speed {term}", data[1:]), newdata=data).unscored_rows == 1


def test_binary_scores_match_their_definitions():
    model = tr.glm("am ~ wt", MTCARS, "binomial")
    p, y = tr.fitted(model).to_numpy(), MTCARS["am"].to_numpy() == 1
    auc = (rankdata(p)[y].mean() - (y.sum() + 1) / 2) / (~y).sum()
    result = tr.validate(model, newdata=MTCARS)
    expected = [[tr.deviance(model) / 64, ((p - y) ** 2).mean(), auc]]
    assert_close(result.to_frame()[["log_loss", "brier", "auc"]], expected)
    assert tr.plot(result).axes[0].get_xlabel() == "Predicted probability"


def test_auc_uses_bounded_memory(monkeypatch):
    monkeypatch.setattr(scores, "_MAX_BINS", 500)
    generator = np.random.default_rng(0)
    p = generator.uniform(0.4, 0.6, 20_000)
    y = generator.random(len(p)) < p
    halves = [
        scores.summarise_predictions(y[k::2] * 1.0, np.tile(p[k::2], (3, 1)), np.arange(10_000), np.ones(10_000))
        for k in range(2)
    ]
    histogram = scores.merge_score_sums(*halves).histogram
    assert len(histogram.keys) <= 500
    assert_close(histogram.compute_auc(), (rankdata(p)[y].mean() - (y.sum() + 1) / 2) / (~y).sum(), 1e-4)


def test_scores_are_in_the_units_of_the_first_response():
    result = tr.validate(tr.lm("dist ~ speed", CARS), tr.glm("I(-dist / 100) ~ speed", CARS)).to_frame()
    assert_close(result["rmse"].iloc[1], result["rmse"].iloc[0])


def test_array_arguments_follow_their_rows():
    arrays = tr.lm("dist ~ 1", CARS, weights=1 / CARS["speed"], offset=CARS["speed"] * 4)
    expressions = tr.lm("dist ~ 1", CARS, weights="1 / speed", offset="speed * 4")
    assert_close(tr.validate(arrays).to_frame()[COLUMNS], tr.validate(expressions).to_frame()[COLUMNS])


@pytest.mark.parametrize("groups", [None, "manufacturer"])
@pytest.mark.parametrize("max_loaded_values", [0, 10**6], ids=["streamed", "loaded"])
def test_storage_has_no_effect(groups, max_loaded_values, tmp_path, monkeypatch):
    monkeypatch.setattr("transreg.sources.derived.MAX_LOADED_VALUES", max_loaded_values)
    MPG.to_csv(path := tmp_path / "data.csv", index=False)
    with dask.config.set(scheduler="sync"):
        expected, *others = (
            tr.validate(tr.lm("hwy ~ ns(displ, 2)", data), tr.lm("hwy ~ cty", data), folds=2, groups=groups).to_frame()
            for data in (MPG, path, dd.from_pandas(MPG, 3))
        )
    for actual in others:
        assert_close(actual[COLUMNS], expected[COLUMNS])


def test_seed_changes_the_folds():
    model = tr.lm("dist ~ speed", CARS)
    first, repeated, other = (tr.validate(model, folds=3, seed=seed).to_frame() for seed in (1, 1, 2))
    assert first.equals(repeated) and not first.equals(other)


def test_search_that_cannot_be_repeated_is_reported():
    changed = tr.update(tr.step(tr.lm("mpg ~ wt + hp + drat", MTCARS)), ". ~ . + qsec")
    with pytest.warns(tr.TransregWarning, match="cannot be repeated"):
        assert "too optimistic" in " ".join(tr.validate(changed, folds=2).notes)


def test_pickle_omits_the_plotted_rows():
    result = tr.validate(tr.lm("dist ~ speed", CARS), folds=2)
    assert sorted(tr.plot(result).axes[0].lines[1].get_ydata()) == sorted(CARS["dist"])
    with pytest.raises(tr.TransregError, match="no rows to plot"):
        tr.plot(pickle.loads(pickle.dumps(result)))


def test_command_matches_the_function(capsys):
    main(["validate", "cars", "dist ~ speed", "--folds", "3", "--seed", "4", "--json"])
    expected = tr.validate(tr.lm("dist ~ speed", CARS), folds=3, seed=4).to_frame()
    assert_close(pd.DataFrame(json.loads(capsys.readouterr().out))[COLUMNS], expected[COLUMNS])


@pytest.mark.parametrize(
    ("others", "options", "message"),
    [
        ([CARS], {}, "newdata="),
        ([tr.lm("speed ~ dist", CARS)], {}, "different responses"),
        ([tr.lm("dist ~ speed", CARS[::-1])], {}, "same data"),
        ([], {"folds": 1}, "folds must be"),
        ([], {"newdata": CARS, "folds": 5}, "only one"),
        ([], {"newdata": CARS[["speed"]]}, "no column named dist"),
        ([], {"groups": "ifelse(speed > 4, speed, NA)"}, "is missing in 2 rows"),
    ],
)
def test_invalid_arguments_raise(others, options, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.validate(tr.lm("dist ~ speed", CARS), *others, **options)
