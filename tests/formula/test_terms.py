import pytest

from transreg.errors import FormulaError, TransregWarning
from transreg.formula import deparse_expression, expand_terms, has_dot, parse_formula, update_formula
from transreg.formula.ast import Name


def make_names(count):
    return tuple(f"x{i}" for i in range(count))


def format_sum(count):
    return f"({' + '.join(make_names(count))})"


def test_subtracted_variables_are_listed_in_removed():
    terms = expand_terms(parse_formula("y ~ . - z - typo"), ("y", "z", "x"))
    assert (terms.variables, terms.terms, terms.removed) == ((Name("x"),), ((0,),), (Name("z"), Name("typo")))


def test_offsets_are_not_terms():
    terms = expand_terms(parse_formula("y ~ offset(a) + x + offset(a) + stats::offset(log(b)) - 1"))
    assert terms.labels == ("x",)
    assert [deparse_expression(offset) for offset in terms.offsets] == ["offset(a)", "stats::offset(log(b))"]


@pytest.mark.parametrize(
    ("text", "labels", "note"), [("y ~ x + y", ("x",), "response y"), ("y ~ 1*x + z", ("z",), "1 * x gives no terms")]
)
def test_dropped_term_adds_note(text, labels, note):
    terms = expand_terms(parse_formula(text))
    assert terms.labels == labels
    assert note in terms.notes[0]


def test_has_dot_ignores_dots_in_calls_and_names():
    assert [has_dot(parse_formula(text)) for text in ("y ~ (.)^2", "y ~ log(.)", "y ~ a.b")] == [True, False, False]


def test_squared_dot_accepts_single_column():
    assert expand_terms(parse_formula("y ~ .^2"), ("y", "x")).labels == ("x",)


def test_cached_expansion_preserves_spans():
    assert [expand_terms(parse_formula(text)).variables[0].span for text in ("y~x", "y ~ x")] == [(2, 3), (4, 5)]


def test_with_terms_reindexes_variables():
    terms = expand_terms(parse_formula("y ~ a + b*c + offset(w) - 1"))
    reduced = terms.with_terms(terms.terms[2:])
    assert (reduced.variable_labels, reduced.terms) == (("b", "c"), ((1,), (0, 1)))
    assert reduced.to_text() == "y ~ c + b:c + offset(w) - 1"


@pytest.mark.parametrize(
    ("text", "span_text", "hint"),
    [
        ("y ~ x + x^2", "x^2", "I(x^2)"),
        ("y ~ x**2", "x**2", "I(x^2)"),
        ("y ~ (x)^2", "(x)^2", "I((x)^2)"),
        ("y ~ (x - 1)^2", "(x - 1)^2", "I((x - 1)^2)"),
        ("y ~ a:log(x)^0.5", "log(x)^0.5", "I(log(x)^0.5)"),
        ("y ~ 2^x", "2^x", "I(2^x)"),
        ("y ~ (a + b)^2.5", "2.5", "whole number"),
        ("y ~ (a + b)^k", "k", "whole number"),
        ("y ~ z + x > 10", "z + x > 10", "I(x > 10)"),
        ("y ~ x * a & b", "x * a & b", "I("),
        ("y ~ !t + x", "!t + x", "I(!t)"),
        ("y ~ x:(1 | g)", "(1 | g)", "cannot interact"),
        ("y ~ 2*x", "2", "I(2 * x)"),
        ("y ~ x/2", "2", "I(x/2)"),
        ("y ~ 1/x", "1/x", "I(1/x)"),
        ("y ~ x - 2", "2", "I("),
        ("y ~ 2", "2", "not a term"),
        ("y ~ NA", "NA", "not a term"),
        ("y ~ 'a b'", "'a b'", "`a b`"),
        ("y ~ z - offset(x)", "offset(x)", "offset(-x)"),
        ("y ~ -offset(a + b)", "offset(a + b)", "offset(-(a + b))"),
        ("y ~ z*offset(x)", "offset(x)", "cannot interact"),
        ("y ~ offset(a, b)", "offset(a, b)", "one argument"),
        ("offset(y) ~ x", "offset(y)", "right side"),
        (". ~ x", ".", "update"),
    ],
)
def test_invalid_term_error_has_span_and_hint(text, span_text, hint):
    with pytest.raises(FormulaError) as caught:
        expand_terms(parse_formula(text))
    assert text[slice(*caught.value.span)] == span_text
    assert hint in caught.value.message


