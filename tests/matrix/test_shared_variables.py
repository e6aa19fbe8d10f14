"""Variables without learned state are compiled once, and recompiled when a type or a function differs."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg.transforms.registry import FUNCTIONS

X, Y = np.array([1.0, 2, 4, 8, 9]), np.array([3.0, 1, 4, 1, 5])


def fit_slope(formula, x=X, **options):
    return tr.coef(tr.lm(formula, {"x": x, "y": Y}, **options)).iloc[1]


def test_fits_share_variables_but_not_values():
    first, second = (tr.lm("y ~ log(x)", {"x": x, "y": Y}) for x in (X, X + 1))
    assert first.design.variables[0] is second.design.variables[0]
    assert_allclose(tr.coef(second), np.polyfit(np.log(X + 1), Y, 1)[::-1])


def test_env_and_register_override_cached_function(monkeypatch):
    assert_allclose(fit_slope("y ~ sqrt(x)"), np.polyfit(np.sqrt(X), Y, 1)[0])
    assert_allclose(fit_slope("y ~ sqrt(x)", env={"sqrt": np.square}), np.polyfit(X**2, Y, 1)[0])
    monkeypatch.setitem(FUNCTIONS, "sqrt", FUNCTIONS["log"])
    assert_allclose(fit_slope("y ~ sqrt(x)"), np.polyfit(np.log(X), Y, 1)[0])


def test_name_may_be_column_and_then_constant():
    tr.lm("y ~ I(x^k)", {"x": X, "y": Y, "k": np.ones(5)})
    for k in (2, 3):
        assert_allclose(fit_slope("y ~ I(x^k)", env={"k": k}), np.polyfit(X**k, Y, 1)[0])


def test_column_type_and_contrasts_are_checked_in_every_fit():
    fit_slope("y ~ x")
    assert_allclose(fit_slope("y ~ x", list("aabbb")), Y[2:].mean() - Y[:2].mean())
    with pytest.raises(tr.FormulaError, match="contrasts apply to factors"):
        fit_slope("y ~ x", contrasts={"x": "contr.sum"})


def test_cache_holds_no_column():
    model = tr.lm("y ~ expm1(x)", pd.DataFrame({"x": X, "y": Y}))
    column = weakref.ref(model.get_fitting_data().source.cached_columns["x"])
    del model
    gc.collect()
    assert column() is None
