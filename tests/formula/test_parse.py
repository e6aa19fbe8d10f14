import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from transreg.errors import FormulaError, TransregError
from transreg.formula import (
    deparse_expression,
    deparse_formula,
    expand_terms,
    format_label,
    parse_expression,
    parse_formula,
)
from transreg.formula.ast import Call, Chain, Keyword, Name, Number, String, Unary, walk_tree
from transreg.formula.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_TOKENS

a, b, c = Name("a"), Name("b"), Name("c")


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("a - b + c", Chain((a, b, c), ("-", "+"))),
        ("a**b^c", Chain((a, Chain((b, c), ("^",))), ("^",))),
        ("-a^b", Unary("-", Chain((a, b), ("^",)))),
        ("-a:b", Chain((Unary("-", a), b), (":",))),
        ("a + !b > c", Chain((a, Unary("!", Chain((b, c), (">",)))), ("+",))),
        ("a<-b", Chain((a, Unary("-", b)), ("<",))),
        ("p::f(a, k = b)", Call("p::f", (a, b), (None, "k"))),
        ("np.log()", Call("np.log", (), ())),
        ("\ufeffa\n\u00a0+ # why\n\tb\u200b", Chain((a, b), ("+",))),
        ("3L", Number(3, True)),
        ("1.5L", Number(1.5)),
        ("3000000000L", Number(3e9)),
        ("0x10", Number(16)),
        ("5.e-1", Number(0.5)),
        ("1e999", Keyword("Inf")),
        ("0x" + "f" * 300, Keyword("Inf")),
        (r"'it\'s \x41\101\u00e9\U{1F600}\\ # \n'", String("it's AAé😀\\ # \n")),
        ("''", String("")),
        ("True", Keyword("TRUE")),
        ("None", Keyword("NULL")),
        ("NA_real_", Keyword("NA")),
        ("`TRUE`", Name("TRUE")),
        ("`a ~ (b)`", Name("a ~ (b)")),
        *((name, Name(name)) for name in ("T", "pi", ".", "Sepal.Length", ".x", "_id", "größe", "体重", "आयु", "in")),
    ],
)
def test_parse_expression_builds_expected_tree(text, tree):
    assert parse_expression(text) == tree


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 / y~x ** 2*z", "1/y ~ x^2 * z"),
        ("~ a%in%b + I(x %% 2)", "~a %in% b + I(x%%2)"),
        ("`y`~`a b`+`if`+`.1`+_a+`a\\`b`", "y ~ `a b` + `if` + `.1` + `_a` + `a\\`b`"),
        ("y~f(1e-03,100000,100000L,1.50,123456789012345678)", "y ~ f(0.001, 1e+05, 100000L, 1.5, 123456789012345678)"),
        (r"y~f('é\t\1\u7f\u85')", r'y ~ f("é\t\001\177\u0085")'),
        ("y~f('k'=True)", "y ~ f(k = TRUE)"),
    ],
)
def test_deparse_formula_uses_r_spacing_and_quoting(text, expected):
    assert deparse_formula(parse_formula(text)) == expected


def test_label_omits_integer_suffix():
    assert format_label(parse_expression("f(2L, 100000L)")) == "f(2, 100000)"


def test_node_spans_index_source_text():
    text = "y ~  f( -`a b` ,k='s') ^ (2)"
    span_texts = [text[slice(*node.span)] for node in walk_tree(parse_formula(text).right)]
    assert span_texts == [text[5:], "f( -`a b` ,k='s')", "-`a b`", "`a b`", "'s'", "(2)", "2"]


