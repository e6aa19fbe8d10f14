"""CSV and TSV files, compressed or not. They are split into chunks of whole rows, which Arrow parses on our threads.

Arrow's own streaming reader is not used: its threads hold Python objects, and can abort the process at exit.
"""

import codecs
import csv
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from transreg.columns import Mask
from transreg.errors import DataError, format_count, format_list
from transreg.passes.threads import get_thread_count, map_in_order
from transreg.sources import source
from transreg.sources.files.cell_reader import CellReader, RaggedRowErrors, TextBatch, find_blank_rows
from transreg.sources.files.layout import (
    BODY_SAMPLE_SIZE,
    COMMENT,
    DECIMAL_COMMA,
    HEAD_ROW_COUNT,
    TextRow,
    build_field_names,
    split_header,
)
from transreg.sources.files.options import WHITESPACE, DataFile, format_option
from transreg.sources.files.paths import InputFile, check_files_unchanged
from transreg.sources.files.totals import TOTAL_WORDS

_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 2**20, 2**22  # amortises a parser call, and bounds the memory for each thread
_CHUNK_FILL_FRACTION = 0.95  # of a block, so that a chunk of slightly shorter rows still makes a single block
_MIN_PARALLEL_BYTES = 2**20  # a smaller file is a single chunk
_MAX_ROW_BYTES = 2**28  # a longer row almost certainly has an unclosed quote
_MAX_TOTALS_SEARCH_BYTES = 2**24  # the search for labelled totals holds every column in memory
_TYPICAL_COMPRESSION_RATIO = 8
_MAX_COMMENT_LINES = 10_000  # leading comment lines that do not count towards HEAD_ROW_COUNT
_SCORED_FIELD_COUNT = 50  # fields in each row that are inspected to score a separator
_QUOTE_LOOKBACK_BYTES = 1000  # searched first for the quote that decides the state of the parser
_DECIMAL_POINT = re.compile(
    r"(?m)^\s*-?(\d+\.(\d\d?|\d{4,}|\d+[eE]\S+)|(0|\d{4,})\.\d+|\d+(,\d{3})+(\.\d+|,\d{3}))\s*$"
)
_SEPARATOR_PATTERNS = {WHITESPACE: " |\t\t", "|": "[|]"}  # a separator is scored only if its pattern occurs
_ODD_QUOTE_RUN = re.compile(rb'"(?<!"")(?:"")*+(?!")')


class _ParsedChunk(NamedTuple):
    table: Any  # a record batch of strings
    is_blank: Mask
    invalid_rows: list[Any]  # Arrow's records of the rows that have another width
    has_unclosed_quote: bool


