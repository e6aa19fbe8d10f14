"""Matrix functions: `scale`, `cbind` and `matrix`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from transreg.columns import Contrast, Floats, Matrix, Value
from transreg.errors import TransregError
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.transforms.aggregates import SampleMoments, SampleMomentsStatistic
from transreg.transforms.arguments import (
    MAX_RESULT_COLUMNS,
    Argument,
    build_numbered_labels,
    parse_boolean_argument,
    parse_integer_argument,
    parse_vector_argument,
    require_column,
    require_numeric_column,
)
from transreg.transforms.constants import MAX_VECTOR_LENGTH
from transreg.transforms.contrasts import build_matrix_contrast
from transreg.transforms.expression import Expr, Monomial, Transform, apply_transform, as_numbers, bind_transform
from transreg.transforms.monotone import Affine, Monotone
from transreg.transforms.registry import register

_MAX_SPLIT_COST = 20_000  # column evaluations per block to split one matrix


@dataclass(frozen=True)
class MatrixColumn(Transform):
    saved_as = "matrix_column"

    position: int

    def apply(self, x: Matrix) -> Floats:
        selected: Floats = x.values[self.position]
        return selected

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return apply_transform(self, *slopes)


def split_columns(x: Argument) -> list[Expr]:
    """Return one numeric expression for each column of `x`."""
    if isinstance(x, Expr) and isinstance(x.prototype, Matrix):
        # Each column re-evaluates the whole matrix.
        if len(x.prototype.labels) * _count_evaluated_columns(x) > _MAX_SPLIT_COST:
            raise TransregError("this matrix is too wide to split into columns. Compute its columns in the data first.")
        return [bind_transform(MatrixColumn(position), x) for position in range(len(x.prototype.labels))]
    return [require_numeric_column(x)]


def _count_evaluated_columns(x: Expr) -> int:
    """Return the number of columns computed to evaluate `x`, including those of its subexpressions."""
    width = len(x.prototype.labels) if x.arguments and isinstance(x.prototype, Matrix) else 1
    return width + sum(map(_count_evaluated_columns, x.arguments))


@register("scale")
@dataclass(frozen=True)
class Standardise(Transform):
    saved_as = "scale"

    centres: tuple[float, ...]
    scales: tuple[float, ...]

    @classmethod
    def learn(cls, x: Argument, center: Argument = True, scale: Argument = True) -> PassGenerator[Standardise]:
        columns = split_columns(require_column(x))
        moments: list[SampleMoments] = []
        if center is True or scale is True:
            moments = yield from run_concurrently(
                measure(SampleMomentsStatistic(finite=True), expr) for expr in columns
            )
            if not all(column_moments.size for column_moments in moments):
                raise TransregError("there are no finite values to scale.")
        centres = (
            tuple(column_moments.mean for column_moments in moments)
            if center is True
            else _parse_scale_argument("center", center, 0.0, len(columns))
        )
        if scale is True:
            scales = tuple(_compute_root_mean_square(*pair) for pair in zip(moments, centres, strict=True))
        else:
            scales = _parse_scale_argument("scale", scale, 1.0, len(columns))
        if not all(scales):
            raise TransregError("the scale is zero, as it is when every value is the same.")
        return cls(centres, scales)

    def apply(self, x: Value) -> Value:
        if isinstance(x, Matrix):
            return Matrix((x.values - np.array(self.centres)[:, None]) / np.array(self.scales)[:, None], x.labels)
        return (as_numbers(x) - self.centres[0]) / self.scales[0]

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return apply_transform(Standardise((0.0,) * len(self.centres), self.scales), *slopes)

    def split_into_monotone_steps(self, *arguments: Argument) -> list[Monotone]:
        return [Affine(1, -self.centres[0]), Affine(1 / self.scales[0])]

    def as_monomial(self, atom: Monomial, *arguments: Any) -> Monomial:
        return Counter(arguments[0])

    def has_valid_state(self, *prototypes: Value) -> bool:
        return all(self.scales) and len(self.centres) == len(self.scales) == len(np.atleast_2d(as_numbers(*prototypes)))


def _parse_scale_argument(name: str, value: Argument, neutral: float, count: int) -> tuple[float, ...]:
    per_column = (neutral,) * count if value is False else parse_vector_argument(name, value)
    if len(per_column) != count:
        raise TransregError(f"{name} must be TRUE, FALSE or one number for each column.")
    return per_column


def _compute_root_mean_square(moments: SampleMoments, centre: float) -> float:
    """Return sqrt(sum((x - centre)^2) / (n - 1)) from the `moments` of x."""
    mean_offset = moments.mean - centre
    return math.sqrt((moments.sum_of_squares + moments.size * mean_offset * mean_offset) / max(1, moments.size - 1))


@dataclass(frozen=True)
class Cbind(Transform):
    saved_as = "cbind"

    labels: tuple[str, ...]

    def apply(self, *values: Value) -> Matrix:
        parts = [np.atleast_2d(as_numbers(value)) for value in values]
        (row_count,) = np.broadcast_shapes(*(part.shape[1:] for part in parts))
        return Matrix(np.concatenate([np.broadcast_to(part, (len(part), row_count)) for part in parts]), self.labels)

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return bind_transform(self, *slopes)  # constant slopes stay a matrix, of one row


def bind_columns(values: Sequence[Argument], names: Sequence[str]) -> Argument:
    """Return `values` as the columns of a matrix. As in R, they are labelled by `names`, some of which may be empty."""
    if any(isinstance(value, Expr) for value in values):
        labels: list[str] = []
        for value, name in zip(values, names, strict=True):
            labels += (
                value.prototype.labels if isinstance(value, Expr) and isinstance(value.prototype, Matrix) else [name]
            )
        if len(labels) > MAX_RESULT_COLUMNS:
            raise TransregError(f"this would make {len(labels):,} columns, and the limit is {MAX_RESULT_COLUMNS:,}.")
        return bind_transform(Cbind(tuple(labels) if any(labels) else build_numbered_labels(len(labels))), *values)
    columns = [parse_vector_argument("each column", value) for value in values]
    if len({len(part) for part in columns}) != 1:
        raise TransregError("the columns must have the same length.")
    return build_matrix_contrast(np.array(columns).T, tuple(names) if any(names) else ())


@register("matrix")
def build_constant_matrix(
    data: Argument, nrow: Argument = None, ncol: Argument = None, byrow: Argument = False
) -> Contrast:
    cells = parse_vector_argument("data", data)
    column_count = 1 if ncol is None else parse_integer_argument("ncol", ncol, 1, MAX_VECTOR_LENGTH)
    row_count = (
        max(1, len(cells) // column_count)
        if nrow is None
        else parse_integer_argument("nrow", nrow, 1, MAX_VECTOR_LENGTH)
    )
    column_count = len(cells) // row_count if ncol is None else column_count
    if row_count * column_count != len(cells):
        raise TransregError(f"{len(cells)} values do not fill a matrix of that shape.")
    return build_matrix_contrast(
        np.reshape(cells, (row_count, column_count), order="C" if parse_boolean_argument("byrow", byrow) else "F")
    )