@pytest.mark.parametrize(
    ("text", "span_text", "hint"),
    [
        ("", "", "empty"),
        ("y + x", "y + x", "needs a ~"),
        ("y = x", "=", "as in y ~ x"),
        ("y ~", "", "y ~ 1"),
        ("y ~ x ~ z", "~", "only one ~"),
        ("log(y ~ x", "~", "inside brackets"),
        ("y ~ x +", "+", "nothing follows"),
        ("y ~ x + * z", "*", "between + and *"),
        ("* y ~ x", "*", "missing before"),
        ("y ~ poly(x, 2", "(", "never closed"),
        ("y ~ log(x))", ")", "closes nothing"),
        ("y ~ f(x + , 1)", ",", "between + and ,"),
        ("y ~ a, b", ",", "Join terms with +"),
        ("y ~ I(g == 'a)", "'", "never closed"),
        ("y ~ `a b", "`", "never closed"),
        ("y ~ ``", "``", "cannot be empty"),
        (r"y ~ f('\d')", r"\d", "not an escape"),
        (r"y ~ f('\0')", r"\0", "not an escape"),
        ("y ~ cut(x, [1, 2])", "[", "c(1, 2)"),
        ("y ~ x[1", "[", "never closed"),
        ("y ~ f(x[1)]", ")", "closes nothing"),
        ("y ~ df$x", "$", "write x for df$x"),
        ("y ~ {x}", "{", "I(...)"),
        ("y ~ I(x % 2)", "%", "%%"),
        ("y ~ I(x // 2)", "//", "%/%"),
        ("y ~ I(a && b)", "&&", "write &"),
        ("y ~ I(a || b)", "||", "write |"),
        ("y ~ x |> log()", "|>", "no pipe"),
        ("y ~ I(a + b = 2)", "=", "=="),
        ("y ~ I(a =< 2)", "=<", "<="),
        ("y ~ I(1 < x <= 5)", "<=", "&"),
        ("y ~ I(a and b)", "and", "&"),
        ("y ~ I(a > 1 or b)", "or", "|"),
        ("y ~ I(not a)", "not", "!"),
        ("y ~ I(g in c(1))", "in", "%in%"),
        ("y ~ I(1 if a else 0)", "if", "ifelse"),
        ("y ~ I(if (a) 1 else 0)", "if", "ifelse"),
        ("y ~ body mass index + x", "body mass index", "`body mass index`"),
        ("y ~ 2x", "2x", "`2x`"),
        ("y ~ log(x).mean()", ".mean", "no methods"),
        ("y ~ log(x) z", "z", "operator"),
        ("y ~ a::b", "::", "one :"),
        ("y ~ a::b + c", "::", "one :"),
        ("y ~ I(g == \u201ca\u201d)", "\u201c", "straight quote"),
        ("y ~ a \u2212 1", "\u2212", "Type -"),
        ("y \uff5e x", "\uff5e", "Type ~"),
        ("y ~ x\u00b2", "\u00b2", "I(x^2)"),
        ("y ~ x;", ";", "back-quotes"),
        ("y ~ x\x00", "\x00", "U+0000"),
    ],
)
def test_syntax_error_has_span_and_hint(text, span_text, hint):
    with pytest.raises(FormulaError) as caught:
        parse_formula(text)
    assert text[slice(*caught.value.span)] == span_text
    assert hint in caught.value.message


@pytest.mark.parametrize(("text", "hint"), [("g = 'a'", "=="), ("~w", "no ~"), (" ", "empty"), (None, "must be text")])
def test_invalid_expression_raises_with_hint(text, hint):
    with pytest.raises(TransregError, match=hint):
        parse_expression(text)


@pytest.mark.parametrize(("value", "hint"), [(None, "NoneType"), (["y"], "list"), ({"y": [1]}, "comes first")])
def test_non_string_formula_is_rejected(value, hint):
    with pytest.raises(TransregError, match=hint):
        parse_formula(value)


@pytest.mark.parametrize(("before", "after"), [("(", ")"), ("f(", ")"), ("-", ""), ("!", ""), ("x^", "")])
def test_nesting_is_limited(before, after):
    def build_nested_formula(depth):
        return f"y ~ I({before * (depth - 1)}x{after * (depth - 1)})"

    deepest = expand_terms(parse_formula(build_nested_formula(MAX_DEPTH)))
    assert deparse_expression(pickle.loads(pickle.dumps(deepest)).variables[0]) == build_nested_formula(MAX_DEPTH)[4:]
    for depth in (MAX_DEPTH + 1, 3000):
        with pytest.raises(FormulaError, match="nested"):
            parse_formula(build_nested_formula(depth))


@pytest.mark.parametrize("right", ["x" * MAX_CHARACTERS, "(" * MAX_TOKENS], ids=["characters", "tokens"])
def test_length_is_limited(right):
    with pytest.raises(TransregError, match="too long"):
        parse_formula("y ~ " + right)


def test_threads_do_not_share_text():
    texts = [f"y ~ f('{i}')" + " + x" * 100 for i in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert [deparse_formula(formula) for formula in pool.map(parse_formula, texts)] == [
            t.replace("'", '"') for t in texts
        ]
