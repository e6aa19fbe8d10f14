"""`grepl`, `replace`, `choose` and `dnorm` compared with R, and the hints for other packages' functions."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg.transforms.foreign_function_hints import _HINT_BY_FUNCTION
from transreg.transforms.registry import FUNCTIONS

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/language.json").read_text("utf-8"))
MPG = tr.datasets.load("mpg")


@pytest.mark.parametrize("call", RECORDED["values"])
def test_function_values_match_r(call):
    actual = tr.design(f"~ 0 + as.numeric({call})", RECORDED["data"]).matrix(RECORDED["data"])
    assert_allclose(actual.iloc[:, 0], np.array(RECORDED["values"][call], float), rtol=1e-13)


@pytest.mark.parametrize("term", ["dnorm(displ, 3, 2)", "dnorm(displ, log = TRUE)", "choose(displ, 3)"])
def test_slopes_match_finite_differences_of_predictions(term):
    model, x_values = tr.lm(f"hwy ~ {term}", MPG), np.array([2.2, 4.5])
    difference = model.predict({"displ": x_values + 1e-5}) - model.predict({"displ": x_values - 1e-5})
    assert_allclose(tr.slopes(model, "displ", {"displ": x_values})["estimate"], difference / 2e-5, rtol=1e-7)


@pytest.mark.parametrize(
    ("term", "hint"),
    [
        ("s(displ)", "ns(displ, df = 4)"),
        ("mgcv::s(log(displ), k = 5)", "ns(log(displ), df = 4)"),
        ("rcs(displ, 4)", "ns(displ, df = k - 1)"),
        ("te(displ, cty)", "gam"),
        ("Q('displ')", "back-quotes"),
        ("center(displ)", "scale(displ, scale = FALSE)"),
        ("Surv(displ, cyl)", "Survival"),
        ("C(drv, Treatment('f'))", "relevel"),
        ("s()", "ns(x, df = 4)"),
        ("grepl('(', drv)", "fixed = TRUE"),
        ("grepl('[[a', drv)", "unterminated"),
        ("grepl(drv, 'f')", "comes first"),
        ("replace(displ, cty > 20, cty)", "ifelse"),
        ("replace(displ, 1:3, 0)", "condition"),
        ("replace(factor(drv), cty > 20, 'x')", "not a level"),
    ],
)
def test_error_message_suggests_alternative(term, hint):
    with pytest.raises(tr.FormulaError) as caught:
        tr.lm(f"hwy ~ {term}", MPG)
    assert hint in str(caught.value)


@pytest.mark.parametrize(
    ("function", "alternative"),
    [
        ("SSlogis", "quasibinomial"),
        ("stats::SSmicmen", 'link="inverse"'),
        ("SSasymp", "curve_fit"),
        ("nls", "curve_fit"),
        ("loess", "ns(displ, df = 4)"),
        ("Surv", "lifelines"),
    ],
)
def test_unsupported_function_names_alternative_instead_of_similar_spelling(function, alternative):
    with pytest.raises(tr.FormulaError, match=f"{function} is not offered") as caught:
        tr.lm(f"hwy ~ {function}(displ, Asym, xmid, scal)", MPG)
    assert alternative in str(caught.value)
    assert "Did you mean" not in str(caught.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("[[]", "["),
        ("[a&&|]", "&|a"),
        ("[~~||]", "|~"),
        ("[+--]", ",-"),
        ("[^]a-c[]", "&,-|~"),
        ("[[:alpha:]-]", "-ab"),
    ],
)
def test_set_operators_are_literal_in_bracket_expressions(pattern, expected):
    characters = np.array(list("[]&,-|~ab"))
    is_match = tr.model_matrix(f"~ 0 + as.numeric(grepl('{pattern}', s))", {"s": characters}).iloc[:, 0] == 1
    assert "".join(characters[is_match]) == expected


def test_hints_do_not_shadow_registered_or_env_functions():
    assert not _HINT_BY_FUNCTION.keys() & FUNCTIONS.keys()
    assert tr.nobs(tr.lm("hwy ~ s(displ)", MPG, env={"s": np.sqrt})) == len(MPG)


def test_cut_by_period_supports_right_closed_intervals():
    data = {"day": np.array(["2020-01-01", "2020-01-15", "2020-02-01", "2020-03-01", "2020-03-02"], "M8[D]")}
    actual = tr.design("~ 0 + cut(day, 'month', labels = FALSE, right = TRUE)", data).matrix(data)
    assert_allclose(actual.iloc[:, 0], [np.nan, 1, 1, 2, 3])
