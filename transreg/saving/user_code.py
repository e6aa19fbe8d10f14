"""Records of the user's code: functions in `env`, and registered transforms. Only names and data are saved."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from transreg.errors import TransregError
from transreg.matrix.design import Design
from transreg.saving.constants import SavedConstant, from_saved_constant, to_saved_constant
from transreg.saving.records import Index, Record, ValueRecord
from transreg.transforms.environment import EnvFunction
from transreg.transforms.expression import Transform, iter_subexpressions
from transreg.transforms.registry import FUNCTIONS

_DTYPE_BY_KIND = {"f": "float64", "i": "int64", "u": "int64", "b": "bool", "U": "str"}


class MissingUserCodeError(TransregError):
    """The file is valid, but the model needs a user's function or transform that was not supplied."""


class EnvFunctionRecord(Record, frozen=True):
    """A call of the function `name` in `env`. `constants` pairs an argument's position with its value."""

    name: str
    constants: tuple[tuple[Index, SavedConstant], ...]
    keywords: tuple[str | None, ...]
    kind: str
    width: Index

    @classmethod
    def from_transform(cls, transform: EnvFunction) -> Self:
        constants = tuple((position, to_saved_constant(value)) for position, value in transform.constants)
        return cls(transform.name, constants, transform.keywords, transform.kind, transform.width)

    def to_transform(self, env: Mapping[str, object]) -> EnvFunction:
        if not callable(function := env.get(self.name)):
            raise MissingUserCodeError(
                f"the model calls {self.name:.60}(), which is your own function, and a saved model holds no code. "
                f'In Python, pass it again: load(path, env={{"{self.name:.60}": ...}}).'
            )
        constants = tuple((position, from_saved_constant(value)) for position, value in self.constants)
        return EnvFunction(self.name, function, constants, self.keywords, self.kind, self.width)


class UserTransformRecord(ValueRecord[Transform], frozen=True):
    """A registered transform. `state` maps each of its dataclass fields to a value tagged with its type."""

    name: str
    state: dict[str, Any]

    @classmethod
    def from_value(cls, transform: Any, /) -> Self:
        name = _get_registered_name(type(transform))
        if not dataclasses.is_dataclass(transform):
            raise TransregError(
                f"the transform {name} cannot be saved. Make it a dataclass whose fields hold its state."
            )
        field_names = (field.name for field in dataclasses.fields(transform) if field.init)
        return cls(name, {key: _to_tagged(getattr(transform, key), name) for key in field_names})

    def to_value(self) -> Transform:
        """Return the transform. Its class must already be defined in this process: nothing is imported."""
        state = {key: _from_tagged(value) for key, value in self.state.items()}
        candidates = [
            subclass
            for subclass in iter_subclasses(Transform)
            if subclass.__module__.partition(".")[0] != "transreg" and _get_registered_name(subclass) == self.name
        ]
        if not candidates:
            raise MissingUserCodeError(
                f"the model uses {self.name:.60}, which is your own transform, and a saved model holds no code. "
                "In Python, import or run the code that registers it, and then load the model."
            )
        transform_type: type[Transform] = candidates[-1]  # the newest, if a notebook has defined it twice
        try:
            return transform_type(**state)
        except Exception as error:
            raise MissingUserCodeError(
                f"the transform {self.name} no longer takes the state that was saved: {error}"
            ) from error


def iter_subclasses(base: type[Any]) -> Iterator[type[Any]]:
    """Yield every direct and indirect subclass of `base`, depth first in order of definition."""
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def get_env_functions(design: Design) -> dict[str, object]:
    """Return the `env` functions that `design` calls, by name. Loading needs no other entry of `env`."""
    transforms = (node.transform for variable in design.row_variables for node in iter_subexpressions(variable.expr))
    return {transform.name: transform.function for transform in transforms if isinstance(transform, EnvFunction)}


def _get_registered_name(transform_type: type[Any]) -> str:
    """Return the name that formulas call `transform_type` by, or its class name if a registered function builds it."""
    for name, function in FUNCTIONS.items():
        if getattr(function.learn, "__self__", None) is transform_type:
            return name
    return transform_type.__name__


def _to_tagged(value: Any, transform_name: str) -> Any:
    """Return `value` as JSON values that record its type, so that loading does not rely on a user's annotations."""
    match value.item() if isinstance(value, np.generic) and value.dtype.kind in _DTYPE_BY_KIND else value:
        case None | bool() | str() | float() as scalar:
            return scalar
        case int() as integer:
            return {"integer": integer}
        case np.ndarray() if value.dtype.kind in _DTYPE_BY_KIND:
            return {"array": value.ravel().tolist(), "shape": value.shape, "type": _DTYPE_BY_KIND[value.dtype.kind]}
        case tuple() | list() if type(value) in (tuple, list):
            return {type(value).__name__: [_to_tagged(item, transform_name) for item in value]}
        case dict():
            return {"dict": [[_to_tagged(item, transform_name) for item in pair] for pair in value.items()]}
    raise TransregError(
        f"the transform {transform_name} cannot be saved: it holds a {type(value).__name__}. Its fields may hold "
        "numbers, text, None, numpy arrays, and tuples, lists and dicts of them."
    )


def _from_tagged(value: Any) -> Any:
    match value:
        case None | bool() | str() | float():
            return value
        case {"integer": int(integer)}:
            return integer
        case {"array": list(items), "shape": list(shape), "type": str(dtype)} if dtype in _DTYPE_BY_KIND.values():
            return np.array(items, dtype).reshape(shape)
        case {"tuple": list(items)}:
            return tuple(map(_from_tagged, items))
        case {"list": list(items)}:
            return list(map(_from_tagged, items))
        case {"dict": list(pairs)}:
            return {_from_tagged(key): _from_tagged(item) for key, item in pairs}
    raise ValueError(f"{value!r:.40} is not a valid value in the state of a transform")
