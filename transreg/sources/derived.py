"""Sources that are defined by another source: a selection of its rows, and a placeholder that defers row results."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from transreg.columns import (
    Codes,
    Factor,
    Floats,
    Text,
    Value,
    get_remainders,
    is_missing,
    recode_labels,
    take_rows,
    with_remainders,
)
from transreg.sources.restore import to_series
from transreg.sources.results import gather_row_results
from transreg.sources.source import BLOCK_ROWS, Block, BlockResult, Source, SourceWrapper

MAX_LOADED_VALUES = 2**23  # 64 MB of columns are loaded from a file or from Dask. More are streamed.


class RowSelection(NamedTuple):
    """A pure function `get_indices` from a block that has `columns` to ascending row indices in that block.

    If `has_repeats`, an index may occur several times. The k-th copy of a row then gets its own labels in the columns
    `relabelled`, so that a group that is drawn twice becomes two groups.
    """

    get_indices: Callable[[Block], Codes]
    columns: tuple[str, ...] = ()
    has_repeats: bool = False
    relabelled: tuple[str, ...] = ()

    def select_rows(self, block: Block, names: Sequence[str]) -> Block:
        """Return the selected rows of the columns `names` of `block`."""
        indices = self.get_indices(block)
        selected = take_block_rows(block, indices, names)
        if not self.relabelled:
            return selected
        copy_numbers = np.arange(len(indices)) - np.searchsorted(indices, indices)
        columns = {
            name: _append_copy_numbers(value, copy_numbers) if name in self.relabelled else value
            for name, value in selected.columns.items()
        }
        return replace(selected, columns=columns)


@dataclass(frozen=True, eq=False)
class SharedState:
    """The `source` from which several fits learn their transforms and levels, and a cache of the learned `designs`."""

    source: Source
    designs: dict[object, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class SelectedRows(SourceWrapper):
    """The rows of `inner` that `selection` chooses. Unlike with `subset`, the other rows are invisible to learning.

    With `shared`, a fit instead takes its transforms and levels from `shared.source`. `loaded` is a copy of the rows
    in memory, which serves every pass that needs no other columns. `row_count` is None if it is unknown. If it is
    known, streamed blocks are numbered consecutively, which takes one more pass.
    """

    selection: RowSelection
    shared: SharedState | None = None
    row_count: int | None = None
    loaded: Block | None = None
    selected: tuple[str, ...] = ()

    @property
    def in_memory(self) -> bool:  # type: ignore[override]
        return self.inner.in_memory or self._is_loaded

    @property
    def indexed(self) -> bool:  # type: ignore[override]
        return self.inner.indexed

    @property
    def converts_objects_to_text(self) -> bool:  # type: ignore[override]
        return self.inner.converts_objects_to_text

    @property
    def has_fixed_levels(self) -> bool:
        return self.shared is not None

    @cached_property
    def prototypes(self) -> Mapping[str, Value]:
        prototypes, empty_text = self.inner.prototypes, Text(np.zeros(0, np.intp), ())
        return {name: empty_text if name in self.selection.relabelled else prototypes[name] for name in self.selected}

    @property
    def size(self) -> int | None:
        return sum(block.size for block in self._blocks) if self.in_memory else self.row_count

    def select(self, names: Sequence[str], persistent: bool = True) -> SelectedRows:
        required_names = tuple(dict.fromkeys([*names, *self.selection.columns]))
        if self.inner.prototypes.keys() >= set(required_names):
            return self if tuple(names) == self.selected else replace(self, selected=tuple(names))
        return replace(self, inner=self.inner.select(required_names, persistent), selected=tuple(names))

    def attach_column(self, name: str, values: object) -> Source:
        return replace(self, inner=self.inner.attach_column(name, values), shared=None, loaded=None)

    @property
    def only_block(self) -> Block | None:
        return self._blocks[0] if self.in_memory and len(self._blocks) == 1 else None

    def iter_blocks(self) -> Iterator[Block]:
        return iter(self._blocks) if self.in_memory else map(self._build_selector(), self.inner.iter_blocks())

    def summarise_first_block[S](self, summarise: Callable[[Block], S]) -> S:
        if self.in_memory:
            return super().summarise_first_block(summarise)
        select_rows = self._build_selector()
        return self.inner.summarise_first_block(lambda block: summarise(select_rows(block)))

    def reduce[S](self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        if self.in_memory:
            return super().reduce(summarise, merge)
        select_rows = self._build_selector()
        return self.inner.reduce(lambda block: summarise(select_rows(block)), merge)

    def map_rows(
        self, compute: Callable[[Block], BlockResult], names: Sequence[str] | None, input_columns: Sequence[str] = ()
    ) -> Any:
        if self.selection.has_repeats:  # the result has more rows than `inner` can label, so it is assembled here
            source = self.select(tuple(dict.fromkeys([*self.selected, *input_columns])))
            block = concatenate_blocks(list(source.iter_blocks()))
            index = pd.Index(block.get_row_labels(np.arange(block.size)))  # type: ignore[arg-type]
            inputs = {name: to_series(block.columns[name]) for name in input_columns}
            return gather_row_results(replace(source, loaded=block), compute, names, index, inputs)
        get_indices, selected = self.selection.get_indices, self.selected

        def compute_selected_rows(block: Block) -> BlockResult:
            indices, is_included = get_indices(block), np.zeros(block.size, bool)
            result = compute(take_block_rows(block, indices, selected))
            values = np.full((result.values.shape[0], block.size), np.nan)
            values[:, indices] = result.values
            is_included[indices] = True if result.is_included is None else result.is_included
            return BlockResult(values, is_included, result.row_errors)

        return self.inner.map_rows(compute_selected_rows, names, input_columns)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_blocks"} | {"loaded": None}

    @property
    def _is_loaded(self) -> bool:
        return self.loaded is not None and self.loaded.columns.keys() >= set(self.selected)

    @cached_property
    def _blocks(self) -> list[Block]:
        """The blocks of in-memory rows, numbered consecutively. Few rows form one block, which needs no threads."""
        if self.loaded is not None and self._is_loaded:
            block = replace(self.loaded, columns={name: self.loaded.columns[name] for name in self.selected})
            if block.size <= BLOCK_ROWS:
                return [block]
            parts = np.array_split(np.arange(block.size), -(-block.size // BLOCK_ROWS))
            return [take_block_rows(block, part, self.selected, start=int(part[0])) for part in parts]
        selection, names = self.selection, self.selected
        blocks = self.inner.reduce(lambda block: [selection.select_rows(block, names)], operator.add)
        is_small = len(blocks) > 1 and sum(block.size for block in blocks) <= BLOCK_ROWS // 2
        starts = accumulate((block.size for block in blocks), initial=0)
        return [concatenate_blocks(blocks)] if is_small else list(map(_renumber_block, blocks, starts, strict=False))

    @cached_property
    def _starts(self) -> dict[int, int]:
        """The position of the first selected row of each block of `inner`, by that block's start."""
        get_indices = self.selection.get_indices
        sizes = self.inner.reduce(lambda block: [(block.start, len(get_indices(block)))], operator.add)
        starts = accumulate((size for _, size in sizes), initial=0)
        return {block_start: start for (block_start, _), start in zip(sizes, starts, strict=False)}

    def _build_selector(self) -> Callable[[Block], Block]:
        selection, names = self.selection, self.selected  # a closure over self would pickle the source
        if self.row_count is None:
            return lambda block: selection.select_rows(block, names)
        starts = self._starts
        return lambda block: _renumber_block(selection.select_rows(block, names), starts[block.start])


