import math
import subprocess
import sys

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from transreg.linalg.distributions import compute_f_p_value, compute_t_p_value


def compute_exact_f_tail(statistic, df1, df2):
    with mpmath.workdps(60):
        return float(mpmath.betainc(df2 / 2, df1 / 2, 0, df2 / (df2 + df1 * mpmath.mpf(statistic)), regularized=True))


@pytest.mark.parametrize("df", [0.5, 1, 2, 2.7, 5, 30, 281, 4000])
def test_t_tail_matches_mpmath(df):
    statistics = [0, 1e-9, 0.01, -0.5, 1, 2, -3.5, 8, 20, 35]
    expected = [compute_exact_f_tail(mpmath.mpf(t) ** 2, 1, df) for t in statistics]
    assert_allclose(compute_t_p_value(np.array(statistics), df), expected, rtol=3e-13)
    assert_allclose(compute_t_p_value(np.array(statistics), np.full(10, df)), expected, rtol=3e-13)


def test_t_tail_limits():
    assert_allclose(compute_t_p_value(np.array([1.0, 30]), math.inf), [math.erfc(t / 2**0.5) for t in (1, 30)], 1e-12)
    assert compute_t_p_value(1e200, 1) == pytest.approx(2e-200 / math.pi, rel=1e-12, abs=0)
    assert_array_equal(compute_t_p_value(np.array([0, np.inf, np.nan]), 4), [1, 0, np.nan])
    assert np.isnan(compute_t_p_value(1.0, np.array([0, -1, np.nan]))).all()


@pytest.mark.parametrize("df1", [1, 2, 3, 18, 499])
@pytest.mark.parametrize("df2", [1, 6.5, 2000])
def test_f_tail_matches_mpmath(df1, df2):
    for statistic in (1e-6, 0.7, 1.3, 6):
        expected = compute_exact_f_tail(statistic, df1, df2)
        assert compute_f_p_value(statistic, df1, df2) == pytest.approx(expected, rel=1e-11, abs=0)


def test_small_fit_and_summary_import_no_scipy_subpackage():
    code = (
        "import sys, transreg as tr; str(tr.lm('mpg ~ ns(wt, 3) + log(hp)', tr.datasets.load('mtcars')).summary()); "
        "print([name for name in ('scipy.linalg', 'scipy.special', 'scipy.sparse') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
