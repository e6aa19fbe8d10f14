"""R's number formats and table layouts, as text, HTML, Markdown and LaTeX."""

from transreg.printing.blocks import DocumentBlock, Grid, GridColumn, Lines, NamedVector
from transreg.printing.latex import render_latex
from transreg.printing.markup import render_html, render_markdown
from transreg.printing.models import build_model_blocks, build_summary_blocks
from transreg.printing.numbers import (
    as_character,
    format_general,
    format_number,
    format_numbers,
    format_pvalues,
    round_decimals,
    round_significant,
    round_to_largest,
)
from transreg.printing.significance import build_coefficient_blocks
from transreg.printing.tables import AnovaTable, FrameTable, Table
from transreg.printing.text import render_text

__all__ = [
    "AnovaTable",
    "DocumentBlock",
    "FrameTable",
    "Grid",
    "GridColumn",
    "Lines",
    "NamedVector",
    "Table",
    "as_character",
    "build_coefficient_blocks",
    "build_model_blocks",
    "build_summary_blocks",
    "format_general",
    "format_number",
    "format_numbers",
    "format_pvalues",
    "render_html",
    "render_latex",
    "render_markdown",
    "render_text",
    "round_decimals",
    "round_significant",
    "round_to_largest",
]
