"""Invalid expressions raise a `TransregError` that names the cause."""

import random
import warnings

import numpy as np
import pytest

from transreg.columns import Days, Factor, Logical
from transreg.errors import DataError, FormulaError, TransregError, TransregWarning
from transreg.transforms.expression import as_value
from transreg.transforms.registry import FUNCTIONS

DATA = {
    "x": np.array([1.0, 2, 2, 5]),
    "net income": np.array([np.nan, np.inf, 0, -1]),
    "s": as_value(("a", "b", "a", "c")),
    "price": as_value(("1", "2.5", "?", "4")),
    "g": Factor(np.array([0, 1, 1, -1]), ("u", "v")),
    "t": Logical(np.array([1, 0, np.nan, 1])),
    "day": Days(np.arange(4.0), True),
}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("X", r"no column named X\. Did you mean x\?"),
        ("net_income", "Did you mean `net income`"),
        ("weight", "The columns are x, `net income`"),
        ("plyo(x, 2)", r"Did you mean poly\?"),
        ("np.lgo(x)", r"Did you mean np\.log\?"),
        ("np.load('f')", r"no function named np\.load"),
        ("utils::log(x)", "no function named utils::log"),
        ("x(1 + t)", "To multiply"),
        *((text, "choose rows with subset=") for text in ("x[1]", "x[x > 1]", "df['x']", "poly(x, 2)[1, ]")),
        ("poly(x, 2)[, 3]", "from 1 to 2"),
        ("which(x > 1)", "condition itself"),
        ("weekdays(s)", "column of dates"),
        ("format(day, '%c')", "use only %Y"),
        *(
            (f"{name}(x)", "Compute the column first")
            for name in ("rank", "cumsum", "lag", "diff", "sort", "np.cumsum")
        ),
        ("log(price)", r'price has values that are not numbers, such as "\?"'),
        ("g + 1", "needs numbers, but was given categories"),
        ("as.numeric(s)", r"as\.numeric\(factor"),
        ("g > 'u'", "without an order"),
        ("x > 'u'", "cannot compare numbers with text"),
        ("ordered(s) > 'z'", "z is not one of the ordered levels"),
        ("day > 'soon'", '"soon" is not a date'),
        *((f"day > '{word}'", f'"{word}" is not a date') for word in ("today", "now")),
        *((f"as.Date('{word}')", f'"{word}" is not a date') for word in ("today", "now")),
        ("x + 1:2", "2 values cannot be matched"),
        ("x:t", "sequence"),
        ("1:1e9", "at most 100,000"),
        ("poly(x, 3)", r"in poly\(x, 3\), .* x has 3 distinct values"),
        ("poly(x, 1.5)", "whole number"),
        ("poly(x, 2, TRUE)", "raw = TRUE"),
        ("poly(x, x, x, x, degree = 90)", "limit is 10,000"),
        ("ns(x, dff = 3)", "Did you mean df"),
        ("ns(x, knots = 7)", "between 1 and 5"),
        ("ns(0 * x)", "two distinct values"),
        ("ns(poly(x, 2), 2)", "one column"),
        ("scale(0 * x)", "scale is zero"),
        ("cut(x, c(1, 1, 2))", "not all different"),
        ("cut(x, 2, labels = 'a')", "one label for each"),
        ("relevel(g, 'w')", "The levels are u, v"),
        ("factor(s, labels = 1:2)", "2 labels for 3 levels"),
        ("C(s, contr.sum(4))", "each of the 3 levels"),
        ("C(s, 'contr.smu')", "Did you mean contr.sum"),
        ("boxcox(x)", "whole left side"),
        ("log()", "x is missing"),
    ],
)
def test_error_message_names_cause(make_data, text, message):
    with pytest.raises(FormulaError, match=message):
        make_data(DATA).learn(text)


def test_error_span_covers_failing_call(make_data):
    with pytest.raises(FormulaError) as caught:
        make_data(DATA).learn("1 + exp(log(s))")
    assert caught.value.span == (8, 14)


def test_unseen_value_raises_unless_levels_are_explicit(make_data):
    new_data = make_data({"s": as_value(("a", "z"))})
    with pytest.raises(DataError, match='s has the value "z"'):
        new_data.apply(make_data(DATA).learn("factor(s)"))
    assert new_data.apply(make_data(DATA).learn("factor(s, c('b', 'a'))")).codes.tolist() == [1, -1]


def test_factor_over_level_limit_is_rejected(make_data):
    with pytest.raises(DataError, match="id has more than 100,000 distinct values"):
        make_data({"id": np.arange(100_001.0)}, 30_000).learn("factor(id)")


@pytest.mark.parametrize(
    "values", [("3,5", "4,25"), ("1,200", "950"), ("$3", "$4.50"), ("5%", "10%"), ("1", "2", "?"), ("1", "2")]
)
def test_numeric_text_is_rejected_as_implicit_factor(make_data, values):
    data = make_data({"v": as_value(values)})
    with pytest.raises(DataError, match=r"factor\(v\)") as caught:
        data.evaluate_as_factor("v")
    assert f'"{values[-1]}"' in str(caught.value)
    assert set(data.evaluate_as_factor("as.character(v)").labels) == set(values)


@pytest.mark.parametrize("values", [("4", "f", "r"), ("0-9", "10-19"), ("1.2.3", "1.2.4"), ("1st", "2nd")])
def test_non_numeric_text_becomes_implicit_factor(make_data, values):
    assert make_data({"v": as_value(values)}).evaluate_as_factor("v").labels == values


def test_random_calls_succeed_or_raise_transreg_error(make_data):
    arguments = [*(f"`{name}`" for name in DATA), "poly(x, 2)", "scale(x)", "x * NA", "factor(x * NA)", "ordered(s)"]
    arguments += [
        "0",
        "1",
        "2",
        "3",
        "-1",
        "0.5",
        "1e300",
        "Inf",
        "NA",
        "NULL",
        "TRUE",
        "'a'",
        "1:3",
        "c()",
        "c(1, NA)",
    ]
    arguments += ["c('a', 'b')", "contr.sum", "contr.sum(3)", "rep(1, 0)"]
    operators = ["+", "^", "%%", "%in%", "<", "==", "&", ":"]
    rng, data, success_count = random.Random(0), make_data(DATA, 3), 0
    texts = [
        f"({rng.choice(arguments)}) {operator} ({rng.choice(arguments)})" for operator in operators for _ in range(60)
    ]
    for name in [*FUNCTIONS, "cbind"] * 25:
        texts.append(f"{name}({', '.join(rng.choices(arguments, k=rng.choice([1, 1, 2, 2, 3, 4])))})")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TransregWarning)
        for text in texts:
            try:
                data.evaluate_text(text)
                success_count += 1
            except TransregError:
                pass
    assert success_count > len(texts) / 10
