"""A design's uncentred columns as a dense array."""

import numpy as np

from transreg.columns import Floats
from transreg.matrix.centring import ColumnWriter, build_uncentred_design, iter_chunks
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame
from transreg.sources.source import DeferredValues

_CHUNK_WIDTH_MULTIPLE = 4  # chunks are sized as for a matrix this many times as wide


class DenseColumns:
    """Evaluates the model matrix of `design` for any frame."""

    def __init__(self, design: Design, column_count: int) -> None:
        self._writer = ColumnWriter(build_uncentred_design(design), design.term_blocks)
        self._column_count = column_count

    def __call__(self, frame: ModelFrame) -> DeferredValues | Floats:
        """Return the columns, of shape (column_count, frame.size).

        If the frame omits no row they are deferred, so that they can be written into a result without a copy.
        """

        def write_columns(out: Floats) -> None:
            for chunk in iter_chunks(frame.size, _CHUNK_WIDTH_MULTIPLE * self._column_count):
                self._writer.write_columns(frame.values, chunk, out[:, chunk])

        columns = DeferredValues((self._column_count, frame.size), write_columns)
        return columns if frame.rows is None else np.asarray(columns)
