"""Indexing with `[`, which selects elements of a constant vector or columns of a matrix, but never data rows.

`replace` is R's `x[condition] <- value`.
"""

from dataclasses import dataclass

import numpy as np

from transreg.columns import Factor, Logical, Matrix
from transreg.errors import TransregError, format_list
from transreg.passes.scheduler import PassGenerator
from transreg.transforms.arguments import Argument, parse_integer_argument, require_numeric_column
from transreg.transforms.constants import concatenate_constants
from transreg.transforms.expression import Expr, Transform, apply_transform, as_items, as_label, bind_transform
from transreg.transforms.factors import learn_factor
from transreg.transforms.matrices import MatrixColumn
from transreg.transforms.operators import apply_binary_operator
from transreg.transforms.registry import register
from transreg.transforms.rowwise import build_ifelse

INVALID_INDEXING_MESSAGE = (
    "[ ] selects only from constants, or columns from a matrix as in poly(x, 2)[, 1]. Name a column of the data "
    "directly, in back-quotes if it has spaces or symbols, and choose rows with subset=."
)


@dataclass(frozen=True)
class MatrixColumns(Transform):
    saved_as = "matrix_columns"

    positions: tuple[int, ...]

    def apply(self, x: Matrix) -> Matrix:
        return Matrix(x.values[list(self.positions)], tuple(x.labels[k] for k in self.positions))

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return apply_transform(self, *slopes)


@register("[")
def apply_index(x: Argument, *indices: Argument) -> Argument:
    """Return `x[indices]`. An omitted index is passed as None."""
    if any(isinstance(subscript, Expr) for subscript in indices):
        raise TransregError(INVALID_INDEXING_MESSAGE)
    if not isinstance(x, Expr) and len(indices) == 1:
        items = as_items(x)
        return concatenate_constants(tuple(items[k] for k in _resolve_indices(indices[0], len(items))))
    if not isinstance(x, Expr) or len(indices) != 2 or indices[0] is not None:
        raise TransregError(INVALID_INDEXING_MESSAGE)
    labels = x.prototype.labels if isinstance(x.prototype, Matrix) else ("1",)
    positions = _resolve_indices(indices[1], len(labels), labels)
    if not positions or len(set(positions)) < len(positions):
        raise TransregError("choose at least one column, and none twice.")
    if not isinstance(x.prototype, Matrix):  # such as scale(x), which is a one-column matrix in R
        return require_numeric_column(x)
    return bind_transform(MatrixColumn(*positions) if len(positions) == 1 else MatrixColumns(positions), x)


@register("replace")
def replace_values(x: Argument, list_: Argument, values: Argument) -> PassGenerator[Argument]:
    if not isinstance(list_, Expr) or not isinstance(list_.prototype, Logical):
        raise TransregError("list must be a condition on the rows, as in replace(x, is.na(x), 0).")
    if isinstance(values, Expr) or len(as_items(values)) != 1:  # R would use them sequentially, not by row
        raise TransregError("values must be one constant. For a value from each row, write ifelse(condition, z, x).")
    replaced = build_ifelse(
        apply_binary_operator("%in%", list_, True), values, x
    )  # a missing condition replaces nothing
    if not isinstance(x, Expr) or not isinstance(x.prototype, Factor):
        return replaced
    (value,), levels = as_items(values), x.prototype.labels
    if value == value and as_label(value) not in levels:
        raise TransregError(
            f"{as_label(value)} is not a level. Use one of {format_list(levels)}, or as.character() first."
        )
    return (yield from learn_factor(replaced, levels, ordered=x.prototype.ordered))


def _resolve_indices(subscript: Argument, count: int, names: tuple[str, ...] = ()) -> tuple[int, ...]:
    """Return the zero-based indices that R's `subscript` selects among `count` elements.

    `subscript` holds one-based indices, negative indices to exclude, elements of `names`, or a logical mask.
    """
    items = (True,) if subscript is None else as_items(subscript)
    if items and all(isinstance(item, bool) for item in items):
        return tuple(np.flatnonzero(np.resize(items, count)).tolist())
    if items and all(isinstance(item, float) and item < 0 for item in items):
        excluded = set(items)
        return tuple(k for k in range(count) if -k - 1 not in excluded)
    index_by_name = {name: k for k, name in enumerate(names, 1)}
    one_based = (index_by_name.get(item, 0) if isinstance(item, str) else item for item in items)
    return tuple(parse_integer_argument("an index", item, 1, count) - 1 for item in one_based)
