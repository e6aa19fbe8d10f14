"""Collection of the rows to plot, in one pass and bounded memory: all of them, or a seeded sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Factor, Floats, Text, Value
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.sampling import subsample_frame
from transreg.models.model import FittedModel
from transreg.reference_grid.curves import ColumnArray
from transreg.transforms.expression import as_numbers

MAX_SAMPLE_ROWS = 1_000_000
MAX_SAMPLE_VALUES = 6_000_000
EXTREME_ROW_COUNT = 3


class PointBatch(NamedTuple):
    """Computed `measures`, such as residuals, and `data` columns for the same rows."""

    measures: Mapping[str, Floats]
    data: Mapping[str, ColumnArray]

    def take_rows(self, rows: Codes) -> PointBatch:
        return PointBatch(*({key: column[rows] for key, column in part.items()} for part in self))

    def concatenate_with(self, other: PointBatch) -> PointBatch:
        pairs = zip(self, other, strict=True)
        return PointBatch(*({key: np.concatenate([a[key], b[key]]) for key in a} for a, b in pairs))


class ExtremeRows(NamedTuple):
    """The rows with the largest absolute value of one measure, in descending order, with their index labels."""

    rows: PointBatch
    names: tuple[str, ...]


class PointSample(NamedTuple):
    """`rows` are sampled from the `total_row_count` with positive weight. `extremes` are found among all of those."""

    rows: PointBatch
    extremes: Mapping[str, ExtremeRows]
    total_row_count: int

    @property
    def row_count(self) -> int:
        return len(next(iter((self.rows.measures or self.rows.data).values())))


def sample_points(
    model: FittedModel,
    measure: Callable[[ModelFrame], Mapping[str, Floats]],
    columns: Sequence[str] = (),
    ranked: Sequence[str] = (),
) -> PointSample:
    """Return `measure` and `columns` for a sample of rows, with the extreme rows of each measure named in `ranked`."""
    total = model.counts.positive
    sample_fraction = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // (len(columns) + 1)) / total

    def build_batch(frame: ModelFrame) -> PointBatch:
        return PointBatch(measure(frame), {name: _to_array(frame.get_column(name)) for name in columns})

    def sample_frame(frame: ModelFrame) -> PointSample:
        sampled_frame = subsample_frame(frame, sample_fraction)
        rows = build_batch(sampled_frame)
        all_rows = build_batch(frame) if ranked and sampled_frame is not frame else rows
        extremes = {key: _find_extreme_rows(frame, all_rows, key) for key in ranked}
        return PointSample(
            rows if sampled_frame.weights is None else rows.take_rows(np.flatnonzero(sampled_frame.weights)),
            extremes,
            total,
        )

    return model.get_fitting_data().reduce(sample_frame, _merge_samples)


def _to_array(value: Value) -> ColumnArray:
    if isinstance(value, Text | Factor):
        return np.array([*value.labels, None], object)[value.codes]  # type: ignore[no-any-return]
    return as_numbers(value)


def _find_extreme_rows(frame: ModelFrame, rows: PointBatch, key: str) -> ExtremeRows:
    values = rows.measures[key]
    top = _find_extreme_indices(values if frame.weights is None else np.where(frame.weights > 0, values, 0))
    positions = frame.block.start + (top if frame.rows is None else frame.rows[top])
    return ExtremeRows(rows.take_rows(top), tuple(map(str, frame.block.get_row_labels(positions))))


def _find_extreme_indices(values: Floats) -> Codes:
    """Return the indices of the largest |`values`|, excluding 0 and NaN. Ties go to the first, for any block size."""
    magnitudes = np.nan_to_num(np.abs(values))
    threshold = (
        np.partition(magnitudes, -EXTREME_ROW_COUNT)[-EXTREME_ROW_COUNT] if len(magnitudes) > EXTREME_ROW_COUNT else 0
    )
    indices = np.flatnonzero((magnitudes >= threshold) & (magnitudes > 0))
    return indices[np.argsort(-magnitudes[indices], kind="stable")[:EXTREME_ROW_COUNT]]


def _merge_samples(first: PointSample, second: PointSample) -> PointSample:
    extremes = {}
    for key, a in first.extremes.items():
        rows, names = a.rows.concatenate_with(second.extremes[key].rows), a.names + second.extremes[key].names
        top = _find_extreme_indices(rows.measures[key])
        extremes[key] = ExtremeRows(rows.take_rows(top), tuple(names[index] for index in top))
    return PointSample(first.rows.concatenate_with(second.rows), extremes, first.total_row_count)
