"""Rendering of blocks as LaTeX that needs only the booktabs package. All text is escaped."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transreg.printing.blocks import MAX_UNWRAPPED_LENGTH, DocumentBlock, Grid, GridColumn, Lines, iter_document_parts

_GREEK = """alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi
psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"""  # pdflatex rejects these letters in text mode
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"{\ttfamily\char34}"}
    | {"²": r"\textsuperscript{2}", "×": r"$\times$", "≤": r"$\leq$", "≥": r"$\geq$"}  # noqa: RUF001
    | {"−": "$-$", "≈": r"$\approx$", "≠": r"$\neq$", "∞": r"$\infty$", "√": r"$\surd$"}  # noqa: RUF001
    | {chr(0x2080 + digit): f"$_{digit}$" for digit in range(10)}
    | {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)}
)
_MINUS = re.compile(r"(?:^|(?<=[(\[ ]))-(?=\d|Inf\b)")
_LIGATURE = re.compile(r"(?<=-)(?=-)|(?<=')(?=')|^(?=[*\[])")  # the last would be an argument of a preceding \\
_WRAPPED_WIDTH_FRACTION = 0.5  # of the line width, divided among a table's wrapped columns


class _FontMetrics(NamedTuple):
    """Widths in em: a line of the article class, and the space after an ordinary and after a decimal column."""

    line: float
    gap: float
    decimal_gap: float


_NORMAL_FONT, _SMALL_FONT = _FontMetrics(34.5, 1.2, 2), _FontMetrics(40.5, 0.8, 1.4)


def render_latex(blocks: Iterable[DocumentBlock]) -> str:
    r"""Return `blocks` as a LaTeX fragment, for a document body or a `table` float.

    >>> print(render_latex([Grid(("a_b",), (GridColumn("Df", ("1",)),))]))
    \noindent\begin{tabular}{lr}
    \toprule
     & Df \\
    \midrule
    a\_b & 1 \\
    \bottomrule
    \end{tabular}
    """
    fragments = (
        _render_table(part) if isinstance(part, Grid) else _render_paragraph(part)
        for part in iter_document_parts(blocks)
    )
    return "\n\n\\medskip\n".join(fragments)


def _render_paragraph(paragraph: Lines) -> str:
    text = "\\\\\n".join(map(_escape_text, paragraph.lines))
    size = r"\footnotesize" if paragraph.is_footnote else ""
    return f"{{\\raggedright{size}\n{text}\\par}}"


def _render_table(grid: Grid) -> str:
    """Return `grid` as LaTeX. If too wide, it gets a smaller font and then panels that repeat the first column."""
    first, *others = columns = grid.displayed_columns
    if _is_within_line_width(columns, _NORMAL_FONT):
        return _render_tabular(columns, grid.rules, _NORMAL_FONT)
    panels: list[list[GridColumn]] = [[first]]
    for column in others:
        if len(panels[-1]) > 1 and not _is_within_line_width([*panels[-1], column], _SMALL_FONT):
            panels.append([first])
        panels[-1].append(column)
    tables = "\n\n\\medskip\n".join(_render_tabular(panel, grid.rules, _SMALL_FONT) for panel in panels)
    return f"{{\\footnotesize\\setlength{{\\tabcolsep}}{{{_SMALL_FONT.gap / 2:g}em}}\n{tables}\\par}}"


def _is_within_line_width(columns: Sequence[GridColumn], metrics: _FontMetrics) -> bool:
    """Return whether `columns` fit on a line, by approximate character widths of Computer Modern in em."""

    def measure_text(text: str) -> float:
        return sum(
            0.33 if char in "fijlrt.,:()[] " else 0.78 if char.isupper() or char in "mw-<" else 0.5 for char in text
        )

    def measure_column(column: GridColumn) -> float:
        texts = [
            column.header,
            *(text + padding for text, _, padding in column.align_cells() if len(text) <= MAX_UNWRAPPED_LENGTH),
        ]
        wrapped = _compute_wrapped_width(columns) * metrics.line if _needs_wrapping(column) else 0
        return max(max(map(measure_text, texts)), wrapped) + (metrics.decimal_gap if column.decimal else metrics.gap)

    return sum(map(measure_column, columns)) <= metrics.line


def _compute_wrapped_width(columns: Sequence[GridColumn]) -> float:
    return _WRAPPED_WIDTH_FRACTION / max(1, sum(map(_needs_wrapping, columns)))


def _render_tabular(columns: Sequence[GridColumn], rules: Sequence[int], metrics: _FontMetrics) -> str:
    width = _compute_wrapped_width(columns)
    header, *body = (
        " & ".join(row) + r" \\" for row in zip(*(_render_cells(column, width) for column in columns), strict=True)
    )
    rows = [f"\\midrule\n{row}" if index in rules else row for index, row in enumerate(body)]
    layout = "".join(
        "l" if column.left else rf"r@{{\hspace{{{metrics.decimal_gap:g}em}}}}" if column.decimal else "r"
        for column in columns
    )
    opening = rf"\noindent\begin{{tabular}}{{{layout}}}"
    return "\n".join((opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"))


def _needs_wrapping(column: GridColumn) -> bool:
    return any(len(cell.strip()) > MAX_UNWRAPPED_LENGTH for cell in column.cells)


def _render_cells(column: GridColumn, width: float) -> list[str]:
    cells = []
    for text, suffix, padding in column.align_cells():
        cell = _escape_text(text)
        if len(text) > MAX_UNWRAPPED_LENGTH:
            side = "right" if column.left else "left"
            cell = rf"\parbox[t]{{{width:.2g}\linewidth}}{{\ragged{side} {cell}\strut}}"
        if suffix:
            cell += rf"\rlap{{{_escape_text(suffix)}}}" if suffix.strip("*+") else rf"\rlap{{$^{{{suffix}}}$}}"
        if padding:
            cell += rf"\phantom{{{padding}}}"
        cells.append(cell)
    return [_escape_text(column.header), *cells]


def _escape_text(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return _LIGATURE.sub("{}", _MINUS.sub("$-$", " ".join(printable.split()).translate(_ESCAPES)))
