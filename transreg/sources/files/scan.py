"""The first pass over a set of files, which determines the kind of each column from all of its rows."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

import numpy as np

from transreg.columns import Days, Factor, Text, Value, build_missing_column, describe_kind, merge_zones, recode_labels
from transreg.errors import DataError, format_list
from transreg.printing.collation import compute_collation_key
from transreg.sources import progress
from transreg.sources.arrow import merge_levels
from transreg.sources.files.batch import FileBatch, ReadRequest
from transreg.sources.files.cell_reader import CellReader
from transreg.sources.files.cells import TEXT
from transreg.sources.files.hints import TextCells, build_text_hint
from transreg.sources.files.options import DataFile, format_option
from transreg.sources.files.paths import check_files_unchanged
from transreg.sources.files.spool import BYTES_PER_VALUE, Spool
from transreg.sources.files.typed_reader import TypedReader
from transreg.sources.memory import slice_rows

type FileReader = CellReader | TypedReader

_MAX_COMPARED_LEVELS = 1000  # a column with more labels holds identifiers, in which case may be significant


@dataclass(frozen=True, eq=False)
class FileScan:
    """The result of the first pass."""

    prototypes: Mapping[str, Value]  # each column with no rows
    row_count: int
    spool: Spool | None  # if None, each pass reads the files again
    text_hints: Mapping[str, str]  # why each column was parsed as text


def iter_file_batches(readers: Sequence[FileReader], request: ReadRequest) -> Iterator[FileBatch]:
    for reader in readers:
        yield from reader.iter_batches(request)
        check_files_unchanged([reader.file])


def cast_to_prototype(value: Value, prototype: Value, row_count: int) -> Value:
    """Return a batch's `value` with the kind of `prototype`. Only an all-missing batch can have another kind."""
    if isinstance(prototype, Factor) and isinstance(value, Factor):
        return replace(prototype, codes=recode_labels(value, prototype.labels))
    if isinstance(prototype, Days) and isinstance(value, Days):
        return replace(prototype, values=value.values)
    return value if describe_kind(value) == describe_kind(prototype) else build_missing_column(prototype, row_count)


def scan_files(readers: Sequence[FileReader], request: ReadRequest, options: DataFile) -> FileScan:
    """Return the scan of the columns in `request`. The `readers` are either all typed or all untyped."""
    if typed_readers := [reader for reader in readers if isinstance(reader, TypedReader)]:
        return _scan_typed_files(typed_readers, request)
    return _scan_text_files(cast(Sequence[CellReader], readers), request, options, {})


def _scan_text_files(
    readers: Sequence[CellReader], request: ReadRequest, options: DataFile, text_hints: dict[str, str]
) -> FileScan:
    spool, row_count = Spool(), 0
    # For each column, the first batch for each distinct parse result.
    samples: dict[str, dict[object, FileBatch]] = {name: {} for name in request.names}
    levels: dict[str, set[str]] = {name: set() for name in request.names}
    for batch in progress.track_progress(iter_file_batches(readers, request), None):
        spool.append_batch(batch)
        row_count += batch.size
        for name, value in batch.columns.items():
            if isinstance(value, Text):
                if not value.labels:
                    continue
                levels[name].update(value.labels[: max(_MAX_COMPARED_LEVELS - len(levels[name]), 0)])
            zone = value.zone if isinstance(value, Days) else ""
            samples[name].setdefault((batch.cell_formats[name], isinstance(value, Text), zone), batch)
    inferred_names = [name for name in request.names if request.cell_formats.get(name) != TEXT]
    revised_formats = {
        name: cell_format
        for name in inferred_names
        if (cell_format := _resolve_cell_format(name, list(samples[name].values()), request, options, text_hints))
    }
    if revised_formats:  # a later batch has shown how the earlier ones should have been parsed
        del spool, samples
        request = request._replace(cell_formats={**request.cell_formats, **revised_formats})
        return _scan_text_files(readers, request, options, text_hints)
    prototypes = {}
    for name in request.names:
        is_compared = name not in options.text and len(levels[name]) < _MAX_COMPARED_LEVELS
        if is_compared and request.is_fitting and not request.is_display_only:
            _warn_similar_levels(name, sorted(levels[name]), readers[0])
        empty_column = np.empty(0) if name in inferred_names else Text(np.empty(0, np.intp), ())
        prototypes[name] = _merge_prototypes(
            name, [batch.columns[name] for batch in samples[name].values()] or [empty_column]
        )
    return FileScan(prototypes, row_count, spool, text_hints)


