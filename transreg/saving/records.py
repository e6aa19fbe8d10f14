"""The base classes of saved records, and their conversion to and from JSON values.

A record's field names are the keys of the file, so they never change, and a new field needs a default. No type in
memory is written directly: a record converts it field by field, so that renaming it cannot change a file.
"""

import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from transreg.columns import Floats

_MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this
_NON_FINITE_NAMES = ("NaN", "Inf", "-Inf")

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
Index = Annotated[int, msgspec.Meta(ge=0)]
# A number that keeps its type, so that integer degrees of freedom print as integers after loading.
Real = float | Annotated[int, msgspec.Meta(ge=-_MAX_EXACT_INTEGER, le=_MAX_EXACT_INTEGER)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A JSON object of a saved file. `msgspec.convert` validates its keys and types when it is read."""


class ValueRecord[T](Record, frozen=True):
    """A record that converts to and from the in-memory type `T` without any other context."""

    @classmethod
    def from_value(cls, value: T, /) -> Self:
        raise NotImplementedError

    def to_value(self) -> T:
        raise NotImplementedError

    @classmethod
    def from_optional(cls, value: T | None, /) -> Self | None:
        return None if value is None else cls.from_value(value)


class ArrayRecord(ValueRecord[Floats], frozen=True):
    """A float64 array, with `values` in row-major order."""

    shape: tuple[Index, ...]
    values: list[float]

    @classmethod
    def from_value(cls, array: Floats, /) -> Self:
        return cls(array.shape, array.ravel().tolist())

    def to_value(self) -> Floats:
        return np.array(self.values, np.float64).reshape(self.shape)


def to_optional[T](record: ValueRecord[T] | None) -> T | None:
    """Return the in-memory value of `record`, or None if `record` is None."""
    return None if record is None else record.to_value()


def validate(condition: object, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true. `load` and `save` turn it into a TransregError."""
    if not condition:
        raise ValueError(message)


def to_json_value(value: Any) -> Any:
    """Return `value` as dicts, lists and scalars. JSON has no NaN or Inf, so Inf becomes {"number": "Inf"}."""
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        if math.isnan(value):
            return {"number": "NaN"}
        return {"number": "Inf" if value > 0 else "-Inf"}
    if isinstance(value, str | int | None):
        return value
    if type(value) in (tuple, list):  # not a NamedTuple, which needs a record
        return [*map(to_json_value, value)]
    if isinstance(value, np.generic):
        return to_json_value(value.item())
    if isinstance(value, Record):
        config = value.__struct_config__
        tag = {} if config.tag_field is None else {config.tag_field: config.tag}
        return tag | to_json_value(msgspec.structs.asdict(value))
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    raise TypeError(f"{type(value).__name__} must be converted to a Record before it is saved")


def decode_non_finite(json_object: dict[str, Any]) -> Any:
    """Return the float that `json_object` encodes if it is NaN or infinite, and otherwise `json_object` itself."""
    if len(json_object) == 1 and json_object.get("number") in _NON_FINITE_NAMES:
        return float(json_object["number"])
    return json_object
