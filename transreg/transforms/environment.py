"""The constants and row-wise functions that a user supplies through `env`."""

import datetime
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from transreg.columns import (
    EXACT_INTEGER_LIMIT,
    Codes,
    Contrast,
    Factor,
    Logical,
    Matrix,
    Text,
    Value,
    is_missing,
    take_rows,
)
from transreg.errors import TransregError
from transreg.passes.scheduler import PassGenerator, measure
from transreg.transforms.arguments import MAX_RESULT_COLUMNS, Argument, build_numbered_labels
from transreg.transforms.constants import concatenate_constants, format_not_rowwise_message
from transreg.transforms.contrasts import build_matrix_contrast
from transreg.transforms.expression import ConstantValue, Expr, Scalar, Transform, as_label, as_numbers, bind_transform
from transreg.transforms.text import parse_iso_date
from transreg.transforms.zones import NaiveTime

_PROBE_ROW_COUNT = 8  # evenly spaced rows of each block that are re-evaluated
_PROBE_TOLERANCE = 1e-9  # relative; vectorised and scalar code may round differently

ResultType = tuple[str, int]  # the kind of a result, and its column count if it is a matrix, or else 0


def convert_to_constant(name: str, value: Any) -> ConstantValue:
    """Return the Python object `value` as a formula constant. `name` identifies it in error messages."""
    if value is None or isinstance(value, Contrast):
        return value
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        return _convert_to_scalar(name, value)
    if getattr(value, "ndim", 1) > 1 or any(isinstance(item, list | tuple) for item in value):
        return build_matrix_contrast(value)
    return concatenate_constants(tuple(_convert_to_scalar(name, item) for item in value))


def _convert_to_scalar(name: str, value: Any) -> Scalar:
    if value is None or value is pd.NA or value is pd.NaT:
        return np.nan
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, NaiveTime):
        return value
    if isinstance(value, datetime.date | np.datetime64):
        return parse_iso_date(str(value)) if getattr(value, "tzinfo", None) else NaiveTime(parse_iso_date(str(value)))
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(value) / pd.Timedelta(days=1)
    if isinstance(value, numbers.Integral) and abs(int(value)) >= EXACT_INTEGER_LIMIT:
        return int(value)
    if isinstance(value, numbers.Real):
        return float(str(value) if isinstance(value, np.float32) else value)
    hint = f" To call it, write {name}(...)." if callable(value) else ""
    raise TransregError(
        f"{name} in env must be a number, a string, a date or a sequence of them, not {type(value).__name__}.{hint}"
    )


@dataclass(frozen=True)
class EnvFunction(Transform):
    """A call of a user's function. `constants` holds (position, value) pairs, and columns fill the other positions."""

    saved_as = "env_function"

    name: str
    function: Callable[..., Any]
    constants: tuple[tuple[int, ConstantValue], ...] = ()
    keywords: tuple[str | None, ...] = (None,)
    kind: str = "numbers"  # or logical, or text
    width: int = 0  # the number of columns, if the result is a matrix

    def apply(self, *values: Value) -> Value:
        empty_result = np.empty((0, self.width) if self.width else 0)  # many functions fail on no rows
        result = self.evaluate_rows(values) if len(is_missing(values[0])) else empty_result
        kind, width = _infer_result_type(result)
        if width != self.width or (kind not in (self.kind, "missing") and (kind, self.kind) != ("logical", "numbers")):
            raise TransregError(f"{self.name} returned a different kind of result than it did during fitting.")
        if self.kind == "text":
            codes, labels = pd.factorize(result)
            return Text(codes, tuple(map(as_label, labels)))
        floats = _to_floats(result)
        if self.width:
            return Matrix(np.ascontiguousarray(floats.T), build_numbered_labels(self.width))
        return Logical(floats) if self.kind == "logical" else floats

    def evaluate_rows(self, values: Sequence[Value]) -> NDArray[Any]:
        row_count = len(is_missing(values[0]))
        result = self.call_function(list(map(_as_array, values)))
        if result.ndim not in (1, 2) or len(result) != row_count or not 0 < result[0:1].size <= MAX_RESULT_COLUMNS:
            raise TransregError(
                f"{self.name} must give one value for each row, but returned "
                f"the shape {result.shape} for {row_count:,} rows."
            )
        for value in values:  # a bool array cannot represent missing values, so they are restored here
            if isinstance(value, Logical) and (missing := is_missing(value)).any():
                result = result.astype(object)
                result[missing] = None
        return result

    def call_function(self, columns: list[NDArray[Any]]) -> NDArray[Any]:
        constants, remaining_columns = dict(self.constants), iter(columns)
        values = [
            _as_python(constants[k]) if k in constants else next(remaining_columns) for k in range(len(self.keywords))
        ]
        pairs = list(zip(self.keywords, values, strict=True))
        try:
            result = self.function(*(v for k, v in pairs if k is None), **{k: v for k, v in pairs if k is not None})
            return np.array(np.ma.filled(result.astype(float), np.nan) if np.ma.isMA(result) else result)
        except Exception as error:
            raise TransregError(
                f"{self.name} failed with {type(error).__name__}: {error}. It is called with whole numpy arrays."
            ) from error

    def has_valid_state(self, *prototypes: Value) -> bool:
        constant_positions = [position for position, _ in self.constants]
        column_positions = set(range(len(self.keywords))).difference(constant_positions)
        max_width = MAX_RESULT_COLUMNS if self.kind == "numbers" else 0
        has_valid_type = self.kind in ("numbers", "logical", "text") and self.width <= max_width
        return has_valid_type and len(column_positions) == len(prototypes) == len(self.keywords) - len(
            constant_positions
        )


