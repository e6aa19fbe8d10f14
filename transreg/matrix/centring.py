"""The working columns: the design's columns, centred so that years and timestamps lose no precision.

With an intercept, each numeric column has a typical value subtracted, and the raw powers x, x^2, x^3 become the
powers of the shifted x. Every leading set of columns keeps its span, so sequential tests are unchanged.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from transreg.columns import Codes, Floats
from transreg.formula.ast import Call, Chain, Node, Number, Parens
from transreg.linalg.r_factor import Centring, create_identity_centring
from transreg.matrix.design import Design, TermBlock
from transreg.matrix.level_scan import ValueSample
from transreg.transforms.poly import RawPoly

_CHUNK_VALUES = 2**20  # 8 MB of columns per chunk; with less, threads wait for the interpreter lock
_MIN_CHUNK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class CentredDesign:
    """A design with a `shift` for each column and the response. Each of `raw_powers` indexes columns x, x^2, ....

    With absorbed factors, the working columns also have their `means` by level subtracted, as in `AbsorbedProjection`.
    """

    design: Design
    shift: Floats
    raw_powers: tuple[tuple[int, ...], ...] = ()
    means: Floats | None = None

    @property
    def response_means(self) -> Floats | None:
        """The response's means by level, shape (1, levels). Added to W @ coefficients, they give the fitted values."""
        return None if self.means is None else self.means[-1:]

    def get_column_writer(self, blocks: Sequence[TermBlock]) -> ColumnWriter:
        """Return the writer for the term `blocks`. It is cached, since an iterative fit requests it in every pass."""
        if (key := tuple([block.start for block in blocks])) not in self._column_writers:
            self._column_writers[key] = ColumnWriter(self, blocks)
        return self._column_writers[key]

    @cached_property
    def _column_writers(self) -> dict[tuple[int, ...], ColumnWriter]:
        return {}

    @cached_property
    def centring(self) -> Centring:
        if not self.design.terms.has_constant:
            return create_identity_centring(len(self.shift))
        rows = [0, *sorted(column for series in self.raw_powers for column in series)]
        forward, backward = np.zeros((2, len(rows), len(self.shift)))
        forward[0], backward[0] = self.shift, -self.shift
        for series in self.raw_powers:
            centre, lower = self.shift[series[0]], [0, *(rows.index(column, 1) for column in series)]
            for power, column in enumerate(series, 1):
                below = np.arange(power)
                binomials = np.array([math.comb(power, k) for k in range(power)], float)
                forward[lower[:power], column] = binomials * centre ** (power - below)
                backward[lower[:power], column] = binomials * (-centre) ** (power - below)
        first = int(not self.design.terms.intercept)  # absorbed factors span the constant without a column
        return Centring(np.array(rows[first:], np.intp), forward[first:], backward[first:])


class ColumnWriter:
    """Writes the working columns of some term blocks, which must include all the numeric ones."""

    def __init__(self, basis: CentredDesign, blocks: Sequence[TermBlock]) -> None:
        indices = [column for block in blocks for column in range(block.start, block.start + block.width)]
        self.columns: Codes = np.array(indices, np.intp)
        self._raw_powers = [[indices.index(column) for column in series] for series in basis.raw_powers]
        # Main effects are written in one operation each: (variable, output rows, shift or coding).
        self._numbers: list[tuple[int, slice, Any]] = []
        self._factors: list[tuple[int, slice, Floats]] = []
        self._others: list[tuple[TermBlock, slice, Any]] = []
        shifts, start = basis.shift.tolist(), 0
        for block in blocks:
            output = slice(start, start := start + block.width)
            values = shifts[block.column_slice]
            shift = None if not any(values) else values[0] if block.width == 1 else np.array(values)[:, None]
            if block.is_main_effect and block.is_numeric:
                self._numbers.append((block.variables[0], output, shift))
            elif block.is_main_effect and shift is None and (coding := block.codings[0]) is not None:
                self._factors.append((block.variables[0], output, coding))
            else:
                self._others.append((block, output, shift))

    def write_columns(self, variables: Any, rows: slice, out: Floats) -> Floats:
        """Write the working columns for `rows` into the start of `out`, shape (columns, rows), and return `out`."""
        for index, output, shift in self._numbers:
            values, destination = variables[index][..., rows], out[output]
            if shift is None:
                destination[...] = values
            else:
                np.subtract(values, shift, out=destination)
        for index, output, coding in self._factors:
            coding.take(variables[index][rows], 1, out[output], "clip")  # the default mode would buffer the output
        for block, output, shift in self._others:
            np.subtract(block.evaluate_columns(variables, rows), 0.0 if shift is None else shift, out=out[output])
        for first, *higher in self._raw_powers:
            for lower, column in zip([first, *higher], higher, strict=False):
                np.multiply(out[lower], out[first], out=out[column])
        return out