class BlockFunction(NamedTuple):
    """A row result that has not been computed: `compute` of a block that has the columns `inputs`."""

    compute: Callable[[Block], BlockResult]
    names: Sequence[str] | None
    inputs: Mapping[str, Value]


@dataclass(frozen=True, eq=False)
class DeferredSource(SourceWrapper):
    """New data for which a verb returns a `BlockFunction`, so that one pass can evaluate many models."""

    expected_types: Mapping[str, Value] = field(default_factory=dict)
    selected: tuple[str, ...] = ()

    @property
    def prototypes(self) -> Mapping[str, Value]:
        return self._selection.prototypes

    def select(self, names: Sequence[str], persistent: bool = True) -> Source:
        return replace(self, selected=tuple(names))

    def with_expected_types(self, prototypes: Mapping[str, Value]) -> Source:
        return replace(self, expected_types=prototypes)

    def iter_blocks(self) -> Iterator[Block]:
        return self._selection.iter_blocks()

    def map_rows(
        self, compute: Callable[[Block], BlockResult], names: Sequence[str] | None, input_columns: Sequence[str] = ()
    ) -> BlockFunction:
        return BlockFunction(compute, names, self.expected_types)

    @cached_property
    def _selection(self) -> Source:
        return self.inner.select(self.selected, persistent=False)


@dataclass(frozen=True)
class _SelectedRowLabels:
    """The labels of the rows at `indices` of a block that begins at `block_start`, numbered from `start`."""

    get_block_labels: Callable[[Codes], Sequence[object]]
    block_start: int
    indices: Codes
    start: int

    def __call__(self, positions: Codes) -> Sequence[object]:
        return self.get_block_labels(self.block_start + self.indices[positions - self.start])


