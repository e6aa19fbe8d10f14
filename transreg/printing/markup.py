"""Rendering of blocks as HTML and Markdown. All text is escaped."""

import html
import re
from collections.abc import Iterable

from transreg.printing.blocks import (
    MAX_UNWRAPPED_LENGTH,
    AlignedCell,
    DocumentBlock,
    Grid,
    GridColumn,
    Lines,
    iter_document_parts,
)
from transreg.printing.text import escape_control_characters

# The styles are inline because notebooks may strip style sheets, and set no text colour, so as to suit any theme.
_PARAGRAPH = "margin:0.6em 0 0.3em;white-space:pre-wrap"
_TABLE = "border-collapse:collapse;margin:0.3em 0;width:auto;table-layout:auto;font-variant-numeric:tabular-nums"
_CELL = "padding:0.2em 0.6em"
_RULE = "1px solid #888"
_OVERHANG = "display:inline-block;width:0;text-align:left"
_NO_MATHJAX = "tex2jax_ignore mathjax_ignore"  # stops notebooks from typesetting text between dollar signs

_INLINE_MARKUP = re.compile(r"[\\`*_\[\]|~$^{}@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_LINE_MARKUP = re.compile(r"^(?=[-+=#:])|^\d+(?=[.)](?:\s|$))")


def render_html(blocks: Iterable[DocumentBlock]) -> str:
    """Return `blocks` as an HTML fragment.

    >>> "a &lt; b</p>" in render_html([Lines(("a < b",))])
    True
    """
    fragments = [
        _render_html_table(part) if isinstance(part, Grid) else _render_html_paragraph(part)
        for part in iter_document_parts(blocks)
    ]
    return "\n".join([f'<div class="transreg {_NO_MATHJAX}" style="overflow-x:auto">', *fragments, "</div>"])


def render_markdown(blocks: Iterable[DocumentBlock]) -> str:
    r"""Return `blocks` as Markdown, with pipe tables.

    >>> print(render_markdown([Grid(("a*b",), (GridColumn("Df", ("1",)),))]))
    |      |  Df |
    | :--- | --: |
    | a\*b |   1 |
    """
    return "\n\n".join(
        _render_markdown_table(part) if isinstance(part, Grid) else _render_markdown_paragraph(part)
        for part in iter_document_parts(blocks)
    )


def _render_html_paragraph(paragraph: Lines) -> str:
    size = ";font-size:0.85em" if paragraph.is_footnote else ""
    return f'<p style="{_PARAGRAPH}{size}">{"<br/>".join(map(_escape_html, paragraph.lines))}</p>'


def _render_html_table(grid: Grid) -> str:
    columns = grid.displayed_columns
    header = "".join(_render_html_cell(AlignedCell(column.header.strip()), column, "col") for column in columns)
    scopes = ["row"] * (len(columns) - len(grid.columns)) + [""] * len(grid.columns)
    cells = [
        [_render_html_cell(cell, column, scope) for cell in column.align_cells()]
        for column, scope in zip(columns, scopes, strict=True)
    ]
    row_styles = dict.fromkeys(grid.rules, f' style="border-top:{_RULE}"')
    rows = "".join(
        f"<tr{row_styles.get(k, '')}>{''.join(row)}</tr>\n" for k, row in enumerate(zip(*cells, strict=True))
    )
    borders = f";border-top:{_RULE};border-bottom:{_RULE}" if grid.rules else ""
    return f'<table style="{_TABLE}{borders}">\n<thead><tr>{header}</tr></thead>\n<tbody>\n{rows}</tbody>\n</table>'


def _render_html_cell(cell: AlignedCell, column: GridColumn, scope: str) -> str:
    tag, attribute = ("th", f' scope="{scope}"') if scope else ("td", "")
    wrap = "pre-wrap;min-width:20em" if len(cell.text) > MAX_UNWRAPPED_LENGTH else "pre"
    style = f"{_CELL};white-space:{wrap};text-align:{'left' if column.left else 'right'}"
    if scope == "col":
        style += f";border-bottom:{_RULE}"
    if column.decimal:  # a digit is 1ch wide, and a point about half that
        style += f";padding-right:{3 + len(cell.missing_decimals) - 0.5 * ('.' in cell.missing_decimals):g}ch"
    suffix = f'<span style="{_OVERHANG}">{_escape_html(cell.suffix)}</span>' if cell.suffix else ""
    return f'<{tag}{attribute} style="{style}">{_escape_html(cell.text)}{suffix}</{tag}>'


def _escape_html(text: str) -> str:
    return html.escape(escape_control_characters(text))


def _render_markdown_paragraph(paragraph: Lines) -> str:
    # Two trailing spaces keep the line breaks.
    return "  \n".join(_LINE_MARKUP.sub(r"\g<0>\\", _escape_markdown(line)) for line in paragraph.lines)


def _render_markdown_table(grid: Grid) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in zip(*map(_render_markdown_column, grid.displayed_columns), strict=True)
    )


def _render_markdown_column(column: GridColumn) -> list[str]:
    header, *cells = (_escape_markdown(text) for text in (column.header, *column.cells))
    width = max(3, len(header), *map(len, cells))
    pad = str.ljust if column.left else str.rjust
    return [pad(header, width), pad(":", width, "-"), *(pad(cell, width) for cell in cells)]


def _escape_markdown(text: str) -> str:
    # Entities rather than backslashes for <, > and &: some dialects let a tag through after a backslash.
    return _INLINE_MARKUP.sub(r"\\\g<0>", html.escape(" ".join(escape_control_characters(text).split()), quote=False))
