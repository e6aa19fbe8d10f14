"""String functions. Each is evaluated once per distinct value, not once per row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from transreg.columns import Floats, Text, Value
from transreg.errors import TransregError
from transreg.transforms.arguments import Argument, as_single_column, parse_integer_argument, parse_string_argument
from transreg.transforms.expression import Transform, apply_transform
from transreg.transforms.operators import map_labels
from transreg.transforms.registry import register
from transreg.transforms.text import as_text, merge_duplicate_labels

_MAX_PASTED_LENGTH = 1_000  # characters, to bound the memory of nested calls
_MAX_CHARACTER_INDEX = 2**31  # R's strings are shorter


@dataclass(frozen=True)
class Paste(Transform):
    """Joins values as text with `separator`. As in R, a missing value is written as "NA"."""

    saved_as = "paste"

    separator: str

    def apply(self, *values: Value) -> Text:
        return reduce(self._join_pair, map(_as_text_with_na_label, values))

    def _join_pair(self, left: Text, right: Text) -> Text:
        count = len(right.labels)
        pairs, codes = np.unique(left.codes * count + right.codes, return_inverse=True)
        parts = [(left.labels[pair // count], right.labels[pair % count]) for pair in pairs.tolist()]
        if any(len(a) + len(self.separator) + len(b) > _MAX_PASTED_LENGTH for a, b in parts):
            raise TransregError(f"a pasted value can have at most {_MAX_PASTED_LENGTH:,} characters.")
        return merge_duplicate_labels(codes, list(map(self.separator.join, parts)))


def _as_text_with_na_label(value: Value) -> Text:
    text = as_text(as_single_column(value))
    return merge_duplicate_labels(
        np.where(text.codes < 0, len(text.labels), text.codes).astype(np.intp), [*text.labels, "NA"]
    )


@dataclass(frozen=True)
class StringFunction(Transform):
    saved_as = "reword"

    function: str  # toupper, tolower, trimws, or substr from `first` to `last`
    first: int = 1
    last: int = 1

    def apply(self, x: Value) -> Text:
        functions: dict[str, Callable[[str], str]] = {
            "toupper": str.upper,
            "tolower": str.lower,
            "trimws": lambda label: label.strip(" \t\r\n"),
            "substr": lambda label: label[max(self.first, 1) - 1 : self.last],
        }
        text = as_text(as_single_column(x))
        return merge_duplicate_labels(text.codes, list(map(functions[self.function], text.labels)))


@dataclass(frozen=True)
class CountCharacters(Transform):
    saved_as = "nchar"

    def apply(self, x: Value) -> Floats:
        return map_labels(as_text(as_single_column(x)), len)


@register("paste")
def build_paste(x: Argument, *more: Argument, sep: Argument = " ") -> Argument:
    return apply_transform(Paste(parse_string_argument("sep", sep)), x, *more)


@register("paste0")
def build_paste0(x: Argument, *more: Argument) -> Argument:
    return build_paste(x, *more, sep="")


@register("substr")
def build_substr(x: Argument, start: Argument, stop: Argument) -> Argument:
    return apply_transform(
        StringFunction(
            "substr",
            parse_integer_argument("start", start, 0, _MAX_CHARACTER_INDEX),
            parse_integer_argument("stop", stop, 0, _MAX_CHARACTER_INDEX),
        ),
        x,
    )


@register("nchar")
def build_nchar(x: Argument) -> Argument:
    return apply_transform(CountCharacters(), x)


def _apply_string_function(function: str, x: Argument) -> Argument:
    return apply_transform(StringFunction(function), x)


for _name in ("toupper", "tolower", "trimws"):
    register(_name)(partial(_apply_string_function, _name))
