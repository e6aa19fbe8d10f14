"""A model that has been saved, or pickled, is the same model."""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import transreg as tr
from transreg.transforms.registry import FUNCTIONS, inspect_function

pytestmark = pytest.mark.filterwarnings("ignore:no coefficient can be estimated")

CARS, MPG = tr.datasets.load("cars"), tr.datasets.load("mpg")


def collect_results(model, new):
    """Return the results that need no fitted rows, as exact bytes and text."""
    frames = [
        tr.predict(model, new, interval="prediction", se_fit=True),
        tr.predict(model, new, interval="confidence", scale="original"),
        tr.predict(model, new, interval="confidence", scale="original", target="mean"),
        tr.predict(model, new, type="terms"),
        tr.vcov(model),
        tr.glance(model),
        tr.anova(model).to_frame(),
        tr.anova(model, type=2).to_frame(),
    ]
    return [frame.to_numpy(float).tobytes() for frame in frames], str(model), str(tr.summary(model))


@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_round_trip_is_bit_exact(name, saved, round_trip, path):
    model, data = saved.fit_case(name), saved.build_data()
    loaded = round_trip(model, env={"soften": saved.soften})
    expected = collect_results(model, data)
    assert collect_results(loaded, data) == expected
    assert collect_results(pickle.loads(pickle.dumps(model)), data) == expected
    assert collect_results(pickle.loads(pickle.dumps(loaded)), data) == expected
    first = path.read_bytes()
    tr.save(loaded, path)
    assert path.read_bytes() == first


@pytest.mark.parametrize(
    "formula",
    ["log(hwy) ~ log(displ) + drv", "sqrt(hwy) ~ ns(displ, 3) * I(drv == '4') + cut(cty, 2)", "boxcox(hwy) ~ cyl"],
)
def test_interpretation_round_trips(formula, round_trip):
    model = tr.lm(formula, MPG)
    loaded = round_trip(model)
    assert str(tr.interpret(loaded)) == str(tr.interpret(model))
    pd.testing.assert_frame_equal(tr.interpret(loaded).to_frame(), tr.interpret(model).to_frame(), check_exact=True)


def test_new_process_predicts_identically(path):
    model = tr.lm("log(hwy) ~ poly(displ, 3) + ns(cty, 4) + I(year - mean(year)) + class", MPG)
    tr.save(model, path)
    call = "tr.predict(m, tr.datasets.load('mpg'), interval='confidence', scale='original', target='mean')"
    code = f"import sys, transreg as tr; m = tr.load(sys.argv[1]); print({call}.to_numpy().tobytes().hex())"
    process = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    expected = tr.predict(model, MPG, interval="confidence", scale="original", target="mean")
    assert process.stdout.strip() == expected.to_numpy().tobytes().hex()


def test_updated_and_selected_models_round_trip(round_trip):
    air = tr.datasets.load("airquality")
    full = tr.lm("Ozone ~ . - Month", air, na_action="exclude")
    for model in (full, tr.update(full, ". ~ . - Wind"), tr.step(full, k=20)):
        assert str(tr.summary(round_trip(model))) == str(tr.summary(model))
        pd.testing.assert_series_equal(tr.residuals(round_trip(model, data=air)), tr.residuals(model), check_exact=True)


def test_many_levels_make_a_small_file(round_trip, path):
    random = np.random.default_rng(0)
    data = {"y": random.normal(size=1600), "x": random.uniform(size=1600), "g": [f"g{k % 800}" for k in range(1600)]}
    model = tr.lm("y ~ x + g", data, weights="x")
    assert_array_equal(round_trip(model).r_factor.r, model.r_factor.r)
    assert path.stat().st_size < 200_000


