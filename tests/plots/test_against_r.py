"""The plotted coordinates, against those that tests/fixtures/plots.R recorded."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr

R = json.loads((Path(__file__).parents[1] / "fixtures/plots.json").read_text())
CARS = tr.datasets.load("mtcars")
CARS["w"] = np.where(np.arange(1, 33) % 9 == 0, 0, CARS.gear - 2)
CARS["gap"] = CARS.qsec.mask(np.isin(np.arange(32), [1, 10]))


def assert_matches_r(actual, expected):
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("r", R["diagnostics"], ids=lambda case: case["formula"])
def test_diagnostic_panels_match_r(r, inspector):
    with warnings.catch_warnings(action="ignore", category=tr.TransregWarning):  # one has an aliased column
        m = tr.lm(r["formula"], CARS, weights="w" if r["weighted"] else None, na_action="exclude")
    first, second, third, fourth = panels = tr.plot(m).axes
    assert_matches_r(inspector.get_line(first, "points"), [r["fitted"], r["residual"]])
    assert_matches_r(inspector.get_line(first, "smoother"), r["smooth"])
    assert_matches_r(inspector.get_line(second, "points"), np.sort([r["scores"], r["standardised"]]))
    assert_matches_r(inspector.get_artists(second, "guide")[0].get_slope(), r["slope"])
    assert_matches_r(inspector.get_line(third, "points"), [r["fitted"], np.sqrt(np.abs(r["standardised"]))])
    assert_matches_r(inspector.get_line(third, "smoother"), r["scale_smooth"])
    assert_matches_r(inspector.get_line(fourth, "points"), [r["hat"], r["standardised"]])
    assert [inspector.get_texts(axes, "row") for axes in panels] == r["named"]
    for axes in panels:
        assert {*map(tuple, inspector.get_line(axes, "extremes").T)} <= {
            *map(tuple, inspector.get_line(axes, "points").T)
        }


def test_residuals_against_each_predictor(inspector):
    m = tr.lm("mpg ~ wt + hp", CARS)
    _, hp = tr.plot_residuals(m).axes
    assert_matches_r(inspector.get_line(hp, "points"), [CARS.hp, tr.residuals(m)])
    assert_matches_r(inspector.get_line(hp, "smoother"), R["against_hp"])
    assert inspector.get_texts(hp, "row") == R["diagnostics"][0]["named"][0]


@pytest.mark.parametrize(("scale", "undo", "label"), [("model", np.asarray, "log(mpg)"), ("original", np.exp, "mpg")])
def test_effect_curve_combines_all_terms_of_predictor(scale, undo, label, inspector):
    figure = tr.plot_effects(tr.lm("log(mpg) ~ ns(wt, 3) + hp + I(hp^2) + factor(cyl)", CARS), scale=scale)
    assert [(axes.get_xlabel(), axes.get_ylabel()) for axes in figure.axes] == [(name, label) for name in R["effects"]]
    for axes, (name, r) in zip(figure.axes, R["effects"].items(), strict=True):
        x = np.array(r["x"]) / 2 - 2 if name == "cyl" else r["x"]
        assert_matches_r(inspector.get_curve(axes, x), undo(r["band"]))
        assert_matches_r(inspector.get_line(axes, "points")[1], undo(r["partial"]))
        assert_allclose(inspector.get_line(axes, "points")[0], x, atol=0.2 if name == "cyl" else 0)
    assert inspector.get_ticks(figure.axes[2]) == ["4", "6", "8"]
    assert "wt = 3.215, hp = 123, cyl = 8" in inspector.get_notes(figure)


@pytest.mark.parametrize("draw", [lambda m: tr.plot(m, x="wt"), lambda m: tr.plot_effects(m, "wt", scale="original")])
def test_interaction_curves_span_each_group_range(draw, inspector):
    (axes,) = draw(tr.lm("sqrt(mpg) ~ wt * factor(am)", CARS)).axes
    assert inspector.get_legend(axes) == ["0", "1"]
    for am in (0, 1):
        group = CARS[CARS.am == am]
        assert_matches_r(inspector.get_curve(axes, group.wt, am), np.array(R["crossed"])[:, CARS.am == am])
        assert_matches_r(inspector.get_lines(axes, "points")[am], [group.wt, group.mpg])
        assert_matches_r(inspector.get_lines(axes, "fit")[am][0, [0, -1]], [group.wt.min(), group.wt.max()])


@pytest.mark.usefixtures("skip_model_checks")  # the checks would select a calibrated band, and R has the normal one
def test_fits_are_on_the_original_scale(inspector):
    models = tr.lm("mpg ~ 1", CARS), tr.lm("1/mpg ~ wt", CARS)
    (axes,) = tr.plot(*models, interval="prediction", level=0.8).axes
    assert inspector.get_legend(axes) == ["mpg ~ 1", "1/mpg ~ wt"]
    assert_matches_r(inspector.get_line(axes, "points"), [CARS.wt, CARS.mpg])
    assert_matches_r(inspector.get_lines(axes, "fit")[0][1], CARS.mpg.mean())
    assert_matches_r(inspector.get_curve(axes, CARS.wt, 1), np.array(R["reciprocal"])[[0, 2, 1]])


def test_basis_functions(inspector):
    m = tr.lm("mpg ~ ns(wt, 3) + ordered(cyl)", CARS)
    (axes,) = tr.plot_basis(m, "wt").axes
    assert_matches_r([np.interp(CARS.wt, *line) for line in inspector.get_lines(axes, "basis")], R["basis"])
    assert_matches_r([x[0] for x, _ in inspector.get_lines(axes, "knot")], R["knots"])
    (axes,) = tr.plot_basis(m, "cyl").axes
    assert_matches_r([y for _, y in inspector.get_lines(axes, "basis")], R["polynomial"])
    assert inspector.get_legend(axes) == ["ordered(cyl).L", "ordered(cyl).Q"]
