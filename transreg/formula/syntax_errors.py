"""Error messages for text that does not match the grammar."""

import re
import unicodedata
from collections.abc import Sequence

lazy from lark import Token

from transreg.errors import FormulaError, Span
from transreg.formula.quoting import is_name_character

_MAX_QUOTED_CHARACTERS = 80  # a longer name is not repeated in a message
_BACK_QUOTE_HINT = "If it is part of a column's name, put the name in back-quotes: `like this`."
_OPERAND_TOKEN_TYPES = ("NAME", "NUMBER", "STRING")
_OPERAND_END_TOKEN_TYPES = (*_OPERAND_TOKEN_TYPES, "CLOSE", "CLOSE_INDEX")
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
_OPENING_BRACKETS = {closer: opener for opener, closer in _CLOSING_BRACKETS.items()}
_CONFUSABLE_CHARACTERS = {
    **dict.fromkeys("\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb", 'a straight quote (")'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u00d7\u00b7\u2217\u22c5", "*"),
    **dict.fromkeys("\u02dc\u223c\u301c", "~"),
    "\u00f7": "/",
    "\u02c6": "^",
    "\u2264": "<=",
    "\u2265": ">=",
    "\u2260": "!=",
    "\u00b4": "a back-quote (`)",
    "\u00b2": "I(x^2) for the square of x",
    "\u00b3": "I(x^3) for the cube of x",
}
_SECOND_TILDE_HINT = (
    "a formula has only one ~, unless a second gives instruments, as in y ~ w | x ~ z. Join predictors with +, or "
    "write ! for not."
)
_UNSUPPORTED_KEYWORD_HINTS = {
    "and": "R writes and as &.",
    "or": "R writes or as |.",
    "not": "R writes not as !, as in !(x > 0) or !(g %in% c('a', 'b')).",
    "in": "R writes in as %in%, as in g %in% c('a', 'b').",
    "is": "R has no is. Compare with ==, or use is.na(x).",
    **dict.fromkeys(("if", "else"), "a formula has no if or else. Write ifelse(condition, yes, no)."),
    **dict.fromkeys(("lambda", "function"), 'a formula cannot define a function. Pass one by name: env={"f": f}.'),
}
_UNSUPPORTED_OPERATOR_HINTS = {
    "&&": "&& compares single values. For columns, write &.",
    "//": "R writes whole-number division as %/%.",
    "|>": "a formula has no pipe. Write f(x) for x |> f().",
    "<>": "R writes not equal as !=.",
    "=<": "write <= for at most.",
    "=>": "write >= for at least.",
}


def get_token_span(token: Token) -> Span:
    start = token.start_pos or 0
    return start, start + len(token)


def check_name_characters(text: str, name: Token) -> None:
    """Raise a `FormulaError` if the unquoted `name` contains a non-ASCII symbol, as pasted text often does."""
    if name[0] != "`":
        for position, character in enumerate(name, get_token_span(name)[0]):
            if not is_name_character(character):
                raise build_character_error(text, position)


def build_second_tilde_error(text: str, tilde: Token) -> FormulaError:
    """Return the error for a second `tilde` in `text` that does not follow a bar and the endogenous terms."""
    return FormulaError(_SECOND_TILDE_HINT, text, get_token_span(tilde))


def build_double_bar_error(text: str, start: int) -> FormulaError:
    """Return the error for the first || in `text` from index `start`, which is not that of a random-effect term."""
    position = text.index("||", start)
    message = "|| compares single values. For columns, write |. For uncorrelated random effects, write (x || g)."
    return FormulaError(message, text, (position, position + 2))


def build_character_error(text: str, position: int) -> FormulaError:
    """Return the error for the character at `position` in `text`, which starts no token."""
    return FormulaError(_format_character_hint(text, position), text, (position, position + 1))


def build_token_error(text: str, tokens: Sequence[Token], is_formula: bool) -> FormulaError:
    """Return the error for the last of `tokens`, which the grammar does not allow after the others."""
    *preceding, token = tokens
    span = get_token_span(token)
    if preceding and (pair := text[span[0] - 1 : span[0] + 1]) in _UNSUPPORTED_OPERATOR_HINTS:
        return FormulaError(_UNSUPPORTED_OPERATOR_HINTS[pair], text, (span[0] - 1, span[0] + 1))
    if (pair := text[span[0] : span[0] + 2]) in _UNSUPPORTED_OPERATOR_HINTS:
        return FormulaError(_UNSUPPORTED_OPERATOR_HINTS[pair], text, (span[0], span[0] + 2))
    if (
        preceding
        and preceding[-1].type in _OPERAND_END_TOKEN_TYPES
        and token.type in (*_OPERAND_TOKEN_TYPES, "OPEN", "NOT")
    ):
        return _build_missing_operator_error(text, tokens)
    if len(preceding) > 1 and preceding[-2].type == "_NAMESPACE":
        return _build_namespace_error(text, preceding[-2])
    return FormulaError(_format_token_hint(preceding, token, is_formula), text, span)


def build_unexpected_end_error(text: str, tokens: Sequence[Token], is_formula: bool) -> FormulaError:
    """Return the error for `text` that ends before the formula or expression is complete."""
    if not tokens:
        description, example = ("formula", "y ~ x") if is_formula else ("expression", "x > 0")
        return FormulaError(f"the {description} is empty. Write one such as {example}.", text, (0, 1))
    last, end = tokens[-1], get_token_span(tokens[-1])[1]
    if last.type == "TILDE":
        return FormulaError("nothing follows the ~. For a model with only an intercept, write y ~ 1.", text, (end, end))
    if last.type not in (*_OPERAND_END_TOKEN_TYPES, "OPEN", "OPEN_INDEX", "_COMMA"):
        return FormulaError(
            f"nothing follows this {last}. Remove it, or add what is missing.", text, get_token_span(last)
        )
    if unclosed := _find_unclosed_brackets(tokens):
        message = f"this {unclosed[-1]} is never closed. Add a {_CLOSING_BRACKETS[unclosed[-1]]} to match it."
        return FormulaError(message, text, get_token_span(unclosed[-1]))
    if len(tokens) > 1 and tokens[-2].type == "_NAMESPACE":
        return _build_namespace_error(text, tokens[-2])
    message = "a formula needs a ~ between the response and the predictors, as in y ~ x."
    return FormulaError(message, text, (get_token_span(tokens[0])[0], end))


def _format_character_hint(text: str, position: int) -> str:
    character = text[position]
    if character in "\"'`":
        return f"this quote is never closed. Add a {character} to match it."
    if character in "{}":
        return "a formula has no { }. For arithmetic write I(...), and to fill in a Python value use env= or f'...'."
    if character == "$":
        return f"a formula names columns directly: write x for df$x, and pass df as the data. {_BACK_QUOTE_HINT}"
    if character == "%":
        return f"a lone % is not an operator. The remainder is %%, and membership is %in%. {_BACK_QUOTE_HINT}"
    displayed = character if character.isprintable() else f"the character U+{ord(character):04X}"
    normalised = unicodedata.normalize("NFKC", character)
    if replacement := _CONFUSABLE_CHARACTERS.get(
        character, normalised if normalised != character and normalised.isascii() else ""
    ):
        cause = f"{displayed} is a typographic character, perhaps from pasted text."
        return f"{cause} Type {replacement} instead. {_BACK_QUOTE_HINT}"
    return f"{displayed} has no meaning in a formula. {_BACK_QUOTE_HINT}"


def _format_token_hint(preceding: Sequence[Token], token: Token, is_formula: bool) -> str:
    open_brackets = _find_unclosed_brackets(preceding)
    has_tilde = any(earlier.type == "TILDE" for earlier in preceding)
    after_operand = bool(preceding) and preceding[-1].type in _OPERAND_END_TOKEN_TYPES
    if token.type == "TILDE":
        if not is_formula:
            return "an expression has no ~. Leave it out, or write ! for not."
        if has_tilde:
            return _SECOND_TILDE_HINT
        if open_brackets:
            return "this ~ is inside brackets. Close them before it."
    if token.type == "OPEN_INDEX":
        return "R writes a list of values as c(1, 2), not [1, 2]."
    if token in _OPENING_BRACKETS and (not open_brackets or open_brackets[-1] != _OPENING_BRACKETS[token]):
        return f"this {token} closes nothing. Remove it, or add a {_OPENING_BRACKETS[token]} to match it."
    if token.type == "_EQUALS" and after_operand:
        if is_formula and not has_tilde and not open_brackets:
            return "a formula has ~ where an equation has =, as in y ~ x."
        return "= only names a function's argument. To compare, write ==."
    if token.type == "_COMMA" and after_operand:
        return "a comma only separates a function's arguments. Join terms with +, and list values as c(1, 2)."
    if token.type == "_NAMESPACE":
        return f"{token} goes between a package and its function, as in splines::ns(x, 3). An interaction has one :."
    if not preceding:
        return f"something is missing before this {token}. Add it, or remove the {token}."
    return f"something is missing between {preceding[-1]} and {token}. Add it, or remove one of them."


def _build_missing_operator_error(text: str, tokens: Sequence[Token]) -> FormulaError:
    first, second = tokens[-2:]
    # if (a) and function(x) parse as calls, so the error is detected only at a later token.
    for token in (second, first, *(earlier for earlier in tokens if earlier in ("if", "function"))):
        if token in _UNSUPPORTED_KEYWORD_HINTS:
            return FormulaError(_UNSUPPORTED_KEYWORD_HINTS[token], text, get_token_span(token))
    span = (get_token_span(first)[0], get_token_span(second)[1])
    if first.type == "CLOSE" and second[0] == "." and len(second) > 1 and second.type == "NAME":
        return FormulaError("a formula has no methods. Write f(x) for x.f().", text, get_token_span(second))
    if {first.type, second.type} <= {"NAME", "NUMBER"} and "`" not in first + second:
        words = re.match(r"[\w.]*( +[\w.]+)*", text[span[1] :])
        span = (span[0], span[1] + (words.end() if words else 0))
        name = text[span[0] : span[1]] if span[1] - span[0] <= _MAX_QUOTED_CHARACTERS else "like this"
        message = f"an operator such as + or * is missing here. If this is one column, put it in back-quotes: `{name}`."
        return FormulaError(message, text, span)
    return FormulaError("an operator such as + or *, or a comma, is missing before this.", text, get_token_span(second))


def _build_namespace_error(text: str, namespace: Token) -> FormulaError:
    message = (
        f"{namespace} only leads to a call, as in splines::ns(x, 3). "
        "Leave the package out, or for an interaction write one :."
    )
    return FormulaError(message, text, get_token_span(namespace))


def _find_unclosed_brackets(tokens: Sequence[Token]) -> list[Token]:
    open_brackets = []
    for token in tokens:
        if token in _CLOSING_BRACKETS:
            open_brackets.append(token)
        elif token in _OPENING_BRACKETS:
            open_brackets.pop()
    return open_brackets
