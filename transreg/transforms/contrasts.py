"""Contrasts: the coding of a factor's levels as columns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Codes, Contrast, Floats
from transreg.errors import TransregError, format_count, suggest_name
from transreg.transforms.arguments import (
    MAX_RESULT_COLUMNS,
    Argument,
    build_numbered_labels,
    parse_integer_argument,
    parse_vector_argument,
)
from transreg.transforms.expression import as_items, as_label
from transreg.transforms.orthogonal import run_lanczos
from transreg.transforms.registry import register

CONTRAST_FAMILIES = ("contr.treatment", "contr.poly", "contr.sum", "contr.helmert", "contr.SAS")
MAX_POLY_LEVELS = 95  # as in R
_MAX_EXPLICIT_LEVELS = 1_000  # in a call such as contr.sum(n), which builds a dense matrix


class SparseContrast(NamedTuple):
    """The nonzero entries of a contrast matrix, sorted by row. `names` has the suffix of each column's name."""

    levels: Codes
    columns: Codes
    values: Floats
    names: tuple[str, ...]

    def to_dense(self, level_count: int) -> Floats:
        matrix = np.zeros((level_count, len(self.names)))
        matrix[self.levels, self.columns] = self.values
        return matrix


def build_contrast_matrix(contrast: Contrast, levels: Sequence[str]) -> tuple[Floats, tuple[str, ...]]:
    """Return the matrix of `contrast`, of shape (len(levels), columns), and the suffix of each column's name."""
    entries = build_sparse_contrast(contrast, levels)
    return entries.to_dense(len(levels)), entries.names


def build_sparse_contrast(contrast: Contrast, levels: Sequence[str]) -> SparseContrast:
    """Return the nonzero entries of `contrast` for `levels`. Treatment and sum contrasts take O(len(levels)) memory."""
    level_count = len(levels)
    if level_count < 2:
        raise TransregError("contrasts need a factor with at least two levels.")
    column_count = level_count - 1 if contrast.how_many is None else contrast.how_many
    columns, ones = np.arange(level_count - 1), np.ones(level_count - 1)
    match contrast.family:
        case "matrix":
            entries = _to_sparse_contrast(*_complete_matrix(contrast, level_count, column_count))
        case "contr.poly":
            entries = _to_sparse_contrast(*_build_polynomial_matrix(np.arange(float(level_count))))
        case "contr.sum":
            rows = np.append(columns, np.full(level_count - 1, level_count - 1))
            entries = SparseContrast(
                rows, np.tile(columns, 2), np.append(ones, -ones), build_numbered_labels(level_count - 1)
            )
        case "contr.helmert":
            if level_count > MAX_RESULT_COLUMNS:
                raise TransregError(f"Helmert contrasts allow at most {MAX_RESULT_COLUMNS:,} levels. Use contr.sum.")
            matrix = np.diag(np.arange(1.0, level_count), -1)[:, :-1] - np.triu(np.ones((level_count, level_count - 1)))
            entries = _to_sparse_contrast(matrix, build_numbered_labels(level_count - 1))
        case _:
            base = (
                level_count
                if contrast.family == "contr.SAS"
                else parse_integer_argument("base", contrast.base, 1, level_count)
            )
            entries = SparseContrast(
                columns + (columns >= base - 1), columns, ones, (*levels[: base - 1], *levels[base:])
            )
    if column_count >= len(entries.names):
        return entries
    is_retained = entries.columns < column_count
    return SparseContrast(
        entries.levels[is_retained],
        entries.columns[is_retained],
        entries.values[is_retained],
        entries.names[:column_count],
    )


def _to_sparse_contrast(matrix: Floats, names: tuple[str, ...]) -> SparseContrast:
    levels, columns = np.nonzero(matrix)
    return SparseContrast(levels, columns, matrix[levels, columns], names)


def as_contrast(spec: Any) -> Contrast:
    """Return the contrast for `spec`, a family name or a matrix with one row per level.

    As in R's `lm`, a matrix with too few columns is not completed.
    """
    if isinstance(spec, Contrast):
        return spec
    if isinstance(spec, str):
        family = spec if spec.startswith("contr.") else f"contr.{spec}"
        if family not in CONTRAST_FAMILIES:
            raise TransregError(
                f"there is no contrast named {spec}.{suggest_name(family, CONTRAST_FAMILIES)} "
                f"Use {', '.join(CONTRAST_FAMILIES)} or a matrix."
            )
        return Contrast(family)
    contrast = build_matrix_contrast(spec)
    return contrast if np.ndim(spec) == 1 else replace(contrast, how_many=len(contrast.matrix[0]))


