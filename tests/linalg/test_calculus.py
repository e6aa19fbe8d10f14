"""Numerical derivatives and roots, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from transreg.linalg.calculus import differentiate_numerically, find_bracketed_root


@pytest.mark.parametrize(
    ("function", "derivative", "x"),
    [
        (np.log, np.reciprocal, 10.0 ** np.arange(-7, 10)),
        (np.exp, np.exp, np.linspace(-50, 50, 11)),
        (lambda x: np.abs(x - 1), lambda x: np.sign(x - 1), np.array([0.99, 0.9999, 1.0001, 1.01])),
        (lambda x: np.tanh(x - 2000), lambda x: np.cosh(x - 2000) ** -2, np.linspace(1998, 2002, 9)),
        (lambda x: np.array([x**2, x**3]), lambda x: np.array([2 * x, 3 * x**2]), np.array([-1, np.nan, 2])),
    ],
    ids=["domain boundary", "steep", "kink", "large offset", "matrix output"],
)
def test_numerical_derivative_matches_closed_form(function, derivative, x):
    assert_allclose(differentiate_numerically(function, x), derivative(x), rtol=1e-8)


def test_root_is_found_with_bracket_in_either_order():
    actual = find_bracketed_root(np.exp, np.array([2.0, 5, 100]), np.array([0.0, 3, 0]), np.array([3.0, 0, 3]))
    assert_allclose(actual, [np.log(2), np.log(5), np.nan], rtol=1e-11)
