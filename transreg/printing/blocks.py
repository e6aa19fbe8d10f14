"""The blocks of a printed document. They contain unescaped text, which each renderer lays out and escapes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

MAX_UNWRAPPED_LENGTH = 40  # characters; a shorter cell never wraps, since a number would break at its minus sign

_NUMBER = re.compile(r"([(\[]?-?\d[\d,]*(\.\d+(?:e[+-]\d+)?)?|\[.*\d)([^\w\s.]*)")


@dataclass(frozen=True)
class Lines:
    """Lines of prose, where an empty string is a blank line. HTML and LaTeX set footnotes in a smaller font.

    >>> Lines(("Analysis of Variance Table", "")).lines
    ('Analysis of Variance Table', '')
    """

    lines: tuple[str, ...]
    is_footnote: bool = False
    width: int | None = None  # the line width of console output; other formats wrap automatically


class AlignedCell(NamedTuple):
    """A cell's `text`, its overhanging `suffix` (stars or a bracket), and zeros as wide as its missing decimals."""

    text: str
    suffix: str = ""
    missing_decimals: str = ""


@dataclass(frozen=True)
class GridColumn:
    """A header and formatted cells, right-aligned unless `left`. `decimal` aligns their decimal points.

    >>> GridColumn("Df", ("1", "48")).left
    False
    """

    header: str
    cells: tuple[str, ...]
    left: bool = False
    decimal: bool = False

    def align_cells(self) -> list[AlignedCell]:
        """Return the cells, split so that right alignment lines up the decimal points of a `decimal` column.

        >>> GridColumn("", ("1.5**", "(0.125)"), decimal=True).align_cells()
        [AlignedCell(text='1.5', suffix='**', missing_decimals='00'),
         AlignedCell(text='(0.125', suffix=')', missing_decimals='')]
        """
        if not self.decimal:
            return [AlignedCell(cell.strip()) for cell in self.cells]
        matches = [_NUMBER.fullmatch(cell) for cell in self.cells]
        fraction_widths = [len(match[2] or "") if match else 0 for match in matches]
        padding = ".".ljust(max(fraction_widths, default=0), "0")[: max(fraction_widths, default=0)]
        return [
            AlignedCell(match[1], match[3], "" if ", " in cell else padding[fraction_width:])
            if match
            else AlignedCell(cell)
            for cell, match, fraction_width in zip(self.cells, matches, fraction_widths, strict=True)
        ]


@dataclass(frozen=True)
class Grid:
    """A table of `columns` with row `labels` and an optional `legend`. `rules` indexes the rows with a line above.

    >>> from transreg.printing import render_text
    >>> print(render_text([Grid(("x", "Residuals"), (GridColumn("Df", ("1", "48")),))]))
              Df
    x          1
    Residuals 48
    """

    labels: tuple[str, ...]
    columns: tuple[GridColumn, ...]
    legend: str = ""
    rules: tuple[int, ...] = ()

    @property
    def displayed_columns(self) -> tuple[GridColumn, ...]:
        """The columns, preceded by the row labels unless those are all blank."""
        has_labels = any(self.labels) or not self.columns
        return (GridColumn("", self.labels, left=True), *self.columns) if has_labels else self.columns


@dataclass(frozen=True)
class NamedVector:
    """Values under their names. In console output, `gap` spaces follow each, and lines wrap at `width` if it is set.

    >>> from transreg.printing import render_text
    >>> render_text([NamedVector(("Min", "Max"), ("-1", "2"))]).splitlines()
    ['Min Max ', ' -1   2 ']
    """

    names: tuple[str, ...]
    cells: tuple[str, ...]
    gap: int = 1
    width: int | None = None


DocumentBlock = Lines | Grid | NamedVector


def iter_document_parts(blocks: Iterable[DocumentBlock]) -> Iterator[Grid | Lines]:
    """Yield `blocks` as tables and paragraphs, without the console's blank lines and padding."""
    for block in blocks:
        match block:
            case Lines():
                lines = [line.strip() for text in block.lines for line in text.splitlines() or [""]]
                yield from (
                    Lines(tuple(paragraph), block.is_footnote)
                    for has_text, paragraph in groupby(lines, key=bool)
                    if has_text
                )
            case Grid():
                yield block
                yield from iter_document_parts([Lines((block.legend,), is_footnote=True)])
            case NamedVector(width=None):
                pairs = zip(block.names, block.cells, strict=True)
                yield Grid(("",), tuple(GridColumn(name, (cell,)) for name, cell in pairs))
            case NamedVector():  # a vector that may wrap is laid out vertically
                yield Grid(block.names, (GridColumn("", block.cells),))
