"""Plots of generalised linear models, on seeded data whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import transreg as tr

RNG = np.random.default_rng(6)
DATA = pd.DataFrame({"x": RNG.uniform(-2, 2, 3600), "z": RNG.normal(size=3600), "dose": np.arange(3600) % 6})
DATA["y"] = RNG.binomial(1, special.expit(DATA.x**2 - 1 + DATA.z))
DATA["count"] = RNG.poisson(np.exp(0.5 * DATA.x - 0.5 + 0.3 * DATA.z))
DATA["outcome"] = np.where(DATA.y, "yes", "no")


def compute_fraction_outside_band(axes, inspector):
    x, y = inspector.get_line(axes, "bins")
    vertices = inspector.get_artists(axes, "band")[0].get_paths()[0].vertices
    return np.mean(np.abs(y) > [vertices[vertices[:, 0] == bin_x, 1].max() for bin_x in x])


def test_binned_residuals_leave_band_only_for_misspecified_model(inspector):
    misspecified, correct = (tr.glm(f"y ~ {term} + z", DATA, "binomial") for term in ("x", "poly(x, 2)"))
    assert compute_fraction_outside_band(tr.plot_residuals(misspecified, "x").axes[0], inspector) > 0.6
    assert compute_fraction_outside_band(tr.plot_residuals(correct, "x").axes[0], inspector) < 0.15
    first, second, *_ = tr.plot(correct).axes
    assert compute_fraction_outside_band(first, inspector) < 0.15
    bins = pd.qcut(tr.fitted(correct), 30, labels=False)
    assert_allclose(
        inspector.get_line(second, "bins"), [tr.fitted(correct).groupby(bins).mean(), DATA.y.groupby(bins).mean()]
    )


def test_binary_fit_is_drawn_over_observed_proportions(inspector):
    m = tr.glm("outcome ~ dose", DATA, "binomial")
    (axes,) = tr.plot(m, x="dose").axes
    assert_allclose(inspector.get_line(axes, "bins"), [range(6), DATA.groupby("dose").y.mean()])
    expected = tr.predict(m, {"dose": [0, 5]}, scale="original", interval="confidence")
    assert_allclose(inspector.get_curve(axes, [0, 5]), expected.T)
    assert axes.get_ylabel() == "Probability of outcome = yes"


@pytest.mark.parametrize(("scale", "undo"), [("model", np.asarray), ("original", special.expit)])
def test_adjusted_bins_follow_the_true_curve(scale, undo, inspector):
    m = tr.glm("y ~ poly(x, 2) + z", DATA, "binomial")
    x, y = inspector.get_line(tr.plot_effects(m, "x", scale=scale, at={"z": 1}).axes[0], "bins")
    assert np.abs(y - undo(x**2)).mean() < 0.1 * np.ptp(undo(x**2))


def test_counts_have_pearson_and_quantile_residuals(inspector):
    m = tr.glm("count ~ x + z", DATA, "poisson")
    first, second, *_ = tr.plot(m).axes
    mu = tr.fitted(m)
    assert_allclose(inspector.get_line(first, "points"), [np.log(mu), (DATA["count"] - mu) / np.sqrt(mu)], atol=1e-7)
    assert np.abs(inspector.get_line(first, "smoother")[1]).max() < 0.15
    scores, ordered = inspector.get_line(second, "points")
    assert np.abs(scores - ordered)[100:-100].max() < 0.15


def test_counts_are_adjusted_to_fixed_values(inspector):
    m = tr.glm("count ~ x + z", DATA, "poisson")
    _, y = inspector.get_line(tr.plot(m, x="x", at={"z": 0}).axes[0], "points")
    assert_allclose(y, DATA["count"] * np.exp(-tr.coef(m)["z"] * DATA.z))
    with pytest.raises(tr.TransregError, match="binary"):
        tr.plot(tr.glm("I(count > 2) ~ x", DATA, "binomial"), x="x", interval="prediction")


@pytest.mark.parametrize(
    ("formula", "family", "label"),
    [("count ~ x", "poisson", "log of mean count"), ("y ~ x", "binomial", "logit of probability of y = 1")],
)
def test_link_scale_axis_label_names_link(formula, family, label):
    assert tr.plot_effects(tr.glm(formula, DATA, family)).axes[0].get_ylabel() == label


@pytest.mark.parametrize("family", [None, "poisson"])
def test_prediction_band_is_calibrated_if_spread_varies(family):
    x = np.linspace(0, 1, 400)
    data = {"x": x, "y": np.random.default_rng(0).poisson(2 + 200 * x)}
    m = tr.lm("y ~ x", data) if family is None else tr.glm("y ~ x", data, family, "identity")
    vertices = np.vstack(
        [c.get_paths()[0].vertices for c in tr.plot(m, x="x", interval="prediction", points=False).axes[0].collections]
    )
    expected = tr.predict(m, {"x": [1]}, interval="prediction", method="calibrated")[["lwr", "upr"]].iloc[0]
    assert_allclose(np.unique(vertices[vertices[:, 0] == 1, 1]), expected)
