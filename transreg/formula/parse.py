"""Parsing of text to syntax trees, with the grammar in formula.lark."""

import math
import re
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

lazy from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from transreg.errors import FormulaError, Span, TransregError
from transreg.formula import syntax_errors
from transreg.formula.algebra import is_random_term
from transreg.formula.ast import (
    BLANK,
    Call,
    Chain,
    Formula,
    Keyword,
    Name,
    Node,
    Number,
    Parens,
    String,
    Unary,
    get_children,
)
from transreg.formula.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_TOKENS
from transreg.formula.quoting import KEYWORDS, MIN_LONG_INTEGER, PYTHON_KEYWORDS, unquote_string

_KEYWORDS = KEYWORDS | PYTHON_KEYWORDS
_MAX_R_INTEGER = 2**31 - 1  # R's integers have 32 bits
_LONG_INTEGER_LIMIT = 1e31  # a float64 and its remainder represent every integer below this exactly

# Threads share one parser, and its callbacks need the source text for error messages.
_source_text: ContextVar[str] = ContextVar("text")


def parse_formula(text: str) -> Formula:
    """Return the syntax tree of the formula `text`.

    >>> parse_formula("y ~ log(x)").right
    Call(function='log', arguments=(Name(name='x'),), names=(None,))
    """
    _check_text(text, "a formula", "y ~ x")
    formula: Formula = _parse_rule(text, "formula")
    return formula


def parse_expression(text: str) -> Node:
    """Return the syntax tree of `text`, an expression with no `~`, such as the weights or a subset.

    >>> parse_expression("1/x")
    Chain(operands=(Number(value=1.0, integer=False), Name(name='x')), operators=('/',))
    """
    _check_text(text, "an expression", "x > 0")
    node: Node = _parse_rule(text, "expression")
    return node


def _check_text(text: object, description: str, example: str) -> None:
    if not isinstance(text, str):
        order_hint = (
            " The formula comes first, then the data." if hasattr(text, "columns") or hasattr(text, "keys") else ""
        )
        raise TransregError(f'{description} must be text, such as "{example}", not {type(text).__name__}.{order_hint}')
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise FormulaError(f"{surrogate[0]!a} is not a character. Check the text's encoding.", text, surrogate.span())
    if len(text) > MAX_CHARACTERS:
        raise TransregError(
            f"{description} may have {MAX_CHARACTERS:,} characters, and this is too long at {len(text):,}. "
            "In a formula, a dot stands for all other columns: y ~ ."
        )


@lru_cache(maxsize=512)
def _parse_rule(text: str, start_rule: str) -> Any:
    """Return the syntax tree of `text` for the grammar's `start_rule`, which is "formula" or "expression"."""

    _source_text.set(text)
    parser: Any = _get_parser(start_rule == "formula").parse_interactive(text, start_rule)
    tokens: list[Token] = []
    try:
        for token in parser.iter_parse():
            if len(tokens) == MAX_TOKENS:
                raise FormulaError(
                    f"this is too long: the limit is {MAX_TOKENS:,} names, numbers, operators and brackets. "
                    "For many terms, a dot stands for all other columns: y ~ .",
                    text,
                    syntax_errors.get_token_span(token),
                )
            if token.type == "NAME" and not token.isascii():
                syntax_errors.check_name_characters(text, token)
            tokens.append(token)
        return parser.feed_eof()
    except UnexpectedCharacters as error:
        raise syntax_errors.build_character_error(text, error.pos_in_stream or 0) from None
    except UnexpectedToken as error:
        if error.token.type == "$END":
            raise syntax_errors.build_unexpected_end_error(text, tokens, start_rule == "formula") from None
        raise syntax_errors.build_token_error(text, tokens, start_rule == "formula") from None


@cache
def _get_parser(is_formula_only: bool) -> Lark:
    """Return the parser. A second start rule doubles the work of building its tables, and a plain fit needs one."""
    grammar = files("transreg.formula").joinpath("formula.lark").read_text(encoding="utf-8")
    builder: Any = _SyntaxTreeBuilder()
    start = ["formula"] if is_formula_only else ["formula", "expression"]  # both, so that an expression can report a ~
    return Lark(grammar, parser="lalr", lexer="basic", start=start, transformer=builder)


