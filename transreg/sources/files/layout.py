"""Locates the header of a delimited file or a worksheet, and derives the column names."""

import re
from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

from transreg.errors import DataError, format_count
from transreg.sources.files.cells import COMMON_MISSING_MARKERS, normalise_label
from transreg.sources.files.options import DataFile, format_option

HEAD_ROW_COUNT = 100  # rows inspected to infer the layout
BODY_SAMPLE_SIZE = 10  # the last rows of the head, which represent the data
COMMENT = re.compile(r"#[\s#]|#$")
DECIMAL_COMMA = re.compile(r"(?m)^\s*-?(\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d+|\d+([.\s]\d{3})+,\d+)\s*$")
_NUMBER_OR_DATE = re.compile(r'[\s"]*[-+]?[.,]?\d([-\d.,:/]*\d)?([eE][-+]?\d+)?[\s"]*')
_MISSING_MARKERS = frozenset(("NA", "?", "-", *COMMON_MISSING_MARKERS))


class TextRow(NamedTuple):
    """One record near the start of a file."""

    line_number: int  # of the record's last line, starting at 1
    cells: Sequence[str]

    @property
    def filled_indices(self) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if cell.strip()}

    @property
    def numeric_indices(self) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if _NUMBER_OR_DATE.fullmatch(cell)}

    @property
    def is_comment(self) -> bool:
        return bool(COMMENT.match(self.cells[0])) and (self.cells[0] != "#" or len(self.filled_indices) == 1)


def split_header(file_name: str, head: Sequence[TextRow], options: DataFile) -> tuple[TextRow, list[TextRow]]:
    """Return the header and the non-blank rows below it. `head` starts after the `options.skip` rows."""
    if not (rows := [row for row in head if any(map(str.strip, row.cells))]):
        raise DataError(f"{file_name} has no header and no rows{' after those skipped' if options.skip else ''}.")
    comment_count = next((index for index, row in enumerate(rows) if not row.is_comment), 0)
    if not options.header:
        first_row = rows[comment_count]
        preceding_lines = [row.line_number for row in head if row.line_number < first_row.line_number]
        default_names = [f"V{index + 1}" for index in range(len(first_row.cells))]
        return TextRow(max([options.skip or 0, *preceding_lines]), default_names), rows[comment_count:]
    header_index = 0 if options.skip is not None else _find_header_index(file_name, rows, comment_count)
    header, body = rows[header_index], rows[header_index + 1 :]
    if options.names and options.skip is None and header.numeric_indices:
        raise DataError(
            f"names replaces the header, but row {header.line_number} of {file_name} has numbers. If there is no "
            f"header, pass {format_option(header=False)}. If that row is the header, pass "
            f"skip={header.line_number - 1}."
        )
    return header, [row for row in body if not row.is_comment] or body


def build_field_names(file_name: str, header: TextRow, options: DataFile) -> tuple[str, ...]:
    """Return a name for each field, from `options.names` or else from `header`. An unnamed field gets ""."""
    names = tuple(normalise_label(re.sub(r'^ +"(.*)" *$', r"\1", cell).strip()) for cell in header.cells)
    if options.names and (len(options.names) > len(names) or any(names[len(options.names) :])):
        raise DataError(
            f"names has {len(options.names)} items, but {file_name} has {format_count(len(names), 'column')}."
        )
    return *options.names, *names[len(options.names) :]


def _find_header_index(file_name: str, rows: Sequence[TextRow], comment_count: int) -> int:
    """Return the index of the first row that names every data column, except perhaps a first column of row names.

    A later non-numeric row is preferred if the rows above it are not data, and are separated from it by a blank line
    or differ in width. The first `comment_count` rows are comments.
    """
    top = rows[comment_count]
    if comment_count and len(rows[comment_count - 1].cells) == len(top.cells) and top.numeric_indices:
        return comment_count - 1  # numpy.savetxt writes the header as a comment
    content = rows[comment_count:]
    body = content[max(1, len(content) // 2) :][-BODY_SAMPLE_SIZE:] or content
    width, numeric_columns = mode(len(row.cells) for row in body), body[0].numeric_indices
    filled = [row.filled_indices for row in body]
    data_columns = sorted(
        column for column in set().union(*filled) if 2 * sum(column in indices for indices in filled) > len(body)
    )
    _check_single_header_row(file_name, content, set(data_columns))
    complete_rows = (
        index for index in range(comment_count, len(rows)) if rows[index].filled_indices.issuperset(data_columns[1:])
    )
    header_index = next(complete_rows, comment_count)
    candidate, top_has_names = rows[header_index], len(top.filled_indices) > 1
    if candidate.numeric_indices:
        # Below several names, a row with numbers is data with an unnamed column. Below a title, they may be years.
        is_all_numeric = candidate.numeric_indices == candidate.filled_indices
        if top_has_names or is_all_numeric or len(top.cells) == width - 1 == 1:
            header_index = comment_count
    elif top_has_names and not numeric_columns:
        header_index = comment_count
    if not numeric_columns:
        return header_index
    for index in range(header_index + 1, len(rows) - 1):
        previous, row, following = rows[index - 1 : index + 2]
        if previous.numeric_indices >= numeric_columns and len(previous.cells) == width:
            break
        is_separated = row.line_number > previous.line_number + 1 or len(rows[header_index].cells) != width
        names_all_columns = len(row.cells) == width and row.filled_indices.issuperset(data_columns)
        if is_separated and names_all_columns and not row.numeric_indices:
            return index if following.numeric_indices and _MISSING_MARKERS.isdisjoint(row.cells) else header_index
    return header_index


def _check_single_header_row(file_name: str, rows: Sequence[TextRow], data_columns: set[int]) -> None:
    """Raise a DataError if the two rows above the first numbers name all `data_columns` only in combination."""
    first_data_index = next(
        (index for index, row in enumerate(rows) if row.numeric_indices and len(row.filled_indices) > 1), 0
    )
    if first_data_index < 2:
        return
    upper, lower = rows[first_data_index - 2 : first_data_index]
    is_partial = all(len(row.filled_indices) > 1 and not row.filled_indices >= data_columns for row in (upper, lower))
    if is_partial and upper.filled_indices | lower.filled_indices >= data_columns:
        raise DataError(
            f"the header of {file_name} spans rows {upper.line_number} and {lower.line_number}. For the names in row "
            f"{upper.line_number}, pass {format_option(skip=upper.line_number - 1)}. For those in row "
            f"{lower.line_number}, pass skip={lower.line_number - 1}, with names= to name every column."
        )
