"""Plots and tables of estimates, effects against a reference, and event studies. Expected values are derived."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import transreg as tr

MPG, BREAKS = map(tr.datasets.load, ("mpg", "warpbreaks"))
EVENT_FORMULA = "y ~ i(year, treated, ref = 3) | firm + year"


def make_panel(trend=0.0):
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(240), 6)
    data = pd.DataFrame({"firm": firm, "year": year + 1, "treated": firm % 2})
    return data.assign(y=firm / 10 + data.treated * (2 * (data.year > 3) + trend * year) + rng.normal(size=240))


def compute_double_differences(data):
    gaps = data.groupby(["year", "treated"]).y.mean().unstack().diff(axis=1)[1]
    return (gaps - gaps[3]).to_numpy()


@pytest.mark.parametrize("draw", [tr.plot_coefs, tr.plot_effects])
def test_event_study_lies_along_its_period(draw, inspector):
    (axes,) = draw(tr.lm(EVENT_FORMULA, data := make_panel(), cluster="firm")).axes
    assert_allclose(inspector.get_line(axes, "fit"), [np.arange(1, 7), compute_double_differences(data)], atol=1e-10)


@pytest.mark.parametrize(
    "formula",
    [
        EVENT_FORMULA,
        "y ~ treated + factor(year) + i(year, treated, ref = 3)",
        "y ~ i(elapsed, ref = c(-1, -1000)) | firm + year",
    ],
)
def test_interpret_tabulates_each_period(formula):
    data = make_panel().eval("elapsed = treated * (year - 4) - 1000 * (1 - treated)")
    result = tr.interpret(tr.lm(formula, data, cluster="firm"))
    assert_allclose(result.to_frame()["estimate"], np.delete(compute_double_differences(data), 2))
    assert "no clear departure from that (joint test of 2 periods" in " ".join(str(result).split())
    assert "reference" in str(result)
    assert "On average" not in str(result)


@pytest.mark.filterwarnings("ignore:no coefficient can be estimated")
@pytest.mark.parametrize(
    "treatment", ["arm", "arm, ref2 = 'control'", "arm, ref2 = 'drug'", "factor(treated)", "treated == 1"]
)
def test_event_study_with_factor_or_boolean_treatment(treatment, inspector):
    data = make_panel().assign(arm=lambda d: np.where(d.treated, "drug", "control"))
    model, expected = tr.lm(f"y ~ i(year, {treatment}, ref = 3) | firm + year", data), compute_double_differences(data)
    numeric = tr.interpret(tr.lm(EVENT_FORMULA, data)).to_frame()
    actual, (axes,) = tr.interpret(model).to_frame(), tr.plot_effects(model).axes
    assert_allclose(actual["estimate"], np.delete(expected, 2))
    assert_allclose(inspector.get_line(axes, "fit")[1], expected, atol=1e-10)
    limits = np.array(inspector.get_artists(axes, "band")[0].get_segments())[:, :, 1]
    assert_allclose(limits[np.ptp(limits, axis=1) > 0], numeric[["conf_low", "conf_high"]])


def test_event_study_report_has_no_notes_on_curves(tmp_path):
    text = tr.report(tr.lm(EVENT_FORMULA, make_panel()), tmp_path / "report.html").read_text()
    assert "difference in differences" in text and "terms of a curve" not in text and "Basis functions" not in text


def test_interpret_reports_diverging_earlier_periods():
    result = tr.interpret(tr.lm(EVENT_FORMULA, make_panel(trend=2), cluster="firm"), labels={"year": "wave"})
    assert "Before wave = 3 they did not (joint test of 2 periods, p < 0.001)" in " ".join(str(result).split())


def test_indicators_without_group_effects_are_no_event_study():
    result = tr.interpret(tr.lm("y ~ i(year, treated, ref = 3) | year", make_panel(), cluster="firm"))
    assert "difference in differences" not in str(result)


def test_indicator_columns_are_labelled_and_matched(inspector):
    first, second = (tr.lm(EVENT_FORMULA.replace("3", year), make_panel()) for year in "31")
    text = str(tr.modelsummary(first, second, labels={"year": "wave"}))
    assert text.count("wave: 2 \N{MULTIPLICATION SIGN} treated") == 1
    assert "reference level of i(wave, treated, ref = 1) differ" in " ".join(text.split())
    assert inspector.get_legend(tr.plot_basis(first, "year", labels={"year": "wave"}).axes[0])[0] == "wave::1:treated"


def test_coefficient_ratios_are_on_a_log_axis(inspector):
    m = tr.glm("breaks ~ tension", BREAKS, "poisson")
    (axes,) = tr.plot_coefs(m, exponentiate=True, method="wald").axes
    totals = BREAKS.groupby("tension", observed=True).breaks.sum().to_numpy()
    ratios, margins = totals[1:] / totals[0], stats.norm.ppf(0.975) * np.sqrt(1 / totals[1:] + 1 / totals[0])
    assert axes.get_xscale() == "log"
    assert [label.get_text() for label in axes.get_yticklabels()] == ["tension: M", "tension: H"]
    assert_allclose(inspector.get_line(axes, "fit")[0], ratios)
    limits = np.array(inspector.get_artists(axes, "band")[0].get_segments())[:, :, 0]
    assert_allclose(limits, ratios[:, None] * np.exp(np.outer(margins, [-1, 1])), rtol=1e-5)


def test_contrasts_have_a_series_for_each_group(inspector):
    (axes,) = tr.plot(tr.pairs(tr.emmeans(tr.lm("breaks ~ wool * tension", BREAKS), "tension", by="wool"))).axes
    low, medium, high = BREAKS[BREAKS.wool == "B"].groupby("tension", observed=True).breaks.mean()
    assert inspector.get_legend(axes) == ["wool = A", "wool = B"]
    assert_allclose(inspector.get_lines(axes, "fit")[1][0], [low - medium, low - high, medium - high])


@pytest.mark.parametrize(("response", "transform"), [("hwy", np.positive), ("log(hwy)", np.exp)])
def test_effect_against_a_reference(response, transform, inspector):
    line = stats.linregress(MPG.displ, MPG.hwy if response == "hwy" else np.log(MPG.hwy))
    slopes = line.slope + stats.t.ppf(0.975, len(MPG) - 2) * line.stderr * np.array([0, -1, 1])
    (axes,) = tr.plot_effects(tr.lm(f"{response} ~ displ", MPG), "displ", ref=3).axes
    assert_allclose(inspector.get_curve(axes, [3, 7]), transform(np.outer(slopes, [0, 4])), atol=1e-10)


def test_rate_model_is_drawn_per_unit_of_exposure(inspector):
    data = BREAKS.assign(hours=np.arange(54) + 50)
    (axes,) = tr.plot_effects(tr.glm("breaks ~ wool + offset(log(hours))", data, "poisson"), scale="original").axes
    totals = data.groupby("wool", observed=True)[["breaks", "hours"]].sum()
    assert axes.get_ylabel() == "breaks per unit of hours"
    assert_allclose(inspector.get_line(axes, "fit")[1], totals.breaks / totals.hours, rtol=1e-6)


def test_prediction_bands_get_a_panel_each(inspector):
    figure = tr.plot(tr.lm("hwy ~ displ + drv", MPG), x="displ", interval="prediction")
    counts = {axes.get_title(): inspector.get_line(axes, "points").shape[1] for axes in figure.axes}
    assert counts == {f"drv = {drive}": count for drive, count in MPG.drv.value_counts().items()}


def test_prediction_band_of_absorbed_model_contains_confidence_band(inspector):
    model = tr.lm("hwy ~ displ | model", MPG, cluster="manufacturer")
    confidence, prediction = (
        inspector.get_curve(tr.plot(model, x="displ", interval=kind).axes[0], [1.6, 7])
        for kind in ("confidence", "prediction")
    )
    assert (prediction[1] < confidence[1]).all() and (prediction[2] > confidence[2]).all()


def test_means_over_a_numeric_grid_are_a_curve(inspector):
    x = np.geomspace(7, 2, 12)
    (axes,) = tr.plot(tr.emmeans(tr.lm("hwy ~ displ", MPG), "displ", at={"displ": x})).axes
    expected = np.polyval(np.polyfit(MPG.displ, MPG.hwy, 1), x[::-1])
    assert_allclose(inspector.get_line(axes, "fit"), [x[::-1], expected])


@pytest.mark.parametrize("curve", ["ns(displ, 2)", "poly(displ, 2)", "displ + I(displ^2)", "ordered(cyl)"])
def test_modelsummary_does_not_exponentiate_a_curve(curve):
    m = tr.lm(f"log(hwy) ~ {curve} + drv", MPG)
    table, expected = tr.modelsummary(m, exponentiate=True), tr.coef(m).copy()
    expected[["(Intercept)", "drvf", "drvr"]] = np.exp(expected[["(Intercept)", "drvf", "drvr"]])
    assert_allclose(table.to_frame().xs("estimate", level="statistic")["(1)"], expected)
    assert "Not exponentiated" in str(table)


def test_averaged_effects_share_the_rows_of_coefficients():
    m = tr.lm("hwy ~ displ + drv", MPG)  # in a linear model without interactions, the two are equal
    frame = tr.modelsummary(m, tr.avg_comparisons(m), drop="(Intercept)", stats=()).to_frame()
    assert len(frame) == 9
    assert_allclose(frame["(2)"], frame["(1)"], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tr.plot_effects(m, ref=3), "ref is a value of one variable"),
        (lambda m: tr.plot_effects(m, "displ", ref=-1), "undefined at displ = -1"),
        (lambda m: tr.plot_coefs(m, drop=["displ", "drv"]), "no coefficient to draw"),
        (lambda m: tr.modelsummary(tr.avg_comparisons(m), vcov="HC3"), "cannot change a table of effects"),
        (lambda m: tr.modelsummary(tr.avg_comparisons(m, level=0.9), conf_int=True), "level=0.9"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises(tr.TransregError, match=message):
        call(tr.lm("hwy ~ log(displ) + drv", MPG))
