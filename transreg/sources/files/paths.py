"""Resolves a path, glob or directory to local files, and detects later changes to them."""

import glob
import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath

lazy import pyarrow as pa
lazy import pyarrow.dataset as arrow_dataset
lazy import pyarrow.fs as arrow_fs

from transreg.errors import DataError, format_list, suggest_name
from transreg.sources.files.options import FILE_FORMATS, DataFile, format_option

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".zip": "zip"}
_FORMATS_BY_SUFFIX = {suffix: name for name, suffixes in FILE_FORMATS.items() for suffix in suffixes}
_CHECKSUM_BYTES = 2**16  # read from each end of a file
_PARQUET_MAGIC = b"PAR1"
_NATURAL_SORT_DIGITS = 20  # enough for any 64-bit integer in a file name
# Table formats whose data files include deleted rows: a glob that identifies the table's root, and a reader for it.
_TABLE_FORMATS = {
    "a Delta": ("_delta_log", "polars.scan_delta(path)"),
    "an Iceberg": ("metadata/*.metadata.json*", "polars.scan_iceberg(path)"),
    "a Hudi": (".hoodie", "a Hudi reader"),
}


@dataclass(frozen=True)
class InputFile:
    """A local file, with its state when it was first read."""

    name: str  # for messages
    path: str  # absolute, so that it survives a change of working directory
    byte_count: int
    fingerprint: tuple[int, int]  # modification time in nanoseconds, and checksum
    depth: int = 0  # below a directory that was passed as the data, whose direct children are at 1

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(PurePath(self.path).suffix.lower())

    def infer_format(self) -> str:
        """Return the key of `FILE_FORMATS` that the file's extension denotes."""
        if self.depth or _has_parquet_suffix(self.path):
            return "parquet"
        path = PurePath(self.path)
        file_format = _FORMATS_BY_SUFFIX.get((path.with_suffix("") if self.compression else path).suffix.lower())
        if file_format is None or (self.compression and file_format != "csv"):
            raise DataError(
                f"{self.name} does not have the extension of a supported format: "
                f"{format_list(list(FILE_FORMATS), len(FILE_FORMATS))}. Only CSV may be compressed. "
                f"Read it with pandas and pass the frame, or give its format, as in {format_option(format='csv')}."
            )
        return file_format


def check_files_unchanged(files: Iterable[InputFile], allow_deleted: bool = False) -> None:
    """Raise a DataError if one of `files` has changed or become unreadable, or was deleted unless `allow_deleted`."""
    for file in files:
        try:
            problem = "" if _read_file_state(file.path) == (file.byte_count, file.fingerprint) else "has changed"
        except FileNotFoundError:
            problem = "" if allow_deleted else "has gone"
        except OSError:
            problem = "has become unreadable"
        if problem:
            raise DataError(f"{file.name} {problem} since it was first read, and this needs its rows. Fit it again.")


def find_files(options: DataFile) -> list[InputFile]:
    """Return the files that `options.path` denotes, each once, however many patterns or links lead to it."""
    files = [
        _build_input_file(options.label or path, path, depth)
        for pattern in options.paths
        for path, depth in _expand_pattern(pattern)
    ]
    return list({os.path.normcase(os.path.realpath(file.path)): file for file in files}.values())


