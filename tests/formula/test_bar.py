import pytest

from transreg import FormulaError
from transreg.formula import expand_terms, parse_formula, update_formula


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ x | firm + year", "y ~ x | firm + year"),
        ("y ~ a*b | region^year + firm", "y ~ a + b + a:b | region:year + firm"),
        ("y ~ x | a^b^c", "y ~ x | a:b:c"),
        ("y ~ x - 1 | firm + firm", "y ~ x | firm"),
        ("y ~ 1 | firm", "y ~ 1 | firm"),
        ("y ~ x | 0", "y ~ x"),
        ("y ~ . | firm", "y ~ x + z | firm"),
        ("y ~ x + offset(z) | firm + (x^2 > 1)", "y ~ x + offset(z) | firm + (x^2 > 1)"),
        ("y ~ x > 1 | z > 1", "y ~ (x > 1 | z > 1)"),
    ],
)
def test_terms_expand_before_and_after_bar(formula, expected):
    assert expand_terms(parse_formula(formula), ("y", "x", "firm", "z")).to_text() == expected


def test_dot_expansion_excludes_absorbed_columns():
    assert (
        expand_terms(parse_formula("y ~ .|a^b"), ("y", "x", "a", "b", "z")).format_with_dot_expanded()
        == "y ~ x + z | a^b"
    )


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . + z", "y ~ x + z | firm + year"),
        ("log(.) ~ z", "log(y) ~ z | firm + year"),
        (". ~ log(.)", "y ~ log(x) | firm + year"),
        (". ~ . | . - year + a^b", "y ~ x | firm + a:b"),
        (". ~ . | state", "y ~ x | state"),
        (". ~ . | 0", "y ~ x"),
    ],
)
def test_update_retains_or_replaces_absorbed_factors(change, expected):
    assert update_formula(expand_terms(parse_formula("y ~ x | firm + year")), change) == expected


def test_update_rejects_removing_absorbed_factor_before_bar():
    with pytest.raises(FormulaError, match="after the bar"):
        update_formula(expand_terms(parse_formula("y ~ x | firm + year")), ". ~ . - year")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | g + (1 | h)", "random-effect term"),
        ("y ~ x | g | h", "one bar"),
        ("y ~ x | g[x]", "slopes are not absorbed"),
        ("y ~ x | g + offset(z)", "before the bar"),
        ("y ~ x | .", "Name the factors"),
    ],
)
def test_invalid_bar_raises_formula_error(formula, message):
    with pytest.raises(FormulaError, match=message):
        expand_terms(parse_formula(formula))
