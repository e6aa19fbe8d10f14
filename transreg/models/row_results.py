"""Results with a value for each row of the fitting data or of new data."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.matrix.conform import open_new_data
from transreg.matrix.design import Design, Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import WARNING_SUFFIX, ModelFrame, build_model_frame
from transreg.models.model import FittedModel
from transreg.passes.quantiles import quantiles
from transreg.passes.scheduler import PassGenerator, run_passes
from transreg.sources import BlockResult

_MAX_LISTED_DF = 5  # up to this many residual degrees of freedom, R's summary lists every residual


class ResidualSummary(NamedTuple):
    """The five-number summary of the weighted residuals or, if there are `labels`, every residual."""

    values: tuple[float, ...]
    labels: tuple[str, ...] | None = None


def map_fitted_rows(
    rows: FittingData, compute: Callable[[ModelFrame], Floats], names: Sequence[str] | None = None
) -> Any:
    """Return `compute(frame)` for the fitted `rows`: one column if `names` is None, or else shape (names, rows)."""
    padded = rows.design.na_action == "exclude"

    def evaluate_frame(cached_frame: ModelFrame) -> BlockResult:
        frame = replace(cached_frame, row_errors={})  # `compute` may record row errors, and the frame may be cached
        return frame.to_block_result(np.atleast_2d(compute(frame)), padded)

    return rows.source.map_rows(rows.build_block_function(evaluate_frame), names)


def map_new_rows(
    design: Design, newdata: object, compute: Callable[[ModelFrame], Floats], names: Sequence[str] | None = None
) -> Any:
    """Return `compute(frame)` for each row of `newdata`, or NaN for an unusable row. It may record row errors."""

    def evaluate_block(block: Any) -> Any:
        frame = build_model_frame(design, block, WARNING_SUFFIX)
        return frame.to_block_result(np.atleast_2d(compute(frame)), padded=True)

    return open_new_data(newdata, design.inputs).map_rows(evaluate_block, names)


def map_new_rows_by_term(
    design: Design, newdata: object, compute: Callable[[ModelFrame], Floats], names: Sequence[str]
) -> Any:
    """As `map_new_rows`, for columns that cycle through the terms. A missing value affects only its own terms."""
    parts = design.non_intercept_blocks

    def evaluate_block(block: Any) -> Any:
        frame = build_model_frame(design, block, WARNING_SUFFIX)
        result = frame.to_block_result(compute(frame), padded=True)
        for index, part in enumerate(parts if frame.omitted else ()):
            term_design = replace(design, variables=tuple(design.variables[k] for k in part.variables), offsets=())
            term_frame = pad_missing_variables(
                build_model_frame(term_design, block, WARNING_SUFFIX), design, part.variables
            )
            result.values[index :: len(parts)] = term_frame.to_block_result(
                compute(term_frame)[index :: len(parts)], padded=True
            ).values
        return result

    return open_new_data(newdata, design.inputs).map_rows(evaluate_block, names)


def pad_missing_variables(frame: ModelFrame, design: Design, variable_indices: Sequence[int]) -> ModelFrame:
    """Expand `frame`, which has only the variables of `design` at `variable_indices`, with zeros for the others."""
    values_by_index = dict(zip(variable_indices, frame.values, strict=True))
    values = (
        values_by_index[k] if k in values_by_index else _build_zero_values(variable, frame.size)
        for k, variable in enumerate(design.variables)
    )
    return replace(frame, values=tuple(values))


def _build_zero_values(variable: Variable, size: int) -> Any:
    if variable.is_factor:
        return np.zeros(size, np.intp)
    return np.zeros((width, size) if (width := variable.count_columns(full=False)) > 1 else size)


def learn_from_rows(rows: FittingData, learner: PassGenerator[Any]) -> Any:
    """Run `learner` on `rows`. The arguments that it yields are functions of a frame."""
    return run_passes(learner, rows.reduce, operator.call)


def build_working_residuals(model: FittedModel, weighted: bool = False) -> Callable[[ModelFrame], Floats]:
    """Return a function from a frame to its working residuals, times the root working weights if `weighted`."""
    compute_working = model.build_working_evaluator()

    def compute_residuals(frame: ModelFrame) -> Floats:
        values, weights = compute_working(frame)
        return values * np.sqrt(weights) if weighted and weights is not None else values

    return compute_residuals


def summarise_residuals(model: FittedModel) -> ResidualSummary:
    """Return the residuals as R's summary prints them."""

    def compute_summary() -> ResidualSummary:
        values = build_working_residuals(model, weighted=True)
        if model.statistics.residual_df > _MAX_LISTED_DF:
            return ResidualSummary(
                learn_from_rows(model.get_fitting_data(), quantiles(values, (0, 0.25, 0.5, 0.75, 1)))
            )

        def list_residuals(frame: ModelFrame) -> list[tuple[float, int, object]]:
            positions = frame.block.start + frame.get_block_indices(np.ones(frame.size, bool))
            return list(
                zip(values(frame).tolist(), positions.tolist(), frame.block.get_row_labels(positions), strict=True)
            )

        residuals, positions, names = zip(*model.get_fitting_data().reduce(list_residuals, operator.add), strict=True)
        if all(type(name) is int for name in names) and names == positions:  # R counts unnamed rows from 1
            names = tuple(position + 1 for position in positions)
        return ResidualSummary(residuals, tuple(map(str, names)))

    return model.get_or_compute_summary(ResidualSummary, compute_summary)