@dataclass(frozen=True)
class DelimitedReader(CellReader):
    """Reads the rows of a delimited text file."""

    data_offset: int  # of the first data row, in bytes of UTF-8
    chunk_bytes: int

    def can_have_totals(self) -> bool:
        if (
            self.file.byte_count * (_TYPICAL_COMPRESSION_RATIO if self.file.compression else 1)
            > _MAX_TOTALS_SEARCH_BYTES
        ):
            return False

        def has_total_word(chunk: bytes) -> bool:
            pattern = rf"(?i)(?:^|\W)(?:{TOTAL_WORDS})(?:\W|$)"
            return bool(pc.match_substring_regex(_copy_to_arrow(chunk), pattern)[0].as_py())

        return any(map_in_order(has_total_word, self._iter_chunks(), self.worker_count))

    def iter_text_batches(
        self, field_indices: Collection[int], ragged_rows: RaggedRowErrors, is_fitting: bool
    ) -> Iterator[TextBatch]:
        """Unless `is_fitting`, a row of empty cells is retained, so that predictions align. An empty line never is."""
        last_line, footer = self.header_line, self.options.footer or 0
        # Extra fields make it rare that a row appears blank, which forces a second parse of its chunk.
        extra_indices = {0, len(self.field_names) - 1} if len(field_indices) < 3 else {0}
        indices = sorted({*field_indices, *extra_indices})
        chunks = map_in_order(
            lambda chunk: self._parse_chunk(chunk, indices, is_fitting), self._iter_chunks(), self.worker_count
        )
        for table, is_blank, invalid_rows, has_unclosed_quote in chunks:
            line_count = len(invalid_rows) + len(table)
            if has_unclosed_quote:
                raise DataError(f"row {last_line + line_count} of {self.file.name} opens a quote that is never closed.")
            content_rows = (
                row
                for row in invalid_rows
                if row.text.replace(self.separator, "").strip() and not COMMENT.match(row.text)
            )
            for row in islice(content_rows, footer + 1):
                ragged_rows[last_line + row.number] = self._build_ragged_row_error(row, last_line + row.number)
            if len(ragged_rows) > footer:
                raise ragged_rows[min(ragged_rows)]
            line_numbers = np.arange(last_line + 1, last_line + line_count + 1)
            last_line += line_count
            yield TextBatch(table, np.delete(line_numbers, [row.number - 1 for row in invalid_rows])).filter_rows(
                ~is_blank
            )

    def _iter_chunks(self) -> Iterator[bytes]:
        """Yield the UTF-8 bytes of the data rows, in chunks that end at a row boundary."""
        with _translate_read_errors(self.file, self.options), _open_utf8_stream(self.file, self.options) as stream:
            stream.read(self.data_offset)
            buffer = stream.read(self.chunk_bytes)
            while next_bytes := stream.read(max(self.chunk_bytes, len(buffer) // 2)):
                if end := _find_last_row_end(buffer, self.separator):
                    yield buffer[:end]
                buffer = buffer[end:] + next_bytes
                if len(buffer) > _MAX_ROW_BYTES:
                    raise csv.Error(f"a quote is opened and never closed, or a row exceeds {_MAX_ROW_BYTES:,} bytes")
            if buffer:
                yield buffer

    def _parse_chunk(self, chunk: bytes, field_indices: Sequence[int], is_fitting: bool) -> _ParsedChunk:
        invalid_rows: list[Any] = []

        def skip_invalid_row(row: Any) -> str:
            invalid_rows.append(row)
            return "skip"

        fields, is_aligned = [str(index) for index in range(len(self.field_names))], self.separator == WHITESPACE
        included_fields = [fields[index] for index in field_indices]
        text = (_collapse_whitespace(_copy_to_arrow(chunk)) if is_aligned else _copy_to_arrow(chunk))[0].as_buffer()
        with _translate_read_errors(self.file, self.options):
            parsed = arrow_csv.read_csv(
                pa.BufferReader(text if len(text) else b"\n"),
                arrow_csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=fields),
                arrow_csv.ParseOptions(
                    delimiter=" " if is_aligned else self.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=len(fields) == 1 or not is_fitting,  # otherwise they count as blank rows
                    invalid_row_handler=skip_invalid_row,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(fields, pa.string()), include_columns=included_fields
                ),
            )
        arrays = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in parsed]
        table = pa.record_batch(arrays, included_fields)
        is_blank = find_blank_rows(table) if is_fitting else np.zeros(len(table), bool)
        if is_blank.any() and len(field_indices) < len(fields):  # a row is blank only if its other fields are too
            return self._parse_chunk(chunk, range(len(fields)), is_fitting)
        return _ParsedChunk(table, is_blank, invalid_rows, _find_open_quote(chunk, len(chunk), self.separator) >= 0)

    def _build_ragged_row_error(self, row: Any, line_number: int) -> DataError:
        separator_option = format_option(sep={",": ";", " ": WHITESPACE}.get(self.separator, ","))
        return DataError(
            f"row {line_number} of {self.file.name} has {format_count(row.actual_columns, 'field')}, but the header "
            f"has {row.expected_columns}: {row.text[:80]!r}. A value that contains the separator needs quotes. If the "
            f"separator is not {self.separator!r}, pass {separator_option}. To exclude rows at the start or the end, "
            "use skip= or footer=."
        )


def open_delimited(file: InputFile, options: DataFile) -> DelimitedReader:
    """Return a reader for `file`, with the separator, header and decimal marks inferred from its first rows."""
    skip = options.skip or 0
    lines: list[str] = []
    with (
        _translate_read_errors(file, options),
        io.TextIOWrapper(_open_utf8_stream(file, options), "utf-8", newline="") as stream,
    ):
        skipped_bytes = sum(len(line.encode()) for line in islice(stream, skip))
        content_line_count = 0
        while content_line_count < HEAD_ROW_COUNT and (line := stream.readline()):
            lines.append(line)
            if not COMMENT.match(line) or len(lines) > _MAX_COMMENT_LINES:
                content_line_count += 1
        if lines and "\0" in lines[0]:
            raise UnicodeError
        line_bytes = [len(line.encode()) for line in lines]
        lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
        if directive := re.fullmatch(r'(?i)"?sep=([\t -~])"?[\t,;]*\s*', "".join(lines[:1])):  # Excel's convention
            lines[0] = "\n"
        separator = options.sep or (directive[1] if directive else _infer_separator(lines, options))
        header, body = split_header(file.name, _split_rows(lines, separator, skip), options)
    if separator in (" ", WHITESPACE):
        header = TextRow(header.line_number, [header.cells[0].removeprefix("##"), *header.cells[1:]])
    # With commas, one extra field might be a decimal comma, unless the first field is quoted as a row name is.
    allow_row_names = separator != "," or all(lines[row.line_number - skip - 1].startswith('"') for row in body)
    header = _align_header_width(header, body, allow_row_names)
    block_bytes = _CHUNK_FILL_FRACTION * source.BLOCK_ROWS * np.mean(line_bytes)
    return DelimitedReader(
        file,
        options,
        header.line_number,
        build_field_names(file.name, header, options),
        decimal_marks=() if options.decimal else _infer_decimal_marks(body, separator, options),
        data_offset=skipped_bytes + sum(line_bytes[: header.line_number - skip]),
        chunk_bytes=int(np.clip(block_bytes, _MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES)),
        separator=separator,
        worker_count=get_thread_count() if file.byte_count > _MIN_PARALLEL_BYTES else 1,
    )


