"""A Dask frame. Each pass summarises every partition on its worker, and merges the summaries in a fixed tree."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd
lazy from dask.dataframe.dask_expr._expr import Blockwise

from transreg.columns import Value
from transreg.errors import DataError, TransregWarning, format_count, import_optional
from transreg.sources.dask import partitions
from transreg.sources.dask.partitions import FrameProfile, PartitionReader
from transreg.sources.dask.tasks import build_merge_tree, build_task, run_and_merge, run_task
from transreg.sources.memory import align_to_index, from_frame, get_argument_name, is_scalar
from transreg.sources.source import Block, BlockResult, Source, UnavailableSource, format_row_errors, summarise_block

_MAX_PICKLED_VALUES = 2**23  # 64 MB

dask, dd = (import_optional(module, "dask", "a Dask frame") for module in ("dask", "dask.dataframe"))


@dataclass(frozen=True, eq=False)
class DaskSource(Source):
    """A Dask frame. `keys` maps each name to a column of `frame` or `attached`, and passes read `active_keys`.

    Dask's metadata may be wrong, and it recomputes partitions on each use. So a first pass records their `profile`, and
    every later pass verifies it. New data that is read only once is not profiled.
    """

    frame: Any
    keys: Mapping[str, Any]
    attached: Mapping[str, Any] = field(default_factory=dict)
    active_keys: tuple[Any, ...] = ()
    selected: tuple[str, ...] = ()
    profile: FrameProfile | None = None
    index_levels: tuple[str, ...] = ()
    indexed = True
    converts_objects_to_text: ClassVar[bool] = True

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.keys)

    @property
    def index_names(self) -> tuple[str, ...]:
        return self.index_levels

    @cached_property
    def prototypes(self) -> Mapping[str, Value]:
        prototypes = self._reader.prototypes or partitions.get_prototypes(dd.utils.make_meta(self._table))
        return {name: prototypes[key] for name, key in self._reader.columns.items()}

    @property
    def size(self) -> int | None:
        return None if self.profile is None else sum(self.profile.sizes)

    def select(self, names: Sequence[str], persistent: bool = True) -> DaskSource:
        active_keys = tuple(
            dict.fromkeys([*(self.active_keys if self.profile else ()), *(self.keys[name] for name in names)])
        )
        source = replace(self, active_keys=active_keys, selected=tuple(names))
        if (self.profile and active_keys == self.active_keys) or not (self.profile or persistent):
            return source
        profile_part = partial(
            partitions.profile_partition, tuple(self.profile.column_profiles) if self.profile else ()
        )
        tasks = [build_task(partial(profile_part, number), part) for number, part in enumerate(source._partitions)]
        profile = run_and_merge(tasks, partitions.merge_profiles)
        if self.profile and profile.previous_digest != self.profile.digest:
            raise DataError(partitions.CHANGED_ROWS_MESSAGE)
        return replace(source, profile=profile)

    def attach_column(self, name: str, values: Any) -> DaskSource:
        key, argument_name = name, get_argument_name(name)
        while key in self.attached or key in self.keys:  # the profile may still cover an earlier column of this name
            key += "'"
        if isinstance(values, pd.DataFrame | dd.DataFrame) and len(values.columns) == 1:
            values = values[values.columns[0]]
        if isinstance(values, dd.Series):
            values = _match_partitions(argument_name, values.copy(), self.frame)
        elif dask.is_dask_collection(values) or np.ndim(values) > 1:
            raise DataError(
                f"{argument_name} must be an expression, a Series or a plain array, not {type(values).__name__}."
            )
        elif isinstance(values, pd.Series) and not self._has_global_index:
            raise DataError(
                f"{argument_name} cannot be matched by index to a frame with unknown divisions. Use .to_numpy()."
            )
        elif not is_scalar(values):
            values = values.copy() if isinstance(values, pd.Series) else pd.Series(values, copy=True).array
        return replace(self, keys={**self.keys, name: key}, attached={**self.attached, key: values})

    def iter_blocks(self) -> Iterator[Block]:
        for read, part in self._list_partition_readers():
            yield from read(run_task(part))

    def summarise_first_block[S](self, summarise: Callable[[Block], S]) -> S:
        sizes = self.profile.sizes if self.profile else ()
        read, part = self._list_partition_readers()[next((number for number, size in enumerate(sizes) if size), 0)]
        summary: S = run_task(build_task(lambda partition: summarise_block(summarise, read(partition)[0]), part))
        return summary

    def reduce[S](self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        def summarise_partition(read: Callable[[pd.DataFrame], list[Block]], partition: pd.DataFrame) -> S:
            return partitions.summarise_blocks(summarise, merge, read(partition))

        tasks = [build_task(partial(summarise_partition, read), part) for read, part in self._list_partition_readers()]
        return run_and_merge(tasks, merge, self.profile.sizes if self.profile else None)

    def map_rows(
        self, compute: Callable[[Block], BlockResult], names: Sequence[str] | None, input_columns: Sequence[str] = ()
    ) -> Any:
        reader, boundaries, checks = self._reader, None, []
        if self.profile is not None and _has_stable_boundaries(self._table):
            boundaries = partitions.build_boundaries(self.profile)
        elif self.profile is not None:
            # The result's partitions cannot be matched to the profiled ones, so the latter are checked separately.
            tasks = [build_task(partial(_count_blocks, read), part) for read, part in self._list_partition_readers()]
            checks = [build_merge_tree(tasks, operator.add)]
        input_keys = {name: self.keys[name] for name in input_columns}
        table = (
            replace(self, active_keys=tuple(dict.fromkeys([*self.active_keys, *input_keys.values()])))._table
            if input_columns
            else self._table
        )

        def compute_partition(partition: pd.DataFrame, *_: object) -> Any:
            result, row_errors = reader.map_rows(partition, compute, names, input_keys, boundaries)
            for message in format_row_errors(row_errors):  # unlike errors.warn, this reaches the client from a worker
                import_optional("distributed", "dask", "a Dask frame").warn(message, TransregWarning)
            return result

        no_values = np.empty((1 if names is None else len(names), 0))
        meta = partitions.build_row_result(dd.utils.make_meta(table), no_values, names, input_keys)
        return table.map_partitions(compute_partition, *checks, meta=meta, enforce_metadata=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the computed active columns, because a Dask graph can hold every column, or a sample of each."""
        return (
            (UnavailableSource, ())
            if self.size is None or self.size * len(self.active_keys) > _MAX_PICKLED_VALUES
            else (_from_parts, (self._compute_partitions(), *self._state))
        )

    def _compute_partitions(self) -> list[pd.DataFrame]:
        parts: list[pd.DataFrame] = run_and_merge(
            [build_task(_strip_attrs, part) for part in self._partitions], operator.add
        )
        return parts

    @property
    def _state(self) -> tuple[Any, ...]:
        keys = {name: key for name, key in self.keys.items() if key in self.active_keys}
        index_levels = tuple(name for name in self.index_levels if name in keys)
        return self._table.divisions, keys, self.active_keys, self.selected, self.profile, index_levels

    @property
    def _has_global_index(self) -> bool:
        """Whether the index labels the whole frame. Otherwise each partition may number its rows from 0."""
        return bool(self.frame.known_divisions or self.frame.npartitions == 1)

    @cached_property
    def _reader(self) -> PartitionReader:
        examples = (
            {key: column_profile.prototype for key, column_profile in self.profile.column_profiles.items()}
            if self.profile
            else {}
        )
        return PartitionReader({name: str(self.keys[name]) for name in self.selected}, examples)

    @cached_property
    def _table(self) -> Any:
        """The active columns as one Dask frame. They are selected first, so that Dask reads no others."""
        table = self.frame[
            [key for key in self.active_keys if key not in self.attached and key not in self.index_levels]
        ]
        if index_levels := [key for key in self.active_keys if key in self.index_levels]:
            table = table.map_partitions(
                _with_levels, index_levels, meta=_with_levels(dd.utils.make_meta(table), index_levels)
            )
        for key in filter(self.attached.__contains__, self.active_keys):
            table = _with_column(table, key, self.attached[key], self.frame)
        return table

    @cached_property
    def _partitions(self) -> list[Any]:
        return _to_delayed_partitions(self._table)

    def _list_partition_readers(self) -> list[tuple[Callable[[pd.DataFrame], list[Block]], Any]]:
        """Return (reader, delayed partition) pairs. Each reader verifies its partition and splits it into blocks."""
        if self.profile is None:
            return self.select(self.selected)._list_partition_readers()
        parts, starts = self._partitions, accumulate(self.profile.sizes, initial=0)
        label_suffix = "" if self._has_global_index else " in partition {}"
        return [
            (
                partial(self._reader.read_blocks, start=start, digest=digest, label_suffix=label_suffix.format(number)),
                part,
            )
            for number, (part, start, digest) in enumerate(zip(parts, starts, self.profile.digests, strict=False))
        ]


