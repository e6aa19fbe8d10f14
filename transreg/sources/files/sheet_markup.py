"""Cell properties that python-calamine does not report, read from the XML inside an xlsx or ods file."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from transreg.sources.files.hints import UNCALCULATED_FORMULA

type CellPosition = tuple[int, int]  # zero-based row and column

_BUILT_IN_PERCENT_FORMATS = {"9": "0%", "10": "0.00%"}  # ECMA-376 part 1, section 18.8.30


@dataclass
class SheetMarkup:
    """Properties of the cells of one worksheet."""

    errors: dict[CellPosition, str] = field(default_factory=dict)  # the error text that replaces a cell's value
    percentages: list[CellPosition] = field(default_factory=list)  # cells that display their value times 100
    merged_ranges: list[tuple[CellPosition, CellPosition]] = field(default_factory=list)  # inclusive corners


def read_xlsx_markup(archive: zipfile.ZipFile, sheet_name: str, needs_percentages: bool) -> SheetMarkup:
    """Return the uncalculated formulas of an xlsx sheet, and its percentage cells if `needs_percentages`.

    Libraries that write formulas do not evaluate them. openpyxl stores no result. XlsxWriter stores 0 and sets
    fullCalcOnLoad, so under that flag a column whose formulas all give 0 is uncalculated.
    """
    workbook_path = _find_related_part(archive, "", "Type", "officeDocument")
    workbook = ElementTree.fromstring(archive.read(workbook_path))
    sheet = next(sheet for sheet in workbook.iterfind(".//{*}sheet") if sheet.get("name") == sheet_name)
    sheet_xml = archive.read(_find_related_part(archive, workbook_path, "Id", _get_attribute(sheet, "id")))
    percent_styles = _read_percent_styles(archive, workbook_path) if needs_percentages else set()
    markup = SheetMarkup()
    if not percent_styles and not re.search(rb"<(\w+:)?f[ >/]", sheet_xml):
        return markup
    is_stale = any(element.get("fullCalcOnLoad") in ("1", "true") for element in workbook.iterfind("{*}calcPr"))
    placeholders, calculated_columns = [], set()
    for position, cell in _iter_xlsx_cells(sheet_xml):
        if cell.get("s", "0") in percent_styles:
            markup.percentages.append(position)
        if cell.find("{*}f") is None:
            continue
        result = cell.findtext("{*}v")
        if not result and cell.get("t") not in ("str", "inlineStr"):
            markup.errors[position] = UNCALCULATED_FORMULA
        elif is_stale and result == "0":
            placeholders.append(position)
        else:
            calculated_columns.add(position[1])
    markup.errors |= {cell: UNCALCULATED_FORMULA for cell in placeholders if cell[1] not in calculated_columns}
    return markup


def read_ods_markup(archive: zipfile.ZipFile, sheet_name: str) -> SheetMarkup:
    """Return the error cells, uncalculated formulas, percentage cells and merged ranges of an ods sheet."""
    tables = ElementTree.fromstring(archive.read("content.xml")).iterfind(".//{*}table")
    table = next(table for table in tables if _get_attribute(table, "name") == sheet_name)
    markup, row_index = SheetMarkup(), 0
    for row in table.iterfind(".//{*}table-row"):
        row_indices = range(row_index, row_index + _get_count(row, "number-rows-repeated"))
        row_index, column_index = row_indices.stop, 0
        for cell in row:
            column_indices = range(column_index, column_index + _get_count(cell, "number-columns-repeated"))
            column_index = column_indices.stop
            # LibreOffice adds a second value-type attribute, which alone identifies an error.
            value_types = {value for name, value in cell.items() if name.endswith("}value-type")}
            if "error" in value_types:
                markup.errors |= dict.fromkeys(product(row_indices, column_indices), cell.findtext("{*}p") or "#ERROR!")
            elif _get_attribute(cell, "formula") and not value_types and not len(cell):
                markup.errors |= dict.fromkeys(product(row_indices, column_indices), UNCALCULATED_FORMULA)
            elif "percentage" in value_types:
                markup.percentages.extend(product(row_indices, column_indices))
            height, width = _get_count(cell, "number-rows-spanned"), _get_count(cell, "number-columns-spanned")
            if height * width > 1:
                top, left = row_indices.start, column_indices.start
                markup.merged_ranges.append(((top, left), (top + height - 1, left + width - 1)))
    return markup


def _iter_xlsx_cells(sheet_xml: bytes) -> Iterator[tuple[CellPosition, Element]]:
    """Yield each cell element with its position. A row or cell without a reference follows the previous one."""
    row_number = 0
    for _, row in ElementTree.iterparse(io.BytesIO(sheet_xml)):
        if not row.tag.endswith("}row"):
            continue
        row_number, column_number = int(row.get("r", row_number + 1)), 0
        for cell in row.iterfind("{*}c"):
            letters = cell.get("r", "").rstrip("0123456789")
            column_number = _parse_column_letters(letters) if letters else column_number + 1
            yield (row_number - 1, column_number - 1), cell
        row.clear()


def _parse_column_letters(letters: str) -> int:
    """Return the one-based number of a column such as AB, which is in bijective base 26."""
    return sum((ord(letter) - ord("A") + 1) * int(26**power) for power, letter in enumerate(reversed(letters)))


def _read_percent_styles(archive: zipfile.ZipFile, workbook_path: str) -> set[str]:
    """Return the indices of the cell styles whose number format has a % that is not quoted or escaped."""
    if not (styles_path := _find_related_part(archive, workbook_path, "Type", "styles")):
        return set()
    styles = ElementTree.fromstring(archive.read(styles_path))
    custom = {item.get("numFmtId", ""): item.get("formatCode", "") for item in styles.iterfind("{*}numFmts/{*}numFmt")}
    format_codes = _BUILT_IN_PERCENT_FORMATS | custom
    return {
        str(index)
        for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        if "%" in re.sub(r'"[^"]*"|\\.', "", format_codes.get(style.get("numFmtId", ""), ""))
    }


def _find_related_part(archive: zipfile.ZipFile, part_path: str, attribute: str, value: str) -> str:
    """Return the path related to `part_path` by an `attribute` whose last segment is `value`, or "" if none is."""
    directory, name = posixpath.split(part_path)
    for relationship in ElementTree.fromstring(archive.read(posixpath.join(directory, "_rels", f"{name}.rels"))):
        if posixpath.basename(relationship.get(attribute, "")) == value:
            return posixpath.normpath(posixpath.join(directory, relationship.get("Target", ""))).lstrip("/")
    return ""


def _get_attribute(element: Element, local_name: str) -> str:
    """Return the attribute `local_name` in any namespace, or "" if it is absent."""
    return next((value for name, value in element.items() if name.endswith("}" + local_name)), "")


def _get_count(element: Element, local_name: str) -> int:
    return int(_get_attribute(element, local_name) or 1)
