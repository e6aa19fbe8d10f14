"""Parsing of linear equations in the coefficients, and formatting in the style of car.

A coefficient name may contain any character, as in `cut(x, 3)(1,4]` or `age18-25`, so the formula grammar does not
apply. The longest matching name is taken at each position.
"""

import re
from collections.abc import Sequence

import numpy as np

from transreg.columns import Floats
from transreg.errors import FormulaError, format_list, suggest_name
from transreg.printing import as_character

_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_BOUNDARY = re.compile(r"\s*(?:[-+*/=)]|$)")
_WORD = re.compile(r"(?:[^-+*/=()]|\([^()]*\))+|.?", re.DOTALL)
_MAX_NESTING_DEPTH = 50


@np.errstate(all="ignore")
def parse_equation(text: str, names: Sequence[str]) -> Floats:
    """Return the weight of each coefficient followed by the right-hand side, which is zero if `text` has no `=`."""
    parser = _EquationParser(text, names)
    form = parser.parse_sum(0)
    if parser.consume_token("==", "="):
        form = form - parser.parse_sum(0)
    if parser.position < len(text):
        raise parser.build_error("a hypothesis is one linear equation, such as a = 2*b. Give several as a list.")
    if not np.isfinite(form).all():
        raise FormulaError("a number in this hypothesis is infinite or undefined.", text, (0, len(text)))
    if not form[:-1].any():
        raise FormulaError("this hypothesis says nothing about any coefficient.", text, (0, len(text)))
    return np.append(form[:-1], -form[-1]) + 0.0  # type: ignore[no-any-return]


def format_equation(equation: Floats, names: Sequence[str]) -> str:
    terms = (
        f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else as_character(abs(weight)) + ' '}{name}"
        for weight, name in zip(equation[:-1].tolist(), names, strict=True)
        if weight
    )
    return f"{' '.join(terms).removeprefix('+ ')} = {as_character(equation[-1])}"


class _EquationParser:
    """A recursive-descent parser. A linear form is an array of one weight per coefficient, followed by a constant."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.text, self.names, self.position = text, names, 0

    def build_error(self, message: str, length: int = 1) -> FormulaError:
        return FormulaError(message, self.text, (self.position, self.position + length))

    def consume_token(self, *tokens: str) -> str:
        """Skip whitespace, then consume and return the first of `tokens` that matches, or return ""."""
        self.position = len(self.text) - len(self.text[self.position :].lstrip())
        token = next((token for token in tokens if self.text.startswith(token, self.position)), "")
        self.position += len(token)
        return token

    def parse_sum(self, depth: int) -> Floats:
        form = self.parse_product(depth)
        while sign := self.consume_token("+", "-"):
            form = form + self.parse_product(depth) * (1 if sign == "+" else -1)
        return form

    def parse_product(self, depth: int) -> Floats:
        form = self.parse_factor(depth)
        while (sign := self.consume_token("*", "/")) or not (
            form[:-1].any() or _BOUNDARY.match(self.text, self.position)
        ):
            start, other = self.position, self.parse_factor(depth)  # with no sign, this is a multiple such as 2 x
            if other[:-1].any() and (sign == "/" or form[:-1].any()):
                message = "a hypothesis must be linear: a coefficient can be multiplied or divided only by a number."
                raise FormulaError(message, self.text, (start, self.position))
            form = form / other[-1] if sign == "/" else other * form[-1] if other[:-1].any() else form * other[-1]
        return form

    def parse_factor(self, depth: int) -> Floats:
        if depth > _MAX_NESTING_DEPTH:
            raise self.build_error("this hypothesis is nested too deeply.")
        if sign := self.consume_token("+", "-"):
            return self.parse_factor(depth + 1) * (1 if sign == "+" else -1)
        form = np.zeros(len(self.names) + 1)
        if (column := self.parse_name()) is not None:
            form[column] = 1
        elif number := _NUMBER.match(self.text, self.position):
            form[-1], self.position = float(number[0]), number.end()
        elif self.consume_token("("):
            form = self.parse_sum(depth + 1)
            if not self.consume_token(")"):
                raise self.build_error("a closing parenthesis is missing here.")
        else:
            raise self.build_unknown_name_error()
        return form

    def parse_name(self) -> int | None:
        """Consume the longest coefficient name and return its index. An exact match precedes one with other spacing."""
        for match_name in (self.match_exact_name, self.match_respaced_name):
            ends = [end if (end := match_name(name)) and _BOUNDARY.match(self.text, end) else 0 for name in self.names]
            if longest := max(ends, default=0):
                if ends.count(longest) > 1:
                    message = "more than one coefficient has this name. Give the hypothesis as a row of weights."
                    raise self.build_error(message, longest - self.position)
                self.position = longest
                return ends.index(longest)
        return None

    def match_exact_name(self, name: str) -> int:
        return self.position + len(name) if self.text.startswith(name, self.position) else 0

    def match_respaced_name(self, name: str) -> int:
        if not self.text.startswith(name[0], self.position):
            return 0
        match = re.compile(r"\s*".join(map(re.escape, "".join(name.split())))).match(self.text, self.position)
        return match.end() if match else 0

    def build_unknown_name_error(self) -> FormulaError:
        if _BOUNDARY.match(self.text, self.position):
            return self.build_error("a coefficient or a number is missing here.")
        match = _WORD.match(self.text, self.position)
        word = match[0].strip() if match else ""
        return self.build_error(
            f"there is no coefficient named {word}.{suggest_name(word, self.names)} "
            f"The coefficients are {format_list(self.names)}.",
            len(word),
        )