def _infer_separator(lines: Sequence[str], options: DataFile) -> str:
    lines = [line for line in lines if line.strip() and not COMMENT.match(line)]
    text = "".join(lines)
    if re.fullmatch(r"[^,\r\n]+([\r\n]+(-?[\d.]+(,\d+)?|NA))+\s*", text):
        return ";"  # a single column, whose commas are decimal marks
    candidates = [*"\t;,|", WHITESPACE, " "] if "  " in text else [*"\t;,| ", WHITESPACE]  # in order of preference
    scores = {
        separator: _score_separator(lines, separator, options)
        for separator in candidates
        if re.search(_SEPARATOR_PATTERNS.get(separator, separator), text)
    }
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    return ";" if options.decimal == "," else ","


def _score_separator(lines: Sequence[str], separator: str, options: DataFile) -> float:
    """Return how well `separator` splits `lines` into a table: equal widths, names above and numbers below."""
    rows = _split_rows(lines, separator)
    width = mode([len(row.cells) for row in rows[::-1] if len(row.cells) > 1] or [0])
    regular = [index for index, row in enumerate(rows) if len(row.cells) == width]
    if not regular or (len(rows[0].cells) == 1 and 4 * len(regular) <= len(rows)):
        return 0
    body_cells = [
        cell
        for index in regular[1:][-BODY_SAMPLE_SIZE:] or regular
        for cell in rows[index].cells[:_SCORED_FIELD_COUNT]
        if cell or separator == " "
    ]
    numeric_fraction = len(TextRow(0, body_cells).numeric_indices) / (len(body_cells) or 1)
    start = regular[0]
    has_names = not rows[start].numeric_indices
    # Values such as "10 mg" below a single name are one column.
    is_single_column = not numeric_fraction or (start > 0 and not has_names and len(rows[start - 1].cells) == 1)
    if is_single_column and separator in (" ", WHITESPACE) and not lines[0].startswith('"'):
        return 0
    header_score = 0.5 if has_names and options.header else 0
    tie_breaker = len(regular) / len(rows) / 10  # prefers fewer title rows
    return len(regular) / (len(rows) - start) + numeric_fraction + header_score + tie_breaker


def _split_rows(lines: Sequence[str], separator: str, line_offset: int = 0) -> list[TextRow]:
    if separator in (" ", WHITESPACE):  # join a comment marker to its first word, so that it is not a field
        lines = [re.sub(r"^#[ \t]+(?=\S)", "##", line) for line in lines]
    if separator == WHITESPACE:
        lines = _collapse_whitespace(pa.array(lines, pa.string())).to_pylist()
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))  # a cell such as a WKT polygon can be huge
    parser = csv.reader(lines, delimiter=" " if separator == WHITESPACE else separator)
    return [TextRow(line_offset + parser.line_num, cells) for cells in parser]


def _collapse_whitespace(texts: Any) -> Any:
    """Return `texts` with one space between fields, and none at either end of a line."""
    collapsed = pc.replace_substring_regex(texts, r'[ \t]*("(?:[^"]|"")*"[^ \t\r\n]*|[^ \t\r\n]+)[ \t]*', r"\1 ")
    return pc.replace_substring_regex(collapsed, r"[ \t]+(\r|\n|$)", r"\1")


def _infer_decimal_marks(body: Sequence[TextRow], separator: str, options: DataFile) -> tuple[str, ...]:
    """Return the decimal mark of the unambiguous numbers in `body`, or both marks if the evidence is inconclusive."""
    text = "\n".join(cell for row in body for cell in row.cells)
    for symbol in options.symbols:
        text = text.replace(symbol, "")
    has_point = bool(_DECIMAL_POINT.search(text))
    if "," in text and DECIMAL_COMMA.search(text):
        return (".", ",") if has_point or separator == "," else (",",)
    if has_point:
        return (".",)
    if separator == ";":
        for column in zip(*(row.cells for row in body), strict=False):
            if any(re.fullmatch(r"\d{3}", cell) for cell in column) and any("." in cell for cell in column):
                return ".", ","  # such as 850 and 1.200 in one column
    return ()


