"""Plots of degenerate models, large data and special characters, and the figure's interaction with pyplot."""

import io
import subprocess
import sys
import warnings

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, font_manager, pyplot
from numpy.testing import assert_allclose, assert_array_equal

import transreg as tr
from transreg.plots import sampling

CARS, MPG, MTCARS = map(tr.datasets.load, ("cars", "mpg", "mtcars"))
LINE = tr.lm("dist ~ speed", CARS)


def fit_ignoring_warnings(*arguments):
    with warnings.catch_warnings(action="ignore", category=tr.TransregWarning):
        return tr.lm(*arguments)


def test_the_profile_is_the_likelihood_of_each_power(inspector):
    result = tr.boxcox(LINE)
    (axes,) = tr.plot(result).axes
    powers, heights = inspector.get_line(axes, "profile")
    y = (CARS.dist.to_numpy()[:, None] ** powers - 1) / powers
    rss = np.linalg.lstsq(np.vander(CARS.speed, 2), y, rcond=None)[1]
    assert_allclose(heights, -25 * (np.log(2 * np.pi * rss / 50) + 1) + (powers - 1) * np.log(CARS.dist).sum())
    assert_allclose(inspector.get_line(axes, "guide")[1], heights.max() - 3.841459 / 2)
    assert inspector.get_line(axes, "rounded")[0, 0] == 0.5


def test_cooks_distance_contours_match_definition(inspector):
    axes = tr.plot(tr.lm("mpg ~ wt * hp", MTCARS)).axes[3]
    distances = [r**2 * hat / (4 * (1 - hat)) for hat, r in inspector.get_lines(axes, "cook")]
    assert_allclose(distances, np.repeat([[0.5], [1]], 200, axis=1))


def test_segmented_curve_includes_breakpoint(inspector):
    m = tr.segmented(tr.lm("hwy ~ displ", MPG), "displ")
    (axes,) = tr.plot(m, x="displ").axes
    grid = inspector.get_line(axes, "fit")[0]
    assert m.breakpoints.estimate.iloc[0] in grid
    assert_allclose(inspector.get_curve(axes, grid), tr.predict(m, {"displ": grid}, interval="confidence").T)
    assert_allclose(inspector.get_line(tr.plot(m).axes[3], "points"), [tr.hatvalues(m), tr.rstandard(m)])


def test_partial_residuals_follow_the_nearest_quartile(inspector):
    m = tr.lm("mpg ~ wt * hp", MTCARS)
    (axes,) = tr.plot_effects(m, "wt").axes
    quartiles = np.quantile(MTCARS.hp, [0.25, 0.5, 0.75], method="inverted_cdf")
    nearest = np.abs(MTCARS.hp.to_numpy()[:, None] - quartiles).argmin(axis=1)
    partial = tr.predict(m, MTCARS.assign(hp=quartiles[nearest])) + tr.residuals(m)
    for series, actual in enumerate(inspector.get_lines(axes, "points")):
        assert_allclose(actual, [MTCARS.wt[nearest == series], partial[nearest == series]])
    (axes,) = tr.plot_effects(m, "wt", at={"hp": 200}).axes
    grid, fit = inspector.get_line(axes, "fit")
    assert_allclose(fit, tr.predict(m, {"wt": grid, "hp": 200}))


@pytest.mark.parametrize("group", ["cut(cty, 3)", "I(drv == 'f')", "I(cty > 15)", "factor(year)"])
def test_points_are_assigned_to_their_group_curve(group, inspector):
    (axes,) = tr.plot_effects(tr.lm(f"hwy ~ displ * {group}", MPG), "displ").axes
    actual = np.hstack(inspector.get_lines(axes, "points")).round(8)
    assert sorted(map(tuple, actual.T)) == sorted(zip(MPG.displ, MPG.hwy, strict=True))


def test_cut_is_drawn_as_step_function(inspector):
    (axes,) = tr.plot(tr.lm("dist ~ cut(speed, c(0, 12.5, 30))", CARS), x="speed").axes
    grid, fit = inspector.get_line(axes, "fit")
    assert_allclose(fit, np.where(grid <= 12.5, CARS.dist[CARS.speed < 13].mean(), CARS.dist[CARS.speed > 12].mean()))


def test_groups_keep_their_order_and_show_their_means(inspector):
    breaks = tr.datasets.load("warpbreaks")
    m = tr.lm("breaks ~ as.numeric(tension)", breaks)
    (axes,) = tr.plot_residuals(m).axes
    assert inspector.get_ticks(axes) == ["L", "M", "H"]
    assert_allclose(
        inspector.get_line(axes, "smoother")[1], tr.residuals(m).groupby(breaks.tension, observed=True).mean()
    )
    assert tr.plot(tr.lm("breaks ~ tension", breaks)).axes[3].get_title() == "Constant leverage of 0.0556"


