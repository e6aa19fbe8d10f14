"""Constants and functions from env."""

import datetime
import math

import numpy as np
import pandas as pd
import pytest

from transreg.columns import Days, Logical
from transreg.errors import TransregError
from transreg.transforms.expression import as_constant_value, as_value

DATA = {
    "x": np.array([1, 2, 4, np.nan, 8, 9]),
    "s": as_value(("a", "b", "a", "b", np.nan, "a")),
    "t": Logical(np.array([1, 0, np.nan, 1, 1, 0])),
    "day": Days(np.arange(6.0), True),
}
NA = math.nan


def double_in_place(v):
    v *= 2
    return v


@pytest.mark.parametrize(
    ("text", "f", "expected"),
    [
        ("f(x)", double_in_place, (2.0, 4.0, 8.0, NA, 16.0, 18.0)),
        ("f(x, by = 2)", lambda v, by: v / by, (0.5, 1.0, 2.0, NA, 4.0, 4.5)),
        ("f(10, x)", np.subtract, (9.0, 8.0, 6.0, NA, 2.0, 1.0)),
        ("f(x / 8, 1)", np.round, (0.1, 0.2, 0.5, NA, 1.0, 1.1)),
        ("f(x)", np.vectorize(lambda v: v + 1), (2.0, 3.0, 5.0, NA, 9.0, 10.0)),
        ("f(s)", lambda v: v == "a", (True, False, True, False, False, True)),
        ("f(s)", lambda v: pd.Series(v).str.upper(), ("A", "B", "A", "B", NA, "A")),
        ("f(t)", lambda v: np.where(v, "yes", "no"), ("yes", "no", NA, "yes", "yes", "no")),
        ("f(t)", lambda v: ~v, (False, True, NA, False, False, True)),
        ("f(day)", lambda v: np.column_stack([v, -v]), (*map(float, range(6)), *(0.0 - k for k in range(6)))),
    ],
)
@pytest.mark.parametrize("size", [None, 1, 4])
def test_rowwise_env_function_gives_expected_values(make_data, text, f, expected, size):
    np.testing.assert_equal(
        np.array(as_constant_value(make_data(DATA, size, {"f": f}).evaluate_text(text))), np.array(expected)
    )
    assert DATA["x"][0] == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda v: v - v.mean(),
        lambda v: v / np.nanmax(v),
        lambda v: pd.Series(v).rank(),
        lambda v: pd.Series(v).shift(),
        lambda v: np.where(np.isnan(v), np.nanmean(v), v),
        lambda v: np.minimum(v, np.nanquantile(v, 0.99)),
        lambda v: v > np.nanmedian(v),
        np.cumsum,
        np.sort,
        np.gradient,
        np.fmax.accumulate,
    ],
)
def test_env_function_that_is_not_rowwise_is_rejected(make_data, f):
    with pytest.raises(TransregError, match=r"mine .* Compute the column first"):
        make_data(DATA, env={"mine": f}).learn("mine(x)")


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda v: {}["key"], "failed with KeyError"),
        (np.mean, "one value for each row"),
        (np.diff, "one value for each row"),
        (lambda v: None, "one value for each row"),
        (lambda v: v * 1j, "complex"),
        (3, "no function named f"),
    ],
)
def test_invalid_env_function_raises_with_cause(make_data, f, message):
    with pytest.raises(TransregError, match=message):
        make_data(DATA, env={"f": f}).learn("f(x)")


@pytest.mark.parametrize(
    ("env_value", "expected"),
    [
        (np.int32(3), 3.0),
        (np.array(2.5), 2.5),
        (np.True_, True),
        (range(2), (0.0, 1.0)),
        (pd.Series(["a", "b"]), ("a", "b")),
        (datetime.date(1970, 1, 3), 2.0),
        (pd.Timestamp("1970-01-02 12:00"), 1.5),
        (np.timedelta64(36, "h"), 1.5),
    ],
)
def test_env_value_converts_to_constant(make_data, env_value, expected):
    assert make_data(DATA, env={"k": env_value}).evaluate_text("k") == expected


def test_env_matrix_converts_to_contrast(make_data):
    assert make_data(DATA, env={"m": np.array([[1], [-1]])}).evaluate_text("C(s, m)").contrast.matrix == ((1,), (-1,))
