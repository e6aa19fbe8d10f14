"""The wrapper of public functions, which reports a user's error at the user's own line, and shows progress."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from transreg.active_call import ActiveCall, active_call
from transreg.errors import ArgumentError, TransregError, suggest_name
from transreg.foreign_names import GENERALISED_MIXED_HINT, NONLINEAR_HINT

# The alternative to a keyword that a function lacks, by (function name, keyword).
_KEYWORD_HINTS: dict[tuple[str, ...], str] = {
    ("compare", "newdata"): "To score models on new rows, use validate(m1, m2, newdata=...).",
    ("emmeans", "type"): 'For means in the units of the response, pass scale="original".',
    ("lm", "family"): "Use glm(formula, data, family).",
    ("lm", "instruments"): 'Instruments go in the formula, as in "y ~ w | x ~ z".',
    ("lm", "start"): NONLINEAR_HINT,
    ("lmer", "family"): GENERALISED_MIXED_HINT,
    ("predict", "re_form"): "To omit the random effects, pass random=False.",
}


def public[F: Callable[..., Any]](function: F) -> F:
    """Return `function` wrapped so that the traceback of a `TransregError` omits the package's internal frames.

    A call that is not nested in another is the `ActiveCall`, which shows a status line if it is slow.
    """

    @wraps(function)
    def call_function(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True  # read by IPython and pytest
        call = None if active_call.get() else ActiveCall(function.__name__)
        try:
            if call:
                active_call.set(call)
            return function(*arguments, **keywords)
        except TransregError as error:
            user_error = error
        except TypeError:
            if (argument_error := _build_argument_error(function, arguments, keywords)) is None:
                raise
            user_error = argument_error
        finally:
            if call:
                active_call.set(None)
                call.close()
        raise user_error.with_traceback(None)

    return cast(F, call_function)


def as_function[F: Callable[..., Any]](cls: F, name: str) -> F:
    """Return a function called `name` that instantiates `cls`, so that it can be wrapped by `public`."""
    factory = wraps(cls, ("__doc__",), ())(lambda *arguments, **keywords: cls(*arguments, **keywords))
    factory.__name__ = factory.__qualname__ = name
    return cast(F, factory)


def _build_argument_error(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> ArgumentError | None:
    """Return the error for `arguments` and `keywords` that do not bind to the signature of `function`, else None."""
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        names = [
            name for name, parameter in signature.parameters.items() if parameter.kind is not parameter.VAR_POSITIONAL
        ]
        usage = f"Its arguments are {', '.join(names)}." if names else "It takes only positional arguments."
        unknown = [name for name in keywords if name not in names]
        cause = (
            f"has no argument named {unknown[0]}.{suggest_name(unknown[0], names)}"
            if unknown
            else f"was called wrongly: {error}."
        )
        hint = _KEYWORD_HINTS.get((function.__name__, *unknown[:1]), usage)
        return ArgumentError(f"{function.__name__} {cause} {hint}")
    return None