@dataclass(frozen=True)
class PackArguments(Transform):
    """Packs several columns into one tuple, so that one statistic receives them all."""

    def apply(self, *values: Value) -> Any:
        return values


@dataclass(frozen=True)
class RowIndependenceProbe:
    """The result types of `function`. Raises unless sampled rows give equal values in the block, reversed and alone."""

    function: EnvFunction

    def summarise(self, values: Sequence[Value]) -> frozenset[ResultType]:
        if not len(is_missing(values[0])):
            return frozenset()
        block_result = self.function.evaluate_rows(values)
        result_type, rows = _infer_result_type(block_result), _select_probe_rows(values)
        for subset in (rows[::-1], *rows[:, None]):
            try:
                subset_result = self.function.evaluate_rows([take_rows(value, subset) for value in values])
            except TransregError as error:
                raise TransregError(format_not_rowwise_message(self.function.name)) from error
            if not _are_results_equal(block_result[subset], subset_result):
                raise TransregError(format_not_rowwise_message(self.function.name))
        return frozenset([result_type])

    def merge(self, first: frozenset[ResultType], second: frozenset[ResultType]) -> frozenset[ResultType]:
        return first | second


def learn_env_call(
    name: str, function: Callable[..., Any], values: Sequence[Argument], names: Sequence[str | None]
) -> PassGenerator[Argument]:
    """Return the call of `function` on `values` with keywords `names`, after one pass to check that it is row-wise."""
    columns = tuple(value for value in values if isinstance(value, Expr))
    constants = tuple((k, value) for k, value in enumerate(values) if not isinstance(value, Expr))
    transform = EnvFunction(name, function, constants, tuple(names))
    if not columns:
        return convert_to_constant(f"the result of {name}", transform.call_function([]))
    result_types = yield from measure(
        RowIndependenceProbe(transform), Expr(PackArguments(), columns, columns[0].prototype)
    )
    kinds = {kind for kind, _ in result_types}
    kind = next((kind for kind in ("text", "numbers", "logical") if kind in kinds), "numbers")
    return bind_transform(
        replace(transform, kind=kind, width=max((width for _, width in result_types), default=0)), *columns
    )


def _as_array(value: Value) -> NDArray[Any]:
    """Return `value` as a new array, which the user's function may modify."""
    if isinstance(value, Text | Factor):
        return np.array([*value.labels, None], object).take(value.codes)  # type: ignore[no-any-return]
    return np.asarray(value.values == 1) if isinstance(value, Logical) else np.array(as_numbers(value).T, order="C")


def _as_python(constant: ConstantValue) -> Any:
    """Return `constant` as a Python value. An integral float becomes an int, as counts and digits require."""
    if isinstance(constant, Contrast):
        return np.array(constant.matrix)
    if isinstance(constant, float) and constant.is_integer() and abs(constant) < 2**31:
        return int(constant)
    return np.array(constant) if isinstance(constant, tuple) else constant


def _infer_result_type(result: NDArray[Any]) -> ResultType:
    width = result.shape[1] if result.ndim == 2 else 0
    inferred = pd.api.types.infer_dtype(result[~pd.isna(result)])
    if pd.isna(result).all():
        return "missing", width
    if inferred in ("floating", "integer", "mixed-integer-float", "decimal") or (inferred == "boolean" and width):
        return "numbers", width
    if inferred in ("boolean", "string") and not width:
        return "logical" if inferred == "boolean" else "text", width
    raise TransregError(f"a function in env must give numbers, True and False, or text, but gave {inferred} values.")


def _to_floats(result: NDArray[Any]) -> NDArray[np.float64]:
    return (np.where(pd.isna(result), np.nan, result) if result.dtype == object else result).astype(float, copy=False)


def _select_probe_rows(values: Sequence[Value]) -> Codes:
    """Return evenly spaced row indices, and the missing and extreme rows that imputation or clipping would change."""
    rows = np.linspace(0, len(is_missing(values[0])) - 1, _PROBE_ROW_COUNT).astype(np.intp).tolist()
    for value in values:
        rows.append(int(is_missing(value).argmax()))
        if isinstance(value, np.ndarray) and not np.isnan(value).all():
            rows += [int(np.nanargmin(value)), int(np.nanargmax(value))]
    return np.unique(np.array(rows, np.intp))


def _are_results_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.shape != second.shape or (pd.isna(first) != pd.isna(second)).any():
        return False
    a, b = first[~pd.isna(first)], second[~pd.isna(second)]
    if "text" in (_infer_result_type(a)[0], _infer_result_type(b)[0]):
        return bool(a.tolist() == b.tolist())
    return bool(np.allclose(_to_floats(a), _to_floats(b), rtol=_PROBE_TOLERANCE, atol=0))
