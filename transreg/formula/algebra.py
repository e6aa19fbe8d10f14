"""The algebra of the term operators (Wilkinson and Rogers 1973).

A term is a set of variables, and every subexpression of a right side denotes an ordered set of terms:

    a + b       the terms of a, then those of b         a:b         each term of a joined with each of b
    a - b       the terms of a that are not in b        a * b       a + b + a:b
    a %in% b    each term of a joined with all of b     a/b         a + b %in% a
    a^3         a:a:a

0 and 1 denote no terms. They set the intercept from left to right, so the last one takes effect, and each
enclosing minus inverts them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

from transreg.errors import FormulaError, Span
from transreg.formula.ast import Call, Chain, Formula, Keyword, Name, Node, Number, Parens, String, Unary, get_children
from transreg.formula.deparse import deparse_expression, format_label
from transreg.formula.limits import MAX_STEPS, MAX_TERMS

Term = frozenset[int]
TermSet = dict[Term, None]  # an insertion-ordered set

DOT = Name(".")

_TERM_OPERATORS = frozenset(("+", "-", "*", "/", ":", "%in%", "^"))
_BARS = ("|", "||")
_STEPS_PER_TERM = 10  # creating a term costs about as much as copying this many variables
_MAX_QUOTED_CHARACTERS = 80  # a longer expression is elided in error messages


@dataclass(frozen=True)
class DotDefinition:
    """The terms that `.` expands to: the remaining data columns or, in an update, the old right side."""

    variables: tuple[Node, ...]
    terms: tuple[tuple[int, ...], ...]
    intercept: bool = True
    offsets: tuple[Node, ...] = ()


def is_offset(node: Node) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.function in ("offset", "stats::offset")


def is_random_term(node: Node) -> TypeGuard[Chain]:
    """Return whether `node`, in parentheses among the terms, is a random-effect term such as `1 | g` or `x || g`."""
    return isinstance(node, Chain) and node.operators[0] in _BARS and not is_computed_variable(node)


def list_leaves(node: Node) -> list[Node]:
    """Return the variables, offsets and dots that are the operands of the term operators in `node`."""
    if isinstance(node, Name | Call) or is_computed_variable(node):
        return [node]
    return [leaf for child in get_children(node) for leaf in list_leaves(child)]


def is_computed_variable(node: Node) -> bool:
    """Return whether `node` is an operation that R treats as one variable, such as `x > 3` or `x %% 2`."""
    if isinstance(node, Chain) and node.operators[0] in _BARS:  # a logical or, unless it is a random effect
        return is_computed_variable(last.inner if isinstance(last := node.operands[-1], Parens) else last)
    if isinstance(node, Chain):
        return _TERM_OPERATORS.isdisjoint(node.operators)
    return isinstance(node, Unary) and node.operator == "!"


def _contains_term_operator(node: Node) -> bool:
    """Return whether an operand of `node` looks like several terms, as the operand `z + x` does in `z + x > 10`."""
    if isinstance(node, Chain) and not is_computed_variable(node):
        return node.operators[0] != "^"
    return isinstance(node, Chain | Unary) and any(map(_contains_term_operator, get_children(node)))


class TermExpansion:
    """The terms, variables, intercept and offsets of a right side, expanded from left to right on construction."""

    def __init__(self, formula: Formula, dot: DotDefinition) -> None:
        self._text, self._dot, self._step_count = formula.text, dot, 0
        # R counts the response as the first variable, which determines the order in a label such as y:x.
        self.variables: list[Node] = [] if formula.left is None else [formula.left]
        self._indices = {format_label(response): 0 for response in self.variables}
        self.intercept = True
        self.offsets: dict[Node, None] = {}
        self.notes: dict[str, None] = {}
        self.terms = self._expand_node(formula.right, adding=True, crossed=False)

    def _expand_node(self, node: Node, adding: bool, crossed: bool) -> TermSet:
        """Return the terms of `node`, and record its variables, offsets and effect on the intercept.

        `adding` is False under an odd number of minus signs. `crossed` is True inside an interaction.
        """
        match node:
            case Name("."):
                return self._expand_dot(node, adding)
            case Call() if is_offset(node):
                self._record_offset(node, adding, crossed)
                return {}
            case Name() | Call():
                return {frozenset((self._register_variable(node),)): None}
            case Parens(inner) if is_random_term(inner) and crossed:
                message = "a random-effect term cannot interact. Write the interaction inside it, as in (1 | a:b)."
                raise FormulaError(message, self._text, node.span)
            case Parens(inner) if is_computed_variable(inner) or is_random_term(inner):
                return {frozenset((self._register_variable(inner),)): None}
            case Chain() | Unary() if is_computed_variable(node) and not _contains_term_operator(node):
                return {frozenset((self._register_variable(node),)): None}
            case Parens():
                return self._expand_node(node.inner, adding, crossed)
            case Unary("+"):
                return self._expand_node(node.operand, adding, crossed)
            case Unary("-"):
                self._expand_node(node.operand, not adding, crossed)
                return {}
            case Number(0 | 1) | Keyword("TRUE" | "FALSE"):
                is_one = node.value == 1 if isinstance(node, Number) else node.word == "TRUE"
                self.intercept = is_one == adding
                return {}
            case Keyword("NULL"):
                return {}
            case Chain() if _TERM_OPERATORS.issuperset(node.operators):
                if node.operators[0] in "+-":
                    return self._expand_sum(node, adding, crossed)
                return (
                    self._expand_power(node, adding) if node.operators[0] == "^" else self._expand_product(node, adding)
                )
        raise FormulaError(_format_invalid_term_message(node), self._text, node.span)

    def _register_variable(self, variable: Node) -> int:
        """Return the index of `variable` in `self.variables`, appending it if it is new."""
        index = self._indices.setdefault(format_label(variable), len(self.variables))
        if index == len(self.variables):
            self.variables.append(variable)
        return index

    @cached_property
    def _dot_terms(self) -> TermSet:
        indices = [self._register_variable(variable) for variable in self._dot.variables]
        return dict.fromkeys(frozenset(indices[i] for i in term) for term in self._dot.terms)

    def _expand_dot(self, node: Node, adding: bool) -> TermSet:
        dot = self._dot
        self._count_steps(_STEPS_PER_TERM * (len(dot.terms) + len(dot.offsets)), node.span)
        if not dot.intercept:
            self.intercept = not adding
        if adding:
            self.offsets.update(dict.fromkeys(dot.offsets))
        return self._check_term_count(self._dot_terms, node.span)

    def _record_offset(self, node: Call, adding: bool, crossed: bool) -> None:
        if len(node.arguments) != 1:
            message = "offset takes one argument, as in offset(log(n)). Add several with +."
        elif crossed:
            message = (
                f"an offset has no coefficient, so it cannot interact. Add it on its own: + {_format_brief(node)}."
            )
        elif adding:
            self.offsets[node] = None
            return
        elif node in self._dot.offsets:
            self.offsets.pop(node, None)
            return
        else:
            negated = _format_brief(node.arguments[0])
            negated = f"({negated})" if isinstance(node.arguments[0], Chain) else negated
            message = (
                f"an offset cannot be subtracted (R would add it). For a negative one, write + offset(-{negated})."
            )
        raise FormulaError(message, self._text, node.span)

    def _expand_sum(self, node: Chain, adding: bool, crossed: bool) -> TermSet:
        terms: TermSet = {}
        for operator, operand in zip(("+", *node.operators), node.operands, strict=True):
            if _is_arithmetic_constant(operand):
                raise self._build_arithmetic_error(node, operand)
            if operator == "+":
                terms.update(self._expand_node(operand, adding, crossed))
                self._check_term_count(terms, node.span)
            else:
                for term in self._expand_node(operand, not adding, crossed):
                    terms.pop(term, None)
        return terms

    def _expand_product(self, node: Chain, adding: bool) -> TermSet:
        for operand in node.operands:
            if _is_arithmetic_constant(operand):
                raise self._build_arithmetic_error(node, operand)
        if node.operators[0] == "/" and isinstance(node.operands[0], Number):
            raise self._build_arithmetic_error(node, node)
        terms, emptying_operator = self._expand_node(node.operands[0], adding, crossed=True), ""
        for operator, operand in zip(node.operators, node.operands[1:], strict=True):
            right = self._expand_node(operand, adding, crossed=True)
            if (right and not terms) or (terms and not right and operator == ":"):
                terms, emptying_operator = {}, operator
            elif operator == ":":
                terms = self._cross_terms(terms, right, node.span)
            elif operator == "*":
                terms = terms | right | self._cross_terms(terms, right, node.span)
            elif operator == "/":
                terms = terms | self._cross_terms(_merge_terms(terms), right, node.span)
            else:
                terms = self._cross_terms(terms, _merge_terms(right), node.span)
            self._count_steps(_estimate_steps(self._check_term_count(terms, node.span)), node.span)
        if emptying_operator:
            self.notes[
                f"{_format_brief(node)} gives no terms, as in R, because one side of {emptying_operator} has none."
            ] = None
        return terms

    def _expand_power(self, node: Chain, adding: bool) -> TermSet:
        base, power = node.operands
        base_leaves = list_leaves(base)
        if len(base_leaves) <= 1 and DOT not in base_leaves:
            kind = "square" if power == Number(2) else "power"
            message = f"outside a function, ^ crosses terms, so {_format_brief(node)} is not a {kind}."
            raise FormulaError(f"{message} For the {kind}, write I({_format_brief(node)}).", self._text, node.span)
        if not (isinstance(power, Number) and power.value >= 2 and float(power.value).is_integer()):
            message = "outside a function, ^ crosses terms up to an order, which must be a whole number, 2 or more."
            raise FormulaError(f"{message} For a power, write I({_format_brief(node)}).", self._text, power.span)
        terms = base_terms = self._expand_node(base, adding, crossed=True)
        for _ in range(int(power.value) - 1):
            previous, terms = terms, self._cross_terms(base_terms, terms, node.span)
            if list(terms) == list(previous):
                break
        return terms

    def _cross_terms(self, left: TermSet, right: TermSet, span: Span) -> TermSet:
        """Return the union of each term of `left` with each term of `right`, raising as soon as a limit is exceeded."""
        terms: TermSet = {}
        cost = _estimate_steps(right)
        for term in left:
            self._count_steps(len(term) * len(right) + cost, span)
            terms.update(dict.fromkeys(map(term.union, right)))
            self._check_term_count(terms, span)
        return terms

    def _check_term_count(self, terms: TermSet, span: Span) -> TermSet:
        """Return `terms`, or raise a `FormulaError` at `span` if there are more than `MAX_TERMS`."""
        if len(terms) > MAX_TERMS:
            message = f"this expands to more than {MAX_TERMS:,} terms. Use fewer variables or lower-order interactions."
            raise FormulaError(message, self._text, span)
        return terms

    def _count_steps(self, steps: int, span: Span) -> None:
        """Add `steps` to the work done, and raise a `FormulaError` at `span` if it exceeds `MAX_STEPS`."""
        self._step_count += steps
        if self._step_count > MAX_STEPS:
            message = "this crosses too many terms to expand. Use fewer variables or lower-order interactions."
            raise FormulaError(message, self._text, span)

    def _build_arithmetic_error(self, node: Chain, invalid_operand: Node) -> FormulaError:
        message = (
            f"outside a function, {node.operators[0]} combines terms, and the numbers 0 and 1 only set the intercept. "
        )
        example = "I(...), as in I(x + 2)" if node.operators[0] in "+-" else f"I({_format_brief(node)})"
        return FormulaError(f"{message}For arithmetic, write {example}.", self._text, invalid_operand.span)


def _estimate_steps(terms: TermSet) -> int:
    return _STEPS_PER_TERM * len(terms) + sum(map(len, terms))


def _merge_terms(terms: Iterable[Term]) -> TermSet:
    """Return one term that holds every variable of `terms`."""
    return {frozenset[int]().union(*terms): None}


def _is_arithmetic_constant(node: Node) -> bool:
    while isinstance(node, Unary | Parens):
        (node,) = get_children(node)
    return isinstance(node, Number) and node.value not in (0, 1)


def _format_brief(node: Node) -> str:
    text = deparse_expression(node)
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else "..."


def _format_invalid_term_message(node: Node) -> str:
    match node:
        case String():
            return f"text in quotes is not a term. For a column, write {_format_brief(Name(node.value or 'x'))}."
        case Number() | Keyword():
            return (
                f"{deparse_expression(node)} is not a term. The only constants are 1 for an intercept and 0 for none."
            )
        case Chain() if node.operators[0] == "|":
            return (
                "| is not a term operator. For a fixed effect of each group, write y ~ x | g, or + factor(g). "
                "For a logical or, write I(a | b)."
            )
        case Chain():
            operator_index, operator = next(
                pair for pair in enumerate(node.operators) if pair[1] not in _TERM_OPERATORS
            )
            # A comparison has lower precedence than +, but was probably intended for its two adjacent summands.
            adjacent_summands = (
                _get_summand(node.operands[operator_index], -1),
                _get_summand(node.operands[operator_index + 1], 0),
            )
            operation = _format_brief(Chain(adjacent_summands, (operator,)))
            return f"{operator} is not a term operator. To compute with it, write I({operation})."
    operand = _format_brief(_get_summand(get_children(node)[0], 0))
    return f"! is not a term operator. For a logical not, write I(!{operand}). To remove a term, use -."


def _get_summand(node: Node, index: int) -> Node:
    """Return the summand of `node` at `index` (0 or -1), or `node` itself if it is not a sum."""
    return node.operands[index] if isinstance(node, Chain) and node.operators[0] in "+-" else node
