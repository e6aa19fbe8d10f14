"""The instrument clause `| x ~ z` of a formula, in fixest's syntax."""

from dataclasses import replace
from typing import NamedTuple

from transreg.errors import FormulaError
from transreg.formula.algebra import DOT, DotDefinition, TermExpansion, is_offset, is_random_term, list_leaves
from transreg.formula.ast import Chain, Formula, Node
from transreg.formula.deparse import format_term

type TermNodes = tuple[Node, ...]  # a term, as the variables that it multiplies


class InstrumentClause(NamedTuple):
    """The `endogenous` terms and the `excluded` instruments."""

    endogenous: tuple[TermNodes, ...]
    excluded: tuple[TermNodes, ...]

    @property
    def variables(self) -> tuple[Node, ...]:
        """The distinct variables of the excluded instruments."""
        return tuple(dict.fromkeys(node for term in self.excluded for node in term))

    def is_endogenous(self, term: TermNodes) -> bool:
        return frozenset(term) in map(frozenset, self.endogenous)

    def to_text(self) -> str:
        return " ~ ".join(" + ".join(":".join(map(format_term, term)) for term in side) for side in self)


def split_instrument_clause(formula: Formula) -> tuple[Formula, InstrumentClause | None]:
    """Return `formula` with the endogenous terms first among its terms, and its instrument clause or None."""
    right = formula.right
    if not (isinstance(right, Chain) and right.operators[0] == "~"):
        return formula, None
    before_tilde, instruments = right.operands
    assert isinstance(before_tilde, Chain)
    exogenous, *after_bar, endogenous = before_tilde.operands
    clause = InstrumentClause(*(_expand_side(side, formula.text) for side in (endogenous, instruments)))
    structural: Node = Chain((endogenous, exogenous), ("+",), span=before_tilde.span)
    if after_bar:
        structural = Chain((structural, *after_bar), ("|",) * len(after_bar), span=before_tilde.span)
    return replace(formula, right=structural), clause


def _expand_side(side: Node, text: str) -> tuple[TermNodes, ...]:
    """Return the terms of one `side` of the clause."""
    for leaf in list_leaves(side):
        if leaf == DOT or is_offset(leaf):
            message = "the endogenous terms and instruments must be named, and cannot be a dot or an offset."
            raise FormulaError(message, text, leaf.span)
    expansion = TermExpansion(Formula(None, side, text), DotDefinition((), ()))
    if not expansion.terms or not expansion.intercept or any(map(is_random_term, expansion.variables)):
        message = "name one or more terms here, as in y ~ w | x ~ z. Anything else belongs before the first bar."
        raise FormulaError(message, text, side.span)
    return tuple(tuple(expansion.variables[index] for index in sorted(term)) for term in expansion.terms)
