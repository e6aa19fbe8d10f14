"""The retransformed mean and its interval, for mixed-sign responses, heteroscedastic errors, poles and breakpoints."""

import numpy as np
import pytest
from scipy.special import expit

from transreg import avg_predictions, fitted, lm, load, predict, save, segmented

MEAN_OPTIONS = {"scale": "original", "target": "mean"}


def simulate_mixed_sign_data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 2, 2000)
    return {"x": x, "g": rng.choice(list("abc"), 2000), "y": 100 * (x - 0.5 + rng.normal(size=2000))}


@pytest.mark.parametrize("response", ["asinh(y)", "yeojohnson(y)"])
def test_mixed_sign_response_recovers_true_mean(response, tmp_path):
    model, new_data = lm(f"{response} ~ x", simulate_mixed_sign_data()), {"x": np.array([0.1, 1, 1.9])}
    prediction = predict(model, new_data, interval="confidence", **MEAN_OPTIONS)
    np.testing.assert_allclose(prediction["fit"], 100 * (new_data["x"] - 0.5), atol=15)
    assert (prediction["upr"] - prediction["lwr"] < 35).all()  # the untransformed fit has width 17 at the extreme x
    save(model, tmp_path / "m.json")
    np.testing.assert_allclose(
        predict(load(tmp_path / "m.json"), new_data, interval="confidence", **MEAN_OPTIONS), prediction
    )


def test_mixed_sign_group_means_equal_sample_means():
    data = simulate_mixed_sign_data()
    expected = [data["y"][data["g"] == g].mean() for g in data["g"]]
    model = lm("asinh(y) ~ g", data)
    np.testing.assert_allclose(fitted(model, **MEAN_OPTIONS), expected)
    np.testing.assert_allclose(predict(model, data, interval="confidence", **MEAN_OPTIONS)["fit"], expected)


def test_mean_interval_includes_breakpoint_uncertainty():
    """With a small constant variance, the mean is a known multiple of the median, so interval widths are similar."""
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 2, 2000)
    model = segmented(lm("log(y) ~ x", {"x": x, "y": np.exp(2 * np.maximum(x - 1, 0) + rng.normal(0, 0.1, 2000))}), "x")
    new_data = {"x": [0.9, 1.1]}
    mean, median = (
        predict(model, new_data, interval="confidence", **options) for options in (MEAN_OPTIONS, {"scale": "original"})
    )
    assert ((mean["upr"] - mean["lwr"]) / (median["upr"] - median["lwr"])).between(0.9, 1.3).all()


@pytest.mark.parametrize("power", [-0.2038761540060562, -0.3, -0.41, -0.7])
@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_prediction_beyond_boxcox_pole_is_infinite(power):
    x = np.linspace(0, 2, 30)
    model = lm(f"boxcox(y, {power}) ~ x", {"x": x, "y": np.exp(x + 0.1 * np.sin(9 * x))})
    assert predict(model, {"x": [100]}, scale="original").iloc[0] == np.inf


def test_heteroscedastic_sqrt_response_recovers_true_mean():
    rng, new_x = np.random.default_rng(2), np.array([0.1, 0.5, 0.9])
    x = rng.random(20_000)
    model = lm("sqrt(y) ~ x", {"x": x, "y": (1 + 4 * x + (0.2 + 1.3 * x) * rng.normal(size=20_000)) ** 2})
    np.testing.assert_allclose(
        predict(model, {"x": new_x}, **MEAN_OPTIONS), (1 + 4 * new_x) ** 2 + (0.2 + 1.3 * new_x) ** 2, rtol=0.03
    )


ERROR_SD_FUNCTIONS = {
    "increasing in the fitted value": lambda x, z: 0.3 + 1.2 * x,
    "increasing in another variable": lambda x, z: 0.3 + 1.2 * z,
    "U-shaped in another variable": lambda x, z: np.sqrt(0.1 + 6 * (z - 0.5) ** 2),
}


