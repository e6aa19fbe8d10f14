"""Parquet and Feather files, and the partition keys of a Parquet directory."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import parquet
lazy import pyarrow.dataset as dataset
lazy import pyarrow.fs as fs

from transreg.errors import DataError
from transreg.sources import source
from transreg.sources.arrow import is_text
from transreg.sources.files.paths import InputFile, check_files_unchanged
from transreg.sources.files.typed_reader import TypedReader, get_pandas_columns

_BUFFER_BYTES = 2**20  # without a buffer, a whole row group of each column is held at once
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # fits in int64, and has no leading zero


def open_parquet(files: Sequence[InputFile]) -> list[TypedReader]:
    """Return a reader for each of `files`. Directory names such as year=2024 become columns."""
    schemas, row_counts = [], []
    for file in files:
        with _open_parquet_file(file, []) as parquet_file:
            schemas.append(parquet_file.schema_arrow)
            row_counts.append(parquet_file.metadata.num_rows)
    key_columns = _read_partition_keys(files, get_pandas_columns(schemas[0]))
    readers = []
    for index, (file, schema) in enumerate(zip(files, schemas, strict=True)):
        keys = {name: column[index] for name, column in key_columns.items() if name not in schema.names}
        full_schema = pa.schema([*schema, *(pa.field(name, key.type) for name, key in keys.items())], schema.metadata)
        readers.append(TypedReader(file, row_counts[index], full_schema, partial(_iter_parquet, file, schema), keys))
    return readers


def open_feather(file: InputFile) -> TypedReader:
    """Return a reader for a Feather (Arrow IPC) file."""
    with _translate_read_errors(file, "Feather"):
        feather = dataset.dataset(file.path, format="feather", filesystem=fs.LocalFileSystem())
        row_count = feather.count_rows()

    def iter_record_batches(names: list[str]) -> Iterator[Any]:
        with _translate_read_errors(file, "Feather"):
            yield from feather.to_batches(columns=names, batch_size=source.BLOCK_ROWS)

    return TypedReader(file, row_count, feather.schema, iter_record_batches)


def _iter_parquet(file: InputFile, schema: Any, names: list[str]) -> Iterator[Any]:
    with _open_parquet_file(file, [name for name in names if is_text(schema.field(name).type)]) as parquet_file:
        for row_group in range(parquet_file.num_row_groups):  # one at a time, or the reader retains what it has read
            yield from parquet_file.iter_batches(source.BLOCK_ROWS, [row_group], names)


def _read_partition_keys(files: Sequence[InputFile], pandas_columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return an Arrow array for each Hive partition key, with one element for each of `files`."""
    directories = [PurePath(file.path).parts[-max(file.depth, 1) : -1] for file in files]
    names = dict.fromkeys(unquote(part.partition("=")[0]) for parts in directories for part in parts if "=" in part)
    partitioning = dataset.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
    keys = [dataset.get_partition_keys(partitioning.parse(f"/{'/'.join(parts)}/")) for parts in directories]
    return {
        name: _cast_partition_key(name, [file_keys.get(name) or None for file_keys in keys], pandas_columns.get(name))
        for name in names
    }


def _cast_partition_key(name: str, cells: list[str | None], pandas_column: Mapping[str, Any] | None) -> Any:
    """Return `cells` with the type in `pandas_column`. With none, they are integers if that loses nothing, or text."""
    strings = pa.array(cells, pa.string())
    pandas_type = pandas_column["pandas_type"] if pandas_column else None
    if pandas_type in (None, "categorical"):
        is_integer = all(_CANONICAL_INTEGER.fullmatch(cell) for cell in cells if cell)
        return strings.cast(pa.int64()) if is_integer else strings
    temporal_types = {"date": pa.date32(), "datetime": pa.timestamp("ns"), "datetimetz": pa.timestamp("ns", "UTC")}
    try:
        if re.fullmatch(r"u?int\d+|float\d+|bool", pandas_type):
            return strings.cast(pa.type_for_alias(pandas_type))
        keys = strings.cast(temporal_types.get(pandas_type, pa.float64() if pandas_type == "decimal" else pa.string()))
    except pa.ArrowInvalid as error:
        raise DataError(
            f"the partition key {name} is recorded as {pandas_type}, but a directory differs: {error}"
        ) from error
    if pandas_column and pandas_type == "datetimetz":
        return keys.cast(pa.timestamp("ns", pandas_column["metadata"]["timezone"]))
    return keys


@contextmanager
def _open_parquet_file(file: InputFile, dictionary_columns: list[str]) -> Iterator[Any]:
    # The reader gets a stream, because it would interpret a path as a URL.
    with _translate_read_errors(file, "Parquet"), pa.OSFile(file.path) as stream:
        yield parquet.ParquetFile(
            stream,
            coerce_int96_timestamp_unit="us",  # nanoseconds overflow in 2262
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            read_dictionary=dictionary_columns,
        )


@contextmanager
def _translate_read_errors(file: InputFile, format_name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        check_files_unchanged([file])
        raise DataError(f"{file.name} cannot be read as a {format_name} file: {error}") from error