def build_uncentred_design(design: Design) -> CentredDesign:
    """Return `design` with zero shifts."""
    return CentredDesign(design, np.zeros(len(design.names) + 1))


def centre_design(design: Design, sample: ValueSample) -> CentredDesign:
    """Return `design` with each numeric column and the response shifted by its median in `sample`."""
    uncentred = build_uncentred_design(design)
    if not design.terms.has_constant:
        return uncentred
    writer = ColumnWriter(uncentred, [block for block in design.term_blocks if block.is_numeric])
    sample_columns = writer.write_columns(sample.values, slice(None), np.zeros((len(writer.columns) + 1, sample.size)))
    if sample.response is not None:
        sample_columns[-1] = sample.response
    sample_columns.sort(axis=1)
    medians = sample_columns[
        :, sample.size // 2
    ].copy()  # data values, so that a constant column shifts to exactly zero
    margin = sample.size // 8
    medians[(sample_columns[:, margin] < 0) & (sample_columns[:, -1 - margin] > 0)] = (
        0  # already centred: a shift would only add error
    )
    shift = uncentred.shift.copy()
    shift[writer.columns], shift[-1] = medians[:-1], medians[-1]
    return CentredDesign(design, np.where(np.isfinite(shift), shift, 0), find_raw_powers(design))


def iter_chunks(row_count: int, width: int) -> Iterator[slice]:
    """Yield at least one slice of `row_count` rows, each short enough for `width` columns to need little memory."""
    if row_count <= _MIN_CHUNK_ROWS:
        return iter([slice(0, row_count)])
    chunk_count = -(-row_count // max(_CHUNK_VALUES // max(width, 1), _MIN_CHUNK_ROWS, min(4 * width, 8192)))
    return (slice(row_count * k // chunk_count, row_count * (k + 1) // chunk_count) for k in range(chunk_count))


def find_raw_powers(design: Design) -> tuple[tuple[int, ...], ...]:
    """Return the column indices of each series x, x^2, ... of two or more raw powers in `design`."""
    if not any(variable.expr.arguments for variable in design.variables):
        return ()
    raw_powers: dict[object, list[int]] = {}
    for block in design.term_blocks:
        if block.is_numeric and block.is_main_effect:
            (index,) = block.variables
            if type(design.variables[index].expr.transform) is RawPoly:
                raw_powers[block] = block.columns.tolist()
            elif block.width == 1:
                base, power = as_power(design.terms.variables[index])
                if len(series := raw_powers.setdefault(base, [])) + 1 == power:
                    series.append(block.start)
    return tuple(tuple(series) for series in raw_powers.values() if len(series) > 1)


def as_power(node: Node) -> tuple[Node, float]:
    """Return (base, exponent): (x, 2) for `I(x^2)`, and (`node`, 1) for anything that is not a power."""
    match node := _strip_wrappers(node):
        case Chain((base, Number(power)), ("^",)):
            return _strip_wrappers(base), power
    return node, 1


def _strip_wrappers(node: Node) -> Node:
    match node:
        case Parens(inner) | Call("I", (inner,)):
            return _strip_wrappers(inner)
    return node
