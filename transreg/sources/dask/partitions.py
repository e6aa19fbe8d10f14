"""The work on one partition of a Dask frame. It runs on a worker, and uses only pandas."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from transreg.columns import (
    Codes,
    Days,
    Factor,
    Floats,
    Text,
    Value,
    build_missing_column,
    describe_kind,
    is_missing,
    merge_zones,
    recode_labels,
)
from transreg.errors import DataError
from transreg.passes import hashing
from transreg.passes.threads import map_in_order, merge_in_tree, serial_blas
from transreg.sources.convert import to_value
from transreg.sources.memory import from_frame
from transreg.sources.results import label_values
from transreg.sources.source import Block, BlockResult, RowErrors, RowSample, merge_row_errors

CHANGED_ROWS_MESSAGE = (
    "the rows of the Dask frame have changed since they were first read. If its files were rewritten, fit the model "
    "again. If it gives other values each time that it is computed, call .persist() on it first."
)

_DIGEST_MODULUS = 2**64
_NO_ROWS, _ALL_MISSING, _HAS_VALUES = range(3)  # increasing evidence of a column's type


class ColumnProfile(NamedTuple):
    """A column's type, as a zero-row `prototype`, and the `partition` that gives the strongest `evidence` of it."""

    prototype: Value
    evidence: int
    partition: int


class FrameProfile(NamedTuple):
    """The column types of consecutive partitions, and each partition's row count and digest."""

    column_profiles: Mapping[str, ColumnProfile]
    sizes: tuple[int, ...]
    digests: tuple[int, ...]
    previous_digest: int  # the digest of all their rows, in the columns of the previous profile

    @property
    def digest(self) -> int:
        return sum(self.digests) % _DIGEST_MODULUS


@dataclass(frozen=True, slots=True, eq=False)
class _PartitionBlock(Block):
    label_suffix: str  # appended to a row's label in a message

    def sample_rows(self, positions: Codes) -> RowSample:
        rows, first = Block.sample_rows(self, positions)
        return RowSample(rows, tuple(name + self.label_suffix for name in first))


@dataclass(frozen=True, eq=False)
class PartitionReader:
    """Splits partitions into blocks. `columns` maps each column of a block to the partition's column.

    Every partition is conformed to `prototypes`, which is empty for data that has not been profiled.
    """

    columns: Mapping[str, str]
    prototypes: Mapping[str, Value]

    def read_blocks(
        self, partition: pd.DataFrame, start: int, digest: int | None, label_suffix: str = ""
    ) -> list[Block]:
        blocks = _split_into_blocks(partition)
        if digest is not None and digest != _compute_digest(blocks, self.prototypes):
            raise DataError(CHANGED_ROWS_MESSAGE)
        return self._conform_blocks(blocks, start, label_suffix)

    def map_rows(
        self,
        partition: pd.DataFrame,
        compute: Callable[[Block], BlockResult],
        names: Sequence[str] | None,
        input_columns: Mapping[str, Any],
        boundaries: NDArray[np.uint64] | None,
    ) -> tuple[Any, RowErrors]:
        """Return the partition's part of a row result, after its `input_columns`, and its row errors.

        `boundaries` comes from `build_boundaries`. With None, nothing is verified and positions start at 0.
        """
        blocks = _split_into_blocks(partition, [*self.prototypes, *self.columns.values()])
        start = 0 if boundaries is None else _find_start_position(boundaries, _compute_digest(blocks, self.prototypes))
        with serial_blas:
            block_results = list(map_in_order(compute, self._conform_blocks(blocks, start, ""), 1))
        values = np.concatenate([block_result.values for block_result in block_results], axis=1, dtype=np.float64)
        is_included = np.concatenate(
            [np.ones(p.values.shape[1], bool) if p.is_included is None else p.is_included for p in block_results]
        )
        result = build_row_result(partition, values, names, input_columns)
        return result if is_included.all() else result[is_included], merge_in_tree(
            (p.row_errors for p in block_results), merge_row_errors
        )

    def _conform_blocks(self, blocks: Iterable[Block], start: int, label_suffix: str) -> list[Block]:
        def conform_block(block: Block) -> Block:
            columns = {
                name: _conform_to_prototype(block.columns[key], self.prototypes.get(key))
                for name, key in self.columns.items()
            }
            return _PartitionBlock(
                columns,
                block.size,
                start + block.start,
                lambda positions: block.get_row_labels(positions - start),
                label_suffix,
            )

        return list(map(conform_block, blocks))


def summarise_blocks[S](summarise: Callable[[Block], S], merge: Callable[[S, S], S], blocks: Iterable[Block]) -> S:
    """Return the merged summaries of `blocks`, computed serially because Dask parallelises over partitions."""
    with serial_blas, np.errstate(all="ignore"):
        return merge_in_tree(map(summarise, blocks), merge)


def profile_partition(previous_names: Sequence[str], number: int, partition: pd.DataFrame) -> FrameProfile:
    """Return the profile of `partition`, whose index is `number`, with a separate digest of the columns
    `previous_names`.
    """
    blocks = _split_into_blocks(partition)

    def profile_column(name: str, value: Value) -> ColumnProfile:
        has_values = any(not is_missing(block.columns[name]).all() for block in blocks)
        evidence = _HAS_VALUES if has_values else _ALL_MISSING
        return ColumnProfile(_to_prototype(value), evidence if len(partition) else _NO_ROWS, number)

    column_profiles = {name: profile_column(name, value) for name, value in blocks[0].columns.items()}
    return FrameProfile(
        column_profiles,
        (len(partition),),
        (_compute_digest(blocks, column_profiles),),
        _compute_digest(blocks, previous_names),
    )


