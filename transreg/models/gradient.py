"""The derivative of a model's centred columns and offset with respect to one predictor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from transreg.columns import Codes, Floats, Value
from transreg.errors import TransregError
from transreg.matrix.centring import CentredDesign
from transreg.matrix.conform import conform_column
from transreg.matrix.design import TermBlock
from transreg.matrix.model_frame import ModelFrame
from transreg.transforms.derivative import differentiate_expression
from transreg.transforms.expression import Expr, as_numbers, evaluate_expression, get_input_columns


@dataclass(frozen=True, eq=False)
class DesignGradient:
    """The derivative of the design, which is zero outside `columns`, the columns of `term_blocks`.

    `derivatives` maps the index of each variable that depends on the predictor to its derivative.
    """

    basis: CentredDesign
    derivatives: dict[int, Expr]
    offsets: tuple[Expr, ...]
    term_blocks: tuple[TermBlock, ...]
    columns: Codes

    def iter_chunks(self, frame: ModelFrame, chunks: Iterator[slice]) -> Iterator[tuple[Floats, Floats]]:
        """Yield, for each of `chunks`, the derivatives of `columns`, of shape (columns, rows), and of the offset."""
        slopes = {k: _evaluate_derivative(expr, frame, frame.values[k].shape) for k, expr in self.derivatives.items()}
        offset = sum((_evaluate_derivative(expr, frame, (frame.size,)) for expr in self.offsets), np.zeros(frame.size))
        for rows in chunks:
            yield self._evaluate_columns(frame.values, slopes, rows), offset[rows]

    def _evaluate_columns(self, values: tuple[Any, ...], slopes: dict[int, Floats], rows: slice) -> Floats:
        out = np.zeros((len(self.columns), rows.stop - rows.start))
        raw_powers = {series[0]: series for series in self.basis.raw_powers}
        for part in self.term_blocks:
            first = int(self.columns.searchsorted(part.start))
            for index in slopes.keys() & set(part.variables):  # the product rule
                replaced = {k: slopes[k] if k == index else values[k] for k in part.variables}
                out[first : first + len(part.names)] += part.evaluate_columns(replaced, rows)
        for part in self.term_blocks:
            if series := raw_powers.get(part.start):  # the columns are powers of the centred variable
                shifted = np.atleast_2d(part.evaluate_columns(values, rows))[0] - self.basis.shift[part.start]
                first, *higher = self.columns.searchsorted(series).tolist()
                product = out[first]
                for power, position in enumerate(higher, 2):
                    product = product * shifted
                    out[position] = power * product
        return out


def build_design_gradient(basis: CentredDesign, name: str) -> DesignGradient:
    """Return the derivative of `basis` with respect to the data column `name`."""
    design = basis.design
    derivatives = {
        index: differentiate_expression(variable.expr, name) for index, variable in enumerate(design.variables)
    }
    slopes = {index: slope for index, slope in derivatives.items() if slope is not None}
    offsets = tuple(
        slope for offset in design.offsets if (slope := differentiate_expression(offset.expr, name)) is not None
    )
    if not slopes and not offsets:
        raise TransregError(
            f"{name} enters the model only as groups or steps, so it has no slope. "
            "Use interpret() to compare its values."
        )
    parts = tuple(part for part in design.term_blocks if slopes.keys() & set(part.variables))
    columns = np.array([column for part in parts for column in part.columns], np.intp)
    return DesignGradient(basis, slopes, offsets, parts, columns)


def get_conformed_column(frame: ModelFrame, name: str, example: Value) -> Value:
    """Return the data column `name` for the usable rows of `frame`, converted to the type of `example`."""
    return conform_column(name, frame.get_column(name), example)


def _evaluate_derivative(expr: Expr, frame: ModelFrame, shape: tuple[int, ...]) -> Floats:
    columns = {name: get_conformed_column(frame, name, example) for name, example in get_input_columns(expr).items()}
    values = as_numbers(evaluate_expression(expr, columns))
    return np.broadcast_to(values[0] if values.ndim > len(shape) else values, shape)
