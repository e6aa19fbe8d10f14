"""One sheet of an xlsx, xls or ods file. Its cells are formatted as text, then parsed by the rules for a CSV file."""

import datetime
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from transreg.errors import DataError, TransregError, format_list, import_optional, suggest_name
from transreg.sources import source
from transreg.sources.files.cell_reader import CellReader, RaggedRowErrors, TextBatch, find_blank_rows
from transreg.sources.files.layout import DECIMAL_COMMA, HEAD_ROW_COUNT, TextRow, build_field_names, split_header
from transreg.sources.files.options import DataFile, format_option
from transreg.sources.files.paths import InputFile, check_files_unchanged
from transreg.sources.files.sheet_markup import SheetMarkup, read_ods_markup, read_xlsx_markup

WORKBOOK_FORMATS = ("xlsx", "xls", "ods")


@dataclass(frozen=True)
class SheetReader(CellReader):
    """Reads the rows of the worksheet `sheet_name`."""

    sheet_name: str

    def iter_text_batches(
        self, field_indices: Collection[int], ragged_rows: RaggedRowErrors, is_fitting: bool
    ) -> Iterator[TextBatch]:
        with _open_workbook(self.file) as workbook:
            rows = _read_rows(self.file, workbook, self.sheet_name, self.options)
        next_line, decimal_mark = self.header_line + 1, self.options.decimal or "".join(self.decimal_marks)
        for chunk in batched(rows[self.header_line :], source.BLOCK_ROWS, strict=False):
            columns = [pa.array(_format_cells(cells, decimal_mark), pa.string()) for cells in zip(*chunk, strict=True)]
            table = pa.record_batch(columns, list(map(str, range(len(columns)))))
            yield TextBatch(table, np.arange(next_line, next_line + len(chunk))).filter_rows(~find_blank_rows(table))
            next_line += len(chunk)


def open_sheet(file: InputFile, options: DataFile) -> SheetReader:
    """Return a reader for `options.sheet`, or for the only sheet of `file` that holds a table."""
    with _open_workbook(file) as workbook:
        sheet_name = _select_sheet(file, workbook, options)
        head = _format_head(_read_rows(file, workbook, sheet_name, options), options, options.skip or 0)
    header, body = split_header(file.name, head, options)
    decimal_marks = (",",) if any(DECIMAL_COMMA.match(cell) for row in body for cell in row.cells) else ()
    field_names = build_field_names(file.name, header, options)
    return SheetReader(file, options, header.line_number, field_names, decimal_marks, sheet_name)


def _select_sheet(file: InputFile, workbook: Any, options: DataFile) -> str:
    calamine = _import_calamine()
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
    if options.sheet is None:
        visible_names = [sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible]
        return _find_table_sheet(file, workbook, visible_names, options)
    names, requested = [str(sheet.name) for sheet in sheets], str(options.sheet)
    by_position = {str(position): name for position, name in enumerate(names, 1)}
    by_name = {name: name for name in names}
    lookup = by_position | by_name if isinstance(options.sheet, str) else by_name | by_position
    if requested not in lookup:
        raise DataError(
            f"{file.name} has no sheet {requested}.{suggest_name(requested, names)} "
            f"Its sheets, from 1, are {format_list(names)}."
        )
    return lookup[requested]


def _find_table_sheet(file: InputFile, workbook: Any, names: Sequence[str], options: DataFile) -> str:
    """Return the only sheet in `names` that is not notes.

    A sheet is notes if under half of its rows have numbers, and its first row shares no name with a table's.
    """
    if len(names) == 1:
        return names[0]
    heads = {}
    for name in names:
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=HEAD_ROW_COUNT)
        if head := [row for row in _format_head(rows, options, 0) if row.filled_indices]:
            heads[name] = head
    tables = [head for head in heads.values() if len(head) <= 2 * sum(bool(row.numeric_indices) for row in head)]
    column_names = {cell for head in tables for cell in head[0].cells if cell}
    candidates = [name for name, head in heads.items() if not tables or column_names.intersection(head[0].cells)]
    if len(candidates) > 1:
        raise DataError(
            f"{file.name} has several sheets: {format_list(candidates)}. "
            f"Choose one with {format_option(sheet=candidates[0])}."
        )
    return (candidates or names)[0]