def _resolve_cell_format(
    name: str, batches: list[FileBatch], request: ReadRequest, options: DataFile, text_hints: dict[str, str]
) -> str | None:
    """Return the format with which to parse the column `name` again, or None if its `batches` already agree.

    If the column is text, the reason is recorded in `text_hints`.
    """
    batch_formats = [formats for batch in batches if (formats := batch.cell_formats[name]) is not None]
    common_formats = [
        candidate
        for candidate in next(iter(batch_formats), ())
        if all(candidate in formats for formats in batch_formats)
    ]
    text_batches = [batch for batch in batches if isinstance(batch.columns[name], Text)]
    unparsed_batches = [batch for batch in text_batches if batch.cell_formats[name] is not None]
    if common_formats and (len(common_formats) == 1 or not unparsed_batches):
        needs_reparse = text_batches or any(formats[0] not in common_formats for formats in batch_formats)
        return common_formats[0] if needs_reparse else None
    if unparsed_batches and not request.is_display_only:
        batch = min(unparsed_batches, key=lambda batch: bool(batch.cell_formats[name]))  # invalid before ambiguous
        cells = TextCells(name, cast(Text, batch.columns[name]), batch.file_name, batch.line_numbers)
        other_formats = next(filter(None, batch_formats), ())
        text_hints[name] = build_text_hint(cells, other_formats, bool(batch.cell_formats[name]), options) or ""
    elif batch_formats and not request.is_display_only:
        _check_single_kind(
            name,
            [
                f"{describe_kind(batch.columns[name])} from row {batch.line_numbers[0]} of {batch.file_name}"
                for batch in batches
            ],
        )
    return TEXT if len(text_batches) < len(batches) else None


def _warn_similar_levels(name: str, labels: Sequence[str], reader: CellReader) -> None:
    """Warn about `labels` that differ only in case, Unicode compatibility form or a trailing point."""
    keys = {label: unicodedata.normalize("NFKC", label).casefold().rstrip(".") for label in labels}
    last_labels = {key: label for label, key in keys.items()}
    if pairs := [f'"{label}" and "{last_labels[key]}"' for label, key in keys.items() if label != last_labels[key]]:
        reader.warn_once(
            f"{name} has separate levels that look the same: {format_list(pairs, 3)}. "
            f"Spell them identically or, if they do differ, pass {format_option(text=[*reader.options.text, name])}."
        )


def _scan_typed_files(readers: Sequence[TypedReader], request: ReadRequest) -> FileScan:
    """Rows are needed only for the levels of factors. Decoding is fast, so batches are cached only in memory."""
    spool, row_count = Spool(), sum(reader.row_count for reader in readers)
    prototypes = {name: _get_declared_prototype(name, readers) for name in request.names}
    factors = {name: prototype for name, prototype in prototypes.items() if isinstance(prototype, Factor)}
    level_orders: dict[str, dict[tuple[str, ...], None]] = {name: {} for name in factors}
    is_cached = bool(request.names) and BYTES_PER_VALUE * row_count * len(request.names) <= spool.capacity_bytes
    if is_cached or factors:
        batches = iter_file_batches(readers, request if is_cached else ReadRequest(tuple(factors)))
        for batch in progress.track_progress(batches, row_count):
            if is_cached:
                spool.append_batch(batch)
            for name, orders in level_orders.items():
                value = batch.columns[name]
                orders[value.labels if isinstance(value, Text | Factor) else ()] = None
    for name, factor in factors.items():
        labels = merge_levels(name, level_orders[name], factor.ordered)
        if all(reader.has_alphabetical_levels(name) for reader in readers):
            labels = tuple(sorted(labels, key=compute_collation_key))
        prototypes[name] = Factor(np.empty(0, np.intp), labels, factor.ordered)
    return FileScan(prototypes, row_count, spool if is_cached else None, {})


def _get_declared_prototype(name: str, readers: Sequence[TypedReader]) -> Value:
    """Return the prototype of the column `name`, whose kind must be the same in all files that have values."""
    readers_with_values = [
        reader for reader in readers if reader.row_count and reader.schema.field(name).type != "null"
    ]
    prototypes = [reader.get_prototype(name) for reader in readers_with_values]
    first_file_by_kind: dict[str, str] = {}
    for reader, prototype in zip(readers_with_values, prototypes, strict=True):
        prefix = "ordered " if isinstance(prototype, Factor) and prototype.ordered else ""
        first_file_by_kind.setdefault(prefix + describe_kind(prototype), reader.file.name)
    _check_single_kind(name, [f"{kind} in {file_name}" for kind, file_name in first_file_by_kind.items()])
    return _merge_prototypes(name, prototypes or [readers[0].get_prototype(name)])


def _merge_prototypes(name: str, values: Sequence[Value]) -> Value:
    """Return a column with no rows, the kind of `values` and their common time zone."""
    prototype = np.empty(0) if isinstance(values[0], np.ndarray) else slice_rows(values[0], slice(0))
    zones = {value.zone for value in values if isinstance(value, Days)}
    if "" in zones and len(zones) > 1:
        raise DataError(f"the column {name} has times with a zone and times without. Give them all the same zone.")
    return replace(prototype, zone=reduce(merge_zones, zones)) if isinstance(prototype, Days) else prototype


def _check_single_kind(name: str, descriptions: Sequence[str]) -> None:
    if len(descriptions) > 1:
        raise DataError(f"the column {name} holds {' but '.join(descriptions)}. Store it the same way throughout.")
