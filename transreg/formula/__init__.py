"""The formula language: parsing text to syntax trees and ordered terms, and deparsing. No module here reads data."""

from transreg.formula.ast import Formula, Node
from transreg.formula.deparse import deparse_expression, deparse_formula, format_label, format_term
from transreg.formula.parse import parse_expression, parse_formula
from transreg.formula.terms import Terms, expand_terms, has_dot
from transreg.formula.update import update_formula

__all__ = [
    "Formula",
    "Node",
    "Terms",
    "deparse_expression",
    "deparse_formula",
    "expand_terms",
    "format_label",
    "format_term",
    "has_dot",
    "parse_expression",
    "parse_formula",
    "update_formula",
]
