"""The scan that finds which levels the fitted rows use, and samples some typical values."""

from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Contrast, Factor, Floats, Mask, is_missing
from transreg.errors import DataError, format_count, format_list, warn
from transreg.matrix.design import Design, Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, build_model_frame, raise_row_errors
from transreg.sources import Block, Source
from transreg.sources.source import RowErrors, merge_row_errors

_SAMPLE_ROWS = 16  # enough for the approximate medians that centre the columns
_PROBE_ROWS, _PROBE_ROWS_PER_LEVEL = 1024, 16  # the leading rows that usually contain every level


class ValueSample(NamedTuple):
    """Each variable's `values` and the response minus any offset, for `size` of the fitted rows."""

    values: tuple[Any, ...]
    response: Floats | None
    size: int


class _LevelScan(NamedTuple):
    present: dict[int, Mask]
    sample: ValueSample
    usable: int
    omitted: int
    row_errors: RowErrors

    @property
    def is_conclusive(self) -> bool:
        """Whether further rows cannot change the result. Row errors must be counted over all rows."""
        return not self.row_errors and self.sample.size > 0 and all(mask.all() for mask in self.present.values())


def scan_levels(design: Design, source: Source, checks_rows: bool = True) -> tuple[FittingData, ValueSample]:
    """Return the fitting data without the levels that no fitted row has, and a sample of its values.

    The first block usually contains every level, which saves a pass. If `checks_rows`, an undefined value raises
    `DataError`. A source with fixed levels retains them all.
    """
    rows = FittingData(design, source)
    scanned = () if source.has_fixed_levels else design.variables
    level_counts = {i: len(v.levels) for i, v in enumerate(scanned) if type(v.expr.prototype) is Factor}

    def scan_frame(frame: ModelFrame) -> _LevelScan:
        present = {i: np.bincount(frame.values[i], minlength=count) > 0 for i, count in level_counts.items()}
        return _LevelScan(present, _sample_values(frame), frame.size, frame.omitted, frame.row_errors)

    scan_block = rows.build_block_function(scan_frame)

    def scan_first_block(block: Block) -> _LevelScan:
        probe_rows = _PROBE_ROWS + _PROBE_ROWS_PER_LEVEL * max(level_counts.values(), default=0)
        if (
            block.size > 4 * probe_rows
            and (scan := scan_frame(build_model_frame(design, block.take_first(probe_rows)))).is_conclusive
        ):
            return scan
        return scan_block(block)

    scan = source.summarise_first_block(scan_first_block)
    if source.only_block is None and not scan.is_conclusive:
        scan = rows.reduce(scan_frame, _merge_scans)
    if checks_rows or not scan.sample.size:
        raise_row_errors(scan.row_errors)
    if not scan.sample.size:
        raise DataError(_explain_empty_data(design, source, scan))
    variables = tuple(
        [_drop_unused_levels(v, scan.present[i]) if i in level_counts else v for i, v in enumerate(design.variables)]
    )
    return rows if variables == design.variables else FittingData(
        replace(design, variables=variables), source
    ), scan.sample


def _sample_values(frame: ModelFrame) -> ValueSample:
    weighted_rows = np.arange(frame.size) if frame.weights is None else np.flatnonzero(frame.weights > 0)
    indices = weighted_rows[:: len(weighted_rows) // _SAMPLE_ROWS + 1]
    response = None if frame.response is None else frame.response[indices]
    if response is not None and frame.offset is not None:
        response = response - frame.offset[indices]
    return ValueSample(tuple([values.take(indices, axis=-1) for values in frame.values]), response, len(indices))


def _merge_scans(a: _LevelScan, b: _LevelScan) -> _LevelScan:
    present = {index: mask | b.present[index] for index, mask in a.present.items()}
    sample = b.sample if a.sample.size < min(b.sample.size, _SAMPLE_ROWS // 2) else a.sample
    return _LevelScan(
        present, sample, a.usable + b.usable, a.omitted + b.omitted, merge_row_errors(a.row_errors, b.row_errors)
    )


def _drop_unused_levels(variable: Variable, is_present: Mask) -> Variable:
    levels = tuple(compress(variable.levels, is_present.tolist()))
    if len(levels) < 2:
        raise DataError(
            f"{variable.label} has only the level {levels[0]!r} in the fitted rows, so it has no effect to estimate. "
            "Take it out of the formula."
        )
    if len(levels) == len(variable.levels):
        return variable
    prototype = variable.expr.prototype
    if isinstance(prototype, Factor) and prototype.contrast is not None and variable.contrast is prototype.contrast:
        unused = [level for level, is_used in zip(variable.levels, is_present, strict=True) if not is_used]
        warn(
            f"no fitted row has the level {format_list(unused)}, so {variable.label} gets the default contrasts, as in "
            f"R."
        )
        return replace(
            variable, levels=levels, contrast=Contrast("contr.poly" if prototype.ordered else "contr.treatment")
        )
    return replace(variable, levels=levels)


def _find_nonempty_columns(block: Block) -> set[str]:
    return {name for name, value in block.columns.items() if not is_missing(value).all()}


def _explain_empty_data(design: Design, source: Source, scan: _LevelScan) -> str:
    if scan.usable:
        return "there are no rows to fit: all the weights are zero."
    if scan.omitted:
        nonempty = source.reduce(_find_nonempty_columns, lambda first, second: first | second)
        if empty := [name for name in design.inputs if name not in nonempty]:
            return f"there are no rows to fit: the column {empty[0]} is empty. Leave it out of the model."
        needed = format_list(list(design.inputs))
        return f"there are no rows to fit: each of the {format_count(scan.omitted, 'row')} lacks one of {needed}."
    return f"there are no rows to fit: {'none is in the subset' if design.subset else 'the data is empty'}."
