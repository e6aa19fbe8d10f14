"""The `Source` for data that stays in files and is streamed one block at a time."""

from __future__ import annotations

import math
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd

from transreg.columns import EXACT_INTEGER_LIMIT, Codes, Factor, Text, Value
from transreg.errors import DataError, FormulaError, TransregError, format_list, suggest_name
from transreg.sources import source
from transreg.sources.arrow_tables import get_index_columns
from transreg.sources.files.arrow_files import open_feather, open_parquet
from transreg.sources.files.batch import FileBatch, ReadRequest
from transreg.sources.files.cells import TEXT
from transreg.sources.files.delimited import open_delimited
from transreg.sources.files.options import DataFile, format_option
from transreg.sources.files.paths import InputFile, check_files_unchanged, find_files
from transreg.sources.files.scan import FileReader, FileScan, cast_to_prototype, iter_file_batches, scan_files
from transreg.sources.files.statistical import READ_FUNCTIONS, open_statistical
from transreg.sources.files.typed_reader import TypedReader
from transreg.sources.files.workbook import WORKBOOK_FORMATS, open_sheet
from transreg.sources.memory import MemorySource, from_table, slice_rows
from transreg.sources.restore import to_series
from transreg.sources.results import gather_row_results
from transreg.sources.source import Block, BlockResult, RowSample, Source

# The scans that some source still references, keyed by how the files were read and by the set of columns.
_LIVE_SCANS: weakref.WeakValueDictionary[tuple[Any, ...], FileScan] = weakref.WeakValueDictionary()
_READER_OPTIONS = {option.name for option in fields(DataFile)} - {"path", "format", "label"}
_APPLICABLE_OPTIONS: dict[str, set[str]] = {
    "csv": _READER_OPTIONS - {"sheet"},
    "parquet": set(),
    "feather": set(),
    **dict.fromkeys(WORKBOOK_FORMATS, _READER_OPTIONS - {"sep", "encoding"}),
    **{file_format: {"encoding"} for file_format in READ_FUNCTIONS},
}


@dataclass(frozen=True, slots=True, eq=False)
class FileBlock(Block):
    """A block whose invalid rows are reported by file and line. Row results are still labelled by position."""

    file_name: str = ""
    line_numbers: range | Codes = range(0)

    def sample_rows(self, positions: Codes) -> RowSample:
        lines = [self.line_numbers[position] for position in positions[: source.MAX_NAMED_ROWS].tolist()]
        return RowSample(len(positions), tuple(f"{self.file_name} row {line}" for line in lines))


