"""Partialling a model's terms out of extra columns, so that many candidate terms are evaluated in one pass."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.linalg.r_factor import compute_column_norms
from transreg.linalg.residual_factor import compute_residual_factor
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.sampling import SampledFittingData
from transreg.models.model import FittedModel
from transreg.models.parameters import StepEvaluator
from transreg.models.r_factor_model import as_r_factor_model


class PartialledColumns(NamedTuple):
    """`r` is the R factor of (I - H) sqrt(W) [C z], for extra columns C and the working response z.

    A regression among its columns has the sums of squares of the same regression on the rows, adjusted for the model's
    terms. `lengths` are the column norms of sqrt(W) [C z], which set the scale of rounding error.
    """

    r: Floats
    lengths: Floats
    row_count: int


def partial_out_terms(
    model: FittedModel,
    columns: Callable[[ModelFrame], Floats],
    column_count: int,
    *,
    excluded_terms: Collection[str] = (),
    sample_fraction: float = 1.0,
    excluded_rows: Sequence[int] = (),
) -> PartialledColumns:
    """Regress `column_count` extra `columns`, of shape (columns, rows), on the model's terms less `excluded_terms`.

    A seeded `sample_fraction` of the rows is read. Each position in `excluded_rows` gets a dummy, which deletes it.
    """
    model = as_r_factor_model(model)
    working, steps, fit = (
        model.build_working_evaluator(),
        StepEvaluator(model.design, model.estimated_breakpoints),
        model.fitted_product,
    )
    needs_fit = bool(excluded_terms or model.design.random)  # GLS needs the random effects in its response
    nuisance_count = len(model.estimated_breakpoints) + len(excluded_rows)

    def evaluate_columns(frame: ModelFrame) -> Floats:
        response = working(frame).values + (fit(frame)[0] if needs_fit else 0)
        dummies = [get_row_positions(frame) == position for position in excluded_rows]
        return np.vstack([*steps(frame), *dummies, columns(frame), np.nan_to_num(response, posinf=0, neginf=0)])

    sampled = (
        model.with_fields(
            fitting_data=SampledFittingData(model.design, model.get_fitting_data().source, sample_fraction)
        )
        if sample_fraction < 1
        else model
    )
    triangle = sampled.compute_extended_r_factor(evaluate_columns, nuisance_count + column_count + 1)
    width, lengths = triangle.width, compute_column_norms(triangle.r[:, -column_count - 1 :])
    triangle = replace(triangle, width=width + nuisance_count)
    if excluded_terms:
        retained_columns = [part.columns for part in model.design.term_blocks if part.label not in excluded_terms]
        triangle = triangle.select_columns(
            np.concatenate([*retained_columns, np.arange(width, width + nuisance_count)])
        )
    return PartialledColumns(compute_residual_factor(triangle), lengths, triangle.row_count - len(excluded_rows))


def get_row_positions(frame: ModelFrame) -> np.ndarray:
    """Return the position of each row of `frame` in the whole data."""
    return frame.block.start + (np.arange(frame.size) if frame.rows is None else frame.rows)
