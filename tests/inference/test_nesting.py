"""The comparability and nesting checks of anova."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from transreg import TransregError, TransregWarning, anova, datasets, lm
from transreg.submodels import nesting

CARS = datasets.load("mtcars").assign(
    g=lambda frame: frame.cyl.astype("category"), year=lambda frame: frame.qsec + 2000
)


def is_tested(*models):
    table = anova(*models)
    tested = bool(table.to_frame()["F"].notna().iloc[-1])
    assert tested == ("has no F test" not in str(table))
    return tested


@pytest.mark.parametrize(
    ("small", "large", "nested"),
    [
        ("wt", "ns(wt, 3)", True),
        ("cyl", "g", True),
        ("1", "0 + g", True),
        ("0", "0 + wt", True),
        ("0 + wt", "poly(wt, 2)", True),
        ("offset(2 * hp) + wt", "wt + hp", True),
        ("year + I(year^2) + I(year^3)", "poly(qsec, 4)", True),
        ("I(wt + hp)", "wt + hp", True),
        ("offset(log(hp)) + wt", "wt + hp", False),
        ("log(wt)", "poly(wt, 6)", False),
        ("ns(wt, 2)", "ns(wt, 3)", False),
        ("1", "0 + wt + hp", False),
        ("I(wt + 1e-7 * drat)", "wt + hp", False),
    ],
)
@pytest.mark.parametrize("weights", [None, "carb - 1"])
def test_nesting_is_detected(small, large, nested, weights, monkeypatch, set_block_rows):
    set_block_rows(8)
    monkeypatch.setattr(
        nesting, "_MAX_GATHERED_ROWS", 0
    )  # models that share a source must not need row pairing in memory
    assert is_tested(*(lm(f"mpg ~ {right}", CARS, weights=weights) for right in (small, large))) == nested


def test_orthogonal_design_is_not_reported_as_nested():
    """The residuals of each model are orthogonal to the other's columns, since no factor has any effect."""
    data = pd.DataFrame({"a": list("pq" * 6), "b": list("sstt" * 3), "c": list("kkkkllllmmmm")})
    data["y"] = [1, 2, 2, 1] * 3
    assert not is_tested(lm("y ~ a", data), lm("y ~ b + c", data))
    assert not is_tested(lm("y ~ I(a == 'p')", data), lm("y ~ I(a == 'p' & b == 's' | a == 'q' & b == 's') + c", data))


def test_nesting_compares_data_and_not_column_names():
    small = lm("mpg ~ wt", CARS)
    assert is_tested(small, lm("mpg ~ wt + hp", CARS.assign(wt=CARS.wt * 1000)))
    assert is_tested(small, lm("mpg ~ ns(weight, 2)", CARS.rename(columns={"wt": "weight"})))
    assert is_tested(small, lm("mpg ~ ns(wt, 2)", CARS.iloc[::-1]))
    assert not is_tested(small, lm("mpg ~ wt + hp", CARS.assign(wt=np.log(CARS.wt))))
    assert not is_tested(small, lm("mpg ~ wt + hp", CARS.assign(mpg=CARS.mpg.to_numpy()[::-1])))
    assert not is_tested(small, lm("mpg ~ wt", CARS.assign(wt=CARS.g)))


def test_unpairable_large_sources_have_no_test(monkeypatch):
    monkeypatch.setattr(nesting, "_MAX_GATHERED_ROWS", 0)
    table = anova(lm("mpg ~ wt", CARS), lm("mpg ~ ns(weight, 2)", CARS.rename(columns={"wt": "weight"})))
    assert "fitted to other data" in str(table)


def test_shared_columns_are_nested_without_training_data():
    for pair in (("poly(wt, 2)", "poly(wt, 3)"), ("wt:g + wt", "g * wt + hp")):
        small, large = (lm(f"mpg ~ {right}", CARS) for right in pair)
        assert is_tested(replace(small, fitting_data=None), replace(large, fitting_data=None))


def test_anova_rejects_permuted_weights_and_changed_response():
    with pytest.raises(TransregError, match="weights"):
        anova(lm("mpg ~ wt", CARS, weights="hp"), lm("mpg ~ wt + g", CARS, weights=CARS.hp.to_numpy()[::-1]))
    with pytest.raises(TransregError, match="values of log"):
        anova(lm("log(mpg + k) ~ wt", CARS, env={"k": 1}), lm("log(mpg + k) ~ wt + hp", CARS, env={"k": 2}))
    with pytest.raises(TransregError, match="rows"):
        anova(lm("y ~ 1", {"y": [4, 7, 5]}), lm("y ~ x", {"y": [5, 6, 5], "x": [1, 2, 4]}))


def test_equivalent_parametrisations_have_zero_difference():
    with pytest.warns(TransregWarning, match="no coefficient"):
        aliased = lm("mpg ~ cyl + wt + g", CARS)
    assert anova(lm("mpg ~ g + wt", CARS), aliased).to_frame().loc["2", ["Df", "Sum of Sq"]].tolist() == [0, 0]
