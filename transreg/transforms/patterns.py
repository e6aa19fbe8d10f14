"""`grepl`, with R's regular expressions translated to Python's."""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from transreg.columns import Logical, Value
from transreg.errors import TransregError
from transreg.transforms import arguments
from transreg.transforms.arguments import Argument, as_single_column, parse_boolean_argument
from transreg.transforms.expression import Transform, apply_transform
from transreg.transforms.registry import register
from transreg.transforms.text import as_text

_POSIX_CLASSES: dict[str, Callable[[str], bool]] = {
    "alpha": str.isalpha,
    "alnum": str.isalnum,
    "upper": str.isupper,
    "lower": str.islower,
    "space": str.isspace,
    "print": str.isprintable,
    "graph": lambda character: character.isprintable() and not character.isspace(),
    "cntrl": lambda character: character < " " or character == "\x7f",
    "blank": " \t".__contains__,
    "digit": string.digits.__contains__,
    "xdigit": string.hexdigits.__contains__,
    "punct": string.punctuation.__contains__,
}
# A bracket expression, an escape, the end anchor, or a bracket that is never closed.
_TOKEN_PATTERN = re.compile(r"\[(?P<negation>\^?)(?P<items>\]?(?:\[:\w+:\]|\\[^\]]|[^\]])*)\]|\\.|\$|\[")
# Within a bracket expression: a POSIX class, a character or a range.
_BRACKET_ITEM = re.compile(r"\[:(?P<posix_class>\w+):\]|(?P<first>\\.|.)(?:-(?P<last>\\.|.))?", re.DOTALL)
_SET_OPERATORS = frozenset("[-&~|")  # literal in R, but Python reserves them for set operations and warns
_CODE_POINT_COUNT = 0x10000  # POSIX classes cover the Basic Multilingual Plane
_ANCHOR_TRANSLATIONS = {r"\<": r"\b(?=\w)", r"\>": r"\b(?<=\w)", "$": r"\Z"}


@dataclass(frozen=True)
class PatternMatch(Transform):
    """Whether each text value contains `pattern`. As in R, the result for a missing value is FALSE."""

    saved_as = "grepl"

    pattern: str
    ignore_case: bool
    syntax: str  # extended, perl or fixed

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        flags = re.DOTALL if self.syntax == "extended" else re.NOFLAG
        if self.ignore_case:
            flags |= re.IGNORECASE
        try:
            if self.syntax == "fixed":
                return re.compile(re.escape(self.pattern), flags)
            return re.compile(_TOKEN_PATTERN.sub(self._translate_token, self.pattern), flags)
        except (re.error, OverflowError, RecursionError) as error:
            raise TransregError(
                f"the pattern is not a regular expression ({getattr(error, 'msg', error)}). "
                "To match it literally, add fixed = TRUE."
            ) from None

    def _translate_token(self, token: re.Match[str]) -> str:
        if token[0] == "[":
            raise re.error("unterminated character set")
        if token["items"] is not None:
            return f"[{token['negation']}{_BRACKET_ITEM.sub(_translate_bracket_item, token['items'])}]"
        return _ANCHOR_TRANSLATIONS.get(token[0], token[0]) if self.syntax == "extended" else token[0]

    def apply(self, x: Value) -> Logical:
        text, search = as_text(as_single_column(x)), self._regex.search
        return Logical(np.array([*(search(label) is not None for label in text.labels), False], float).take(text.codes))


def _translate_bracket_item(item: re.Match[str]) -> str:
    if item["posix_class"]:
        return _expand_posix_class(item["posix_class"])
    endpoints = [character for character in item.group("first", "last") if character is not None]
    return "-".join(f"\\{character}" if character in _SET_OPERATORS else character for character in endpoints)


@cache
def _expand_posix_class(name: str) -> str:
    """Return the POSIX class `name` as code point ranges, since Python's `re` has no such classes."""
    if name not in _POSIX_CLASSES:
        raise TransregError(f"there is no class [:{name}:]. The classes are {', '.join(_POSIX_CLASSES)}.")
    is_member = [_POSIX_CLASSES[name](chr(code_point)) for code_point in range(_CODE_POINT_COUNT)]
    edges = np.flatnonzero(np.diff([False, *is_member, False])).reshape(-1, 2)
    return "".join(f"\\u{first:04x}-\\u{stop - 1:04x}" for first, stop in edges.tolist())


@register("grepl")
def build_grepl(
    pattern: Argument, x: Argument, ignore_case: Argument = False, perl: Argument = False, fixed: Argument = False
) -> Argument:
    regex_syntax = "perl" if parse_boolean_argument("perl", perl) else "extended"
    syntax = "fixed" if parse_boolean_argument("fixed", fixed) else regex_syntax
    if parse_boolean_argument("ignore.case", ignore_case) and syntax == "fixed":
        raise TransregError("ignore.case does not work with fixed = TRUE. Match against tolower() of the text.")
    return apply_transform(
        PatternMatch(
            arguments.parse_string_argument("the pattern, which comes first,", pattern), bool(ignore_case), syntax
        ),
        x,
    )
