"""The smearing estimate, and the coverage of intervals on the original scale."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import transreg as tr
from transreg.retransformation.smearing import get_residual_distribution

MEAN_OPTIONS = {"scale": "original", "target": "smearing"}
INVERSES = {
    "log(y)": np.exp,
    "sqrt(y)": lambda u: np.maximum(u, 0) ** 2,
    "1/y": lambda u: 1 / u,
    "boxcox(y, 0.3)": lambda u: (1 + 0.3 * u) ** (1 / 0.3),
}


def draw_sample(rng, size, left, weighted=False, skewed=True):
    """The left side is 2 + x, plus errors whose spread is 0.4 over the root of the weight."""
    x, w = rng.uniform(0, 1, size), rng.uniform(0.5, 3, size) if weighted else np.ones(size)
    errors = (rng.gamma(4, 0.5, size) - 2) if skewed else rng.normal(size=size).clip(-4.5, 4.5)
    return pd.DataFrame({"y": INVERSES[left](2 + x + 0.4 * errors / np.sqrt(w)), "x": x, "w": w})


def compute_true_mean(left, x, w):
    return stats.gamma(4, scale=0.5).expect(lambda e: INVERSES[left](2 + x + 0.4 * (e - 2) / w**0.5), ub=60)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("left", INVERSES)
@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_compressed_residuals_match_exact_smearing(left, weighted):
    data = draw_sample(np.random.default_rng(1), 50_000, left, weighted)
    m = tr.lm(f"{left} ~ x", data, weights="w" if weighted else None)
    new = pd.DataFrame({"x": [-0.8, 0, 0.5, 3], "w": [0.6, 1, 2, 9] if weighted else 1.0})
    residuals = (tr.residuals(m) * np.sqrt(data.w)).to_numpy()
    expected = [INVERSES[left](f + residuals / w**0.5).mean() for f, w in zip(tr.predict(m, new), new.w, strict=True)]
    actual = tr.predict(m, new, **MEAN_OPTIONS)
    assert_allclose(actual, expected, rtol=1e-6)
    assert len(get_residual_distribution(m).nodes) < 600
    assert_allclose(actual[1:3], [compute_true_mean(left, *row) for row in new[1:3].to_numpy()], rtol=0.01)


@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_square_root_inverse_is_clipped_at_zero():
    m = tr.lm("sqrt(y) ~ x", draw_sample(np.random.default_rng(2), 5000, "sqrt(y)"))
    new = {"x": [-9, -4.2, -3.5, -2, -1.5]}
    expected = [INVERSES["sqrt(y)"](fit + tr.residuals(m)).mean() for fit in tr.predict(m, new)]
    actual = tr.predict(m, new, interval="confidence", **MEAN_OPTIONS)
    assert_allclose(actual.fit, expected, rtol=1e-6)
    assert ((actual.lwr >= 0) & (actual.lwr <= actual.fit) & (actual.fit <= actual.upr)).all()


def test_tied_residuals_are_summarised_exactly():
    y = np.tile([1.0, 4.0, 4.0, 25.0], 500)
    assert_allclose(tr.fitted(tr.lm("y^0.3 ~ 1", {"y": y}), **MEAN_OPTIONS), y.mean(), rtol=1e-12)


@pytest.mark.parametrize("left", ["log(y)", "sqrt(y)", "1/y"])
def test_intercept_only_smearing_equals_sample_mean_and_error(left):
    y = np.random.default_rng(3).lognormal(size=60)
    actual = tr.predict(tr.lm(f"{left} ~ 1", {"y": y}), se_fit=True, **MEAN_OPTIONS).iloc[0]
    assert_allclose(actual, [y.mean(), y.std(ddof=1) / 60**0.5], rtol=1e-7)


def test_affine_left_side_needs_no_smearing_or_weights():
    data = draw_sample(np.random.default_rng(4), 50, "log(y)", weighted=True)
    new, options = {"x": [0.3]}, {"interval": "confidence", "se_fit": True}
    expected = tr.predict(tr.lm("y ~ x", data, weights="w"), new, **options)
    assert_allclose(tr.predict(tr.lm("5 - y/3 ~ x", data, weights="w"), new, **options, **MEAN_OPTIONS), expected)


def test_undefined_mean_raises():
    m = tr.lm("1/dist ~ speed", tr.datasets.load("cars"))
    with pytest.raises(tr.TransregError, match=r"mean of dist does not exist for 1 row \(1\).*median"):
        tr.predict(m, {"speed": [4, 20]}, **MEAN_OPTIONS)


def test_smearing_requires_weights_and_zero_weight_gives_nan():
    data = draw_sample(np.random.default_rng(5), 30, "log(y)", weighted=True)
    data.loc[3, "w"], data.loc[5, "x"] = 0, np.nan
    m = tr.lm("log(y) ~ x", data, weights="w", na_action="exclude")
    with pytest.raises(tr.TransregError, match="Pass weights="):
        tr.predict(m, {"x": [1]}, **MEAN_OPTIONS)
    with pytest.warns(tr.TransregWarning, match=r"weight of zero.*1 row \(3\)"):
        actual = tr.fitted(m, **MEAN_OPTIONS)
    assert actual.index[actual.isna()].tolist() == [3, 5]
    assert_allclose(actual.dropna(), tr.fitted(tr.lm("log(y) ~ x", data.drop(3), weights="w"), **MEAN_OPTIONS))
    assert tr.compare(m).to_frame().rmse.notna().all()  # the warning was not cached in the model


@pytest.mark.parametrize("left", INVERSES)
def test_prediction_interval_has_nominal_coverage(left):
    rng, hits = np.random.default_rng(6), []
    for _ in range(300):
        data = draw_sample(rng, 240, left, skewed=False)
        actual = tr.predict(tr.lm(f"{left} ~ x", data[:40]), data[40:], scale="original", interval="prediction")
        hits.append(data.y[40:].between(actual.lwr, actual.upr).mean())
    assert 0.94 < np.mean(hits) < 0.96


@pytest.mark.parametrize("left", ["log(y)", "1/y", "sqrt(y)"])
def test_intercept_only_interval_solves_hall_equation(left):
    y = np.random.default_rng(3).lognormal(0, 0.5, 60)
    actual = tr.predict(tr.lm(f"{left} ~ 1", {"y": y}), interval="confidence", **MEAN_OPTIONS).iloc[0]
    mean, error = y.mean(), y.std(ddof=1) / 60**0.5
    power = {"log(y)": 0, "1/y": -1, "sqrt(y)": 0.5}[left]
    t = -special.boxcox(actual[["lwr", "upr"]].to_numpy() / mean, power) * mean / error
    skewness = np.mean((y - mean) ** 3) / 60**2 / error**3
    assert_allclose(t + skewness * (t**2 / 3 + 1 / 6) + skewness**2 * t**3 / 27, stats.t.ppf([0.975, 0.025], 59))


def test_low_weight_row_under_skew_has_coverage_above_90_percent():
    """The documented hard case. A symmetric interval falls short of the mean 9% of the time, and covers 91%."""
    rng, new, truth = np.random.default_rng(8), {"x": [0.5], "w": [0.5]}, compute_true_mean("log(y)", 0.5, 0.5)
    models = (tr.lm("log(y) ~ x", draw_sample(rng, 250, "log(y)", True), weights="w") for _ in range(600))
    actual = pd.concat(tr.predict(m, new, interval="confidence", **MEAN_OPTIONS) for m in models)
    assert (actual.upr < truth).mean() < 0.065
    assert 0.90 < ((actual.lwr < truth) & (truth < actual.upr)).mean() < 0.96


@pytest.mark.parametrize(("left", "weighted"), [("log(y)", False), ("log(y)", True), ("1/y", True)])
def test_mean_interval_coverage_and_error_match_simulation(left, weighted):
    rng, new = np.random.default_rng(7), {"x": [0.5, 1.0], "w": [1.5, 2.5] if weighted else [1, 1]}
    truth = [compute_true_mean(left, *row) for row in zip(new["x"], new["w"], strict=True)]
    models = (
        tr.lm(f"{left} ~ x", draw_sample(rng, 250, left, weighted), weights="w" if weighted else None)
        for _ in range(600)
    )
    fit, low, high, error = np.transpose(
        [tr.predict(m, new, interval="confidence", se_fit=True, **MEAN_OPTIONS) for m in models]
    )
    assert_allclose(((truth > low.T) & (truth < high.T)).mean(axis=0), 0.95, atol=0.025)
    assert_allclose(np.sqrt((error**2).mean(axis=1)), fit.std(axis=1), rtol=0.08)
    assert_allclose(fit.mean(axis=1), truth, rtol=0.01)
