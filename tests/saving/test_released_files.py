"""Files that earlier releases wrote still open, and give R's answers. Never write those files again to pass a test."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg.models.row_results import summarise_residuals

pytestmark = pytest.mark.filterwarnings("ignore:no coefficient can be estimated")

ROOT = Path(__file__).parents[2]
KINDS = json.loads((ROOT / "tests/fixtures/saved_kinds.json").read_text())


def test_loaded_model_matches_r(case_file, saved):
    model, rows = tr.load(case_file, env={"soften": saved.soften}), saved.RECORDED["shown"]
    new = {
        name: np.asarray(column)[rows] if name == "m" else [column[row] for row in rows]
        for name, column in saved.build_data().items()
    }
    if estimated := saved.RECORDED["estimated"].get(case_file.stem):
        actual = model.get_auxiliary_parameter("lambda") or model.breakpoints["estimate"].item()
        assert actual == pytest.approx(estimated["estimate"], abs=1e-5)
        assert_allclose(tr.predict(model, new), estimated["fit"], rtol=1e-5)
        if len(model.breakpoints):
            assert_allclose(model.breakpoints["std_error"], estimated["std_error"], rtol=1e-4)
        return
    case = saved.RECORDED["cases"][case_file.stem]
    assert_allclose(tr.coef(model), np.array(case["coefficients"], float), rtol=1e-7)
    assert (tr.sigma(model), tr.df_residual(model)) == pytest.approx((case["sigma"], case["df"]), rel=1e-9)
    assert_allclose(tr.anova(model).to_frame()["Sum Sq"], case["sums"], rtol=1e-7)
    assert_allclose(tr.predict(model, new, interval="prediction"), case["bounds"], rtol=1e-7)
    assert_allclose(tr.predict(model, new, scale="original"), case["median"], rtol=1e-7)
    assert_allclose(
        np.quantile(summarise_residuals(model).values, [0, 0.25, 0.5, 0.75, 1]), case["quartiles"], rtol=1e-7
    )
    if case["mean"]:  # Duan's estimate, which was the mean in version 1
        target = "mean" if case_file.parent.name == "v1" else "smearing"
        for loaded in (model, tr.load(case_file, saved.build_data(), {"soften": saved.soften})):
            assert_allclose(tr.predict(loaded, new, scale="original", target=target), case["mean"], rtol=1e-7)


@pytest.mark.filterwarnings("ignore::transreg.TransregWarning")
def test_loaded_model_of_each_kind_matches_r(kind_file, saved):
    loaded, data = tr.load(kind_file), saved.load_mpg()
    new = data.iloc[KINDS["shown"]]
    if kind_file.stem == "design":
        assert_allclose(loaded.matrix(new), KINDS["design"], atol=1e-12)
        return
    assert len(tr.residuals(tr.load(kind_file, data))) == len(data)
    if kind_file.stem == "separated":  # every minivan is automatic
        assert tr.coef(loaded)["classminivan"] == np.inf
        return
    case = KINDS["cases"][kind_file.stem]
    assert_allclose(tr.predict(loaded, new), case["fit"], rtol=1e-7)
    if "errors" in case:
        assert_allclose(tr.tidy(loaded)[["estimate", "std_error"]].T, [case["coefficients"], case["errors"]], rtol=1e-6)


def test_loaded_means_sum_to_observed_total(saved):
    model, data = tr.load(ROOT / "tests/fixtures/saved/v2/kinds/serial.json"), saved.load_mpg()
    assert tr.predict(model, data, scale="original", target="mean").sum() == pytest.approx(data["hwy"].sum(), rel=1e-9)


def test_loaded_model_accepts_its_rows_and_matches_a_new_fit(case_file, saved):
    model, fresh = tr.load(case_file, saved.build_data(), {"soften": saved.soften}), saved.fit_case(case_file.stem)
    assert_allclose(tr.residuals(model), tr.residuals(fresh), atol=1e-6)
    assert model.counts[-2:] == fresh.counts[-2:]  # how anova knows that two models share their rows


def test_loaded_model_survives_another_round_trip(case_file, saved, round_trip):
    env, data = {"soften": saved.soften}, saved.build_data()
    model = tr.load(case_file, env=env)
    again = round_trip(model, env=env)
    assert str(tr.summary(again)) == str(tr.summary(model))
    assert tr.predict(again, data, scale="original", target="mean").equals(
        tr.predict(model, data, scale="original", target="mean")
    )
    assert tr.nobs(round_trip(model, data=data, env=env)) == tr.nobs(model)


@pytest.mark.parametrize(("formula", "expected"), [("am ~ I(vs | wt > 3)", True), ("am ~ drat | carb", False)])
@pytest.mark.filterwarnings("ignore::transreg.TransregWarning")
def test_version_2_glm_is_uncorrected_only_if_it_absorbs_factors(formula, expected, path, write_document):
    tr.save(tr.glm(formula, tr.datasets.load("mtcars"), "binomial", bias_correction=False), path)
    document = json.loads(path.read_text())["model"]
    del document["call"]["bias_correction"]
    assert tr.load(write_document(document, 2)).spec.bias_correction is expected


def test_version_2_glm_requires_data_for_a_prediction_interval():
    model = tr.load(ROOT / "tests/fixtures/saved/v2/kinds/negbin.json")
    new = {name: [getattr(value, "labels", [1.0])[0]] for name, value in model.design.prediction_design.inputs.items()}
    with pytest.raises(tr.TransregError, match=r"load\(path, data="):
        tr.predict(model, new, interval="prediction")
