"""Tests and intervals keep their nominal level when a Box-Cox power or a breakpoint is estimated."""

import numpy as np
import pytest
from scipy import optimize, special

import transreg as tr

CARS = tr.datasets.load("cars")


def test_median_standard_error_matches_delta_method_on_joint_likelihood():
    x, y = CARS["speed"].to_numpy(float), CARS["dist"].to_numpy(float)
    model = tr.lm("boxcox(dist) ~ speed", CARS)
    row_count = len(y)

    def compute_negative_log_likelihood(a, b, log_sigma, power):
        errors = (special.boxcox(y, power) - a - b * x) / np.exp(log_sigma)
        return errors @ errors / 2 + row_count * log_sigma - (power - 1) * np.log(y).sum()

    estimates = np.array(
        [*tr.coef(model), np.log(tr.deviance(model) / row_count) / 2, tr.boxcox(tr.lm("dist ~ speed", CARS)).estimate]
    )
    steps = np.eye(4) * 1e-4
    hessian = [
        [
            sum(
                i * j * compute_negative_log_likelihood(*(estimates + i * column_step + j * row_step))
                for i in (-1, 1)
                for j in (-1, 1)
            )
            for column_step in steps
        ]
        for row_step in steps
    ]
    covariance = np.linalg.inv(np.array(hessian) / 4e-8)
    for speed in (5.0, 15.0, 25.0):
        gradient = optimize.approx_fprime(
            estimates, lambda p, speed=speed: special.inv_boxcox(p[0] + p[1] * speed, p[3])
        )
        actual = tr.predict(model, {"speed": [speed]}, scale="original", se_fit=True)["se_fit"].item()
        # Maximum likelihood divides by n where sigma divides by n - 2, which is 2% in a standard error.
        assert 0.999 < actual / np.sqrt(gradient @ covariance @ gradient) < np.sqrt(row_count / (row_count - 2)) + 0.001


@pytest.mark.filterwarnings("ignore:the HC3 standard error is NaN")  # a breakpoint adjacent to the last row
@pytest.mark.parametrize("covariance_options", [{}, {"vcov": "HC3"}])
def test_breakpoint_test_controls_type_one_error_rate(covariance_options):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(150):
        x = rng.exponential(size=80)
        linear_model = tr.lm("y ~ x", {"x": x, "y": x + rng.normal(size=80)}, **covariance_options)
        p_values.append(tr.anova(linear_model, tr.segmented(linear_model, "x")).to_frame()["Pr(>F)"].iloc[1])
    assert np.mean(np.array(p_values) < 0.05) < 0.085  # two standard errors above 5%


def test_davies_test_detects_breakpoint_and_hinge_has_no_p_value():
    linear_model = tr.lm("hwy ~ displ", tr.datasets.load("mpg"))
    segmented_model = tr.segmented(linear_model, "displ")
    table = tr.anova(linear_model, segmented_model)
    assert table.to_frame()["Pr(>F)"].iloc[1] < 1e-9
    assert "Davies" in str(table)
    assert tr.tidy(segmented_model)["p_value"].isna().tolist() == [False, False, True]
    for frame in (tr.anova(segmented_model), tr.anova(segmented_model, type=2), tr.drop1(segmented_model, test="F")):
        assert np.isnan(frame.to_frame().loc[tr.coef(segmented_model).index[-1], "Pr(>F)"])
