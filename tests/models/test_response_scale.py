"""Analysis of the formula's left side as a monotone function, and prediction through its inverse."""

import pickle
from dataclasses import dataclass

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg.models.response_inversion import find_log_response, get_response_scale
from transreg.transforms.derivative import differentiate_expression
from transreg.transforms.expression import as_numbers, evaluate_expression
from transreg.transforms.registry import FUNCTIONS

RNG = np.random.default_rng(0)
Y = RNG.uniform(0.05, 0.95, 40)
DATA = {"y": Y, "x": RNG.normal(size=40), "text": [repr(float(y)) for y in Y]}
INF = np.inf

# Maps each invertible left side to the limits of its inverse at -inf and +inf.
INVERSE_LIMITS = {
    "3 - 2*y": (INF, -INF),
    "log(y)": (0, INF),
    "log10(y + 5)": (-5, INF),
    "log(1 - y, 0.5)": (-INF, 1),
    "log1p(y)": (-1, INF),
    "scale(log(y))": (0, INF),
    "log(as.numeric(text))": (0, INF),
    "1/y": (INF, 0),
    "-1/sqrt(y)": (0, INF),
    "y^2": (0, INF),
    "(y - 2)^2": (2, -INF),
    "(y - 2)^-1": (2, -INF),
    "(y - 0.5)^3": (-INF, INF),
    "2^y": (-INF, INF),
    "atan(y)": (-INF, INF),
    "acos(y)": (1, -1),
    "asin(sqrt(y))": (0, 1),
    "qnorm(y, lower.tail = FALSE)": (1, 0),
    "boxcox(y, -0.5)": (0, INF),
    "boxcox(y, 1e-9)": (0, INF),
    "yeojohnson(y - 0.5, 2.5)": (-INF, INF),
    "log(y/(1 - y))": (0, 1),
    "sqrt(y) + sqrt(y + 1)": (0, INF),
    "sign(y - 0.5)*log1p(abs(y - 0.5))": (-INF, INF),
    "y + y^2": (-0.5, INF),
    "custom(y)": (-INF, INF),
}


def fit_response(left_side):
    return tr.lm(f"{left_side} ~ x", DATA, env={"custom": np.cbrt})


@pytest.mark.parametrize("left_side", INVERSE_LIMITS)
@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_inverse_round_trips_and_stays_in_domain(left_side):
    model = fit_response(left_side)
    scale, response = (
        pickle.loads(pickle.dumps(get_response_scale(model))),
        (tr.fitted(model) + tr.residuals(model)).to_numpy(),
    )
    assert_allclose(scale.apply_inverse(response), Y, rtol=1e-11)
    assert_allclose(scale.apply_inverse(np.array([-INF, INF, np.nan])), [*INVERSE_LIMITS[left_side], np.nan], atol=1e-9)
    assert scale.is_increasing == (INVERSE_LIMITS[left_side][0] < INVERSE_LIMITS[left_side][1])
    assert_allclose(
        scale.compute_slope(Y), (scale.apply_forward(Y + 1e-6) - scale.apply_forward(Y - 1e-6)) / 2e-6, rtol=1e-7
    )
    actual = tr.predict(model, {"x": [-300, 0, 300]}, scale="original", interval="prediction")
    assert ((actual.lwr <= actual.fit) & (actual.fit <= actual.upr)).all()


@pytest.mark.parametrize(
    "left_side",
    ["y/x", "abs(y - 0.5)", "(y - 0.5)^2", "1/(y - 0.5)", "round(y, 6)", "I(y > 0.5)", "pmax(y, 0.3)", "sin(9*y)"],
)
def test_non_monotone_or_multivariable_response_is_rejected(left_side):
    with pytest.raises(tr.TransregError, match="cannot be undone"):
        tr.fitted(fit_response(left_side), scale="original")


def test_numerical_inverse_preserves_relative_precision_of_small_values():
    logits = np.array([-600.0, -40, -3])
    assert_allclose(
        get_response_scale(fit_response("log(y/(1 - y))")).apply_inverse(logits), 1 / (1 + np.exp(-logits)), rtol=1e-11
    )


