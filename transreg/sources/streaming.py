"""Row results computed one block at a time, for data whose result does not fit in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import Value
from transreg.passes.threads import get_thread_count, map_in_order, serial_blas
from transreg.sources.progress import track_progress
from transreg.sources.results import label_values
from transreg.sources.source import (
    Block,
    BlockResult,
    RowErrors,
    Source,
    SourceWrapper,
    merge_row_errors,
    warn_row_errors,
)


@dataclass(frozen=True, eq=False)
class StreamedSource(SourceWrapper):
    """The rows of `inner`, with each row result returned as an iterator over consecutive parts."""

    @property
    def prototypes(self) -> Mapping[str, Value]:
        return self.inner.prototypes

    @property
    def size(self) -> int | None:
        return self.inner.size

    def select(self, names: Sequence[str], persistent: bool = True) -> Source:
        return replace(self, inner=self.inner.select(names, persistent))

    def with_expected_types(self, prototypes: Mapping[str, Value]) -> Source:
        return replace(self, inner=self.inner.with_expected_types(prototypes))

    def iter_blocks(self) -> Iterator[Block]:
        return self.inner.iter_blocks()

    def reduce[S](self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        return self.inner.reduce(summarise, merge)

    def map_rows(
        self, compute: Callable[[Block], BlockResult], names: Sequence[str] | None, input_columns: Sequence[str] = ()
    ) -> Any:
        if input_columns or not self.inner.streams_results:
            return iter([self.inner.map_rows(compute, names, input_columns)])
        return self._iter_parts(self.inner.add_error_context(compute), names)

    def _iter_parts(self, compute: Callable[[Block], BlockResult], names: Sequence[str] | None) -> Iterator[Any]:
        row_errors: RowErrors = {}
        with (
            serial_blas,
            closing(track_progress(self.iter_blocks(), self.size)) as blocks,
            closing(map_in_order(lambda block: (block.start, compute(block)), blocks, get_thread_count())) as results,
        ):
            for start, result in results:
                row_errors = merge_row_errors(row_errors, result.row_errors)
                part = label_values(
                    np.asarray(result.values), pd.RangeIndex(start, start + result.values.shape[1]), names
                )
                yield part if result.is_included is None else part[result.is_included]
        warn_row_errors(row_errors)