@pytest.mark.parametrize(
    ("response", "sd_pattern"),
    [
        *(("log(y)", name) for name in ERROR_SD_FUNCTIONS),
        *(("qlogis(y)", name) for name in list(ERROR_SD_FUNCTIONS)[:2]),
    ],
)
def test_mean_accounts_for_variance_outside_design_span(response, sd_pattern, tmp_path):
    """The expected mean is the integral over normal errors, computed by Gauss-Hermite quadrature."""
    rng, new_data = np.random.default_rng(3), {"x": np.array([0.1, 0.5, 0.9, 0.5]), "z": np.array([0.1, 0.5, 0.9, 0.1])}
    (x, z), error_sd, inverse = (
        rng.random((2, 20_000)),
        ERROR_SD_FUNCTIONS[sd_pattern],
        np.exp if response == "log(y)" else expit,
    )
    model = lm(
        f"{response} ~ x + z", {"x": x, "z": z, "y": inverse(4 * x - 3 + error_sd(x, z) * rng.normal(size=len(x)))}
    )
    nodes, quadrature_weights = np.polynomial.hermite_e.hermegauss(40)
    expected = (
        quadrature_weights
        @ inverse(4 * new_data["x"] - 3 + np.outer(nodes, error_sd(**new_data)))
        / quadrature_weights.sum()
    )
    prediction = predict(model, new_data, se_fit=True, **MEAN_OPTIONS)
    assert (abs(prediction["fit"] - expected) < 3 * prediction["se_fit"]).all()
    save(model, tmp_path / "m.json")
    np.testing.assert_allclose(predict(load(tmp_path / "m.json"), new_data, se_fit=True, **MEAN_OPTIONS), prediction)


def test_heteroscedastic_cell_means_extrapolate_to_unobserved_cell():
    """Three cells saturate the model, so the fourth has log(mean) = log(mean_1) + log(mean_2) - log(mean_0)."""
    rng, cell = np.random.default_rng(4), np.arange(600) % 3
    y = np.exp(cell + (0.2 + 0.4 * cell) * rng.normal(size=600))
    model, means = lm("log(y) ~ a + b", {"a": cell == 1, "b": cell == 2, "y": y}), np.bincount(cell, y) / 200
    assert predict(model, {"a": [True], "b": [True]}, **MEAN_OPTIONS).iloc[0] == pytest.approx(
        means[1] * means[2] / means[0]
    )


def test_absorbed_factor_matches_dummy_coding_under_heteroscedasticity():
    rng, g = np.random.default_rng(5), np.arange(900) % 9
    x = rng.random(900)
    data = {"x": x, "g": g, "t": x > rng.random(900), "y": np.exp(x + g / 5 + (0.2 + x) * rng.normal(size=900))}
    absorbed, dummies = (lm(f"log(y) ~ x + t {group_term}", data) for group_term in ("| g", "+ factor(g)"))
    np.testing.assert_allclose(fitted(absorbed, **MEAN_OPTIONS), fitted(dummies, **MEAN_OPTIONS), rtol=1e-6)
    means = (avg_predictions(model, "t").to_frame()[["estimate", "std_error"]] for model in (absorbed, dummies))
    np.testing.assert_allclose(*means, rtol=1e-6)


@pytest.mark.parametrize("seed", [1, 4, 7])
def test_mean_after_asinh_survives_a_far_too_steep_initial_mean(seed):
    prediction = predict(lm("asinh(y) ~ x", simulate_mixed_sign_data(seed)), {"x": [0.1, 1, 1.9]}, **MEAN_OPTIONS)
    np.testing.assert_allclose(prediction, [-40, 50, 140], atol=15)


def test_interval_of_a_skewed_mean_covers_with_50_rows():
    rng, expected, covered_count = np.random.default_rng(0), np.exp(2.8 + 1.11**2 / 2), 0
    for x in rng.random((60, 50)):
        model = lm("log(y) ~ x", {"x": x, "y": np.exp(rng.normal(1 + 2 * x, 0.3 + 0.9 * x))})
        band = predict(model, {"x": [0.9]}, interval="confidence", **MEAN_OPTIONS).iloc[0]
        covered_count += band["lwr"] <= expected <= band["upr"]
    assert covered_count >= 54