def test_zero_weight_rows_do_not_select_inverse_branch():
    model = tr.lm("y^2 ~ 1", {"y": [-3, -4, 1], "w": [1, 1, 0]}, weights="w")
    assert_allclose(tr.fitted(model, scale="original"), -(12.5**0.5))


@pytest.mark.parametrize(
    ("left_side", "base", "label"),
    [
        ("log(y)", np.e, "y"),
        ("100*log10(y/7)", 10**0.01, "y"),
        ("log(1/y, 2)", 0.5, "y"),
        ("boxcox(y, 0)", np.e, "y"),
        ("log1p(y)", np.e, "y + 1"),
        ("log(y/x^2)", np.e, "y/x^2"),
    ],
)
def test_log_response_reports_base_and_label(left_side, base, label):
    assert find_log_response(fit_response(left_side)) == (pytest.approx(base), label)


def test_log_nested_in_nonlinear_function_is_not_log_response():
    assert find_log_response(fit_response("sqrt(log(y + 1))")) is None


def test_registered_transform_inverse_hook_is_used(monkeypatch):
    call_sizes = []

    @dataclass(frozen=True)
    class Cube(tr.Transform):
        @classmethod
        def learn(cls, x):
            return cls()

        def apply(self, x):
            return x**3

        def inverse(self, u):
            call_sizes.append(len(u))
            return np.cbrt(u)

    monkeypatch.setitem(FUNCTIONS, "cube", None)
    tr.register("cube")(Cube)
    model = fit_response("cube(y + 1)")
    assert_allclose(tr.fitted(model, scale="original"), np.cbrt(tr.fitted(model)) - 1, rtol=1e-14)
    assert call_sizes == [40]


MPMATH_FUNCTIONS = {
    **{f"{name}(y)": getattr(mpmath, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh")},
    **{f"{name}(y)": getattr(mpmath, name) for name in ("tanh", "asinh", "atanh", "expm1", "log1p", "log10", "gamma")},
    "acosh(1 + y)": lambda y: mpmath.acosh(1 + y),
    "y^y / log2(y)": lambda y: y**y / mpmath.log(y, 2),
    "log(3, y) - atan2(y, y^2 + 1)": lambda y: mpmath.log(3, y) - mpmath.atan2(y, y**2 + 1),
    "pnorm(y, 1, 2) * plogis(y)": lambda y: mpmath.ncdf(y, 1, 2) / (1 + mpmath.exp(-y)),
    "qnorm(y) + qlogis(y)": lambda y: mpmath.sqrt(2) * mpmath.erfinv(2 * y - 1) + mpmath.log(y / (1 - y)),
    "sqrt(pmax(y - 0.5, 0)) + floor(9*y) + y %% 0.3": lambda y: mpmath.sqrt(max(y - 0.5, 0)) + y,
    "ifelse(y > 0.5, log(y - 0.5), -y)": lambda y: mpmath.log(y - 0.5) if y > 0.5 else -y,
    "yeojohnson(y - 0.5, 0)": lambda y: mpmath.log(y + 0.5) if y > 0.5 else -((1.5 - y) ** 2) / 2,
    "custom(y / 1000)": lambda y: mpmath.cbrt(y / 1000),
}


@pytest.mark.parametrize("expression", MPMATH_FUNCTIONS)
def test_derivatives_match_mpmath(expression):
    expr = fit_response(f"I({expression})").design.response.expr
    with np.errstate(all="ignore"):
        actual = as_numbers(evaluate_expression(differentiate_expression(expr, "y"), {"y": Y[:8]}))
    assert_allclose(actual, [float(mpmath.diff(MPMATH_FUNCTIONS[expression], y)) for y in Y[:8].tolist()], rtol=1e-10)


def test_indicator_of_a_factor_is_its_own_response():
    data = tr.datasets.load("mtcars")
    assert tr.avg_predictions(tr.lm("i(am) ~ wt", data)).to_frame()["estimate"].item() == pytest.approx(13 / 32)
