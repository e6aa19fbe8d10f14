"""R's `update.formula`: a new formula defined in terms of an old one."""

from dataclasses import replace

from transreg.errors import FormulaError, warn
from transreg.formula.algebra import DOT, DotDefinition, TermExpansion, list_leaves
from transreg.formula.ast import Call, Chain, Formula, Name, Node, Parens, Unary, get_children, walk_tree
from transreg.formula.bar import expand_absorbed_factors, split_at_bar
from transreg.formula.deparse import deparse_expression
from transreg.formula.instruments import split_instrument_clause
from transreg.formula.limits import MAX_CHARACTERS
from transreg.formula.parse import parse_formula
from transreg.formula.terms import Terms, expand_terms, expand_with_dot

_OPERATORS_BY_PRECEDENCE = ("|", "&", "!", "< <= > >= == !=", "+ -", "* /", "%", ":", "sign", "^")


def update_formula(old: Terms, new: str) -> str:
    """Return the text of the formula `new`, with a dot on either side replaced by that side of `old`.

    The absorbed factors are retained unless `new` has a bar. After the bar, a dot denotes them and 0 denotes none.
    The instruments are retained unless `new` has its own.

    >>> from transreg.formula import expand_terms, parse_formula
    >>> update_formula(expand_terms(parse_formula("y ~ a*b")), "log(.) ~ . - a:b + z")
    'log(y) ~ a + b + z'
    """
    change, instruments = split_instrument_clause(parse_formula(new))
    change, after_bar = split_at_bar(change)
    absorbed = old.absorbed if after_bar is None else expand_absorbed_factors(after_bar, new, old.absorbed)
    _check_expanded_length(old, change)
    formula = Formula(_update_response(old, change), _substitute_dots_in_calls(change.right, old), new)
    terms = expand_with_dot(formula, _build_dot_definition(old), absorbed)
    for node in terms.removed:
        if (node,) in absorbed and node not in old.variables and after_bar is None:
            message = (
                f"{deparse_expression(node)} is absorbed, so it is removed after the bar: . ~ . | . - "
                f"{deparse_expression(node)}."
            )
            raise FormulaError(message, new, node.span)
    for note in terms.notes:
        warn(note)
    return replace(terms, instruments=instruments or old.instruments).to_text()


def _build_dot_definition(old: Terms) -> DotDefinition:
    """Return the right side of `old` as the definition of a dot.

    R crosses terms in their written order, so that order is used whenever `old.text` still expands to `old`.
    """
    original = parse_formula(old.text)
    if expand_terms(original, old.dot_columns) != old:
        random_terms = tuple((len(old.variables) + index,) for index in range(len(old.random)))
        return DotDefinition(old.variables + old.random, old.terms + random_terms, old.has_constant, old.offsets)
    column_dot = DotDefinition(tuple(map(Name, old.dot_columns)), tuple((i,) for i in range(len(old.dot_columns))))
    expansion = TermExpansion(Formula(None, _get_structural_side(original), original.text), column_dot)
    return DotDefinition(tuple(expansion.variables), tuple(map(tuple, expansion.terms)), old.has_constant, old.offsets)


def _get_structural_side(formula: Formula) -> Node:
    """Return the right side of `formula` with its endogenous terms, and without absorbed factors or instruments."""
    return split_at_bar(split_instrument_clause(formula)[0])[0].right


def _check_expanded_length(old: Terms, change: Formula) -> None:
    """Raise a `FormulaError` if substituting `old` for the dots in `change` would exceed `MAX_CHARACTERS`."""
    call_dot_count = sum(_count_dots(leaf) for leaf in list_leaves(change.right) if leaf != DOT)
    left_length = (
        _count_dots(change.left) * len(deparse_expression(old.response)) if change.left and old.response else 0
    )
    if call_dot_count * len(old.to_text()) + left_length > MAX_CHARACTERS:
        message = f"with its dots written out, this formula is too long: the limit is {MAX_CHARACTERS:,} characters."
        raise FormulaError(message, change.text, change.right.span)


def _count_dots(node: Node) -> int:
    return sum(part == DOT for part in walk_tree(node))


def _update_response(old: Terms, change: Formula) -> Node | None:
    if change.left is None or change.left == DOT:
        return old.response
    if old.response is not None:
        return _substitute_dots(change.left, old.response)
    if DOT in walk_tree(change.left):
        raise FormulaError("the old formula has no response for the dot. Name one.", change.text, change.left.span)
    return change.left


def _substitute_dots_in_calls(node: Node, old: Terms) -> Node:
    """Replace each dot inside a call in `node` by the right side of `old`, as arithmetic. Other dots remain terms."""
    if isinstance(node, Call) and DOT in walk_tree(node):
        return _substitute_dots(node, _get_structural_side(parse_formula(old.to_text())))
    return _replace_children(node, tuple(_substitute_dots_in_calls(child, old) for child in get_children(node)))


def _substitute_dots(node: Node, value: Node) -> Node:
    if node == DOT:
        return value
    new_children = (
        Parens(value) if child == DOT and _needs_parentheses(value, node, index) else _substitute_dots(child, value)
        for index, child in enumerate(get_children(node))
    )
    return _replace_children(node, tuple(new_children))


def _needs_parentheses(value: Node, parent: Node, index: int) -> bool:
    """Return whether `value` would be regrouped if written without parentheses as operand `index` of `parent`."""
    if not isinstance(value, Chain | Unary) or not isinstance(parent, Chain | Unary):
        return False
    inner, outer = _get_precedence(value), _get_precedence(parent)
    if isinstance(value, Unary):  # R parenthesises a signed value as it does a sum
        inner = min(inner, _OPERATORS_BY_PRECEDENCE.index("+ -"))
    is_left_operand = isinstance(parent, Chain) and index == 0 and parent.operators[0] in ("+", "-", "*", "/")
    return inner < outer or (inner == outer and not is_left_operand)


def _get_precedence(node: Chain | Unary) -> int:
    if isinstance(node, Unary):
        operator = "!" if node.operator == "!" else "sign"
    else:
        operator = "%" if node.operators[0].startswith("%") else node.operators[0]
    return next(rank for rank, operators in enumerate(_OPERATORS_BY_PRECEDENCE) if operator in operators.split())


def _replace_children(node: Node, new_children: tuple[Node, ...]) -> Node:
    match node:
        case Call():
            return replace(node, arguments=new_children)
        case Chain():
            return replace(node, operands=new_children)
        case Unary():
            return replace(node, operand=new_children[0])
        case Parens():
            return replace(node, inner=new_children[0])
    return node
