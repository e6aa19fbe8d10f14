"""Least squares in one pass: build each chunk of working columns and fold it into the R factor."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import DataError
from transreg.linalg import group_means
from transreg.linalg.cholesky import is_well_conditioned
from transreg.linalg.group_means import GroupMeans
from transreg.linalg.householder import create_r_factor, merge_r_factors, update_r_factor
from transreg.linalg.r_factor import Centring, RFactor
from transreg.matrix.cells import FactorCells, choose_factor_cells
from transreg.matrix.centring import CentredDesign, ColumnWriter, iter_chunks
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, raise_row_errors
from transreg.matrix.product import add_level_effects
from transreg.passes.hashing import HASH_MODULUS, compute_checksum, compute_index_checksum
from transreg.passes.threads import get_thread_count, map_in_order, serial_blas
from transreg.sources.source import RowErrors, merge_row_errors
from transreg.transforms.expression import as_numbers
lazy from transreg.solvers.fixed_effects.absorb import DummySystem, build_dummy_system, solve_dummy_system

_ASSUMED_ROW_COUNT = 10**7  # for the cost model, when a streamed source does not know its size
_SAMPLE_ROWS, _MIN_SAMPLE_STEP = 4096, 16  # of the sample that predicts the conditioning
# Limits on the magnitudes in the R factor. A predictor's norm, its reciprocal and its coefficient must stay within the
# range of float64, and so must the response's sum of squares. The lower limits leave room for cancellation.
_MIN_PREDICTOR, _MAX_PREDICTOR = 1e-290, 1e300
_MIN_RESPONSE, _MAX_RESPONSE = 1e-140, 1e150


class RowCounts(NamedTuple):
    """Of `total` rows, `fitted` were used, `positive` of those have positive weight, and `omitted` had missing values.

    `checksum` covers the response's data columns in the fitted rows, and `positions` the indices of the other rows.
    """

    total: int
    fitted: int
    positive: int
    omitted: int
    weight: float
    log_weights: float
    weight_range: tuple[float, float]
    checksum: int
    positions: int


class CellSummary(NamedTuple):
    """The means by cell that an R factor was built from. With many levels they are far smaller, so they are saved."""

    cells: FactorCells
    group_means: GroupMeans


class WorkingResponse(NamedTuple):
    """A response and weights to regress in place of a model frame's own.

    `response` has shape (n,) or (response_count, n), with any offset subtracted. It is not centred, so a design whose
    solution will give fitted values must have a zero response shift. `totals` is summed over the pass.
    """

    response: Floats
    weights: Floats | None
    totals: Floats | float = 0.0


class LeastSquaresPass(NamedTuple):
    """The R factor of sqrt(weights) [X y], the row counts under the prior weights, and the summed working `totals`."""

    r_factor: RFactor
    counts: RowCounts
    totals: Floats | float


_BlockSummary = tuple[GroupMeans, RowCounts, RowErrors, Floats | float]


class _SampleTest:
    """Predicts from evenly spaced `rows` whether all of them are well conditioned. It runs when it is first called."""

    def __init__(self, rows: FittingData, summarise_frame: Callable[[ModelFrame], GroupMeans]) -> None:
        self._rows, self._summarise_frame = rows, summarise_frame
        self.result: bool | None = None

    def __call__(self) -> bool:
        if self.result is None:  # threads that race here compute the same result
            source, read_block = self._rows.source, self._rows.build_frame_reader()
            step = max((source.size or 0) // _SAMPLE_ROWS, _MIN_SAMPLE_STEP) | 1  # odd, for alternating rows
            summaries = (self._summarise_frame(read_block(block.take_every(step))) for block in source.iter_blocks())
            self.result = is_well_conditioned(reduce(group_means.merge_group_means, summaries).within)
        return self.result


def factorize_design(
    rows: FittingData,
    basis: CentredDesign,
    working: Callable[[ModelFrame], WorkingResponse] | None = None,
    response_count: int = 1,
    projection: DummySystem | None = None,
) -> LeastSquaresPass:
    """Return the R factor of the working columns of `basis` and the response, from one pass over `rows`.

    `working` replaces each frame's response and weights, and supplies `response_count` responses. Absorbed factors need
    one earlier pass, unless the caller supplies its result as `projection`.
    """
    design, absorbed = basis.design, None
    if design.absorbed:
        shift = basis.shift if working is None else np.append(basis.shift[:-1], np.zeros(response_count))
        with rows.source.limit_blas_threads():
            projection = projection or project_columns(rows, basis, working, response_count)
            absorbed = solve_dummy_system(projection, shift, len(design.names))
    negated_means = None if absorbed is None else -absorbed.means
    cells = FactorCells((), ()) if absorbed else choose_factor_cells(design, rows.source.size or _ASSUMED_ROW_COUNT)
    filler = basis.get_column_writer(
        [block for block in design.term_blocks if not cells.contains_term(block)]
        if cells.variables
        else design.term_blocks
    )
    width, checksum_columns = len(filler.columns), _get_numeric_response_columns(design)
    is_only_block = rows.source.only_block is not None

    def summarise_chunk(
        frame: ModelFrame, supplied: WorkingResponse | None, allows_semidefinite: Callable[[], bool], chunk: slice
    ) -> GroupMeans:
        columns, weights = _build_chunk(basis, filler, frame, supplied, response_count, chunk)
        if negated_means is not None:
            add_level_effects(columns, negated_means, design.level_slices, frame, chunk)
        codes, cell_count = (cells.compute_codes(frame.values, chunk), cells.count) if cells.variables else (None, 0)
        return group_means.compute_group_means(columns, weights, codes, cell_count, allows_semidefinite)

    def summarise_frame(allows_semidefinite: Callable[[], bool], frame: ModelFrame) -> _BlockSummary:
        supplied = None if working is None else working(frame)
        chunks = list(iter_chunks(frame.size, width + response_count))
        is_parallel = is_only_block and len(chunks) > 1  # otherwise the blocks occupy the threads
        map_chunks = partial(map_in_order, threads=min(get_thread_count(), len(chunks))) if is_parallel else map
        summaries = map_chunks(partial(summarise_chunk, frame, supplied, allows_semidefinite), chunks)
        summary = reduce(group_means.merge_group_means, summaries)
        totals = 0.0 if supplied is None else supplied.totals
        return summary, _count_rows(frame, checksum_columns), frame.row_errors, totals

    sample_test = _SampleTest(rows, lambda frame: summarise_chunk(frame, None, bool, slice(0, frame.size)))
    can_repeat_pass = rows.source.in_memory and not is_only_block and design.response is not None
    summarise = partial(summarise_frame, sample_test if can_repeat_pass else bool)
    summary, counts, row_errors, totals = rows.reduce(summarise, _merge_summaries)
    if sample_test.result and not row_errors and not is_well_conditioned(summary.within):
        summary, counts, row_errors, totals = rows.reduce(partial(summarise_frame, bool), _merge_summaries)
    raise_row_errors(row_errors)
    cell_summary = CellSummary(cells, summary) if cells.variables else None
    r = summary.within if cell_summary is None else expand_cell_summary(cell_summary, basis, response_count)
    magnitudes = np.maximum.reduce(np.abs(r))
    _check_overflow(magnitudes, basis)
    _check_underflow(magnitudes, design, has_own_response=working is None)
    centring = basis.centring
    if working is not None and (response_count != 1 or basis.shift[-1]):
        centring = Centring(
            centring.rows, *(np.pad(change[:, :-1], ((0, 0), (0, response_count))) for change in centring[1:])
        )
    return LeastSquaresPass(
        RFactor(r, len(design.names), counts.positive, centring, cell_summary, absorbed), counts, totals
    )


def _check_overflow(magnitudes: Floats, basis: CentredDesign) -> None:
    """Raise DataError if a column is too large. `magnitudes` has the largest entry in each column of the R factor."""
    largest_response = max(magnitudes[len(basis.design.names) :].tolist())
    largest = max(np.maximum.reduce(magnitudes), *map(abs, basis.shift.tolist()))  # NaN if any magnitude is NaN
    if not (largest < _MAX_PREDICTOR and largest_response < _MAX_RESPONSE):
        raise DataError(
            "the model's columns are too large to compute with. Divide the largest variables by a constant."
        )


def _check_underflow(magnitudes: Floats, design: Design, *, has_own_response: bool) -> None:
    """Raise DataError naming a column that is not zero but is too small. A working response is not checked."""
    response_magnitude = magnitudes[-1] if has_own_response else 0.0
    if design.response is not None and 0 < response_magnitude < _MIN_RESPONSE:
        raise build_underflow_error(design.response.label, design)
    limit = _MIN_PREDICTOR * max(response_magnitude, 1.0)
    for name, magnitude in zip(design.names, magnitudes.tolist(), strict=False):
        if 0 < magnitude < limit:
            raise build_underflow_error(name, design)


def build_underflow_error(label: str, design: Design) -> DataError:
    """Return the error for the column `label` of `design`, whose values would underflow float64 in the fit."""
    scalable = "it" if design.weights is None else "it or the weights"
    return DataError(f"the values of {label} are too small to compute with. Multiply {scalable} by a large constant.")


def project_columns(
    rows: FittingData,
    basis: CentredDesign,
    working: Callable[[ModelFrame], WorkingResponse] | None = None,
    response_count: int = 1,
) -> DummySystem:
    """Return the sums by absorbed level of the columns that `factorize_design` would regress, from one pass."""
    filler = ColumnWriter(basis, basis.design.term_blocks)

    def iter_weighted_chunks(frame: ModelFrame) -> Iterator[tuple[slice, Floats, Floats | None]]:
        supplied = None if working is None else working(frame)
        for chunk in iter_chunks(frame.size, len(filler.columns) + response_count):
            yield chunk, *_build_chunk(basis, filler, frame, supplied, response_count, chunk)

    return build_dummy_system(rows, iter_weighted_chunks)


def _build_chunk(
    basis: CentredDesign,
    filler: ColumnWriter,
    frame: ModelFrame,
    supplied: WorkingResponse | None,
    response_count: int,
    chunk: slice,
) -> tuple[Floats, Floats | None]:
    """Return the rows `chunk` of the filler's columns and the responses, shape (columns, rows), and their weights."""
    width, weights = len(filler.columns), frame.weights if supplied is None else supplied.weights
    columns = filler.write_columns(frame.values, chunk, np.empty((width + response_count, chunk.stop - chunk.start)))
    columns[width:] = (
        compute_centred_response(basis, frame, chunk) if supplied is None else supplied.response[..., chunk]
    )
    return columns, None if weights is None else weights[chunk]