def load_if_small(source: Source, row_count: int) -> Source:
    """Return `source`, of `row_count` rows, with its selected columns in memory if they fit, for many refits."""
    names = tuple(source.prototypes)
    if source.in_memory or row_count * len(names) > MAX_LOADED_VALUES:
        return source
    selection = RowSelection(lambda block: np.arange(block.size))
    return SelectedRows(source, selection, None, row_count, load_selected_rows(source, selection), names)


def load_selected_rows(source: Source, selection: RowSelection) -> Block:
    """Return the rows of `selection` as one block of the selected columns of `source`, from one pass."""
    names = tuple(source.prototypes)
    return concatenate_blocks(source.reduce(lambda block: [selection.select_rows(block, names)], operator.add))


def take_block_rows(block: Block, indices: Codes, names: Sequence[str], start: int | None = None) -> Block:
    """Return the rows `indices` of the columns `names`, with their labels, numbered from `start` or `block.start`."""
    start = block.start if start is None else start
    columns = {name: take_rows(block.columns[name], indices) for name in names}
    return Block(columns, len(indices), start, _SelectedRowLabels(block.get_row_labels, block.start, indices, start))


def _renumber_block(block: Block, start: int) -> Block:
    """Return `block`, a result of `take_block_rows`, with its first row at the position `start`."""
    assert isinstance(block.get_row_labels, _SelectedRowLabels)
    return replace(block, start=start, get_row_labels=replace(block.get_row_labels, start=start))


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Return one block, numbered from 0, with the rows and labels of `blocks`."""
    ends = np.cumsum([block.size for block in blocks])
    lookups = [(block.get_row_labels, block.start + block.size - end) for block, end in zip(blocks, ends, strict=True)]

    def get_row_labels(positions: Codes) -> Sequence[object]:
        labels, block_numbers = np.empty(len(positions), object), np.searchsorted(ends, positions, "right")
        for number in np.unique(block_numbers):
            (get_labels, offset), is_in_block = lookups[number], block_numbers == number
            labels[is_in_block] = np.fromiter(get_labels(positions[is_in_block] + offset), object)
        return labels.tolist()

    columns = {name: _concatenate_values([block.columns[name] for block in blocks]) for name in blocks[0].columns}
    return Block(columns, int(ends[-1]), 0, get_row_labels)


def iter_rows_by_code(codes: Codes) -> Iterator[tuple[int, Codes]]:
    """Yield each non-negative value of `codes` with the ascending indices at which it occurs."""
    order = np.argsort(codes.astype(np.min_scalar_type(-int(codes.max(initial=0)) - 1)), kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        if len(indices) and codes[indices[0]] >= 0:
            yield int(codes[indices[0]]), indices


def _append_copy_numbers(value: Value, copy_numbers: Codes) -> Text:
    """Return the label "value#k" for each row, where k is its entry in `copy_numbers`."""
    labels: Any
    if isinstance(value, Text | Factor):
        codes, labels = value.codes, value.labels
    else:
        numbers: Floats = np.asarray(getattr(value, "values", value))
        remainders = get_remainders(value)
        codes, labels = pd.factorize(numbers if remainders is None else numbers + 1j * remainders)
    copy_count = int(copy_numbers.max(initial=0)) + 1
    pair_codes, pairs = pd.factorize(codes.astype(np.intp) * copy_count + copy_numbers)
    pair_labels = tuple(f"{labels[pair // copy_count] if pair >= 0 else None}#{pair % copy_count}" for pair in pairs)
    return Text(np.where(is_missing(value), -1, pair_codes), pair_labels)


def _concatenate_values(parts: Sequence[Any]) -> Value:
    """Return the rows of `parts`, which have one type, as one value."""
    first = parts[0]
    if len(parts) == 1:
        return first  # type: ignore[no-any-return]
    if isinstance(first, Text | Factor):
        labels = tuple(dict.fromkeys(label for part in parts for label in part.labels))
        return replace(first, codes=np.concatenate([recode_labels(part, labels) for part in parts]), labels=labels)
    if not isinstance(first, np.ndarray):
        return replace(first, values=np.concatenate([part.values for part in parts], axis=-1))  # type: ignore[no-any-return]
    remainders = [get_remainders(part) for part in parts]
    if all(part is None for part in remainders):
        return np.concatenate(parts)
    filled = [np.zeros(len(part)) if rest is None else rest for part, rest in zip(parts, remainders, strict=True)]
    return with_remainders(np.concatenate([np.asarray(part) for part in parts]), np.concatenate(filled))