class _SyntaxTreeBuilder:
    """Lark's callbacks. Each method has the name of a grammar rule, and builds a node from the rule's `parts`."""

    def formula(self, parts: list[Any]) -> Formula:
        left, _, right, second_tilde, instruments = parts
        if left is not None:
            _check_double_bars(_check_depth(left), is_among_terms=False)
        _check_double_bars(_check_depth(right), is_among_terms=True)
        if second_tilde is not None:
            if not (isinstance(right, Chain) and right.operators[0] == "|"):
                raise syntax_errors.build_second_tilde_error(_source_text.get(), second_tilde)
            _check_double_bars(_check_depth(instruments), is_among_terms=False)
            right = Chain((right, instruments), ("~",), span=(right.span[0], instruments.span[1]))
        return Formula(left, right, _source_text.get())

    def expression(self, parts: list[Node]) -> Node:
        _check_double_bars(_check_depth(parts[0]), is_among_terms=False)
        return parts[0]

    def chain(self, parts: list[Any]) -> Node:
        operators = tuple("^" if token == "**" else str(token) for token in parts[1::2])
        return Chain(tuple(parts[::2]), operators, span=(parts[0].span[0], parts[-1].span[1]))

    disjunction = conjunction = sum = product = special = sequence = power = chain

    def comparison(self, parts: list[Any]) -> Node:
        if len(parts) > 3:
            message = "comparisons cannot be chained. Join them with &, as in 1 < x & x < 5."
            raise FormulaError(message, _source_text.get(), syntax_errors.get_token_span(parts[3]))
        return self.chain(parts)

    def prefix(self, parts: list[Any]) -> Node:
        operator, operand = parts
        return Unary(str(operator), operand, span=(operator.start_pos, operand.span[1]))

    def parens(self, parts: list[Any]) -> Node:
        return Parens(parts[1], span=(parts[0].start_pos, parts[2].end_pos))

    def call(self, parts: list[Any]) -> Node:
        first_name, second_name, _, arguments, closing_bracket = parts
        function = (
            _parse_name(first_name) if second_name is None else f"{_parse_name(first_name)}::{_parse_name(second_name)}"
        )
        names, values = ((), ()) if arguments == [(None, BLANK)] else zip(*arguments, strict=True)
        return Call(function, values, names, span=(first_name.start_pos, closing_bracket.end_pos))

    def index(self, parts: list[Any]) -> Node:
        indexed, _, arguments, closing_bracket = parts
        names, values = zip((None, indexed), *arguments, strict=True)
        return Call("[", values, names, span=(indexed.span[0], closing_bracket.end_pos))

    def arguments(self, parts: list[Any]) -> list[Any]:
        return parts

    def blank(self, parts: list[Any]) -> tuple[None, Node]:
        return None, BLANK

    def argument(self, parts: list[Any]) -> tuple[str | None, Node]:
        name, value = parts
        return None if name is None else _parse_name(name), value

    def name(self, parts: list[Token]) -> Node:
        token, span = parts[0], syntax_errors.get_token_span(parts[0])
        return Keyword(_KEYWORDS[token], span=span) if token in _KEYWORDS else Name(_parse_name(token), span=span)

    def string(self, parts: list[Token]) -> Node:
        span = syntax_errors.get_token_span(parts[0])
        return String(unquote_string(_source_text.get(), span), span=span)

    def number(self, parts: list[Token]) -> Node:
        return _parse_number(parts[0], syntax_errors.get_token_span(parts[0]))


def _parse_name(token: Token) -> str:
    """Return the name in `token`, without its quotes."""
    if token[0] not in "`'\"":
        return str(token)
    if len(token) == 2:
        raise FormulaError(
            "a name cannot be empty. Put it between the quotes.",
            _source_text.get(),
            syntax_errors.get_token_span(token),
        )
    return unquote_string(_source_text.get(), syntax_errors.get_token_span(token))


def _parse_number(literal: str, span: Span) -> Node:
    digits = literal.removesuffix("L")
    try:
        value = float.fromhex(digits) if digits[:2] in ("0x", "0X") else float(digits)
    except OverflowError:
        value = math.inf
    if math.isinf(value):
        return Keyword("Inf", span=span)
    if digits.isdecimal() and MIN_LONG_INTEGER <= value < _LONG_INTEGER_LIMIT:  # probably an ID: keep every digit
        return Number(int(digits), span=span)
    return Number(value, digits != literal and value.is_integer() and value <= _MAX_R_INTEGER, span=span)


def _check_double_bars(node: Node, is_among_terms: bool) -> None:
    """Raise a `FormulaError` for a || in `node`, unless `is_among_terms` and it makes a random-effect term."""
    if "||" not in (text := _source_text.get()):
        return
    if is_among_terms and isinstance(node, Parens) and is_random_term(node.inner):
        node, is_among_terms = node.inner, False
    elif isinstance(node, Chain) and "||" in node.operators:
        raise syntax_errors.build_double_bar_error(text, node.operands[node.operators.index("||")].span[1])
    for child in get_children(node):
        _check_double_bars(child, is_among_terms and not isinstance(node, Call))


def _check_depth(root: Node) -> Node:
    """Return `root`, or raise a `FormulaError` if it is nested deeper than `MAX_DEPTH`."""
    level = [root]
    for _ in range(MAX_DEPTH + 1):
        level = [child for node in level for child in get_children(node)]
        if not level:
            return root
    message = f"this is nested more than {MAX_DEPTH} deep. Compute the inner part as a column first."
    raise FormulaError(message, _source_text.get(), level[0].span)
