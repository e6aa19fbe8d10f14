"""Results that print as R's tables do, and render as HTML, Markdown or LaTeX."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from transreg.printing.blocks import DocumentBlock, Grid, GridColumn, Lines
from transreg.printing.latex import render_latex
from transreg.printing.markup import render_html, render_markdown
from transreg.printing.numbers import format_numbers, format_pvalues
from transreg.printing.significance import build_anova_grid
from transreg.printing.text import render_text


class Table(ABC):
    """A result that is formatted on display. A subclass implements `build_blocks` and `to_frame`.

    >>> table = FrameTable((), pd.DataFrame({"rmse": [15.06886]}, index=["line"]))
    >>> table
          rmse
    line 15.07
    >>> print(table.to_markdown())
    |      |  rmse |
    | :--- | ----: |
    | line | 15.07 |
    """

    @abstractmethod
    def build_blocks(self) -> Sequence[DocumentBlock]:
        """Return the formatted blocks, from top to bottom."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """Return the unrounded values."""

    def to_html(self) -> str:
        """Return the table as an HTML fragment."""
        return render_html(self.build_blocks())

    def to_markdown(self) -> str:
        """Return the table as Markdown."""
        return render_markdown(self.build_blocks())

    def to_latex(self) -> str:
        """Return the table as a LaTeX fragment, for a document that loads the booktabs package."""
        return render_latex(self.build_blocks())

    def __str__(self) -> str:
        return render_text(self.build_blocks())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.to_html()


@dataclass(frozen=True, repr=False, eq=False)
class AnovaTable(Table):
    """Any of R's "anova" tables, between the lines of `heading` and of `notes`. NaN prints as a blank.

    >>> AnovaTable(("Response: y",), ("x", "Residuals"), {"Df": [1, 48], "Sum Sq": [21185.46, 11353.52]})
    Response: y
              Df Sum Sq
    x          1  21186
    Residuals 48  11354
    """

    heading: tuple[str, ...]
    rows: tuple[str, ...]
    columns: Mapping[str, ArrayLike]
    notes: tuple[str, ...] = ()
    undefined: Mapping[str, int] | None = None  # by header: the count of leading rows that print NaN, not a blank

    def build_blocks(self) -> Sequence[DocumentBlock]:
        return Lines(self.heading), build_anova_grid(self.rows, self.columns, self.undefined), Lines(self.notes)

    def to_frame(self) -> pd.DataFrame:
        columns = {header: np.array(column) for header, column in self.columns.items()}
        return pd.DataFrame(columns, index=list(self.rows))


@dataclass(frozen=True, repr=False, eq=False)
class FrameTable(Table):
    """A frame printed as R prints one, but with text to the left and a `p_value` column as p-values.

    >>> FrameTable(("Checks",), pd.DataFrame({"check": ["curvature"], "p_value": [1e-20]}, index=["x"]))
    Checks
      check       p_value
    x curvature < 2.2e-16
    """

    heading: tuple[str, ...]
    frame: pd.DataFrame
    digits: int = 4
    notes: tuple[str, ...] = ()

    def build_blocks(self) -> Sequence[DocumentBlock]:
        columns = tuple(_format_frame_column(str(name), column, self.digits) for name, column in self.frame.items())
        return Lines(self.heading), Grid(tuple(map(str, self.frame.index)), columns), Lines(self.notes)

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()


def _format_frame_column(header: str, column: pd.Series, digits: int) -> GridColumn:
    kind = pd.api.types.infer_dtype(column)
    present = column.notna().to_numpy()
    if kind in ("floating", "mixed-integer-float") or (kind == "integer" and header == "p_value"):
        numbers = [float(value) if is_present else np.nan for value, is_present in zip(column, present, strict=True)]
        format_values = format_pvalues if header == "p_value" else format_numbers
        return GridColumn(header, tuple(format_values(numbers, digits, nan="NA")))
    cells = [str(value) if is_present else "NA" for value, is_present in zip(column, present, strict=True)]
    if kind == "boolean":
        return GridColumn(header, tuple(cell.upper() for cell in cells))
    return GridColumn(header, tuple(cells), left=kind != "integer")