def test_the_file_holds_no_rows(round_trip, path):
    random, size = np.random.default_rng(1), 5000
    ids = [f"secret{k}" for k in range(size)]
    data = pd.DataFrame(random.uniform(1, 2, (size, 4)), ids, ["y", "x", "w", "unused"]).assign(id=ids, code=ids)
    env = {"w2": data["w"].to_numpy(), "chosen": ids[:4000], "spare": ["secret"]}
    order_statistic_count = 3 * 2 + 4 + 1  # the extremes of y, x and w, four percentiles of x, and its centre
    for formula, options in (
        ("log(y) ~ x + I(id == 'none' | x > 1.5)", {"weights": data["w"]}),
        ("y ~ I(x - mean(w2)) + nchar(id)", {"weights": "w2", "subset": "code %in% chosen"}),
        ("y ~ x", {"subset": "1:4"}),
    ):
        tr.save(tr.lm(formula, data, env=env, **options), path)
        assert "secret" not in path.read_text()
        assert path.stat().st_size < 40_000
        numbers = set()
        json.loads(path.read_text(), parse_float=lambda text, numbers=numbers: numbers.add(float(text)))
        assert len(numbers & set(data[["y", "x", "w"]].to_numpy().ravel())) <= order_statistic_count


def test_row_names_are_redacted_and_restored_with_data(round_trip):
    data = tr.datasets.load("mtcars").head(4)
    model = tr.lm("mpg ~ wt", data)
    assert "Mazda" not in str(tr.summary(round_trip(model)))
    assert str(tr.summary(round_trip(model, data=data))) == str(tr.summary(model))


def test_row_verbs_require_data(round_trip):
    loaded = round_trip(tr.lm("dist ~ speed", CARS))
    for verb in (tr.residuals, tr.fitted, tr.predict, tr.hatvalues, tr.boxcox, lambda m: tr.update(m, ". ~ 1")):
        with pytest.raises(tr.TransregError, match="data="):
            verb(loaded)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.iloc[1:],
        lambda d: d.assign(hwy=d["hwy"] + (d.index == 2)),
        lambda d: d.assign(displ=np.nextafter(d["displ"], 9)),
        lambda d: d.assign(displ=d["displ"].to_numpy()[::-1]),
        lambda d: d.assign(drv=d["drv"].replace({"f": "r", "r": "f"})),
        lambda d: d.assign(drv=d["drv"].replace({"f": "front"})),
        lambda d: d.assign(cty=d["cty"] * 2),
        lambda d: d.assign(year=d["year"].to_numpy()[::-1]),
        lambda d: d.drop(columns="drv"),
    ],
)
def test_load_rejects_different_rows(change, round_trip):
    with pytest.raises(tr.DataError, match="not the data"):
        round_trip(tr.lm("hwy ~ cut(displ, 3) + drv", MPG, weights="cty", subset="year > 2000"), data=change(MPG))


def test_the_same_rows_in_another_order_or_storage_are_accepted(round_trip, tmp_path):
    breaks = tr.datasets.load("warpbreaks")
    model = tr.lm("breaks ~ wool + tension", breaks, subset="tension != 'M'")
    (tmp_path / "breaks.csv").write_text(breaks.to_csv(index=False, lineterminator="\n") + ",,\n")
    for data in (breaks.iloc[::-1], tmp_path / "breaks.csv"):
        assert_array_equal(tr.residuals(round_trip(model, data=data)).sort_index(), tr.residuals(model))


@pytest.mark.parametrize("role", ["weights", "subset", "offset"])
def test_an_array_argument_is_passed_again(role, round_trip):
    array = np.arange(5, 45) if role == "subset" else np.linspace(1, 2, 50)
    model = tr.lm("dist ~ speed", CARS, **{role: array})
    assert str(tr.summary(round_trip(model))) == str(tr.summary(model))
    assert_array_equal(tr.residuals(round_trip(model, data=CARS, **{role: array})), tr.residuals(model))
    with pytest.raises(tr.DataError, match=f"{role}=..."):
        round_trip(model, data=CARS)
    with pytest.raises(tr.DataError, match="not the data"):
        round_trip(model, data=CARS, **{role: array + 1})


def test_only_small_constants_of_env_are_saved(round_trip):
    env = {"d": 2, "f": np.sqrt, "w": np.linspace(1, 2, 50)}
    model = tr.lm("dist ~ poly(f(speed), d)", CARS, weights="w", env=env)
    with pytest.raises(tr.TransregError, match=r'env=\{"f"'):
        round_trip(model)
    with pytest.raises(tr.TransregError, match="env lacks"):
        round_trip(model, data=CARS, env={"f": np.sqrt})
    with pytest.raises(tr.TransregError, match="fit's own env"):
        round_trip(model, data=CARS, env={**env, "f": np.log})
    loaded = round_trip(model, data=CARS, env={"f": np.sqrt, "w": env["w"]})
    assert_array_equal(tr.coef(tr.update(loaded, ". ~ .")), tr.coef(model))


