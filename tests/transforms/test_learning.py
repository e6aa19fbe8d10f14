"""Learned state on ill-conditioned data, and the functions that R does not have."""

import mpmath
import numpy as np
import pandas as pd
import pytest

from transreg.columns import Contrast
from transreg.errors import TransregWarning
from transreg.transforms import as_contrast, build_contrast_matrix
from transreg.transforms.expression import as_value

RNG = np.random.default_rng(1)
ILL_CONDITIONED_CASES = {
    "timestamps": (1.7e9 + RNG.uniform(0, 3600, 3000), 25),
    "sorted": (np.sort(RNG.normal(size=3000)), 20),
    "skewed": (RNG.lognormal(0, 1.5, 3000), 6),
    "few values": (np.repeat(np.arange(2000.0, 2006), 500), 5),
    "tiny": (RNG.uniform(size=3000) * 1e-60, 8),
}


@pytest.mark.parametrize("size", [None, 37, 1000])
@pytest.mark.parametrize("name", ILL_CONDITIONED_CASES)
def test_poly_is_orthonormal_after_one_pass(make_data, name, size):
    x, degree = ILL_CONDITIONED_CASES[name]
    data = make_data({"x": x}, size)
    basis = np.vstack([np.full(len(x), len(x) ** -0.5), data.evaluate_text(f"poly(x, {degree})").values])
    np.testing.assert_allclose(basis @ basis.T, np.eye(degree + 1), atol=1e-9)
    assert data.pass_count == 1


def test_transforms_share_passes(make_data):
    data = make_data({"x": np.arange(50.0)})
    data.learn("cbind(poly(x, 2), ns(x, 3), scale(x), x - median(x))")
    assert data.pass_count == 1


@pytest.mark.parametrize("text", ["poly(x, 3)", "ns(x, 4)", "bs(x, 5)", "scale(cbind(x, x))"])
def test_learning_ignores_values_that_are_not_finite(make_data, text):
    x = np.arange(20.0) ** 2
    with_non_finite = make_data({"x": np.r_[np.nan, np.inf, -np.inf, x]}, 3).evaluate_text(text).values
    np.testing.assert_allclose(with_non_finite[:, 3:], make_data({"x": x}).evaluate_text(text).values, atol=1e-12)
    assert np.isnan(with_non_finite[:, 0]).all()
    assert not np.isfinite(with_non_finite[:, :3]).any()


def test_b_splines_sum_to_one_and_are_exactly_zero_elsewhere(make_data):
    x = 1.7e9 + np.random.default_rng(2).uniform(0, 1e6, 20_000)
    basis = make_data({"x": x}, 6000).evaluate_text("bs(x, 40, intercept = TRUE)").values
    np.testing.assert_allclose(basis.sum(axis=0), 1, atol=1e-13)
    assert (basis != 0).sum(axis=0).max() == 4


def test_bs_warns_beyond_the_training_range(make_data):
    expr = make_data({"x": [1, 2, 3, 4]}).learn("bs(x)")
    with pytest.warns(TransregWarning, match="x goes beyond .* 1 to 4"):
        make_data({"x": [5]}).apply(expr)


def test_df_below_minimum_is_increased_with_warning(make_data):
    with pytest.warns(TransregWarning, match="so 3 is used"):
        assert len(make_data({"x": [1, 2, 3, 4]}).evaluate_text("bs(x, 2)").labels) == 3


@pytest.mark.parametrize("power", [-1, 0, 1e-12, 0.5, 2 - 1e-12, 2])
def test_power_transforms_match_high_precision_values(make_data, power):
    def compute_exact_boxcox(x, k):
        with mpmath.workdps(50):
            return float((mpmath.mpf(x) ** k - 1) / k if k else mpmath.log(x))

    data = make_data({"x": [0.25, 1, 30]}, env={"k": power})
    expected = [compute_exact_boxcox(x, power) for x in (0.25, 1, 30)]
    np.testing.assert_allclose(data.evaluate_text("boxcox(x, k)"), expected, rtol=1e-14)
    expected = [-compute_exact_boxcox(1.75, 2 - power), 0, compute_exact_boxcox(30, power)]
    np.testing.assert_allclose(data.evaluate_text("yeojohnson(x - 1, lambda = k)"), expected, rtol=1e-14)


def test_hinge_is_positive_part_and_propagates_nan(make_data):
    np.testing.assert_array_equal(make_data({"x": [1, 6, np.nan]}).evaluate_text("hinge(x, 4)"), [0, 2, np.nan])


@pytest.mark.parametrize(
    ("python", "r"),
    [
        ("np.log(x) + numpy.exp(x) + math.sqrt(x)", "log(x) + exp(x) + sqrt(x)"),
        ("np.power(x, 2) + x**3 + np.square(x)", "x^2 + x^3 + x^2"),
        ("np.where(x > 2, np.pi, np.maximum(x, 2))", "ifelse(x > 2, pi, pmax(x, 2))"),
        ("np.clip(x, 2, 3) - np.mean(x)", "pmin(pmax(x, 2), 3) - mean(x)"),
        ("stats::poly(x, 1, raw=True) * splines::ns(x, 1)", "poly(x, 1, raw = TRUE) * ns(x, 1)"),
    ],
)
def test_qualified_function_names_match_r_names(make_data, python, r):
    data = make_data({"x": [1, 2, 5]})
    np.testing.assert_array_equal(data.evaluate_text(f"as.numeric({python})"), data.evaluate_text(f"as.numeric({r})"))


def test_columns_shadow_env_and_env_shadows_constants(make_data):
    assert make_data({"T": [5], "x": [1]}, env={"x": 100, "pi": 3}).evaluate_text("T + x + pi + F") == [9]


def test_column_does_not_shadow_contrast_name_in_c(make_data):
    assert make_data({"g": [1, 2], "sum": [3, 4]}).evaluate_text("C(g, sum)").contrast == Contrast("contr.sum")


def test_a_long_sum_does_not_recurse(make_data):
    assert make_data({"x": [1]}).evaluate_text("+".join(["x"] * 2000)) == [2000]


def test_replace_undefined_distinguishes_undefined_from_missing(make_data):
    data = make_data({"x": [-1, np.nan], "s": as_value(("?", "1"))})
    np.testing.assert_array_equal(data.apply(data.learn("log(x)"), replace_undefined=True), [1, np.nan])
    with pytest.warns(TransregWarning, match=r'"\?"'):
        np.testing.assert_array_equal(data.apply(data.learn("as.numeric(s)"), replace_undefined=True), [np.nan, 1])


def test_contrast_frame_preserves_column_count_and_names():
    matrix, labels = build_contrast_matrix(as_contrast(pd.DataFrame({"trend": [-1, 0, 1]})), ("a", "b", "c"))
    assert (matrix.tolist(), labels) == ([[-1], [0], [1]], ("trend",))