def test_infinite_band_is_clipped(inspector):
    (axes,) = tr.plot(tr.lm("1/dist ~ speed", CARS), x="speed").axes
    assert CARS.dist.max() < axes.get_ylim()[1] < 3 * CARS.dist.max()
    assert inspector.get_curve(axes, [20])[2, 0] > axes.get_ylim()[1]


def test_aliased_predictors_get_placeholder_panels(inspector):
    *aliased, estimable = tr.plot_effects(
        fit_ignoring_warnings("mpg ~ wt + hp + s + qsec", MTCARS.eval("s = wt + hp"))
    ).axes
    assert all("cannot tell" in inspector.get_texts(axes, "reason")[0] for axes in aliased)
    x, fit = inspector.get_line(estimable, "fit")
    assert_allclose(np.polyfit(x, fit, 1)[0], tr.coef(tr.lm("mpg ~ wt + hp + qsec", MTCARS))["qsec"])


def test_perfect_and_empty_models(inspector):
    first, *others = tr.plot(fit_ignoring_warnings("I(2 * speed) ~ speed", CARS)).axes
    assert_allclose(inspector.get_line(first, "points"), [2 * CARS.speed, np.zeros(50)])
    assert all("perfect" in inspector.get_texts(axes, "reason")[0] for axes in others)
    mean = CARS.dist.mean()
    assert_allclose(
        inspector.get_line(tr.plot(tr.lm("dist ~ 1", CARS)).axes[0], "points"), [[mean] * 50, CARS.dist - mean]
    )


def test_footnote_counts_omitted_rows(inspector):
    figure = tr.plot(tr.lm("mpg ~ wt + factor(carb)", MTCARS, weights="as.numeric(hp > 65)"))
    assert [inspector.get_line(axes, "points").shape[1] for axes in figure.axes] == [29, 27, 27, 27]
    assert "3 rows of zero weight" in inspector.get_notes(figure)
    assert "2 rows of leverage 1" in inspector.get_notes(figure)


def test_date_predictor_uses_date_axis(inspector):
    when = pd.date_range("2019-06-01", periods=50, freq="30D")
    m = tr.lm("dist ~ when + wait", CARS.assign(when=when, wait=pd.to_timedelta(CARS.speed, "D")))
    for figure in (tr.plot_effects(m), tr.plot_residuals(m)):
        assert_allclose(inspector.get_line(figure.axes[0], "points")[0], dates.date2num(when))
        assert "2021" in inspector.get_ticks(figure.axes[0])
        assert figure.axes[1].get_xlabel() == "wait (days)"


def test_many_predictors_and_many_levels(inspector):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(600, 53))).add_prefix("x")
    figure = tr.plot_residuals(tr.lm("x0 ~ .", data))
    assert [axes.get_xlabel() for axes in figure.axes] == [f"x{k}" for k in range(1, 51)]
    assert "first 50 of 52 predictors" in inspector.get_notes(figure)
    data["g"] = [f"shop {k % 200:03}" for k in range(600)]
    (axes,) = tr.plot_effects(tr.lm("x0 ~ g", data)).axes
    assert_allclose(inspector.get_line(axes, "fit")[1], data.groupby("g").x0.mean())
    assert inspector.get_ticks(axes) == [f"shop {k:03}" for k in range(0, 200, 10)]


@pytest.fixture(scope="module")
def large():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.uniform(size=80_000), "g": rng.choice(["b", "a", "c"], 80_000)})
    data["y"] = data.x + rng.normal(size=80_000)
    data.loc[[70_001, 5, 40_000], "y"] = 30, -20, 10
    return data


def test_large_data_is_drawn_as_density(large, inspector):
    m = tr.lm("y ~ x + g", large)
    figure = tr.plot(m)
    (mesh,) = inspector.get_artists(figure.axes[0], "density")
    corners = mesh.get_coordinates()
    counts = np.histogram2d(tr.residuals(m), tr.fitted(m), [corners[:, 0, 1], corners[0, :, 0]])[0]
    assert_array_equal(mesh.get_array().filled(0), counts)
    assert counts.sum() == 80_000
    assert np.abs(inspector.get_line(figure.axes[0], "smoother")[1]).max() < 0.1
    assert_allclose(inspector.get_line(figure.axes[1], "points")[1, :500], np.sort(tr.rstandard(m))[:500])
    assert inspector.get_notes(figure) == "Grey shows the density of 80,000 rows, on a log scale."


def test_sample_is_source_independent_and_includes_extremes(large, inspector, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 2_000)
    large.to_parquet(path := tmp_path / "rows.parquet")
    parts = pytest.importorskip("dask.dataframe").from_pandas(large, npartitions=3)
    samples = []
    for data in (large, path, parts):
        m = tr.lm("y ~ x + g", data)
        figure = tr.plot(m)
        samples.append(inspector.get_line(figure.axes[0], "points"))
        assert f"seeded sample of {samples[0].shape[1]:,} of the 80,000 rows" in inspector.get_notes(figure)
        assert inspector.get_texts(figure.axes[0], "row") == ["70001", "5", "40000"]
        assert_allclose(inspector.get_line(figure.axes[1], "extremes")[0], [4.368680, -4.368680, 4.122403], atol=1e-3)
        assert inspector.get_ticks(tr.plot_effects(m).axes[1]) == ["a", "b", "c"]
        assert_allclose(samples[-1], samples[0], atol=1e-10)
    assert 1_800 < samples[0].shape[1] < 2_200


