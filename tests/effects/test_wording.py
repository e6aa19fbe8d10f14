"""Sentences and advice that depend on the form of the model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr

CARS, AIR = tr.datasets.load("mtcars"), tr.datasets.load("airquality")


@pytest.mark.parametrize("left", ["mpg", "1/mpg"])
def test_indicator_change_is_from_0_to_1(left):
    actual = tr.interpret(tr.lm(f"{left} ~ am", CARS))
    assert "higher for am = 1 than for am = 0" in str(actual)
    inverse = (lambda y: y) if left == "mpg" else (lambda y: 1 / y)
    means = inverse(inverse(CARS.mpg).groupby(CARS.am).mean())
    assert_allclose(actual.to_frame().estimate, means[1] - means[0])


def test_change_wider_than_data_range_is_flagged_and_not_default():
    x = np.linspace(100, 103, 20)
    y = x**2 * np.exp(np.resize([0.01, -0.01], 20))
    m = tr.lm("log(y) ~ log(x)", {"x": x, "y": y})
    (row,) = tr.interpret(m).to_frame().itertuples()
    assert (row.change, row.estimate) == ("+1%", pytest.approx(1.01 ** np.polyfit(np.log(x), np.log(y), 1)[0]))
    assert "range" not in str(tr.interpret(m))
    assert "more than the whole fitted range of x, 100 to 103" in str(tr.interpret(m, {"x": "x2"}))


@pytest.mark.parametrize("left", ["log(Ozone)", "1/Ozone", "-1/Ozone"])
def test_advice_names_untransformed_response_variable(left):
    """The Box-Cox power is about 0.2, which is above all of these."""
    advice = tr.diagnose(tr.lm(f"{left} ~ Temp + Wind", AIR)).to_frame().set_index("check").advice
    assert advice["normality"].startswith("Try a higher power of Ozone: suggest(m)")


def test_boxcox_of_log_response_mentions_original_variable():
    assert "For powers of mpg itself" in str(tr.boxcox(tr.lm("log(mpg) ~ wt", CARS)))


def test_missing_likelihood_is_explained():
    data = CARS.assign(y=CARS.hp - CARS.hp.min())
    models = tr.lm("sqrt(y) ~ wt", data), tr.lm("sqrt(y) ~ disp", data)
    with pytest.warns(tr.TransregWarning, match=r"no likelihood on this scale for sqrt\(y\): .* ranked by aic"):
        tr.compare(*models)
    assert "aicc is NA, since sqrt(y) has no likelihood" in str(tr.suggest(models[0]))