def from_dask(data: Any) -> DaskSource:
    if not isinstance(data, dd.DataFrame):
        raise DataError(f"the data must be a Dask DataFrame, not a Dask {type(data).__name__}.")
    empty = dd.utils.make_meta(data)
    opened = from_frame(empty)
    names, index_levels = opened.columns, tuple(name for name in opened.index_names if name != "__null_dask_index__")
    if len(names) < len(empty.columns):
        raise DataError("the Dask frame has more than one column of the same name. Rename or drop one of them.")
    keys = dict(zip((*names, *index_levels), (*empty.columns, *index_levels), strict=True))
    return DaskSource(
        data.copy(), keys, index_levels=index_levels
    )  # the copy is unaffected by later column assignments


def _from_parts(parts: list[pd.DataFrame], divisions: Any, keys: Any, *state: Any) -> DaskSource:
    frame = dd.from_delayed([build_task(part.copy) for part in parts], parts[0][:0], divisions, verify_meta=False)
    return DaskSource(frame, keys, {}, *state)


def _strip_attrs(partition: pd.DataFrame) -> list[pd.DataFrame]:
    """Return a one-element list with `partition`, less its `attrs`, which may hold any of the user's objects."""
    stripped = partition.copy(deep=False)
    stripped.attrs = {}
    return [stripped]


