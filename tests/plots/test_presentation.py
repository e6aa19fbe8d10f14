"""Axis limits, adjusted points, covariance options, labels, titles and the `ax` argument."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import transreg as tr

MPG, BREAKS = map(tr.datasets.load, ("mpg", "warpbreaks"))
M = tr.lm("log(hwy) ~ ns(displ, 2) + drv", MPG)
LABELS = {"hwy": "mileage ($^$)", "displ": "engine", "drv": "drive"}


def make_wage_data(rows):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"years": rng.uniform(0, 40, rows), "school": rng.integers(8, 19, rows)})
    return data.assign(wage=np.exp(5 + 0.01 * data.years + 0.08 * data.school + 0.5 * rng.standard_t(6, rows)))


def make_seasonal_data():
    rng = np.random.default_rng(4)
    t = np.arange(600)
    sales = np.exp(0.002 * t + np.sin(t * np.pi / 6) + rng.normal(0, 0.03, 600))
    return pd.DataFrame({"t": t, "month": [f"m{k % 12:02}" for k in t], "sales": sales})


@pytest.mark.parametrize("rows", [2_000, 20_000])
@pytest.mark.parametrize("points", [True, False])
def test_effect_panels_share_limits_that_cover_the_points(rows, points, inspector):
    m = tr.lm("log(wage) ~ years + school", make_wage_data(rows))
    figure = tr.plot_effects(m, scale="original", points=points)
    ((bottom, top),) = {axes.get_ylim() for axes in figure.axes}
    for axes in figure.axes:
        lines = inspector.get_lines(axes, "points" if rows < 5_000 else "bins")
        assert len(lines) == points
        assert all(np.mean((y < bottom) | (y > top)) <= 0.05 for _, y in lines)


def test_skewed_points_get_a_log_axis(inspector):
    data = make_wage_data(500).eval("cost = wage ** 3")
    (axes,) = tr.plot_effects(tr.lm("log(cost) ~ years", data), scale="original").axes
    assert axes.get_yscale() == "log"
    assert data.cost.between(*axes.get_ylim()).mean() >= 0.95


def test_binned_partial_residuals_show_curvature(inspector):
    data = make_wage_data(20_000).eval("y = (years - 20) ** 2 / 100 + school")
    x, y = inspector.get_line(
        tr.plot_effects(tr.lm("y ~ years + school", data), "years", at={"school": 0}).axes[0], "bins"
    )
    assert_allclose(y, (x - 20) ** 2 / 100, atol=0.15)


@pytest.mark.parametrize("smaller", [(), ("sales ~ t",)])
def test_a_prediction_band_covers_the_points_drawn_with_it(smaller, inspector):
    models = [tr.lm(formula, make_seasonal_data()) for formula in (*smaller, "log(sales) ~ t + month")]
    figure = tr.plot(*models, x="t", interval="prediction", at={"month": "m03"})
    x, y = inspector.get_line(figure.axes[0], "points")
    low, high = tr.predict(models[-1], {"t": x, "month": "m03"}, interval="prediction", scale="original").T.to_numpy()[
        1:
    ]
    assert len(x) == 600 and 0.93 < np.mean((low < y) & (y < high)) < 0.97
    assert_allclose(inspector.get_curve(figure.axes[0], x[[0, -1]], len(smaller))[1], low[[0, -1]])
    assert "adjusted" in inspector.get_notes(figure) and "month = m03" in inspector.get_notes(figure)


@pytest.mark.parametrize("errors", [{"vcov": "HC3"}, {"cluster": "manufacturer"}, {"vcov": tr.newey_west(lag=3)}])
def test_bands_use_and_name_covariance(errors, inspector):
    default_model, robust_model = tr.lm("hwy ~ displ", MPG), tr.lm("hwy ~ displ", MPG, **errors)
    expected = tr.predict(robust_model, {"displ": [1.6, 7]}, interval="confidence").T
    for figure in (
        tr.plot(robust_model, x="displ"),
        tr.plot(default_model, x="displ", **errors),
        tr.plot_effects(default_model, **errors),
    ):
        assert_allclose(inspector.get_curve(figure.axes[0], [1.6, 7]), expected)
        assert "Standard errors: " in inspector.get_notes(figure)
    assert "Standard errors" not in inspector.get_notes(tr.plot_effects(robust_model, vcov="iid"))


EVERY_PLOT = {
    "diagnostics": (4, lambda **options: tr.plot(M, **options)),
    "fit": (1, lambda **options: tr.plot(M, x="displ", **options)),
    "effects": (2, lambda **options: tr.plot_effects(M, **options)),
    "residuals": (2, lambda **options: tr.plot_residuals(M, **options)),
    "basis": (1, lambda **options: tr.plot_basis(M, "displ", **options)),
    "profile": (1, lambda **options: tr.plot(tr.boxcox(M), **options)),
    "means": (1, lambda **options: tr.plot(tr.emmeans(M, "drv"), **options)),
}


@pytest.mark.parametrize(("count", "draw"), EVERY_PLOT.values(), ids=EVERY_PLOT)
def test_labels_title_and_ax_arguments(count, draw):
    figure = draw(labels=LABELS, title="A $^$ title")
    axis_labels = " ".join(text for axes in figure.axes for text in (axes.get_xlabel(), axes.get_ylabel()))
    assert figure.get_suptitle() == "A $^$ title"
    assert not any(name in axis_labels for name in LABELS) and any(label in axis_labels for label in LABELS.values())
    caller_figure = Figure((12, 3))
    caller_axes = caller_figure.subplots(1, 5)
    caller_text = caller_axes[0].text(0, 0, "$x^2$")
    assert draw(labels=LABELS, title="A $^$ title", ax=caller_axes) is caller_figure
    assert [axes.has_data() for axes in caller_axes] == [True] * count + [False] * (5 - count)
    assert (caller_figure.get_size_inches().tolist(), caller_text.get_parse_math()) == ([12, 3], True)
    caller_figure.savefig(io.BytesIO(), format="png", dpi=20)  # mathtext would refuse the labels


def test_plotted_means_match_table(inspector):
    means = tr.emmeans(tr.lm("log(breaks) ~ wool * tension", BREAKS), "tension", by="wool", scale="original")
    (axes,) = tr.plot(means).axes
    assert (inspector.get_ticks(axes), inspector.get_legend(axes), axes.get_ylabel()) == (
        ["L", "M", "H"],
        ["A", "B"],
        "breaks",
    )
    assert_allclose(np.hstack(inspector.get_lines(axes, "fit"))[1], means.to_frame()["estimate"])
    bounds = [segment[:, 1] for lines in inspector.get_artists(axes, "band") for segment in lines.get_segments()]
    assert_allclose(bounds, means.to_frame()[["conf_low", "conf_high"]])


def test_absorbed_factors_are_fixed_at_average(inspector):
    m, dummies = tr.lm("hwy ~ displ | model", MPG), tr.lm("hwy ~ displ + model", MPG)
    figure = tr.plot(m, x="displ")
    x, fit = inspector.get_line(figure.axes[0], "fit")
    assert_allclose(fit, MPG.hwy.mean() + tr.coef(dummies)["displ"] * (x - MPG.displ.mean()))
    x, y = inspector.get_line(figure.axes[0], "points")
    assert_allclose(y - np.interp(x, *inspector.get_line(figure.axes[0], "fit")), tr.residuals(dummies), atol=1e-9)
    assert "model at its average" in inspector.get_notes(figure)
    assert_allclose(
        inspector.get_line(tr.plot(m).axes[0], "points"), [tr.fitted(dummies), tr.residuals(dummies)], atol=1e-9
    )


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"ax": Figure().subplots()}, "needs 2 axes"),
        ({"ax": Figure()}, "must be matplotlib axes"),
        ({"title": 3}, "must be text"),
        ({"points": "no"}, "points must be"),
        ({"labels": {"dspl": "engine"}}, "Did you mean displ"),
    ],
)
def test_rejects_invalid_arguments(options, pattern):
    with pytest.raises(tr.TransregError, match=pattern):
        tr.plot_effects(M, **options)


def test_a_flat_curve_shows_its_whole_interval():
    # Means 0 and 0.01, each with the error sqrt(4/3 / 4); R's qt(0.975, 6) is 2.446912.
    data = {"y": [-1, -1, 1, 1, -0.99, -0.99, 1.01, 1.01], "g": list("aaaabbbb")}
    low, high = tr.plot_effects(tr.lm("y ~ g", data), points=False).axes[0].get_ylim()
    assert low < -2.446912 / 3**0.5 and high > 0.01 + 2.446912 / 3**0.5


@pytest.mark.filterwarnings("ignore:no coefficient can be estimated")
@pytest.mark.parametrize("term", ["sector", "big"])
def test_absorbed_group_curves_intersect_at_average(inspector, term):
    # Three firms rise by 1 a year and two by 3. In the median year, 2002, the firms average 30.
    firm, year = np.repeat(range(5), 5), np.tile(np.arange(2000, 2005), 5)
    big = (firm > 2) * 1.0
    y = 10 * (firm + 1) + (1 + 2 * big) * (year - 2002) + np.tile([1, -2, 2, -2, 1], 5)
    data = pd.DataFrame({"y": y, "firm": firm, "year": year, "big": big, "sector": np.where(big, "b", "a")})
    model = tr.lm(f"y ~ year * {term} | firm", data)
    for figure in (tr.plot(model, x="year"), tr.plot_effects(model, "year")):
        (axes,) = figure.axes
        assert len(inspector.get_legend(axes)) == 2 and "drawn to meet" in inspector.get_notes(figure)
        for (x, fit), slope in zip(inspector.get_lines(axes, "fit"), (1, 3), strict=True):
            assert_allclose(fit, 30 + slope * (x - 2002))


def test_the_footnote_names_clusters_by_their_label(inspector):
    figure = tr.plot_effects(M, "displ", cluster="manufacturer", labels={"manufacturer": "maker", "hwy": "mileage"})
    assert "by maker (15 clusters)" in inspector.get_notes(figure)