def factorize_with_columns(
    rows: FittingData, basis: CentredDesign, columns: Callable[[ModelFrame], Floats], column_count: int
) -> RFactor:
    """Return the R factor of the working columns and `column_count` more from `columns`, under the prior weights."""
    return factorize_design(
        rows, basis, lambda frame: WorkingResponse(columns(frame), frame.weights), column_count
    ).r_factor


def compute_centred_response(basis: CentredDesign, frame: ModelFrame, rows: slice = slice(None)) -> Floats:
    """Return the response minus its offset and its shift."""
    assert frame.response is not None
    response = frame.response[rows] if frame.offset is None else frame.response[rows] - frame.offset[rows]
    return response - basis.shift[-1]  # type: ignore[no-any-return]


def expand_cell_summary(grouped: CellSummary, basis: CentredDesign, response_count: int = 1) -> Floats:
    """Return the full R factor, from one weighted row of means per cell stacked on the within-cell R factor."""
    (cells, summary), column_count = grouped, len(basis.design.names) + response_count
    dense = (block.columns for block in basis.design.term_blocks if not cells.contains_term(block))
    varying = np.concatenate([*dense, np.arange(column_count - response_count, column_count)])
    occupied = np.flatnonzero(summary.totals)

    def factorize_chunk(chunk: slice) -> Floats:
        r = create_r_factor(column_count)
        if chunk.start == 0:
            r[np.ix_(varying, varying)] = summary.within
        chunk_cells = occupied[chunk]
        columns, levels = np.empty((column_count, len(chunk_cells))), cells.decode_levels(chunk_cells)
        for block in filter(cells.contains_term, basis.design.term_blocks):
            columns[block.column_slice] = block.evaluate_columns(levels, slice(None))
        columns[varying] = summary.means[:, chunk_cells]
        columns *= np.sqrt(summary.totals[chunk_cells])
        update_r_factor(r, columns)
        return r

    chunks = list(iter_chunks(len(occupied), column_count))
    with serial_blas:  # a saved model must rebuild identical bits on any number of cores
        return reduce(merge_r_factors, map_in_order(factorize_chunk, chunks, min(get_thread_count(), len(chunks))))


