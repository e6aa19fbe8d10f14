"""Seeded samples of the fitting data, which do not depend on how the rows are stored."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from transreg.columns import Codes, Floats
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.passes.hashing import hash_rows
from transreg.sources import Block
from transreg.sources.derived import take_block_rows
from transreg.sources.source import summarise_block
from transreg.transforms.expression import as_numbers, get_input_columns


@dataclass(frozen=True, eq=False)
class SampledFittingData(FittingData):
    """Fitting data whose passes see approximately `fraction` of the rows."""

    fraction: float = 1.0

    is_sample = True

    def build_block_function[S](self, function: Callable[[ModelFrame], S]) -> Callable[[Block], S]:
        fraction = self.fraction
        return super().build_block_function(lambda frame: function(subsample_frame(frame, fraction)))


def subsample_frame(frame: ModelFrame, fraction: float) -> ModelFrame:
    """Return the rows of `frame` whose index in the data hashes into the lowest `fraction` of the hash range."""
    if fraction >= 1:
        return frame
    indices = np.arange(frame.size) if frame.rows is None else frame.rows
    return frame.select_rows(_find_sampled(indices + frame.block.start, fraction))


def reduce_sample[S](
    rows: FittingData, fraction: float, summarise: Callable[[ModelFrame], S], merge: Callable[[S, S], S]
) -> S:
    """Return `rows.reduce` over the rows of `subsample_frame`, without evaluating the variables of the others."""
    if fraction >= 1 or rows.is_sample:
        return rows.reduce(lambda frame: summarise(subsample_frame(frame, fraction)), merge)
    read_block = rows.build_frame_reader()

    def summarise_sample(block: Block) -> S:
        indices = _find_sampled(np.arange(block.start, block.start + block.size), fraction)
        return summarise(read_block(take_block_rows(block, indices, tuple(block.columns))))

    return rows.source.reduce(summarise_sample, merge)


def _find_sampled(positions: Codes, fraction: float) -> Codes:
    return np.flatnonzero(hash_rows([positions]) < np.uint64(fraction * 2.0**64))


@dataclass(frozen=True, eq=False)
class _SingleFrameData(FittingData):
    frame: ModelFrame

    is_sample = True

    def reduce[S](self, summarise: Callable[[ModelFrame], S], merge: Callable[[S, S], S]) -> S:
        return summarise_block(lambda _: summarise(self.frame), self.frame.block)


def collect_sample(rows: FittingData, fraction: float) -> FittingData:
    """Return about `fraction` of `rows`, drawn in one pass and stored as one frame, so later passes read no data."""
    inputs = get_input_columns(rows.design.response.expr) if rows.design.response else {}
    names = [name for name, prototype in inputs.items() if not hasattr(prototype, "codes")]

    def draw_sample(sample: ModelFrame) -> list[list[Any]]:
        return [
            [
                sample.response,
                sample.offset,
                sample.weights,
                *(as_numbers(sample.get_column(name)) for name in names),
                *sample.values,
            ]
        ]

    block_arrays = zip(*reduce_sample(rows, fraction, draw_sample, operator.add), strict=True)
    response, offset, weights, *columns = (
        None if arrays[0] is None else np.concatenate(arrays, axis=-1) for arrays in block_arrays
    )
    assert response is not None
    block = Block(dict(zip(names, cast(list[Floats], columns), strict=False)), len(response), 0, np.ndarray.tolist)
    frame = ModelFrame(block, block.size, tuple(columns[len(names) :]), response, offset, weights)
    return _SingleFrameData(rows.design, rows.source, frame)
