"""The base class of readers whose files contain untyped text cells: delimited files and worksheets."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from transreg.columns import Codes, Floats, Mask, Text
from transreg.errors import DataError, format_count, format_list, warn
from transreg.passes.threads import map_in_order
from transreg.sources.files.batch import FileBatch, ReadRequest
from transreg.sources.files.cells import parse_column
from transreg.sources.files.hints import TextCells, check_no_error_cells
from transreg.sources.files.layout import HEAD_ROW_COUNT
from transreg.sources.files.options import DataFile, format_option
from transreg.sources.files.paths import InputFile
from transreg.sources.files.totals import find_closing_total, find_total_rows

_EDGE_ROW_COUNT = 1000  # rows retained from each end of a file, to infer the printed digits of an unlabelled total

type RaggedRowErrors = dict[int, DataError]  # keyed by line number


class TextBatch(NamedTuple):
    """Consecutive rows as an Arrow record batch of strings, whose columns are named by their zero-based index."""

    table: Any
    line_numbers: Codes

    def filter_rows(self, mask: Mask) -> TextBatch:
        return self if mask.all() else TextBatch(self.table.filter(mask), self.line_numbers[mask])


@dataclass(frozen=True)
class CellReader(ABC):
    """Reads a file that declares no column types and may have been edited by hand."""

    file: InputFile
    options: DataFile
    header_line: int  # the data starts on the next line
    field_names: tuple[str, ...]  # one for each field, empty if the field is unnamed
    decimal_marks: tuple[str, ...]  # those observed in the first rows
    separator: str = field(default="", kw_only=True)  # empty for a worksheet
    worker_count: int = field(default=1, kw_only=True)
    emitted_warnings: set[str] = field(default_factory=set, kw_only=True)  # a file may be read more than once

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.field_names if name)

    def can_have_totals(self) -> bool:
        """Return whether the file should be searched for labelled total rows."""
        return True

    @abstractmethod
    def iter_text_batches(
        self, field_indices: Collection[int], ragged_rows: RaggedRowErrors, is_fitting: bool
    ) -> Iterator[TextBatch]:
        """Yield the data rows with at least the fields in `field_indices`, recording bad widths in `ragged_rows`."""

    def warn_once(self, message: str) -> None:
        if message not in self.emitted_warnings:
            self.emitted_warnings.add(message)
            warn(message)

    def iter_batches(self, request: ReadRequest) -> Iterator[FileBatch]:
        """Yield the parsed columns of `request`, without the footer and the total rows."""
        checks_totals = request.is_fitting and self.options.footer != 0
        searches_labels = checks_totals and self.can_have_totals()
        indices = range(len(self.field_names)) if searches_labels else list(map(self.field_names.index, request.names))
        ragged_rows: RaggedRowErrors = {}
        text_batches = self.iter_text_batches(indices, ragged_rows, request.is_fitting)
        text_batches = _drop_footer(text_batches, ragged_rows, self.options.footer or 0)
        if searches_labels:
            text_batches = self._drop_total_rows(list(text_batches), request)
        nonempty_batches = (batch for batch in text_batches if len(batch.line_numbers))
        batches = map_in_order(lambda batch: self._parse_batch(batch, request), nonempty_batches, self.worker_count)
        return batches if request.is_display_only else self._validate_numbers(batches, checks_totals)

    def _parse_batch(self, batch: TextBatch, request: ReadRequest) -> FileBatch:
        columns, cell_formats = {}, {}
        for name in request.names:
            options = self.options
            if name in request.literal_na_columns:
                options = replace(options, na=options.na or ())
            columns[name], cell_formats[name] = parse_column(
                batch.table[str(self.field_names.index(name))],
                options,
                self.decimal_marks,
                request.cell_formats.get(name),
                allow_leading_zeros=name in request.numeric_columns,
            )
            if isinstance(text := columns[name], Text) and name not in options.text and not request.is_display_only:
                check_no_error_cells(TextCells(name, text, self.file.name, batch.line_numbers), options)
        line_range = range(int(batch.line_numbers[0]), int(batch.line_numbers[-1]) + 1)
        line_numbers = line_range if len(line_range) == len(batch.line_numbers) else batch.line_numbers
        return FileBatch(columns, self.file.name, line_numbers, cell_formats)

    def _validate_numbers(self, batches: Iterable[FileBatch], checks_totals: bool) -> Iterator[FileBatch]:
        """Yield `batches` unchanged, then check for doubtful decimal points and for unlabelled totals at either end."""
        head: dict[str, Floats] = {}
        tail: dict[str, Floats] = {}
        sums: dict[str, float] = {}
        row_count, last_lines = 0, np.empty(0, np.intp)
        for batch in batches:
            numbers = {name: value for name, value in batch.columns.items() if isinstance(value, np.ndarray)}
            if not row_count:
                head = {name: values[:_EDGE_ROW_COUNT] for name, values in numbers.items()}
                tail, sums = dict.fromkeys(numbers, np.empty(0)), dict.fromkeys(numbers, 0.0)
            if checks_totals:
                with np.errstate(all="ignore"):
                    sums = {name: total + np.nansum(numbers[name]) for name, total in sums.items() if name in numbers}
                tail = {name: _extend_tail(tail[name], numbers[name]) for name in sums}
                last_lines = _extend_tail(last_lines, batch.line_numbers)
            row_count += batch.size
            yield batch
        self._warn_doubtful_points(head)
        if not (checks_totals and sums):
            return
        column_sums = np.array(list(sums.values()))
        if find_closing_total(np.column_stack([head[name][::-1] for name in sums]), column_sums, row_count) == 1:
            self.warn_once(
                f"the first row of {self.file.name} looks like a total: it has the sum of the other rows. "
                f"Exclude it with subset=, and silence this warning with {format_option(footer=0)}."
            )
        if position := find_closing_total(np.column_stack(list(tail.values())), column_sums, row_count):
            raise DataError(
                f"row {last_lines[-position]} of {self.file.name} looks like a total: it has the sum of the rows "
                f"above. Exclude it with {format_option(footer=(self.options.footer or 0) + position)}. "
                "If it is data, pass footer=0."
            )

    def _warn_doubtful_points(self, head: Mapping[str, Floats]) -> None:
        """Warn that 1.234 may mean 1234 if the separator is a semicolon, which suggests decimal commas."""
        if self.separator != ";" or len(self.field_names) == 1 or self.decimal_marks or self.options.decimal:
            return
        for name, values in head.items():
            if doubtful := [value for value in values[: HEAD_ROW_COUNT - 1] if 1 < abs(value) < 1000 and value % 1]:
                self.warn_once(
                    f"{name} has {doubtful[0]:.3f} in {self.file.name}, which is read as a decimal number. If it is, "
                    f'pass decimal=".". If the point marks thousands, pass {format_option(thousands=".")}.'
                )

    def _drop_total_rows(self, batches: list[TextBatch], request: ReadRequest) -> Iterator[TextBatch]:
        """Return `batches` without total rows. Unused columns count too, so that every formula sees the same rows."""
        text_columns, numeric_columns = [], []
        for name, *chunks in zip(self.field_names, *(batch.table.columns for batch in batches), strict=True):
            cells = pa.chunked_array(chunks, pa.string()).combine_chunks()
            if not isinstance(values := parse_column(cells, self.options, self.decimal_marks)[0], np.ndarray):
                text_columns.append(cells)
            elif name:  # an unnamed numeric column holds row numbers
                numeric_columns.append(values)
        if not (text_columns and numeric_columns):
            return iter(batches)
        line_numbers = np.concatenate([batch.line_numbers for batch in batches])
        verified, inconsistent = find_total_rows(text_columns, np.column_stack(numeric_columns))
        if len(inconsistent):
            footer = (self.options.footer or 0) + len(line_numbers) - int(inconsistent[0])
            is_at_end = np.isin(np.arange(inconsistent[0], len(line_numbers)), [*verified, *inconsistent]).all()
            remedy = f"with footer={footer}" if is_at_end else "with subset= and footer=0"
            raise DataError(
                f"row {line_numbers[inconsistent[0]]} of {self.file.name} is labelled as a total, but not all of its "
                f"numbers are sums of the adjacent rows. Exclude it {remedy}. If it is data, pass "
                f"{format_option(footer=0)}."
            )
        total_lines = line_numbers[verified].tolist()
        if total_lines and not request.is_display_only:
            self.warn_once(
                f"{self.file.name} has {format_count(len(total_lines), 'row')} of totals ({format_list(total_lines)}), "
                f"left out of the fit. To keep every row, pass {format_option(footer=0)}."
            )
        return (batch.filter_rows(~np.isin(batch.line_numbers, total_lines)) for batch in batches)


def find_blank_rows(table: Any) -> Mask:
    """Return the rows whose cells are all blank. With one column there are none: a blank cell is a missing value."""
    is_blank = np.full(len(table), table.num_columns > 1)
    for column in table.columns:
        if is_blank.any():
            is_empty = pc.or_(pc.utf8_is_space(column), pc.equal(pc.binary_length(column), 0))
            is_blank &= is_empty.to_numpy(zero_copy_only=False)
    return is_blank


def _extend_tail(tail: Any, values: Any) -> Any:
    """Return the last `_EDGE_ROW_COUNT` elements of `tail` followed by `values`."""
    return np.concatenate([tail, values[-_EDGE_ROW_COUNT:]])[-_EDGE_ROW_COUNT:]


def _drop_footer(batches: Iterable[TextBatch], ragged_rows: RaggedRowErrors, footer: int) -> Iterator[TextBatch]:
    """Yield all but the last `footer` rows. Raise the error of any ragged row that is not among those."""
    pending: list[TextBatch] = []
    for batch in batches:
        pending.append(batch)
        while pending and sum(len(later.line_numbers) for later in pending[1:]) >= footer:
            yield pending.pop(0)
    line_numbers = sorted([*ragged_rows, *(line for batch in pending for line in batch.line_numbers.tolist())])
    footer_start = line_numbers[-min(footer, len(line_numbers))] if footer and line_numbers else np.inf
    if ragged_rows and min(ragged_rows) < footer_start:
        raise ragged_rows[min(ragged_rows)]
    yield from (batch.filter_rows(np.less(batch.line_numbers, footer_start)) for batch in pending)
