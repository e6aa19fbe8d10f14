"""Seeded property tests: deparsing round-trips, and random text raises nothing but `FormulaError`."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from transreg.errors import FormulaError
from transreg.formula import (
    deparse_expression,
    deparse_formula,
    expand_terms,
    parse_expression,
    parse_formula,
    update_formula,
)
from transreg.formula.ast import Call, Name, String

ATOMS = ["a", "b", "`c d`", "é", ".", "0", "1", "2", "3L", "1e-5", "'s'", "TRUE", "NULL", "offset(a)"]
OPERATORS = ["+", "+", "-", "*", "/", ":", "^", "**", "%in%", "%%", "&", "|"]
FUZZ_TOKENS = [*ATOMS, *OPERATORS, *"~~(()),=<>![]{}$%#'\"`\\ \n\u201c\u00b2\ud800", "::", "f(", "and", "not", "0x"]
COLUMNS = ("y", "a", "b", "c d")


def generate_expression(rng, depth=4):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(ATOMS)
    left, right = generate_expression(rng, depth - 1), generate_expression(rng, depth - 1)
    joined = f"{left} {rng.choice(OPERATORS)} {right}"
    others = [f"({joined})", f"{rng.choice('+-!')}{left}", f"f({left}, k={right})", f"I(({left}) < ({right}))"]
    return rng.choice([joined, joined, joined, *others])


def generate_mutated_formula(rng):
    text = f"y ~ {generate_expression(rng, 3)}"
    index = rng.randrange(len(text) + 1)
    return text[:index] + rng.choice(["", rng.choice(FUZZ_TOKENS)]) + text[index + rng.randrange(3) :]


def test_deparsed_formulas_parse_to_the_same_tree():
    rng = random.Random(1)
    for _ in range(500):
        formula = parse_formula(f"{generate_expression(rng, 2)} ~ {generate_expression(rng)}")
        assert parse_formula(deparse_formula(formula)) == formula


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text(st.characters(min_codepoint=1, exclude_categories=["Cs"]), min_size=1))
def test_any_name_or_string_round_trips(text):
    node = Call("f", (Name(text), String(text)), (None, text))
    assert parse_expression(deparse_expression(node)) == node


def test_random_text_expands_or_raises_with_valid_span(recwarn):
    rng, old, accepted_count = random.Random(2), expand_terms(parse_formula("log(y) ~ a*b + offset(a)")), 0
    for _ in range(2000):
        for text in ("".join(rng.choices(FUZZ_TOKENS, k=rng.randrange(8))), generate_mutated_formula(rng)):
            try:
                terms = expand_terms(parse_formula(text), COLUMNS)
                updated = update_formula(old, text)
            except FormulaError as error:
                assert error.text == text
                assert 0 <= error.span[0] <= len(text)
                continue
            accepted_count += 1
            assert len(expand_terms(parse_formula(terms.to_text())).terms) == len(terms.terms), text
            assert parse_formula(updated).text == updated
    assert accepted_count > 200