def _expand_pattern(pattern: str) -> list[tuple[str, int]]:
    """Return the path and `InputFile.depth` of each file that a path, glob or directory denotes."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", pattern):
        raise DataError(f"{pattern} is a URL, and transreg reads only local files. Download it first.")
    if not pattern or "\0" in pattern or "\n" in pattern:
        raise DataError(f"text given as the data must be the path of a file, not {pattern!r:.60}.")
    path = os.path.expanduser(pattern)
    if os.path.isdir(path):
        return [(name, len(PurePath(name).relative_to(path).parts)) for name in _list_parquet_files(path)]
    if os.path.exists(path):  # before globbing, because a literal name may contain brackets
        return [(path, 0)]
    if glob.escape(path) != path:
        if matches := _expand_glob(path) or _expand_glob(path.replace("[", "[[]")):
            return [(name, 0) for name in matches]
        raise DataError(f"no file matches {pattern}.")
    siblings = map(os.path.basename, glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*.*")))
    raise DataError(f"there is no file named {pattern}.{suggest_name(os.path.basename(path), siblings)}")


def _list_parquet_files(directory: str) -> list[str]:
    """Return the Parquet files below `directory`, identified by name or content. Arrow skips _ and . prefixes."""
    root = os.path.abspath(directory)
    try:
        candidates = arrow_dataset.dataset(root, pa.schema([]), "parquet", arrow_fs.LocalFileSystem()).files
        paths = [os.path.join(directory, os.path.relpath(path, root)) for path in candidates if _is_parquet(path)]
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{directory} cannot be read: {error}.") from error
    if not paths:
        raise DataError(
            f"{directory} is a directory with no Parquet files. Use a glob, as in {Path(directory, '*.csv')}."
        )
    _check_no_table_format(paths)
    return _sort_naturally(paths)


def _expand_glob(pattern: str) -> list[str]:
    """Return the files that match `pattern`, except Excel's lock files, such as ~$a.xlsx."""
    matches = glob.glob(pattern, recursive=True)
    paths = [path for path in matches if os.path.isfile(path) and not os.path.basename(path).startswith("~$")]
    _check_no_table_format(filter(_has_parquet_suffix, paths))
    return _sort_naturally(paths)


def _sort_naturally(paths: Iterable[str]) -> list[str]:
    """Sort `paths` with digit runs compared as numbers, so that part-2 precedes part-10."""
    return sorted(
        paths, key=lambda path: (re.sub(r"[0-9]+", lambda run: run[0].zfill(_NATURAL_SORT_DIGITS), path), path)
    )


def _has_parquet_suffix(path: str) -> bool:
    """Return whether `path` ends in a Parquet extension, optionally followed by its codec, as in .parquet.gzip."""
    name = re.sub(r"\.(gzip|gz|snappy|zstd?|lz4|brotli|br)$", "", path.lower())
    return PurePath(name).suffix in FILE_FORMATS["parquet"]


def _is_parquet(path: str) -> bool:
    if _has_parquet_suffix(path):
        return True
    with open(path, "rb") as stream:  # Hive writes files with no extension
        return stream.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def _check_no_table_format(parquet_paths: Iterable[str]) -> None:
    for directory in {parent for path in parquet_paths for parent in Path(path).absolute().parents}:
        for table_format, (marker, reader) in _TABLE_FORMATS.items():
            if any(directory.glob(marker)):
                raise DataError(
                    f"{directory.name} is {table_format} table, whose files include rows that were deleted. "
                    f"Pass its current rows, as from {reader}."
                )


def _build_input_file(name: str, path: str, depth: int) -> InputFile:
    if not os.path.isfile(path):
        raise DataError(f"{name} is a pipe or a device, which cannot be read twice. Save it as a file first.")
    try:
        file = InputFile(name, os.path.abspath(path), *_read_file_state(path), depth)
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror}.") from error
    if not file.byte_count:
        raise DataError(f"{name} is empty.")
    return file


def _read_file_state(path: str) -> tuple[int, tuple[int, int]]:
    """Return the size and the fingerprint. A checksum of both ends detects a rewrite within one clock tick."""
    with open(path, "rb") as stream:
        status, head = os.fstat(stream.fileno()), stream.read(_CHECKSUM_BYTES)
        stream.seek(max(len(head), status.st_size - _CHECKSUM_BYTES))
        return status.st_size, (status.st_mtime_ns, zlib.crc32(stream.read(_CHECKSUM_BYTES), zlib.crc32(head)))