@dataclass(frozen=True, eq=False)
class FileSource(Source):
    """The location of the rows, and how to read them."""

    streams_results = True

    files: tuple[InputFile, ...]
    options: DataFile
    base_request: ReadRequest  # everything but the column names
    selected: tuple[str, ...] = ()
    attached: MemorySource | None = None  # arrays passed as arguments, such as weights
    open_readers: Sequence[FileReader] = ()  # not pickled, because readers know the names and levels of unused columns

    @cached_property
    def readers(self) -> Sequence[FileReader]:
        return self.open_readers or _open_readers(self.files, self.options)

    @cached_property
    def names(self) -> tuple[str, ...]:
        file_columns = dict.fromkeys(name for reader in self.readers for name in reader.column_names)
        return (*file_columns, *self._attached_columns)

    @cached_property
    def index_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for reader in self._typed_readers for name in get_index_columns(reader.schema)))

    @cached_property
    def prototypes(self) -> Mapping[str, Value]:
        attached = {name: slice_rows(value, slice(0, 0)) for name, value in self._attached_columns.items()}
        return {
            name: attached[name] if name in attached else self._get_scan().prototypes[name] for name in self.selected
        }

    @property
    def size(self) -> int:
        return self._get_scan().row_count

    def select(self, names: Sequence[str], persistent: bool = True) -> FileSource:
        selection = replace(self, selected=tuple(names))
        _check_columns(self.readers, selection._request.names)
        # New columns, such as clusters, are usually requested next together with the current ones.
        selection._get_scan(extra_names=self._request.names)
        return selection

    def attach_column(self, name: str, values: object) -> FileSource:
        attached = self.attached or from_table({}, (), pd.RangeIndex(self.size))
        return replace(self, attached=attached.attach_column(name, values))

    def with_expected_types(self, examples: Mapping[str, Value]) -> FileSource:
        """Return a source for `newdata`, whose cells are parsed as the kinds that a model learned."""
        cell_formats, numeric_columns, literal_na_columns = dict(self.base_request.cell_formats), set(), set()
        for name, prototype in examples.items():
            if isinstance(prototype, np.ndarray):
                numeric_columns.add(name)
            elif isinstance(prototype, Text | Factor):
                # Categories such as 4, 6 and 8 match the same numbers however those are written.
                is_numeric_level = [re.fullmatch(r"[1-9]\d*\.?\d*", label) for label in prototype.labels]
                if isinstance(prototype, Text) or not (is_numeric_level and all(is_numeric_level)):
                    cell_formats[name] = TEXT
                if "NA" in prototype.labels:
                    literal_na_columns.add(name)
        request = ReadRequest(
            (), cell_formats, frozenset(numeric_columns), frozenset(literal_na_columns), is_fitting=False
        )
        return replace(self, base_request=request)

    def iter_blocks(self) -> Iterator[Block]:
        scan, start = self._get_scan(), 0
        check_files_unchanged(self.files, allow_deleted=scan.spool is not None)
        prototypes = {name: scan.prototypes[name] for name in self._request.names}
        for batch in scan.spool or (iter_file_batches(self.readers, self._request) if prototypes else ()):
            columns = {
                name: cast_to_prototype(batch.columns[name], prototype, batch.size)
                for name, prototype in prototypes.items()
            }
            yield from self._split_batch(batch._replace(columns=columns), start)
            start += batch.size
        if not start:  # there are no rows, or no column is selected
            yield from self._split_batch(FileBatch(prototypes, self.files[0].name, range(1, scan.row_count + 1)), 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSource, (self.files, self.options, self.base_request, self.selected, self.attached)

    def summarise_first_block[S](self, summarise: Callable[[Block], S]) -> S:
        return super().summarise_first_block(self.add_error_context(summarise))

    def reduce[S](self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        return super().reduce(self.add_error_context(summarise), merge)

    def map_rows(
        self, compute: Callable[[Block], BlockResult], names: Sequence[str] | None, input_columns: Sequence[str] = ()
    ) -> Any:
        return gather_row_results(
            self,
            compute,
            names,
            pd.RangeIndex(self.size),
            self._read_stored_columns(input_columns) if input_columns else {},
        )

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Append to an error that mentions a text column the reason that it was parsed as text."""
        try:
            yield
        except TransregError as error:
            message = error.message if isinstance(error, FormulaError) else str(error)
            for name, hint in self._get_scan().text_hints.items():
                if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", message) and hint not in str(error):
                    error.args = (f"{error}\n{hint}",)
            raise

    def add_error_context[S](self, summarise: Callable[[Block], S]) -> Callable[[Block], S]:
        """Return `summarise` wrapped so that its errors name the file and the rows of the block."""

        def summarise_with_location(block: Block) -> S:
            try:
                with self.annotate_errors():
                    return summarise(block)
            except DataError as error:
                if isinstance(block, FileBlock) and block.size and block.file_name not in str(error):
                    rows = f"rows {block.line_numbers[0]} to {block.line_numbers[-1]}"
                    error.args = (f"{error}\nThis is in {rows} of {block.file_name}.",)
                raise

        return summarise_with_location

    def _read_stored_columns(self, names: Sequence[str]) -> dict[str, pd.Series[Any]]:
        """Return the columns `names` with the types that the files store, for inclusion in a row result."""
        if readers := self._typed_readers:
            check_files_unchanged(self.files)
            _check_columns(readers, names)
            nonempty_readers = [reader for reader in readers if reader.row_count] or readers[:1]
            frame = pd.concat([reader.read_frame(list(names)) for reader in nonempty_readers])
            return {name: frame[name] for name in names}
        display_source = replace(self, base_request=self.base_request._replace(is_display_only=True))
        blocks = list(display_source.select(names).iter_blocks())
        columns = {name: pd.concat([to_series(block.columns[name]) for block in blocks]) for name in names}
        for name, column in columns.items():  # integers are displayed as they were written
            if column.dtype == float and (column.abs() < EXACT_INTEGER_LIMIT).all() and (column % 1 == 0).all():
                columns[name] = column.astype(np.int64)
        return columns

    @property
    def _typed_readers(self) -> list[TypedReader]:
        return [reader for reader in self.readers if isinstance(reader, TypedReader)]

    @property
    def _attached_columns(self) -> Mapping[str, Value]:
        return {} if self.attached is None else self.attached.cached_columns

    @property
    def _request(self) -> ReadRequest:
        return self.base_request._replace(names=tuple(sorted(set(self.selected) - set(self._attached_columns))))

    def _get_scan(self, extra_names: Sequence[str] = ()) -> FileScan:
        """Return a scan of the selected columns, reusing any live one that has them and parsed them the same way.

        A new scan also includes `extra_names`. The result is referenced for as long as this source is.
        """
        hashable_request = self.base_request._replace(cell_formats=frozenset(self.base_request.cell_formats.items()))  # type: ignore[arg-type]
        # The process id is included because a forked process would share its parent's offset in a spool file.
        key = os.getpid(), self.files, self.options, hashable_request
        if self.__dict__.get("_scan_key") != key:
            names = frozenset(self._request.names)
            live_scans = _LIVE_SCANS.copy().items()
            scan = next(
                (scan for (other_key, columns), scan in live_scans if other_key == key and columns >= names), None
            )
            if scan is None:
                check_files_unchanged(self.files)
                request = self.base_request._replace(names=tuple(sorted({*names, *extra_names})))
                scan = scan_files(self.readers, request, self.options)
            self.__dict__.update(_scan_key=key, _scan=_LIVE_SCANS.setdefault((key, frozenset(scan.prototypes)), scan))
        return cast(FileScan, self.__dict__["_scan"])

    def _split_batch(self, batch: FileBatch, start: int) -> Iterator[Block]:
        """Yield `batch`, whose first row is at position `start`, as equal blocks of at most `BLOCK_ROWS` rows."""
        block_count = max(1, math.ceil(batch.size / source.BLOCK_ROWS))
        for index in range(block_count):
            begin, end = batch.size * index // block_count, batch.size * (index + 1) // block_count
            columns = {name: slice_rows(value, slice(begin, end)) for name, value in batch.columns.items()}
            for name in self._attached_columns.keys() & self.selected:
                columns[name] = slice_rows(self._attached_columns[name], slice(start + begin, start + end))
            line_numbers = batch.line_numbers[begin:end]
            yield FileBlock(columns, end - begin, start + begin, np.ndarray.tolist, batch.file_name, line_numbers)


def from_files(data_file: DataFile) -> FileSource:
    """Return the source for the files of `data_file`, with no column selected."""
    files, options = tuple(find_files(data_file)), replace(data_file, path="", label=None)
    request = ReadRequest(cell_formats=dict.fromkeys(options.text, TEXT))
    file_source = FileSource(files, options, request, open_readers=_open_readers(files, options))
    if unknown_names := sorted(set(options.text).difference(file_source.names)):
        suggestion = suggest_name(unknown_names[0], file_source.names)
        raise DataError(f"text names {unknown_names[0]}, which is not a column.{suggestion}")
    return file_source


def _open_readers(files: Sequence[InputFile], options: DataFile) -> Sequence[FileReader]:
    formats = [options.format or file.infer_format() for file in files]
    for name in sorted(_READER_OPTIONS.difference(*(_APPLICABLE_OPTIONS[file_format] for file_format in formats))):
        if getattr(options, name) != getattr(DataFile, name):
            raise DataError(f"the option {name} does not apply to {files[0].name}, which is {formats[0]}.")
    if len(set(formats)) > 1 and not set(formats) <= {"csv", *WORKBOOK_FORMATS}:
        file_names = format_list([file.name for file in files])
        raise DataError(f"files of different formats cannot be read together, except CSV and workbooks: {file_names}.")
    if formats[0] == "parquet":
        return open_parquet(files)
    return [_open_reader(file, file_format, options) for file, file_format in zip(files, formats, strict=True)]


def _open_reader(file: InputFile, file_format: str, options: DataFile) -> FileReader:
    if file_format in WORKBOOK_FORMATS:
        return open_sheet(file, options)
    if file_format in READ_FUNCTIONS:
        return open_statistical(file, file_format, options)
    return open_feather(file) if file_format == "feather" else open_delimited(file, options)


def _check_columns(readers: Sequence[FileReader], names: Sequence[str]) -> None:
    """Raise a DataError unless every file has exactly one column for each of `names`."""
    for reader in readers:
        column_names = reader.column_names
        for name in names:
            if name not in column_names:
                raise DataError(
                    f"{reader.file.name} has no column named {name}, though another of the files has."
                    f"{suggest_name(name, column_names)} Every file needs the columns that the formula uses."
                )
            if column_names.count(name) > 1:
                raise DataError(
                    f"{reader.file.name} has more than one column named {name}. "
                    f"Rename one, or give all the names with {format_option(names=['a', 'b', '...'])}."
                )
