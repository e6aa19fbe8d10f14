"""The public `design` and `model_matrix` verbs: a learned design without a fit, and its matrix."""

import operator
from collections.abc import Callable, Mapping
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy import sparse

from transreg.columns import Floats
from transreg.errors import DataError, TransregError, check_choice
from transreg.estimators.linear.fit import parse_contrasts, parse_name_mapping
from transreg.formula import deparse_expression, parse_formula
from transreg.matrix.conform import open_new_data
from transreg.matrix.dense import DenseColumns
from transreg.matrix.design import MAX_COLUMNS, Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.learn import expand_formula, learn_design
from transreg.matrix.level_scan import scan_levels
from transreg.matrix.model_frame import WARNING_SUFFIX, ModelFrame, build_model_frame, raise_row_errors
from transreg.matrix.model_spec import ModelSpec
from transreg.models.model import FittedModel
from transreg.models.row_results import map_fitted_rows, map_new_rows
from transreg.public import public
from transreg.sources import Block, BlockResult, Source, open_source
from transreg.sources.source import RowErrors, merge_row_errors, warn_row_errors
from transreg.transforms.factors import LEVEL_LIMIT, MAX_LEVELS, MAX_SPARSE_LEVELS
lazy from transreg.matrix.sparse import SparseMatrixBuilder

OUTPUTS = ("pandas", "numpy", "sparse")

_MAX_SPARSE_COLUMNS = 2 * MAX_SPARSE_LEVELS  # admits two factors at the level limit