def build_matrix_contrast(cells: Any, names: tuple[str, ...] = ()) -> Contrast:
    """Return the array or frame `cells` as a contrast. `names` defaults to a frame's column names, if they are text."""
    try:
        matrix = np.asarray(cells, float)
    except TypeError, ValueError:
        matrix = np.empty(0)
    if matrix.ndim not in (1, 2) or not matrix.size or not np.isfinite(matrix).all():
        raise TransregError("a contrast must be a name such as contr.sum, or a matrix of finite numbers.")
    names = names or tuple(getattr(cells, "columns", ()))
    rows = tuple(map(tuple, matrix.reshape(len(matrix), -1).tolist()))
    return Contrast("matrix", matrix=rows, names=names if all(isinstance(name, str) for name in names) else ())


def build_scored_contrast(scores: Argument, count: int) -> Contrast:
    """Return the polynomial contrast for `count` levels located at `scores`."""
    values = parse_vector_argument("scores", scores)
    if len(values) != count or len(set(values)) != count or count < 2 or not np.isfinite(values).all():
        raise TransregError(f"scores must be {count} different finite numbers.")
    return build_matrix_contrast(*_build_polynomial_matrix(np.array(values)))


def _build_polynomial_matrix(scores: Floats) -> tuple[Floats, tuple[str, ...]]:
    count = len(scores)
    if count > MAX_POLY_LEVELS:
        raise TransregError(
            f"polynomial contrasts allow at most {MAX_POLY_LEVELS} levels, not {count:,}. Use contr.treatment."
        )
    basis = run_lanczos(scores - scores.mean(), count**-0.5, count - 1)[0]
    return basis[1:].T, (".L", ".Q", ".C", *(f"^{k}" for k in range(4, count)))[: count - 1]


def _complete_matrix(contrast: Contrast, level_count: int, required_columns: int) -> tuple[Floats, tuple[str, ...]]:
    """Return the matrix of `contrast` and its column names.

    If it has fewer than `required_columns`, columns orthogonal to it and to the intercept are appended.
    """
    matrix = np.array(contrast.matrix)
    row_count, supplied_columns = matrix.shape
    if row_count != level_count:
        raise TransregError(
            f"the contrast matrix has {format_count(row_count, 'row')}, but the factor has {level_count} levels."
        )
    if supplied_columns < required_columns:
        with_intercept = np.column_stack([np.ones(level_count), matrix])
        if np.linalg.matrix_rank(with_intercept) <= supplied_columns:
            raise TransregError("the contrast matrix is singular: a column is constant or a mix of the others.")
        matrix = np.column_stack([matrix, np.linalg.qr(with_intercept, "complete")[0][:, supplied_columns + 1 :]])
    width = matrix.shape[1]
    return matrix, (contrast.names + ("",) * (width - supplied_columns)) if contrast.names else build_numbered_labels(
        width
    )


def _parse_levels_argument(n: Argument) -> tuple[str, ...]:
    items = as_items(n)
    count = parse_integer_argument(
        "the number of levels", items[0] if len(items) == 1 else len(items), 2, _MAX_EXPLICIT_LEVELS
    )
    return build_numbered_labels(count) if len(items) == 1 else tuple(map(as_label, items))


@register("contr.treatment")
def build_treatment_contrast(n: Argument, base: Argument = 1) -> Contrast:
    levels = _parse_levels_argument(n)
    return build_matrix_contrast(
        *build_contrast_matrix(
            Contrast("contr.treatment", parse_integer_argument("base", base, 1, len(levels))), levels
        )
    )


@register("contr.poly")
def build_polynomial_contrast(n: Argument, scores: Argument = None) -> Contrast:
    return (
        _build_explicit_contrast("contr.poly", n)
        if scores is None
        else build_scored_contrast(scores, len(_parse_levels_argument(n)))
    )


def _build_explicit_contrast(family: str, n: Argument) -> Contrast:
    return build_matrix_contrast(*build_contrast_matrix(Contrast(family), _parse_levels_argument(n)))


for _family in ("contr.sum", "contr.helmert", "contr.SAS"):
    register(_family)(partial(_build_explicit_contrast, _family))