def test_loading_calls_no_function(round_trip):
    model = tr.lm("f(dist) ~ f(speed)", CARS, env={"f": np.sqrt})
    assert round_trip(model, env={"f": lambda x: pytest.fail("it was called")}).formula == model.formula


@dataclass(frozen=True, eq=False)
class StateHolder(tr.Transform):
    state: object

    def apply(self, x):
        return x


def test_state_of_registered_transform_round_trips(round_trip, path, monkeypatch):
    def fit_model(state):
        monkeypatch.setitem(FUNCTIONS, "hold", inspect_function(lambda x: StateHolder(state)))
        return tr.lm("dist ~ hold(speed)", CARS)

    state = (None, True, 3, 3.0, -np.inf, "a", [()], {1: {"number": 2}}, np.eye(2), np.arange(2), np.array(["ab"]))
    assert repr(round_trip(fit_model(state)).design.variables[0].expr.transform.state) == repr(state)
    with pytest.raises(tr.TransregError, match="StateHolder cannot be saved: it holds a function"):
        tr.save(fit_model(lambda: 0), path)


def test_an_unknown_transform_is_named(saved, path, write_document):
    tr.save(saved.fit_case("supplied"), path)
    write_document(json.loads(path.read_text().replace('"name": "cap"', '"name": "os.system"'))["model"])
    with pytest.raises(tr.TransregError, match=r"os\.system, which is your own transform"):
        tr.load(path, env={"soften": saved.soften})


def test_a_pickle_leaves_out_unused_columns_and_caches(tmp_path):
    data = MPG.assign(note=[f"secret{k}" for k in range(len(MPG))])
    data.to_csv(tmp_path / "mpg.csv", index=False)
    for source in (data, data.to_dict("list"), tmp_path / "mpg.csv"):
        model = tr.lm("log(hwy) ~ ns(displ, 3) + drv", source)
        for verb in (
            tr.interpret,
            tr.cooks_distance,
            tr.boxcox,
            tr.diagnose,
            tr.compare,
            lambda m: collect_results(m, MPG),
        ):
            verb(model)
        pickled = pickle.dumps(model)
        assert b"secret" not in pickled
        assert_array_equal(tr.residuals(pickle.loads(pickled)), tr.residuals(model))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(tr.TransregError, match="No space"):
        tr.save(tr.lm("dist ~ speed", CARS), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_saving_keeps_a_link_and_the_mode(path):
    path.touch(0o600)
    (link := path.with_name("link.json")).symlink_to(path)
    tr.save(tr.lm("dist ~ speed", CARS), link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, tr.nobs(tr.load(path))) == (True, 0o600, 50)


def test_invalid_path_is_rejected(tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "model.json", "", None, 3):
        with pytest.raises(tr.TransregError, match=r"cannot write|must name a file"):
            tr.save(tr.lm("dist ~ speed", CARS), path)
        with pytest.raises(tr.TransregError, match=r"cannot read|must name a file"):
            tr.load(path)


def test_model_saves_after_its_small_csv_is_deleted(round_trip, tmp_path):
    CARS.to_csv(csv_path := tmp_path / "cars.csv", index=False)
    model = tr.lm("log(dist) ~ speed", csv_path)
    csv_path.unlink()
    assert_array_equal(tr.residuals(round_trip(model, data=CARS)), tr.residuals(tr.lm("log(dist) ~ speed", CARS)))


@pytest.mark.parametrize("right", ["displ | C(drv)", "displ | C(factor(cyl), contr.sum)", "displ + I(C(drv) == 'f')"])
def test_factor_with_unused_contrast_loads(right, tmp_path):
    mpg = tr.datasets.load("mpg")
    tr.save(model := tr.lm(f"hwy ~ {right}", mpg), path := tmp_path / "model.json")
    assert tr.predict(tr.load(path), mpg).equals(tr.predict(model, mpg))