def test_names_are_not_parsed_as_mathtext(special_names, inspector, caplog):
    m = tr.lm("`<i>$y_$` ~ `速度 $^$` * `_g`", special_names)
    effects = tr.plot_effects(m)
    for figure in (effects, tr.plot(m), tr.plot_basis(m, "_g"), tr.plot(tr.boxcox(m))):
        figure.savefig(io.BytesIO(), format="png", dpi=30, bbox_inches="tight")  # mathtext would refuse these names
    first, second = effects.axes
    assert (first.get_xlabel(), first.get_ylabel()) == ("速度 $^$", "<i>$y_$")
    assert set(inspector.get_legend(first)) == set(special_names["_g"])
    assert {"_low", "$x^$", "東京"} < set(inspector.get_ticks(second))
    assert not caplog.records


def test_figure_does_not_modify_pyplot_state(monkeypatch):
    pyplot.switch_backend("agg")
    before, displayed = dict(matplotlib.rcParams), []
    figure = tr.plot(LINE, x="speed")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert pyplot.get_fignums() == []
    monkeypatch.setattr(pyplot, "show", lambda: displayed.append(pyplot.gcf()))
    figure.show()
    figure.show()
    assert displayed == [figure, figure]
    assert pyplot.get_fignums() == []
    assert dict(matplotlib.rcParams) == before


def test_matplotlib_is_an_extra():
    code = (
        "import sys, transreg as tr; assert 'matplotlib' not in sys.modules; sys.modules['matplotlib'] = None; "
        "tr.plot(tr.lm('y ~ 1', {'y': [1, 2]}))"
    )
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last.endswith('TransregError: plot needs matplotlib. In a clone of transreg, run: pip install ".[plots]"')


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: tr.plot(CARS), "needs a model"),
        (lambda: tr.plot([LINE, LINE]), r"plot\(\*models"),
        (lambda: tr.plot(LINE, "speed"), "x='speed'"),
        (lambda: tr.plot(LINE, x="sped"), "Did you mean speed"),
        (lambda: tr.plot(LINE, interval="prediction"), "Name its predictor"),
        (lambda: tr.plot(LINE, x="speed", level=95), "between 0 and 1"),
        (lambda: tr.plot(LINE, x="speed", at=3), "must be a dict"),
        (lambda: tr.plot(tr.boxcox(LINE), x="speed"), "no other arguments"),
        (lambda: tr.plot(LINE, tr.lm("speed ~ dist", CARS), x="speed"), "different response"),
        (lambda: tr.plot(tr.lm("mpg ~ wt", MTCARS), tr.lm("mpg ~ hp", MTCARS)), "which of wt, hp"),
        (lambda: tr.plot(tr.lm("mpg ~ wt", MTCARS, weights="hp"), x="wt", interval="prediction"), "weight"),
        (lambda: tr.plot_effects(tr.lm("dist ~ 1", CARS)), "no predictor"),
        (lambda: tr.plot_effects(tr.lm("mpg/hp ~ wt", MTCARS), scale="original"), "cannot be undone"),
        (lambda: tr.plot_residuals(LINE, []), "is empty"),
        (lambda: tr.plot_residuals(LINE, 3), "not a predictor"),
        (lambda: tr.plot_basis(tr.lm("mpg ~ wt + offset(hp)", MTCARS), "hp"), "only in an offset"),
        (lambda: tr.plot_basis(tr.lm("mpg ~ interaction(cyl, carb)", MTCARS), "carb"), "not all its values occur"),
    ],
)
def test_rejects_invalid_arguments(call, pattern):
    with pytest.raises(tr.TransregError, match=pattern):
        call()


def test_rare_binary_moderator_gets_curve_for_each_value():
    model = tr.lm("dist ~ speed * treated", CARS.assign(treated=(np.arange(50) % 8 == 0) * 1.0))
    slopes = [np.polyfit(*line.get_data(), 1)[0] for line in tr.plot(model, x="speed").axes[0].lines[:2]]
    assert_allclose(slopes, tr.coef(model)[["speed", "speed:treated"]].cumsum())


@pytest.mark.filterwarnings("error")
def test_character_without_glyph_gives_footnote_and_no_warning(inspector, monkeypatch):
    bundled_fonts = [font for font in font_manager.fontManager.ttflist if font.name.startswith(("DejaVu", "Last"))]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled_fonts)
    figure = tr.plot(LINE, x="speed", labels={"speed": "\N{EGYPTIAN HIEROGLYPH A001}"})
    figure.savefig(io.BytesIO(), format="png", dpi=30, bbox_inches="tight")
    assert "No installed font" in inspector.get_notes(figure)