def _read_rows(file: InputFile, workbook: Any, sheet_name: str, options: DataFile) -> list[list[Any]]:
    """Return the cell values of a sheet from A1, in rows of equal width. Empty cells are "", and errors are text.

    A merged cell is repeated in each row that it spans. Text is not repeated across columns, where it is a title.
    """
    needs_percentages = "%" in options.symbols  # a cell that displays 12% must then be 12, as a typed one is
    markup, is_ods = _read_markup(file, sheet_name, needs_percentages)
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=not is_ods)
    error_type = _import_calamine().CellError
    rows = [
        [cell.value if isinstance(cell, error_type) else cell for cell in row]
        for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)
    ]
    # Cells with no value are outside the range that python-calamine returns if they are at its edge.
    height = max([len(rows), *(row + 1 for row, _ in markup.errors)])
    width = max([*map(len, rows[:1]), *(column + 1 for _, column in markup.errors)], default=0)
    rows.extend([] for _ in range(height - len(rows)))
    for cells in rows:
        cells.extend([""] * (width - len(cells)))
    for row, column in markup.percentages if needs_percentages else ():
        if row < height and column < width and type(rows[row][column]) in (int, float):
            rows[row][column] = float(f"{100 * rows[row][column]:.15g}")
    for (row, column), error_text in markup.errors.items():
        rows[row][column] = error_text
    for (top, left), (bottom, right) in markup.merged_ranges if is_ods else sheet.merged_cell_ranges:
        if top < height and left < width:
            value = rows[top][left]
            filler = ["" if isinstance(value, str) else value] * (min(right, width - 1) - left)
            for cells in rows[top : bottom + 1]:
                cells[left : right + 1] = [value, *filler]
    return rows


def _read_markup(file: InputFile, sheet_name: str, needs_percentages: bool) -> tuple[SheetMarkup, bool]:
    """Return the markup of a sheet, and whether `file` is an ods file. The content decides, not the extension."""
    with open(file.path, "rb") as stream:
        is_zip = stream.read(2) == b"PK"
    if not is_zip:  # the binary xls format
        if needs_percentages:
            raise DataError(f'symbols="%" needs number formats, which are not read from {file.name}. Save it as xlsx.')
        return SheetMarkup(), False
    with zipfile.ZipFile(file.path) as archive:
        if "content.xml" in archive.namelist():
            return read_ods_markup(archive, sheet_name), True
        return read_xlsx_markup(archive, sheet_name, needs_percentages), False


def _format_head(rows: Sequence[Sequence[object]], options: DataFile, skip: int) -> list[TextRow]:
    head = rows[skip : skip + HEAD_ROW_COUNT]
    return [TextRow(line, _format_cells(cells, options.decimal)) for line, cells in enumerate(head, skip + 1)]


def _format_cells(cells: Sequence[object], decimal_mark: str | None) -> list[str]:
    """Return `cells` as text. Without a `decimal_mark`, numbers use the mark of any that are stored as text."""
    if not decimal_mark:
        decimal_mark = "," if DECIMAL_COMMA.search("\n".join(cell for cell in cells if isinstance(cell, str))) else "."
    return [_format_cell(cell, decimal_mark) for cell in cells]


def _format_cell(cell: object, decimal_mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal_mark)
    return str(pd.Timedelta(cell) if isinstance(cell, datetime.timedelta) else cell)


def _import_calamine() -> Any:
    return import_optional("python_calamine", "excel", "reading a workbook")


@contextmanager
def _open_workbook(file: InputFile) -> Iterator[Any]:
    calamine = _import_calamine()
    try:
        with open(file.path, "rb") as stream, calamine.load_workbook(stream) as workbook:
            yield workbook
    except TransregError:
        raise
    except Exception as error:  # a damaged file can fail in the zip, XML or cell layer, each with its own exceptions
        check_files_unchanged([file])
        raise DataError(f"{file.name} cannot be read as a workbook: {error}. Save it again as xlsx.") from error