def _get_numeric_response_columns(design: Design) -> list[str]:
    inputs = design.response.inputs if design.response else {}
    return [name for name, prototype in inputs.items() if not hasattr(prototype, "codes")]


def _count_rows(frame: ModelFrame, checksum_columns: list[str]) -> RowCounts:
    response_checksum = compute_checksum([as_numbers(frame.get_column(name)) for name in checksum_columns])
    positions = 0
    if frame.rows is not None:
        positions = compute_index_checksum(np.delete(np.arange(frame.block.size), frame.rows) + frame.block.start)
    weighting = frame.size, float(frame.size), 0.0, (1.0, 1.0)
    if frame.weights is not None:
        positive = frame.weights[frame.weights > 0]
        extremes = float(frame.weights.min(initial=np.inf)), float(frame.weights.max(initial=0))
        weighting = len(positive), float(positive.sum()), float(np.log(positive).sum()), extremes
    return RowCounts(
        frame.block.size, frame.size, weighting[0], frame.omitted, *weighting[1:], response_checksum, positions
    )


def _merge_summaries(first: _BlockSummary, second: _BlockSummary) -> _BlockSummary:
    a, b = first[1], second[1]
    counts = RowCounts(
        a.total + b.total,
        a.fitted + b.fitted,
        a.positive + b.positive,
        a.omitted + b.omitted,
        a.weight + b.weight,
        a.log_weights + b.log_weights,
        (min(a.weight_range[0], b.weight_range[0]), max(a.weight_range[1], b.weight_range[1])),
        (a.checksum + b.checksum) % HASH_MODULUS,
        (a.positions + b.positions) % HASH_MODULUS,
    )
    return (
        group_means.merge_group_means(first[0], second[0]),
        counts,
        merge_row_errors(first[2], second[2]),
        first[3] + second[3],
    )
