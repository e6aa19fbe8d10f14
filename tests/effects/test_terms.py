"""predict(type="terms") with missing values, and with a selection of terms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr


def test_missing_value_gives_nan_only_in_its_terms():
    """R 4.5: predict(m, airquality[4:6, ], type = "terms")."""
    air = tr.datasets.load("airquality")
    m = tr.lm("log(Ozone) ~ poly(Temp, 2) + Solar.R * Wind", air)
    expected = [
        [-0.71948194, 0.59253238, -0.03920827, -0.33657248],
        [-0.91562737, np.nan, -0.10956585, np.nan],
        [-0.56999747, np.nan, -0.12464247, np.nan],
    ]
    assert_allclose(tr.predict(m, air[3:6], type="terms"), expected, atol=1e-8)
    incomplete, complete = (tr.predict(m, new, type="terms", se_fit=True) for new in (air[4:6], air[4:6].fillna(1)))
    assert_allclose(incomplete, complete.assign(**dict.fromkeys(complete.filter(like="Solar"), np.nan)))


def test_terms_argument_selects_columns():
    cars = tr.datasets.load("mtcars")
    m = tr.lm("mpg ~ wt + poly(hp, 2) + qsec", cars)
    all_terms = tr.predict(m, cars, type="terms", se_fit=True)
    selected = tr.predict(m, cars, type="terms", terms=["poly(hp,2)", "wt"], se_fit=True)
    assert selected.equals(all_terms[["poly(hp, 2)", "wt", "poly(hp, 2) se_fit", "wt se_fit"]])
    assert selected.attrs["constant"] == pytest.approx(cars["mpg"].mean())
    assert list(tr.predict(m, type="terms", terms="qsec")) == ["qsec"]
    with pytest.raises(tr.TransregError, match="no term hp"):
        tr.predict(m, type="terms", terms="hp")
    with pytest.raises(tr.TransregError, match='type="terms"'):
        tr.predict(m, terms="wt")