def _find_last_row_end(buffer: bytes, separator: str) -> int:
    """Return the offset after the last complete row in `buffer`, which starts with a row, or 0 if there is none."""
    limit = len(buffer.removesuffix(b"\r"))  # a line feed may follow in the next read
    while limit >= 0:
        line_feed = buffer.rfind(b"\n", 0, limit)
        end = max(line_feed, buffer.rfind(b"\r", line_feed + 1, limit)) + 1
        limit = _find_open_quote(buffer, end, separator)
    return end


def _find_open_quote(buffer: bytes, end: int, separator: str) -> int:
    """Return the offset of the quote whose field is still open at `end`, or -1.

    Doubled quotes do not change the state. After any other quote that does not start a field, the parser is outside
    quotes, whether it closed a field or was a literal, as in 5". Only later quotes count, so the search is short.
    """
    last_quote = buffer.rfind(b'"', 0, end)
    if last_quote < 0:
        return -1
    field_boundaries = (b" \t" if separator == WHITESPACE else separator.encode()) + b"\r\n"
    for start in (max(last_quote - _QUOTE_LOOKBACK_BYTES, 0), 0):
        offsets = [match.start() for match in _ODD_QUOTE_RUN.finditer(buffer, start, last_quote + 1)]
        is_mid_field = (offset > 0 and buffer[offset - 1] not in field_boundaries for offset in reversed(offsets))
        toggle_count = next((count for count, is_reset in enumerate(is_mid_field) if is_reset), len(offsets))
        if toggle_count < len(offsets) or start == 0:
            return offsets[-1] if toggle_count % 2 else -1
    return -1


def _align_header_width(header: TextRow, body: Sequence[TextRow], allow_row_names: bool) -> TextRow:
    """Return `header` adjusted for a trailing separator on it or on `body`, or for the row names of R's write.table."""
    cells, width = list(header.cells), mode(len(row.cells) for row in body or [header])
    rows = [header, *(row for row in body if len(row.cells) == width)]
    if not any(cell.strip() for row in rows for cell in row.cells[min(width, len(cells)) :]):
        return TextRow(header.line_number, (cells + [""] * width)[:width])
    if allow_row_names and width == len(cells) + 1 and len({row.cells[0] for row in body}) == len(body):
        return TextRow(header.line_number, ["", *cells])
    return header


def _copy_to_arrow(chunk: bytes) -> Any:
    """Return `chunk` as a one-element string array that Arrow owns, so that its threads never need the GIL.

    The bytes are validated as UTF-8 when they are parsed.
    """
    return pa.array([chunk], pa.binary()).view(pa.string())


def _open_utf8_stream(file: InputFile, options: DataFile) -> Any:
    if file.compression == "zip":
        stream = pa.input_stream(_open_zip_member(file), compression=None)
    else:
        stream = pa.input_stream(pa.OSFile(file.path), compression=file.compression)
    if codecs.lookup(options.encoding).name in ("utf-8", "utf-8-sig"):
        return stream
    return pa.transcoding_input_stream(stream, options.encoding, "utf-8")


def _open_zip_member(file: InputFile) -> Any:
    """Open the only file in a zip archive, ignoring the metadata that macOS adds."""
    with zipfile.ZipFile(file.path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", name)]
        if len(names) != 1:
            raise DataError(
                f"{file.name} must contain one CSV file, but it has {format_count(len(names), 'file')}: "
                f"{format_list(names) or 'none'}. Extract it, and pass a path or a glob."
            )
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # encrypted, or compressed by an unsupported method
            raise DataError(f"{file.name} cannot be read: {error}. Extract it first.") from error


@contextmanager
def _translate_read_errors(file: InputFile, options: DataFile) -> Iterator[None]:
    """Re-raise I/O, decompression and decoding errors as a DataError that names `file`."""
    try:
        yield
    except (UnicodeError, pa.ArrowException, OSError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        check_files_unchanged([file])
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error) or "\ufffd" in str(error):
            raise DataError(
                f"{file.name} is not {options.encoding} text. Give its encoding with "
                f'{format_option(encoding="cp1252")}: that is what Excel on Windows writes, and its "Unicode text" is '
                '"utf-16". If it is not a text file, pass format=.'
            ) from None
        raise DataError(f"{file.name} cannot be read: {error}.") from error
