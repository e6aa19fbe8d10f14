"""Locale-independent collation of text, and detection of formatted numbers."""

import re
import unicodedata
from collections.abc import Callable

_MAX_NUMBER_LENGTH = 40  # characters; bounds the regular expression's backtracking
_FORMATTED_NUMBER = re.compile(
    r"[-+(\u2212]?[$€£¥₹]? ?-?(\d{1,3}([,.' \xa0\u202f]\d{2,3})*[,.' \xa0\u202f]\d{3}([.,]\d+)?|\d+([.,]\d*)?|[.,]\d+)"
    r"([eE][-+]?\d+)?\s?[%$€£]?\)?"
)

# The Unicode collation order of common punctuation and accents, and the letters that sort as other letters.
_PUNCTUATION = (
    "\t\n\v\f\r _-\u2010\u2013\u2014,;:!¡?¿.·'\u2018\u2019\"“”«»()[]{}§¶@*/\\&#%`^°©®+±÷\xd7<=>¬|~\u2212≤≥¤¢$£¥€"
)
_ACCENTS = "\u0301\u0300\u0306\u0302\u030c\u030a\u0308\u030b\u0303\u0307\u0338\u0327\u0328\u0304\u0335"
_EXPANSIONS = {"ß": "s\u036fs", "æ": "a\u036fe", "œ": "o\u036fe", "ø": "o\u0338", "ł": "l\u0335", "đ": "d\u0335"}


def is_formatted_number(text: str) -> bool:
    """Return whether `text` is a number with optional separators, currency or percent sign: 3,5 or $1,200 or 5%."""
    return len(text) < _MAX_NUMBER_LENGTH and _FORMATTED_NUMBER.fullmatch(text.strip()) is not None


def compute_collation_key(text: str) -> tuple[str, ...]:
    """Return a key that sorts `text` as an English locale does: by letters, then accents, then lower case first."""
    decomposed = unicodedata.normalize("NFD", text)
    return decomposed.translate(_BY_LETTER), decomposed.translate(_BY_ACCENT), decomposed.translate(_BY_CASE), text


class _CollationTable(dict[int, str]):
    """A table for `str.translate` that computes and caches each character's weight on first use."""

    def __init__(self, weigh: Callable[[str], str]) -> None:
        self.weigh = weigh

    def __missing__(self, code_point: int) -> str:
        decomposed = unicodedata.normalize("NFKD", chr(code_point))
        expanded = _EXPANSIONS.get(decomposed.lower(), decomposed)
        self[code_point] = "".join(map(self.weigh, expanded.upper() if decomposed.isupper() else expanded))
        return self[code_point]


def _compute_letter_weight(character: str) -> str:
    if character in _PUNCTUATION:
        return "1" + chr(_PUNCTUATION.index(character))
    if unicodedata.combining(character):
        return ""
    return {"L": "4", "M": "4", "N": "3"}.get(unicodedata.category(character)[0], "2") + character.lower()


def _compute_accent_weight(character: str) -> str:
    if character in _ACCENTS:
        return chr(1 + _ACCENTS.index(character))
    return character if unicodedata.combining(character) else "\0"


_BY_LETTER = _CollationTable(_compute_letter_weight)
_BY_ACCENT = _CollationTable(_compute_accent_weight)
_BY_CASE = _CollationTable(lambda character: "1" if character.isupper() else "0")
