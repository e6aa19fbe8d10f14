"""Assertion helpers shared by all tests. Import them with `from helpers import assert_close`."""

import inspect

import numpy as np
import pandas as pd

import transreg as tr

_NOT_VERBS = {"lmer", "lm", "glm", "gam", "design", "data_file", "newey_west", "register", "measure", "quantiles"}


def list_public_verbs():
    """Return the set of names of the public functions that take a model."""
    return {name for name in tr.__all__ if inspect.isfunction(getattr(tr, name))} - _NOT_VERBS


def assert_close(actual, expected, rtol=1e-9, atol=0.0):
    """Assert that two array-likes are equal within `atol + rtol * |expected|`. None, as R's NA in JSON, equals NaN."""
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=rtol, atol=atol)


def assert_same_fit(actual, expected, rtol=1e-9):
    """Assert that two models have the same coefficient names, estimates, variances and row count."""
    pd.testing.assert_series_equal(tr.coef(actual), tr.coef(expected), rtol=rtol, atol=0)
    assert_close(np.diag(tr.vcov(actual)), np.diag(tr.vcov(expected)), rtol=rtol)
    assert tr.nobs(actual) == tr.nobs(expected)
