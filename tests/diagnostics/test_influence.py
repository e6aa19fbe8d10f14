"""Influence measures against leave-one-out refits, and the cases where they are undefined."""

import numpy as np
import pandas as pd
import pytest

import transreg as tr

CARS = tr.datasets.load("cars")
MEASURES = tr.rstandard, tr.rstudent, tr.cooks_distance, tr.dffits, tr.dfbetas


def test_measures_match_leave_one_out_refit():
    data = CARS.assign(w=np.linspace(1, 3, 50))
    m, reduced = (tr.lm("dist ~ speed + I(speed^2)", rows, weights="w") for rows in (data, data.drop(48)))
    scale = np.sqrt(np.diag(tr.vcov(m))) * tr.sigma(reduced) / tr.sigma(m)
    np.testing.assert_allclose(tr.dfbetas(m).loc[48], (tr.coef(m) - tr.coef(reduced)) / scale)
    fit_change = tr.fitted(m) - tr.predict(reduced, data)
    assert tr.cooks_distance(m)[48] == pytest.approx((data["w"] * fit_change**2).sum() / (3 * tr.sigma(m) ** 2))
    assert tr.augment(m)["sigma"][48] == pytest.approx(tr.sigma(reduced))


def test_leverage_is_exact_for_a_cubic_in_calendar_years():
    data = CARS.assign(year=CARS["speed"] + 2000)
    raw, centred = tr.lm("dist ~ year + I(year^2) + I(year^3)", data), tr.lm("dist ~ poly(speed, 3)", data)
    np.testing.assert_allclose(tr.hatvalues(raw), tr.hatvalues(centred), rtol=1e-11)
    actual, expected = (tr.summary(m, vcov="HC3") for m in (raw, centred))
    assert actual.f_statistic.value == pytest.approx(expected.f_statistic.value, rel=1e-10)
    assert actual.to_frame()["t value"].iloc[-1] == pytest.approx(expected.to_frame()["t value"].iloc[-1], rel=1e-10)
    assert tr.reset_test(raw).statistic == pytest.approx(tr.reset_test(centred).statistic, rel=1e-8)


@pytest.mark.parametrize("measure", MEASURES)
def test_leverage_one_gives_nan_and_warning(measure):
    m = tr.lm("dist ~ speed + alone", CARS.assign(alone=CARS.index == 7))
    assert tr.hatvalues(m)[7] == 1
    with pytest.warns(tr.TransregWarning, match=r"leverage is 1 in 1 row \(7\)"):
        values = pd.DataFrame(measure(m))
    assert values.loc[7].isna().all() and values.drop(7).notna().all(axis=None)
    assert tr.residuals(m).notna().all()  # and the warning does not follow the model


@pytest.mark.parametrize("measure", MEASURES)
def test_perfect_fit_gives_nan(measure):
    with pytest.warns(tr.TransregWarning, match="perfect"):
        m = tr.lm("I(0.1 * speed) ~ speed", CARS)
    with pytest.warns(tr.TransregWarning, match="perfect"):
        assert np.isnan(measure(m).to_numpy()).all()
    assert tr.hatvalues(m).sum() == pytest.approx(2)


def test_rstudent_is_infinite_when_other_rows_fit_exactly():
    x = np.arange(8) / 7
    values = tr.rstudent(tr.lm("y ~ x", {"x": x, "y": 0.3 * x - (x == x[3])}))
    assert values[3] == -np.inf and np.isfinite(values.drop(3)).all()


def test_rstudent_is_nan_with_one_residual_df():
    m = tr.lm("y ~ x", {"x": [1, 2, 4], "y": [1, 3, 2]})
    assert tr.rstudent(m).isna().all()
    np.testing.assert_allclose(tr.rstandard(m).abs(), 1)


def test_zero_weights_and_excluded_rows_keep_their_labels():
    data = CARS.assign(w=(CARS.index != 2) * 1.0, dist=CARS["dist"].where(CARS.index != 4)).rename("car {}".format)
    hat = tr.hatvalues(tr.lm("dist ~ speed", data, weights="w", na_action="exclude"))
    assert list(hat.index) == list(data.index.drop("car 2")) and hat["car 4"] == 0
    pd.testing.assert_series_equal(hat.drop("car 4"), tr.hatvalues(tr.lm("dist ~ speed", data.drop("car 2"))))


def test_segmented_model_matches_linearised_model():
    m = tr.segmented(tr.lm("hwy ~ displ", mpg := tr.datasets.load("mpg")), "displ")
    env = {"at": float(m.breakpoints["estimate"].iloc[0])}
    linear = tr.lm("hwy ~ displ + hinge(displ, at) + I(displ > at)", mpg, env=env)
    np.testing.assert_allclose(tr.cooks_distance(m), tr.cooks_distance(linear), rtol=1e-6)
    for options in ({"type": "HC3"}, {"cluster": "manufacturer"}):
        np.testing.assert_allclose(tr.vcov(m, **options), tr.vcov(linear, **options).iloc[:3, :3], rtol=1e-6)
    for test in (tr.reset_test, lambda model: tr.summary(model, vcov="HC1").f_statistic):
        assert test(m).p_value == pytest.approx(test(linear).p_value, rel=1e-5, abs=0)
    np.testing.assert_allclose(tr.vif(m)["gvif"], tr.vif(linear)["gvif"].iloc[:2])


def test_estimated_power_is_treated_as_fixed():
    m = tr.lm("boxcox(dist) ~ speed", CARS)
    fixed = tr.lm("boxcox(dist, power) ~ speed", CARS, env={"power": m.power.estimate})
    np.testing.assert_allclose(tr.rstudent(m), tr.rstudent(fixed))
    np.testing.assert_allclose(tr.vcov(m, "HC2"), tr.vcov(fixed, "HC2"))
    assert tr.bp_test(m, "~ log(speed)").statistic == pytest.approx(tr.bp_test(fixed, "~ log(speed)").statistic)
    assert tr.summary(m, style="alm").criteria["AIC"] == pytest.approx(
        tr.summary(fixed, style="alm").criteria["AIC"] + 2
    )


def test_augment_pads_excluded_rows():
    air = tr.datasets.load("airquality")
    m = tr.lm("Ozone ~ Wind", air, na_action="exclude")
    frame = tr.augment(m)
    assert frame["Wind"].equals(air["Wind"]) and frame["resid"].isna().equals(air["Ozone"].isna())
    np.testing.assert_allclose(frame["fitted"], tr.fitted(m))


def test_augment_ignores_mutation_after_fit():
    data = CARS.astype(float)
    m = tr.lm("dist ~ speed", data)
    data.iloc[0] = 99.0
    assert tr.augment(m).iloc[0, :2].tolist() == [2, 4]


def test_augment_of_new_data_keeps_every_column_and_row():
    m = tr.lm("log(dist) ~ speed", CARS)
    days = pd.to_datetime(["2024-01-01"] * 3)
    new = pd.DataFrame({"day": days, "speed": [10, None, 20], "dist": [30, 5, 0], "id": list("abc")}, [5, 5, 1])
    frame = tr.augment(m, new)
    pd.testing.assert_frame_equal(frame.iloc[:, :4], new)
    np.testing.assert_allclose(frame["fitted"], tr.predict(m, new))
    np.testing.assert_allclose(frame["resid"], [np.log(30) - frame["fitted"].iloc[0], np.nan, np.nan])
    with pytest.warns(tr.TransregWarning, match=r"\.fitted, \.resid"):
        assert list(tr.augment(m, frame))[-4:] == ["fitted", "resid", ".fitted", ".resid"]
