"""Tables of estimates, test statistics and p-values with significance stars, in R's style."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from transreg.printing.blocks import DocumentBlock, Grid, GridColumn
from transreg.printing.numbers import (
    format_numbers,
    format_pvalues,
    round_decimals,
    round_to_largest,
    round_to_smallest,
)

SUMMARY_DIGITS = 4
T_TEST_HEADERS = "Estimate", "Std. Error", "t value", "Pr(>|t|)"
_ANOVA_DIGITS = 5
_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
_LEGEND = "Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"


def build_coefficient_blocks(
    names: Sequence[str],
    matrix: ArrayLike,
    headers: Sequence[str] = T_TEST_HEADERS,
) -> tuple[DocumentBlock, ...]:
    """Return R's coefficient table for `matrix`, shape (len(names), len(headers)).

    An aliased coefficient's row is all NaN. With five `headers`, the third column has degrees of freedom.

    >>> from transreg.printing import render_text
    >>> print(render_text(build_coefficient_blocks(["speed"], [[3.932409, 0.415513, 9.46399, 1.4898e-12]])))
    ... # doctest: +NORMALIZE_WHITESPACE
          Estimate Std. Error t value Pr(>|t|)
    speed   3.9324     0.4155   9.464 1.49e-12 ***
    ---
    Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1
    """
    count, digits = len(names), SUMMARY_DIGITS
    numbers = np.asarray(matrix, dtype=float).reshape(count, len(headers)).T.tolist()
    estimates, errors, *df_columns, statistics, p_values = numbers
    shared = format_numbers(round_to_smallest(estimates + errors, digits), digits, nan="NA")
    cells = (
        shared[:count],
        shared[count:],
        *([f"{df:.1f}" for df in column] for column in df_columns),
        format_statistics(statistics, digits),
        format_pvalues(p_values, digits - 1),
    )
    # R distinguishes an aliased coefficient (NA) from a statistic that is 0/0 (NaN).
    nan_texts = ["NaN" if math.isfinite(estimate) else "NA" for estimate in estimates]
    columns = [
        GridColumn(header, _replace_nan_cells(column, values, nan_texts))
        for header, column, values in zip(headers, cells, numbers, strict=True)
    ]
    return (build_starred_grid(names, columns, p_values),)


def build_anova_grid(
    rows: Sequence[str], columns: Mapping[str, ArrayLike], undefined: Mapping[str, int] | None = None
) -> Grid:
    """Return the body of an ANOVA table, with each column formatted according to its header.

    NaN prints as a blank, except in the first `undefined[header]` rows of a column.

    >>> build_anova_grid(["x", "Residuals"], {"F value": [89.56711, float("nan")]}).columns[0].cells
    ('89.567', '')
    """
    formatted: list[GridColumn] = []
    p_values: list[float] = []
    for position, (header, column) in enumerate(columns.items(), start=1):
        values = np.asarray(column, dtype=float).tolist()
        if position == len(columns) and header.startswith(("Pr(", "P(")):
            p_values, cells = values, format_pvalues(values, _ANOVA_DIGITS - 1)
        elif header[1:] == " value" or header in ("F", "Cp", "Chisq"):
            cells = format_statistics(values, _ANOVA_DIGITS)
        else:
            cells = format_numbers(round_to_largest(values, _ANOVA_DIGITS), _ANOVA_DIGITS, nan="NA")
        nan_texts = ["NaN" if row < (undefined or {}).get(header, 0) else "" for row in range(len(rows))]
        formatted.append(GridColumn(header, _replace_nan_cells(cells, values, nan_texts)))
    return build_starred_grid(rows, formatted, p_values)


def format_statistics(values: Iterable[float], digits: int) -> list[str]:
    return format_numbers([round_decimals(value, digits - 1) for value in values], digits, nan="NA")


def _replace_nan_cells(cells: Sequence[str], values: Sequence[float], nan_texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        nan_text if math.isnan(x) else cell for cell, x, nan_text in zip(cells, values, nan_texts, strict=True)
    )


def build_starred_grid(labels: Sequence[str], columns: Sequence[GridColumn], p_values: Sequence[float]) -> Grid:
    """Return the grid, with a column of stars and their legend if any of `p_values` is below the last cutoff."""
    if not any(p < _STARS[-1][0] for p in p_values):
        return Grid(tuple(labels), tuple(columns))
    stars = tuple(next((symbol for level, symbol in _STARS if p <= level), "") for p in p_values)
    return Grid(tuple(labels), (*columns, GridColumn("", stars, left=True)), _LEGEND)
