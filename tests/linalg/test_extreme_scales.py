"""Rescaling a column leaves the test statistics unchanged, or raises an error that names the column."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MTCARS = tr.datasets.load("mtcars")
FITS = {
    "lm": lambda data: tr.lm("mpg ~ wt + factor(am)", data),
    "absorbed": lambda data: tr.lm("mpg ~ wt | cyl", data),
    "gaussian": lambda data: tr.glm("mpg ~ wt", data),
    "gamma": lambda data: tr.glm("mpg ~ wt", data, "Gamma"),
    "inverse gaussian": lambda data: tr.glm("mpg ~ wt", data, "inverse.gaussian"),
}


@pytest.mark.parametrize("kind", FITS)
@pytest.mark.parametrize(("column", "scale"), [("mpg", 1e-160), ("mpg", 1e-200), ("mpg", 1e-310), ("wt", 1e-310)])
def test_underflowing_column_raises_error_with_its_name(kind, column, scale):
    with pytest.raises(tr.DataError, match=f"values of {column} are too small"):
        FITS[kind](MTCARS.assign(**{column: MTCARS[column] * scale}))


@pytest.mark.parametrize("kind", FITS)
@pytest.mark.parametrize(("column", "scale"), [("mpg", 1e-35), ("mpg", 1e35), ("wt", 1e-200), ("wt", 1e200)])
def test_statistics_are_scale_invariant(kind, column, scale):
    actual = tr.tidy(FITS[kind](MTCARS.assign(**{column: MTCARS[column] * scale})))["statistic"]
    assert np.isfinite(actual).all()
    assert_allclose(actual, tr.tidy(FITS[kind](MTCARS))["statistic"], rtol=1e-6)


@pytest.mark.parametrize("kind", ["lm", "absorbed"])
@pytest.mark.parametrize("scale", [1e200, 3e306])
def test_overflowing_response_raises_error_without_runtime_warning(kind, scale):
    with pytest.raises(tr.DataError, match="too large"):
        FITS[kind](MTCARS.assign(mpg=MTCARS["mpg"] * scale))
