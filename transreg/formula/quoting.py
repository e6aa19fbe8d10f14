"""R's quoting and escaping of names and strings."""

import re
import unicodedata

from transreg.errors import FormulaError, Span

KEYWORDS = {
    **{word: word for word in ("TRUE", "FALSE", "NA", "NULL", "Inf", "NaN")},
    **dict.fromkeys(("NA_real_", "NA_integer_", "NA_character_", "NA_complex_"), "NA"),
}
PYTHON_KEYWORDS = {"True": "TRUE", "False": "FALSE", "None": "NULL"}
MIN_LONG_INTEGER = 1e15  # R prints 15 significant digits, so it may round an integer from this size on

_RESERVED_WORDS = {*KEYWORDS, "if", "else", "repeat", "while", "function", "for", "in", "next", "break"}
_CONTROL_CHARACTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_ESCAPE_SEQUENCES = {character: "\\" + letter for letter, character in _CONTROL_CHARACTERS.items()} | {"\\": "\\\\"}
_ESCAPE_PATTERN = re.compile(
    r"\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8}|[uU]\{[0-9a-fA-F]{1,8}\}|.)", re.DOTALL
)
_INVALID_START_PATTERN = re.compile(r"[0-9_]|\.[0-9]|$")


def is_name_character(character: str) -> bool:
    category = unicodedata.category(character)
    return character in "._" or category[0] in "LM" or category in ("Nd", "Nl")


def format_name(name: str) -> str:
    """Return `name`, in back-quotes unless it is a syntactic name in R."""
    is_syntactic = (
        name not in _RESERVED_WORDS and not _INVALID_START_PATTERN.match(name) and all(map(is_name_character, name))
    )
    return name if is_syntactic else quote_string(name, "`")


def quote_string(value: str, delimiter: str) -> str:
    return (
        delimiter
        + "".join("\\" + delimiter if character == delimiter else _escape_character(character) for character in value)
        + delimiter
    )


def unquote_string(text: str, span: Span) -> str:
    """Return the value of the string literal or back-quoted name at `span` in `text`."""
    start = span[0] + 1

    def decode_escape(escape: re.Match[str]) -> str:
        code = escape[1]
        if code in _CONTROL_CHARACTERS or code in "\\\"'` \n":
            return _CONTROL_CHARACTERS.get(code, code)
        code_point = int(code, 8) if code[0] in "01234567" else int(code[1:].strip("{}") or "0", 16)
        if 0 < code_point <= 0x10FFFF and not 0xD800 <= code_point <= 0xDFFF:
            return chr(code_point)
        escape_span = (start + escape.start(), start + escape.end())
        raise FormulaError(f"\\{code} is not an escape that R knows. For a backslash, write \\\\.", text, escape_span)

    return _ESCAPE_PATTERN.sub(decode_escape, text[start : span[1] - 1])


def _escape_character(character: str) -> str:
    if character in _ESCAPE_SEQUENCES:
        return _ESCAPE_SEQUENCES[character]
    if unicodedata.category(character) not in ("Cc", "Cs", "Cn", "Zl", "Zp"):
        return character
    code_point = ord(character)
    return (
        f"\\{code_point:03o}"
        if code_point < 0x80
        else f"\\u{code_point:04x}"
        if code_point <= 0xFFFF
        else f"\\U{{{code_point:06x}}}"
    )