@dataclass(frozen=True, eq=False, repr=False)
class LearnedDesign:
    """A formula's columns with their learned state, as returned by `design`.

    Each method returns one row per row of `newdata`, with NaN where a value is missing. Without `newdata`, it returns
    the complete rows of the data that the design was learned from. A pickle omits those rows.
    """

    design: Design
    fitting_data: FittingData | None = None

    @cached_property
    def names(self) -> tuple[str, ...]:
        """R's name for each column."""
        return tuple(name for label in self.design.slices for name in self.design.build_column_names(label))

    @property
    def slices(self) -> dict[str, slice]:
        """The columns of "(Intercept)" and of each term, by its label."""
        return dict(self.design.slices)

    def matrix(self, newdata: object = None, *, output: str = "pandas") -> Any:
        """Return the model matrix as a "pandas" frame, a "numpy" array or a "sparse" `scipy.sparse.csr_array`."""
        check_choice("output", output, OUTPUTS)
        if newdata is None:
            design, source = self._complete_rows.design, self._complete_rows.source
        else:
            design = replace(self.design.without_absorbed.prediction_design, offsets=())
            source = open_new_data(newdata, design.inputs)

        def read_block(block: Block, padded: bool = newdata is not None) -> ModelFrame:
            frame = build_model_frame(design, block, WARNING_SUFFIX) if padded else build_model_frame(design, block)
            raise_row_errors({} if padded else frame.row_errors)
            return frame

        if output == "sparse":
            return _build_sparse_matrix(self._sparse_columns, source, read_block, newdata is not None)
        design.check_width(MAX_COLUMNS, 'For more, use output="sparse".')
        frame = _build_dense_matrix(self._dense_columns, source, read_block, newdata is not None, self.names)
        return frame if output == "pandas" else _as_array(frame)

    def response(self, newdata: object = None) -> Any:
        """Return the left side, such as log(y), as a Series aligned with `matrix`."""
        if self.design.response is None:
            raise TransregError(f"{self.design.terms.text} has no response. Write one before the ~.")
        response_design = Design(self.design.terms, (), self.design.response)
        return self._compute_series(
            newdata, response_design, operator.attrgetter("response"), self.design.response.label
        )

    def offset(self, newdata: object = None) -> Any:
        """Return the sum of the offsets, or 0 if there is none, as a Series aligned with `matrix`."""

        def get_offset(frame: ModelFrame) -> Floats:
            return np.zeros(frame.size) if frame.offset is None else frame.offset

        return self._compute_series(
            newdata, Design(self.design.terms, (), None, self.design.offsets), get_offset, "offset"
        )

    def __repr__(self) -> str:
        return f"<design of {self.design.terms.text}, with {self.design.width:,} columns>"

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, which has no training rows and no cached property."""
        return vars(LearnedDesign(self.design))

    def _compute_series(
        self, newdata: object, column_design: Design, compute: Callable[[ModelFrame], Floats], name: str
    ) -> Any:
        series = (
            map_fitted_rows(self._complete_rows, compute)
            if newdata is None
            else map_new_rows(column_design, newdata, compute)
        )
        return series.rename(name) if hasattr(series, "rename") else series

    @property
    def _complete_rows(self) -> FittingData:
        if self.fitting_data is None:
            raise TransregError("this design holds no rows of its own. Pass the data to make columns for.")
        return FittingData(replace(self.design, na_action="omit"), self.fitting_data.source)

    @cached_property
    def _dense_columns(self) -> DenseColumns:
        return DenseColumns(self.design, len(self.names))

    @cached_property
    def _sparse_columns(self) -> Any:
        return SparseMatrixBuilder(self.design)


@public
def design(
    formula: str,
    data: object,
    *,
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
) -> LearnedDesign:
    """Learn a formula's state from the data without fitting. `.matrix(newdata)` applies it to any rows.

    `.names`, `.slices`, `.response(newdata)` and `.offset(newdata)` give what another library needs beside it.

    >>> centred = design("log2(y) ~ I(x - mean(x))", {"x": [1, 2, 6], "y": [2, 4, 8]})
    >>> centred.matrix({"x": [10]})
       (Intercept)  I(x - mean(x))
    0          1.0             7.0
    >>> centred.slices["I(x - mean(x))"], centred.response().tolist()
    (slice(1, 2, None), [1.0, 2.0, 3.0])
    """
    parse_formula(formula)
    rows = _learn_from_source(formula, open_source(data), contrasts, env, MAX_SPARSE_LEVELS, response=True)
    _check_row_errors(rows)
    return LearnedDesign(rows.design, rows)


@public
def model_matrix(
    formula: str | FittedModel,
    data: object = None,
    *,
    newdata: object = None,
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
    output: str = "pandas",
) -> Any:
    """Return the model matrix, with R's columns, of a formula on `data` or of a fitted model on any rows.

    `output` is "pandas" for a frame, "numpy" for an array, or "sparse" for a `scipy.sparse.csr_array`.

    >>> model_matrix("~ g", {"g": ["a", "b", "c"]})
       (Intercept)   gb   gc
    0          1.0  0.0  0.0
    1          1.0  1.0  0.0
    2          1.0  0.0  1.0
    >>> model_matrix("~ g", {"g": ["a", "b", "c"]}, output="sparse").nnz
    5
    """
    check_choice("output", output, OUTPUTS)
    if isinstance(formula, FittedModel):
        if contrasts is not None or env is not None:
            raise TransregError("a fitted model's contrasts and env are fixed. Pass its formula to use others.")
        if data is not None and newdata is not None:
            raise TransregError("with a fitted model, data and newdata both name the rows to evaluate. Pass only one.")
        newdata = data if newdata is None else newdata
        return LearnedDesign(formula.design, formula.get_fitting_data() if newdata is None else None).matrix(
            newdata, output=output
        )
    parse_formula(formula)
    max_levels = MAX_SPARSE_LEVELS if output == "sparse" else MAX_LEVELS
    rows = _learn_from_source(formula, open_source(data).as_borrowed(), contrasts, env, max_levels, response=False)
    if newdata is not None or not rows.source.in_memory:
        _check_row_errors(rows)
    try:
        return LearnedDesign(rows.design, rows).matrix(newdata, output=output)
    except DataError:
        _check_row_errors(rows)  # the error counted one block's invalid rows; report those of all blocks
        raise


def _learn_from_source(
    formula: str, source: Source, contrasts: object, env: object, max_levels: int, response: bool
) -> FittingData:
    """Learn the design of `formula` from `source`, allowing `max_levels` levels per factor.

    If `response` is false, the left side only determines which rows are complete, so it may have any type.
    """
    spec = ModelSpec(formula, contrasts=parse_contrasts(contrasts), env=parse_name_mapping("env", env))
    if (terms := expand_formula(formula, source)).absorbed:
        raise TransregError(
            'factors after a bar have no columns. Write them as terms, as in + factor(firm), with output="sparse".'
        )
    if not response and terms.response is not None:
        spec, terms = replace(spec, required=(deparse_expression(terms.response),)), replace(terms, response=None)
    context = copy_context()
    context.run(LEVEL_LIMIT.set, max_levels)
    rows, _ = scan_levels(*context.run(learn_design, spec, terms, source))
    rows.design.check_width(_MAX_SPARSE_COLUMNS)
    return rows


def _check_row_errors(rows: FittingData) -> None:
    raise_row_errors(rows.reduce(lambda frame: frame.row_errors, merge_row_errors))


def _build_dense_matrix(
    columns: DenseColumns,
    source: Source,
    read_block: Callable[[Block], ModelFrame],
    padded: bool,
    names: tuple[str, ...],
) -> Any:
    """Return the matrix as a frame. If `padded`, each omitted row is a row of NaN."""

    def compute_block(block: Block) -> BlockResult:
        frame = read_block(block)
        values: Any = columns(frame)
        return frame.to_block_result(values, padded)

    return source.map_rows(compute_block, names)


def _build_sparse_matrix(columns: Any, source: Source, read_block: Callable[[Block], ModelFrame], padded: bool) -> Any:
    def compute_block(block: Block) -> tuple[list[Any], RowErrors]:
        frame = read_block(block)
        return [columns(frame, padded)], frame.row_errors

    blocks, row_errors = source.reduce(compute_block, lambda a, b: (a[0] + b[0], merge_row_errors(a[1], b[1])))
    warn_row_errors(row_errors)
    return sparse.vstack(blocks, "csr")


def _as_array(result: Any) -> Any:
    if not hasattr(result, "columns"):  # streamed parts
        return map(_as_array, result)
    if not isinstance(result, pd.DataFrame):
        return result.to_dask_array()
    array = result.to_numpy()
    array.flags.writeable = True  # pandas returns a read-only view, but nothing else references this frame
    return array
