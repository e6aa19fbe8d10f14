"""The bar of `y ~ x | firm + year`, and the absorbed factors after it.

They follow the term algebra, except that `a^b` means `a:b`, as in fixest, and that they keep their written order.
"""

from dataclasses import replace

from transreg.errors import FormulaError
from transreg.formula.algebra import (
    DOT,
    DotDefinition,
    TermExpansion,
    is_computed_variable,
    is_offset,
    is_random_term,
    list_leaves,
)
from transreg.formula.ast import Call, Chain, Formula, Node, Number, Parens

AbsorbedFactors = tuple[tuple[Node, ...], ...]  # each factor is the interaction of its variables


def split_at_bar(formula: Formula) -> tuple[Formula, Node | None]:
    """Return `formula` without its bar, and the node after the bar or None. The or in `a > 1 | b > 1` is no bar."""
    right = formula.right
    if not isinstance(right, Chain) or right.operators[0] != "|" or is_computed_variable(right):
        return formula, None
    if len(right.operands) > 2:
        message = "a formula has one bar. Join absorbed factors with +, as in y ~ x | firm + year."
        raise FormulaError(message, formula.text, right.operands[2].span)
    return replace(formula, right=right.operands[0]), right.operands[1]


def expand_absorbed_factors(after_bar: Node, text: str, old_factors: AbsorbedFactors | None = None) -> AbsorbedFactors:
    """Return the factors named by `after_bar`, a node of `text`. In an update, a dot expands to `old_factors`."""
    for leaf in list_leaves(after_bar):
        if is_offset(leaf):
            message = "an offset belongs before the bar, as in y ~ x + offset(z) | firm."
        elif leaf == DOT and old_factors is None:
            message = "after the bar, a dot only has a meaning in update. Name the factors to absorb."
        elif isinstance(leaf, Call) and leaf.function == "[":
            message = "slopes are not absorbed. Write a slope for each group before the bar, as in y ~ x:factor(g) | g."
        else:
            continue
        raise FormulaError(message, text, leaf.span)
    variables = tuple(dict.fromkeys(node for factor in old_factors or () for node in factor))
    dot = DotDefinition(variables, tuple(tuple(map(variables.index, factor)) for factor in old_factors or ()))
    expansion = TermExpansion(Formula(None, _replace_carets_with_colons(after_bar), text), dot)
    for node in filter(is_random_term, expansion.variables):
        raise FormulaError("a random-effect term cannot be absorbed. Write y ~ x + (1 | g) in lmer.", text, node.span)
    return tuple(tuple(expansion.variables[index] for index in sorted(term)) for term in expansion.terms)


def _replace_carets_with_colons(node: Node) -> Node:
    match node:
        case Chain((_, Number()), ("^",)):
            return node
        case Chain(operands, operators) if not is_computed_variable(node):
            return Chain(
                tuple(map(_replace_carets_with_colons, operands)),
                (":",) if "^" in operators else operators,
                span=node.span,
            )
        case Parens(inner):
            return replace(node, inner=_replace_carets_with_colons(inner))
    return node