@pytest.mark.parametrize(
    ("right", "columns", "count"),
    [(format_sum(2000), 0, 2000), (".", 5000, 5000), (".^2", 100, 5050), (f"{format_sum(10)}^1e9", 0, 1023)],
    ids=["typed", "dot", "pairs", "all orders"],
)
def test_large_formulas_expand(right, columns, count):
    assert len(set(expand_terms(parse_formula(f"y ~ {right}"), make_names(columns)).labels)) == count


@pytest.mark.parametrize(
    ("right", "columns"),
    [
        (f"{format_sum(30)}^30", 0),
        ("*".join(make_names(30)), 0),
        (".", 10_001),
        (".:.", 5000),
        (".^12:.^12", 12),
        ("/".join(make_names(2000)), 0),
    ],
    ids=["power", "product", "dot", "pairs", "repeats", "nested"],
)
def test_expansion_over_term_limit_is_rejected(right, columns):
    with pytest.raises(FormulaError, match="terms"):
        expand_terms(parse_formula(f"y ~ {right}"), make_names(columns))


def test_update_removes_an_offset_of_the_old_formula_only():
    old = expand_terms(parse_formula("y ~ x + offset(w)"))
    assert update_formula(old, ". ~ . - offset(w)") == "y ~ x"
    with pytest.raises(FormulaError, match="cannot be subtracted"):
        update_formula(old, ". ~ . - offset(v)")


@pytest.mark.parametrize("name", ["None", "True", "False"])
def test_update_retains_column_named_like_python_constant(name):
    updated = update_formula(expand_terms(parse_formula("y ~ ."), ("y", name)), ". ~ . + z")
    assert expand_terms(parse_formula(updated)).labels == (name, "z")


def test_update_warns_when_response_is_dropped_from_terms():
    with pytest.warns(TransregWarning, match="response"):
        assert update_formula(expand_terms(parse_formula("y ~ x + z")), "z ~ .") == "z ~ x"


def test_update_rejects_left_dot_without_response():
    with pytest.raises(FormulaError, match="no response"):
        update_formula(expand_terms(parse_formula("~ x")), "log(.) ~ .")


def test_update_rejects_result_over_length_limit():
    with pytest.raises(FormulaError, match="too long"):
        update_formula(expand_terms(parse_formula("y ~ ."), make_names(1000)), f". ~ f({', '.join('.' * 1000)})")


@pytest.mark.parametrize(
    ("right", "labels"),
    [
        ("wt * (hp > 150)", ("wt", "hp > 150", "wt:hp > 150")),
        ("hp > 150", ("hp > 150",)),
        ("(!am) * wt", ("!am", "wt", "!am:wt")),
        ("(am & vs) + wt", ("am & vs", "wt")),
        ("wt * carb %% 2", ("wt", "carb%%2", "wt:carb%%2")),
        ("wt + ((hp + wt > 150))", ("wt", "hp + wt > 150")),
        ("(am == 1 | hp > 150)", ("am == 1 | hp > 150",)),
        ("poly(wt, 2)[,1] + C(g,,1)", ("poly(wt, 2)[, 1]", "C(g, , 1)")),
    ],
)
def test_a_computed_value_is_one_variable_as_in_r(right, labels):
    terms = expand_terms(parse_formula(f"mpg ~ {right}"))
    assert terms.labels == labels
    assert expand_terms(parse_formula(terms.to_text())).labels == labels


def test_dot_includes_column_named_like_response_function():
    assert expand_terms(parse_formula("scale(y) ~ ."), ("y", "scale", "x")).labels == (
        "scale",
        "x",
    )  # R drops it silently
