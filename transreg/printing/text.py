"""Rendering of blocks as R prints them at the console."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

from transreg.printing.blocks import DocumentBlock, Grid, GridColumn, Lines, NamedVector

_ESCAPES = {"\\": "\\\\", "\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v"}
# Control characters other than tab and line breaks, lone surrogates, and the noncharacters that XML forbids.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def render_text(blocks: Iterable[DocumentBlock]) -> str:
    """Return `blocks` as console text, including R's trailing spaces.

    >>> print(render_text([Lines(("one", "two"))]))
    one
    two
    """
    return "\n".join(line for block in blocks for line in _render_block(block))


def escape_control_characters(text: str) -> str:
    r"""Return `text` with control characters, except tabs and line breaks, as R's escape sequences.

    >>> print(escape_control_characters("a\x1b[0m\x00"))
    a\033[0m\000
    """
    return _CONTROL_CHARACTER.sub(lambda match: _escape_character(match[0]), text)


def _render_block(block: DocumentBlock) -> Sequence[str]:
    match block:
        case Lines():
            lines = [escape_control_characters(line) for line in block.lines]
            return lines if block.width is None else [part for line in lines for part in _wrap_line(line, block.width)]
        case Grid():
            return _render_grid(block)
        case NamedVector():
            return _render_vector(block)


def _wrap_line(line: str, width: int) -> list[str]:
    """Return `line` wrapped to `width`, with a hanging indent if it is a numbered item."""
    number = re.match(r"\d+\. ", line)
    return textwrap.wrap(line, width, subsequent_indent=" " * (number.end() if number else 0)) or [""]


def _render_grid(grid: Grid) -> list[str]:
    columns = [_align_cells(("", *grid.labels), left=True)]
    columns += [_align_cells(_pad_decimal_cells(column), left=column.left) for column in grid.columns]
    lines = [" ".join(row) for row in zip(*columns, strict=True)]
    if grid.rules:
        rule, lines = "-" * _measure_display_width(lines[0]), [line.rstrip() for line in lines]
        for index in sorted({0, 1, *(row + 1 for row in grid.rules), len(lines)}, reverse=True):
            lines.insert(index, rule)
    return [*lines, "---", grid.legend] if grid.legend else lines


def _pad_decimal_cells(column: GridColumn) -> Sequence[str]:
    if not column.decimal:
        return column.header, *column.cells
    cells = column.align_cells()
    overhang = max((len(cell.suffix) - len(cell.missing_decimals) for cell in cells), default=0)
    padded = (cell.text + cell.suffix.ljust(len(cell.missing_decimals) + overhang) for cell in cells)
    return [f" {text}" for text in (column.header + " " * overhang, *padded)]


def _render_vector(vector: NamedVector) -> list[str]:
    count = len(vector.names)
    if not count:
        return []
    padded = [cell + " " * vector.gap for cell in _align_cells((*vector.names, *vector.cells), left=False)]
    per_line = count if vector.width is None else max(1, vector.width // _measure_display_width(padded[0]))
    rows = padded[:count], padded[count:]
    return ["".join(row[start : start + per_line]) for start in range(0, count, per_line) for row in rows]


def _align_cells(cells: Iterable[str], *, left: bool) -> list[str]:
    escaped = [
        cell if cell.isprintable() and "\\" not in cell else "".join(map(_escape_character, cell)) for cell in cells
    ]
    widths = [_measure_display_width(cell) for cell in escaped]
    max_width = max(widths)
    padding = [" " * (max_width - width) for width in widths]
    return [cell + pad if left else pad + cell for cell, pad in zip(escaped, padding, strict=True)]


def _escape_character(character: str) -> str:
    """Return a control character as an escape sequence, so that a label cannot alter the layout or the terminal."""
    if character in _ESCAPES:
        return _ESCAPES[character]
    if unicodedata.category(character) not in ("Cc", "Cs", "Zl", "Zp") and character not in "\ufffe\uffff":
        return character
    return f"\\{ord(character):03o}" if character.isascii() else f"\\u{ord(character):04x}"


def _measure_display_width(text: str) -> int:
    """Return the terminal columns that `text` occupies: 0 for a combining mark and 2 for a wide character."""
    if text.isascii():
        return len(text)
    spacing = (character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in spacing)
