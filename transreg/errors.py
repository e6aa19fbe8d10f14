"""The package's exceptions and warnings, and helpers that format their messages."""

import difflib
import importlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

Span = tuple[int, int]

_CONTEXT_CHARACTERS = 60  # characters of a long formula shown on each side of the caret


class TransregError(ValueError):
    """The base class of errors in a formula, an argument or the data.

    >>> from transreg import TransregError, lm
    >>> try:
    ...     lm("y ~ x", {"y": [1, 2, 3]})
    ... except TransregError as error:
    ...     print(str(error).splitlines()[0])
    there is no column named x. The columns are y.
    """


class DataError(TransregError):
    """The data cannot be read, or does not suit the model.

    >>> from transreg import lm
    >>> lm("y ~ x", {"y": [1, 2, 3], "x": [1, 2]})
    Traceback (most recent call last):
    transreg.errors.DataError: the columns differ in length: y has 3 values and x has 2.
    """


class ArgumentError(TransregError, TypeError):
    """A call with a misspelt, missing or surplus argument."""


class FormulaError(TransregError):
    """An error at the character range `span` of the formula `text`, which is displayed with carets under that range.

    >>> print(FormulaError("x is not a column.", "y ~ x", (4, 5)))
    x is not a column.
        y ~ x
            ^
    """

    def __init__(self, message: str, text: str, span: Span) -> None:
        super().__init__(f"{message}\n{_format_caret(text, span)}")
        self.message, self.text, self.span = message, text, span

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.text, self.span)


class TransregWarning(UserWarning):
    """A valid result that the user should check.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", TransregWarning)  # make each one an exception
    """


class _HintedMessage(str):
    """A message for programmers, whose wording for other readers is `base_text`."""

    base_text: str


def add_hint(base_text: str, hint: str = "", *, technical: str | None = None) -> str:
    """Return `base_text` followed by a `hint` for programmers, or replaced by `technical`. `strip_hint` reverses it.

    >>> note = add_hint("Theta is infinite.", 'Use family="poisson".')
    >>> note, strip_hint(note)
    ('Theta is infinite. Use family="poisson".', 'Theta is infinite.')
    """
    message = _HintedMessage(technical or f"{base_text} {hint}".strip())
    message.base_text = base_text
    return message


def strip_hint(message: object) -> str:
    """Return `message` without the text that `add_hint` added, for readers who do not program."""
    return message.base_text if isinstance(message, _HintedMessage) else str(message)


_captured_warnings: ContextVar[list[str] | None] = ContextVar("captured_warnings", default=None)


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Collect the messages passed to `warn` in the current context in the yielded list, without emitting them.

    Other threads and tasks are not affected, because the process-wide warning filters are not modified.
    """
    messages: list[str] = []
    with _captured_warnings.set(messages):
        yield messages


def warn(message: str) -> None:
    """Emit a `TransregWarning` attributed to the first caller outside this package, unless it is being captured."""
    if (messages := _captured_warnings.get()) is not None:
        messages.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("transreg", "functools"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TransregWarning, stacklevel=level)


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `candidates` to `name`, or "" if none is close."""
    by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name[:200].casefold(), by_casefold, n=1, cutoff=0.6)
    return f" Did you mean {by_casefold[matches[0]]}?" if matches else ""


def format_list(items: Sequence[object], max_count: int = 8) -> str:
    """Return the first `max_count` of `items` separated by commas, followed by the number omitted."""
    text = ", ".join(str(item) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"


def format_count(count: float, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise a `TransregError` unless `value`, the argument called `name`, is one of `choices`."""
    if not isinstance(value, str | int | None) or value not in choices:
        raise TransregError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import and return `module`, or raise an error saying that `purpose` needs the package's `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = "scikit-learn" if module == "sklearn" else module.partition(".")[0]
        raise TransregError(
            f'{purpose} needs {package}. In a clone of transreg, run: pip install ".[{extra}]"'
        ) from error


def _format_caret(text: str, span: Span) -> str:
    """Return an excerpt of `text` above a line of carets under `span`."""
    start, end = span[0], min(span[1], span[0] + 2 * _CONTEXT_CHARACTERS)
    line = "".join(character if character.isprintable() else " " for character in text)
    before = ("... " if start > _CONTEXT_CHARACTERS else "") + line[max(0, start - _CONTEXT_CHARACTERS) : start]
    after = line[start : end + _CONTEXT_CHARACTERS] + (" ..." if len(line) > end + _CONTEXT_CHARACTERS else "")
    return f"    {before}{after}\n    {' ' * len(before)}{'^' * max(1, end - start)}"