def merge_profiles(first: FrameProfile, second: FrameProfile) -> FrameProfile:
    column_profiles = {
        name: _merge_column_profiles(name, column_profile, second.column_profiles[name])
        for name, column_profile in first.column_profiles.items()
    }
    previous_digest = (first.previous_digest + second.previous_digest) % _DIGEST_MODULUS
    return FrameProfile(column_profiles, first.sizes + second.sizes, first.digests + second.digests, previous_digest)


def build_boundaries(profile: FrameProfile) -> NDArray[np.uint64]:
    """Return the cumulative digest and row count at each partition boundary, with shape (2, partitions + 1)."""
    return np.array([(0, *profile.digests), (0, *profile.sizes)], np.uint64).cumsum(axis=1, dtype=np.uint64)


def build_row_result(
    partition: pd.DataFrame, values: Floats, names: Sequence[str] | None, input_columns: Mapping[str, Any]
) -> Any:
    result = label_values(values, partition.index, names)
    return (
        pd.concat([partition[list(input_columns.values())].set_axis(list(input_columns), axis=1), result], axis=1)
        if input_columns
        else result
    )


def get_prototypes(frame: pd.DataFrame) -> dict[str, Value]:
    return {str(key): _to_prototype(to_value(str(key), column)) for key, column in frame.items()}


def _split_into_blocks(partition: pd.DataFrame, names: Iterable[str] | None = None) -> list[Block]:
    source = from_frame(partition)
    return list(
        source.select(source.columns if names is None else tuple(dict.fromkeys(names)), persistent=False).iter_blocks()
    )


def _compute_digest(blocks: Iterable[Block], names: Iterable[str]) -> int:
    """Return the sum of the row hashes in the columns `names`: independent of row order, and additive across
    partitions.
    """
    rows = ([block.columns[name] for name in sorted(names)] or [np.zeros(block.size)] for block in blocks)
    return sum(map(hashing.compute_digest, rows)) % _DIGEST_MODULUS


def _find_start_position(boundaries: NDArray[np.uint64], digest: int) -> int:
    """Return the first row position of the run of partitions with `digest`. Dask may fuse adjacent partitions."""
    digests, starts = boundaries
    matches = np.isin(digests + np.uint64(digest), digests) if digest else digests[:-1] == digests[1:]
    if not matches.any():
        raise DataError(CHANGED_ROWS_MESSAGE)
    return int(starts[matches.argmax()])


def _merge_column_profiles(name: str, first: ColumnProfile, second: ColumnProfile) -> ColumnProfile:
    """Return the profile of the column `name` over both parts.

    Categories are in order of appearance, as in `compute()`.
    """
    a, b, best = (
        first.prototype,
        second.prototype,
        max(first, second, key=lambda column_profile: column_profile.evidence),
    )
    if isinstance(a, Factor) and isinstance(b, Factor) and _NO_ROWS not in (first.evidence, second.evidence):
        if a.ordered != b.ordered or (a.ordered and a.labels != b.labels):
            raise DataError(
                f"the categories of {name} are ordered differently in partitions {first.partition} and "
                f"{second.partition}. Use .astype(pd.CategoricalDtype([...], ordered=True)) to give them one order."
            )
        return best._replace(prototype=replace(a, labels=tuple(dict.fromkeys(a.labels + b.labels))))
    if (
        isinstance(a, Days)
        and isinstance(b, Days)
        and first.evidence == second.evidence == _HAS_VALUES
        and a.zone != b.zone
    ):
        if not a.zone or not b.zone:
            raise DataError(
                f"the column {name} has a time zone in only one of partitions {first.partition} and "
                f"{second.partition}. Give them all the same zone."
            )
        return best._replace(prototype=replace(a, zone=merge_zones(a.zone, b.zone)))
    if min(first.evidence, second.evidence) < _HAS_VALUES or describe_kind(a) == describe_kind(b):
        return best
    if isinstance(a, Text | Factor) and isinstance(b, Text | Factor):
        return first if isinstance(a, Text) else second
    raise DataError(
        f"the column {name} holds {describe_kind(a)} in partition {first.partition}, but {describe_kind(b)} in "
        f"partition {second.partition}. Give it one type with .astype(), or with dtype= where it is read."
    )


def _to_prototype(value: Value) -> Value:
    if isinstance(value, Text | Factor):
        return replace(value, codes=np.empty(0, np.intp), labels=value.labels if isinstance(value, Factor) else ())
    return np.empty(0) if isinstance(value, np.ndarray) else replace(value, values=np.empty(0))


def _conform_to_prototype(value: Value, prototype: Value | None) -> Value:
    """Return `value` as the type of `prototype`. After profiling, any other mismatch is a partition with no values."""
    if isinstance(value, Text | Factor) and isinstance(prototype, Factor):
        return replace(prototype, codes=recode_labels(value, prototype.labels))
    if isinstance(value, Factor) and isinstance(prototype, Text):
        return Text(value.codes, value.labels)
    if isinstance(value, Days) and isinstance(prototype, Days):
        return replace(prototype, values=value.values)
    if prototype is None or describe_kind(value) == describe_kind(prototype):
        return value
    return build_missing_column(prototype, len(is_missing(value)))
