"""Formatting of syntax trees as text, with R's spacing."""

from typing import NamedTuple, assert_never

from transreg.formula.ast import BLANK, Call, Chain, Formula, Keyword, Name, Node, Number, Parens, String, Unary
from transreg.formula.quoting import MIN_LONG_INTEGER, PYTHON_KEYWORDS, format_name, quote_string
from transreg.printing.numbers import as_character

_UNSPACED_OPERATORS = frozenset(("/", "^", ":", "%%", "%/%"))


class _TextStyle(NamedTuple):
    integer_suffix: str
    is_parseable: bool  # back-quote columns named True, False or None, which are constants here but not in R


def deparse_expression(node: Node) -> str:
    """Return `node` as one line of text, as R's `deparse` does.

    >>> from transreg.formula import parse_expression
    >>> deparse_expression(parse_expression("I( x**2*1e-3 / `body mass` )"))
    'I(x^2 * 0.001/`body mass`)'
    """
    return _format_node(node, _TextStyle("L", is_parseable=True))


def format_label(node: Node) -> str:
    """Return R's name for the variable `node` in terms and coefficients, which omits the suffix L of integers.

    >>> from transreg.formula import parse_expression
    >>> format_label(parse_expression("poly(x,2L)"))
    'poly(x, 2)'
    """
    return _format_node(node, _TextStyle("", is_parseable=False))


def format_term(node: Node) -> str:
    """Return the variable `node` as a formula term, in parentheses if it is an operation.

    >>> from transreg.formula import parse_expression
    >>> format_term(parse_expression("x>3")), format_term(parse_expression("log(x)"))
    ('(x > 3)', 'log(x)')
    """
    text = _format_node(node, _TextStyle("", is_parseable=True))
    return f"({text})" if isinstance(node, Chain | Unary) else text


def _format_node(node: Node, style: _TextStyle) -> str:
    match node:
        case Name() if style.is_parseable and node.name in PYTHON_KEYWORDS:
            return quote_string(node.name, "`")
        case Name():
            return format_name(node.name)
        case Number(int() as integer) if abs(integer) >= MIN_LONG_INTEGER and integer != float(as_character(integer)):
            return str(integer)
        case Number():
            return f"{int(node.value)}{style.integer_suffix}" if node.integer else as_character(node.value)
        case String():
            return quote_string(node.value, '"')
        case Keyword():
            return node.word
        case Call():
            arguments = [
                ("" if name is None else f"{format_name(name)} = ") + _format_node(argument, style)
                for name, argument in zip(node.names, node.arguments, strict=True)
            ]
            if _is_indexing(node):
                return f"{arguments[0]}[{', '.join(arguments[1:])}]"
            return f"{_format_function_name(node.function)}({', '.join(arguments)})"
        case Unary():
            return node.operator + _format_node(node.operand, style)
        case Chain():
            operations = (
                (operator if operator in _UNSPACED_OPERATORS else f" {operator} ") + _format_node(operand, style)
                for operator, operand in zip(node.operators, node.operands[1:], strict=True)
            )
            return _format_node(node.operands[0], style) + "".join(operations)
        case Parens():
            return f"({_format_node(node.inner, style)})"
    assert_never(node)


def deparse_formula(formula: Formula) -> str:
    """Return `formula` as one line of text, as R's `deparse` does.

    >>> from transreg.formula import parse_formula
    >>> deparse_formula(parse_formula("1 / y~a*b"))
    '1/y ~ a * b'
    """
    return join_sides(formula.left, deparse_expression(formula.right))


def join_sides(left: Node | None, right: str) -> str:
    return f"~{right}" if left is None else f"{deparse_expression(left)} ~ {right}"


def _is_indexing(node: Call) -> bool:
    """Return whether `node` is a call of `[` that parses to the same tree when written as `x[i]`."""
    if node.function != "[" or len(node.arguments) < 2:
        return False
    return node.names[0] is None and node.arguments[0] != BLANK and not isinstance(node.arguments[0], Chain | Unary)


def _format_function_name(function: str) -> str:
    parts = function.split("::")
    return "::".join(map(format_name, parts)) if len(parts) == 2 and all(parts) else format_name(function)
