"""Precedence, deparsing, terms and updates, compared with R's recorded results for the same text."""

import json
from functools import reduce
from pathlib import Path

from transreg.formula import (
    deparse_expression,
    expand_terms,
    format_label,
    parse_expression,
    parse_formula,
    update_formula,
)
from transreg.formula.ast import Call, Chain, Parens, Unary

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "formulas.json").read_text(encoding="utf-8"))


def format_grouping(node):
    match node:
        case Chain():
            steps = zip(node.operators, node.operands[1:], strict=True)
            return reduce(
                lambda left, step: f"[{step[0]} {left} {format_grouping(step[1])}]",
                steps,
                format_grouping(node.operands[0]),
            )
        case Unary():
            return f"[{node.operator} {format_grouping(node.operand)}]"
        case Parens():
            return f"[( {format_grouping(node.inner)}]"
        case Call():
            return f"[{node.function} {' '.join(map(format_grouping, node.arguments))}]"
    return deparse_expression(node)


def test_operator_precedence_matches_r():
    for case in RECORDED["expressions"]:
        assert format_grouping(parse_expression(case["text"])) == case["grouping"], case["text"]


def test_deparse_matches_r():
    for case in RECORDED["expressions"]:
        assert deparse_expression(parse_expression(case["text"])) == case["deparsed"], case["text"]


def test_term_labels_and_order_match_r():
    for case in RECORDED["terms"]:
        terms = expand_terms(parse_formula(case["text"]), tuple(RECORDED["columns"]))
        # R keeps a repeated response among its terms, and drops it when it builds the matrix.
        expected = [name for name in case["labels"] if not (terms.response and name == format_label(terms.response))]
        assert (list(terms.labels), terms.intercept) == (expected, case["intercept"]), case["text"]


def test_update_formula_matches_r(recwarn):
    for case in RECORDED["updates"]:
        assert update_formula(expand_terms(parse_formula(case["old"])), case["new"]) == case["updated"], case
    assert all("gives no terms" in str(warning.message) for warning in recwarn)
