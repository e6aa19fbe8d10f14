"""The functions that a formula may call, and R's rules for matching their arguments."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from transreg.errors import TransregError, suggest_name
from transreg.public import public

OMITTED = object()  # sentinel for an omitted positional argument, as in C(g, , 1)


@dataclass(frozen=True)
class RegisteredFunction:
    """A formula function and its parameter names.

    `learn` takes expressions and constants, and returns an expression, a constant or a `Transform`. If it needs passes
    over the data, it is a generator.
    """

    learn: Callable[..., Any]
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...]
    required: tuple[str, ...]
    variadic: bool

    def match_arguments(self, values: Sequence[Any], names: Sequence[str | None]) -> tuple[list[Any], dict[str, Any]]:
        """Return (args, kwargs) for `learn`, given `values` and their keywords `names`.

        As in R, keywords are matched first, exactly or by unique prefix, and then the other values by position.
        """
        named: dict[str, Any] = {}
        for name, value in zip(names, values, strict=True):
            if name is not None:
                if (parameter := self._resolve_keyword(name)) in named:
                    raise TransregError(f"the argument {_to_r_name(parameter)} is given twice.")
                named[parameter] = value
        unnamed = [value for name, value in zip(names, values, strict=True) if name is None]
        unfilled = [parameter for parameter in self.positional if parameter not in named]
        named.update(pair for pair in zip(unfilled, unnamed, strict=False) if pair[1] is not OMITTED)
        extra = [value for value in unnamed[len(unfilled) :] if value is not OMITTED]
        if extra and not self.variadic:
            raise TransregError(f"there are too many arguments. The arguments are: {self._format_parameters()}.")
        if missing := [parameter for parameter in self.required if parameter not in named]:
            raise TransregError(f"the argument {_to_r_name(missing[0])} is missing.")
        leading = [named.pop(parameter) for parameter in self.positional] if extra else []
        return [*leading, *extra], named

    def _resolve_keyword(self, name: str) -> str:
        keyword = name.replace("_", ".")
        parameters = {_to_r_name(parameter): parameter for parameter in self.positional + self.keyword_only}
        prefix_matches = [candidate for candidate in parameters if candidate.startswith(keyword)]
        if keyword not in parameters and len(prefix_matches) != 1:
            raise TransregError(
                f"there is no argument named {name}.{suggest_name(name, parameters)} "
                f"The arguments are: {self._format_parameters()}."
            )
        return parameters[keyword if keyword in parameters else prefix_matches[0]]

    def _format_parameters(self) -> str:
        return ", ".join(map(_to_r_name, self.positional + self.keyword_only)) or "unnamed"


FUNCTIONS: dict[str, RegisteredFunction] = {}


@public
def register[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    """Let formulas call a Transform class, through its `learn` method, or a plain function of expressions.

    Parameters take R's names, with `_` for a dot. See `Transform` for a class.

    >>> from transreg import model_matrix, register
    >>> @register("dozen")
    ... def dozen():
    ...     return 12.0
    >>> model_matrix("~ I(x / dozen()) - 1", {"x": [6, 24]}).to_numpy().ravel().tolist()
    [0.5, 2.0]
    """

    def register_target(target: F) -> F:
        function = inspect_function(getattr(target, "learn", target))
        FUNCTIONS.update(dict.fromkeys(names, function))
        return target

    return register_target


def inspect_function(learn: Callable[..., Any]) -> RegisteredFunction:
    # An annotation may name the class that is being registered, which is not yet defined.
    parameters = inspect.signature(learn, annotation_format=Format.FORWARDREF).parameters.values()
    named_parameters = [
        parameter
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    return RegisteredFunction(
        learn,
        positional=tuple(
            parameter.name for parameter in named_parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ),
        keyword_only=tuple(
            parameter.name for parameter in named_parameters if parameter.kind is parameter.KEYWORD_ONLY
        ),
        required=tuple(parameter.name for parameter in named_parameters if parameter.default is parameter.empty),
        variadic=any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters),
    )


def _to_r_name(parameter: str) -> str:
    return parameter.rstrip("_").replace("_", ".")  # a trailing _ avoids a Python keyword, as in lambda_