def _count_blocks(read: Callable[[pd.DataFrame], list[Block]], partition: pd.DataFrame) -> int:
    return len(read(partition))


def _has_stable_boundaries(table: Any) -> bool:
    """Return whether each partition of the optimised Dask frame `table` is a run of its unoptimised partitions.

    The optimiser fuses adjacent input files, so a later repartition or shuffle splits the rows elsewhere.
    """
    return all(isinstance(step, Blockwise) or not step.dependencies() for step in table.expr.walk())


def _with_levels(partition: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    return partition.assign(**{name: partition.index.get_level_values(name) for name in names})


def _to_delayed_partitions(table: Any) -> list[Any]:
    """Return the partitions of `table` with unused columns dropped. Full optimisation would also fuse partitions."""
    return table.simplify().to_delayed(optimize_graph=False)  # type: ignore[no-any-return]


def _match_partitions(argument_name: str, values: Any, frame: Any) -> Any:
    if values.known_divisions and frame.known_divisions and values.divisions != frame.divisions:
        return values.loc[frame.divisions[0] : frame.divisions[-1]].repartition(divisions=frame.divisions, force=True)
    if values.npartitions != frame.npartitions:
        raise DataError(
            f"{argument_name} has {format_count(values.npartitions, 'partition')}, but the data has "
            f"{frame.npartitions}. "
            "Make it from the data's own columns."
        )
    return values


def _with_column(table: Any, key: str, values: Any, frame: Any) -> Any:
    """Return `table`, a projection of `frame`, with `values` as the column `key`. A Series is matched by index."""
    argument_name = key.strip("()'")
    has_labels = frame.known_divisions or isinstance(values, dd.Series)  # otherwise a range only numbers a file's rows

    def assign_column(partition: pd.DataFrame, column: Any) -> pd.DataFrame:
        if isinstance(column, pd.Series) and not column.index.equals(partition.index):
            column = align_to_index(
                argument_name, column, partition.index, has_labels or not isinstance(partition.index, pd.RangeIndex)
            )
        return partition.assign(**{key: column})

    meta = dd.utils.make_meta(table).assign(**{key: np.nan})
    if isinstance(values, pd.Series) or is_scalar(values):
        return table.map_partitions(partial(assign_column, column=values), meta=meta, enforce_metadata=False)
    if isinstance(values, dd.Series) and frame.__dask_keys__()[0] in values.__dask_graph__():
        return table.map_partitions(assign_column, values, meta=meta, enforce_metadata=False)
    # Values not derived from the frame are paired with its partitions now, before Dask can fuse the two differently.
    parts = _to_delayed_partitions(table)
    value_parts = (
        _to_delayed_partitions(values)
        if isinstance(values, dd.Series)
        else _split_by_partition(argument_name, values, parts)
    )
    tasks = [build_task(assign_column, part, value_part) for part, value_part in zip(parts, value_parts, strict=True)]
    return dd.from_delayed(tasks, meta, table.divisions, verify_meta=False)


def _split_by_partition(argument_name: str, values: Any, parts: Sequence[Any]) -> list[Any]:
    sizes = run_and_merge([build_task(lambda partition: [len(partition)], part) for part in parts], operator.add)
    if len(values) != sum(sizes):
        raise DataError(
            f"{argument_name} has {format_count(len(values), 'value')}, but the data has "
            f"{format_count(sum(sizes), 'row')}."
        )
    return [values[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
