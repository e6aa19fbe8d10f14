"""The warning about new rows that lie far outside the fitted range of a numeric variable."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import TransregError
from transreg.matrix.conform import open_new_data
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame, build_model_frame
from transreg.models.model import FittedModel
from transreg.sources import Source
from transreg.sources.source import RowSample
from transreg.transforms.expression import as_numbers, get_input_columns

_MARGIN = 0.5  # a value is far outside the fitted range if it is beyond it by this fraction of its width
_MESSAGE = "the fit extrapolates far outside the fitted range in", ", where neither it nor its interval is reliable."

_Ranges = Mapping[str, tuple[float, float]]


class FittedRanges(NamedTuple):
    """The minimum and maximum of each numeric column that a term uses as a number."""

    by_name: _Ranges


def get_fitted_ranges(model: FittedModel) -> FittedRanges:
    """Return the ranges over the fitted rows, which takes one pass."""
    model = model.full_model

    def compute_ranges() -> FittedRanges:
        rows, names = model.get_data_columns(), list_numeric_inputs(model.design)
        return FittedRanges(rows.reduce(lambda frame: _compute_ranges(frame, names), _merge_ranges) if names else {})

    return model.get_or_compute_summary(FittedRanges, compute_ranges)


def _merge_ranges(first: _Ranges, second: _Ranges) -> _Ranges:
    return {name: (min(low, second[name][0]), max(high, second[name][1])) for name, (low, high) in first.items()}


def list_numeric_inputs(design: Design) -> list[str]:
    variables = (design.variables[k] for block in design.non_intercept_blocks for k in block.variables)
    inputs = (item for v in variables if not v.is_factor for item in get_input_columns(v.expr).items())
    return [*dict.fromkeys(name for name, prototype in inputs if isinstance(prototype, np.ndarray))]


def add_extrapolation_warning(
    compute: Callable[[ModelFrame], Floats], model: FittedModel, design: Design, new_source: Source
) -> Callable[[ModelFrame], Floats]:
    """Return `compute`, extended to record the rows of `new_source` that lie far outside the fitted ranges."""
    ranges: _Ranges = {}
    with suppress(TransregError, OSError):  # a prediction does not need the fitted rows, which may be gone
        if not _is_near_first_block(model.full_model, design, new_source):
            ranges = get_fitted_ranges(model).by_name

    def compute_and_check(frame: ModelFrame) -> Floats:
        if masks := _find_distant_rows(frame, ranges):
            is_distant = np.logical_or.reduce([*masks.values()])
            sample, labels = frame.block.sample_rows(frame.get_block_indices(is_distant)), []
            for label, row in zip(sample.first_labels, np.flatnonzero(is_distant), strict=False):
                name = next(name for name, mask in masks.items() if mask[row])
                (low, high), value = ranges[name], as_numbers(frame.get_column(name))[row]
                labels.append(f"{label}: {name} = {value:g}, fitted {low:g} to {high:g}")
            frame.row_errors[_MESSAGE] = RowSample(sample.row_count, tuple(labels))
        return compute(frame)

    return compute_and_check if ranges else compute


def _is_near_first_block(model: FittedModel, design: Design, new_source: Source) -> bool:
    """Return whether the first block of a file shows that no new row is distant, which saves a pass over it."""
    rows = model.fitting_data
    if rows is None or rows.source.in_memory or not new_source.in_memory or FittedRanges in model.summaries:
        return False
    names = list_numeric_inputs(model.design)
    ranges = model.get_or_build(
        "first block ranges",
        lambda: rows.source.summarise_first_block(rows.build_block_function(lambda f: _compute_ranges(f, names))),
    )
    return all(low < high for low, high in ranges.values()) and not open_new_data(new_source, design.inputs).reduce(
        lambda block: bool(_find_distant_rows(build_model_frame(design, block), ranges)), max
    )


def _compute_ranges(frame: ModelFrame, names: list[str]) -> _Ranges:
    columns = {name: as_numbers(frame.get_column(name)) for name in names}
    return {
        name: (float(np.fmin.reduce(values, initial=np.inf)), float(np.fmax.reduce(values, initial=-np.inf)))
        for name, values in columns.items()
    }


def _find_distant_rows(frame: ModelFrame, ranges: _Ranges) -> dict[str, np.ndarray]:
    """Return a mask of the distant rows for each column that has any."""
    masks = {
        name: np.abs(as_numbers(frame.get_column(name)) - (low + high) / 2) > (0.5 + _MARGIN) * (high - low)
        for name, (low, high) in ranges.items()
        if low < high
    }
    return {name: mask for name, mask in masks.items() if mask.any()}
