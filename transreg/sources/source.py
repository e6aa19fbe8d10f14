"""`Source`, the interface through which the rest of the package reads data, and the types that it exchanges."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from transreg.active_call import count_pass
from transreg.columns import Codes, Floats, Mask, Value, as_version_1, take_rows
from transreg.errors import DataError, format_count, warn
from transreg.passes.threads import (
    call_without_float_warnings,
    get_thread_count,
    map_in_order,
    merge_in_tree,
    serial_blas,
)
from transreg.sources.progress import track_progress

BLOCK_ROWS = 2**16  # long enough that threads seldom wait for the interpreter lock, short enough to stay in cache
MAX_NAMED_ROWS = 5
_MIN_THREADED_BLAS_ROWS = 512  # BLAS starts no threads for a smaller block


class RowSample(NamedTuple):
    """The number of rows with some error, and the labels of the first few."""

    row_count: int
    first_labels: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"{format_count(self.row_count, 'row')} "
            f"({', '.join(self.first_labels)}{', ...' if self.row_count > len(self.first_labels) else ''})"
        )


RowErrors = Mapping[tuple[str, str], RowSample]  # keyed by the message text before and after the row sample


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """`size` consecutive rows of the selected columns, from position `start`.

    `get_row_labels` maps positions in the whole source to row labels.
    """

    columns: Mapping[str, Value]
    size: int
    start: int
    get_row_labels: Callable[[Codes], Sequence[object]]

    def take_first(self, count: int) -> Block:
        return replace(
            self, columns={name: take_rows(value, slice(count)) for name, value in self.columns.items()}, size=count
        )

    def take_every(self, step: int) -> Block:
        columns = {name: take_rows(value, slice(None, None, step)) for name, value in self.columns.items()}
        return replace(self, columns=columns, size=-(-self.size // step))

    def as_version_1(self) -> Block:
        return replace(self, columns={name: as_version_1(value) for name, value in self.columns.items()})

    def sample_rows(self, positions: Codes) -> RowSample:
        """Return the count and first labels of the rows at `positions`, which are relative to this block."""
        return RowSample(len(positions), tuple(map(str, self.get_row_labels(self.start + positions[:MAX_NAMED_ROWS]))))


@dataclass(frozen=True)
class DeferredValues:
    """An array of `shape` that `write(destination)` computes directly into its destination, which saves a copy."""

    shape: tuple[int, int]
    write: Callable[[Floats], object]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        values = np.empty(self.shape)
        self.write(values)
        return values


class BlockResult(NamedTuple):
    """One block's part of a row result.

    `values` has shape (columns, block rows). `is_included` masks the rows to return, or is None for all.
    """

    values: Any  # Floats or Deferred
    is_included: Mask | None
    row_errors: RowErrors


class Source(ABC):
    """Re-readable blocks of selected columns of the user's data. There is at least one block, which may be empty."""

    in_memory: ClassVar[bool] = False  # whether the rows are in this process, so derived values may be cached
    streams_results: ClassVar[bool] = False  # whether `streamed` saves memory by yielding a row result in parts
    indexed = False  # whether the rows have index labels, and not only positions
    converts_objects_to_text: ClassVar[bool] = (
        False  # whether the storage implicitly converts objects, such as dates, to text
    )

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """Every selectable name: the data's columns, and the named levels of its index."""

    @property
    def index_names(self) -> tuple[str, ...]:
        """The subset of `names` that are index levels. They are used only when a formula or argument names them."""
        return ()

    @property
    def columns(self) -> tuple[str, ...]:
        """The `names` that are not index levels: what `.` expands to."""
        levels = self.index_names
        return tuple(name for name in self.names if name not in levels) if levels else self.names

    @property
    @abstractmethod
    def prototypes(self) -> Mapping[str, Value]:
        """A zero-row value of each selected column, which gives its type."""

    @property
    def size(self) -> int | None:
        """The number of rows, or None if it is unknown without a pass."""
        return None

    @abstractmethod
    def select(self, names: Sequence[str], persistent: bool = True) -> Source:
        """Return the source whose blocks have the columns `names`.

        If `persistent`, later edits to the data either cannot affect it or raise a `DataError`.
        """

    @abstractmethod
    def attach_column(self, name: str, values: object) -> Source:
        """Return the source with an additional column `name`, from `values`, which has one value per row."""

    @abstractmethod
    def iter_blocks(self) -> Iterator[Block]: ...

    @abstractmethod
    def map_rows(
        self, compute: Callable[[Block], BlockResult], names: Sequence[str] | None, input_columns: Sequence[str] = ()
    ) -> Any:
        """Return `compute` of every block with the data's index: a frame of `names`, or a Series for None.

        The frame starts with the data's `input_columns` in their stored types, whether or not they are selected.
        """

    @property
    def has_fixed_levels(self) -> bool:
        """Whether a factor retains the levels that these rows lack, because the design is shared with other rows."""
        return False

    @property
    def only_block(self) -> Block | None:
        """The block, if there is exactly one and it is in memory."""
        return None

    def with_expected_types(self, prototypes: Mapping[str, Value]) -> Source:
        """Return the source for new data whose text is parsed as the types of `prototypes`, which a model learned."""
        return self

    def as_borrowed(self) -> Source:
        """Return the source that copies no columns, for work that ends before the caller can edit the data."""
        return self

    def annotate_errors(self) -> AbstractContextManager[None]:
        """Return a context manager that appends to an error what the source knows about its cause."""
        return nullcontext()

    def add_error_context[S](self, summarise: Callable[[Block], S]) -> Callable[[Block], S]:
        """Return `summarise`, wrapped so that its errors state where in the storage the block is."""
        return summarise

    def limit_blas_threads(self) -> AbstractContextManager[None]:
        """Return a context manager that keeps BLAS serial across several passes.

        BLAS threads that were started between two passes would busy-wait through the next.
        """
        is_small = self.only_block is not None and self.only_block.size < _MIN_THREADED_BLAS_ROWS
        return nullcontext() if is_small else serial_blas

    def summarise_first_block[S](self, summarise: Callable[[Block], S]) -> S:
        """Return `summarise` of the first block."""
        return summarise_block(summarise, next(self.iter_blocks()))

    def reduce[S](self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        """Make one pass: `summarise` each block, and `merge` the summaries in row order.

        Both functions must be pure.
        """
        count_pass()
        if self.only_block is not None:
            return summarise_block(summarise, self.only_block)
        # The generators are closed explicitly: a traceback would keep them, their threads and the progress bar alive.
        with (
            serial_blas,
            np.errstate(all="ignore"),
            closing(track_progress(self.iter_blocks(), self.size)) as blocks,
            closing(map_in_order(summarise, blocks, get_thread_count())) as summaries,
        ):
            return merge_in_tree(summaries, merge)


class UnavailableSource:
    """Replaces, in a pickle, a source whose rows are too many to include. Any use raises a `DataError`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise DataError(
            "this requires the training data, and a pickle does not hold the rows of a large Dask frame. "
            "Use save(model, path) and load(path, data=...)."
        )


def summarise_block[S](summarise: Callable[[Block], S], block: Block) -> S:
    """Return `summarise(block)` with BLAS on one thread, because threading changes the last bits between runs."""
    if block.size < _MIN_THREADED_BLAS_ROWS:
        return call_without_float_warnings(summarise, block)
    with serial_blas:
        return call_without_float_warnings(summarise, block)


def merge_row_errors(first: RowErrors, second: RowErrors) -> RowErrors:
    merged = dict(first)
    for message_parts, sample in second.items():
        earlier = merged.get(message_parts, RowSample(0, ()))
        merged[message_parts] = RowSample(
            earlier.row_count + sample.row_count, (earlier.first_labels + sample.first_labels)[:MAX_NAMED_ROWS]
        )
    return merged


def format_row_errors(row_errors: RowErrors) -> list[str]:
    return [f"{before} {sample}{after}" for (before, after), sample in row_errors.items()]


def warn_row_errors(row_errors: RowErrors) -> None:
    for message in format_row_errors(row_errors):
        warn(message)


@dataclass(frozen=True, eq=False)
class SourceWrapper(Source):
    """A base class for sources that have the columns of `inner`."""

    inner: Source

    @property
    def names(self) -> tuple[str, ...]:
        return self.inner.names

    @property
    def index_names(self) -> tuple[str, ...]:
        return self.inner.index_names

    def attach_column(self, name: str, values: object) -> Source:
        return replace(self, inner=self.inner.attach_column(name, values))

    def annotate_errors(self) -> AbstractContextManager[None]:
        return self.inner.annotate_errors()
